"""The unit of work: a request that never changes, and the state of the call that it belongs to."""

import asyncio
import contextlib
import enum
import os
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import Raw, Struct, field, structs

from ....concurrency import Account, Threads
from ...protocol import messages
from ...protocol.errors import RpcError
from ...protocol.versions import LATEST_VERSION
from .identity import Request, User
from .params import NO_META, Meta, Params
from .session import Channel, Session

if TYPE_CHECKING:
    from ....functions.names import NameFilter
    from ....redaction import Blanker

Result = dict[str, Any]
"""The result of a request, in its wire form. Values may be wire types or encoded JSON."""

GATEWAY_SCOPE = "aifei:gateway"
"""The scope of a gateway whose users each get the whole rate."""

_LONGEST_CALLER_KEY = 64


class Deadline(Protocol):
    """The time that a call has left under a `timeout`. It stands still while the call waits for an answer."""

    def pause(self) -> None:
        """Take note that a question has been asked."""

    def resume(self) -> None:
        """Take note that a question is no longer open."""


class Permit(Deadline, Protocol):
    """A call's permit under a `max_concurrency`, which others may use while the call waits for an answer."""

    async def acquire_again(self, *, at_once: bool) -> None:
        """Get the permit back, unless another question is still open. With `at_once`, even if that passes the limit."""

    def give_way(self, answer: asyncio.Future[Any]) -> None:
        """Fail the wait for this answer as soon as a call that may be another person's waits under this limit."""


class DetachedCall(Protocol):
    """A call that runs in a task of its own, so that it can outlive its request. `calls.call.Call` is one."""

    exchange: "Exchange"  # The request of the latest round.
    first_params: Any  # The parameters as they came, before any middleware.
    cancelled: bool
    replay: bool
    as_task: Result | None  # Once it is a task, the result that tells the client so.

    def report(self, progress: dict[str, Any]) -> None:
        """Keep the latest progress report."""

    async def ask(self, method: str, params: dict[str, Any], key: str | None, answer: asyncio.Future[Any]) -> Any:
        """Add a question, and wait until a later request settles `answer`."""

    async def begin(self) -> None:
        """Become a task, if the call is to be one from its start."""

    async def become_task(self) -> bool:
        """Turn the call into a task, if it can be one. Return whether it is one now."""


class Use(Protocol):
    """The run of one entry in a call, which lasts only while its user has the right. `rights.Rights` makes these."""

    async def confirm(self) -> None:
        """Judge that right again. Raises `RpcError` if it has ended, or cannot be judged now."""


class Named(Protocol):
    """An entry of the catalog, as the audit log and the metrics know it."""

    name: str
    upstream: str | None

    @property
    def source_key(self) -> str:
        """What tells its source from the others, also after a reload."""

    @property
    def is_personal(self) -> bool:
        """Whether it comes from one user's own lists."""


class Mode(enum.Enum):
    """How a call runs. `calls.entrance` decides this, once for each request."""

    INLINE = "inline"  # In the task of its request, and it ends with that request.
    DETACHED = "detached"  # In a task of its own, so that it can wait for an answer or become a task.
    RESUMED = "resumed"  # The request brings answers for a call that is parked on this worker.
    FORWARDED = "forwarded"  # The request brings answers for a call that is parked on another worker.


class Origin(NamedTuple):
    """A tool that a result came from: its listed name, the key of its source, and `Exchange.source` of its call."""

    tool: str
    key: str
    source: str | None
    mounts: tuple[str, ...] = ()  # The keys of the mounted servers that its caller ran in, outermost first.


class Record(Struct, eq=False):
    """What one server has made of a request, for its own audit log and reply. A nested request has its own."""

    entry: Named | None = None  # The entry that the request names.
    ran: bool = False  # A handler has started. From here on, no error may tell the client that a retry is safe.
    outcome: str | None = None  # Set by a policy that ends the call.
    reason: str | None = None  # Why the call did not succeed, set by the part that knows.
    notes: dict[str, Any] | None = None  # What policies have added to its audit line.
    changed_params: Params | None = None  # Set by middleware that has passed on other parameters.
    cache_hints: Result | None = None  # How long a client may keep the result.
    for_script: bool = False  # The result goes to a script, and only what that returns reaches the client.
    used: frozenset[Origin] = frozenset()  # The tools that its script or agent has run. Its result has their data.
    incomplete: bool = False  # A listing lacks the part of a source that is down or slow.

    def note(self, **notes: Any) -> None:
        """Add to the `notes` of the call's audit line. The values have to fit into JSON."""
        self.notes = (self.notes or {}) | notes


class CallState(Struct, eq=False, weakref=True):
    """One request of a client, from its arrival to its reply. The requests that are nested in it share this."""

    id: Any
    method: str
    channel: Channel
    user: User | None = None
    request: Request | None = None
    task: asyncio.Task[Any] | None = None  # The task that answers it, until it has.
    record: Record = field(default_factory=Record)  # That of the server which the client has reached.
    version: str = ""  # The revision in which to reply, as soon as admission knows it.
    stateless: bool = False
    mode: Mode = Mode.INLINE
    call: DetachedCall | None = None
    asked: bool = False  # The client has been asked a question.
    cancelled: bool = False
    error: RpcError | None = None
    uses: dict[Use, None] = {}  # The entries that it is running, with those of nested requests.
    muted: bool = False  # Its token has expired, so it gets no more logs and questions.
    _call_id: str | None = None

    @property
    def call_id(self) -> str:
        """The id by which an operator finds the call. It is made on first use."""
        if self._call_id is None:
            self._call_id = os.urandom(8).hex()
        return self._call_id

    async def confirm_rights(self) -> None:
        """Raise `RpcError` unless its user may still use each entry that it is running."""
        for use in list(self.uses):
            await use.confirm()

    @property
    def owner(self) -> str | None:
        """The id of the user, or None for all callers who have none."""
        return self.user.id if self.user else None

    def cancel(self, error: RpcError | None = None) -> None:
        """Stop the handler. The client gets `error`, or no reply at all."""
        if not self.cancelled:
            self.cancelled, self.error = True, error
            if self.task:
                self.task.cancel()


class Inherited(Struct, frozen=True):
    """The settings of the servers that a mounted server is inside. They hold where it has none of its own."""

    show_errors: tuple[type[BaseException], ...] = ()
    ignores_unknown_arguments: bool = False
    lifespan: Any = None
    approvals: Callable[[], Any] | None = None  # Gives those of the outermost server, whose pages people reach.
    fixed_names: frozenset[str] = frozenset()  # The arguments that those servers have set, which may be secrets.


class Exchange(Struct, frozen=True, eq=False):
    """One request on its way through the pipeline. A stage that changes it passes on the copy that `replace` gives."""

    state: CallState
    record: Record
    method: str
    raw: Raw  # The parameters, still encoded.
    params: Any  # They are of the type that the method declares.
    meta: Meta
    version: str
    stateless: bool
    session: Session | None  # None in the stateless era, even if the channel has one.
    request: Request | None
    user: User | None
    mirrored: bool = False  # Its HTTP headers have to repeat parts of its parameters.
    source: str | None = None  # The one mount or API that the caller has asked for, under that one's own names.
    selection: "NameFilter | None" = None  # The tools that `?tools=` in the URL narrows the catalog to.
    nested: bool = False  # It is a part of another exchange, such as a gateway's call of a mounted server.
    through_search: bool = False  # A model has named the tool to `call_tool`, so no host has seen its name.
    only_reads: bool = False  # It has come through `call_read_only_tool`.
    variables: Mapping[str, Any] = MappingProxyType({})  # The values in the URI of a resource template.
    inherited: Inherited = Inherited()
    threads: Threads | None = None  # The pool for its plain functions, if a `max_concurrency` has one.
    blankers: tuple["Blanker", ...] = ()  # The patterns of `redact`, for its logs, reports and questions.
    deadlines: tuple[Deadline, ...] = ()
    permits: tuple[Permit, ...] = ()  # In the order in which it took them.
    keeps_permits: bool = False  # It holds the only thread, so nobody else could use them during a question.
    on_progress: Callable[[dict[str, Any]], None] | None = None  # Gets its reports in place of the client.

    @classmethod
    def on_behalf_of(cls, state: CallState, source: str | None = None) -> "Exchange":
        """Make a request with no parameters, in which the server acts for a client with that client's rights."""
        session = state.channel.session
        session = session if session and session.version else None
        version = session.version if session else LATEST_VERSION
        request = state.method, messages.EMPTY, Params(), NO_META, version, session is None, session
        return cls(state, state.record, *request, state.request, state.user, source=source)

    @property
    def id(self) -> Any:
        """The id of the client's request."""
        return self.state.id

    @property
    def channel(self) -> Channel:
        """The way back to the client."""
        return self.state.channel

    @property
    def live(self) -> "Exchange":
        """The request that the client is waiting on. After a question, that is a later one than this."""
        call = self.state.call
        return call.exchange if call else self

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The running loop. Asking the task for it saves a system call."""
        task = self.state.task
        return task.get_loop() if task else asyncio.get_running_loop()

    @property
    def owner(self) -> str | None:
        """The id of the user, or None for all callers who have none."""
        return self.user.id if self.user else None

    @property
    def account(self) -> Account:
        """Whose share of each limit it uses. A gateway names its own user, who gets a part of the gateway's."""
        owner, caller = self.user.id if self.user else None, self.meta.caller
        return owner if caller is None else (owner, (self.meta.account or caller)[:_LONGEST_CALLER_KEY])

    @property
    def is_from_trusted_gateway(self) -> bool:
        """Whether its sender may say who its own users are. One with no user and no HTTP request has started us."""
        return GATEWAY_SCOPE in self.user.scopes if self.user else self.request is None

    @property
    def capabilities(self) -> dict[str, Any]:
        """What the client has declared, in its session or in this request."""
        return (self.session or self.meta).capabilities or {}

    @contextlib.contextmanager
    def waiting_for_answer(self) -> Iterator[None]:
        """Mark a wait for the client's answer. It counts against no timeout, and others may use the permits."""
        held = self.deadlines if self.keeps_permits else (*self.deadlines, *self.permits)
        for limit in held:
            limit.pause()
        try:
            yield
        finally:
            for limit in held:
                limit.resume()


replace = structs.replace
"""Returns a copy of an exchange with other values in some fields. It has the same `state` and `record`."""
