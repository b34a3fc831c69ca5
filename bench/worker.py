"""Times the jobs of one library of `bench.clients`, in a process that imports no other. Orders come on stdin."""

import asyncio
import importlib
import json
import sys
import time
from types import SimpleNamespace

import uvloop

from bench import driver, work


async def run(jobs, order):
    order.work = work.make(*order.work)
    async with getattr(jobs, order.job)(order) as once:
        if order.job == "blocking":
            return await time_in_thread(once, order.seconds)
        await driver.rate(once, order.in_flight, 0)  # This opens the connections.
        return await driver.rate(once, order.in_flight, order.seconds)


async def time_in_thread(once, seconds):
    def repeat():
        once()
        start = time.perf_counter()
        return driver.count_blocking(once, seconds) / (time.perf_counter() - start)

    return await asyncio.to_thread(repeat)


jobs = importlib.import_module(f"bench.clients.{sys.argv[1]}")
for line in sys.stdin:
    request = json.loads(line)
    print(json.dumps({"id": request["id"], "result": uvloop.run(run(jobs, SimpleNamespace(**request["params"])))}))
    sys.stdout.flush()
