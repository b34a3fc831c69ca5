"""The processes of `pydantic-monty`, each driven from a thread of ours.

Monty's async interface has threads of its own, which nothing can join. One that is still at work when the interpreter
exits aborts the process. Its blocking interface needs the interpreter only in the thread that calls it.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

try:
    import pydantic_monty as monty
except ImportError:
    raise ImportError('Scripts need the extra "code". In a clone, run: pip install ".[code]"') from None

__all__ = ["Process", "monty"]

T = TypeVar("T")


class Process:
    """One session of Monty. Its steps run one after the other, and the first takes a process from the pool."""

    def __init__(self, session: monty.MontySession) -> None:
        self.session = session
        self._thread = ThreadPoolExecutor(1, "aifei-script")
        self._pid: int | None = None
        self._is_cancelled = False

    def begin(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start a step of the session, without waiting for it."""

        def run() -> T:
            if self._pid is None:
                self._pid = self.session.__enter__().worker_pid
            if self._is_cancelled:
                raise asyncio.CancelledError
            return step(*args, **kwargs)

        return self._thread.submit(run)

    async def run(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Take a step of the session. Cancelling this ends the process, since a step cannot be interrupted."""
        future = self.begin(step, *args, **kwargs)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self._is_cancelled = True
            if self._pid and not future.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGTERM)
            raise

    def close(self) -> Future[None]:
        """Give the process back after its last step, and end the thread."""
        try:
            return self._thread.submit(self.session.__exit__, None, None, None)
        finally:
            self._thread.shutdown(wait=False)
