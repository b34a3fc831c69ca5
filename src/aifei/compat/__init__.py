"""Runs a server that was written for FastMCP or for the official SDK, with only its import lines changed.

All names are in this one namespace. Each class is a front on `aifei.mcp`, and keeps its old library's defaults.
"""

import sys
from typing import TYPE_CHECKING, Any

from ..functions import Depends
from ..mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, PARSE_ERROR
from .auth import AccessToken, AuthProvider, StaticTokenVerifier, TokenVerifier, TransportSecuritySettings, parse_scopes
from .client import Client
from .context import (
    Context,
    RequestContext,
    ServerRequestContext,
    ServerSession,
    get_access_token,
    get_context,
    get_http_headers,
    get_http_request,
)
from .errors import MCPError, McpError, PromptError, ResourceError, ToolError, instead_of
from .highlevel import FastMCP, FastMCP2, MCPServer, SdkFastMCP
from .hooks import InitializationOptions, NotificationOptions, stdio_server
from .hosting import create_sse_app, settings
from .logs import configure_logging, get_logger
from .lowlevel import ReadResourceContents, Server
from .media import Audio, Image
from .middleware import CallNext, HandlerResult, Middleware, MiddlewareContext, ServerMiddleware
from .models import (
    Annotations,
    AssistantMessage,
    AudioContent,
    BlobResourceContents,
    CallToolRequestParams,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    EmptyResult,
    ErrorData,
    GetPromptResult,
    Icon,
    ImageContent,
    ListPromptsResult,
    ListResourcesResult,
    ListResourceTemplatesResult,
    ListToolsResult,
    LoggingLevel,
    Message,
    PaginatedRequestParams,
    Prompt,
    PromptArgument,
    PromptMessage,
    PromptResult,
    ReadResourceResult,
    Resource,
    ResourceLink,
    ResourceTemplate,
    Role,
    SamplingMessage,
    TextContent,
    TextResourceContents,
    Tool,
    ToolAnnotations,
    ToolResult,
    UserMessage,
)

__all__ = [
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "METHOD_NOT_FOUND",
    "PARSE_ERROR",
    "AccessToken",
    "Annotations",
    "AssistantMessage",
    "Audio",
    "AudioContent",
    "AuthProvider",
    "BlobResourceContents",
    "CallNext",
    "CallToolRequestParams",
    "CallToolResult",
    "Client",
    "ContentBlock",
    "Context",
    "Depends",
    "EmbeddedResource",
    "EmptyResult",
    "ErrorData",
    "FastMCP",
    "FastMCP2",
    "GetPromptResult",
    "HandlerResult",
    "Icon",
    "Image",
    "ImageContent",
    "InitializationOptions",
    "ListPromptsResult",
    "ListResourceTemplatesResult",
    "ListResourcesResult",
    "ListToolsResult",
    "LoggingLevel",
    "MCPError",
    "MCPServer",
    "McpError",
    "Message",
    "Middleware",
    "MiddlewareContext",
    "NotificationOptions",
    "PaginatedRequestParams",
    "Prompt",
    "PromptArgument",
    "PromptError",
    "PromptMessage",
    "PromptResult",
    "ReadResourceContents",
    "ReadResourceResult",
    "RequestContext",
    "Resource",
    "ResourceError",
    "ResourceLink",
    "ResourceTemplate",
    "Role",
    "SamplingMessage",
    "SdkFastMCP",
    "Server",
    "ServerMiddleware",
    "ServerRequestContext",
    "ServerSession",
    "StaticTokenVerifier",
    "TextContent",
    "TextResourceContents",
    "TokenVerifier",
    "Tool",
    "ToolAnnotations",
    "ToolError",
    "ToolResult",
    "TransportSecuritySettings",
    "UserMessage",
    "configure_logging",
    "create_sse_app",
    "get_access_token",
    "get_context",
    "get_http_headers",
    "get_http_request",
    "get_logger",
    "parse_scopes",
    "settings",
    "stdio_server",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # These were modules, and code spells them out, as in `mcp.server.stdio.stdio_server()`.
        if name in ("base", "server", "stdio", "types"):
            return sys.modules[__name__]
        if name.startswith("_"):
            raise AttributeError(name)
        # `from ... import` would replace the text of an AttributeError with its own.
        raise ImportError(f"aifei.compat has no {name}. {instead_of(name)}", name=__name__)
