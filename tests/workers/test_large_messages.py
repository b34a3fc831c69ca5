"""A large message between two workers does not stay in Redis."""

import asyncio

from aifei.mcp import Client, Server
from tests.workers.fleet import Fleet


async def test_forwarded_results_do_not_fill_redis():
    (upstream := Server(versions=["2025-11-25"])).tool(lambda: "x" * (1 << 20), name="export")
    with Fleet(1) as fleet, fleet.store() as store:
        await asyncio.to_thread(store.config_set, "maxmemory", "12mb")
        one, other = (Server("gateway", redis=fleet.redis_url) for _ in range(2))
        for worker in one, other:
            worker.mount(Client.local(upstream))
        async with one, other, Client.local(one, user="ada") as here, Client.local(other, user="ada") as there:
            await here.call_tool("export")
            assert [len((await there.call_tool("export")).text) for _ in range(20)] == [1 << 20] * 20
        assert store.info("commandstats")["cmdstat_set"]["calls"] >= 20 and not store.keys("*:message:*")


async def test_forwarded_results_that_are_finished_together_take_turns():
    async def export() -> str:
        await together.wait()
        return "x" * (1 << 20)

    async def size_of_export():
        return len((await there.call_tool("export")).text)

    together, upstream = asyncio.Barrier(60), Server(versions=["2025-11-25"])
    upstream.tool(export)
    upstream.tool(lambda: "", name="begin")
    with Fleet(1) as fleet, fleet.store() as store:
        one, other = (Server("gateway", redis=fleet.redis_url) for _ in range(2))
        for worker in one, other:
            worker.mount(Client.local(upstream))
        async with one, other, Client.local(one, user="ada") as here, Client.local(other, user="ada") as there:
            await here.call_tool("begin")
            assert await asyncio.gather(*(size_of_export() for _ in range(60))) == [1 << 20] * 60
        assert store.info("commandstats")["cmdstat_set"]["calls"] >= 60
        assert store.info("memory")["used_memory_peak"] < 20 << 20
