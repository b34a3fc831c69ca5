"""What the user wants to hear of, and who gets each notification. This outlives any one connection."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec

from ...protocol import types
from ...protocol.exchange import DISCONNECTED, Relay, Watcher
from ..address import Credentials, Key
from ..call import Call
from ..callbacks import CallbackQueue
from ..options import ClientOptions
from ..transports.lenience import log_level
from .answers import Answers
from .shared import SharedHttp, SharedPages

ELICITATION_COMPLETE = "notifications/elicitation/complete"
_LISTS = {listing.changed: listing for listing in (types.TOOLS, types.RESOURCES, types.PROMPTS)}
_MERGE_PAST = 100  # When so many updates are waiting, those of one URI become one.


class ServerFacts(msgspec.Struct, frozen=True):
    """What the server said about itself in the session that was opened last."""

    version: str | None = None
    info: types.Implementation | None = None
    capabilities: dict[str, Any] = {}
    instructions: str | None = None


class Events:
    """Passes what a server says unasked to the user's callbacks and to watchers.

    With `threaded`, plain callbacks run in a thread, where they may use a blocking client. In a gateway, `owner` gets
    the logs and questions that belong to no known caller.
    """

    def __init__(
        self,
        options: ClientOptions,
        list_all: Callable[[types.Listing, Credentials], Awaitable[list[Any]]],
        threaded: bool,
        owner: Relay | None,
    ) -> None:
        self.options, self.answers, self.threaded = options, Answers(options, owner), threaded
        self.log_level: str | None = None
        self.subscriptions: dict[str, Credentials] = {}  # Each URI, and who asked for it.
        self.watchers: list[Watcher] = []
        self.secrets: frozenset[str] = frozenset()  # What a gateway knows to be credentials, whatever their names.
        self.shared_http: SharedHttp | None = None  # A gateway gives these two to all its connections to an upstream.
        self.shared_pages: SharedPages | None = None
        self.changes = 0  # A cached list is good only while this stays the same.
        self.list_pages: dict[types.Listing, list[msgspec.Raw]] = {}  # Kept only for a gateway.
        self.list_hints: dict[types.Listing, dict[str, Any]] = {}
        self.users_loop: asyncio.AbstractEventLoop | None = None  # Where callbacks that belong to no call run.
        self.interrupted = False  # A connection has ended, and none has taken its place yet.
        self.server = ServerFacts()
        self.owner_has_heard = False  # A gateway's owner has been given a log message.
        self._list_all = list_all
        self._in_callback = False
        self._queues: dict[str, CallbackQueue] = {}  # One for each kind, so that a flood of one drops no other.

    def _on_change(self, listing: types.Listing) -> Any:
        return self.options.get(f"on_{listing.capability}_changed")

    @property
    def lists_wanted(self) -> list[str]:
        """The lists whose changes somebody wants to hear of."""
        return [listing.capability for listing in _LISTS.values() if self.watchers or self._on_change(listing)]

    @property
    def has_list_callbacks(self) -> bool:
        """Whether the user waits for changes of a list."""
        return any(map(self._on_change, _LISTS.values()))

    @property
    def wants_stream(self) -> bool:
        """Whether a handshake-era session needs its standing stream."""
        asked = self.answers.roots is not None or any(map(self.options.get, ("on_log", "on_elicit", "on_sample")))
        return bool(asked or self.answers.owner or self.subscriptions or self.lists_wanted)

    def after_fork(self) -> None:
        """Forget the parent's loops, and the callbacks that were waiting there."""
        self._queues, self.users_loop, self._in_callback = {}, None, False

    def subscribed_by(self, key: Key) -> list[str]:
        """Return the URIs that one caller has subscribed to."""
        return [uri for uri, subscriber in list(self.subscriptions.items()) if subscriber.key == key]

    def _shared(self, kind: str) -> CallbackQueue:
        if (queue := self._queues.get(kind)) is None:
            limit = len(_LISTS) if kind == "lists" else self.options["max_backlog"]
            queue = self._queues[kind] = CallbackQueue(self.threaded and kind != "owner", limit)
        queue.users_loop = self.users_loop
        return queue

    def _queue_of(self, call: Call) -> CallbackQueue:
        if call.reports is None:
            call.reports = CallbackQueue(self.threaded, self.options["max_backlog"], call.context)
            call.reports.users_loop = call.users_loop
        return call.reports

    async def flush(self, call: Call) -> None:
        """Wait for the callbacks that a call has caused, and for the logs that the owner got before its reply."""
        for queue in (call.reports, self._queues.get("owner") if call.caller else None):
            if queue is not None:
                with call.paused():
                    await queue.caught_up()

    def progress(self, call: Call, progress: float, total: float | None, message: str | None, meta: Any = None) -> None:
        """Pass on a call's progress report."""
        call.heard()
        if call.caller and isinstance(meta, dict) and meta:
            self._queue_of(call).add(call.caller.progress, progress, total, message, meta)
        elif callback := call.caller.progress if call.caller else call.on_progress or self.options.get("on_progress"):
            self._queue_of(call).add(callback, progress, total, message)

    def logged(self, params: dict[str, Any], call: Call | None, before: Call | None, *, for_owner: bool) -> None:
        """Pass on a log message. `call` is the one that it belongs to, if that is known.

        Otherwise it runs in an empty context, but still before the call `before` returns.
        """
        log = msgspec.convert(params | {"level": log_level(params.get("level"))}, types.LogMessage)
        if log.level in types.SEVERITY:
            if call and call.caller:
                self._queue_of(call).add(_relay_log, call.caller, log, params.get("_meta"))
            elif for_owner and self.answers.owner:
                self.owner_has_heard = True
                self._shared("owner").add(_relay_log, self.answers.owner, log, params.get("_meta"))
        if on_log := self.options.get("on_log"):
            if waiting := call or before:
                self._queue_of(waiting).add(on_log, log, anonymous=call is None)
            else:
                self._shared("logs").add(on_log, log)

    def relayed(self, method: str, params: dict[str, Any], call: Call | None) -> bool:
        """Pass an extension's notification to the gateway's caller whose request it belongs to, if there is one."""
        if not (call and call.caller) or method in (*_LISTS, types.RESOURCE_UPDATED, ELICITATION_COMPLETE):
            return False
        call.heard()
        self._queue_of(call).add(call.caller.notify, method, params)
        return True

    def notified(self, method: str, params: dict[str, Any], listener: Credentials) -> None:
        """Pass on a notification that belongs to no call. It came on the session of `listener`."""
        if method in _LISTS:
            self.changes += 1
            self._tell_watchers(method, params)
            self._announce(_LISTS[method], listener)
        elif method == types.RESOURCE_UPDATED:
            uri = msgspec.convert(params["uri"], str)
            self._tell_watchers(method, params)
            if on_updated := self.options.get("on_resource_updated"):
                queue = self._shared("updates")
                is_long = len(queue) >= min(_MERGE_PAST, self.options["max_backlog"] // 2)
                queue.add(on_updated, uri, merge=uri if is_long else None)
        elif method == ELICITATION_COMPLETE or self.answers.owner:
            # A gateway passes on the notifications of extensions too.
            self._tell_watchers(method, params)

    def _tell_watchers(self, method: str, params: dict[str, Any]) -> None:
        for watcher in list(self.watchers):
            try:
                contextvars.Context().run(watcher, method, params)
            except Exception:
                logging.getLogger("aifei.mcp").exception("A watcher failed")

    def _announce(self, listing: types.Listing, listener: Credentials) -> None:
        if self._on_change(listing):
            self._shared("lists").add(self._call_on_change, listing, listener, merge=listing.method)

    async def _call_on_change(self, listing: types.Listing, listener: Credentials) -> None:
        callback = self._on_change(listing)
        self._in_callback = True
        try:
            listed = [await self._list_all(listing, listener)] if _takes_argument(callback) else []
            await self._queues["lists"].call(callback, *listed)
        finally:
            self._in_callback = False

    def disconnected(self) -> None:
        """Tell watchers that changes may be missed from now on."""
        self.changes += 1
        self._tell_watchers(DISCONNECTED, {})

    def reconnected(self, capabilities: dict[str, Any], listener: Credentials) -> None:
        """Report every list and subscription as changed, since anything may have happened while we could not hear."""
        self.changes += 1
        for listing in _LISTS.values():
            if listing.capability in capabilities:
                self._tell_watchers(listing.changed, {})
                if not self._in_callback:  # Otherwise a server that dies on being listed would be restarted for ever.
                    self._announce(listing, listener)
        self.maybe_updated(self.subscribed_by(listener.key), listener)

    def maybe_updated(self, uris: Iterable[str], listener: Credentials) -> None:
        """Report resources as updated, because an update may have been missed."""
        for uri in uris:
            self.notified(types.RESOURCE_UPDATED, {"uri": uri}, listener)


def _takes_argument(callback: Callable[..., Any]) -> bool:
    try:
        inspect.signature(callback).bind()
    except (TypeError, ValueError):
        return True
    return False


async def _relay_log(relay: Relay, log: types.LogMessage, meta: Any) -> None:
    more: dict[str, Any] = {"meta": meta} if isinstance(meta, dict) and meta else {}
    await relay.log(log.level, log.data, logger=log.logger, **more)
