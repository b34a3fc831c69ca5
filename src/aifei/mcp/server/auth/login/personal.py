"""People's keys and logins to upstreams, which stay in reach when new settings give the server another vault."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .vault import Vault

T = TypeVar("T")
Key = tuple[str, ...]


class PersonalRecords:
    """Writes to `vault`, and also reads from the `earlier` vaults. `before_writing` notes where records are kept."""

    def __init__(
        self, vault: Vault, earlier: Callable[[], list[Vault]], before_writing: Callable[[], Awaitable[None]]
    ) -> None:
        self._vault, self._earlier, self._before_writing = vault, earlier, before_writing
        self.locked = vault.locked

    async def get(self, key: Key, kind: type[T]) -> T | None:
        """Return a stored value, or None."""
        for vault in self._vault, *self._earlier():
            if (value := await vault.get(key, kind)) is not None:
                return value
        return None

    async def put(self, key: Key, value: Any, ttl: float) -> None:
        """Store a value for `ttl` seconds, and keep no older one."""
        await self._before_writing()
        await self._vault.put(key, value, ttl)
        for vault in self._earlier():
            await vault.delete(key)

    async def delete(self, key: Key) -> None:
        """Remove a value. The oldest goes first, so that being cut off brings none back."""
        for vault in *self._earlier(), self._vault:
            await vault.delete(key)
