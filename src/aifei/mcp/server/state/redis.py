"""The backend on Redis. Keys and channels are `aifei:<format version>:<server name>:…`, and every key expires."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

try:
    from redis import ReadOnlyError, RedisError
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
except ImportError:
    raise ImportError('Server(redis=...) needs the redis extra: in a clone, run pip install ".[redis]"') from None

from ....concurrency import spawn
from ..limits import unavailable
from .backend import FIELD_SIZE
from .sentinel import SentinelPool

_log = logging.getLogger("aifei.mcp")

FORMAT_VERSION = 1
_TIMEOUT = 3.0
# Redis drops a subscriber that has a few megabytes waiting, so a larger message goes into a key and its name is sent.
_LARGE = 64 * 1024
_STORED = b"message:"
# Redis runs a script in one step. The first argument of each is the record's life in milliseconds.
_INCREMENT = """
local count = redis.call('HINCRBY', KEYS[1], 'count', ARGV[2])
if redis.call('PTTL', KEYS[1]) < 0 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return count
"""
_CREATE = """
if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
return redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""
_WRITE_UNLESS = """
if redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
return redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""
_WRITE_WITHIN = f"""
local most, name, value = tonumber(ARGV[2]), ARGV[3], ARGV[4]
local before = tonumber(redis.call('HGET', KEYS[1], 'size') or 0)
local size = before + (value and #name + #value + {FIELD_SIZE} or 0)
if redis.call('HEXISTS', KEYS[1], name) == 1 then
    size = size - #name - redis.call('HSTRLEN', KEYS[1], name) - {FIELD_SIZE}
end
if size > math.max(most, before) then return false end
if value then redis.call('HSET', KEYS[1], name, value) else redis.call('HDEL', KEYS[1], name) end
redis.call('HSET', KEYS[1], 'size', size)
redis.call('PEXPIRE', KEYS[1], size > 0 and ARGV[1] or 0)
return size
"""


def _cancellations() -> int:
    return task.cancelling() if (task := asyncio.current_task()) else 0


def _raise_if_cancelled(before: int) -> None:
    """Raise a cancellation that redis-py has lost, as it does when an answer or a failure comes at the same moment."""
    if _cancellations() > before:
        raise asyncio.CancelledError


class RedisBackend:
    """The `Backend` of a server whose workers share the Redis at `url`."""

    def __init__(self, url: str, name: str) -> None:
        if "://" not in url:
            raise ValueError("redis is a URL, such as redis://127.0.0.1:6379/0.")
        self._url, self._quiet_until = url, 0.0
        self._client: tuple[asyncio.AbstractEventLoop, Any] | None = None
        self._prefix = f"aifei:{FORMAT_VERSION}:{quote(name, safe='')}:"
        # All databases of one Redis share their channels, so a channel's name includes the database.
        self._channels = f"{self._prefix}{self._new_pool().connection_kwargs.get('db', 0)}:"

    def _new_pool(self) -> BlockingConnectionPool:
        # There are no retries, because a message that is published twice could run a tool twice.
        options: dict[str, Any] = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
        options |= {"max_connections": 32, "timeout": _TIMEOUT, "retry": Retry(NoBackoff(), 0)}
        if self._url.startswith(("redis+sentinel://", "rediss+sentinel://")):
            return SentinelPool(self._url, **options)
        return BlockingConnectionPool.from_url(self._url, **options)

    @property
    def _redis(self) -> Any:
        """The client. Its connections cannot move, so a server that has moved to another loop gets a new one."""
        loop = asyncio.get_running_loop()
        if self._client is None or self._client[0] is not loop:
            self._client = loop, Redis(connection_pool=self._new_pool())
        return self._client[1]

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        client, cancellations = self._redis, _cancellations()
        try:
            yield
            _raise_if_cancelled(cancellations)
        except (RedisError, OSError) as error:  # Its text names hosts, which a client must not learn.
            _raise_if_cancelled(cancellations)
            if (isinstance(error, ReadOnlyError) or "READONLY" in str(error)) and client is self._redis:
                # After a failover the old primary lives on as a replica. Only new connections reach the new one.
                self._client = None
                spawn(client.connection_pool.aclose())
            reason = f"The server cannot use its Redis ({type(error).__name__}). Try again shortly."
            # In an outage every call fails, so one line stands for many.
            if (now := time.monotonic()) > self._quiet_until:
                self._quiet_until = now + 60
                _log.warning("%s %s", reason, error)
            raise unavailable(reason) from error

    async def read(self, key: str) -> dict[str, bytes]:
        """Return a record's fields, or {} if there is no such record."""
        with self._reachable():
            fields = await self._redis.hgetall(self._prefix + key)
        return {name.decode(): value for name, value in fields.items()}

    async def write(self, key: str, fields: Mapping[str, bytes | None], ttl: float) -> None:
        """Set fields, remove those given as None, and restart the record's life."""
        key, steps = self._prefix + key, self._redis.pipeline()
        for name, value in fields.items():
            steps = steps.hdel(key, name) if value is None else steps.hset(key, name, value)
        with self._reachable():
            await steps.pexpire(key, int(ttl * 1000)).execute()

    async def renew(self, key: str, ttl: float) -> bool:
        """Restart a record's life. Return False if it has gone."""
        with self._reachable():
            return bool(await self._redis.pexpire(self._prefix + key, int(ttl * 1000)))

    async def delete(self, key: str) -> None:
        """Remove a record."""
        with self._reachable():
            await self._redis.delete(self._prefix + key)

    async def increment(self, key: str, amount: int, ttl: float) -> int:
        """Add to a counter in one step, and return the sum. A counter starts at 0, and lives `ttl` from then."""
        return int(await self._evaluate(_INCREMENT, [key], ttl, amount))

    async def create(self, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Write a record of one field or more, unless it exists. Of several who try at once, one gets True."""
        return bool(await self._evaluate(_CREATE, [key], ttl, *itertools.chain(*fields.items())))

    async def _evaluate(self, script: str, keys: list[str], ttl: float, *arguments: object) -> Any:
        keys = [self._prefix + key for key in keys]
        with self._reachable():
            return await self._redis.eval(script, len(keys), *keys, math.ceil(ttl * 1000), *arguments)

    async def write_unless(self, other: str, key: str, fields: Mapping[str, bytes], ttl: float) -> bool:
        """Do as `write` does, in one step with a check that the record `other` is absent. Return whether it was."""
        return bool(await self._evaluate(_WRITE_UNLESS, [key, other], ttl, *itertools.chain(*fields.items())))

    async def read_field(self, key: str, name: str) -> bytes | None:
        """Return one field of a record, or None."""
        with self._reachable():
            value: bytes | None = await self._redis.hget(self._prefix + key, name)
        return value

    async def write_within(self, key: str, name: str, value: bytes | None, most: int, ttl: float) -> int | None:
        """Set or remove one field, and return the record's size. Return None instead of letting it grow past `most`.

        Each field counts as its name, its value and `FIELD_SIZE`. The record keeps the sum in its field "size".
        """
        size: int | None = await self._evaluate(
            _WRITE_WITHIN, [key], ttl, most, name, *([] if value is None else [value])
        )
        return size

    async def publish(self, channel: str, data: bytes) -> int:
        """Send a message, and return the number of subscribers."""
        with self._reachable():
            message = await self._store(data) if len(data) > _LARGE else data
            return int(await self._redis.publish(self._channels + channel, message))

    async def hand_over(self, worker: str, data: bytes) -> None:
        """Send a large message to one worker, and return when it has left Redis."""
        with self._reachable():
            key = self._prefix + (name := await self._store(data)).decode()
            if not await self._redis.publish(self._channels + worker, name):
                await self._redis.delete(key)
            while await self._redis.exists(key):  # Its reader deletes it, or else it expires.
                await asyncio.sleep(0.005)

    async def _store(self, data: bytes) -> bytes:
        name = _STORED + os.urandom(16).hex().encode()
        await self._redis.set(self._prefix + name.decode(), data, ex=int(3 * _TIMEOUT))
        return name

    async def subscribe(
        self, channels: Sequence[str], ready: Callable[[], None], hear: Callable[[bytes], None]
    ) -> None:
        """Call `ready`, then `hear` for each message, until the connection is lost."""
        with self._reachable():
            async with (client := self._redis).pubsub() as listener:
                await listener.subscribe(*(self._channels + channel for channel in channels))
                pinged = False
                while (message := await listener.get_message(timeout=_TIMEOUT)) or not pinged:
                    _raise_if_cancelled(0)
                    if client is not self._redis:  # There was a failover, and this connection leads to a replica.
                        raise ConnectionError
                    pinged = not message
                    if not message:
                        await listener.ping()  # Only this finds a connection that died in silence.
                    elif message["type"] == "message":
                        hear(await self._fetch(message["data"], is_for_all=message["channel"].endswith(b":all")))
                    elif message["type"] == "subscribe" and message["data"] == len(channels):
                        ready()
                raise TimeoutError

    async def _fetch(self, data: bytes, *, is_for_all: bool) -> bytes:
        if not data.startswith(_STORED):
            return data
        if stored := await self._redis.get(key := self._prefix + data.decode()):
            if not is_for_all:  # Nobody else reads it, and a run of large results would fill Redis before they expire.
                await self._redis.delete(key)
            return bytes(stored)
        raise TimeoutError  # It has expired, which is a missed message like any other.

    async def close(self) -> None:
        """Release the connections. The backend can be used again afterwards."""
        client, self._client = self._client, None
        if client and client[0] is asyncio.get_running_loop():
            await client[1].connection_pool.aclose()
