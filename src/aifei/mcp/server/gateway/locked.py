"""An upstream that is held to a lock. It is listed from the lock, and is not started before it is needed."""

import asyncio
import contextlib
import weakref
from collections.abc import Collection
from typing import Any

from msgspec import Raw, structs

from ....functions import to_json
from ...protocol import types
from ...protocol.errors import RpcError, ToolError
from ...protocol.exchange import Upstream
from ..catalog.entry import Entry
from ..catalog.table import Table
from ..core.exchange import Exchange
from ..lock.changes import Change, Definitions
from ..lock.file import Locked, as_listed
from ..lock.holding import HeldBack, Verdict, held_back, held_back_error, judge, log_changes
from .callers import OpenReporter
from .connection import Connection
from .entries import MountedEntry
from .offer import Lists, Offer, definitions_in, unknown_fields_in
from .options import Mount
from .remote import RemoteSource
from .source import GatewayContext
from .workers import Workers

_LOCKED_KINDS = frozenset({"tools", "prompts"})
_ABOUT_RESOURCES = ("resources/", "skills/", "subscriptions/", "completion/")


def _with_definitions(lists: Lists, definitions: Definitions) -> Lists:
    """Return an upstream's lists with these tools, prompts and instructions in place of its own."""
    unknown = dict(lists.unknown_fields)
    for listing, items in ((types.TOOLS, definitions.tools), (types.PROMPTS, definitions.prompts)):
        page = Raw(to_json([item | {"name": name} for name, item in items.items()]))
        unknown[listing.key] = unknown_fields_in(listing, [page])
    tools, prompts = as_listed(definitions.tools, types.Tool), as_listed(definitions.prompts, types.Prompt)
    return structs.replace(
        lists, tools=tools, prompts=prompts, instructions=definitions.instructions, unknown_fields=unknown
    )


class LockedSource(RemoteSource):
    """Serves the locked definition of each tool and prompt that the upstream still fits.

    The lock stands for the lists until they have been fetched. With a credential for each user, a user then gets those
    of the locked tools that their own credential is listed.
    """

    def __init__(
        self, mount: Mount, upstream: Upstream, key: str, gateway: GatewayContext, workers: Workers, locked: Locked
    ) -> None:
        super().__init__(mount, upstream, key, gateway, workers)
        self._is_started = bool(mount.hooks)
        self._verdicts: weakref.WeakKeyDictionary[Offer, Verdict] = weakref.WeakKeyDictionary()
        self._logged: set[Change] = set()
        self._take(locked)
        self._offers.restrict = self._restrict

    def _take(self, locked: Locked) -> None:
        self._locked, self._logged = locked, set()
        self._whole_lock = self._as_offer(locked)
        self._from_lock = Offer() if self.mount.hooks else self._whole_lock
        self._named_users = {user for users in locked.only_for.values() for user in users}
        self._from_lock_by_user: dict[str | None, Offer] = {}
        self._offers.restrict_again()
        self._announced = self.offer

    def _as_offer(self, definitions: Definitions) -> Offer:
        said = Lists(extensions=self._locked.extensions, experimental=self._locked.experimental)
        return Offer(_with_definitions(said, definitions))

    def _from_lock_for(self, user: str | None) -> Offer:
        """Return what the lock says that a user's own credential is listed."""
        user = user if user in self._named_users else None
        if user not in self._from_lock_by_user:
            self._from_lock_by_user[user] = self._as_offer(self._locked.listed_to(user))
        return self._from_lock_by_user[user]

    def _tools_without_key(self, exchange: Exchange) -> Table:
        """Return the locked tools. A call of one asks for the key."""
        return self.served(self._from_lock_for(exchange.owner), "tools")

    def use_lock(self, locked: Locked | None) -> None:
        """Judge the lists by another lock. The connections stay open."""
        if locked is not None and locked != self._locked:
            self._take(locked)
            self.forget_tables()

    def _restrict(self, offer: Offer) -> Lists:
        verdict = self._verdicts[offer] = judge(self._locked, definitions_in(offer.live))
        # It is no change that one user's credential is listed less than the lock has.
        changes = [it for it in verdict.changes if not (self.mount.hooks and it.kind == "removed")]
        log_changes(self.rules.name, [change for change in changes if change not in self._logged], locked=True)
        self._logged = set(changes)
        return _with_definitions(offer.live, verdict.served)

    def held_back(self) -> list[HeldBack]:
        """Return what is held back of the lists that this worker's connections have."""
        offers = [self._isolation.offer, *(connection.offer for connection in self.connections)]
        return held_back(self.rules.name, filter(None, map(self._verdicts.get, offers)))

    @property
    def offer(self) -> Offer:
        """What the upstream lists for all, or else what the lock says that it does."""
        fetched = self._isolation.offer
        return fetched if fetched.known else self._from_lock

    def _common_fetched(self, kinds: set[str]) -> None:
        before, self._announced = self._announced, self.offer
        super()._common_fetched((kinds - _LOCKED_KINDS) | self.offer.differences_from(before))

    def _own_fetched(self, connection: Connection, kinds: set[str]) -> None:
        if self.mount.hooks and not (connection.tried or connection.failure):  # The user may have the lock's lists.
            kinds = kinds | (connection.offer.differences_from(self._from_lock_for(connection.user)) & _LOCKED_KINDS)
        super()._own_fetched(connection, kinds)

    def wake(self) -> None:
        """Keep the lists fresh, once the upstream has been needed."""
        if self._is_started:
            super().wake()

    async def _start(self, seconds: float | None = None) -> None:
        """Start the upstream, and wait at most so long for its first lists."""
        self._is_started = True
        if self._isolation.pending:
            self.wake()
        if (common := self._isolation.common) and not common.tried:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(common.next_attempt(), seconds)

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether a first fetch may bring this resource. It can bring no tool or prompt that the lock lacks."""
        return self._is_started and kind == "resources" and self._locked.has_resources and super().pending(kind, name)

    def _needs_start(self, kind: str, name: str | None) -> bool:
        if kind == "resources":
            return self._locked.has_resources
        return name is not None and name in self.table(kind).entries

    def is_common(self, kind: str, exchange: Exchange, name: str | None = None) -> bool:
        """Tell whether the common lists do for this caller. Those of the lock do for a listing, but not for a call."""
        if self.offer is self._from_lock and not self.mount.hooks:
            return not self._needs_start(kind, name)
        return super().is_common(kind, exchange, name)

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return this caller's entries. The locked ones stay listed while the upstream is down."""
        if kind in _LOCKED_KINDS and name is None and self.failure:
            return self.table(kind)
        if kind == "resources" and self._locked.has_resources and self.admits(exchange):
            await self._start(None if name else self._gateway.limits.mount_wait)
        elif name and self.mount.hooks and not self.rules.prefix and name not in self._locked_names(kind):
            return Table()  # The call is for another source, so it starts nothing here.
        table = await super().table_for(kind, exchange, name)
        if kind == "tools" and name and name not in table.entries and (refusal := await self._refusal(name, exchange)):
            return Table([refusal])
        return table

    def _locked_names(self, kind: str) -> Collection[str]:
        return self.served(self._whole_lock, kind).entries

    def _is_for_resources(self, exchange: Exchange) -> bool:
        return self._locked.has_resources and exchange.method.startswith(_ABOUT_RESOURCES)

    async def offer_for(self, exchange: Exchange, *, for_call: bool = False) -> Offer:
        """Return the caller's lists. Only a call, or a request for resources, starts the upstream for that."""
        if for_call:
            await self._start()
        elif self.mount.hooks:
            if not self._is_for_resources(exchange):
                return await self._isolation.known_offer(exchange) or self._from_lock_for(exchange.owner)
        elif self.offer is self._from_lock:
            return self.offer
        offer = await super().offer_for(exchange, for_call=for_call)
        return offer if offer.known else self._from_lock

    async def skills(self, exchange: Exchange) -> tuple[Offer, list[Any]]:
        """Return the upstream's skills, which are resources, and so not in the lock."""
        if self._locked.has_resources:
            await self._start(self._gateway.limits.mount_wait)
        return await super().skills(exchange)

    async def tool_of_page(self, name: str, exchange: Exchange) -> Entry | None:
        """Look for a page's tool, without starting an upstream whose lock has none of that name."""
        return await super().tool_of_page(name, exchange) if name in self._locked.tools else None

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Tell a caller who could use a tool that it is held back."""
        refusal = await self._refusal(name, exchange) if kind == "tools" else None
        return refusal or await super().unlisted(kind, name, exchange)

    async def _refusal(self, name: str, exchange: Exchange) -> Entry | None:
        """Return an entry that refuses a tool, if it is held back and the rules would have shown it to the caller."""
        own, verdict = self.rules.original_name(name), None
        if own in self._locked.tools and self.admits(exchange):
            with contextlib.suppress(ToolError, RpcError):
                verdict = self._verdicts.get(await self.offer_for(exchange))
        if not (verdict and any(change.tool == own for change in verdict.holding)):
            return None
        alone = Offer(_with_definitions(Lists(), Definitions(tools={own: self._locked.tools[own]})))
        for entry in self.rules.apply([MountedEntry(self, alone, types.TOOLS, alone.lists.tools[0])]):
            if entry.name == name and self._gateway.catalog.shows(entry, exchange.user):
                refusal = self.refusing("tools", name, held_back_error(name))
                refusal.name, refusal.tags = name, entry.tags
                return refusal
        return None

    def _lists_all(self, offer: Offer) -> bool:
        verdict = self._verdicts.get(offer)
        return super()._lists_all(offer) and not (verdict and verdict.holding)

    async def send_here(
        self, params: dict[str, Any], exchange: Exchange, open_reporter: OpenReporter, patience: float
    ) -> bytes:
        """Send a request, unless the connection that would carry it lists its tool or prompt in another form.

        A user's own child may be a later version than the one that was listed, and not every server announces changes.
        """
        if not self._is_started:
            await self._start()
        if exchange.method in ("tools/call", "prompts/get"):
            if self._isolation.pool.has_to_tell(exchange.owner):
                await self._isolation.pool.tell_of_eviction(exchange.owner)
            await self._require_fit(await self._isolation.connection_for(exchange), exchange.method, params["name"])
        return await super().send_here(params, exchange, open_reporter, patience)

    async def _require_fit(self, connection: Connection, method: str, name: str) -> None:
        connection.wake()
        if connection.fetching:
            await connection.next_attempt()
        if connection.failure:
            raise self._failures.explain(connection.failure, may_have_run=False)
        verdict = self._verdicts.get(connection.offer)
        if not (verdict and name in (verdict.served.tools if method == "tools/call" else verdict.served.prompts)):
            raise held_back_error(self.shown_name(name))
