"""One connection to an upstream, with the lists that it was given and the subscriptions that it holds."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from ....concurrency import backoff, call_on, spawn
from ...protocol import messages, types
from ...protocol.errors import McpError, RpcError
from ...protocol.exchange import DISCONNECTED, Upstream
from ...protocol.versions import FIRST_STATELESS
from ..catalog.entry import OnUpdate
from ..core.lifecycle import Loop
from ..lock.changes import compare
from ..lock.holding import log_changes
from .callers import ELICITATION_COMPLETE, GivenRoots, OpenReporter, Owner, RelayedCall
from .credentials import Credentials
from .offer import FIELDS, Lists, Offer, Offers, definitions_in, unknown_fields_in

SKILLS_EXTENSION = "io.modelcontextprotocol/skills"

_log = logging.getLogger("aifei.mcp")
_outages = logging.getLogger("aifei.mcp.outages")
_FRESH = 30.0  # Seconds after which lists are fetched again, because not every server announces its changes.
_PAUSE = 0.5  # A server that dies at each start is not started more often than this.
_MAKE_STALE = {DISCONNECTED, *(listing.changed for listing in types.LISTINGS)}
_ROOTS_WAIT = 1.0  # Seconds that an upstream gets to ask for roots, and to be answered.
_ROOTS_GRACE = 0.2  # Seconds that it gets to take up new ones. The protocol has no way to say that it has.


class UpstreamSettings(Struct):
    """What all connections to one upstream share. `label` gives the words for it in errors and logs."""

    upstream: Upstream
    name: Callable[[], str]
    label: Callable[[], str]
    open_reporter: OpenReporter
    passes: Callable[[str], bool]
    redacted: Callable[[dict[str, Any]], dict[str, Any]]
    declares_roots: bool
    offers: Offers


class Connection:
    """A client of an upstream that belongs to one user, or to all.

    It fetches the lists once `wake` is called, or once the upstream says that they have changed. Until then `offer` is
    the one that it was given. After each attempt it calls `on_fetched` with itself, and with the kinds that have
    changed, in their content or in being available. It does not connect before the tasks in `after` have ended.
    """

    def __init__(
        self,
        endpoint: UpstreamSettings,
        offer: Offer,
        on_fetched: Callable[["Connection", set[str]], None],
        user: str | None = None,
        credentials: Credentials | None = None,
        after: Collection[asyncio.Task[None]] = (),
    ) -> None:
        self.offer, self.user, self.credentials = offer, user, credentials or {}
        self.owner = Owner(
            endpoint.open_reporter,
            lambda: self.version,
            endpoint.passes,
            endpoint.redacted,
            declares_roots=endpoint.declares_roots,
        )
        self.client = endpoint.upstream.sibling(self.owner, self._hear, endpoint.name(), **self.credentials)
        self.hints: dict[types.Listing, dict[str, Any]] = {}
        self.failure: Exception | None = None  # Why the latest fetch failed.
        self.tried = False
        self.offer_before_use: Offer | None = None  # It is set by the first call or subscription.
        self.opened_at = self.used_at = time.monotonic()
        self.waiting = 0  # Requests that need it, besides the calls in `owner`.
        self.subscribers: dict[str, list[OnUpdate]] = {}
        self.after = after
        self._endpoint, self._on_fetched = endpoint, on_fetched
        self._fetcher: asyncio.Task[None] | None = None
        self._fetched_at: float | None = 0.0
        self._stale, self._attempt = asyncio.Event(), asyncio.Event()
        self._subscribing, self._giving_roots = asyncio.Lock(), asyncio.Lock()
        self._subscribed: set[str] = set()
        self._log_level: str | None = None
        self._has_roots_of: tuple[Any, ...] | None = None
        self._settled_roots: dict[str, Any] | None = None
        self._closed = False

    @property
    def used(self) -> bool:
        """Whether it has carried a call or a subscription, so that the upstream may hold a caller's state."""
        return self.offer_before_use is not None

    @property
    def version(self) -> str:
        """The upstream's revision, or "" before it has answered."""
        return self.client.protocol_version or ""

    @property
    def busy(self) -> bool:
        """Whether a request is using it."""
        return bool(self.owner.calls or self.waiting)

    @property
    def stateless(self) -> bool:
        """Whether the upstream is known to keep no session."""
        return (self.client.protocol_version or "") >= FIRST_STATELESS

    @property
    def following(self) -> bool:
        """Whether it is keeping its lists fresh."""
        return self._fetcher is not None and not self._fetcher.done()

    @property
    def fetching(self) -> bool:
        """Whether a fetch is under way, or is about to begin."""
        return self._fetched_at is None

    def wake(self, max_age: float = _FRESH) -> bool:
        """Start to fetch the lists, or fetch them again if they are old or failed. Tell whether a fetch begins."""
        if self._closed:
            return False
        if not self.following:
            self._fetcher = spawn(self._keep_fresh(), contextvars.Context())
            self._fetcher.add_done_callback(lambda _: self._end_attempt())
        elif self._fetched_at is not None and time.monotonic() - self._fetched_at > (
            _PAUSE if self.failure else max_age
        ):
            self._stale.set()
        else:
            return False
        self._fetched_at = None
        return True

    async def next_attempt(self, seconds: float | None = None) -> None:
        """Wait until the fetch that is under way has succeeded or failed, but at most so many seconds."""
        self.waiting += 1
        try:
            if self.following:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._attempt.wait()
        finally:
            self.waiting -= 1

    def _end_attempt(self) -> None:
        self.tried, self._fetched_at = True, time.monotonic()
        self._attempt.set()
        self._attempt = asyncio.Event()

    def _hear(self, method: str, params: dict[str, Any]) -> None:
        if self._closed:
            return
        if method == types.RESOURCE_UPDATED:
            self._tell_subscribers(params)
        elif method == ELICITATION_COMPLETE:
            self.owner.tell_completed(params)
        elif method not in _MAKE_STALE:
            self.owner.tell(method, params)
        else:
            if method == DISCONNECTED:
                self._log_level = self._has_roots_of = self._settled_roots = None
                self.owner.roots = GivenRoots()
            if self.following:
                self._stale.set()
            elif method != DISCONNECTED:
                self.wake()

    def _tell_subscribers(self, params: dict[str, Any]) -> None:
        uri, meta = params["uri"], params.get("_meta")
        update: dict[str, Any] = {"uri": uri}
        if isinstance(meta, dict) and (meta := {k: v for k, v in meta.items() if k != messages.SUBSCRIPTION_KEY}):
            update["_meta"] = meta
        # An update may name a part of the resource that was subscribed to.
        for subscribed, listeners in list(self.subscribers.items()):
            if uri == subscribed or (uri.startswith(subscribed) and uri[len(subscribed.rstrip("/"))] in "/#?"):
                for on_update in list(listeners):
                    on_update(update)

    async def _keep_fresh(self) -> None:
        failures = 0
        await self.wait_for_room()
        while True:
            self._stale.clear()
            self._fetched_at, was_down = None, self.failure is not None
            try:
                lists, whole = await self._fetch(quiet=bool(failures))
                before, self.offer = self.offer, self._endpoint.offers.of(lists, self.offer)
                kinds = self.offer.differences_from(before)
                self._log_changes(before)
                self.failure, failures = None, 0 if whole else failures + 1
            except Exception as error:
                level = logging.DEBUG if was_down else logging.WARNING
                _outages.log(level, "%s is unavailable: %s", self._endpoint.label(), error)
                kinds, self.failure, failures = set(), error, failures + 1
            if was_down != (self.failure is not None):
                kinds |= self.offer.kinds
            self._on_fetched(self, kinds)
            self._end_attempt()
            await asyncio.sleep(_PAUSE if self.failure else 0.01)
            if self.failure and not self.fetching:  # The failure itself has marked the lists as stale.
                self._stale.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), backoff(failures, _PAUSE, _FRESH) if failures else None)

    def _log_changes(self, before: Offer) -> None:
        """Log how the upstream has changed since this connection's last fetch. A lock does its own logging."""
        if self.tried and before.known and before is not self.offer and not self._endpoint.offers.restrict:
            changes = compare(definitions_in(before.live), definitions_in(self.offer.live))
            log_changes(self._endpoint.name(), changes, locked=False)

    async def _fetch(self, *, quiet: bool) -> tuple[Lists, bool]:
        """Fetch all lists, and tell whether none has failed. One that fails stays as it was."""
        client, before, whole = self.client, self.offer.live if self.tried else Lists(), True
        found: dict[str, Any] = {}
        unknown = dict(before.unknown_fields)

        async def fetch(listing: types.Listing) -> None:
            nonlocal whole
            try:
                listed = await client.list_all(listing)
            except RpcError as error:
                if listing is types.TOOLS:
                    raise
                level, whole = logging.DEBUG if quiet else logging.WARNING, False
                _log.log(level, "%s failed %s: %s", self._endpoint.label(), listing.method, error)
                found[FIELDS[listing.key]] = before.items(listing)
                return
            found[FIELDS[listing.key]], self.hints[listing] = listed.items, listed.hints
            if listed.pages is not None and listing in types.LISTINGS:
                unknown[listing.key] = unknown_fields_in(listing, listed.pages)

        for listing in types.LISTINGS:
            await fetch(listing)
        declared = client.server_capabilities
        for name in ("extensions", "experimental"):
            found[name] = declared[name] if isinstance(declared.get(name), dict) else {}
        if SKILLS_EXTENSION in found["extensions"]:
            from ...protocol.skills import SKILLS

            await fetch(SKILLS)
        found |= {"info": client.server_info, "instructions": client.instructions, "unknown_fields": unknown}
        return Lists(**found, readable="resources" in declared, stateless=self.stateless), whole

    async def wait_for_room(self) -> None:
        """Wait until the connections that were closed to make room for this one have ended."""
        if self.after:
            self.waiting += 1
            try:
                await asyncio.wait(self.after)
            finally:
                self.waiting -= 1
            self.after = ()

    async def prepare_session(self, call: RelayedCall) -> None:
        """Tell a session what it has to know ahead of a call: the log level and the roots. Raises `McpError`."""
        level, asked = call.log_level, self._log_level
        if level is not None and (asked is None or types.SEVERITY[level] < types.SEVERITY[asked]):
            await self._ask_for_logs(level)
        if call.gives_roots and self._has_roots_of != call.whose_roots:
            async with self._giving_roots:
                await self._give_roots(call.whose_roots)

    async def _ask_for_logs(self, level: Any) -> None:
        """Lower the session's log level. Each caller's own level is applied at the gateway."""
        await self.client.connect()
        if "logging" in self.client.server_capabilities and not self.stateless:
            with contextlib.suppress(RpcError):
                await self.client.set_log_level(level)
        self._log_level = level

    async def _give_roots(self, whose: tuple[Any, ...]) -> None:
        """Have an upstream that keeps roots take up a caller's, before it gets that caller's call."""
        await self.client.connect()
        if self.stateless or self._has_roots_of == whose:
            return
        roots = self.owner.roots
        with contextlib.suppress(TimeoutError, RpcError):
            async with asyncio.timeout(_ROOTS_WAIT):
                if not roots.were_asked_for:
                    await self.client.ping()  # A server that wants roots asks right after the handshake.
                if roots.were_asked_for:
                    if roots.whose != whose:
                        roots.answered.clear()
                        await self.client.notify("notifications/roots/list_changed")
                    await roots.answered.wait()
                    await self.client.ping()  # The upstream reads the answer before it reads this.
        if roots.answer != self._settled_roots:
            await asyncio.sleep(_ROOTS_GRACE)
        self._has_roots_of, self._settled_roots = whose, roots.answer

    async def subscribe(self, uri: str, on_update: OnUpdate) -> Callable[[], None]:
        """Have `on_update` called for each update, until the returned function is called. Raises `McpError`."""

        def stop() -> None:
            if on_update in (listeners := self.subscribers.get(uri, [])):
                listeners.remove(on_update)
                if not listeners:
                    del self.subscribers[uri]
                    self.used_at = time.monotonic()
                    spawn(self._unsubscribe(uri), contextvars.Context())

        self.offer_before_use = self.offer_before_use or self.offer
        self.subscribers.setdefault(uri, []).append(on_update)
        self.waiting += 1
        try:
            async with self._subscribing:
                if uri not in self._subscribed:
                    await self.client.subscribe(uri)
                    self._subscribed.add(uri)
        except BaseException:
            stop()
            raise
        finally:
            self.waiting -= 1
        return stop

    async def _unsubscribe(self, uri: str) -> None:
        async with self._subscribing:
            if uri in self._subscribed and uri not in self.subscribers and not self._closed:
                self._subscribed.discard(uri)
                with contextlib.suppress(McpError):
                    await self.client.unsubscribe(uri)

    @property
    def is_closed(self) -> bool:
        """Whether the gateway itself has closed it."""
        return self._closed

    def close_on(self, loop: Loop) -> None:
        """Close it on a loop that the server has left, if that loop ever runs again."""
        self._closed, self.subscribers = True, {}
        call_on(loop, lambda: spawn(self.close()))

    async def close(self) -> None:
        """End the connection and its calls. Its subscribers are told that they have to subscribe again."""
        self._closed = True
        if self._fetcher:
            self._fetcher.cancel()
        lost, self.subscribers = self.subscribers, {}
        for listeners in lost.values():
            for on_update in listeners:
                on_update(None)
        await self.client.close()
