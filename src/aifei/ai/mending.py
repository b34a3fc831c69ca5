"""Mending the answers of servers that speak OpenAI's dialects loosely, wherever their meaning is plain.

That covers a call with no id or a repeated one, arguments as an object or encoded twice, streamed calls that share an
index, partial usage, an error under the status 200, and vectors out of order.
"""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx2
import msgspec

from .endpoint import CHAT_COMPLETIONS

Json = dict[str, Any]
_ODD_SHAPE = (ValueError, KeyError, TypeError, AttributeError)  # Such an answer is left for the SDK to report.


async def mended(response: httpx2.Response, dialect: str, streaming: bool) -> httpx2.Response:
    """Return a successful response in the form that OpenAI would have given it."""
    if response.url.path.endswith("/embeddings"):
        return _with_body(response, content=_in_order(await response.aread()))
    is_chat = dialect in CHAT_COMPLETIONS
    if not is_chat and dialect != "openai-responses":
        return response
    if streaming and is_chat:
        return _with_body(response, stream=_MendedStream(response, {b'"tool_calls"': _CallIndexes().mend}))
    if streaming:
        menders = {b'"call_id"': _give_item_an_id, b'"response"': _give_response_an_output}
        return _with_body(response, stream=_MendedStream(response, menders))
    content = await response.aread()
    with contextlib.suppress(*_ODD_SHAPE):
        body = json.loads(content)
        if not is_chat:
            _mend_response(body)
        elif (error := body.get("error")) and not body.get("choices"):  # A gateway sent its status before it failed.
            code = error.get("code") if isinstance(error, dict) else None
            return _with_body(response, code if code in range(400, 600) else 502, content=content)
        else:
            _mend_completion(body)
        content = json.dumps(body).encode()
    return _with_body(response, content=content)


def _with_body(response: httpx2.Response, status: int | None = None, **body: Any) -> httpx2.Response:
    """Return a response with another body, which is no longer compressed."""
    stale = (b"content-length", b"content-encoding", b"transfer-encoding")
    headers = [(name, value) for name, value in response.headers.raw if name.lower() not in stale]
    return httpx2.Response(status or response.status_code, headers=headers, request=response.request, **body)


def _in_order(content: bytes) -> bytes:
    """Sort vectors by their `index`. A server may list them as they are finished, and pydantic-ai does not look."""
    try:
        body: Json = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        vectors = msgspec.json.decode(body["data"], type=list[dict[str, msgspec.Raw]])
        body["data"] = sorted(vectors, key=lambda vector: int(bytes(vector["index"])))
    except _ODD_SHAPE:
        return content
    return msgspec.json.encode(body)


def _mend_response(body: Json) -> None:
    """Put in the empty lists that a Responses server left out, since pydantic-ai walks them unchecked."""
    for item in body["output"]:
        if item["type"] == "reasoning":
            item["summary"] = item.get("summary") or []
        elif item["type"] == "message":
            for part in item["content"]:
                part["annotations"] = part.get("annotations") or []


def _mend_completion(body: Json) -> None:
    for choice in body["choices"]:
        for call in choice["message"].get("tool_calls") or ():
            call["id"] = call.get("id") or ""  # The adapter gives it one.
            _make_arguments_text(call)
            if (function := call.get("function")) and function.get("arguments") is None:
                function["arguments"] = "{}"
    if usage := body.get("usage"):
        counts = {name: usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")}
        usage |= counts | {"total_tokens": usage.get("total_tokens") or sum(counts.values())}


def _make_arguments_text(call: Json) -> None:
    """Some builds of llama.cpp give a call's arguments as an object."""
    function = call.get("function") or {}
    if isinstance(function.get("arguments"), dict):
        function["arguments"] = json.dumps(function["arguments"])


def _give_item_an_id(event: Json) -> None:
    """In llama.cpp's Responses stream a call has no `id`, and without one its arguments would be lost."""
    event["item"]["id"] = event["item"].get("id") or event["item"]["call_id"]


def _give_response_an_output(event: Json) -> None:
    """A server that has streamed the items may not list them again in its last event."""
    event["response"]["output"] = event["response"].get("output") or []


@dataclass
class _OpenCall:
    """What a stream has said of one call so far."""

    id: str | None
    index: int
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    def is_followed_by(self, call_id: str | None, name: str, piece: str) -> bool:
        """Whether a piece that has this call's index starts another call."""
        if not name:
            return False
        if call_id and call_id != self.id:
            return True
        # With no id to go by, both must be whole. One that only repeats or extends this call must not run as well.
        with contextlib.suppress(*_ODD_SHAPE):
            later, earlier = json.loads(piece).items(), json.loads("".join(self.pieces)).items()
            return name != self.name or not earlier <= later
        return False


class _CallIndexes:
    """Numbers the calls of one stream. Ollama may give each the index 0, which would run them together into one."""

    def __init__(self) -> None:
        self._count = 0
        self._open: dict[int | None, _OpenCall] = {}  # By the server's index.

    def mend(self, chunk: Json) -> None:
        for call in chunk["choices"][0]["delta"]["tool_calls"]:
            _make_arguments_text(call)
            index, call_id, function = call.get("index"), call.get("id"), call.get("function") or {}
            name, piece = function.get("name") or "", function.get("arguments") or ""
            if index not in self._open or self._open[index].is_followed_by(call_id, name, piece):
                self._open[index] = _OpenCall(call_id, self._count)
                self._count += 1
            current = self._open[index]
            if name == current.name:  # Some servers repeat it in every piece, and pydantic-ai would join them all.
                function.pop("name", None)
            else:
                current.name += name
            current.pieces.append(piece)
            call["index"] = current.index


class _MendedStream(httpx2.AsyncByteStream):
    """An event stream in which each of `menders` changes the events that hold its key."""

    def __init__(self, response: httpx2.Response, menders: Mapping[bytes, Callable[[Json], None]]) -> None:
        self._response, self._menders = response, menders

    async def __aiter__(self) -> AsyncIterator[bytes]:
        waiting = bytearray()
        async for chunk in self._response.aiter_bytes():
            waiting += chunk
            if b"\n" in chunk:
                *lines, waiting = waiting.split(b"\n")
                yield b"".join(self._line(bytes(line)) + b"\n" for line in lines)
        yield self._line(bytes(waiting))

    def _line(self, line: bytes) -> bytes:
        for marker, mend in self._menders.items():
            if line.startswith(b"data:") and marker in line:
                with contextlib.suppress(*_ODD_SHAPE, IndexError):
                    mend(event := json.loads(line[5:]))
                    line = b"data: " + json.dumps(event).encode()
        return line

    async def aclose(self) -> None:
        await self._response.aclose()
