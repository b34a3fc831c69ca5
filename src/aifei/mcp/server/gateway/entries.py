"""The entries of a mounted server: each relays its requests under the upstream's own name."""

from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any, Protocol

from msgspec import Raw

from ....functions import to_json
from ...protocol import errors, types
from ...protocol.errors import RpcError, TransportError
from ...protocol.framing import on_one_line
from ...protocol.reading import read
from ..catalog.entry import Entry, NotStarted, OnUpdate, key_of
from ..catalog.overrides import SourceRules
from ..context import Context, Contexts
from ..core.exchange import Exchange, Result
from ..user_login import UserLogin
from . import uris
from .links import GivenLinks, links_in
from .logins import relay_with_login, relay_with_visits
from .offer import Offer


class _Relaying(Protocol):
    """What an entry uses of its `MountedSource`."""

    key: str
    contexts: Contexts
    rules: SourceRules
    links: GivenLinks

    @property
    def user_login(self) -> UserLogin | None: ...

    @property
    def offer(self) -> Offer: ...

    @property
    def has_same_users(self) -> bool: ...

    async def relay(self, params: dict[str, Any], exchange: Exchange, offer: Offer) -> Result: ...

    async def subscribe(
        self, uri: str, exchange: Exchange, on_update: OnUpdate, offer: Offer
    ) -> Callable[[], None]: ...


def _tags_of(description: Any) -> frozenset[str]:
    """Return the tags that FastMCP puts in a listing. The protocol itself has none."""
    meta = description.meta or {}
    found = meta.get("fastmcp") or meta.get("_fastmcp")
    tags = found.get("tags") if isinstance(found, dict) else None
    return frozenset(map(str, tags)) if isinstance(tags, list) else frozenset()


class MountedEntry(Entry):
    """An upstream's tool, resource or prompt. `original` is its description there, and `shown` has the URIs here."""

    takes_context, may_ask = False, True  # A context is opened only if the upstream sends a report or a question.

    def __init__(
        self, source: _Relaying, offer: Offer, listing: types.Listing, original: Any, shown: Any = None
    ) -> None:
        self.listing, self.original, self.description = listing, original, shown or original
        self.name, self.tags = key_of(self.description), _tags_of(original)
        self._source, self._offer = source, offer
        self.unknown_fields = offer.lists.unknown_fields.get(listing.key, {}).get(key_of(original), self.unknown_fields)
        if real := offer.real.get((listing.capability, key_of(original))):
            # The gateway has the client, so it is the one that parks a call, makes it a task, or asks for scopes.
            self.tags, self.replay, self.task = real.tags, real.replay, real.task
            self.scopes = real.scopes if source.has_same_users else frozenset()
            self.settings, self.unknown_fields = {"pinned": real.settings.get("pinned")}, real.unknown_fields

    @property
    def own_name(self) -> str:
        """Its name or URI at the upstream."""
        return key_of(self.original)

    @cached_property
    def is_personal(self) -> bool:
        """Whether the upstream lists it for some users, and not for all."""
        common = self._source.offer
        return self._offer is not common and self.own_name not in map(key_of, common.lists.items(self.listing))

    def _own_uri(self, uri: str) -> str:
        """Return the upstream's own URI. Raises `RpcError` if it is denied, as one of a served template's may be."""
        if self._source.rules.denies_uri(own := uris.unqualify(uri, self._source.key)):
            raise errors.resource_not_found(uri)
        return own

    def run(self, exchange: Exchange, ctx: Context | None) -> Awaitable[Result]:  # type: ignore[override]
        """Relay the request under the upstream's own name."""
        if self._source.rules.limits_resources and self.listing is types.TOOLS:
            return self._relay_and_note_links(exchange)
        return self._relay(exchange)

    async def _relay_and_note_links(self, exchange: Exchange) -> Result:
        result = await self._relay(exchange)
        if links := links_in(result):
            await self._source.links.note(self._source.key, exchange.owner, self.own_name, links)
        return result

    def _relay(self, exchange: Exchange) -> Awaitable[Result]:
        source, given = self._source, exchange.params
        if self.listing.capability == "resources":
            params: dict[str, Any] = {"uri": self._own_uri(given.uri)}
            params |= {"cursor": given.cursor} if getattr(given, "cursor", None) else {}
        else:
            params = {"name": self.original.name, "arguments": Raw(on_one_line(given.arguments))}
        relay: Callable[[], Awaitable[Result]] = partial(source.relay, params, exchange, self._offer)
        if login := source.user_login:
            relay = partial(relay_with_login, relay, login, exchange, source.contexts)
        return relay_with_visits(relay, exchange, source.contexts) if exchange.stateless else relay()

    async def complete(self, exchange: Exchange, ctx: Context) -> types.Completion:
        """Ask the upstream. One that has no completion, or sends no list of texts, suggests nothing."""
        params = {key: value for key, value in ctx.params.items() if key != "_meta"}
        if self.listing is types.PROMPTS:
            params["ref"] = {"type": "ref/prompt", "name": self.original.name}
        else:
            params["ref"] = {"type": "ref/resource", "uri": key_of(self.original)}
        try:
            result = await self._source.relay(params, exchange, self._offer)
            return read(to_json(result.get("completion")), types.Completion)
        except RpcError as error:
            if error.code != errors.METHOD_NOT_FOUND:
                raise
        except TransportError:  # A Go server sends null for an empty list.
            pass
        return types.Completion([])

    async def subscribe(self, uri: str, exchange: Exchange, on_update: OnUpdate) -> Callable[[], None]:
        """Subscribe at the upstream. Updates come under the spelling of the URI that was asked for."""
        key = self._source.key
        own = self._own_uri(uri)

        def translated(params: dict[str, Any] | None) -> None:
            on_update(params and params | {"uri": uris.qualify(params["uri"], key)})

        return await self._source.subscribe(own, exchange, on_update if own == uri else translated, self._offer)


class Refusing(Entry):
    """Stands for an entry of an upstream that cannot be asked, so that the caller learns why."""

    takes_context = is_overridable = False
    error: Exception

    def __init__(self, kind: str, name: str, rules: SourceRules, error: Exception) -> None:
        self.listing = next(listing for listing in types.LISTINGS if listing.capability == kind)
        self.name, self.upstream, self.scopes, self.tags = f"{rules.prefix}*", rules.name, rules.scopes, rules.tags
        described: dict[str, Any] = {"tools": types.Tool(name, {}), "prompts": types.Prompt(name)}
        self.description = described.get(kind) or types.Resource(name, name)
        self.error = error

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        """Raise the error."""
        if isinstance(self.error, RpcError) and self.error.refused:
            raise NotStarted(self.error.message)
        raise self.error

    async def complete(self, exchange: Exchange, ctx: Context) -> types.Completion:
        """Raise the error."""
        raise self.error

    async def subscribe(self, uri: str, exchange: Exchange, on_update: OnUpdate) -> Callable[[], None]:
        """Raise the error."""
        raise self.error
