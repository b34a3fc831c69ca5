"""Subscriptions to resources: who may have one, and keeping each alive at the source that the URI belongs to."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any

from ....concurrency import backoff, running_loop, spawn
from ...protocol import messages, types
from ...protocol.errors import INTERNAL_ERROR, RpcError, ToolError, resource_not_found
from ..core.exchange import CallState, Exchange
from ..core.session import NoChannel
from ..state.notifications import Listener
from .catalog import Catalog
from .entry import UNLISTED, OnUpdate
from .invoker import check_scopes
from .source import Source

Stop = Callable[[], None]


def exchange_of(listener: Listener) -> Exchange:
    """Make an exchange in which the server acts for a listener, with that listener's rights."""
    state = CallState(0, "resources/subscribe", NoChannel(listener.session), listener.user, listener.request)
    return Exchange.on_behalf_of(state, listener.source)


def _nothing() -> None:
    pass


class Following:
    """Holds a subscription at an upstream for each listener and URI, made with that listener's own rights.

    When resources change, each is made again, because its URI may now be hidden or belong to another source.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # The server's own part in each subscription that the caller has a right to. It may raise `RpcError`.
        self.on_watch: Callable[[Exchange, str], Awaitable[Stop]] | None = None
        self._held: dict[tuple[Listener, str], Stop] = {}
        self._due: set[tuple[Listener, str]] = set()
        self._lost: set[tuple[Listener, str]] = set()  # These may have missed an update.
        self._renewers: dict[tuple[Listener, str], asyncio.Task[None]] = {}
        catalog.on_change.append(self._changed)

    async def watch(self, exchange: Exchange, uri: str, on_update: OnUpdate) -> Stop:
        """Have `on_update` called for an upstream's updates of a URI, until the returned function is called.

        Raises `RpcError` if the caller may not have that, and `ToolError` if the upstream is out of reach.
        """
        with contextlib.ExitStack() as stops:
            stops.callback(await self._watch_entries(exchange, uri, on_update))
            if self.on_watch:
                stops.callback(await self.on_watch(exchange, uri))
            return stops.pop_all().close

    async def _watch_entries(self, exchange: Exchange, uri: str, on_update: OnUpdate) -> Stop:
        catalog = self._catalog.part_for(exchange.source)
        entries, _ = await catalog.reach(uri, exchange)
        if not entries and (catalog.lists(uri) or any(source.claims(uri) for source in catalog.sources)):
            raise resource_not_found(uri)
        stops: list[Stop] = []
        failure: Exception | None = None

        def stop() -> None:
            while stops:
                stops.pop()()

        try:
            for entry in entries:
                try:
                    check_scopes(entry, exchange)
                    stops.append(await entry.subscribe(uri, exchange, on_update))
                except (RpcError, ToolError) as error:
                    failure = failure or error
        except BaseException:
            stop()
            raise
        # A URI that nobody lists may be one that this server announces itself, or that a source brings later.
        may_come = bool(catalog.local.table("resources").entries) or not all(it.available for it in catalog.sources)
        unlisted = all(entry.name == UNLISTED for entry in entries)
        if failure and not stops and not (unlisted and may_come):
            raise failure
        return stop

    @contextlib.asynccontextmanager
    async def admitted(self, exchange: Exchange, uris: Collection[str]) -> AsyncIterator[dict[str, RpcError]]:
        """Try to subscribe to these URIs, and give the error of each that fails. The others are held in the block."""
        refused: dict[str, RpcError] = {}
        with contextlib.ExitStack() as held:
            for uri in uris:
                try:
                    held.callback(await self.watch(exchange, uri, lambda params: None))
                except RpcError as error:
                    refused[uri] = error
                except ToolError as error:
                    refused[uri] = RpcError(INTERNAL_ERROR, str(error))
            yield refused

    def may_hear(self, listener: Listener, uri: str) -> bool:
        """Tell whether a resource is not hidden from a listener now. It may have been added after the subscription."""
        source = self._catalog.part_for(listener.source).lists(uri)
        found = source.table("resources").match(uri) if source else None
        if source is None or found is None:
            return True
        if source.per_caller and not source.is_common("resources", exchange_of(listener), uri):
            # Only the source knows which scopes it needs, and it has been asked at the subscription.
            return self._catalog.is_visible(found[0], listener.user)
        return self._catalog.shows(found[0], listener.user)

    async def follow(self, listener: Listener, gained: set[str], lost: set[str]) -> None:
        """Take note that a listener has begun to want some URIs, and wants others no more."""
        for uri in lost:
            self._held.pop((listener, uri), _nothing)()
            self._lost.discard((listener, uri))
        self._held.update(((listener, uri), _nothing) for uri in gained if (listener, uri) not in self._held)
        if self._needs_holding():
            for uri in gained:
                if not await self._renew(listener, uri):
                    self._renew_later([(listener, uri)])

    def _needs_holding(self) -> bool:
        return bool(self.on_watch) or any(source.upstream is not None for source in self._catalog.all_sources)

    async def _renew(self, listener: Listener, uri: str) -> bool:
        """Subscribe again, and then end the old subscription. Return False if that has to be tried again."""
        key = listener, uri

        def on_update(params: dict[str, Any] | None) -> None:
            if params is None:
                self._lost.add(key)
                self._renew_later([key])
            elif self.may_hear(listener, params["uri"]):
                update = messages.notification(types.RESOURCE_UPDATED, listener.tagged(params))
                listener.push(update, (params["uri"],))

        try:
            stop = await self.watch(exchange_of(listener), uri, on_update) if key in self._held else _nothing
        except ToolError:
            return False
        except RpcError:
            stop = _nothing
        was_lost = key in self._lost
        self._lost.discard(key)
        if key in self._held:
            if was_lost and stop is not _nothing:
                on_update({"uri": uri})
            stop, self._held[key] = self._held[key], stop
        stop()
        return True

    def _changed(self, source: Source | None, kind: str) -> None:
        if kind == "resources" and self._held and self._needs_holding():
            self._renew_later(list(self._held))

    def _renew_later(self, keys: Collection[tuple[Listener, str]]) -> None:
        """Renew each subscription in a task of its own, so that an upstream that hangs delays no other."""
        self._due.update(keys)
        if running_loop() is None:  # The server is not serving, so these streams have ended.
            return
        for key in keys:
            if key not in self._renewers or self._renewers[key].done():
                self._renewers[key] = spawn(self._renew_while_due(key), contextvars.Context())

    async def _renew_while_due(self, key: tuple[Listener, str]) -> None:
        failures = 0
        try:
            while key in self._due:
                self._due.discard(key)
                if self._catalog.closed or await self._renew(*key):
                    failures = 0
                else:
                    failures += 1
                    self._due.add(key)
                if key in self._due:
                    await asyncio.sleep(backoff(failures, 0.1, 5))
        finally:
            self._renewers.pop(key, None)
