"""Streamable HTTP: a request is a POST, and its reply is JSON or an event stream."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from msgspec import UNSET

from .... import wire
from ....web import HttpError, Response
from ...protocol import errors, headers, messages
from ...protocol.errors import TransportError
from ...protocol.framing import EventReader, TooLarge
from ...protocol.messages import Message
from ..call import Call
from .lenience import usual_reply
from .link import Link
from .peer import HttpPeer, transport_error

_STREAM = "text/event-stream"
_POST = {"content-type": "application/json", "accept": f"application/json, {_STREAM}"}
_ABOUT_SESSIONS = (-32000, -32001, errors.INVALID_REQUEST)  # The codes that the official SDKs give a lost session.


class HttpLink(Link):
    """The link of streamable HTTP."""

    mirrors_headers = True
    _session_id: str | None = None
    _had_stream = False

    def __init__(self, peer: HttpPeer) -> None:
        super().__init__(str(peer.address), peer.limit, peer.secrets)
        self._peer = peer
        self._responses: set[Response] = set()
        self._standing = EventReader(peer.limit)

    async def open(self) -> None:
        """Do nothing, since each request makes its own connection."""

    def _headers(self, base: dict[str, str]) -> dict[str, str]:
        sent = base.copy()
        if self.version >= "2025-06-18":
            sent["mcp-protocol-version"] = self.version
        if self._session_id:
            sent["mcp-session-id"] = self._session_id
        return sent

    def _request_headers(self, call: Call, mirrors: headers.Mirrors | None) -> dict[str, str]:
        sent = self._headers(_POST)
        if self.stateless:
            sent["mcp-method"] = call.method
            if (name := _name_in(call)) is not None:
                sent["mcp-name"] = headers.encode_value(name)
            if call.caller:
                sent |= call.caller.mirrored_headers
            if mirrors:
                pairs = headers.mirrored(mirrors, messages.plain(call.params.get("arguments")))
                sent |= {name: headers.encode_value(value) for name, value in pairs if value is not None}
        return sent

    async def request(self, id: int, data: bytes, call: Call, mirrors: headers.Mirrors | None = None) -> Message:
        """Send an encoded request and return its reply. Cancelling this cancels the request."""
        is_traced = wire.enabled()
        is_plain = not (mirrors or call.credentials or call.turned_away or is_traced)
        self.calls[id] = call
        response = None
        try:
            if is_plain and (post := self._peer.prepared.get(call.tool)):
                response = await post(data)
                if response.status in (307, 308):  # Nothing has run, so the request can go the long way.
                    response.close()
                    self._peer.prepared.clear()
                    response = None
            if response is None:
                sent = self._request_headers(call, mirrors)
                response = await self._peer.send("POST", sent, data, call, prepare=call.tool if is_plain else None)
                if call.method == "initialize" and response.status < 300:
                    self._session_id = response.headers.get("mcp-session-id")
            is_json = response.headers.get("content-type") == "application/json"
            if not is_json and response.status < 300 and response.media_type == _STREAM:
                stream, response = response, None
                return await self._read_stream(stream, id, call)
            if (body := response.read_if_here(self.limit)) is None:
                self._responses.add(response)
                body = await self._peer.body(response)
            elif response.status == 200 and not is_traced and (reply := usual_reply(body)) and reply.id == id:
                response = None  # Its connection is free already.
                return reply
            return await self._reply_in(response, body, id, call)
        except HttpError as error:
            raise transport_error(error) from None
        except asyncio.CancelledError:
            if not self.stateless:  # There, closing the response is the cancellation.
                self._cancel(id, call)
            raise
        finally:
            del self.calls[id]
            if response:
                self._responses.discard(response)
                response.close()

    async def _reply_in(self, response: Response, body: bytes, id: int, call: Call) -> Message:
        """Return the reply in a whole response, however sloppy it is. Raise `TransportError` if there is none."""
        status = response.status
        if body.startswith((b"event:", b"data:", b"id:")):  # This is an event stream under another media type.
            events = EventReader(self.limit).feed(body + b"\n\n")
        else:
            events = [(b"message", body)]
        if status < 300:
            if reply := self._sort(events, id, call):
                return reply
            raise await self._peer.refusal(response, body)
        reply = next((each for event in events for each in self._messages_in(*event) if each.error), None)
        error = reply.error if reply else None
        if reply and error and (error.exception().refused or error.code == errors.UNSUPPORTED_VERSION):
            return reply
        answered = reply is not None and reply.id == id
        refusal = await self._peer.refusal(response, body)
        if status in (400, 404) and await self._is_stale(status, error if answered else None, call):
            self.lose(refusal)
        elif reply and answered and (status in (400, 404, 422) or (status == 500 and self._peer.bound)):
            return reply
        raise refusal

    async def _is_stale(self, status: int, answer: messages.ErrorBody | None, call: Call) -> bool:
        """Tell whether a 400 or 404 means that this is no longer the server or the session that we negotiated with.

        `answer` is the error, if it names our request. It may then have come from a handler that has run.
        """
        if call.method == "server/discover" or not (self.stateless or self._session_id):
            return False
        if answer is None and (self.stateless or status == 404):
            return True
        if answer and answer.code not in _ABOUT_SESSIONS and (self.stateless or status == 400):
            return False
        # Many servers send a 400 for a forgotten session. A request that does nothing shows whether this is one.
        method = "server/discover" if self.stateless else "ping"
        meta = {messages.VERSION_KEY: self.version, messages.CAPABILITIES_KEY: {}}
        data = messages.request("check", method, {"_meta": meta} if self.stateless else {})
        try:
            sent = self._headers(_POST) | ({"mcp-method": method} if self.stateless else {})
            with await self._peer.send("POST", sent, data, call) as response:
                if response.status not in (400, 404):
                    return False
                replies = self._messages_in(b"message", await self._peer.body(response))
        except TransportError:
            return False
        lacks_ping = any(each.error and each.error.code == errors.METHOD_NOT_FOUND for each in replies)
        return self.stateless or not lacks_ping

    def _sort(self, events: list[tuple[bytes, bytes]], id: int | None, call: Call | None) -> Message | None:
        """Pass on the server's own messages, and return the reply to `id` if it is among these."""
        reply = None
        for name, data in events:
            for message in self._messages_in(name, data):
                if message.method is not None:
                    self.on_message(message, call)
                elif id is not None and (message.id == id or (message.error and message.id in (None, UNSET))):
                    reply = message
        return reply

    async def _read_stream(self, response: Response, id: int, call: Call) -> Message:
        reader = EventReader(self.limit)
        while True:
            try:
                if reply := await self._pump(response, reader, id, call):
                    return reply
                problem = f"{self._peer.address} ended the stream with no readable reply."
                failure = TransportError(problem, maybe_executed=True, status=200)
            except TooLarge:
                raise
            except TransportError as error:
                failure = error
            if self.stateless or reader.last_id is None or self.lost:
                raise failure
            await asyncio.sleep(0.25 if reader.retry is None else reader.retry)
            try:
                response = await self._open_stream(reader, call)
            except TransportError as error:
                raise TransportError(f"{failure} Resuming failed: {error}", maybe_executed=True) from None

    async def _pump(self, response: Response, reader: EventReader, id: int | None, call: Call | None) -> Message | None:
        """Pass on a stream's messages until the reply to `id`, or its end."""
        self._responses.add(response)
        reply = None
        try:
            async with contextlib.aclosing(self._peer.events(response, reader)) as chunks:
                async for events in chunks:
                    if reply := self._sort(events, id, call):
                        return reply
            # Some servers leave out the blank line after the last event. Its id does not count, as it may be cut off.
            last_id = reader.last_id
            rest, reader.last_id = reader.feed(b"\n\n"), last_id
            return self._sort(rest, id, call)
        finally:
            self._responses.discard(response)
            if reply and not response.finished:
                self._in_background(_drain(response))  # The connection can then be used again.
            else:
                response.close()

    def _messages_in(self, name: bytes, data: bytes) -> list[Message]:
        try:
            return self._decode(data) if name == b"message" else []
        except messages.BadMessage:
            return []

    async def _open_stream(self, reader: EventReader, call: Call | None) -> Response:
        reader.restart()
        sent = self._headers({"accept": _STREAM} | ({"last-event-id": reader.last_id} if reader.last_id else {}))
        response = await self._peer.send("GET", sent, None, call)
        if response.status == 200 and response.media_type == _STREAM:
            return response
        refusal = await self._peer.refusal(response)
        # A server with no route for GET says 404 too, so that counts only once it has given us a stream.
        if response.status in (400, 404) and self._had_stream and self._session_id:
            self.lose(refusal)
        raise refusal

    async def listen(self, opened: Callable[[], None]) -> None:
        """Read the handshake era's standing stream until it ends."""
        response = await self._open_stream(self._standing, None)
        self._had_stream = True
        opened()
        await self._pump(response, self._standing, None, None)
        await asyncio.sleep(self._standing.retry or 0)

    async def send(self, data: bytes, call: Call | None = None) -> None:
        """Send a notification or an answer."""
        response = await self._peer.send("POST", self._headers(_POST), data, call)
        if response.status >= 300:
            raise await self._peer.refusal(response)
        response.close()

    async def close(self) -> None:
        """Fail what is in flight, and release everything."""
        try:
            if self.lost is None and self._session_id:
                for id, call in self.calls.items():
                    self._cancel(id, call)
                await self._finish_background()
                self._in_background(self._end_session())
            self.lose(TransportError("The connection was closed."))
            await self._finish_background()
        finally:
            for response in list(self._responses):
                response.abort()
            self._peer.close()
            self._fail_all()

    async def _end_session(self) -> None:
        (await self._peer.send("DELETE", self._headers({}), None, None)).close()


def _name_in(call: Call) -> Any:
    """Return the parameter that `Mcp-Name` repeats. An extension's methods name things as those of the core do."""
    if field := headers.NAMED_BY.get(call.method):
        return call.params.get(field)
    given = (messages.plain(call.params[it]) for it in dict.fromkeys(headers.NAMED_BY.values()) if it in call.params)
    return next((value for value in given if isinstance(value, str)), None)


async def _drain(response: Response) -> None:
    with response, contextlib.suppress(HttpError):
        async with asyncio.timeout(0.25):
            while await response.chunk():
                pass
