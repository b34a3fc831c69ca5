"""The bound on every wait, table and message of a server. Counts are for one worker; times are seconds."""

import re

from msgspec import Struct

from ..protocol.errors import REFUSED_KEY, UNAVAILABLE, RpcError
from ..protocol.messages import MAX_MESSAGE


class Limits(Struct, frozen=True, kw_only=True):
    """The bounds of a server, for `Server(limits=...)`. docs/limits.md says what happens past each one.

    Counts are for one worker, sizes are bytes, and times are seconds. Raises ValueError for a value that is not a
    number, or is below 0.
    """

    max_message: int = MAX_MESSAGE
    max_values: int = 1_000_000
    max_uploads: int = 8 * MAX_MESSAGE
    max_unread: int = 8 * MAX_MESSAGE
    max_spooled: int = 128 * MAX_MESSAGE
    max_calls: int = 10_000
    max_sessions: int = 10_000
    max_streams: int = 20_000
    max_connections: int = 30_000
    max_parked: int = 1_000
    max_tasks: int = 1_000
    max_task_results: int = 8 * MAX_MESSAGE
    max_kept: int = 8 * MAX_MESSAGE
    max_subscriptions: int = 1_000
    max_subscribed: int = 2 * MAX_MESSAGE
    max_state: int = 8 * MAX_MESSAGE
    max_user_state: int = 1024 * 1024
    max_backlog: int = 1_000
    max_batch: int = 100
    max_upstream_sessions: int = 1_000
    max_children: int = 64
    max_gateway_rates: int = 1_000
    max_scripts: int = 32
    max_script_calls: int = 200
    script_memory: int = 256 * 1024 * 1024
    page_size: int = 1_000
    session_idle: float = 1800
    answer_timeout: float = 600
    body_timeout: float = 30
    send_timeout: float = 60
    connection_idle: float = 75  # Longer than proxies and clients keep one, so that they close first.
    keep_alive: float = 15
    drain: float = 10
    task_ttl: float = 3600
    kept_ttl: float = 3600
    state_ttl: float = 7 * 86400
    mount_wait: float = 3
    upstream_idle: float = 1800
    recheck: float = 5
    script_timeout: float = 120
    script_compute: float = 10

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value, least = getattr(self, name), 1 if name == "page_size" else 0
            if type(value) is bool or not (isinstance(value, (int, float)) and value >= least):
                raise ValueError(f"Limits.{name} must be a number of {least} or more, not {value!r}.")


def unavailable(reason: str) -> RpcError:
    """Make a refusal from before any handler ran. It is HTTP 503, and the client may safely send the request again."""
    return RpcError(UNAVAILABLE, reason, {REFUSED_KEY: True})


def full(what: str, limit: str) -> RpcError:
    """Make the refusal for a table that is full."""
    return unavailable(f"The server has too many {what}, in all or of this user (Limits.{limit}). Try again shortly.")


_PERIODS = {
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
    "d": 86400,
    "day": 86400,
}


def parse_rate(text: str) -> tuple[int, int] | None:
    """Return the calls and the seconds of a rate such as "10/minute" or "100/5 minutes", or None if it is none."""
    found = re.fullmatch(r"\s*([1-9]\d*)\s*(?:/|per)\s*([1-9]\d*)?\s*([a-z]+?)s?\s*", text.lower())
    if not found or found[3] not in _PERIODS or text.lower().rstrip().endswith("ms"):
        return None
    return int(found[1]), int(found[2] or 1) * _PERIODS[found[3]]


def check_rate(text: str) -> str | None:
    """Check that a text is a rate."""
    return None if parse_rate(text) else "is written like 10/minute, by second, minute, hour or day"
