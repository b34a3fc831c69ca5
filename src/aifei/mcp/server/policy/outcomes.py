"""The stage that tells the observer how each call ended."""

import asyncio
import time

from ...protocol.errors import (
    FORBIDDEN,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RESOURCE_NOT_FOUND,
    UNAVAILABLE,
    URL_ELICITATION_REQUIRED,
    RpcError,
    ToolError,
)
from ...protocol.reasons import Reason, reason_of
from ...protocol.types import ASKING_METHODS
from ..core.exchange import Exchange, Record, Result
from ..core.methods import Handler, Method
from ..core.observer import Observer
from .call_ids import identified, identifying

_REASON_OF_CODE = {
    FORBIDDEN: Reason.FORBIDDEN,
    UNAVAILABLE: Reason.BUSY,
    METHOD_NOT_FOUND: Reason.UNKNOWN_NAME,
    RESOURCE_NOT_FOUND: Reason.UNKNOWN_NAME,
    URL_ELICITATION_REQUIRED: Reason.CREDENTIAL_NEEDED,
}


class Outcomes:
    """Reports every tool call, read and prompt to an observer, and any other request that is refused."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def stage(self, method: Method, rest: Handler) -> Handler:
        """Wrap the rest of a method's pipeline."""
        is_call = method.name in ASKING_METHODS

        async def run(exchange: Exchange) -> Result:
            started, record, result = time.perf_counter(), exchange.record, None
            outcome, reason = "failed", None
            try:
                result = await rest(exchange)
                outcome = "ok"
                if result.get("isError"):
                    outcome, reason = "error" if record.ran else "refused", record.reason or _by_whom(record)
                return result
            except asyncio.CancelledError:
                replayed = (call := exchange.state.call) and call.replay and exchange.state.asked
                outcome = "input_required" if replayed else "cancelled"
                if is_call and not replayed and (ended := exchange.state.error):  # The server has ended it.
                    reason = _REASON_OF_CODE.get(ended.code)
                    if not exchange.nested:
                        exchange.state.error = identified(ended, exchange.state)
                raise
            except Exception as error:
                if isinstance(error, RpcError) and (error.code == FORBIDDEN or not record.ran):
                    outcome = "refused"
                reason = record.reason or _reason_of(error, exchange)
                raise
            finally:
                if is_call or (outcome == "refused" and not exchange.nested):
                    self._report(exchange, result, outcome, reason, time.perf_counter() - started)

        return identifying(run) if is_call else run

    def refused(self, exchange: Exchange, error: RpcError) -> None:
        """Report a request that was refused before this stage."""
        self._report(exchange, None, "refused", _REASON_OF_CODE.get(error.code, Reason.BAD_REQUEST), 0.0)
        if exchange.method in ASKING_METHODS:
            exchange.state.error = identified(error, exchange.state)

    def _report(
        self, exchange: Exchange, result: Result | None, outcome: str, reason: str | None, seconds: float
    ) -> None:
        if limit := exchange.record.outcome:  # The error that a limit raises says no more than its outcome does.
            outcome, reason = limit, limit if reason == Reason.TOOL_ERROR else reason
        self._observer.finish(exchange, result, outcome, reason, seconds)


def _by_whom(record: Record) -> Reason:
    """Return the reason of an error of which only the author is known."""
    return Reason.UPSTREAM_ERROR if record.entry and record.entry.upstream is not None else Reason.TOOL_ERROR


def _reason_of(error: Exception, exchange: Exchange) -> Reason:
    record = exchange.record
    if not isinstance(error, RpcError):
        return reason_of(error) if isinstance(error, ToolError) else Reason.EXCEPTION
    if error.code == INVALID_PARAMS and exchange.method in ASKING_METHODS:
        return Reason.BAD_ARGUMENTS if record.entry else Reason.UNKNOWN_NAME
    return _REASON_OF_CODE.get(error.code) or (_by_whom(record) if record.ran else Reason.BAD_REQUEST)
