"""A server in this process as a source. It gets only the requests that callers make, and talks straight to them."""

import asyncio
import contextvars
import functools
import logging
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cachetools import LRUCache
from msgspec import Raw

from ....concurrency import running_loop, spawn
from ....functions import to_json
from ...protocol import types
from ...protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND, RpcError, ToolError
from ...protocol.reading import read_items
from ...protocol.reasons import Reason
from ..auth.access import Access
from ..catalog.catalog import Catalog
from ..catalog.entry import Entry, OnUpdate
from ..catalog.following import Following
from ..catalog.methods import WHOLE_LIST
from ..catalog.source import Source
from ..catalog.standing import lost_tool
from ..catalog.table import Table
from ..core.exchange import Exchange, Inherited, Origin, Result, replace
from ..core.identity import Request, User
from ..core.lifecycle import Lifecycle, Loop
from ..core.methods import Method
from ..core.params import Params, UriParams
from ..core.pipeline import Phase, Pipeline, nested_request
from ..core.rights import Check, UserNow, Withdrawn
from ..core.session import Session
from ..state.cluster import Cluster
from ..state.introduction import Profile
from ..state.notifications import Listener, Notifier
from . import uris
from .entries import MountedEntry, Refusing
from .offer import FIELDS, Lists, Offer
from .options import Mount
from .results import fit_result
from .source import SEARCH_TOOLS, GatewayContext, MountedSource, original_name

Audience = AsyncIterator[tuple[Listener, Exchange]]
"""The open streams that may hear a server's log messages, each with an exchange that has its caller's rights there."""

_log = logging.getLogger("aifei.mcp")
_MOST_OFFERS = 64


class Inner(NamedTuple):
    """The parts of a mounted server.

    `end_sessions` ends a user's sessions with that server's own upstreams. `open` gets it ready to serve on this
    loop, and takes the key of its mount.
    """

    access: Access
    catalog: Catalog
    cluster: Cluster
    following: Following
    lifecycle: Lifecycle
    notifier: Notifier
    pipeline: Pipeline
    profile: Profile
    has_search: bool
    end_sessions: Callable[[str | None], Any]
    open: Callable[[str], None]


class Outer(NamedTuple):
    """What a mounted server needs of the one around it.

    `inherited` gives the settings that it passes down for a request, and `audience` those who may hear its own logs.
    """

    notifier: Notifier
    has_search: Callable[[], bool]
    inherited: Callable[[Exchange], Inherited]
    audience: Callable[[], Audience]


class NestedSource(MountedSource):
    """Re-serves another `Server`. Each request passes that server's `authorize` and pipeline as well."""

    def __init__(self, mount: Mount, key: str, gateway: GatewayContext, inner: Inner, outer: Outer) -> None:
        super().__init__(mount, key, gateway)
        self._inner, self._outer = inner, outer
        self._offer, self._is_outdated = Offer(), True
        self._listed: LRUCache[tuple[str, bytes], Offer] = LRUCache(_MOST_OFFERS)  # Equal callers share one.
        self._single: LRUCache[Entry, Offer] = LRUCache(16 * _MOST_OFFERS)  # For entries that only some callers have.
        self._answered: weakref.WeakSet[Session] = weakref.WeakSet()  # The sessions that its middleware has let in.
        self._subscribers: dict[str, list[OnUpdate]] = {}
        self._logs: deque[dict[str, Any]] = deque(maxlen=gateway.limits.max_backlog)
        self._logging: asyncio.Task[None] | None = None
        self._running = 0
        self._retired = False
        # The latest request of each user who may have sessions at the mounted server's own upstreams.
        self._senders: LRUCache[str, tuple[User, Request | None]] = LRUCache(10_000)
        inner.catalog.on_change.append(self._outdate)
        inner.notifier.watchers.append(self._hear)

    @property
    def _has_list_handlers(self) -> bool:
        """Whether the mounted server's own code makes each caller's lists. `offer` lacks those entries."""
        return any(it.per_caller and it.upstream is None for it in self._inner.catalog.sources)

    @property
    def _has_middleware(self) -> bool:
        return self._inner.pipeline.has(Phase.MIDDLEWARE)

    @property
    def has_same_users(self) -> bool:
        """Whether the mounted server has no `authorize`, which could name another user."""
        return self._inner.access.authorize is None

    @property
    def is_personal(self) -> bool:
        """Whether the mounted server may show different callers different things, other than by scopes."""
        catalog = self._inner.catalog
        has_personal_mount = any(isinstance(it, MountedSource) and it.is_personal for it in catalog.sources)
        return bool(catalog.visible) or self._has_middleware or not self.has_same_users or has_personal_mount

    def is_common(self, kind: str, exchange: Exchange, name: str | None = None) -> bool:
        """Tell whether no rule of the mounted server has to be asked. Middleware and search change only listings."""
        inner = self._inner
        if (
            inner.catalog.visible
            or inner.access.authorize is not None
            or (name is None and (inner.has_search or self._has_middleware))
        ):
            return False
        return all(it.is_common(kind, exchange) for it in inner.catalog.sources if it.per_caller)

    @property
    def offer(self) -> Offer:
        """All that the mounted server has, whoever may see it."""
        if self._is_outdated:
            self._is_outdated, catalog, methods = False, self._inner.catalog, self._inner.pipeline.methods
            entries = (entry for kind in types.KINDS for entry in catalog.entries(kind))
            self._offer = self._offer_of(it for it in entries if it.describable and it.listing.method in methods)
        return self._offer

    def _offer_of(self, entries: Iterable[Entry]) -> Offer:
        real = {(entry.listing.capability, entry.name): entry for entry in entries}
        items = {it: [entry.description for entry in real.values() if entry.listing is it] for it in types.LISTINGS}
        return Offer(self._lists(items), self._offer, real)

    def _lists(self, items: Mapping[types.Listing, list[Any]]) -> Lists:
        profile, sources = self._inner.profile, self._inner.catalog.sources
        readable = any(it.upstream is not None or it.per_caller or it.table("resources").entries for it in sources)
        said: dict[str, Any] = {FIELDS[listing.key]: listed for listing, listed in items.items()}
        said |= {"info": profile.info, "instructions": profile.instructions, "extensions": profile.extensions}
        return Lists(**said, experimental=profile.capabilities.get("experimental", {}), readable=readable)

    def list_hints(self, listing: types.Listing) -> Mapping[str, Any] | None:
        """Return the mounted server's cache hints, unless its lists differ from caller to caller."""
        is_gateway = any(source.per_caller for source in self._inner.catalog.sources)
        return None if self.is_personal or is_gateway else self._inner.profile.cache_hints

    def _outdate(self, source: Source | None, kind: str) -> None:
        def outdate() -> None:
            self._is_outdated = True
            self._listed.clear()
            self.changed(kind)

        if source is None or source.exposed:
            self._gateway.at_home(outdate)  # The mounted server may not be serving yet, while the gateway is.

    def _hear(self, method: str, params: dict[str, Any]) -> None:
        if method == types.RESOURCE_UPDATED:
            for on_update in list(self._subscribers.get(params["uri"], ())):
                on_update(params)
        elif method != types.LOG:
            self._gateway.at_home(lambda: self._outer.notifier.deliver(method, params))
        elif running_loop():
            self._logs.append(params)
            if self._logging is None or self._logging.done():
                self._logging = spawn(self._pass_on_logs(), contextvars.Context())

    async def _pass_on_logs(self) -> None:
        while self._logs:
            params = self._logs.popleft()
            async for listener, _ in self.audience():
                listener.offer(types.LOG, params)

    def serves(self, catalog: Catalog) -> bool:
        """Tell whether the mounted server is the one that has this catalog."""
        return self._inner.catalog is catalog

    async def audience(self) -> Audience:
        """Yield those of the gateway's audience whom the mounted server admits, and has last answered."""
        async for listener, exchange in self._outer.audience():
            if self.admits(exchange) and (listener.session in self._answered or not self._has_middleware):
                try:
                    inner = await self._admitted(exchange)
                except RpcError:
                    continue
                yield listener, inner

    async def _admitted(self, exchange: Exchange) -> Exchange:
        """Return the exchange with the user that the mounted server's `authorize` names. Raises `RpcError`."""
        access = self._inner.access
        if (
            exchange.selection or exchange.only_reads
        ):  # The gateway has judged these, by the names and hints that it lists.
            exchange = replace(exchange, selection=None, only_reads=False)
        if access.authorize is not None and exchange.request and (user := await access.identify(exchange.request)):
            return replace(exchange, user=user, source=None)
        return exchange if exchange.source is None else replace(exchange, source=None)

    async def _run(self, exchange: Exchange, method: Method, params: dict[str, Any]) -> tuple[Exchange, Result]:
        self._running += 1
        if exchange.user and any(source.per_caller for source in self._inner.catalog.sources):
            self._senders[exchange.user.id] = exchange.user, exchange.request
        try:
            self._inner.open(self.key)
            inner = nested_request(await self._admitted(exchange), method, params, self._outer.inherited(exchange))
            result = await method.run(inner)
        except (RpcError, ToolError):
            if exchange.session and exchange.method not in types.ASKING_METHODS:
                self._answered.discard(exchange.session)
            raise
        finally:
            self._running -= 1
        if exchange.session and not result.get("isError"):
            self._answered.add(exchange.session)
        return inner, result

    def checks(self, user_now: UserNow) -> list[Check]:
        """Return a check of each user who may have sessions behind the mounted server, and of those sessions."""

        def inner_user_now(user: User | None, request: Request | None) -> Awaitable[User | None]:
            sender = self._senders.get(user.id) if user else None
            return user_now(*sender) if sender else user_now(user, None)  # That one has not come through this gateway.

        checks: list[Check] = [functools.partial(self._check, user_now, *sender) for sender in self._senders.values()]
        if checks and self.has_same_users:  # Otherwise the mounted server asks its own `authorize`.
            mounts = (it for it in self._inner.catalog.sources if isinstance(it, MountedSource))
            checks += [check for mount in mounts for check in mount.checks(inner_user_now)]
        return checks

    async def _check(self, user_now: UserNow, before: User, request: Request | None) -> None:
        try:
            ends = not self.is_open_to(await user_now(before, request), self.offer)
        except Withdrawn as refusal:
            ends = not refusal.expired
        if ends and before.id in self._senders:
            del self._senders[before.id]
            spawn(self.end_sessions(before.id))

    def _method(self, name: str) -> Method:
        if (method := self._inner.pipeline.methods.get(name)) is None:
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {name[:200]}")
        return method

    def _lists_all(self, offer: Offer) -> bool:
        return offer is self._offer

    def _has_search(self, offer: Offer) -> bool:
        return self._inner.has_search or super()._has_search(self.offer)

    def _checked(self, tools: list[MountedEntry], offer: Offer) -> list[MountedEntry]:
        if self._outer.has_search() and self._inner.has_search:  # The gateway's own takes its place.
            tools = [tool for tool in tools if tool.name not in SEARCH_TOOLS]
        return super()._checked(tools, offer)

    async def _list(self, listing: types.Listing, exchange: Exchange) -> list[bytes]:
        pages: list[bytes] = []
        page: Result = {}
        whole = {WHOLE_LIST: True} if self._outer.has_search() else {}
        while listing.method in self._inner.pipeline.methods and (not pages or page.get("nextCursor")):
            inner, page = await self._run(
                exchange, self._method(listing.method), whole | {"cursor": page.get("nextCursor")}
            )
            pages.append(to_json(page[listing.key]))
            exchange.record.incomplete |= inner.record.incomplete
        return pages

    async def _listed_offer(self, kind: str, exchange: Exchange) -> Offer:
        """Return what the mounted server lists of one kind for this caller. Raises its refusal."""
        listed = {it: await self._list(it, exchange) for it in types.LISTINGS if it.capability == kind}
        key = kind, b"\n".join(b"".join(pages) for pages in listed.values())
        if (offer := self._listed.get(key)) is None:
            common = self.offer
            items = {it: common.lists.items(it) for it in (types.RESOURCES, types.TEMPLATES)}  # Pages' URIs need these.
            items |= {it: [x for page in pages for x in read_items(Raw(page), it)] for it, pages in listed.items()}
            self.table(kind)  # Its entries take their ranks from this table, so that a cursor outlasts a change.
            offer = self._listed[key] = Offer(self._lists(items), common, common.real)
        return offer

    async def offer_for(self, exchange: Exchange, *, for_call: bool = False) -> Offer:
        """Return all that the mounted server has. It judges each use itself."""
        return self.offer

    async def _offer_for_page(self, name: str, exchange: Exchange) -> Offer | None:
        if not self._has_list_handlers:
            return await super()._offer_for_page(name, exchange)
        is_listed_so = name in (await self.table_for("tools", exchange, name)).entries
        return None if is_listed_so else await self._listed_offer("tools", exchange)

    async def _may_read_unlisted(self, uri: str, offer: Offer, exchange: Exchange) -> bool:
        try:
            offer = await self._listed_offer("resources", exchange) if self._has_list_handlers else offer
        except (RpcError, ToolError):
            return False
        return await super()._may_read_unlisted(uri, offer, exchange)

    async def introduce_to(self, exchange: Exchange) -> Offer:
        """Pass a client's first request through the mounted server's rules. Raises their refusal."""

        async def answer(inner: Exchange) -> Result:
            return {}

        await self._run(exchange, self._inner.pipeline.around(Method(exchange.method, answer, Params)), {})
        user, catalog = (await self._admitted(exchange)).user, self._inner.catalog
        real = self.offer.real.values()
        if real and not any(catalog.shows(entry, user) for entry in real):
            raise ToolError(f"{self.label} has nothing for this caller.")
        return self.offer

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return the entries that the mounted server has for this caller. Its refusal hides it, and no other."""
        if not self.could_name(kind, name) or not self.admits(exchange):
            return self.table(kind) if name is not None else Table()
        try:
            if name is None:
                return self.served(await self._listed_offer(kind, exchange), kind)
            return await self._table_with(kind, name, exchange)
        except (RpcError, ToolError) as error:
            if name is None:
                self.leave_out(exchange, f"it has refused the listing: {error}")
            return Table()

    async def _table_with(self, kind: str, name: str, exchange: Exchange) -> Table:
        """Ask the mounted server for one entry, and return a table that has it if the caller may."""
        common, is_uri = self.table(kind), kind == "resources"
        self._inner.open(self.key)
        inner, own = await self._admitted(exchange), self._original_name(kind, name)
        is_template = is_uri and exchange.method == "completion/complete"
        found = await self._inner.catalog.find(kind, own, inner, as_uri=is_uri and not is_template)
        if found is None:
            return Table()
        if isinstance(real := found[0], Refusing):
            table = Table()
            table.entries[name] = self.refusing(kind, name, real.error)
            return table
        if self.offer.real.get((kind, real.name)) is real:
            return common
        if (offer := self._single.get(real)) is None:
            offer = self._single[real] = self._offer_of([real])
        return self.served(offer, kind)

    def _original_name(self, kind: str, name: str) -> str:
        """Return what the mounted server calls an entry. Only a table knows a name that was cut."""
        if kind == "resources":
            return uris.unqualify(name, self.key)
        tables = (self.table(kind), *(offer.served[kind] for offer in self._listed.values()))
        entry = next((table.entries[name] for table in tables if name in table.entries), None)
        return original_name(entry) if entry else self.rules.original_name(name)

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Also offer a tool that only the mounted server's middleware, or one of its own upstreams, may know."""
        if kind != "tools":
            return await super().unlisted(kind, name, exchange)
        try:
            if not self.admits(exchange):
                return None
            inner = await self._admitted(exchange)
            if not (
                self._has_middleware or await self._inner.catalog.unlisted(kind, self._original_name(kind, name), inner)
            ):
                return None
        except (RpcError, ToolError):
            return None
        return self._stand_in(name, exchange, self.offer, f"{self.rules.prefix}*")

    async def skills(self, exchange: Exchange) -> tuple[Offer, list[Any]]:
        """Return the skills that the mounted server lists for this caller."""
        from ...protocol.skills import SKILLS

        pages = await self._list(SKILLS, exchange)
        return self.offer, [skill for page in pages for skill in read_items(Raw(page), SKILLS)]

    def wake(self) -> None:
        """Open the mounted server, and have its own sources start."""
        try:
            if not self._retired:
                self._inner.open(self.key)
                self._inner.catalog.wake()
        except ToolError as error:  # Each call of it gives this error. The other sources go on.
            if str(error) not in self._reported:
                self._reported.add(str(error))
                _log.warning("%s", error)

    def _inner_name(self, kind: str, name: str | None) -> str | None:
        return name if name is None or kind == "resources" else self.rules.original_name(name)

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether a source of the mounted server may yet bring this name."""
        return self.could_name(kind, name) and self._inner.catalog.pending(kind, self._inner_name(kind, name))

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait for the sources of the mounted server."""
        await self._inner.catalog.wait(kind, self._inner_name(kind, name))

    async def relay(self, params: dict[str, Any], exchange: Exchange, offer: Offer) -> Result:
        """Pass a request through the mounted server's pipeline."""
        inner, result = await self._run(exchange, self._method(exchange.method), params)
        if result.get("isError"):
            exchange.record.reason = inner.record.outcome or inner.record.reason or Reason.TOOL_ERROR
        if used := inner.record.used:
            exchange.record.used |= {it._replace(mounts=(self.key, *it.mounts)) for it in used}
        if hints := inner.record.cache_hints:
            exchange.record.cache_hints = hints | ({"cacheScope": "private"} if exchange.user else {})
        blocks = result.get("content") if exchange.method == "tools/call" and "_meta" not in result else None
        if isinstance(blocks, list) and all(type(block) is types.TextContent for block in blocks):
            return result  # It holds no URI.
        return fit_result(to_json(result), exchange, self, offer)

    async def still_allows(self, origin: Origin, exchange: Exchange) -> bool:
        """Ask the mounted server about a tool that one of its scripts or agents has run."""
        if origin.mounts[0] != self.key:
            return False
        try:
            self._inner.open(self.key)
            within = origin._replace(mounts=origin.mounts[1:])
            return not await lost_tool(self._inner.catalog, [within], await self._admitted(exchange))
        except (RpcError, ToolError):
            return False

    async def subscribe(self, uri: str, exchange: Exchange, on_update: OnUpdate, offer: Offer) -> Callable[[], None]:
        """Subscribe at the mounted server, whose middleware sees this as `resources/subscribe` in either era."""
        stops: list[Callable[[], None]] = []

        def stop() -> None:
            while stops:
                stops.pop()()

        async def subscribe(inner: Exchange) -> Result:
            own = inner.params.uri

            def renamed(params: dict[str, Any] | None) -> None:  # Middleware may have changed the URI.
                on_update(params and params | {"uri": uri + params["uri"].removeprefix(own)})

            def forget() -> None:
                self._subscribers[own].remove(renamed)
                if not self._subscribers[own]:
                    del self._subscribers[own]

            await self._inner.cluster.join()  # The update may be announced on another worker.
            stops.append(await self._inner.following.watch(inner, own, renamed))
            self._subscribers.setdefault(own, []).append(renamed)
            stops.append(forget)
            return {}

        try:
            method = self._inner.pipeline.around(Method("resources/subscribe", subscribe, UriParams))
            await self._run(exchange, method, {"uri": uri})
        except BaseException:
            stop()
            raise
        if not stops:
            raise RpcError(INVALID_PARAMS, f"{self.label} refused the subscription.")
        return stop

    async def end_sessions(self, user: str | None) -> None:
        """End the user's sessions with the mounted server's own upstreams."""
        await self._inner.end_sessions(user)

    async def retire(self) -> None:
        """Stop hearing the mounted server, and close it once the calls have ended, unless it is mounted again."""
        self._retired = True
        self._inner.catalog.on_change.remove(self._outdate)
        self._inner.notifier.watchers.remove(self._hear)
        while self._running:
            await asyncio.sleep(0.05)
        if not self._inner.notifier.watchers:
            await self._inner.lifecycle.close(self._gateway.limits.drain)

    def leave(self, loop: Loop) -> None:
        """Take the mounted server along."""
        self._logging = None
        if self._inner.lifecycle.loop is loop:
            self._inner.lifecycle.leave()

    async def close(self) -> None:
        """Close the mounted server."""
        await self._inner.lifecycle.close(0)
