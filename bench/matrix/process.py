"""The measured process of one cell. It serves the driver, or it repeats a job whenever a line on stdin says so."""

import asyncio
import functools
import itertools
import json
import os
import sys
import time

from . import jobs, served

FEATURES = served.FEATURES | jobs.FEATURES


@functools.cache
def current():
    name, fields = json.loads(os.environ["BENCH_FEATURE"])
    return FEATURES[name](**fields)


async def calling(feature, interface):
    """Return a function that makes the feature's request once, as each of its users in turn."""
    from aifei.mcp import User

    from . import callers

    server, work = feature.server(), feature.work()
    users = [User(f"user{number}") for number in range(feature.users)] or [None]
    each = [await getattr(callers, interface)(feature, server, user) for user in users]
    for request in feature.first():
        await (asyncio.to_thread(each[0], request) if interface == "sync" else each[0](request))
    turns = itertools.cycle(each)
    return lambda: next(turns)(work)


async def repeat(feature, interface):
    from bench import driver

    once = await (calling(feature, interface) if isinstance(feature, served.Served) else feature.job(interface))

    def count(in_flight, seconds):
        if interface in ("sync", "blocking"):
            return asyncio.to_thread(driver.count_blocking, once, seconds)
        return driver.count(once, in_flight, seconds)

    while line := await asyncio.to_thread(sys.stdin.readline):
        for _ in range(feature.users or 1):  # This renews what has expired since the last round.
            await count(1, 0)
        order, start = json.loads(line), time.process_time()
        done = await count(1 if interface == "agent" else feature.in_flight, order["params"])
        print(json.dumps({"id": order["id"], "result": (time.process_time() - start) / done}), flush=True)


def main(interface):
    import uvloop

    feature = current()
    if interface == "http":
        feature.server().run_http(**feature.hosting())
    elif interface == "asgi":
        from bench.servers.hosting import serve

        uvloop.run(serve(feature.server().asgi(), feature.port))
    elif interface == "stdio":
        feature.server().run()
    else:
        uvloop.run(repeat(feature, interface))


if __name__ == "__main__":
    main(sys.argv[1])
