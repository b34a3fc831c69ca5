"""The policy that ends a call which takes too long."""

import asyncio
import contextvars
from collections.abc import Callable

from msgspec import Struct

from ...protocol.errors import ToolError
from ..catalog.entry import Entry
from ..core.exchange import Exchange, Result
from ..core.methods import Handler

_TICK = 0.05


class _Clock(Struct, eq=False):
    """The time that one call has left. It stands still while the call waits for the client's answer."""

    _task: asyncio.Task[Result]
    ends: float
    expired: bool = False
    _questions: int = 0
    _left: float = 0

    def on_wait(self, waiting: bool) -> None:
        self._questions += 1 if waiting else -1
        now = self._task.get_loop().time()
        if waiting and self._questions == 1:
            self._left, self.ends = self.ends - now, float("inf")
        elif not self._questions:
            self.ends = now + self._left

    def expire(self) -> None:
        self.expired, self.ends = True, float("inf")
        self._task.cancel()


class Timeouts:
    """Applies each entry's `timeout`, or else `default`.

    One timer checks all running calls, because a timer for each would cost more than a small call does. A call is
    therefore ended up to 50 ms late.
    """

    def __init__(self, default: float | None) -> None:
        self._default = default
        self._running: dict[asyncio.AbstractEventLoop, set[_Clock]] = {}

    def __call__(self, entry: Entry, rest: Handler) -> Handler:
        """Wrap the run of an entry that has a timeout."""
        if (seconds := entry.settings.get("timeout", self._default)) is None:
            return rest

        async def run(exchange: Exchange) -> Result:
            loop = exchange.loop
            task = asyncio.current_task(loop)
            assert task is not None
            if (clocks := self._running.get(loop)) is None:
                clocks = self._watch(loop)
            clocks.add(clock := _Clock(task, loop.time() + seconds))
            outer = exchange.on_wait  # A gateway's own clock has to stop too.
            exchange.on_wait = clock.on_wait if outer is None else _both(outer, clock)
            try:
                return await rest(exchange)
            except asyncio.CancelledError:
                if not clock.expired or task.cancelling() > 1:
                    raise
                exchange.outcome = "timeout"
                ran = "It may have done part of its work." if exchange.ran else "It had not started."
                raise ToolError(f"{entry.name} did not finish within {seconds:g} s (timeout). {ran}") from None
            finally:
                clocks.discard(clock)
                exchange.on_wait = outer
                if clock.expired:
                    task.uncancel()

        return run

    def _watch(self, loop: asyncio.AbstractEventLoop) -> set[_Clock]:
        for ended in [known for known in list(self._running) if known.is_closed()]:
            self._running.pop(ended, None)
        loop.call_later(_TICK, self._tick, loop, context=contextvars.Context())
        return self._running.setdefault(loop, set())

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        now, clocks = loop.time(), self._running[loop]
        for clock in [clock for clock in clocks if clock.ends <= now]:
            clock.expire()
        if clocks:
            loop.call_later(_TICK, self._tick, loop)
        else:
            del self._running[loop]


def _both(outer: Callable[[bool], None], clock: _Clock) -> Callable[[bool], None]:
    def on_wait(waiting: bool) -> None:
        outer(waiting)
        clock.on_wait(waiting)

    return on_wait
