"""Sessions of the handshake era. The backend holds the record; each worker keeps a copy that the others update."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ....concurrency import call_on, spawn
from ...protocol import messages
from ...protocol.errors import RpcError
from ...protocol.types import Implementation
from ..core.budgets import Budgets, EvictionOrder
from ..core.exchange import Exchange
from ..core.lifecycle import Service
from ..core.session import Emit, Session
from ..limits import Limits
from .cluster import Cluster, token

_log = logging.getLogger("aifei.mcp")
_SUBSCRIBED = "uri:"  # The record has a field with this prefix for each subscription.
_ANSWER_LIFE = 10  # The seconds for which a client's answer waits for the worker that asked.
_ONE_SESSION = 2048  # A session whose handshake has more bytes counts as several.


def weight_of(uris: Iterable[str]) -> int:
    """Return the bytes that subscriptions count as, with the tables that hold them."""
    return sum(len(uri) + 256 for uri in uris)


class _Opening(msgspec.Struct):
    """The field of a session's record that holds what was agreed in the handshake."""

    version: str
    owner: str | None
    client_info: Implementation | None
    capabilities: dict[str, Any]


def _apply_fields(session: Session, fields: Mapping[str, bytes | None]) -> None:
    """Make a session agree with these fields of its record."""
    for name, value in fields.items():
        if name.startswith(_SUBSCRIBED):
            change = session.subscriptions.discard if value is None else session.subscriptions.add
            change(name.removeprefix(_SUBSCRIBED))
        elif name == "level" and value:
            session.log_level = value.decode()
        elif name == "opening" and value:
            opening = msgspec.json.decode(value, type=_Opening)
            session.version, session.owner, session.client_info, session.capabilities = msgspec.structs.astuple(opening)


class Sessions(Service):
    """The sessions of streamable HTTP that this worker knows."""

    def __init__(self, cluster: Cluster, limits: Limits, budgets: Budgets) -> None:
        self.known: dict[str, Session] = {}
        self.enabled = True  # False on workers that share nothing, where a next request may reach another one.
        self._cluster, self._budgets = cluster, budgets
        self._unused = EvictionOrder()
        self._loading: dict[str, asyncio.Task[RpcError | None]] = {}
        self._sweeper: asyncio.Task[None] | None = None
        self.use_idle_time(limits.session_idle)
        cluster.topics["session"] = self._hear
        cluster.on_lost.append(self._distrust)
        cluster.on_joined.append(lambda: spawn(self._catch_up()))

    def use_idle_time(self, seconds: float) -> None:
        """End sessions, also those that are open now, when their clients have been gone for so long."""
        self._left_after = min(seconds / 2, 10)  # A session that is idle for this long may make room.
        # Renewing the record on every request would put the backend on the hot path.
        self._renew_after = seconds / 4
        self._ttl = seconds + self._renew_after
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = spawn(self._sweep(list(self.known)), contextvars.Context())

    def remembers(self, exchange: Exchange) -> bool:
        """Tell whether this client's next request will find what this one leaves behind."""
        return exchange.channel.persistent or self.enabled or (self._cluster.shared and exchange.session is None)

    async def store(self, session: Session) -> None:
        """Give a new session its id and its record. Raises `RpcError` if there is no room for it."""
        await self._cluster.join()
        opening = _Opening(session.version, session.owner, session.client_info, session.capabilities)
        fields = {"opening": msgspec.json.encode(opening)}
        await self._make_room(session.owner, places := _places(fields))
        session.claims["sessions"] = self._budgets.sessions.claim(session.owner, places)
        session.id = id = token()
        self._keep(id, session)
        self._unused.touch(session.owner, id)
        try:
            await self._cluster.backend.write(f"session:{id}", fields, self._ttl)
        except BaseException:
            self._drop(id)
            raise

    async def _make_room(self, owner: str | None, places: int) -> None:
        """End sessions that seem to have been left. A client that does come back opens a new one."""
        if self._budgets.sessions.fits(owner, places):
            return
        for id in self._unused.oldest(owner, self._left_after, most=places + 16):
            session = self.known[id]
            busy = self._in_use(id, session)
            self._unused.touch(session.owner, id)  # Whatever comes of it, the next search starts with another one.
            busy = busy or any(await self._cluster.tell("session", (id, "used", None), confirm=True))
            if not (busy or session.running):
                await self.delete(id)
            if self._budgets.sessions.fits(owner, places):
                return

    def _in_use(self, id: str, session: Session) -> bool:
        return bool(session.running or session.listener) or self._unused.idle(session.owner, id) < self._left_after

    def _hold(self, session: Session, budget: str, amount: int) -> None:
        if budget not in session.claims:
            session.claims[budget] = getattr(self._budgets, budget).claim(session.owner)
        session.claims[budget].resize(amount, force=True)

    def _keep(self, id: str, session: Session) -> None:
        session.stored, session.trusted, session.renewed = True, self._cluster.joined, time.monotonic()
        self.known[id] = session
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = spawn(self._sweep(), contextvars.Context())

    def _drop(self, id: str, *, everywhere: bool = True) -> None:
        if session := self.known.pop(id, None):
            self._unused.discard(session.owner, id)
            session.end(everywhere=everywhere)
        if not self.known and self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None

    def at_hand(self, id: str, owner: str | None) -> Session | None:
        """Return this owner's session if this worker's copy is current. After None, only `find` can tell."""
        session = self.known.get(id)
        if session is None or session.owner != owner or not session.trusted:
            return None
        if time.monotonic() - session.renewed > self._renew_after:
            return None
        self._unused.touch(owner, id)
        return session

    async def find(self, id: str, owner: str | None) -> Session | None:
        """Return the session with this id, if it exists and belongs to this owner. Raises `RpcError` in an outage."""
        if session := self.at_hand(id, owner):
            return session
        if id in self.known and self.known[id].owner != owner:  # An owner never changes, so there is nothing to read.
            return None
        if id not in self._loading:
            self._loading[id] = spawn(self._load(id))
            self._loading[id].add_done_callback(lambda _: self._loading.pop(id))
        if error := await asyncio.shield(self._loading[id]):
            raise RpcError(error.code, error.message, error.data)
        session = self.known.get(id)
        return session if session and session.owner == owner else None

    async def _load(self, id: str) -> RpcError | None:
        try:
            await self._cluster.join()
            await self._cluster.backend.renew(f"session:{id}", self._ttl)
            fields = await self._cluster.backend.read(f"session:{id}")
        except RpcError as error:
            return error
        if "opening" in fields:
            session = self.known.get(id) or Session(id)
            session.subscriptions.clear()
            _apply_fields(session, fields)
            # The worker that opened the session has judged that it fits.
            self._hold(session, "sessions", _places(fields))
            self._hold(session, "subscribed", weight_of(session.subscriptions))
            self._keep(id, session)
            self._unused.touch(session.owner, id)
            if session.listener:  # Its subscriptions may have changed while this worker heard nothing.
                spawn(session.listener.follow())
        else:
            self._drop(id)
        return None

    async def subscribe(self, session: Session, uri: str) -> None:
        """Add a URI to a session's subscriptions. Raises `RpcError` if there is no room."""
        if uri not in session.subscriptions:
            with self._budgets.subscribed.claim(session.owner, weight_of([uri])):
                await self.change(session, {_SUBSCRIBED + uri: b"1"})

    async def unsubscribe(self, session: Session, uri: str) -> None:
        """Remove a URI from a session's subscriptions."""
        if uri in session.subscriptions:
            await self.change(session, {_SUBSCRIBED + uri: None})

    async def change(self, session: Session, fields: dict[str, bytes | None]) -> None:
        """Change fields of a session on every worker. This goes on if the caller is cancelled, so that all agree."""

        async def change_everywhere() -> None:
            await self._cluster.backend.write(f"session:{session.id}", fields, self._ttl)
            await self._cluster.tell("session", (session.id, "change", fields), confirm=True)
            await self._apply(session, fields)

        await (asyncio.shield(change_everywhere()) if session.stored else self._apply(session, fields))

    async def _apply(self, session: Session, fields: dict[str, bytes | None]) -> None:
        _apply_fields(session, fields)
        if self.known.get(str(session.id)) is session or not session.stored:
            self._hold(session, "subscribed", weight_of(session.subscriptions))
        if session.listener:
            await session.listener.follow()

    async def notice(self, session: Session, message: messages.Message) -> None:
        """Pass a client's answer or notification to the worker that it concerns."""
        if not session.notice(message) and session.stored and self._cluster.shared:
            message.result = message.result or messages.EMPTY  # An absent raw value cannot be encoded.
            data = msgspec.json.encode(message)
            if isinstance(message.id, int):  # Kept for a moment, in case the worker that asked is reconnecting.
                claim = self._budgets.uploads.claim(session.owner, len(data) + 1024)
                asyncio.get_running_loop().call_later(_ANSWER_LIFE, claim.release)
                await self._cluster.backend.write(f"answer:{session.id}:{message.id}", {"message": data}, _ANSWER_LIFE)
            await self._cluster.tell("session", (session.id, "notice", data))

    async def take_stream(self, session: Session) -> None:
        """End the session's other stream, wherever it is: a notification is sent once."""
        await self._cluster.tell("session", (session.id, "stream", None), confirm=True)
        if session.listener:
            session.listener.stop()

    async def delete(self, id: str) -> None:
        """End a session on every worker. This goes on if the caller is cancelled, so that all agree."""

        async def delete_everywhere() -> None:
            await self._cluster.backend.delete(f"session:{id}")
            self._drop(id)
            await self._cluster.tell("session", (id, "delete", None), confirm=True)

        await asyncio.shield(delete_everywhere())

    async def _hear(self, payload: Any, emit: Emit) -> bool | None:
        id, what, detail = payload
        if id in self._loading:  # The record may have been read just before this change.
            await asyncio.shield(self._loading[id])
        if session := self.known.get(id):
            if what == "change":
                await self._apply(session, detail)
            elif what == "notice":
                session.notice(msgspec.json.decode(detail, type=messages.Message))
            elif what == "stream" and session.listener:
                session.listener.stop()
            elif what == "delete":
                self._drop(id)
            elif what == "used":
                return self._in_use(id, session)
        return None

    def _distrust(self) -> None:
        for session in self.known.values():
            session.trusted = False

    async def _catch_up(self) -> None:
        """Read the answers that arrived while this worker could not hear the others."""
        for id, session in list(self.known.items()):
            with contextlib.suppress(RpcError):
                if session.asked and await self.find(id, session.owner):
                    for question in list(session.asked):
                        if record := await self._cluster.backend.read(f"answer:{id}:{question}"):
                            session.notice(msgspec.json.decode(record["message"], type=messages.Message))

    async def _sweep(self, outdated: Iterable[str] = ()) -> None:
        """Keep sweeping. The `outdated` sessions have records that would last for another idle time than ours."""
        with contextlib.suppress(RpcError):
            for id in outdated:
                await self._cluster.backend.renew(f"session:{id}", self._ttl)
        while True:
            await asyncio.sleep(self._renew_after / 2)
            for id, session in list(self.known.items()):
                try:
                    await self._renew_or_drop(id, session)
                except RpcError:
                    break  # The backend is out of reach, and the next sweep tries again.
                except Exception:
                    _log.exception("Renewing a session failed")

    async def _renew_or_drop(self, id: str, session: Session) -> None:
        age, backend, key = time.monotonic() - session.renewed, self._cluster.backend, f"session:{id}"
        # A call outlasts its HTTP connection, and from then on it does not show that the client is there.
        if session.listener or not all(getattr(call.channel, "gone", False) for call in session.running.values()):
            if age > self._renew_after / 2:
                if await backend.renew(key, self._ttl):
                    session.renewed = time.monotonic()
                elif self._cluster.shared:  # It was deleted while this worker was out of reach.
                    self._drop(id)
        elif age > self._ttl:
            if not self._cluster.shared:  # Otherwise another worker may have renewed it.
                await backend.delete(key)
            # A copy with something to clean up stays until the session has ended everywhere.
            if not ((session.on_end or session.running) and await backend.read(key)):
                self._drop(id)

    def leave(self, loop: asyncio.AbstractEventLoop) -> None:
        """Stop sweeping on that loop. The next session to be kept starts that again."""
        if self._sweeper:
            call_on(loop, self._sweeper.cancel)
        self._sweeper = None

    async def close(self) -> None:
        """Forget all sessions. Their records stay for the other workers."""
        for id in list(self.known):
            self._drop(id, everywhere=not self._cluster.shared)


def _places(fields: Mapping[str, bytes]) -> int:
    return 1 + len(fields["opening"]) // _ONE_SESSION
