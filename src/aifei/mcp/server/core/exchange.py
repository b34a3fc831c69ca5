"""The unit of work: a request, who sent it, and the way back to them."""

import asyncio
import contextlib
import enum
from collections.abc import Awaitable, Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Protocol

import msgspec
from msgspec import Raw, Struct

from ....concurrency import settle
from ...protocol import messages
from ...protocol.errors import INTERNAL_ERROR, RpcError
from ...protocol.types import Implementation
from .budgets import Claim
from .identity import Request, User
from .params import NO_META, Meta

Result = dict[str, Any]
"""The result of a request, in its wire form. Values may be wire types or encoded JSON."""

Emit = Callable[[bytes], Awaitable[None]]
"""Sends one encoded message to a client."""


class Stream(Protocol):
    """A session's stream of notifications that belong to no request."""

    async def follow(self) -> None:
        """Take note that the session's subscriptions have changed."""

    def push(self, data: bytes) -> bool:
        """Queue an encoded message. Return False if the backlog is full."""

    def stop(self) -> None:
        """End the stream."""


class Session:
    """A handshake-era client: what it said of itself, and its requests and questions that are under way."""

    def __init__(self, id: str | None = None, version: str = "") -> None:
        self.id, self.version = id, version
        self.owner: str | None = None
        self.client_info: Implementation | None = None
        self.capabilities: dict[str, Any] = {}
        self.log_level = "debug"
        self.subscriptions: set[str] = set()
        self.roots_changes = 0
        self.running: dict[messages.RequestId, Exchange] = {}
        self.asked: dict[Any, asyncio.Future[messages.Message]] = {}
        self.listener: Stream | None = None
        self.stored = False  # It has a record in the backend.
        self.renewed = 0.0
        self.claims: dict[str, Claim] = {}  # What it holds of each budget, until it ends on this worker.
        self.on_end: dict[object, Callable[[], None]] = {}  # Called once it has ended on every worker.
        self.trusted = True  # False once changes from other workers may have been missed.

    def notice(self, message: messages.Message) -> bool:
        """Take a client's answer or notification. Return False if it is about a request that does not run here."""
        if message.method is None:
            if answer := self.asked.get(message.id):
                settle(answer, message)
            return answer is not None
        if message.method == "notifications/roots/list_changed":
            self.roots_changes += 1
            return False  # Any worker may have passed this client's roots to an upstream.
        if message.method != "notifications/cancelled":
            return True
        try:
            exchange = self.running.get(msgspec.json.decode(message.params)["requestId"])
        except (*messages.UNREADABLE, LookupError, TypeError):
            return True
        if exchange:
            exchange.cancel()
        return exchange is not None

    def end(self, *, everywhere: bool = True) -> None:
        """Cancel the session's requests, end its stream, and free what it holds."""
        while self.claims:
            self.claims.popitem()[1].release()
        while everywhere and self.on_end:
            self.on_end.popitem()[1]()
        for exchange in list(self.running.values()):
            exchange.cancel(RpcError(INTERNAL_ERROR, "The session has ended."))
        if self.listener:
            self.listener.stop()


class Channel(Protocol):
    """What a transport provides with each request."""

    session: Session | None
    persistent: bool  # Later messages of this client reach this same process.

    @property
    def open(self) -> bool:
        """Whether what is emitted can still reach the client."""

    async def emit(self, data: bytes) -> None:
        """Send the client a message ahead of the reply."""


class Place(Protocol):
    """A call's place under a `max_concurrency`, which others may use while the call waits for an answer."""

    def lend(self) -> None:
        """Free the place, because a question has been asked."""

    def end_loan(self) -> None:
        """Take note that a question is no longer open."""

    async def win_back(self) -> None:
        """Wait until the call has the place again, unless another of its questions is still open."""


class Mode(enum.Enum):
    """How a call runs. `calls.entrance` decides this, once for each request."""

    INLINE = "inline"  # In the task of its request, and it ends with that request.
    DETACHED = "detached"  # In a task of its own, so that it can wait for an answer or become a task.
    RESUMED = "resumed"  # The request brings answers for a call that is parked on this worker.
    FORWARDED = "forwarded"  # The request brings answers for a call that is parked on another worker.
    NESTED = "nested"  # As a part of another exchange, such as a gateway's call of a mounted server.


class Exchange(Struct, eq=False):
    """One request on its way through the pipeline."""

    id: Any
    method: str
    raw: Raw  # The parameters, still encoded.
    channel: Channel
    request: Request | None = None
    user: User | None = None
    task: asyncio.Task[Any] | None = None  # The task that answers it, until it has.
    parent: "Exchange | None" = None  # The exchange that a nested one is a part of.
    # Admission sets these.
    params: Any = None
    meta: Meta = NO_META
    version: str = ""
    stateless: bool = False
    session: Session | None = None  # None in the stateless era, even if the channel has one.
    mirrored: bool = False  # Its HTTP headers have to repeat parts of its parameters.
    # Later stages set these.
    mode: Mode = Mode.INLINE
    call: Any = None  # The `calls.call.Call`, if it runs in a task that can outlive this request.
    entry: Any = None  # The `catalog.entry.Entry` that the request names.
    variables: Mapping[str, Any] = MappingProxyType({})  # The values in the URI of a resource template.
    cache_hints: Result | None = None  # How long a client may keep the result.
    asked: bool = False  # The client has been asked a question.
    ran: bool = False  # A handler has started. From here on, no error may tell the client that a retry is safe.
    on_wait: Callable[[bool], None] | None = None  # Is told when a wait for the client's answer begins and ends.
    places: tuple[Place, ...] = ()  # Those that it lends during such a wait, in the order in which it took them.
    outcome: str | None = None  # Set by a policy that ends the call, for the audit log and the metrics.
    cancelled: bool = False
    error: RpcError | None = None

    @property
    def live(self) -> "Exchange":
        """The request that the client is waiting on. After a question, that is a later one than this."""
        live: Exchange = self.call.exchange if self.call else self.parent or self
        return live

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The running loop. Asking the task for it saves a system call."""
        return self.task.get_loop() if self.task else asyncio.get_running_loop()

    @property
    def owner(self) -> str | None:
        """The id of the user, or None for all callers who have none."""
        return self.user.id if self.user else None

    @property
    def capabilities(self) -> dict[str, Any]:
        """What the client has declared, in its session or in this request."""
        return (self.session or self.meta).capabilities or {}

    def nested(self, method: str, raw: Raw) -> "Exchange":
        """Make a request on behalf of this one. Its reports and questions go to the same client."""
        return msgspec.structs.replace(
            self,
            method=method,
            raw=raw,
            parent=self.live,
            mode=Mode.NESTED,
            entry=None,
            cache_hints=None,
            mirrored=False,
        )

    @contextlib.contextmanager
    def waiting_for_answer(self) -> Iterator[None]:
        """Mark a wait for the client's answer, which does not count against a tool's timeout, and lend `places`."""
        on_wait, places = self.on_wait or (lambda waiting: None), self.places
        on_wait(True)
        for place in places:
            place.lend()
        try:
            yield
        finally:
            for place in places:
                place.end_loan()
            on_wait(False)

    def cancel(self, error: RpcError | None = None) -> None:
        """Stop the handler. The client gets `error`, or no reply at all."""
        if not self.cancelled:
            self.cancelled, self.error = True, error
            if self.task:
                self.task.cancel()
