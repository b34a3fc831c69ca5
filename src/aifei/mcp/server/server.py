"""The public face of a server. It offers registration, notifications and hosting; `parts.py` does the wiring."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast, overload

from ... import concurrency
from ...functions import documented_methods
from ...options import options_among, read_options
from ..protocol import messages, types
from ..protocol.exchange import Mountable, Transport
from ..protocol.shaping import cache_hints
from .auth.access import Authorize
from .catalog.descriptions import Descriptions
from .catalog.functions import PromptEntry, ResourceEntry, ToolEntry
from .context import Context
from .core.identity import User
from .options import Deployment, PromptOptions, ResourceOptions, ServerOptions, ToolOptions
from .parts import Parts
from .policy.middleware import Middleware
from .routes import Route
from .source_options import ApiOptions, MountOptions
from .state.introduction import ALL_CAPABILITIES, Profile
from .transports.in_process import InProcessTransport

if TYPE_CHECKING:  # These are imported on first use, so that a server which does without them starts faster.
    import socket

    from .extensions.apps import UiOptions
    from .gateway.options import Mount
    from .transports.http.asgi import App, AsgiApp
    from .transports.http.listening import Tls

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Middleware)


def parts_of(server: "Server") -> Parts:
    """Return the parts of a server, for the other packages of aifei that build on it."""
    return server._parts


def _serving_loop(server: "Server") -> asyncio.AbstractEventLoop | None:
    return server._parts.lifecycle.home


_anywhere = concurrency.runs_on(_serving_loop, keep_place=1)


def _require_no_loop() -> None:
    if concurrency.running_loop():
        raise RuntimeError(
            "run() and run_http() start an event loop. Inside one, await serve_stdio(), or have asgi() hosted."
        )


class Server:
    """An MCP server for every revision and transport.

    `tools`, `resources` and `prompts` map names and URIs to descriptions, and `del` removes one. `extensions` is the
    dict of the extensions that the server advertises.

    While it is serving, all its work is done on one event loop. Any thread may still register and call.

    Args:
        name: The server's name, or an `Implementation` for a title and icons too.
        version: The server's own version.
        **options: `ServerOptions` describes them.

    Raises:
        ValueError: If the value of an option is invalid.
        TypeError: If an option is unknown, or is of the wrong kind.
    """

    def __init__(
        self, name: str | types.Implementation = "aifei", version: str = "0.0.0", **options: Unpack[ServerOptions]
    ) -> None:
        given = read_options(ServerOptions, options)
        self.info = types.Implementation(name, version) if isinstance(name, str) else name
        self.name = self.info.name
        capabilities, hints = (
            given.get("capabilities", ALL_CAPABILITIES),
            cache_hints(given["cache_ttl"], given["cache_scope"]),
        )
        self.extensions: dict[str, Any] = dict(capabilities.get("extensions", {}))
        versions, instructions = tuple(given["versions"]), given.get("instructions")
        profile = Profile(self.info, versions, capabilities, self.extensions, instructions, hints)
        self._strict_tool_names: bool = given["strict_tool_names"]
        lifespan = functools.partial(given["lifespan"], self) if "lifespan" in given else None
        self._parts = parts = Parts(profile, lifespan, given, parts_of)
        if "lock" in given:
            parts.catalog.read_lock(given["lock"])
        self._at_home = parts.lifecycle.at_home
        self.tools, self.resources, self.prompts = (
            Descriptions(parts.catalog, parts.lifecycle, it) for it in types.KINDS
        )
        self.deployment: Deployment = {}
        self.configure(**options_among(Deployment, given))

    def configure(self, **changes: Unpack[Deployment]) -> None:
        """Change who may call, and what workers share. `Deployment` describes the options.

        `deployment` has what was given so far. Raises RuntimeError if the server has already served.
        """
        if self._parts.lifecycle.has_served:
            raise RuntimeError("configure() comes before the server has served.")
        given = cast(Deployment, {**self.deployment, **read_options(Deployment, changes)})
        self._parts.configure(given)
        self.deployment = given

    def __repr__(self) -> str:
        return f"Server({self.name!r})"

    @overload
    def tool(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Register a function as a tool, in place of any that has its name. This works as a decorator too.

        The input schema comes from the signature, and the descriptions from the docstring. `ToolOptions` describes the
        options.

        Raises:
            TypeError: If an option is unknown, or a parameter has no JSON form.
            ValueError: If the name or a schema is invalid.
        """
        if not callable(function):
            return functools.partial(self.tool, **({"name": function} | options))
        given = read_options(ToolOptions, options)
        self._parts.add_entry(ToolEntry(function, given, self._strict_tool_names, self._parts.conventions))
        return function

    def add_tools(self, instance: object, *, prefix: str = "") -> None:
        """Register each public method that the object's own class defines and documents, as `prefix_name`.

        Raises TypeError if there is none.
        """
        if isinstance(instance, (type, list, tuple)) or not (methods := list(documented_methods(instance))):
            raise TypeError("add_tools takes an instance whose own class has public methods with docstrings.")
        for method in methods:
            self.tool(method, name=f"{prefix}_{method.__name__}" if prefix else method.__name__)

    def resource(self, uri: str, /, **options: Unpack[ResourceOptions]) -> Callable[[F], F]:
        """Return a decorator that registers a function as the resource at a URI, or as those of an RFC 6570 template.

        A template's variables are the function's arguments. `ResourceOptions` describes the options.

        Raises:
            TypeError: If the URI has no scheme, or an option is unknown.
            ValueError: If the template cannot be matched, or does not give an argument that the function needs.
        """
        if not isinstance(uri, str) or ":" not in uri:
            raise TypeError('A resource needs a URI with a scheme: @server.resource("memo://notes")')

        def register(function: F) -> F:
            given = read_options(ResourceOptions, options)
            self._parts.add_entry(ResourceEntry(uri, function, given, self._parts.conventions))
            return function

        return register

    @overload
    def prompt(self, function: F, /, **options: Unpack[PromptOptions]) -> F: ...
    @overload
    def prompt(self, /, **options: Unpack[PromptOptions]) -> Callable[[F], F]: ...
    def prompt(self, function: Any = None, /, **options: Unpack[PromptOptions]) -> Any:
        """Register a function as a prompt, in place of any that has its name. This works as a decorator too.

        `PromptOptions` describes the options. Raises TypeError if one is unknown, or a parameter has no JSON form.
        """
        if not callable(function):
            return functools.partial(self.prompt, **({"name": function} | options))
        self._parts.add_entry(PromptEntry(function, read_options(PromptOptions, options), self._parts.conventions))
        return function

    @property
    def dependency_overrides(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """For tests: maps a function that `Depends` names to the one to call in its place."""
        return self._parts.conventions.overrides

    def add_files(
        self,
        folder: str | os.PathLike[str],
        *,
        uri: str = "file:///",
        max_size: int = 10 * 1024 * 1024,
        scopes: Collection[str] = (),
        tags: Collection[str] = (),
    ) -> None:
        """Serve the files under a folder as resources, each at `uri` followed by its path.

        Hidden files, and links that lead out, are never served. A file is read for each request, up to `max_size`
        bytes. The listing has the files that are there now. Raises ValueError if there is no such folder.
        """
        from .extensions.files import Folder

        for address, read, options in Folder(folder, uri, max_size).resources():
            self.resource(address, scopes=scopes, tags=tags, **options)(read)

    def add_ui(self, uri: str, path: str | os.PathLike[str] | None = None, /, **options: "Unpack[UiOptions]") -> None:
        """Serve the HTML page of an MCP App. A tool names it with `ui=`.

        Args:
            uri: Starts with `ui://`.
            path: The HTML file, which is read for each request.
            html: The page's text, in place of a file.
            csp: The origins that it may use, by `connect_domains`, `resource_domains`, `frame_domains` and
                `base_uri_domains`. By default, none.
            permissions: Any of "camera", "microphone", "geolocation" and "clipboard_write".
            domain: An origin of its own, in the form that the host asks for.
            prefers_border: Whether the host should draw a border around it.
            name: As for a resource, and so are `title`, `description`, `meta`, `scopes` and `tags`.

        Raises:
            TypeError: If an option is unknown, or there is not exactly one of `path` and `html`.
            ValueError: If the URI, the file, a key of `csp` or a permission is wrong.
        """
        from ..protocol.apps import EXTENSION
        from .extensions.apps import page_resource

        read, described = page_resource(uri, path, options)
        self.resource(uri, **described)(read)
        self.extensions.setdefault(EXTENSION, {})

    def add_skills(self, folder: str | os.PathLike[str]) -> None:
        """Serve each skill in or under a folder, as it is now. Call this again to serve what has changed.

        A broken skill is logged and left out. Raises ValueError if no skill is left.
        """
        from .extensions.skill_folders import read_folder

        skills, files = read_folder(folder)
        self._at_home(lambda: self._parts.skills.publish(os.path.realpath(os.path.expanduser(folder)), skills, files))

    def method(self, name: str, /, *, cacheable: bool = False) -> Callable[[F], F]:
        """Return a decorator that serves a method of your own. The handler takes the `Context`, and returns the result.

        A `cacheable` result gets cache hints in the stateless era.
        """

        def register(function: F) -> F:
            self._at_home(lambda: self._parts.add_method(name, function, cacheable=cacheable))
            return function

        return register

    def middleware(self, function: M) -> M:
        """Add `async def function(ctx, call_next)` around every request. The first one added is outermost.

        It may change `ctx.params`, ask the client, and change the result, which is a dict in its wire form.
        """
        self._at_home(lambda: self._parts.add_middleware(function))
        return function

    def mount(self, upstream: "Mountable | Server", /, **options: Unpack[MountOptions]) -> None:
        """Re-serve the tools, resources, prompts and skills of another server.

        `upstream` is a `Client` of that server, or a `Server` in this process. It is closed when this server is.
        `MountOptions` describes the options, and `Mount` the finer rules.

        Raises:
            TypeError: If `upstream` is neither, or an option is unknown or does not fit it.
            ValueError: If a limit is invalid.
        """
        from .gateway.options import Mount

        mount = Mount(upstream, **options)
        self._at_home(lambda: self._parts.mounts.add(mount))

    @_anywhere
    async def replace_mounts(self, mounts: "Iterable[Mount]") -> None:
        """Serve exactly these mounts from now on, and tell clients if their lists change.

        A mount keeps its connections if its upstream is the same object as before, and its `headers`, `env`, `auth`,
        `shared` and `roots` are equal. Any other old one is closed once its running calls have ended.
        """
        self._parts.mounts.replace(mounts)

    @_anywhere
    async def wait_for_upstreams(self, names: Collection[str] | None = None) -> dict[str, Exception]:
        """Wait until these mounts and APIs, or all, have answered or failed. Return each failure by its name."""
        upstreams = [source for source in self._parts.catalog.all_sources if source.upstream is not None]
        sources = [source for source in upstreams if (source.exposed if names is None else source.upstream in names)]
        for source in sources:
            source.wake()
        for source in sources:
            await source.wait("tools", None)
        return {str(source.upstream): source.failure for source in sources if source.failure}

    @_anywhere
    async def end_upstream_sessions(self, user: str) -> None:
        """End one user's own sessions with all upstreams at once, with the calls in them. A new call opens new ones."""
        await self._parts.end_upstream_sessions(user)

    def add_api(self, api: Any, /, *, background: bool = False, **options: Unpack[ApiOptions]) -> dict[str, str]:
        """Serve each operation of an HTTP API as a tool. Returns the operations that are left out, and why.

        A credential, a header, or all of `auth` or `headers` may be a function of the calling `User`.

        `api` is a Swagger 2.0 or OpenAPI 3 document as a path, a URL or a dict, or a FastAPI app to call in process.
        `ApiOptions` describes the options. `name` is by default the prefix, or else the document's title. If neither
        the document nor `base_url` names a server, the tools are listed, and each call fails. Fixed `headers` are used
        to fetch the document only if it is at the origin of `base_url`.

        With `background`, the document is read at first use, and the API is a dead upstream until that has worked.
        It then needs a `prefix` or a `name`, and the operations that are left out are only logged. The same holds
        for a document at a URL that has such a name, under a lock.

        Schemas become JSON Schema 2020-12, and a pattern that is not portable moves into the description. A tool has
        the nearest 32 kB of shared schemas in `$defs`, and the rest by type alone. Descriptions are cut at 2,000
        characters for a tool, and 1,000 for an argument. From OpenAPI 3.1, a multipart field with no type is a file.

        Where names clash, the path keeps its own, and then the query, headers and cookies. A call may also spell an
        illegal name as the document does. A body takes unlisted fields unless the document forbids them, or they differ
        from an argument only in case. So that a fetched record can be sent back, `readOnly` fields are accepted, and in
        `PUT /pets/{id}`, or a PATCH that requires it, `body_id` is `id` unless it is given.

        In a JSON body, a null that the schema forbids is left out if its field is optional, and a body of only such
        nulls is refused. Elsewhere a null is left out, "" is `name=`, and so is `[]` unless it is exploded, when it is
        left out. A path value may be empty only at the end, and only if no other operation has that path.

        Raises:
            ValueError: If the document cannot be read, or an option does not fit it.
            TypeError: If an option is unknown.
        """
        from .openapi.api import Api
        from .openapi.fetched import FetchedApi

        parts = self._parts
        is_at_url = isinstance(api, str) and api.lower().startswith(("http://", "https://"))
        if background or (is_at_url and parts.catalog.locked(options.get("name") or options.get("prefix") or None)):
            fetched = FetchedApi(api, options, parts.limits)
            self._at_home(lambda: parts.catalog.add(fetched))
            return {}
        source = Api(api, options, parts.limits, lambda app: app in parts.apps_behind, disk=parts.budgets.disk)
        self._at_home(lambda: parts.catalog.add(source))
        return source.left_out

    def add_secret(
        self, name: str, description: str = "", *, prefix: str = "", scopes: Collection[str] = ()
    ) -> Callable[[User | None, Context], Awaitable[str]]:
        """Let each user with `scopes` enter a key at /account. Returns an async function of the user and the `Context`.

        That function gives the caller's key. If they have none, and have called a name with the upstream's `prefix`,
        it sends them to the page and waits. Otherwise it raises a `ToolError` with the page's address.
        Raises ValueError if the name is not up to 50 letters, digits, _ and -.
        """
        from .auth.login.user_secrets import Wanted

        return self._parts.for_people.account.secrets.add(name, Wanted(description, scopes), prefix)

    @_anywhere
    async def notify_resource_updated(self, uri: str) -> None:
        """Tell the clients that have subscribed to this URI. In a plain `def`, call this without `await`."""
        await self._parts.notifier.publish(types.RESOURCE_UPDATED, {"uri": uri})

    @_anywhere
    async def notify_log(self, level: types.LogLevel, data: Any, *, logger: str | None = None) -> None:
        """Send a log message to every handshake-era client. The stateless era has logs only within a call."""
        await self._parts.notifier.publish(types.LOG, messages.plain(types.log_params(level, data, logger)))

    @_anywhere
    async def notify_tools_changed(self) -> None:
        """Tell clients to list the tools again. Registering or removing one does this by itself."""
        await self._parts.notifier.publish(types.TOOLS.changed, {})

    @_anywhere
    async def notify_resources_changed(self) -> None:
        """Tell clients to list the resources again. Registering or removing one does this by itself."""
        await self._parts.notifier.publish(types.RESOURCES.changed, {})

    @_anywhere
    async def notify_prompts_changed(self) -> None:
        """Tell clients to list the prompts again. Registering or removing one does this by itself."""
        await self._parts.notifier.publish(types.PROMPTS.changed, {})

    @property
    def session_count(self) -> int:
        """The handshake-era sessions that this worker knows, on all transports."""
        return self._at_home(self._parts.count_sessions)

    def run(self) -> None:
        """Serve on standard input and output until the input ends. Raises RuntimeError inside an event loop."""
        from .transports import stdio

        _require_no_loop()
        stdio.run(self._parts.connector, self._parts.lifecycle, self._parts.limits)

    async def serve_stdio(self) -> None:
        """Do as `run` does, on the running event loop. Cancelling this closes the server."""
        from .transports import stdio

        await stdio.serve(self._parts.connector, self._parts.lifecycle, self._parts.limits)

    def run_http(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        path: str = "/mcp",
        sse_path: str | None = None,
        message_path: str = "/message",
        tls: "Tls | None" = None,
        unix_socket: str | os.PathLike[str] | None = None,
        sock: "socket.socket | None" = None,
    ) -> None:
        """Serve HTTP until SIGINT or SIGTERM, and then let running calls finish.

        The file of a Unix socket is removed at the end, and one that a killed server left is replaced. Workers that are
        given one `sock` share its clients, and close it at the end. With `redis` or `sessions=False` they take turns at
        a burst, and one that drains closes each connection after its next response, so that its clients move on.

        Chunked bodies, pipelining and `Expect: 100-continue` work, and an offer to upgrade is declined. A client that
        has closed only its sending side is sent `100 Continue` or a comment during a slow call, to learn whether it has
        left. A stateless call is cancelled if so. Over TLS, closing either side ends the connection.

        A request's head has at most 64 KiB (431), and `Limits.connection_idle` to arrive. Unfinished heads of over
        4 KiB may take a quarter of `Limits.max_uploads` (503). One TLS handshake runs for each MiB of that limit, for
        at most 10 seconds, and others wait. One address gets half of each of these.

        The limit on open files is raised as needed, and connections take at most three quarters of it. Only a user or
        an address with over a quarter of the connections loses uploads and streams to make room. A request on a
        connection that gave way gets a 503, and so does the newcomer if nothing can give way.

        Args:
            host: The address to listen on.
            port: The port to listen on. With 0 the system picks one.
            path: The endpoint of streamable HTTP.
            sse_path: If given, legacy SSE is served there too.
            message_path: Where clients of legacy SSE post.
            tls: Serve HTTPS with a pair of a certificate's file and a key's, one PEM file, or an `ssl.SSLContext`.
            unix_socket: The path of a Unix socket to listen on, in place of `host` and `port`.
            sock: A socket that is bound already, in place of `host` and `port`.

        Raises:
            RuntimeError: If an event loop is running in this thread.
            OSError: If it cannot listen there.
            ValueError: If the files of `tls` cannot be used.
        """
        site = self._parts.http.site(path, sse_path, message_path)
        _require_no_loop()
        self._parts.http.run(site, self.name, sock or (host, port, unix_socket), tls)

    def asgi(
        self,
        app: "App | None" = None,
        path: str = "/mcp",
        *,
        sse_path: str | None = None,
        message_path: str = "/message",
    ) -> "AsgiApp":
        """Return the server as an ASGI app. The paths are as in `run_http`, and requests for others go to `app`."""
        from .transports.http.asgi import AsgiApp

        self._parts.apps_behind.append(app)
        return AsgiApp(self._parts.http.site(path, sse_path, message_path), app)

    def route(
        self, path: str, /, *, methods: Collection[str] = ("GET",), public: bool = False, any_origin: bool = False
    ) -> Callable[[F], F]:
        """Return a decorator that serves a plain HTTP route beside MCP.

        The function takes a `RouteRequest`, and may be plain or async. It returns a `Response`, or the body of one.

        Args:
            path: Starts with a slash. A segment such as `{id}` is a variable, and is put in `request.params`.
            methods: The HTTP methods that it answers.
            public: Serve it without asking `authorize`.
            any_origin: Let any web page call it, whatever `allowed_origins` says.

        Raises:
            ValueError: If the path or the methods are invalid.
        """
        if not isinstance(path, str):
            raise TypeError('A route needs a path: @server.route("/version")')

        def register(function: F) -> F:
            route = Route(path, function, methods, public=public, any_origin=any_origin)
            self._at_home(lambda: self._parts.routes.append(route))
            return function

        return register

    @_anywhere
    async def replace_authorize(self, authorize: Authorize | None) -> None:
        """Change who is admitted while the server runs.

        Each open stream, running call and session at an upstream is judged again at once, and ends if its right has.
        Raises ValueError if users would get other ids than their stored blocks and keys have.
        """
        named = self._parts.for_people.with_same_ids(authorize)
        self.deployment["authorize"] = authorize
        await self._parts.http.replace_authorize(named)

    @_anywhere
    async def disconnect_user(self, id: str) -> None:
        """End the calls, tasks, streams and sessions that a user has on this worker."""
        await self._parts.disconnect_user(id)

    @_anywhere
    async def block_user(self, id: str) -> None:
        """End a user's logins and all that they have on any worker, and refuse them until `unblock_user`.

        The block outlasts a restart. Raises `RpcError` if it cannot be stored.
        """
        await self._parts.for_people.admin.set_blocked(id, blocked=True)

    @_anywhere
    async def unblock_user(self, id: str) -> None:
        """Admit a blocked user again. Raises `RpcError` if that cannot be stored."""
        await self._parts.for_people.admin.set_blocked(id, blocked=False)

    def transport(self, user: User | str | None = None, *, reopen: bool = True) -> Transport:
        """Return a connection from this process, as `Client.local` makes. With `reopen`, it opens a closed server."""
        parts, caller = self._parts, User(user) if isinstance(user, str) else user
        return InProcessTransport(parts.connector, parts.lifecycle, caller, reopen=reopen)

    @concurrency.runs_on(_serving_loop)
    async def close(self) -> None:
        """Refuse new requests, give running ones `Limits.drain` to finish, then end everything.

        HTTP then gets 503. The server serves again when it is entered with `async with`, when its host starts again,
        or when a new `Client.local` connects.
        """
        await self._parts.lifecycle.close(self._parts.limits.drain)

    async def __aenter__(self) -> "Server":
        await self._parts.lifecycle.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
