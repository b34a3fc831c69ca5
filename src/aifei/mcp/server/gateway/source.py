"""What every mounted server has in common: the names and URIs under which its entries are served."""

import logging
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from msgspec import structs

from ....concurrency import running_loop
from ....redaction import Blanker
from ...protocol import apps, types
from ...protocol.errors import RpcError, ToolError
from ...protocol.scripts import runs_scripts
from ...protocol.talents import METADATA, TALENT_STEPS
from ..catalog.catalog import Catalog
from ..catalog.entry import Entry, OnUpdate, key_of
from ..catalog.overrides import Served
from ..catalog.selectors import is_selected
from ..catalog.source import NO_GUARDS, Guards, Source
from ..catalog.table import Table
from ..context import Contexts
from ..core.exchange import Exchange, Result
from ..core.identity import User
from ..core.lifecycle import Lifecycle
from ..core.rights import Check, UserNow
from ..limits import Limits
from ..source_options import Override
from ..user_login import UserLogin
from . import uris
from .collisions import UriIndex
from .entries import MountedEntry, Refusing
from .links import GivenLinks
from .offer import Offer
from .options import Mount

BlankerWith = Callable[[Collection[str] | None], Blanker | None]
"""Gives what blanks the server's present patterns and these, or None if there are none."""

SEARCH_TOOLS = {"search_tools", "call_tool", "call_read_only_tool"}
OWN_FAMILIES = frozenset(
    {*types.KINDS, "completion", "logging", "notifications", "server", "skills", "subscriptions", "tasks"}
)
"""The gateway answers for these families of methods itself. One that it does not serve is meant to be off."""

_log = logging.getLogger("aifei.mcp")
_OWN_NOTIFICATIONS = OWN_FAMILIES | {"elicitation", "initialized", "roots"}


class GatewayContext:
    """The name and the parts of a server that its mounts use. `tell` notifies one user that a list has changed."""

    def __init__(
        self,
        name: str,
        catalog: Catalog,
        contexts: Contexts,
        limits: Limits,
        lifecycle: Lifecycle,
        tell: Callable[[str | None, str], None],
        links: GivenLinks,
        blanker_with: BlankerWith,
    ) -> None:
        self.links, self.blanker_with = links, blanker_with
        self.at_home = lifecycle.at_home
        self.name, self.catalog, self.contexts, self.limits, self.tell = name, catalog, contexts, limits, tell
        self.uris = UriIndex(catalog, _resources_of)

    @property
    def mounts(self) -> "list[MountedSource]":
        """The mounts that clients get, in their order."""
        return [source for source in self.catalog.sources if isinstance(source, MountedSource)]

    def mounts_for(self, exchange: Exchange) -> "list[MountedSource]":
        """Return the mounts that this request's caller has asked for."""
        sources = self.catalog.part_for(exchange.source).sources
        return [source for source in sources if isinstance(source, MountedSource)]


class MountedSource(Source):
    """A source that re-serves another server. `key` stands for it in URIs."""

    per_caller = True

    def __init__(self, mount: Mount, key: str, gateway: GatewayContext) -> None:
        super().__init__()
        self.key, self.has_ui = key, False  # The latter is set once any caller has been listed a tool with a page.
        self._gateway, self.contexts = gateway, gateway.contexts
        self._removed: set[tuple[str, str]] = set()
        self._reported: set[str] = set()
        self._with_suspects: weakref.WeakSet[Offer] = weakref.WeakSet()  # `_unguarded` has left out tools of these.
        self._guards = NO_GUARDS
        self.links = gateway.links
        self._common_tables: dict[str, Table] = {}
        self._personal_before: tuple[object, bool] | None = None  # The catalog's sources, and what holds for them.
        self.use(mount)

    def use(self, mount: Mount) -> None:
        """Serve the upstream by this mount's rules from now on."""
        self.mount, self.rules, self.upstream, self.exposed = mount, mount.rules, mount.rules.name, mount.exposed
        self.rules.shared.key = self.key  # Two mounts may have one name, or none, and each has limits of its own.
        self.label = f"The upstream server {self.upstream!r}" if self.upstream else "The upstream server"
        self.forget_tables()

    @property
    def offer(self) -> Offer:
        """What the upstream lists for all."""
        raise NotImplementedError

    async def relay(self, params: dict[str, Any], exchange: Exchange, offer: Offer) -> Result:
        """Make this exchange's request of the upstream, and return the result as its caller gets it.

        `params` has the upstream's own names, and what is encoded in it is `on_one_line`. The source may add `_meta`.
        """
        raise NotImplementedError

    async def subscribe(self, uri: str, exchange: Exchange, on_update: OnUpdate, offer: Offer) -> Callable[[], None]:
        """Have `on_update` called for each update of one of the upstream's URIs, until the result is called."""
        raise NotImplementedError

    async def offer_for(self, exchange: Exchange, *, for_call: bool = False) -> Offer:
        """Return what the upstream offers this caller. Raises `ToolError` or `RpcError` if it cannot be asked.

        With `for_call`, the caller needs this very upstream, and waits for it as long as that takes.
        """
        raise NotImplementedError

    async def introduce_to(self, exchange: Exchange) -> Offer:
        """Do as `offer_for` does, for a client's first request."""
        return await self.offer_for(exchange)

    async def may_try(self, uri: str, exchange: Exchange) -> bool:
        """Tell whether a URI that nobody lists is worth asking the upstream for."""
        return True

    async def skills(self, exchange: Exchange) -> tuple[Offer, list[Any]]:
        """Return the upstream's skills for this caller, with the offer that their files are in."""
        offer = await self.offer_for(exchange)
        return offer, offer.lists.skills

    @property
    def is_personal(self) -> bool:
        """Whether what the upstream says about itself may be for some callers only."""
        return bool(self.mount.hooks)

    @property
    def user_login(self) -> UserLogin | None:
        """How each user logs in to the upstream, if they do."""
        return auth if isinstance(auth := self.mount.hooks.get("auth"), UserLogin) else None

    @property
    def has_same_users(self) -> bool:
        """Whether the upstream judges scopes by the user whom the gateway has admitted."""
        return True

    async def end_sessions(self, user: str | None) -> None:
        """End what one user has open at the upstream."""

    def checks(self, user_now: UserNow) -> list[Check]:
        """Return a check of each thing that a user holds at the upstream."""
        raise NotImplementedError

    def is_open_to(self, user: User | None, offer: Offer) -> bool:
        """Tell whether a user has the mount's scopes, and may use any of what the upstream offers, if that has any."""
        if not self.rules.scopes.issubset(user.scopes if user else ()):
            return False
        tables = (self.served(offer, kind) for kind in types.KINDS)
        shown = (self._gateway.catalog.shows(entry, user) for table in tables for entry in table.entries.values())
        return any(shown) or not any(offer.lists.items(listing) for listing in types.LISTINGS)

    async def retire(self) -> None:
        """Wait until the running calls have ended, and then close."""
        raise NotImplementedError

    @property
    def stands_alone(self) -> bool:
        """Whether it is the only mount, and all callers get it under its own names."""
        return self._gateway.mounts == [self] and not (self.rules.prefix or self.rules.scopes or self.is_personal)

    @property
    def is_transparent(self) -> bool:
        """Whether it stands alone and no rule applies, so that an extension's messages can get around none."""
        served = self.mount.served
        has_rules = "allow" in served or any(value for name, value in served.items() if name != "name")
        return self.stands_alone and not (has_rules or self._gateway.catalog.has_rules)

    def passes(self, method: str) -> bool:
        """Tell whether a notification of a method that the protocol does not define may be passed on."""
        return method.removeprefix("notifications/").partition("/")[0] not in _OWN_NOTIFICATIONS and self.is_transparent

    def admits(self, exchange: Exchange) -> bool:
        """Tell whether the caller has the scopes of the whole mount."""
        return self.rules.scopes.issubset(exchange.user.scopes if exchange.user else ())

    def could_name(self, kind: str, name: str | None) -> bool:
        """Tell whether an entry of this mount could have this name."""
        return name is None or kind == "resources" or self.rules.could_show(name)

    def shown_name(self, own_name: str) -> str:
        """Return a name with the mount's prefix."""
        return self.rules.shown(own_name)

    def claims(self, uri: str) -> bool:
        """Tell whether a URI holds this mount's key."""
        return uris.unqualify(uri, self.key) != uri

    def changed(self, kind: str) -> None:
        """Forget the tables of the offer that was there before, and tell the watchers."""
        self.forget_tables()
        super().changed(kind)

    def table(self, kind: str) -> Table:
        """Return the entries that the upstream lists for all, under their names here."""
        if (table := self._common_tables.get(kind)) is None:
            table = self._common_tables[kind] = self.served(self.offer, kind)
        return table

    def use_guards(self, guards: Guards) -> None:
        """Make the tables again under these."""
        if guards != self._guards:
            self._guards = guards
            self.forget_tables()

    def forget_tables(self) -> None:
        """Have `table` check whether the offer, the rules or the URIs of other sources have changed."""
        self._common_tables = {}

    def served(self, offer: Offer, kind: str) -> Table:
        """Return an offer's entries of one kind, under their names here."""
        table, has_uris = offer.served[kind], kind == "resources" or (kind == "tools" and offer.has_ui)
        collisions = has_uris and self._gateway.uris.version_for(self, is_indexed=offer is self.offer)
        catalog = self._gateway.catalog
        server_rules = catalog.visible, catalog.overrides, catalog.redacts, self._guards
        made_from = self.rules, collisions, len(self._removed), self.has_same_users, *server_rules
        if table.made_from != made_from:
            self.has_ui |= offer.has_ui
            entries = [
                MountedEntry(self, offer, listing, item, self._shown(item, offer))
                for listing in types.LISTINGS
                if listing.capability == kind
                for item in offer.lists.items(listing)
                if (kind, key_of(item)) not in self._removed
            ]
            pages = self._pages(offer) if kind == "resources" and self.rules.limits_resources else frozenset()
            kept = self.rules.apply(self._checked(entries, offer) if kind == "tools" else entries, pages)
            table.key, table.made_from = self.key, made_from
            table.by_own_name = {original_name(entry): entry for entry in reversed(kept)}
            table.replace(kept)
        return table

    def _pages(self, offer: Offer) -> frozenset[str]:
        """Return the upstream's own URIs of the pages of the tools that the rules leave."""
        return _pages_of(self.rules.apply(MountedEntry(self, offer, types.TOOLS, tool) for tool in offer.lists.tools))

    def _checked(self, tools: list[MountedEntry], offer: Offer) -> list[MountedEntry]:
        """Log each rule that is likely misspelled, once, and leave out tools that would get around the rules."""
        mistakes = self.rules.mistakes(tools) if tools and not self._removed and self._lists_all(offer) else []
        if self._has_search(offer):
            if self.rules.restricts("call_tool", hides=self._gateway.catalog.has_rules):
                mistakes.append(
                    "has search, whose tools would get around deny, overrides and visible, so they are left out"
                )
                tools = [tool for tool in tools if tool.name not in SEARCH_TOOLS]
        elif offer.known and not self._removed and (left_out := self._unguarded(tools, offer)):
            mistakes.append(f"may have renamed a tool that an override guards, so {len(left_out)} tools are left out")
            tools = [tool for tool in tools if tool.name not in left_out]
        catalog = self._gateway.catalog  # A script could also reword a secret, so that no pattern matches it.
        hides = catalog.has_rules or catalog.redacts or bool(self.rules.shared.settings.get("redact"))
        scripted = [tool.name for tool in tools if runs_scripts(tool.original.meta)]
        if around := {name for name in scripted if self.rules.restricts(name, hides=hides)}:
            mistakes.append(
                "has run_code, which would get around deny, overrides, visible and redact, so it is left out"
            )
            tools = [tool for tool in tools if tool.name not in around]
        for mistake in mistakes:
            if mistake not in self._reported:
                self._reported.add(mistake)
                _log.warning("%s %s", self.label, mistake)
        return tools

    def _unguarded(self, tools: list[MountedEntry], offer: Offer) -> set[str]:
        """Return the tools that may have escaped an override. One user's list may show that another's have not."""
        if not (self.rules.guarding or self._guards.keys):
            return set()
        if offer is not self.offer and self.offer.known:
            self.table("tools")  # What is listed for all is seen first.
        cleared = self.rules.cleared
        left_out = self.rules.unguarded(tools, (tool.name for tool in offer.live.tools), self._guards)
        if self.rules.cleared != cleared and (others := [it for it in self._with_suspects if it is not offer]):
            self._with_suspects.clear()
            for other in others:
                other.served["tools"].made_from = None
            if loop := running_loop():
                loop.call_soon(self.changed, "tools")
        if left_out:
            self._with_suspects.add(offer)
        return left_out

    def _lists_all(self, offer: Offer) -> bool:
        return offer.known

    def _has_search(self, offer: Offer) -> bool:
        return {"search_tools", "call_tool"}.issubset(tool.name for tool in offer.lists.tools)

    def _shown(self, item: Any, offer: Offer) -> Any:
        """Return a description with the URIs that clients get."""
        if isinstance(item, types.Tool):
            meta = item.meta and apps.with_ui_links(item.meta, lambda uri: self.page_link(uri, offer))
            return structs.replace(item, input_schema={"type": "object"} | item.input_schema, meta=meta)
        if isinstance(item, types.Prompt):
            return item
        field = "uri" if isinstance(item, types.Resource) else "uri_template"
        shown = self.listed_uri(key_of(item), offer)
        return item if shown == key_of(item) else structs.replace(item, **{field: shown})

    def _beside(self, *, only_earlier: bool) -> "list[MountedSource]":
        """Return the other mounts that a read of this one's URIs could reach."""
        mounts = self._gateway.mounts
        if self not in mounts:
            return []
        return mounts[: mounts.index(self)] if only_earlier else [other for other in mounts if other is not self]

    def _is_claimed(self, uri: str) -> bool:
        return "~" in uri and any(source.claims(uri) for source in (self, *self._gateway.catalog.sources))

    def listed_uri(self, name: str, offer: Offer) -> str:
        """Return a URI or a template as it is listed. It has the key if a read could go to an earlier source."""
        listed = offer.resources.entries.get(name)
        is_taken = self._gateway.uris.is_taken(self, name, listed.template if listed else None)
        return uris.qualify(name, self.key) if is_taken or self._is_claimed(name) or self._follows_personal() else name

    def _follows_personal(self) -> bool:
        """Tell whether an earlier mount's lists are each user's own, so that nothing is known of them here."""
        version = self._gateway.catalog.sources
        if self._personal_before is None or self._personal_before[0] is not version:
            self._personal_before = version, any(other.mount.hooks for other in self._beside(only_earlier=True))
        return self._personal_before[1]

    def link(self, uri: str, offer: Offer) -> str:
        """Return the URI under which clients get a link of the upstream's.

        A link outlives the lists, so its form does not depend on what other upstreams list now. It gets the key
        wherever one of them could come to take its read, or the server's own resources have it.
        """
        is_listed = offer.resources.match(uri) is not None
        if not is_listed and uris.scheme_of(uri) in ("http", "https"):  # Clients fetch these themselves.
            return uri
        own = (source for source in self._gateway.catalog.sources if not isinstance(source, MountedSource))
        is_contested = self._is_claimed(uri) or any(source.table("resources").match(uri) for source in own)
        if (is_listed or offer.lists.readable) and self._beside(only_earlier=is_listed):
            is_contested = True
        return uris.qualify(uri, self.key) if is_contested else uri

    def page_link(self, uri: str, offer: Offer) -> str:
        """Return the URI under which clients get an app's page. A page that is listed has the URI of its listing."""
        if uri in offer.resources.entries:
            return self.listed_uri(uri, offer)
        return uris.qualify(uri, self.key) if self._beside(only_earlier=False) else self.link(uri, offer)

    def remove(self, kind: str, name: str) -> None:
        """Remove an entry for good: the next fetch does not bring it back."""
        self._removed.add((kind, original_name(self.table(kind).entries[name])))
        self.changed(kind)

    def refusing(self, kind: str, name: str, error: Exception) -> Entry:
        """Return an entry that stands for whatever the upstream may have of this name, and raises `error`."""
        return Refusing(kind, name, self.rules, error)

    async def tool_of_page(self, name: str, exchange: Exchange) -> Entry | None:
        """Return the tool that a page of this upstream's means by a name, if there is one that a page may call."""
        try:
            offer = await self._offer_for_page(name, exchange) if self.admits(exchange) else None
        except (ToolError, RpcError):
            return None
        if offer is None:
            return None
        self.served(offer, "tools")
        tool = offer.served["tools"].by_own_name.get(name)
        return tool if tool and offer.has_ui and tool.is_for("app") else None

    async def _offer_for_page(self, name: str, exchange: Exchange) -> Offer | None:
        """Return the offer in which to look for a page's tool, unless it is known to have none."""
        return await self.offer_for(exchange, for_call=True) if self.has_ui or self.offer.has_ui else None

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Offer to try a URI that nobody lists, or a tool that the upstream's search may have left out of its list."""
        if kind == "prompts" or not self.admits(exchange):
            return None
        if kind == "tools" and exchange.source is not None and self.rules.original_name(name) in TALENT_STEPS:
            return await self._talent_step(name, exchange)
        if kind == "tools":
            return await self._behind_search(name, exchange)
        try:
            if not (self.claims(name) or await self.may_try(name, exchange)):
                return None
            offer = await self.offer_for(exchange, for_call=self.claims(name))
        except (ToolError, RpcError):
            return None
        resource = MountedEntry(self, offer, types.RESOURCES, types.Resource(name, name))
        asked = Served(resource, self.rules, Override())
        if not offer.lists.readable or not self._gateway.catalog.is_visible(asked, exchange.user):
            return None
        return self.rules.unlisted(resource) if await self._may_read_unlisted(name, offer, exchange) else None

    async def _may_read_unlisted(self, uri: str, offer: Offer, exchange: Exchange) -> bool:
        """Tell whether the rules leave a caller a URI that is not among the resources that they are served."""
        own, catalog = uris.unqualify(uri, self.key), self._gateway.catalog
        if self.rules.denies_uri(own) or self._hides_resources(offer, exchange):
            return False
        if not self.rules.limits_resources:
            return True
        if (listed := offer.resources.match(own)) and self.rules.denies_uri(listed[0].name):
            return False
        if own == METADATA and exchange.source is not None:  # An agent needs it, as it does the steps of a talent.
            return True
        self.served(offer, "tools")
        tools = [it for it in offer.served["tools"].by_own_name.values() if catalog.shows(it, exchange.user)]
        if own in _pages_of(tools):
            return True
        return await self.links.giver_of(self.key, exchange.owner, own) in set(map(original_name, tools))

    async def _talent_step(self, name: str, exchange: Exchange) -> Entry | None:
        """Return a step of the upstream's talent for an agent. `allow` chooses among tools, and does not mean these."""
        offer, own = await self.offer_for(exchange, for_call=True), self.rules.original_name(name)
        steps = (MountedEntry(self, offer, types.TOOLS, tool) for tool in offer.lists.tools if tool.name == own)
        return next((Served(step, self.rules, Override()) for step in steps), None)

    def _stand_in(self, name: str, exchange: Exchange, offer: Offer, counted_as: str) -> Entry | None:
        """Return an entry for a tool that the upstream does not list, if the rules would let the caller use it."""
        rules = self.rules
        own = rules.original_name(name)
        prefixes = [other.rules.prefix for other in self._gateway.mounts_for(exchange)]
        if ("tools", own) in self._removed or any(
            len(it) > len(rules.prefix) and name.startswith(it) for it in prefixes
        ):
            return None
        if any(tool.name == own for tool in offer.lists.tools):
            return None
        served = rules.apply([MountedEntry(self, offer, types.TOOLS, types.Tool(own, {"type": "object"}))])
        for asked in filter(None, map(self._gateway.catalog.overridden, served)):
            if exchange.selection and exchange.source is None and not is_selected(asked, exchange.selection):
                return None
            if asked.name == name and self._gateway.catalog.is_visible(asked, exchange.user):
                asked.is_overridable = False  # Its name is about to change.
                asked.name = counted_as  # Metrics and limits go by name, and a caller must not multiply those.
                return asked
        return None

    async def _behind_search(self, name: str, exchange: Exchange) -> Entry | None:
        """Return an entry for such a tool, if this caller could also run it through the upstream's `call_tool`."""
        try:
            offer = await self.offer_for(exchange)
        except (ToolError, RpcError):
            return None
        self.served(offer, "tools")
        call_tool = offer.served["tools"].by_own_name.get("call_tool")
        if not (self._has_search(offer) and isinstance(call_tool, Served) and call_tool.override == Override()):
            return None
        is_shown = self._gateway.catalog.shows(call_tool, exchange.user)
        return self._stand_in(name, exchange, offer, call_tool.name) if is_shown else None

    def _hides_resources(self, offer: Offer, exchange: Exchange) -> bool:
        """Tell whether anything is hidden from this caller. The upstream may know it under other spellings too."""
        entries, catalog = self.served(offer, "resources").entries.values(), self._gateway.catalog
        removed = any(kind == "resources" for kind, _ in self._removed)
        return removed or not all(catalog.shows(entry, exchange.user) for entry in entries)


def original_name(entry: Any) -> str:
    """Return the name or URI that the upstream itself gives to an entry of a mount's table."""
    return key_of(entry.inner.original)


def _pages_of(tools: Iterable[Any]) -> frozenset[str]:
    return frozenset(uri for tool in tools for uri in apps.ui_links(tool.inner.original.meta))


def _resources_of(source: Source) -> Mapping[str, Entry]:
    return (source.offer.resources if isinstance(source, MountedSource) else source.table("resources")).entries
