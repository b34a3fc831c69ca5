"""A client on a two-way stream of its own: stdio, legacy SSE, or the same process."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Iterator

from .... import wire
from ....concurrency import spawn
from ...protocol import messages
from ...protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from ...protocol.framing import Oversized, OversizedEnd
from ..core.budgets import SMALL
from ..core.dispatcher import Dispatcher
from ..core.identity import Request, User
from ..core.rights import Rights
from ..core.session import Emit, Session
from ..limits import Limits
from ..state.cluster import Cluster
from ..state.notifications import Listener, Notifier

_log = logging.getLogger("aifei.mcp")
_FEW = 16  # Up to this many small replies of one connection may wait for the client without counting as unread.
_WAITING_TASK = 4096


class Connection:
    """The `Channel` of all requests of one client. Each request runs in a task of its own.

    `peer` names the client in the wire trace. Without it, the transport traces for itself.
    """

    persistent = True

    def __init__(
        self,
        dispatcher: Dispatcher,
        notifier: Notifier,
        listener: Listener,
        limits: Limits,
        rights: Rights,
        send: Emit,
        peer: str | None,
    ) -> None:
        assert listener.session is not None
        self.session: Session | None = listener.session
        self.open = True
        self._session, self._dispatcher, self._notifier = listener.session, dispatcher, notifier
        self._listener, self._limits, self._budgets = listener, limits, dispatcher.budgets
        self._rights, self._send, self._peer = rights, send, peer
        self._loop = asyncio.get_running_loop()
        self._unanswered: set[asyncio.Task[None]] = set()
        self._sending = 0  # How many replies are waiting for the client to read.
        self._turn = asyncio.Lock()
        self._unrefused: bytes | None = None  # The start of an oversized message whose id is still to come.

    @property
    def overrun(self) -> bool:
        """Whether the client keeps sending requests while it does not read their replies."""
        unanswered = len(self._unanswered)
        unread = unanswered > _FEW and not self._budgets.replies.fits(self._session.owner)
        return unread or unanswered > self._limits.max_calls

    @property
    def is_sending(self) -> bool:
        """Whether a finished reply is still waiting for the client to read."""
        return self._sending > 0

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Deliver notifications for the length of the block. Raises `RpcError` if the server takes no more clients."""
        with self._notifier.attach(self._listener):
            try:
                yield
            finally:
                self.close()

    async def serve(self) -> None:
        """Send notifications until either side ends the connection, and then the replies still owed."""
        await self._listener.run(self.emit)
        while self.open and self._unanswered:
            await asyncio.sleep(0.01)

    def receive(self, data: bytes, request: Request | None = None, user: User | None = None) -> None:
        """Start to answer one encoded message."""
        if self._peer and wire.enabled():
            wire.trace("received", self._peer, data)
        self._unanswered.add(self._loop.create_task(self._handle(data, request, user)))

    async def _handle(self, data: bytes, request: Request | None, user: User | None) -> None:
        task, message, claim = asyncio.current_task(self._loop), None, None
        try:
            if not self.open:  # The client has gone since, and its other requests have been cancelled.
                return
            try:
                message = self._dispatcher.decode(data)
                if len(data) > SMALL:
                    claim = self._budgets.uploads.claim(self._session.owner)
                    # Nothing could tell the client that an answer was refused, and its call would wait in vain.
                    claim.resize(len(data), force=isinstance(message, messages.Message) and _id_of(message) is None)
                reply = await self._dispatcher.receive(message, self, request, user, task)
            except RpcError as error:
                reply = messages.failure(getattr(error, "id", _id_of(message)), error)
            except Exception:
                _log.exception("Handling a message failed")
                failed = RpcError(INTERNAL_ERROR, "The request failed. The server's log has the cause.")
                reply = messages.failure(_id_of(message), failed)
            if reply:
                self._sending += 1
                try:
                    if len(reply) > SMALL or self._sending > _FEW:
                        if len(reply) > SMALL and (later := self._spooled(_id_of(message), reply, request, user)):
                            del reply
                            reply = await later
                        await self._emit_counted(reply)
                    else:
                        await self.emit(reply)
                finally:
                    self._sending -= 1
        finally:
            if claim:
                claim.release()
            self._unanswered.discard(task)

    def _spooled(
        self, id: messages.RequestId | None, reply: bytes, request: Request | None, user: User | None
    ) -> Awaitable[bytes] | None:
        confirm = functools.partial(self._rights.confirm_reply, user, request)
        return self._budgets.spooled(self._session.owner, id, reply, confirm)

    async def _emit_counted(self, reply: bytes) -> None:
        with self._budgets.replies.claim(self._session.owner) as unread:
            unread.resize(len(reply) + _WAITING_TASK, force=True)
            if len(reply) <= SMALL:
                return await self.emit(reply)
            async with self._turn:  # A transport may copy a reply before it waits for the client.
                await self.emit(reply)
                await asyncio.sleep(0)  # A client in this process has it at once, but uses it in the loop's next turn.

    def refuse(self, part: Oversized | OversizedEnd) -> None:
        """Answer a message that was too long to read, given its start and later its end. Its id may be in either."""
        if isinstance(part, Oversized):
            id = messages.id_at_start(part)
            self._unrefused = part if id is None else None
            if id is None:
                return
        elif self._unrefused is None:
            return
        else:  # The id of an answer to our question may equal that of one of the client's requests.
            id = messages.id_at_end(part) if b'"method"' in self._unrefused + part else None
        limit = self._limits.max_message
        error = RpcError(INVALID_REQUEST, f"Invalid request: a message has at most {limit} bytes (Limits.max_message)")
        spawn(self.emit(messages.failure(id, error)))

    async def emit(self, data: bytes) -> None:
        """Send the client a message, unless it has gone."""
        if self.open:
            if self._peer and wire.enabled():
                wire.trace("sent", self._peer, data)
            await self._send(data)

    def close(self) -> None:
        """Take note that the client has gone, and cancel its requests."""
        self.open = False
        self._session.end()


def _id_of(message: object) -> messages.RequestId | None:
    """Return the id of a request, or None for anything else."""
    if isinstance(message, messages.Message) and message.method and isinstance(message.id, int | str):
        return message.id
    return None


class Connector:
    """Makes the connections of one server. A transport with a two-way stream needs nothing else."""

    def __init__(
        self, dispatcher: Dispatcher, notifier: Notifier, cluster: Cluster, limits: Limits, rights: Rights
    ) -> None:
        self._rights = rights
        self._dispatcher, self._notifier, self._cluster, self._limits = dispatcher, notifier, cluster, limits

    def connect(
        self,
        send: Emit,
        user: User | None = None,
        request: Request | None = None,
        *,
        peer: str | None = None,
        source: str | None = None,
    ) -> Connection:
        """Make a connection that sends its messages with `send`. Serve it inside `with connection.attached():`."""
        session = Session(self._cluster.mint())
        session.owner, session.source = user.id if user else None, source
        listener = self._notifier.for_session(session, user, request)
        listener.lasting = True
        return Connection(self._dispatcher, self._notifier, listener, self._limits, self._rights, send, peer)
