"""A user's session with an upstream lives on one worker. The others send that worker the user's requests.

Only the request to the upstream travels. Rights, limits and the audit line stay with the worker that got the call.
"""

import asyncio
import contextlib
import hashlib
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec
from cachetools import LRUCache

from ....concurrency import current_user, settle, spawn
from ....functions import to_json
from ...protocol import messages, types
from ...protocol.errors import INTERNAL_ERROR, RpcError, ToolError
from ...protocol.reasons import CallError, Reason, reason_of
from ..calls.forwarding import ForwardedChannel, pack, unpack
from ..catalog.entry import NotStarted, OnUpdate
from ..context import Contexts
from ..core.budgets import Budgets
from ..core.exchange import CallState, Exchange
from ..core.lifecycle import Service
from ..core.session import Emit, Session
from ..limits import Limits
from ..state.cluster import Cluster
from .callers import OpenReporter, Reporter
from .credentials import Credentials
from .offer import Lists, Offer

FORMAT_VERSION = 1

_MOST_OWNED = 100_000
_RETRY = 0.1  # Seconds between two tries to reach a worker that holds a session, and is leaving or reconnecting.

_Fetch = Callable[[Exchange], Awaitable[bytes]]
Paced = Callable[[_Fetch], _Fetch]
"""Wraps what fetches an upstream's answer, so that the answer arrives only while there is room for it."""


class SessionHolder(Protocol):
    """What a mount does for another worker, whose user's session it holds."""

    def take_credentials(self, exchange: Exchange, credentials: Credentials) -> None:
        """Use the credentials that the other worker was given for this request."""

    async def send_here(
        self, params: dict[str, Any], exchange: Exchange, open_reporter: OpenReporter, patience: float
    ) -> bytes:
        """Send a request upstream, and return its result as JSON. Wait for it at least `patience` seconds."""

    async def subscribe_here(self, uri: str, exchange: Exchange, on_update: OnUpdate) -> Callable[[], None]:
        """Subscribe at the upstream, until the returned function is called."""

    async def offer_here(self, exchange: Exchange) -> Offer | None:
        """Return the lists of the caller's session, if it is open."""


class _Request(msgspec.Struct, array_like=True):
    """What the worker that holds a session has to know of a request."""

    key: str  # That of the mount.
    action: str
    ticket: int  # Names the call in the questions that come back.
    sender: Any  # The parameters, the HTTP request and the user, as `pack` gives them.
    method: str
    id: int | str | None
    session: tuple[str | None, str, bytes, str | None, int]
    credentials: dict[str, dict[str, str]]
    patience: float = 0  # Only the worker that got the call knows its tool's `timeout`.


async def _outcome_of(work: Awaitable[Any]) -> tuple[str, Any]:
    """Return what some work gives or raises, in a form that can travel between workers."""
    try:
        return "value", await work
    except RpcError as error:
        return "rpc", to_json((error.code, error.message, error.data))
    except ToolError as error:
        return reason_of(error).value, str(error)
    except NotStarted as error:
        return "not started", str(error)


def _value_in(outcome: Any) -> Any:
    """Undo `_outcome_of`."""
    kind, value = outcome
    if kind == "rpc":
        raise RpcError(*msgspec.json.decode(value))
    if kind == "not started":
        raise NotStarted(value)
    if kind != "value":
        raise CallError(value, Reason(kind))
    return value


class _ReporterElsewhere:
    """Passes a call's reports and questions to the worker that has its client."""

    cancelled = False

    def __init__(self, cluster: Cluster, worker: str, ticket: int, emit: Emit) -> None:
        self._cluster, self._worker, self._ticket, self._emit = cluster, worker, ticket, emit

    def open(self, exchange: Exchange) -> tuple[contextlib.AbstractContextManager[Any], Reporter]:
        return contextlib.nullcontext(), self

    async def report(self, kind: str, *values: Any) -> None:
        await self._emit(to_json((kind, values)))

    async def progress(
        self,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> None:
        await self.report("progress", progress, total, message, meta)

    async def log(
        self, level: types.LogLevel, data: Any, *, logger: str | None = None, meta: dict[str, Any] | None = None
    ) -> None:
        await self.report("log", level, data, logger, meta)

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        outcome = await self._cluster.ask(self._worker, "upstream-question", (self._ticket, method, to_json(params)))
        if outcome is None:
            raise RpcError(INTERNAL_ERROR, "The call has ended.")
        return msgspec.json.decode(_value_in(outcome), type=dict)


class Workers(Service):
    """Finds the worker that holds a user's session with a mount, and carries requests to it and from others.

    `holder_of` gives this worker's mount with a key. Each holder is on record for as long as its session could last.
    `has_own_calls` tells whether this worker's own clients have calls running.
    """

    def __init__(
        self,
        cluster: Cluster,
        contexts: Contexts,
        limits: Limits,
        budgets: Budgets,
        paced: Paced,
        holder_of: Callable[[str], SessionHolder | None],
        has_own_calls: Callable[[], bool],
    ) -> None:
        self.cluster, self._contexts, self._holder_of = cluster, contexts, holder_of
        self._limits, self._budgets, self._paced = limits, budgets, paced
        self._owned: LRUCache[tuple[str, str | None], tuple[int, float]] = LRUCache(_MOST_OWNED)
        self._tickets = itertools.count()
        self._calls: dict[int, Reporter] = {}  # Those of this worker that another is carrying out.
        self._has_own_calls = has_own_calls
        self._serving = 0
        self._draining = False
        cluster.topics["upstream"], cluster.topics["upstream-question"] = self._serve, self._put_question

    def holds(self, key: str, user: str | None) -> bool:
        """Tell whether this worker is sure to hold a user's session, with no look at the record."""
        term, renew_at = self._owned.get((key, user), (-1, 0.0))
        return self.cluster.leased(term) and time.monotonic() < renew_at

    async def find(self, key: str, user: str | None) -> str | None:
        """Return the other worker that holds a user's session, if one does. While Redis is away, none is known."""
        with contextlib.suppress(RpcError):
            if self.cluster.shared and not self.holds(key, user):
                worker = await self._on_record(_record(key, user))
                return worker if worker and worker != self.cluster.id and await self.cluster.alive(worker) else None
        return None

    async def renew(self, key: str, user: str | None) -> None:
        """Stay on record as the holder of a session that lasts without calls, as one with a subscription does."""
        if (key, user) in self._owned and not self._draining and not self.holds(key, user):
            await self._claim(key, user)

    async def _on_record(self, record: str) -> str | None:
        worker = await self.cluster.backend.read_field(record, "worker")
        return worker.decode() if worker else None

    async def _claim(self, key: str, user: str | None) -> str | None:
        """Return the other worker that holds a user's session, or else None after becoming its holder."""
        cluster, record = self.cluster, _record(key, user)
        fields = {"worker": cluster.id.encode()}
        try:
            await cluster.join()
            term, place = cluster.term, record
            # Of the workers that find the holder dead, the one that creates a record in that holder's name follows it.
            while not await cluster.backend.create(place, fields, self._ttl if place == record else 60):
                if (worker := await self._on_record(place)) == cluster.id:
                    break
                if worker and await cluster.alive(worker):
                    return worker
                place = f"{place}:{worker}" if worker else place
            await cluster.backend.write(record, fields, self._ttl)
        except RpcError as error:
            if (key, user) not in self._owned:  # Otherwise it goes on, since nobody can take its place without Redis.
                raise NotStarted(error.message) from None
            return None
        self._owned[key, user] = term, time.monotonic() + self._ttl / 4
        return None

    @property
    def _ttl(self) -> float:
        return 2 * self._limits.upstream_idle + 60

    async def _ask_holder(
        self,
        key: str,
        action: str,
        data: bytes,
        exchange: Exchange,
        credentials: Credentials,
        on_report: Emit,
        ticket: int = 0,
        patience: float = 0,
    ) -> Any:
        """Return the outcome that the session's holder gives, or None if this worker is the holder."""
        while not self.holds(key, exchange.owner) and (worker := await self._claim(key, exchange.owner)):
            self._owned.pop((key, exchange.owner), None)
            request = self._request(key, action, data, exchange, credentials, ticket, patience)
            try:
                if outcome := await self.cluster.ask(worker, "upstream", request, on_report):
                    return outcome
            except RpcError as error:
                raise ToolError(f"{error.message} The call may have run.") from None
            await asyncio.sleep(_RETRY)  # It did not take the request. Either it comes back, or its lease ends.
        return None

    def _request(
        self,
        key: str,
        action: str,
        data: bytes,
        exchange: Exchange,
        credentials: Credentials,
        ticket: int,
        patience: float = 0,
    ) -> tuple[str, _Request]:
        session, level = exchange.session, (exchange.session or exchange.live.meta).log_level
        id, changes = (session.id, session.roots_changes) if session else (None, 0)
        client = id, exchange.version, to_json(exchange.capabilities), level, changes
        texts = {name: values for name, values in credentials.items() if name != "auth"}  # An object cannot travel.
        sender = pack(data, exchange.request, exchange.user)
        request = _Request(key, action, ticket, sender, exchange.method, exchange.id, client, texts, patience)
        return self.cluster.id, request

    async def send(
        self, key: str, params: dict[str, Any], exchange: Exchange, credentials: Credentials, patience: float
    ) -> bytes | None:
        """Have the session's holder send a request, and return the result. Return None if this worker is the holder."""
        if self.holds(key, exchange.owner):
            return None
        back, ctx = self._contexts.open(exchange)

        async def on_report(data: bytes) -> None:
            kind, values = msgspec.json.decode(data)
            if kind == "progress":
                await ctx.progress(*values)
            elif kind == "log":
                await ctx.log(values[0], values[1], logger=values[2], meta=values[3])
            else:
                await exchange.live.channel.emit(values[0].encode())

        self._calls[ticket := next(self._tickets)] = ctx
        try:
            with back:
                outcome = await self._ask_holder(
                    key, "send", to_json(params), exchange, credentials, on_report, ticket, patience
                )
        finally:
            del self._calls[ticket]
        result: bytes | None = outcome and _value_in(outcome)
        return result

    async def subscribe(
        self, key: str, uri: str, exchange: Exchange, credentials: Credentials, on_update: OnUpdate
    ) -> Callable[[], None] | None:
        """Have the session's holder subscribe, and return what ends that. Return None if this worker is the holder."""
        begun: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        async def on_report(data: bytes) -> None:
            if update := msgspec.json.decode(data)[1]:
                on_update(update[0])
            settle(begun, True)

        async def follow() -> None:
            try:
                if outcome := await self._ask_holder(key, "subscribe", to_json(uri), exchange, credentials, on_report):
                    _value_in(outcome)
                settle(begun, False)
            except (RpcError, ToolError, NotStarted) as error:
                settle(begun, error=error)
            if not begun.cancelled() and not begun.exception() and begun.result():
                on_update(None)

        def stop() -> None:
            following.cancel()

        following = spawn(follow())
        try:
            return stop if await begun else None
        except asyncio.CancelledError:
            stop()
            raise

    async def lists(self, key: str, worker: str, exchange: Exchange, credentials: Credentials) -> Lists | None:
        """Return the lists of a user's session on another worker, if that is open and can be reached."""
        with contextlib.suppress(RpcError, ToolError, NotStarted):
            outcome = await self.cluster.ask(
                worker, "upstream", self._request(key, "list", b"", exchange, credentials, 0)
            )
            if data := outcome and _value_in(outcome):
                return msgspec.json.decode(data, type=Lists)
        return None

    async def _put_question(self, payload: Any, emit: Emit) -> Any:
        ticket, method, params = payload

        async def ask(ctx: Reporter) -> bytes:
            return to_json(await ctx.ask(method, msgspec.json.decode(params)))

        return await _outcome_of(ask(self._calls[ticket])) if ticket in self._calls else None

    async def _serve(self, payload: Any, emit: Emit) -> Any:
        """Carry out another worker's request. None says that it was not taken."""
        request = msgspec.convert(payload[1], _Request)
        # A worker that has to stay for its own calls goes on serving, or two that close would wait for each other.
        if self._draining and not self._has_own_calls():
            return None
        if (holder := self._holder_of(request.key)) is None:
            return "busy", "The workers do not have the same upstreams yet. Try again shortly."
        reporter = _ReporterElsewhere(self.cluster, payload[0], request.ticket, emit)
        data, exchange = _exchange_in(request, lambda message: reporter.report("message", message.decode()))
        current_user.set(self._budgets.account(exchange.owner))
        holder.take_credentials(exchange, request.credentials)
        if request.action == "subscribe":
            return await _outcome_of(self._serve_subscription(holder, msgspec.json.decode(data), exchange, reporter))
        if request.action == "list":
            return await _outcome_of(_encoded_lists(holder, exchange))
        self._serving += 1
        try:
            with contextlib.suppress(NotStarted):  # This keeps the record for as long as any worker uses the session.
                if not self.holds(request.key, exchange.owner) and await self._claim(request.key, exchange.owner):
                    return None
            params: dict[str, Any] = messages.members(data)
            plain = {name: msgspec.json.decode(params[name]) for name in ("name", "uri", "_meta") if name in params}
            send = self._paced(lambda it: holder.send_here(params | plain, it, reporter.open, request.patience))
            return await _outcome_of(send(exchange))
        finally:
            self._serving -= 1

    async def _serve_subscription(
        self, holder: SessionHolder, uri: str, exchange: Exchange, reporter: _ReporterElsewhere
    ) -> None:
        updates: dict[str, dict[str, Any] | None] = {}  # The latest for each URI, so that a flood is bounded.
        changed = asyncio.Event()

        def on_update(params: dict[str, Any] | None) -> None:
            updates[params["uri"] if params else ""] = params
            changed.set()

        stop = await holder.subscribe_here(uri, exchange, on_update)
        try:
            await reporter.report("begun")
            while "" not in updates:
                await changed.wait()
                changed.clear()
                while updates and "" not in updates:
                    await reporter.report("update", updates.pop(next(iter(updates))))
        finally:
            stop()

    def drain(self) -> None:
        """Take no further request of another worker's, once this one's own calls have ended."""
        self._draining = True

    def busy(self) -> bool:
        """Tell whether a call of another worker's is still running."""
        return bool(self._serving)

    def reopen(self) -> None:
        """Take requests again."""
        self._draining = False


def _record(key: str, user: str | None) -> str:
    return f"holder:{FORMAT_VERSION}:{key}:{hashlib.sha256(to_json(user)).hexdigest()[:32]}"


async def _encoded_lists(holder: SessionHolder, exchange: Exchange) -> bytes | None:
    offer = await holder.offer_here(exchange)
    return to_json(offer.lists) if offer else None


def _exchange_in(request: _Request, emit: Emit) -> tuple[bytes, Exchange]:
    """Return a request's data, and an exchange that stands for its caller. In either era it has a session."""
    data, http_request, user = unpack(request.sender)
    id, version, capabilities, log_level, roots_changes = request.session
    session = Session(id, version)
    session.capabilities, session.roots_changes = msgspec.json.decode(capabilities), roots_changes
    session.log_level = log_level or "emergency"
    channel = ForwardedChannel(emit, session)
    state = CallState(request.id, request.method, channel, user, http_request, asyncio.current_task())
    return data, Exchange.on_behalf_of(state)
