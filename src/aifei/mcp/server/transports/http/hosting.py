"""Serving on a socket of our own until a signal arrives, and leaving it cleanly."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .....concurrency import call_on, spawn
from .accepting import HANDSHAKE_TIMEOUT, Handshakes, Listener
from .connection import HttpConnection
from .kernel import ignore_new_clients, is_tcp
from .listening import BACKLOG, own_sockets, room_for_connections
from .pool import ConnectionPool, Use
from .site import Site

_log = logging.getLogger("aifei.mcp")
_serving = logging.getLogger("aifei.mcp.serving")
_LAST_HANDSHAKES = 0.05  # Seconds in which the TCP handshakes that have begun can end.
_LAST_RESPONSES = 2  # Seconds that clients get to read what they were sent, even if `drain` is used up.
_LAST_REQUESTS = 0.25  # Seconds in which a request that is on its way gets a 503, and not a broken connection.


class Host:
    """Serves a site on a socket, on the running loop. It closes the socket, so that no client waits in its queue.

    With `hand_over`, other workers accept on the same socket, so this one leaves them a part of each burst, and stops
    accepting as soon as it drains.
    """

    def __init__(
        self, site: Site, sock: socket.socket, tls: ssl.SSLContext | None = None, *, hand_over: bool = False
    ) -> None:
        self._site, self._sock, self._tls, self._hand_over = site, sock, tls, hand_over
        self._stop, self._force = asyncio.Event(), asyncio.Event()
        self._opening: set[asyncio.Task[None]] = set()

    def stop(self, *, force: bool = False) -> None:
        """Drain and end. With `force`, a server that is draining already no longer waits for its calls."""
        if force and self._stop.is_set():
            self._force.set()
        self._stop.set()

    async def serve(self) -> bool:
        """Serve until `stop` is called. Return False if the server could not start."""
        site, loop = self._site, asyncio.get_running_loop()
        if await site.lifecycle.host_here() is not loop:
            raise RuntimeError("The server is being served on another event loop already.")
        pool = ConnectionPool(site, site.monitor_on(loop), room_for_connections(site.limits.max_connections))
        tasks: list[asyncio.Task[Any]] = [spawn(pool.keep_time())]
        # The socket is served during the start too, so that health checks get an answer.
        listener = await self._accept(loop, pool)
        starting = spawn(self._start())
        try:
            await self._stop.wait()
            starting.cancel()
            tasks += (waits := [spawn(self._drain(listener, pool)), spawn(self._force.wait())])
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            listener.close()
            for task in (*tasks, *self._opening):
                task.cancel()
            for connection in pool.all():
                connection.drop()
        return starting.cancelled() or not starting.done() or starting.result()

    async def _start(self) -> bool:
        try:
            await self._site.lifecycle.start()
        except Exception:
            _log.exception("The server's lifespan failed")
            self.stop()
            return False
        return True

    async def _accept(self, loop: asyncio.AbstractEventLoop, pool: ConnectionPool) -> asyncio.Server | Listener:
        sock, tls, limits = self._sock, self._tls, self._site.limits
        if is_tcp(sock):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "linux":  # This drops a peer whose unread response fits in the kernel's buffers.
                timeout = int(min(limits.send_timeout * 1000, 2**31 - 1))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout)
        protocol = functools.partial(HttpConnection, pool)
        if sys.platform == "win32":  # The event loop of Windows cannot watch a socket.
            seconds = HANDSHAKE_TIMEOUT if tls else None
            return await loop.create_server(
                protocol, sock=sock, backlog=BACKLOG, ssl=tls, ssl_handshake_timeout=seconds
            )
        handshakes = Handshakes(tls, limits.max_uploads) if tls else None
        listener = Listener(sock, protocol, pool.connections, handshakes, shared=self._hand_over)
        self._opening = listener.opening
        return listener

    async def _stop_accepting(self, listener: asyncio.Server | Listener) -> None:
        if self._sock in own_sockets and self._sock.fileno() >= 0:
            ignore_new_clients(self._sock)
            await asyncio.sleep(_LAST_HANDSHAKES)
        listener.close()

    async def _drain(self, listener: asyncio.Server | Listener, pool: ConnectionPool) -> None:
        """End the calls, then the listening, and last the connections."""
        site, loop = self._site, asyncio.get_running_loop()
        deadline = loop.time() + site.limits.drain
        if self._hand_over:
            await self._stop_accepting(listener)
        # Otherwise we still accept: a request may bring the answer that finishes a call, and others get a 503.
        await site.lifecycle.close(site.limits.drain)
        await self._stop_accepting(listener)
        await self._let_clients_finish(pool, max(deadline, loop.time() + _LAST_RESPONSES))

    async def _let_clients_finish(self, pool: ConnectionPool, deadline: float) -> None:
        """Wait until all responses have been read, and no more requests seem to come.

        A proxy that has kept connections goes on using them, and each one ends with its 503.
        """
        clock = asyncio.get_running_loop().time
        count, changed_at = 0, clock()
        while (connections := pool.all()) or self._opening:
            if len(connections) != count or any(each.use[0] is not Use.IDLE for each in connections):
                count, changed_at = len(connections), clock()
            is_quiet = clock() - changed_at > (_LAST_RESPONSES if self._opening else _LAST_REQUESTS)
            if clock() > deadline or is_quiet:
                return
            await asyncio.sleep(0.01)


def run(site: Site, sock: socket.socket, tls: ssl.SSLContext | None, name: str, *, hand_over: bool) -> None:
    """Serve on a new event loop until SIGINT or SIGTERM. Raises SystemExit if it cannot start or has lost data."""
    scheme, address = "https" if tls else "http", sock.getsockname()
    if is_tcp(sock):
        where = f"{scheme}://{f'[{address[0]}]' if ':' in address[0] else address[0]}:{address[1]}{site.path}"
    else:
        where = f"{scheme}://localhost{site.path} on the Unix socket {address}"
    _collect_less_often()
    host = Host(site, sock, tls, hand_over=hand_over)
    with asyncio.Runner(loop_factory=site.lifecycle.make_loop) as runner, _stopped_by_signals(host, runner.get_loop()):
        if _serving.handlers:
            _serving.info("Serving %s at %s", name, where)
        else:
            print(f"Serving {name} at {where}\n", end="", file=sys.stderr)  # One write keeps lines apart.
        started = runner.run(host.serve())
    if not started:
        raise SystemExit(3)
    if status := site.lifecycle.exit_status:
        raise SystemExit(status)


def _collect_less_often() -> None:
    """Raise the garbage collector's thresholds, unless the program has turned collection off.

    The first becomes the default of Python 3.13, since the objects of a few dozen waiting calls would set off a
    collection. The last is raised because a full collection takes half a second with 10,000 streams open.
    """
    young, middle, old = gc.get_threshold()
    if young:
        gc.set_threshold(max(young, 2000), middle, max(old, 35))


@contextlib.contextmanager
def _stopped_by_signals(host: Host, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Stop the host on SIGINT and SIGTERM. A handler of the program's own hears of the signal afterwards."""
    heard: list[int] = []

    def hear(number: int, frame: object) -> None:
        heard.append(number)
        call_on(loop, lambda: host.stop(force=number == signal.SIGINT and heard.count(number) > 1))

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, hear) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    for number, handler in before.items():
        if number in heard and callable(handler) and handler is not signal.default_int_handler:
            signal.raise_signal(number)
