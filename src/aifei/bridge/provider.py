"""A server's tools as a model's."""

import asyncio
import functools
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

import msgspec

from .. import concurrency
from ..ai import FunctionTool, Prompt, ToolError, ToolResult
from ..concurrency.tables import LockedCache
from ..functions.names import HINT, UPSTREAM, NameFilter
from ..mcp.client.client import router_of
from ..mcp.protocol import types
from ..mcp.protocol.errors import RequestTimeout, RpcError, TransportError, explained
from ..mcp.protocol.exchange import DISCONNECTED
from ..mcp.protocol.talents import TALENT_STEPS
from .content import model_result

if TYPE_CHECKING:
    from ..mcp import Client, SyncClient

T = TypeVar("T")
Headers = Mapping[str, str]
OnProgress = Callable[[float, float | None, str | None], Any]

_log = logging.getLogger("aifei.bridge")
_MOST_LISTINGS = 256  # There is one for each user.


class UserConnection(NamedTuple):
    """How one user reaches a provider's server."""

    client: "Client"
    headers: Headers | None = None
    user: str | None = None  # Their id, if the server is an app's own.
    is_part_of_call: bool = False  # The client acts for a running call of that server, and ends with it.


class _Listing:
    """One user's request for the list, and then its outcome."""

    task: asyncio.Task[list[FunctionTool] | Exception]
    expires = 0.0  # Only a success sets it, so a failure is never used again.
    instructions: str | None = None

    @property
    def usable(self) -> bool:
        """Whether it is fresh, or is being fetched where the caller can wait for it."""
        if self.task.done():
            return time.monotonic() < self.expires
        return self.task.get_loop() is asyncio.get_running_loop()


class Provider:
    """The tools of a client's server, for an agent. Any event loop or thread may use it.

    A tool keeps its title, description, schemas and annotations. In a result, text, images, audio and embedded
    resources become `str` or `Media`, and a link becomes a line with its URI. Structured content is `structured`, and
    also JSON text if there is no other content. An error's text starts with "Error: ".

    The lists of the 256 most recent users are kept, and none if the client's own `headers` are a function. A failure is
    never cached. Inside `async with`, the connection lives on that loop, which is the fastest way.

    Args:
        name: Labels failures, and tells apart two tools of one name. By default it is the prefix or the server's name.
        allow: Names or globs of the tools to offer and call, with or without the prefix (or else `name`). None is all,
            and `[]` none. A rule that matches no tool is logged once.
        deny: Those to leave out. It wins over `allow`.
        prefix: Tools are named `prefix_name`. A character of it outside `A-Za-z0-9_.-` becomes `_`.
        cache_ttl: The seconds to keep a user's list. 0 turns the cache off.
        headers: A plain or async function from a prompt's `attrs` to HTTP headers.
    """

    def __init__(
        self,
        client: "Client | SyncClient",
        *,
        name: str | None = None,
        allow: Collection[str] | None = None,
        deny: Collection[str] = (),
        prefix: str = "",
        cache_ttl: float = 30,
        headers: Callable[[Mapping[str, Any]], Any] | None = None,
    ) -> None:
        self.client = cast("Client", getattr(client, "aio", client))
        self.cache_ttl, self.headers = cache_ttl, headers
        if any(rule.startswith((HINT, UPSTREAM)) for rule in (*(allow or ()), *deny)):
            raise ValueError("A Provider's allow and deny take names and globs. For other selectors, mount the client.")
        self.allows = self._filter = NameFilter(allow, deny, prefix or name or "")
        self._given_name, self._prefix = name or prefix, prefix and self.allows.prefix
        self._warned = False
        self._hides_reader = False
        self._server_name = functools.lru_cache(maxsize=4096)(self._find_server_name)
        self._listings = LockedCache[_Listing](_MOST_LISTINGS)
        self._known = LockedCache[list[FunctionTool]](_MOST_LISTINGS)  # Each user's last list, however old it is.
        # A definition that is unchanged gives the same object, so an agent has nothing to prepare again.
        self._mapped = weakref.WeakValueDictionary[bytes, FunctionTool]()
        self._latest: list[FunctionTool] = []  # This keeps those objects alive while no list is cached.
        self._unwatch: Callable[[], None] | None = None
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        """Labels a failure, and tells this server's `search` from another's."""
        info = self.client.server_info
        return self._given_name or (info.name if info else "server")

    async def tools(self, prompt: Prompt | None = None, *, or_last: bool = False) -> list[FunctionTool]:
        """Return the tools that this prompt's user may offer to a model. Raises the client's errors.

        Callers with the same credentials share one request, which goes on if they stop waiting for it. With `or_last`,
        a server that cannot be reached gives the list that this user last got, if there is one.
        """
        access = await self._access(prompt.attrs if prompt else None)
        user = await self._user_key(access)
        if (listing := self._cached(user)) is None:
            listing = _Listing()
            listing.task = concurrency.spawn(self._list(listing, access, user))
            if user is not None:
                self._listings.put(user, listing)
        outcome = listing.task.result() if listing.task.done() else await asyncio.shield(listing.task)
        if isinstance(outcome, Exception):
            if or_last and isinstance(outcome, TransportError) and (last := self._known.get(user)):
                return list(last)
            raise outcome
        return list(outcome)

    async def instructions(self, prompt: Prompt | None = None) -> str | None:
        """What the server says about using it, to the user of this prompt."""
        access = await self._access(prompt.attrs if prompt else None)
        listing = self._cached(await self._user_key(access)) or _Listing()  # It is kept as long as that user's list is.
        if listing.instructions is None:
            listing.instructions = await self._instructions(access) or ""
        return listing.instructions or None

    async def _instructions(self, access: UserConnection) -> str | None:
        return await access.client.get_instructions(headers=access.headers)

    @property
    def _reads_attrs(self) -> bool:
        """Whether a prompt's `attrs` decide who is asking."""
        return self.headers is not None

    @property
    def _is_personal(self) -> bool:
        """Whether the server may say different things to different users."""
        return self._reads_attrs or self._varies_by_context

    async def _access(self, attrs: Mapping[str, Any] | None) -> UserConnection:
        """Return how the user of these `attrs` reaches the server."""
        if self.headers is None or attrs is None:
            return UserConnection(self.client)
        return UserConnection(self.client, await concurrency.call(self.headers, attrs))

    async def _user_key(self, access: UserConnection) -> Hashable | None:
        """Return what tells this caller from the provider's other users, or None if that cannot be told."""
        if self._varies_by_context:
            return await self.client.caller_key(headers=access.headers)
        return frozenset(access.headers.items() if access.headers else ())

    def _cached(self, user: Hashable | None) -> _Listing | None:
        listing = self._listings.get(user)
        # A request that is under way may end in a login, and its list is then that user's alone.
        if listing is None or (self._varies_by_context and not listing.task.done()):
            return None
        return listing if listing.usable else None

    @property
    def _varies_by_context(self) -> bool:
        """Whether the client's credentials, and not only a prompt's `attrs`, decide who is asking."""
        return router_of(self.client).callers_vary

    async def _fetch(self, access: UserConnection) -> tuple[list[types.Tool], float]:
        """Return the server's tools, and the seconds for which they may be kept."""
        if self._unwatch is None:
            with self._lock:
                self._unwatch = self._unwatch or self.client.watch(self._on_notice)
        return await access.client.list_tools(headers=access.headers), self.cache_ttl

    async def _list(
        self, listing: _Listing, access: UserConnection, user: Hashable | None
    ) -> list[FunctionTool] | Exception:
        try:
            listed, ttl = await self._fetch(access)
            is_theirs = user is not None and user == await self._user_key(access)  # A login may have come between.
        except Exception as error:
            if isinstance(error, TransportError) and error.status in (401, 403) and self._known.get(user):
                self._known.put(user, [])  # A user who is refused has no last list.
            return error  # The callers raise it, if any are left.
        if not self._warned and (idle := self._filter.unmatched([tool.name for tool in listed])):
            self._warned = True
            _log.warning("The server %r has no tool that %s in allow or deny would match", self.name, ", ".join(idle))
        tools = {tool.name: self._tool_of(tool) for tool in listed if self._filter(tool.name) and _is_for_models(tool)}
        self._latest = offered = list(tools.values())
        if "read_result" not in tools or self._prefix:  # An outline tells the model to call this very name.
            self._hides_reader = any(tool.name == "read_result" for tool in listed)
        if is_theirs:
            listing.expires = time.monotonic() + ttl
            self._known.put(user, offered)
        return offered

    def _tool_of(self, tool: types.Tool) -> FunctionTool:
        definition = msgspec.json.encode(tool)
        return self._mapped.get(definition) or self._mapped.setdefault(definition, self._map(tool))

    def _on_notice(self, method: str, params: dict[str, Any]) -> None:
        if method in (types.TOOLS.changed, DISCONNECTED):
            self.invalidate()

    def invalidate(self) -> None:
        """Forget the listing. A change at the server, or a lost connection, does this by itself."""
        self._listings.clear()

    def _map(self, tool: types.Tool) -> FunctionTool:
        hints, name = tool.annotations or types.ToolAnnotations(), self._name_for(tool.name)
        return FunctionTool(
            name,
            tool.description or "",
            tool.input_schema,
            functools.partial(self._call_for_model, name),
            title=tool.title or hints.title,
            output_schema=tool.output_schema,
            annotations=msgspec.to_builtins(hints),
            read_only=bool(hints.read_only_hint and router_of(self.client).events.options["trust_hints"]),
            return_direct=bool(hints.return_direct),
            source=self.name,
        )

    def _name_for(self, server_name: str) -> str:
        """Return the name that `tools` gives to a tool of the server."""
        return self._prefix + server_name

    def _find_server_name(self, name: str) -> str | None:
        bare = name.removeprefix(self._prefix)
        return bare if name.startswith(self._prefix) and self._filter(bare) else None

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        headers: Headers | None = None,
        attrs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
    ) -> ToolResult:
        """Call a tool by the name that `tools` gives it. One that is not allowed gives an error result.

        `attrs` say who is calling, as those of a prompt do. `headers` are sent besides that user's own.
        """
        server_name = self._server_name(name)
        if server_name is None:
            return not_allowed(name)
        access = await self._access(attrs)
        headers = {**access.headers, **headers} if access.headers and headers else access.headers or headers
        result = await access.client.call_tool(
            server_name, arguments, headers=headers, timeout=timeout, on_progress=on_progress, whole=self._hides_reader
        )
        content = result.content
        if len(content) == 1 and type(block := content[0]) is types.TextContent and block.text and not result.is_error:
            return ToolResult([block.text], result.structured)  # Most results are one text, and this is faster.
        return model_result(result)

    async def _call_for_model(self, name: str, arguments: dict[str, Any], prompt: Prompt) -> ToolResult:
        """Call a tool as the prompt's user. Raises `aifei.ai.ToolError`, with a text that is fit for a model."""

        def report(done: float, total: float | None, message: str | None) -> Any:
            prompt.progress(done, total, message)
            own = router_of(self.client).events.options.get("on_progress")
            return own and own(done, total, message)

        try:
            return await self.call_tool(name, arguments, attrs=prompt.attrs, on_progress=prompt.on_progress and report)
        except RpcError as error:
            raise ToolError(explained(error)) from None
        except TransportError as error:
            # Its text may hold a command line or the server's stderr, which are not for a vendor.
            _log.warning("Calling %r on %s failed: %s", name, self.name, error)
            cause = "took too long" if isinstance(error, RequestTimeout) else "gave no answer"
            ran = "may have run" if error.maybe_executed else "did not run"
            raise ToolError(f"the server {cause}; the tool {ran}") from None

    async def close(self) -> None:
        """Close the client."""
        if self._unwatch:
            self._unwatch()
        self._unwatch = None
        self.invalidate()
        await self.client.close()

    async def __aenter__(self) -> Self:
        router_of(self.client).pin()  # Calls from this loop then cross no thread.
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"Provider({self.name!r})"


def not_allowed(name: str) -> ToolResult:
    """Return the result of a call that `allow` or `deny` has refused."""
    return ToolResult.error(f"the tool {name!r} is not allowed")


async def in_time(what: str, seconds: float, request: Awaitable[T]) -> T:
    """Await a talent's request. Raises RequestTimeout after `seconds`."""
    try:
        return await asyncio.wait_for(request, seconds)
    except TimeoutError:
        raise RequestTimeout(f"{what} got no answer within the talent's timeout={seconds:g}") from None


def _is_for_models(tool: types.Tool) -> bool:
    """Tell whether a model may be offered a tool. The others are for an MCP App's page or a talent's client."""
    meta = tool.meta or {}
    audience = meta["ui"].get("visibility") if isinstance(meta.get("ui"), dict) else None
    if isinstance(audience, list) and "model" not in audience:
        return False
    # Revisions before 2025-06-18 have no `_meta` on a tool, so a talent's steps are known by name too.
    return meta.get("hide") not in (1, "1", "true") and tool.name not in TALENT_STEPS
