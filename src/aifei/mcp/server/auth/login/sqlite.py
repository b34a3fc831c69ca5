"""Expiring records in a file, for a server that has no Redis. The methods are those of `Backend`."""

import logging
import sqlite3
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec

from .....concurrency import in_thread
from ...limits import unavailable

T = TypeVar("T")

FORMAT_VERSION = 1
_log = logging.getLogger("aifei.mcp")


class SqliteRecords:
    """Keeps records in an SQLite file that only its owner can read. Processes on one machine may share it.

    Each method raises `unavailable(...)` if the file cannot be used, and logs why.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    async def read(self, key: str) -> dict[str, bytes]:
        """Return a record's fields, or {} if there is no such record."""
        return await self._run(lambda db: _fields(db, key), changes=False)

    async def write(self, key: str, fields: Mapping[str, bytes | None], ttl: float) -> None:
        """Set fields, remove those given as None, and restart the record's life."""
        await self._run(lambda db: _put(db, key, {**_fields(db, key), **fields}, ttl))

    async def renew(self, key: str, ttl: float) -> bool:
        """Restart a record's life. Return False if it has gone."""
        query = "UPDATE records SET expires = ? WHERE key = ?"
        return await self._run(lambda db: db.execute(query, (time.time() + ttl, key)).rowcount > 0)

    async def delete(self, key: str) -> None:
        """Remove a record."""
        await self._run(lambda db: db.execute("DELETE FROM records WHERE key = ?", (key,)))

    async def create(self, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Write a record unless it exists. Of several who try at once, one gets True."""

        def create(db: sqlite3.Connection) -> bool:
            if is_new := not _fields(db, key):
                _put(db, key, fields, ttl)
            return is_new

        return await self._run(create)

    async def increment(self, key: str, amount: int, ttl: float) -> int:
        """Add to a counter in one step, and return the sum. A counter starts at 0, and lives `ttl` from then."""

        def increment(db: sqlite3.Connection) -> int:
            total = int(_fields(db, key).get("count", 0)) + amount
            query = "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE SET fields = excluded.fields"
            db.execute(query, (key, msgspec.msgpack.encode({"count": b"%d" % total}), time.time() + ttl))
            return total

        return await self._run(increment)

    async def close(self) -> None:
        """Do nothing: no connection outlives its one operation, so a fork or another event loop needs no care."""

    async def _run(self, operation: Callable[[sqlite3.Connection], T], *, changes: bool = True) -> T:
        try:
            return await in_thread(self._transact, operation, changes)
        except (sqlite3.Error, OSError) as error:
            _log.error("Cannot use the logins in %s: %s", self.path, error)
            raise unavailable("The server cannot use its stored logins. Its log has the cause.") from error

    def _transact(self, operation: Callable[[sqlite3.Connection], T], changes: bool) -> T:
        if not self.path.exists():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)  # SQLite would let others read it. Its journal gets the same permissions.
        with closing(sqlite3.connect(self.path, timeout=10, isolation_level=None)) as db, db:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version not in (0, FORMAT_VERSION):
                raise sqlite3.DatabaseError(f"it is in format {version}, and this version reads {FORMAT_VERSION}")
            if changes or not version:
                db.execute("BEGIN IMMEDIATE")
                if not version:
                    db.execute("CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, fields BLOB, expires REAL)")
                    db.execute("CREATE INDEX IF NOT EXISTS by_expiry ON records (expires)")
                    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                db.execute("DELETE FROM records WHERE expires <= ?", (time.time(),))
            return operation(db)


def _fields(db: sqlite3.Connection, key: str) -> dict[str, bytes]:
    row = db.execute("SELECT fields FROM records WHERE key = ? AND expires > ?", (key, time.time())).fetchone()
    return msgspec.msgpack.decode(row[0], type=dict[str, bytes]) if row else {}


def _put(db: sqlite3.Connection, key: str, fields: Mapping[str, bytes | None], ttl: float) -> None:
    kept = msgspec.msgpack.encode({name: value for name, value in fields.items() if value is not None})
    db.execute("REPLACE INTO records VALUES (?, ?, ?)", (key, kept, time.time() + ttl))
