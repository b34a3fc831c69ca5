"""What every mounted server has in common: the names and URIs under which its entries are served."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from ...protocol import apps, types
from ...protocol.errors import RpcError, ToolError
from ..catalog.catalog import Catalog
from ..catalog.entry import UNLISTED, Entry, Heard, key_of
from ..catalog.overrides import Override, Served
from ..catalog.source import Source
from ..catalog.table import Table
from ..context import Contexts
from ..core.exchange import Exchange, Result
from ..limits import Limits
from . import uris
from .entries import MountedEntry, Refusing
from .offer import Offer
from .options import Mount

_log = logging.getLogger("aifei.mcp")
SEARCH_TOOLS = {"search_tools", "call_tool"}


class Gateway:
    """The name and the parts of a server that its mounts use. `tell` notifies one user that a list has changed."""

    def __init__(
        self, name: str, catalog: Catalog, contexts: Contexts, limits: Limits, tell: Callable[[str | None, str], None]
    ) -> None:
        self.name, self.catalog, self.contexts, self.limits, self.tell = name, catalog, contexts, limits, tell
        self.resource_changes = 0  # Which URIs collide depends on the resources of all sources.
        # Tells whether a source's notification, of a method that the protocol does not define, may be passed on.
        self.passes: Callable[[Source, str], bool] = lambda source, method: False


class MountedSource(Source):
    """A source that re-serves another server. `key` stands for it in URIs, and `offer` is what it lists for all."""

    def __init__(self, mount: Mount, key: str, gateway: Gateway) -> None:
        super().__init__()
        self.key, self.offer, self.has_ui = key, Offer(), False
        self._gateway, self.contexts = gateway, gateway.contexts
        self._removed: set[tuple[str, str]] = set()
        self._reported: set[str] = set()
        self.use(mount)

    def use(self, mount: Mount) -> None:
        """Serve the upstream by this mount's rules from now on."""
        self.mount, self.rules, self.upstream = mount, mount.rules, mount.rules.name
        if together := self.rules.settings.get("source"):
            together["key"] = self.key  # Two mounts may have one name, or none, and each has limits of its own.
        self.label = f"The upstream server {self.upstream!r}" if self.upstream else "The upstream server"
        self.forget_tables()

    async def relay(self, params: dict[str, Any], exchange: Exchange, offer: Offer) -> Result:
        """Make this exchange's request of the upstream, and return the result as its caller gets it.

        `params` has the upstream's own names, and what is encoded in it is `on_one_line`. The source may add `_meta`.
        """
        raise NotImplementedError

    async def subscribe(self, uri: str, exchange: Exchange, heard: Heard, offer: Offer) -> Callable[[], None]:
        """Have `heard` called for each update of one of the upstream's URIs, until the returned function is called."""
        raise NotImplementedError

    async def offer_for(self, kind: str, exchange: Exchange, *, patient: bool = False) -> Offer:
        """Return what the upstream lists for this caller. Raises `ToolError` or `RpcError` if it cannot be asked.

        A `patient` caller needs this very upstream, and waits for it as long as that takes.
        """
        return self.offer

    async def skills(self, exchange: Exchange) -> tuple[Offer, list[Any]]:
        """Return the upstream's skills for this caller, with the offer that their files are in."""
        offer = await self.offer_for("resources", exchange)
        return offer, offer.skills

    @property
    def is_personal(self) -> bool:
        """Whether what the upstream says about itself may be for some callers only."""
        return bool(self.mount.hooks)

    @property
    def failure(self) -> Exception | None:
        """Why the upstream's common lists could not be fetched at the latest attempt."""
        return None

    async def end_sessions(self, user: str | None) -> None:
        """End what one user has open at the upstream."""

    async def retire(self) -> None:
        """Wait until the running calls have ended, and then close."""
        raise NotImplementedError

    def admits(self, exchange: Exchange) -> bool:
        """Tell whether the caller has the scopes of the whole mount."""
        return self.rules.scopes.issubset(exchange.user.scopes if exchange.user else ())

    def could_name(self, kind: str, name: str | None) -> bool:
        """Tell whether an entry of this mount could have this name."""
        return name is None or kind == "resources" or self.rules.could_show(name)

    def claims(self, uri: str) -> bool:
        """Tell whether a URI holds this mount's key."""
        return uris.unqualify(uri, self.key) != uri

    def table(self, kind: str) -> Table:
        """Return the entries that the upstream lists for all, under their names here."""
        tables = self._tables
        if kind not in tables:
            tables[kind] = self.served(self.offer, kind)
        return tables[kind]

    def forget_tables(self) -> None:
        """Have `table` look at the offer and the rules again, because a list of the gateway's has changed."""
        # The dict is replaced, so that a thread's late write cannot outlive the change.
        self._tables: dict[str, Table] = {}

    def served(self, offer: Offer, kind: str) -> Table:
        """Return an offer's entries of one kind, under their names here."""
        table = offer.served[kind]
        has_uris = kind == "resources" or offer.has_ui
        made_from = self.rules, offer.changes[kind], has_uris and self._gateway.resource_changes, len(self._removed)
        if table.made_from != made_from:
            self.has_ui |= offer.has_ui
            entries = [
                MountedEntry(self, offer, listing, item, self._shown(item, offer))
                for listing in types.LISTINGS
                if listing.capability == kind
                for item in offer.items[listing]
                if (kind, key_of(item)) not in self._removed
            ]
            kept = self.rules.apply(self._checked(entries, offer) if kind == "tools" else entries)
            table.key, table.made_from = self.key, made_from
            table.by_own_name = {_own_name(entry): entry for entry in reversed(kept)}
            table.replace(kept)
        return table

    def _checked(self, tools: list[MountedEntry], offer: Offer) -> list[MountedEntry]:
        """Log each rule that is likely misspelled, once, and leave out tools that would get around the rules."""
        mistakes = self.rules.mistakes(tools) if offer.known and tools and not self._removed else []
        if self.rules.restricts("call_tool") and SEARCH_TOOLS.issubset(tool.name for tool in tools):
            mistakes.append("has search, whose tools would get around deny and overrides, so they are left out")
            tools = [tool for tool in tools if tool.name not in SEARCH_TOOLS]
        for mistake in mistakes:
            if mistake not in self._reported:
                self._reported.add(mistake)
                _log.warning("%s %s", self.label, mistake)
        return tools

    def _shown(self, item: Any, offer: Offer) -> Any:
        """Return a description with the URIs that clients get."""
        if isinstance(item, types.Tool):
            meta = item.meta and apps.with_ui_links(item.meta, lambda uri: self.page_link(uri, offer))
            return structs.replace(item, input_schema={"type": "object"} | item.input_schema, meta=meta)
        if isinstance(item, types.Prompt) or not self._is_taken(name := key_of(item), offer):
            return item
        field = "uri" if isinstance(item, types.Resource) else "uri_template"
        return structs.replace(item, **{field: uris.qualify(name, self.key)})

    def _others(self, *, only_earlier: bool = False) -> list[Source]:
        sources = self._gateway.catalog.sources
        if only_earlier and self in sources:
            return list(sources[: sources.index(self)])
        return [source for source in sources if source is not self]

    def _is_claimed(self, uri: str) -> bool:
        return "~" in uri and any(source.claims(uri) for source in (self, *self._others()))

    def _is_taken(self, name: str, offer: Offer) -> bool:
        """Tell whether a read of this listed URI or template could go to an earlier source."""
        template = offer.resources.entries[name].template
        example = uris.example_of(name) if template else name
        for source in self._others(only_earlier=True):
            if isinstance(source, MountedSource) and source.mount.hooks:
                return True  # Its lists are each user's own, so nothing is known of them here.
            theirs = _resources_of(source)
            if name in theirs.entries or theirs.match(example):
                return True
            if template and any(template.match(uris.example_of(uri)) is not None for uri in list(theirs.entries)):
                return True
        return self._is_claimed(name)

    def link(self, uri: str, offer: Offer, *, embedded: bool = False) -> str:
        """Return the URI under which clients get a link of the upstream's.

        A link outlives the lists, so it gets the key wherever another source has that URI or may come to have it.
        Content that is `embedded` needs no reading, so its URI changes only if another source has it now.
        """
        scheme, listed = uris.scheme_of(uri), offer.resources.match(uri)
        if not listed and scheme in ("http", "https"):  # Clients fetch these themselves.
            return uri
        contested = self._is_claimed(uri) or any(_resources_of(source).match(uri) for source in self._others())
        if not contested and not embedded and (listed or offer.readable):
            mounts = [other for other in self._others(only_earlier=bool(listed)) if isinstance(other, MountedSource)]
            contested = any(_may_come_to_have(other.offer, scheme if listed else None, offer) for other in mounts)
        return uris.qualify(uri, self.key) if contested else uri

    def page_link(self, uri: str, offer: Offer) -> str:
        """Return the URI under which clients get an app's page. A page that is listed has the URI of its listing."""
        if uri in offer.resources.entries:
            return uris.qualify(uri, self.key) if self._is_taken(uri, offer) else uri
        beside = any(isinstance(other, MountedSource) or _resources_of(other).match(uri) for other in self._others())
        return uris.qualify(uri, self.key) if beside else uri

    def remove(self, kind: str, name: str) -> None:
        """Remove an entry for good: the next fetch does not bring it back."""
        self._removed.add((kind, _own_name(self.table(kind).entries[name])))
        self.changed(kind)

    def list_hints(self, listing: types.Listing) -> Mapping[str, Any] | None:
        """Return the upstream's cache hints for a listing."""
        return self.offer.hints.get(listing) if self.available and not self.per_caller else None

    def refusing(self, kind: str, name: str, error: Exception) -> Entry:
        """Return an entry that stands for whatever the upstream may have of this name, and raises `error`."""
        return Refusing(kind, name, self.rules, error)

    async def tool_of_page(self, name: str, exchange: Exchange) -> Entry | None:
        """Return the tool that a page of this upstream's means by a name, if there is one that a page may call."""
        if not self.admits(exchange) or not (self.has_ui or self.offer.has_ui):
            return None
        try:
            offer = await self.offer_for("tools", exchange, patient=True)
        except (ToolError, RpcError):
            return None
        self.served(offer, "tools")
        tool = offer.served["tools"].by_own_name.get(name)
        return tool if tool and offer.has_ui and tool.is_for("app") else None

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Offer to try a URI that nobody lists, or a tool that the upstream's search may have left out of its list."""
        if kind == "prompts" or not self.admits(exchange):
            return None
        if kind == "tools":
            return await self._behind_search(name, exchange)
        try:
            offer = await self.offer_for(kind, exchange, patient=self.claims(name))
        except (ToolError, RpcError):
            return None
        asked = Served(MountedEntry(self, offer, types.RESOURCES, types.Resource(name, name)), self.rules, Override())
        is_visible = self._gateway.catalog.is_visible
        if not offer.readable or self._hides_resources(offer, exchange) or not is_visible(asked, exchange.user):
            return None
        asked.name = UNLISTED
        return asked

    async def _behind_search(self, name: str, exchange: Exchange) -> Entry | None:
        """Return an entry for such a tool, if this caller could also run it through the upstream's `call_tool`."""
        rules, catalog = self.rules, self._gateway.catalog
        own = name.removeprefix(rules.prefix)
        prefixes = [other.rules.prefix for other in self._others() if isinstance(other, MountedSource)]
        if rules.shown(own) != name or any(len(it) > len(rules.prefix) and name.startswith(it) for it in prefixes):
            return None
        try:
            offer = await self.offer_for("tools", exchange)
        except (ToolError, RpcError):
            return None
        listed = {tool.name for tool in offer.items[types.TOOLS]}
        if own in listed or not listed >= SEARCH_TOOLS or ("tools", own) in self._removed:
            return None
        self.served(offer, "tools")
        call_tool = offer.served["tools"].by_own_name.get("call_tool")
        if not (isinstance(call_tool, Served) and call_tool.override == Override()):
            return None
        if not catalog.shows(call_tool, exchange.user):
            return None
        for asked in rules.apply([MountedEntry(self, offer, types.TOOLS, types.Tool(own, {"type": "object"}))]):
            if asked.name == name and catalog.is_visible(asked, exchange.user):
                asked.name = call_tool.name  # Metrics and limits go by name, and a caller must not multiply those.
                return asked
        return None

    def _hides_resources(self, offer: Offer, exchange: Exchange) -> bool:
        """Tell whether anything is hidden from this caller. The upstream may know it under other spellings too."""
        entries, catalog = self.served(offer, "resources").entries.values(), self._gateway.catalog
        removed = any(kind == "resources" for kind, _ in self._removed)
        return removed or not all(catalog.shows(entry, exchange.user) for entry in entries)


def _own_name(entry: Any) -> str:
    return key_of(entry.inner.original)


def _resources_of(source: Source) -> Table:
    return source.offer.resources if isinstance(source, MountedSource) else source.table("resources")


def _may_come_to_have(other: Offer, scheme: str | None, own: Offer) -> bool:
    """Tell whether another upstream may yet serve a URI of this scheme. None stands for a URI that is not listed."""
    if not other.known or (other.readable and scheme is None):
        return True
    same_program = other.info and own.info and other.info.name == own.info.name
    return bool(same_program) or any(uris.scheme_of(uri) == scheme for uri in other.resources.entries)
