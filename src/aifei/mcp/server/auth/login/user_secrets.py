"""The keys that each person enters at their account page, for the upstreams that act as them."""

import functools
import re
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from cachetools import TTLCache
from msgspec import Struct

from .....redaction import note_lookup
from ....oauth.tokens import Secret
from ....protocol.reasons import Reason
from ...context import Context, exchange_of_context
from ...core.identity import User
from ...user_login import KeyNeeded
from .people import People, Visit
from .personal import PersonalRecords
from .waiting import is_call_of, send_to_page, user_id_of

FORMAT_VERSION = 1
_KEPT = 10 * 365 * 86400
_RECHECK = 5  # For so many seconds a worker that was not told may miss that a key has changed.
_MOST_KNOWN = 10_000
_LONGEST = 8192


class _Record(Secret, frozen=True):
    """One person's key. This is the stored record."""

    value: str
    entered_at: float
    version: int


class _Names(Struct, frozen=True):
    """The stored names of one person's keys, so that they can remove one that is no longer asked for."""

    names: list[str]
    version: int


class Wanted(NamedTuple):
    """What the page says of a key, and the scopes of those who are asked for it."""

    description: str = ""
    scopes: Collection[str] = ()


_UNUSED = Wanted("This server no longer uses it.")


class UserSecrets:
    """Stores each person's keys, and is their section of the account page. `wanted` has those that it asks for.

    `changed` is called with a user's id, and whether a key that they had before is gone.
    """

    def __init__(self, people: People, changed: Callable[[str, bool], Awaitable[None]]) -> None:
        self.wanted: dict[str, Wanted] = {}
        self._people, self._changed = people, changed
        self._known: TTLCache[tuple[str, str], str] = TTLCache(_MOST_KNOWN, _RECHECK)
        self._changes = 0

    def add(self, name: str, wanted: Wanted, prefix: str) -> Callable[[User | None, Context], Awaitable[str]]:
        """Ask for a key at the page, and return a function that gives a caller's. Raises ValueError for a bad name."""
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", name):
            raise ValueError(f"A secret's name is up to 50 letters, digits, _ and -, unlike {name!r}.")
        self.wanted[name] = wanted

        async def secret(user: User | None, ctx: Context) -> str:
            return note_lookup(await self.require(name, prefix, ctx))

        return secret

    @functools.cached_property
    def _records(self) -> PersonalRecords:
        return self._people.records_in(self._people.vault)

    async def _read(self, user_id: str, name: str) -> _Record | None:
        record = await self._records.get(("secret", user_id, name), _Record)
        return record if record and record.version == FORMAT_VERSION else None

    async def _names(self, user_id: str) -> list[str]:
        record = await self._records.get(("secret names", user_id), _Names)
        return record.names if record and record.version == FORMAT_VERSION else []

    async def _store(self, user_id: str, name: str, value: str | None) -> None:
        """Save a key, or with None remove it. Whichever step is cut off, no key is stored without being listed."""
        vault, key, listing = self._records, ("secret", user_id, name), ("secret names", user_id)
        async with vault.locked(listing):
            others = [it for it in await self._names(user_id) if it != name]
            if value is None:
                await vault.delete(key)
                await vault.put(listing, _Names(others, FORMAT_VERSION), _KEPT)
            else:
                await vault.put(listing, _Names([*others, name], FORMAT_VERSION), _KEPT)
                await vault.put(key, _Record(value, time.time(), FORMAT_VERSION), _KEPT)

    async def _value(self, user_id: str, name: str) -> str | None:
        if known := self._known.get((user_id, name)):
            return known
        changes, record = self._changes, await self._read(user_id, name)
        if record and changes == self._changes:  # Otherwise it may have been removed while it was being read.
            self._known[user_id, name] = record.value
        return record.value if record else None

    def forget(self, user_id: str) -> None:
        """Read a user's keys from the store when they are next needed."""
        self._changes += 1
        for name in self.wanted:
            self._known.pop((user_id, name), None)

    async def require(self, name: str, prefix: str, ctx: Context) -> str:
        """Return the caller's key, which a call of a name with `prefix` waits for. Raises `ToolError` without one."""
        user_id = user_id_of(ctx)
        if value := await self._value(user_id, name):
            return value
        link = f"{self._people.root(exchange_of_context(ctx).request)}/account"
        if is_call_of(ctx, prefix and f"{prefix}_"):
            await send_to_page(ctx, f"Enter your key “{name}”.", link, "the key", lambda: self._value(user_id, name))
            if value := await self._value(user_id, name):
                return value
        raise KeyNeeded(
            f"The user has to enter their key “{name}” first, at this address: {link}", Reason.CREDENTIAL_NEEDED
        )

    def _is_for(self, name: str, user: User) -> bool:
        return name in self.wanted and set(self.wanted[name].scopes) <= set(user.scopes)

    async def show(self, visit: Visit) -> tuple[str, dict[str, Any]] | None:
        """List the keys that a person may enter or has entered, without their values."""
        rows = []
        unused = {name: _UNUSED for name in await self._names(visit.user.id) if name not in self.wanted}
        for name, wanted in (self.wanted | unused).items():
            record, may_enter = await self._read(visit.user.id, name), self._is_for(name, visit.user)
            if record or may_enter:
                day = record and time.strftime("%Y-%m-%d", time.gmtime(record.entered_at))
                rows.append({"name": name, "description": wanted.description, "day": day, "may_enter": may_enter})
        return ("account_keys.html", {"rows": rows}) if rows else None

    async def act(self, visit: Visit) -> str | None:
        """Store or remove one of the person's keys."""
        form, user = visit.request.form, visit.user
        name, value = form.get("name", ""), form.get("value", "").strip()
        if form.get("do") == "remove-key" and (name in self.wanted or name in await self._names(user.id)):
            await self._store(user.id, name, None)
            await self._changed(user.id, True)
            return f"The key “{name}” is removed."
        if form.get("do") != "save-key" or not self._is_for(name, user):
            return None
        if not (0 < len(value) <= _LONGEST and value.isprintable()):
            return f"Nothing was saved: a key is one line of up to {_LONGEST} characters."
        before = await self._read(user.id, name)
        await self._store(user.id, name, value)
        await self._changed(user.id, before is not None)
        return f"The key “{name}” is saved."
