"""Keeping large results on the server: the stage that sends an outline in their place, and the tool `read_result`."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from .... import concurrency, kept
from ....functions import to_json
from ...protocol import messages, types
from ...protocol.apps import mentions_page
from ...protocol.errors import RpcError, ToolError
from ..catalog.catalog import Catalog
from ..catalog.entry import Entry
from ..catalog.source import Source
from ..catalog.standing import lost_tool
from ..catalog.view import Segment, View
from ..context import Context
from ..core.exchange import Exchange, Origin, Result
from ..core.methods import Handler, Method
from ..state.kept import KeptResult, KeptResults
from .own_tool import OwnTool

_log = logging.getLogger("aifei.mcp")


class _ReadResult(OwnTool):
    def __init__(self, catalog: Catalog, records: KeptResults, limit: int) -> None:
        super().__init__(kept.read_result, read_only_hint=True)
        self._catalog, self._records, self._limit = catalog, records, limit

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        given = self.arguments(exchange)
        result = await self._records.read(exchange, given.pop("id"))
        if result is None:
            raise ToolError(
                "You have no result with this id. It has expired (Limits.kept_ttl), or has made room for your newer"
                " ones (Limits.max_kept). If its tool is safe to repeat, call that again."
            )
        if tool := await lost_tool(self._catalog, result.tools, exchange):
            raise ToolError(f"This result is from {tool}, which you may no longer use.")
        page = await concurrency.call(kept.read, result.text, self._limit, **given)
        return {"content": [types.TextContent(page)]}


class _WithoutOutputSchema(Entry):
    """A tool as it is listed. A client would refuse an outline if it had been promised a structured result."""

    def __init__(self, entry: Entry) -> None:
        self.listing, self.name, self.unknown_fields = entry.listing, entry.name, entry.unknown_fields
        self.description = msgspec.structs.replace(entry.description, output_schema=None)


def _may_be_kept(entry: Entry) -> bool:
    """An app's page is a program, which needs the whole result."""
    return entry.describable and entry.is_for("model") and not mentions_page(entry.description.meta)


def _as_listed(entry: Entry) -> Entry:
    return _WithoutOutputSchema(entry) if _may_be_kept(entry) and entry.description.output_schema else entry


def _text_of(block: dict[str, Any]) -> str | None:
    if block.get("type") == "resource" and "text" in block["resource"]:
        return str(block["resource"]["text"])
    return str(block["text"]) if block.get("type") == "text" else None


class Keeping(Source):
    """The source of `read_result`. It keeps each result that has more than `limit` bytes of text and JSON.

    `can_return` tells whether a caller's next request will reach a worker that has these records.
    """

    def __init__(
        self, catalog: Catalog, records: KeptResults, limit: int, can_return: Callable[[Exchange], bool]
    ) -> None:
        super().__init__()
        self._catalog, self._records, self._limit, self._can_return = catalog, records, limit, can_return
        self._reader = _ReadResult(catalog, records, limit)
        self.put(self._reader)

    def narrow(self, view: View) -> View:
        """Return what a listing shows of a view: a tool whose result may be kept has no output schema."""
        if view.listing is not types.TOOLS:
            return view
        for segment in view.segments:
            if "kept" not in segment.derived:
                segment.derived["kept"] = Segment([(rank, _as_listed(entry)) for rank, entry in segment.ranked])
        return self._catalog.views.of(view.listing, [segment.derived["kept"] for segment in view.segments])

    def stage(self, method: Method, rest: Handler) -> Handler:
        """Keep large results. This stands outside middleware and policies, so it keeps only what they let out."""

        async def keep(exchange: Exchange) -> Result:
            result = await rest(exchange)
            entry = exchange.record.entry
            if len(data := to_json(result)) > self._limit and isinstance(entry, Entry) and self._keeps(entry, exchange):
                return await self._outlined(msgspec.json.decode(data), entry, exchange) or result
            return result

        def run(exchange: Exchange) -> Awaitable[Result]:
            # A script, an agent or a gateway needs the whole, and one source has no read_result.
            return rest(exchange) if exchange.nested or exchange.source is not None else keep(exchange)

        return run if method.name == "tools/call" else rest

    def _keeps(self, entry: Entry, exchange: Exchange) -> bool:
        meta = messages.members(messages.members(exchange.raw).get("_meta", messages.EMPTY))
        if bytes(meta.get(messages.WHOLE_KEY, b"")) == b"true":
            return False
        is_bounded = entry.built_in and entry.name in (self._reader.name, "search_tools")
        return not is_bounded and _may_be_kept(entry) and self._can_return(exchange)

    async def _outlined(self, result: Result, entry: Entry, exchange: Exchange) -> Result | None:
        """Return what to send in place of a result, or None to send it whole."""
        blocks, structured = result.get("content", []), result.pop("structuredContent", None)
        texts = [text for block in blocks if (text := _text_of(block)) is not None]
        if not texts and structured is None:
            return None
        text, notes = await concurrency.call(kept.separate, texts, structured)
        if len(text.encode()) <= self._limit:
            return None
        tools = [Origin(entry.name, entry.source.key, None), *exchange.record.used]
        try:
            id = await self._records.write(exchange, KeptResult(text, tools))
        except RpcError as error:  # The tool has run, and its result must not be lost.
            _log.warning("A result of %r is sent whole, because it cannot be kept: %s", entry.name, error.message)
            return None
        outline = await concurrency.call(kept.outline, text, id, self._reader.name, self._limit)
        media = [block for block in blocks if _text_of(block) is None]
        content = [types.TextContent("\n".join([*notes, outline])), *media]
        return result | {"content": content, "_meta": result.get("_meta", {}) | {messages.RESULT_KEY: id}}
