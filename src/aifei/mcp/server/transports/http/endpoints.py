"""The endpoint of streamable HTTP, for both eras."""

import functools
from codecs import BOM_UTF8
from collections.abc import Awaitable

from msgspec import UNSET

from ....protocol import errors
from ....protocol.errors import INVALID_REQUEST, RpcError
from ....protocol.versions import (
    BATCH_VERSION,
    FIRST_STATELESS,
    HANDSHAKE_HEADERS,
    HANDSHAKE_VERSIONS,
    SUPPORTED_VERSIONS,
)
from ...auth.access import Access
from ...core.budgets import SMALL
from ...core.dispatcher import Dispatcher
from ...core.errors import MissingScopes, Refusal
from ...core.exchange import CallState
from ...core.identity import Request
from ...core.rights import Rights
from ...core.session import Session
from ...limits import unavailable
from ...state.sessions import Sessions
from .reply import HttpReply
from .streams import Streams

_STATELESS = FIRST_STATELESS.encode()
_HANDSHAKE = {None, *HANDSHAKE_HEADERS}
_STATELESS_STATUS = {errors.HEADER_MISMATCH: 400, errors.MISSING_CAPABILITY: 400, errors.METHOD_NOT_FOUND: 404}


def status_of(error: RpcError, reply: HttpReply, access: Access, call: CallState | None = None) -> int:
    """Return the HTTP status of an error, and add the headers that go with it to the reply."""
    if isinstance(error, MissingScopes):
        reply.headers += access.scope_challenge(reply.request, error.scopes)
        return 403
    if isinstance(error, Refusal):
        reply.headers += error.headers
        return error.status
    if error.code == errors.UNAVAILABLE:
        reply.headers.append((b"retry-after", b"1"))
        return 503
    if call is None or not (call.version or reply.session):
        return 500 if error.code == errors.INTERNAL_ERROR else 400
    return _STATELESS_STATUS.get(error.code, 200) if call.stateless else 200


def no_session() -> Refusal:
    """Make the refusal that tells a client to start a new session."""
    return Refusal(404, INVALID_REQUEST, "Session not found. Send initialize again.")


def _once(request: Request, name: bytes) -> str:
    """Return a header's value. A value that is only repeated, as some clients do, is set right for later readers."""
    values = {value.strip() for value in request.raw.get(name, b"").split(b",")}
    if len(values) == 1 and name in request.raw:
        request.raw[name] = values.pop()
    return request.raw.get(name, b"").decode("latin-1")


class Endpoints:
    """The three HTTP methods of the endpoint."""

    def __init__(
        self, dispatcher: Dispatcher, sessions: Sessions, streams: Streams, access: Access, rights: Rights
    ) -> None:
        self._rights = rights
        self._dispatcher, self._sessions, self._streams, self._access = dispatcher, sessions, streams, access

    async def post(self, reply: HttpReply, body: bytes) -> None:
        """Answer one message or batch."""
        dispatcher, request = self._dispatcher, reply.request
        if not (dispatcher.accepting or dispatcher.running):  # Until then, an answer may still finish a call.
            raise unavailable("The server is shutting down.")
        message = dispatcher.decode(body.removeprefix(BOM_UTF8))
        method = None if isinstance(message, list) else message.method
        if method != "initialize" and request.raw.get(b"mcp-protocol-version") != _STATELESS:
            reply.session = self._session_at_hand(request) or await self._session(request)
        if method is None or isinstance(message, list) or message.id is UNSET:
            data = await dispatcher.receive(message, reply, request, request.user)
            await reply.finish(200 if data else 202, data or b"")
            return
        call = reply.call = CallState(message.id, method, reply, request.user, request, reply.task)
        if method == "subscriptions/listen":
            with self._streams.keeping(reply):
                data = await dispatcher.answer(call, message.params)
        else:
            data = await dispatcher.answer(call, message.params)
        if data and len(data) > SMALL and (later := self._spooled(call, data)):
            del data
            data = await later
        if data is None:  # The request was cancelled, so its stream ends with no reply.
            await reply.write(b"", more=False)
            reply.release()
        elif call.error:
            if method == "initialize" and reply.session and reply.session.stored:  # Its client will never learn its id.
                await self._sessions.delete(str(reply.session.id))
            await reply.finish(status_of(call.error, reply, self._access, call), data)
        else:
            if method == "initialize" and reply.session and reply.session.id:
                reply.headers.append((b"mcp-session-id", reply.session.id.encode()))
            await reply.finish(200, data)

    def _spooled(self, call: CallState, data: bytes) -> Awaitable[bytes] | None:
        """Let a large reply wait for room if it must. It is not sent if its user's right ends meanwhile."""
        confirm = functools.partial(self._rights.confirm_reply, call.user, call.request)
        return self._dispatcher.budgets.spooled(call.owner, call.id, data, confirm)

    def _session_at_hand(self, request: Request) -> Session | None:
        """Return the session that a request names, if this worker has it and its headers need no closer look."""
        if request.raw.get(b"mcp-protocol-version") not in _HANDSHAKE:
            return None
        id = request.raw.get(b"mcp-session-id", b"").decode("latin-1")
        return self._sessions.at_hand(id, request.user.id if request.user else None)

    async def _session(self, request: Request) -> Session | None:
        id = request.raw.get(b"mcp-session-id", b"").decode("latin-1")
        version = request.raw.get(b"mcp-protocol-version", b"").decode("latin-1")
        if "," in id or "," in version:
            id, version = _once(request, b"mcp-session-id"), _once(request, b"mcp-protocol-version")
        if not self._sessions.enabled:
            version = version or BATCH_VERSION
            return Session(version=version) if version in HANDSHAKE_VERSIONS else None
        if not id:
            return None
        if version and version not in SUPPORTED_VERSIONS:
            raise RpcError(INVALID_REQUEST, f"Bad request: unsupported MCP-Protocol-Version {version[:40]!r}")
        if session := await self._sessions.find(id, request.user.id if request.user else None):
            return session
        raise no_session()

    async def _required_session(self, request: Request) -> Session:
        session = await self._session(request)
        if session is None or session.id is None:
            reason = "an Mcp-Session-Id header" if self._sessions.enabled else "sessions, which need redis="
            raise Refusal(405, INVALID_REQUEST, f"{request.method} needs {reason}.", [(b"allow", b"POST")])
        return session

    async def get(self, reply: HttpReply, body: bytes) -> None:
        """Open a session's stream of notifications."""
        session = await self._required_session(reply.request)
        await self._sessions.take_stream(session)
        await self._streams.serve_session(session, reply)

    async def delete(self, reply: HttpReply, body: bytes) -> None:
        """End a session."""
        session = await self._required_session(reply.request)
        await self._sessions.delete(str(session.id))
        await reply.finish(200)
