"""`serve_stdio` serves on the program's own event loop, and gives it back."""

import asyncio
import sys

from aifei.mcp import Client

PROGRAM = """
import asyncio, contextlib, signal, sys
from aifei.mcp import Server

@contextlib.asynccontextmanager
async def lifespan(server):
    yield
    print("closed")

async def main():
    loop, server = asyncio.get_running_loop(), Server(lifespan=lifespan)

    @server.tool
    async def same_loop() -> str:
        print("This must not reach the client.")
        return str(asyncio.get_running_loop() is loop)

    @server.tool
    async def stop() -> None:
        loop.call_soon(serving.cancel)

    serving = asyncio.create_task(server.serve_stdio())
    await asyncio.wait([serving])
    print("cancelled:", serving.cancelled(), "default:", signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)

asyncio.run(main())
"""


async def test_tools_run_on_the_programs_loop_and_cancelling_closes_the_server():
    lines = asyncio.Queue()
    async with Client.stdio(sys.executable, "-c", PROGRAM, on_stderr=lines.put_nowait) as client:
        assert (await client.call_tool("same_loop")).text == "True"
        await client.call_tool("stop")
        printed = [await lines.get() for _ in range(3)]
    assert printed[1:] == ["closed", "cancelled: True default: True"]


async def test_it_returns_when_the_input_ends():
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", PROGRAM, stdin=pipe, stdout=pipe, stderr=pipe)
    assert await process.communicate(b"\n") == (b"", b"closed\ncancelled: False default: True\n")
