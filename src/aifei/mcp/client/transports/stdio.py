"""A server as a child process."""

import asyncio
import contextvars
import logging
import os
import re
import shutil
import signal
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any

from ....concurrency import settle
from ....redaction import SHORTEST, Secrets, credentials_among, credentials_in_command
from ...protocol.errors import TransportError
from ...protocol.framing import LineReader, LineWriter, Oversized
from . import orphans

# All that a child inherits: enough to find programs, files, certificates and a locale, and nothing secret.
INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("APPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "PATHEXT", "PROCESSOR_ARCHITECTURE"),
    *("PROGRAMFILES", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "TMP", "USERNAME", "USERPROFILE"),
)

_log = logging.getLogger("aifei.mcp.stderr")
_REPORTED = 2000  # So many bytes of stderr go into an error.
_SECRET_LINE = 16  # A shorter line of a key's file is likely to be punctuation.
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "node_use_env_proxy")


def _environment(given: Mapping[str, str]) -> dict[str, str]:
    """Return a child's variables. A proxy is passed on unless it has a login, or `given` names one in any case."""
    wanted = set(_PROXY_VARIABLES) - {name.lower() for name in given}
    proxies = {name: value for name, value in os.environ.items() if name.lower() in wanted and "@" not in value}
    return {name: os.environ[name] for name in INHERITED if name in os.environ} | proxies | dict(given)


def batch_command_line(command: Sequence[str]) -> str:
    """Quote a command for cmd.exe, which runs `.cmd` files and would otherwise read their arguments as code."""
    if any(re.search("[\r\n\0]", word) for word in command):
        raise TransportError(f"{command[0]} is a batch file, and its arguments cannot hold line breaks.")
    # `%cd:~,%` expands to nothing, which keeps `%NAME%` from being seen as a variable.
    escaped = (re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word).replace("%", "%%cd:~,%") for word in command)
    return " ".join(f'"{word}"' for word in escaped)


class StdioTransport(asyncio.SubprocessProtocol):
    """The `Transport` to a child process, which it starts and ends."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
        on_stderr: Callable[[str], Any] | None,
        limit: int,
        name: str | None = None,
    ) -> None:
        self._label = f"[{name}] " if name else ""
        self._command, self._env, self._cwd = command, env, cwd
        self._on_stderr = on_stderr or (lambda line: _log.info("%r", self._masked(line)))
        self._stdout, self._stderr = LineReader(limit, ends=True), LineReader(1024 * 1024)
        self._stderr_tail = b""
        # Nobody needs a variable's value from stderr, so each long one is masked, whether or not it is a credential.
        secrets = credentials_among(env.items()) | credentials_in_command(command)
        self._credentials = Secrets(secrets)
        long_values = {it for it in secrets if len(it) >= SHORTEST} | {it for it in env.values() if len(it) >= 8}
        self._secrets = sorted(long_values, key=len, reverse=True)
        self._longest_secret = max((len(os.fsencode(value)) for value in self._secrets), default=0)
        self._hidden = Secrets()  # What not even `on_stderr` gets.
        self._open_pipes = {1, 2}
        self._has_spoken = False
        self._process: asyncio.SubprocessTransport | None = None

    def __str__(self) -> str:
        """Name the program and what it runs. Later arguments are where people put secrets."""
        program, *arguments = self._command
        shown = arguments[: 2 if arguments[:1] in (["-y"], ["-m"]) else 1]
        shown = shown if all(re.fullmatch(r"[\w@./\\:-]+", word) and "://" not in word for word in shown) else []
        return f"`{' '.join([program, *shown])}{' …' if len(shown) < len(arguments) else ''}`"

    def hide(self, credentials: Collection[str]) -> None:
        """Blank these values in all of stderr. That comes line by line, so each long line of a value is blanked too."""
        lines = {line.strip() for it in credentials for line in it.splitlines() if len(line) >= _SECRET_LINE}
        self._hidden = Secrets({*credentials, *lines})

    async def open(self, receive: Callable[[bytes], None], lost: Callable[[TransportError], None]) -> None:
        """Connect, and from then on pass each message to `receive`. Raises `TransportError`."""
        loop = self._loop = asyncio.get_running_loop()
        self._receive, self._lost = receive, lost
        self._exited: asyncio.Future[None] = loop.create_future()
        self._writer = LineWriter(self._write)
        env = _environment(self._env)
        if self._cwd is not None and not os.path.isdir(self._cwd):
            raise TransportError(f"Cannot start {self}: its cwd, {self._cwd}, is not a folder.")
        program = self._command[0]
        located = os.path.abspath(os.path.join(self._cwd or "", program)) if os.path.dirname(program) else program
        if (found := shutil.which(located, path=env.get("PATH"))) is None:
            hint = " Give the program and each argument separately." if " " in program else ""
            raise TransportError(f"Cannot start {self}: the command was not found, or is not executable.{hint}")
        command = [os.path.abspath(found), *self._command[1:]]
        options: dict[str, Any] = {"env": env, "cwd": self._cwd}
        try:
            if orphans.on_windows() and found.lower().endswith((".cmd", ".bat")):
                await loop.subprocess_shell(lambda: self, batch_command_line(command), **options)
            else:  # It gets a group of its own, so that what a launcher starts can be ended with it.
                await loop.subprocess_exec(
                    lambda: self, *command, start_new_session=not orphans.on_windows(), **options
                )
        except OSError as error:
            raise TransportError(f"Cannot start {self}: {error.strerror or error}") from None

    def connection_made(self, transport: Any) -> None:
        """Keep the new child, so that it is ended at exit."""
        self._process, self._stdin = transport, transport.get_pipe_transport(0)
        orphans.adopt(transport.get_pid())

    def send(self, data: bytes) -> Coroutine[Any, Any, None]:
        """Send one message."""
        return self._writer.send(data)

    def _write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def pause_writing(self) -> None:
        """Hold senders back while the child's input is full."""
        self._writer.writable.clear()

    def resume_writing(self) -> None:
        """Let senders go on."""
        self._writer.writable.set()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        """Pass on the lines of the child's stdout and stderr."""
        if fd == 1:
            self._has_spoken = True
            for line in self._stdout.feed(data):
                if line and not line.isspace():
                    self._receive(line)
            return
        self._stderr_tail = (self._stderr_tail + data)[-_REPORTED - self._longest_secret :]
        for line in self._stderr.feed(data):
            try:
                if line:
                    text = line.decode(errors="replace").rstrip("\r") + "…" * (type(line) is Oversized)
                    contextvars.Context().run(self._on_stderr, self._label + self._hidden.in_text(text))
            except Exception:
                _log.exception("on_stderr failed")

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        """Take note that one of the child's pipes has closed."""
        if fd:
            self.pipe_data_received(fd, b"\n")
        self._open_pipes.discard(fd)
        if fd != 2 or self._exited.done():
            self._report_soon()

    def process_exited(self) -> None:
        """Take note that the child has exited."""
        settle(self._exited)
        self._report_soon()

    def _report_soon(self) -> None:
        """The exit code and the last output come separately; what a launcher left behind may hold the pipes open."""
        if self._exited.done() and not self._open_pipes:
            self._report()
        else:
            self._loop.call_later(0.3, self._report)

    def _report(self) -> None:
        code = self._process and self._process.get_returncode()
        what = "closed its pipes" if code is None else f"exited with code {code}"
        self._writer.writable.set()
        self._lost(TransportError(f"{self} {what}.{self.stderr_report}", maybe_executed=True))

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return self._hidden.in_text(self._credentials.in_text(text))

    @property
    def stderr_report(self) -> str:
        """The end of the child's stderr as a sentence for an error, with secrets masked."""
        # The cut may go through a secret, so the bytes before it are kept too, and secrets are found first.
        tail, start = self._stderr_tail, max(len(self._stderr_tail) - _REPORTED, 0)
        for secret in map(os.fsencode, self._secrets):
            if 0 <= (found := tail.rfind(secret, 0, start + len(secret) - 1)) < start:
                start = max(start, found + len(secret))
        text = self._masked(tail[start:].decode(errors="replace").strip())
        text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text.replace("\r\n", "\n"))
        return f" Its stderr ends with:\n{text}" if text else ""

    async def close(self) -> None:
        """Close the child's input, then send SIGTERM and at last SIGKILL to it and all that it started."""
        if (process := self._process) is None:
            return
        pid = process.get_pid()
        try:
            self._writer.flush()
            self._stdin.close()
            await asyncio.wait([self._exited], timeout=2 if self._has_spoken else 0)
            if orphans.signal_group(pid, signal.SIGTERM):
                for _ in range(100):
                    await asyncio.sleep(0.01)
                    if self._exited.done() and not orphans.signal_group(pid, 0):
                        break
        finally:
            orphans.signal_group(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            orphans.release(pid)
            self._writer.writable.set()
            try:
                await asyncio.wait([self._exited], timeout=2)
            finally:
                process.close()
