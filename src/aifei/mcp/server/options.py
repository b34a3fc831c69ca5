"""The keyword options of `Server`, of its decorators and of `Server.configure`."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

from ...options import Option, above_zero, not_negative
from ..protocol import types
from ..protocol.versions import SUPPORTED_VERSIONS
from .catalog.entry import Entry
from .catalog.functions import Completer
from .core.identity import Request, User
from .limits import Limits
from .source_options import AccessOptions, CallOptions, Override, ToolSettings

if TYPE_CHECKING:
    from ...search import Embedder

_LISTED = Option("What its listing shows. By default, the function's name and docstring.")

_HINT = Option("Hints for clients, one by one or as `ToolAnnotations`.")


class EntryOptions(CallOptions, AccessOptions, total=False):
    """The options that tools, resources and prompts all take."""

    name: Annotated[str, _LISTED]
    title: Annotated[str, _LISTED]
    description: Annotated[str, _LISTED]
    icons: Annotated[list[types.Icon], _LISTED]
    meta: Annotated[dict[str, Any], _LISTED]
    replay: Annotated[bool, Option("It may run again from its start for each round of questions.")]


class ToolOptions(EntryOptions, ToolSettings, total=False):
    """The options of `Server.tool`."""

    input_schema: Annotated[
        Mapping[str, Any] | str,
        Option(
            "A JSON Schema, as a dict or text. The function then takes the checked arguments as one dict, or as"
            " `**kwargs`. Empty text means no arguments. Drafts 4 to 2020-12 (the default) work, and a `$ref` is"
            " never fetched."
        ),
    ]
    output_schema: Annotated[
        Mapping[str, Any] | str | Literal[False], Option("A JSON Schema of your own, or False for none.")
    ]
    read_only: Annotated[bool, _HINT]
    destructive: Annotated[bool, _HINT]
    idempotent: Annotated[bool, _HINT]
    open_world: Annotated[bool, _HINT]
    annotations: Annotated[types.ToolAnnotations, _HINT]
    ui: Annotated[str, Option("The URI of the [page](apps.md) that shows its result.")]
    app_only: Annotated[bool, Option("Tells hosts that only the server's pages may call it.")]
    task: Annotated[
        bool | Literal["required", "manual"],
        Option("Lets it outlive its connection, as a [task](tasks.md)."),
    ]


class PromptOptions(EntryOptions, total=False):
    """The options of `Server.prompt`."""

    complete: Annotated[
        Mapping[str, Completer],
        Option("For each argument, its values, or a function from the text so far to suggestions."),
    ]


class CacheOptions(TypedDict, total=False):
    """How long a stateless client may keep a server's listings, or what it has read of a resource."""

    cache_ttl: Annotated[
        float,
        Option(
            "The seconds for which stateless clients may keep listings, or a resource.", default=0, check=not_negative
        ),
    ]
    cache_scope: Annotated[
        Literal["private", "public"], Option('"public" lets shared caches keep it too.', default="private")
    ]


class ResourceOptions(PromptOptions, CacheOptions, total=False):
    """The options of `Server.resource`."""

    mime_type: Annotated[str, Option("The type of its contents.")]
    size: Annotated[int, Option("Its length in bytes.")]
    annotations: Annotated[types.Annotations, Option("Its audience and priority.")]


class Deployment(TypedDict, total=False):
    """The options of `Server.configure`."""

    authorize: Annotated[
        Callable[[Request], Any] | Sequence[Callable[[Request], Any]] | None,
        Option("[Admits](server.md#admitting-callers) each HTTP `Request`. Of a list, any may."),
    ]
    base_url: Annotated[
        str | None, Option("The URL at which browsers reach its pages. By default, each request's own.")
    ]
    allowed_origins: Annotated[Collection[str], Option("The web pages that may call.")]
    allowed_hosts: Annotated[
        Collection[str], Option("The `Host` names to [answer to](hosting.md#behind-a-proxy), besides loopback.")
    ]
    redis: Annotated[str | None, Option("The URL of a Redis that [several workers](deploying.md) share.")]
    sessions: Annotated[bool, Option("False keeps no sessions, for workers that share nothing.")]
    secret: Annotated[
        str | bytes | None,
        Option("Protects replayed calls and users' keys. All workers need the same one. By default it is random."),
    ]


def _check_versions(versions: Sequence[str]) -> str | None:
    known = versions and set(versions) <= set(SUPPORTED_VERSIONS)
    return None if known else f"must be a list out of {', '.join(SUPPORTED_VERSIONS)}"


def _check_details(details: Collection[str]) -> str | None:
    known = {details} if isinstance(details, str) else set(details)
    return None if known <= {"arguments", "result"} else "may hold only 'arguments' and 'result'"


FIXED_LIMITS = (
    *("max_message", "max_unread", "max_spooled", "max_connections", "send_timeout", "page_size"),
    *("max_scripts", "max_children", "max_upstream_sessions"),
)
"""The `Limits` that size buffers, sockets, pages and pools when those are made. A reload changes all others."""


class PolicyOptions(CallOptions, total=False):
    """The options of `Server` that hold for each call, and that a reload of `app.yml` changes in place."""

    overrides: Annotated[
        Mapping[str, Override] | None,
        Option("An `Override` for each [selector](selectors.md), for the tools of every source."),
    ]
    on_approval: Annotated[
        Callable[[Any], Any] | None,
        Option("A function that [tells the approvers](approvals.md#telling-the-approvers)."),
    ]
    max_result: Annotated[
        int | None,
        Option("A result of more bytes becomes an error that tells the model to ask for less.", check=above_zero),
    ]
    visible: Annotated[
        Callable[[User | Any, Entry], Any] | None,
        Option("A function of a user, who may be None, and an `Entry`. What it hides cannot be listed or used."),
    ]
    show_errors: Annotated[
        bool | Collection[type[BaseException]] | type[BaseException],
        Option("The exception classes whose texts reach the caller, or True for all."),
    ]
    keep_results: Annotated[
        int | None,
        Option("A result of more bytes is [kept](results.md), and the caller gets an outline.", check=above_zero),
    ]
    audit: Annotated[
        bool | os.PathLike[str] | str | None,
        Option("A file for one line of JSON about each call and refusal, or True for the `aifei.audit` logger."),
    ]
    audit_details: Annotated[
        Collection[Literal["arguments", "result"]],
        Option('Adds "arguments" or "result" to those lines.', check=_check_details),
    ]
    metrics: Annotated[bool, Option("Serve Prometheus metrics at `/metrics`. A user needs the scope `aifei:metrics`.")]


class ServerOptions(Deployment, PolicyOptions, CacheOptions, total=False):
    """The options of `Server`."""

    instructions: Annotated[str | None, Option("What clients should tell their model about this server.")]
    capabilities: Annotated[
        dict[str, Any] | None, Option("What to advertise and serve, in wire form. By default, everything.")
    ]
    versions: Annotated[
        Sequence[str],
        Option("The revisions to speak. By default, all.", default=SUPPORTED_VERSIONS, check=_check_versions),
    ]
    lifespan: Annotated[
        Callable[[Any], AbstractAsyncContextManager[Any]] | None,
        Option("Gives a [context manager](server.md#lifespan) that is open while the server is."),
    ]
    limits: Annotated[Limits | None, Option("The [bounds](limits.md) on messages, tables and waits.")]
    search: Annotated[
        "bool | Embedder",
        Option("True, or an embedder: list [`search_tools` and `call_tool`](search.md) in place of all tools."),
    ]
    code: Annotated[bool, Option("Adds `run_code`, for [scripts](scripts.md) that call the other tools.")]
    strict_tool_names: Annotated[
        bool, Option("Refuse a tool's name unless it has 1 to 128 of `A-Za-z0-9_.-`.", default=True)
    ]
    unknown_arguments: Annotated[
        Literal["refuse", "ignore"],
        Option('"ignore" drops the arguments that a function does not take. By default they are refused.'),
    ]
    schema_hook: Annotated[
        Callable[[dict[str, Any]], dict[str, Any]] | None,
        Option("Changes each [generated schema](tools.md#arguments) before it is listed."),
    ]
    lock: Annotated[
        os.PathLike[str] | str | None,
        Option("The [lock](lock.md) that upstreams are held to. For `app.yml`, `app.lock` if it is there."),
    ]
