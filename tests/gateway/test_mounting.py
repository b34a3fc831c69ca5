"""`Server.mount`."""

import asyncio
import os
import signal
import sys

import pytest

from aifei.mcp import Client, Limits, RpcError, Server, User
from tests.server import sample
from tests.support import free_port, serving, until
from tests.ways import HANDSHAKE, STATELESS, WAYS


@pytest.fixture
def gateway(reach):
    async def make(way, **options):
        server = Server("gateway")
        server.mount(sample.build() if way is None else await reach(*way), **{"prefix": "up"} | options)
        return server

    return make


async def reaches(client, name, expected):
    async with asyncio.timeout(10):
        while (await client.call_tool("up_count", {"name": name})).text != str(expected):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
@pytest.mark.parametrize("upstream", [*WAYS[2:], None], ids=str)
async def test_everything_passes_through(reach, gateway, upstream, era):
    logs, updated, tools, reports = [], [], [], []
    callbacks = {"on_log": logs.append, "on_resource_updated": updated.append, "on_tools_changed": tools.append}
    client = await reach("http", era, await gateway(upstream), on_elicit=lambda request: True, **callbacks)
    assert (await client.call_tool("up_weather", {"city": "Oslo"})).structured["city"] == "Oslo"
    assert (await client.list_tools())[0].name == "up_echo"
    assert len((await client.call_tool("up_media")).content) == 5
    assert (await client.call_tool("up_fail", {"how": "tool"})).text == "No luck."
    with pytest.raises(RpcError, match="Seven"):
        await client.call_tool("up_fail", {"how": "rpc"})
    assert (await client.read_resource("bin://logo")).blob == b"\x00\x01"
    assert '"id":7' in (await client.read_resource("db://users/7/posts")).text
    with pytest.raises(RpcError, match="not found"):
        await client.read_resource("memo://missing")
    assert (await client.get_prompt("up_greet", {"name": "a"})).text == "hi a"
    assert (await client.complete("up_greet", "name", "G")).values == ["Grace"]
    assert (await client.complete((await client.list_resource_templates())[0].uri_template, "id", "1")).values == ["11"]
    await client.call_tool("up_chatter", on_progress=lambda *report: reports.append(report))
    assert (reports, [log.level for log in logs]) == ([(1, 2, None)], ["debug", "error"])
    assert (await client.call_tool("up_confirm")).text == "true"
    assert (await client.call_tool("up_job", {"seconds": 0, "ask": True})).text == "job True"
    await client.subscribe("memo://notes")
    await client.call_tool("up_touch", {"uri": "memo://notes"})
    await client.call_tool("up_grow", {"name": "fresh"})
    await until(lambda: updated and tools and tools[-1][-1].name == "up_fresh")
    waiting = asyncio.create_task(client.call_tool("up_wait", {"seconds": 60}))
    await reaches(client, "wait started", 1)
    waiting.cancel()
    await reaches(client, "wait ended", 1)


async def test_allow_and_deny_hold_for_calls(reach, gateway):
    client = await reach("local", server=await gateway(("local", STATELESS), allow=["a*", "echo"], deny=["ask*"]))
    assert [tool.name for tool in await client.list_tools()] == ["up_echo", "up_add", "up_announce"]
    for name in ("up_ask", "up_pid", "pid"):
        with pytest.raises(RpcError, match="Unknown tool"):
            await client.call_tool(name)


@pytest.mark.parametrize("upstream", [*WAYS[2:], None], ids=str)
async def test_a_question_reaches_only_its_own_caller(reach, gateway, upstream):
    async def caller(name):
        async def on_elicit(request):
            await together.wait()
            return request.message == name

        client = await reach("local", server=server, on_elicit=on_elicit)
        return (await client.call_tool("up_confirm", {"message": name})).text

    server, together = await gateway(upstream), asyncio.Barrier(3)
    assert await asyncio.gather(*map(caller, "abc")) == ["true"] * 3


async def test_a_callers_headers_stay_at_the_gateway(reach, gateway):
    client = await reach("http", server=await gateway(("http", STATELESS)))
    assert (await client.call_tool("up_who", headers={"x-token": "mine"})).structured["token"] is None


async def test_a_mounted_server_keeps_its_scopes():
    inner, outer = Server(), Server()
    inner.tool(lambda: "secret", name="read", scopes=["admin"])
    outer.mount(inner, prefix="in")
    async with outer, Client.local(outer) as guest, Client.local(outer, user=User("a", {"admin"})) as admin:
        assert (await guest.list_tools(), (await admin.call_tool("in_read")).text) == ([], "secret")
        with pytest.raises(RpcError, match="admin"):
            await guest.call_tool("in_read")


async def test_a_dead_or_hanging_upstream_costs_only_its_own_tools(reach):
    server, port, changes = Server(limits=Limits(mount_wait=0.3)), free_port(), []
    server.mount(Client.stdio("sleep", "60"), prefix="hangs")
    server.mount(Client.http(f"http://127.0.0.1:{port}/mcp"), prefix="late", allow=["echo"])
    server.mount(Client.stdio(sys.executable, sample.__file__), prefix="up", allow=["pid"])
    client = await reach("local", server=server, on_tools_changed=lambda tools: changes.append([t.name for t in tools]))
    first = int((await client.call_tool("up_pid")).text)
    assert [tool.name for tool in await client.list_tools()] == ["up_pid"]
    os.kill(first, signal.SIGKILL)
    async with serving(sample.build().asgi(), port):
        await until(lambda: changes and "late_echo" in changes[-1])
        assert (await client.call_tool("late_echo", {"text": "x"})).text == "x"
        assert int((await client.call_tool("up_pid")).text) != first


async def test_a_rule_may_name_a_tool_as_it_is_shown_and_an_idle_one_is_logged(reach, gateway, caplog):
    client = await reach("local", server=await gateway(None, allow=["echo", "add", "ekko"], deny=["up_add"]))
    assert [tool.name for tool in await client.list_tools()] == ["up_echo"]
    assert "no tool that ekko in" in caplog.text


async def test_a_mounted_server_tells_its_callers_apart(reach):
    inner, outer = sample.build(), Server()
    inner.tool(lambda: "ran", name="must", task="required")

    @inner.middleware
    async def hide(ctx, call_next):
        result = await call_next(ctx)
        return result | {"tools": []} if ctx.method == "tools/list" and ctx.user is None else result

    outer.mount(inner, prefix="in")
    for _ in range(2):  # a gateway that is started again starts its mounts again
        async with outer, Client.local(outer, user=User("ada")) as ada:
            one, two = (Client.local(outer, user=User(name), protocol=HANDSHAKE) for name in ("bob", "eve"))
            async with one, two, Client.local(outer) as guest:
                assert await guest.list_tools() == [] != await ada.list_tools()
                assert len({(await client.call_tool("in_who")).structured["session"] for client in (one, two)}) == 2
                assert (await ada.call_tool("in_must")).text == "ran"


async def test_a_subscription_waits_for_its_upstream(reach):
    server, upstream, port, updated = Server(), sample.build(), free_port(), []
    server.mount(Client.http(f"http://127.0.0.1:{port}/mcp"), prefix="late")
    client = await reach("local", server=server, on_resource_updated=updated.append)
    await client.subscribe("memo://notes")
    async with serving(upstream.asgi(), port), asyncio.timeout(20):
        while not updated:
            await upstream.notify_resource_updated("memo://notes")
            await asyncio.sleep(0.05)
