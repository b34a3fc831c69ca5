"""Taking a script through its steps. Monty stops at each call and each wait, and says where in the script that is."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from .processes import Process, monty

Functions = dict[str, Callable[..., Awaitable[Any]]]

_MOST_PRINTED = 1024 * 1024
_EVALUATED = "<string>"  # Monty's name for the text that `eval` was given.


class Script:
    """A script with the `functions` that it may call and their `stubs`, what it has printed, and how far it has come."""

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
                answer = await self._answer(stop)
                self._is_waiting = False
                stop = await (process.run(stop.resume_auto) if answer is None else process.run(stop.resume, answer))
            return stop.output
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _answer(self, stop: Any) -> Any:
        """Return what the script goes on with. With None, Monty looks a name up, or refuses what it was asked."""
        if isinstance(stop, monty.FutureSnapshot):
            await asyncio.wait([self._tasks[id] for id in stop.pending_call_ids], return_when=asyncio.FIRST_COMPLETED)
            return {id: self._tasks.pop(id).result() for id in stop.pending_call_ids if self._tasks[id].done()}
        if not isinstance(stop, monty.FunctionSnapshot):
            return None
        if stop.is_os_function and stop.function_name == "time.sleep":
            return await _outcome(asyncio.sleep, stop.args, {})
        function = ({"asyncio.sleep": asyncio.sleep} if stop.is_os_function else self.functions).get(stop.function_name)
        if function is None:
            return None
        self._tasks[stop.call_id] = asyncio.create_task(_outcome(function, stop.args, stop.kwargs))
        return {"future": ...}


async def _outcome(function: Callable[..., Awaitable[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return {"return_value": await function(*args, **kwargs)}
    except Exception as error:
        return {"exception": error}
