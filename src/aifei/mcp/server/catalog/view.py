"""One listing as some callers see it. It has a segment for each source, so callers share what they have in common."""

import itertools
from functools import cached_property
from typing import Any

from cachetools import LRUCache
from msgspec import Raw

from ....functions import to_json
from ...protocol.types import Listing
from ..core.exchange import Result
from .entry import Entry
from .paging import Rank, page_of

_MOST_PAGES = 256


class Segment:
    """Some entries of one source, in their order. It never changes, so what is computed from it goes in `derived`."""

    def __init__(self, ranked: list[tuple[Rank, Entry]]) -> None:
        self.ranked = ranked
        self.id = object()  # It stands for the segment in a key, which would otherwise keep all its entries alive.
        self.derived: dict[str, Any] = {}


class View:
    """The segments of all sources, in their order."""

    def __init__(self, listing: Listing, segments: tuple[Segment, ...]) -> None:
        self.listing, self.segments = listing, segments
        self._pages: LRUCache[tuple[str | None, str], Result] = LRUCache(_MOST_PAGES)

    @cached_property
    def ranked(self) -> list[tuple[Rank, Entry]]:
        """All of its entries."""
        return list(itertools.chain.from_iterable(segment.ranked for segment in self.segments))

    def page(self, cursor: str | None, size: int, version: str) -> Result:
        """Return a page for a client of this revision. Its entries are encoded only once."""
        if (page := self._pages.get((cursor, version))) is None:
            entries, more = page_of(self.ranked, cursor, size)
            items = [entry.encoded(version) for entry in entries if entry.describable]
            page = self._pages[cursor, version] = {self.listing.key: Raw(to_json(items)), **more}
        return dict(page)
