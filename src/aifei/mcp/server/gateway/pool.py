"""The connections that users have of their own to one upstream: opened on first use, closed when idle, and capped."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NoReturn

from cachetools import LRUCache

from ....concurrency import Shares, call_on, spawn
from ...protocol.errors import ToolError
from ..catalog.entry import NotStarted
from ..core.lifecycle import Loop
from ..limits import Limits
from .connection import Connection, UpstreamSettings
from .credentials import Credentials
from .offer import Offer

_log = logging.getLogger("aifei.mcp")
_LONGEST_PAUSE = 15  # Seconds between sweeps, so that a reloaded `upstream_idle` holds soon.
_MOST_FOR_ONE_USER = 4  # A user has several only if their credentials change, or differ from token to token.
_MOST_TO_TELL = 10_000
_TOGETHER = 0.25  # Seconds within which the calls that a client has sent at once arrive.


class Pool:
    """Holds a bounded number of connections, and closes each that nothing has used for `Limits.upstream_idle`.

    One that is closing still counts, so a new one waits for it before it connects. `on_fetched` is as for `Connection`.
    `on_kept` is called now and then for each user who still has one.
    """

    def __init__(
        self,
        endpoint: UpstreamSettings,
        limits: Limits,
        on_fetched: Callable[[Connection, set[str]], None],
        on_kept: Callable[[str | None], Awaitable[None]],
    ) -> None:
        self._endpoint, self._on_fetched, self._limits = endpoint, on_fetched, limits
        self._on_kept = on_kept
        self._limit = "max_children" if endpoint.upstream.is_child else "max_upstream_sessions"
        self._most: int = getattr(limits, self._limit)
        self._by_user: dict[str | None, list[Connection]] = {}
        self._shares = Shares()
        self._closing: set[asyncio.Task[None]] = set()
        self._evicted: LRUCache[str | None, object] = LRUCache(_MOST_TO_TELL)  # Users who have yet to be told.
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def connections(self) -> list[Connection]:
        """All that are open."""
        return [connection for own in self._by_user.values() for connection in own]

    def has(self, user: str | None) -> bool:
        """Tell whether a user has an open connection."""
        return user in self._by_user

    def find(self, user: str | None, credentials: Credentials) -> Connection | None:
        """Return the user's connection with these credentials, if it is open."""
        for connection in self._by_user.get(user, ()):
            if connection.credentials == credentials:
                connection.used_at = time.monotonic()
                return connection
        return None

    def get(self, user: str | None, credentials: Credentials, offer: Offer) -> Connection:
        """Return that connection for a call. A new one starts with `offer`. Raises `NotStarted` if there is no room."""
        if (connection := self.find(user, credentials)) is None:
            self._make_room(user)
            return self._open(user, credentials, offer)
        if self._shares.used > self._most and not connection.used:  # It was let in only to list.
            self._evict([other for other in self.connections if other is not connection and not other.subscribers])
        return connection

    async def get_for_listing(self, user: str | None, credentials: Credentials, offer: Offer) -> Connection:
        """Return that connection to fetch the lists. This never ends one that holds a user's state.

        If all do, one more is opened, or else a new user could never see the tools.
        """
        while (connection := self.find(user, credentials)) is None:
            unused = [connection for connection in self.connections if not connection.used]
            if self._shares.used < self._most + (not unused):
                self._trim(user)
                return self._open(user, credentials, offer)
            if spare := [connection for connection in unused if not connection.busy]:
                self._drop([min(spare, key=lambda connection: connection.used_at)])
            else:
                await asyncio.sleep(0.05)
        return connection

    def adopt(self, connection: Connection) -> None:
        """Take in a connection that was opened elsewhere."""
        self._by_user.setdefault(connection.user, []).append(connection)
        self._shares.add(connection.user, 1)
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = spawn(self._sweep(), contextvars.Context())

    def _open(self, user: str | None, credentials: Credentials, offer: Offer) -> Connection:
        after = set(self._closing) if self._shares.used + len(self._closing) >= self._most else ()
        self.adopt(connection := Connection(self._endpoint, offer, self._on_fetched, user, credentials, after))
        return connection

    def _trim(self, user: str | None) -> None:
        """Close a user's longest unused connection, if they have as many as they may."""
        own = self._by_user.get(user, [])
        if own and (len(own) >= _MOST_FOR_ONE_USER or not self._shares.fits(self._most, user)):
            self._drop([self._longest_unused(own)])

    def _make_room(self, user: str | None) -> None:
        self._trim(user)
        while self._shares.used >= self._most:
            self._evict([connection for connection in self.connections if not connection.subscribers])

    def _longest_unused(self, among: list[Connection]) -> Connection:
        if not (spare := [connection for connection in among if not connection.busy]):
            raise NotStarted(
                f"The gateway has too many sessions with an upstream (Limits.{self._limit}). Try again shortly."
            )
        return min(spare, key=lambda connection: (connection.used, connection.used_at))

    def _evict(self, among: list[Connection]) -> None:
        connection = self._longest_unused(among)
        if connection.used and (self._endpoint.upstream.is_child or not connection.stateless):
            self._evicted[connection.user] = object()
            label, user = self._endpoint.label(), connection.user
            _log.warning("%s: the session of %r is closed to make room (Limits.%s)", label, user, self._limit)
        self._drop([connection])

    def has_to_tell(self, user: str | None) -> bool:
        """Tell whether a user does not know yet that their session was closed to make room."""
        return user in self._evicted

    async def tell_of_eviction(self, user: str | None) -> NoReturn:
        """Raise the `ToolError` that says so. It waits a moment, so that calls sent beside this one get it too."""
        eviction = self._evicted[user]
        await asyncio.sleep(_TOGETHER)
        if self._evicted.get(user) is eviction:
            del self._evicted[user]
        raise ToolError(
            f"{self._endpoint.label()} lost its state for you, because your session was closed to make room "
            f"(Limits.{self._limit}). The call did not run. The next one starts a new session."
        )

    def _drop(self, connections: Iterable[Connection]) -> list[asyncio.Task[None]]:
        tasks = []
        for connection in list(connections):
            self._forget(connection)
            tasks.append(task := spawn(_close_in_turn(connection), contextvars.Context()))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
        return tasks

    def _forget(self, connection: Connection) -> None:
        self._by_user[connection.user].remove(connection)
        self._shares.add(connection.user, -1)
        if not self._by_user[connection.user]:
            del self._by_user[connection.user]

    async def _sweep(self) -> None:
        while self._by_user:
            await asyncio.sleep(min(self._limits.upstream_idle / 4, _LONGEST_PAUSE))
            before = time.monotonic() - self._limits.upstream_idle
            self.drop_idle(lambda it, before=before: it.used_at < before and not it.subscribers)  # type: ignore[misc]
            await asyncio.gather(*map(self._on_kept, list(self._by_user)))

    def drop_idle(self, which: Callable[[Connection], bool] = lambda connection: True) -> None:
        """Close each of some connections that no request is using now."""
        self._drop(connection for connection in self.connections if not connection.busy and which(connection))

    def drop(self, connection: Connection) -> None:
        """Close one connection at once, if it is still open."""
        if connection in self._by_user.get(connection.user, ()):
            self._drop([connection])

    async def end(self, user: str | None) -> None:
        """Close one user's connections at once."""
        self._evicted.pop(user, None)
        if tasks := self._drop(self._by_user.get(user, ())):
            await asyncio.wait(tasks)

    def leave(self, loop: Loop) -> None:
        """Give up all connections, which belong to a loop that the server has left."""
        for connection in self.connections:
            self._forget(connection)
            connection.close_on(loop)
        if self._sweeper:
            call_on(loop, self._sweeper.cancel)
        self._sweeper, self._closing = None, set()

    async def close(self) -> None:
        """Close all connections at once."""
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None
        self._drop(self.connections)
        if self._closing:
            await asyncio.wait(self._closing)


async def _close_in_turn(connection: Connection) -> None:
    """Close a connection. One that was still waiting for room passes that wait on to whoever gets its place."""
    await connection.close()
    await connection.wait_for_room()
