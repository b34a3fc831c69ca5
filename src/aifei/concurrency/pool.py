"""The threads that run plain functions."""

import asyncio
import contextlib
import contextvars
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import Struct

from .shares import Account, FairQueue, Shares, current_user
from .tasks import call_on, settle

T = TypeVar("T")


class _Job(Struct, eq=False):
    future: asyncio.Future[Any]
    context: contextvars.Context
    function: Callable[[], Any]
    account: Account


_Inbox = queue.SimpleQueue[_Job]

_this_thread = threading.local()
_pools: "weakref.WeakSet[Threads]" = weakref.WeakSet()


class ThreadsBusy(RuntimeError):
    """A function was not started, because too many are waiting for a thread."""


class Threads:
    """A pool in which at most `limit` functions work at once, and at most `max_queued` wait for their turn.

    The thread that finished last takes the next function, so calls in a row share a thread. The others end after
    `idle_seconds`. All are daemon threads: the standard pool joins at exit, so one stuck tool would keep the process
    alive. Users take turns, and each has a share of the places and of the queue.
    """

    def __init__(
        self,
        limit: int,
        max_queued: int = 10_000,
        idle_seconds: float = 10,
        *,
        lends_places: bool = True,
        by_user: bool = True,
    ) -> None:
        self.by_user = by_user  # False is for a pool whose owner decides the turns.
        self.lends_places = lends_places  # False makes a thread keep its place while it waits.
        self.limit, self.max_queued, self.idle_seconds = limit, max_queued, idle_seconds
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._working, self._waiting = Shares(), Shares()
        # An event stands for a thread that has waited, and wants its place back.
        self._queue = FairQueue[_Job | threading.Event]()
        self._idle: list[_Inbox] = []

    def run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Run a function in a thread, in a copy of this context. Raise `ThreadsBusy` if the queue is full."""
        future = asyncio.get_running_loop().create_future()
        job = _Job(future, contextvars.copy_context(), function, current_user.get() if self.by_user else None)
        with self._lock:
            if not self._queue.lines and self._may_work(job.account):
                self._start(job)
            else:
                self._enqueue(job)
        return future

    def _may_work(self, account: Account) -> bool:
        return self._working.used < self.limit and self._working.fits(self.limit, account)

    def _has_room(self, account: Account) -> bool:
        return self._waiting.fits(self.max_queued, account) or self._may_work(account)

    def _enqueue(self, job: _Job) -> None:
        if not self._has_room(job.account):
            self._drop_cancelled(job.account)
            if not self._has_room(job.account):
                raise ThreadsBusy("Too many functions are waiting for a thread (threads.max_queued).")
        self._waiting.add(job.account, 1)
        self._queue.add(job.account, job)
        self._fill_places()

    def _drop_cancelled(self, account: Account) -> None:
        for job in self._queue.items_of(account):
            if isinstance(job, _Job) and job.future.cancelled():
                self._queue.remove(account, job)
                self._waiting.add(account, -1)

    def _fill_places(self) -> None:
        """Give each free place to the next user who may have one."""
        while self._queue.lines and self._working.used < self.limit and (turn := self._queue.pop(self._may_work)):
            account, job = turn
            if isinstance(job, threading.Event):
                self._working.add(account, 1)
                job.set()
            else:
                self._waiting.add(account, -1)
                self._start(job)

    def _start(self, job: _Job) -> None:
        self._working.add(job.account, 1)
        if self._idle:
            self._idle.pop().put(job)
        else:
            self._start_thread(job)

    def _start_thread(self, job: _Job) -> None:
        inbox = _Inbox()
        inbox.put(job)
        try:
            threading.Thread(target=self._work, args=[inbox], name="aifei-worker", daemon=True).start()
        except RuntimeError as error:
            self._working.add(job.account, -1)
            call_on(job.future.get_loop(), settle, job.future, None, error)

    def _work(self, inbox: _Inbox) -> None:
        _this_thread.pool = self
        while True:
            try:
                self._do(inbox, inbox.get(timeout=self.idle_seconds))
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle[:-1]:  # The most recent one stays, with its thread-local connections.
                        self._idle.remove(inbox)
                        return

    def _do(self, inbox: _Inbox, job: _Job) -> None:
        future, context, function, user = job.future, job.context, job.function, job.account
        _this_thread.user, value, error = user, None, None
        try:
            if not future.cancelled():
                value = context.run(function)
        except BaseException as raised:
            # A future refuses StopIteration, and would then never finish.
            error = RuntimeError(repr(raised)) if isinstance(raised, StopIteration) else raised
        with self._lock:  # This comes before the result is known, so that the caller's next call finds this thread.
            self._working.add(user, -1)
            self._idle.append(inbox)
            self._fill_places()
        call_on(future.get_loop(), settle, future, value, error)

    @contextlib.contextmanager
    def _without_place(self) -> Iterator[None]:
        user = _this_thread.user
        with self._lock:
            self._working.add(user, -1)
            self._fill_places()
        _this_thread.pool = None
        try:
            yield
        finally:
            with self._lock:  # It goes to the head of its line, so that work which has begun also ends.
                self._queue.add(user, turn := threading.Event(), first=True)
                self._fill_places()
            turn.wait()
            _this_thread.pool = self


def waiting() -> contextlib.AbstractContextManager[None]:
    """Free this thread's place in its pool for the length of a wait, and win it back afterwards.

    Without this, enough threads that wait for a person, or for another plain function, would stop all other work.
    """
    pool: Threads | None = getattr(_this_thread, "pool", None)
    return pool._without_place() if pool and pool.lends_places else contextlib.nullcontext()


def _after_fork() -> None:
    _this_thread.pool = None
    for pool in _pools:
        pool._reset()


threads = Threads(limit=40)
"""The pool of all plain handlers and tools."""

_own_threads = Threads(limit=8, max_queued=sys.maxsize, by_user=False)


async def in_thread(function: Callable[..., T], /, *args: Any) -> T:
    """Do blocking work of aifei's own in a thread, where users' functions cannot keep it waiting.

    `asyncio.to_thread` would fail in a server that goes on in a thread after the main thread has returned.
    """
    return await _own_threads.run(lambda: function(*args))


if hasattr(os, "register_at_fork"):  # Threads do not survive a fork.
    os.register_at_fork(after_in_child=_after_fork)
