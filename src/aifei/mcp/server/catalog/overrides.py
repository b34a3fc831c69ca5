"""How a source's entries are served: under which names, to whom, within which limits, and with what fixed."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack
from urllib.parse import unquote

from ....functions import to_json
from ....functions.names import TAG, UPSTREAM, NameFilter, fitted, is_pattern, shown_prefix
from ....options import declared, options_among, read_options
from ....spelling import suggest
from ...protocol import types
from ..source_options import CallOptions, Override, OverrideOptions, SourceOptions
from .entry import UNLISTED, Entry, SourceSettings, as_words
from .overridden import Overridden, missing_from
from .selectors import UNCHANGED, OverrideMap, labels_of
from .source import NO_GUARDS, Guards

_OTHER_KINDS = ("resource:", "prompt:")  # A rule that begins so is about no tool.


@dataclass(frozen=True)
class NarrowedAllow:
    """A value of `allow` under which an entry has to pass each of several `lists`.

    A tool that a rule spells out gets past some checks. So `names`, the words of `allow`, and `keys`, those of `tools`,
    stay as they were before any list or override was added.
    """

    lists: frozenset[frozenset[str]]
    names: frozenset[str]
    keys: frozenset[str]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Return the `allow` of a source's options in this form."""
        if isinstance(allow := options.get("allow"), cls):
            return allow
        return cls(frozenset(), as_words(allow or ()), frozenset(options.get("tools", ()))).within(allow)

    def within(self, rules: Collection[str] | None) -> Self:
        """Return this with one more list."""
        if rules is None:
            return self
        return replace(self, lists=self.lists | {frozenset([rules] if isinstance(rules, str) else rules)})

    def __iter__(self) -> Iterator[str]:
        return (rule for rules in self.lists for rule in rules)


class _Filter:
    """Passes an entry of one kind that each list of `allow` has a rule for, and `deny` has none for."""

    def __init__(self, kind: str, allow: NarrowedAllow, deny: Collection[str], prefix: str) -> None:
        lists: list[list[str] | None] = [_about(kind, sorted(rules), TAG, UPSTREAM) for rules in allow.lists]
        self._filters = [NameFilter(rules, _about(kind, deny), prefix) for rules in lists or [None]]

    def __call__(self, *names: str, **about: Collection[str]) -> bool:
        return all(each(*names, **about) for each in self._filters)

    def unmatched(self, *entries: Collection[str]) -> list[str]:
        return list(dict.fromkeys(rule for each in self._filters for rule in each.unmatched(*entries)))


class SourceRules:
    """Applies a source's options to its entries.

    `name` stands for the source in errors and metrics, and `prefix` is what its tools' and prompts' names begin with.
    `shared` has the limits that count all calls of the source together.

    Raises TypeError for an unknown option, an override that is no `Override`, or a fixed value that has no JSON form,
    and ValueError for an invalid limit or selector.
    """

    def __init__(self, **options: Unpack[SourceOptions]) -> None:
        self.options = given = read_options(SourceOptions, options)
        self.prefix = shown_prefix(given.get("prefix", ""))
        self.name: str = given.get("name") or given.get("prefix", "")
        self.scopes, self.tags = as_words(given.get("scopes", ())), as_words(given.get("tags", ()))
        self.shared = SourceSettings(settings=options_among(CallOptions, given))
        allow, deny, prefix = NarrowedAllow.of(given), given.get("deny", ()), given.get("prefix") or self.name
        self._allowed, self._resources, self._prompts = (_Filter(it, allow, deny, prefix) for it in ("", *_OTHER_KINDS))
        self._undenied = NameFilter(None, _about("resource:", deny))
        allows_all = all("resource:*" in rules for rules in allow.lists)
        self.limits_resources = not allows_all or bool(_about("resource:", deny))
        self.listed_beside: dict[str, set[str]] = {}  # For each override that guards, the tools seen beside its own.
        self.cleared = 0  # How many names that holds. When it grows, `unguarded` may leave out fewer tools.
        self.unmatched: list[str] = []  # The rules in `allow` and `deny` that `mistakes` last found idle.
        self._map = OverrideMap("tools", given.get("tools", {}), given.get("prefix", ""))
        self._overrides = self._map.by_key
        self.guarding = guarding_keys(self._overrides)
        self._labels = [UPSTREAM + self.name]
        self._restricts = bool(_about("", deny) or self._overrides)
        self._spelled_out, self._named = allow.names, allow.names | allow.keys

    def original_name(self, shown: str) -> str:
        """Return what the source itself calls the tool or prompt that has this name here, unless the name was cut."""
        name = shown.removeprefix(self.prefix)
        renamed = (given for given, override in self._overrides.items() if override.options.get("name") == name)
        return next((given.removeprefix(self.prefix) for given in renamed), name)

    def shown(self, name: str) -> str:
        """Return a tool's or a prompt's name with the prefix, in at most 64 characters."""
        return fitted(self.prefix + name) if self.prefix else name

    def restricts(self, name: str, *, hides: bool = False) -> bool:
        """Tell whether some tools are denied or overridden, and `allow` does not spell out this tool's name.

        With `hides`, the server's `visible` may hide some too.
        """
        return (self._restricts or hides) and not self._spelled_out.intersection((name, self.shown(name)))

    def denies_uri(self, uri: str) -> bool:
        """Tell whether `deny` has a rule for one of the source's own URIs."""
        return self.limits_resources and not self._undenied(uri, unquote(uri))

    def unlisted(self, resource: Entry) -> "Served":
        """Return the entry that tries a URI which the source does not list."""
        served = Served(resource, self, UNCHANGED)
        served.name = UNLISTED
        return served

    def unguarded(self, tools: Collection[Entry], withheld: Iterable[str], wider: Guards = NO_GUARDS) -> set[str]:
        """Return the tools that may be a guarded one under a new name, since its override fits none of these.

        An override guards if one of its options does, as `scopes` and `fixed` do. A tool that a rule spells out, or
        that was once listed beside the guarded one, to any user, is another tool. A pattern that has never fitted a
        tool may be meant for those that are still to come. `withheld` names the source's tools that are not served.
        A key of `wider` is this source's if it is `meant` for it, or once it has fitted in it.
        """
        names, tags = {tool.name for tool in tools}, self._tags_of(tools)
        present = names.union(withheld)
        suspects: set[str] = set()
        for key in (*self.guarding, *wider.keys):
            is_own = key in self.guarding
            if self._fits_any(key, present, tags) if is_own else self._fits_as_shown(key, present, tags):
                self.listed_beside.setdefault(key, set()).update(names)
                if key in wider.keys:
                    wider.on_fit(key)
            elif ((is_own or key in wider.meant) and not is_pattern(key)) or key in self.listed_beside:
                suspects |= names - self.listed_beside.get(key, set())
        self.cleared = sum(map(len, self.listed_beside.values()))
        return {name for name in suspects if self._named.isdisjoint((name, self.shown(name)))}

    def _tags_of(self, tools: Iterable[Entry]) -> frozenset[str]:
        added = (as_words(override.options.get("tags", ())) for override in self._overrides.values())
        return self.tags.union(*added, *(tool.tags for tool in tools))

    def _fits_any(self, key: str, names: Collection[str], tags: Collection[str]) -> bool:
        return key in names or not self._map.filters[key].unmatched(names, tags, self._labels)

    def _fits_as_shown(self, key: str, names: Collection[str], tags: Collection[str]) -> bool:
        return not NameFilter([key], ()).unmatched([*names, *map(self.shown, names)], tags, self._labels)

    def could_show(self, name: str) -> bool:
        """Tell whether a tool or a prompt of this source could have this name."""
        return name.startswith(self.prefix[:55])

    def body_of(self, name: str) -> Mapping[str, Any] | None:
        """Return the `body` that the override for this name gives to an API's operation."""
        override = self._map.for_name([name], self.shown(name), self.name)
        body: Mapping[str, Any] | None = override.options.get("body")
        return body

    def _override(self, entry: Entry) -> Override:
        if entry.listing is not types.TOOLS:
            return UNCHANGED
        return self._map.for_tool(entry, self.shown(entry.name), self.name, self.tags)

    def apply(self, entries: Iterable[Entry], pages: Collection[str] = ()) -> list["Served"]:
        """Return the entries that `allow` and `deny` leave, as clients get them. They come under their own names.

        A tool that lacks an argument that `fixed` or `require` names is left out, since the real one would be free.
        The resources in `pages` need no rule in `allow`.
        """
        served = []
        for entry in entries:
            override = self._override(entry)
            names, tags = (
                (entry.name, _new_name(override) or entry.name),
                entry.tags | self.tags | as_words(override.options.get("tags", ())),
            )
            if entry.listing is types.TOOLS:
                labels = labels_of(self.name, override.options.get("annotations") or entry.hints)
                passes = self._allowed(*names, tags=tags, labels=labels) and not missing_from(entry, override)
            elif entry.listing is types.PROMPTS:
                passes = self._prompts(entry.name, tags=tags, labels=self._labels)
            else:
                rules = self._undenied if entry.own_name in pages else self._resources
                passes = rules(entry.own_name, tags=tags, labels=self._labels)
            if passes:
                served.append(Served(entry, self, override))
        if not self.shared.key:
            # Two APIs may have one title. Their tools' names tell them apart, and are the same on every worker.
            self.shared.key = f"{zlib.crc32(to_json(sorted(entry.name for entry in served))):08x}"
        renamed = {entry.name for entry in served if _new_name(entry.override)}
        return [
            it for it in served if it.listing is not types.TOOLS or _new_name(it.override) or it.name not in renamed
        ]

    def mistakes(self, entries: Iterable[Entry]) -> list[str]:
        """Describe each rule and override that fits none of these entries, in words that follow the source's name."""
        tools = [(entry, self._override(entry)) for entry in entries if entry.listing is types.TOOLS]
        own = [entry.name for entry, _ in tools]
        names = own + [_new_name(override) for _, override in tools if _new_name(override)]
        tags = self._tags_of(entry for entry, _ in tools)
        found = []
        self.unmatched = self._allowed.unmatched(names, tags, self._labels)
        if self.unmatched:
            found.append(f"has no tool that {', '.join(self.unmatched)} in allow or deny would match")
        for name in sorted(key for key in self._overrides if not self._fits_any(key, own, tags)):
            found.append(f"has no tool {name!r} to override ({suggest(name, own)})")
        for entry, override in tools:
            if "body" in override.options and not entry.sends_body:
                found.append(f"is no API, so the `body` for {entry.name!r} has no effect")
            for name in missing_from(entry, override):
                verb = "fix" if name in override.options.get("fixed", ()) else "require"
                hint = suggest(name, entry.description.input_schema["properties"])
                found.append(f"has no argument {name!r} to {verb} in {entry.name!r}, so that tool is left out ({hint})")
        return found


def _about(kind: str, rules: Collection[str], *also: str) -> list[str]:
    """Return the rules for one of `_OTHER_KINDS` without that beginning, or with "" those for tools.

    Rules that begin with one of `also` are for every kind.
    """
    listed = [rules] if isinstance(rules, str) else rules
    if not kind:
        return [rule for rule in listed if not rule.startswith(_OTHER_KINDS)]
    return [rule.removeprefix(kind) for rule in listed if rule.startswith((kind, *also))]


def guarding_keys(overrides: Mapping[str, Override]) -> list[str]:
    """Return the keys of the overrides that a tool must not escape by a new name."""
    fields = declared(OverrideOptions)
    return [
        key
        for key, override in overrides.items()
        if any(value and fields[name].option.guards for name, value in override.options.items())
    ]


def _new_name(override: Override) -> str:
    return str(override.options.get("name", ""))


class Served(Overridden):
    """A source's entry as clients get it. `inner` is the entry under its own name."""

    def __init__(self, inner: Entry, rules: SourceRules, override: Override) -> None:
        super().__init__(inner, override)
        self.rules, self.upstream, self.source = rules, rules.name, rules.shared
        if inner.listing.capability != "resources":
            self.name = rules.shown(self.own_name)
        self.scopes |= rules.scopes
        self.tags |= rules.tags
