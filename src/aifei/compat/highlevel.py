"""`FastMCP` and `MCPServer`: servers whose tools, resources and prompts are decorated functions."""

# These methods take the old libraries' arguments in place of those of `Server`.
# mypy: disable-error-code="override"

import functools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..concurrency import Threads
from ..mcp.protocol import types
from ..mcp.server.options import PromptOptions, ResourceOptions, ServerOptions, ToolOptions
from ..mcp.server.server import Server
from ..options import declared, read_options
from . import models
from .auth import as_authorize
from .client import Client, Items, items_of
from .context import AnyTypeArguments, Context, current, get_context
from .entries import OnTheLoop, PortedEntry, PortedPrompt, PortedResource, PortedTool
from .errors import instead_of, refuse_others
from .hooks import LowLevelView
from .hosting import HARMLESS, SETTINGS, Hosted
from .middleware import MiddlewareList, with_tags
from .results import Dialect

_NO = ("", "0", "false", "f", "no", "n", "off")
# The old libraries serve requests through these methods, so a subclass may guard something in them.
_SERVING = (
    "call_tool",
    "list_tools",
    "get_prompt",
    "list_prompts",
    "read_resource",
    "list_resources",
    "get_tool",
    "get_tools",
)
_ABOUT = ("title", "description", "website_url", "icons")
# These change only what is logged, advertised or installed, or how a schema is spelled.
_HARMLESS = (
    *HARMLESS,
    *("dependencies", "subscriptions", "dereference_schemas", "include_fastmcp_meta", "client_log_level"),
    *(f"warn_on_duplicate_{kind}" for kind in types.KINDS),
)


def introduce(name: str, options: dict[str, Any]) -> types.Implementation:
    """Take what describes a server out of its options."""
    about = {key: options.pop(key, None) for key in _ABOUT}
    return models.native(
        {"name": name, "version": str(options.pop("version", None) or "0.0.0"), **about}, types.Implementation
    )


def split(where: str, options: dict[str, Any], ours: Any, harmless: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the options that a set of `aifei.mcp` has. Raises TypeError for any other that is not harmless."""
    known = declared(ours)
    refuse_others(where, {name: value for name, value in options.items() if name not in known}, harmless)
    return {name: value for name, value in options.items() if name in known and value is not None}


def _register(decorator: Callable[..., Any], given: Any, options: dict[str, Any]) -> None:
    if isinstance(given, models.FromFunction):
        decorator(given.fn, name=given.name, **given.options)
    elif callable(given):
        decorator(given, **options)
    else:
        raise TypeError(f"Expected a function, or what from_function of aifei.compat gave, and not {given!r}.")


class DecoratedServer(Hosted, AnyTypeArguments):
    """What the three servers share. Each also takes the options of `aifei.mcp.Server`.

    Raises TypeError for an option that cannot be honoured.
    """

    _dialect: Dialect

    def __init_subclass__(cls) -> None:
        for name in _SERVING:
            if getattr(cls, name, None) is not getattr(DecoratedServer, name, None):
                raise TypeError(f"Requests would pass by {cls.__name__}.{name}(). Move its work into a middleware.")

    def __init__(self, name: str | None = None, instructions: str | None = None, **options: Any) -> None:
        info = introduce(name or type(self).__name__, options)
        self.settings = SimpleNamespace(**{key: options.pop(key, None) or usual for key, usual in SETTINGS.items()})
        self.settings.log_level, self.settings.debug = options.get("log_level", "INFO"), options.get("debug", False)
        middleware, tools = options.pop("middleware", None) or (), options.pop("tools", None) or ()
        masks = options.pop("mask_error_details", None)
        if masks is None and os.environ.get("FASTMCP_MASK_ERROR_DETAILS", "").lower() not in _NO:
            masks = True
        if masks is not None:
            self._dialect = self._dialect._replace(shows_errors=not masks)
        if (auth := options.pop("auth", None)) is not None:
            options["authorize"] = as_authorize(auth)
        if not options.get("strict_input_validation"):
            options.pop("strict_input_validation", None)
        given = {"unknown_arguments": "ignore", "strict_tool_names": False, "show_errors": self._dialect.shows_errors}
        given |= split(type(self).__name__, options, ServerOptions, _HARMLESS)
        super().__init__(info, instructions=instructions, **given)  # type: ignore[arg-type]
        self._prepare_http("http", {})  # The checks of `Host` and `Origin` hold however the server is started.
        self._threads = self._make_threads()
        self._mcp_server = self._lowlevel_server = LowLevelView(self)
        for each in middleware:
            self.add_middleware(each)
        for function in tools:
            self.add_tool(function)

    def _make_threads(self) -> Threads | None:
        """Return what runs plain functions, or None for the common pool."""
        return None

    @property
    def auth(self) -> Any:
        """What admits users. It holds for all of the server's apps, so it can be set but not taken away."""
        return self.deployment.get("authorize")

    @auth.setter
    def auth(self, auth: Any) -> None:
        if auth is None and self.auth is not None:
            raise TypeError("auth cannot be taken away, since the apps that were made with it would lose it.")
        self.configure(authorize=None if auth is None else as_authorize(auth))

    @property
    def middleware(self) -> MiddlewareList:
        """The middleware, which can be added to."""
        return MiddlewareList(self, self._dialect)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The {type(self).__name__} of aifei.compat has no {name}. {instead_of(name)}")

    def add_middleware(self, middleware: Any) -> None:
        """Add a middleware inside those that are there."""
        self.middleware.append(middleware)

    def _entry_options(self, where: str, options: dict[str, Any], ours: Any) -> dict[str, Any]:
        given = split(where, options, ours, ("run_in_thread",))
        if "icons" in given:
            given["icons"] = [models.native(icon, types.Icon) for icon in given["icons"]]
        if "annotations" in given:
            kind = types.ToolAnnotations if ours is ToolOptions else types.Annotations
            given["annotations"] = models.native(given["annotations"], kind)
        return read_options(ours, given)

    def _add(self, entry: PortedEntry, run_in_thread: bool | None = None) -> None:
        entry.server, entry.dialect, entry.takes_context = self, self._dialect, True
        entry.use_threads(self._threads if run_in_thread is None else None if run_in_thread else OnTheLoop(1))
        entry.function.splits_docstring = not self._dialect.sdk
        entry.function.describes_results = True  # FastMCP 2 sends these sections, and its servers count on that.
        self._parts.add_entry(entry)

    def tool(self, function: Any = None, /, **options: Any) -> Any:
        """Register a function as a tool. This works as a decorator too, with or without a name and options."""
        if not callable(function):
            return functools.partial(self.tool, **({"name": function} | options))
        if options.pop("structured_output", None) is False or options.get("output_schema", ...) is None:
            options["output_schema"] = False
        given = self._entry_options("tool()", options, ToolOptions)
        self._add(PortedTool(function, given, False, self._parts.conventions), options.get("run_in_thread"))
        return function

    def add_tool(self, fn: Any, name: str | None = None, **options: Any) -> None:
        """Register a function, or what `Tool.from_function` gave, as a tool."""
        _register(self.tool, fn, options | {"name": name})

    def add_prompt(self, prompt: Any) -> None:
        """Register what `Prompt.from_function` gave."""
        _register(self.prompt, prompt, {})

    def remove_tool(self, name: str) -> None:
        """Remove a tool. Raises KeyError if there is none of that name."""
        del self.tools[name]

    def resource(self, uri: str, **options: Any) -> Callable[[Any], Any]:
        """Return a decorator that registers a function as a resource, or as those of a template."""

        def register(function: Any) -> Any:
            given = self._entry_options("resource()", options, ResourceOptions)
            self._add(PortedResource(str(uri), function, given, self._parts.conventions))
            return function

        return register

    def prompt(self, function: Any = None, /, **options: Any) -> Any:
        """Register a function as a prompt. This works as a decorator too."""
        if not callable(function):
            return functools.partial(self.prompt, **({"name": function} | options))
        given = self._entry_options("prompt()", options, PromptOptions)
        self._add(PortedPrompt(function, given, self._parts.conventions))
        return function

    def mount(self, server: Any, namespace: Any = None, **options: Any) -> None:
        """Serve another server's entries too, with `namespace` or `prefix` and an underscore before their names."""
        if isinstance(server, str):  # Early versions of FastMCP had the prefix first.
            server, namespace = namespace, server
        options.pop("as_proxy", None)
        Server.mount(self, server, **({"prefix": namespace} if namespace else {}) | options)

    async def import_server(self, server: Any, prefix: Any = None) -> None:
        """Do as `mount` does. Unlike in FastMCP, the other server's middleware and lifespan run."""
        self.mount(server, prefix)

    async def get_tool(self, name: str) -> models.Tool | None:
        """Return a tool with its `tags`, whoever may see it, or None if there is none of that name."""
        await self._parts.catalog.wait("tools", name)
        found = items_of("tools", models.Tool, [self.tools[name]] if name in self.tools else [])
        return next(iter(with_tags(self, types.TOOLS, found)), None)

    async def get_tools(self) -> dict[str, models.Tool]:
        """Return the tools by name, whoever may see them."""
        return {tool.name: tool for tool in await self.list_tools()}

    async def list_tools(self) -> Items:
        """Return the tools, whoever may see them."""
        await self.wait_for_upstreams()
        return Items("tools", with_tags(self, types.TOOLS, items_of("tools", models.Tool, list(self.tools.values()))))

    async def list_prompts(self) -> Items:
        """Return the prompts, whoever may see them."""
        await self.wait_for_upstreams()
        return items_of("prompts", models.Prompt, list(self.prompts.values()))

    def get_context(self) -> Context:
        """Return the context of the running call. Raises RuntimeError outside one."""
        return get_context()

    async def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> models.CallToolResult:
        """Call a tool as a client does, and as the user of the running call. Raises `ToolError` if it fails."""
        async with Client(self, user=ctx.native.user if (ctx := current()) else None) as client:
            return await client.call_tool(name, arguments, raise_on_error=True)


class FastMCP(DecoratedServer):
    """The server of FastMCP 2 to 4.

    Plain functions run one at a time on one thread, because in version 2 and in the SDK they never overlapped. A tool
    with `run_in_thread=True` does overlap with others.
    """

    _dialect = Dialect(sdk=0, shows_errors=True)

    def _make_threads(self) -> Threads:
        return Threads(1, lends_places=False)


class FastMCP2(FastMCP):
    """The server of FastMCP 2, whose `ctx.get_state` and `ctx.set_state` are not awaited. Values last one request."""

    _awaits_state = False


class MCPServer(DecoratedServer):
    """The server of version 2 of the official SDK. It hides the text of an exception other than `ToolError`."""

    _dialect = Dialect(sdk=2, shows_errors=False)


class SdkFastMCP(DecoratedServer):
    """The `FastMCP` of version 1 of the official SDK. Plain functions run on the event loop."""

    _dialect = Dialect(sdk=1, shows_errors=True)

    def _make_threads(self) -> Threads:
        return OnTheLoop(1)
