"""Encrypted values: those that a client or a browser holds for us, and those that we store."""

import asyncio
import copy
import functools
import hashlib
import hmac
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from .....concurrency import spawn
from ....protocol.errors import RpcError
from ...core.lifecycle import Service
from ...limits import unavailable
from .sqlite import SqliteRecords

T = TypeVar("T")

FORMAT_VERSION = 1
_HEADER = {"alg": "dir", "enc": "A256GCM"}
_LONGEST_TICKET = 8192
_LOCK_TTL = 60
_LOCK_WORK = 45  # Work under a lock ends before the lock can lapse.
# A wait for a lock ends before a client gives up. Otherwise its token would be rotated with nobody to hear of it.
_LOCK_WAIT = 15
_REDIS = ("redis://", "rediss://", "redis+sentinel://", "rediss+sentinel://", "unix://")


class Records(Protocol):
    """The part of `Backend` that logins need."""

    async def read(self, key: str) -> dict[str, bytes]:
        """Return a record's fields, or {} if there is no such record."""

    async def write(self, key: str, fields: Mapping[str, bytes | None], ttl: float) -> None:
        """Set fields, remove those given as None, and restart the record's life."""

    async def renew(self, key: str, ttl: float) -> bool:
        """Restart a record's life. Return False if it has gone."""

    async def delete(self, key: str) -> None:
        """Remove a record."""

    async def create(self, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Write a record unless it exists. Of several who try at once, one gets True."""

    async def increment(self, key: str, amount: int, ttl: float) -> int:
        """Add to a counter in one step, and return the sum."""

    async def close(self) -> None:
        """Release the connections. They are opened again when needed."""


class Vault(Service):
    """The secrets of the server at `base_url`, under keys that follow from `secret`.

    Every purpose and every record has a key of its own, so no value can stand in for another, nor be moved to
    another server. `store` is a file's path or a Redis URL. By default it is the server's Redis, if it has one, and
    otherwise a file in the user's configuration folder. The async methods raise `RpcError` while the store is down.
    Raises ValueError if `store` is any other URL.
    """

    def __init__(self, base_url: str, secret: str | bytes, store: str | os.PathLike[str] | None) -> None:
        if isinstance(store, str) and "://" in store and not store.startswith(_REDIS):
            raise ValueError(f"`store` is a file's path or a Redis URL, and not {store.partition('://')[0]}://.")
        material = secret.encode() if isinstance(secret, str) else secret
        self._key = hmac.digest(material, f"aifei login {FORMAT_VERSION} {base_url}".encode(), "sha256")
        self.place, self._store = base_url, store
        self._records: Records | None = None
        self._server_redis: str | None = None

    def use_redis(self, url: str | None) -> None:
        """Keep records in the server's Redis, unless a store was named."""
        if self._store is None and url != self._server_redis:
            self._server_redis, self._records = url, None

    @property
    def records(self) -> Records:
        """The store. It is chosen on first use, when the server has said whether it has a Redis."""
        if self._records is None:
            store = self._store or self._server_redis
            if isinstance(store, str) and store.startswith(_REDIS):
                from ...state.redis import RedisBackend

                self._records = RedisBackend(store, self.place)
            else:
                path = Path(store) if store else self._default_file()
                self._records = SqliteRecords(path.expanduser().absolute())
        return self._records

    def _default_file(self) -> Path:
        import click

        name = hashlib.sha256(self.place.encode()).hexdigest()[:32]
        return Path(click.get_app_dir("aifei"), "logins", f"{name}.sqlite")

    @functools.cached_property
    def before_redis(self) -> "Vault | None":
        """This vault on the file that it had before the server had Redis, if there is such a file."""
        if self._store or not self._server_redis or not self._default_file().exists():
            return None
        former = copy.copy(self)
        former.use_redis(None)
        return former

    async def close(self) -> None:
        """Release the store's connections."""
        if self._records:
            await self._records.close()

    def is_same_as(self, other: "Vault") -> bool:
        """Tell whether another vault has the same secret, place and store."""
        is_same_store = (self._store or self._server_redis) == (other._store or other._server_redis)
        return is_same_store and hmac.compare_digest(self._key, other._key)

    def derive(self, purpose: str, text: str = "") -> str:
        """Return a secret that follows from a text, and so need not be stored."""
        return hmac.digest(self._key, f"{purpose}\0{text}".encode(errors="replace"), "sha256").hex()

    def seal(self, purpose: str, value: Any, ttl: float) -> str:
        """Return text that only `unseal` can read, for this purpose and for `ttl` seconds."""
        from joserfc import jwe

        return jwe.encrypt_compact(
            dict(_HEADER), msgspec.json.encode([time.time() + ttl, value]), self._cipher(purpose)
        )

    def unseal(self, purpose: str, text: str, kind: type[T]) -> T | None:
        """Return what was sealed, or None if the text is anything else, or has expired."""
        opened = self._open(purpose, text, kind) if len(text) <= _LONGEST_TICKET else None
        return opened[1] if opened and time.time() < opened[0] else None

    def _open(self, purpose: str, text: str | bytes, kind: type[T]) -> tuple[float, T] | None:
        from joserfc import errors, jwe

        try:
            plain = jwe.decrypt_compact(text, self._cipher(purpose), list(_HEADER.values())).plaintext
            expires, value = msgspec.json.decode(plain or b"", type=tuple[float, msgspec.Raw])
            return expires, msgspec.json.decode(value, type=kind)
        except (
            errors.JoseError,
            msgspec.DecodeError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RecursionError,
        ):
            return None

    def _cipher(self, purpose: str) -> Any:
        from joserfc import jwk

        return jwk.OctKey.import_key(bytes.fromhex(self.derive("seal", purpose)))

    def _name(self, key: tuple[str, ...]) -> str:
        """Name a record by its kind and a hash, so that the store shows nobody's name."""
        return f"login:{FORMAT_VERSION}:{key[0]}:{self.derive('name', msgspec.json.encode(key).decode())[:32]}"

    async def get(self, key: tuple[str, ...], kind: type[T]) -> T | None:
        """Return a stored value, or None. The first part of `key` says what kind of record it is."""
        name = self._name(key)
        stored = (await self.records.read(name)).get("value")
        opened = self._open(name, stored, kind) if stored else None
        return opened[1] if opened else None  # The store decides when a record expires, because it can be renewed.

    async def put(self, key: tuple[str, ...], value: Any, ttl: float) -> None:
        """Store a value for `ttl` seconds."""
        name = self._name(key)
        await self.records.write(name, {"value": self.seal(name, value, ttl).encode()}, ttl)

    async def renew(self, key: tuple[str, ...], ttl: float) -> bool:
        """Restart a value's life. Return False if it has gone."""
        return await self.records.renew(self._name(key), ttl)

    async def delete(self, key: tuple[str, ...]) -> None:
        """Remove a value."""
        await self.records.delete(self._name(key))

    async def count(self, key: tuple[str, ...], ttl: float) -> int:
        """Add one to a counter that lives `ttl` from its first count, and return the sum."""
        return await self.records.increment(self._name(key), 1, ttl)

    @asynccontextmanager
    async def locked(self, key: tuple[str, ...]) -> AsyncIterator[None]:
        """Hold a lock that all workers respect. It lapses if its holder dies."""
        name = self._name(("lock", *key))
        try:
            async with asyncio.timeout(_LOCK_WAIT):
                pause = 0.01
                while not await self._try_lock(name):
                    await asyncio.sleep(pause := min(pause * 1.5, 0.5))
            try:
                async with asyncio.timeout(_LOCK_WORK):
                    yield
            finally:
                await asyncio.shield(self._unlock(name))
        except TimeoutError:
            raise unavailable("A change to this login takes too long. Try again shortly.") from None

    async def _try_lock(self, name: str) -> bool:
        """Take a lock if it is free. The store may still grant it after a cancellation, and it is then given back."""
        attempt = asyncio.ensure_future(self.records.create(name, {"value": b"held"}, _LOCK_TTL))

        async def give_back() -> None:
            with suppress(RpcError):
                if await attempt:
                    await self._unlock(name)

        try:
            return await asyncio.shield(attempt)
        except asyncio.CancelledError:
            spawn(give_back())
            raise

    async def _unlock(self, name: str) -> None:
        with suppress(RpcError):  # It also lapses.
            await self.records.delete(name)

    async def exclusively(self, key: tuple[str, ...], work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Do work under a lock, and finish it even if the caller leaves: it may have used up a refresh token."""

        async def run() -> T:
            async with self.locked(key):
                return await work()

        return await asyncio.shield(run())
