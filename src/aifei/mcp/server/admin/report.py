"""What an admin is shown: each worker's own view, and all of them put together."""

import datetime
from collections.abc import Mapping, Sequence

from msgspec import Struct

from .activity import MINUTES, MOST_SHOWN, RecentCall, SeenUser, present_minute
from .blocks import Decision


class Upstream(Struct, rename="camel"):
    """The health of a mount or an API. It is up unless a worker's last request to it has failed."""

    name: str
    up: bool
    last_error: str | None
    last_error_at: datetime.datetime | None


class HeldTool(Struct, frozen=True, order=True):
    """A tool that the lock holds back."""

    upstream: str
    tool: str
    reasons: tuple[str, ...]


class WorkerView(Struct):
    """What one worker knows."""

    upstreams: list[Upstream]
    held_back: list[HeldTool]
    users: list[SeenUser]
    calls: list[RecentCall]
    minutes: list[tuple[int, int, int]]


class KnownUser(Struct, rename="camel"):
    """A user who has been seen since the workers started, or who is blocked."""

    id: str
    name: str | None = None
    scopes: list[str] = []
    last_seen: datetime.datetime | None = None
    calls: int = 0
    errors: int = 0
    blocked: bool = False
    blocked_at: datetime.datetime | None = None
    blocked_by: str | None = None


class Minute(Struct):
    """The calls that ended in the minute from `time`, and how many of them were errors."""

    time: datetime.datetime
    calls: int = 0
    errors: int = 0


class Report(Struct):
    """What all workers know. The users who were seen or blocked last come first."""

    workers: int
    upstreams: list[Upstream]
    held_back: list[HeldTool]
    users: list[KnownUser]
    calls: list[RecentCall]
    minutes: list[Minute]


def combine(views: Sequence[WorkerView], blocked: Mapping[str, Decision]) -> Report:
    """Put the views of all workers together."""
    held_back = sorted({tool for view in views for tool in view.held_back})
    calls = sorted((call for view in views for call in view.calls), key=lambda call: call.time, reverse=True)
    return Report(len(views), _upstreams(views), held_back, _users(views, blocked), calls[:MOST_SHOWN], _minutes(views))


def _upstreams(views: Sequence[WorkerView]) -> list[Upstream]:
    found: dict[str, Upstream] = {}
    for seen in (upstream for view in views for upstream in view.upstreams):
        known = found.setdefault(seen.name, seen)
        known.up &= seen.up
        if seen.last_error_at and not (known.last_error_at and known.last_error_at >= seen.last_error_at):
            known.last_error, known.last_error_at = seen.last_error, seen.last_error_at
    return list(found.values())


def _users(views: Sequence[WorkerView], blocked: Mapping[str, Decision]) -> list[KnownUser]:
    found = {id: KnownUser(id, blocked=True, blocked_at=it.time, blocked_by=it.by) for id, it in blocked.items()}
    for seen in sorted((user for view in views for user in view.users), key=lambda user: user.seen, reverse=True):
        user = found.setdefault(seen.id, KnownUser(seen.id))
        user.calls += seen.calls
        user.errors += seen.errors
        if user.last_seen is None:
            user.name, user.scopes, user.last_seen = seen.name, seen.scopes, _moment(seen.seen)
    return sorted(found.values(), key=lambda user: user.blocked_at or user.last_seen or _moment(0), reverse=True)


def _minutes(views: Sequence[WorkerView]) -> list[Minute]:
    end = present_minute() + 1
    found = {minute: Minute(_moment(minute * 60)) for minute in range(end - MINUTES, end)}
    for minute, calls, errors in (counts for view in views for counts in view.minutes):
        if minute in found:
            found[minute].calls += calls
            found[minute].errors += errors
    return list(found.values())


def _moment(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)
