"""Starting and stopping a server, and the one event loop that it serves on.

Nothing in a server is guarded against other threads, because all of it runs on that loop.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ....concurrency import is_usable, new_loop, run_blocking, run_on, running_loop, spawn
from ...protocol.errors import INTERNAL_ERROR, RpcError
from ..limits import Limits
from .dispatcher import Dispatcher
from .exchange import CallState

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop


class Service:
    """A part of a server that takes part in its start and its end. Each step does nothing unless it is overridden."""

    def reopen(self) -> None:
        """Take work again, because a server that was closed is served once more."""

    def leave(self, loop: Loop) -> None:
        """Forget what belongs to a loop that the server has left, and have it end there if that loop still runs."""

    async def start(self) -> None:
        """Get ready ahead of the first request. A host may not call this, so a service must also start on use."""

    def disconnect(self, user: str) -> None:
        """End whatever is held for the user with this id."""

    def drain(self) -> None:
        """Take no new work, and end what would never finish by itself."""

    def busy(self) -> bool:
        """Tell whether work is still under way that the end should wait for."""
        return False

    def has_clients(self) -> bool:
        """Tell whether a client is connected, and would lose that if the server moved to another loop."""
        return False

    def abort(self) -> None:
        """Cancel the work that has not finished in time."""

    async def close(self) -> None:
        """Release everything. No request is running any more."""

    def has_lost_data(self) -> bool:
        """Tell, after `close`, whether something that had to be kept could not be."""
        return False


class Lifecycle:
    """Opens and closes a server. Services start in the order of `services`, and close in the opposite one.

    A host, such as `async with server` or an ASGI server, decides the server's loop. Until one does, the first client
    in this process decides, and that gives way to a host that comes later.
    """

    def __init__(self, dispatcher: Dispatcher, services: list[Service], limits: Limits) -> None:
        self.services = services
        self.loop: Loop | None = None  # The loop on which the server last served.
        self.make_loop: Callable[[], Loop] = new_loop  # Gives the loop for a host that has none yet.
        self.closed = self.has_served = False
        self._dispatcher, self._limits = dispatcher, limits
        self._hosted = False
        self._closing: asyncio.Task[None] | None = None
        self._choosing = threading.RLock()  # Two threads must not each open the server on a loop of their own.

    @property
    def home(self) -> Loop | None:
        """The loop on which the server is serving now, or None."""
        loop, has_closed = self.loop, self._closing is not None and self._closing.done()
        return loop if loop and loop.is_running() and not has_closed else None

    def has_calls(self) -> bool:
        """Tell whether any request of a client is running."""
        return bool(self._dispatcher.running)

    @property
    def exit_status(self) -> int:
        """The status for a process that has served and closed this server: 4 if data was lost, and else 0."""
        return 4 if any(service.has_lost_data() for service in self.services) else 0

    def at_home(self, change: Callable[[], T]) -> T:
        """Call a function on the server's loop and wait for it. With no such loop, or a stalled one, call it here."""

        async def there() -> T:
            return change()

        home = self.home
        if home is None or home is running_loop() or not is_usable(home):
            return change()
        return run_blocking(there(), home, keep_place=1)

    def open_for_client(self, loop: Loop, *, reopen: bool) -> Loop:
        """Return the loop on which a client in this process is served. That is `loop` unless the server has one.

        A server that has finished closing opens again if `reopen` is set, or if it was closed on a loop that has ended
        since, as it is between two tests.
        """
        if (home := self.home) and is_usable(home):
            return home
        with self._choosing:
            if (home := self.home) and (is_usable(home) or not self._may_move()):
                return home
            return self._open_on(loop, reopen=reopen)

    def open_here(self, *, hosts: bool, reopen: bool = False) -> Loop:
        """Serve on the running loop, unless the server has a host or clients on another. Return its loop."""
        here = asyncio.get_running_loop()
        if self.loop is here and not self.closed:
            self._hosted |= hosts
            return here
        while (home := self.home) and home is not here and self._is_unused():
            self.at_home(functools.partial(self._hand_over, home, here))  # This waits, so it must hold no lock.
        with self._choosing:
            if (home := self.home) and home is not here:
                return home
            self._open_on(here, reopen=reopen)
            self._hosted |= hosts
            return here

    def _hand_over(self, old: Loop, new: Loop) -> None:
        with self._choosing:
            if self.loop is old and self._is_unused():
                self._open_on(new, reopen=False)

    def _is_unused(self) -> bool:
        return self._may_move() and not any(service.has_clients() for service in self.services)

    def _may_move(self) -> bool:
        return not (self._hosted or self._dispatcher.running)

    def _open_on(self, loop: Loop, *, reopen: bool) -> Loop:
        if self.loop is not loop:
            self.leave()
            self.loop, self.has_served = loop, True
        closing = self._closing
        if closing and closing.done() and (reopen or not closing.get_loop().is_running()):
            self.closed, self._closing, self._dispatcher.accepting = False, None, True
            for service in self.services:
                service.reopen()
        return loop

    def leave(self) -> None:
        """Stop serving on the present loop, without closing."""
        if self.loop:
            for service in self.services:
                service.leave(self.loop)
        self.loop, self._hosted = None, False

    async def host_here(self) -> Loop:
        """Become the server's host, and return its loop. What clients have opened on another loop is closed first."""
        here, home = asyncio.get_running_loop(), self.home
        if home is here and self._closing:
            await asyncio.wait([self._closing])
        elif home and home is not here and not self._hosted and is_usable(home):
            await run_on(home, self.close(self._limits.drain))
        return self.open_here(hosts=True, reopen=True)

    async def start(self) -> None:
        """Open the server, also after it was closed. Raises what its lifespan raises."""
        if await self.host_here() is asyncio.get_running_loop():  # Otherwise another host has started it.
            for service in list(self.services):
                await service.start()

    async def close(self, drain: float) -> None:
        """Refuse new requests, give running ones `drain` seconds to finish, and then end everything."""
        if (home := self.home) and home is not asyncio.get_running_loop() and is_usable(home):
            return await run_on(home, self.close(drain))
        if not self.closed:
            if self.loop and self.loop is not asyncio.get_running_loop():
                self.leave()
                self.loop = asyncio.get_running_loop()
            self.closed, self._dispatcher.accepting = True, False
            self._closing = spawn(self._close(drain, asyncio.current_task()))
        if self._closing and not self._closing.done():
            await asyncio.shield(self._closing)

    async def _close(self, drain: float, closer: asyncio.Task[Any] | None) -> None:
        def running() -> list[CallState]:  # A tool may close its own server, and must not be waited for.
            return [call for call in self._dispatcher.running if call.task is not closer]

        async def wait_for_quiet(seconds: float) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while running() or any(service.busy() for service in self.services):
                        await asyncio.sleep(0.01)

        for service in self.services:
            service.drain()
        await wait_for_quiet(drain)
        for call in running():
            call.cancel(RpcError(INTERNAL_ERROR, "The server shut down before this call was done."))
        for service in self.services:
            service.abort()
        await wait_for_quiet(1)
        self._hosted = False
        async with contextlib.AsyncExitStack() as closers:  # One service's failure must not leave the others open.
            for service in self.services:
                closers.push_async_callback(service.close)
