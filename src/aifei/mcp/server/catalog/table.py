"""The entries of one kind that one source has, in their order."""

import itertools
from collections.abc import Iterable
from urllib.parse import unquote

from ...protocol.templates import UriTemplate, Values, normalize
from .entry import Entry
from .paging import Rank, rerank

_Index = tuple[dict[str, dict[str, Entry]], dict[str, list[tuple[UriTemplate, Entry]]], list[int]]


class Table:
    """Entries by name. Each has a rank that rises along the list and outlasts changes, so a cursor can hold one."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries: dict[str, Entry] = {}
        self.ranks: dict[str, Rank] = {}
        self._counter = itertools.count()
        self._indexes: list[_Index] = []  # Replaced on a change, so that a thread's late write cannot outlive it.
        for entry in entries:
            self.put(entry)

    def put(self, entry: Entry) -> None:
        """Add an entry at the end, or in the place of the one that has its name."""
        if entry.name not in self.ranks:
            self.ranks[entry.name] = (next(self._counter),)
        self.entries[entry.name] = entry
        self._indexes = []

    def remove(self, name: str) -> None:
        """Remove an entry. Raises KeyError if there is none of that name."""
        del self.entries[name], self.ranks[name]
        self._indexes = []

    def replace(self, entries: Iterable[Entry]) -> None:
        """Hold exactly these entries, in this order. Of two with one name, the first counts."""
        by_name: dict[str, Entry] = {}
        for entry in entries:
            by_name.setdefault(entry.name, entry)
        self.entries, self.ranks, self._indexes = by_name, rerank(by_name, self.ranks, self._counter), []

    def match(self, uri: str) -> tuple[Entry, Values] | None:
        """Return the resource with this URI, or else the template with the longest fixed start that fits it."""
        if (entry := self.entries.get(uri)) and entry.template is None:
            return entry, {}
        if not (indexes := self._indexes):
            indexes.append(self._index())
        fixed, by_prefix, lengths = indexes[0]
        uri = normalize(uri)
        alike = fixed.get(unquote(uri), {})
        if uri in alike:
            return alike[uri], {}
        for length in lengths:
            for template, entry in by_prefix.get(uri[:length], ()):
                if (values := template.match(uri)) is not None:
                    # To the template, `%73ecret` is `secret`. It must not stand in for a resource, which may be hidden.
                    same = (it for spelled, it in alike.items() if template.match(spelled) == values)
                    return (resource, {}) if alike and (resource := next(same, None)) else (entry, values)
        return None

    def _index(self) -> _Index:
        fixed: dict[str, dict[str, Entry]] = {}  # By their URI without escapes, and then as it is spelled.
        by_prefix: dict[str, list[tuple[UriTemplate, Entry]]] = {}
        for uri, entry in list(self.entries.items()):
            if entry.template:
                by_prefix.setdefault(entry.template.prefix, []).append((entry.template, entry))
            else:
                fixed.setdefault(unquote(uri), {})[normalize(uri)] = entry
        return fixed, by_prefix, sorted({len(prefix) for prefix in by_prefix}, reverse=True)
