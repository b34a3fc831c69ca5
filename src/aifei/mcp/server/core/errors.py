"""The server's own refusals, and what a caller may learn of a failure."""

import asyncio
import logging
import os
from collections.abc import Collection

from ...protocol.errors import FORBIDDEN, INTERNAL_ERROR, NOTHING_RAN, UNAVAILABLE, RpcError, ToolError
from ...protocol.reasons import OUTAGE_KEY, OUTAGES, CallError, Reason, reason_of
from ...protocol.shaping import shape_error
from ...protocol.types import TextContent
from .exchange import CallState, Exchange, Record, Result
from .identity import User
from .running import running_call_id, with_call_id

Headers = list[tuple[bytes, bytes]]

_log = logging.getLogger("aifei.mcp")
_MOST_SHOWN = 8000
_SEE_LOG = "The server's log has the cause."


class Refusal(RpcError):
    """An error with an HTTP status and headers of its own."""

    def __init__(self, status: int, code: int, message: str, headers: Headers | None = None) -> None:
        super().__init__(code, message)
        self.status, self.headers = status, headers or []


class UserRefusal(Refusal):
    """A 403 for a user whose credential is good. The audit log names them."""

    def __init__(self, user: User, message: str) -> None:
        super().__init__(403, FORBIDDEN, message)
        self.user = user


class MissingScopes(RpcError):
    """The caller lacks some of these scopes. Over HTTP this is a 403 with a challenge that names them."""

    def __init__(self, scopes: Collection[str]) -> None:
        self.scopes = " ".join(sorted(scopes))
        super().__init__(FORBIDDEN, f"This needs the scopes: {self.scopes}.")


class RepeatAfterApproval(ToolError):
    """A call has not run, and its caller is to repeat it once they have approved it on a page."""


def explain(
    error: BaseException, record: Record, what: str, shown: tuple[type[BaseException], ...] = ()
) -> RpcError | ToolError:
    """Return what the caller may know of a failure. Any other exception can hold a secret, so it is only logged.

    The texts of the exceptions in `shown` are passed on too. Raises the error again
    if it is a cancellation of this task, or Ctrl-C.
    """
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    cancelled = isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling()
    if cancelled or isinstance(error, (KeyboardInterrupt, GeneratorExit)):
        try:
            raise error
        finally:
            del error  # The error holds this frame, and the frame must not hold it in turn.
    if isinstance(error, ToolError):
        return error
    if isinstance(error, RpcError) and not error.remote:
        # These codes make a client send the request again, which would run the handler twice.
        if record.ran and error.code in NOTHING_RAN:
            return CallError(error.message, Reason.BUSY if error.code == UNAVAILABLE else Reason.TOOL_ERROR)
        return error
    is_shown = isinstance(error, shown)
    text = f"{type(error).__name__}: {error}"[:_MOST_SHOWN] if is_shown else f"{what} failed. {_SEE_LOG}"
    if is_shown or running_call_id():  # A call that is recorded gets its id further out.
        _log.error("%s failed", what, exc_info=error)
        return CallError(text, Reason.EXCEPTION)
    call_id = os.urandom(8).hex()
    _log.error(with_call_id("%s failed", call_id), what, exc_info=error, extra={"call_id": call_id})
    return CallError(with_call_id(text, call_id), Reason.EXCEPTION)


def drop_frames(error: BaseException) -> None:
    """Make an error that has been dealt with forget where it came from.

    Its frames hold the request, and often the error itself. That reference cycle would keep a large body in memory
    until the garbage collector next runs, which counts objects and not bytes.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None


def as_rpc_error(error: BaseException, state: CallState) -> RpcError:
    """Return the JSON-RPC error that a request's client gets for a failure."""
    known = explain(error, state.record, state.method)
    return shape_error(known if isinstance(known, RpcError) else RpcError(INTERNAL_ERROR, str(known)), state.version)


def failure_result(error: ToolError, exchange: Exchange) -> Result:
    """Return the error result of a tool call. Other methods have no such result, so for them this raises."""
    drop_frames(error)
    reason = exchange.record.reason = exchange.record.reason or reason_of(error)
    if exchange.method != "tools/call":
        raise RpcError(INTERNAL_ERROR, str(error)) from None
    result = {"content": [TextContent(str(error))], "isError": True}
    return result | {"_meta": {OUTAGE_KEY: reason}} if reason in OUTAGES else result
