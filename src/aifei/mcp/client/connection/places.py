"""How many HTTP requests may be in flight, and the queue of those that have to wait."""

import asyncio
import sys
from collections import OrderedDict
from collections.abc import Callable

from ....concurrency import Shares

Turn = asyncio.Future[Callable[[], None]]


class Places:
    """Bounds the requests in flight, so that one user's flood leaves room for the others.

    Half of the places are common: while `common` is above zero, a request takes one by lowering it, and nobody asks
    whose request it is. It gives the place back with `release`. The other half is divided by the rule of `Shares`.
    Users who have to wait take turns, and each one's requests keep their order.
    """

    def __init__(self) -> None:
        total = _most_requests()
        self._reserve = total // 2
        self.common = total - self._reserve
        self._shares = Shares()
        self._waiting: OrderedDict[str | None, OrderedDict[Turn, None]] = OrderedDict()

    def release(self) -> None:
        """Give back a common place."""
        self.common += 1
        if self._waiting:
            self._hand_over()

    async def wait(self, user: str | None) -> Callable[[], None]:
        """Get a place when no common one is free. Returns the function that gives it back."""
        if user not in self._waiting and (release := self._take(user)):
            return release
        turn: Turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(user, OrderedDict())[turn] = None
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._leave_queue(user, turn)
            else:  # The place had already been handed over.
                turn.result()()
            raise

    def _take(self, user: str | None) -> Callable[[], None] | None:
        if self.common:
            self.common -= 1
            return self.release
        if not self._shares.fits(self._reserve, user):
            return None
        self._shares.add(user, 1)

        def release() -> None:
            self._shares.add(user, -1)
            self._hand_over()

        return release

    def _hand_over(self) -> None:
        """Give free places to those who wait. A user who is served, or whose share is used up, goes to the back."""
        passed_over = 0
        while passed_over < len(self._waiting) and (self.common or self._shares.used < self._reserve):
            user, turns = next(iter(self._waiting.items()))
            if (turn := next(iter(turns))).cancelled():
                self._leave_queue(user, turn)
                continue
            self._waiting.move_to_end(user)
            if release := self._take(user):
                self._leave_queue(user, turn)
                turn.set_result(release)
                passed_over = 0
            else:
                passed_over += 1

    def _leave_queue(self, user: str | None, turn: Turn) -> None:
        if turns := self._waiting.get(user):
            turns.pop(turn, None)
            if not turns:
                del self._waiting[user]


def _most_requests() -> int:
    """Return half of the process's descriptors, since each request needs one and other uses need some too."""
    if sys.platform == "win32":
        return 4096
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(allowed // 2, 1) if allowed > 0 else 4096
