"""JSON that a handler gives already encoded may have line breaks, which would end a message on a stream."""

import sys

import msgspec

from aifei.mcp import Client, Context, Server
from tests.support import ROOT, serving

server = Server()


@server.tool
async def indented(ctx: Context):
    await ctx.progress(1)  # Over HTTP, this makes the response an event stream.
    return {"rows": msgspec.Raw(b"[\r\n  1,\n\n  2\r]")}


async def test_over_stdio():
    async with Client.stdio(sys.executable, "-c", f"import {__name__} as it; it.server.run()", cwd=ROOT) as client:
        assert (await client.call_tool("indented", timeout=10)).structured == {"rows": [1, 2]}


async def test_in_an_event_stream():
    async with serving(server.asgi()) as url, Client.http(f"{url}/mcp") as client:
        assert (await client.call_tool("indented", timeout=10)).structured == {"rows": [1, 2]}
