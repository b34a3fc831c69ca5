"""Reloading a configuration that is being served, on SIGHUP or when its files change."""

import contextlib
import math
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from aifei.app.changes import files_behind, stamps
from aifei.app.registry import App
from aifei.concurrency import run_blocking
from aifei.documents import ConfigError

if TYPE_CHECKING:
    from aifei.mcp import Server

_POLL = 0.25
_RETRY = 2.0
_KEPT = "The last good configuration is still being served."
_NARROWED = "Of the changes that could be read, only restrictions hold."

Note = Callable[[str, str, str], None]
"""Shows the operator a text, under a label in a colour."""


class Reloader:
    """Reloads an app in place on SIGHUP, and with `watch` also when one of its files changes.

    With `watch`, a reload that has failed is tried again until it works, since it may need a file that is missing.
    Make it in the main thread, before the server is built, so that no change in between is missed.
    """

    def __init__(self, app: App, note: Note, *, watch: bool) -> None:
        self._app, self._note, self._watch = app, note, watch
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()  # It alone is safe in a signal handler.
        self._read = self._seen = self._stamps()
        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, lambda *_: self._signals.put(None))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    def start(self, server: "Server") -> None:
        """Begin to follow signals and files, in a thread that ends with the process."""
        threading.Thread(target=self._follow, args=(server,), daemon=True, name="aifei reload").start()

    def _stamps(self) -> object:
        return stamps([*self._app.files, *files_behind(self._app.config)]) if self._watch else None

    def _follow(self, server: "Server") -> None:
        from aifei.mcp.server.server import parts_of

        lifecycle = parts_of(server).lifecycle
        while lifecycle.home is None:
            time.sleep(0.01)
        failure = None
        while True:
            asked = self._wait(time.monotonic() + _RETRY if failure and self._watch else math.inf)
            if lifecycle.home is None:
                return
            try:
                unchanged = run_blocking(self._app.reload())
            except Exception as error:
                known = isinstance(error, ConfigError | ImportError)
                cause = str(error) if known else traceback.format_exc().rstrip()
                if asked or cause != failure:
                    self._note(f"{cause}\n{_KEPT} {_NARROWED}", "not reloaded", "red")
                failure = cause
            else:
                failure = None
                if unchanged:
                    self._note(f"only a restart changes {', '.join(unchanged)}", "warning", "yellow")
                self._note(str(self._app.files[0]), "reloaded", "cyan")

    def _wait(self, deadline: float) -> bool:
        """Wait for a signal, or for files that have changed and then rested, so that none is read half written.

        Return False if neither has come by the deadline.
        """
        while True:
            with contextlib.suppress(queue.Empty):
                self._signals.get(timeout=_POLL if self._watch else None)
                self._read = self._stamps()
                return True
            before, self._seen = self._seen, self._stamps()
            if self._read != self._seen == before:
                self._read = self._seen
                return True
            if self._read == self._seen and time.monotonic() > deadline:
                return False


def pass_hangups_to_workers() -> None:
    """Send each SIGHUP on to the worker processes. Call this before any thread or worker is started."""
    if sys.platform == "win32":
        return

    def pass_on() -> None:
        while signal.sigwait([signal.SIGHUP]):
            for worker in multiprocessing.active_children():
                with contextlib.suppress(ProcessLookupError):
                    if worker.pid:
                        os.kill(worker.pid, signal.SIGHUP)

    # Workers inherit the block, so one that is still starting keeps the signal for later, and is not ended by it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    threading.Thread(target=pass_on, daemon=True).start()


def when_usable(watch: Callable[[], object], check: Callable[[], object], note: Note) -> Callable[[], object]:
    """Return `watch` for a server that is restarted, without the changes for which `check` raises."""
    seen = good = watch()

    def last_good() -> object:
        nonlocal seen, good
        if seen != (seen := watch()):
            try:
                check()
                good = seen
            except Exception as error:
                note(f"{error}\n{_KEPT}", "not reloaded", "red")
        return good

    return last_good
