"""Which messages a request sends, and how they are made to fit the model's context."""

from collections.abc import Sequence

from .conversation import unanswered
from .events import Cut
from .messages import Media, Message, ToolResult
from .tools import result_message

DID_NOT_RUN = ToolResult.error("interrupted; the tool did not run")

_BYTES_PER_TOKEN = 3  # This errs on the safe side for English, and is about right for Chinese and code.
_MEDIA_TOKENS = 1000
_MESSAGE_TOKENS = 4
_CALL_TOKENS = 30
_OLD_RESULT_TOKENS = 150  # An old result that has to give way keeps this much.
_LEAST_RESULT_TOKENS = 50
_INTERRUPTED_CHARS = 2000


def tokens_of(messages: Sequence[Message]) -> int:
    """Estimate how much of a model's context these messages take."""
    return sum(map(_tokens, messages))


def _tokens(message: Message) -> int:
    text = message.text + "".join(str(call.arguments) for call in message.tool_calls)
    media = sum(isinstance(part, Media) for part in message.parts)
    overhead = _MESSAGE_TOKENS + _MEDIA_TOKENS * media + _CALL_TOKENS * len(message.tool_calls)
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + overhead


class Window:
    """The system prompt and the earlier turns of a conversation.

    `size` is the most earlier messages to send. Only whole turns are left out, and system messages never are.
    A result that is cut says how to get the rest with the tool `reader`, if there is one.

    Attributes:
        cuts_history: Whether a result of an unfinished turn is cut, whatever the room.
    """

    def __init__(self, system: Message, history: Sequence[Message], size: int | None, reader: str | None) -> None:
        turns: list[list[Message]] = []
        for message in history:
            if message.role == "user" or not turns:
                turns.append([])
            turns[-1].append(message)
        start, count = len(turns), 0
        while start:
            count += sum(message.role != "system" for message in turns[start - 1])
            if size is not None and count > size:
                break
            start -= 1
        self._head = [system, *_system_messages(turns[:start])]
        self._turns = [_closed(turn, reader) for turn in turns[start:]]
        self._reader = reader
        self.cuts_history = any(
            message.call and len(message.text) > _INTERRUPTED_CHARS
            for turn, closed in zip(turns[start:], self._turns, strict=True)
            if closed is not turn
            for message in turn
        )

    def fit(self, current: Sequence[Message], room: int | None) -> tuple[list[Message], Cut]:
        """Return what to send for the `current` turn, in about `room` tokens if that can be done, and what was cut.

        Old results are shortened first. Then the oldest turns are dropped, but only to give the newest results half
        of the room, so one large result never costs the whole history. Those results get all that is left.
        """
        whole = [*self._head, *(message for turn in self._turns for message in turn), *current]
        if room is None or (excess := tokens_of(whole) - room) <= 0:
            return whole, Cut()
        end = len(current)
        while end and current[end - 1].role == "tool":
            end -= 1
        turns, now, newest = [list(turn) for turn in self._turns], list(current[:end]), current[end:]
        for messages in (*turns, now):
            excess = _shorten_results(messages, excess, _OLD_RESULT_TOKENS, self._reader)

        least = sum(min(_tokens(result), _LEAST_RESULT_TOKENS) for result in newest)
        fixed = tokens_of(self._head) + tokens_of(_system_messages(turns))
        _shorten_results(now, fixed + tokens_of(now) + least - room, _LEAST_RESULT_TOKENS, self._reader)
        left = room - fixed - tokens_of(now)
        share, start = min(tokens_of(newest), left // 2), len(turns)
        while start:
            cost = tokens_of([message for message in turns[start - 1] if message.role != "system"])
            if left - cost < (least if start == len(turns) else share):
                break
            left, start = left - cost, start - 1

        kept = [message for turn in turns[start:] for message in turn]
        sent = [*self._head, *_system_messages(turns[:start]), *kept, *now, *_shared(newest, left, self._reader)]
        unchanged = set(map(id, whole))
        return sent, Cut(start, sum(id(message) not in unchanged for message in sent))


def _system_messages(turns: Sequence[Sequence[Message]]) -> list[Message]:
    return [message for turn in turns for message in turn if message.role == "system"]


def _closed(turn: list[Message], reader: str | None) -> list[Message]:
    """Return a turn as a vendor takes it. One that was left unfinished gets an answer to each call, and an end."""
    spoken = [message for message in turn if message.role != "system"]
    if not spoken or not (spoken[-1].call or spoken[-1].tool_calls):
        return turn
    missing = [result_message(call, DID_NOT_RUN, _INTERRUPTED_CHARS, 0) for call in unanswered(spoken)]
    # A result's size or its image may be why the turn failed, and must not fail the later ones.
    closed = in_call_order([*(_cut(message, _INTERRUPTED_CHARS, 0, reader) for message in spoken), *missing])
    return [*_system_messages([turn]), *closed, Message("assistant", "[I was interrupted here.]")]


def in_call_order(messages: list[Message]) -> list[Message]:
    """Return the messages with the last step's results in the order of its calls, which Gemini requires."""
    start = len(messages)
    while start > 1 and messages[start - 1].call:
        start -= 1
    places = {call.id: place for place, call in enumerate(messages[start - 1].tool_calls)}
    results = sorted(messages[start:], key=lambda result: places.get(result.call.id, 0) if result.call else 0)
    return messages[:start] + results


def _shorten_results(messages: list[Message], excess: int, most: int, reader: str | None) -> int:
    """Shorten results in place, oldest first, until `excess` tokens are saved. Return what is still to be saved."""
    for index, message in enumerate(messages):
        if excess > 0 and message.call and (size := _tokens(message)) > most:
            messages[index] = _within(message, max(most, size - excess), reader)
            excess -= size - _tokens(messages[index])
    return excess


def _shared(results: Sequence[Message], room: int, reader: str | None) -> list[Message]:
    """Share the room among results. The small ones stay whole, and the large ones get equal parts of the rest."""
    fitted = list(results)
    for done, index in enumerate(sorted(range(len(results)), key=lambda index: _tokens(results[index]))):
        fitted[index] = _within(results[index], max(room // (len(results) - done), _LEAST_RESULT_TOKENS), reader)
        room -= _tokens(fitted[index])
    return fitted


def _within(result: Message, most: int, reader: str | None) -> Message:
    if _tokens(result) <= most:
        return result
    sizes = [len(part.data) for part in result.parts if isinstance(part, Media)]
    keeps_media = len(sizes) * _MEDIA_TOKENS <= most // 2
    notes = 25 + len(_hint(result, reader)) // _BYTES_PER_TOKEN + len(sizes) * (_MEDIA_TOKENS if keeps_media else 20)
    data, half = result.text.encode(errors="replace"), max(most - notes, 0) * _BYTES_PER_TOKEN // 2
    chars = 2 * min(len(end.decode(errors="ignore")) for end in (data[:half], data[max(len(data) - half, 0) :]))
    return _cut(result, chars, sum(sizes) if keeps_media else 0, reader)


def _hint(message: Message, reader: str | None) -> str:
    return f' To see them, call {reader} with id="{message.call.id}".' if reader and message.call else ""


def _cut(message: Message, chars: int, media_bytes: int, reader: str | None) -> Message:
    if message.call is None:
        return message
    result = ToolResult(list(message.parts), is_error=message.is_error)
    return result_message(message.call, result, chars, media_bytes, _hint(message, reader))
