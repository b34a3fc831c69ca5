import aiohttp

from aifei.mcp import SUPPORTED_VERSIONS, Implementation, Server
from tests.support import serving


async def fetch(server, path="/mcp/server-card", **headers):
    async with serving(server.asgi()) as base, aiohttp.request("GET", base + path, headers=headers) as reply:
        return base, reply, await reply.json(content_type=None)


async def test_a_stranger_gets_the_card_and_nothing_that_needs_a_right():
    info = Implementation("my notes", "1.2.0", description="d" * 150)
    server = Server(info, instructions="For members.", authorize=lambda request: False)
    server.tool(lambda: 1, name="erase")
    base, reply, card = await fetch(server, Origin="https://catalog.example")
    assert reply.content_type == "application/mcp-server-card+json"
    assert reply.headers["access-control-allow-origin"] == "*"
    remote = {"type": "streamable-http", "url": f"{base}/mcp", "supportedProtocolVersions": list(SUPPORTED_VERSIONS)}
    assert card == {
        "$schema": "https://static.modelcontextprotocol.io/schemas/v1/server-card.schema.json",
        "name": "127.0.0.1/my-notes",
        "version": "1.2.0",
        "description": "d" * 100,
        "remotes": [remote],
    }


async def test_the_card_follows_the_base_url_and_is_not_sent_twice():
    def notes():
        return Server("notes", base_url="https://mcp.example.com/team")

    _, reply, card = await fetch(notes())
    assert (card["name"], card["remotes"][0]["url"]) == ("com.example.mcp/notes", "https://mcp.example.com/team/mcp")
    _, again, _ = await fetch(notes(), **{"If-None-Match": reply.headers["etag"]})
    assert again.status == 304


async def test_a_route_replaces_the_card():
    server = Server("notes")
    server.route("/mcp/server-card", public=True)(lambda request: {"mine": True})
    assert (await fetch(server))[2] == {"mine": True}


async def test_a_cached_card_can_be_read_by_any_page():
    async with serving(Server().asgi()) as base:
        for _ in range(2):  # The second request comes from a host that is known already.
            async with aiohttp.request("GET", f"{base}/mcp/server-card") as reply:
                assert reply.headers.getall("access-control-allow-origin") == ["*"]
