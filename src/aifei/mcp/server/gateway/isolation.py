"""The three ways to keep an upstream's users apart. Each has one way to get a caller's connection."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cachetools import TTLCache

from ....concurrency import spawn
from ...protocol.errors import ToolError
from ..core.exchange import Exchange
from ..core.lifecycle import Loop
from ..limits import Limits
from .connection import Connection, UpstreamSettings
from .credentials import CredentialHooks, Credentials
from .offer import Offer
from .pool import Pool

_LISTING_AT_ONCE = 4  # So many children start at once only to list. More would not be ready any sooner.
_MOST_KEPT = 10_000


class Unavailable(Exception):
    """A caller's own connection could not fetch the lists. `cause` says why."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class Late(ToolError):
    """A caller's lists have not come in time. The caller is told when they do."""


class Outside(NamedTuple):
    """What an `Isolation` uses of its mount.

    Attributes:
        changed: Is called after each fetch of the lists of all, with the kinds that have changed.
        tell: Is called after each fetch of a user's own connection, with the kinds that they should list again.
        offer_elsewhere: Gives the offer of a caller's session on another worker, if there is one.
        kept: Is called now and then for each user whose own connection is still open.
    """

    changed: Callable[[set[str]], None]
    tell: Callable[[Connection, set[str]], None]
    offer_elsewhere: Callable[[Exchange], Awaitable[Offer | None]]
    kept: Callable[[str | None], Awaitable[None]]


class Isolation:
    """What the three ways share."""

    def __init__(self, endpoint: UpstreamSettings, limits: Limits, outside: Outside) -> None:
        self._endpoint, self._limits = endpoint, limits
        self._changed, self._tell, self._offer_elsewhere, _ = outside
        self.offer = Offer()  # What the upstream lists for all.
        self.common: Connection | None = None  # The connection that fetches that.
        self.pool = Pool(endpoint, limits, self._fetched, outside.kept)

    def _fetched(self, connection: Connection, kinds: set[str]) -> None:
        if connection is self.common:
            self.offer = connection.offer
            self._changed(kinds)
        else:
            self._tell(connection, kinds)

    def wake(self) -> None:
        """Start to follow the lists of all, or fetch them again if they are old."""

    @property
    def pending(self) -> bool:
        """Whether the first fetch of those lists is not over."""
        return False

    def has_common_lists(self, exchange: Exchange, *, is_listed: bool) -> bool:
        """Tell whether `offer` does for this caller, as this worker sees it. With `is_listed` it has their name."""
        return True

    def keeps_state(self, offer: Offer) -> bool:
        """Tell whether the upstream may hold state for a user, so that all their calls have to reach one connection."""
        return False

    def would_start_child(self, exchange: Exchange) -> bool:
        """Tell whether a request of this caller would start a process on this worker."""
        return False

    async def offer_for(self, exchange: Exchange, wait: float | None, *, for_call: bool) -> Offer:
        """Return what the upstream lists for this caller. Raises `Late` if that takes more than `wait` seconds."""
        return self.offer

    async def credentials_of(self, exchange: Exchange) -> Credentials:
        """Return the caller's own credentials for the upstream."""
        return {}

    async def known_offer(self, exchange: Exchange) -> Offer | None:
        """Return the caller's lists if they have been fetched. This opens no connection."""
        return self.offer if self.offer.known else None

    async def own_offer(self, exchange: Exchange) -> Offer | None:
        """Return the offer of the connection that carries this caller's calls here, if that is open."""
        return None

    async def connection_for(self, exchange: Exchange) -> Connection:
        """Return the connection that carries this caller's calls. Raises `NotStarted` if there is no room."""
        raise NotImplementedError

    async def _from_pool(self, exchange: Exchange, credentials: Credentials, offer: Offer) -> Connection:
        connection = self.pool.get(exchange.owner, credentials, offer)
        connection.owner.declare_extensions_of(exchange)
        connection.owner.sender = exchange.user, exchange.request
        await connection.wait_for_room()
        return connection

    async def end(self, user: str | None) -> None:
        """Close the connections that are this user's own."""
        await self.pool.end(user)

    def leave(self, loop: Loop) -> None:
        """Give up all connections, which belong to a loop that the server has left."""
        self.pool.leave(loop)
        if self.common:
            self.common.close_on(loop)
        self.common = None

    async def close_idle(self) -> bool:
        """Close each connection that no request is using, and tell whether none is left."""
        self.pool.drop_idle()
        if (common := self.common) and not common.busy:
            self.common = None
            await common.close()
        return not (self.common or self.pool.connections)

    async def close(self) -> None:
        """Close all connections at once."""
        common, self.common = self.common, None
        await asyncio.gather(self.pool.close(), *([common.close()] if common else []))


class Shared(Isolation):
    """One connection fetches the lists, and carries the calls of all users."""

    def _open_common(self) -> Connection:
        if self.common is None:
            self.common = Connection(self._endpoint, self.offer, self._fetched)
        return self.common

    def wake(self) -> None:
        """Start to follow the lists, or fetch them again if they are old."""
        self._open_common().wake()

    @property
    def pending(self) -> bool:
        """Whether the first fetch is not over."""
        return not (self.common and self.common.tried)

    async def connection_for(self, exchange: Exchange) -> Connection:
        """Return the one connection."""
        return self.common or self._open_common()


class SessionPerUser(Shared):
    """Each user's first call opens a session of their own, unless the upstream is stateless and so has no sessions.

    Until then a user gets the lists of the common connection. That one is also the session of all callers who have no
    user, which saves a second child where there are no users. If its lists change after they have used it, those may
    hold their data. The first user to come then leaves that connection to them, and opens a new common one.
    """

    def keeps_state(self, offer: Offer) -> bool:
        """Tell whether the upstream has sessions."""
        return not (self.common and self.common.stateless)

    def _own(self, exchange: Exchange) -> Connection | None:
        return self.pool.find(exchange.owner, {}) if self.keeps_state(self.offer) else None

    def _lists_are_private(self) -> bool:
        common = self.common
        return bool(common and common.used and common.offer is not common.offer_before_use and not common.stateless)

    def has_common_lists(self, exchange: Exchange, *, is_listed: bool) -> bool:
        """Tell whether the caller's own session, if it has fetched lists, has the common ones."""
        if (common := self.common) is None or common.stateless:
            return True
        if not common.tried or (exchange.user and self._lists_are_private()):
            return False
        own = self.pool.find(exchange.owner, {})
        return own is None or (own.offer is self.offer if own.tried else is_listed)

    def would_start_child(self, exchange: Exchange) -> bool:
        """Tell whether the caller is a user whose own child is not running."""
        is_new = exchange.user is not None and self.keeps_state(self.offer) and not self.pool.has(exchange.owner)
        return is_new and self._endpoint.upstream.is_child

    async def offer_for(self, exchange: Exchange, wait: float | None, *, for_call: bool) -> Offer:
        """Return the lists of the caller's own session, or else the common ones. This opens no session for a user."""
        if exchange.user and (used := self.common) and self._lists_are_private():
            self.pool.adopt(used)
            self.offer, self.common = Offer(after=self.offer), None
            self.wake()
            self._changed(set())
        if self.keeps_state(self.offer) and (
            own := await self._offer_elsewhere(exchange) or await self.own_offer(exchange)
        ):
            return own
        if (common := self.common) and not common.tried:
            await common.next_attempt(None if wait is None else wait - (time.monotonic() - common.opened_at))
        return self.offer

    async def own_offer(self, exchange: Exchange) -> Offer | None:
        """Return the lists of the caller's own session, once that has fetched them."""
        if (own := self._own(exchange)) is None:
            return None if exchange.user or self.pending else self.offer
        own.wake()
        if not own.tried:
            await own.next_attempt(self._limits.mount_wait)
        return own.offer if own.tried and not own.failure else None

    async def connection_for(self, exchange: Exchange) -> Connection:
        """Return the caller's own session, or the common connection if they need none."""
        common = self.common or self._open_common()
        if common.stateless or (exchange.user is None and not self.pool.has(None)):
            return common
        return await self._from_pool(exchange, {}, self.offer)


class CredentialPerUser(Isolation):
    """Each user has a connection with their own credential, which decides what is listed. None is common.

    A child that was started only to list is closed when the next one has listed, and its lists are kept in its place.
    """

    def __init__(self, endpoint: UpstreamSettings, limits: Limits, outside: Outside, hooks: CredentialHooks) -> None:
        super().__init__(endpoint, limits, outside)
        self.hooks = hooks
        self._kept: TTLCache[str | None, tuple[Credentials, Offer]] = TTLCache(_MOST_KEPT, self._limits.upstream_idle)
        self._listing: dict[str | None, tuple[Credentials, asyncio.Task[Connection | Exception]]] = {}
        self._turns = asyncio.Semaphore(_LISTING_AT_ONCE)
        self._waiting: set[str | None] = set()  # Users whose listing has gone out without this upstream.

    def _fetched(self, connection: Connection, kinds: set[str]) -> None:
        user = connection.user
        knew_lists = connection.tried or self._kept_for(user, connection.credentials) is not None
        if not connection.failure:
            self._kept[user] = connection.credentials, connection.offer
        self._tell(connection, kinds if knew_lists or user in self._waiting else set())
        self._waiting.discard(user)

    def _kept_for(self, user: str | None, credentials: Credentials) -> Offer | None:
        kept = self._kept.get(user)
        return kept[1] if kept and kept[0] == credentials else None

    def has_common_lists(self, exchange: Exchange, *, is_listed: bool) -> bool:
        """Return False, since there are none."""
        return False

    def keeps_state(self, offer: Offer) -> bool:
        """Tell whether the upstream has sessions, as it is taken to until it has listed."""
        return not offer.lists.stateless

    def would_start_child(self, exchange: Exchange) -> bool:
        """Tell whether the caller's own child is not running."""
        return self._endpoint.upstream.is_child and not self.pool.has(exchange.owner)

    async def credentials_of(self, exchange: Exchange) -> Credentials:
        """Return the caller's credentials. Raises `ToolError` if they have none."""
        return await self.hooks.ask(exchange, self._endpoint.label())

    async def offer_for(self, exchange: Exchange, wait: float | None, *, for_call: bool) -> Offer:
        """Return the lists that the caller's credential gets. Raises `Unavailable` if they cannot be fetched."""
        user, credentials = exchange.owner, await self.credentials_of(exchange)
        connection = self.pool.find(user, credentials)
        kept = self._kept_for(user, credentials) if for_call or connection is None else None
        if (
            not (connection and connection.used)
            and not (kept and for_call)
            and (theirs := await self._offer_elsewhere(exchange))
        ):
            self._kept[user] = credentials, theirs
            return theirs
        if connection is None and kept and self._endpoint.upstream.is_child:
            return kept
        if connection is None and for_call:
            connection = await self._from_pool(exchange, credentials, kept or Offer())
        elif connection is None:
            connection = await self._open_for_listing(exchange, credentials, wait)
        return await self._fetch(connection, wait, for_call=for_call)

    async def _fetch(self, connection: Connection, wait: float | None, *, for_call: bool) -> Offer:
        began = connection.wake()
        if not (connection.tried or connection.offer.known) or (connection.failure and began):
            waited = 0 if connection.tried else time.monotonic() - connection.opened_at
            await connection.next_attempt(None if wait is None else wait - waited)
        if connection.failure and not (for_call and connection.offer.known):
            raise Unavailable(connection.failure)
        if not connection.offer.known:
            raise self._late(connection.user)
        return connection.offer

    def _late(self, user: str | None) -> Late:
        self._waiting.add(user)
        return Late(f"{self._endpoint.label()} has not answered yet.")

    async def _open_for_listing(self, exchange: Exchange, credentials: Credentials, wait: float | None) -> Connection:
        """Return a connection that has tried to list. The work goes on if the caller cannot wait for it."""
        user = exchange.owner
        if user not in self._listing or self._listing[user][0] != credentials:
            task = spawn(self._list_in_turn(exchange, credentials), contextvars.Context())
            entry = self._listing[user] = credentials, task
            task.add_done_callback(lambda _: self._listing.get(user) is entry and self._listing.pop(user))
        await asyncio.wait([task := self._listing[user][1]], timeout=wait)
        if not task.done() or task.cancelled():
            raise self._late(user)
        if isinstance(outcome := task.result(), Exception):
            raise outcome
        return outcome

    async def _list_in_turn(self, exchange: Exchange, credentials: Credentials) -> Connection | Exception:
        try:
            if not self._endpoint.upstream.is_child:
                return await self._list(exchange, credentials)
            async with self._turns:
                connection = await self._list(exchange, credentials)
                self.pool.drop_idle(lambda other: other is not connection and not other.used)
                return connection
        except Exception as error:
            return error  # The callers raise it, if any are left.

    async def _list(self, exchange: Exchange, credentials: Credentials) -> Connection:
        connection = await self.pool.get_for_listing(exchange.owner, credentials, Offer())
        connection.owner.declare_extensions_of(exchange)
        connection.owner.sender = exchange.user, exchange.request
        connection.wake()
        if not connection.tried:
            await connection.next_attempt()
        return connection

    async def known_offer(self, exchange: Exchange) -> Offer | None:
        """Return what the caller's credential was last listed. Raises `ToolError` if they have no credential."""
        user, credentials = exchange.owner, await self.credentials_of(exchange)
        if (connection := self.pool.find(user, credentials)) and connection.offer.known:
            connection.wake()
            return connection.offer
        return self._kept_for(user, credentials)

    async def own_offer(self, exchange: Exchange) -> Offer | None:
        """Return the lists of the caller's own connection."""
        connection = self.pool.find(exchange.owner, await self.credentials_of(exchange))
        return connection.offer if connection and connection.offer.known and not connection.failure else None

    async def connection_for(self, exchange: Exchange) -> Connection:
        """Return the connection that has the caller's credential."""
        credentials = await self.credentials_of(exchange)
        offer = self._kept_for(exchange.owner, credentials) or Offer()
        connection = await self._from_pool(exchange, credentials, offer)
        if not connection.following:
            connection.wake()
        return connection

    async def end(self, user: str | None) -> None:
        """Close the connections that are this user's own, and forget their lists."""
        self._kept.pop(user, None)
        if listing := self._listing.get(user):
            listing[1].cancel()
        await super().end(user)

    def leave(self, loop: Loop) -> None:
        """Give up all connections, and the listings that wait for one."""
        self._listing, self._turns = {}, asyncio.Semaphore(_LISTING_AT_ONCE)
        super().leave(loop)

    async def close(self) -> None:
        """Close all connections at once, and start no further one."""
        self._kept.clear()
        for _, task in self._listing.values():
            task.cancel()
        await super().close()
