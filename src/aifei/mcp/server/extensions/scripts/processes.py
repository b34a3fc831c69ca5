"""The processes of `pydantic-monty`, each driven from a thread of ours.

Monty's async interface has threads of its own, which nothing can join. One that is still at work when the interpreter
exits aborts the process. Its blocking interface needs the interpreter only in the thread that calls it.
"""

import asyncio
import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

try:
    import pydantic_monty as monty
except ImportError:
    raise ImportError('Scripts need the extra "code". In a clone, run: pip install ".[code]"') from None

__all__ = ["Process", "monty"]

T = TypeVar("T")


class Process:
    """One session of Monty. Its steps run one after the other, and the first takes a process from the pool.

    Its thread is a daemon. The standard pool takes no work once the main thread has returned, and waits for a step.
    """

    def __init__(self, session: monty.MontySession) -> None:
        self.session = session
        self._steps = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._pid: int | None = None
        self._is_cancelled = False
        threading.Thread(target=self._work, name="aifei-script", daemon=True).start()

    def _work(self) -> None:
        for future, step in iter(self._steps.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(step())
                except BaseException as error:
                    future.set_exception(error)

    def _submit(self, step: Callable[[], T]) -> Future[T]:
        self._steps.put((future := Future[T](), step))
        return future

    def begin(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start a step of the session, without waiting for it."""

        def run() -> T:
            if self._pid is None:
                self._pid = self.session.__enter__().worker_pid
            if self._is_cancelled:
                raise asyncio.CancelledError
            return step(*args, **kwargs)

        return self._submit(run)

    async def run(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Take a step of the session. Cancelling this ends the process, since a step cannot be interrupted."""
        future = self.begin(step, *args, **kwargs)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self._is_cancelled = True
            # Monty has no call that ends a session from another thread, but it replaces a process that has died.
            if self._pid and not future.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGTERM)
            raise

    def close(self) -> Future[None]:
        """Give the process back after its last step, and end the thread."""
        closed = self._submit(lambda: self.session.__exit__(None, None, None))
        self._steps.put(None)
        return closed
