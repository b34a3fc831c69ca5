"""Talents across a connection, in the wire format of Aifei-Go and Solon AI: one resource and four hidden tools."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Self

import msgspec

from .. import concurrency
from ..ai import FunctionTool, Message, Prompt, Talent
from ..functions import to_json
from ..mcp.protocol import types
from ..mcp.protocol.errors import McpError, ToolError
from ..mcp.protocol.talents import GET_INSTRUCTION, GET_TOOLS, IS_SUPPORTED, METADATA, ON_ATTACH, TALENT_STEPS
from .content import server_result
from .provider import Provider, in_time
from .skills import publish_skill

if TYPE_CHECKING:
    from ..mcp import Server

_STEP_SCHEMA = {"type": "object", "properties": {"promptJson": {"type": "string"}}}
_ROLES = ("system", "user", "assistant", "tool")


class _Metadata(msgspec.Struct):
    name: str | None = None
    description: str | None = None


class _WireMessage(msgspec.Struct):
    role: str = "user"
    content: Any = None


class _WirePrompt(msgspec.Struct):
    messages: list[_WireMessage] | None = None
    attrs: dict[str, Any] | None = None


def _read_prompt(text: str | None) -> Prompt:
    try:
        wire = msgspec.json.decode(text or "null", type=_WirePrompt | None) or _WirePrompt()
    except msgspec.DecodeError as error:
        raise ToolError(f"promptJson is not a prompt: {error}") from None
    messages = []
    for message in wire.messages or ():
        blocks = message.content if isinstance(message.content, list) else [message.content]
        texts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
        role: Any = message.role.lower()
        if role in _ROLES:
            messages.append(Message(role, [text for text in texts if isinstance(text, str)]))
    return Prompt(messages, wire.attrs or {})


def export_talent(
    server: "Server",
    talent: Talent,
    *,
    tool_names: Collection[str] | Callable[[Prompt], Any] | None = None,
    skill: bool = True,
) -> None:
    """Serve a talent and its tools, and with `skill` a SKILL.md of it for other hosts. A server holds one.

    Clients are told to offer the talent's own tools. `tool_names` names others of the server's, or fewer: a list,
    or a function from the prompt to a list, or to None for the talent's own.

    While `talent.enabled` is false, no step or tool of it runs, and its skill is not served. The skill's name is made
    of the ASCII letters and digits in the talent's name, or is "talent" if there are none.

    On the wire, the resource `talent://metadataMcp` is JSON with `name` and `description`. The tool `isSupportedMcp`
    answers `true`, and anything else is false. `onAttachMcp` answers nothing, `getInstructionMcp` the instruction, and
    `getToolsMcp` a JSON list of names, where `null` or an empty answer means all. Each tool takes `promptJson`, the
    text of `{"messages": [{"role": "user", "content": "hi"}], "attrs": {}}`. All five are listed with
    `"_meta": {"hide": 1}`.
    """
    if METADATA in server.resources:
        raise ValueError(f"{server!r} has a talent already, and the wire format has room for one.")
    own = [tool.name for tool in talent.all_tools]
    if taken := [name for name in (*own, *TALENT_STEPS) if name in server.tools]:
        raise ValueError(f"{server!r} has a tool named {taken[0]!r} already.")
    try:
        for tool in talent.all_tools:
            _export_tool(server, talent, tool)
        if skill:
            publish_skill(server, talent, own if tool_names is None or callable(tool_names) else tool_names)
    except Exception:  # Half a talent is not served.
        for name in set(own).intersection(server.tools):
            del server.tools[name]
        raise

    async def is_supported(prompt: Prompt) -> str:
        return "true" if await talent.is_supported(prompt) else "false"

    async def tools(prompt: Prompt) -> str:
        offered = [tool.name for tool in await talent.tools(prompt)]
        chosen = await concurrency.call(tool_names, prompt) if callable(tool_names) else tool_names
        names = offered if chosen is None else [name for name in chosen if name in offered or name not in own]
        return to_json(names).decode()

    def add_step(name: str, step: Callable[[Prompt], Awaitable[str | None]], when_off: str = "") -> None:
        async def handler(arguments: dict[str, Any]) -> str:
            return (await step(_read_prompt(arguments.get("promptJson"))) or "") if talent.enabled else when_off

        description = "A step of this server's talent. Not for models."
        server.tool(handler, name=name, description=description, input_schema=_STEP_SCHEMA, meta={"hide": 1})

    add_step(IS_SUPPORTED, is_supported, when_off="false")
    add_step(ON_ATTACH, talent.on_attach)
    add_step(GET_INSTRUCTION, talent.instruction)
    add_step(GET_TOOLS, tools, when_off="[]")

    @server.resource(METADATA, name="metadataMcp", mime_type="application/json", meta={"hide": 1})
    async def metadata() -> str:
        return to_json(_Metadata(talent.name, talent.description)).decode()


def _export_tool(server: "Server", talent: Talent, tool: FunctionTool) -> None:
    async def handler(arguments: dict[str, Any]) -> types.ToolResult:
        if not talent.enabled:
            raise ToolError(f"The talent {talent.name} is switched off.")
        return server_result(await tool.call(arguments))

    hints = {**tool.annotations, "readOnlyHint": tool.read_only or None, "returnDirect": tool.return_direct or None}
    options: dict[str, Any] = {"title": tool.title, "description": tool.description, "input_schema": tool.input_schema}
    server.tool(handler, name=tool.name, annotations=msgspec.convert(hints, types.ToolAnnotations), **options)


class RemoteTalent(Talent):
    """The talent that a provider's server exports. The constructor touches no network; `connect` does.

    The server gets the text of each prompt, and only those `attrs` that are listed. `timeout` bounds each step.

    Without `connect`, it connects at its first use. If its users have credentials of their own, it then keeps the
    provider's name, and asks for the description as each user.
    """

    def __init__(
        self, provider: Provider, *, name: str | None = None, timeout: float = 30, attrs: Collection[str] = ()
    ) -> None:
        super().__init__(name or provider.name)
        self.provider, self.timeout = provider, timeout
        self._attrs = {attrs} if isinstance(attrs, str) else set(attrs)
        self._given_name, self._described = name, False

    @classmethod
    async def connect(
        cls, provider: Provider, *, name: str | None = None, timeout: float = 30, attrs: Collection[str] = ()
    ) -> Self:
        """Make the talent, and fetch its name and description for all users. Raises the client's errors."""
        talent = cls(provider, name=name, timeout=timeout, attrs=attrs)
        talent._adopt(await talent._metadata(None))
        return talent

    async def _metadata(self, prompt: Prompt | None) -> _Metadata:
        client, headers, *_ = await self.provider._access(prompt.attrs if prompt else None)
        result = await in_time(METADATA, self.timeout, client.read_resource(METADATA, headers=headers))
        metadata: _Metadata = _decode(METADATA, result.text, _Metadata)
        return metadata

    def _adopt(self, metadata: _Metadata) -> None:
        self.name, self.description = self._given_name or metadata.name or self.name, metadata.description or ""
        self._described = True

    async def is_supported(self, prompt: Prompt) -> bool:
        """Ask the server whether the talent applies."""
        # What a server says to one user's credentials is not kept for the others.
        if not (self._described or self.provider._is_personal):
            self._adopt(await self._metadata(prompt))
        return await self._step(IS_SUPPORTED, prompt) == "true"

    async def on_attach(self, prompt: Prompt) -> None:
        """Tell the server that the talent joins this request."""
        await self._step(ON_ATTACH, prompt)

    async def instruction(self, prompt: Prompt) -> str:
        """Return the server's instruction. A description that is this user's own comes before it."""
        description = None if self._described else (await self._metadata(prompt)).description
        return "\n".join(filter(None, [description, await self._step(GET_INSTRUCTION, prompt)]))

    async def tools(self, prompt: Prompt) -> Sequence[FunctionTool]:
        """Return those of the provider's tools that the server names for this prompt."""
        names = _decode(GET_TOOLS, await self._step(GET_TOOLS, prompt) or "null", list[str] | None)
        tools = await in_time("tools/list", self.timeout, self.provider.tools(prompt))
        wanted = set(map(self.provider._name_for, names or ()))
        return [tool for tool in tools if names is None or tool.name in wanted]

    async def _step(self, name: str, prompt: Prompt) -> str:
        """The answer's first text. A failure is raised, so that it is never taken for "all tools"."""
        messages = [_WireMessage(message.role, message.text) for message in prompt.messages]
        attrs = {key: value for key, value in prompt.attrs.items() if key in self._attrs}
        arguments = {"promptJson": to_json(_WirePrompt(messages, attrs)).decode()}
        client, headers, *_ = await self.provider._access(prompt.attrs)
        result = await in_time(name, self.timeout, client.call_tool(name, arguments, headers=headers))
        if result.is_error:
            raise McpError(f"{name} failed: {result.text}")
        return next((block.text.strip() for block in result.content if isinstance(block, types.TextContent)), "")


def _decode(what: str, text: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise McpError(f"{what} gave an answer that a talent must not: {error}") from None
