"""What one worker remembers of its users and their calls. It is bounded, and has no arguments and no results."""

import collections
import datetime
import itertools
import time
from collections.abc import Sequence

from msgspec import Struct

from ..core.identity import User
from ..core.observer import AuditLine, FinishedCall, display_name

MINUTES = 60
MOST_SHOWN = 50
_MOST_CALLS = 5000
_MOST_USERS = 10_000
_LONGEST_NAME = 200
_NO_ERRORS = ("ok", "input_required", "cancelled")


class RecentCall(Struct, gc=False):
    """A call that has ended, or a request that was refused."""

    id: str
    time: datetime.datetime
    user: str | None
    name: str
    upstream: str | None
    outcome: str
    reason: str | None
    seconds: float


class SeenUser(Struct):
    """A user, as they were at their latest request. `seen` is its time in seconds since 1970."""

    id: str
    name: str | None = None
    scopes: list[str] = []
    seen: float = 0
    calls: int = 0
    errors: int = 0


class Activity:
    """The latest calls, the users who were seen last, and for each minute of the last hour its calls and errors."""

    def __init__(self) -> None:
        self.users: collections.OrderedDict[str, SeenUser] = collections.OrderedDict()  # The latest comes last.
        self.minutes: dict[int, list[int]] = {}
        self._calls: collections.deque[AuditLine] = collections.deque(maxlen=_MOST_CALLS)

    def note_user(self, user: User) -> None:
        """Take note of a new request."""
        seen = self.users.get(user.id)
        if seen and time.time() < seen.seen + 1:  # A busy user pays for the rest once a second.
            return
        seen = self.users.setdefault(user.id, SeenUser(user.id))
        seen.seen, seen.name, seen.scopes = time.time(), display_name(user) or seen.name, sorted(user.scopes)
        self.users.move_to_end(user.id)
        if len(self.users) > _MOST_USERS:
            self.users.popitem(last=False)

    def note_calls(self, calls: Sequence[FinishedCall]) -> None:
        """Take note of calls that have ended."""
        self._calls += (lines := [call.line for call in calls])
        if (counts := self.minutes.get(minute := present_minute())) is None:
            self.minutes = {earlier: it for earlier, it in self.minutes.items() if earlier > minute - MINUTES}
            counts = self.minutes[minute] = [0, 0]
        counts[0] += len(lines)
        for line in lines:
            if seen := self.users.get(line.user or ""):
                seen.calls += 1
            if line.outcome not in _NO_ERRORS:
                counts[1] += 1
                if seen:
                    seen.errors += 1

    def calls(self, search: str) -> list[RecentCall]:
        """Return the latest calls whose id, user or name contains a text, the latest first."""
        search, calls = search.casefold(), map(_as_recent_call, reversed(self._calls))
        found = (it for it in calls if search in f"{it.id}\n{it.user or ''}\n{it.name}".casefold())
        return list(itertools.islice(found, MOST_SHOWN))


def _as_recent_call(line: AuditLine) -> RecentCall:
    name = (line.name or line.method)[:_LONGEST_NAME]
    return RecentCall(
        line.id or "", line.time, line.user, name, line.upstream, line.outcome, line.reason, line.ms / 1000
    )


def present_minute() -> int:
    """Return the minutes since 1970."""
    return int(time.time() // 60)
