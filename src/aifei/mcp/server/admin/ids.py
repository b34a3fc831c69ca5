"""Under which ids and in which vaults users' records were made, so that new settings cannot lose them unnoticed."""

import contextlib
import logging
from typing import Any

import msgspec

from ...protocol.errors import RpcError
from ..auth.several import SeveralWays
from ..limits import unavailable
from .blocks import FOREVER, Blocks

FORMAT_VERSION = 1

_log = logging.getLogger("aifei.mcp")
_KEY = f"ids:{FORMAT_VERSION}"
_VAULT = "vault "  # Each further field of the record is this and the place of a vault.
_KEYS_IN_FILE = {"token": "users", "login": "login", "jwt": "issuer", "opaque": "introspection"}


class Naming(msgspec.Struct, frozen=True):
    """Which way's users have bare ids, apart from `reserved`, and which ways' have a prefix. This is stored."""

    bare: str
    prefixed: list[str]
    reserved: list[str]


class StoredIds:
    """Holds a server's `authorize` to the naming under which its blocks and keys were stored.

    The record is beside the blocks. Without Redis there is none until something has been stored for a user. `vaults`
    has the place of each of the server's own vaults that has taken a person's record.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.vaults: set[str] = set()
        self._blocks = blocks
        self._stored: Naming | None = None

    async def load(self) -> None:
        """Read the record. Raises `RpcError` while the store is down."""
        fields = await self._blocks.read(_KEY)
        if "naming" not in fields and (fields := await self._blocks.read_former_file(_KEY)):
            await self._blocks.store().write(_KEY, fields, FOREVER)
        self.vaults |= {field.removeprefix(_VAULT) for field in fields if field.startswith(_VAULT)}
        if "naming" in fields:
            try:
                self._stored = msgspec.json.decode(fields["naming"], type=Naming)
            except msgspec.DecodeError as error:
                _log.error("The stored record of users' ids is damaged: %s", error)
                raise unavailable("The server cannot read how it names its users. Its log has the cause.") from None

    @property
    def has_records(self) -> bool:
        """Whether anything may be stored under users' ids. Redis also has their state and tasks."""
        return self._stored is not None or self._blocks.is_shared

    def hold(self, authorize: Any) -> Any:
        """Return `authorize` as it has to name users, so that those who have got a prefix for a namesake keep it.

        Raises ValueError if it would give users other ids than their records have, unless that is meant.
        """
        if (was := self._stored) and (ways := _as_ways(authorize)):
            now = _naming_of(ways)
            if now.bare == was.bare:
                ways.reserved = frozenset(was.reserved)
                return ways if ways.reserved else authorize
            if not ways.is_chosen and (was.bare in now.prefixed or now.bare in was.prefixed):
                first = f"the way {was.bare!r}" if was.bare in now.prefixed else "a function that admits nobody"
                raise ValueError(
                    "These ways in would give users new ids, without their keys, logins, state and blocks. "
                    f"In app.yml, add `keepIds: {_key_of(was)}` to `auth`, or `keepIds: {_key_of(now)}` "
                    f"to accept that. In Python, put {first} first in `authorize`."
                )
        return authorize

    async def note(self, authorize: Any, vault: str | None = None) -> None:
        """Store the naming, because a record is about to be stored under it, perhaps in the vault of this place."""
        if not (ways := _as_ways(authorize)):
            return
        naming, vaults = _naming_of(ways), {vault} - self.vaults if vault else set()
        if naming != self._stored or vaults:
            fields = {"naming": msgspec.json.encode(naming)} | {_VAULT + place: b"1" for place in vaults}
            with contextlib.suppress(RpcError):  # The store has logged why. The record itself may go to another.
                await self._blocks.store().write(_KEY, fields, FOREVER)
                self._stored = naming
                self.vaults |= vaults


def _key_of(naming: Naming) -> str:
    return _KEYS_IN_FILE.get(naming.bare, "function")


def _as_ways(authorize: Any) -> SeveralWays | None:
    if isinstance(authorize, SeveralWays):
        return authorize
    if authorize is None or not getattr(authorize, "_names_users", True):
        return None
    return SeveralWays([authorize] if callable(authorize) else authorize)


def _naming_of(ways: SeveralWays) -> Naming:
    bare, *others = ways.names()
    return Naming(bare, sorted(others), sorted(ways.reserved))
