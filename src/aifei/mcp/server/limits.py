"""The bound on every wait, table and message of a server. Counts are for one worker; times are seconds."""

import re

from msgspec import Struct

from ..protocol.errors import REFUSED_KEY, UNAVAILABLE, RpcError
from ..protocol.messages import MAX_MESSAGE


class Limits(Struct, frozen=True, kw_only=True):
    """The bounds of a server, for `Server(limits=...)`.

    Counts are for one worker, sizes are bytes, and times are seconds. Raises ValueError for a value that is not a
    number, or is below 0.

    Each user gets a share of the calls, uploads, unread replies, sessions, streams, subscriptions, parked calls, tasks,
    their results, kept results, scripts and `ctx.state`.

    Answers that are arriving from APIs and HTTP upstreams get a quarter of `max_unread`. Past that they wait, as they
    do while their user's replies are unread. One for each user, and four in all, may go on.
    """

    max_message: int = MAX_MESSAGE
    """One message over HTTP or stdio. Past it: 413; on stdio, error -32600."""
    max_values: int = 1_000_000
    """Strings, arrays and objects in one message; a number counts as a quarter. Past it: Error -32600."""
    max_uploads: int = 8 * MAX_MESSAGE
    """Requests of more than 16 KiB, from their first byte until their call or task ends. Past it: 503."""
    max_unread: int = 8 * MAX_MESSAGE
    """Replies that wait for their client to read them. Past it: 503 for new requests. Further large replies wait on
    disk, except in a batch, where they become errors."""
    max_spooled: int = 128 * MAX_MESSAGE
    """Replies and tasks' results that wait for room, in nameless files under `TMPDIR`. Past it: The call gets an error
    that says that it has run, as it does if that disk is full."""
    max_calls: int = 10_000
    """Requests in flight. Past it: 503."""
    max_sessions: int = 10_000
    """HTTP sessions; one with a large handshake counts once more for each 2 KiB. Past it: 503."""
    max_streams: int = 20_000
    """Open notification streams; a stdio, legacy SSE or local connection counts as one. Past it: 503."""
    max_connections: int = 30_000
    """Connections to `run_http`. Past it: [Idle ones give way](hosting.md#what-it-speaks), and otherwise 503."""
    max_tasks: int = 1_000
    """Running tasks. Past it: 503."""
    max_kept: int = 8 * MAX_MESSAGE
    """[Kept results](results.md). Past it: The user's oldest go. If that is not enough, the result is sent whole."""
    max_task_results: int = 8 * MAX_MESSAGE
    """Results of tasks that have not expired. Past it: 503 for new tasks."""
    max_parked: int = 1_000
    """Calls that wait for a stateless client's answer, and open requests for [approval](approvals.md). Past it: The
    call is cancelled, with an error."""
    max_scripts: int = 32
    """Running [scripts](scripts.md), each in a process. Past it: 503."""
    max_script_calls: int = 200
    script_memory: int = 256 * 1024 * 1024
    """One script's calls of tools, and its memory. Past it: The script fails."""
    script_timeout: float = 120
    script_compute: float = 10
    """One script's whole time, except waits for an answer, and the part in which it computes. Past it: The script
    fails."""
    max_subscriptions: int = 1_000
    """Subscribed URIs of one session or stream. Past it: Error -32602."""
    max_subscribed: int = 2 * MAX_MESSAGE
    """All subscribed URIs, each with 256 bytes added. Past it: 503."""
    max_user_state: int = 1024 * 1024
    """One user's `ctx.state`, with about 130 bytes added for each key. Past it: `set` raises `ToolError`."""
    max_state: int = 8 * MAX_MESSAGE
    """The `ctx.state` of all users. Past it: `set` raises `ToolError`."""
    max_backlog: int = 1_000
    """Notifications that wait for one slow listener, up to 8 MiB. Past it: Logs are dropped; a change is never lost,
    only merged."""
    max_batch: int = 100
    """Messages in a 2025-03-26 batch. Past it: Error -32600."""
    page_size: int = 1_000
    """Entries on a page of a listing. Past it: Another page."""
    session_idle: float = 1800
    """A session whose client has gone, and a running task that nobody polls. Past it: It ends, up to a quarter
    later."""
    answer_timeout: float = 600
    """The wait for an answer to a question, or for an approval. Past it: The call ends."""
    body_timeout: float = 30
    """Receiving an HTTP body. Past it: 408."""
    send_timeout: float = 60
    """An HTTP client that does not read. Past it: It is dropped."""
    connection_idle: float = 75  # Longer than proxies and clients keep one, so that they close first.
    """A connection to `run_http` with no request. Past it: It is closed."""
    keep_alive: float = 15
    """Silence on an HTTP response. Past it: A comment is sent."""
    drain: float = 10
    """Running calls after `close()`; on stdio at most 3. Past it: They are cancelled, with an error."""
    kept_ttl: float = 3600
    """A kept result's life. Past it: `read_result` says that it has expired."""
    task_ttl: float = 3600
    """A task's life. Past it: It is cancelled and forgotten."""
    state_ttl: float = 7 * 86400
    """A user's `ctx.state`, from its last change. Past it: It is forgotten."""
    max_gateway_rates: int = 1_000
    """How many times a `rate_limit` the users of one trusted gateway get together. Past it: The call is refused."""
    max_children: int = 64
    max_upstream_sessions: int = 1_000
    """Users' own children, or sessions, with one upstream. Past it: The longest unused one is closed, and its user is
    told; if all are in use, 503."""
    recheck: float = 5
    """The time until [a right is judged again](hosting.md#when-a-right-ends). Past it: What has lost its right ends."""
    upstream_idle: float = 1800
    """A user's own session with an upstream that has no call or subscription. Past it: It is closed, up to a quarter
    later."""
    mount_wait: float = 3
    """A gateway's first listing, for a slow upstream. Past it: It is listed later."""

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
