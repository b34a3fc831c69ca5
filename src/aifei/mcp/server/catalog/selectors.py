"""Picking tools with selectors, and the one override that all keys which pick a tool come to."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from ....functions.names import HINT, TAG, UPSTREAM, NameFilter, is_pattern
from ....options import merge_options
from ...protocol import types
from ..source_options import Override, OverrideOptions
from .entry import Entry, as_words

UNCHANGED = Override()


def labels_of(upstream: str | None, hints: types.ToolAnnotations | None) -> list[str]:
    """Return the `upstream:` and `hint:` selectors that pick a tool. As in MCP, one with no hints is destructive."""
    labels = [UPSTREAM + upstream] if upstream else []
    if hints and hints.read_only_hint is True:
        return [*labels, HINT + "read-only"]
    is_destructive = not (hints and hints.destructive_hint is False)
    return [*labels, HINT + "writes", *([HINT + "destructive"] if is_destructive else [])]


def is_selected(tool: Entry, selection: NameFilter) -> bool:
    """Tell whether selectors pick a tool as it is served, by its name with or without its source's prefix."""
    return selection(tool.name, tool.own_name, tags=tool.tags, labels=labels_of(tool.upstream, tool.hints))


def merged(*overrides: Override) -> Override:
    """Return the override in which all of these hold. Where only one value can, such as a title, the last one does."""
    if len(overrides) < 2:
        return overrides[0] if overrides else UNCHANGED
    result = Override()
    result.options = functools.reduce(
        functools.partial(merge_options, OverrideOptions), (override.options for override in overrides)
    )
    return result


class OverrideMap:
    """The overrides of the option `option`, by selector. A key may spell a name with or without `prefix`.

    Raises TypeError for an override that is no `Override` or a fixed value that has no JSON form, and ValueError for an
    unknown hint, or a `name` or a `body` under a key that cannot have one.
    """

    def __init__(self, option: str, overrides: Mapping[str, Override], prefix: str = "") -> None:
        from .argument_rules import check_fixed

        self.by_key = dict(overrides)
        for key, override in self.by_key.items():
            if not isinstance(override, Override):
                raise TypeError(f"{option}[{key!r}] must be an Override, not a {type(override).__name__}")
            check_fixed(override)
            if "name" in override.options and is_pattern(key):
                raise ValueError(f"{option}[{key!r}] may fit several tools, so it cannot have a `name`")
            if "body" in override.options and key.startswith((TAG, HINT)):
                raise ValueError(f"{option}[{key!r}] has a `body`, which needs a tool's name or a glob as its key")
        self.filters = {key: NameFilter([key], (), prefix) for key in self.by_key}
        self._patterns = [key for key in self.by_key if is_pattern(key) or "[" in key]
        self._any_pattern = NameFilter(self._patterns, (), prefix)
        self._others = self.by_key.keys() - self._patterns

    def _fitting(self, names: Collection[str], shown: str, **about: Any) -> Override:
        candidates = self._patterns if self._any_pattern(*names, **about) else ()
        patterns = [key for key in candidates if self.filters[key](*names, **about)]
        # A tool's own name says more than a pattern does, so it comes last.
        spelled_out = [name for name in dict.fromkeys((shown, *names)) if name in self._others]
        return merged(*(self.by_key[key] for key in (*patterns, *spelled_out)))

    def for_name(self, names: Collection[str], shown: str, upstream: str | None) -> Override:
        """Return what holds for a tool by its names and its upstream alone. `shown` is its name with the prefix."""
        return self._fitting(names, shown, labels=[UPSTREAM + upstream] if upstream else [])

    def for_tool(self, tool: Entry, shown: str, upstream: str | None, tags: frozenset[str] = frozenset()) -> Override:
        """Return what holds for a tool. `tag:` and `hint:` see the tags and hints that the other keys give it."""
        if not self.by_key:
            return UNCHANGED
        named = self.for_name([tool.own_name, tool.name], shown, upstream)
        tags = tags | tool.tags | as_words(named.options.get("tags", ()))
        labels = labels_of(upstream, named.options.get("annotations") or tool.hints)
        return self._fitting([tool.name, tool.own_name], shown, tags=tags, labels=labels)
