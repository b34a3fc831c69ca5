"""Large answers count in bytes, and wait for room. The soak's part `bounds` measures the memory."""

import asyncio
import gc
import json
import tempfile
import tracemalloc
from subprocess import PIPE

import psutil
import pytest
from aiohttp import ClientSession, web

from aifei.mcp import Client, Limits, RpcError, Server
from tests.http.hosts import on_own_socket
from tests.http.wire import request
from tests.support import ROOT, until
from tests.workers.fleet import worker_command

PART = b"x" * 65536


async def test_one_users_answers_wait_for_room_while_another_is_served():
    may_end, sent = asyncio.Event(), []

    async def export(request):
        """Send 16 MiB. Ada's answers do not end until they may, so they keep the room that they have."""
        await (response := web.StreamResponse(headers={"content-type": "text/plain"})).prepare(request)
        for _ in range(256):
            await response.write(PART)
        if request.match_info["user"] == "ada":
            sent.append(True)
            await may_end.wait()
        return response

    app = web.Application()
    app.router.add_get("/{user}", export)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    user = {"name": "user", "in": "path", "required": True, "schema": {"type": "string"}}
    paths = {"/{user}": {"get": {"operationId": "export", "parameters": [user]}}}
    document = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": paths}
    server = Server(limits=Limits(max_unread=72 << 20, max_message=18 << 20))
    server.add_api(document, base_url=f"http://127.0.0.1:{runner.addresses[0][1]}")
    try:
        async with server, Client.local(server, user="ada") as ada, Client.local(server, user="alan") as alan:
            calls = asyncio.gather(*(ada.call_tool("export", {"user": "ada"}) for _ in range(6)))
            await until(lambda: sent)
            for _ in range(3):
                assert len((await alan.call_tool("export", {"user": "alan"})).text) == 16 << 20
            assert len(sent) < 4
            may_end.set()
            assert [len(result.text) for result in await calls] == [16 << 20] * 6
    finally:
        may_end.set()
        await runner.cleanup()


async def test_the_answers_of_an_app_in_this_process_wait_for_room():
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app, sent, may_end = FastAPI(), [], asyncio.Event()

    @app.get("/export", operation_id="export")
    async def export(user: str):
        async def parts():
            for _ in range(64):
                yield b"x" * (256 << 10)
            if user == "ada":
                sent.append(user)
                await may_end.wait()

        return StreamingResponse(parts(), media_type="text/plain")

    server = Server(limits=Limits(max_unread=72 << 20, max_message=18 << 20))
    server.add_api(app)
    async with server, Client.local(server, user="ada") as ada, Client.local(server, user="alan") as alan:
        calls = asyncio.gather(*(ada.call_tool("export", {"user": "ada"}) for _ in range(6)))
        await until(lambda: sent)
        assert len((await alan.call_tool("export", {"user": "alan"})).text) == 16 << 20
        sent_early = len(sent)
        may_end.set()
        assert [len(result.text) for result in await calls] == [16 << 20] * 6
    assert sent_early == 1


async def test_a_relayed_result_is_freed_at_once_and_not_by_the_garbage_collector():
    async def size_of_export():
        return len((await client.call_tool("export")).text)

    far, gateway = Server(), Server()
    far.tool(lambda: "x" * (4 << 20), name="export", description="Export.")
    async with on_own_socket(far.asgi()) as url, gateway:
        gateway.mount(Client.http(f"{url}/mcp"))
        async with Client.local(gateway) as client:
            await client.list_tools()
            gc.disable()
            tracemalloc.start()
            try:
                assert await asyncio.gather(*(size_of_export() for _ in range(10))) == [4 << 20] * 10
                await until(lambda: tracemalloc.get_traced_memory()[0] < 20 << 20)
            finally:
                tracemalloc.stop()
                gc.enable()


class Exports:
    """Gives results of 1 MiB, which all come to be in one turn of the loop."""

    def __init__(self, count):
        self.count, self._together = count, asyncio.Barrier(count)

    def source(self, kind, server, limits, **options):
        async def export(n: int) -> str:
            await self._together.wait()
            return str(n % 10) * (1 << 20)

        if kind == "app":
            from fastapi import FastAPI
            from fastapi.responses import PlainTextResponse

            (app := FastAPI()).get("/export", operation_id="export", response_class=PlainTextResponse)(export)
            server.add_api(app, **options)
        elif kind in ("function", "task"):
            server.tool(export, task=kind == "task")
        else:
            (inner := Server(limits=limits)).tool(export)
            server.mount(inner if kind == "mounted" else Client.local(inner))

    async def fetch(self, client):
        """Return for each call True if it got its own result, and else its error."""

        async def one(n):
            try:
                return (await client.call_tool("export", {"n": n})).text == str(n % 10) * (1 << 20)
            except RpcError as error:
                return error.message

        return await asyncio.gather(*map(one, range(self.count)))


@pytest.mark.parametrize("kind", ["function", "task", "mounted", "client", "app"])
async def test_results_that_are_finished_together_all_arrive_in_little_memory(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    limits, exports = Limits(max_unread=4 << 20, max_task_results=8 << 20), Exports(80)
    exports.source(kind, server := Server(limits=limits), limits)
    async with server, Client.local(server, user="ada") as client:
        await client.list_tools()
        gc.disable()
        tracemalloc.start()
        try:
            assert await exports.fetch(client) == [True] * 80
            assert tracemalloc.get_traced_memory()[1] < 50 << 20
        finally:
            tracemalloc.stop()
            gc.enable()
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


async def test_with_no_disk_a_result_that_finds_no_room_is_an_error_that_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    limits, exports = Limits(max_unread=4 << 20), Exports(10)
    exports.source("function", server := Server(limits=limits), limits)
    async with server, Client.local(server, user="ada") as client:
        outcomes = set(await exports.fetch(client))
    assert len(outcomes) == 2 and "The call ran, but its result was dropped" in (outcomes - {True}).pop()


async def test_the_replies_of_a_batch_count_as_unread():
    server = Server(limits=Limits(max_unread=7 << 20))
    server.tool(lambda: "x" * (1 << 20), name="export", description="Export.")
    hello = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    opening = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello}
    batch = [{"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": {"name": "export"}} for n in range(10)]
    async with on_own_socket(server.asgi()) as url, ClientSession() as http:
        async with http.post(f"{url}/mcp", json=opening) as opened:
            session = {"mcp-session-id": opened.headers["mcp-session-id"]}
        for _ in range(2):
            async with http.post(f"{url}/mcp", json=batch, headers=session) as response:
                replies = await response.json()
            assert [reply["id"] for reply in replies] == list(range(10))
            assert sum("result" in reply for reply in replies) == 3
            assert all("max_unread" in reply["error"]["message"] for reply in replies if "error" in reply)


async def test_replies_that_wait_on_disk_are_sent_after_the_input_has_ended():
    command = worker_command(limits={"max_unread": 1 << 20})
    child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, cwd=ROOT, limit=8 << 20)
    for n in range(20):
        message = request("tools/call", name="export", arguments={"size": 5 << 20}) | {"id": n}
        child.stdin.write(json.dumps(message).encode() + b"\n")
    child.stdin.close()
    answered = []
    async for line in child.stdout:
        answered += [json.loads(line)["id"]] * (len(line) > 5 << 20)
        await asyncio.sleep(0.05)
    assert (sorted(answered), await child.wait()) == (list(range(20)), 0)


async def test_all_that_waits_on_disk_counts_against_one_bound():
    """Each app has one answer in memory, and three that need the disk. That has room for four."""
    server, exports = Server(limits=Limits(max_unread=4 << 20, max_spooled=4 << 20)), Exports(8)
    for prefix in "a", "b":
        exports.source("app", server, None, prefix=prefix)
    async with server, Client.local(server) as client:
        calls = (client.call_tool(f"{prefix}_export", {"n": 1}) for prefix in "ab" * 4)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert sum("its result was dropped" in str(getattr(it, "text", it)) for it in outcomes) == 2
