"""The blocking client: the async one, run on the background loop. It has no protocol logic of its own.

Each signature is written out, because editors cannot follow generated ones. A test keeps them equal to `Client`'s.
"""

from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from ...concurrency import run_blocking
from ..protocol import types
from ..protocol.exchange import Transport
from .address import Address
from .client import CallHeaders, Client
from .constructors import Constructors
from .options import ClientOptions, RootLike
from .tasks import OnProgress, Task

if TYPE_CHECKING:
    from ..protocol.skills import Skill

T = TypeVar("T")


class _ClientWithThreadedCallbacks(Client):
    """Runs plain callbacks in a thread, where they may use the blocking client."""

    _threaded_callbacks = True


def _wait(address: Address | None, work: Coroutine[Any, Any, T]) -> T:
    """Wait for an operation. A headers function is called first, in this thread, where its user is known."""
    return address.run_blocking(work) if address and address.has_function else run_blocking(work)


class SyncTask:
    """A `Task` with the same methods, blocking. `aio` is the async one."""

    def __init__(self, task: Task, address: Address | None) -> None:
        self.aio, self.id, self._address = task, task.id, address

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return _wait(self._address, work)

    def status(self) -> str:
        """Return one of "working", "input_required", "completed", "failed" and "cancelled"."""
        return self._wait(self.aio.status())

    def result(self, *, on_progress: OnProgress | None = None) -> types.ToolResult:
        """Wait for the end, and answer the task's questions. Giving up on this wait leaves the task running."""
        return self._wait(self.aio.result(on_progress=on_progress))

    def cancel(self) -> None:
        """Ask the server to stop the task."""
        self._wait(self.aio.cancel())


class SyncClient(Constructors):
    """A `Client` with the same options and methods, blocking. `aio` is the async one.

    Any thread may use it, also one that runs an event loop. Ctrl-C cancels the call that is waited for.
    """

    def __init__(self, make_transport: Callable[[], Transport] | Address, /, **options: Unpack[ClientOptions]) -> None:
        self.aio: Client = _ClientWithThreadedCallbacks(make_transport, **options)
        self._address = make_transport if isinstance(make_transport, Address) else None

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return _wait(self._address, work)

    @property
    def connected(self) -> bool:
        """Whether there is a connection now."""
        return self.aio.connected

    @property
    def protocol_version(self) -> str | None:
        """The revision of the latest connection, or None before the first."""
        return self.aio.protocol_version

    @property
    def server_info(self) -> types.Implementation | None:
        """The name and version that the server gave for itself."""
        return self.aio.server_info

    @property
    def server_capabilities(self) -> dict[str, Any]:
        """What the server has declared, in wire form."""
        return self.aio.server_capabilities

    @property
    def instructions(self) -> str | None:
        """What the server says about using it."""
        return self.aio.instructions

    def connect(self) -> None:
        """Connect now instead of on first use. This also opens a closed client again."""
        self._wait(self.aio.connect())

    def caller_key(self, *, headers: CallHeaders = None) -> Hashable | None:
        """Return a value that stays the same while the caller and their login do, or None with a headers function."""
        return run_blocking(self.aio.caller_key(headers=headers))

    def reset(self) -> None:
        """Drop the connection. The next operation makes a new one."""
        run_blocking(self.aio.reset())

    def close(self) -> None:
        """End the connection and any child process. Calls in flight fail, and so do later ones until `connect`."""
        run_blocking(self.aio.close())

    def get_instructions(self, *, headers: CallHeaders = None) -> str | None:
        """Return what the server says about using it, as it says it to this caller."""
        return self._wait(self.aio.get_instructions(headers=headers))

    def list_tools(self, *, timeout: float | None = None, headers: CallHeaders = None) -> list[types.Tool]:
        """Return all of the server's tools."""
        return self._wait(self.aio.list_tools(timeout=timeout, headers=headers))

    def list_resources(self, *, timeout: float | None = None, headers: CallHeaders = None) -> list[types.Resource]:
        """Return all of the server's resources."""
        return self._wait(self.aio.list_resources(timeout=timeout, headers=headers))

    def list_resource_templates(
        self, *, timeout: float | None = None, headers: CallHeaders = None
    ) -> list[types.ResourceTemplate]:
        """Return all of the server's resource templates."""
        return self._wait(self.aio.list_resource_templates(timeout=timeout, headers=headers))

    def list_prompts(self, *, timeout: float | None = None, headers: CallHeaders = None) -> list[types.Prompt]:
        """Return all of the server's prompts."""
        return self._wait(self.aio.list_prompts(timeout=timeout, headers=headers))

    def call_tool(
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
        return self._wait(
            self.aio.call_tool(
                name,
                arguments,
                timeout=timeout,
                headers=headers,
                on_progress=on_progress,
                idempotent=idempotent,
                whole=whole,
            )
        )

    def start_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
    ) -> SyncTask:
        """Call a tool, and return as soon as the server has made the call a task."""
        return SyncTask(
            self._wait(self.aio.start_tool(name, arguments, timeout=timeout, headers=headers)), self._address
        )

    def task(self, id: str | None, *, headers: CallHeaders = None) -> SyncTask:
        """Return the handle of a task that was started earlier, perhaps by another process."""
        return SyncTask(self.aio.task(id, headers=headers), self._address)

    def read_resource(
        self,
        uri: str,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
        on_progress: OnProgress | None = None,
    ) -> types.ResourceResult:
        """Read the resource at a URI."""
        return self._wait(self.aio.read_resource(uri, timeout=timeout, headers=headers, on_progress=on_progress))

    def list_skills(self, *, timeout: float | None = None, headers: CallHeaders = None) -> list["Skill"]:
        """Return the names, descriptions and manifests of the server's skills. No file is fetched."""
        return self._wait(self.aio.list_skills(timeout=timeout, headers=headers))

    def get_skill(self, uri: str, *, timeout: float | None = None, headers: CallHeaders = None) -> "Skill":
        """Return the current entry of a skill, listed or not, by the URI of its SKILL.md."""
        return self._wait(self.aio.get_skill(uri, timeout=timeout, headers=headers))

    def read_skill(
        self, skill: "Skill", path: str = "SKILL.md", *, timeout: float | None = None, headers: CallHeaders = None
    ) -> types.ResourceContents:
        """Return a file of a skill. Raises `SkillError` unless it is what the skill's entry describes."""
        return self._wait(self.aio.read_skill(skill, path, timeout=timeout, headers=headers))

    def get_prompt(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
        on_progress: OnProgress | None = None,
    ) -> types.PromptResult:
        """Return a prompt. Its arguments are text on the wire, so other values are sent as JSON text."""
        return self._wait(
            self.aio.get_prompt(name, arguments, timeout=timeout, headers=headers, on_progress=on_progress)
        )

    def complete(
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
        return self._wait(
            self.aio.complete(reference, argument, value, arguments=arguments, timeout=timeout, headers=headers)
        )

    def request(
        self,
        method: str,
        params: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        headers: CallHeaders = None,
        idempotent: bool = False,
    ) -> dict[str, Any]:
        """Make a request of any method, such as an extension's, and return the result in its wire form."""
        return self._wait(self.aio.request(method, params, timeout=timeout, headers=headers, idempotent=idempotent))

    def notify(self, method: str, params: Mapping[str, Any] | None = None) -> None:
        """Send a notification of any method."""
        self._wait(self.aio.notify(method, params))

    def ping(self, *, timeout: float | None = None) -> None:
        """Check that the server answers."""
        self._wait(self.aio.ping(timeout=timeout))

    def subscribe(self, uri: str) -> None:
        """Have `on_resource_updated` hear of this resource, on this connection and every later one."""
        self._wait(self.aio.subscribe(uri))

    def unsubscribe(self, uri: str) -> None:
        """Stop hearing of a resource."""
        run_blocking(self.aio.unsubscribe(uri))

    def set_log_level(self, level: types.LogLevel) -> None:
        """Ask for log messages of this level and above. Raises ValueError for an unknown level."""
        self._wait(self.aio.set_log_level(level))

    def set_roots(self, roots: Iterable[RootLike]) -> None:
        """Replace the folders that the server may work in. Each is a path, a `file://` URI or a `Root`."""
        run_blocking(self.aio.set_roots(roots))

    def __enter__(self) -> Self:
        self._wait(self.aio.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
