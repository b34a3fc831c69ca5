"""The old libraries' middleware, run as that of `Server`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from ..mcp.protocol import types
from ..mcp.server.context import Context as NativeContext
from ..mcp.server.server import Server
from . import models
from .context import AnyTypeArguments, Context, serving
from .results import Dialect

HandlerResult = Any
_HOOKS = {
    "tools/call": "on_call_tool",
    "tools/list": "on_list_tools",
    "resources/read": "on_read_resource",
    "resources/list": "on_list_resources",
    "resources/templates/list": "on_list_resource_templates",
    "prompts/get": "on_get_prompt",
    "prompts/list": "on_list_prompts",
}
_LISTED = {
    listing.method: (listing.key, kind, listing)
    for listing, kind in zip(
        types.LISTINGS, (models.Tool, models.Resource, models.ResourceTemplate, models.Prompt), strict=True
    )
}


class CallNext(AnyTypeArguments):
    """For annotations: the function that runs the rest of a request."""


class ServerMiddleware(AnyTypeArguments):
    """For annotations: the SDK's `async def middleware(ctx, call_next)`."""


@dataclasses.dataclass(frozen=True)
class MiddlewareContext(AnyTypeArguments):
    """A request as FastMCP's middleware sees it. `message` has its parameters."""

    message: Any
    fastmcp_context: Context
    method: str
    source: str = "client"
    type: str = "request"

    def copy(self, **changes: Any) -> "MiddlewareContext":
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)


class Middleware:
    """The base of FastMCP's middleware. Define `on_message`, `on_request`, or a hook such as `on_call_tool`."""

    async def __call__(self, context: MiddlewareContext, call_next: Any) -> Any:
        """Run the hooks that fit a request, the most general one outermost."""
        for name in (_HOOKS.get(context.method, ""), "on_request", "on_message"):
            if hook := getattr(self, name, None):
                call_next = functools.partial(_run_hook, hook, call_next)
        return await call_next(context)


def _run_hook(hook: Callable[..., Any], call_next: Any, context: MiddlewareContext) -> Any:
    return hook(context, call_next)


def with_tags(server: Server, listing: types.Listing, items: Iterable[Any]) -> list[Any]:
    """Return listed models with the `tags` of their entries, which the protocol does not carry."""
    catalog, tagged = server._parts.catalog, list(items)
    for item in tagged:
        name = getattr(item, "uri", None) or getattr(item, "uriTemplate", None) or item.name
        source = catalog.owner(listing.capability, name)
        entry = source and catalog.overridden(source.table(listing.capability).entries[name])
        item.tags = set(entry.tags if entry else ())
    return tagged


class MiddlewareList:
    """A server's `middleware`. It can only grow, since what is added takes effect at once."""

    def __init__(self, server: Server, dialect: Dialect) -> None:
        self._server, self._dialect = server, dialect

    def append(self, middleware: Any) -> None:
        """Add a `Middleware`, or the SDK's `async def function(ctx, call_next)`. Raises TypeError for any other."""
        origins = {base.__module__.partition(".")[0] for base in type(middleware).__mro__}
        if origins & {"fastmcp", "mcp"} or not callable(middleware):
            raise TypeError(f"{middleware!r} cannot be honoured. Derive it from the Middleware of aifei.compat.")
        for hook in ("on_initialize", "on_notification"):
            if hasattr(middleware, hook):
                raise TypeError(f"{hook} cannot be honoured, as not every client would pass it. Use on_request.")
        is_fastmcp = isinstance(middleware, Middleware) or not self._dialect.sdk
        Server.middleware(self._server, functools.partial(self._run, middleware) if is_fastmcp else middleware)

    def extend(self, middleware: Iterable[Any]) -> None:
        """Add several."""
        for each in middleware:
            self.append(each)

    async def _run(self, middleware: Any, call: NativeContext, rest: Any) -> dict[str, Any]:
        listed = _LISTED.get(call.method)
        whole: dict[str, Any] = {}

        async def call_next(context: MiddlewareContext) -> Any:
            ctx._refuse_unawaited_state()
            call.params = context.message.model_dump()
            whole.update(await rest(call))
            if listed:
                return with_tags(self._server, listed[2], map(listed[1].model_validate, whole[listed[0]]))
            return models.ToolResult.model_validate(whole) if call.method == "tools/call" else whole

        kind = models.CallToolRequestParams if call.method == "tools/call" else models.Model
        with serving(call, self._server) as ctx:
            result = await middleware(MiddlewareContext(kind(**call.params), ctx, call.method), call_next)
        if listed:
            return whole | {listed[0]: models.wire_form(list(result))}
        return dict(models.plain(self._dialect.as_native(result)))
