"""aiohttp with no MCP library, as its manual uses it, but with no cookies and no timeout."""

import itertools
from contextlib import asynccontextmanager

import aiohttp
from msgspec.json import decode, encode

from bench.driver import INFO, STATELESS

FACTS = {"protocolVersion": STATELESS, "clientInfo": INFO, "clientCapabilities": {}}
META = {f"io.modelcontextprotocol/{key}": value for key, value in FACTS.items()}


@asynccontextmanager
async def client(order):
    work, ids = order.work, itertools.count()
    headers = {
        "content-type": "application/json",
        "accept": "application/json, text/event-stream",
        "mcp-protocol-version": STATELESS,
        "mcp-method": work.method,
        "mcp-name": work.params["name"],
    }

    async def call_tool(name, arguments):
        params = {"name": name, "arguments": arguments, "_meta": {**META, "progressToken": (id := next(ids))}}
        body = encode({"jsonrpc": "2.0", "id": id, "method": work.method, "params": params})
        async with session.post(order.url, data=body, headers=headers) as response:
            return decode(await response.read())["result"]

    async def once():
        work.check(await call_tool(work.params["name"], work.params["arguments"]))

    options = {"cookie_jar": aiohttp.DummyCookieJar(), "timeout": aiohttp.ClientTimeout(total=None)}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), **options) as session:
        yield once
