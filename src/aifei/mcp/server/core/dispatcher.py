"""The one path from a message to its reply, for every transport and both eras."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

import msgspec

from ....concurrency import Account, current_user
from ....functions import to_json
from ...protocol import messages
from ...protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from ...protocol.shaping import GEMINI_CLI, shape_for_gemini_cli, stamp_result
from ...protocol.types import Implementation
from ...protocol.versions import BATCH_VERSION
from ..limits import Limits, unavailable
from .admission import Admission
from .budgets import SMALL, Budgets, Claim
from .errors import as_rpc_error, drop_frames
from .exchange import CallState, Exchange, Mode
from .identity import Request, User
from .session import Channel, Session
from .width import has_more_values

_DROPPED = "The call ran, but its result was dropped: the replies of batches are too large (Limits.max_unread)."

Notice = Callable[[Session, messages.Message], Awaitable[None]]


def _is_gemini_cli(session: Session | None) -> bool:
    return session is not None and session.client_info is not None and session.client_info.name == GEMINI_CLI


class Dispatcher:
    """Admits a request, passes it through its method's pipeline, and encodes the outcome.

    `notice` is given a client's answers and notifications. Each of `on_refused` is called for a request that is
    refused before the stages that observe could see it.
    """

    def __init__(
        self, admission: Admission, notice: Notice, info: Implementation, limits: Limits, budgets: Budgets
    ) -> None:
        self.budgets = budgets
        self.running: dict[CallState, Claim | None] = {}
        # Counting a call by its user takes a tenth of a small call's time, so it starts when the table begins to fill.
        self._uncounted = limits.max_calls // 16
        self.accepting = True
        self.on_refused: list[Callable[[Exchange, RpcError], None]] = []
        self._admission, self._notice, self._limits = admission, notice, limits
        self.introduce(info)

    def introduce(self, info: Implementation) -> None:
        """Name the server so in each stateless result. Icons may be large, so only `server/discover` has them."""
        self._whole_identity = {messages.SERVER_INFO_KEY: msgspec.Raw(to_json(info))}
        self._identity = {messages.SERVER_INFO_KEY: msgspec.Raw(to_json(msgspec.structs.replace(info, icons=None)))}

    def decode(self, data: bytes) -> messages.Message | list[msgspec.Raw]:
        """Read what a client has sent. Raises `BadMessage`, also if it is so wide that it would hold up others."""
        if len(data) > (most := self._limits.max_values) and has_more_values(data, most):
            problem = f"Invalid request: a message has at most {most} values (Limits.max_values)"
            raise messages.BadMessage(INVALID_REQUEST, problem, messages.id_at_start(data))
        return messages.decode(data)

    def _count(self, account: Account) -> Claim:
        if len(self.running) >= self._limits.max_calls:
            raise self.budgets.calls.refusal()
        return self.budgets.calls.claim(account, 1)

    def release(self, state: CallState) -> None:
        """Stop counting a request as a call in flight."""
        if claim := self.running.pop(state, None):
            claim.release()

    def receive(
        self,
        message: messages.Message | list[msgspec.Raw],
        channel: Channel,
        request: Request | None,
        user: User | None,
        task: asyncio.Task[Any] | None = None,
    ) -> Awaitable[bytes | None]:
        """Give the reply to anything that a client may send, if it needs one. A bad batch raises `RpcError`.

        `task` is the running task, if the caller has it at hand.
        """
        if isinstance(message, list):
            return self._answer_batch(message, channel, request, user)
        if message.method is not None and message.id is not msgspec.UNSET:
            return self.answer(CallState(message.id, message.method, channel, user, request, task), message.params)
        return self._pass_on(message, channel)

    async def _pass_on(self, message: messages.Message, channel: Channel) -> None:
        if channel.session:
            await self._notice(channel.session, message)

    async def _answer_batch(
        self, members: list[msgspec.Raw], channel: Channel, request: Request | None, user: User | None
    ) -> bytes | None:
        if channel.session is None or channel.session.version != BATCH_VERSION:
            raise RpcError(INVALID_REQUEST, f"Invalid request: only revision {BATCH_VERSION} has batches")
        if not 0 < len(members) <= self._limits.max_batch:
            raise RpcError(INVALID_REQUEST, f"Invalid request: a batch has 1 to {self._limits.max_batch} messages")

        async def one(member: msgspec.Raw) -> bytes | None:
            try:
                if isinstance(message := messages.decode(member), list):
                    raise messages.BadMessage(INVALID_REQUEST, "Invalid request: a batch inside a batch")
            except messages.BadMessage as error:
                return messages.failure(error.id, error)
            reply = await self.receive(message, channel, request, user)
            if reply and len(reply) > SMALL:  # It cannot wait for room, since all replies leave together.
                size = unread.amount + 2 * len(reply)  # Joining them makes a copy.
                if size > self._limits.max_unread or not unread.fits(size):
                    return messages.failure(cast(messages.RequestId, message.id), RpcError(INTERNAL_ERROR, _DROPPED))
                unread.resize(size)
            return reply

        with self.budgets.replies.claim(user.id if user else None) as unread:
            replies = [reply for reply in await asyncio.gather(*map(one, members)) if reply]
        return b"[%b]" % b",".join(replies) if replies else None

    async def answer(self, state: CallState, params: msgspec.Raw) -> bytes | None:
        """Return the encoded reply to a request, or None if the client cancelled it."""
        if (task := state.task) is None:
            task = state.task = asyncio.current_task()
        if session := state.channel.session:
            session.running[state.id] = state
        exchange = None
        try:
            if not self.accepting:
                raise unavailable("The server is shutting down.")
            method, admitted = self._admission.admit(state, params)
            self._begin(admitted)
            exchange = admitted
            result = await method.run(exchange)
            if state.stateless:
                identity = self._whole_identity if state.method == "server/discover" else self._identity
                stamp_result(result, identity, method.cacheable, state.record.cache_hints)
            elif state.method == "tools/call" and _is_gemini_cli(session):
                result = shape_for_gemini_cli(result)
            if not state.cancelled:
                return messages.success(state.id, result)
        except BaseException as error:
            if not state.cancelled:
                self._fail(state, error, exchange, params)
        finally:
            state.task = None
            self.release(state)
            if session:
                session.running.pop(state.id, None)
        if state.cancelled and task and task.uncancel():
            raise asyncio.CancelledError  # The task's host has cancelled it too.
        return messages.failure(state.id, state.error) if state.error else None

    def _begin(self, exchange: Exchange) -> None:
        """Count a request as a call in flight. Raises `RpcError` if its caller has no room for one."""
        budgets = self.budgets
        account = exchange.account if exchange.user or exchange.meta.caller is not None else None
        # Setting the variable takes time, which is saved while it would stay None.
        if account is not None or budgets.has_users or current_user.get() is not None:
            current_user.set(budgets.account(account))
        if budgets.replies.shares.used and not budgets.replies.fits(exchange.owner):
            raise budgets.replies.refusal()
        self.running[exchange.state] = None if len(self.running) < self._uncounted else self._count(account)

    def _fail(self, state: CallState, error: BaseException, exchange: Exchange | None, params: msgspec.Raw) -> None:
        """Keep the error for the reply. `exchange` is None if the request has not reached the pipeline."""
        try:
            state.error = as_rpc_error(error, state)
        finally:
            del error  # An error that is raised again holds this frame, which must not hold it in turn.
        drop_frames(state.error)
        if exchange is None or (state.mode is Mode.RESUMED and not state.record.ran):
            for watcher in self.on_refused:
                watcher(exchange or self._admission.refused(state, params), state.error)
