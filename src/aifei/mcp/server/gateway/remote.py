"""A server behind a client as a source. Its `Isolation` chooses each caller's connection, and this relays on it."""

import asyncio
import contextvars
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from ....concurrency import spawn
from ....redaction import without_link_secrets
from ...protocol import errors, types
from ...protocol.errors import McpError, RpcError, ToolError, TransportError, resource_not_found
from ...protocol.exchange import Upstream
from ...protocol.framing import on_one_line
from ..catalog.entry import Entry, NotStarted, OnUpdate
from ..catalog.table import Table
from ..core.exchange import Exchange, Result
from ..core.lifecycle import Loop
from ..core.rights import Check, UserNow
from ..limits import unavailable
from ..user_login import KeyNeeded
from .callers import OpenReporter, RelayedCall, without_roots
from .connection import Connection, UpstreamSettings
from .credentials import CredentialHooks, Credentials
from .failures import Failures, UpstreamFailure
from .isolation import CredentialPerUser, Isolation, Outside, SessionPerUser, Shared, Unavailable
from .key_tool import OWN_NAME, KeyTool
from .offer import Offer, Offers
from .options import Mount
from .relayed_meta import meta_for, mirrored_headers
from .results import fit_result
from .reviewing import review_connection
from .source import OWN_FAMILIES, GatewayContext, MountedSource
from .workers import Workers

_log = logging.getLogger("aifei.mcp")


class RemoteSource(MountedSource):
    """Re-serves the server of a client. That client is not used itself: each connection is a sibling of it."""

    _key_tools: tuple[object, Table] | None = None  # The rules that the table was made with, and the table.

    def __init__(self, mount: Mount, upstream: Upstream, key: str, gateway: GatewayContext, workers: Workers) -> None:
        super().__init__(mount, key, gateway)
        self._workers, self._is_child = workers, upstream.is_child
        self._is_shared: bool = mount.connection.get("shared", False) and not mount.hooks
        self._roots: bool | None = mount.connection.get("roots")
        self._offers = Offers()
        self._failures = Failures(lambda: self.label, self.health, is_per_user=bool(mount.hooks))
        self._retiring: asyncio.Task[None] | None = None  # It is set once the mount has been taken out.
        declares_roots = self._roots is not False and not self._is_shared
        names = lambda: self.upstream or "", lambda: self.label
        endpoint = UpstreamSettings(
            upstream, *names, self.contexts.open, self.passes, self._redacted, declares_roots, self._offers
        )
        outside = Outside(self._common_fetched, self._own_fetched, self._offer_elsewhere, self._keep_holding)
        self._isolation: Isolation
        if mount.hooks:
            hooks = CredentialHooks(mount.hooks, self.contexts)
            self._isolation = CredentialPerUser(endpoint, gateway.limits, outside, hooks)
        else:
            self._isolation = (Shared if self._is_shared else SessionPerUser)(endpoint, gateway.limits, outside)

    def _redacted(self, params: dict[str, Any]) -> dict[str, Any]:
        blanker = self._gateway.blanker_with(self.rules.shared.settings.get("redact"))
        return blanker.in_value(params) if blanker else params

    async def _keep_holding(self, user: str | None) -> None:
        await self._workers.renew(self.key, user)

    def _common_fetched(self, kinds: set[str]) -> None:
        self._failures.note_fetch(self.failure)
        self.forget_tables()
        for kind in kinds:
            self.changed(kind)

    def _own_fetched(self, connection: Connection, kinds: set[str]) -> None:
        self._failures.note_fetch(connection.failure)
        self.has_ui |= connection.offer.has_ui
        for kind in kinds:
            self._gateway.tell(connection.user, kind)

    @property
    def offer(self) -> Offer:
        """What the upstream lists for all."""
        return self._isolation.offer

    @property
    def failure(self) -> Exception | None:
        """Why the upstream's common lists could not be fetched at the latest attempt."""
        common = self._isolation.common
        return common.failure if common else None

    @property
    def available(self) -> bool:
        """Whether the latest attempt to fetch the common lists has not failed."""
        return self.failure is None

    @property
    def connections(self) -> list[Connection]:
        """The connections that are open on this worker."""
        return [*filter(None, [self._isolation.common]), *self._isolation.pool.connections]

    def list_hints(self, listing: types.Listing) -> Mapping[str, Any] | None:
        """Return the upstream's cache hints for a listing, while no user has lists of their own."""
        common = self._isolation.common
        return common.hints.get(listing) if common and self.available and self.connections == [common] else None

    def wake(self) -> None:
        """Start to follow the upstream, or fetch its lists again if they are old."""
        if not self._retiring:
            self._isolation.wake()

    async def refresh(self, user: str | None, max_age: float) -> None:
        """Fetch the lists of the user's own connection again if they are older than that, or else the common ones."""
        own = [it for it in self._isolation.pool.connections if it.user == user]
        connection = own[0] if own else self._isolation.common
        if connection and not self._retiring and connection.wake(max_age):
            await connection.next_attempt()

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether the first fetch is not over, and may bring this name."""
        return self._isolation.pending and not self._retiring and self.could_name(kind, name)

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait until the first fetch has succeeded or failed."""
        if (common := self._isolation.common) and self.pending(kind, name):
            await common.next_attempt()

    def _may_be_elsewhere(self, exchange: Exchange, offer: Offer) -> bool:
        """Tell whether another worker may hold the caller's session."""
        workers = self._workers
        return (
            workers.cluster.shared
            and self._isolation.keeps_state(offer)
            and not workers.holds(self.key, exchange.owner)
        )

    async def _offer_elsewhere(self, exchange: Exchange) -> Offer | None:
        if worker := await self._workers.find(self.key, exchange.owner):
            lists = await self._workers.lists(
                self.key, worker, exchange, await self._isolation.credentials_of(exchange)
            )
            return self._offers.of(lists, self.offer) if lists else None
        return None

    def is_common(self, kind: str, exchange: Exchange, name: str | None = None) -> bool:
        """Tell whether the common lists do for this caller. Another worker is asked only for what they lack."""
        is_listed = name is not None and name in self.table(kind).entries
        if not self._isolation.has_common_lists(exchange, is_listed=is_listed):
            return False
        return is_listed or not self._may_be_elsewhere(exchange, self.offer)

    async def offer_for(self, exchange: Exchange, *, for_call: bool = False) -> Offer:
        """Return the lists of the caller's own connection if it has any, and else the common ones."""
        self._close_later_if_retired()
        sources = self._gateway.catalog.part_for(exchange.source).sources
        is_alone = sum(source.upstream is not None for source in sources) == 1
        wait = None if for_call or is_alone else self._gateway.limits.mount_wait
        try:
            return await self._isolation.offer_for(exchange, wait, for_call=for_call)
        except NotStarted as reason:
            raise unavailable(str(reason)) from None
        except Unavailable as error:
            raise self._failures.explain(error.cause, may_have_run=False) from None

    async def _raise_if_down(self) -> None:
        if (common := self._isolation.common) and common.failure:
            if common.fetching:  # The request has just started another attempt.
                await common.next_attempt(self._gateway.limits.mount_wait)
            if common.failure:
                raise self._failures.explain(common.failure, may_have_run=False)

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return this caller's entries. One who lacks the scopes causes no credential lookup and no child."""
        if not self.could_name(kind, name):
            return self.table(kind)
        return await (self._listed_for(kind, exchange) if name is None else self._table_with(kind, name, exchange))

    async def _listed_for(self, kind: str, exchange: Exchange) -> Table:
        """Return a caller's part of a listing. If that fails, a listing that would have nothing else says why."""
        if not self.admits(exchange):
            return Table()
        is_whole = self._gateway.catalog.part_for(exchange.source).is_alone(self)
        try:
            if is_whole:
                await self._raise_if_down()
            offer = await self.offer_for(exchange)
            if offer is self.offer and self.failure:
                raise self._failures.explain(self.failure, may_have_run=False)
            return self.served(offer, kind)
        except (ToolError, RpcError) as error:
            if is_whole and (isinstance(error, UpstreamFailure) or exchange.source is not None):
                raise
            if isinstance(error, KeyNeeded):  # Most users lack some key, so that is no news for the log.
                exchange.record.incomplete = True
            else:
                self.leave_out(exchange, without_link_secrets(str(error)))
            return self._tools_without_key(exchange) if kind == "tools" and isinstance(error, KeyNeeded) else Table()

    def _tools_without_key(self, exchange: Exchange) -> Table:
        """Return what is listed to a caller who has not entered their key."""
        if self._key_tools is None or self._key_tools[0] is not self.rules:
            self._key_tools = self.rules, Table([KeyTool(self.rules)])
        return self._key_tools[1]

    async def _table_with(self, kind: str, name: str, exchange: Exchange) -> Table:
        """Return the table in which to look for a name. If that fails, a name that must be this mount's tells why."""
        if kind == "resources":
            is_certain = self.claims(name) or exchange.source is not None
        else:
            is_certain = bool(self.rules.prefix) or exchange.source is not None
        try:
            if not self.admits(exchange):
                if not self.mount.hooks:
                    return self.table(kind)
                raise ToolError(f"{self.label} needs more scopes.")
            return self.served(await self.offer_for(exchange, for_call=is_certain or kind != "resources"), kind)
        except (ToolError, RpcError) as error:
            table = Table()
            if is_certain:
                table.entries[name] = self.refusing(kind, name, error)
            return table

    async def may_try(self, uri: str, exchange: Exchange) -> bool:
        """Tell whether trying a URI starts no child. A link in a result has come from one that is running."""
        if not self._isolation.would_start_child(exchange):
            return True
        return await self._workers.find(self.key, exchange.owner) is not None

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Also tell why a name is unknown if it may be this upstream's, and the upstream cannot be asked."""
        if kind != "resources" and self.admits(exchange):
            is_alone = self._gateway.catalog.part_for(exchange.source).is_alone(self)
            try:
                if self.mount.hooks and not self.rules.prefix:
                    await self.offer_for(exchange)
                elif self.failure and not self.offer.known and (self.rules.prefix or is_alone):
                    await self._raise_if_down()
                    return self.table(kind).entries.get(name)
            except (ToolError, RpcError) as error:
                return self.refusing(kind, name, error)
            if kind == "tools" and self.mount.hooks and name == self.rules.shown(OWN_NAME):
                return KeyTool(self.rules)
        return await super().unlisted(kind, name, exchange)

    async def relay(self, params: dict[str, Any], exchange: Exchange, offer: Offer) -> Result:
        """Send a request upstream. A lost connection is a `ToolError` that says whether the call may have run."""
        if meta := meta_for(exchange, offer, self._gateway.name):
            params["_meta"] = meta
        try:
            reply, patience = None, self._patience(exchange)
            if self._may_be_elsewhere(exchange, offer):
                credentials = await self._isolation.credentials_of(exchange)
                reply = await self._workers.send(self.key, params, exchange, credentials, patience)
            reply = reply or await self.send_here(params, exchange, self.contexts.open, patience)
            return fit_result(reply, exchange, self, offer)
        except RpcError as error:
            about_uri = error.code == errors.INVALID_PARAMS and isinstance(error.data, dict) and "uri" in error.data
            if exchange.method == "resources/read" and (about_uri or error.code == errors.RESOURCE_NOT_FOUND):
                raise resource_not_found(exchange.params.uri) from None
            raise RpcError(error.code, error.message, error.data) from None
        except TransportError as error:  # The result cannot be read.
            _log.warning("%s failed: %s", self.label, error)
            raise self._failures.explain(error, may_have_run=True) from None

    def _patience(self, exchange: Exchange) -> float:
        """Return how long the upstream's client has to wait, so that the tool's or the mount's `timeout` decides."""
        own = entry.settings if isinstance(entry := exchange.record.entry, Entry) else {}
        seconds: float | None = own.get("timeout", self.rules.shared.settings.get("timeout"))
        return seconds + 1 if seconds else 0

    async def send_here(
        self, params: dict[str, Any], exchange: Exchange, open_reporter: OpenReporter, patience: float
    ) -> bytes:
        """Send a request on this worker's connection for the caller, and return its result as JSON."""
        self._close_later_if_retired()
        # A model reads this error. That of any other request may go unseen.
        if exchange.method == "tools/call" and self._isolation.pool.has_to_tell(exchange.owner):
            await self._isolation.pool.tell_of_eviction(exchange.owner)
        connection = await self._isolation.connection_for(exchange)
        stateless, sent = connection.stateless, False
        call = self._begin(connection, exchange, open_reporter, stateless=stateless)
        try:
            if not stateless:
                await connection.prepare_session(call)
                if exchange.method == "completion/complete" and connection.version < "2025-06-18":
                    params = {name: value for name, value in params.items() if name != "context"}
            sent = True
            reply = await connection.client.relay(exchange.method, params, call, patience)
            if not self.health.is_up:
                self._failures.note_answer()
            return on_one_line(reply)
        except RpcError:
            raise
        except McpError as error:
            may_have_run = sent and getattr(error, "maybe_executed", False)
            if isinstance(error, errors.NoLongerStateless) and not may_have_run and not connection.stateless:
                # Now the caller gets their own session.
                return await self.send_here(params, exchange, open_reporter, patience)
            if connection.is_closed and connection is not self._isolation.common:  # That is no fault of the upstream.
                raise self._failures.explain_disconnection(may_have_run=may_have_run) from None
            self._failures.note_failed_call(error)
            raise self._failures.explain(error, may_have_run=may_have_run) from None
        finally:
            del connection.owner.calls[call]
            call.end()
            connection.used_at = time.monotonic()

    def _begin(
        self, connection: Connection, exchange: Exchange, open_reporter: OpenReporter, *, stateless: bool
    ) -> RelayedCall:
        """Enter a call among those of a connection."""
        owner, declared = connection.owner, exchange.capabilities
        if "roots" in declared and not self._gives_roots(exchange, stateless):
            declared = without_roots(declared)
        level = (exchange.session or exchange.live.meta).log_level if self.contexts.logs else None
        needs_stateless = exchange.user is not None and connection is self._isolation.common and not self._is_shared
        call = RelayedCall(exchange, declared, level, needs_stateless, open_reporter, owner)
        if exchange.method != "tools/call" and exchange.method.partition("/")[0] not in OWN_FAMILIES:
            call.mirrored_headers = mirrored_headers(exchange)
        if exchange.state.call:  # It may outlive its request, by whose task a later context would find the event loop.
            call.context()
        connection.offer_before_use = connection.offer_before_use or connection.offer
        owner.note(exchange, "roots" in declared)
        owner.calls[call] = None
        return call

    def _gives_roots(self, exchange: Exchange, stateless: bool) -> bool:
        """Tell whether the upstream may have this caller's roots.

        A child such as server-filesystem takes roots as the folders that it may open. Those of a caller from another
        machine must not decide that for this one.
        """
        if stateless or self._roots is False:
            return self._roots is not False
        return not self._is_shared and (self._roots or not self._is_child or exchange.request is None)

    async def subscribe(self, uri: str, exchange: Exchange, on_update: OnUpdate, offer: Offer) -> Callable[[], None]:
        """Subscribe on the caller's connection. Raises `RpcError` for a refusal, and `ToolError` for an outage."""
        try:
            stop = None
            if self._may_be_elsewhere(exchange, offer):
                credentials = await self._isolation.credentials_of(exchange)
                stop = await self._workers.subscribe(self.key, uri, exchange, credentials, on_update)
            return stop or await self.subscribe_here(uri, exchange, on_update)
        except NotStarted as reason:
            raise ToolError(str(reason)) from None

    async def subscribe_here(self, uri: str, exchange: Exchange, on_update: OnUpdate) -> Callable[[], None]:
        """Subscribe on this worker's connection for the caller."""
        self._close_later_if_retired()
        connection = await self._isolation.connection_for(exchange)
        connection.owner.note(exchange)
        try:
            return await connection.subscribe(uri, on_update)
        except RpcError as error:
            raise RpcError(errors.INVALID_PARAMS, f"{self.label} refused the subscription: {error.message}") from None
        except McpError as error:
            _log.warning("%s failed: %s", self.label, error)
            raise ToolError(f"{self.label} is unavailable, so nothing was subscribed to.") from None

    async def offer_here(self, exchange: Exchange) -> Offer | None:
        """Return the lists of the caller's session on this worker, if it is open."""
        return await self._isolation.own_offer(exchange)

    def take_credentials(self, exchange: Exchange, credentials: Credentials) -> None:
        """Use the credentials that another worker was given for this request."""
        if isinstance(self._isolation, CredentialPerUser):
            self._isolation.hooks.take(exchange, credentials)

    def checks(self, user_now: UserNow) -> list[Check]:
        """Return a check of each connection that is one user's."""
        review = functools.partial(review_connection, self, self._isolation, user_now)
        return [functools.partial(review, it) for it in self.connections if it.owner.sender]

    async def end_sessions(self, user: str | None) -> None:
        """Close the connections that are this user's own."""
        await self._isolation.end(user)

    async def retire(self) -> None:
        """Close each connection once its calls have ended."""
        self._retiring = spawn(self._close_when_unused(), contextvars.Context())
        await asyncio.wait([self._retiring])

    def _close_later_if_retired(self) -> None:
        """A request may have found this source just before it was taken out, and opens a connection only now."""
        if self._retiring and self._retiring.done():
            self._retiring = spawn(self._close_when_unused(), contextvars.Context())

    async def _close_when_unused(self) -> None:
        await asyncio.sleep(0.05)
        while not await self._isolation.close_idle():
            await asyncio.sleep(0.05)
        await self._isolation.pool.close()

    def leave(self, loop: Loop) -> None:
        """Give up the connections of that loop. The next request opens new ones."""
        self._isolation.leave(loop)

    async def close(self) -> None:
        """Close all connections at once."""
        await asyncio.gather(self._isolation.close(), *([] if self._retiring else [self.mount.upstream.close()]))
