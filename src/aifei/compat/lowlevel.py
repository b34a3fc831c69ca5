"""The official SDK's low-level `Server`, whose handlers each list or serve all entries of a kind."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..functions import ArgumentError, Validator
from ..mcp.protocol import types
from ..mcp.protocol.errors import RpcError, ToolError
from ..mcp.protocol.templates import UriTemplate
from ..mcp.server.catalog.entry import UNLISTED, Entry, key_of
from ..mcp.server.catalog.results import prompt_result, resource_result, tool_result
from ..mcp.server.catalog.source import Source
from ..mcp.server.catalog.table import Table
from ..mcp.server.core.exchange import Exchange, Result
from ..mcp.server.options import ServerOptions
from . import models
from .context import AnyTypeArguments, Context, serving
from .errors import instead_of
from .highlevel import introduce, split
from .hooks import Described, Hooks
from .results import Dialect

_DIALECT = Dialect(sdk=1, shows_errors=True)
_LISTERS = {
    types.TOOLS: "list_tools",
    types.RESOURCES: "list_resources",
    types.TEMPLATES: "list_resource_templates",
    types.PROMPTS: "list_prompts",
}
_RUNNERS = {"tools": "call_tool", "resources": "read_resource", "prompts": "get_prompt"}
_HOOKS = ("subscribe_resource", "unsubscribe_resource", "set_logging_level")


@dataclass
class ReadResourceContents:
    """One part of what `read_resource` returns."""

    content: str | bytes
    mime_type: str | None = None
    meta: dict[str, Any] | None = None


class Server(Hooks, Described, AnyTypeArguments):
    """The low-level server. It takes version 1's decorators, and version 2's handlers such as `on_call_tool=`.

    Raises TypeError for an option that cannot be honoured.
    """

    _dialect = _DIALECT

    def __init__(self, name: str, version: str | None = None, instructions: str | None = None, **options: Any) -> None:
        # Version 2's handlers take the context and the request's parameters.
        names = (*_LISTERS.values(), *_RUNNERS.values())
        self._handlers = {name: given for name in names if (given := options.pop(f"on_{name}", None))}
        hooks = {name: given for name in _HOOKS if (given := options.pop(f"on_{name}", None))}
        self._decorated: dict[str, Any] = {}
        self._validates_input = False
        options["version"] = version
        info = introduce(name, options)
        super().__init__(info, instructions=instructions, **split("Server", options, ServerOptions))
        self._served = self
        for hook, handler in hooks.items():
            self._set_hook(hook, handler)
        self._parts.catalog.add(_Handlers(self))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The Server of aifei.compat has no {name}. {instead_of(name)}")

    def _decorator(self, name: str) -> Callable[[Any], Any]:
        def register(function: Any) -> Any:
            self._decorated[name] = function
            return function

        return register

    def list_tools(self) -> Callable[[Any], Any]:
        """Return a decorator for the function that lists the tools."""
        return self._decorator("list_tools")

    def call_tool(self, *, validate_input: bool = True) -> Callable[[Any], Any]:
        """Return a decorator for the function that takes a tool's name and its arguments."""
        self._validates_input = validate_input
        return self._decorator("call_tool")

    def list_resources(self) -> Callable[[Any], Any]:
        """Return a decorator for the function that lists the resources."""
        return self._decorator("list_resources")

    def list_resource_templates(self) -> Callable[[Any], Any]:
        """Return a decorator for the function that lists the templates of resources."""
        return self._decorator("list_resource_templates")

    def read_resource(self) -> Callable[[Any], Any]:
        """Return a decorator for the function that takes a resource's URI, as pydantic's `AnyUrl`."""
        return self._decorator("read_resource")

    def list_prompts(self) -> Callable[[Any], Any]:
        """Return a decorator for the function that lists the prompts."""
        return self._decorator("list_prompts")

    def get_prompt(self) -> Callable[[Any], Any]:
        """Return a decorator for the function that takes a prompt's name and its arguments."""
        return self._decorator("get_prompt")


class _Handlers(Source):
    """The entries that a server's handlers list. They are asked for each listing, since they may go by the caller."""

    per_caller = True

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server
        self._latest = {kind: Table() for kind in types.KINDS}

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return what the handlers list now. A call of a name that was listed before does not ask them again."""
        if name in self._latest[kind].entries:
            return self._latest[kind]
        back, call = self._server._parts.contexts.open(exchange)
        with back, serving(call, self._server) as ctx:
            listings = [listing for listing in _LISTERS if listing.capability == kind]
            entries = [entry for listing in listings for entry in await self._list(listing, ctx)]
        latest = self._latest[kind]
        if [entry.description for entry in entries] != [entry.description for entry in latest.entries.values()]:
            latest = self._latest[kind] = Table(after=latest)
            latest.replace(entries)
        return latest

    async def _list(self, listing: types.Listing, ctx: Context) -> list[Entry]:
        server, name = self._server, _LISTERS[listing]
        if name in server._handlers:
            listed = await server._handlers[name](ctx, None)
        else:
            listed = await server._decorated[name]() if name in server._decorated else []
        if not isinstance(listed, (list, tuple)):
            if (page := models.wire_form(listed)).get("nextCursor"):
                raise TypeError(f"{name} has to return all its items at once. The server makes the pages.")
            listed = page[listing.key]
        descriptions = [models.native(item, listing.item) for item in listed]
        return [_HandledEntry(server, listing, key_of(item), item) for item in descriptions]

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Let the handler judge a name that is not listed, as the SDK does."""
        if _RUNNERS[kind] not in self._server._handlers | self._server._decorated:
            return None
        catalog = self._server._parts.catalog
        # The handler may take the name for an entry that a rule guards, as when it lists that only for other users.
        if catalog.visible or (kind == "tools" and catalog.overrides):
            return None
        listing = next(listing for listing in _LISTERS if listing.capability == kind)
        return _HandledEntry(self._server, listing, UNLISTED, types.Tool(name, {"type": "object"}))


class _HandledEntry(Entry):
    """An entry that is served by the one handler of its kind."""

    def __init__(self, server: Server, listing: types.Listing, name: str, description: Any) -> None:
        self._server, self.listing, self.name, self.description = server, listing, name, description
        self.template = UriTemplate(name) if listing is types.TEMPLATES else None

    async def run(self, exchange: Exchange, ctx: Any) -> Result:
        """Call the handler. Only version 1 shows the text of any exception."""
        name = _RUNNERS[self.listing.capability]
        with serving(ctx, self._server) as context:
            if handler := self._server._handlers.get(name):
                value = await handler(context, models.CallToolRequestParams(**ctx.params))
                return self._result(_DIALECT.as_native(value), exchange)
            try:
                return self._result(await self._call(self._server._decorated[name], ctx.params), exchange)
            except Exception as error:
                if isinstance(error, RpcError) and self.listing is not types.TOOLS:
                    raise
                logging.getLogger("aifei.mcp").debug("%s failed", name, exc_info=error)
                raise ToolError(str(error)) from None

    async def _call(self, function: Any, params: dict[str, Any]) -> Any:
        if self.listing is types.PROMPTS:
            return _DIALECT.as_native(await function(params["name"], params.get("arguments")))
        if self.listing is types.TOOLS:
            arguments = params.get("arguments") or {}
            if self._server._validates_input:
                _check("Input", self._input, arguments)
            return self._tool_result(await function(params["name"], arguments))
        from pydantic import AnyUrl

        value = await function(AnyUrl(params["uri"]))
        parts = [ReadResourceContents(value)] if isinstance(value, (str, bytes)) else value
        return types.ResourceResult([_contents(params["uri"], part) for part in parts])

    @cached_property
    def _input(self) -> Validator:
        return Validator(self.description.input_schema)

    @cached_property
    def _output(self) -> Validator:
        return Validator(self.description.output_schema)

    def _tool_result(self, value: Any) -> types.ToolResult:
        if isinstance(value, dict):
            value = [types.TextContent(json.dumps(value, indent=2))], value
        content, structured = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
        if isinstance(content := _DIALECT.as_native(content), types.ToolResult):
            return content
        if self.description.output_schema:
            _check("Output", self._output, structured)
        blocks = [models.native(it, types.Content) if isinstance(it, dict) else it for it in content]  # type: ignore[arg-type]
        return types.ToolResult(_DIALECT.blocks(_DIALECT.as_native(blocks)), structured)

    def _result(self, value: Any, exchange: Exchange) -> Result:
        shapers: dict[str, Any] = {"tools": tool_result, "resources": resource_result, "prompts": prompt_result}
        result: Result = shapers[self.listing.capability](value, exchange.version)
        return result


def _check(side: str, validator: Validator, value: Any) -> None:
    try:
        validator.check(value)
    except ArgumentError as error:
        raise ToolError(f"{side} validation error: {error}") from None


def _contents(uri: str, part: ReadResourceContents) -> types.ResourceContents:
    if isinstance(part.content, str):
        return types.ResourceContents(uri, part.content, mime_type=part.mime_type or "text/plain", meta=part.meta)
    mime_type = part.mime_type or "application/octet-stream"
    return types.ResourceContents(uri, blob=part.content, mime_type=mime_type, meta=part.meta)
