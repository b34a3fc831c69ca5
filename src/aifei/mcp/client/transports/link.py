"""A link carries requests to one server and brings back what it says."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from .... import wire
from ....concurrency import spawn
from ....redaction import Secrets
from ...protocol import messages
from ...protocol.errors import TransportError
from ...protocol.headers import Mirrors
from ...protocol.messages import Message
from ..call import Call
from . import lenience


class Link:
    """What the links of all transports share. `name` is the server's place, and `limit` the largest message.

    `secrets` are the credentials that a gateway has given the server. The session blanks them in all that it says.
    """

    mirrors_headers = False

    def __init__(self, name: str, limit: int, secrets: Secrets | None) -> None:
        self.name, self.limit, self.secrets = name, limit, secrets
        self.version, self.stateless = "", False
        self.lost: TransportError | None = None
        self.calls: dict[Any, Call] = {}
        self._background: set[asyncio.Task[None]] = set()

    def attach(self, on_message: Callable[[Message, Call | None], None], on_lost: Callable[[], None]) -> None:
        """Give the link to its session, once and before `open`.

        `on_message` gets each request or notification from the server, and its call if that is certain.
        """
        self.on_message, self.on_lost = on_message, on_lost

    async def open(self) -> None:
        """Connect. Raises `TransportError`."""
        raise NotImplementedError

    async def request(self, id: int, data: bytes, call: Call, mirrors: Mirrors | None = None) -> Message:
        """Send an encoded request and return its reply. Cancelling this cancels the request."""
        raise NotImplementedError

    async def send(self, data: bytes, call: Call | None = None) -> None:
        """Send a notification or an answer."""
        raise NotImplementedError

    async def close(self) -> None:
        """Fail what is in flight, and release everything."""
        raise NotImplementedError

    def lose(self, error: TransportError) -> None:
        """Take note that the link is broken for good."""
        if self.lost is None:
            self.lost = error
            self.on_lost()

    def send_soon(self, data: bytes, call: Call | None = None) -> None:
        """Send a message without waiting, and ignore a failure."""
        self._in_background(self.send(data, call))

    def answer_soon(self, data: bytes, call: Call | None) -> None:
        """Send an answer without waiting. If it is lost, fail its call at once and not only when its clock runs out."""

        async def deliver() -> None:
            for again in (False, True):  # An answer that arrives twice does no harm.
                try:
                    return await self.send(data, call)
                except TransportError as error:
                    if again and error.status != 400:  # A 400 says that it is no longer wanted.
                        self._fail(call, TransportError(f"An answer was lost. {error}", maybe_executed=True))

        self._in_background(deliver())

    def _fail(self, call: Call | None, error: TransportError) -> None:
        if call and call in self.calls.values():
            call.fail(error)
        elif call is None and not self.mirrors_headers:  # On one stream, it may have been for any call.
            self.lose(error)

    def _fail_all(self) -> None:
        """End the calls that still wait for the head of a response. Their pool of connections may stay open."""
        for call in self.calls.values():
            call.fail(TransportError("The connection was closed.", maybe_executed=True))

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        async def quietly() -> None:
            with contextlib.suppress(TransportError, TimeoutError):
                async with asyncio.timeout(10):
                    await work

        self._background.add(task := spawn(quietly()))
        task.add_done_callback(self._background.discard)
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it has begun.

    def _cancel(self, id: int, call: Call) -> None:
        if call.method not in ("initialize", "server/discover"):
            self.send_soon(messages.notification("notifications/cancelled", {"requestId": id}), call)

    async def _finish_background(self) -> None:
        if self._background:
            await asyncio.wait(self._background, timeout=0.5)
        for task in self._background:
            task.cancel()

    def _decode(self, data: bytes) -> list[Message]:
        """Raises `BadMessage`."""
        if wire.enabled():
            wire.trace("received", self.name, self._for_log(data))
        return lenience.decode(data)

    def _for_log(self, data: bytes) -> bytes:
        return self.secrets.in_text(bytes(data).decode(errors="replace")).encode() if self.secrets else data
