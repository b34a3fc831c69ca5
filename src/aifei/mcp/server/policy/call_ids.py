"""Puts a call's id into its error and its log lines."""

import logging
from typing import TypeVar

import msgspec

from ....functions import to_json
from ...protocol import messages
from ...protocol.errors import RpcError, ToolError
from ...protocol.reasons import CALL_KEY
from ...protocol.types import TextContent
from ..core.errors import drop_frames, explain
from ..core.exchange import CallState, Exchange, Result
from ..core.methods import Handler
from ..core.running import running, running_call_id, with_call_id

_Error = TypeVar("_Error", bound=RpcError | ToolError)


def name_call(record: logging.LogRecord) -> bool:
    """Add the running call's id to a log record, in its message and as `call_id`. This is a filter that passes all."""
    if not hasattr(record, "call_id") and (call_id := running_call_id()):
        record.msg, record.call_id = with_call_id(record.msg, call_id), call_id
    return True


for _name in "aifei.mcp", "aifei.mcp.outages":
    logging.getLogger(_name).addFilter(name_call)


def identifying(rest: Handler) -> Handler:
    """Wrap a call, so that its log lines and its error have its id. Only the outermost wrapper adds it to the error."""

    async def run(exchange: Exchange) -> Result:
        if (ids := [call_id := exchange.state.call_id]) == running.get():
            return await rest(exchange)
        token = running.set(ids)
        try:
            result = await rest(exchange)
        except Exception as error:
            if exchange.nested and not isinstance(error, RpcError):  # The outer server decides what is shown of it.
                raise
            raise _identified_failure(error, exchange) from None
        finally:
            ids.clear()
            running.reset(token)
        return _identified_result(result, call_id) if result.get("isError") else result

    return run


def identified(error: _Error, state: CallState) -> _Error:
    """Return a copy of an error that names the call. The error itself may be raised for other calls too."""
    copy = type(error).__new__(type(error))
    vars(copy).update(vars(error))
    if isinstance(copy, RpcError):
        copy.message = with_call_id(copy.message, state.call_id)
        copy.args = copy.code, copy.message, copy.data
    else:
        copy.args = (with_call_id(str(error), state.call_id),)
    return copy


def _identified_failure(error: Exception, exchange: Exchange) -> RpcError | ToolError:
    known = explain(error, exchange.record, exchange.method)
    drop_frames(known)  # Only its copy reaches the dispatcher, which would otherwise do this.
    return identified(known, exchange.state)


def _identified_result(result: Result, call_id: str) -> Result:
    """Add the id as a block of its own, because a program may parse the error's text."""
    blocks = msgspec.json.decode(to_json(result.get("content") or []), type=list[msgspec.Raw])
    meta = messages.members(to_json(result.get("_meta") or {}))
    content = [*blocks, TextContent(f"(call id {call_id})")]
    return result | {"content": content, "_meta": meta | {CALL_KEY: call_id}}
