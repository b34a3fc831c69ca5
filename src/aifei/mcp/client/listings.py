"""Reading all pages of a listing, and keeping it for as long as the server allows."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..protocol import errors, headers, types
from ..protocol.errors import RpcError, TransportError
from ..protocol.reading import read, read_items
from .call import Call
from .connection.events import Events
from .connection.session import Session, session_of

_log = logging.getLogger("aifei.mcp")


class _PageHints(Struct, rename="camel"):
    next_cursor: str | int | None = None
    ttl_ms: Any = 0
    cache_scope: Any = None


class Listings:
    """Fetches lists. A list is kept in the session that fetched it, so it never reaches another caller."""

    def __init__(self, events: Events, run: Callable[[Call], Awaitable[Raw]]) -> None:
        self.mirrors: dict[str, headers.Mirrors] = {}  # Those of the latest list, for a session that has made none.
        self._events, self._run = events, run
        self._shared: dict[types.Listing, list[list[Any]]] = {}  # While a page is here, no sibling decodes it again.

    def kept(self, session: Session, listing: types.Listing) -> list[Any] | None:
        """Return a list that is still good, or None."""
        changes, expires, items = session.lists.get(listing, (None, 0.0, []))
        return list(items) if changes == self._events.changes and expires > time.monotonic() else None

    async def fetch(self, listing: types.Listing, new_call: Callable[[dict[str, Any]], Call]) -> list[Any]:
        """Return the items of all pages. `new_call` makes the call for a page from its parameters."""
        shared = self._events.shared_pages
        decoded: list[list[Any]] = []
        pages: list[Raw] = []
        params: dict[str, Any] = {}
        seen: set[str | int] = set()
        sessions: set[Session] = set()
        changes, expires, ttl, scope = self._events.changes, float("inf"), float("inf"), "public"
        while True:
            try:
                reply = await self._run(call := new_call(params))
            except RpcError as error:
                if error.code == errors.METHOD_NOT_FOUND and not params:  # The server has none of these.
                    return []
                raise
            sessions.add(session := session_of(call))
            pages.append(read(reply, dict[str, Raw]).get(listing.key, Raw(b"[]")))
            decoded.append(shared.read(pages[-1], listing) if shared else read_items(pages[-1], listing))
            hints = read(reply, _PageHints)
            ttl = min(ttl, max(hints.ttl_ms, 0) if type(hints.ttl_ms) in (int, float) else 0)
            expires = min(expires, time.monotonic() + ttl / 1000)
            scope = scope if hints.cache_scope == "public" else "private"
            # An empty cursor is a cursor, but older servers send one for 'none'.
            cursor = hints.next_cursor
            if cursor is None or (cursor == "" and ("" in seen or not session.link.stateless)):
                break
            if cursor in seen or len(seen) >= self._events.options["max_pages"]:
                raise TransportError(f"The pages of {listing.method} do not end (max_pages).")
            seen.add(cursor)
            params = {"cursor": cursor}
        items = [item for page in decoded for item in page]
        if listing is types.TOOLS and session.link.stateless and session.link.mirrors_headers:
            items = self._learn_mirrors(items, b"x-mcp-header" in msgspec.json.encode(items))
            session.mirrors = self.mirrors
        if self._events.answers.owner:
            self._events.list_pages[listing], self._shared[listing] = pages, decoded
        self._events.list_hints[listing] = {"ttlMs": int(ttl), "cacheScope": scope}
        if ttl and len(sessions) == 1 and not call.headers:
            session.lists[listing] = changes, expires, items
        else:
            session.lists.pop(listing, None)
        return list(items)

    def _learn_mirrors(self, tools: list[types.Tool], any_marks: bool) -> list[types.Tool]:
        usable, self.mirrors = [], {}
        for tool in tools:
            try:
                if mirrors := any_marks and headers.find_mirrors(tool.input_schema):
                    self.mirrors[tool.name] = mirrors
                usable.append(tool)
            except (ValueError, RecursionError) as error:
                _log.warning("Left the tool %r out: %s", tool.name, error)
        return usable
