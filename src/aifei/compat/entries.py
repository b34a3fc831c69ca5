"""Functions as tools, resources and prompts, with the old libraries' context, threads, results and errors."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

import msgspec

from ..concurrency import Threads
from ..functions import Output
from ..functions.annotations import Form
from ..mcp.protocol import types
from ..mcp.server.catalog import functions
from ..mcp.server.catalog.entry import NotStarted
from ..mcp.server.core.exchange import Exchange, Result, replace
from .context import Context, serving
from .media import Media
from .models import Model
from .results import Dialect

_NOTHING = [([types.TextContent(text)], msgspec.Raw(text)) for text in ('{"result":[]}', '{"result":null}')]


class OnTheLoop(Threads):
    """Runs plain functions on the event loop, as version 1 of the SDK does."""

    async def run(self, function: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Call the function here and now."""
        return function()


class PortedEntry(functions.FunctionEntry):
    """What the three kinds share. `threads` run a plain function, unless a concurrency limit brings its own."""

    context_type = Context
    server: Any
    dialect: Dialect
    threads: Threads | None = None

    def use_threads(self, threads: Threads | None) -> None:
        """Choose what runs a plain function. An async one leaves its dependencies to the common pool."""
        if isinstance(threads, OnTheLoop) and self.function._dependencies:
            threads = Threads(1, lends_places=False)  # Dependencies hold a thread while they wait for the loop.
        self.threads = None if self.function.is_async else threads

    async def run(self, exchange: Exchange, ctx: Any) -> Result:
        """Serve a request with its context in reach of `get_context`."""
        if self.threads and not exchange.threads:
            exchange = replace(exchange, threads=self.threads)
        with serving(ctx, self.server) as context:
            return await super().run(exchange, context)  # type: ignore[arg-type]

    def _start(self, arguments: dict[str, Any], exchange: Exchange, ctx: Any) -> Awaitable[Any]:
        return self._converted_from(super()._start(arguments, exchange, ctx))

    async def _converted_from(self, running: Awaitable[Any]) -> Any:
        return self.dialect.as_native(await running)


class PortedResource(PortedEntry, functions.ResourceEntry):
    """A function as a resource."""


class PortedPrompt(PortedEntry, functions.PromptEntry):
    """A function as a prompt."""


class PortedTool(PortedEntry, functions.ToolEntry):
    """A function as a tool."""

    @cached_property
    def output(self) -> Output | None:
        """The output schema. The old libraries give text one too."""
        returns = self.function.returns
        kinds = [part.kind for part in returns.parts() if isinstance(part.kind, type)]
        if any(issubclass(kind, (Model, Media)) for kind in kinds):
            return None
        members = {member.kind for member in returns.alternatives() if member.form is not Form.UNION}
        version = self.dialect.sdk
        if members <= {str, bytes, type(None)}:  # Bytes are sent as text.
            return Output(str | None if type(None) in members else str) if version or str in members else None
        if version == 1 and returns.written in (dict, list):
            return None
        output = super().output
        if output and version == 1 and type(returns.written).__module__ == "typing" and dict in members:
            output.wraps = True  # It wraps `Dict[str, Any]`, and not `dict[str, Any]`.
        return output

    async def run(self, exchange: Exchange, ctx: Any) -> Result:
        """Serve a call, and word a failure as the old library does."""
        try:
            result = await super().run(exchange, ctx)
        except NotStarted:
            raise
        except Exception as error:
            raise self.dialect.failure(self.name, error) from None
        # A result with no content has been given its structured content as text, which the old libraries do not do.
        if (result["content"], result.get("structuredContent")) in _NOTHING:
            result["content"] = []
        return result

    def _wrap(self, value: Any) -> types.ToolResult:
        value = self.dialect.as_native(value)
        if isinstance(value, types.ToolResult):
            return super()._wrap(value)
        if self.output is None:
            blocks = self.dialect.blocks(self.function.trim(value, types.Wire))
            is_plain = not (self.dialect.sdk or isinstance(value, (bytes, list, tuple, types.Block)))
            return types.ToolResult(blocks, super()._wrap(value).structured if is_plain else None)
        result = super()._wrap(self.dialect.text(value) if isinstance(value, bytes) else value)
        # The text is made of what was checked, so that it lacks the same fields.
        checked = msgspec.json.decode(result.structured["result"] if self.output.wraps else result.structured)
        return types.ToolResult(self.dialect.blocks(checked), result.structured)
