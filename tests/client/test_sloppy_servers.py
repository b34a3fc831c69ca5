"""Servers that depart from the specification in ways that leave the meaning plain."""

import asyncio
import json

import pytest

from aifei.mcp import Client, RpcError, Server, TransportError
from aifei.mcp.client.transports.peer import own_url
from tests.client.scripted import http_server, reply_to, response
from tests.support import serving


def text(reply, **changes):
    return json.dumps(reply | changes).encode()


MANNERS = {
    "id as text": lambda r: response(200, r | {"id": str(r["id"])}),
    "id as float": lambda r: response(200, r | {"id": float(r["id"])}),
    "no jsonrpc": lambda r: response(200, {key: value for key, value in r.items() if key != "jsonrpc"}),
    "zero values": lambda r: response(200, {"method": "", "params": None, "error": None} | r),
    "byte order mark": lambda r: response(200, b"\xef\xbb\xbf" + text(r)),
    "status 201": lambda r: response(201, r),
    "json as text": lambda r: response(200, r, "text/plain; charset=UTF-8"),
    "a batch": lambda r: response(200, [{"jsonrpc": "2.0", "method": "notifications/x"}, r]),
    "capitals": lambda r: response(200, b"data: %b\n\n" % text(r), "Text/Event-Stream; charset=utf-8"),
    "events as json": lambda r: response(200, b"event: message\ndata: %b\n\n" % text(r)),
    "unfinished event": lambda r: response(200, b"data: %b" % text(r), "text/event-stream"),
    "filler": lambda r: response(200, b"data:\n\ndata: [DONE]\n\ndata: %b\n\n" % text(r), "text/event-stream"),
    "long header": lambda r: response(200, r, content_security_policy="a" * 60_000),
}


@pytest.mark.parametrize("manner", MANNERS)
async def test_replies(manner):
    async def script(message, head, writer):
        return MANNERS[manner](reply) if (reply := reply_to(message)) else None

    async with http_server(script) as url, Client.http(url) as client:
        assert (await client.call_tool("x")).text == "ok"


@pytest.mark.parametrize("answer", [response(200, None), response(400, {"error": "no id"}), response(200, b"")])
async def test_answers_to_a_notification(answer):
    async def script(message, head, writer):
        return answer if message and "id" not in message else None

    async with http_server(script) as url, Client.http(url) as client:
        assert (await client.call_tool("x")).text == "ok"


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (200, "broken", -32603),
        (200, {"code": "-32602", "message": "broken"}, -32602),
        (500, {"message": "broken"}, -32603),
    ],
)
async def test_errors(status, error, code):
    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            return response(status, {"jsonrpc": "2.0", "id": message["id"], "error": error})

    async with http_server(script) as url, Client.http(url) as client:
        with pytest.raises(RpcError, match="broken") as raised:
            await client.call_tool("x")
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("declared", "read"),
    [([], {}), (None, {}), ({"tools": [], "logging": True, "prompts": False}, {"tools": {}, "logging": {}})],
)
async def test_introductions_and_empty_results(peer, declared, read):
    hello = {"protocolVersion": "2025-06-18", "capabilities": declared, "instructions": []}
    results = {"initialize": hello | {"serverInfo": {"name": "php", "version": 2}}, "ping": declared and []}
    async with Client(peer(None, results)) as client:
        await client.ping()
        assert (client.server_capabilities, client.server_info.version, client.instructions) == (read, "2", None)


async def test_reports_and_an_answered_notification_on_a_stream(peer):
    async def on_call(peer, message):
        peer.say(id=None, error={"code": -32600, "message": "notifications/initialized has no id"})
        peer.say(method="notifications/progress", params={"progressToken": str(message["id"]), "progress": "1"})
        peer.say(method="notifications/message", params={"level": "WARN", "data": "x"})
        peer.say(id=str(message["id"]), result={"content": []})

    heard = []
    async with Client(peer(on_call), on_log=lambda log: heard.append(log.level)) as client:
        await client.call_tool("x", on_progress=lambda progress, *_: heard.append(progress))
    assert heard == [1, "warning"]


async def test_a_reply_to_another_request_is_not_taken():
    async def script(message, head, writer):
        return response(200, reply_to(message) | {"id": 999}) if message.get("method") == "tools/call" else None

    async with http_server(script) as url, Client.http(url) as client:
        with pytest.raises(TransportError):
            await client.call_tool("x")


async def test_legacy_sse_behind_a_proxy_that_strips_a_prefix():
    server = Server()
    server.tool(lambda: "hi", name="hello")
    inner = server.asgi(sse_path="/sse")

    async def proxy(scope, receive, send):
        stripped = scope["path"].removeprefix("/team/a") if scope["path"].startswith("/team/a/") else "/nothing"
        await inner(scope | {"path": stripped, "raw_path": stripped.encode()}, receive, send)

    async with server, serving(proxy, lifespan="off") as base, Client.sse(f"{base}/team/a/sse") as client:
        assert [result.text for result in await asyncio.gather(*(client.call_tool("hello") for _ in "ab"))] == [
            "hi"
        ] * 2


def test_a_server_that_calls_itself_http_is_still_reached_by_https():
    assert own_url("https://service.test/mcp", "http://service.test/mcp/") == "https://service.test/mcp/"
    assert own_url("https://service.test/mcp", "http://service.test:81/") is None
    assert own_url("https://service.test/mcp", "//other.test/") is None
