"""What is planned for loses nothing: workers are restarted in turn, and Redis fails over to its replica."""

import asyncio
import itertools
import time
from collections import Counter

import aiohttp
import redis.asyncio

from soak.faults import Callers
from soak.run import WAYS, connect
from tests.http.wire import mirrors, request
from tests.workers.fleet import Fleet
from tests.workers.wire import HANDSHAKE, STATELESS, eventually


async def restarts(run):
    """Bare HTTP callers show each status as nginx gives it, since they never send a request again."""
    statuses, wrong, ids, going = {}, [], (f"bare{n}" for n in itertools.count()), True

    async def keep_posting(http):
        while going:
            arguments = {"id": (id := next(ids)), "seconds": run.random.choice([0, 0, 0, 0.2])}
            message = request("tools/call", name="record", arguments=arguments)
            async with http.post(f"{fleet.url}/mcp", json=message, headers=mirrors(message)) as reply:
                statuses[id], text = reply.status, await reply.text()
            if reply.status == 200 and f'"{id}"' not in text:
                wrong.append(text)

    with Fleet() as fleet:
        async with aiohttp.ClientSession() as http, Callers() as callers:
            ours = [
                callers.add(connect(fleet.url, way), lambda: ("record", {"seconds": run.random.random() / 10}), 4)
                for way in (STATELESS, HANDSHAKE)
            ]
            posting = [asyncio.create_task(keep_posting(http)) for _ in range(16)]
            await callers.served(*ours)
            codes = []
            for n in range(count := run.size(100, 3)):
                await asyncio.to_thread((worker := fleet.worker(n)).stop)
                codes.append(worker.popen.returncode)
                await asyncio.to_thread(worker.start)
                await callers.served(*ours)
            going = False
            await asyncio.gather(*posting)
        runs = set(fleet.runs())
        run.show("restarts", count)
        run.none("exit codes but 0", [code for code in codes if code])
        seen = Counter(statuses.values())
        run.check("statuses of bare requests", dict(seen), seen[200] and seen.keys() <= {200, 503})
        run.none("bare requests with a 200 and no result", wrong)
        run.none("runs that disagree with the status", [id for id in statuses if (id in runs) != (statuses[id] == 200)])
        run.none("failed calls of our client", [end for end in callers.ends.values() if end != "result"])
        callers.judge(run, fleet)


async def _ask(process, *command):
    async with redis.asyncio.Redis(host="127.0.0.1", port=process.port, protocol=2) as client:
        return await client.execute_command(*command)


async def _can_fail_over(fleet, primary):
    """Whether the replica has all that was written, and each Sentinel knows it and the other Sentinels."""
    for sentinel in fleet.sentinels:
        known = await _ask(sentinel, "SENTINEL MASTER", "main")
        replicas = await _ask(sentinel, "SENTINEL SLAVES", "main")
        if (known["port"], known["num-other-sentinels"]) != (primary.port, len(fleet.sentinels) - 1):
            return False
        if not any(each["flags"] == "slave" and each["master-link-status"] == "ok" for each in replicas):
            return False
    return True


async def failover(run):
    async def remember(key, **value):
        return (await ada.call_tool("remember", {"key": key, **value})).text

    recoveries, lost = [], []
    with Fleet(sentinels=3) as fleet:
        primary, replica = fleet.redis, fleet.replica
        async with Callers() as bystanders, Callers() as callers:
            bystanders.add(connect(fleet.url, STATELESS), lambda: ("record", {}), 4)
            needy = [callers.add(connect(fleet.url, STATELESS), lambda: ("record_task", {}))]
            needy += [
                callers.add(connect(fleet.url, way, timeout=15), lambda: ("record", {"ask": True})) for way in WAYS
            ]
            ada = await callers.enter_async_context(connect(fleet.url, STATELESS, headers={"x-user": "ada"}))
            for n in range(count := run.size(5, 1)):
                await eventually(lambda primary=primary: _can_fail_over(fleet, primary), True, 90)
                await callers.served(*needy)
                await remember("round", value=str(n))
                async with redis.asyncio.Redis(host="127.0.0.1", port=primary.port) as store:
                    await store.set("marker", n)
                    assert await store.wait(1, 4000) == 1  # Only what has reached the replica can outlast the primary.
                await asyncio.to_thread(primary.kill)
                killed = time.monotonic()
                await asyncio.sleep(0.1)  # A result that was on its way shows nothing.
                await callers.served(*needy)
                recoveries.append(time.monotonic() - killed)
                lost += [value for _ in fleet.workers if (value := await remember("round")) != str(n)]
                if n + 1 < count:
                    await asyncio.to_thread(primary.start)  # The Sentinels make it the new replica.
                primary, replica = replica, primary
        run.show("failovers", count)
        failed = [end for end in bystanders.ends.values() if end != "result"]
        run.none(f"failures in {len(bystanders.ends)} plain stateless calls", failed)
        run.none("reads of ctx.state that lost its value", lost)
        callers.judge(run, fleet)
        run.quick("slowest return of every kind of call", max(recoveries), 20)
