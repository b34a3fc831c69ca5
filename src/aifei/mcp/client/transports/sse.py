"""The SSE transport of 2024-11-05: one event stream from the server, and a POST for each message to it."""

import asyncio
import contextvars
from collections.abc import Callable
from urllib.parse import urlsplit

from ....concurrency import settle, spawn
from ...protocol.errors import TransportError
from ...protocol.framing import EventReader
from ..call import Call
from .peer import HttpPeer, own_url
from .stream import StreamLink


class SseTransport:
    """The `Transport` of legacy SSE."""

    def __init__(self, peer: HttpPeer, starting: Call) -> None:
        self._peer, self._starting = peer, starting
        self._reading: asyncio.Task[None] | None = None
        self._endpoints: list[str] = []  # Where messages may belong. The first that takes one stays.

    def __str__(self) -> str:
        return str(self._peer.address)

    async def open(self, receive: Callable[[bytes], None], lost: Callable[[TransportError], None]) -> None:
        """Connect, and from then on pass each message to `receive`. Raises `TransportError`."""
        peer, self._lost = self._peer, lost
        response = await peer.send("GET", {"accept": "text/event-stream"}, None, self._starting)
        if response.status != 200 or response.media_type != "text/event-stream":
            raise await peer.refusal(response)
        peer.bound = True  # The stream is the session.
        named: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

        async def read() -> None:
            ended = TransportError(f"{peer.address} ended the event stream.", maybe_executed=True)
            try:
                async for events in peer.events(response, EventReader(peer.limit, skips=True)):
                    for name, data in events:
                        if name == b"endpoint":
                            settle(named, data)
                        elif name == b"message":
                            receive(data)
            except TransportError as error:
                ended = error
            finally:
                settle(named, error=ended)
                lost(ended)

        self._reading = spawn(read(), contextvars.Context())
        self._reading.add_done_callback(lambda _: response.abort())
        endpoint = own_url(peer.url, (await named).decode(errors="replace"))
        if endpoint is None:
            raise TransportError(f"{peer.address} wants messages sent to another origin, which is refused.")
        self._endpoints = _with_prefixes(endpoint, peer.url)

    async def send(self, data: bytes, call: Call | None = None) -> None:
        """Send one message, with the headers of its call."""
        for endpoint in self._endpoints:
            response = await self._peer.send("POST", {"content-type": "application/json"}, data, call, endpoint)
            if response.status not in (404, 405) or endpoint == self._endpoints[-1]:
                self._endpoints = [endpoint]
                break
            response.close()
        if response.status < 300:
            with response:
                await self._peer.body(response)
            return
        refusal = await self._peer.refusal(response)
        if response.status == 404:
            self._lost(refusal)
        raise refusal

    async def close(self) -> None:
        """End the stream."""
        self._peer.close()
        if self._reading:
            self._reading.cancel()


def _with_prefixes(endpoint: str, stream: str) -> list[str]:
    """Return an endpoint, and what it would be if a proxy adds a prefix to paths that the server does not know of."""
    parts, folders = urlsplit(endpoint), urlsplit(stream).path.strip("/").split("/")[:-1]
    prefixes = ["/" + "/".join(folders[:count]) for count in range(len(folders), 0, -1)]
    missing = [prefix for prefix in prefixes if not parts.path.startswith(f"{prefix}/")]
    return [endpoint, *(parts._replace(path=prefix + parts.path).geturl() for prefix in missing)]


class SseLink(StreamLink):
    """The link of legacy SSE. It differs from other streams in that each message has headers."""

    def __init__(self, peer: HttpPeer, starting: Call) -> None:
        self._sse = SseTransport(peer, starting)
        super().__init__(self._sse, peer.limit, peer.secrets)

    async def _transmit(self, data: bytes, call: Call | None) -> None:
        await self._sse.send(data, call)

    async def close(self) -> None:
        """Fail what is in flight, and release everything."""
        await super().close()
        self._fail_all()
