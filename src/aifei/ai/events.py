"""What a turn yields and returns, and the JSON form of each."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from ..redaction import without_link_secrets
from . import saving
from .messages import Message, ToolCall, ToolResult, Usage
from .saving import Json

if TYPE_CHECKING:  # Python 3.11 has no TypeForm and no defaults of type variables. Only type checkers need them.
    import typing_extensions

    OutputT = typing_extensions.TypeVar("OutputT", default=Any)
    TurnOutputT = typing_extensions.TypeVar("TurnOutputT", default=Any)
    OutputSchema: TypeAlias = typing_extensions.TypeForm[OutputT] | UnionType | Mapping[str, Any] | str | None
else:
    OutputT, TurnOutputT = TypeVar("OutputT"), TypeVar("TurnOutputT")
    OutputSchema = type[OutputT] | UnionType | Mapping[str, Any] | str | None


@dataclass(frozen=True)
class Reasoning:
    """A piece of the model's thinking, where its vendor shows it. `call` is set if an agent that is a tool thinks."""

    text: str
    call: ToolCall | None = None


@dataclass(frozen=True)
class ToolProgress:
    """How far a running call has come."""

    call: ToolCall
    done: float
    total: float | None = None
    message: str | None = None


@dataclass(frozen=True)
class Failure:
    """A tool provider or talent that a turn went on without."""

    source: str
    error: Exception

    def __str__(self) -> str:
        return f"{self.source}: {str(self.error) or type(self.error).__name__}"

    @property
    def _for_log(self) -> str:
        """The text without the queries of its URLs. A link in it may be one that logs its user in."""
        return without_link_secrets(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored_failure, (self.source, _error_name(self))


class _StoredError(Exception):
    """Stands for a failure's error once it is stored. Only the class is named, since the text may hold a secret."""


def _stored_failure(source: str, name: str) -> Failure:
    return Failure(source, _StoredError(name))


def _error_name(failure: Failure) -> str:
    return str(failure.error) if isinstance(failure.error, _StoredError) else type(failure.error).__name__


@dataclass(frozen=True)
class Cut:
    """What a turn did not send, so that its requests would fit the context. The conversation still has it all."""

    dropped_turns: int = 0
    shortened_results: int = 0


@dataclass
class Reply(Generic[OutputT]):
    """A model's answer.

    Attributes:
        usage: The tokens of all the turn's requests, also those of the agents that it called.
        messages: What the turn added after the prompt.
        tool_calls: The calls that are left to the caller, when automatic tool calls are off.
        finish_reason: "stop", "length", "content_filter", "tool_call" or "error".
        output: The checked answer, if there is an output schema. It is None while calls are pending.
        failures: The providers and talents that were left out.
        pending: The calls that wait for a person. `Agent.resume` goes on from there.
        cut: What was not sent for lack of room, or None.
        model: The name of the model that answered, which may be a fallback.
    """

    text: str
    usage: Usage = field(default_factory=Usage)
    messages: list[Message] = field(default_factory=list, repr=False)
    tool_calls: Sequence[ToolCall] = ()
    finish_reason: str | None = None
    output: OutputT = None  # type: ignore[assignment]
    failures: Sequence[Failure] = ()
    pending: Sequence[ToolCall] = ()
    cut: Cut | None = None
    model: str | None = None

    def to_json(self) -> str:
        """Return the reply as JSON text, as `event_to_json` does."""
        return event_to_json(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Reply":
        """Read what `to_json` gave. `output` comes back as plain data. Raises ValueError for anything else."""
        return saving.load(text, "reply", _reply_from)


Event = str | Reasoning | ToolCall | ToolProgress | ToolResult | Failure | Reply
"""What a stream yields. A `str` is a piece of the answer, and the `Reply` comes last."""


def event_to_json(event: Event) -> str:
    """Return an event as one line of JSON: an object whose `type` says which it is. NaN becomes null."""
    text = saving.dump(_data(event))
    if "NaN" in text or "Infinity" in text:  # Python reads these as numbers, but a browser refuses the whole line.
        return saving.dump(json.loads(text, parse_constant=lambda name: None))
    return text


def event_from_json(text: str | bytes) -> Event:
    """Read what `event_to_json` gave. Raises ValueError for anything else."""
    return saving.load(text, "event", _event_from)


def _data(event: Event) -> Json:
    match event:
        case str():
            return {"type": "text", "text": event}
        case Reasoning():
            return {"type": "reasoning", "text": event.text} | (
                {"call": saving.call_data(event.call)} if event.call else {}
            )
        case ToolCall():
            return {"type": "tool_call", **saving.call_data(event)}
        case ToolProgress():
            return {"type": "tool_progress", **vars(event), "call": saving.call_data(event.call)}
        case ToolResult():
            return {
                "type": "tool_result",
                "call": event.call and saving.call_data(event.call),
                "text": event.text,
                "content": saving.parts_data(event.content),
                "structured": event.structured,
                "is_error": event.is_error,
            }
        case Failure():
            return {"type": "failure", "source": event.source, "error": _error_name(event)}
        case Reply():
            return {"type": "reply", "version": saving.REPLY_VERSION, **vars(event)} | {
                "usage": asdict(event.usage),
                "messages": [saving.message_data(message) for message in event.messages],
                "tool_calls": [saving.call_data(call) for call in event.tool_calls],
                "pending": [saving.call_data(call) for call in event.pending],
                "failures": [_data(failure) for failure in event.failures],
                "cut": event.cut and asdict(event.cut),
            }
    raise TypeError(f"A {type(event).__name__} is not an event of a stream.")


def _event_from(data: Json) -> Event:
    match data["type"]:
        case "text":
            return str(data["text"])
        case "reasoning":
            return Reasoning(data["text"], saving.call_from(data["call"]) if "call" in data else None)
        case "tool_call":
            return saving.call_from(data)
        case "tool_progress":
            return ToolProgress(saving.call_from(data["call"]), data["done"], data["total"], data["message"])
        case "tool_result":
            call = data["call"] and saving.call_from(data["call"])
            return ToolResult(saving.parts_from(data["content"]), data["structured"], data["is_error"], call)
        case "failure":
            return _stored_failure(data["source"], data["error"])
        case "reply":
            return _reply_from(data)
    raise ValueError(f"its type is {data['type']!r}")


def _reply_from(data: Json) -> Reply:
    saving.check_version(data, saving.REPLY_VERSION)
    return Reply(
        data["text"],
        Usage(**data["usage"]),
        [saving.message_from(message) for message in data["messages"]],
        [saving.call_from(call) for call in data["tool_calls"]] or (),
        data["finish_reason"],
        data["output"],
        [_stored_failure(failure["source"], failure["error"]) for failure in data["failures"]],
        [saving.call_from(call) for call in data["pending"]] or (),
        data["cut"] and Cut(**data["cut"]),
        data["model"],
    )
