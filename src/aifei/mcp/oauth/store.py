"""Where logins are kept between runs."""

import asyncio
import hashlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec

from ...storage import write_atomically
from .errors import OAuthError

_POLL = 0.02
_locks: dict[str, threading.Lock] = {}


@asynccontextmanager
async def holding(lock: threading.Lock) -> AsyncIterator[None]:
    """Hold a lock that several event loops may share, without blocking any of them."""
    while not lock.acquire(blocking=False):
        await asyncio.sleep(_POLL)
    try:
        yield
    finally:
        lock.release()


class TokenStore(ABC):
    """Keeps one record for each server's URL. A record is a dict of JSON values, and holds secrets.

    The URL is taken without its query. A record names the issuer and the resource of its tokens. If the server changes
    either, the old tokens and client registration are not offered to the new one.
    """

    @abstractmethod
    async def get(self, url: str) -> dict[str, Any] | None:
        """Return a server's record, or None."""

    @abstractmethod
    async def set(self, url: str, record: dict[str, Any]) -> None:
        """Keep a server's record, in place of any other."""

    @abstractmethod
    async def delete(self, url: str) -> bool:
        """Forget a record, and say whether there was one."""

    def lock(self, url: str) -> AbstractAsyncContextManager[None]:
        """Return the lock that is held while a record changes. A store that processes share needs its own."""
        return holding(_locks.setdefault(url, threading.Lock()))


class MemoryTokenStore(TokenStore):
    """Keeps logins for as long as this object lives."""

    def __init__(self) -> None:
        self._records: dict[str, dict[str, Any]] = {}
        self._locks: dict[str, threading.Lock] = {}

    async def get(self, url: str) -> dict[str, Any] | None:
        """Return a server's record, or None."""
        return self._records.get(url)

    async def set(self, url: str, record: dict[str, Any]) -> None:
        """Keep a server's record, in place of any other."""
        self._records[url] = record

    async def delete(self, url: str) -> bool:
        """Forget a record, and say whether there was one."""
        return self._records.pop(url, None) is not None

    def lock(self, url: str) -> AbstractAsyncContextManager[None]:
        """Return the lock that is held while a record changes."""
        return holding(self._locks.setdefault(url, threading.Lock()))


class FileTokenStore(TokenStore):
    """Keeps each login in a file that only its owner can read, by default in the user's configuration folder.

    A refresh token that works only once is used by only one process, and not while the store cannot be written.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, lock_timeout: float = 60) -> None:
        if folder is None:
            import click

            folder = Path(click.get_app_dir("aifei"), "tokens")
        self.folder, self.lock_timeout = Path(folder).expanduser().absolute(), lock_timeout

    def _path(self, url: str) -> Path:
        return self.folder / f"{hashlib.sha256(url.encode()).hexdigest()[:32]}.json"

    async def get(self, url: str) -> dict[str, Any] | None:
        """Return a server's record, or None. Raises `OAuthError` if its file is damaged."""
        try:
            return msgspec.json.decode(self._path(url).read_bytes(), type=dict[str, Any])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise OAuthError(f"Cannot read the login in {self._path(url)} ({error}). Log in again.") from None

    async def set(self, url: str, record: dict[str, Any]) -> None:
        """Write a server's record, so that a crash leaves the old one or the new one."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(self._path(url), msgspec.json.encode(record))

    async def delete(self, url: str) -> bool:
        """Remove a server's file, and say whether there was one."""
        try:
            self._path(url).unlink()
        except FileNotFoundError:
            return False
        return True

    @asynccontextmanager
    async def lock(self, url: str) -> AsyncIterator[None]:
        """Hold a lock that other processes respect. Raises `OAuthError` after `lock_timeout` seconds."""
        from filelock import AsyncFileLock

        lock = AsyncFileLock(self._path(url).with_suffix(".lock"), mode=0o600, run_in_executor=False)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            async with await lock.acquire(self.lock_timeout, _POLL):
                yield
        except OSError as error:
            raise OAuthError(f"Cannot update the login in {self._path(url)}: {error}") from None
