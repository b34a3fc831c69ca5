"""Tools, and a set of them under the names that a model sees."""

import asyncio
import copy
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import msgspec

from ..functions import ArgumentError, Function, ToolError, to_json
from ..spelling import did_you_mean
from .messages import Media, Message, Part, Prompt, ToolCall, ToolResult, sendable
from .schemas import Schema, portable_schema

MAX_RESULT_CHARS = 100_000
MAX_MEDIA_BYTES = 3_750_000  # This is 5 MB in base64, the most that Anthropic takes for an image.
IMAGES = {"image/png", "image/jpeg", "image/webp"}  # Every vendor reads these.

_log = logging.getLogger("aifei.ai")
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # Every vendor allows this.
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # This is Anthropic's rule.
_DEEPEST = 100  # Arguments with more levels could exhaust the stack when they are copied or stored.


@dataclass(eq=False)
class FunctionTool:
    """Something that a model can call. `handler` gets the arguments, unchecked, and the prompt being answered.

    Attributes:
        annotations: A server's hints, as it gave them.
        read_only: The tool changes nothing. Either you said so, or a server did whose hints you trust.
        return_direct: Its result is the turn's answer.
        pinned: An agent that searches its tools always offers this one.
        source: Where it comes from. This tells apart two tools of one name.
        timeout: The seconds after which a call is given up. A plain function's thread cannot be stopped, and runs on.
    """

    name: str
    description: str
    input_schema: Schema = field(repr=False)
    handler: Callable[[dict[str, Any], Prompt], Awaitable[Any]] = field(repr=False)
    _: KW_ONLY
    title: str | None = None
    output_schema: Schema | None = field(default=None, repr=False)
    annotations: Mapping[str, Any] = field(default_factory=dict)
    read_only: bool = False
    return_direct: bool = False
    pinned: bool = False
    source: str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be more than 0, not {self.timeout!r}.")

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: Schema | str | None = None,
        title: str | None = None,
        read_only: bool = False,
        return_direct: bool = False,
        pinned: bool = False,
        timeout: float | None = None,
    ) -> "FunctionTool":
        """A tool with checked arguments. A parameter annotated `Prompt` gets the prompt, and is not the model's."""
        checked = Function(function, schema=input_schema, inject=Prompt)

        async def handler(arguments: dict[str, Any], prompt: Prompt) -> Any:
            try:
                keywords = checked.bind(arguments)
            except ArgumentError as error:
                raise ToolError(str(error)) from None
            started = checked.start(keywords | {checked.injected: prompt} if checked.injected else keywords)
            # In a task of its own, a context variable that a dependency sets cannot reach the caller's next call.
            value = await (asyncio.ensure_future(started) if checked.may_use_threads else started)
            return checked.trim(value, keep=(Media, ToolResult))

        words = description or checked.description or ""
        flags: dict[str, Any] = {"title": title, "read_only": read_only, "return_direct": return_direct}
        return cls(name or checked.name, words, checked.input_schema, handler, pinned=pinned, timeout=timeout, **flags)

    async def call(self, arguments: dict[str, Any], prompt: Prompt | None = None) -> ToolResult:
        """Run the tool. A failure is a result too."""
        try:
            run = self.handler if self.timeout is None else self._run_in_time
            return _result_of(await run(arguments, prompt or Prompt()))
        except ToolError as error:
            return ToolResult.error(str(error))
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise  # Any other cancellation is the tool's own, and must not end the turn.
            _log.exception("The tool %r failed", self.name)
            return ToolResult.error(f"the tool failed with {type(error).__name__}")

    async def _run_in_time(self, arguments: dict[str, Any], prompt: Prompt) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                return await self.handler(arguments, prompt)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ToolError(f"the tool took longer than {self.timeout:g} seconds; it may have run") from None

    @cached_property
    def _portable(self) -> tuple[Schema, dict[str, str]]:
        """The schema that a model sees, and the real name of each argument that had to be renamed."""
        schema = portable_schema(self.input_schema)
        legal = {name: _legal(name, _ARGUMENT_NAME) for name in schema["properties"]}
        properties = {}
        for name, entry in schema["properties"].items():
            named = {"description": f"{name}: {entry.get('description', '')}".removesuffix(": ")}
            properties[legal[name]] = entry if legal[name] == name else entry | named
        schema["properties"] = properties
        if "required" in schema:
            schema["required"] = [legal[name] for name in schema["required"]]
        return schema, {alias: name for name, alias in legal.items() if alias != name}


@runtime_checkable
class ToolProvider(Protocol):
    """A source of tools that may change.

    It may also have a `name`, and `async def instructions(self, prompt)`, whose text an agent gives to the model.
    If something other than the prompt's `attrs` tells it who is asking, it sets `varies_by_context` to True.
    """

    async def tools(self, prompt: Prompt | None = None) -> Sequence[FunctionTool]:
        """Return the tools for this prompt. Give the same objects while nothing changes, and no work is repeated."""


ToolLike = FunctionTool | Callable[..., Any]


def as_tool(given: ToolLike, timeout: float | None = None) -> FunctionTool:
    """Return a tool as it is, or make one of a function, with this timeout. Raises TypeError for anything else."""
    if isinstance(given, FunctionTool):
        return given
    if not callable(given):
        raise TypeError(
            f"A tool is a function or a FunctionTool, not a {type(given).__name__}. An agent takes an MCP server's "
            "tools as aifei.bridge.Provider(client), or Provider(Client.local(server))."
        )
    return FunctionTool.from_function(given, timeout=timeout)


def _result_of(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    if value is None or isinstance(value, str | Media):
        return ToolResult([] if value is None else [value])
    if isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value):
        return ToolResult([item if isinstance(item, str | Media) else to_json(item).decode() for item in value])
    return ToolResult([], msgspec.json.decode(to_json(value)))


def _legal(name: str, rule: re.Pattern[str]) -> str:
    """A name that the rule allows. It depends on this name alone, so it stays the same as other tools come and go."""
    if rule.fullmatch(name):
        return name
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
    return f"{(stem if stem[:1].isalpha() else '_' + stem)[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def offered_name(name: str) -> str:
    """Return the name under which a model sees a tool, unless another tool has that name too."""
    return _legal(name, _TOOL_NAME)


class Toolbox:
    """Tools under distinct names that every vendor allows, and the way back from a model's call."""

    def __init__(self, tools: Iterable[FunctionTool] = ()) -> None:
        tools = list(dict.fromkeys(tools))
        uses = Counter(tool.name for tool in tools)
        self.named: dict[str, FunctionTool] = {}

        def is_shared(tool: FunctionTool) -> bool:
            return uses[tool.name] > 1 and tool.source is not None

        for tool in sorted(tools, key=is_shared):  # A name made up here never displaces a real one.
            wanted = f"{tool.source}_{tool.name}" if is_shared(tool) else tool.name
            name, number = offered_name(wanted), 1
            while name in self.named:
                number += 1
                name = offered_name(f"{wanted}_{number}")
            self.named[name] = tool

    def definitions(self) -> Iterable[tuple[str, str, Schema]]:
        """The name, description and schema of each tool, as a model sees them."""
        for name, tool in self.named.items():
            description = tool.description or tool.title or ""
            yield name, description if tool.name in name else f"{tool.name}: {description}", tool._portable[0]

    @cached_property
    def tokens(self) -> int:
        """About how much of a model's context the definitions take."""
        return len(to_json(list(self.definitions()))) // 3 + 20 * len(self.named) if self.named else 0

    def only(self, names: Iterable[str]) -> "Toolbox":
        """Return these tools, under the names that they have here."""
        part = Toolbox()
        part.named = {name: self.named[name] for name in names}
        return part

    def resolve(self, call_id: str, name: str, arguments: Any) -> ToolCall:
        """Turn a model's call into one of the real tool, with the arguments under their real names."""
        tool = self.named.get(name)
        given = arguments_of(arguments)
        if isinstance(given, str):
            return ToolCall(call_id, name, given, tool)
        renamed = tool._portable[1] if tool else {}
        return ToolCall(call_id, name, {renamed.get(key, key): value for key, value in given.items()}, tool)

    async def run(self, call: ToolCall, prompt: Prompt | None = None) -> ToolResult:
        """Run a call. An unknown tool or broken arguments give an error result."""
        if call.tool is None:
            hint = did_you_mean(call.name, self.named, quote="", most=3)
            return ToolResult.error(f"there is no tool named {call.name[:100]!r}. {hint}")
        if isinstance(call.arguments, str):
            return ToolResult.error("the arguments are not a whole, valid JSON object")
        return await call.tool.call(copy.deepcopy(call.arguments), prompt)


def arguments_of(given: Any) -> dict[str, Any] | str:
    """Return a call's arguments as an object, or as text if they are no valid JSON object."""
    text = given if isinstance(given, str) else json.dumps(given)  # Decoding again refuses NaN and Infinity.
    try:
        value = msgspec.json.decode(text.strip() or "{}")
        if isinstance(value, str):  # Some models encode the object twice.
            value = msgspec.json.decode(value)
    except (ValueError, RecursionError):
        return text
    return {} if value is None else value if isinstance(value, dict) and not _is_too_deep(value) else text


def _is_too_deep(arguments: dict[str, Any]) -> bool:
    level: list[Any] = [arguments]
    for _ in range(_DEEPEST):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True


def _left_out(media: Media) -> str:
    return f"[Left out: {media!r}.]"


def readable(parts: Iterable[Part], mime_types: Container[str]) -> list[Part]:
    """The parts, with a note in place of each that a vendor would refuse."""
    return [part if isinstance(part, str) or part.mime_type in mime_types else _left_out(part) for part in parts]


def result_message(call: ToolCall, result: ToolResult, max_chars: int, max_media_bytes: int, hint: str = "") -> Message:
    """Return the message that gives a model the result of its call. The mark of a cut ends with the `hint`."""
    text, media = bounded(result, max_chars, max_media_bytes, hint)
    return Message("tool", [text, *media], call=call._detached(), is_error=result.is_error)


def _both_ends(text: str, max_chars: int, hint: str) -> str:
    """Cut the middle out of a longer text, because a log's end often says the most."""
    if (excess := len(text) - max_chars) <= 0:
        return text
    start = (max_chars + 1) // 2
    return f"{text[:start]}\n[Cut: {excess:,} of {len(text):,} characters.{hint}]\n{text[start + excess :]}"


def bounded(result: ToolResult, max_chars: int, max_media_bytes: int, hint: str = "") -> tuple[str, list[Media]]:
    """Return a result as a model gets it: one text of bounded size, and the media that fit."""
    text = _both_ends(result.text, max_chars, hint)
    notes, media = [], []
    for part in result.content:
        if not isinstance(part, Media):
            continue
        if len(part.data) > max_media_bytes:
            notes.append(_left_out(part))
        else:
            media.append(part)
            max_media_bytes -= len(part.data)
    text = sendable("\n".join([text, *notes]))
    return text if text.strip() else "[No text.]" if media else "[No output.]", media
