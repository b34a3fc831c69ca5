"""The bounded tables of a server, and each user's share of them."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Awaitable, Iterator

from ....concurrency import Account, Shares, user_of
from ...protocol import messages
from ...protocol.errors import INTERNAL_ERROR, RpcError
from ..limits import Limits, full
from .spool import DROPPED, Confirm, Spool, Spooled, SpoolFull

SMALL = 16 * 1024
"""A message up to this size is not counted in bytes, because `max_calls` bounds those well enough."""


async def _dropped(id: messages.RequestId | None) -> bytes:
    return messages.failure(id, RpcError(INTERNAL_ERROR, DROPPED))


async def _taken_back(spooled: Spooled, id: messages.RequestId | None, confirm: Confirm | None) -> bytes:
    try:
        return await spooled.read(confirm)
    except RpcError as error:
        return messages.failure(id, error)


class Budgets:
    """One `Budget` for each limit that users share."""

    def __init__(self, limits: Limits) -> None:
        self.has_users = False
        self.all: list[Budget] = []
        self.calls = Budget(self, limits, "max_calls", "calls in flight")
        self.uploads = Budget(self, limits, "max_uploads", "bytes of requests in flight")
        self.replies = Budget(self, limits, "max_unread", "bytes of replies that are not being read")
        self.sessions = Budget(self, limits, "max_sessions", "sessions")
        self.streams = Budget(self, limits, "max_streams", "open streams")
        self.subscribed = Budget(self, limits, "max_subscribed", "subscriptions")
        self.parked = Budget(self, limits, "max_parked", "calls that wait for an answer")
        self.tasks = Budget(self, limits, "max_tasks", "tasks")
        self.task_results = Budget(self, limits, "max_task_results", "bytes of results of tasks")
        self.kept = Budget(self, limits, "max_kept", "bytes of kept results")
        self.state = Budget(self, limits, "max_state", "bytes of users' state")
        self.disk = Budget(self, limits, "max_spooled", "bytes that wait on disk")
        self._spool = Spool(self.disk, lambda owner: not self.replies.shares.used or self.replies.fits(owner))

    def spooled(
        self, owner: Account, id: messages.RequestId | None, reply: bytes, confirm: Confirm | None = None
    ) -> Awaitable[bytes] | None:
        """If a large reply has to wait for room among the unread ones, put it on disk, and return the wait for it.

        The caller lets go of the reply before it awaits that. It gives an error instead if the disk has no room either,
        or if `confirm` raises `RpcError` at the end of the wait.
        """
        if not self._spool.is_needed(account := self.account(owner)):
            return None
        try:
            return _taken_back(self._spool.put(account, reply), id, confirm)
        except SpoolFull:
            return _dropped(id)

    def resize(self, limits: Limits) -> None:
        """Take each total from these limits. What is held beyond a smaller one stays until it ends."""
        for budget in self.all:
            budget.total = getattr(limits, budget.limit)

    def account(self, owner: Account) -> Account:
        """Return the name to count an owner under. Once any user has called, those with none get one user's share."""
        if owner is None:
            return "" if self.has_users else None
        if isinstance(owner, tuple):
            return user_of(self.account(owner[0])), owner[1]
        self.has_users = True
        return owner


class Budget:
    """One limit, and what each account holds of it."""

    def __init__(self, budgets: Budgets, limits: Limits, limit: str, what: str) -> None:
        self.total: int = getattr(limits, limit)
        budgets.all.append(self)
        self.shares = Shares()
        self._account, self.limit, self._what = budgets.account, limit, what

    def fits(self, owner: Account, amount: int = 1) -> bool:
        """Tell whether an owner may take this much more."""
        return self.shares.fits(self.total, self._account(owner), amount)

    def claim(self, owner: Account, amount: int = 0) -> "Claim":
        """Take an amount for an owner. Raises `RpcError` if it does not fit."""
        claim = Claim(self, self._account(owner))
        if amount:
            claim.resize(amount)
        return claim

    def refusal(self) -> RpcError:
        """Make the error for something that does not fit."""
        return full(self._what, self.limit)


class Claim:
    """What one thing holds of a budget. As a context manager, it is released at the end of the block."""

    __slots__ = ("_account", "_budget", "amount")

    def __init__(self, budget: Budget, account: Account) -> None:
        self._budget, self._account, self.amount = budget, account, 0

    def fits(self, amount: int) -> bool:
        """Tell whether `resize` would succeed."""
        budget = self._budget
        return amount <= self.amount or budget.shares.fits(budget.total, self._account, amount, self.amount)

    def resize(self, amount: int, *, force: bool = False) -> None:
        """Hold this amount from now on. Raises `RpcError` if it does not fit, unless `force` is set."""
        budget = self._budget
        if not (force or self.fits(amount)):
            raise budget.refusal()
        budget.shares.add(self._account, amount - self.amount)
        self.amount = amount

    def release(self) -> None:
        """Give everything back. A second call does nothing."""
        self.resize(0, force=True)

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        self.resize(0, force=True)


class EvictionOrder:
    """The keys of things that a client may have left behind, by owner, in the order of their last use."""

    def __init__(self) -> None:
        self._used: dict[Account, OrderedDict[str, float]] = {}

    def touch(self, owner: Account, key: str) -> None:
        """Add a key, or note that it is in use."""
        if (keys := self._used.get(owner)) is None:
            keys = self._used[owner] = OrderedDict()
        keys[key] = time.monotonic()
        keys.move_to_end(key)

    def discard(self, owner: Account, key: str) -> None:
        """Forget a key."""
        keys = self._used.get(owner)
        if keys and keys.pop(key, None) is not None and not keys:
            del self._used[owner]

    def idle(self, owner: Account, key: str) -> float:
        """Return the seconds since a key was last used."""
        return time.monotonic() - self._used[owner][key]

    def oldest(self, owner: Account, idle: float, most: int = 100) -> Iterator[str]:
        """Yield up to `most` keys whose room `owner` may have, and which have not been used for `idle` seconds.

        They belong to whoever has the most, and then to `owner`. The caller discards or touches each one.
        """
        largest = max(self._used, key=lambda other: (len(self._used[other]), other == owner), default=owner)
        return itertools.islice(itertools.chain(self._stale(largest, idle), self._stale(owner, idle)), most)

    def _stale(self, owner: Account, idle: float) -> Iterator[str]:
        while (keys := self._used.get(owner)) and self.idle(owner, key := next(iter(keys))) >= idle:
            yield key
