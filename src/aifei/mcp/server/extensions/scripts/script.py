"""Taking a script through its steps. Monty stops at each call and each wait, and says where in the script that is."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from .processes import Process, monty

Functions = dict[str, Callable[..., Awaitable[Any]]]

_MOST_PRINTED = 1024 * 1024
_SLEEPS: Functions = {"time.sleep": asyncio.sleep, "asyncio.sleep": asyncio.sleep}
_EVALUATED = "<string>"  # Monty's name for the text that `eval` was given.


class Script:
    """A script with the `functions` that it may call, their `stubs`, what it has printed, and how far it has come."""

    def __init__(self, code: str, stubs: str, functions: Functions) -> None:
        self.code, self.stubs, self.functions = code, stubs, functions
        self._printed = monty.CollectString(_MOST_PRINTED)
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._offset: int | None = None
        self._is_waiting = False

    @property
    def printed(self) -> str:
        """What it has printed so far."""
        return self._printed.output

    def last_line(self) -> list[str]:
        """Return the line at which it waits, or else the last at which it has stopped, if there is one."""
        if self._offset is None:
            return []
        data = self.code.encode()
        number = len(data[: self._offset + 1].splitlines())
        source = data.splitlines()[number - 1].decode().strip()[:200]
        return [f"{'Line' if self._is_waiting else 'After line'} {number}: {source}"]

    async def run(self, process: Process) -> Any:
        """Return its last expression. Raises `MontyError`."""
        try:
            stop = await process.run(
                process.session.feed_start, self.code, external_lookup=self.functions, print_callback=self._printed
            )
            while not isinstance(stop, monty.MontyComplete):
                if stop.position.filename != _EVALUATED:
                    self._offset = stop.position.start
                self._is_waiting = True
                step = await self._next_step(stop)
                self._is_waiting = False
                stop = await process.run(step)
            return stop.output
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _next_step(self, stop: Any) -> Callable[[], Any]:
        """Do what the script has stopped for, and return the step with which it goes on."""
        if isinstance(stop, monty.FutureSnapshot):
            await asyncio.wait([self._tasks[id] for id in stop.pending_call_ids], return_when=asyncio.FIRST_COMPLETED)
            done = {id: self._tasks.pop(id).result() for id in stop.pending_call_ids if self._tasks[id].done()}
            return lambda: stop.resume(done)
        is_call = isinstance(stop, monty.FunctionSnapshot)
        if not (is_call and (function := (_SLEEPS if stop.is_os_function else self.functions).get(stop.function_name))):
            return lambda: stop.resume_auto()  # Monty looks a name up, or refuses what it was asked for.
        id, call = stop.call_id, functools.partial(function, *stop.args, **stop.kwargs)
        if stop.function_name == "time.sleep":
            outcome = await _outcome(call)
            return lambda: stop.resume(outcome)
        if stop.allow_eager_await and not self._tasks:  # It waits for only this, so one step does for two.
            outcome = await _outcome(call)
            return lambda: stop.resume({"future": ...}).resume({id: outcome})
        self._tasks[id] = asyncio.create_task(_outcome(call))
        return lambda: stop.resume({"future": ...})


async def _outcome(call: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return {"return_value": await call()}
    except Exception as error:
        return {"exception": error}
