"""The public face of a server. It offers registration, notifications and hosting; `parts.py` does the wiring."""

import asyncio
import functools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, cast, overload

from ... import concurrency
from ...functions import documented_methods
from ...spelling import given_options
from ..protocol import messages, types
from ..protocol.exchange import Transport, Upstream
from ..protocol.shaping import cache_hints
from ..protocol.versions import SUPPORTED_VERSIONS
from .catalog.catalog import Descriptions
from .catalog.functions import Conventions, PromptEntry, ResourceEntry, ToolEntry
from .catalog.source import Source
from .core.exchange import Emit
from .core.identity import Request, User
from .core.lifecycle import Service
from .limits import Limits
from .options import Deployment, PromptOptions, ResourceOptions, ServerOptions, ToolOptions, check_kinds, entry_options
from .parts import Parts
from .policy.middleware import Middleware
from .routes import Route
from .state.introduction import ALL_CAPABILITIES, Profile
from .transports.connection import Connection
from .transports.in_process import InProcessTransport

if TYPE_CHECKING:  # These are imported on first use, so that a server which does without them starts faster.
    import socket

    from ...search import Embedder
    from .extensions.apps import UiOptions
    from .extensions.skills import Skills
    from .gateway.options import Mount, MountOptions
    from .openapi.options import ApiOptions
    from .transports.http.asgi import App, AsgiApp
    from .transports.http.listening import Tls

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Middleware)


def _serving_loop(server: "Server") -> asyncio.AbstractEventLoop | None:
    loop = server._parts.lifecycle.loop
    return loop if loop and loop.is_running() else None


_anywhere = concurrency.runs_on(_serving_loop, keep_place=1)


def _take_over_the_process() -> None:
    if concurrency.running_loop():
        raise RuntimeError("run() and run_http() start an event loop. Inside one, give asgi() to an ASGI server.")
    # glibc gives freed megabytes back to the system, and each large message then faults them in again. It raises that
    # threshold to the largest block that it has seen freed, so we free a large one now. No page of it is touched.
    bytes(16 * 1024 * 1024)


class Server:
    """An MCP server for every revision and transport.

    `tools`, `resources` and `prompts` map names and URIs to descriptions, and `del` removes one. `extensions` is the
    dict of the extensions that the server advertises.

    Args:
        name: The server's name, or an `Implementation` for a title and icons too.
        version: The server's own version.
        instructions: What clients should tell their model about this server.
        capabilities: What to advertise and serve, in wire form. By default, everything.
        versions: The revisions of the protocol to speak. By default, all.
        lifespan: Gives an async context manager that is open while the server is. `ctx.lifespan` is what it yields.
        strict_tool_names: Refuse names other than 1 to 128 of `A-Za-z0-9_.-`.
        cache_ttl: For how many seconds stateless clients may keep listings.
        cache_scope: "public" lets shared caches keep them too.
        limits: The bounds on messages, tables and waits.
        unknown_arguments: "ignore" drops the arguments that a function does not take, for hosts that add their own.
        search: List only `search_tools`, `call_tool` and the pinned tools. True, or an embedder to rank with.
        timeout: Seconds after which a call is ended, unless it has a timeout of its own.
        max_concurrency: How many calls run at once. 1 also keeps all plain functions on one thread.
        rate_limit: How often each user may call, such as "600/minute". Workers on Redis share the count.
        max_result: The bytes of the largest result. A larger one becomes an error that says so.
        visible: A function of a user, who may be None, and an `Entry`. What it hides cannot be listed or used.
        show_errors: The exception classes whose texts reach the caller, or True for all. By default, none.
        audit: A file for one line of JSON about each call and refusal, or True for the `aifei.audit` logger.
        audit_details: Adds "arguments" or "result" to those lines.
        metrics: Serve Prometheus metrics at /metrics, behind `authorize`.
        **options: The options of `configure`.

    Raises:
        ValueError: If `versions` or a cache setting is invalid.
        TypeError: If an option is unknown, or is of the wrong kind.
    """

    def __init__(
        self,
        name: str | types.Implementation = "aifei",
        version: str = "0.0.0",
        *,
        instructions: str | None = None,
        capabilities: dict[str, Any] | None = None,
        versions: Sequence[str] = SUPPORTED_VERSIONS,
        lifespan: Callable[["Server"], AbstractAsyncContextManager[Any]] | None = None,
        strict_tool_names: bool = True,
        cache_ttl: float = 0,
        cache_scope: Literal["private", "public"] = "private",
        limits: Limits | None = None,
        unknown_arguments: Literal["refuse", "ignore"] = "refuse",
        search: "bool | Embedder" = False,
        **options: Unpack[ServerOptions],
    ) -> None:
        given = given_options(options, ServerOptions)
        check_kinds(given | {"limits": limits, "cache_ttl": cache_ttl, "lifespan": lifespan})
        if not versions or not set(versions) <= set(SUPPORTED_VERSIONS):
            raise ValueError(f"versions must be a list out of {', '.join(SUPPORTED_VERSIONS)}")
        self.info = types.Implementation(name, version) if isinstance(name, str) else name
        self.name = self.info.name
        capabilities = ALL_CAPABILITIES if capabilities is None else capabilities
        self.extensions: dict[str, Any] = dict(capabilities.get("extensions", {}))
        hints = cache_hints(cache_ttl, cache_scope)
        profile = Profile(self.info, tuple(versions), capabilities, self.extensions, instructions, hints)
        self._strict_tool_names = strict_tool_names
        self._conventions = Conventions(unknown_arguments)
        opened = lifespan and functools.partial(lifespan, self)
        self._parts = parts = Parts(profile, limits or Limits(), opened, given, lambda server: server._parts)
        if search is not False:
            parts.enable_search(None if search is True else search)
        self.tools, self.resources, self.prompts = (Descriptions(parts.catalog, kind) for kind in types.KINDS)
        self.deployment: Deployment = {}
        self.configure(**{name: value for name, value in given.items() if name in Deployment.__optional_keys__})

    def configure(self, **changes: Unpack[Deployment]) -> None:
        """Change who may call, and what workers share. `deployment` has what was given so far.

        Args:
            authorize: Is called with each HTTP `Request`. It returns True, a user's id or a `User` to admit it.
            allowed_origins: The web pages that may call.
            allowed_hosts: The `Host` names to answer to, besides those of loopback.
            redis: The URL of a Redis through which workers share sessions, tasks and notifications.
            sessions: False keeps no sessions, for workers that share nothing.
            secret: Signs the state of `replay=True` handlers. All workers need the same one.

        Raises:
            RuntimeError: If the server has already served.
        """
        if self._parts.lifecycle.loop:
            raise RuntimeError("configure() comes before the server has served.")
        given = cast(Deployment, {**self.deployment, **given_options(changes, Deployment)})
        check_kinds(given)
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

        The input schema comes from the signature, and the descriptions from the docstring.

        Args:
            name: The tool's name. By default, the function's.
            title: A name for people to read.
            description: What the tool does. By default, the docstring.
            icons: Icons for a host to show.
            meta: The `_meta` of its listing.
            read_only: A hint for clients, as are `destructive`, `idempotent` and `open_world`.
            annotations: All hints at once, as `ToolAnnotations`.
            input_schema: A JSON Schema of your own. The function then takes the arguments as one dict.
            output_schema: A JSON Schema of your own, or False for none.
            scopes: What a user must have to see and to call it.
            tags: Words for `visible`, for search, and for a gateway's `allow` and `deny`.
            timeout: Seconds after which a call is ended. The wait for a person's answer does not count.
            max_concurrency: How many calls run at once. 1 also keeps a plain function on one thread.
            rate_limit: How often each user may call it, such as "10/minute".
            ui: The URI of the page, from `add_ui`, that shows its result.
            app_only: Tells hosts to keep it from the model, so that only the server's pages call it.
            pinned: On a server with search, list it all the same.
            replay: It may run again from its start for each round of questions, so the server keeps nothing.
            task: True lets it outlive its connection. "required" insists on that, and "manual" leaves it to `ctx`.

        Raises:
            TypeError: If an option is unknown, or a parameter has no JSON form.
            ValueError: If the name or a schema is invalid.
        """
        if not callable(function):
            return functools.partial(self.tool, **({"name": function} | options))
        entry = ToolEntry(function, entry_options(options, ToolOptions), self._strict_tool_names, self._conventions)
        if entry.task:
            self._parts.enable_tasks()
        self._parts.catalog.local.put(entry)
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

        Args:
            uri: The URI, or a template whose variables are the function's arguments.
            name: As for a tool, and so are `title`, `description`, `icons`, `meta`, `replay`, `scopes`, `tags`,
                `timeout`, `max_concurrency` and `rate_limit`.
            mime_type: The type of its contents.
            size: Its length in bytes.
            annotations: Its audience and priority.
            cache_ttl: For how many seconds a stateless client may keep what it has read.
            cache_scope: "public" lets shared caches keep that too.
            complete: For each variable, its values, or a function from the text so far to suggestions.

        Raises:
            TypeError: If the URI has no scheme, or an option is unknown.
            ValueError: If the template cannot be matched, or does not give an argument that the function needs.
        """
        if not isinstance(uri, str) or ":" not in uri:
            raise TypeError('A resource needs a URI with a scheme: @server.resource("memo://notes")')

        def register(function: F) -> F:
            self._parts.catalog.local.put(
                ResourceEntry(uri, function, entry_options(options, ResourceOptions), self._conventions)
            )
            return function

        return register

    @overload
    def prompt(self, function: F, /, **options: Unpack[PromptOptions]) -> F: ...
    @overload
    def prompt(self, /, **options: Unpack[PromptOptions]) -> Callable[[F], F]: ...
    def prompt(self, function: Any = None, /, **options: Unpack[PromptOptions]) -> Any:
        """Register a function as a prompt, in place of any that has its name. This works as a decorator too.

        Args:
            name: As for a tool, and so are `title`, `description`, `icons`, `meta`, `replay`, `scopes`, `tags`,
                `timeout`, `max_concurrency` and `rate_limit`.
            complete: For each argument, its values, or a function from the text so far to suggestions.

        Raises:
            TypeError: If an option is unknown, or a parameter has no JSON form.
        """
        if not callable(function):
            return functools.partial(self.prompt, **({"name": function} | options))
        self._parts.catalog.local.put(PromptEntry(function, entry_options(options, PromptOptions), self._conventions))
        return function

    @property
    def dependency_overrides(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """For tests: maps a function that `Depends` names to the one to call in its place."""
        return self._conventions.overrides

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
        self.skills.publish(os.path.realpath(os.path.expanduser(folder)), skills, files)

    @property
    def skills(self) -> "Skills":
        """The source of this server's skills. The first use turns the Skills extension on."""
        return self._parts.skills

    def method(self, name: str, /, *, cacheable: bool = False) -> Callable[[F], F]:
        """Return a decorator that serves a method of your own. The handler takes the `Context`, and returns the result.

        A `cacheable` result gets cache hints in the stateless era.
        """

        def register(function: F) -> F:
            self._parts.add_method(name, function, cacheable=cacheable)
            return function

        return register

    def middleware(self, function: M) -> M:
        """Add `async def function(ctx, call_next)` around every request. The first one added is outermost.

        It may change `ctx.params`, ask the client, and change the result, which is a dict in its wire form.
        """
        self._parts.add_middleware(function)
        return function

    def mount(self, upstream: "Upstream | Server", /, **options: "Unpack[MountOptions]") -> None:
        """Re-serve the tools, resources, prompts and skills of another server.

        Args:
            upstream: A `Client` of that server, or a `Server` in this process. It is closed when this server is.
            prefix: Tools and prompts are named `prefix_name`, cut to 64 characters.
            name: Stands for the upstream in errors, logs and URIs. By default, the prefix.
            allow: The names, globs or `tag:` rules of the tools to serve. By default, all.
            deny: Those of the tools to leave out.
            scopes: What a user must have to see and to use anything of it.
            tags: Words for `visible`, which all of its entries get.
            timeout: Seconds after which a call is ended.
            max_concurrency: How many calls of this upstream run at once.
            rate_limit: How often each user may call this upstream, such as "60/minute".
            tools: An `Override` for each tool to change, by the name that the upstream gives it.
            headers: A function from a user to their own headers for the upstream. It may be async, and may take the
                `Context` as a second argument. It returns None, or raises KeyError, for a user who has none.
            env: Such a function for the variables of a child process.
            auth: Such a function for an `auth=` object. It returns the same object for a user each time.
            shared: The upstream keeps no state for a user, so one session serves all who have the same credential.
            roots: Whether callers' roots reach the upstream. By default, a child's session gets none over HTTP.

        Raises:
            TypeError: If `upstream` is neither, or an option is unknown or does not fit it.
            ValueError: If a limit is invalid.
        """
        from .gateway.options import Mount

        mount = Mount(upstream, **options)
        self._parts.mounts.add(mount)

    @_anywhere
    async def replace_mounts(self, mounts: "Iterable[Mount]") -> None:
        """Serve exactly these mounts from now on, and tell clients if their lists change.

        A mount keeps its connections if its upstream is the same object as before, and its `headers`, `env`, `auth`,
        `shared` and `roots` are equal. Any other old one is closed once its running calls have ended.
        """
        self._parts.mounts.replace(mounts)

    @_anywhere
    async def wait_for_upstreams(self, names: Collection[str] | None = None) -> dict[str, Exception]:
        """Wait until the mounts with these names, or all, have answered or failed. Return each failure by its name."""
        return await self._parts.mounts.wait_for(names) if self._parts.is_gateway else {}

    @_anywhere
    async def end_upstream_sessions(self, user: str) -> None:
        """End one user's own sessions with all upstreams at once, with the calls in them. A new call opens new ones."""
        await self._parts.end_upstream_sessions(user)

    def add_api(self, api: Any, /, **options: "Unpack[ApiOptions]") -> dict[str, str]:
        """Serve each operation of an HTTP API as a tool. Returns the operations that are left out, and why.

        A credential, a header, or all of `auth` or `headers` may be a function of the calling `User`.

        Args:
            api: A Swagger 2.0 or OpenAPI 3 document as a path, a URL or a dict, or a FastAPI app to call in process.
            base_url: Where the API is, in place of the servers that its document names.
            variables: Values for the variables in those servers' URLs.
            headers: Headers for every request.
            auth: Credentials by the name of their security scheme: a key, a token, or (name, password).
            lifespan: False if something else runs the app's lifespan.
            prefix: As in `mount`, and so are `name`, `allow`, `deny`, `scopes`, `tags`, `tools` and the limits.

        Raises:
            ValueError: If the document cannot be read, or an option does not fit it.
            TypeError: If an option is unknown.
        """
        from .openapi.api import Api

        parts = self._parts
        parts.catalog.add(source := Api(api, options, parts.limits, lambda app: app in parts.apps_behind))
        return source.left_out

    def add_service(self, service: Service) -> None:
        """Start and close something with the server. It closes after the server's own parts, which may use it."""
        self._parts.lifecycle.services.insert(0, service)

    def replace_sources(self, old: Collection[Source], new: Iterable[Source]) -> None:
        """Stop serving some sources, such as APIs, and serve others behind the rest. The caller closes the old ones."""
        catalog = self._parts.catalog
        catalog.arrange([*(source for source in catalog.sources if source not in old), *new])

    @_anywhere
    async def wait_for_calls(self) -> None:
        """Wait until the calls, reads and prompts that are running now have ended. Later ones are not waited for."""
        await self._parts.wait_for_calls()

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop on which the server is serving, or None."""
        return _serving_loop(self)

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
        return self._parts.count_sessions()

    def run(self) -> None:
        """Serve on standard input and output until the input ends. Raises RuntimeError inside an event loop."""
        from .transports import stdio

        _take_over_the_process()
        stdio.run(self._parts.connector, self._parts.lifecycle, self._parts.limits)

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

        Args:
            host: The address to listen on.
            port: The port to listen on.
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
        _take_over_the_process()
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
            self._parts.routes.append(Route(path, function, methods, public=public, any_origin=any_origin))
            return function

        return register

    @_anywhere
    async def replace_authorize(self, authorize: Callable[[Request], Any] | None) -> None:
        """Change who is admitted while the server runs.

        Each open stream is checked again, and ends unless it is admitted as the same user with the same scopes.
        Sessions and running calls go on. `disconnect_user` ends those.
        """
        self.deployment["authorize"] = authorize
        await self._parts.http.replace_authorize(authorize)

    @_anywhere
    async def disconnect_user(self, id: str) -> None:
        """End the calls, tasks, streams and sessions that a user has on this worker."""
        await self._parts.disconnect_user(id)

    def transport(self, user: User | str | None = None, *, reopen: bool = True) -> Transport:
        """Return a connection from this process, as `Client.local` makes. With `reopen`, it opens a closed server."""
        caller = User(user) if isinstance(user, str) else user

        def connect(send: Emit) -> Connection:
            self._parts.lifecycle.serve_here(reopen=reopen)
            return self._parts.connector.connect(send, caller, peer="a client in this process")

        return InProcessTransport(connect, caller)

    @concurrency.runs_on(_serving_loop)
    async def close(self) -> None:
        """Refuse new requests, give running ones `Limits.drain` to finish, then end everything.

        The server can be served again afterwards.
        """
        await self._parts.lifecycle.close(self._parts.limits.drain)

    async def __aenter__(self) -> "Server":
        await self._parts.lifecycle.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
