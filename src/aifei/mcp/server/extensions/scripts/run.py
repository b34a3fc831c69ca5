"""One run of a script: its calls of tools, the time that it has, and what its caller is told."""

import asyncio
import reprlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .....functions import to_json
from ....protocol import types
from ....protocol.errors import ToolError
from ...catalog.results import tool_result
from ...core.errors import as_rpc_error
from ...core.exchange import Exchange, Result, replace
from ...limits import Limits
from .sandbox import Sandbox
from .script import Script
from .signatures import STUB_IMPORTS, argument_names, signature
from .values import Exporter, value_of

CallTool = Callable[[Exchange, dict[str, Any]], Awaitable[Result]]
"""Makes a `tools/call` with these parameters as a part of a running call."""


class _Deadline:
    """The time that a script has left. It stands still while one of its calls waits for the client's answer."""

    def __init__(self, seconds: float) -> None:
        self.timeout = asyncio.timeout(seconds)
        self.is_running = True
        self._questions, self._left = 0, 0.0

    def pause(self) -> None:
        self._questions += 1
        if self._questions == 1 and self.is_running and not self.timeout.expired():
            self._left = (self.timeout.when() or 0) - asyncio.get_running_loop().time()
            self.timeout.reschedule(None)

    def resume(self) -> None:
        self._questions -= 1
        if not self._questions and self.is_running and not self.timeout.expired():
            self.timeout.reschedule(asyncio.get_running_loop().time() + self._left)


@dataclass
class _Call:
    """A call that a script has begun."""

    shown: str
    task: asyncio.Task[Any]

    def __str__(self) -> str:
        if self.task.cancelled():
            return f"{self.shown}: cancelled, and may have done its work"
        return f"{self.shown}: {'failed' if self.task.exception() else 'done'}"


class Run:
    """Runs one script for the call `exchange`. `tools` are those that it may call, by their functions' names."""

    def __init__(self, exchange: Exchange, tools: dict[str, types.Tool], call_tool: CallTool, limits: Limits) -> None:
        self._tools, self._call_tool, self._limits = tools, call_tool, limits
        self._deadline = _Deadline(limits.script_timeout)
        self._exchange = replace(exchange, deadlines=(*exchange.deadlines, self._deadline))
        self._exporter = Exporter(limits)
        self._calls: list[_Call] = []

    async def result(self, sandbox: Sandbox, code: str) -> Result:
        """Run the script, and return the result of `run_code`."""
        stubs = "\n".join([STUB_IMPORTS, *(signature(tool, for_checker=True) for tool in self._tools.values())])
        script = Script(code, stubs, {name: self._function(name, tool) for name, tool in self._tools.items()})
        failed = False
        media: list[types.Content] = []
        try:
            value = self._exporter.plain(await self._value(sandbox, script), media)
            texts = [value if isinstance(value, str) else to_json(value).decode()]
            if value is None and script.printed:
                texts = []
        except ToolError as error:
            texts, media, failed = [str(error)], [], True
        if failed or any(call.task.cancelled() for call in self._calls):
            texts.append("\n".join(["Its calls:", *map(str, self._calls)]) if self._calls else "No tool was called.")
        content: list[types.Content] = [
            types.TextContent(text) for text in filter(None, [script.printed.rstrip("\n"), *texts])
        ]
        return tool_result(types.ToolResult([*content, *media], is_error=failed), self._exchange.version)

    async def _value(self, sandbox: Sandbox, script: Script) -> Any:
        try:
            async with self._deadline.timeout:
                return await sandbox.run(script)
        except TimeoutError:
            self._exchange.record.outcome = "timeout"
            problem = f"The script did not finish within {self._limits.script_timeout:g} s (Limits.script_timeout)."
            raise ToolError("\n".join([problem, *script.last_line()])) from None
        finally:
            self._deadline.is_running = False
            if running := [call.task for call in self._calls if not call.task.done()]:
                for task in running:
                    task.cancel()
                await asyncio.wait(running)

    def _function(self, name: str, tool: types.Tool) -> Callable[..., Awaitable[Any]]:
        names = argument_names(tool)

        async def function(**given: Any) -> Any:
            if not self._deadline.is_running:
                raise RuntimeError("The script has ended.")
            if len(self._calls) >= (most := self._limits.max_script_calls):
                raise RuntimeError(f"A script may make {most} calls (Limits.max_script_calls).")
            try:
                plain = self._exporter.plain(given)
                arguments = {names.get(key, key): value for key, value in plain.items()}
                task = asyncio.create_task(self._call(tool, arguments))
                shown = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in plain.items())
                self._calls.append(_Call(f"{name}({shown[:200]})", task))
                return await asyncio.shield(task)  # Only the end of the run cancels a call, and it waits for that.
            except ToolError as error:
                raise RuntimeError(f"{name}: {error}") from None

        return function

    async def _call(self, tool: types.Tool, arguments: dict[str, Any]) -> Any:
        try:
            result = await self._call_tool(self._exchange, {"name": tool.name, "arguments": arguments})
        except Exception as error:
            raise ToolError(as_rpc_error(error, self._exchange.state).message) from None
        return value_of(result, tool)
