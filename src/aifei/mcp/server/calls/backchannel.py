"""The way from one running handler back to its client: reports, log messages and questions."""

import asyncio
import os
from typing import Any, TypeVar

import msgspec

from ....concurrency import settle, spawn
from ....functions import to_json
from ...protocol import messages, types
from ...protocol.errors import INVALID_PARAMS, RpcError, ToolError, explained
from ...protocol.shaping import shape_progress, shape_question
from ..core.exchange import DetachedCall, Exchange
from ..core.session import Session

T = TypeVar("T")

_EXPIRED = "The client cannot be asked: the token of this call has expired."


class Backchannel:
    """What stands behind a `Context`. It is used as a context manager around the handler that it belongs to.

    `logs` says whether the server has the logging capability, and `answer_timeout` bounds the wait for an answer.
    """

    _reported = float("-inf")
    _over = False
    _interrupted = False
    _params: dict[str, Any] | None = None
    _awaited: frozenset[asyncio.Future[Any]] = frozenset()  # The answers to its open questions.

    def __init__(self, exchange: Exchange, logs: bool, answer_timeout: float) -> None:
        self.exchange = exchange
        self.loop = exchange.loop
        self._call = exchange.state.call
        self._logs, self._answer_timeout = logs, answer_timeout

    def __enter__(self) -> "Backchannel":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        # A thread cannot be interrupted and may still be running. It is told, and released from any wait.
        self._over, self._interrupted = True, kind is asyncio.CancelledError
        for answer in self._awaited:
            answer.cancel()

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for the handler any more, for any reason."""
        return self._interrupted or (self._call or self.exchange.state).cancelled

    @property
    def _is_muted(self) -> bool:
        """Whether the client hears of this call under a token that has expired. A task's poll has its own token."""
        return self.exchange.live.state.muted and not (self._call and self._call.as_task)

    @property
    def params(self) -> dict[str, Any]:
        """The request's parameters, decoded on first use."""
        if self._params is None:
            self._params = msgspec.json.decode(self.exchange.raw, type=dict)
        return self._params

    @params.setter
    def params(self, params: dict[str, Any]) -> None:
        self._params = params

    def changed_params(self) -> msgspec.Raw | None:
        """Return `params` encoded, if they were changed. Otherwise the original bytes stand, with all their digits."""
        if self._params is None:
            return None
        encoded = to_json(self._params)
        return None if encoded == to_json(msgspec.json.decode(self.exchange.raw)) else msgspec.Raw(encoded)

    @property
    def log_level(self) -> str | None:
        """The lowest level that the client wants, or None if it wants no log."""
        live = self.exchange.live
        return (live.session or live.meta).log_level if self._logs else None

    async def progress(
        self, progress: float, total: float | None, message: str | None, meta: dict[str, Any] | None = None
    ) -> None:
        """Send a progress report, if it rises and the client wants reports."""
        params = None
        if progress > self._reported:
            self._reported = progress
            report = shape_progress(progress, total, self._redacted(message), self.exchange.version)
            if self.exchange.on_progress:
                self.exchange.on_progress(report)
            else:
                params = self._report(report, self._redacted(meta))
        await self.notify("notifications/progress", params)

    def _report(self, report: dict[str, Any], meta: dict[str, Any] | None) -> dict[str, Any] | None:
        """Keep a report for a task's status, and return its notification's parameters if the client wants one."""
        if self._call:
            self._call.report(report)
        if (token := self.exchange.live.meta.progress_token) is None:
            return None
        if self._is_muted:  # A host that hears nothing gives the call up, so it still gets the bare count.
            return {"progressToken": token, "progress": report["progress"]}
        return {"progressToken": token, **report} | ({"_meta": meta} if meta else {})

    async def log(
        self, level: types.LogLevel, data: Any, logger: str | None, meta: dict[str, Any] | None = None
    ) -> None:
        """Send a log message, if the client wants that level."""
        params, lowest = types.log_params(level, data, logger), self.log_level
        if meta:
            params["_meta"] = meta
        wanted = lowest is not None and types.SEVERITY[level] >= types.SEVERITY[lowest]
        params = self._redacted(params) | {"level": level} if wanted else params
        await self.notify(types.LOG, params if wanted and not self._is_muted else None)

    async def notify(self, method: str, params: dict[str, Any] | None) -> None:
        """Send a notification on the request that is open, if there is one and `params` is not None."""
        live = self.exchange.live
        if self._over and self.cancelled:
            raise asyncio.CancelledError  # This stops a plain function that nobody waits for any more.
        if params and live.state.task and not live.state.cancelled and not (self._call and self._call.as_task):
            params = self._tagged(params) if method == types.LOG else params
            await live.channel.emit(messages.notification(method, params))
        await asyncio.sleep(0)  # This lets the message go out, and a cancellation come in.

    def _redacted(self, value: T) -> T:
        """Return a value without what the patterns of `redact` match."""
        for blanker in self.exchange.blankers:
            value = msgspec.json.decode(blanker.in_json(to_json(value)))
        return value

    def _tagged(self, params: dict[str, Any]) -> dict[str, Any]:
        """Name the request that a message belongs to, where all requests share one stream and nothing else says so."""
        live, meta = self.exchange.live, params.get("_meta")
        if not live.channel.persistent:
            return params
        return params | {"_meta": (meta if isinstance(meta, dict) else {}) | {messages.REQUEST_KEY: live.id}}

    async def ask(self, method: str, params: dict[str, Any], key: str | None) -> dict[str, Any]:
        """Ask the client a question in its wire form, and return the answer likewise."""
        exchange, session = self.exchange, self.exchange.session
        if self._over:
            raise asyncio.CancelledError
        if session and session.id is None:
            raise ToolError("This server keeps no sessions, so it cannot ask a client this old. It needs redis=.")
        if self._is_muted:
            raise ToolError(_EXPIRED)
        params = self._redacted(shape_question(method, params, exchange.capabilities, exchange.version))
        exchange.state.asked = exchange.live.state.asked = True
        answer = self.loop.create_future()
        self._awaited |= {answer}
        if exchange.user and exchange.request:
            watch = spawn(self._withdraw_after_expiry(answer))
            answer.add_done_callback(lambda _: watch.cancel())
        try:
            if exchange.keeps_permits:
                self._give_way(answer)
            with exchange.waiting_for_answer():
                if session:
                    result = await self._ask_in_session(session, method, params, answer)
                elif self._call:
                    result = await self._ask_in_call(self._call, method, params, key, answer)
                else:
                    raise RuntimeError("A stateless client can be asked only from a tool, a prompt or a resource.")
        finally:
            self._awaited -= {answer}
            answer.cancel()
            await self.take_permits_back()
        await exchange.state.confirm_rights()  # Minutes may have passed since the call was admitted.
        if not isinstance(result, dict):
            raise invalid_answer(types.ASKS[method], "Expected `object`")
        return result

    async def _withdraw_after_expiry(self, answer: asyncio.Future[Any]) -> None:
        """Fail a question once its user has had no good token for one to two tenths of `answer_timeout`.

        Many clients refresh a token only when they send the answer, so it is not done at once. The call goes on to its
        end, and a client that comes back later still gets the outcome.
        """
        while True:
            was_muted = self._is_muted
            await asyncio.sleep(self._answer_timeout / 10)
            if was_muted and self._is_muted:
                return settle(answer, error=ToolError(_EXPIRED))

    async def take_permits_back(self) -> None:
        """Wait for the permits that were lent. A handler may also go on after a question has failed."""
        if not (self._over or self.cancelled):
            # The call that has the permit now may be waiting for this same upstream, which waits for the answer.
            is_relayed = (entry := self.exchange.record.entry) is not None and entry.upstream is not None
            for permit in self.exchange.permits:
                await permit.acquire_again(at_once=is_relayed)

    def _give_way(self, answer: asyncio.Future[Any]) -> None:
        """Have a question withdrawn once it would keep others waiting. Raises `ToolError` if some wait already.

        Its function cannot lend the only thread: another call would run in the middle of its transaction.
        """
        for permit in self.exchange.permits:
            permit.give_way(answer)
        if answer.done():
            answer.result()

    async def _ask_in_call(
        self, call: DetachedCall, method: str, params: dict[str, Any], key: str | None, answer: asyncio.Future[Any]
    ) -> Any:
        try:
            async with asyncio.timeout(self._answer_timeout if call.as_task else None):  # Parking bounds the others.
                return await call.ask(method, params, key, answer)
        except TimeoutError:
            raise self._unanswered() from None

    def _unanswered(self) -> ToolError:
        return ToolError(f"The client did not answer within {self._answer_timeout:g} s (Limits.answer_timeout).")

    async def _ask_in_session(
        self, session: Session, method: str, params: dict[str, Any], answer: asyncio.Future[Any]
    ) -> Any:
        channel, limit = self.exchange.channel, self._answer_timeout
        if not channel.open:
            raise ToolError("The client cannot be asked: it is not reading an event stream for this call.")
        id = int.from_bytes(os.urandom(4)) >> 1  # Not a counter, because other workers ask in this session too.
        session.asked[id] = answer
        try:
            async with asyncio.timeout(limit):
                await channel.emit(messages.request(id, method, self._tagged(params)))
                reply: messages.Message = await answer
        except (TimeoutError, ToolError, asyncio.CancelledError) as stop:
            spawn(channel.emit(messages.notification("notifications/cancelled", {"requestId": id})))
            if isinstance(stop, TimeoutError):
                raise self._unanswered() from None
            raise
        finally:
            del session.asked[id]
        if reply.error:
            raise ToolError(f"The client could not answer: {explained(reply.error.exception())}")
        return msgspec.json.decode(reply.result)


def invalid_answer(name: str, problem: object) -> RpcError:
    """Make the error for an answer that does not fit its question, which is the client's fault."""
    return RpcError(INVALID_PARAMS, f"The client's {name} answer is invalid: {problem}")
