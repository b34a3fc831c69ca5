"""The methods that list and use the catalog."""

import functools
from collections.abc import Awaitable
from typing import Any

from msgspec import Raw, field

from ....functions import to_json
from ...protocol import messages, types
from ...protocol.errors import INVALID_PARAMS, RpcError, resource_not_found
from ..context import Contexts
from ..core.exchange import Exchange, Result
from ..core.methods import Handler, Method
from ..core.params import CallParams, CompleteParams, ListParams, ReadParams, check_uris
from ..limits import unavailable
from .catalog import Catalog
from .entry import Entry, NotStarted
from .invoker import Invoker, check_scopes

WHOLE_LIST = "aifei/whole"
"""The parameter by which a gateway asks a server with search to list all that the caller may use."""


class _ListParams(ListParams):
    whole: bool = field(default=False, name=WHOLE_LIST)


def redirect(exchange: Exchange, method: Method, **members: Any) -> None:
    """Replace some parameters of a request, so that all later stages see it as if it had been sent so."""
    exchange.raw = Raw(to_json(messages.members(exchange.raw) | members))
    exchange.params, exchange.mirrored = method.decode(exchange.raw), False


class Listings:
    """Answers the four listing methods, with pages of `page_size` entries."""

    def __init__(self, catalog: Catalog, page_size: int, cache_hints: Result) -> None:
        self._catalog, self._page_size = catalog, page_size
        self._hints, self._private_hints = cache_hints, cache_hints | {"cacheScope": "private"}

    def methods(self) -> list[Method]:
        """Return this part of the method table."""
        return [
            Method(it.method, functools.partial(self._list, it), _ListParams, capability=it.capability, cacheable=True)
            for it in types.LISTINGS
        ]

    async def _list(self, listing: types.Listing, exchange: Exchange) -> Result:
        view = await self._catalog.view(listing, exchange)
        if self._catalog.narrow and not exchange.params.whole:
            view = self._catalog.narrow(view)
        exchange.cache_hints = (
            self._private_hints if self._catalog.differs_by_caller(listing.capability) else self._hints
        )
        if exchange.stateless and not self._hints["ttlMs"]:
            exchange.cache_hints = self._catalog.upstream_hints(listing, exchange.user) or exchange.cache_hints
        return view.page(exchange.params.cursor, self._page_size, exchange.version)


class Uses:
    """Answers the methods that name one entry: it finds that entry, and has it run."""

    def __init__(self, catalog: Catalog, invoker: Invoker, contexts: Contexts) -> None:
        self._catalog, self._invoker, self._contexts = catalog, invoker, contexts

    def methods(self) -> list[Method]:
        """Return this part of the method table."""
        return [
            Method("tools/call", self._handler_for("tools"), CallParams, capability="tools"),
            Method("prompts/get", self._handler_for("prompts"), CallParams, capability="prompts"),
            Method("resources/read", self._read, ReadParams, capability="resources", cacheable=True),
            Method("completion/complete", self._complete, CompleteParams, capability="completions"),
        ]

    def foresee(self, exchange: Exchange) -> Entry | None:
        """Return the entry that a request names, if that can be told at once."""
        kind, params = exchange.method.partition("/")[0], exchange.params
        return self._catalog.peek(kind, params.uri if kind == "resources" else params.name, exchange)

    def _handler_for(self, kind: str) -> Handler:
        catalog, invoker = self._catalog, self._invoker

        def call(exchange: Exchange) -> Awaitable[Result]:
            if entry := catalog.peek(kind, exchange.params.name, exchange):
                return invoker.invoke(entry, exchange)
            return self._find_and_call(kind, exchange)

        return call

    async def _find_and_call(self, kind: str, exchange: Exchange) -> Result:
        return await self._invoker.invoke(await self._named(kind, exchange.params.name, exchange), exchange)

    async def _named(self, kind: str, name: str, exchange: Exchange) -> Entry:
        entry = await self._catalog.find(kind, name, exchange)
        if entry is None and kind != "resources":
            entry = next(iter(await self._catalog.unlisted(kind, name, exchange)), None)
        if entry is None:
            raise RpcError(INVALID_PARAMS, f"Unknown {kind.removesuffix('s')}: {name[:200]}")
        return entry

    async def _read(self, exchange: Exchange) -> Result:
        uri = exchange.params.uri
        check_uris([uri])
        entries = await self._catalog.reach(uri, exchange)
        if len(entries) == 1:
            return await self._invoker.invoke(entries[0], exchange)
        failure, outcome = resource_not_found(uri), None
        for entry in entries:  # No source lists it, so each one that might have it is asked in turn.
            try:
                return await self._invoker.invoke(entry, exchange)
            except RpcError as error:
                if exchange.outcome:  # A limit has ended this attempt, so the resource may well be there.
                    failure, outcome, exchange.outcome = error, exchange.outcome, None
        exchange.outcome = outcome
        raise failure

    async def _complete(self, exchange: Exchange) -> Result:
        ref = exchange.params.ref
        kind, name = ("prompts", ref.name) if ref.type == "ref/prompt" else ("resources", ref.uri)
        entry = exchange.entry = await self._named(kind, name, exchange)
        check_scopes(entry, exchange)
        return await self._invoker.limited(entry, self._suggest)(exchange)

    async def _suggest(self, exchange: Exchange) -> Result:
        caller, ctx = self._contexts.open(exchange)
        ran_before, exchange.ran = exchange.ran, True
        with caller:
            try:
                return {"completion": await exchange.entry.complete(exchange, ctx)}
            except NotStarted as reason:
                exchange.ran = ran_before
                raise unavailable(str(reason)) from None
