"""After a child dies, a server restarts or a session is lost, the next call simply works."""

import asyncio
import os
import signal
import sys

import psutil
import pytest

from aifei.concurrency import backoff
from aifei.mcp import Client, TransportError
from tests.client import scripted
from tests.server import sample
from tests.support import free_port, process_on, serving, until
from tests.ways import HANDSHAKE, STATELESS, counted


async def pid_of(client):
    return int((await client.call_tool("pid")).text)


async def assert_restored(client, logs, updated):
    await client.call_tool("chatter")
    await client.call_tool("touch", {"uri": "memo://notes"})
    await until(lambda: logs and len(updated) > 1)  # The first update stands for those that may have been missed.
    assert ([log.level for log in logs], updated) == (["error"], ["memo://notes"] * 2)


async def prepare(client):
    await client.subscribe("memo://notes")
    await client.set_log_level("error")


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_a_child_that_died(reach, era):
    logs, updated = [], []
    client = await reach("stdio", era, on_log=logs.append, on_resource_updated=updated.append)
    await prepare(client)
    os.kill(await pid_of(client), signal.SIGKILL)
    await until(lambda: not client.connected)
    await assert_restored(client, logs, updated)


@pytest.mark.parametrize(("path", "protocol"), [("/mcp", None), ("/mcp", HANDSHAKE), ("/sse", HANDSHAKE)])
async def test_a_server_that_restarted(path, protocol):
    port, logs, updated = free_port(), [], []
    options = {"protocol": protocol, "on_log": logs.append, "on_resource_updated": updated.append}
    client = Client.http(f"http://127.0.0.1:{port}{path}", **options)
    with process_on(port, sys.executable, sample.__file__, port) as process:
        await prepare(client)
        waiting = asyncio.create_task(client.call_tool("wait", {"seconds": 60}))
        while not await counted(client, "wait started"):
            pass
        process.kill()
        with pytest.raises(TransportError) as raised:
            await waiting
        assert raised.value.maybe_executed
    with process_on(port, sys.executable, sample.__file__, port):
        await assert_restored(client, logs, updated)
        await client.close()


async def test_ten_calls_meet_a_forgotten_session():
    async def app(scope, receive, send):
        await current(scope, receive, send)

    async def note(ctx, call_next):
        methods.append(ctx.method)
        return await call_next(ctx)

    current, logs, updated, methods = sample.build().asgi(), [], [], []
    options = {"protocol": HANDSHAKE, "on_log": logs.append, "on_resource_updated": updated.append}
    async with serving(app, lifespan="off") as url, Client.http(f"{url}/mcp", **options) as client:
        await prepare(client)
        (fresh := sample.build()).middleware(note)
        current = fresh.asgi()
        results = await asyncio.gather(*(client.call_tool("echo", {"text": str(n)}) for n in range(10)))
        assert [result.text for result in results] == list("0123456789")
        assert (methods.count("initialize"), methods.count("tools/call")) == (1, 10)
        await assert_restored(client, logs, updated)


@pytest.mark.parametrize(("before", "after"), [(STATELESS, HANDSHAKE), (HANDSHAKE, STATELESS)])
async def test_a_server_that_comes_back_in_the_other_era(before, after):
    port = free_port()
    client = Client.http(f"http://127.0.0.1:{port}/mcp")
    for version in (before, after):
        async with serving(sample.build(versions=[version]).asgi(), port):
            assert (await client.call_tool("who")).structured["version"] == version
    await client.close()


async def test_every_waiting_call_learns_how_the_child_ended():
    async with Client.stdio(sys.executable, scripted.__file__, "dies") as client:
        errors = await asyncio.gather(*(client.call_tool("x") for _ in range(3)), return_exceptions=True)
    assert [("code 3" in str(e), "out of memory" in str(e), e.maybe_executed) for e in errors] == [(True,) * 3] * 3


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_the_heartbeat_replaces_a_dead_or_frozen_child(reach, fate):
    reconnected = []
    client = await reach("stdio", heartbeat=0.1, on_tools_changed=lambda: reconnected.append(True))
    os.kill(first := await pid_of(client), fate)
    await until(lambda: reconnected and not psutil.pid_exists(first), 30)
    assert await pid_of(client) != first


async def test_the_heartbeat_waits_for_a_server_to_come_back():
    port, server = free_port(), sample.build()
    client = Client.http(f"http://127.0.0.1:{port}/mcp", heartbeat=0.05, protocol=HANDSHAKE)
    async with serving(sample.build().asgi(), port):
        await client.connect()
    await until(lambda: not client.connected)
    async with serving(server.asgi(), port):
        await until(lambda: server.session_count == 1)
        await client.close()


def test_one_client_in_one_event_loop_after_another():
    client = Client.stdio(sys.executable, sample.__file__)
    first, second = asyncio.run(pid_of(client)), asyncio.run(pid_of(client))
    asyncio.run(client.close())
    assert first == second and not psutil.pid_exists(first)


def test_pauses_between_attempts_double_with_jitter_up_to_ten_minutes():
    pauses = {failures: [backoff(failures, 1) for _ in range(50)] for failures in (0, 3, 10_000)}
    for failures, longest in ((0, 1), (3, 8), (10_000, 600)):
        assert longest / 2 <= min(pauses[failures]) < max(pauses[failures]) <= longest
