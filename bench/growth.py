"""Grows a gateway's users, upstreams and tools tenfold, with all features on, and reports what grows too fast.

Usage: python -m bench.growth [--all]. Each figure is the processor time of `aifei serve` and its children, or its
memory. It exits with 1 if it has anything to report.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from bench import driver, report, wire, work
from bench.lab import LOAD, Lab, Setup, free_port, pin
from bench.measures import COMMAND, finish
from bench.servers import company

ENOUGH = 0.2  # Seconds of processor time for one sample. The system counts them in hundredths.
RECHECK = 1  # Seconds between two reviews of all users' rights.
IN_FLIGHT = 8
LARGE = "0123456789\n" * 3000
SCRIPT = 'first = await shop0_tool_1(text="hel")\nfirst + await shop1_tool_2(text="lo")'


class Size(NamedTuple):
    users: int = 20
    upstreams: int = 2
    tools: int = 20  # Of each upstream.


SMALL = Size()
GROWN = {name: SMALL._replace(**{name: 10 * number}) for name, number in SMALL._asdict().items()}
GROWN["all three"] = Size(*(10 * number for number in SMALL))

# How many times as much each thing may cost, in the order of `GROWN`. 2 is for what should not grow at all. A listing,
# a search and a script ask for the user's credential for each upstream, and fetch its list again every 30 s.
ALLOWED = {
    "a start": (2, 2, 2, 3),
    "a user's first listing": (2, 10, 10, 20),
    "a call": (2, 2, 2, 2.5),
    "a listing": (2, 10, 2, 10),
    "a listing with ?tools=": (2, 10, 2, 10),
    "a search": (2, 5, 2, 8),
    "a script": (2, 3, 2, 10),
    "a kept result and a read": (2, 2, 2, 2.5),
    "/admin": (3, 2, 2, 5),
    "/account": (2, 2, 2, 3),
    "/metrics": (2, 10, 2, 10),
    "a review of all rights": (10, 10, 2, 30),
    "a reload": (10, 10, 10, 30),
    "memory": (1.5, 1.5, 1.5, 4),
}


def configuration(size, url):
    """Return the company's `app.yml`, with every feature on."""
    mcp = company.configuration(size.users, size.upstreams, url)
    for entry in mcp["servers"].values():
        entry |= {"deny": ["tool_3"], "redact": ["AKIA[0-9A-Z]{16}"], "maxConcurrency": 1000}
    mcp["server"] |= {
        "code": True,
        "keepResults": 20_000,
        "maxResult": 1_000_000,
        "auditDetails": ["arguments"],
        "limits": {"recheck": RECHECK},
        "overrides": {"hint:writes": {"require": {"text": {"maxLength": 100_000}}}, "*_tool_4": {"approve": "team0"}},
    }
    mcp["server"]["auth"]["users"]["user0"]["scopes"] += ["aifei:admin", "aifei:metrics"]
    return {"ai": {"mcp": mcp}}


class Gateway:
    """One running gateway. Each of its methods does one thing as a user, and checks the answer."""

    def __init__(self, size, process, file, connections, browser):
        self.size, self.process, self.file, self.browser = size, process, file, browser
        self.whole, self.selected = connections
        self.users, self.calls, self.searches = (
            range(size.users),
            *(f(size.upstreams) for f in (work.calls, work.searches)),
        )
        self.turns = itertools.count()

    def cpu(self):
        server, total = psutil.Process(self.process.pid), 0
        for process in [server, *server.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])  # These include the children that have ended.
        return total

    async def cost(self, once, *, in_flight=IN_FLIGHT, less=0):
        """Return the processor time of one run, without `less` for each second that passes meanwhile.

        It is the lower of two samples, since one may include a collection of garbage.
        """
        await driver.count(once, in_flight, 0)
        return min([await self._sample(once, in_flight, less) for _ in range(2)])

    async def _sample(self, once, in_flight, less):
        clock = asyncio.get_running_loop().time
        start, began, runs = self.cpu(), clock(), 0
        while (spent := self.cpu() - start - less * (clock() - began)) < ENOUGH and clock() < began + 10 * ENOUGH:
            runs += await driver.count(once, in_flight, ENOUGH / 3)
        return max(spent, 0.01) / runs

    async def do(self, job, user, connection=None):
        once = driver.Driver(connection or self.whole, driver.STATELESS, job, token=f"token-{user}").once
        await once()

    async def in_turn(self, jobs, connection=None):
        upstream, user = divmod(next(self.turns), self.size.users)
        await self.do(jobs[(upstream + user) % len(jobs)], user, connection)

    async def keep_and_read(self):
        user, found = next(self.turns) % self.size.users, {}

        def is_kept(result):
            found.update(result["_meta"])
            return "aifei/result" in found

        await self.do(work.Work("tools/call", {"name": "shop1_tool_1", "arguments": {"text": LARGE}}, is_kept), user)
        await self.do(work.call("read_result", {"id": found["aifei/result"], "query": "length(@)"}, "3000"), user)

    async def page(self, path, text):
        async with self.browser.get(path) as response:
            if response.status != 200 or text not in await response.text():
                raise work.Failed(f"HTTP {response.status} from {path}, or no {text!r}")

    async def reload(self):
        """Change one upstream's rate, and wait until the gateway has taken that up."""
        config, done = json.loads(self.file.read_text()), self.process.log.read_text().count("reloaded:")
        config["ai"]["mcp"]["servers"]["shop0"]["rateLimit"] = f"{10**8 + done}/minute"
        self.file.write_text(json.dumps(config))
        self.process.send_signal(signal.SIGHUP)
        while (log := self.process.log.read_text()).count("reloaded:") == done:
            await asyncio.sleep(0.01)
        if "not reloaded" in log:
            raise work.Failed(self.process.last_words())
        await self.in_turn(self.searches)  # It includes the work that the reload has only put off.


@contextlib.asynccontextmanager
async def gateway_of(size):
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), {}) as lab:
        upstream = await lab.server("floor", Setup("http", "tools", size.tools), LOAD)
        (file := Path(folder, "app.yml")).write_text(json.dumps(configuration(size, upstream.url)))
        aifei, variables, port = [sys.executable, "-m", "aifei"], {"XDG_CONFIG_HOME": folder}, free_port()
        await finish(lab.start("lock", COMMAND, [*aifei, "lock", file, "--user", "user0"], variables=variables))
        process = lab.start("aifei", COMMAND, [*aifei, "serve", file, "--port", str(port)], variables=variables)
        await process.listening(port)
        base = f"http://127.0.0.1:{port}"
        async with contextlib.AsyncExitStack() as stack:
            browser = aiohttp.ClientSession(base, headers={"Authorization": "Bearer token-0"})
            await stack.enter_async_context(browser)
            connections = [await wire.Http().open(f"{base}/mcp{it}") for it in ("", "?tools=upstream:shop1,*_tool_1")]
            for connection in connections:
                stack.callback((await driver.greet(connection, driver.STATELESS)).close)
            yield Gateway(size, process, file, connections, browser)


async def costs_of(it):
    """Return what each thing in `ALLOWED` costs at one gateway, in seconds or bytes."""
    listing = work.Work("tools/list", {}, lambda result: "run_code" in [tool["name"] for tool in result["tools"]])
    costs = {"a start": it.cpu()}
    for user in it.users:
        await it.do(listing, user)
    costs["a user's first listing"] = (it.cpu() - costs["a start"]) / it.size.users
    for user in it.users:
        await asyncio.gather(*(it.do(job, user) for job in [*it.calls, it.searches[0]]))
    start = it.cpu()
    await asyncio.sleep(2 * RECHECK)
    idle = costs["a review of all rights"] = max(it.cpu() - start, 0.02) / 2
    cost = functools.partial(it.cost, less=idle / RECHECK)
    for name, jobs, connection in [
        ("a call", it.calls, None),
        ("a listing", [listing], None),
        ("a listing with ?tools=", [listing], it.selected),
        ("a search", it.searches, None),
    ]:
        costs[name] = await cost(functools.partial(it.in_turn, jobs, connection))
    costs["a kept result and a read"] = await cost(it.keep_and_read)
    for path, text in {"/admin": "shop1", "/account": "user0", "/metrics": "shop0_tool_1"}.items():
        costs[path] = await cost(functools.partial(it.page, path, text))
    costs["memory"] = psutil.Process(it.process.pid).memory_info().rss
    script = [work.call("run_code", {"code": SCRIPT}, "hello")]
    costs["a script"] = await cost(functools.partial(it.in_turn, script), in_flight=1)
    costs["a reload"] = await cost(it.reload, in_flight=1)
    return costs


def amount(name, cost):
    return f"{report.two_digits(cost / 1e6)} MB" if name == "memory" else f"{report.two_digits(cost * 1e3)} ms"


async def measure(size):
    print(size, file=sys.stderr)
    async with asyncio.timeout(300), gateway_of(size) as gateway:
        return await costs_of(gateway)


async def main(shows_all):
    small, grown = await measure(SMALL), [await measure(size) for size in GROWN.values()]
    lines, findings = [], []
    for name, limits in ALLOWED.items():
        factors = [costs[name] / small[name] for costs in grown]
        lines.append([name, amount(name, small[name]), *(f"{factor:.1f}x" for factor in factors)])
        for what, factor, limit in zip(GROWN, factors, limits, strict=True):
            if factor > limit:
                findings.append(f"With ten times {what}, {name} costs {factor:.1f} times as much. {limit} is allowed.")
    if shows_all:
        print(report.markdown(["", "At first", *GROWN], lines), end="\n\n")
    print(*findings or ["Nothing grows too fast."], sep="\n")
    return int(bool(findings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("--all", action="store_true", help="print every figure")
    options = parser.parse_args()
    pin(LOAD)
    sys.exit(uvloop.run(main(options.all)))
