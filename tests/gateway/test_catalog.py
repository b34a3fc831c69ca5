"""What is listed, and which source has a name, depends only on the sources and their order."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aifei.mcp import Client, Limits, Server
from tests.support import free_port, serving, until


def named(name, *tools):
    server = Server(name)
    for tool in tools:
        server.tool(lambda: name, name=tool)
    return server


async def names(client):
    return [tool.name for tool in await client.list_tools()]


async def test_a_slow_first_source_keeps_its_names_and_its_place():
    first, gateway, go = named("first", "same", "a"), Server(limits=Limits(mount_wait=0.05)), asyncio.Event()

    @first.middleware
    async def slowly(ctx, call_next):
        await go.wait()
        return await call_next(ctx)

    gateway.mount(Client.local(first))
    gateway.mount(Client.local(named("second", "b", "same")))
    async with gateway, Client.local(gateway) as client:
        call = asyncio.create_task(client.call_tool("same"))
        await until(lambda: "b" in gateway.tools)
        go.set()
        assert (await call).text == "first" and await names(client) == ["same", "a", "b"]


async def test_a_source_that_is_down_keeps_its_names():
    gateway, port = Server(), free_port()
    gateway.mount(Client.http(f"http://127.0.0.1:{port}/mcp"), name="first")
    gateway.mount(named("second", "same", "b"))
    async with gateway:
        client = Client.local(gateway)
        async with serving(named("first", "same").asgi(), port):
            assert (await client.call_tool("same")).text == "first"
        await until(lambda: list(gateway.tools) == ["b"])
        assert "'first' is unavailable" in (await client.call_tool("same")).text


async def test_a_removed_function_gives_its_name_to_the_next_source():
    gateway = named("own", "same")
    gateway.mount(named("mounted", "same"))
    async with gateway, Client.local(gateway) as client:
        assert (await client.call_tool("same")).text == "own"
        del gateway.tools["same"]
        assert (await client.call_tool("same")).text == "mounted"


@pytest.mark.parametrize("mounted", [False, True])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(changes=st.lists(st.tuples(st.integers(0, 11), st.booleans()), max_size=12))
def test_a_cursor_survives_changes_to_its_list(mounted, changes):
    async def walk():
        limits, original = Limits(page_size=2), [f"t{number}" for number in range(12)]
        server = Server(limits=limits)
        inner = Server() if mounted else server
        if mounted:
            server.mount(inner)
        for name in original:
            inner.tool(lambda: "", name=name)
        seen, touched, page, pending = [], set(), {}, list(changes)
        async with server, Client.local(server) as client:
            while not page or "nextCursor" in page:
                page = await client.request("tools/list", {"cursor": page.get("nextCursor")})
                seen += [tool["name"] for tool in page["tools"]]
                for number, comes_back in [pending.pop() for _ in range(min(3, len(pending)))]:
                    touched.add(name := f"t{number}")
                    if name in inner.tools:
                        del inner.tools[name]
                    if comes_back:
                        inner.tool(lambda: "", name=name)
        assert [name for name in seen if name not in touched] == [name for name in original if name not in touched]

    asyncio.run(walk())
