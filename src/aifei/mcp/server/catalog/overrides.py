"""How a source's entries are served: under which names, to whom, within which limits, and with what fixed."""

import zlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, TypedDict, Unpack

import msgspec
from msgspec import Raw, Struct, structs

from ....functions import to_json
from ....functions.names import NameFilter, fitted, shown_prefix
from ....spelling import given_options, suggest
from ...protocol import messages, types
from ...protocol.errors import ToolError
from ..context import Context
from ..core.exchange import Exchange, Result
from ..limits import check_settings
from .entry import LIMITS, Entry, Heard, as_words


class Override(Struct, frozen=True, kw_only=True):
    """Changes one tool of a mounted server or an API. What is left out stays as the source has it.

    Args:
        name: A new name. The source's prefix goes in front of it, as it does for every tool.
        title: A name for people to read.
        description: What a model is told about the tool.
        fixed: Arguments that every call gets. They are not listed, and a call that gives one is refused.
        scopes: What a user must have to see and to call it, besides the scopes of its source.
        tags: Labels for `visible`, `allow` and `deny`, besides those that it has.
        timeout: The seconds that a call may take, in place of its source's.
        max_concurrency: How many calls of this tool may run at once.
        rate_limit: How often each user may call this tool, such as "10/minute".
        pinned: It stays in the listing of a server that has `search`.
        annotations: Hints for clients, in place of the source's.
        meta: Keys to add to the `_meta` of its listing.
    """

    name: str | None = None
    title: str | None = None
    description: str | None = None
    fixed: Mapping[str, Any] = {}
    scopes: Collection[str] = ()
    tags: Collection[str] = ()
    timeout: float | None = None
    max_concurrency: int | None = None
    rate_limit: str | None = None
    pinned: bool | None = None
    annotations: types.ToolAnnotations | None = None
    meta: Mapping[str, Any] = {}


class SourceOptions(TypedDict, total=False):
    """The options that `Server.mount` and `Server.add_api` both take. `Server.mount` describes them."""

    prefix: str
    name: str
    allow: Collection[str] | None
    deny: Collection[str]
    scopes: Collection[str]
    tags: Collection[str]
    timeout: float | None
    max_concurrency: int | None
    rate_limit: str | None
    tools: Mapping[str, Override]


_UNCHANGED = Override()


class Rules:
    """Applies a source's options to its entries.

    `name` stands for the source in errors and metrics, and `prefix` is what its tools' and prompts' names begin with.
    `max_concurrency` and `rate_limit` count all calls of the source together, so they reach the policies as one dict,
    `settings["source"]`, which is the same object for all of its entries.

    Raises TypeError for an unknown option, an override that is no `Override`, or a fixed value that has no JSON form,
    and ValueError for an invalid limit.
    """

    def __init__(self, **options: Unpack[SourceOptions]) -> None:
        given = given_options(options, SourceOptions)
        self.prefix = shown_prefix(given.get("prefix", ""))
        self.name: str = given.get("name") or given.get("prefix", "")
        self.scopes, self.tags = as_words(given.get("scopes", ())), as_words(given.get("tags", ()))
        self.settings = {"timeout": given["timeout"]} if "timeout" in given else {}
        if together := {key: given[key] for key in ("max_concurrency", "rate_limit") if key in given}:
            self.settings["source"] = together | {"name": self.name}
        self._allowed = NameFilter(given.get("allow"), given.get("deny", ()), given.get("prefix") or self.name)
        self._overrides: dict[str, Override] = dict(given.get("tools", {}))
        self._restricts = bool(given.get("deny") or self._overrides)
        self._spelled_out = as_words(given.get("allow", ()))
        for name, override in self._overrides.items():
            if not isinstance(override, Override):
                raise TypeError(f"tools[{name!r}] must be an Override, not a {type(override).__name__}")
            to_json(dict(override.fixed))
            check_settings(structs.asdict(override))
        check_settings(given)

    def shown(self, name: str) -> str:
        """Return a tool's or a prompt's name with the prefix, in at most 64 characters."""
        return fitted(self.prefix + name) if self.prefix else name

    def restricts(self, name: str) -> bool:
        """Tell whether some tools are denied or overridden, and `allow` does not spell out this tool's name."""
        return self._restricts and not self._spelled_out.intersection((name, self.shown(name)))

    def could_show(self, name: str) -> bool:
        """Tell whether a tool or a prompt of this source could have this name."""
        return name.startswith(self.prefix[:55])

    def _override(self, entry: Entry) -> Override:
        if entry.listing is not types.TOOLS:
            return _UNCHANGED
        return self._overrides.get(entry.name) or self._overrides.get(self.shown(entry.name)) or _UNCHANGED

    def apply(self, entries: Iterable[Entry]) -> list["Served"]:
        """Return the entries that `allow` and `deny` leave, as clients get them. They come under their own names.

        A tool that lacks one of its fixed arguments is left out, since the caller could otherwise set the real one.
        """
        served = []
        for entry in entries:
            override = self._override(entry)
            names, tags = (entry.name, override.name or entry.name), entry.tags | self.tags | as_words(override.tags)
            if entry.listing is not types.TOOLS or (self._allowed(*names, tags=tags) and not _lacks(entry, override)):
                served.append(Served(entry, self, override))
        if (together := self.settings.get("source")) and "key" not in together:
            # Two APIs may have one title. Their tools' names tell them apart, and are the same on every worker.
            together["key"] = f"{zlib.crc32(to_json(sorted(entry.name for entry in served))):08x}"
        renamed = {entry.name for entry in served if entry.override.name}
        return [it for it in served if it.listing is not types.TOOLS or it.override.name or it.name not in renamed]

    def mistakes(self, entries: Iterable[Entry]) -> list[str]:
        """Describe each rule and override that fits none of these entries, in words that follow the source's name."""
        tools = [(entry, self._override(entry)) for entry in entries if entry.listing is types.TOOLS]
        own = [entry.name for entry, _ in tools]
        names = own + [override.name for _, override in tools if override.name]
        tags = self.tags.union(*(entry.tags | as_words(override.tags) for entry, override in tools))
        found = []
        if idle := self._allowed.unmatched(names, tags):
            found.append(f"has no tool that {', '.join(idle)} in allow or deny would match")
        for name in sorted(self._overrides.keys() - {*own, *map(self.shown, own)}):
            found.append(f"has no tool {name!r} to override ({suggest(name, own)})")
        for entry, override in tools:
            for name in _lacks(entry, override):
                hint = suggest(name, entry.description.input_schema["properties"])
                found.append(f"has no argument {name!r} to fix in {entry.name!r}, so that tool is left out ({hint})")
        return found


def _lacks(tool: Entry, override: Override) -> list[str]:
    """Return the fixed arguments that a tool's schema plainly does not have."""
    if not override.fixed:
        return []
    schema = tool.description.input_schema
    known = schema.get("properties")
    open_ended = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
    if not known or not isinstance(known, dict) or any(schema.get(key) not in (None, False) for key in open_ended):
        return []
    return [name for name in override.fixed if name not in known]


def _without(schema: Any, names: Collection[str]) -> Any:
    """Return an object's schema without some of its properties, also where it is made of several schemas."""
    if not isinstance(schema, dict):
        return schema
    rest = dict(schema)
    if isinstance(schema.get("properties"), dict):
        rest["properties"] = {name: form for name, form in schema["properties"].items() if name not in names}
    if isinstance(schema.get("required"), list):
        rest["required"] = [name for name in schema["required"] if name not in names]
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(schema.get(key), list):
            rest[key] = [_without(part, names) for part in schema[key]]
    return rest


class Served(Entry):
    """A source's entry as clients get it. `inner` is the entry under its own name, and it does the work."""

    def __init__(self, inner: Entry, rules: Rules, override: Override) -> None:
        self.inner, self.override = inner, override
        self.listing, self.template, self.upstream = inner.listing, inner.template, rules.name
        self.takes_context, self.replay, self.task = inner.takes_context, inner.replay, inner.task
        self.name = inner.name if inner.listing.capability == "resources" else rules.shown(override.name or inner.name)
        self.scopes = inner.scopes | rules.scopes | as_words(override.scopes)
        self.tags = inner.tags | rules.tags | as_words(override.tags)
        own = {key: value for key in LIMITS if (value := getattr(override, key)) is not None}
        self.settings = {**inner.settings, **rules.settings, **own}
        self.unknown_fields = inner.unknown_fields
        if override.annotations is not None:
            self.unknown_fields = {name: it for name, it in inner.unknown_fields.items() if name != "annotations"}
        self._fixed = {name: Raw(to_json(value)) for name, value in override.fixed.items()}

    @property
    def may_ask(self) -> bool:
        """Whether the inner entry may put a question to the client."""
        return self.inner.may_ask

    @cached_property
    def description(self) -> Any:
        """What a listing shows."""
        original, override = self.inner.description, self.override
        if self.listing.capability == "resources":
            return original
        changes: dict[str, Any] = {"name": self.name}
        for field in ("title", "description", "annotations"):
            if (value := getattr(override, field)) is not None:
                changes[field] = value
        if override.meta:
            changes["meta"] = {**(original.meta or {}), **override.meta}
        if override.fixed:
            schema = original.input_schema
            # A schema that is only a reference has its properties in the definition that it names.
            section, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
            if isinstance(schema.get(section), dict) and name in schema[section]:
                schema = schema | {section: schema[section] | {name: _without(schema[section][name], override.fixed)}}
            changes["input_schema"] = _without(schema, override.fixed)
        return structs.replace(original, **changes)

    def run(self, exchange: Exchange, ctx: Context | None) -> Awaitable[Result]:  # type: ignore[override]
        """Run the inner entry, with the fixed arguments. Raises `ToolError` if the caller has given one of those."""
        if self._fixed:
            given = messages.members(exchange.params.arguments)
            fixed = {name.casefold() for name in self._fixed}  # Go's JSON decoder takes `Repo` for `repo`.
            listed = self.description.input_schema.get("properties") or ()
            for name in given:
                if name.casefold() in fixed and name not in listed:
                    raise ToolError(f"Invalid arguments for {self.name}: Unknown argument `{name}`.")
            arguments = Raw(msgspec.json.encode(given | self._fixed))
            # Only this copy has the fixed values, so that they reach neither the audit log nor a request's state.
            params = structs.replace(exchange.params, arguments=arguments)
            exchange = structs.replace(exchange, params=params, parent=exchange.live)
        return self.inner.run(exchange, ctx)

    async def complete(self, exchange: Exchange, ctx: Context) -> types.Completion:
        """Ask the inner entry."""
        return await self.inner.complete(exchange, ctx)

    async def subscribe(self, uri: str, exchange: Exchange, heard: Heard) -> Callable[[], None]:
        """Subscribe through the inner entry."""
        return await self.inner.subscribe(uri, exchange, heard)
