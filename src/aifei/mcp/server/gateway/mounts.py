"""A server's set of mounts: adding and replacing them while it runs, and what they say about themselves."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ....concurrency import running_loop, spawn
from ...protocol import apps, types
from ...protocol.errors import RpcError, ToolError
from ..catalog.catalog import Catalog
from ..catalog.entry import Policy
from ..catalog.following import exchange_of
from ..catalog.source import Source
from ..context import Contexts
from ..core.budgets import Budgets
from ..core.exchange import Exchange, Inherited
from ..core.lifecycle import Lifecycle, Service
from ..core.methods import Method
from ..core.session import Emit
from ..limits import Limits
from ..state.cluster import Cluster
from ..state.introduction import Profile
from ..state.notifications import Notifier
from . import uris
from .bridge import Bridge
from .connection import SKILLS_EXTENSION
from .links import GivenLinks
from .locked import LockedSource
from .nested import Audience, Inner, NestedSource, Outer
from .offer import Offer
from .options import Mount
from .page_calls import PageCalls
from .remote import RemoteSource
from .skills import RelayedSkills
from .source import BlankerWith, GatewayContext, MountedSource
from .workers import Paced, Workers


class MountingServer(NamedTuple):
    """What the mounts of a server use of it.

    Attributes:
        inner_of: Gives the parts of a `Server` that is to be mounted.
        gateways: Gives the mounts of each gateway that this server was ever mounted in.
        inherited: Gives the settings that a mounted `Server` takes from this one for a request.
        limited: Puts a handler inside the policies of an entry.
        own_skills: Gives the methods of the server's own skills, if it has any.
    """

    catalog: Catalog
    cluster: Cluster
    contexts: Contexts
    lifecycle: Lifecycle
    budgets: Budgets
    limits: Limits
    notifier: Notifier
    profile: Profile
    paced: Paced
    has_search: Callable[[], bool]
    inner_of: Callable[[Any], Inner]
    gateways: Callable[[], Iterable["Mounts"]]
    inherited: Callable[[Exchange], Inherited]
    limited: Policy
    blanker_with: BlankerWith
    own_skills: Callable[[], list[Method]]


class Mounts(Service):
    """Keeps the mounts of one server in its catalog."""

    def __init__(self, server: MountingServer) -> None:
        catalog, profile, cluster = server.catalog, server.profile, server.cluster
        self._catalog, self._notifier, self._profile, self._cluster = catalog, server.notifier, profile, cluster
        self._inner_of, self._outer = server.inner_of, server.gateways
        gateway = GatewayContext(
            profile.info.name,
            catalog,
            server.contexts,
            server.limits,
            server.lifecycle,
            self._tell_everywhere,
            GivenLinks(cluster),
            server.blanker_with,
        )
        self._gateway = gateway
        self._around = Outer(server.notifier, server.has_search, server.inherited, self._audience)
        self.workers = Workers(
            cluster,
            server.contexts,
            server.limits,
            server.budgets,
            server.paced,
            self._remote_source,
            server.lifecycle.has_calls,
        )
        self.skills = RelayedSkills(gateway, server.limited, server.own_skills)
        self.bridge = Bridge(gateway, profile)
        self.page_calls = PageCalls(catalog, lambda: gateway.mounts)
        self._retiring: dict[MountedSource, asyncio.Task[None]] = {}
        catalog.on_change.insert(0, self._changed)
        cluster.topics["own-lists"] = self._hear_of_change

    @property
    def sources(self) -> list[MountedSource]:
        """All mounts in their order, also those that are not exposed."""
        return [source for source in self._catalog.all_sources if isinstance(source, MountedSource)]

    def _remote_source(self, key: str) -> RemoteSource | None:
        return next((it for it in self.sources if isinstance(it, RemoteSource) and it.key == key), None)

    def _places(self) -> list[tuple["Mounts", NestedSource]]:
        """Return each gateway that this server is mounted in now, with the source that serves it there."""
        nested = [(outer, it) for outer in self._outer() for it in outer.sources if isinstance(it, NestedSource)]
        return [(outer, source) for outer, source in nested if source.serves(self._catalog)]

    async def _audience(self) -> Audience:
        """Yield this server's own sessions that listen, and those of its gateways that each level lets through."""
        for listener in list(self._notifier.listeners):
            if listener.session:
                yield listener, exchange_of(listener)
        for _, source in self._places():
            async for member in source.audience():
                yield member

    def _tell(self, user: str | None, kind: str) -> None:
        self._notifier.tell(kind, lambda listener: listener.owner == user)
        for outer, _ in self._places():
            outer._tell(user, kind)

    def _tell_everywhere(self, user: str | None, kind: str) -> None:
        """Tell a user that a list of their own has changed. Their streams may be on any worker."""

        async def tell_others() -> None:
            with contextlib.suppress(RpcError):  # Without Redis, the other workers' streams have ended anyway.
                await self._cluster.tell("own-lists", (user, kind))

        self._tell(user, kind)
        if self._cluster.shared:
            spawn(tell_others())

    async def _hear_of_change(self, payload: Any, emit: Emit) -> None:
        self._tell(*payload)

    def _is_within(self, catalog: Catalog) -> bool:
        return self._catalog is catalog or any(outer._is_within(catalog) for outer, _ in self._places())

    def _check(self, mount: Mount) -> None:
        if not isinstance(mount, Mount):
            raise TypeError("replace_mounts takes a list of Mount(upstream, **options).")
        if not mount.remote and self._is_within(self._inner_of(mount.upstream).catalog):
            raise ValueError("A server cannot be mounted in itself, or in a server that it mounts.")

    def _changed(self, changed: Source | None, kind: str) -> None:
        if kind == "resources" and (changed is None or changed.exposed):
            self._gateway.uris.changed(changed)
            for source in self.sources:
                source.forget_tables()
                if source.has_ui and changed is not None:  # The URIs of its pages may have changed.
                    source.changed("tools")

    def _make(self, mount: Mount, others: Iterable[MountedSource]) -> MountedSource:
        key = uris.new_key(mount.rules.name, [source.key for source in others])
        if mount.remote and (locked := self._catalog.locked(mount.rules.name)):
            return LockedSource(mount, mount.remote, key, self._gateway, self.workers, locked)
        if mount.remote:
            return RemoteSource(mount, mount.remote, key, self._gateway, self.workers)
        return NestedSource(mount, key, self._gateway, self._inner_of(mount.upstream), self._around)

    def _can_serve(self, source: MountedSource, mount: Mount) -> bool:
        """Tell whether a source has the connections that a mount needs, and is locked if that has to be."""
        needs_lock = bool(mount.remote and self._catalog.locked(mount.rules.name))
        is_alike = source.mount.upstream is mount.upstream and source.mount.connection == mount.connection
        return is_alike and isinstance(source, LockedSource) == needs_lock

    def add(self, mount: Mount) -> None:
        """Serve one more mount, behind all other sources. Raises ValueError if that would close a circle."""
        self._check(mount)
        self._catalog.add(self._make(mount, self.sources))

    def replace(self, mounts: Iterable[Mount]) -> None:
        """Serve exactly these mounts. One with the same upstream and connection options keeps its connections."""
        mounts, left = list(mounts), self.sources
        for mount in mounts:
            self._check(mount)
        kept: dict[int, MountedSource] = {}
        for position, mount in enumerate(mounts):
            alike = [source for source in left if self._can_serve(source, mount)]
            if source := next((it for it in alike if it.upstream == mount.rules.name), alike[0] if alike else None):
                left.remove(source)
                kept[position] = source
        wanted: list[MountedSource] = []
        rules_changed = False
        for position, mount in enumerate(mounts):
            source = kept.get(position) or self._make(mount, [*kept.values(), *wanted])
            if (source.mount.served, source.exposed) != (mount.served, mount.exposed):
                if source.upstream != mount.rules.name:
                    others = [it.key for it in (*kept.values(), *wanted) if it is not source]
                    source.key = uris.new_key(mount.rules.name, others)
                source.use(mount)
                rules_changed = True
            wanted.append(source)
        if rules_changed or wanted != self.sources:
            self._catalog.arrange(_in_place_of_mounts(self._catalog.all_sources, wanted))
        for source in left:
            self._retire(source)

    def _retire(self, source: MountedSource) -> None:
        if running_loop():  # Otherwise the server is not serving, so the source holds nothing.
            task = self._retiring[source] = spawn(source.retire(), contextvars.Context())
            task.add_done_callback(lambda _: self._retiring.pop(source, None))

    async def end_sessions(self, user: str | None) -> None:
        """End all that one user has open at any upstream, and have their clients list again."""
        await asyncio.gather(*(source.end_sessions(user) for source in (*self.sources, *self._retiring)))
        for kind in types.KINDS:
            self._tell(user, kind)

    async def describe(self, exchange: Exchange) -> str | None:
        """Take on the upstreams' extensions and a sole upstream's identity, and return the caller's instructions."""
        await self._catalog.part_for(exchange.source).ready("tools", bounded=True)
        sources = self._gateway.mounts_for(exchange)
        offers = await asyncio.gather(*(self._offer_for(source, exchange) for source in sources))
        extensions, parts = self._profile.extensions, []
        for source, offer in zip(sources, offers, strict=True):
            if offer is None:
                continue
            for name in (SKILLS_EXTENSION, apps.EXTENSION):
                if name in offer.lists.extensions or (name == apps.EXTENSION and offer.has_ui):
                    extensions.setdefault(name, offer.lists.extensions.get(name, {}))
            if offer.lists.instructions and self._shows_any(source, offer, exchange):
                own, is_alone = offer.lists.instructions, len(sources) == 1
                parts.append(_introduced(source, own, alone=is_alone) if exchange.source is None else own)
        self.bridge.take_on()
        return "\n\n".join(parts) or None

    async def _offer_for(self, source: MountedSource, exchange: Exchange) -> Offer | None:
        with contextlib.suppress(RpcError, ToolError, TimeoutError):
            async with asyncio.timeout(self._gateway.limits.mount_wait):
                return await source.introduce_to(exchange) if source.admits(exchange) else None
        return None

    def _shows_any(self, source: MountedSource, offer: Offer, exchange: Exchange) -> bool:
        entries = [entry for kind in types.KINDS for entry in source.served(offer, kind).entries.values()]
        return not entries or any(self._catalog.shows(entry, exchange.user) for entry in entries)

    async def close(self) -> None:
        """Close the mounts that were taken out and still wait for calls. The catalog closes the others."""
        retiring = dict(self._retiring)
        await asyncio.gather(*(source.close() for source in retiring), return_exceptions=True)
        await asyncio.gather(*retiring.values(), return_exceptions=True)


def _in_place_of_mounts(sources: Iterable[Source], mounts: list[MountedSource]) -> list[Source]:
    """Return the sources with these mounts in the places of the old ones, so that other sources keep their order."""
    rest = iter(mounts)
    placed = [next(rest, None) if isinstance(source, MountedSource) else source for source in sources]
    return [*filter(None, placed), *rest]


def _introduced(source: MountedSource, instructions: str, *, alone: bool) -> str:
    """Return an upstream's instructions, with a line that says whose they are. They name tools without the prefix."""
    if prefix := source.rules.prefix:
        return f"About the tools whose names begin with {prefix} (left out in this text):\n{instructions}"
    return instructions if alone or not source.upstream else f"About {source.upstream}:\n{instructions}"
