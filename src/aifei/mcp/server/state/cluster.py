"""Messages between the workers of one server: to all of them, or to one that replies."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec

from ....concurrency import backoff, call_on, current_user, settle, spawn
from ...protocol.errors import INTERNAL_ERROR, RpcError
from ..core.lifecycle import Service
from ..core.session import Emit
from ..core.spool import Disk, SpoolFull
from ..limits import Limits, unavailable
from .backend import Backend, MemoryBackend
from .handover import Handover

_log = logging.getLogger("aifei.mcp")
_BEAT = 2.0  # Seconds between renewals of a worker's lease. One that misses three counts as dead.
_LEASE = 3 * _BEAT
_LARGE = 256 * 1024


def token() -> str:
    """Return a random id that cannot be guessed."""
    return os.urandom(16).hex()


@contextlib.contextmanager
def _surviving() -> Iterator[None]:
    """Keep a background loop going, whatever fails in one of its steps."""
    try:
        yield
    except RpcError:
        pass  # The backend is out of reach, which it has reported.
    except Exception:
        _log.exception("A step of the work between workers failed")


class Cluster(Service):
    """This worker's place among the workers of a server.

    `topics` has a handler for each kind of message. `shared` says whether there is a Redis, and `joined` whether this
    worker hears the others now. A worker shows that it is alive by renewing its lease, which is a record that expires.
    """

    def __init__(self, limits: Limits, disk: Disk) -> None:
        self.use(None, "")
        self.topics: dict[str, Callable[[Any, Emit], Awaitable[Any]]] = {}
        self.on_lost: list[Callable[[], None]] = []  # Called when messages may have been missed.
        self.on_joining: list[Callable[[], Awaitable[None]]] = []  # Called to refill a store that may be empty.
        self.on_joined: list[Callable[[], object]] = []  # Called once messages arrive, or arrive again.
        self.on_new_term: list[Callable[[], None]] = []  # Called when `term` has risen.
        self.term = 0  # Counts the leases. It rises whenever the others may have counted this worker as dead.
        self._lease_ends = 0.0
        self._joined_at = 0.0
        self._limits, self._handover = limits, Handover(disk)
        self._ids: dict[int, str] = {}
        self._member: asyncio.Task[None] | None = None
        self._attempt: asyncio.Future[RpcError | None] | None = None
        self._wanted = asyncio.Event()
        self._tickets = itertools.count(1)  # A message that wants a reply has a ticket, and any other has 0.
        self._waiting: dict[int, asyncio.Queue[tuple[str, Any]]] = {}
        self._serving: dict[tuple[str, int], asyncio.Task[None]] = {}

    def use(self, redis: str | None, name: str) -> None:
        """Share state through this Redis, or with None keep it in this process."""
        self.shared, self.joined = redis is not None, redis is None
        self.backend: Backend = MemoryBackend()
        if redis is not None:
            from .redis import RedisBackend

            self.backend = RedisBackend(redis, name)

    @property
    def id(self) -> str:
        """This worker's name. A server made before a fork is several workers after it."""
        return self._ids.get(os.getpid()) or self._ids.setdefault(os.getpid(), token()[:12])

    def mint(self) -> str:
        """Return an unguessable id that also tells which worker holds the thing."""
        return f"{self.id}.{token()}"

    def holder(self, minted: str) -> str | None:
        """Return the other worker that made this id, if one did."""
        worker = minted.partition(".")[0]
        return worker if self.shared and worker != self.id and len(worker) == 12 else None

    async def join(self) -> None:
        """Make sure that this worker hears the others. Raises `RpcError` while the backend cannot be reached."""
        if self.joined:
            return
        loop = asyncio.get_running_loop()
        if self._attempt is None or self._attempt.done():
            self._attempt = loop.create_future()
        if self._member is None or self._member.done():
            self._wanted = asyncio.Event()
            self._member = spawn(self._stay_joined(), contextvars.Context())
        self._wanted.set()
        if error := await asyncio.shield(self._attempt):
            raise unavailable(error.message)

    async def _stay_joined(self) -> None:
        failures = 0
        while True:
            lease = None
            try:
                for restore in self.on_joining:
                    await restore()
                await self._renew_lease()
                lease = spawn(self._hold_lease())
                await self.backend.subscribe(["all", self.id], self._ready, self._hear)
            except Exception as error:
                failures = 0 if self.joined else failures + 1
                known = error if isinstance(error, RpcError) else unavailable("This worker cannot hear the others.")
                if known is not error:  # The backend reports its own outages.
                    _log.log(logging.WARNING if failures < 2 else logging.DEBUG, known.message, exc_info=True)
                if self._attempt:
                    settle(self._attempt, known)
            finally:
                if lease:
                    lease.cancel()
                was_joined, self.joined = self.joined, False
                if was_joined:
                    self._tell_of_loss()
            self._wanted.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(backoff(failures, 0.1, _BEAT / 2)):
                    await self._wanted.wait()

    def _tell_of_loss(self) -> None:
        for callback in self.on_lost:
            with _surviving():
                callback()

    def _ready(self) -> None:
        self.joined, self._joined_at = True, time.monotonic()
        if self._attempt:
            settle(self._attempt)
        for callback in self.on_joined:
            callback()

    async def _renew_lease(self) -> None:
        sent = time.monotonic()
        await self.backend.write(f"worker:{self.id}", {"alive": b"1"}, _LEASE)
        has_lapsed = time.monotonic() >= self._lease_ends or not self.joined
        self._lease_ends = max(self._lease_ends, sent + _LEASE - 0.1)  # Our clock may be slower than the store's.
        if has_lapsed:
            self.term += 1
            for callback in self.on_new_term:
                callback()

    async def _hold_lease(self) -> None:
        while True:
            await asyncio.sleep(_BEAT)
            with _surviving():
                await self._renew_lease()

    def leased(self, term: int) -> bool:
        """Tell whether this worker has held its lease without a break since `term` was its term."""
        return not self.shared or (term == self.term and time.monotonic() < self._lease_ends)

    async def alive(self, worker: str) -> bool:
        """Tell whether a worker still holds its lease."""
        await self.join()
        while not await self.backend.read(f"worker:{worker}"):
            if time.monotonic() > self._joined_at + _BEAT:  # Until then, it may be returning from our own outage.
                return False
            await asyncio.sleep(0.1)
        return True

    async def _send(self, channel: str, topic: str, ticket: int, payload: Any) -> int:
        return await self.backend.publish(channel, msgspec.msgpack.encode((topic, self.id, ticket, payload)))

    async def tell(self, topic: str, payload: Any, *, confirm: bool = False) -> list[Any]:
        """Tell the other workers.

        With `confirm`, wait until they have acted, so that the next request sees it anywhere, and return their replies.
        """
        said: list[Any] = []
        if not self.shared:
            return said
        if not confirm:
            await self._send("all", topic, 0, payload)
            return said
        await self.join()
        replies = self._waiting[ticket := next(self._tickets)] = asyncio.Queue()
        try:
            others = await self._send("all", topic, ticket, payload) - 1
            async with asyncio.timeout(_BEAT):
                for _ in range(others):
                    said.append((await replies.get())[1])
        except TimeoutError:
            _log.warning("A worker did not confirm a change in time")
        finally:
            del self._waiting[ticket]
        return said

    def hint(self, worker: str, topic: str, payload: Any) -> None:
        """Tell one worker something that it can do without, and do not wait."""
        spawn(self._send_quietly(worker, topic, 0, payload))

    async def ask(self, worker: str, topic: str, payload: Any, emit: Emit | None = None) -> Any:
        """Return what that worker's handler returns, or None if there is no such worker."""
        await self.join()
        replies = self._waiting[ticket := next(self._tickets)] = asyncio.Queue()
        try:
            if not await self._send(worker, topic, ticket, payload):
                return None
            while True:
                try:
                    async with asyncio.timeout(_BEAT):
                        kind, value = await replies.get()
                except TimeoutError:  # Ask whether it still works: its reply may have been lost with a connection.
                    if not await self._send(worker, "poll", ticket, None) or not await self.alive(worker):
                        raise unavailable("The worker that held this call has gone.") from None
                    continue
                if kind == "reply":
                    return value
                if kind == "lost":
                    raise unavailable("The reply of the worker that held this call was lost.")
                if emit:
                    await emit(value)
        except RpcError as error:  # The request may have arrived, so this must not look like a refusal.
            raise RpcError(INTERNAL_ERROR, error.message) from None
        except asyncio.CancelledError:
            spawn(self._send_quietly(worker, "stop", ticket, None))
            raise
        finally:
            del self._waiting[ticket]

    async def _send_quietly(self, channel: str, topic: str, ticket: int, payload: Any) -> None:
        with contextlib.suppress(RpcError):  # The other side finds out by its own poll.
            await self._send(channel, topic, ticket, payload)

    def _hear(self, data: bytes) -> None:
        with _surviving():
            self._route(*msgspec.msgpack.decode(data))

    def _route(self, topic: str, sender: str, ticket: int, payload: Any) -> None:
        serving = self._serving.get((sender, ticket))
        if topic in ("reply", "emit", "lost"):
            replies = self._waiting.get(ticket)
            if replies and (topic != "emit" or replies.qsize() < self._limits.max_backlog):
                replies.put_nowait((topic, payload))
        elif topic == "stop" and serving:
            serving.cancel()
        elif topic == "poll" and not serving:
            spawn(self._send_quietly(sender, "lost", ticket, None))
        elif topic in self.topics and sender != self.id:
            task = spawn(self._serve(topic, sender, ticket, payload))
            if ticket:
                self._serving[sender, ticket] = task
                task.add_done_callback(lambda _: self._serving.pop((sender, ticket)))

    async def _serve(self, topic: str, sender: str, ticket: int, payload: Any) -> None:
        outcome, reply = "lost", None
        with _surviving():
            reply = await self.topics[topic](payload, lambda data: self._send_quietly(sender, "emit", ticket, data))
            outcome = "reply"
        if not ticket:
            return
        data = msgspec.msgpack.encode((outcome, self.id, ticket, reply))
        try:
            if len(data) > _LARGE:
                sent = self._handover.send(current_user.get(), data, functools.partial(self.backend.hand_over, sender))
                del data, reply
                await sent
            else:
                await self.backend.publish(sender, data)
        except SpoolFull:
            await self._send_quietly(sender, "lost", ticket, None)
        except RpcError:
            pass  # The other side finds out by its own poll.

    def busy(self) -> bool:
        """Tell whether a large reply has yet to reach the worker that asked for it."""
        return bool(self._handover.unfinished)

    def leave(self, loop: asyncio.AbstractEventLoop) -> None:
        """Stop hearing the others on that loop. The next use joins them again."""
        if self._member:
            call_on(loop, self._member.cancel)
        self._member, self._attempt, self.joined = None, None, not self.shared

    async def close(self) -> None:
        """Finish what other workers have asked for, and leave."""
        if self._serving:
            await asyncio.wait(self._serving.values(), timeout=1)
        if self._member and not self._member.done():
            self._member.cancel()
            await asyncio.wait([self._member])
            with contextlib.suppress(RpcError):
                await self.backend.delete(f"worker:{self.id}")
        await self.backend.close()
