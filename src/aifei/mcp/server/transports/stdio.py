"""Serving one client on standard input and output."""

import asyncio
import contextlib
import os
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ....concurrency import call_on, run_blocking, settle, spawn
from ...protocol.framing import LineReader, LineWriter, Oversized, OversizedEnd
from ..core.lifecycle import Lifecycle
from ..limits import Limits
from .connection import Connector

_GRACE = 3.0  # Seconds for running calls once the input has ended, as in `echo request | server`.
_USUAL_PIPE = 64 * 1024
_WIDE_PIPE = 256 * 1024  # Linux counts the size of all pipes against one allowance for each account.


def _take_streams() -> tuple[int, int]:
    """Move the protocol to private descriptors, so that neither print() nor a child process can reach it."""
    wire_in, wire_out = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return wire_in, wire_out


async def serve(connector: Connector, lifecycle: Lifecycle, limits: Limits) -> None:
    """Serve on the running loop until the input ends, or until SIGTERM."""
    await _Stdio(connector, lifecycle, limits).serve(*_take_streams())


def run(connector: Connector, lifecycle: Lifecycle, limits: Limits) -> None:
    """Do as `serve` does, on a new event loop."""
    # A handler that is stuck in asyncio's own thread pool would keep the loop from closing.
    watchdog = threading.Timer(_GRACE, lambda: os._exit(lifecycle.exit_status))
    try:
        with asyncio.Runner(loop_factory=lifecycle.make_loop) as runner:
            runner.run(serve(connector, lifecycle, limits))
            watchdog.start()
    except KeyboardInterrupt:
        pass
    finally:
        watchdog.cancel()
    if status := lifecycle.exit_status:
        raise SystemExit(status)


def _is_pipe(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return os.name != "nt" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


def _widen(descriptor: int) -> None:
    """Let a pipe hold more, so that a large message takes fewer turns between its writer and its reader."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):  # It is a socket, or the allowance is used up.
            if fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) < _WIDE_PIPE:
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _WIDE_PIPE)


class _Stdio(asyncio.Protocol):
    """Reads lines into a connection, and writes what that sends."""

    def __init__(self, connector: Connector, lifecycle: Lifecycle, limits: Limits) -> None:
        self._connector, self._lifecycle, self._limits = connector, lifecycle, limits
        self._lines = LineReader(limits.max_message, ends=True)
        self._input: asyncio.ReadTransport | None = None
        self._widened = False

    async def serve(self, wire_in: int, wire_out: int) -> None:
        loop = self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = loop.create_future()
        await self._lifecycle.start()
        output: Any = open(wire_out, "wb", buffering=0 if _is_pipe(wire_out) else -1)  # noqa: SIM115
        if piped := _is_pipe(wire_out):
            output, _ = await loop.connect_write_pipe(lambda: _Output(self), output)
            output.set_write_buffer_limits(4 * 1024 * 1024)
        self._output, self._wire_out = output, wire_out
        self.writer = LineWriter(self._write_pipe if piped else self._write_file)
        self.connection = self._connector.connect(self.writer.send, peer="the client on stdio")
        with self._ending_on_sigterm(), self.connection.attached(), contextlib.ExitStack() as pipes:
            serving = spawn(self.connection.serve())
            if _is_pipe(wire_in):
                self._input, _ = await loop.connect_read_pipe(lambda: self, open(wire_in, "rb", buffering=0))  # noqa: SIM115
                pipes.callback(self._input.close)
            else:  # Files, terminals and Windows pipes cannot be polled.
                threading.Thread(target=self._read_in_thread, args=(wire_in,), daemon=True).start()
            try:
                await asyncio.wait([serving, self._ended], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await self._lifecycle.close(min(_GRACE, self._limits.drain))
            await asyncio.wait([serving], timeout=0.5)
            self.writer.flush()
            while piped and self.connection.open and (self.connection.is_sending or output.get_write_buffer_size()):
                await asyncio.sleep(0.01)
                self.writer.flush()

    @contextlib.contextmanager
    def _ending_on_sigterm(self) -> Iterator[None]:
        """The program may go on afterwards, so it gets its own handler back."""
        before = signal.getsignal(signal.SIGTERM)
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(NotImplementedError, ValueError, RuntimeError):  # Windows, or not the main thread
                self._loop.add_signal_handler(signal.SIGTERM, settle, self._ended)
                undo.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
                undo.callback(self._loop.remove_signal_handler, signal.SIGTERM)
            yield

    def _read_in_thread(self, wire_in: int) -> None:
        async def feed(chunk: bytes) -> None:
            await self.writer.writable.wait()
            self.data_received(chunk)

        with contextlib.suppress(OSError, RuntimeError, asyncio.CancelledError):
            while chunk := os.read(wire_in, 262144):
                run_blocking(feed(chunk), self._loop)
        call_on(self._loop, self.connection_lost, None)

    def data_received(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            if type(line) is Oversized or type(line) is OversizedEnd:
                self.connection.refuse(line)
            elif line and not line.isspace():
                self.connection.receive(line)
        self.writer.flush_soon()  # This runs right behind the handlers, so quick replies leave in this turn.

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")  # A last message need not end in a newline.
        settle(self._ended)

    def _write_pipe(self, data: bytes) -> None:
        if not self._output.is_closing():
            if len(data) > _USUAL_PIPE and not self._widened:
                self._widened = True
                _widen(self._wire_out)
            self._output.write(data)

    def _write_file(self, data: bytes) -> None:
        try:
            self._output.write(data)
            self._output.flush()
        except OSError:
            self.client_gone()

    def hold(self, held: bool) -> None:
        """Stop or resume reading, so that a client which does not read gets no more work done."""
        (self.writer.writable.clear if held else self.writer.writable.set)()
        if self._input and not self._input.is_closing():
            (self._input.pause_reading if held else self._input.resume_reading)()

    def client_gone(self) -> None:
        self.connection.close()
        self.hold(False)
        settle(self._ended)


class _Output(asyncio.BaseProtocol):
    """Tells `_Stdio` when the output pipe is full, has room again, or is closed."""

    def __init__(self, stdio: _Stdio) -> None:
        self._stdio = stdio

    def pause_writing(self) -> None:
        self._stdio.hold(True)

    def resume_writing(self) -> None:
        self._stdio.hold(False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stdio.client_gone()
