"""The public face of a client: what to ask of a server."""

import contextlib
import dataclasses
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec import Raw, json

from ...concurrency import call_on, is_usable, running_loop
from ...functions import arguments_json, to_json
from ...spelling import check_options
from ..protocol import types
from ..protocol.exchange import Relay, Transport, Watcher
from ..protocol.reading import read
from ..protocol.versions import FIRST_STATELESS, SUPPORTED_VERSIONS
from . import preferences
from .address import Address, Auth, Headers, lowered
from .call import Call, seconds
from .connection.answers import as_roots
from .constructors import Constructors, as_variables
from .options import DEFAULTS, Options, RootLike
from .requests import Requests, new_call
from .routing import Router, keep
from .tasks import OnProgress, Task, task_id_in
from .transports.child import Child

if TYPE_CHECKING:
    from ..protocol.skills import Skill

CallHeaders = Mapping[str, str] | None


class Client(Constructors):
    """An MCP client. It connects on first use, and again whenever it has to. Any event loop or thread may use it.

    Make one with `stdio`, `http`, `sse` or `local`, or from a function that returns a `Transport`. Each operation
    raises `RpcError` if the server refuses it, and `TransportError` if no reply comes. Most take a `timeout` of their
    own, and `headers` that say who is calling.

    Args:
        name: What you call the server. Its questions and its lines on stderr carry this name.
        timeout: Seconds of silence after which a call fails (60). None is no limit.
        max_timeout: Seconds for a whole call (3,600).
        start_timeout: Seconds for connecting (60).
        heartbeat: Seconds between pings that find and replace a dead server. By default there are none.
        protocol: Speak only this revision.
        info: The `Implementation` that this client calls itself.
        capabilities: What to declare besides what the callbacks imply.
        trust_hints: Believe the server's read-only and idempotent marks.
        roots: The folders that the server may work in.
        on_elicit: Answers an `ElicitRequest`. Like every callback, it may be plain or async.
        on_sample: Answers a `SampleRequest`.
        on_progress: Gets `progress, total, message`.
        on_log: Gets each `LogMessage`.
        on_resource_updated: Gets the URI of a subscribed resource that has changed.
        on_tools_changed: Is called on a change, as are `on_resources_changed` and `on_prompts_changed`.
        max_message: A bound, as are `max_sessions`, `max_rounds`, `max_pages` and `max_backlog`. See docs/limits.md.
    """

    _threaded_callbacks = False

    def __init__(self, make_transport: Callable[[], Transport] | Address, /, **options: Unpack[Options]) -> None:
        check_options(options, Options)
        if options.get("protocol") not in (None, *SUPPORTED_VERSIONS):
            raise ValueError(f"protocol must be one of {', '.join(SUPPORTED_VERSIONS)}")
        if not callable(make_transport) and not isinstance(make_transport, Address):
            raise TypeError("Client() takes a function that makes a transport. Try Client.http() or Client.stdio().")
        self._options: Options = DEFAULTS | options
        self._target = make_transport
        self._timeout, self._max_timeout = seconds(self._options["timeout"]), seconds(self._options["max_timeout"])
        self._router = Router(make_transport, self._options, isinstance(make_transport, (Address, Child)))
        self._events = self._router.events
        self._events.threaded = self._threaded_callbacks
        weakref.finalize(self, self._router.abandon).atexit = False

    @property
    def connected(self) -> bool:
        """Whether there is a connection now."""
        return bool(self._router.sessions)

    @property
    def protocol_version(self) -> str | None:
        """The revision of the latest connection, or None before the first."""
        return self._events.last_session.link.version if self._events.last_session else None

    @property
    def server_info(self) -> types.Implementation | None:
        """The name and version that the server gave for itself."""
        return self._events.last_session.server_info if self._events.last_session else None

    @property
    def server_capabilities(self) -> dict[str, Any]:
        """What the server has declared, in wire form."""
        return self._events.last_session.capabilities if self._events.last_session else {}

    @property
    def instructions(self) -> str | None:
        """What the server said about using it on the latest connection. With several users, see `get_instructions`."""
        return self._events.last_session.instructions if self._events.last_session else None

    @property
    def trust_hints(self) -> bool:
        """Whether the server's read-only and idempotent marks are believed."""
        return self._options["trust_hints"]

    @property
    def headers_vary(self) -> bool:
        """Whether it has a headers function or a login, so that two requests may be two different callers'."""
        return isinstance(self._target, Address) and (self._target.has_function or self._target.auth is not None)

    @property
    def is_child(self) -> bool:
        """Whether the server is a child process."""
        return isinstance(self._target, Child)

    @property
    def is_http(self) -> bool:
        """Whether the server is reached over HTTP."""
        return isinstance(self._target, Address)

    @property
    def on_progress(self) -> OnProgress | None:
        """The callback that gets the progress of calls that have none of their own."""
        return self._options.get("on_progress")

    def sibling(
        self,
        *,
        headers: Headers | None = None,
        env: Mapping[str, str] | None = None,
        auth: Auth | EllipsisType | None = ...,
        on_stderr: Callable[[str], Any] | None = None,
        owner: Relay | None = None,
        label: str = "",
    ) -> "Client":
        """Make a new, unconnected client of the same server, with the same options and a connection of its own.

        Args:
            headers: Headers that are added to this client's, and win over them.
            env: Variables that are added to those of the child process.
            auth: Another login, or None for none. By default it is this client's, unless `headers` has Authorization.
            on_stderr: Takes the place of this client's.
            owner: Gets the logs and questions whose call cannot be told. Its capabilities are the ones declared.
            label: Takes the place of the option `name`.

        Raises:
            TypeError: `headers` or `auth` is given without HTTP, or `env` without a child process.
        """
        target, options = self._target, self._options.copy()
        options["name"], options["roots"] = label or options.get("name"), self._events.answers.roots
        if isinstance(target, Address):
            if isinstance(auth, EllipsisType):
                auth = target.auth if callable(headers) or "authorization" not in lowered(headers) else None
            target = target.with_more(headers, auth)
        elif headers or auth not in (None, ...):
            raise TypeError("headers and auth need a server that is reached over HTTP.")
        if isinstance(target, Child):
            variables = {**target.env, **as_variables(env)}
            target = dataclasses.replace(
                target, env=variables, on_stderr=on_stderr or target.on_stderr, name=options["name"]
            )
        elif env:
            raise TypeError("env needs a server that is a child process.")
        other = Client(target, **options)
        other._events.answers.owner, other._events.threaded = owner, self._events.threaded
        other._events.log_level = self._events.log_level
        return other

    async def caller_key(self, *, headers: CallHeaders = None) -> Hashable | None:
        """Return a value that stays the same while the caller and their login do, to key what is cached for them.

        It is None if the client has a headers function, which may name another caller each time that it is asked.
        """
        if not isinstance(address := self._target, Address):
            return ()
        if address.has_function:
            return None
        return (await self._router.run(lambda _: address.credentials(headers))).key

    def pin(self) -> None:
        """Keep the connection on the running event loop until `close`, as `async with` does.

        Calls from this loop then cross no thread. Use it only on a loop that outlives the client's use.
        """
        self._router.pin()

    async def connect(self) -> None:
        """Connect now instead of on first use. This also opens a closed client again."""
        await self._router.connect()

    async def reset(self) -> None:
        """Drop the connection. The next operation makes a new one."""
        await self._router.run_as_nobody(lambda requests: requests.connections.reset())

    async def close(self) -> None:
        """End the connection and any child process. Calls in flight fail, and so do later ones until `connect`."""
        keep(self, False)
        await self._router.close()

    async def __aenter__(self) -> Self:
        try:
            self.pin()
            await self.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def get_instructions(self, *, headers: CallHeaders = None) -> str | None:
        """Return what the server says about using it, as it says it to this caller."""
        return await self._router.run(Requests.instructions, headers)

    async def list_tools(self, *, timeout: float | None = None, headers: CallHeaders = None) -> list[types.Tool]:
        """Return all of the server's tools."""
        return await self._router.run(Requests.list_all, types.TOOLS, headers, timeout)

    async def list_resources(
        self, *, timeout: float | None = None, headers: CallHeaders = None
    ) -> list[types.Resource]:
        """Return all of the server's resources."""
        return await self._router.run(Requests.list_all, types.RESOURCES, headers, timeout)

    async def list_resource_templates(
        self, *, timeout: float | None = None, headers: CallHeaders = None
    ) -> list[types.ResourceTemplate]:
        """Return all of the server's resource templates."""
        return await self._router.run(Requests.list_all, types.TEMPLATES, headers, timeout)

    async def list_prompts(self, *, timeout: float | None = None, headers: CallHeaders = None) -> list[types.Prompt]:
        """Return all of the server's prompts."""
        return await self._router.run(Requests.list_all, types.PROMPTS, headers, timeout)

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
        on_progress: OnProgress | None = None,
        idempotent: bool = False,
    ) -> types.ToolResult:
        """Call a tool. Its own failure is a result with `is_error`. `idempotent` lets a lost call be sent again."""
        params = {"name": name, "arguments": Raw(arguments_json(arguments or {}))}
        silence = self._timeout if timeout is None else timeout
        call = Call("tools/call", params, silence, self._max_timeout, headers, name, on_progress, idempotent)
        return read(await self._router.send(call), types.ToolResult)

    async def start_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
    ) -> Task:
        """Call a tool, and return as soon as the server has made the call a task."""
        params = {"name": name, "arguments": Raw(arguments_json(arguments or {}))}
        call = new_call(self._options, "tools/call", params, timeout, headers)
        reply = await self._router.run(Requests.run, call, False)
        id = task_id_in(reply)
        return Task(self._run, id, headers, None if id else reply)

    def task(self, id: str | None, *, headers: CallHeaders = None) -> Task:
        """Return the handle of a task that was started earlier, perhaps by another process."""
        if not id:
            raise ValueError("That call never became a task, so it has no id: its own handle has the result.")
        return Task(self._run, id, headers, None)

    async def read_resource(
        self,
        uri: str,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
        on_progress: OnProgress | None = None,
    ) -> types.ResourceResult:
        """Read the resource at a URI."""
        call = new_call(self._options, "resources/read", {"uri": uri}, timeout, headers)
        call.on_progress = on_progress
        return read(await self._router.send(call), types.ResourceResult)

    async def list_skills(self, *, timeout: float | None = None, headers: CallHeaders = None) -> list["Skill"]:
        """Return the names, descriptions and manifests of the server's skills. No file is fetched."""
        from . import skills

        return await self._router.run(skills.list_skills, timeout, headers)

    async def get_skill(self, uri: str, *, timeout: float | None = None, headers: CallHeaders = None) -> "Skill":
        """Return the current entry of a skill, listed or not, by the URI of its SKILL.md."""
        from . import skills

        return await self._router.run(skills.get_skill, uri, timeout, headers)

    async def read_skill(
        self, skill: "Skill", path: str = "SKILL.md", *, timeout: float | None = None, headers: CallHeaders = None
    ) -> types.ResourceContents:
        """Return a file of a skill. Raises `SkillError` unless it is what the skill's entry describes."""
        from . import skills

        return await self._router.run(skills.read_skill, skill, path, timeout, headers)

    async def get_prompt(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
        on_progress: OnProgress | None = None,
    ) -> types.PromptResult:
        """Return a prompt. Its arguments are text on the wire, so other values are sent as JSON text."""
        given = json.decode(arguments_json(arguments or {}))
        texts = {key: value if isinstance(value, str) else to_json(value).decode() for key, value in given.items()}
        call = new_call(self._options, "prompts/get", {"name": name, "arguments": texts}, timeout, headers)
        call.on_progress = on_progress
        return read(await self._router.send(call), types.PromptResult)

    async def complete(
        self,
        reference: str,
        argument: str,
        value: str = "",
        *,
        arguments: Mapping[str, str] | None = None,
        timeout: float | None = None,
        headers: CallHeaders = None,
    ) -> types.Completion:
        """Suggest values for an argument of a prompt (by name) or a template (by URI), given the `arguments` so far."""
        is_template = "{" in reference or "://" in reference
        ref = {"type": "ref/resource", "uri": reference} if is_template else {"type": "ref/prompt", "name": reference}
        params: dict[str, Any] = {"ref": ref, "argument": {"name": argument, "value": value}}
        if arguments and await self._version(headers) >= "2025-06-18":
            params["context"] = {"arguments": arguments}
        call = new_call(self._options, "completion/complete", params, timeout, headers)
        return read(await self._router.send(call), types.CompleteResult).completion

    async def request(
        self,
        method: str,
        params: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
        idempotent: bool = False,
    ) -> dict[str, Any]:
        """Make a request of any method, such as an extension's, and return the result in its wire form."""
        call = new_call(self._options, method, dict(params or {}), timeout, headers)
        call.idempotent = idempotent
        return read(await self._router.send(call), dict)

    async def notify(self, method: str, params: Mapping[str, Any] | None = None) -> None:
        """Send a notification of any method."""
        await self._router.run(preferences.notify, method, params)

    async def _version(self, headers: CallHeaders = None) -> str:
        return await self._router.run(Requests.version, headers)

    async def ping(self, *, timeout: float | None = None) -> None:
        """Check that the server answers."""
        await self.request("server/discover" if await self._version() >= FIRST_STATELESS else "ping", timeout=timeout)

    async def subscribe(self, uri: str) -> None:
        """Have `on_resource_updated` hear of this resource, on this connection and every later one.

        Raises `RpcError` if the server declines, and `TransportError` if updates could not arrive.
        A client that listens goes on until it is closed.
        """
        await self._router.run(preferences.subscribe, uri)
        keep(self, bool(self._options.get("on_resource_updated")))

    async def unsubscribe(self, uri: str) -> None:
        """Stop hearing of a resource."""
        keep(self, bool(self._events.subscriptions.keys() - {uri} and self._options.get("on_resource_updated")))
        await self._router.run_as_nobody(preferences.unsubscribe, uri)

    async def set_log_level(self, level: types.LogLevel) -> None:
        """Ask for log messages of this level and above. Raises ValueError for an unknown level."""
        types.check_level(level)
        await self._router.run(preferences.set_log_level, level)

    async def set_roots(self, roots: Iterable[RootLike]) -> None:
        """Replace the folders that the server may work in. Each is a path, a `file://` URI or a `Root`."""
        await self._router.run_as_nobody(preferences.set_roots, as_roots(roots))

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        """Call `watcher(method, params)` on each change, and with "disconnected" when some may have been missed.

        It runs on the loop and must be quick. Returns the function that stops it.
        """
        loop, watchers = running_loop(), self._events.watchers

        def on_its_loop(method: str, params: dict[str, Any]) -> None:
            if loop is None or loop is running_loop() or not is_usable(loop):
                watcher(method, params)
            else:
                call_on(loop, watcher, method, params)

        def stop() -> None:
            with contextlib.suppress(ValueError):
                watchers.remove(on_its_loop)

        watchers.append(on_its_loop)
        self._router.tell_connections(lambda connections: connections.watch_more())
        return stop

    async def list_all(self, listing: types.Listing) -> list[Any]:
        """For `Server.mount`: return the items of a listing, or [] if the server does not declare that kind."""
        await self._version()
        declared = self.server_capabilities  # A server that declares nothing at all has only left that out.
        return (
            await self._router.run(Requests.list_all, listing) if listing.capability in declared or not declared else []
        )

    def list_hints(self, listing: types.Listing) -> dict[str, Any]:
        """For `Server.mount`: return the `ttlMs` and `cacheScope` of the latest listing of this kind."""
        return self._events.list_hints.get(listing) or {"ttlMs": 0, "cacheScope": "private"}

    def take_pages(self, listing: types.Listing) -> list[Any] | None:
        """For `Server.mount`: return the encoded pages of the latest listing, once. A kept list has none."""
        return self._events.list_pages.pop(listing, None)

    def relay(self, method: str, params: dict[str, Any], caller: Relay) -> Awaitable[Raw]:
        """For `Server.mount`: make a request whose reports and questions go to `caller`, and return its result."""
        tool = params["name"] if method == "tools/call" else None
        return self._router.send(Call(method, params, self._timeout, self._max_timeout, None, tool, caller=caller))

    def _run(self, operation: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        """Run an operation. A `Task` holds this method, and so keeps its client alive."""
        return self._router.run(operation, *args)
