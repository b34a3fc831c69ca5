"""A server behind a client as a source. It chooses the connection for each caller, and relays their requests."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from ....concurrency import spawn
from ...protocol import errors, messages, types
from ...protocol.errors import McpError, RpcError, ToolError, TransportError, resource_not_found
from ...protocol.exchange import Upstream
from ...protocol.framing import on_one_line
from ..catalog.entry import Entry, Heard, NotStarted
from ..catalog.table import Table
from ..core.exchange import Exchange, Result
from ..limits import unavailable
from ..state.user_state import caller_key
from .callers import Caller, Owner, without_roots
from .connection import Connection
from .credentials import CredentialHooks, Credentials
from .offer import Offer
from .options import Mount
from .pool import Pool
from .results import fit_result
from .source import Gateway, MountedSource

_log = logging.getLogger("aifei.mcp")
# These keys of `_meta` describe the hop from the caller to the gateway. The client writes its own for the next hop.
_OWN_META = frozenset(
    {messages.VERSION_KEY, messages.CLIENT_INFO_KEY, messages.CAPABILITIES_KEY, messages.LOG_LEVEL_KEY, "progressToken"}
)


class _WithMeta(Struct, gc=False):
    meta: dict[str, Raw] | None = field(default=None, name="_meta")


_decode_meta = msgspec.json.Decoder(_WithMeta).decode


def _foreign_meta(exchange: Exchange) -> dict[str, Any]:
    """Return the keys of a request's `_meta` that are meant for the upstream."""
    meta = _decode_meta(exchange.raw).meta or {}
    if _OWN_META.issuperset(meta):
        return {}
    return {name: Raw(on_one_line(value)) for name, value in meta.items() if name not in _OWN_META}


class _Failure(ToolError):
    """The upstream could not be asked, for a reason that is not the caller's."""


class RemoteSource(MountedSource):
    """Re-serves the server of a client. That client is not used itself: each connection is a `sibling` of it.

    The common connection fetches the lists. It also carries the calls of all users if the upstream is stateless or
    `shared`, and otherwise those of callers who have no user. Any other user gets a connection of their own. With
    credentials for each user there is no common connection.
    """

    def __init__(self, mount: Mount, key: str, gateway: Gateway) -> None:
        super().__init__(mount, key, gateway)
        limits = gateway.limits
        self._pattern: Upstream = mount.upstream
        self._hooks = CredentialHooks(mount.hooks, gateway.contexts) if mount.hooks else None
        self._shared: bool = mount.connection.get("shared", False) and not self._hooks
        self._roots: bool | None = mount.connection.get("roots")
        limit = "max_children" if self._pattern.is_child else "max_upstream_sessions"
        self._pool = Pool(self._connect_for, getattr(limits, limit), limits.upstream_idle, limit)
        self._common: Connection | None = None
        self._common_generation = 0
        self._common_is_personal = False  # Its lists have changed since callers with no user began to use it.
        self._retired = False
        self._retiring: asyncio.Task[None] | None = None
        self.per_caller = bool(self._hooks)

    def _open(self, offer: Offer, credentials: Credentials, on_fetched: Callable[[set[str]], None]) -> Connection:
        owner = Owner(self._gateway.contexts, declares_roots=self._roots is not False and not self._shared)

        def pass_on(method: str, params: dict[str, Any]) -> None:
            if self._gateway.passes(self, method):
                owner.tell(method, params)

        owner.on_other = pass_on
        client = self._pattern.sibling(owner=owner, label=self.upstream or "", **credentials)
        if self._retired:  # A request found this source just before it was taken out.
            self._start_retiring()
        return Connection(client, owner, offer, self.label, on_fetched)

    def _common_connection(self) -> Connection:
        if self._common is None or self._common.loop.is_closed():
            self._common = self._open(self.offer, {}, self._common_fetched)
        return self._common

    def _common_fetched(self, kinds: set[str]) -> None:
        before, self._common_generation = self._common_generation, self.offer.generation
        common = self._common
        if before != self._common_generation and common and common.owner.is_used and self._keeps_sessions:
            self._common_is_personal = self.per_caller = True
        available = self._common is not None and self._common.failure is None
        if available != self.available:
            kinds |= {listing.capability for listing, items in self.offer.items.items() if items}
        self.available = available
        self.has_ui |= self.offer.has_ui
        for kind in kinds:
            self.changed(kind)

    def _connect_for(self, user: str | None, credentials: Credentials) -> Connection:
        offer = Offer((user, credentials))
        self.per_caller = True  # A session's lists may differ from the common ones, for example after a login.

        def fetched(kinds: set[str]) -> None:
            self.has_ui |= offer.has_ui
            if not connection.tried and not self._hooks:
                kinds = {it.capability for it in types.LISTINGS if offer.items[it] != self.offer.items[it]}
            if connection.tried or not connection.waiting or not self._hooks:  # A first listing that waits gets these.
                for kind in kinds:
                    self._gateway.tell(user, kind)

        connection = self._open(offer, credentials, fetched)
        return connection

    def _connection_for(self, exchange: Exchange, offer: Offer) -> Connection:
        """Return the connection that carries this caller's requests. Raises `NotStarted` if there is no room."""
        if self._hooks:
            return self._from_pool(exchange, *offer.route)
        if self._has_own_session(exchange):
            return self._from_pool(exchange, exchange.owner, {})
        return self._common_connection()

    def _from_pool(self, exchange: Exchange, user: str | None, credentials: Credentials) -> Connection:
        connection = self._pool.get(user, credentials)
        connection.owner.declare_extensions_of(exchange)
        return connection

    @property
    def _keeps_sessions(self) -> bool:
        return not self._shared and not (self._common and self._common.stateless)

    def _has_own_session(self, exchange: Exchange) -> bool:
        return exchange.user is not None and self._keeps_sessions

    @property
    def failure(self) -> Exception | None:
        """Why the upstream's common lists could not be fetched at the latest attempt."""
        return self._common.failure if self._common else None

    def wake(self) -> None:
        """Start to follow the upstream, or fetch its lists again if they are old."""
        if not self._hooks and not self._retired:
            self._common_connection().wake()

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether the first fetch is not over, and may bring this name."""
        if self._common and self._common.tried:
            return False
        return not self._hooks and not self._retired and self.could_name(kind, name)

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait until the first fetch has succeeded or failed."""
        if self._common and self.pending(kind, name):
            await self._common.next_attempt()

    async def offer_for(self, kind: str, exchange: Exchange, *, patient: bool = False) -> Offer:
        """Return the lists of the caller's own connection if it has any, and else the common ones."""
        if not self._hooks:
            return await self._offer_of_session(exchange, patient=patient)
        credentials = await self._hooks.ask(exchange, self.label)
        connection = self._own_connection(exchange, credentials)
        began = connection.wake()
        if not connection.tried or (connection.failure and began):
            alone = sum(source.upstream is not None for source in self._gateway.catalog.sources) == 1
            waited = 0 if connection.tried else time.monotonic() - connection.opened_at
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if patient or alone else self._gateway.limits.mount_wait - waited):
                    await connection.next_attempt()
        if connection.failure and not (patient and connection.offer.known):
            raise self._explain(connection.failure, may_have_run=False)
        return connection.offer

    def _own_connection(self, exchange: Exchange, credentials: Credentials) -> Connection:
        try:
            return self._from_pool(exchange, exchange.owner, credentials)
        except NotStarted as reason:
            raise unavailable(str(reason)) from None

    async def _offer_of_session(self, exchange: Exchange, *, patient: bool) -> Offer:
        """Return the lists of a user's own session. The common ones stand in until it is open, if they are nobody's."""
        if not self._has_own_session(exchange):
            return self.offer
        personal = self._common_is_personal
        own = self._own_connection(exchange, {}) if personal else self._pool.find(exchange.owner, {})
        if own is None:
            return self.offer
        own.wake()
        if not own.offer.known and own.fetching:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if patient and personal else self._gateway.limits.mount_wait):
                    await own.next_attempt()
        if not own.offer.known:
            if personal and own.failure:
                raise self._explain(own.failure, may_have_run=False)
            return own.offer if personal else self.offer
        return self.offer if own.offer.lists_the_same(self.offer) else own.offer  # Equal callers share one view.

    def is_common(self, kind: str, exchange: Exchange) -> bool:
        """Tell whether nothing is known of the caller's own lists that differs from the common ones."""
        if self._hooks or self._common_is_personal:
            return not self._hooks and exchange.user is None
        own = self._pool.find(exchange.owner, {})
        return own is None or not own.offer.known or own.offer.lists_the_same(self.offer)

    async def _raise_if_down(self) -> None:
        if (common := self._common) and common.failure:
            with contextlib.suppress(TimeoutError):  # The request has just started another attempt.
                async with asyncio.timeout(self._gateway.limits.mount_wait if common.fetching else 0):
                    await common.next_attempt()
            if common.failure:
                raise self._explain(common.failure, may_have_run=False)

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return this caller's entries. If they cannot be fetched, a name that must be this mount's tells why.

        Raises `ToolError` for a listing if the upstream is down, and the gateway has nothing else.
        """
        common = self.table(kind)
        if not self.could_name(kind, name) or (name in common.entries and self.is_common(kind, exchange)):
            return common
        certain = name is not None and (self.claims(name) if kind == "resources" else bool(self.rules.prefix))
        is_whole_listing = name is None and self.admits(exchange) and self._gateway.catalog.is_alone(self)
        try:
            if not self.admits(exchange):  # No credential is looked up, and no child is started.
                if not self._hooks:
                    return common
                raise ToolError(f"{self.label} needs more scopes.")
            if is_whole_listing:
                await self._raise_if_down()
            patient = certain or (name is not None and kind != "resources")
            return self.served(await self.offer_for(kind, exchange, patient=patient), kind)
        except (ToolError, RpcError) as error:
            if is_whole_listing and isinstance(error, _Failure):
                raise
            table = Table()
            if certain and name is not None:
                table.entries[name] = self.refusing(kind, name, error)
            return table

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Also tell why a name is unknown if it may be this upstream's, and the upstream cannot be asked."""
        if kind != "resources" and self.could_name(kind, name) and self.admits(exchange):
            if self._hooks and not self.rules.prefix:
                try:
                    await self.offer_for(kind, exchange)
                except (ToolError, RpcError) as error:
                    return self.refusing(kind, name, error)
            elif self.failure and not self.offer.known and (self.rules.prefix or self._gateway.catalog.is_alone(self)):
                try:
                    await self._raise_if_down()
                except ToolError as error:
                    return self.refusing(kind, name, error)
                return self.table(kind).entries.get(name)
        return await super().unlisted(kind, name, exchange)

    def _gives_roots(self, exchange: Exchange, stateless: bool) -> bool:
        """Tell whether the upstream may have this caller's roots.

        A child such as server-filesystem takes roots as the folders that it may open. Those of a caller from another
        machine must not decide that for this one.
        """
        if stateless or self._roots is False:
            return self._roots is not False
        return not self._shared and (self._roots or not self._pattern.is_child or exchange.request is None)

    async def relay(self, params: dict[str, Any], exchange: Exchange, offer: Offer) -> Result:
        """Send a request upstream. A lost connection is a `ToolError` that says whether the call may have run."""
        connection = self._common
        # Most calls go to a stateless upstream, whose common connection serves all users.
        if not (connection and (stateless := connection.stateless)) or connection.loop.is_closed():
            connection = self._connection_for(exchange, offer)
            stateless = connection.stateless
        meta = _foreign_meta(exchange) if exchange.params.meta else {}
        if key := caller_key(exchange, self._gateway.name):
            meta[messages.CALLER_KEY] = key
        if meta:
            params["_meta"] = meta
        client, owner, declared = connection.client, connection.owner, exchange.capabilities
        if "roots" in declared and not self._gives_roots(exchange, stateless):
            declared = without_roots(declared)
        level = (exchange.session or exchange.live.meta).log_level if self.contexts.logs else None
        needs_stateless = connection is self._common and exchange.user is not None and not self._shared
        caller = Caller(exchange, declared, level, needs_stateless, self.contexts, client)
        if exchange.call:  # It may outlive its request, by whose task a later context would find the event loop.
            caller.context()
        owner.note(exchange, "roots" in declared)
        owner.calls[caller], sent = None, False
        try:
            if not stateless:
                if connection.wants_more_logs(level):
                    await connection.ask_for_logs(level)
                if owner.has_old_roots(caller):
                    await owner.renew_roots(caller)
                if exchange.method == "completion/complete" and (client.protocol_version or "") < "2025-06-18":
                    params = {name: value for name, value in params.items() if name != "context"}
            sent = True
            reply = await client.relay(exchange.method, params, caller)
            return fit_result(on_one_line(reply), exchange, self, offer)
        except RpcError as error:
            about_uri = error.code == errors.INVALID_PARAMS and isinstance(error.data, dict) and "uri" in error.data
            if exchange.method == "resources/read" and (about_uri or error.code == errors.RESOURCE_NOT_FOUND):
                raise resource_not_found(exchange.params.uri) from None
            raise RpcError(error.code, error.message, error.data) from None
        except McpError as error:
            may_have_run = sent and getattr(error, "maybe_executed", False)
            if isinstance(error, errors.NoLongerStateless) and not may_have_run and not connection.stateless:
                return await self.relay(params, exchange, offer)  # This time the caller gets a session of their own.
            _log.warning("%s failed: %s", self.label, error)
            raise self._explain(error, may_have_run=may_have_run) from None
        finally:
            del owner.calls[caller]
            caller.end()
            connection.used_at = time.monotonic()

    def _explain(self, error: Exception, *, may_have_run: bool) -> ToolError:
        """Return what a caller may know of a failure. Its own text can hold a command line or a child's stderr."""
        what = "timed out" if isinstance(error, errors.RequestTimeout) else "is unavailable"
        ran = "may have run" if may_have_run else "did not run"
        if isinstance(error, TransportError) and error.status in (401, 403):
            if self._hooks:
                return ToolError(f"{self.label} refused your credential. The call {ran}.")
            what = "refused the credential of the gateway"
        return _Failure(f"{self.label} {what}. The call {ran}.")

    async def subscribe(self, uri: str, exchange: Exchange, heard: Heard, offer: Offer) -> Callable[[], None]:
        """Subscribe on the caller's connection. Raises `RpcError` for a refusal, and `ToolError` for an outage."""
        try:
            connection = self._connection_for(exchange, offer)
            connection.owner.note(exchange)
            return await connection.subscribe(uri, heard)
        except NotStarted as reason:
            raise ToolError(str(reason)) from None
        except RpcError as error:
            raise RpcError(errors.INVALID_PARAMS, f"{self.label} refused the subscription: {error.message}") from None
        except McpError as error:
            _log.warning("%s failed: %s", self.label, error)
            raise ToolError(f"{self.label} is unavailable, so nothing was subscribed to.") from None

    async def end_sessions(self, user: str | None) -> None:
        """Close the connections that are this user's own."""
        await self._pool.end(user)

    async def retire(self) -> None:
        """Close each connection once its calls have ended."""
        self._retired = True
        await asyncio.wait([self._start_retiring()])

    def _start_retiring(self) -> asyncio.Task[None]:
        if self._retiring is None or self._retiring.done():
            self._retiring = spawn(self._close_when_unused(), contextvars.Context())
        return self._retiring

    async def _close_when_unused(self) -> None:
        while self._common or self._pool.connections:
            await asyncio.sleep(0.05)
            self._pool.drop_unused()
            if (common := self._common) and not common.busy:
                self._common = None
                await common.close()
            if not self._pool.connections:
                await self._pool.close()

    async def close(self) -> None:
        """Close all connections at once."""
        common, self._common = self._common, None
        closing = [self._pool.close(), *([common.close()] if common else [])]
        await asyncio.gather(*closing, *([] if self._retired else [self._pattern.close()]))
