"""The old libraries' ways to serve: `run`, its async forms, ASGI apps and plain routes."""

# These methods take the old libraries' arguments in place of those of `Server`.
# mypy: disable-error-code="override"

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Collection
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..mcp.server.routes import Response, RouteRequest
from ..mcp.server.server import Server
from .auth import as_authorize
from .errors import refuse_others
from .hooks import Described

# What the constructors take besides `run`, with the defaults.
SETTINGS: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 8000,
    "streamable_http_path": "/mcp",
    "sse_path": "/sse",
    "message_path": "/messages/",
    "stateless_http": False,
    "transport_security": None,
    "allowed_hosts": None,
    "allowed_origins": None,
}
HARMLESS = ("debug", "log_level", "show_banner", "json_response", "retry_interval")
_HTTP = ("http", "streamable-http", "sse")
_APP_MAKERS = ("http_app", "streamable_http_app", "sse_app", "run_http_async", "run_streamable_http_async")


class Defaults(NamedTuple):
    """FastMCP's global `settings`. They can be read, but a change belongs in the options of a server."""

    host: str = SETTINGS["host"]
    port: int = SETTINGS["port"]
    streamable_http_path: str = SETTINGS["streamable_http_path"]
    sse_path: str = SETTINGS["sse_path"]
    message_path: str = SETTINGS["message_path"]
    debug: bool = False


settings = Defaults()


class Hosted(Described):
    """A server that is started as in the old libraries. `settings` has the defaults of its HTTP options."""

    settings: SimpleNamespace

    def _prepare_http(self, transport: str, options: dict[str, Any]) -> tuple[str, int, dict[str, Any]]:
        """Apply the options of HTTP, and return the host, the port and the paths."""
        if transport not in _HTTP:
            raise ValueError(f"Unknown transport: {transport}")
        if path := options.pop("path", None):
            options["sse_path" if transport == "sse" else "streamable_http_path"] = path
        given = vars(self.settings) | {name: value for name, value in options.items() if value is not None}
        it = SimpleNamespace(**{name: given.pop(name) for name in SETTINGS})
        refuse_others("Serving HTTP", given, HARMLESS)
        changes: dict[str, Any] = {"sessions": False} if it.stateless_http else {}
        for name in ("allowed_hosts", "allowed_origins"):
            if allowed := [*(getattr(it, name) or ()), *getattr(it.transport_security, name, ())]:
                changes[name] = allowed
        if getattr(it.transport_security, "enable_dns_rebinding_protection", False):
            changes.setdefault("allowed_hosts", ["localhost"])  # With no entry, `Host` is checked only on loopback.
        if any(self.deployment.get(name) != value for name, value in changes.items()):
            self.configure(**changes)
        legacy = {"sse_path": it.sse_path, "message_path": it.message_path} if transport == "sse" else {}
        return it.host, int(it.port), {"path": it.streamable_http_path, **legacy}

    def _refuse_lost_guards(self, makers: Collection[str] = ()) -> None:
        """Raise TypeError if HTTP would be served without a check that the old library would have made."""
        if os.environ.get("FASTMCP_SERVER_AUTH") and not self.deployment.get("authorize"):
            refuse_others("This server", {"auth (from FASTMCP_SERVER_AUTH)": True})
        for name in makers:  # The old libraries serve through these methods, so people put guards into them.
            if name in vars(self) or getattr(type(self), name) is not getattr(Hosted, name):
                raise TypeError(f"Serving HTTP would pass by your own {name}(). Give its app to an ASGI server.")

    def run_http(self, *args: Any, **options: Any) -> None:
        """Do as `aifei.mcp.Server` does. Raises TypeError if that would pass by a subclass's own ASGI app."""
        self._refuse_lost_guards(_APP_MAKERS)
        super().run_http(*args, **options)

    def asgi(self, *args: Any, **options: Any) -> Any:
        """Do as `aifei.mcp.Server` does."""
        self._refuse_lost_guards()
        return super().asgi(*args, **options)

    def run(self, transport: str | None = None, show_banner: bool | None = None, **options: Any) -> None:
        """Serve on "stdio", "http", "streamable-http" or "sse". Raises TypeError for an option it cannot honour."""
        if transport in (None, "stdio"):
            refuse_others("Serving stdio", options, HARMLESS)
            return super().run()
        host, port, paths = self._prepare_http(str(transport), options)
        self.run_http(host, port, **paths)

    async def run_async(self, transport: str | None = None, show_banner: bool | None = None, **options: Any) -> None:
        """Do as `run` does, on the running event loop."""
        if transport in (None, "stdio"):
            return await self.run_stdio_async(**options)
        await self.run_http_async(transport=str(transport), **options)

    async def run_stdio_async(self, **options: Any) -> None:
        """Serve on standard input and output."""
        refuse_others("Serving stdio", options, HARMLESS)
        await self.serve_stdio()

    async def run_http_async(self, transport: str = "http", **options: Any) -> None:
        """Serve HTTP until this is cancelled. Raises RuntimeError if the lifespan fails."""
        from ..mcp.server.transports.http.hosting import Host
        from ..mcp.server.transports.http.listening import listen

        self._refuse_lost_guards([name for name in _APP_MAKERS if name.endswith("_app")])
        host, port, paths = self._prepare_http(transport, options)
        site = self._parts.http.site(paths["path"], paths.get("sse_path"), paths.get("message_path", ""))
        with listen(host, port, None) as sock:
            try:
                if not await Host(site, sock).serve():
                    raise RuntimeError("The server could not start. The log has the cause.")
            finally:
                await self.close()

    async def run_streamable_http_async(self, **options: Any) -> None:
        """Serve streamable HTTP until this is cancelled."""
        await self.run_http_async("http", **options)

    async def run_sse_async(self, **options: Any) -> None:
        """Serve legacy SSE until this is cancelled."""
        await self.run_http_async("sse", **options)

    def http_app(
        self, path: str | None = None, middleware: Any = None, *, transport: str = "http", **options: Any
    ) -> "HttpApp":
        """Return the server as an ASGI app, inside a list of Starlette's `Middleware`."""
        app: Any = self.asgi(**self._prepare_http(transport, options | {"path": path})[2])
        for kind, args, kwargs in reversed(middleware or ()):
            app = kind(app, *args, **kwargs)
        return HttpApp(self, app)

    streamable_http_app = http_app

    def sse_app(self, **options: Any) -> "HttpApp":
        """Return an ASGI app that also serves legacy SSE."""
        return self.http_app(transport="sse", **options)

    @property
    def session_manager(self) -> SimpleNamespace:
        """Has `run()`, which keeps the server open for the lifespan of a web application."""
        return SimpleNamespace(run=lambda: self)

    def custom_route(
        self, path: str, methods: Collection[str], name: str | None = None, include_in_schema: bool = True
    ) -> Callable[[Any], Any]:
        """Return a decorator that serves a Starlette endpoint. As in the old libraries, `auth` does not guard it."""

        def register(endpoint: Any) -> Any:
            async def serve(request: RouteRequest) -> Response:
                return await _call_endpoint(endpoint, request)

            self.route(path, methods=methods, public=True)(serve)
            return endpoint

        return register


class HttpApp:
    """A server as an ASGI app."""

    def __init__(self, server: Server, app: Any) -> None:
        self._server, self._app = server, app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Serve one ASGI connection."""
        await self._app(scope, receive, send)

    def add_middleware(self, kind: Any, *args: Any, **kwargs: Any) -> None:
        """Put a class of ASGI middleware around all that is there."""
        self._app = kind(self._app, *args, **kwargs)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: Any = None) -> AsyncIterator[None]:
        """Keep the server open, as the `lifespan` of the application that this is mounted in."""
        async with self._server:
            yield


def create_sse_app(server: Hosted, message_path: str, sse_path: str, auth: Any = None, **options: Any) -> HttpApp:
    """Return `server.sse_app()`. An `auth` becomes that of the whole server."""
    if auth is not None:
        server.configure(authorize=as_authorize(auth))
    return server.sse_app(message_path=message_path, sse_path=sse_path, **options)


async def _call_endpoint(endpoint: Any, request: RouteRequest) -> Response:
    from starlette.requests import Request

    from ..concurrency import call

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": request.body}

    response = await call(endpoint, Request({"type": "http", **request.scope, "path_params": request.params}, receive))
    if not hasattr(response, "body") or response.background:
        raise TypeError("A custom route returns a whole body, with no stream, file or background task.")
    headers = [(name, value) for name, value in response.headers.items() if name != "content-length"]
    return Response(bytes(response.body) or None, response.status_code, headers)
