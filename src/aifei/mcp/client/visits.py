"""The error -32042, by which a server says that a person has to visit a web page before a request can run."""

import asyncio
from typing import Any

from ..protocol.errors import RpcError, ToolError
from ..protocol.shaping import with_pages_in_words
from .call import Call
from .connection.session import Session

_MOST_PAGES = 10


class Visits:
    """The pages of one call. The person is asked once, and the request is sent twice more at most."""

    def __init__(self, session: Session, call: Call) -> None:
        self._session, self._call = session, call
        self._ends: dict[str, asyncio.Future[None]] = {}
        self._refusals = 0

    async def settle(self, error: RpcError, can_ask: bool) -> None:
        """Return when the request is worth sending again. Otherwise raise the error, with the URLs in its text."""
        pages = _pages(error.data)
        self._refusals += 1
        if pages and can_ask:
            with self._call.paused():
                if await (self._ask(pages) if self._refusals == 1 else self._wait()):
                    return
        raise RpcError(error.code, with_pages_in_words(error), error.data, remote=True) from None

    async def _ask(self, pages: list[dict[str, Any]]) -> bool:
        for page in pages:
            if isinstance(id := page.get("elicitationId"), str):
                self._ends[id] = self._session.open_pages.setdefault(id, asyncio.get_running_loop().create_future())
            try:
                answer = await self._session.answer("elicitation/create", page, self._call)
            except (RpcError, ToolError):
                return False
            if getattr(answer, "action", None) != "accept":
                return False
        return True

    async def _wait(self) -> bool:
        """A yes means only that the page was opened. The server may say when the person has finished."""
        if self._refusals > 2 or not self._ends:
            return False
        _, unfinished = await asyncio.wait(self._ends.values(), timeout=min(self._call.timeout, 600))
        return not unfinished

    def close(self) -> None:
        """Stop listening for the end of these pages."""
        for id in self._ends:
            self._session.open_pages.pop(id, None)


def _pages(data: Any) -> list[dict[str, Any]]:
    """Return the parameters of a question for each page."""
    listed = data.get("elicitations") if isinstance(data, dict) else None
    pages = [page for page in listed if isinstance(page, dict)] if isinstance(listed, list) else []
    return [{"message": "", **page, "mode": "url"} for page in pages[:_MOST_PAGES] if page.get("url")]
