"""A program that has used a blocking client ends cleanly."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, ctypes
from aifei.mcp import Server, SyncClient

server = Server()

@server.tool
async def set_timer() -> None:
    asyncio.get_running_loop().call_later(0.5, print, "late")

SyncClient.local(server).call_tool("set_timer")
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, 999_000, None)  # The process outlives its interpreter, as on a busy machine.
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It uses the C library's exit handlers.")
def test_a_timer_of_the_background_loop_does_not_crash_the_exit():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (0, "")
