"""The audit log: one line of JSON for each call and each refusal. A thread writes it, so no call waits for a disk."""

import atexit
import datetime
import logging
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from ....concurrency import in_thread
from ....functions import to_json
from ....wire import blanked
from ..core.exchange import Exchange, Result
from ..core.identity import Request, User
from ..core.lifecycle import Service
from ..core.observer import AUDIT_VERSION, AuditLine, FinishedCall, display_name

_lines = logging.getLogger("aifei.audit")
_log = logging.getLogger("aifei.mcp")
_PAUSE = 0.1
_MOST_PENDING = 32 * 1024 * 1024
_MOST_DETAIL = 16_384
_now = datetime.datetime.now


class Audit(Service):
    """Writes to the file `path`, or with None to the `aifei.audit` logger. `details` adds arguments or results.

    Raises OSError if the file cannot be written.
    """

    def __init__(self, path: str | os.PathLike[str] | None, details: Collection[str]) -> None:
        self._path = None if path is None else os.path.abspath(os.path.expanduser(path))
        self._details, self.has_details = details, bool(details)
        self._quiet_until = 0.0
        self._start_empty()
        if self._path:
            self._append(b"")
        elif not _lines.level:
            _lines.setLevel(logging.INFO)  # Otherwise the root logger's level would silently discard every line.
        _logs.add(self)

    def _start_empty(self) -> None:
        self._pending: deque[bytes] = deque()  # Whole lines, one or several in each item.
        self._unwritten = b""  # What a failed write has left. The next one starts with it.
        self._counting = threading.Lock()
        self._pending_size = self._dropped = self._dropped_and_told = self._given_up = 0
        self._writing, self._has_writer = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._writer: threading.Thread | None = None

    def details_of(self, exchange: Exchange, result: Result | None) -> dict[str, msgspec.Raw | None]:
        """Return a call's notes, and its arguments and its result if those are to be logged."""
        arguments = getattr(exchange.record.changed_params or exchange.params, "arguments", None)
        details = {"notes": exchange.record.notes, "arguments": arguments, "result": result}
        return {name: _encoded_detail(details[name]) for name in ("notes", *self._details)}

    def record(self, calls: Sequence[FinishedCall]) -> None:
        """Queue the lines of these calls."""
        self._add([msgspec.structs.replace(call.line, **call.details) if call.details else call.line for call in calls])

    def record_event(
        self, event: str, user: User | str | None, name: str | None, outcome: str, notes: dict[str, Any]
    ) -> None:
        """Queue the line of an event that is no request."""
        who = user.id if isinstance(user, User) else user
        line = AuditLine(AUDIT_VERSION, _now(datetime.UTC), who, event, name and name[:500], None, outcome, 0.0)
        line.user_name = display_name(user) if isinstance(user, User) else None
        line.reason, line.notes = notes.pop("reason", None), _encoded_detail(notes or None)
        self._add([line])

    def record_http(self, request: Request, status: int, reason: str) -> None:
        """Queue the line of an HTTP request that was refused before its message was read."""
        user, method, path = request.user.id if request.user else None, request.method[:200], request.path[:500]
        now = _now(datetime.UTC)
        self._add([AuditLine(AUDIT_VERSION, now, user, method, path, None, "refused", 0.0, status, reason[:500])])

    def _add(self, lines: list[AuditLine]) -> None:
        data = _encoded(lines)
        with self._counting:
            if self._pending_size < _MOST_PENDING:
                self._pending_size += len(data)
                self._pending.append(data)
            else:
                self._dropped += len(lines)
        if self._has_writer.acquire(blocking=False):
            writer = threading.Thread(target=self._keep_writing, name="aifei-audit", daemon=True)
            try:
                writer.start()
            except RuntimeError:  # The process may have no more threads. The next line tries again.
                self._has_writer.release()
            else:
                self._writer = writer

    @property
    def _has_work(self) -> bool:
        return bool(self._unwritten or self._pending or self._dropped > self._dropped_and_told)

    def _keep_writing(self) -> None:
        """Write until nothing is left. The thread then ends, and the next line starts another."""
        while True:
            self._closed.wait(_PAUSE)
            self._flush()
            self._has_writer.release()
            if not (self._has_work and self._has_writer.acquire(blocking=False)):
                return

    def _flush(self) -> None:
        with self._writing:
            try:
                self._write_pending()
            except Exception as error:
                if self._closed.is_set():
                    self._give_up(error)
                elif time.monotonic() > self._quiet_until:
                    self._quiet_until = time.monotonic() + 60
                    _log.error("The audit log cannot be written, and its lines wait: %s", error)

    def _give_up(self, error: Exception) -> None:
        count = (self._unwritten + self._take(len(self._pending))).count(b"\n")
        self._unwritten, self._given_up, self._dropped_and_told = b"", self._given_up + count, self._dropped
        _log.error("The audit log cannot be written, and %d lines are lost: %s", self._given_up + self._dropped, error)

    def _take(self, count: int) -> bytes:
        data = b"".join([self._pending.popleft() for _ in range(count)])
        with self._counting:
            self._pending_size -= len(data)
        return data

    def _write_pending(self) -> None:
        while self._has_work:
            if not self._unwritten:
                self._unwritten = self._take(min(len(self._pending), 100))
                if not self._pending and (dropped := self._dropped - self._dropped_and_told):
                    self._dropped_and_told += dropped
                    now = _now(datetime.UTC)
                    line = AuditLine(AUDIT_VERSION, now, None, "audit", None, None, "dropped", 0.0, lines=dropped)
                    self._unwritten += _encoded([line])
            if self._path:
                self._unwritten = self._unwritten[self._append(self._unwritten) :]
            else:
                texts, self._unwritten = self._unwritten.splitlines(), b""
                for text in texts:
                    _lines.info("%s", text.decode())

    def _append(self, data: bytes) -> int:
        """Add whole lines in one write, so that workers can share the file. Opening it anew follows a rotation."""
        descriptor = os.open(str(self._path), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            return os.write(descriptor, data)
        finally:
            os.close(descriptor)

    async def close(self) -> None:
        """Write what is still pending, count what cannot be written as lost, and end the thread."""
        await in_thread(self._finish)

    def _finish(self) -> None:
        self._closed.set()
        self._flush()
        if writer := self._writer:
            writer.join()

    def reopen(self) -> None:
        """Let lines wait for the disk again."""
        self._closed.clear()

    def has_lost_data(self) -> bool:
        """Tell whether any line was dropped, or could not be written in the end."""
        self._flush()  # Requests are refused after the server has closed, too.
        return bool(self._dropped or self._given_up)


_logs: weakref.WeakSet[Audit] = weakref.WeakSet()


@atexit.register
def _finish_all() -> None:
    for log in list(_logs):
        log._finish()


def _empty_all() -> None:
    for log in _logs:
        log._start_empty()


if sys.platform != "win32":  # A forked worker has no writer, and must not repeat its parent's lines.
    os.register_at_fork(after_in_child=_empty_all)


def _encoded(lines: list[AuditLine]) -> bytes:
    return b"\n".join(map(to_json, lines)) + b"\n"


def _encoded_detail(value: Any) -> msgspec.Raw | None:
    """Return a detail as JSON, because its decoded values could take many times the memory."""
    detail = _detail(value)
    return None if detail is None else msgspec.Raw(to_json(detail))


def _detail(value: Any) -> Any:
    """Return arguments or a result without credentials. Decoding also removes the line breaks of encoded JSON."""
    try:
        data = to_json(value)
        return blanked(msgspec.json.decode(data)) if len(data) <= _MOST_DETAIL else f"{len(data)} bytes"
    except (TypeError, ValueError, RecursionError):
        return "unreadable"
