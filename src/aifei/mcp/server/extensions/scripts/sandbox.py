"""The pool of processes in which scripts are checked and run, and what a script's failure says."""

import asyncio
import os
import re
from concurrent.futures import Future
from typing import Any

from ....protocol.errors import ToolError
from ...core.lifecycle import Service
from ...limits import Limits
from .processes import Process, monty
from .script import Script

LACKS = (
    "The sandbox has no files, network, environment, `yield`, `del`, or asyncio beyond gather (without keywords) and"
    " sleep. Its useful modules are asyncio, base64, bisect, collections, copy, csv, dataclasses, datetime, decimal,"
    " functools, hashlib, itertools, json, math, random, re, statistics, time and typing."
)

_LIMITS = {  # How Monty reports each limit, and our name for it.
    "TimeoutError: feed time limit": "Limits.script_compute",
    "MemoryError: memory limit": "Limits.script_memory",
}
_MOST_REPORTED = 3000
_STEPS_OF_A_CALL = 4  # Monty counts each time that it turns to us: for a name, for a call, and for its result.
_MOST_IDLE_CHECKERS = 2
_MOST_CHECKS = 200  # A checker keeps a little of each script, so it is replaced after so many, or so much text.
_MOST_CHECKED_CHARS = 1_000_000
# Monty has no call that only checks. This raises ValueError, so nothing runs, and no later check sees the script.
_STOP = "''.index('stop')"


class _Checker:
    """A process that checks one script after another, because a session's first check takes 30 times as long."""

    def __init__(self, pool: monty.Monty, limits: Limits) -> None:
        self._modules: dict[str, Any] = {}  # Monty reads this at each import.
        self._checks = self._chars = 0
        self._is_sound = True
        session = pool.checkout(
            script_name="script",
            type_check=True,
            type_check_format="concise",
            external_modules=self._modules,
            limits={"max_memory": int(limits.script_memory)},
        )
        self.process = Process(session)

    @property
    def is_reusable(self) -> bool:
        return self._is_sound and self._checks < _MOST_CHECKS and self._chars < _MOST_CHECKED_CHARS

    def warm_up(self) -> None:
        """Have it load Python's own types."""
        self.process.begin(self.process.session.feed_run, _STOP)

    async def check(self, script: Script) -> None:
        """Raise `ToolError` if a script does not fit its stubs, or cannot be compiled."""
        self._checks, self._chars = self._checks + 1, self._chars + len(script.code) + len(script.stubs)
        self._is_sound = False
        module = f"tools_{os.urandom(16).hex()}"  # No script can name the stubs of another user's.
        self._modules.clear()
        self._modules[module] = monty.ExternalModule({}, stubs=script.stubs)
        imports = f"; from {module} import {', '.join(script.functions)}" if script.functions else ""
        try:
            await self.process.run(self.process.session.feed_run, f"{_STOP}{imports}\n{script.code}")
        except monty.MontyTypingError as error:
            self._is_sound = True
            problems = re.sub(r"(?m)(?<=^script:)\d+", lambda line: str(int(line[0]) - 1), error.display().strip())
            raise ToolError(f"The script did not pass its check:\n{_cut(problems)}") from None
        except monty.MontyError as error:
            self._is_sound = type(error.exception()) is ValueError
            if not self._is_sound:
                raise ToolError(_described(error, script, added_lines=1)) from None


class Sandbox(Service):
    """A pool with a process for each script that may run at once. Each script runs in a session of its own."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool: monty.Monty | None = None
        self._idle: list[_Checker] = []
        self._closing: list[Future[None]] = []

    def _open_pool(self) -> monty.Monty:
        if self._pool is None:
            most = int(self._limits.max_scripts) + _MOST_IDLE_CHECKERS
            self._pool = monty.Monty(min_processes=2, max_processes=most).__enter__()
        return self._pool

    async def start(self) -> None:
        """Get ready for the next script."""
        if not self._idle:
            self._idle.append(checker := _Checker(self._open_pool(), self._limits))
            checker.warm_up()

    async def close(self) -> None:
        """End the processes and their threads."""
        pool, self._pool = self._pool, None
        while self._idle:
            self._release(self._idle.pop().process)
        await asyncio.gather(*map(asyncio.wrap_future, self._closing), return_exceptions=True)
        if pool:
            pool.__exit__(None, None, None)

    def _release(self, process: Process) -> None:
        self._closing = [*(each for each in self._closing if not each.done()), process.close()]

    async def run(self, script: Script) -> Any:
        """Check a script, run it, and return its last expression. Raises `ToolError`.

        Cancelling this ends the script and the calls of its functions.
        """
        await self._check(script)
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": self._limits.script_compute,
            "max_memory": int(self._limits.script_memory),
            "max_suspensions": 1000 + _STEPS_OF_A_CALL * int(self._limits.max_script_calls),
        }
        process = Process(self._open_pool().checkout(limits=limits, os_policy={"sleep": "call_host"}))
        try:
            return await script.run(process)
        except monty.MontyError as error:
            raise ToolError(_described(error, script)) from None
        finally:
            self._release(process)

    async def _check(self, script: Script) -> None:
        checker = self._idle.pop() if self._idle else _Checker(self._open_pool(), self._limits)
        try:
            await checker.check(script)
        finally:
            if checker.is_reusable and self._pool and len(self._idle) < _MOST_IDLE_CHECKERS:
                self._idle.append(checker)
            else:
                self._release(checker.process)


def _described(error: monty.MontyError, script: Script, added_lines: int = 0) -> str:
    if isinstance(error, (monty.MontyRuntimeError, monty.MontySyntaxError)):
        frames = error.traceback()[-3:]
        lines = [f"Line {frame.line - added_lines}: {(frame.source_line or '').strip()[:200]}" for frame in frames]
        problem = _cut(error.display("type-msg"))
        problem += next((f" ({name})" for start, name in _LIMITS.items() if problem.startswith(start)), "")
        return "\n".join(["The script failed.", *(lines or script.last_line()), problem])
    return "\n".join([f"The script was ended: {_cut(str(error))}", *script.last_line()])


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_REPORTED else text[:_MOST_REPORTED] + "…"
