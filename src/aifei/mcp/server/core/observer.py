"""What a server tells its audit log, its metrics and whoever else watches."""

import asyncio
import contextvars
import datetime
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Raw, Struct

from ....functions import to_json
from .exchange import Exchange, Named, Result
from .identity import User
from .params import read_client_info

AUDIT_VERSION = 2

_NAME_CLAIMS = ("name", "preferred_username", "login", "email")


def display_name(user: User) -> str | None:
    """Return what people know a user by, if their claims say. It is only for showing: nobody may have verified it."""
    for claim in _NAME_CLAIMS:
        if (name := user.claims.get(claim)) and isinstance(name, str):
            return name[:200]
    return None


class AuditLine(Struct, omit_defaults=True, gc=False):
    """One line of the audit log. /admin shows the same lines as its recent calls."""

    v: int
    time: datetime.datetime
    user: str | None
    method: str
    name: str | None  # The tool, prompt or URI that a request names. This is the caller's own text.
    upstream: str | None
    outcome: str
    ms: float
    status: int | None = None
    reason: str | None = None
    lines: int | None = None  # How many were dropped.
    id: str | None = None
    user_name: str | None = None
    client: str | None = None  # The name and the version that the host application gives for itself.
    bytes: int | None = None  # The size of the result, as JSON.
    notes: Raw | None = None
    arguments: Raw | None = None
    result: Raw | None = None


class FinishedCall(Struct, gc=False):
    """A tool call, a read or a prompt that has ended, or any other request that was refused."""

    line: AuditLine
    entry: Named | None
    details: dict[str, Raw | None] | None  # The fields of its line that only the audit log may have.


Watcher = Callable[[Sequence[FinishedCall]], None]
"""Gets the calls that have ended in one turn of the server's loop. It must be quick, and must not raise."""


class AuditLog(Protocol):
    """What an observer uses of `policy.audit.Audit`."""

    has_details: bool

    def details_of(self, exchange: Exchange, result: Result | None) -> dict[str, Raw | None]:
        """Return a call's notes, and its arguments and its result if those are to be logged."""

    def record(self, calls: Sequence[FinishedCall]) -> None:
        """Queue the lines of these calls."""

    def record_event(
        self, event: str, user: User | str | None, name: str | None, outcome: str, notes: dict[str, Any]
    ) -> None:
        """Queue the line of an event that is no request."""


class AuditEvent(Protocol):
    """`Observer.audit`, for the parts that need no more of an observer."""

    def __call__(
        self, event: str, user: User | str | None = None, name: str | None = None, outcome: str = "ok", **notes: Any
    ) -> None:
        """Write the line of an event."""


def audit_nothing(*_: Any, **__: Any) -> None:
    """Be the `AuditEvent` of a part that belongs to no server yet."""


class Observer:
    """Describes each finished call once, and passes the calls of one turn of the loop on together.

    `start` adds the stage that reports calls, as soon as anybody wants them.
    """

    def __init__(self, start: Callable[["Observer"], None]) -> None:
        self._start: Callable[[Observer], None] | None = start
        self._watchers: list[Watcher] = []
        self._log: AuditLog | None = None
        self._finished: list[FinishedCall] = []
        self._now = datetime.datetime.min

    def watch(self, watcher: Watcher) -> None:
        """Have a function called with the calls that end on this worker."""
        self._begin()
        self._watchers.append(watcher)

    def use_log(self, log: AuditLog | None) -> None:
        """Write to this audit log from now on, or to none."""
        self.flush()
        if log:
            self._begin()
        self._log = log

    def _begin(self) -> None:
        start, self._start = self._start, None
        if start:
            start(self)

    def finish(
        self, exchange: Exchange, result: Result | None, outcome: str, reason: str | None, seconds: float
    ) -> None:
        """Take note that a call has ended. Nothing large is kept of it."""
        if not self._finished:
            self._now = datetime.datetime.now(datetime.UTC)
            asyncio.get_running_loop().call_soon(self.flush, context=contextvars.Context())
        record, user, log = exchange.record, exchange.user, self._log
        entry, params = record.entry, record.changed_params or exchange.params
        name = getattr(params, "name", None) or getattr(params, "uri", None)
        line = AuditLine(
            AUDIT_VERSION,
            self._now,
            user.id if user else None,
            exchange.method[:200],
            name and name[:500],
            entry.upstream if entry else None,
            outcome,
            int(seconds * 1e6) / 1000,
            reason=reason,
            id=exchange.state.call_id,
        )
        details = None
        if log:
            line.client, line.bytes = _client_of(exchange), _size_of(result)
            if user and user.claims:
                line.user_name = display_name(user)
            if record.notes or log.has_details:
                details = log.details_of(exchange, result)
        self._finished.append(FinishedCall(line, entry, details))

    def flush(self) -> None:
        """Pass on the calls that have ended."""
        if self._finished:
            calls, self._finished = self._finished, []
            if self._log:
                self._log.record(calls)
            for watcher in self._watchers:
                watcher(calls)

    def audit(
        self, event: str, user: User | str | None = None, name: str | None = None, outcome: str = "ok", **notes: Any
    ) -> None:
        """Write an audit line for an event that is no call, if there is an audit log. Any thread may call this.

        `user` has caused it, and `name` is what it concerns. `reason` says why it failed.
        The values of `notes` have to fit into JSON.
        """
        if log := self._log:
            log.record_event(event, user, name, outcome, notes)


def _client_of(exchange: Exchange) -> str | None:
    session, given = exchange.session, exchange.meta.client_info
    info = session.client_info if session else read_client_info(given) if given else None
    return f"{info.name[:100]} {info.version[:50]}".strip() if info else None


def _size_of(result: Result | None) -> int | None:
    try:
        return None if result is None else len(to_json(result))
    except (TypeError, ValueError, RecursionError):
        return None
