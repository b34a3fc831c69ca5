"""Which upstreams each guarding key of the server's `overrides` may be meant for."""

from collections.abc import Callable, Sequence

from ....concurrency import running_loop
from ....functions.names import is_pattern
from .source import Guards, Source


def _down_among(sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if not source.available]


class Guarding:
    """Gives each upstream its `Guards`. `on_placed` is called when a key that was `unplaced` has fitted a tool.

    A name is meant for the longest prefix that it begins with. One that begins with none fits a tool of any source. It
    is `unplaced`, and meant for all upstreams, until some source has had such a tool. While an upstream is down, such a
    name may be that one's, and so closes no other.
    """

    def __init__(self, on_placed: Callable[[], None]) -> None:
        self.unplaced: set[str] = set()
        self._fitted: set[str] = set()
        self._down: list[Source] = []
        self._on_placed = on_placed

    def share(self, keys: Sequence[str], sources: Sequence[Source]) -> None:
        """Tell the upstreams among these sources which keys guard, and which of them they have to answer for."""
        prefixes = {it: it.shown_name("") for it in sources if it.upstream is not None}
        own = [it.table("tools").entries for it in sources if it not in prefixes]
        names = [key for key in keys if not (is_pattern(key) or any(key in tools for tools in own))]
        homes = {key: max(filter(key.startswith, prefixes.values()), key=len, default="") for key in names}
        self._down = _down_among(sources)
        self.unplaced = set()  # `_note_fit` has nothing to announce while this runs.
        for _ in range(2):  # Making the tables shows which keys fit, and the second round acts on that.
            unplaced = {key for key, home in homes.items() if not (home or key in self._fitted)}
            for source, prefix in prefixes.items():
                suspected = set() if self._down and source.available else unplaced
                meant = suspected.union(key for key, home in homes.items() if home and home == prefix)
                source.use_guards(Guards(tuple(keys), frozenset(meant), self._note_fit))
                if unplaced:
                    self._fitted |= unplaced.intersection(it.own_name for it in source.table("tools").entries.values())
        self.unplaced = unplaced if prefixes else set()

    def is_outdated(self, sources: Sequence[Source]) -> bool:
        """Tell whether an upstream has gone down or has come back since `share`."""
        return self._down != _down_among(sources)

    def _note_fit(self, key: str) -> None:
        if key not in self._fitted:
            self._fitted.add(key)
            if key in self.unplaced and (loop := running_loop()):
                loop.call_soon(self._on_placed)
