"""How each old library turns what a function returns into content, and what it says of a failure."""

import base64
import logging
from typing import Any, NamedTuple

import msgspec

from ..functions import to_json
from ..mcp.protocol import types
from ..mcp.protocol.errors import RpcError, ToolError
from ..mcp.server.catalog.foreign import adopt
from . import models
from .media import Audio, Image

_NATIVE: dict[type, Any] = {
    models.ContentBlock: types.Content,
    models.CallToolResult: types.ToolResult,
    models.GetPromptResult: types.PromptResult,
    models.PromptMessage: types.PromptMessage,
    models.ReadResourceResult: types.ResourceResult,
    models.TextResourceContents: types.ResourceContents,
    models.BlobResourceContents: types.ResourceContents,
}


class Dialect(NamedTuple):
    """The defaults in which the old libraries differ."""

    sdk: int  # The major version of the official SDK, or 0 for FastMCP.
    shows_errors: bool  # The caller reads the text of any exception.

    def blocks(self, value: Any) -> list[Any]:
        """Return the content for what `as_native` gave. The SDK gives each item of a list a block."""
        if value is None:
            return []
        if isinstance(value, types.Block):
            return [value]
        if isinstance(value, (list, tuple)) and (
            self.sdk or not value or any(isinstance(it, types.Block) for it in value)
        ):
            return [block for item in value for block in self.blocks(item)]
        return [types.TextContent(self.text(value))]

    def text(self, value: Any) -> str:
        """Return a value as the text of one block."""
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
        if isinstance(value, str):
            return value
        return (msgspec.json.format(to_json(value), indent=2) if self.sdk == 1 else to_json(value)).decode()

    def failure(self, tool: str, error: Exception) -> Exception:
        """Return the exception by which a tool's caller learns of a failure."""
        if isinstance(error, RpcError) and self.sdk == 2 and not error.remote:
            return error
        if isinstance(error, ToolError) and not self.sdk:
            return error
        start = f"Error executing tool {tool}" if self.sdk else f"Error calling tool {tool!r}"
        if not isinstance(error, ToolError):
            logging.getLogger("aifei.mcp").error("tools/call %s failed", tool, exc_info=error)
        return ToolError(f"{start}: {error}" if self.shows_errors or isinstance(error, ToolError) else start)

    def as_native(self, value: Any) -> Any:
        """Return a value, or a list of them, with the classes of `aifei.mcp` in place of the old libraries'."""
        if type(value) in (list, tuple):
            return type(value)(map(self.as_native, value))
        if isinstance(value, (Image, Audio)):
            value = value.to_image_content() if isinstance(value, Image) else value.to_audio_content()
        if not isinstance(value, models.Model):
            return adopt(value)
        if isinstance(value, models.ToolResult):
            content = self.blocks(self.as_native(value.structured_content if value.content is None else value.content))
            return types.ToolResult(content, value.structured_content, value.is_error, meta=value.meta)
        kind = next((ours for theirs, ours in _NATIVE.items() if isinstance(value, theirs)), None)
        return models.native(value, kind) if kind else value.model_dump()
