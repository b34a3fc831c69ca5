"""The pool that runs plain functions."""

import asyncio
import threading

import pytest

from aifei.concurrency import Threads, threads
from aifei.mcp import Server, SyncClient, SyncContext, TransportError
from tests.support import until


async def test_reporting_progress_does_not_add_threads(reach):
    server, used = Server(), set()

    @server.tool
    def work(ctx: SyncContext):
        used.add(threading.current_thread())
        for step in range(3):
            ctx.progress(step)

    client = await reach("local", server=server)
    await asyncio.gather(*(client.call_tool("work") for _ in range(300)))
    assert 1 < len(used) <= threads.limit == 40


async def test_a_thread_that_waits_frees_its_place_and_has_to_win_it_back(reach, monkeypatch):
    monkeypatch.setattr(threads, "limit", 2)
    server, everyone_asked, working, peaks = Server(), asyncio.Barrier(10), [], []

    @server.tool
    def ask(ctx: SyncContext):
        ctx.elicit("Go?")
        working.append(1)
        threading.Event().wait(0.01)
        peaks.append(len(working))
        working.pop()

    async def on_elicit(request):
        await everyone_asked.wait()
        return True

    client = await reach("local", server=server, on_elicit=on_elicit)
    await asyncio.gather(*(client.call_tool("ask") for _ in range(10)))
    assert len(peaks) == 10 and max(peaks) <= 2


async def test_nested_blocking_calls_do_not_deadlock(reach):
    inner, outer = Server(), Server()
    inner.tool(lambda: "deep", name="look")
    with SyncClient.local(inner) as upstream:
        outer.tool(lambda: upstream.call_tool("look").text, name="ask")
        client = await reach("local", server=outer)
        results = await asyncio.gather(*(client.call_tool("ask") for _ in range(120)))
    assert {result.text for result in results} == {"deep"}


async def test_calls_in_a_row_share_a_thread_and_spare_ones_retire():
    pool, together = Threads(8, idle_seconds=0.02), threading.Barrier(8)
    burst = await asyncio.gather(
        *(pool.run(lambda: together.wait() * 0 or threading.current_thread()) for _ in range(8))
    )
    assert len({await pool.run(threading.current_thread) for _ in range(20)}) == 1
    await until(lambda: sum(thread.is_alive() for thread in burst) == 1)


async def test_a_full_queue_is_a_refusal_that_ran_nothing(reach, monkeypatch):
    monkeypatch.setattr(threads, "limit", 1)
    monkeypatch.setattr(threads, "max_queued", 1)
    server, go, runs = Server(), threading.Event(), []
    server.tool(lambda: runs.append(go.wait()), name="hold")
    client = await reach("local", server=server)
    await client.connect()
    calls = [asyncio.create_task(client.call_tool("hold")) for _ in range(3)]
    try:
        with pytest.raises(TransportError, match="wait for a thread") as raised:
            await calls[2]
    finally:
        go.set()
    await asyncio.gather(*calls[:2])
    assert (raised.value.maybe_executed, len(runs)) == (False, 2)
