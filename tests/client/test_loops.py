"""A client and a server work from any event loop or thread, in any order."""

import asyncio
import gc
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from aifei.mcp import Client, SyncClient, TransportError
from tests.server import sample
from tests.support import serving, until
from tests.ways import HANDSHAKE


def child(**options):
    return Client.stdio(sys.executable, sample.__file__, **options)


def test_short_lived_loops_in_many_threads_share_one_child():
    client = child()
    with ThreadPoolExecutor(4) as pool:
        pids = set(pool.map(lambda _: asyncio.run(client.call_tool("pid")).text, range(32)))
    asyncio.run(client.close())
    assert len(pids) == 1


async def test_short_lived_loops_share_one_http_session():
    server = sample.build()
    async with serving(server.asgi()) as url:
        client = Client.http(f"{url}/mcp", protocol=HANDSHAKE)
        calls = [asyncio.to_thread(lambda: asyncio.run(client.call_tool("who"))) for _ in range(12)]
        assert len({result.structured["session"] for result in await asyncio.gather(*calls)}) == 1
        await client.close()
        assert server.session_count == 0


def test_short_lived_loops_in_many_threads_reach_a_server_in_this_process():
    client = Client.local(sample.build())
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda n: asyncio.run(client.call_tool("echo", {"text": str(n)})).text, range(32)))
    assert texts == [str(n) for n in range(32)]


@pytest.mark.parametrize("protocol", [None, HANDSHAKE])
def test_callbacks_run_on_the_loop_of_their_call(protocol):
    async def on_elicit(request):
        seen.append(asyncio.get_running_loop())
        return True

    async def request():
        await client.call_tool("confirm")
        await client.call_tool("chatter", on_progress=lambda *_: seen.append(asyncio.get_running_loop()))
        return asyncio.get_running_loop()

    client, seen = child(on_elicit=on_elicit, protocol=protocol), []
    first, second = asyncio.run(request()), asyncio.run(request())
    asyncio.run(client.close())
    assert seen == [first, first, second, second]


async def test_a_blocking_call_works_while_the_loop_of_the_connection_is_held_up():
    blocking = SyncClient.stdio(sys.executable, sample.__file__)
    async with blocking.aio as client:
        assert blocking.call_tool("echo", {"text": "x"}).text == "x"
        assert (await client.call_tool("echo", {"text": "y"})).text == "y"


@pytest.mark.parametrize("where", ["child", "local"])
async def test_a_dropped_client_leaves_nothing_behind(where):
    before = asyncio.all_tasks()
    client = child() if where == "child" else Client.local(sample.build())
    pid = int((await client.call_tool("pid")).text)
    del client
    gc.collect()
    await until(lambda: asyncio.all_tasks() <= before and (where == "local" or not psutil.pid_exists(pid)))


def test_a_closed_server_is_opened_by_a_new_client_but_not_by_an_old_one():
    async def serve_once():
        async with Client.local(server) as old:
            await old.call_tool("echo", {"text": "x"})
            await server.close()
            await until(lambda: not old.connected)
            with pytest.raises(TransportError, match="shutting down"):
                await old.ping()
        async with Client.local(server) as new:
            text = (await new.call_tool("echo", {"text": "again"})).text
        await server.close()
        return text

    server = sample.build()
    assert [asyncio.run(serve_once()) for _ in range(2)] == ["again"] * 2


def test_the_blocking_client_has_the_same_parameters():
    for name, method in vars(SyncClient).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            assert inspect.signature(method).parameters == inspect.signature(getattr(Client, name)).parameters, name
