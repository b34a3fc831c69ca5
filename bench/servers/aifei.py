"""aifei at its default settings, written as a user would."""

import os
import sys

from aifei.mcp import Server
from bench.servers import tools

KITS = ("echo", "asgi", "tools", "tasks", "real", "redis", "full", "streams")  # `features.py` has the others.


def build(kit, size, **options):
    server = Server("bench", **options)
    for function in tools.many_tools(size) if kit == "tools" else [tools.echo]:
        server.tool(task=kit == "tasks")(function)
    if kit == "real":
        from bench.servers.real import look_up

        server.tool(look_up)
    if kit in ("full", "streams"):
        add_the_rest(server)
    return server


def add_the_rest(server):
    from dataclasses import dataclass
    from typing import TypedDict

    from aifei.mcp import Context, ImageContent
    from bench.servers import models

    class Row(TypedDict):
        id: int
        name: str
        score: float
        active: bool

    class Table(TypedDict):
        rows: list[Row]

    @dataclass
    class Form:
        word: str

    for function in (tools.plain, tools.wait, models.total):
        server.tool(function)

    @server.tool
    async def rows(count: int) -> Table:
        return tools.table(count)

    @server.tool
    async def image(count: int) -> ImageContent:
        return ImageContent(tools.binary(count), "image/png")

    @server.tool
    async def steps(count: int, ctx: Context) -> str:
        for step in range(count):
            await ctx.progress(step + 1, count)
        return "done"

    @server.tool
    async def ask(ctx: Context) -> str:
        return (await ctx.elicit("Which word?", Form)).word


def run_command(*arguments):
    from aifei.cli import main

    sys.argv[1:] = arguments
    main()


def company_file(users):
    import json
    from pathlib import Path

    from bench.servers import company

    file = Path(os.environ["BENCH_FOLDER"], f"company-{users}", "app.yml")
    file.parent.mkdir(exist_ok=True)
    mcp = company.configuration(users, company.UPSTREAMS, os.environ["BENCH_UPSTREAM"])
    file.write_text(json.dumps({"ai": {"mcp": mcp}}))
    return str(file)


def main(transport, kit, size, port=None):
    if kit == "workers":
        return run_command("serve", "bench.servers.computing:server", "--port", port, "--workers", size)
    if kit == "company":
        return run_command("serve", company_file(int(size)), "--port", port)
    if kit in KITS:
        server = build(kit, int(size), **({"redis": os.environ["BENCH_REDIS"]} if kit == "redis" else {}))
    else:
        from bench.servers import features

        server = getattr(features, kit)(int(size), port)
    if transport == "stdio":
        server.run()
    elif kit == "asgi":
        import uvloop

        from bench.servers.hosting import serve

        uvloop.run(serve(server.asgi(), port))
    else:
        server.run_http(port=int(port), **({"sse_path": "/sse"} if transport == "sse" else {}))


if __name__ == "__main__":
    main(*sys.argv[1:])
