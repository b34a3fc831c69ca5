import asyncio
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

PEER = Path(__file__).parents[1] / "app" / "peer.py"
COMMAND = shlex.join([sys.executable, "peer.py"])
AIFEI = [sys.executable, "-m", "aifei"]


@pytest.fixture(autouse=True)
def private_folder(tmp_path, tmp_path_factory, monkeypatch):
    """No test sees the real home, and each finds peer.py in its folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(PEER, tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))  # A killed command cannot remove its files.
    for name in ("HOME", "USERPROFILE", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name in [name for name in os.environ if name.startswith("AIFEI_")]:
        monkeypatch.delenv(name)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def aifei(*words, stdin=""):
    done = subprocess.run([*AIFEI, *words], input=stdin.encode(), capture_output=True, timeout=60)
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())


@contextlib.asynccontextmanager
async def started(*words, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
    process = await asyncio.create_subprocess_exec(*AIFEI, *words, **pipes)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def expect(stream, pattern):
    """Read until the pattern shows. The match's `.string` is all that was read."""
    seen = b""
    async with asyncio.timeout(40):
        while not (found := re.search(pattern, seen.decode(errors="replace"))):
            try:
                chunk = await stream.read(65536)
            except OSError:  # a terminal that nobody holds any more
                chunk = b""
            assert chunk, f"{pattern!r} is not in: {seen.decode()}"
            seen += chunk
    return found


@contextlib.asynccontextmanager
async def on_terminal(*words):
    """The process, its screen, and a function that types."""
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    screen = asyncio.StreamReader()
    with open(ours, "rb", buffering=0) as pipe:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(screen), pipe)
        async with started(*words, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            yield process, screen, lambda text: os.write(ours, text.encode())
        transport.close()
