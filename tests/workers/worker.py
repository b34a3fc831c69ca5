"""One worker: the sample server, plus tools that let a test see and strain its process. It takes options as JSON."""

import asyncio
import contextlib
import gc
import json
import os
import resource
import sys

import psutil

from aifei.mcp import Client, Context, Limits
from tests.server import sample


def vitals(server):
    gc.collect()
    me = psutil.Process()
    counts = {"tasks": len(asyncio.all_tasks()), "descriptors": me.num_fds(), "sessions": server.session_count}
    counts["blocks"] = sys.getallocatedblocks()  # shows a small leak that the resident size hides
    return counts | {"memory": me.memory_info().rss, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10}


def build(journal=os.devnull, **options):
    server = sample.build(authorize=lambda request: request.headers.get("x-user") or True, **options)
    runs = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def record(id: str, ctx: Context, seconds: float = 0, ask: bool = False) -> str:
        os.write(runs, f"{id}\n".encode())
        await ctx.progress(1)
        await asyncio.sleep(seconds)
        return (await ctx.elicit(id, sample.Confirm)).note if ask else id

    server.tool(record)
    server.tool(record, name="record_task", task=True)

    @server.tool
    async def ask_then_wait(ctx: Context, seconds: float) -> str:
        await ctx.elicit("Sure?")
        await ctx.progress(1)
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            os.write(runs, b"cancelled\n")
            raise
        return "done"

    @server.tool(task=True)
    async def commit_later(way: str) -> str:
        async def commit():
            await asyncio.sleep(1)  # A worker that wakes runs what is due before it can learn that it was given up.
            await asyncio.sleep(2)
            os.write(runs, b"committed\n")

        os.write(runs, b"begun\n")
        try:
            if way == "wait_for":
                await asyncio.wait_for(commit(), 600)
            elif way == "task group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(commit())
            elif way == "timeout":
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await asyncio.Event().wait()
                await commit()
            else:
                await commit()
        finally:
            await asyncio.sleep(0)
            os.write(runs, b"ended\n")
        return way

    @server.tool
    async def remember(ctx: Context, key: str, value: str | None = None) -> str:
        """Returns what the caller's state had under the key. An empty value deletes it."""
        before = await ctx.state.get(key, "nothing")
        if value is not None:
            await (ctx.state.set(key, value) if value else ctx.state.delete(key))
        return before

    @server.tool(name="vitals")
    async def measure() -> dict:
        return vitals(server)

    @server.tool
    async def export(size: int, seconds: float = 0) -> str:
        await asyncio.sleep(seconds)
        return "x" * size

    server.tool(export, name="export_task", task=True)

    @server.tool
    async def flood(ctx: Context):
        step = 0
        while True:
            await ctx.progress(step := step + 1, message="x" * 65536)

    @server.tool(input_schema={"type": "object", "additionalProperties": {"type": "string", "pattern": r"^(a+)+\1$"}})
    async def backtrack(arguments: dict) -> str:
        return "matched"

    @server.resource("maze://{a}-{b}-{c}-{d}/{+e}/{f}-{g}.end")
    async def maze(a: str, b: str, c: str, d: str, e: str, f: str, g: str):
        return "matched"

    return server


def add_source(server, kind, place):
    """Give a server one more source of `export`, with its kind as the prefix."""
    if kind == "api":
        server.add_api(place, prefix=kind)
    elif kind == "app":
        server.add_api(exporting_app(), prefix=kind)
    elif kind == "mounted":
        server.mount(build(), prefix=kind)
    elif kind == "local":
        server.mount(Client.local(build()), prefix=kind)
    elif kind == "stdio":
        server.mount(Client.stdio(*place, cwd=os.getcwd()), prefix=kind, shared=True)
    else:
        server.mount(getattr(Client, kind)(place), prefix=kind)


def exporting_app():
    from fastapi import FastAPI
    from fastapi.responses import PlainTextResponse

    app = FastAPI()

    @app.get("/export", operation_id="export", response_class=PlainTextResponse)
    async def export(size: int, seconds: float = 0):
        await asyncio.sleep(seconds)
        return "x" * size

    return app


def main(port=None, memory_cap=None, conformance=False, limits=None, tls=None, sources=None, **options):
    if memory_cap:
        resource.setrlimit(resource.RLIMIT_DATA, (memory_cap, memory_cap))
    if conformance:
        from tests.conformance.server import build as make
    else:
        make = build
    server = make(limits=Limits(**limits or {}), **options)
    if conformance:  # the suite has one worker add this tool, then wants the same list from all
        server.tool(lambda: "New.", name="added_later", description="For the suite.")
    for kind, place in (sources or {}).items():
        add_source(server, kind, place)
    server.run_http(port=port, sse_path="/sse", tls=tls) if port else server.run()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
