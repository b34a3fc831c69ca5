"""Which event loop holds a client's connection, and how an operation gets there.

A connection belongs to one loop, but a client may be used from many, and some of those live for only one request.

- Inside `async with client`, the connection lives on that loop. This is the fastest way, with no thread between.
- Otherwise a child process or an HTTP connection lives on the background loop, which outlasts all others.
- Any other transport has a connection on each caller's loop. An in-process one leads to the server's own loop.
"""

import asyncio
import atexit
import concurrent.futures
import dataclasses
import os
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from types import EllipsisType
from typing import Any, TypeVar

from msgspec import Raw

from ...concurrency import background_loop, call_on, is_usable, run_on, running_loop
from ..protocol import types
from ..protocol.errors import TransportError
from ..protocol.exchange import Relay, Transport
from .address import Address, Auth, Credentials, Headers, lowered
from .call import Call
from .connection.connections import Connections
from .connection.events import Events
from .connection.session import Session
from .constructors import as_variables
from .options import ClientOptions
from .requests import Requests
from .transports.child import Child

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop
Target = Address | Callable[[], Transport]

_routers: "weakref.WeakSet[Router]" = weakref.WeakSet()
_kept_clients: set[object] = set()  # Clients that were told to listen. They go on until they are closed.


class Router:
    """Runs a client's operations where its connection is. `threaded` and `owner` are as for `Events`."""

    def __init__(self, target: Target, options: ClientOptions, *, threaded: bool, owner: Relay | None = None) -> None:
        self.target, self.events = target, Events(options, self._list_all, threaded, owner)
        self._portable = isinstance(target, (Address, Child))  # Any loop can hold such a connection.
        self._function_of = target if isinstance(target, Address) and target.has_function else None
        self._homes: dict[Loop, Requests] = {}
        self._pinned: Loop | None = None
        self._closed = False
        _routers.add(self)

    @property
    def sessions(self) -> list[Session]:
        """The sessions that are open now."""
        return [session for home in list(self._homes.values()) for session in list(home.connections.sessions.values())]

    @property
    def callers_vary(self) -> bool:
        """Whether it has a headers function or a login, so that two requests may be two different callers'."""
        return isinstance(self.target, Address) and (self.target.has_function or self.target.auth is not None)

    def copy_for(
        self, headers: Headers | None, env: Mapping[str, str] | None, auth: Auth | EllipsisType | None, name: str = ""
    ) -> tuple[Target, ClientOptions]:
        """Return the target and the options of another connection to the same server, with further credentials."""
        target, options = self.target, self.events.options.copy()
        options["name"], options["roots"] = name or options.get("name"), self.events.answers.roots
        if isinstance(target, Address):
            if isinstance(auth, EllipsisType):
                auth = target.auth if callable(headers) or "authorization" not in lowered(headers) else None
            target = target.with_more(headers, auth)
        elif isinstance(target, Child):
            target = dataclasses.replace(target, env={**target.env, **as_variables(env)}, name=options["name"])
        return target, options

    async def caller_key(self, headers: Mapping[str, str] | None) -> Hashable | None:
        """Return a value that stays the same while the caller and their login do, to key what is cached for them.

        It is None if the client has a headers function, which may name another caller each time that it is asked.
        """
        if not isinstance(address := self.target, Address):
            return ()
        if address.has_function:
            return None
        return (await self.run(lambda _: address.credentials(headers))).key

    def pin(self) -> None:
        """Keep the connection on the running loop until the client is closed, unless another loop holds one already."""
        here = asyncio.get_running_loop()
        if not any(home.connections.started for loop, home in list(self._homes.items()) if loop is not here):
            self._pinned = here

    def run(self, operation: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> Awaitable[T]:
        """Run `operation(requests, *args)` on the loop that holds the connection. A headers function runs here."""
        if self._function_of:
            return self._function_of.as_this_caller(lambda: self.run_as_nobody(operation, *args))
        return self.run_as_nobody(operation, *args)

    def send(self, call: Call) -> Awaitable[Raw]:
        """Carry out a call. This is `run(Requests.run, call)`, with a shorter way on the loop of `async with`."""
        here = asyncio.get_running_loop()
        if self._pinned is here and not self._function_of and (home := self._homes.get(here)):
            return home.run(call)
        return self.run(Requests.run, call)

    def run_as_nobody(self, operation: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> Awaitable[T]:
        """Do as `run` does, for an operation that needs no credentials."""
        loop = here = asyncio.get_running_loop()
        if (pinned := self._pinned) is not here:
            if pinned and is_usable(pinned):
                loop = pinned
            elif self._portable:
                loop = background_loop()
                self.events.users_loop = None if here is loop else here
        work = operation(self._homes.get(loop) or self._settle_on(loop), *args)
        return work if loop is here else self._run_elsewhere(loop, work)

    def _settle_on(self, loop: Loop) -> Requests:
        for ended in [known for known in list(self._homes) if known.is_closed()]:
            self._homes.pop(ended, None)
        connections = Connections(self.target, self.events, closed=self._closed)
        return self._homes.setdefault(loop, Requests(connections, self.events, loop))

    async def _run_elsewhere(self, loop: Loop, work: Coroutine[Any, Any, T]) -> T:
        is_background = self._portable and loop is not self._pinned
        try:
            return await (run_on(loop, work) if is_background else _run_unless_stopped(loop, work))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise TransportError("The event loop that held the connection has ended.", maybe_executed=True) from None

    async def _list_all(self, listing: types.Listing, listener: Credentials) -> list[Any]:
        if address := self._function_of:
            return await address.as_this_caller(lambda: self.run_as_nobody(Requests.list_all, listing), listener.given)
        return await self.run(Requests.list_all, listing)

    def tell_connections(self, action: Callable[[Connections], object]) -> None:
        """Call `action` with the connections of each loop, on that loop. Any thread may call this."""
        for loop, home in list(self._homes.items()):
            if loop is running_loop():
                action(home.connections)
            else:
                call_on(loop, action, home.connections)

    async def connect(self) -> None:
        """Connect now, also after `close`."""
        if self._closed:
            pinned = self._pinned
            await self.close()  # An earlier close may still be under way.
            self._closed, self._homes, self._pinned = False, {}, pinned
        await self.run(Requests.version)

    async def close(self) -> None:
        """End the connections of all loops."""
        self._closed, self._pinned = True, None
        try:
            for loop, home in list(self._homes.items()):
                if home.awaited_tasks and is_usable(loop):
                    await run_on(loop, home.cancel_awaited_tasks())
        finally:
            self.tell_connections(Connections.start_closing)
        for loop, home in list(self._homes.items()):
            if loop is asyncio.get_running_loop():
                await home.connections.close()
            elif is_usable(loop):
                await self._run_elsewhere(loop, home.connections.close())

    def abandon(self) -> None:
        """End the connections without waiting, because nothing refers to their client any more."""
        self._closed = True
        for loop, home in list(self._homes.items()):
            call_on(loop, home.connections.start_closing)

    def _close_in_background(self) -> list[concurrent.futures.Future[None]]:
        homes = [(loop, home) for loop, home in self._homes.items() if is_usable(loop) and home.connections.started]
        return [asyncio.run_coroutine_threadsafe(home.connections.close(), loop) for loop, home in homes]


async def _run_unless_stopped(loop: Loop, work: Coroutine[Any, Any, T]) -> T:
    """Run work on a loop of the user's. Cancel it if that loop stands still for a second, since its clocks do too."""
    running, stopped = asyncio.create_task(run_on(loop, work)), 0
    try:
        while not running.done() and stopped < 4:
            await asyncio.wait([running], timeout=0.25)
            stopped = 0 if loop.is_running() else stopped + 1
    finally:
        running.cancel()
    return await running


def keep(client: object, wanted: bool) -> None:
    """Keep a client alive although nothing refers to it, or stop doing so."""
    (_kept_clients.add if wanted else _kept_clients.discard)(client)


@atexit.register
def _close_all() -> None:
    """Give servers a moment to learn that their sessions are over."""
    concurrent.futures.wait([each for router in list(_routers) for each in router._close_in_background()], timeout=1)


def _after_fork() -> None:
    for router in _routers:
        router._homes, router._pinned = {}, None
        router.events.after_fork()


if hasattr(os, "register_at_fork"):  # The parent's connections are not the child's to use.
    os.register_at_fork(after_in_child=_after_fork)
