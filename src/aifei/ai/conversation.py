"""A conversation: plain data that can be stored and taken up in any process."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from . import saving
from .budget import Budget, Spent
from .messages import Message, ToolCall

ID_SEPARATOR = ">"  # It joins the id of an agent's call to the id of a call that this agent makes.


@dataclass
class OpenTurn:
    """What `Agent.resume` needs to know of an unfinished turn, besides its messages.

    Attributes:
        waiting: For the id of each call that waits for a person, the source and the real name of its tool.
        options: The sampling options that the turn was started with.
        output: The turn's own output schema, if it was given one.
        budget: The turn's own budget, if it was given one.
        spent: What the turn has spent so far.
        live_options: The names of the turn's own options that cannot be stored, and have to be given again.
        delegated: For the id of each unfinished call of an agent, that agent's conversation.
    """

    waiting: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    output: dict[str, Any] | None = None
    budget: Budget | None = None
    spent: Spent = field(default_factory=Spent)
    live_options: list[str] = field(default_factory=list)
    delegated: "dict[str, Conversation]" = field(default_factory=dict)


@dataclass
class Conversation:
    """The messages so far, and `state`, where an agent with an `output_key` leaves its answer.

    `open_turn` is None unless the last turn waits for approval or was interrupted. A conversation holds no live
    object, no credential and none of the `attrs`. `kept` has each result that the model got as an outline, by its id.
    """

    messages: list[Message] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    open_turn: OpenTurn | None = None
    kept: dict[str, str] = field(default_factory=dict, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Read a pickle. One from an earlier version lacks the newer fields, which get their defaults."""
        vars(self).update(vars(Conversation()) | state)

    @property
    def pending(self) -> list[ToolCall]:
        """The calls that wait for a person's decision, also those of the agents that this turn has called."""
        if self.open_turn is None:
            return []
        pending = []
        for call in unanswered(self.messages, self.open_turn.delegated):
            if inner := self.open_turn.delegated.get(call.id):
                pending += [inner_call(call, each) for each in inner.pending]
            elif call.id in self.open_turn.waiting:
                pending.append(call._detached())
        return pending

    def to_json(self) -> str:
        """Return the conversation as JSON text. Raises TypeError if a value in `state` has no JSON form."""
        return saving.dump({"version": saving.CONVERSATION_VERSION, **_data(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Conversation":
        """Read what `to_json` gave. Raises ValueError if the text is damaged or has a later format."""

        def read(data: saving.Json) -> Conversation:
            saving.check_version(data, saving.CONVERSATION_VERSION)
            return _conversation_from(cls, data)

        return saving.load(text, "conversation", read)


def _data(conversation: Conversation) -> saving.Json:
    turn, turn_data = conversation.open_turn, None
    if turn:
        delegated = {call_id: _data(inner) for call_id, inner in turn.delegated.items()}
        turn_data = msgspec.to_builtins(vars(turn) | {"delegated": {}}) | {"delegated": delegated}
    messages = [saving.message_data(message) for message in conversation.messages]
    return {"messages": messages, "state": conversation.state, "open_turn": turn_data, "kept": conversation.kept}


def _conversation_from(kind: type[Conversation], data: saving.Json) -> Conversation:
    conversation = kind([saving.message_from(message) for message in data["messages"]], dict(data["state"]))
    conversation.kept = msgspec.convert(data.get("kept", {}), dict[str, str])
    if (turn := data["open_turn"]) is not None:
        conversation.open_turn = OpenTurn(
            msgspec.convert(turn.get("waiting", {}), dict[str, tuple[str | None, str]]),
            msgspec.convert(turn.get("options", {}), dict[str, Any]),
            msgspec.convert(turn.get("output"), dict[str, Any] | None),
            msgspec.convert(turn.get("budget"), Budget | None),
            msgspec.convert(turn.get("spent", {}), Spent),
            msgspec.convert(turn.get("live_options", []), list[str]),
            {call_id: _conversation_from(Conversation, inner) for call_id, inner in turn.get("delegated", {}).items()},
        )
    return conversation


def inner_call(outer: ToolCall, call: ToolCall) -> ToolCall:
    """Return a call that an agent makes, under the id that it has in the turn that called this agent."""
    return replace(call, id=f"{outer.id}{ID_SEPARATOR}{call.id}")


def unanswered(messages: list[Message], unfinished: Container[str] = ()) -> list[ToolCall]:
    """Return the calls of the last step that have no result yet, or whose id is among the `unfinished`."""
    answered = set()
    for message in reversed(messages):
        if message.call:
            answered.add(message.call.id)
        elif message.role != "system":
            return [call for call in message.tool_calls if call.id not in answered or call.id in unfinished]
    return []
