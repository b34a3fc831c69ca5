"""The old libraries' exceptions, and what to say about a name or an option that has no counterpart."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..mcp.protocol.errors import RpcError
from ..mcp.protocol.errors import ToolError as ToolError
from .models import ErrorData


class ResourceError(ToolError):
    """A failure of a resource, with a text that the caller may read."""


class PromptError(ToolError):
    """A failure of a prompt, with a text that the caller may read."""


class MCPError(RpcError):
    """A JSON-RPC error, from a code and a message or from one `ErrorData`."""

    def __init__(self, code: Any = None, message: str = "", data: Any = None, *, error: Any = None) -> None:
        given = error or code
        self.error = ErrorData(code=code, message=message, data=data) if isinstance(given, int) else given
        super().__init__(self.error.code, self.error.message, self.error.data)

    def __str__(self) -> str:
        return self.message


McpError = MCPError

# The first pattern that is found in a name, in any case, gives the advice.
_INSTEAD = {
    "provider$|verifier|oauth|^auth": "Give the server auth=JwtAuth(...), Introspection(...) or OAuthProxy(...) "
    "from aifei.mcp, or a TokenVerifier. For one tool, write scopes=[...].",
    "middleware": "Write a subclass of Middleware, or use the options rate_limit, timeout, max_result and audit.",
    "proxy": "Write server.mount(aifei.mcp.Client.http(url)).",
    "openapi|fastapi": "Write server.add_api(document_or_app).",
    "transport|sessionmanager": 'Write server.run("http"), or give server.http_app() to an ASGI server.',
    "^clientsession$|_client$|parameters$": "Use aifei.mcp.Client.stdio(...) or aifei.mcp.Client.http(...).",
    "event_?store": "Make a long call a task, with task=True.",
    "logg": "Use the logging module.",
    "_handlers$|_manager$": "Wrap or replace a request's handling in a middleware. server.tools has the tools, and "
    "schema_hook changes their schemas.",
    "complet": "Register the prompt or the resource as a function, with complete={argument: function}.",
    "^(on_)?(progress|roots|ping|subscriptions)": "Leave it out, since the server handles these messages itself.",
    "^add_(resource|template)|^(text|file|binary|function|directory|http)resource$": "Write a function under "
    "@server.resource(uri), or server.add_files(folder).",
    "tags$|enabled|transform": "Give the server visible=function, which decides for each user and entry.",
    "exclude_args": "Give those parameters a default of Depends(function).",
    "page_size|body_size|max_sessions|idle_timeout": "Give the server limits=aifei.mcp.Limits(...).",
}


def instead_of(name: str) -> str:
    """Return what to write in place of a name or an option of the old libraries."""
    advice = (text for pattern, text in _INSTEAD.items() if re.search(pattern, name, re.IGNORECASE))
    return next(advice, "See docs/migrating.md, or docs/server.md for what aifei.mcp has.")


def refuse_others(where: str, options: Mapping[str, Any], harmless: Collection[str] = ()) -> None:
    """Raise TypeError for any option that is set and not known to be `harmless`, since it may guard something."""
    for name, value in options.items():
        if value is not None and name not in harmless:
            raise TypeError(f"{where} cannot honour {name}=. {instead_of(name)}")
