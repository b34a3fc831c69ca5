"""One set of tools, as functions, as an MCP server and as an API. Each run leaves a line in a journal."""

import asyncio
import inspect
import os
import sys
from pathlib import Path

from aifei.mcp import Context, Override, Server

PLAIN = ("confirmed", "reviewed", "read", "guarded", "concealed", "forbidden", "rationed", "selected")
RULES = {
    "guarded": {"scopes": ["write"]},
    "rationed": {"rate_limit": "1/day"},
    "confirmed": {"approve": True},
    "reviewed": {"approve": "write"},
    "endless": {"timeout": 0.1},
    "single": {"max_concurrency": 1},
}
FIXED = {"owned": {"fixed": {"owner": "acme"}}}
OVERRIDES = {
    "*selected": {"scopes": ["write"]},
    "*signed": {"fixed": {"owner": "${user.id}"}},
    "*saved": {"require": {"path": {"within": "/srv/shared"}}},
}
ENV = {"SHOP_TOKEN": "made-up-token", "SHOP_TENANT": "acme-corp"}
HEADERS = {"x-api-key": "made-up-key", "x-tenant": "acme-corp"}


def tools(journal, *, dies=False):
    """The tools by name. `mark` tells one test's runs from another's."""
    journal = Path(journal)

    def note(mark, text):
        with journal.open("a") as lines:
            lines.write(f"{mark} {text}\n")

    def plain(name):
        async def run(mark: str) -> str:
            note(mark, name)
            return f"{name} ran"

        return run

    async def owned(mark: str, owner: str) -> str:
        note(mark, owner)
        return f"owned by {owner}"

    async def saved(mark: str, path: str = "/etc/default") -> str:
        note(mark, path)
        return "saved ran"

    async def endless(mark: str) -> str:
        await asyncio.Event().wait()

    async def single(mark: str) -> str:
        note(mark, "begins")
        while not journal.with_name(mark).exists():
            await asyncio.sleep(0.01)
        note(mark, "ends")
        return "single ran"

    async def large(mark: str) -> str:
        return "x" * 30_000

    async def lost(mark: str) -> str:
        note(mark, "lost")
        if dies:
            os._exit(1)
        raise ConnectionError

    return (
        {name: plain(name) for name in PLAIN}
        | {"signed": owned}
        | {it.__name__: it for it in (owned, saved, endless, single, large, lost)}
    )


async def remember(mark: str, text: str, ctx: Context) -> str:
    await ctx.state.set(mark, said := [*await ctx.state.get(mark, []), text])
    return " ".join(said)


async def credential(mark: str, ctx: Context) -> str:
    return " at ".join(map(ctx.headers.get, HEADERS) if ctx.headers else map(os.environ.get, ENV))


def mcp_server(journal, *, dies=False, **options):
    server = Server("shop", **options)
    server.add_ui("ui://shop/page", html="<p>Shop</p>")
    for name, function in (tools(journal, dies=dies) | {"remember": remember, "credential": credential}).items():
        server.tool(function, name=name, ui="ui://shop/page" if name == "read" else None)
    return server


def low_level_server(journal):
    from aifei import compat  # Only here, so that a child process starts quickly.

    server, functions = compat.Server("shop"), tools(journal) | {"remember": remember}

    @server.list_tools()
    async def list_tools():
        return [describe(name, inspect.signature(function).parameters) for name, function in functions.items()]

    def describe(name, parameters):
        schema = {"type": "object", "properties": {each: {"type": "string"} for each in parameters if each != "ctx"}}
        page = {"ui": {"resourceUri": "ui://shop/page"}} if name == "read" else None
        return compat.Tool(name=name, inputSchema=schema, meta=page)

    @server.call_tool()
    async def call_tool(name, arguments):
        context = {"ctx": server.request_context.native} if name == "remember" else {}
        return [compat.TextContent(text=await functions[name](**arguments, **context))]

    return server


def api(journal):
    from fastapi import FastAPI, Request

    app, said = FastAPI(), {}
    for name, function in tools(journal).items():
        app.post(f"/{name}", operation_id=name)(function)

    @app.post("/remember", operation_id="remember")
    async def by_key(mark: str, text: str, request: Request) -> str:
        said.setdefault(key := (mark, request.headers["x-user"]), []).append(text)
        return " ".join(said[key])

    @app.post("/credential", operation_id="credential")
    async def from_headers(mark: str, request: Request) -> str:
        return " at ".join(map(request.headers.get, HEADERS))

    return app


def add_in_process(server, source, journal):
    """Give a server the tools as one of the sources that only Python can describe."""
    if source in ("mounted", "lowlevel"):
        overrides = {name: Override(**rules) for name, rules in (RULES | FIXED).items()}
        inner = mcp_server(journal) if source == "mounted" else low_level_server(journal)
        server.mount(inner, prefix="shop", deny=["forbidden"], tools=overrides)
    elif source == "function":
        for name, function in (tools(journal) | {"remember": remember}).items():
            server.tool(function, name=f"shop_{name}", **RULES.get(name, {}))


def visible(user, entry):
    return not entry.name.endswith("concealed") or "write" in user.scopes


if __name__ == "__main__":
    mcp_server(sys.argv[1], dies=True).run()
