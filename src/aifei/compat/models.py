"""The classes of `mcp.types`. Each holds a message's wire form, so none needs pydantic."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, TypeVar

from ..functions import to_json
from ..mcp.protocol.reading import read
from ..mcp.protocol.types import LogLevel

T = TypeVar("T")
LoggingLevel = LogLevel
Role = Literal["user", "assistant"]


def _wire_name(name: str) -> str:
    first, *others = name.split("_")
    return "_meta" if name in ("meta", "_meta") else first + "".join(word.capitalize() for word in others)


class Model:
    """Fields by keyword. Each is written and read as in either version of the SDK: `mimeType` or `mime_type`."""

    _optional: ClassVar[str] = ""  # The fields that are None unless they are given.
    _defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, **fields: Any) -> None:
        for name, value in {**self._defaults, **fields}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[_wire_name(name)] = value

    def __getattr__(self, name: str) -> Any:
        key = _wire_name(name)
        if key in vars(self) or key in ("_meta", *self._optional.split()):
            return vars(self).get(key)
        raise AttributeError(f"{type(self).__name__} has no {name}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and wire_form(other) == wire_form(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """Return the wire form, whatever the options are."""
        return {name: wire_form(value) for name, value in vars(self).items() if value is not None}

    @classmethod
    def model_validate(cls, fields: Mapping[str, Any]) -> Self:
        """Make one from its wire form."""
        return cls(**{name: _part(name, value) for name, value in fields.items()})


def wire_form(value: Any) -> Any:
    """Return a `Model`, one of the SDK's own, or a list of them as plain data. Anything else stays as it is."""
    if isinstance(value, (list, tuple)):
        return [wire_form(item) for item in value]
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    return str(value) if hasattr(value, "unicode_string") else value  # One of pydantic's URLs.


def native(value: Any, kind: type[T]) -> T:
    """Return a model or a dict as one of the classes of `aifei.mcp`."""
    found: T = read(to_json(wire_form(Model(**value) if isinstance(value, dict) else value)), kind)
    return found


def plain(value: Any) -> Any:
    """Return the JSON form of one of the classes of `aifei.mcp`."""
    return json.loads(to_json(value))


class Icon(Model):
    """An image for a host to show."""

    _optional = "mimeType sizes theme"


class Annotations(Model):
    """Hints about content."""

    _optional = "audience priority lastModified"


class ToolAnnotations(Model):
    """Hints about a tool."""

    _optional = "title readOnlyHint destructiveHint idempotentHint openWorldHint"


class Listed(Model):
    """What a server lists. Code in the server can also read its `tags`, which are not sent."""

    @property
    def enabled(self) -> bool:
        """True, since what is listed cannot be disabled."""
        return True

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """Return the wire form, whatever the options are."""
        return {name: value for name, value in super().model_dump().items() if name != "tags"}


class FromFunction(Listed):
    """What `add_tool` and `add_prompt` take besides a function."""

    @classmethod
    def from_function(cls, fn: Any, name: str | None = None, **options: Any) -> Self:
        """Hold a function, and the options of its decorator."""
        return cls(fn=fn, name=name or fn.__name__, options=options)


class Tool(FromFunction):
    """A tool as it is listed."""

    _optional = "title description icons outputSchema annotations"

    @property
    def parameters(self) -> Any:
        """FastMCP's name for the input schema."""
        return self.inputSchema


class Resource(Listed):
    """A resource as it is listed."""

    _optional = "title description icons mimeType size annotations"


class ResourceTemplate(Listed):
    """A family of resources."""

    _optional = Resource._optional


class Prompt(FromFunction):
    """A prompt as it is listed."""

    _optional = "title description icons arguments"


class PromptArgument(Model):
    """One argument of a prompt."""

    _optional = "title description required"


class ContentBlock(Model):
    """The base of all kinds of content."""

    _optional = "annotations mimeType"


class TextContent(ContentBlock):
    """A piece of text."""

    _defaults = {"type": "text"}


class ImageContent(ContentBlock):
    """An image, whose `data` is base64 text."""

    _defaults = {"type": "image"}


class AudioContent(ContentBlock):
    """A sound, whose `data` is base64 text."""

    _defaults = {"type": "audio"}


class EmbeddedResource(ContentBlock):
    """The contents of a resource inside a result."""

    _defaults = {"type": "resource"}


class ResourceLink(ContentBlock):
    """A pointer to a resource."""

    _defaults = {"type": "resource_link"}


class TextResourceContents(Model):
    """The text of a resource."""

    _optional = "mimeType"


class BlobResourceContents(Model):
    """The bytes of a resource, as base64 text."""

    _optional = "mimeType"


class PromptMessage(Model):
    """One message of a prompt."""


class Message(PromptMessage):
    """One message of a prompt, whose `content` is a block, a text, or any value to send as JSON."""

    _role = "user"

    def __init__(self, content: Any, role: str | None = None, **fields: Any) -> None:
        if not isinstance(content, ContentBlock):
            content = TextContent(text=content if isinstance(content, str) else to_json(content).decode())
        super().__init__(role=role or self._role, content=content, **fields)


class UserMessage(Message):
    """A message of a prompt that the user says."""


class AssistantMessage(Message):
    """A message of a prompt that the model says."""

    _role = "assistant"


class SamplingMessage(Model):
    """One message to the client's model."""


class GetPromptResult(Model):
    """A prompt with its arguments filled in."""

    _optional = "description"


class PromptResult(GetPromptResult):
    """FastMCP's result of a prompt: a text, or a list of messages."""

    def __init__(self, messages: Any, description: str | None = None, meta: Any = None) -> None:
        said = [Message(messages)] if isinstance(messages, str) else messages
        super().__init__(messages=said, description=description, meta=meta)


class EmptyResult(Model):
    """The result of a request that returns nothing."""


class CallToolResult(Model):
    """What a tool gave."""

    _optional = "structuredContent"
    _defaults = {"isError": False}


class ToolResult(CallToolResult):
    """FastMCP's result of a tool, whose `content` may be any value that a tool can return."""

    def __init__(self, content: Any = None, structured_content: Any = None, meta: Any = None, **fields: Any) -> None:
        super().__init__(content=content, structured_content=structured_content, meta=meta, **fields)


class CallToolRequestParams(Model):
    """The name and the arguments of a call."""

    _optional = "arguments"


class PaginatedRequestParams(Model):
    """The parameters of a listing."""

    _optional = "cursor"


class ListToolsResult(Model):
    """A server's `tools`."""


class ListResourcesResult(Model):
    """A server's `resources`."""


class ListResourceTemplatesResult(Model):
    """A server's `resourceTemplates`."""


class ListPromptsResult(Model):
    """A server's `prompts`."""


class ReadResourceResult(Model):
    """The `contents` of a resource."""


class ErrorData(Model):
    """The `code`, `message` and `data` of a JSON-RPC error."""

    _optional = "data"


_BLOCKS = {kind._defaults["type"]: kind for kind in ContentBlock.__subclasses__()}
_PARTS = {"annotations": ToolAnnotations, "icons": Icon, "messages": PromptMessage}


def _part(name: str, value: Any) -> Any:
    """Return the value of a field with models in place of the dicts that stand for them."""
    if isinstance(value, list):
        return [_part("prompt argument" if name == "arguments" else name, item) for item in value]
    if not isinstance(value, dict):
        return value
    kinds: dict[str, type[Model]] = {
        **_PARTS,
        "prompt argument": PromptArgument,
        "content": _BLOCKS.get(str(value.get("type")), ContentBlock),
        **dict.fromkeys(("contents", "resource"), BlobResourceContents if "blob" in value else TextResourceContents),
    }
    return kinds[name].model_validate(value) if name in kinds else value
