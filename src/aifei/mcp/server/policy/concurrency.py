"""The policy that bounds how many calls run at once: of one entry, of one source, or of the whole server."""

import asyncio
import weakref
from typing import Any

from ....concurrency import Account, FairQueue, Threads, settle
from ...protocol.errors import ToolError
from ..catalog.entry import Entry
from ..core.exchange import Exchange, Result, replace
from ..core.methods import Handler

_WITHDRAWN = "The question was withdrawn, since another user's call needs the only thread (max_concurrency). Try again."


class _FairSemaphore:
    """Lets `limit` calls through at once. Users take turns, so one user's queue does not hold up the others."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0
        self._waiting = FairQueue[asyncio.Future[None]]()
        self._asking: dict[asyncio.Future[Any], Exchange] = {}  # The open questions of calls that keep their permits.
        # A cancelled plain function goes on in its thread. With threads of its own, the limit holds for that one too.
        self._threads = Threads(limit, lends_places=limit > 1, by_user=False)

    def around(self, rest: Handler) -> Handler:
        """Wrap a handler in this limit. Its plain functions get the threads of the lowest limit around them."""

        async def run(exchange: Exchange) -> Result:
            account, threads = exchange.account, exchange.threads
            if self._held >= self._limit and exchange.state.call:
                await exchange.state.call.begin()  # A task gets its id before it waits.
            await self.acquire(account)
            permit = _Permit(self, exchange)
            if threads is None or self._limit <= threads.limit:
                threads = self._threads
            try:
                return await rest(replace(exchange, permits=(*exchange.permits, permit), threads=threads))
            finally:
                permit.end()

        return run

    async def acquire(self, account: Account, *, has_begun: bool = False) -> None:
        """Wait for a permit. A call that has begun goes ahead of its user's other calls."""
        if self._held < self._limit:
            self._held += 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.add(account, turn, first=has_begun)
        self._withdraw_questions()
        try:
            await turn
        except BaseException:
            if not self._waiting.remove(account, turn) and not turn.cancelled():
                self.release()  # Its turn had just come, and goes to the next.
            raise

    def overdraw(self) -> None:
        """Take a permit even if none is free. No call starts until there is room again."""
        self._held += 1

    def give_way(self, answer: asyncio.Future[Any], exchange: Exchange) -> None:
        """Fail the wait for an answer as soon as another person's call waits for a permit."""
        self._asking[answer] = exchange
        answer.add_done_callback(self._asking.pop)
        self._withdraw_questions()

    def _withdraw_questions(self) -> None:
        for answer, exchange in self._asking.items():
            if self._others_wait(exchange):
                settle(answer, error=ToolError(_WITHDRAWN))

    def _others_wait(self, exchange: Exchange) -> bool:
        """Tell whether a call is waiting that may be another person's. Over HTTP, any caller with no user may be."""
        is_unknown = exchange.account is None and exchange.request is not None
        return any(is_unknown or other != exchange.account for line in self._waiting.lines.values() for other in line)

    def release(self) -> None:
        """Give a permit to the next call that waits, or else back."""
        while self._held <= self._limit and self._waiting.lines and (next_up := self._waiting.pop()):
            if not (turn := next_up[1]).cancelled():
                turn.set_result(None)
                return
        self._held -= 1


class _Permit:
    """The permit of one call. It is free for others while any question of that call is open."""

    __slots__ = ("_acquiring", "_ended", "_exchange", "_held", "_questions", "_semaphore")

    def __init__(self, semaphore: _FairSemaphore, exchange: Exchange) -> None:
        self._semaphore, self._exchange = semaphore, exchange
        self._held, self._ended, self._questions = True, False, 0
        self._acquiring: asyncio.Lock | None = None

    def pause(self) -> None:
        self._questions += 1
        self._release()

    def resume(self) -> None:
        self._questions -= 1

    def give_way(self, answer: asyncio.Future[Any]) -> None:
        self._semaphore.give_way(answer, self._exchange)

    async def acquire_again(self, *, at_once: bool) -> None:
        self._acquiring = self._acquiring or asyncio.Lock()
        async with self._acquiring:
            if not (self._held or self._questions or self._ended):
                if at_once:
                    self._semaphore.overdraw()
                else:
                    await self._semaphore.acquire(self._exchange.account, has_begun=True)
                self._held = True
                if self._questions or self._ended:
                    self._release()

    def end(self) -> None:
        self._ended = True
        self._release()

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._semaphore.release()


class ConcurrencyLimits:
    """Applies `max_concurrency`. `overall` is the limit of the whole server.

    The calls that are running under an `earlier` policy go on counting against each limit that has not changed.
    """

    def __init__(self, overall: int | None, earlier: "ConcurrencyLimits | None" = None) -> None:
        # Entries are replaced while their calls run, so these are kept by name for as long as anything uses them.
        self._semaphores: weakref.WeakValueDictionary[Any, _FairSemaphore] = (
            earlier._semaphores if earlier else weakref.WeakValueDictionary()
        )
        self._overall = self._semaphore((), overall)

    def __call__(self, entry: Entry, rest: Handler) -> Handler:
        """Wrap the run of an entry in each limit that applies to it."""
        source = entry.source
        own = self._semaphore((source.key, entry.listing.key, entry.name), entry.settings.get("max_concurrency"))
        shared = self._semaphore((source.key,), source.settings.get("max_concurrency"))
        # An entry that calls others would wait for ever for the permit that it holds itself.
        overall = None if entry.delegates else self._overall
        # The narrowest is outermost, so that a call which waits for it holds no wider permit.
        for semaphore in filter(None, (overall, shared, own)):
            rest = semaphore.around(rest)
        return rest

    def _semaphore(self, key: tuple[Any, ...], limit: int | None) -> _FairSemaphore | None:
        return self._semaphores.setdefault((*key, limit), _FairSemaphore(limit)) if limit else None
