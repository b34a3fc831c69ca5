"""Keeping a turn's large results in its conversation, where the model can read them with `read_result`."""

from collections.abc import Sequence
from typing import Any

from .. import concurrency
from ..functions import ArgumentError, Function, ToolError
from .conversation import Conversation
from .messages import Media, Message, Prompt, ToolCall, ToolResult, sendable
from .selection import Selection
from .settings import ModelSettings
from .tools import FunctionTool, result_message

_MOST_KEPT_CHARS = 20_000_000  # In one conversation. Past this, the oldest results go.
_CHARS_PER_TOKEN = 3


class Keeping:
    """Makes the messages of one turn's results. The turn gets `read_result` once there is something to read.

    A result is kept if it has more than `max_chars` characters, or would fill over half of a model's context. One
    that only a request cuts is whole among the messages, and is read under its call's id.

    Attributes:
        reader: The name that `read_result` has or will get, or None if the turn cannot have it.
    """

    def __init__(
        self,
        conversation: Conversation,
        selection: Selection,
        models: Sequence[ModelSettings],
        max_chars: int,
        max_media_bytes: int,
        run_tools: bool,
    ) -> None:
        self._conversation, self._kept, self._selection = conversation, conversation.kept, selection
        self._max_chars, self._max_media_bytes = max_chars, max_media_bytes
        halves = [model.context_length * _CHARS_PER_TOKEN // 2 for model in models if model.context_length]
        self._limit = min([max_chars, *halves])
        has_room = all(selection.has_room(model) for model in models)
        self.reader = selection.free_name("read_result") if run_tools and has_room else None

    def offer_reader(self) -> str:
        """Add `read_result` to the turn's tools, and return the name that it has there."""
        if self._selection.reader_name is None:
            from ..kept import read, read_result

            checked = Function(read_result)

            async def handler(arguments: dict[str, Any], prompt: Prompt) -> str:
                try:
                    given = checked.bind(arguments)
                except ArgumentError as error:
                    raise ToolError(str(error)) from None
                page: str = await concurrency.call(read, self._text(given.pop("id")), self._limit, **given)
                return page

            tool = FunctionTool(checked.name, checked.description or "", checked.input_schema, handler, read_only=True)
            return self._selection.add_reader(tool)
        return self._selection.reader_name

    def begin(self) -> None:
        """Let the turn read what earlier turns have kept."""
        if self._kept and self.reader:
            self.offer_reader()

    def _text(self, id: str) -> str:
        if id in self._kept:
            return self._kept[id]
        for message in reversed(self._conversation.messages):
            if message.call and message.call.id == id:
                return message.text
        newest = f"; the newest are {', '.join(list(self._kept)[-5:])}" if self._kept else ""
        raise ToolError(f"no result is kept under this id{newest}")

    def message(self, call: ToolCall, result: ToolResult) -> Message:
        """Return the message that gives the model a result, or its outline."""
        whole = result.text
        is_read = call.name == self._selection.reader_name
        if self._selection.is_own(call.tool) or len(whole) <= self._limit or not self.reader:
            return result_message(call, result, len(whole) if is_read else self._max_chars, self._max_media_bytes)
        from ..kept import outline, separate

        text, notes = separate([part for part in result.content if isinstance(part, str) and part] or [whole])
        shown = "\n".join([*notes, outline(text, self._keep(text), self.offer_reader(), self._limit)])
        shown = ToolResult.error(shown).text if result.is_error else shown
        media = [part for part in result.content if isinstance(part, Media)]
        outlined = ToolResult([shown, *media], is_error=result.is_error)
        return result_message(call, outlined, len(shown), self._max_media_bytes)

    def _keep(self, text: str) -> str:
        kept = self._kept
        id = f"r{max((int(key[1:]) for key in kept if key[1:].isdecimal()), default=0) + 1}"
        kept[id] = sendable(text)
        while len(kept) > 1 and sum(map(len, kept.values())) > _MOST_KEPT_CHARS:
            del kept[next(iter(kept))]
        return id
