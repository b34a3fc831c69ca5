"""Rate counters of format 1 still count. Version 0.2.0 wrote the sample, on day 20820."""

import json
import time
from pathlib import Path

from aifei.mcp import Client, Server
from tests.workers.fleet import Fleet

SAMPLE = json.loads((Path(__file__).parent / "samples" / "rates-1.json").read_text("utf-8"))
DAY = 86400


async def test_counters_of_format_1_go_on():
    with Fleet(1) as fleet, fleet.store() as store:
        upstream, server = Server("upstream"), Server("gw", redis=fleet.redis_url, rate_limit="3/day")
        upstream.tool(lambda: "ran", name="t")
        server.tool(lambda: "ran", name="once", rate_limit="1/day")
        server.tool(lambda: "ran", name="free")
        server.mount(Client.local(upstream), prefix="m1", rate_limit="1/day")
        today = int(time.time() // DAY)
        for key, fields in SAMPLE.items():
            for day in today, today + 1:
                store.hset(key.replace(":20820:", f":{day}:"), mapping=fields)
        async with server, Client.local(server, user="ada") as ada, Client.local(server, user="bob") as bob:
            for tool, limit in ("once", "the tool 'once'"), ("m1_t", "the upstream 'm1'"), ("free", "this server"):
                assert f"Too many calls: {limit}" in (await ada.call_tool(tool)).text
                assert (await bob.call_tool(tool)).text == "ran"
