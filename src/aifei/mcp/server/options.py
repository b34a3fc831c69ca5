"""The keyword options of a server's decorators and of `Server.configure`. The methods' docstrings describe them."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypedDict

from ...spelling import given_options
from ..protocol import types
from .catalog.entry import Entry
from .catalog.functions import Completer
from .core.identity import Request, User
from .limits import Limits, check_settings


class EntryOptions(TypedDict, total=False):
    """The options that tools, resources and prompts all take."""

    name: str
    title: str
    description: str
    icons: list[types.Icon]
    meta: dict[str, Any]
    replay: bool
    scopes: Collection[str]
    tags: Collection[str]
    timeout: float
    max_concurrency: int
    rate_limit: str


class ToolOptions(EntryOptions, total=False):
    """The options of `Server.tool`."""

    input_schema: Mapping[str, Any] | str
    output_schema: Mapping[str, Any] | str | Literal[False]
    read_only: bool
    destructive: bool
    idempotent: bool
    open_world: bool
    annotations: types.ToolAnnotations
    pinned: bool
    ui: str
    app_only: bool
    task: bool | Literal["required", "manual"]


class PromptOptions(EntryOptions, total=False):
    """The options of `Server.prompt`."""

    complete: Mapping[str, Completer]


class ResourceOptions(PromptOptions, total=False):
    """The options of `Server.resource`."""

    mime_type: str
    size: int
    annotations: types.Annotations
    cache_ttl: float
    cache_scope: Literal["private", "public"]


class Deployment(TypedDict, total=False):
    """The options of `Server.configure`."""

    authorize: Callable[[Request], Any] | None
    allowed_origins: Collection[str]
    allowed_hosts: Collection[str]
    redis: str | None
    sessions: bool
    secret: str | bytes | None


class Policies(TypedDict, total=False):
    """The options of `Server` that apply to every call, whatever its source."""

    timeout: float | None
    max_concurrency: int | None
    rate_limit: str | None
    max_result: int | None
    visible: Callable[[User | Any, Entry], Any] | None
    show_errors: bool | Collection[type[BaseException]]
    audit: bool | str | os.PathLike[str] | None
    audit_details: Collection[Literal["arguments", "result"]]
    metrics: bool


class ServerOptions(Deployment, Policies, total=False):
    """The further options of `Server`."""


def entry_options(options: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Return the options of a decorator. Raises TypeError for an unknown one, and ValueError for a bad one."""
    check_settings(given := given_options(options, kind))
    return given


_KINDS: dict[str, tuple[Any, str]] = {
    "authorize": (Callable, "a function of the request"),
    "visible": (Callable, "a function of a user and an entry"),
    "lifespan": (Callable, "a function of the server"),
    "limits": (Limits, "a Limits"),
    "cache_ttl": ((int, float), "a number of seconds"),
    "sessions": (bool, "True or False"),
}


def check_kinds(options: Mapping[str, Any]) -> None:
    """Raise TypeError for an option of a server that would otherwise fail only in a request, or never take effect."""
    for name, (kind, wanted) in _KINDS.items():
        if (value := options.get(name)) is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be {wanted}, not a {type(value).__name__}.")
