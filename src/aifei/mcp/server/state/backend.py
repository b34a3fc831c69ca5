"""What workers share: expiring records, and messages to each other."""

import heapq
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

FIELD_SIZE = 128


def field_size(name: str, value: bytes | None) -> int:
    """Return what a field counts as in `write_within`."""
    return 0 if value is None else len(name.encode()) + len(value) + FIELD_SIZE


class Backend(Protocol):
    """A record is a set of fields, so that two workers can change different ones at once.

    Each method raises `unavailable(...)` while the store cannot be reached.
    """

    async def read(self, key: str) -> dict[str, bytes]:
        """Return a record's fields, or {} if there is no such record."""

    async def write(self, key: str, fields: Mapping[str, bytes | None], ttl: float) -> None:
        """Set fields, remove those given as None, and restart the record's life."""

    async def renew(self, key: str, ttl: float) -> bool:
        """Restart a record's life. Return False if it has gone."""

    async def delete(self, key: str) -> None:
        """Remove a record."""

    async def increment(self, key: str, amount: int, ttl: float) -> int:
        """Add to a counter in one step, and return the sum. A counter starts at 0, and lives `ttl` from then."""

    async def create(self, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Write a record of one field or more, unless it exists. Of several who try at once, one gets True."""

    async def write_unless(self, other: str, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Do as `write` does, in one step with a check that the record `other` is absent. Return whether it was."""

    async def read_field(self, key: str, name: str) -> bytes | None:
        """Return one field of a record, or None."""

    async def write_within(self, key: str, name: str, value: bytes | None, most: int, ttl: float) -> int | None:
        """Set or remove one field, and return the record's size. Return None instead of letting it grow past `most`.

        Each field counts as its name, its value and `FIELD_SIZE`. The record keeps the sum in its field "size".
        """

    async def publish(self, channel: str, data: bytes) -> int:
        """Send a message, and return the number of subscribers."""

    async def hand_over(self, worker: str, data: bytes) -> None:
        """Send a large message to one worker, and return when it has left the store."""

    async def subscribe(
        self, channels: Sequence[str], ready: Callable[[], None], hear: Callable[[bytes], None]
    ) -> None:
        """Call `ready`, then `hear` for each message, until the connection is lost."""

    async def close(self) -> None:
        """Release the connections. The backend can be used again afterwards."""


class MemoryBackend:
    """The backend of a server with one worker, which has nobody to tell."""

    def __init__(self) -> None:
        self._records: dict[str, tuple[float, dict[str, bytes]]] = {}
        self._expiries: list[tuple[float, str]] = []

    def _expire(self) -> None:
        now = time.monotonic()
        while self._expiries and self._expiries[0][0] <= now:
            ends, key = heapq.heappop(self._expiries)
            if key in self._records and self._records[key][0] == ends:
                del self._records[key]
        if len(self._expiries) > 2 * len(self._records) + 100:  # Most belong to renewed or deleted records.
            self._expiries = sorted((ends, key) for key, (ends, _) in self._records.items())

    async def read(self, key: str) -> dict[str, bytes]:
        """Return a record's fields, or {} if there is no such record."""
        self._expire()
        return dict(self._records[key][1]) if key in self._records else {}

    async def write(self, key: str, fields: Mapping[str, bytes | None], ttl: float) -> None:
        """Set fields, remove those given as None, and restart the record's life."""
        merged = {**await self.read(key), **fields}
        ends = time.monotonic() + ttl
        self._records[key] = ends, {name: value for name, value in merged.items() if value is not None}
        heapq.heappush(self._expiries, (ends, key))

    async def renew(self, key: str, ttl: float) -> bool:
        """Restart a record's life. Return False if it has gone."""
        if found := bool(await self.read(key)):
            await self.write(key, {}, ttl)
        return found

    async def delete(self, key: str) -> None:
        """Remove a record."""
        self._records.pop(key, None)
        self._expire()

    async def increment(self, key: str, amount: int, ttl: float) -> int:
        """Add to a counter in one step, and return the sum. A counter starts at 0, and lives `ttl` from then."""
        record = self._records.get(key)
        if record is None or record[0] <= time.monotonic():
            await self.delete(key)
            await self.write(key, {}, ttl)
            record = self._records[key]
        fields: dict[str, Any] = record[1]  # Nothing else reads a counter, so it stays a number.
        count: int = fields.get("count", 0) + amount
        fields["count"] = count
        return count

    async def create(self, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Write a record of one field or more, unless it exists. Of several who try at once, one gets True."""
        self._expire()
        if absent := key not in self._records:
            await self.write(key, fields, ttl)
        return absent

    async def write_unless(self, other: str, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Do as `write` does, in one step with a check that the record `other` is absent. Return whether it was."""
        if absent := not await self.read(other):
            await self.write(key, fields, ttl)
        return absent

    async def read_field(self, key: str, name: str) -> bytes | None:
        """Return one field of a record, or None."""
        self._expire()
        return self._records[key][1].get(name) if key in self._records else None

    async def write_within(self, key: str, name: str, value: bytes | None, most: int, ttl: float) -> int | None:
        """Set or remove one field, and return the record's size. Return None instead of letting it grow past `most`.

        Each field counts as its name, its value and `FIELD_SIZE`. The record keeps the sum in its field "size".
        """
        fields = await self.read(key)
        before = int(fields.get("size", 0))
        size = before + field_size(name, value) - field_size(name, fields.get(name))
        if size > max(most, before):
            return None
        await (self.write(key, {name: value, "size": b"%d" % size}, ttl) if size else self.delete(key))
        return size

    async def publish(self, channel: str, data: bytes) -> int:
        """Send a message, and return the number of subscribers."""
        return 0

    async def hand_over(self, worker: str, data: bytes) -> None:
        """Do nothing, since there is no other worker."""

    async def subscribe(
        self, channels: Sequence[str], ready: Callable[[], None], hear: Callable[[bytes], None]
    ) -> None:
        """Call `ready`, then `hear` for each message, until the connection is lost."""
        ready()

    async def close(self) -> None:
        """Release the connections. The backend can be used again afterwards."""
        self._records.clear()
        self._expiries.clear()
