"""Work that reaches beyond the server, to `backend.py`: a tool's function, an OpenAPI document, and two guards."""

import os

from bench.servers import tools

COUNT = {"name": "count", "in": "path", "required": True, "schema": {"type": "integer"}}
ITEMS = {"operationId": "items", "parameters": [COUNT], "responses": {"200": {"description": "The items."}}}
DOCUMENT = {"openapi": "3.0.3", "info": {"title": "Items", "version": "1"}, "paths": {"/items/{count}": {"get": ITEMS}}}
SECRET = "a secret that only the benchmark uses"

_connections = []


def introspection(backend):
    from aifei.mcp import Introspection

    return Introspection(f"{backend}/introspect", client_id="bench", client_secret=SECRET, audience=tools.AUDIENCE)


def login_proxy(backend, port, store):
    from aifei.mcp import OAuthProxy

    app = {"issuer": backend, "client_id": "bench", "client_secret": SECRET}
    return OAuthProxy("github", **app, base_url=f"http://127.0.0.1:{port}", allow=lambda account: True, store=store)


async def _connect():
    import aiohttp
    from redis.asyncio import Redis

    redis = Redis.from_url(os.environ["BENCH_REDIS"])
    await redis.set("count:hello", 10)
    _connections[:] = redis, aiohttp.ClientSession(os.environ["BENCH_BACKEND"])


async def look_up(text: str) -> str:
    """Read a number from Redis, and fetch that many items from an API."""
    if not _connections:
        await _connect()
    redis, api = _connections
    count = int(await redis.get(f"count:{text}"))
    async with api.get(f"/items/{count}") as response:
        rows = (await response.json())["rows"]
    return text if len(rows) == count else "The API's answer is incomplete."
