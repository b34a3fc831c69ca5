"""Making the view of one caller from the tables of all sources, and keeping it for callers who see the same."""

import itertools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from ....functions.names import NameFilter
from ...protocol.types import Listing
from .entry import Entry
from .paging import Rank, within
from .selectors import is_selected
from .source import Source
from .table import Table
from .view import Segment, View

_log = logging.getLogger("aifei.mcp")
_MOST_ENTRIES = 50_000  # In all kept views, which hold encoded pages. Segments hold indexes, and get four times this.
_LEAST_WEIGHT = 50  # What an empty one counts as.
_MOST_COMBINATIONS = 1024


class Supply(NamedTuple):
    """What one source has for a caller. The names in `common` are the source's too, also where `own` lacks them."""

    source: Source
    rank: Rank
    common: Table
    own: Table


def _weight(*segments: Segment) -> int:
    return min(_LEAST_WEIGHT + sum(len(segment.ranked) for segment in segments), _MOST_ENTRIES)


class Views:
    """The views of one catalog. What is kept goes by the versions of tables, so a change spoils only its own part."""

    def __init__(self) -> None:
        self._views: LRUCache[Hashable, View] = LRUCache(_MOST_ENTRIES, lambda view: _weight(*view.segments))
        self._segments: LRUCache[Hashable, Segment] = LRUCache(4 * _MOST_ENTRIES, _weight)
        self._taken: LRUCache[Hashable, list[frozenset[str]]] = LRUCache(_MOST_COMBINATIONS)
        self._reported: LRUCache[tuple[str | None, str], None] = LRUCache(_MOST_ENTRIES)

    def of(self, listing: Listing, segments: Sequence[Segment]) -> View:
        """Return the view that has these segments."""
        key = listing, tuple(segment for segment in segments if segment.ranked)
        if (view := self._views.get(key)) is None:
            view = self._views[key] = View(*key)
        return view

    def segments(
        self,
        listing: Listing,
        supplies: Sequence[Supply],
        granted: frozenset[str],
        selection: NameFilter | None,
        is_visible: Callable[[Entry], bool] | None,
    ) -> list[Segment]:
        """Return the segments for a caller who has the scopes `granted`, and whose URL asks for `selection`."""
        pairs = zip(supplies, self.taken_names(supplies), strict=True)
        segments = [self._allowed(listing, supply, taken, granted) for supply, taken in pairs if supply.own.entries]
        if selection is not None:
            segments = [self._selected(segment, selection) for segment in segments]
        return [self._part(segment, is_visible) for segment in segments] if is_visible else segments

    def _allowed(self, listing: Listing, supply: Supply, taken: frozenset[str], granted: frozenset[str]) -> Segment:
        table = supply.own
        key = table.version, supply.rank, listing, taken, granted & table.scopes
        if (allowed := self._segments.get(key)) is None:
            ranked = [
                (within(supply.rank, table.ranks[name]), entry)
                for name, entry in table.entries.items()
                if entry.listing is listing and name not in taken and entry.scopes <= granted
            ]
            allowed = self._segments[key] = Segment(ranked)
        return allowed

    def _selected(self, segment: Segment, selection: NameFilter) -> Segment:
        if (selected := self._segments.get(key := (segment.id, selection))) is None:
            selected = self._segments[key] = self._part(segment, lambda it: it.built_in or is_selected(it, selection))
        return selected

    def _part(self, segment: Segment, is_wanted: Callable[[Entry], bool]) -> Segment:
        """Return the wanted entries of a segment. Callers who want the same get the same object."""
        if all(wanted := bytes([is_wanted(entry) for _, entry in segment.ranked])):
            return segment
        if (part := self._segments.get(key := (segment.id, wanted))) is None:
            part = self._segments[key] = Segment(list(itertools.compress(segment.ranked, wanted)))
        return part

    def taken_names(self, supplies: Sequence[Supply]) -> list[frozenset[str]]:
        """Return, for each source, those of its names that an earlier source has."""
        key = tuple((supply.common.version, supply.own.version) for supply in supplies)
        if (found := self._taken.get(key)) is None:
            found = self._taken[key] = []
            earlier: set[str] = set()
            for supply in supplies:
                found.append(frozenset(earlier.intersection(supply.own.entries)))
                earlier.update(supply.common.entries, supply.own.entries)
                for name in found[-1]:
                    self._report(supply.source, name)
        return found

    def _report(self, source: Source, name: str) -> None:
        if (source.upstream, name) not in self._reported:
            self._reported[source.upstream, name] = None
            _log.warning("%r also has %r, which is left out: the name is taken", source.upstream or "", name)
