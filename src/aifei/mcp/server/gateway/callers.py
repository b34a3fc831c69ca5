"""The ways from an upstream back to the gateway's callers: through one call, or to a connection's owner."""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Protocol

from msgspec import Struct

from ....concurrency import spawn
from ...protocol import apps, errors, messages, types
from ...protocol.errors import RpcError
from ...protocol.shaping import shape_answer
from ..core.exchange import CallState, Exchange
from ..core.identity import Request, User
from ..core.session import Session

ELICITATION_COMPLETE = "notifications/elicitation/complete"

# A session is opened once for all of a user's clients, so it declares whatever any of them may be able to do.
_DECLARED: dict[str, Any] = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}, "context": {}},
    "extensions": {apps.EXTENSION: {"mimeTypes": [apps.MIME_TYPE]}},
}
_NOBODY = object()


class _CallEnded(RpcError):
    """The call that a question was put to has ended."""


@contextlib.contextmanager
def _noticing_the_end() -> Iterator[None]:
    """A context whose call has ended raises CancelledError. That must not look like the end of the client's task."""
    try:
        yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _CallEnded(errors.INTERNAL_ERROR, "The call has ended.") from None


def with_stream_id(message: dict[str, Any], id: Any) -> dict[str, Any]:
    """Return parameters or a result with this request's id, if they name the stream that they belong to."""
    meta = message.get("_meta")
    if isinstance(meta, dict) and messages.SUBSCRIPTION_KEY in meta:
        return message | {"_meta": meta | {messages.SUBSCRIPTION_KEY: id}}
    return message


def without_roots(capabilities: dict[str, Any]) -> dict[str, Any]:
    """Return the capabilities of a caller whose roots the upstream must not get."""
    return {name: value for name, value in capabilities.items() if name != "roots"}


class Reporter(Protocol):
    """What a relayed call uses of a `Context`."""

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled or timed out."""

    async def progress(
        self,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> None:
        """Report progress."""

    async def log(
        self, level: types.LogLevel, data: Any, *, logger: str | None = None, meta: dict[str, Any] | None = None
    ) -> None:
        """Send a log message."""

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Send a question, and return the answer."""


OpenReporter = Callable[[Exchange], tuple[contextlib.AbstractContextManager[Any], Reporter]]
"""Opens the way back to a call's client, as `Contexts.open` does."""


class RelayedCall(Struct, eq=False):
    """One running call, as the upstream's client sees it. It may be asked only what `client_capabilities` has.

    Most calls get no report and no question, so the `Context` that passes those on is opened on first use. `end` has
    to be called when the call is over.
    """

    exchange: Exchange
    client_capabilities: dict[str, Any]
    log_level: str | None  # The lowest level of log messages that the caller wants.
    needs_stateless: bool  # Other users call on this connection too, which is safe only while it has no session.
    _open: OpenReporter
    _owner: "Owner"
    mirrored_headers: Mapping[str, str] = MappingProxyType({})  # Those of an extension's request.
    _opened: tuple[contextlib.AbstractContextManager[Any], Reporter] | None = None
    _ended: bool = False

    def context(self) -> Reporter:
        """Return the call's context. Raises CancelledError if the call has ended without one."""
        if self._opened is None:
            if self._ended:
                raise asyncio.CancelledError
            self._opened = self._open(self.exchange)
        return self._opened[1]

    def end(self) -> None:
        """Withdraw the call's open questions, and pass on no more. Call this in a `finally` block."""
        self._ended = True
        if self._opened:
            self._opened[0].__exit__(*sys.exc_info())

    @property
    def gives_roots(self) -> bool:
        """Whether the upstream may ask for this caller's roots."""
        return "roots" in self.client_capabilities

    @property
    def whose_roots(self) -> tuple[Any, ...]:
        """A value that is the same for two calls whose roots are."""
        session = self.exchange.session
        return (session.id, session.roots_changes) if session else ()

    @property
    def cancelled(self) -> bool:
        """Whether the call, which has been put a question, was cancelled or has timed out."""
        return self._opened is not None and self._opened[1].cancelled

    async def progress(
        self,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> None:
        """Pass on a progress report."""
        with contextlib.suppress(_CallEnded), _noticing_the_end():
            await self.context().progress(progress, total, message, meta)

    async def log(
        self, level: Any, data: Any, *, logger: str | None = None, meta: dict[str, Any] | None = None
    ) -> None:
        """Pass on a log message."""
        with contextlib.suppress(_CallEnded), _noticing_the_end():
            await self.context().log(level, data, logger=logger, meta=meta)

    async def notify(self, method: str, params: dict[str, Any]) -> None:
        """Pass on an extension's notification that belongs to this call. A stream's id becomes the caller's own."""
        live = self.exchange.live
        if self._owner.passes(method) and live.state.task and not (self._ended or live.state.muted):
            await live.channel.emit(messages.notification(method, with_stream_id(params, live.id) or None))

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Pass on a question, and return the answer in the upstream's revision."""
        if method == "roots/list" and not self.gives_roots:
            raise errors.missing_capability("roots", {"roots": {}})
        if isinstance(meta := params.get("_meta"), dict):  # These two keys belong to the upstream's hop.
            meta = {key: value for key, value in meta.items() if key not in ("progressToken", messages.REQUEST_KEY)}
            params = {name: value for name, value in params.items() if name != "_meta"} | (
                {"_meta": meta} if meta else {}
            )
        with _noticing_the_end():
            answer = await self.context().ask(method, params)
        return shape_answer(method, answer, self._owner.version())


class _StandingStream:
    """A channel to a session that has no request open."""

    persistent = True

    def __init__(self, session: Session) -> None:
        self.session: Session | None = session

    @property
    def open(self) -> bool:
        return bool(self.session and self.session.listener)

    async def emit(self, data: bytes) -> None:
        if self.session and self.session.listener:
            self.session.listener.push(data)


class GivenRoots:
    """What an upstream that keeps roots in its session has been told."""

    def __init__(self) -> None:
        self.were_asked_for = False
        self.whose: tuple[Any, ...] | None = None  # The `RelayedCall.whose_roots` of the caller who was asked last.
        self.answer: dict[str, Any] | None = None
        self.answered = asyncio.Event()


class Owner:
    """Takes what an upstream says that belongs to no known call, and gives it to the user whose connection it is.

    Once a second user has used the connection, such a message could be anyone's, and it goes to nobody. `version`
    gives the upstream's revision, and `passes` tells whether an extension's notification may be passed on.
    `redacted` blanks the patterns of the mount and the server in a message's parameters.
    """

    log_level = None
    needs_stateless = False
    mirrored_headers: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self,
        open: OpenReporter,
        version: Callable[[], str],
        passes: Callable[[str], bool],
        redacted: Callable[[dict[str, Any]], dict[str, Any]],
        *,
        declares_roots: bool,
    ) -> None:
        self.version, self.passes, self._open, self._redacted = version, passes, open, redacted
        self.client_capabilities = _DECLARED | ({"roots": {"listChanged": True}} if declares_roots else {})
        self.calls: dict[RelayedCall, None] = {}
        self.roots = GivenRoots()
        self.sender: tuple[User | None, Request | None] | None = None  # Who has used it last, if it is one user's.
        self._has_declared = False
        self._user: object = _NOBODY
        self._mixed = False
        self._sessions: weakref.WeakKeyDictionary[Session, bool] = weakref.WeakKeyDictionary()  # True: gives roots.

    def declare_extensions_of(self, exchange: Exchange) -> None:
        """Have a user's own session declare the extensions of the client that opens it."""
        if self._has_declared:
            return
        self._has_declared = True
        for name in ("extensions", "experimental"):
            if isinstance(theirs := exchange.capabilities.get(name), dict):
                passed = {key: value for key, value in theirs.items() if key != messages.TASKS_EXTENSION}
                if passed:
                    self.client_capabilities[name] = self.client_capabilities.get(name, {}) | passed

    def note(self, exchange: Exchange, gives_roots: bool = False) -> None:
        """Take note of who uses the connection."""
        if self._mixed:
            return
        session = exchange.session
        if self._user != (user := exchange.owner):
            if self._user is not _NOBODY:
                self._mixed = True
                self.forget()
                return
            self._user = user
        self.sender = exchange.user, exchange.request
        if session and (gives_roots or session not in self._sessions):
            self._sessions[session] = gives_roots

    def forget(self) -> None:
        """Pass nothing more to the sessions that have used the connection so far."""
        self.sender = None
        self._sessions.clear()

    def _listening(self) -> list[Session]:
        return [session for session in list(self._sessions) if session.listener]

    async def progress(
        self,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> None:
        """Drop a progress report, since one always names its call."""

    async def log(
        self, level: Any, data: Any, *, logger: str | None = None, meta: dict[str, Any] | None = None
    ) -> None:
        """Pass a log message to the user's latest running call, or else to their standing streams."""
        if self._mixed or level not in types.SEVERITY:
            return
        for caller in reversed(self.calls):
            if caller.log_level is not None and caller.exchange.live.state.task:
                return await caller.log(level, data, logger=logger, meta=meta)
        params = self._redacted(types.log_params(level, data, logger) | ({"_meta": meta} if meta else {}))
        for session in self._listening():
            if session.listener and types.SEVERITY[level] >= types.SEVERITY[session.log_level]:
                session.listener.push(messages.notification(types.LOG, params))

    def tell_completed(self, params: dict[str, Any]) -> None:
        """Pass on that the user is done with a page. Only one revision has this notification."""
        for session in self._listening():
            if session.listener and session.version == "2025-11-25":
                session.listener.push(messages.notification(ELICITATION_COMPLETE, params))

    async def notify(self, method: str, params: dict[str, Any]) -> None:
        """Do as `tell` does."""
        self.tell(method, params)

    def tell(self, method: str, params: dict[str, Any]) -> None:
        """Pass an extension's notification to the user's latest running call, or else to their standing streams."""
        if self._mixed or not self.passes(method):
            return
        data = messages.notification(method, self._redacted(params) or None)
        for caller in reversed(self.calls):
            if (live := caller.exchange.live).state.task and live.channel.open and not live.state.muted:
                spawn(live.channel.emit(data))
                return
        for session in self._listening():
            if session.listener:
                session.listener.push(data)

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Put a question to one of the user's clients that can answer it. Raises `RpcError` if there is none."""
        if self._mixed:
            raise RpcError(errors.METHOD_NOT_FOUND, "The gateway cannot tell which caller this question is for.")
        self.roots.were_asked_for |= method == "roots/list"
        needed = types.ASKS[method]
        for caller in reversed(list(self.calls)):
            if caller in self.calls and needed in caller.client_capabilities:
                try:
                    return await self._ask(caller, method, params)
                except _CallEnded:
                    if caller.cancelled:  # The user has given up, and is not asked again.
                        raise
        for session in reversed(self._listening()):
            exchange = Exchange.on_behalf_of(CallState(None, method, _StandingStream(session)))
            declared = session.capabilities if self._sessions.get(session) else without_roots(session.capabilities)
            caller = RelayedCall(exchange, declared, None, False, self._open, self)
            if needed in caller.client_capabilities:
                try:
                    return await self._ask(caller, method, self._redacted(params))
                finally:
                    caller.end()
        problem = f"The gateway has no caller now that has declared the client capability `{needed}`."
        raise RpcError(errors.METHOD_NOT_FOUND, problem)

    async def _ask(self, caller: RelayedCall, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if method != "roots/list":
            return await caller.ask(method, params)
        roots = self.roots
        roots.whose = caller.whose_roots
        roots.answered.clear()
        try:
            roots.answer = await caller.ask(method, params)
            return roots.answer
        finally:
            roots.answered.set()
