"""A limit makes calls wait, and never makes them wait for ever."""

import asyncio
import sys
import threading
import time

import aiohttp
import pytest

from aifei.mcp import Client, Limits, RpcError, Server, SyncContext, TransportError, User
from tests.gateway.test_users import ERAS
from tests.support import serving, until

# It serves nothing else while it asks, and writes each id last, as the TypeScript SDK does.
CHILD = """
import json, sys, time
def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
def text(id, text):
    send(result={"content": [{"type": "text", "text": text}]}, id=id)
incoming, put_off, held = map(json.loads, sys.stdin), [], []
while message := put_off.pop(0) if put_off else next(incoming, None):
    method, id, name = message.get("method"), message.get("id"), message.get("params", {}).get("name")
    if method == "initialize":
        about = {"name": "db", "version": "1"}
        send(result={"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}, id=id)
    elif method == "tools/list":
        names = "ask", "write", "hold", "large", "slow"
        send(result={"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}, id=id)
    elif name == "ask":
        question = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
        send(method="elicitation/create", params=question, id="q")
        while (other := next(incoming)).get("id") != "q":
            put_off.append(other)
        text(id, "done")
    elif name == "hold":
        held.append(id)
    elif name == "large":
        send(method="notifications/message", params={"level": "info", "data": {"x": "x" * 200_000, "id": held[0]}})
        text(id, "x" * 200_000)
        text(held.pop(), "done")
    elif name:
        time.sleep(2.5 * (name == "slow"))
        text(id, "done")
    elif method and id is not None:
        send(error={"code": -32601, "message": "Method not found"}, id=id)
"""


def child(**options):
    return Client.stdio(sys.executable, "-c", CHILD, **options)


async def test_an_answer_reaches_an_upstream_that_the_next_call_waits_for():
    gateway, writes = Server(), []
    gateway.mount(child(), max_concurrency=1)

    async def agree(request):
        writes.append(asyncio.create_task(client.call_tool("write")))
        await asyncio.wait(writes, timeout=0.3)
        return True

    async with gateway, Client.local(gateway, on_elicit=agree, timeout=20) as client:
        assert (await client.call_tool("ask")).text == (await writes[0]).text == "done"
        assert (await client.call_tool("write")).text == "done"


@pytest.mark.parametrize("era", ERAS)
async def test_a_question_on_the_only_thread_gives_way_to_another_user(era):
    server, asked, answer = Server(max_concurrency=1, timeout=4), asyncio.Event(), asyncio.Event()
    server.tool(lambda: "rows", name="query")

    @server.tool
    def delete(ctx: SyncContext):
        return "deleted" if ctx.elicit("Delete it?") else "kept"

    async def hesitate(request):
        asked.set()
        return await answer.wait()

    ada = Client.local(server, user=User("ada"))
    async with server, ada, Client.local(server, user=User("bob"), on_elicit=hesitate, protocol=era) as bob:
        deleting = asyncio.create_task(bob.call_tool("delete"))
        await asked.wait()
        assert (await ada.call_tool("query")).text == "rows"
        answer.set()
        assert "withdrawn" in (await deleting).text


async def test_no_question_is_asked_on_the_only_thread_while_another_user_waits():
    server, began, go, questions = Server(max_concurrency=1), threading.Event(), threading.Event(), []
    server.tool(lambda: "rows", name="query", task=True)

    @server.tool
    def delete(ctx: SyncContext):
        began.set()
        go.wait()
        return ctx.elicit("Delete it?")

    bob = Client.local(server, user=User("bob"), on_elicit=questions.append)
    async with server, bob, Client.local(server, user=User("ada")) as ada:
        deleting = asyncio.create_task(bob.call_tool("delete"))
        await until(began.is_set)
        query = await ada.start_tool("query")
        go.set()
        assert (await query.result()).text == "rows"
        assert "withdrawn" in (await deleting).text and not questions


async def test_a_task_that_waits_for_a_place_has_its_id_and_can_be_cancelled():
    server, ran, finish = Server(), [], asyncio.Event()

    @server.tool(task="required", max_concurrency=1)
    async def build(name: str):
        ran.append(name)
        await finish.wait()
        return name

    async with server, Client.local(server) as client:
        first, second, third = [await client.start_tool("build", {"name": name}) for name in "abc"]
        await second.cancel()
        finish.set()
        assert [(await first.result()).text, (await third.result()).text] == ran == ["a", "c"]


async def test_a_stalled_loop_does_not_lift_the_thread_limit():
    server, began, stalled = Server(), [], threading.Event()

    @server.tool
    def query(ctx: SyncContext):
        began.append(None)
        stalled.wait()
        ctx.progress(1)

    async with server, Client.local(server) as client:
        calls = asyncio.gather(*(client.call_tool("query") for _ in range(100)))
        await until(lambda: len(began) == 40)
        stalled.set()
        time.sleep(1.5)
        during_the_stall = len(began)
        await calls
    assert during_the_stall == 40


async def test_an_oversized_reply_whose_id_comes_last_fails_only_its_own_call():
    async with child(max_message=100_000) as client:
        await client.list_tools()
        held, large = await asyncio.gather(client.call_tool("hold"), client.call_tool("large"), return_exceptions=True)
    assert "max_message" in str(large)
    assert held.text == "done"


async def test_an_oversized_event_of_legacy_sse_fails_only_its_own_call():
    server, began, finish = Server(), asyncio.Event(), asyncio.Event()
    server.tool(lambda: "x" * 200_000, name="large")

    @server.tool
    async def hold():
        began.set()
        return await finish.wait()

    async with serving(server.asgi(sse_path="/sse")) as url, Client.sse(f"{url}/sse", max_message=100_000) as client:
        held = asyncio.create_task(client.call_tool("hold"))
        await began.wait()
        with pytest.raises(TransportError, match="max_message"):
            await client.call_tool("large")
        finish.set()
        assert (await held).text == "true"


def endless(**options):
    """Return a server with a tool that never returns, and the events of that tool's start and end."""
    server, began, ended = Server(**options), asyncio.Event(), asyncio.Event()

    @server.tool(task=True)
    async def forever():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    return server, began, ended


@pytest.mark.parametrize("cancels", [True, False])
async def test_a_task_ends_when_the_client_that_waits_for_it_closes(cancels):
    server, began, ended = endless()
    async with server:
        async with Client.local(server) as client:
            call = asyncio.create_task(client.call_tool("forever"))
            await began.wait()
            await until(lambda: any(home.awaited_tasks for home in client._router._homes.values()))
            if cancels:
                call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        await ended.wait()


async def test_a_task_ends_when_nobody_polls_it():
    server, _, ended = endless(limits=Limits(session_idle=1))
    async with server, Client.local(server) as client, Client.local(server, user=User("eve")) as eve:
        task = await client.start_tool("forever")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task.result(), 2)
        assert not ended.is_set()
        while not ended.is_set():  # Another user's polls do not keep it.
            with pytest.raises(RpcError, match="unknown"):
                await eve.task(task.id).status()
            await asyncio.sleep(0.05)
        with pytest.raises(RpcError, match="nobody polled it"):
            await task.result()


async def test_a_call_ends_with_the_session_of_a_client_that_has_gone():
    server, began, ended = endless(limits=Limits(session_idle=0.5))
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    async with serving(server.asgi()) as url, aiohttp.ClientSession() as http:

        async def post(method, params, **headers):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            async with http.post(f"{url}/mcp", json=message, headers=headers) as response:
                await response.read()
                return response.headers

        session = {"mcp-session-id": (await post("initialize", hello))["mcp-session-id"]}
        call = asyncio.create_task(post("tools/call", {"name": "forever"}, **session))
        await began.wait()
        await asyncio.wait([call], timeout=1.5)
        assert not ended.is_set()
        call.cancel()
        await ended.wait()
        assert server.session_count == 0


async def test_a_mounts_timeout_holds_above_that_of_its_client():
    gateway = Server()
    gateway.mount(child(timeout=1.5), timeout=60)
    async with gateway, Client.local(gateway) as client:
        assert (await client.call_tool("slow")).text == "done"
