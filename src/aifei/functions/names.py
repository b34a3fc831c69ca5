"""Prefixes for tool names, and selectors in allow and deny lists."""

import fnmatch
import re
import zlib
from collections.abc import Collection

MAX_NAME = 64  # Most hosts and model vendors refuse a longer tool name.
TAG, UPSTREAM, HINT = "tag:", "upstream:", "hint:"
HINTS = ("hint:read-only", "hint:writes", "hint:destructive")


def shown_prefix(prefix: str) -> str:
    """Return what stands in front of each name under this prefix, such as `gh_` for `gh`."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", prefix) + "_" if prefix else ""


def fitted(name: str) -> str:
    """Return a name of at most 64 characters. A longer one is cut, and ends in a checksum that keeps it distinct."""
    if len(name) <= MAX_NAME:
        return name
    return f"{name[: MAX_NAME - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def is_pattern(selector: str) -> bool:
    """Tell whether a selector is more than one tool's name."""
    return selector.startswith((TAG, UPSTREAM, HINT)) or "*" in selector or "?" in selector


class _Rules:
    """Rules that look at the same spellings of a tool. Names are looked up, so a long list costs no more time."""

    def __init__(self, texts: Collection[str], prefix: str) -> None:
        self.texts, self._prefix, self._kind = frozenset(texts), prefix, _kind_of(next(iter(texts)), prefix)
        self._glob = _compile(tuple(text for text in texts if _is_glob(text)))

    def spellings(self, names: Collection[str], tags: Collection[str], labels: Collection[str]) -> Collection[str]:
        is_label, has_prefix, is_tag = self._kind
        if is_label:
            return labels
        spellings = list(names)
        # Only a rule that spells out the prefix means the shown name, or `*_file` would gain matches from it.
        if has_prefix:
            spellings += [shown for name in names for shown in (self._prefix + name, fitted(self._prefix + name))]
        if is_tag:
            spellings += [TAG + tag for tag in tags]
        return spellings

    def fits(self, spellings: Collection[str]) -> bool:
        # A name stands for itself too, even one with brackets in it.
        return not self.texts.isdisjoint(spellings) or bool(self._glob and any(map(self._glob.match, spellings)))

    def idle(self, spellings: Collection[str]) -> set[str]:
        globs = {text: _compile((text,)) if _is_glob(text) else None for text in self.texts.difference(spellings)}
        return {text for text, glob in globs.items() if not (glob and any(map(glob.match, spellings)))}


class NameFilter:
    """Decides which names pass. A rule is a name, a glob, `tag:NAME`, `upstream:NAME` or one of `HINTS`.

    `allow=None` admits all, `[]` admits none, and `deny` wins. A rule may spell a name with or without the `prefix`
    that it is shown under, so that a name which was copied from a listing works. Raises ValueError for an unknown hint.
    """

    def __init__(self, allow: Collection[str] | None, deny: Collection[str], prefix: str = "") -> None:
        self.prefix = shown_prefix(prefix)
        allowed, denied = _checked(() if allow is None else allow), _checked(deny)
        self._texts = list(dict.fromkeys([*allowed, *denied]))
        self._allow = None if allow is None else _by_kind(allowed, self.prefix)
        self._deny = _by_kind(denied, self.prefix)

    def __call__(self, *names: str, tags: Collection[str] = (), labels: Collection[str] = ()) -> bool:
        """Tell whether a tool passes. It may have several names, as it does when it has been renamed.

        `labels` are the `upstream:` and `hint:` rules that pick it.
        """

        def fits(kinds: list[_Rules]) -> bool:
            return any(rules.fits(rules.spellings(names, tags, labels)) for rules in kinds)

        return (self._allow is None or fits(self._allow)) and not fits(self._deny)

    def unmatched(self, names: Collection[str], tags: Collection[str] = (), labels: Collection[str] = ()) -> list[str]:
        """Return the rules that fit none of these names and tags, which are likely misspelled."""
        idle: set[str] = set()
        for rules in (*(self._allow or ()), *self._deny):
            idle |= rules.idle(rules.spellings(names, tags, [*labels, *HINTS]))
        return [text for text in self._texts if text in idle]


def _checked(rules: Collection[str]) -> Collection[str]:
    listed = [rules] if isinstance(rules, str) else rules
    for rule in listed:
        if rule.startswith(HINT) and rule not in HINTS:
            raise ValueError(f"{rule[:100]!r} is no selector. The hints are {', '.join(HINTS)}.")
    return listed


def _kind_of(rule: str, prefix: str) -> tuple[bool, bool, bool]:
    """Tell whether a rule is about a label, whether it spells out the prefix, and whether it is about a tag."""
    return rule.startswith((UPSTREAM, HINT)), bool(prefix) and rule.startswith(prefix), rule.startswith(TAG)


def _by_kind(rules: Collection[str], prefix: str) -> list[_Rules]:
    kinds: dict[tuple[bool, ...], list[str]] = {}
    for rule in rules:
        kinds.setdefault(_kind_of(rule, prefix), []).append(rule)
    return [_Rules(texts, prefix) for texts in kinds.values()]


def _is_glob(rule: str) -> bool:
    return "*" in rule or "?" in rule or "[" in rule


def _compile(globs: tuple[str, ...]) -> re.Pattern[str] | None:
    return re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
