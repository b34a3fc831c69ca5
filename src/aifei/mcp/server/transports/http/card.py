"""The server card (SEP-2127): what a stranger may know of a server before connecting."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from .....functions import to_json
from ....protocol.types import Implementation
from ...auth.access import Access
from ...core.identity import Request, base_of
from ...routes import Response, Route, RouteRequest

_SCHEMA = "https://static.modelcontextprotocol.io/schemas/v1/server-card.schema.json"
_NAME = r"[a-zA-Z0-9.-]+/[a-zA-Z0-9._-]+"
_LONGEST_TEXT = 100


class Card:
    """Serves a card. `info` is the server's own, since what an upstream says of itself may be for its users only."""

    def __init__(
        self, info: Implementation, versions: Sequence[str], access: Access, settings: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._info, self._versions, self._access, self._settings = info, versions, access, settings

    def route(self, path: str) -> Route:
        """Return the route of the card that belongs to the endpoint at this path."""

        async def serve(request: RouteRequest) -> Response:
            body = to_json(self._document(self._url(request, path)))
            tag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
            headers = {
                "etag": tag,
                "cache-control": "public, max-age=3600",
                "vary": "x-forwarded-proto",
                "access-control-expose-headers": "etag",
            }
            if tag in request.headers.get("if-none-match", ""):
                return Response(None, 304, headers)
            return Response(body, 200, headers, content_type="application/mcp-server-card+json")

        return Route(f"{path}/server-card", serve, public=True, any_origin=True)

    def _url(self, request: Request, path: str) -> str:
        if resource := (getattr(self._access.authorize, "metadata", None) or {}).get("resource"):
            return str(resource)
        base: str = (self._settings().get("base_url") or base_of(request)).rstrip("/")
        prefix = urlsplit(base).path
        return base + (path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path)

    def _document(self, url: str) -> dict[str, Any]:
        info = self._info
        card = {
            "$schema": _SCHEMA,
            "name": _reverse_dns_name(info.name, url)[:200],
            "version": info.version[:255],
            "description": (info.description or info.title or info.name or "An MCP server")[:_LONGEST_TEXT],
            "title": (info.title or "")[:_LONGEST_TEXT] or None,
            "websiteUrl": info.website_url,
            "icons": info.icons,
            "remotes": [{"type": "streamable-http", "url": url, "supportedProtocolVersions": self._versions}],
        }
        return {key: value for key, value in card.items() if value is not None}


def _reverse_dns_name(name: str, url: str) -> str:
    """Return `com.example/notes` for a server that is named so, or is `notes` at example.com."""
    if re.fullmatch(_NAME, name):
        return name
    host = re.sub(r"[^a-zA-Z0-9.-]", "-", re.sub(r":\d*$", "", urlsplit(url).netloc.rpartition("@")[2]))
    labels = [host] if re.fullmatch(r"[\d.]*", host) else reversed(host.split("."))
    return f"{'.'.join(labels)[:100] or 'localhost'}/{re.sub(r'[^a-zA-Z0-9._-]+', '-', name) or 'server'}"
