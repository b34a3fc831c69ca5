"""Where large messages wait while there is no memory for them: in temporary files that have no name.

A result that exists cannot be slowed as an HTTP body can, and pausing a shared stream would stop its other users.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Protocol

from ....concurrency import Account, Shares

_log = logging.getLogger("aifei.mcp")
_FILE_SIZE = 64 * 1024 * 1024  # A file is freed as a whole, so one that has reached this size gets no more messages.
_RECHECK = 0.05  # Nobody tells us when a client has read its replies.

Confirm = Callable[[], Awaitable[None]]
"""Raises if a message that has waited may no longer be sent."""

DROPPED = "The call ran, but its result was dropped: there is no room for it in memory or on disk (Limits.max_spooled)."


class SpoolFull(Exception):
    """A message could not be kept on disk."""


class Disk(Protocol):
    """How many bytes may wait on disk, and what each account has there."""

    total: int
    shares: Shares


class _File:
    """One temporary file, and the messages that still wait in it."""

    def __init__(self) -> None:
        import tempfile

        # It has no buffer, which would keep what a full disk has refused, and then fail each read too.
        self.file = tempfile.TemporaryFile(buffering=0, prefix="aifei-")  # noqa: SIM115
        self.size = 0
        self.waiting: set[Hashable] = set()


class _Line:
    """The messages of one account, which are read back in turn. New ones go into the last file."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.files: list[_File] = []


class Spool:
    """Keeps messages on disk until `has_room` lets each one back. `disk` bounds all spools of a server together."""

    def __init__(self, disk: Disk, has_room: Callable[[Account], bool] = lambda account: True) -> None:
        self._disk, self._shares, self._has_room = disk, disk.shares, has_room
        self._lines: dict[Account, _Line] = {}

    def is_needed(self, account: Account) -> bool:
        """Tell whether a message of this account has to wait, for room or behind others that do."""
        return account in self._lines or not self._has_room(account)

    def put(self, account: Account, data: bytes | bytearray) -> "Spooled":
        """Write a message to disk. Raises `SpoolFull`.

        This blocks the loop, since the handlers that would run meanwhile could each make another such message.
        """
        if not self._shares.fits(self._disk.total, account, len(data)):
            raise SpoolFull
        line = self._lines.get(account) or _Line()
        try:
            if not line.files or line.files[-1].size >= _FILE_SIZE:
                line.files.append(_File())
        except OSError as error:
            raise _failed(error) from None
        self._lines[account], file = line, line.files[-1]
        file.waiting.add(spooled := Spooled(self, account, line, file, file.size, len(data)))
        file.size += len(data)
        self._shares.add(account, len(data))
        try:
            file.file.seek(file.size - len(data))
            rest = memoryview(data)
            while rest:
                rest = rest[file.file.write(rest) :]
        except OSError as error:
            spooled.discard()
            raise _failed(error) from None
        return spooled

    async def wait_for_room(self, account: Account) -> None:
        """Return when the next message of an account may come back."""
        await asyncio.sleep(0)  # The one before it is passed on, and counted, first.
        while not self._has_room(account):
            await asyncio.sleep(_RECHECK)

    def free(self, account: Account, file: _File) -> None:
        """Delete a file in which nothing waits any more."""
        file.file.close()
        self._shares.add(account, -file.size)
        self._lines[account].files.remove(file)
        if not self._lines[account].files:
            del self._lines[account]


def _failed(error: OSError) -> SpoolFull:
    _log.warning("A large message could not be kept in a temporary file: %s", error)
    return SpoolFull()


class Spooled:
    """A message on disk. Its holder has to read it or discard it."""

    def __init__(self, spool: Spool, account: Account, line: _Line, file: _File, start: int, size: int) -> None:
        self._spool, self._account, self._line = spool, account, line
        self._file, self._start, self._size = file, start, size

    async def read(self, confirm: Confirm | None = None) -> bytes:
        """Wait for room, and take the message off the disk."""
        try:
            async with self._line.turn:
                await self._spool.wait_for_room(self._account)
                if confirm:
                    await confirm()
                    await self._spool.wait_for_room(self._account)  # Others may have taken it meanwhile.
                self._file.file.seek(self._start)
                return self._file.file.read(self._size)
        finally:
            self.discard()

    def discard(self) -> None:
        """Forget the message. A second call does nothing."""
        if self in self._file.waiting:
            self._file.waiting.remove(self)
            if not self._file.waiting:
                self._spool.free(self._account, self._file)
