"""What every kind of client can be given."""

import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypedDict

from ...options import Option, above_zero, not_negative, one_of
from ..protocol import types
from ..protocol.messages import MAX_MESSAGE
from ..protocol.versions import SUPPORTED_VERSIONS

RootLike = types.Root | str | os.PathLike[str]

_CHANGED = Option("Is called when that list changes, with the new one if it takes an argument.")


class CallbackOptions(TypedDict, total=False):
    """The callbacks that belong to one call. Each may be plain or async."""

    on_sample: Annotated[
        Callable[[types.SampleRequest], Any] | None,
        Option(
            "Gets a `SampleRequest` with `server`, `messages`, `max_tokens`, `system_prompt` and more. Returns"
            " text, a content block or a `SampleResult`. The [bridge](bridge.md) has one."
        ),
    ]
    on_elicit: Annotated[
        Callable[[types.ElicitRequest], Any] | None,
        Option("Answers an `ElicitRequest`, which has `server`, `message`, and `schema` or `url`."),
    ]
    on_progress: Annotated[
        Callable[[float, float | None, str | None], Any] | None, Option("Gets `progress, total, message`.")
    ]


class ClientOptions(CallbackOptions, total=False):
    """The keyword options of a client."""

    name: Annotated[str | None, Option("What you call the server. Its questions and its lines on stderr carry this.")]
    timeout: Annotated[
        float | None,
        Option(
            "Seconds of silence during a call, or None. Progress restarts the count, and a question pauses it. For"
            " an API, the whole call.",
            default=60,
            check=above_zero,
        ),
    ]
    max_timeout: Annotated[float | None, Option("Seconds for a whole call.", default=3600, check=above_zero)]
    start_timeout: Annotated[float | None, Option("Seconds for connecting.", default=60, check=above_zero)]
    heartbeat: Annotated[
        float | None,
        Option(
            "Seconds between pings. A dead server is then replaced at once, with pauses that double up to ten minutes.",
            check=not_negative,
        ),
    ]
    max_message: Annotated[int, Option("The bytes of one message, either way.", default=MAX_MESSAGE, check=above_zero)]
    max_sessions: Annotated[
        int,
        Option(
            "Sessions, one for each caller's credentials. Past it, the longest idle one is closed.",
            default=64,
            check=above_zero,
        ),
    ]
    max_rounds: Annotated[int, Option("Rounds of questions in one call.", default=1000, check=above_zero)]
    max_pages: Annotated[int, Option("Pages of one listing.", default=10_000, check=above_zero)]
    max_backlog: Annotated[
        int,
        Option(
            "Notifications that wait for a callback, and open questions. Past it, the oldest notification is"
            " dropped, and a question is refused.",
            default=10_000,
            check=above_zero,
        ),
    ]
    protocol: Annotated[str | None, Option("Speak only this revision.", check=one_of(*SUPPORTED_VERSIONS))]
    info: Annotated[types.Implementation | None, Option("The `Implementation` that this client calls itself.")]
    capabilities: Annotated[dict[str, Any] | None, Option("What to declare besides what the callbacks imply.")]
    trust_hints: Annotated[
        bool,
        Option(
            "Believe the server's read-only and idempotent marks: such a call may be retried, and a read-only one"
            " needs no approval in an agent.",
            default=False,
        ),
    ]
    raise_errors: Annotated[bool, Option("Raise `ToolError` for a result with `is_error`.", default=False)]
    roots: Annotated[
        Sequence[RootLike] | os.PathLike[str] | None,
        Option("The folders that the server may work in, as paths, `file://` URIs or `Root` objects."),
    ]
    on_log: Annotated[
        Callable[[types.LogMessage], Any] | None, Option("Gets each `LogMessage`, with `level`, `data` and `logger`.")
    ]
    on_tools_changed: Annotated[Callable[..., Any] | None, _CHANGED]
    on_resources_changed: Annotated[Callable[..., Any] | None, _CHANGED]
    on_prompts_changed: Annotated[Callable[..., Any] | None, _CHANGED]
    on_resource_updated: Annotated[
        Callable[[str], Any] | None, Option("Gets the URI of a subscribed resource that has changed.")
    ]


NO_TIME_LIMITS: ClientOptions = {"timeout": None, "max_timeout": None, "start_timeout": None}
"""For a client in front of a mount, which has its own limits. A second set would end a call first, and hide why."""
