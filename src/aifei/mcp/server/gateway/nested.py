"""A server in this process as a source. Its handlers talk straight to the gateway's caller."""

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Raw, structs

from ....concurrency import running_loop, spawn
from ....functions import to_json
from ...protocol import types
from ...protocol.errors import INVALID_PARAMS, RpcError, ToolError
from ...protocol.reading import read_items
from ..auth.access import Access
from ..catalog.catalog import Catalog
from ..catalog.entry import Entry, Heard
from ..catalog.following import Following
from ..catalog.methods import WHOLE_LIST
from ..catalog.table import Table
from ..core.exchange import Exchange, Result
from ..core.lifecycle import Lifecycle
from ..core.methods import Method
from ..core.params import Params, UriParams
from ..core.pipeline import Phase, Pipeline
from ..state.cluster import Cluster
from ..state.introduction import Profile
from ..state.notifications import Listener, Notifier
from .entries import MountedEntry
from .offer import Offer
from .options import Mount
from .results import fit_result
from .source import SEARCH_TOOLS, Gateway, MountedSource

Audience = AsyncIterator[tuple[Listener, Exchange]]
"""The open streams that may hear a server's log messages, each with an exchange that has its caller's rights there."""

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
    end_sessions: Callable[[str | None], Any]
    open: Callable[[str], None]


class NestedSource(MountedSource):
    """Re-serves another `Server`. Each request passes that server's `authorize` and pipeline as well.

    `audience` gives those who may hear the gateway itself.
    """

    def __init__(
        self, mount: Mount, key: str, gateway: Gateway, inner: Inner, audience: Callable[[], Audience]
    ) -> None:
        super().__init__(mount, key, gateway)
        self._inner, self._audience_of_gateway = inner, audience
        self._outdated = set(types.KINDS)
        self._offers: dict[tuple[str, bytes], Offer] = {}  # By what was listed, so that equal callers share one.
        self._subscribers: dict[str, list[Heard]] = {}
        self._logs: deque[dict[str, Any]] = deque(maxlen=gateway.limits.max_backlog)
        self._logging: asyncio.Task[None] | None = None
        self._running = 0
        self._retired = False
        inner.catalog.on_change.append(self._outdate)
        inner.notifier.watchers.append(self._hear)

    @property
    def per_caller(self) -> bool:  # type: ignore[override]
        """Whether the mounted server may show different callers different things, other than by scopes."""
        catalog = self._inner.catalog
        decides = self._inner.access.authorize or catalog.visible or catalog.narrow
        return bool(decides) or self._inner.pipeline.has(Phase.MIDDLEWARE) or any(s.per_caller for s in catalog.sources)

    @property
    def offer(self) -> Offer:
        """All that the mounted server has, whoever may see it."""
        inner, offer = self._inner, self._offer
        while self._outdated:
            kind = self._outdated.pop()
            entries = [entry for _, entry in inner.catalog.ranked(kind) if entry.describable]
            entries = [entry for entry in entries if entry.listing.method in inner.pipeline.methods]
            offer.traits = {key: real for key, real in offer.traits.items() if key[0] != kind}
            offer.traits |= {(kind, entry.name): entry for entry in entries}
            listings = [listing for listing in types.LISTINGS if listing.capability == kind]
            offer.update({it: [entry.description for entry in entries if entry.listing is it] for it in listings})
            offer.changes[kind] += 1  # Scopes may have changed under an equal description.
        self._describe(offer)
        return offer

    @offer.setter
    def offer(self, offer: Offer) -> None:
        self._offer = offer

    def _describe(self, offer: Offer) -> None:
        profile, sources = self._inner.profile, self._inner.catalog.sources
        offer.info, offer.instructions, offer.extensions = profile.info, profile.instructions, profile.extensions
        offer.experimental = profile.capabilities.get("experimental", {})
        offer.readable = bool(offer.resources.entries) or any(source.upstream is not None for source in sources)
        self.has_ui |= offer.has_ui

    @property
    def is_personal(self) -> bool:
        """Whether what the mounted server says about itself may be for some callers only."""
        return self.per_caller

    def list_hints(self, listing: types.Listing) -> Mapping[str, Any] | None:
        """Return the mounted server's cache hints, unless its lists differ from caller to caller."""
        return None if self.per_caller else self._inner.profile.cache_hints

    def _outdate(self, kind: str) -> None:
        self._outdated.add(kind)
        self._offers = {}
        self.changed(kind)

    def _hear(self, method: str, params: dict[str, Any]) -> None:
        if method == types.RESOURCE_UPDATED:
            for heard in list(self._subscribers.get(params["uri"], ())):
                heard(params)
        elif method != types.LOG:
            self.notify(method, params)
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
        """Yield those of the gateway's audience whose `ping` the mounted server would answer."""

        async def answer(exchange: Exchange) -> Result:
            return {}

        ping = self._inner.pipeline.around(Method("ping", answer, Params))
        async for listener, exchange in self._audience_of_gateway():
            if self.admits(exchange):
                try:
                    inner, _ = await self._run(exchange, ping, {})
                except (RpcError, ToolError):
                    continue
                yield listener, inner

    async def _admitted(self, exchange: Exchange) -> Exchange:
        """Return the exchange with the user that the mounted server's `authorize` names. Raises `RpcError`."""
        access = self._inner.access
        if access.authorize and exchange.request and (user := await access.identify(exchange.request)):
            return structs.replace(exchange, user=user, parent=exchange.live)
        return exchange

    async def _run(self, exchange: Exchange, method: str | Method, params: dict[str, Any]) -> tuple[Exchange, Result]:
        pipeline = self._inner.pipeline
        self._running += 1
        try:
            self._inner.open(self.key)
            inner = pipeline.prepare_nested(await self._admitted(exchange), method, params)
            return inner, await (pipeline.run(inner) if isinstance(method, str) else method.run(inner))
        finally:
            self._running -= 1

    @property
    def _searches_here(self) -> bool:
        """Whether the gateway has search, which then takes the place of the mounted server's own."""
        return self._gateway.catalog.narrow is not None

    def _checked(self, tools: list[MountedEntry], offer: Offer) -> list[MountedEntry]:
        if self._searches_here and self._inner.catalog.narrow:
            tools = [tool for tool in tools if tool.name not in SEARCH_TOOLS]
        return super()._checked(tools, offer)

    async def _list(self, listing: types.Listing, exchange: Exchange) -> list[bytes]:
        pages: list[bytes] = []
        page: Result = {}
        whole = {WHOLE_LIST: True} if self._searches_here else {}
        while listing.method in self._inner.pipeline.methods and (not pages or page.get("nextCursor")):
            _, page = await self._run(exchange, listing.method, whole | {"cursor": page.get("nextCursor")})
            pages.append(to_json(page[listing.key]))
        return pages

    async def offer_for(self, kind: str, exchange: Exchange, *, patient: bool = False) -> Offer:
        """Return what the mounted server lists of one kind for this caller. Raises its refusal."""
        if not self.per_caller:
            return self.offer
        listed = {it: await self._list(it, exchange) for it in types.LISTINGS if it.capability == kind}
        offers, key = self._offers, (kind, b"\n".join(b"".join(pages) for pages in listed.values()))
        if key not in offers:
            if len(offers) >= _MOST_OFFERS:
                del offers[next(iter(offers))]
            offer = offers[key] = Offer()
            offer.update({it: [x for page in pages for x in read_items(Raw(page), it)] for it, pages in listed.items()})
            offer.traits = {name: _without_scopes(real) for name, real in self.offer.traits.items()}
            if kind != "resources":
                offer.update({it: self.offer.items[it] for it in (types.RESOURCES, types.TEMPLATES)})
        self._describe(offers[key])
        return offers[key]

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return the entries that the mounted server lists for this caller. Its refusal hides it, and no other."""
        common = self.table(kind)
        if not self.could_name(kind, name) or not self.admits(exchange):
            return common if name is not None else Table()
        try:
            offer = await self.offer_for(kind, exchange)
            own = self.served(offer, kind)
            if name is None:
                ordered = [it for it in own.entries if it in common.ranks]
                if len(ordered) == len(own.entries) and sorted(ordered, key=common.ranks.__getitem__) == ordered:
                    own.ranks = {it: common.ranks[it] for it in ordered}  # A cursor then outlasts a change.
                return own
            real: Any = common.entries.get(name) or (kind == "resources" and (common.match(name) or [None])[0])
            if not real or real.name in own.entries:
                return own
            # An entry that needs more scopes stays, so that calling it tells the client which ones to ask for.
            user = (await self._admitted(exchange)).user
            return Table() if real.inner.scopes.issubset(user.scopes if user else ()) else common
        except (RpcError, ToolError):
            return Table()

    def _hides_resources(self, offer: Offer, exchange: Exchange) -> bool:
        fewer = not offer.resources.entries.keys() >= self.offer.resources.entries.keys()
        return fewer or super()._hides_resources(offer, exchange)

    async def skills(self, exchange: Exchange) -> tuple[Offer, list[Any]]:
        """Return the skills that the mounted server lists for this caller."""
        from ...protocol.skills import SKILLS

        pages = await self._list(SKILLS, exchange)
        return self.offer, [skill for page in pages for skill in read_items(Raw(page), SKILLS)]

    def wake(self) -> None:
        """Open the mounted server, and have its own sources start."""
        if not self._retired:
            self._inner.open(self.key)
            self._inner.catalog.wake()

    def _inner_name(self, kind: str, name: str | None) -> str | None:
        return name if name is None or kind == "resources" else name.removeprefix(self.rules.prefix)

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether a source of the mounted server may yet bring this name."""
        return self.could_name(kind, name) and self._inner.catalog.pending(kind, self._inner_name(kind, name))

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait for the sources of the mounted server."""
        await self._inner.catalog.wait(kind, self._inner_name(kind, name))

    async def relay(self, params: dict[str, Any], exchange: Exchange, offer: Offer) -> Result:
        """Pass a request through the mounted server's pipeline."""
        inner, result = await self._run(exchange, exchange.method, params)
        if inner.cache_hints:
            exchange.cache_hints = inner.cache_hints | ({"cacheScope": "private"} if exchange.user else {})
        blocks = result.get("content") if exchange.method == "tools/call" and "_meta" not in result else None
        if isinstance(blocks, list) and all(type(block) is types.TextContent for block in blocks):
            return result  # It holds no URI.
        return fit_result(to_json(result), exchange, self, offer)

    async def subscribe(self, uri: str, exchange: Exchange, heard: Heard, offer: Offer) -> Callable[[], None]:
        """Subscribe at the mounted server, whose middleware sees this as `resources/subscribe` in either era."""
        stops: list[Callable[[], None]] = []

        def stop() -> None:
            while stops:
                stops.pop()()

        async def subscribe(inner: Exchange) -> Result:
            own = inner.params.uri

            def renamed(params: dict[str, Any] | None) -> None:  # Middleware may have changed the URI.
                heard(params and params | {"uri": uri + params["uri"].removeprefix(own)})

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

    async def close(self) -> None:
        """Close the mounted server."""
        await self._inner.lifecycle.close(0)


def _without_scopes(real: Entry) -> Entry:
    """Return the traits of an entry that was listed for a caller. The mounted server checks the scopes itself."""
    traits = Entry()
    traits.tags, traits.replay, traits.task = real.tags, real.replay, real.task
    traits.settings, traits.unknown_fields = real.settings, real.unknown_fields
    return traits
