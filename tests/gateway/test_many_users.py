"""Users who each have a credential for one HTTP upstream share its sockets, and nothing that is theirs."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site

from aifei.mcp import Client, Server, User


class Upstream:
    """A stateless server that gives each caller a cookie, and tells them the credential and cookie that they sent."""

    def __init__(self) -> None:
        self.sockets: set[Any] = set()
        self.waiting: asyncio.Queue[None] = asyncio.Queue()
        self.go_on = asyncio.Event()

    async def answer(self, request: web.Request) -> web.Response:
        message, who = await request.json(), request.headers["x-who"]
        self.sockets.add(request.transport)
        if message["params"].get("name") == "wait":
            self.waiting.put_nowait(None)
            await self.go_on.wait()
        result = {
            "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("me", "wait")]},
            "tools/call": {"content": [{"type": "text", "text": f"{who} {request.cookies.get('last')}"}]},
        }[message["method"]]
        reply = {"jsonrpc": "2.0", "id": message["id"], "result": result | {"resultType": "complete"}}
        return web.json_response(reply, headers={"Set-Cookie": f"last={who}"})


@pytest.fixture
async def served() -> AsyncIterator[tuple[Server, Upstream]]:
    upstream, app, gateway = Upstream(), web.Application(), Server("gateway")
    app.router.add_post("/mcp", upstream.answer)
    async with Site(app) as site:
        gateway.mount(Client.http(str(site.make_url("/mcp"))), headers=lambda user: {"x-who": user.id})
        async with gateway:
            yield gateway, upstream
        upstream.go_on.set()


async def test_users_share_sockets_but_no_credential_or_cookie(served: tuple[Server, Upstream]) -> None:
    gateway, upstream = served
    for number in range(20):
        async with Client.local(gateway, user=User(f"u{number}")) as client:
            assert (await client.call_tool("me")).text == f"u{number} u{number}"
    assert len(upstream.sockets) < 10


async def test_ending_a_users_sessions_ends_only_their_call(served: tuple[Server, Upstream]) -> None:
    gateway, upstream = served
    async with Client.local(gateway, user=User("ada")) as ada, Client.local(gateway, user=User("bob")) as bob:
        calls = [asyncio.ensure_future(client.call_tool("wait")) for client in (ada, bob)]
        for _ in calls:
            await upstream.waiting.get()
        await gateway.end_upstream_sessions("ada")
        assert "may have run" in (await calls[0]).text
        upstream.go_on.set()
        assert (await calls[1]).text == "bob bob"
