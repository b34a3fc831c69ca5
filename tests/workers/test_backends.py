"""The operations that must take one step, on both backends."""

import asyncio

import pytest

from aifei.mcp.server.state.backend import MemoryBackend
from aifei.mcp.server.state.redis import RedisBackend


@pytest.fixture
async def backend(fleet, request):
    made = RedisBackend(fleet.redis_url, request.node.name) if fleet.redis else MemoryBackend()
    yield made
    await made.close()


async def test_a_counter_loses_nothing_and_lives_from_its_first_count(backend):
    assert sorted(await asyncio.gather(*(backend.increment("n", 2, 60) for _ in range(20)))) == list(range(2, 41, 2))
    assert await backend.increment("n", -40, 60) == 0
    async with asyncio.timeout(10):
        await backend.increment("brief", 1, 0.05)
        while await backend.increment("brief", 0, 60):
            await asyncio.sleep(0.01)


async def test_only_one_creates(backend):
    made = await asyncio.gather(*(backend.create("code", {"by": b"%d" % n}, 60) for n in range(20)))
    assert sum(made) == 1
    assert await backend.read("code") == {"by": b"%d" % made.index(True)}


async def test_no_cancellation_is_lost_whichever_step_a_write_has_reached(backend):
    for turns in range(80):
        task = asyncio.create_task(backend.write("key", {"field": b"1"}, 1))
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == was_running, turns
        await backend.close()
