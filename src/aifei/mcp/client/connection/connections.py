"""Making, replacing and ending connections. Each caller's credentials have a session of their own."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, cast

from ....concurrency import spawn
from ....redaction import Secrets, credentials_among, credentials_in_command
from ....version import __version__
from ...protocol.errors import McpError, RpcError, TransportError
from ...protocol.exchange import Transport
from ...protocol.types import Implementation
from ..address import NOBODY, Address, Credentials, Key
from ..call import Call, seconds
from ..transports.child import Child
from ..transports.stream import StreamLink
from .events import Events, ServerFacts
from .keeper import Keeper
from .negotiation import ExitedOnProbe, negotiate
from .session import Session
from .shared import SharedHttp

if TYPE_CHECKING:
    from ....web import HttpClient
    from ..transports.stdio import StdioTransport


class Connections:
    """A client's sessions on one event loop. Without HTTP there are no credentials, and so there is one session."""

    def __init__(self, target: Address | Callable[[], Transport], events: Events, *, closed: bool) -> None:
        self.sessions: dict[Key, Session] = {}
        self.closed = closed
        self.address = target if isinstance(target, Address) else None
        self.latest: Credentials | None = None  # The caller for whom the keeper works.
        self._has_one_caller = not (self.address and (self.address.auth or self.address.has_function))
        self._target, self._events, self._options = target, events, events.options
        self._info = events.options.get("info") or Implementation("aifei", __version__)
        self._http: HttpClient | None = None
        self._shared_http = events.shared_http or SharedHttp()
        self._opening: dict[Key, asyncio.Task[Session | Exception]] = {}
        self._ending: dict[Session, asyncio.Task[None]] = {}
        self._keeper = Keeper(self, events)
        self._keeping: asyncio.Task[None] | None = None
        self._awaited: list[Key] = []  # The key of each caller who is waiting for a session to open.
        self._between_requests: dict[object, Call] = {}
        self._room_timer: asyncio.TimerHandle | None = None
        self._probe = True  # False once the server is known to speak only the handshake era.
        self._found_legacy = False  # Nobody told us that the server speaks only SSE, so that may change.
        self._stateless: Session | None = None  # A session from which further ones can be copied, with no probe.

    @property
    def started(self) -> bool:
        """Whether these connections are in use: they have been asked for, and are not closed."""
        return self._keeping is not None and not self._keeping.done()

    def watch_more(self) -> None:
        """Take note of a new watcher. The next operation opens the stream that it needs."""
        for session in list(self.sessions.values()):
            session.stream.want_more()

    def ready(self) -> Session | None:
        """Return the session for a call with no headers of its own, if that takes no look at credentials."""
        session = self.sessions.get(NOBODY.key) if self._has_one_caller else None
        return None if session is None or session.stream.broken else session

    async def get(self, headers: Mapping[str, str] | None = None, call: Call | None = None) -> Session:
        """Return the session for the running operation, and tell its `call` the headers to send."""
        while True:
            self._check_open()
            credentials = await self.address.credentials(headers) if self.address else NOBODY
            joins = credentials.key in self._opening
            session = await self.session_for(credentials)
            # A login while connecting changes whose session it is, so those who only waited for it look again.
            if not joins or session.credentials.key == credentials.key:
                if call and self.address:
                    call.credentials = credentials
                return session

    @contextlib.contextmanager
    def failing_on_close(self, call: Call) -> Iterator[None]:
        """Have `close` fail a call while it waits for a person or for its next poll, when no link knows of it."""
        self._between_requests[wait := object()] = call
        try:
            yield
        finally:
            del self._between_requests[wait]

    def _check_open(self) -> None:
        if self.closed:
            raise TransportError("The client is closed.")

    async def session_for(self, credentials: Credentials) -> Session:
        """Return this caller's session, and connect if there is none."""
        self._check_open()
        if not self.started:
            self._keeping = spawn(self._keep(), contextvars.Context())
        key = credentials.key
        if not key.own or self.latest is None or self.latest.key.own:
            self.latest = credentials
        if (session := self.sessions.get(key)) and session.stream.broken:
            await session.stream.refresh()
            self._check_open()
        if session := self.sessions.pop(key, None):
            self.sessions[key] = session  # This keeps the least recently used session first.
            return session
        if key not in self._opening:
            self._opening[key] = spawn(self._open(credentials), credentials.context and credentials.context.copy())
        self._awaited.append(key)
        try:
            await asyncio.wait([opening := self._opening[key]])
        finally:
            self._awaited.remove(key)
        if opening.cancelled():
            raise TransportError("The client was closed while it was connecting.")
        if isinstance(outcome := opening.result(), Exception):
            raise outcome
        return outcome

    async def _open(self, credentials: Credentials) -> Session | Exception:
        starting = Call(f"Connecting to {self.address or 'the server'}", {}, seconds(self._options["start_timeout"]))
        starting.setting, starting.credentials = "start_timeout", credentials
        try:
            with starting:
                session = await self._start(starting, self._probe)
        except TransportError as error:
            error.maybe_executed = False  # Whatever became of the handshake, the caller's request never left.
            return error
        except RpcError as error:
            return TransportError(error.message, status=503) if error.refused else error
        except Exception as error:
            return error
        finally:
            self._opening.pop(credentials.key, None)
        key = session.credentials.key
        if session.link.lost or key in self.sessions:
            self.retire(session)
            return self.sessions.get(key, session)
        self.sessions[key] = session
        if not session.is_copy:
            facts = session.link.version, session.server_info, session.capabilities, session.instructions
            self._events.server = ServerFacts(*facts)
        self._stateless = session if session.link.stateless and self.address else None
        self._make_room(key, credentials.key)
        if self._events.interrupted and not key.own:
            self._events.interrupted = False
            self._events.reconnected(session.capabilities, session.credentials)
        else:
            self._events.maybe_updated(self._events.subscribed_by(key), session.credentials)
        return session

    def _make_room(self, *spared: Key) -> None:
        """End the sessions of an earlier login, and the idle ones that are past `max_sessions`.

        This looks at every session, so while many callers are connecting it is put off, and done once for them all.
        """
        if spared and self._opening:
            return self._make_room_later()
        for key, session in list(self.sessions.items()):
            if key not in spared and self.address and self.address.has_logged_out(session.credentials):
                self.retire(session)
        if (excess := len(self.sessions) - self._options["max_sessions"]) > 0:
            subscribers = [subscriber.key for subscriber in self._events.subscriptions.values()]
            kept = {NOBODY.key, *subscribers, self.latest and self.latest.key}
            others = [key for key in self.sessions if key not in kept]
            awaited = {*spared, *self._awaited}
            idle = [key for key in others if key not in awaited and not self.sessions[key].working]
            for key in idle[:excess]:
                self._end_soon(self.sessions.pop(key))
            if len(idle) < min(excess, len(others)):  # Those that are busy now will be idle later.
                self._make_room_later()

    def _make_room_later(self) -> None:
        def make_room() -> None:
            self._room_timer = None
            self._make_room()

        if self._room_timer is None:
            self._room_timer = asyncio.get_running_loop().call_later(0.25, make_room, context=contextvars.Context())

    async def _start(self, starting: Call, probe: bool) -> Session:
        address = self.address
        try:
            return await self._negotiated(starting, probe, bool(address and address.legacy))
        except ExitedOnProbe:
            return await self._negotiated(starting, False, False)
        except McpError as error:
            refused = getattr(error, "status", None) in (400, 404, 405)
            if not probe and (refused or isinstance(error, RpcError)):  # A stateless server may have replaced it.
                return await self._start(starting, True)
            if not refused or address is None:
                raise
            if address.legacy and not self._found_legacy:
                raise
            try:
                session = await self._negotiated(starting, address.legacy, not address.legacy)
            except TransportError:
                raise error from None
            address.legacy = self._found_legacy = not address.legacy
            return session

    def _secrets(self) -> Secrets | None:
        """Return the credentials that a gateway keeps from its callers. Any other client gets replies as they are."""
        if self._events.answers.owner is None:
            return None
        known = self._events.secrets
        if isinstance(target := self._target, Child):
            return Secrets(known | credentials_among(target.env.items()) | credentials_in_command(target.command))
        return Secrets(known | target.fixed_credentials()) if isinstance(target, Address) else None

    def _new_session(self, starting: Call, legacy: bool) -> Session:
        limit = self._options["max_message"]
        settings = self._info, self._events, self._lost, self._keeper.credentials_refused
        if not isinstance(self._target, Address):
            transport = self._target()
            if hasattr(transport, "stderr_report"):
                starting.method = f"Starting {transport}"
                starting.detail = lambda: transport.stderr_report
            if (secrets := self._secrets()) and isinstance(self._target, Child):
                cast("StdioTransport", transport).hide(secrets.values)
            return Session(StreamLink(transport, limit, secrets), None, *settings)
        from ..transports.http import HttpLink
        from ..transports.peer import HttpPeer
        from ..transports.sse import SseLink

        self._http = self._http or self._shared_http.take(self._target.unix_socket)
        peer = HttpPeer(self._target, starting.credentials or NOBODY, self._http, limit, self._secrets())
        return Session(SseLink(peer, starting) if legacy else HttpLink(peer), peer, *settings)

    async def _negotiated(self, starting: Call, probe: bool, legacy: bool) -> Session:
        session = self._new_session(starting, legacy)
        try:
            await session.link.open()
            if self._stateless and not legacy:
                session.continue_from(self._stateless)
            else:
                handshake = await negotiate(session, starting, self._options.get("protocol"), probe and not legacy)
                self._probe = not handshake
            if session.peer:
                session.peer.bound = True
            await session.restore()
        except BaseException:
            await session.close()
            raise
        return session

    def _lost(self, session: Session) -> None:
        if self.sessions.get(session.credentials.key) is session:  # Any other is still opening, or is ending already.
            self.retire(session)

    def retire(self, session: Session) -> None:
        """Use a session no more, and close it once its calls are over."""
        self._stateless = None
        if self.sessions.get(key := session.credentials.key) is session:
            del self.sessions[key]
            if not key.own:
                self._events.interrupted = True
                self._events.disconnected()
            self._keeper.connection_lost()
        self._end_soon(session)

    def _end_soon(self, session: Session) -> None:
        if session not in self._ending:
            self._ending[session] = spawn(self._end(session), contextvars.Context())

    async def _end(self, session: Session) -> None:
        try:
            session.stream.stop()
            while session.working and not self.closed:
                await asyncio.sleep(0.02)
        finally:
            try:
                await session.close()
            finally:
                self._ending.pop(session, None)

    async def _keep(self) -> None:
        """Live as long as the client does, so that even a loop that just ends closes everything properly."""
        interval = self._options.get("heartbeat")
        beating = spawn(self._keeper.beat(interval)) if interval else None
        try:
            await self._keeper.listen()
        finally:
            if beating:
                beating.cancel()
            await self.reset()

    async def reset(self) -> None:
        """Close all sessions. The next operation makes a new one."""
        self._events.interrupted |= any(not key.own for key in self.sessions)
        sessions, self.sessions = [*self.sessions.values(), *self._ending], {}
        http, self._http, self._stateless = self._http, None, None
        tasks = [*self._opening.values(), *self._ending.values()]
        for opening in self._opening.values():
            opening.cancel()
        self._events.disconnected()
        try:
            await asyncio.gather(*(session.close() for session in sessions), return_exceptions=True)
        finally:
            if http:
                await self._shared_http.give_back()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._opening = {key: task for key, task in self._opening.items() if not task.done()}

    def start_closing(self) -> None:
        """Close all sessions for good, without waiting. Nothing that happens to the caller can stop this."""
        was_closed, self.closed = self.closed, True
        for call in self._between_requests.values():
            call.fail(TransportError("The client was closed.", maybe_executed=True))
        if self._keeping and not was_closed:
            # This waits a turn, because a task that is cancelled before it has begun runs no clean-up.
            asyncio.get_running_loop().call_soon(self._keeping.cancel)

    async def close(self) -> None:
        """Close all sessions for good, and wait for that."""
        self.start_closing()
        if self._keeping and self.started:
            await asyncio.wait([self._keeping])
