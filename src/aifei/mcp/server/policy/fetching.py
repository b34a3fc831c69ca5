"""The policy that bounds the bytes of answers that are arriving from APIs and upstreams."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from msgspec import Struct

from ....concurrency import Account, Shares, settle
from ....concurrency.room import room
from ..catalog.entry import Entry
from ..core.budgets import Budgets
from ..core.exchange import Exchange
from ..core.methods import Handler
from ..limits import Limits

T = TypeVar("T")

_RECHECK = 0.1  # Nobody tells us when a client has read its replies.


class Fetching:
    """Stops reading a user's answers while they fill that user's share, or while the user's replies are not being read.

    The call has run by then, so its answer waits and is not refused. Unfinished answers could wait for each other for
    ever. So one answer of a user may be read to its end beyond the share, and a few users may do that at once.
    """

    def __init__(self, budgets: Budgets, limits: Limits) -> None:
        self._budgets, self._total = budgets, limits.max_unread // 4
        self._shares = Shares()
        self._finishing: dict[Account, _Answer] = {}
        self._most_finishing = max(limits.max_unread / 2 / max(limits.max_message, 1), 1)
        self._freed: asyncio.Future[None] | None = None

    def __call__(self, entry: Entry, rest: Handler) -> Handler:
        """Wrap the run of an entry that another server or an API answers."""
        return rest if entry.source is Entry.source else self.paced(rest)  # The first is the server's own.

    def paced(self, rest: Callable[[Exchange], Awaitable[T]]) -> Callable[[Exchange], Awaitable[T]]:
        """Wrap what fetches an answer for a request."""

        async def run(exchange: Exchange) -> T:
            token = room.set((answer := _Answer(self, exchange, asyncio.current_task(exchange.loop))).hold)
            try:
                return await rest(exchange)
            finally:
                answer.task = answer.exchange = None
                if answer.size:
                    self.resize(answer, 0)
                room.reset(token)

        return run

    async def wait_for_room(self, answer: "_Answer", size: int) -> None:
        """Count an answer at this size, and return when more of it may be read."""
        if not answer.size and (exchange := answer.exchange):
            answer.account, answer.owner = self._budgets.account(exchange.account), exchange.owner
        self.resize(answer, size)
        while size and not self._may_grow(answer):
            if self._freed is None or self._freed.done() or self._freed.get_loop() is not asyncio.get_running_loop():
                self._freed = asyncio.get_running_loop().create_future()
                asyncio.get_running_loop().call_later(_RECHECK, settle, self._freed)
            await asyncio.shield(self._freed)

    def _may_grow(self, answer: "_Answer") -> bool:
        account, finishing = answer.account, self._finishing
        if finishing.get(account) is answer:
            return True
        if not self._budgets.replies.fits(answer.owner):
            return False
        if self._shares.fits(self._total, account):
            return True
        if len(finishing) < self._most_finishing:
            return finishing.setdefault(account, answer) is answer
        return False

    def resize(self, answer: "_Answer", size: int) -> None:
        """Count an answer at this size. One that shrinks has been passed on."""
        self._shares.add(answer.account, size - answer.size)
        if size < answer.size:
            if self._finishing.get(answer.account) is answer:
                del self._finishing[answer.account]
            if self._freed:
                settle(self._freed)
        answer.size = size


class _Answer(Struct, eq=False):
    """What has arrived of the answer to one call.

    A connection that the call opens keeps its context, and so this. It therefore forgets a call that has ended.
    """

    fetching: Fetching
    exchange: Exchange | None
    task: asyncio.Task[Any] | None
    size: int = 0
    account: Account = None  # This and the owner are looked up when the first bytes are counted.
    owner: str | None = None

    async def hold(self, size: int) -> None:
        # A task that the call has started may read a stream that other calls share, and must not wait for this one.
        if (size or self.size) and asyncio.current_task() is self.task:
            await self.fetching.wait_for_room(self, size)
