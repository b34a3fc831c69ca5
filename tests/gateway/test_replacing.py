"""Replacing a gateway's mounts while it runs."""

import asyncio

import pytest

from aifei.mcp import Client, Mount, RpcError, Server, User
from tests.gateway.scripted import Scripted
from tests.server import sample
from tests.support import until
from tests.ways import HANDSHAKE, STATELESS


async def test_an_unchanged_upstream_keeps_its_sessions_under_new_rules():
    gateway, upstream, changes = Server(), Client.local(sample.build(), protocol=HANDSHAKE), []
    await gateway.replace_mounts([Mount(upstream, prefix="up", allow=["who"])])
    async with gateway, Client.local(gateway, user=User("ada"), on_tools_changed=changes.append) as client:
        before = (await client.call_tool("up_who")).structured
        await gateway.replace_mounts([Mount(upstream, prefix="new", allow=["who", "echo"])])
        await until(lambda: changes and [tool.name for tool in changes[-1]] == ["new_echo", "new_who"])
        assert (await client.call_tool("new_who")).structured == before


async def test_a_removed_upstream_finishes_its_calls_and_is_then_closed():
    started, release = asyncio.Event(), asyncio.Event()

    async def on_call(peer, params):
        started.set()
        await release.wait()
        return {"content": [{"type": "text", "text": "done"}]}

    gateway = Server()
    gateway.mount(Client(script := Scripted(on_call)))
    async with gateway, Client.local(gateway, user=User("ada")) as client:
        call = asyncio.create_task(client.call_tool("t"))
        await started.wait()
        await gateway.replace_mounts([])
        with pytest.raises(RpcError, match="Unknown tool"):
            await client.call_tool("t")
        await until(lambda: script.peers[0].closed)
        release.set()
        assert (await call).text == "done"
        await until(lambda: script.peers[1].closed)


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE, None])
async def test_no_call_fails_while_the_upstream_is_replaced_again_and_again(era):
    def mount():
        server = Server()

        @server.tool
        async def echo(text: str) -> str:
            await asyncio.sleep(0.002)
            return text

        return Mount(Client.local(server, protocol=era) if era else server, prefix="up", max_concurrency=2)

    async def keep_calling(name):
        async with Client.local(gateway, user=User(name)) as client:
            while not done:
                assert (await client.call_tool("up_echo", {"text": name})).text == name
                calls.append(name)

    gateway, done, calls = Server(), False, []
    async with gateway, asyncio.TaskGroup() as group:
        await gateway.replace_mounts([mount()])
        for name in "abcd":
            group.create_task(keep_calling(name))
        for number in range(100):
            await gateway.replace_mounts([mount()])
            await asyncio.sleep(0.001 * (number % 10))
        done = True
    assert set(calls) == set("abcd")


async def test_a_subscription_moves_to_the_new_upstream():
    gateway, new, updates = Server(), sample.build(), []
    gateway.mount(Client.local(sample.build()))
    async with gateway, Client.local(gateway, on_resource_updated=updates.append) as client:
        await client.subscribe("memo://notes")
        await gateway.replace_mounts([Mount(Client.local(new))])
        async with asyncio.timeout(10):
            while not updates:
                await new.notify_resource_updated("memo://notes")
                await asyncio.sleep(0.02)


async def test_a_bad_list_changes_nothing():
    gateway = Server()
    gateway.mount(sample.build())
    with pytest.raises(TypeError, match="Mount"):
        await gateway.replace_mounts([Server()])
    assert "echo" in gateway.tools
