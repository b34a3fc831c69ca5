"""The sources of a server in their order, and what each caller may list and use of them.

A name belongs to the first source that has it. That holds while the source is down, and for callers from whom it is
hidden, so a later source never stands in for an earlier one.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...protocol.templates import Values
from ...protocol.types import KINDS, Listing
from ..core.exchange import Exchange
from ..core.identity import User
from ..core.lifecycle import Service
from .entry import UNLISTED, Entry
from .paging import Rank, rerank, within
from .source import Source
from .table import Table
from .view import View

_log = logging.getLogger("aifei.mcp")
_MOST_VIEWS = 256
_MOST_IN_VIEWS = 50_000  # Entries in all kept views of a kind. Each view has encoded pages and a search index.


class Catalog(Service):
    """Combines sources. `local` holds the server's own functions.

    `first_wait` is how many seconds a listing waits for a source's first fetch. Each of `on_change` is called with the
    kind of a list that has changed, from any thread. `visible`, if set, hides an entry from a user.
    """

    def __init__(self, first_wait: float) -> None:
        self.sources: tuple[Source, ...] = ()
        self.on_change: list[Callable[[str], None]] = []
        self.notify: Callable[[str, dict[str, Any]], None] = lambda method, params: None
        self.visible: Callable[[User | None, Entry], bool] | None = None
        self.narrow: Callable[[View], View] | None = None  # If set, a listing shows only this part of a view.
        self._first_wait = first_wait
        self._ranks: dict[Source, Rank] = {}
        self._counter = itertools.count()
        self._woken: dict[Source, float] = {}
        self._closed = False
        self._collisions: set[tuple[Source, str]] = set()
        # Each kind's dict is replaced on a change, so that a thread's late write cannot outlive it.
        self._derived: dict[str, dict[Any, Any]] = {kind: {} for kind in KINDS}
        self.add(local := Source())
        self.local = local

    def add(self, source: Source) -> None:
        """Add a source behind all others."""
        self.arrange([*self.sources, source])

    def arrange(self, sources: Iterable[Source]) -> None:
        """Use these sources, in this order. It is up to the caller to close those that are no longer among them."""
        self.sources = tuple(sources)
        self._ranks = rerank(self.sources, self._ranks, self._counter)
        for source in self.sources:
            source.changed, source.notify = self.changed, lambda method, params: self.notify(method, params)
        self._woken = {source: since for source, since in self._woken.items() if source in self.sources}
        self._collisions = {known for known in self._collisions if known[0] in self.sources}
        for kind in KINDS:
            self.changed(kind)

    def changed(self, kind: str) -> None:
        """Forget what was computed from the entries of a kind, and tell those who watch."""
        for source in self.sources:  # This comes first, since a listing in another thread may start at any moment.
            source.forget_tables()
        self._derived[kind] = {}
        for watcher in list(self.on_change):
            watcher(kind)

    @property
    def closed(self) -> bool:
        """Whether the sources have been closed."""
        return self._closed

    def shows(self, entry: Entry, user: User | None) -> bool:
        """Tell whether a user has an entry's scopes, and `visible` does not hide it from them."""
        return entry.scopes.issubset(user.scopes if user else ()) and self.is_visible(entry, user)

    def _candidates(self, kind: str, name: str) -> Sequence[Source]:
        """Return the sources that may have a name, in their order."""
        return (kind == "resources" and [source for source in self.sources if source.claims(name)]) or self.sources

    def owner(self, kind: str, name: str) -> Source | None:
        """Return the source that has this name now."""
        return next((source for source in self.sources if name in source.table(kind).entries), None)

    def peek(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Return the entry with this name if that takes no waiting, and no rule has to be asked."""
        for source in self.sources if kind == "tools" else self._candidates(kind, name):
            if entry := source.table(kind).entries.get(name):
                return None if self.visible or (source.per_caller and not source.is_common(kind, exchange)) else entry
            if source.per_caller or source.pending(kind, name):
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

    async def find(self, kind: str, name: str, exchange: Exchange, *, as_uri: bool = False) -> Entry | None:
        """Return the entry with this name, unless it is hidden from the caller. Scopes are not checked here.

        With `as_uri`, a template may match the name too, and its values are put into the exchange.
        """

        def look(table: Table) -> tuple[Entry, Values] | None:
            if as_uri:
                return table.match(name)
            return (table.entries[name], {}) if name in table.entries else None

        sources = self.sources
        for source in self._candidates(kind, name):
            if not (found := look(source.table(kind))):
                self._wake(source)
                if source.pending(kind, name) and not self._closed:
                    self.wake()  # The later sources load meanwhile.
                    await source.wait(kind, name)
                    found = look(source.table(kind))
            if source.per_caller:
                owned, found = bool(found), look(await source.table_for(kind, exchange, name))
                if owned and not found:
                    break
            if found:
                entry, exchange.variables = found
                return entry if self.is_visible(entry, exchange.user) else None
        # A source may have been replaced while this request waited for it.
        return None if sources is self.sources else await self.find(kind, name, exchange, as_uri=as_uri)

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> list[Entry]:
        """Return what the sources offer for a name that `find` has not found. A name that is hidden stays so."""
        if self.lists(name) if kind == "resources" else self.owner(kind, name):
            return []
        offered = [await source.unlisted(kind, name, exchange) for source in self._candidates(kind, name)]
        return [it for it in offered if it and (it.name == UNLISTED or self.is_visible(it, exchange.user))]

    def is_visible(self, entry: Entry, user: User | None) -> bool:
        """Tell whether `visible` lets a user have an entry. Scopes are not checked here."""
        return self.visible is None or entry.built_in or self.visible(user, entry)

    async def reach(self, uri: str, exchange: Exchange) -> list[Entry]:
        """Return the entry that a URI belongs to, or else those that may have it without listing it."""
        entry = await self.find("resources", uri, exchange, as_uri=True)
        return [entry] if entry else await self.unlisted("resources", uri, exchange)

    def lists(self, uri: str) -> Source | None:
        """Return the source whose resource or template matches a URI now."""
        return next((it for it in self._candidates("resources", uri) if it.table("resources").match(uri)), None)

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
        others = [other for other in self.sources if other is not source]
        own = (entry for other in others for kind in kinds for entry in list(other.table(kind).entries.values()))
        return all(other.upstream is None for other in others) and all(entry.built_in for entry in own)

    async def ready(self, kind: str, *, bounded: bool = False) -> None:
        """Wait briefly for the sources' first fetches. A source with nothing beside it is waited for in full."""
        self.wake()
        for source in self.sources:
            if source.pending(kind, None) and not self._closed:
                alone = self.is_alone(source, [kind])
                left = self._woken.get(source, 0) + self._first_wait - time.monotonic()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(source.wait(kind, None), None if alone and not bounded else max(left, 0))

    def upstream_hints(self, listing: Listing, user: User | None) -> dict[str, Any] | None:
        """Return the cache hints of a listing that comes wholly from upstreams which let it be kept."""
        kind = listing.capability
        parts = [
            it.list_hints(listing) or {} for it in self.sources if it.upstream is not None or it.table(kind).entries
        ]
        if not parts or not (ttl := min(part.get("ttlMs", 0) for part in parts)):
            return None
        public = not (user or self.visible or self._scopes(kind)) and all(it["cacheScope"] == "public" for it in parts)
        return {"ttlMs": int(ttl), "cacheScope": "public" if public else "private"}

    def ranked(self, kind: str, own: Mapping[Source, Table] | None = None) -> list[tuple[Rank, Entry]]:
        """Return the entries of a kind that can be listed. `own` has one caller's tables of some sources."""
        ranked: list[tuple[Rank, Entry]] = []
        taken: set[str] = set()
        for source, source_rank in self._ranks.items():
            common = source.table(kind)
            table = own[source] if own and source in own else common
            ranks = dict(table.ranks)
            for name, entry in list(table.entries.items()) if source.available else ():
                if name not in taken and name in ranks:
                    ranked.append((within(source_rank, ranks[name]), entry))
                elif name in taken and (source, name) not in self._collisions:
                    self._collisions.add((source, name))
                    _log.warning("%r also has %r, which is left out: the name is taken", source.upstream or "", name)
            taken.update(itertools.chain(list(common.entries), ranks))
        return ranked

    def differs_by_caller(self, kind: str) -> bool:
        """Tell whether two callers may get different lists of this kind."""
        upstreams = any(source.upstream is not None or source.per_caller for source in self.sources)
        return bool(upstreams or self.visible or self._scopes(kind))

    def _scopes(self, kind: str) -> frozenset[str]:
        derived = self._derived[kind]
        if "scopes" not in derived:
            derived["scopes"] = frozenset().union(*(entry.scopes for _, entry in self.ranked(kind)))
        scopes: frozenset[str] = derived["scopes"]
        return scopes

    async def view(self, listing: Listing, exchange: Exchange) -> View:
        """Return what this request's caller may list. Callers who see the same get the same object."""
        kind, user, visible = listing.capability, exchange.user, self.visible
        await self.ready(kind)
        own: dict[Source, Table] = {}
        if asked := [source for source in self.sources if source.per_caller or not source.available]:
            tables = await asyncio.gather(*(source.table_for(kind, exchange) for source in asked))
            own = {
                source: table for source, table in zip(asked, tables, strict=True) if table is not source.table(kind)
            }
        derived, granted = self._derived[kind], frozenset(user.scopes if user else ())
        key: Any = None if own or visible else (listing, granted & self._scopes(kind))
        if key not in derived:
            if not own and "ranked" not in derived:
                derived["ranked"] = self.ranked(kind)
            candidates = self.ranked(kind, own) if own else derived["ranked"]
            shown = bytes(
                [it.listing is listing and it.scopes <= granted and self.is_visible(it, user) for _, it in candidates]
            )
            key = key or ((listing, *itertools.compress(candidates, shown)) if own else (listing, shown))
            if key not in derived:
                ranked = list(itertools.compress(candidates, shown))
                _make_room(derived, len(ranked))
                derived[key] = View(listing, ranked)
        view: View = derived[key]
        return view

    def reopen(self) -> None:
        """Let the sources start again."""
        self._closed = False

    async def close(self) -> None:
        """Close every source."""
        self._closed, self._woken = True, {}
        await asyncio.gather(*(source.close() for source in self.sources), return_exceptions=True)


def _make_room(derived: dict[Any, Any], entries: int) -> None:
    """Drop the oldest views, until one with so many entries fits or none is left."""
    sizes = [(key, len(view.ranked)) for key, view in list(derived.items()) if isinstance(view, View)]
    count, total = len(sizes), entries + sum(size for _, size in sizes)
    for key, size in sizes:
        if count < _MOST_VIEWS and total <= _MOST_IN_VIEWS:
            return
        derived.pop(key, None)
        count, total = count - 1, total - size


class Descriptions(Mapping[str, Any]):
    """The descriptions of a server's tools, resources or prompts, by name or URI. `del` removes one."""

    def __init__(self, catalog: Catalog, kind: str) -> None:
        self._catalog, self._kind = catalog, kind

    def _owner(self, name: str) -> Source:
        if (source := self._catalog.owner(self._kind, name)) is None or not source.available:
            raise KeyError(name)
        return source

    def __getitem__(self, name: str) -> Any:
        return self._owner(name).table(self._kind).entries[name].description

    def __delitem__(self, name: str) -> None:
        self._owner(name).remove(self._kind, name)

    def __iter__(self) -> Iterator[str]:
        return (entry.name for _, entry in self._catalog.ranked(self._kind))

    def __len__(self) -> int:
        return len(self._catalog.ranked(self._kind))
