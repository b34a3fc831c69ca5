"""A request that is cut off halfway, or served by another worker, leaves all workers in agreement."""

import asyncio
import contextlib
import json

import aiohttp
import pytest

from aifei.mcp import Client, Context, Server
from tests.support import serving
from tests.workers.fleet import Fleet
from tests.workers.wire import HANDSHAKE, STATELESS, Reply, request


@pytest.fixture(scope="module")
def fleet():
    with Fleet(2) as fleet:
        yield fleet


async def test_a_subscription_that_was_cancelled_halfway_works_when_it_is_made_again(fleet, peer):
    old, wanted = peer(), {"uri": "memo://a"}
    await old.initialize(0)
    stream = await old.http(0, "GET")
    await (await old.send(0, "resources/subscribe", {"uri": "memo://b"})).result()
    with fleet.redis.frozen():
        message = request("resources/subscribe", wanted)
        subscribing = asyncio.create_task(old.http(0, "POST", message))
        for _ in range(3):  # By the end of these, the subscription waits for Redis.
            await (await old.send(0, "ping")).result()
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": message["id"]}}
        await old.http(0, "POST", cancel)
        await subscribing
    await (await old.send(1, "resources/subscribe", wanted)).result()
    server = Server("sample", redis=fleet.redis_url)
    async with server:
        await server.notify_resource_updated("memo://a")
        await server.notify_resource_updated("memo://b")
    assert (await stream.next())["params"] == wanted


async def test_a_request_that_another_worker_took_keeps_its_address_its_query_and_its_user(fleet, stack):
    def worker():
        def authorize(request):
            seen.append((request.scope["client"][0], request.scope["scheme"], request.query["team"], request.user.id))
            return True

        inner, server = Server(authorize=authorize), Server("two", redis=fleet.redis_url, authorize=lambda _: "ada")
        inner.tool(lambda: "done", name="work")
        server.mount(inner)
        return stack.enter_async_context(serving(server.asgi(sse_path="/sse")))

    seen, first, second = [], await worker(), await worker()
    http = await stack.enter_async_context(aiohttp.ClientSession())
    stream = Reply(await http.get(f"{first}/sse?team=red"))
    path = (await stream.data()).decode() + "&team=red"
    opening = {"protocolVersion": HANDSHAKE, "capabilities": {}, "clientInfo": {"name": "by hand", "version": "1"}}
    for message in request("initialize", opening), request("tools/call", {"name": "work"}):
        assert (await http.post(second + path, json=message)).status == 202
        result = await stream.result()
    assert result["content"][0]["text"] == "done", json.dumps(result)
    assert set(seen) == {("127.0.0.1", "http", "red", "ada")}


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
@pytest.mark.parametrize("protocol", [HANDSHAKE, STATELESS])
async def test_a_loop_may_start_its_tasks_eagerly(protocol):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    server = Server()

    @server.tool(task=True)
    async def confirm(ctx: Context) -> bool:
        return await ctx.elicit("Sure?")

    async with serving(server.asgi()) as url, contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client.http(f"{url}/mcp", protocol=protocol, on_elicit=lambda _: True))
        assert (await client.call_tool("confirm")).text == "true"
        http = await stack.enter_async_context(aiohttp.ClientSession(headers={"mcp-session-id": "unknown"}))
        assert (await http.post(f"{url}/mcp", json=request("ping"))).status == 404
