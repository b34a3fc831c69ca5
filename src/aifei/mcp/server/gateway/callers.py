"""The ways from an upstream back to the gateway's callers: through one call, or to a connection's owner."""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from ....concurrency import spawn
from ...protocol import apps, errors, messages, types
from ...protocol.errors import RpcError
from ...protocol.exchange import Upstream
from ...protocol.shaping import shape_answer
from ..context import Context, Contexts
from ..core.exchange import Exchange, Session

ELICITATION_COMPLETE = "notifications/elicitation/complete"

# A session is opened once for all of a user's clients, so it declares whatever any of them may be able to do.
_DECLARED: dict[str, Any] = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}, "context": {}},
    "extensions": {apps.EXTENSION: {"mimeTypes": [apps.MIME_TYPE]}},
}
_ROOTS_WAIT = 0.5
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


def without_roots(capabilities: dict[str, Any]) -> dict[str, Any]:
    """Return the capabilities of a caller whose roots the upstream must not get."""
    return {name: value for name, value in capabilities.items() if name != "roots"}


class Caller(Struct, eq=False):
    """One running call, as the upstream's client sees it. It may be asked only what `client_capabilities` has.

    Most calls get no report and no question, so the `Context` that passes those on is opened on first use. `end` has
    to be called when the call is over.
    """

    exchange: Exchange
    client_capabilities: dict[str, Any]
    log_level: str | None  # The lowest level of log messages that the caller wants.
    needs_stateless: bool  # Other users call on this connection too, which is safe only while it has no session.
    _contexts: Contexts
    _client: Upstream
    _opened: tuple[contextlib.AbstractContextManager[Any], Context] | None = None
    _ended: bool = False

    def context(self) -> Context:
        """Return the call's context. Raises CancelledError if the call has ended without one."""
        if self._opened is None:
            if self._ended:
                raise asyncio.CancelledError
            self._opened = self._contexts.open(self.exchange)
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
        return shape_answer(method, answer, self._client.protocol_version or "")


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


class Owner:
    """Takes what an upstream says that belongs to no known call, and gives it to the user whose connection it is.

    Once a second user has used the connection, such a message could be anyone's, and it goes to nobody.
    """

    log_level = None
    needs_stateless = False

    def __init__(self, contexts: Contexts, *, declares_roots: bool) -> None:
        self.client_capabilities = _DECLARED | ({"roots": {"listChanged": True}} if declares_roots else {})
        self.calls: dict[Caller, None] = {}
        self.client: Upstream  # The connection sets this.
        self.on_other: Callable[[str, dict[str, Any]], None] = lambda method, params: None  # Unknown notifications.
        self._contexts = contexts
        self._has_declared = False
        self._user: object = _NOBODY
        self._mixed = False
        self._sessions: weakref.WeakKeyDictionary[Session, bool] = weakref.WeakKeyDictionary()  # True: gives roots.
        self._has_asked_for_roots = False
        self._roots_of: Any = None
        self._roots_given = asyncio.Event()

    @property
    def is_used(self) -> bool:
        """Whether any caller has used the connection."""
        return self._user is not _NOBODY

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
            if self.is_used:
                self._mixed = True
                self._sessions.clear()
                return
            self._user = user
        if session and (gives_roots or session not in self._sessions):
            self._sessions[session] = gives_roots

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
            if caller.log_level is not None and caller.exchange.live.task:
                return await caller.log(level, data, logger=logger, meta=meta)
        params = types.log_params(level, data, logger) | ({"_meta": meta} if meta else {})
        for session in self._listening():
            if session.listener and types.SEVERITY[level] >= types.SEVERITY[session.log_level]:
                session.listener.push(messages.notification(types.LOG, params))

    def tell_completed(self, params: dict[str, Any]) -> None:
        """Pass on that the user is done with a page. Only one revision has this notification."""
        for session in self._listening():
            if session.listener and session.version == "2025-11-25":
                session.listener.push(messages.notification(ELICITATION_COMPLETE, params))

    def tell(self, method: str, params: dict[str, Any]) -> None:
        """Pass an extension's notification to the user's latest running call, or else to their standing streams."""
        if self._mixed:
            return
        data = messages.notification(method, params or None)
        for caller in reversed(self.calls):
            if (live := caller.exchange.live).task and live.channel.open:
                spawn(live.channel.emit(data))
                return
        for session in self._listening():
            if session.listener:
                session.listener.push(data)

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Put a question to one of the user's clients that can answer it. Raises `RpcError` if there is none."""
        if self._mixed:
            raise RpcError(errors.METHOD_NOT_FOUND, "The gateway cannot tell which caller this question is for.")
        self._has_asked_for_roots |= method == "roots/list"
        needed = types.ASKS[method]
        for caller in reversed(list(self.calls)):
            if caller in self.calls and needed in caller.client_capabilities:
                try:
                    return await self._ask(caller, method, params)
                except _CallEnded:
                    if caller.cancelled:  # The user has given up, and is not asked again.
                        raise
        for session in reversed(self._listening()):
            exchange = Exchange(None, method, messages.EMPTY, _StandingStream(session))
            exchange.session, exchange.version = session, session.version
            declared = session.capabilities if self._sessions.get(session) else without_roots(session.capabilities)
            caller = Caller(exchange, declared, None, False, self._contexts, self.client)
            if needed in caller.client_capabilities:
                try:
                    return await self._ask(caller, method, params)
                finally:
                    caller.end()
        problem = f"The gateway has no caller now that has declared the client capability `{needed}`."
        raise RpcError(errors.METHOD_NOT_FOUND, problem)

    async def _ask(self, caller: Caller, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if method != "roots/list":
            return await caller.ask(method, params)
        self._roots_of = _whose_roots(caller.exchange)
        try:
            return await caller.ask(method, params)
        finally:
            self._roots_given.set()

    def has_old_roots(self, caller: Caller) -> bool:
        """Tell whether the upstream keeps roots, and has not been given those that this caller has now."""
        return self._has_asked_for_roots and caller.gives_roots and self._roots_of != _whose_roots(caller.exchange)

    async def renew_roots(self, caller: Caller) -> None:
        """Tell the upstream that the roots have changed, and give it a moment to ask for them ahead of the call."""
        self._roots_of = _whose_roots(caller.exchange)
        self._roots_given = given = asyncio.Event()
        await self.client.notify("notifications/roots/list_changed")
        with contextlib.suppress(TimeoutError, RpcError):
            async with asyncio.timeout(_ROOTS_WAIT):
                await given.wait()
                await self.client.ping()  # The upstream reads the answer before it reads this.


def _whose_roots(exchange: Exchange) -> tuple[Any, ...]:
    return (exchange.session.id, exchange.session.roots_changes) if exchange.session else ()
