"""One HTTP request and its response, as the endpoints see them. ASGI and our own socket each supply the I/O."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from ..... import wire
from .....concurrency import TICK, CoarseTimer, spawn
from ....protocol.errors import INVALID_REQUEST
from ....protocol.framing import KEEP_ALIVE, event
from ...core.budgets import SMALL, Budgets, Claim
from ...core.errors import Headers, Refusal
from ...core.exchange import CallState
from ...core.identity import Request
from ...core.session import Session
from ...limits import Limits

_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class ReplyMonitor(CoarseTimer):
    """Checks the unfinished replies now and then.

    Most replies are over before that, and pay for no timer and no watcher. The monitor also carries the bounds that
    all of them share.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, limits: Limits, budgets: Budgets) -> None:
        super().__init__(loop)
        self.limits, self.budgets = limits, budgets
        self.done: asyncio.Future[None] = loop.create_future()  # Is awaited where there is nothing to wait for.
        self.done.set_result(None)


class HttpReply(Struct, eq=False):
    """The response to one HTTP request, and the `Channel` of that request's exchange.

    It is JSON, and turns into an event stream on the first emission or keep-alive. A subclass implements the methods
    that raise NotImplementedError.
    """

    request: Request
    monitor: ReplyMonitor
    headers: Headers = []
    persistent: bool = False
    session: Session | None = None
    call: CallState | None = None
    on_gone: Callable[[], None] | None = None
    gone: bool = False  # The response is complete, or the client has left.
    last: bool = False  # The connection closes after this response.
    task: asyncio.Task[Any] | None = None
    body: bytes | None = None  # The whole body, if it is small, within the limit, and has arrived already.
    claim: Claim | None = None  # The bytes in flight that a large body counts for, until the response is sent.
    _reading: bool = False
    _waited: float = 0
    _watcher: asyncio.Task[None] | None = None
    _write_lock: asyncio.Lock | None = None  # Set once it is a stream.
    _held: list[bytes] | None = None  # Events that wait until the status is known.

    async def receive_part(self) -> tuple[bytes, bool]:
        """Return the next part of the body, and whether more follows. Raises `Refusal` if the body breaks off."""
        raise NotImplementedError

    async def send_whole(self, status: int, body: bytes, json: bool) -> None:
        """Send a complete response with `headers`, the body's length, and the media type of JSON if `json` is set."""
        raise NotImplementedError

    def send_at_once(self, body: bytes) -> bool:
        """Send a small JSON body with the status 200, or return False to leave that to `send_whole`."""
        return False

    async def send_head(self, headers: Headers) -> None:
        """Begin a response of unknown length, with the status 200."""
        raise NotImplementedError

    async def send_part(self, part: bytes, more: bool) -> None:
        """Send a part of that response, and wait while the client is slow to read."""
        raise NotImplementedError

    async def wait_until_left(self) -> None:
        """Return when the client has left."""
        raise NotImplementedError

    @property
    def open(self) -> bool:
        """Whether the client is still there, and accepts an event stream."""
        accept = self.request.raw.get(b"accept", b"").lower() or b"*/*"
        return not self.gone and (b"text/event-stream" in accept or b"*/*" in accept or b"text/*" in accept)

    @property
    def streaming(self) -> bool:
        """Whether the response has become an event stream."""
        return self._write_lock is not None

    async def read_body(self) -> bytes:
        """Return the request's body. Raises `RpcError` if it is too large or too slow, or there is no room for it."""
        monitor = self.monitor
        monitor.add(self)
        self.task, self._reading = self.task or asyncio.current_task(monitor.loop), True
        try:
            declared = self.request.raw.get(b"content-length", b"")
            if len(declared) > 4 and declared.isdigit():  # The client is refused before it has sent all of that.
                self._make_room(int(declared.lstrip(b"0")[:20] or 0))
            body, more = await self.receive_part()
            if more:
                return await self._read_rest(body)
            if not SMALL >= len(body) <= monitor.limits.max_message:
                self._make_room(len(body))
            return body
        except asyncio.CancelledError:
            timed_out = self not in monitor.items
            if not timed_out or (self.task and self.task.uncancel()):  # The task's host has cancelled it.
                raise
            self.last = True
            raise Refusal(408, INVALID_REQUEST, "The body took too long (Limits.body_timeout).") from None
        finally:
            self._reading = False

    async def _read_rest(self, first: bytes) -> bytes:
        parts, size, more = [first], len(first), True
        self._make_room(size)
        while more:
            part, more = await self.receive_part()
            parts.append(part)
            self._make_room(size := size + len(part))
        return b"".join(parts)

    def _make_room(self, size: int) -> None:
        """Refuse a body of this size if it is too large, and otherwise count it until the response has been sent."""
        limit = self.monitor.limits.max_message
        if size > limit:
            raise Refusal(413, INVALID_REQUEST, f"A message has at most {limit} bytes (Limits.max_message).")
        if size > SMALL:
            self.claim = self.claim or self.monitor.budgets.uploads.claim(self.owner)
            self.claim.resize(max(size, self.claim.amount))

    @property
    def owner(self) -> str | None:
        """The id of the user, or None for all callers who have none."""
        return self.request.user.id if self.request.user else None

    def tick(self) -> None:
        """Time out a slow body, or begin to watch a slow call."""
        self._waited += TICK
        if self._waited > (self.monitor.limits.body_timeout if self._reading else 2.5 * TICK):
            if not self._reading:
                self.watch()
            elif self.task:
                self.monitor.items.discard(self)
                self.task.cancel()

    def watch(self) -> None:
        """From now on, notice the client leaving, and send keep-alive comments."""
        self.monitor.items.discard(self)
        self._watcher = self._watcher or spawn(self._watch())

    async def _watch(self) -> None:
        """Notice the client leaving, and keep a quiet connection open through proxies."""
        with contextlib.suppress(TimeoutError):
            if self._held and not self._may_be_refused():
                await self.keep_alive()
            while not self.gone:
                try:
                    async with asyncio.timeout(self.monitor.limits.keep_alive):
                        await self.wait_until_left()
                    self.gone = True
                except TimeoutError:
                    await self.keep_alive()
        stalled, self.gone = not self.gone, True
        # In the handshake era a dropped response is no cancellation.
        if self.call and (self.call.stateless or stalled):
            self.call.cancel()
        if self.on_gone:
            self.on_gone()

    async def keep_alive(self) -> None:
        """Send a comment, if the response may be a stream. Raises TimeoutError if the client does not read."""
        if self.open and not self._may_be_refused():
            async with asyncio.timeout(self.monitor.limits.send_timeout):
                await self.write(KEEP_ALIVE)

    async def emit(self, data: bytes) -> None:
        """Send a message ahead of the reply, which turns the response into an event stream."""
        if self.gone or not (self._write_lock or self.open):
            return
        if wire.enabled():
            self.trace("sent", data)
        if self._write_lock is None and self._may_be_refused():
            self._held = self._held or []
            if len(self._held) < self.monitor.limits.max_backlog:
                self._held.append(event(data))
        else:
            await self.write(event(data))

    def _may_be_refused(self) -> bool:
        """Tell whether the status and the headers are still open. A stream would fix them as a plain 200."""
        call = self.call
        if call is None:
            return False
        return call.method == "initialize" or not (call.record.ran or call.asked or self._watcher)

    async def write(self, chunk: bytes, more: bool = True) -> None:
        """Write to the event stream, and start it if need be."""
        starting = self._write_lock is None
        if self._held:
            chunk, self._held = b"".join([*self._held, chunk]), None
        self._write_lock = self._write_lock or asyncio.Lock()
        try:
            async with self._write_lock:
                if starting:
                    await self.send_head(_STREAM + self.headers)
                if not self.gone:
                    self.gone = not more
                    await self.send_part(chunk, more)
        except OSError:  # This is how newer ASGI servers say that the client has left.
            self.gone = True

    def finish(self, status: int, data: bytes = b"") -> Awaitable[None]:
        """Send a JSON reply and end the response. If a stream has begun, the status is already 200."""
        self.release()
        if wire.enabled() and data:
            self.trace("sent", data)
        if self.gone or self._write_lock or self._held or len(data) > SMALL:
            return self._finish_slowly(status, data)
        self.gone = True
        if status == 200 and data and self.send_at_once(data):
            return self.monitor.done
        return self.send_whole(status, data, data != b"")

    async def _finish_slowly(self, status: int, data: bytes) -> None:
        """Send a reply that may have to wait for the client. Meanwhile it counts against that user."""
        if self.gone:
            return
        with self.monitor.budgets.replies.claim(self.owner) as claim:
            claim.resize(len(data) if len(data) > SMALL else 0, force=True)
            if self._write_lock or (self._held and status == 200):
                claim.resize(2 * claim.amount, force=True)  # The event is a copy.
                await self.write(data and event(data), more=False)
            else:
                self.gone = True
                await self.send_whole(status, data, data != b"")

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Send a whole response that is not JSON-RPC. Its own headers replace ours of the same name."""
        self.release()
        names = {name for name, _ in headers} - {b"vary"}
        self.gone, self.headers = True, [pair for pair in self.headers if pair[0] not in names] + headers
        await self.send_whole(status, body, False)

    def end(self) -> None:
        """End a stream from our side."""
        if self.call:
            self.call.cancel()
        if self.on_gone:
            self.on_gone()

    def release(self) -> None:
        """Stop watching this response."""
        self.call = None
        self.monitor.items.discard(self)
        if self._watcher:
            self.on_gone = None
            self._watcher.cancel()

    def trace(self, direction: str, data: bytes) -> None:
        """Put a message in the wire trace."""
        request = self.request
        address = ":".join(map(str, request.scope.get("client") or ("a client",)))
        peer = f"{request.user.id} at {address}" if request.user else address
        wire.trace(direction, peer, data, request.headers if direction == "received" else None)


def broken_body(reason: str = "The client left before the end of its body.") -> Refusal:
    """Make the refusal for a body that cannot be read to its end."""
    return Refusal(400, INVALID_REQUEST, reason)
