"""The ways to take one sample. Each is called with the lab, a `rows.Trial` and the seconds that it may use."""

import asyncio
import contextlib
import json
import random
import shlex
import signal
import sys
import time
from statistics import median

import psutil

from bench import driver, wire, work
from bench.lab import LOAD, SCRIPTS, Setup, floor_child, program
from bench.work import Failed

COMMAND, WORKER = Setup("none", "command"), Setup("none", "worker")
LEAST_IDLE = 0.1  # With a smaller share of idle time, the load's core counts as full.


@contextlib.contextmanager
def watching_the_load(lab, trial):
    """Leave a note if the load, with all else on its core, may have been the limit of a sample."""
    start, idle = time.perf_counter(), psutil.cpu_times(percpu=True)[LOAD].idle
    yield
    share = (psutil.cpu_times(percpu=True)[LOAD].idle - idle) / (time.perf_counter() - start)
    if share < LEAST_IDLE and trial.setup.kit != "workers":  # Workers use that core themselves.
        lab.notes.setdefault(
            trial.name, "The core that makes the load was full, so the contestant may be faster than this."
        )


def driver_for(connection, trial):
    return driver.Driver(connection, trial.setup.era, work.make(*trial.work), tasks=trial.setup.kit == "tasks")


async def calls(lab, trial, seconds):
    """Calls a second, by our own driver."""
    async with lab.connect(trial.who, trial.setup) as connection:
        once = driver_for(connection, trial).once
        await driver.rate(once, trial.in_flight, 0)  # This opens the connections, and checks a whole reply.
        with watching_the_load(lab, trial):
            return await driver.rate(once, trial.in_flight, seconds)


async def run_wrk(lab, trial, seconds, url, marker, requests):
    """Return the requests a second and the 99th percentile in milliseconds. wrk.lua describes the `requests`.

    A round in which too few requests ended to say anything gives None.
    """
    (file := lab.folder / "requests").write_text("".join(f"{part}\f" for parts in requests for part in parts))
    options = ["-t1", f"-c{trial.in_flight}", "-d60s", "--timeout=20s", "-sbench/wrk.lua", url]
    process = lab.start("wrk", COMMAND, [program("wrk"), *options, "--", marker, file], LOAD)
    with watching_the_load(lab, trial):
        await asyncio.sleep(seconds)
    process.send_signal(signal.SIGINT)  # Its own -d counts whole seconds.
    output = await finish(process, -signal.SIGINT)
    count, duration, p99, failed, example = (output.partition("figures\t")[2] or "0\t0\t0\t0\t").split("\t")
    if int(failed):
        raise Failed(f"{failed} of {count} requests failed: {example}")
    if int(count) < trial.in_flight:
        return None
    # Calls under way at the end count as half done. Leaving them out would cost the slowest server most.
    return (int(count) + trial.in_flight / 2) / int(duration) * 1e6, int(p99) / 1000


async def call_by_wrk(lab, trial, seconds):
    """Repeat the trial's request, or each of its list of requests, with each of the server's tokens in turn."""
    tokens, works = (await lab.server(trial.who, trial.setup)).tokens, work.make(*trial.work)
    async with lab.connect(trial.who, trial.setup) as connection:
        connection.set_header("Authorization", None)  # Each request brings its own.
        head, requests = connection.head_for("POST").decode(), []
        for each in works if isinstance(works, list) else [works]:
            for token in tokens or [None]:
                prepared = driver.Driver(connection, trial.setup.era, each, token=token)
                method, params, headers = (part.decode() for part in prepared.first)
                requests.append((head + headers, f',"method":"{method}","params":{params}}}'))
                if (trial, requests[-1]) not in lab.checked:
                    await prepared.once()
                    lab.checked.add((trial, requests[-1]))
        random.Random(0).shuffle(requests)
        figures = await run_wrk(lab, trial, seconds, connection.url, each.marker, requests)
        await prepared.once()  # The server has worked off what wrk left, and is still right.
    return figures or await call_by_wrk(lab, trial, 2 * seconds)


async def wrk_calls(lab, trial, seconds):
    return (await call_by_wrk(lab, trial, seconds))[0]


async def wrk_p99(lab, trial, seconds):
    return (await call_by_wrk(lab, trial, seconds))[1]


async def memory(lab, trial, seconds):
    async with lab.connect(trial.who, trial.setup) as connection:
        await driver.rate(driver_for(connection, trial).once, 1, seconds)
    return psutil.Process((await lab.server(trial.who, trial.setup)).pid).memory_info().rss / 1e6


async def first_result(lab, trial, seconds):
    async def once():
        lab.end()
        start = time.perf_counter()
        async with lab.connect(trial.who, trial.setup) as connection:
            await driver_for(connection, trial).once()
        return time.perf_counter() - start

    return await typical(once, seconds)


async def typical(once, seconds):
    """Return the median in milliseconds of the runs that fit in the time. There is at least one."""
    times = [await once()]
    while sum(times) + times[-1] < seconds:
        times.append(await once())
    return median(times) * 1000


async def finish(process, harmless=0):
    output, _ = await asyncio.to_thread(process.communicate)
    if process.returncode not in (0, harmless):
        raise Failed(f"exit status {process.returncode} {output.decode()[-300:]} {process.last_words()}")
    return output.decode()


async def command_line(lab, trial, seconds):
    """Milliseconds from start to exit, for one call of the bare server."""
    child = floor_child()
    target = shlex.join([child["command"], *child["args"]])
    if trial.who == "fastmcp":
        arguments = ["--command", target, "--target", "echo", "--input-json", '{"text": "hello"}']
    else:
        arguments = [target, "echo", "text=hello"]

    async def once():
        start = time.perf_counter()
        output = await finish(lab.start(trial.who, COMMAND, [SCRIPTS / trial.who, "call", *arguments]))
        if output.strip() != "hello":
            raise Failed(f"wrong output: {output[:300]}")
        return time.perf_counter() - start

    return await typical(once, seconds)


async def library(lab, trial, seconds):
    """A job of `bench.clients`, in a worker on the measured core. The bare server and the model are on the other."""
    who, setup = trial.who, trial.setup
    if not (worker := lab.find(who, WORKER)):
        worker = lab.start(who, WORKER, [sys.executable, "-m", "bench.worker", who.replace("-", "_")])
        worker.connection = await wire.Stdio().open(worker)
    order = {"job": trial.job, "work": trial.work, "era": setup.era, "size": setup.size, "in_flight": trial.in_flight}
    order |= {"seconds": seconds, "child": floor_child(setup.kit, setup.size), "url": None}
    if setup.transport == "http":
        order["url"] = (await lab.server("floor", setup, LOAD)).url
    if trial.job == "agent":
        order["url"] = (await lab.server("model", Setup("http"), LOAD)).url.replace("/mcp", "/v1")
    with watching_the_load(lab, trial):
        rate = json.loads(bytes(await worker.connection.request(b"run", json.dumps(order).encode())))
    return 1000 / rate if trial.unit == "ms" else rate
