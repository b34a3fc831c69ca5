"""The memory of a request is freed however it ends. For large ones, the garbage collector would come too late."""

import asyncio
import gc
import tracemalloc

import pytest

from aifei.mcp import Client, Context, RpcError, Server, ToolError
from tests.http.hosts import HOSTS, call

LARGE = "x" * 2_000_000


def failing_server():
    server = Server("inner", audit=True, timeout=30)

    @server.tool
    async def work(text: str, how: str, ctx: Context) -> int:
        if how != "well":
            raise {"tool": ToolError, "bug": ValueError, "rpc": lambda text: RpcError(1, text)}[how]("No.")
        return len(text)

    @server.tool
    def plain(text: str) -> int:
        raise ToolError("No.")

    @server.tool(timeout=0.01)
    async def slow(text: str) -> None:
        await asyncio.Event().wait()

    return server


def behind(kind):
    server = failing_server()
    if kind == "middleware":
        server.middleware(lambda ctx, call_next: call_next(ctx))
    elif kind != "own":
        inner, server = server, Server("gateway")
        server.mount(Client.local(inner) if kind == "client" else inner)
    return server


REQUESTS = {
    "success": call("work", text=LARGE, how="well"),
    "tool error": call("work", text=LARGE, how="tool"),
    "protocol error": call("work", text=LARGE, how="rpc"),
    "bug": call("work", text=LARGE, how="bug"),
    "plain function": call("plain", text=LARGE),
    "timeout": call("slow", text=LARGE),
    "bad arguments": call("work", text=LARGE),
    "unknown tool": call("none", text=LARGE),
    "wrong header": call("work", {"mcp-protocol-version": "2099-01-01"}, text=LARGE),
    "not JSON": call("work", text=LARGE)[:-1] + b"x",
    "cut off": call("work", text=LARGE)[:-10],
}


async def send(url, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    writer.write(data.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
    if data is REQUESTS["cut off"]:
        writer.write_eof()
    await reader.read()
    writer.close()


@pytest.mark.parametrize("kind", ["own", "middleware", "server", "client"])
@pytest.mark.parametrize("host", HOSTS)
async def test_no_request_is_left_for_the_garbage_collector(host, kind, caplog):
    caplog.set_level("CRITICAL", "aifei")  # A record that pytest keeps would hold the frames.
    kept = {}
    async with HOSTS[host](behind(kind).asgi()) as url:
        gc.disable()
        tracemalloc.start()
        try:
            for name, data in REQUESTS.items():
                await send(url, data)
                before = tracemalloc.get_traced_memory()[0]
                for _ in range(5):
                    await send(url, data)
                kept[name] = tracemalloc.get_traced_memory()[0] - before
        finally:
            tracemalloc.stop()
            gc.enable()
    assert [name for name, size in kept.items() if size > 3 * len(LARGE)] == []
