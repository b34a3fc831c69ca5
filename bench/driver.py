"""The one driver for every server: it does a piece of work to its end, checks the reply, and times that."""

import asyncio
import contextlib
import time
from collections import deque

from msgspec.json import decode, encode

from bench.wire import ANSWER, Http
from bench.work import Failed, echo

STATELESS, HANDSHAKE = "2026-07-28", "2025-11-25"
INFO = {"name": "bench", "version": "1"}
POLL = 0.005  # seconds between polls of a task, whatever the server suggests


async def greet(wire, era):
    if era == HANDSHAKE:
        hello = {"protocolVersion": era, "capabilities": {"elicitation": {"form": {}}}, "clientInfo": INFO}
        await wire.request(b"initialize", encode(hello))
    if isinstance(wire, Http):
        wire.set_header("MCP-Protocol-Version", era)
    if era == HANDSHAKE:
        wire.send(b'{"jsonrpc":"2.0","method":"notifications/initialized"}', b"")
        if isinstance(wire, Http):
            await asyncio.sleep(0.02)  # or a call on another connection could overtake it
    return wire


async def expect_refusal(url):
    """Fail unless the server refuses a call with no token. A guard that is off would only look fast."""
    with contextlib.closing(await greet(await Http().open(url), STATELESS)) as wire:
        try:
            await Driver(wire, STATELESS, echo()).once()
        except Failed as error:
            if str(error).startswith(("HTTP 401", "HTTP 403")):
                return
            raise
    raise Failed("a call with no token was served")


class Driver:
    def __init__(self, wire, era, work, *, tasks=False, token=None):
        self.login = f"Authorization: Bearer {token}\r\n" if token else ""
        self.wire, self.era, self.work, self.tasks = wire, era, work, tasks
        self.capabilities = {"elicitation": {"form": {}}} if work.params.get("name") == "ask" else {}
        if tasks:
            self.capabilities["extensions"] = {"io.modelcontextprotocol/tasks": {}}
        self.first = self.prepare(work.method, work.params)
        self.known, self.checked = deque(maxlen=64), None

    def prepare(self, method, params):
        meta, headers = {"progressToken": 1} if self.work.reports else {}, self.login
        if self.era == STATELESS:
            facts = {"protocolVersion": STATELESS, "clientInfo": INFO, "clientCapabilities": self.capabilities}
            meta |= {f"io.modelcontextprotocol/{key}": value for key, value in facts.items()}
            name = params.get("name") or params.get("uri") or params.get("taskId")
            headers += f"Mcp-Method: {method}\r\n" + (f"Mcp-Name: {name}\r\n" if name else "")
        return method.encode(), encode({**params, "_meta": meta} if meta else params), headers.encode()

    def read(self, raw):
        """A result that equals an earlier one byte for byte is not decoded or checked again."""
        for known, result in self.known:
            if known == raw:
                return result
        self.known.appendleft((raw, result := decode(raw)))
        return result

    async def follow(self, method, params):
        return await self.wire.request(*self.prepare(method, params))

    async def once(self):
        work, reports = self.work, self.wire.reports
        result = self.read(await self.wire.request(*self.first))
        if result.get("resultType") == "input_required":
            state = {key: result[key] for key in ["requestState"] if key in result}
            answers = dict.fromkeys(result["inputRequests"], ANSWER)
            result = decode(await self.follow(work.method, {**work.params, **state, "inputResponses": answers}))
        if self.tasks:
            result = await self.poll(result)
        pages = [result]
        while cursor := pages[-1].get("nextCursor"):
            pages.append(self.read(await self.follow(work.method, {"cursor": cursor})))
        if pages != self.checked:
            work.check({"tools": [tool for page in pages for tool in page["tools"]]} if pages[1:] else result)
            self.checked = pages
        if self.wire.reports - reports != work.reports:
            raise Failed(f"{self.wire.reports - reports} of {work.reports} progress reports came")

    async def poll(self, task):
        if task.get("resultType") != "task":
            raise Failed(f"no task: {task}")
        while (task := decode(await self.follow("tasks/get", {"taskId": task["taskId"]})))["status"] == "working":
            await asyncio.sleep(POLL)
        return task.get("result", task)


async def count(once, in_flight, seconds):
    """Return the completions, with so many always under way. Each does at least one, and the last ones are awaited."""
    clock = time.perf_counter

    async def repeat():
        done = 0
        while not done or clock() < end:
            await once()
            done += 1
        return done

    end = clock() + seconds
    return sum(await asyncio.gather(*[repeat() for _ in range(in_flight)]))


def count_blocking(once, seconds):
    end, done = time.perf_counter() + seconds, 0
    while not done or time.perf_counter() < end:
        once()
        done += 1
    return done


async def rate(once, in_flight, seconds):
    """Return the completions a second."""
    start = time.perf_counter()
    return await count(once, in_flight, seconds) / (time.perf_counter() - start)
