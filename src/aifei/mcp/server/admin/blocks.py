"""Who is blocked. The list is stored, and each worker keeps a copy, so that a request reads nothing."""

import asyncio
import contextlib
import contextvars
import datetime
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ....concurrency import call_on, spawn
from ...protocol.errors import RpcError
from ..core.lifecycle import Loop, Service
from ..limits import unavailable
from ..state.backend import Backend
from ..state.cluster import Cluster

if TYPE_CHECKING:
    from ..auth.login.sqlite import SqliteRecords

FORMAT_VERSION = 1

_log = logging.getLogger("aifei.mcp")
_KEY = f"blocks:{FORMAT_VERSION}"
_INTERVAL = 2.0  # Seconds between reads. They reach a worker that has missed a message, or that has no Redis.
FOREVER = 100 * 365 * 86400


class Decision(msgspec.Struct, frozen=True):
    """The latest block or unblock of one user. This is a field of the stored record, under that user's id."""

    blocked: bool
    time: datetime.datetime
    by: str | None = None


def _decoded(fields: dict[str, bytes]) -> dict[str, Decision]:
    try:
        return {id: msgspec.json.decode(value, type=Decision) for id, value in fields.items()}
    except msgspec.DecodeError as error:
        _log.error("The stored list of blocked users is damaged: %s", error)
        raise unavailable("The server cannot read its list of blocked users. Its log has the cause.") from None


def default_file(name: str, folder: Path) -> Path:
    """Return the file for the blocks of the server that has this name in this folder."""
    import click

    digest = hashlib.sha256(os.fsencode(f"{name} {folder}")).hexdigest()[:32]
    return Path(click.get_app_dir("aifei"), "blocks", f"{digest}.sqlite")


class Blocks(Service):
    """The blocks of a server, in its Redis or else in `file`. They are not encrypted, so a new secret lifts none.

    `on_blocked` is called on each worker with the ids that it has just learned to be blocked. The async methods raise
    `RpcError` while the store is down.
    """

    def __init__(self, cluster: Cluster, file: Path, on_blocked: Callable[[list[str]], Awaitable[None]]) -> None:
        self.blocked: dict[str, Decision] = {}
        self.is_current = False  # The list has been read, and is being read again at intervals.
        self._cluster, self._file, self._on_blocked = cluster, file, on_blocked
        self.before_deciding: Callable[[], Awaitable[None]] | None = None
        self._decisions: dict[str, Decision] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._reading: asyncio.Task[None] | None = None

    @property
    def is_shared(self) -> bool:
        """Whether the store is Redis."""
        return self._cluster.shared

    async def read(self, key: str) -> dict[str, bytes]:
        """Return the fields of a record in the store. Until something is stored, there is no file."""
        return await self.store().read(key) if self.is_shared or os.path.exists(self._file) else {}

    async def read_former_file(self, key: str) -> dict[str, bytes]:
        """Return the fields of a record that the server stored before it had Redis."""
        if not (self.is_shared and os.path.exists(self._file)):
            return {}
        from ..auth.login.sqlite import SqliteRecords

        return await SqliteRecords(self._file).read(key)

    def store(self) -> "Backend | SqliteRecords":
        """Return where the blocks are stored."""
        if self._cluster.shared:
            return self._cluster.backend
        from ..auth.login.sqlite import SqliteRecords

        return SqliteRecords(self._file)

    async def load(self) -> None:
        """Read the list, and keep reading it from now on. Requests that arrive together share one read."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.get_running_loop().create_task(self.refresh(), context=contextvars.Context())
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._reading)
        if not self.is_current:  # The read was one of `refresh_soon`, which keeps a failure to itself.
            raise unavailable("The server cannot read its list of blocked users. Try again shortly.")

    async def refresh(self) -> None:
        """Read the list now. Of two decisions about a user the later counts, and a store that lost it gets it back."""
        if not self.is_current:  # Adding Redis must not lift a block.
            self._decisions = _decoded(await self.read_former_file(_KEY)) | self._decisions
        stored = await self._read()
        newer = {id: it for id, it in stored.items() if id not in self._decisions or it.time > self._decisions[id].time}
        self._decisions |= newer
        self.blocked = {id: it for id, it in self._decisions.items() if it.blocked}
        if not self.is_current:
            self.is_current = True
            self._read_later()
        if ids := [id for id, it in newer.items() if it.blocked]:
            await asyncio.shield(self._on_blocked(ids))  # Nothing would do it again for a caller who has left.
        if lost := {id: it for id, it in self._decisions.items() if id not in stored or stored[id].time < it.time}:
            await self._write(lost)

    async def decide(self, user: str, *, blocked: bool, by: str | None) -> None:
        """Store a decision. It holds on a worker from its next `refresh`."""
        if self.before_deciding:
            await self.before_deciding()
        time = datetime.datetime.now(datetime.UTC)
        for earlier in filter(None, (self._decisions.get(user), (await self._read()).get(user))):
            time = max(time, earlier.time + datetime.timedelta(microseconds=1))  # Another clock may be ahead of ours.
        await self._write({user: Decision(blocked, time, by)})

    async def _read(self) -> dict[str, Decision]:
        return _decoded(await self.read(_KEY))

    async def _write(self, decisions: dict[str, Decision]) -> None:
        await self.store().write(_KEY, {id: msgspec.json.encode(it) for id, it in decisions.items()}, FOREVER)

    def _read_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL, self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        self._read_later()
        self.refresh_soon()

    def refresh_soon(self) -> None:
        """Start to read the list, unless that is under way."""

        async def read() -> None:
            with contextlib.suppress(RpcError):  # The store has logged why, and the copy stays in force.
                await self.refresh()

        if self._reading is None or self._reading.done():
            self._reading = spawn(read(), contextvars.Context())

    def leave(self, loop: Loop) -> None:
        """Stop reading on that loop. The next request starts it again."""
        for pending in (self._timer, self._reading):
            if pending:
                call_on(loop, pending.cancel)
        self._timer, self._reading, self.is_current = None, None, False

    async def close(self) -> None:
        """Stop reading."""
        self.leave(asyncio.get_running_loop())
