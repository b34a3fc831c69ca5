"""One connection to an upstream, with the lists that it was given and the subscriptions that it holds."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable
from typing import Any

from ....concurrency import backoff, spawn
from ...protocol import messages, types
from ...protocol.errors import McpError, RpcError
from ...protocol.exchange import DISCONNECTED, Upstream
from ...protocol.versions import FIRST_STATELESS
from ..catalog.entry import Heard
from .callers import ELICITATION_COMPLETE, Owner
from .offer import Offer

SKILLS_EXTENSION = "io.modelcontextprotocol/skills"

_log = logging.getLogger("aifei.mcp")
_FRESH = 30.0  # Seconds after which lists are fetched again, because not every server announces its changes.
_PAUSE = 0.5  # A server that dies at each start is not started more often than this.
_MAKE_STALE = {DISCONNECTED, *(listing.changed for listing in types.LISTINGS)}


class Connection:
    """A client of an upstream that belongs to one user, or to all.

    It fetches the lists into `offer` once `wake` is called, or once the upstream says that they have changed. After
    each attempt it calls `on_fetched` with the kinds that have changed, in their content or in being available.
    """

    def __init__(
        self, client: Upstream, owner: Owner, offer: Offer, label: str, on_fetched: Callable[[set[str]], None]
    ) -> None:
        self.client, self.owner, self.offer = client, owner, offer
        owner.client = client
        self.loop = asyncio.get_running_loop()
        self.failure: Exception | None = None  # Why the latest fetch failed.
        self.tried = False
        self.opened_at = self.used_at = time.monotonic()
        self.waiting = 0  # Requests that need it, besides the calls in `owner`.
        self.subscribers: dict[str, list[Heard]] = {}
        self._label, self._on_fetched = label, on_fetched
        self._fetcher: asyncio.Task[None] | None = None
        self._fetched_at: float | None = 0.0
        self._stale, self._attempt = asyncio.Event(), asyncio.Event()
        self._subscribing = asyncio.Lock()
        self._subscribed: set[str] = set()
        self._log_level: str | None = None
        self._closed = False
        client.pin()
        self._unwatch = client.watch(self._hear)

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

    def wake(self) -> bool:
        """Start to fetch the lists, or fetch them again if they are old or failed. Tell whether a fetch begins."""
        if self._closed:
            return False
        if not self.following:
            self._fetcher = spawn(self._keep_fresh(), contextvars.Context())
            self._fetcher.add_done_callback(lambda _: self._end_attempt())
        elif self._fetched_at is not None and time.monotonic() - self._fetched_at > (
            _PAUSE if self.failure else _FRESH
        ):
            self._stale.set()
        else:
            return False
        self._fetched_at = None
        return True

    async def next_attempt(self) -> None:
        """Wait until the fetch that is under way has succeeded or failed."""
        self.waiting += 1
        try:
            if self.following:
                await self._attempt.wait()
        finally:
            self.waiting -= 1

    def _end_attempt(self) -> None:
        self.tried, self._fetched_at = True, time.monotonic()
        self._attempt.set()
        self._attempt = asyncio.Event()

    def _hear(self, method: str, params: dict[str, Any]) -> None:
        if method == types.RESOURCE_UPDATED:
            self._tell_subscribers(params)
        elif method == ELICITATION_COMPLETE:
            self.owner.tell_completed(params)
        elif method not in _MAKE_STALE:
            self.owner.on_other(method, params)
        else:
            if method == DISCONNECTED:
                self._log_level = None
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
                for heard in list(listeners):
                    heard(update)

    async def _keep_fresh(self) -> None:
        failures = 0
        while True:
            self._stale.clear()
            self._fetched_at, was_down = None, self.failure is not None
            try:
                kinds, whole = await self._fetch(quiet=bool(failures))
                self.failure, failures = None, 0 if whole else failures + 1
            except Exception as error:
                _log.log(logging.DEBUG if was_down else logging.WARNING, "%s is unavailable: %s", self._label, error)
                kinds, self.failure, failures = set(), error, failures + 1
            if was_down != (self.failure is not None):
                kinds |= {listing.capability for listing, items in self.offer.items.items() if items}
            self._on_fetched(kinds)
            self._end_attempt()
            await asyncio.sleep(_PAUSE if self.failure else 0.01)
            if self.failure and not self.fetching:  # The failure itself has marked the lists as stale.
                self._stale.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), backoff(failures, _PAUSE, _FRESH) if failures else None)

    async def _fetch(self, *, quiet: bool) -> tuple[set[str], bool]:
        """Fetch all lists. Return the kinds that have changed, and whether no list failed. One that fails stays."""
        client, offer, whole = self.client, self.offer, True
        items: dict[types.Listing, list[Any]] = {}
        pages: dict[types.Listing, list[Any]] = {}

        async def fetch(listing: types.Listing) -> list[Any] | None:
            nonlocal whole
            try:
                listed = await client.list_all(listing)
            except RpcError as error:
                if listing is types.TOOLS:
                    raise
                level, whole = logging.DEBUG if quiet else logging.WARNING, False
                _log.log(level, "%s failed %s: %s", self._label, listing.method, error)
                return None
            offer.hints[listing] = client.list_hints(listing)
            if (taken := client.take_pages(listing)) is not None and listing in types.LISTINGS:
                pages[listing] = taken
            return listed

        for listing in types.LISTINGS:
            if (listed := await fetch(listing)) is not None:
                items[listing] = listed
        declared = client.server_capabilities
        offer.info, offer.instructions = client.server_info, client.instructions
        offer.readable = "resources" in declared
        offer.extensions = extensions if isinstance(extensions := declared.get("extensions"), dict) else {}
        offer.experimental = more if isinstance(more := declared.get("experimental"), dict) else {}
        if SKILLS_EXTENSION in offer.extensions:
            from ...protocol.skills import SKILLS

            offer.skills = offer.skills if (listed := await fetch(SKILLS)) is None else listed
        return offer.update(items, pages), whole

    def wants_more_logs(self, level: str | None) -> bool:
        """Tell whether a session at the upstream has yet to be asked for messages of this level."""
        asked = self._log_level
        return level is not None and (asked is None or types.SEVERITY[level] < types.SEVERITY[asked])

    async def ask_for_logs(self, level: Any) -> None:
        """Lower the session's log level. Each caller's own level is applied at the gateway."""
        await self.client.connect()
        if "logging" in self.client.server_capabilities and not self.stateless:
            with contextlib.suppress(RpcError):
                await self.client.set_log_level(level)
        self._log_level = level

    async def subscribe(self, uri: str, heard: Heard) -> Callable[[], None]:
        """Have `heard` called for each update, until the returned function is called. Raises `McpError`."""

        def stop() -> None:
            if heard in (listeners := self.subscribers.get(uri, [])):
                listeners.remove(heard)
                if not listeners:
                    del self.subscribers[uri]
                    self.used_at = time.monotonic()
                    spawn(self._unsubscribe(uri), contextvars.Context())

        self.subscribers.setdefault(uri, []).append(heard)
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

    async def close(self) -> None:
        """End the connection and its calls. Its subscribers are told that they have to subscribe again."""
        self._closed = True
        self._unwatch()
        if self._fetcher:
            self._fetcher.cancel()
        lost, self.subscribers = self.subscribers, {}
        for listeners in lost.values():
            for heard in listeners:
                heard(None)
        await self.client.close()
