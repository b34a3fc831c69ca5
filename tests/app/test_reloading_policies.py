"""A reload changes `search`, `code`, `middleware` and `limits`, and names the limits that it cannot change."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest

from aifei import App
from aifei.mcp import Client, Context, RpcError, ToolError
from tests.support import serving


def echo(values: list[int]) -> int:
    return len(values)


async def closed(ctx, call_next):
    if ctx.method == "tools/call":
        raise ToolError("Closed today.")
    return await call_next(ctx)


async def test_policies_change_in_place(tmp_path):
    def write(keys):
        (tmp_path / "app.yml").write_text(f"ai: {{mcp: {{server: {{functions: ['{__name__}:echo'], {keys}}}}}}}")

    write("")
    async with App.load(tmp_path / "app.yml") as app, serving(app.asgi()) as url, Client.http(f"{url}/mcp") as client:

        async def names_with(keys):
            write(keys)
            assert await app.reload() == []
            async with Client.http(f"{url}/mcp") as fresh:
                return {tool.name for tool in await fresh.list_tools()}

        many = {"values": list(range(900))}
        assert await names_with("search: true, code: true") == {"search_tools", "call_tool", "run_code"}
        assert (await client.call_tool("call_tool", {"name": "echo", "arguments": many})).text == "900"
        assert "2" in (await client.call_tool("run_code", {"code": "await echo(values=[5, 5])"})).text
        assert await names_with(f"middleware: ['{__name__}:closed']") == {"echo"}
        assert "Closed today." in (await client.call_tool("echo", many)).text
        await names_with("limits: {maxValues: 100}")
        with pytest.raises(RpcError, match="max_values"):
            await client.call_tool("echo", many)
        write("limits: {maxConnections: 50}")
        assert await app.reload() == ["ai.mcp.server.limits.maxConnections"]
        assert (await client.call_tool("echo", many)).text == "900"


admitted = set()


def while_admitted(request):
    return "ada" in admitted and "ada"


async def wait_for_ever(ctx: Context) -> None:
    await ctx.progress(1)
    await asyncio.Event().wait()


async def ask(ctx: Context) -> str:
    return str(await ctx.elicit("Sure?", bool))


@pytest.fixture
def served(tmp_path):
    """Serve a file, and give its endpoint and a function that reloads it with other limits."""

    @asynccontextmanager
    async def serve(limits, servers=None, **keys):
        def write(limits):
            functions = [f"{__name__}:{name}" for name in ("echo", "ask", "wait_for_ever")]
            server = {"functions": functions, "limits": limits, "expose": list(servers or ()), **keys}
            (tmp_path / "app.yml").write_text(json.dumps({"ai": {"mcp": {"server": server, "servers": servers or {}}}}))

        async def reload(**limits):
            write(limits)
            assert await app.reload() == []

        write(limits)
        async with App.load(tmp_path / "app.yml") as app, serving(app.asgi()) as url:
            yield f"{url}/mcp", reload

    return serve


async def test_open_sessions_get_a_new_idle_time(served):
    async with served({"sessionIdle": 2}) as (url, reload), aiohttp.ClientSession() as http:
        headers = {"Accept": "application/json, text/event-stream"}

        async def send(method, **params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            async with http.post(url, json=message, headers=headers) as reply:
                return reply

        client = {"name": "test", "version": "1"}
        opened = await send("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
        await reload(sessionIdle=12)
        await asyncio.sleep(3.2)  # Its first record would have gone by now, and the worker's copy is checked.
        assert (await send("ping")).status == 200
        await reload(sessionIdle=0.2)
        await asyncio.sleep(1)
        assert (await send("ping")).status == 404


async def test_a_running_call_is_judged_at_the_new_interval(served):
    admitted.add("ada")
    async with served({"recheck": 3600}, auth={"function": f"{__name__}:while_admitted"}) as (url, reload):
        async with Client.http(url) as client:
            began = asyncio.Event()
            call = asyncio.create_task(client.call_tool("wait_for_ever", on_progress=lambda *_: began.set()))
            await asyncio.wait_for(began.wait(), 30)
            await reload(recheck=0.05)
            admitted.clear()
            with pytest.raises(RpcError, match="withdrawn"):
                await asyncio.wait_for(call, 30)


async def test_a_question_gets_the_new_time_for_its_answer(served):
    async def never(request):
        await asyncio.Event().wait()

    async with served({}) as (url, reload), Client.http(url, on_elicit=never, protocol="2025-11-25") as client:
        await reload(answerTimeout=0.1)
        assert (await asyncio.wait_for(client.call_tool("ask"), 30)).is_error


async def test_a_users_child_stays_for_the_new_idle_time(served):
    code = "import os; from aifei.mcp import Server; s = Server(); s.tool(lambda: os.getpid(), name='pid'); s.run()"
    child = {"command": sys.executable, "args": ["-c", code], "env": {"WHO": "${user.id}"}}
    async with served({"upstreamIdle": 0.4}, {"own": child}, auth={"users": {"ada": "ada-token"}}) as (url, reload):
        async with Client.http(url, headers={"Authorization": "Bearer ada-token"}) as client:
            await client.list_tools()
            await reload(upstreamIdle=600)
            first = (await client.call_tool("own_pid")).text
            await asyncio.sleep(1)
            assert (await client.call_tool("own_pid")).text == first
