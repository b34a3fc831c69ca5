"""The one entrance of tool calls, prompts and resource reads. It decides the mode of each, and runs it in that mode.

In the handshake era a question travels on the open request, so every call is inline. In the stateless era a request
that meets open questions answers `input_required`. Its call is then parked, or, if it may be replayed, cancelled.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Protocol

from ....concurrency import Account
from ...protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, RpcError
from ...protocol.types import ASKS
from ..core.errors import as_rpc_error
from ..core.exchange import Exchange, Mode, Origin, Record, Result
from ..core.methods import Handler, Method
from ..state.cluster import Cluster
from ..state.sessions import Sessions
from .call import Call, bad_state
from .forwarding import forward
from .large_results import Burst
from .parking import Parking
from .replay import Replay, is_signed

_ASKING = frozenset(ASKS.values())
_KEEPS_NOTHING = "This server keeps nothing between requests, so it cannot ask. It needs "


class Traits(Protocol):
    """What the entrance has to know of a handler."""

    name: str
    replay: bool
    task: bool | str

    @property
    def may_ask(self) -> bool:
        """Whether it may put a question to the client while it runs."""


class TaskRunner(Protocol):
    """What the entrance uses of the Tasks extension."""

    def allowed(self, exchange: Exchange) -> bool:
        """Tell whether this client can follow a task."""

    def require(self, exchange: Exchange) -> None:
        """Raise `RpcError` unless this client can follow a task."""

    async def adopt(self, tool: Origin, record: Record, call: Call) -> Result:
        """Make a call a task, and return the result that tells the client so."""

    def spooled(self, account: Account, result: Result) -> Awaitable[Result] | None:
        """Put a task's large result on disk if it has to wait for room, and return the wait for it."""


class Entrance:
    """The stage of the resume phase.

    `foresee` gives the handler that a request is certain to reach with no question before it, or else None. It only
    saves a call that cannot outlive its request the cost of a task: the outcome is the same in either mode.
    `tasks` gives the Tasks extension, once any tool has turned it on.
    """

    def __init__(
        self,
        cluster: Cluster,
        sessions: Sessions,
        parking: Parking,
        replay: Replay,
        foresee: Callable[[Exchange], Traits | None],
        tasks: Callable[[], TaskRunner | None],
        burst: Burst,
    ) -> None:
        self._burst = burst
        self._foresee, self._tasks = foresee, tasks
        self._cluster, self._sessions, self._parking, self._replay = cluster, sessions, parking, replay

    def stage(self, method: Method, rest: Handler) -> Handler:
        """Put the entrance in front of a method whose requests can bring answers."""

        def enter(exchange: Exchange) -> Awaitable[Result]:
            if exchange.stateless and not exchange.nested:
                params = exchange.params
                if not (exchange.meta.capabilities or params.input_responses) and params.request_state is None:
                    return rest(exchange)  # It brings no answers, and its client can be neither asked nor given a task.
                exchange.state.mode = self._mode_of(exchange)
                if exchange.state.mode is not Mode.INLINE:
                    return self._serve(exchange, rest)
            return rest(exchange)

        return enter if method.takes_answers else rest

    def _mode_of(self, exchange: Exchange) -> Mode:
        params = exchange.params
        if (state := params.request_state) is not None:
            if self._cluster.holder(state):
                return Mode.FORWARDED
            return Mode.DETACHED if is_signed(state) else Mode.RESUMED
        if params.input_responses:
            return Mode.DETACHED
        may_ask = not _ASKING.isdisjoint(exchange.meta.capabilities or ())
        may_be_task = (tasks := self._tasks()) is not None and tasks.allowed(exchange)
        if (may_ask or may_be_task) and (handler := self._foresee(exchange)):
            may_ask, may_be_task = may_ask and handler.may_ask, may_be_task and bool(handler.task)
        return Mode.DETACHED if may_ask or may_be_task else Mode.INLINE

    async def _serve(self, exchange: Exchange, rest: Handler) -> Result:
        if exchange.state.mode is Mode.FORWARDED:
            worker = str(self._cluster.holder(exchange.params.request_state))
            return await forward(self._cluster, exchange, worker, bad_state())
        if exchange.state.mode is Mode.RESUMED:
            return await self._next_result(self._parking.resume(exchange))

        async def work() -> Result:
            if exchange.state.call is None:  # An eager task factory has started this before the `Call` is complete.
                await asyncio.sleep(0)
            try:
                result = await rest(exchange)
            except (Exception, SystemExit) as error:
                raise as_rpc_error(error, exchange.state) from None
            if (later := self._spooled(exchange, result)) is None:
                return result
            del result
            return await later

        call = exchange.state.call = Call(exchange, work())
        if not self._sessions.remembers(exchange):
            call.cannot_wait = _KEEPS_NOTHING + "redis=, or replay=True on this handler."
        return await self._next_result(call)

    def _spooled(self, exchange: Exchange, result: Result) -> Awaitable[Result] | None:
        """Put a finished call's result on disk if there is no memory for it, and return the wait for it."""
        if (call := exchange.state.call) and call.as_task and (tasks := self._tasks()):
            return tasks.spooled(exchange.account, result)
        return self._burst.add(exchange.account, result)

    def require_tasks(self, exchange: Exchange) -> None:
        """Raise `RpcError` if the server has tasks, and this client cannot follow one."""
        if tasks := self._tasks():
            tasks.require(exchange)

    def prepare(
        self, exchange: Exchange, handler: Traits, source: str, check_round: Callable[[Exchange], None]
    ) -> None:
        """Apply what a handler was registered with to a detached call, before its policies.

        `source` is the key of its source. `check_round` raises if a later request, which brings answers, may not go on
        with the call.
        """
        call = exchange.state.call
        assert isinstance(call, Call)
        call.checks.append(check_round)
        state, responses = call.first_params.request_state, call.first_params.input_responses or {}
        call.replay = handler.replay and not call.asked  # Middleware that has asked a question cannot be replayed.
        if call.replay:
            if state:
                self._replay.unseal(state, call, responses)
            else:  # No question has been shown, so these are answers that the caller volunteers.
                call.answers = dict(responses)
            if call.cannot_wait:
                call.cannot_wait = None if self._replay.shared else _KEEPS_NOTHING + "secret=."
        elif state is not None:
            raise bad_state()
        elif responses:
            raise RpcError(INVALID_PARAMS, "inputResponses need the requestState that came with their questions.")
        if handler.task and (tasks := self._tasks()) and tasks.allowed(exchange):
            call.to_task = functools.partial(
                tasks.adopt, Origin(handler.name, source, exchange.source), exchange.record
            )
            call.starts_as_task = handler.task != "manual"

    async def _next_result(self, call: Call) -> Result:
        """Wait until the call has something to say: its result, its questions, or that it is now a task."""
        try:
            while not (call.as_task or call.questions or call.task.done()):
                call.changed.clear()
                await call.changed.wait()
            if call.as_task:
                return dict(call.as_task)
            if not call.task.done() and not (call.replay and self._replay.shared):
                await self._cluster.join()  # The answer may arrive at another worker.
        except BaseException as error:
            call.cancel()
            if isinstance(error, RpcError):  # The handler has run, so this must not look like a refusal.
                raise RpcError(INTERNAL_ERROR, error.message) from None
            raise
        if call.task.done():
            self._burst.count = 0
            result = call.task.result()
            call.exchange.state.call = None  # This cycle would keep a large result until the garbage collector runs.
            return result
        result = {"resultType": "input_required", "inputRequests": call.input_requests}
        if call.replay:
            state = self._replay.seal(call)
            call.cancel()
            return result | {"requestState": state}
        return result | {"requestState": self._parking.park(call)}
