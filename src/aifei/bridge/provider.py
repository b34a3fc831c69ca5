"""A server's tools as a model's."""

import asyncio
import functools
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import msgspec

from .. import concurrency
from ..ai import FunctionTool, Prompt, ToolError, ToolResult
from ..functions.names import NameFilter
from ..mcp.protocol import types
from ..mcp.protocol.errors import RequestTimeout, RpcError, TransportError
from ..mcp.protocol.exchange import DISCONNECTED
from .content import model_result
from .recent import Recent

if TYPE_CHECKING:
    from ..mcp import Client, SyncClient

T = TypeVar("T")
Headers = Mapping[str, str]
OnProgress = Callable[[float, float | None, str | None], Any]
TALENT_STEPS = IS_SUPPORTED, ON_ATTACH, GET_INSTRUCTION, GET_TOOLS = (
    "isSupportedMcp",
    "onAttachMcp",
    "getInstructionMcp",
    "getToolsMcp",
)

_log = logging.getLogger("aifei.bridge")
_MOST_LISTINGS = 256  # There is one for each user.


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

    Args:
        name: Labels failures, and tells apart two tools of one name. By default it is the prefix or the server's name.
        allow: The names or globs of the tools to offer, with or without the prefix (or else `name`). None is all.
        deny: Those to leave out. It wins over `allow`.
        prefix: Each tool is named `prefix_name`.
        cache_ttl: The seconds to keep a user's list.
        headers: A function, plain or async, from a prompt's `attrs` to the HTTP headers of the requests made for it.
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
        self.allows = NameFilter(allow, deny, prefix or name or "")
        self.given_name, self._prefix = name or prefix, prefix and self.allows.prefix
        self._warned = False
        self._server_name = functools.lru_cache(maxsize=4096)(self._find_server_name)
        self._listings = Recent[_Listing](_MOST_LISTINGS)
        self._known = Recent[list[FunctionTool]](_MOST_LISTINGS)  # Each user's last list, however old it is.
        # A definition that is unchanged gives the same object, so an agent has nothing to prepare again.
        self._mapped = weakref.WeakValueDictionary[bytes, FunctionTool]()
        self._latest: list[FunctionTool] = []  # This keeps those objects alive while no list is cached.
        self._unwatch: Callable[[], None] | None = None
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        """Labels a failure, and tells this server's `search` from another's."""
        info = self.client.server_info
        return self.given_name or (info.name if info else "server")

    async def tools(self, prompt: Prompt | None = None, *, or_last: bool = False) -> list[FunctionTool]:
        """Return the tools that this prompt's user may offer to a model. Raises the client's errors.

        Callers with the same credentials share one request, which goes on if they stop waiting for it. With `or_last`,
        a server that cannot be reached gives the list that this user last got, if there is one.
        """
        if self._unwatch is None:
            with self._lock:
                self._unwatch = self._unwatch or self.client.watch(self._on_notice)
        headers = await self.headers_for(prompt)
        user = await self.user_key(headers)
        if (listing := self._cached(user)) is None:
            listing = _Listing()
            listing.task = concurrency.spawn(self._list(listing, headers, user))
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
        headers = await self.headers_for(prompt)
        listing = self._cached(await self.user_key(headers)) or _Listing()  # It is kept as long as that user's list is.
        if listing.instructions is None:
            listing.instructions = await self.client.get_instructions(headers=headers) or ""
        return listing.instructions or None

    async def user_key(self, headers: Headers | None) -> Hashable | None:
        """Return what tells this caller from the provider's other users, or None if that cannot be told."""
        if self.varies_by_context:
            return await self.client.caller_key(headers=headers)
        return frozenset(headers.items() if headers else ())

    def _cached(self, user: Hashable | None) -> _Listing | None:
        listing = self._listings.get(user)
        # A request that is under way may end in a login, and its list is then that user's alone.
        if listing is None or (self.varies_by_context and not listing.task.done()):
            return None
        return listing if listing.usable else None

    @property
    def varies_by_context(self) -> bool:
        """Whether the client's credentials, and not only a prompt's `attrs`, decide who is asking."""
        return self.client.headers_vary

    async def _list(
        self, listing: _Listing, headers: Headers | None, user: Hashable | None
    ) -> list[FunctionTool] | Exception:
        try:
            listed = await self.client.list_tools(headers=headers)
            is_theirs = user is not None and user == await self.user_key(headers)  # A login may have come between.
        except Exception as error:
            if isinstance(error, TransportError) and error.status in (401, 403) and self._known.get(user):
                self._known.put(user, [])  # A user who is refused has no last list.
            return error  # The callers raise it, if any are left.
        if not self._warned and (idle := self.allows.unmatched([tool.name for tool in listed])):
            self._warned = True
            _log.warning("The server %r has no tool that %s in allow or deny would match", self.name, ", ".join(idle))
        tools = {tool.name: self._tool_of(tool) for tool in listed if self.allows(tool.name) and _is_for_models(tool)}
        self._latest = offered = list(tools.values())
        if is_theirs:
            listing.expires = time.monotonic() + self.cache_ttl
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
        hints, name = tool.annotations or types.ToolAnnotations(), self.name_for(tool.name)
        return FunctionTool(
            name,
            tool.description or "",
            tool.input_schema,
            functools.partial(self.call_for_model, name),
            title=tool.title or hints.title,
            output_schema=tool.output_schema,
            annotations=msgspec.to_builtins(hints),
            read_only=bool(hints.read_only_hint and self.client.trust_hints),
            return_direct=bool(hints.return_direct),
            source=self.name,
        )

    def name_for(self, server_name: str) -> str:
        """Return the name that `tools` gives to a tool of the server."""
        return self._prefix + server_name

    def _find_server_name(self, name: str) -> str | None:
        bare = name.removeprefix(self._prefix)
        return bare if name.startswith(self._prefix) and self.allows(bare) else None

    async def headers_for(self, prompt: Prompt | None) -> Headers | None:
        """Return the HTTP headers for this prompt's user, if there are any."""
        if self.headers is None or prompt is None:
            return None
        headers: Headers | None = await concurrency.call(self.headers, prompt.attrs)
        return headers

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        headers: Headers | None = None,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
    ) -> ToolResult:
        """Call a tool by the name that `tools` gives it. One that is not allowed gives an error result."""
        server_name = self._server_name(name)
        if server_name is None:
            return ToolResult.error(f"the tool {name!r} is not allowed")
        result = await self.client.call_tool(
            server_name, arguments, headers=headers, timeout=timeout, on_progress=on_progress
        )
        content = result.content
        if len(content) == 1 and type(block := content[0]) is types.TextContent and block.text and not result.is_error:
            return ToolResult([block.text], result.structured)  # Most results are one text, and this is faster.
        return model_result(result)

    async def call_for_model(self, name: str, arguments: dict[str, Any], prompt: Prompt) -> ToolResult:
        """Call a tool as the prompt's user. Raises `aifei.ai.ToolError`, with a text that is fit for a model."""

        def report(done: float, total: float | None, message: str | None) -> Any:
            prompt.progress(done, total, message)
            return self.client.on_progress and self.client.on_progress(done, total, message)

        try:
            headers = await self.headers_for(prompt) if self.headers else None
            return await self.call_tool(name, arguments, headers=headers, on_progress=prompt.on_progress and report)
        except RpcError as error:
            raise ToolError(error.message) from None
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
        self.client.pin()  # Calls from this loop then cross no thread.
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"Provider({self.name!r})"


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
