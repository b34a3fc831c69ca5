"""The public face of a client: what to ask of a server."""

import contextlib
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from msgspec import Raw, json

from ...concurrency import call_on, is_usable, running_loop
from ...functions import ToolError, arguments_json, to_json
from ...options import read_options
from ..protocol import types
from ..protocol.exchange import Transport, Upstream, Watcher
from ..protocol.messages import WHOLE_KEY
from ..protocol.reading import read
from ..protocol.versions import FIRST_STATELESS
from . import preferences
from .address import Address, Auth, Headers
from .call import Call, seconds
from .connection.answers import as_roots
from .constructors import Constructors
from .options import ClientOptions, RootLike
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

    `ClientOptions` describes the options. Raises TypeError for an unknown one, and ValueError for an invalid one.

    Lists that are fetched with per-call headers are not cached. An argument that is infinite or NaN raises ValueError,
    because JSON cannot hold it. A client that nothing refers to closes itself, unless it has subscriptions.

    Each kind of callback keeps its order. An async `on_elicit` or `on_sample` is cancelled when the client closes, or
    when its call is cancelled. On stdio and legacy SSE, that needs a server that names the call, as aifei's do. If a
    request gets the error -32042 again after `on_elicit` has accepted, the client waits up to `timeout` for the server
    to say that the person has finished, and then tries a last time.
    """

    _threaded_callbacks = False

    def __init__(self, make_transport: Callable[[], Transport] | Address, /, **options: Unpack[ClientOptions]) -> None:
        if not callable(make_transport) and not isinstance(make_transport, Address):
            raise TypeError("Client() takes a function that makes a transport. Try Client.http() or Client.stdio().")
        self._options = cast(ClientOptions, read_options(ClientOptions, options))
        self._timeout, self._max_timeout = seconds(self._options["timeout"]), seconds(self._options["max_timeout"])
        self._router = Router(make_transport, self._options, threaded=self._threaded_callbacks)
        self._events = self._router.events
        weakref.finalize(self, self._router.abandon).atexit = False

    @property
    def connected(self) -> bool:
        """Whether there is a connection now."""
        return bool(self._router.sessions)

    @property
    def protocol_version(self) -> str | None:
        """The revision of the latest connection, or None before the first."""
        return self._events.server.version

    @property
    def server_info(self) -> types.Implementation | None:
        """The name and version that the server gave for itself."""
        return self._events.server.info

    @property
    def server_capabilities(self) -> dict[str, Any]:
        """What the server has declared, in wire form."""
        return self._events.server.capabilities

    @property
    def instructions(self) -> str | None:
        """What the server said about using it on the latest connection. With several users, see `get_instructions`."""
        return self._events.server.instructions

    def sibling(
        self,
        *,
        headers: Headers | None = None,
        env: Mapping[str, str] | None = None,
        auth: Auth | EllipsisType | None = ...,
    ) -> "Client":
        """Make another client of the same server, with the same options and a connection of its own.

        `headers` and `env` are added to this client's, and win over them. `auth` is another login, or None for none. By
        default it is this client's, unless `headers` has Authorization. Raises TypeError if the server is not of the
        kind that takes them.
        """
        if (headers or auth not in (None, ...)) and not isinstance(self._router.target, Address):
            raise TypeError("headers and auth need a server that is reached over HTTP.")
        if env and not isinstance(self._router.target, Child):
            raise TypeError("env needs a server that is a child process.")
        target, options = self._router.copy_for(headers, env, auth)
        other = type(self)(target, **options)
        other._events.log_level = self._events.log_level
        return other

    async def caller_key(self, *, headers: CallHeaders = None) -> Hashable | None:
        """Return a value that stays the same while the caller and their login do, to key what is cached for them.

        It is None if the client has a headers function, which may name another caller each time that it is asked.
        """
        return await self._router.caller_key(headers)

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
            self._router.pin()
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
        whole: bool = False,
    ) -> types.ToolResult:
        """Call a tool. Its own failure is a result with `is_error`. `idempotent` lets a lost call be sent again.

        `whole` asks a server with `keep_results` for the result itself, and not for an outline.
        """
        params: dict[str, Any] = {"name": name, "arguments": Raw(arguments_json(arguments or {}))}
        if whole:
            params["_meta"] = {WHOLE_KEY: True}
        silence = self._timeout if timeout is None else timeout
        call = Call("tools/call", params, silence, self._max_timeout, headers, name, on_progress, idempotent)
        return self._read_result(await self._router.send(call))

    def _read_result(self, reply: Raw) -> types.ToolResult:
        result = read(reply, types.ToolResult)
        if result.is_error and self._options["raise_errors"]:
            raise ToolError(result.text)
        return result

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
        return Task(self._run, self._read_result, id, headers, None if id else reply)

    def task(self, id: str | None, *, headers: CallHeaders = None) -> Task:
        """Return the handle of a task that was started earlier, perhaps by another process."""
        if not id:
            raise ValueError("That call never became a task, so it has no id: its own handle has the result.")
        return Task(self._run, self._read_result, id, headers, None)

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
        """Return the names, descriptions and manifests of the server's skills. No file is fetched.

        An invalid entry is left out with a warning.
        """
        from . import skills

        return await self._router.run(skills.list_skills, timeout, headers)

    async def get_skill(self, uri: str, *, timeout: float | None = None, headers: CallHeaders = None) -> "Skill":
        """Return the current entry of a skill, listed or not, by the URI of its SKILL.md."""
        from . import skills

        return await self._router.run(skills.get_skill, uri, timeout, headers)

    async def read_skill(
        self, skill: "Skill", path: str = "SKILL.md", *, timeout: float | None = None, headers: CallHeaders = None
    ) -> types.ResourceContents:
        """Return a file of a skill. Raises `SkillError` unless it is what the skill's entry describes.

        It also raises that for a skill of more than 512 files or 16 MiB. No file is cached.
        """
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

    def _as_upstream(self) -> Upstream:
        from .upstream import ClientUpstream

        return ClientUpstream(self._router)

    def _run(self, operation: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        """Run an operation. A `Task` holds this method, and so keeps its client alive."""
        return self._router.run(operation, *args)


def router_of(client: Client) -> Router:
    """Return what carries out a client's operations, for the parts of aifei that are built on a client."""
    return client._router
