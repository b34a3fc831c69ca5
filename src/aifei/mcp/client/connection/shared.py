"""What the connections of a gateway's users to one upstream have in common. None of it says who a user is."""

import os
import weakref
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from ...protocol.reading import read_items
from ...protocol.types import Listing

if TYPE_CHECKING:
    from ....web import HttpClient


class SharedHttp:
    """An `HttpClient` that is open while anybody has it. Cookies and credentials go with each request, not with it."""

    def __init__(self) -> None:
        self._client: HttpClient | None = None
        self._holders = 0

    def take(self, unix_socket: str | os.PathLike[str] | None) -> "HttpClient":
        """Return the client. Each call needs one of `give_back`."""
        from ....web import HttpClient

        self._client = self._client or HttpClient(unix_socket=unix_socket)
        self._holders += 1
        return self._client

    async def give_back(self) -> None:
        """Close the client, unless somebody else still has it."""
        self._holders -= 1
        if not self._holders and (client := self._client):
            self._client = None
            await client.close()


class Page(list[Any]):
    """The items of one page of a listing."""


class SharedPages:
    """Decodes equal pages once, for as long as anybody keeps the result. Nobody may change an item."""

    def __init__(self) -> None:
        self._pages: weakref.WeakValueDictionary[tuple[Listing, bytes], Page] = weakref.WeakValueDictionary()

    def read(self, data: Raw, listing: Listing) -> Page:
        """Return the items of a page."""
        if (page := self._pages.get(key := (listing, bytes(data)))) is None:
            page = self._pages[key] = Page(read_items(data, listing))
        return page
