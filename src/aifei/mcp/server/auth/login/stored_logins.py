"""Each person's stored logins to upstreams, and the ending of those whose upstream the server no longer has."""

import hashlib
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from ....oauth.discovery import Discovery
from ....oauth.person import PersonAuth
from ....oauth.store import TokenStore
from ....oauth.tokens import Login
from .people import Visit
from .personal import PersonalRecords

FORMAT_VERSION = 1
_LOGIN_TTL = 90 * 86400
_LIST_TTL = 10 * 365 * 86400


class _Listed(Struct, frozen=True):
    """The name of each upstream that one person has logged in to, by its URL. This is stored."""

    names: dict[str, str]
    version: int


class UserStore(TokenStore):
    """One user's logins. Those that it stores are listed under `name`, since a record's own name is a hash."""

    def __init__(self, records: PersonalRecords, user_id: str, name: str = "") -> None:
        self._records, self._user_id, self._name = records, user_id, name
        self._list = "upstream names", user_id

    async def get(self, url: str) -> dict[str, Any] | None:
        """Return the login to a server, or None."""
        return await self._records.get(("upstream", self._user_id, url), dict[str, Any])

    async def set(self, url: str, record: dict[str, Any]) -> None:
        """Store a login. It is listed first, so that being cut off leaves none that cannot be found."""
        if url not in await self.names():
            async with self._records.locked(self._list):
                names = await self.names() | {url: self._name}
                await self._records.put(self._list, _Listed(names, FORMAT_VERSION), _LIST_TTL)
        await self._records.put(("upstream", self._user_id, url), record, _LOGIN_TTL)

    async def delete(self, url: str) -> bool:
        """Forget a login, and say whether there was one."""
        existed = await self.get(url) is not None
        await self._records.delete(("upstream", self._user_id, url))
        return existed

    def lock(self, url: str) -> AbstractAsyncContextManager[None]:
        """Keep all workers from changing a login meanwhile."""
        return self._records.locked(("upstream", self._user_id, url))

    async def names(self) -> dict[str, str]:
        """Return the name of each upstream that the user has ever logged in to, by its URL."""
        listed = await self._records.get(self._list, _Listed)
        return listed.names if listed and listed.version == FORMAT_VERSION else {}


class _Ending(PersonAuth):
    """Only logs out, which needs nothing but the stored login."""

    async def _grant(self, server: str, found: Discovery, scopes: tuple[str, ...], working: Login | None) -> Login:
        raise NotImplementedError


class FormerLogins:
    """The section of the account page for logins to upstreams that were removed, or have got another URL.

    `records` returns where logins are stored, and `in_use` the URLs of the present upstreams. `changed` is that of
    the page.
    """

    def __init__(
        self,
        records: Callable[[], PersonalRecords],
        in_use: Callable[[], Collection[str]],
        changed: Callable[[str, bool], Awaitable[None]],
    ) -> None:
        self._records, self._in_use, self._changed = records, in_use, changed

    async def _of(self, user_id: str) -> dict[str, str]:
        store, in_use = UserStore(self._records(), user_id), self._in_use()
        return {url: name for url, name in (await store.names()).items() if url not in in_use and await store.get(url)}

    async def _end(self, user_id: str, url: str) -> None:
        await _Ending(UserStore(self._records(), user_id)).logout(url)
        await self._changed(user_id, True)  # A worker that has not been restarted yet may still use it.

    async def end_all(self, user_id: str) -> None:
        """Forget and revoke all such logins of a user."""
        for url in await self._of(user_id):
            await self._end(user_id, url)

    async def show(self, visit: Visit) -> tuple[str, dict[str, Any]] | None:
        """List the person's logins."""
        found = await self._of(visit.user.id)
        rows = [{"id": _id_of(url), "name": name, "host": urlsplit(url).hostname} for url, name in found.items()]
        return ("account_former_logins.html", {"rows": rows}) if rows else None

    async def act(self, visit: Visit) -> str | None:
        """End one of the person's logins."""
        if visit.request.form.get("do") == "end-login":
            for url, name in (await self._of(visit.user.id)).items():
                if _id_of(url) == visit.request.form.get("id"):
                    await self._end(visit.user.id, url)
                    return f"You are logged out of {name}."
        return None


def _id_of(url: str) -> str:
    """Name an upstream in a form. Its URL is not for its users to see."""
    return hashlib.sha256(url.encode()).hexdigest()[:16]
