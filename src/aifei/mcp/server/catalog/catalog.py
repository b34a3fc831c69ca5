"""The sources of a server in their order, and what each caller may list and use of them.

A name belongs to the first source that has it. That holds while the source is down, and for callers from whom it is
hidden, so a later source never stands in for an earlier one.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ...protocol.templates import Values
from ...protocol.types import KINDS, TOOLS, Listing
from ..core.exchange import Exchange
from ..core.identity import User
from ..core.lifecycle import Loop, Service
from ..limits import Limits
from .entry import UNLISTED, Entry
from .guarding import Guarding
from .paging import Rank, rerank
from .selectors import is_selected
from .source import Source
from .table import Table
from .view import View
from .views import Supply, Views

if TYPE_CHECKING:
    from pathlib import Path

    from ....functions.names import NameFilter
    from ..lock.file import Lock, Locked
    from ..lock.holding import HeldBack
    from .server_overrides import ServerOverrides

Found = tuple[Entry, Values]
"""An entry, and for a template the values of its variables."""

_log = logging.getLogger("aifei.mcp")
_NOTHING = Table()


def _selection_of(listing: Listing, exchange: Exchange) -> "NameFilter | None":
    return exchange.selection if listing is TOOLS and exchange.source is None else None


class Catalog(Service):
    """Combines sources. `local` holds the server's own functions.

    `limits.mount_wait` is how long a listing waits for a source's first fetch, and `visible` hides an entry from a
    user. Each of `on_change` is called with a source and the kind of its list that has changed. The source is None if
    the sources themselves have changed.
    """

    def __init__(
        self,
        limits: Limits,
        visible: Callable[[User | None, Entry], bool] | None,
        overrides: "ServerOverrides | None",
    ) -> None:
        self.local = Source()
        self.all_sources: tuple[Source, ...] = ()  # These include the ones that are not `exposed`.
        self.sources: tuple[Source, ...] = ()
        self.on_change: list[Callable[[Source | None, str], None]] = []
        self.visible, self.views = visible, Views()
        self.overrides = overrides
        self.redacts = False  # The server has patterns to blank in the results of all sources.
        self.lock: Lock | None = None  # `arrange` holds the sources to it.
        self.lock_file: Path | None = None
        self._limits = limits
        self._ranks: dict[Source, Rank] = {}
        self._counter = itertools.count()
        self._woken: dict[Source, float] = {}
        self._closed = False
        self._parts: dict[str, Catalog] = {}
        self._naming: dict[tuple[str, str], list[Source]] = {}  # For each name that was found, who could have it.
        self._guarding = Guarding(lambda: self._changed(None, "tools"))
        self._whole: Catalog | None = None  # That of which this one is a part.
        self.add(self.local)

    def add(self, source: Source) -> None:
        """Add a source behind all others."""
        self.arrange([*self.all_sources, source])

    def arrange(self, sources: Iterable[Source]) -> None:
        """Use these sources, in this order. It is up to the caller to close those that are no longer among them."""
        before, self.all_sources = self.all_sources, tuple(sources)
        for source in set(before).difference(self.all_sources):
            source.watchers.remove(self._changed)
        for source in set(self.all_sources).difference(before):
            source.watchers.append(self._changed)
        if self.lock:
            for source in self.all_sources:
                source.use_lock(self.locked(source.upstream))
        self._parts = {}
        self._serve([source for source in self.all_sources if source.exposed])
        for kind in KINDS:
            self._changed(None, kind)

    def use_rules(
        self, visible: Callable[[User | None, Entry], bool] | None, overrides: "ServerOverrides | None"
    ) -> None:
        """Serve all sources under another `visible` and other `overrides`."""
        self.visible, self.overrides, self._parts = visible, overrides, {}
        for source, kind in itertools.product(self.all_sources, KINDS):
            source.changed(kind)
        self._changed(None, "tools")

    @property
    def has_rules(self) -> bool:
        """Whether the server has rules of its own for the entries of all sources."""
        return bool(self.visible or self.overrides)

    def overridden(self, entry: Entry) -> Entry | None:
        """Return a source's entry under the server's `overrides`, or None if those leave it out."""
        return self.overrides.tool(entry) if self.overrides else entry

    def read_lock(self, file: "Path | str") -> None:
        """Hold the upstreams that are added from now on to a lock. Raises `ValueError` if that cannot be used."""
        from pathlib import Path

        from ..lock.file import lock_for_server

        self.lock_file = Path(file)
        self.lock = lock_for_server(self.lock_file)

    def locked(self, upstream: str | None) -> "Locked | None":
        """Return the definitions that an upstream is held to, if there are any."""
        return self.lock.of(upstream) if self.lock and upstream is not None else None

    def held_back(self) -> "list[HeldBack]":
        """Return each tool and prompt that the lock keeps from being served, with the reasons."""
        return [held for source in self.all_sources for held in source.held_back()]

    def _serve(self, sources: Sequence[Source]) -> None:
        self.sources = tuple(sources)
        self._ranks = rerank(self.sources, self._ranks, self._counter)
        self._woken = {source: since for source, since in self._woken.items() if source in self._ranks}

    def part_for(self, name: str | None) -> "Catalog":
        """Return a catalog of only the mount or API of this name, exposed or not. For None, that is this whole one."""
        if name is None:
            return self
        if (part := self._parts.get(name)) is None:
            part = self._parts[name] = Catalog(self._limits, self.visible, self.overrides)
            part._serve([source for source in self.all_sources if source.upstream == name][-1:])
            part.views, part._whole = self.views, self
        part._closed = self._closed
        return part

    def _changed(self, source: Source | None, kind: str) -> None:
        self._naming = {}
        if kind == "tools" and (source is None or source.upstream is None or self._guarding.unplaced):
            self._guarding.share(self.overrides.guarding if self.overrides else (), self.all_sources)
        for watcher in list(self.on_change):
            watcher(source, kind)

    @property
    def closed(self) -> bool:
        """Whether the sources have been closed."""
        return self._closed

    def shows(self, entry: Entry, user: User | None) -> bool:
        """Tell whether a user has an entry's scopes, and `visible` does not hide it from them."""
        if (served := self.overridden(entry)) is None:
            return False
        return served.scopes.issubset(user.scopes if user else ()) and self.is_visible(served, user)

    def _is_offered(self, entry: Entry, exchange: Exchange) -> bool:
        """Tell whether an entry is among those that the caller's URL selects, and `visible` lets them have it."""
        selection = _selection_of(entry.listing, exchange)
        is_wanted = selection is None or entry.built_in or is_selected(entry, selection)
        return is_wanted and self.is_visible(entry, exchange.user)

    def is_visible(self, entry: Entry, user: User | None) -> bool:
        """Tell whether `visible` lets a user have an entry. Scopes are not checked here."""
        return self.visible is None or entry.built_in or self.visible(user, entry)

    def _candidates(self, kind: str, name: str) -> Sequence[Source]:
        """Return the sources that may have a name, in their order."""
        if kind == "resources":
            return ("~" in name and [source for source in self.sources if source.claims(name)]) or self.sources
        if (naming := self._naming.get((kind, name))) is None:
            naming = [source for source in self.sources if source.could_name(kind, name)]
            if any(name in source.table(kind).entries for source in naming):  # A caller cannot fill this with names.
                self._naming[kind, name] = naming
        return naming

    def owner(self, kind: str, name: str) -> Source | None:
        """Return the source that has this name now."""
        return next((source for source in self._candidates(kind, name) if name in source.table(kind).entries), None)

    def lists(self, uri: str) -> Source | None:
        """Return the source whose resource or template matches a URI now."""
        return next((it for it in self._candidates("resources", uri) if it.table("resources").match(uri)), None)

    def peek(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Return the entry with this name if that takes no waiting, and no rule has to be asked."""
        if self.visible or exchange.selection:
            return None
        for source in self._naming.get((kind, name)) or self._candidates(kind, name):
            if source.per_caller and not source.is_common(kind, exchange, name):
                return None
            if entry := source.table(kind).entries.get(name):
                return self.overrides.tool(entry) if self.overrides else entry
            if source.pending(kind, name):
                return None
        return None

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether the owner of this name (with None, of any name) depends on a first fetch that is not over."""
        for source in self.sources:
            if name in source.table(kind).entries:
                return False
            if source.pending(kind, name):
                return True
        return False

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait until that is no longer `pending`."""
        self.wake()
        for source in self.sources:
            if self._closed or not self.pending(kind, name):
                return
            await source.wait(kind, name)

    async def find(self, kind: str, name: str, exchange: Exchange, *, as_uri: bool = False) -> Found | None:
        """Return the entry with this name, unless it is hidden from the caller. Scopes are not checked here.

        With `as_uri`, a template may match the name too.
        """

        def look(table: Table) -> Found | None:
            if as_uri:
                return table.match(name)
            return (table.entries[name], {}) if name in table.entries else None

        sources = self.sources
        if (whole := self._whole or self)._guarding.unplaced:
            await whole._place_guards()
        for source in self._candidates(kind, name):
            if not (found := look(source.table(kind))):
                self._wake(source)
                if source.pending(kind, name) and not self._closed:
                    self.wake()  # The later sources load meanwhile.
                    await source.wait(kind, name)
                    found = look(source.table(kind))
            if source.per_caller and not source.is_common(kind, exchange, name):
                owned, found = bool(found), look(await source.table_for(kind, exchange, name))
                if owned and not found:
                    break
            if found:
                entry = self.overridden(found[0])
                return (entry, found[1]) if entry and self._is_offered(entry, exchange) else None
        # A source may have been replaced while this request waited for it.
        return None if sources is self.sources else await self.find(kind, name, exchange, as_uri=as_uri)

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> list[Entry]:
        """Return what the sources offer for a name that `find` has not found. A name that is hidden stays so."""
        if self.lists(name) if kind == "resources" else self.owner(kind, name):
            return []
        offered = [await source.unlisted(kind, name, exchange) for source in self._candidates(kind, name)]
        served = filter(None, map(self.overridden, filter(None, offered)))
        return [it for it in served if it.name == UNLISTED or self._is_offered(it, exchange)]

    async def reach(self, uri: str, exchange: Exchange) -> tuple[list[Entry], Values]:
        """Return the entry that a URI belongs to, or else those that may have it without listing it."""
        if found := await self.find("resources", uri, exchange, as_uri=True):
            return [found[0]], found[1]
        return await self.unlisted("resources", uri, exchange), {}

    async def start(self) -> None:
        """Tell the sources that the server is starting."""
        for source in self.sources:
            source.start()

    def wake(self) -> None:
        """Have every source start to fetch its entries."""
        for source in self.sources:
            self._wake(source)

    def _wake(self, source: Source) -> None:
        if not self._closed:
            self._woken.setdefault(source, time.monotonic())
            source.wake()

    def is_alone(self, source: Source, kinds: Collection[str] = KINDS) -> bool:
        """Tell whether a source is the only upstream, and the server has no entries of these kinds of its own."""
        if any(other.upstream is not None and other is not source for other in self.sources):
            return False
        tables = (other.table(kind) for other in self.sources if other is not source for kind in kinds)
        return all(entry.built_in for table in tables for entry in table.entries.values())

    async def ready(self, kind: str, *, bounded: bool = False) -> None:
        """Wait briefly for the sources' first fetches. A source with nothing beside it is waited for in full."""
        self.wake()
        for source in self.sources:
            if source.pending(kind, None) and not self._closed:
                await self._wait_for_first_fetch(source, kind, in_full=not bounded and self.is_alone(source, [kind]))

    async def _wait_for_first_fetch(self, source: Source, kind: str, *, in_full: bool = False) -> None:
        """Wait until `mount_wait` after the source was woken, or with `in_full` for as long as it takes."""
        left = self._woken.get(source, 0) + self._limits.mount_wait - time.monotonic()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(source.wait(kind, None), None if in_full else max(left, 0))

    async def _place_guards(self) -> None:
        """Wait briefly for every source's first fetch, which may show whose tool a guarding override is for."""
        for source in self.all_sources:
            self._wake(source)
        for source in self.all_sources:
            if self._guarding.unplaced and source.pending("tools", None) and not self._closed:
                await self._wait_for_first_fetch(source, "tools")
        if self._guarding.is_outdated(self.all_sources):
            self._changed(None, "tools")

    def upstream_hints(self, listing: Listing, user: User | None) -> dict[str, Any] | None:
        """Return the cache hints of a listing that comes wholly from upstreams which let it be kept."""
        kind = listing.capability
        parts = [
            it.list_hints(listing) or {} for it in self.sources if it.upstream is not None or it.table(kind).entries
        ]
        if not parts or not (ttl := min(part.get("ttlMs", 0) for part in parts)):
            return None
        is_for_all = not (user or self.has_rules or self._has_scopes(kind))
        public = is_for_all and all(it["cacheScope"] == "public" for it in parts)
        return {"ttlMs": int(ttl), "cacheScope": "public" if public else "private"}

    def differs_by_caller(self, kind: str) -> bool:
        """Tell whether two callers may get different lists of this kind."""
        upstreams = any(source.upstream is not None for source in self.sources)
        return bool(upstreams or self.has_rules or self._has_scopes(kind))

    def _has_scopes(self, kind: str) -> bool:
        return any(source.table(kind).scopes for source in self.sources)

    def _supply(self, source: Source, rank: Rank, kind: str, own: Table | None = None) -> Supply:
        common = source.table(kind)
        own = own or (common if source.available else _NOTHING)
        if self.overrides and kind == "tools" and own.entries:
            own = self.overrides.table(own)
        return Supply(source, rank, common, own)

    def entries(self, kind: str) -> list[Entry]:
        """Return the entries of a kind that the sources list for all, whoever may see them."""
        supplies = [self._supply(source, rank, kind) for source, rank in self._ranks.items()]
        pairs = zip(supplies, self.views.taken_names(supplies), strict=True)
        return [entry for supply, taken in pairs for name, entry in supply.own.entries.items() if name not in taken]

    async def view(self, listing: Listing, exchange: Exchange) -> View:
        """Return what this request's caller may list. Callers who see the same get the same object."""
        kind, user = listing.capability, exchange.user
        if (whole := self._whole or self)._guarding.unplaced:
            await whole._place_guards()
        await self.ready(kind)
        asked = [it for it in self.sources if not it.available or (it.per_caller and not it.is_common(kind, exchange))]
        tables = await asyncio.gather(*(source.table_for(kind, exchange) for source in asked)) if asked else []
        own = dict(zip(asked, tables, strict=True))
        for source in self.sources:
            if source.pending(kind, None) and not self._closed:
                source.leave_out(exchange, "it has not answered yet")
        supplies = [self._supply(source, rank, kind, own.get(source)) for source, rank in self._ranks.items()]
        is_visible = functools.partial(self.is_visible, user=user) if self.visible else None
        granted = frozenset(user.scopes if user else ())
        segments = self.views.segments(listing, supplies, granted, _selection_of(listing, exchange), is_visible)
        return self.views.of(listing, segments)

    def reopen(self) -> None:
        """Let the sources start again."""
        self._closed = False

    def leave(self, loop: Loop) -> None:
        """Have each source forget that loop."""
        self._woken, self._parts = {}, {}
        for source in self.all_sources:
            source.leave(loop)

    async def close(self) -> None:
        """Close every source."""
        self._closed, self._woken, self._parts = True, {}, {}
        await asyncio.gather(*(source.close() for source in self.all_sources), return_exceptions=True)
