"""Runs a server's lifespan once, whether or not its host forwards ASGI's."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from ....concurrency import call_on, is_usable, run_on, spawn
from ..core.exchange import Exchange, Result
from ..core.lifecycle import Service
from ..core.methods import Handler, Method
from ..limits import Limits

_log = logging.getLogger("aifei.mcp")


class Lifespan(Service):
    """Holds the context manager that `make` gives open, and keeps what it yields as `value`."""

    def __init__(self, make: Callable[[], AbstractAsyncContextManager[Any]] | None, limits: Limits) -> None:
        self.value: Any = None
        self._ready = make is None
        self._make, self._limits = make, limits
        self._task: asyncio.Task[None] | None = None

    def value_for(self, exchange: Exchange) -> Any:
        """Return `value`, or without a lifespan that of the server which this one is mounted in."""
        return self.value if self._make else exchange.inherited.lifespan

    def stage(self, method: Method, rest: Handler) -> Handler:
        """Enter the lifespan on the first request, if the host has not done so."""

        async def start_first(exchange: Exchange) -> Result:
            await self.start()
            return await rest(exchange)

        def run(exchange: Exchange) -> Awaitable[Result]:
            return rest(exchange) if self._ready else start_first(exchange)

        return run if self._make else rest

    async def start(self) -> None:
        """Enter the lifespan. Raises what it raised; the next request then tries again."""
        if self._ready:
            return
        if self._task is None or self._task.done():
            self._entered: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
            self._stop = asyncio.Event()
            # One task both enters and leaves, because task groups and cancel scopes insist on that.
            self._task = spawn(self._hold(), contextvars.Context())
            self._task.add_done_callback(lambda _, entered=self._entered: entered.cancel())  # type: ignore[misc]
        if error := await asyncio.shield(self._entered):
            raise error

    async def _hold(self) -> None:
        assert self._make is not None
        try:
            async with self._make() as self.value:
                self._ready = True
                self._entered.set_result(None)
                try:
                    await self._stop.wait()
                except asyncio.CancelledError:  # The loop is ending. Leave as in a close, so that clean-up code runs.
                    _log.debug("The event loop ended before the server was closed")
        except Exception as error:
            if self._entered.done():
                raise
            self._entered.set_result(error)
        finally:
            self._ready = False

    async def close(self) -> None:
        """Leave the lifespan, and cancel its clean-up if that takes too long."""
        if self._task is None or self._task.done():
            return
        await self._leave_on(self._task)

    async def _leave_on(self, task: asyncio.Task[None]) -> None:
        """Leave on the loop on which it was entered. The server may have moved to another since."""
        if (loop := task.get_loop()) is asyncio.get_running_loop():
            self._stop.set()
            await asyncio.wait([task], timeout=self._limits.drain)
            task.cancel()
        elif is_usable(loop):
            await run_on(loop, self._leave_on(task))
        else:
            call_on(loop, self._stop.set)
