"""Running coroutines on another thread's event loop, and the background loop that blocking calls use."""

import asyncio
import atexit
import contextlib
import contextvars
import os
import threading
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from .pool import waiting
from .tasks import call_on, running_loop, settle

# uvloop needs this module, and a server's thread could not import it once the main thread has returned.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop

caller_loop: contextvars.ContextVar[Loop | None] = contextvars.ContextVar("caller_loop", default=None)
"""In work that was moved to another loop, the loop of the user's code that asked for it."""

_blocked: set[Loop] = set()  # Loops whose thread is inside `run_blocking`.


def new_loop() -> Loop:
    """Make the fastest event loop that this system has."""
    if os.name == "nt":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


class _Background:
    """Starts the background loop on first use, and again after a fork."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.loop: Loop | None = None
        self._thread: threading.Thread | None = None

    def start(self) -> Loop:
        with self.lock:
            if self.loop is None:
                loop, running = new_loop(), threading.Event()
                loop.call_soon(running.set)
                self._thread = threading.Thread(target=self._run, args=[loop], name="aifei-loop", daemon=True)
                self._thread.start()
                running.wait()
                self.loop = loop
            return self.loop

    def stop(self) -> None:
        """End the thread at the program's exit. A uvloop that wakes after the interpreter has gone would crash it."""
        with self.lock:
            loop, thread, self.loop, self._thread = self.loop, self._thread, None, None
        if loop and thread:
            loop.call_soon_threadsafe(loop.stop)
            thread.join(1)

    def _run(self, loop: Loop) -> None:
        while self._thread is threading.current_thread():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # One callback's exit must not hang all clients.
                loop.run_forever()


def background_loop() -> Loop:
    """Return the loop that lives as long as the process, in a thread of its own."""
    return _background.loop or _background.start()


def is_usable(loop: Loop) -> bool:
    """Tell whether work that is sent to this loop now would be done."""
    return loop.is_running() and loop not in _blocked


def run_blocking(coroutine: Coroutine[Any, Any, T], loop: Loop | None = None, *, keep_place: float = 0) -> T:
    """Run a coroutine on `loop`, or else on the background loop, and wait for it. Ctrl-C cancels it.

    A thread of a pool frees its place once it has waited `keep_place` seconds in which that loop was not stalled.
    Raises RuntimeError if this is the thread of that loop.
    """
    loop, here = loop or background_loop(), running_loop()
    if loop is here:
        coroutine.close()
        raise RuntimeError("A blocking call was made on the event loop that has to serve it: await the async form.")
    done = threading.Lock()
    done.acquire()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(lambda _: done.release())

    if here:
        _blocked.add(here)
    try:
        loop.call_soon_threadsafe(start)
        if not (keep_place and _ends_within(keep_place, done, loop)):
            with waiting():
                while not done.acquire(timeout=0.25) and not loop.is_closed():
                    pass  # Windows delivers Ctrl-C only between waits.
    except BaseException:
        call_on(loop, lambda: tasks and tasks[0].cancel())
        raise
    finally:
        if here:
            _blocked.discard(here)
    if not tasks or not tasks[0].done():
        raise asyncio.CancelledError
    return tasks[0].result()


def _ends_within(seconds: float, done: threading.Lock, loop: Loop) -> bool:
    """Wait for `done` in ten steps, each after a turn of the loop, so that a stall of any length is only one step."""
    for _ in range(10):
        if done.acquire(timeout=seconds / 10):
            return True
        call_on(loop, (turned := threading.Event()).set)
        while not turned.wait(0.25) and not loop.is_closed():
            pass
    return False


async def run_on(loop: Loop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine on another thread's loop, in a copy of this context. Cancelling this cancels it.

    Raises CancelledError if that loop ends first, and RuntimeError if a blocking call holds it up.
    """
    return await _run_on(loop, coroutine, asyncio.get_running_loop())


async def _run_on(loop: Loop, coroutine: Coroutine[Any, Any, T], caller: Loop | None) -> T:
    here = asyncio.get_running_loop()
    finished: asyncio.Future[None] = here.create_future()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        caller_loop.set(caller)
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(report)

    def report(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # The caller may have left, and then nobody else retrieves it.
        call_on(here, settle, finished)

    if loop in _blocked:
        coroutine.close()
        raise RuntimeError("This object belongs to an event loop that a blocking call holds up: await the async form.")
    try:
        call_on(loop, start)
        if loop is _background.loop:
            await finished
        while not finished.done() and not loop.is_closed():  # Any other loop may close before it gets to our work.
            await asyncio.wait([finished], timeout=0.25)
    except asyncio.CancelledError:
        call_on(loop, lambda: tasks and tasks[0].cancel())
        raise
    if not tasks:
        coroutine.close()
    if not tasks or not tasks[0].done():
        raise asyncio.CancelledError
    return tasks[0].result()


async def as_caller(work: Awaitable[T]) -> T:
    """Await the user's own async code on `caller_loop`, since the objects that it uses belong to that loop.

    If that loop has ended or is blocked, the code runs here. Raises RuntimeError if the loop ends while it runs.
    """
    loop = caller_loop.get()
    if loop is None or loop is asyncio.get_running_loop() or not is_usable(loop):
        return await work

    async def run() -> T:
        return await work

    try:
        return await _run_on(loop, work if asyncio.iscoroutine(work) else run(), None)
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("The event loop of a callback ended while the callback ran.") from None


_background = _Background()
atexit.register(_background.stop)  # It runs after the handlers of the modules that import this one.
if hasattr(os, "register_at_fork"):  # Threads do not survive a fork.
    os.register_at_fork(after_in_child=_background.reset)
