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
