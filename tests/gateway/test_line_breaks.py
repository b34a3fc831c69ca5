"""JSON that a peer has spread over several lines stays one message, on transports that end a message with the line."""

import json
import sys

import aiohttp
import pytest
from aiohttp import web

from aifei.mcp import Client, Server
from tests.support import serving
from tests.ways import HANDSHAKE, STATELESS

CHILD = """
from aifei.mcp import Server

server, ran = Server(), []
server.tool(lambda data: data, name="echo")
server.tool(lambda: ran.append("drop"), name="drop")
server.tool(lambda: " ".join(ran) or "nothing", name="ran")
server.run()
"""
META = {"io.modelcontextprotocol/protocolVersion": STATELESS, "io.modelcontextprotocol/clientCapabilities": {}}


def call(name, arguments):
    params = {"name": name, "arguments": arguments, "_meta": META}
    return {"jsonrpc": "2.0", "id": 999, "method": "tools/call", "params": params}


@pytest.fixture
async def post(stack):
    """Sends the text of a call of `echo` to a gateway with a child, and returns the result."""
    gateway = Server()
    gateway.mount(Client.stdio(sys.executable, "-c", CHILD), deny=["drop"], timeout=5)
    url = await stack.enter_async_context(serving(gateway.asgi())) + "/mcp"
    http = await stack.enter_async_context(aiohttp.ClientSession())

    async def send(text, name="echo"):
        headers = {"content-type": "application/json", "accept": "application/json"}
        headers |= {"mcp-protocol-version": STATELESS, "mcp-method": "tools/call", "mcp-name": name}
        async with http.post(url, data=text, headers=headers) as response:
            return (await response.json())["result"]

    return send


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_indented_arguments_reach_a_child_whole(post, newline):
    text = json.dumps(call("echo", {"data": "one\ntwo"}), indent=2).replace("\n", newline)
    assert (await post(text))["content"] == [{"type": "text", "text": "one\ntwo"}]


async def test_a_line_of_the_arguments_is_not_a_request_of_its_own(post):
    await post(json.dumps(call("echo", {"data": "HERE"})).replace('"HERE"', f"\n{json.dumps(call('drop', {}))}\n"))
    assert (await post(json.dumps(call("ran", {})), "ran"))["content"][0]["text"] == "nothing"


@pytest.fixture
async def indenting(stack):
    """A client of an HTTP server that indents its replies."""
    results = {
        "initialize": {"protocolVersion": HANDSHAKE, "capabilities": {"tools": {}}, "serverInfo": {"name": "a"}},
        "tools/list": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "a\nb"}], "structuredContent": {"rows": [1, 2]}},
    }

    async def answer(request):
        if "id" not in (message := await request.json()):
            return web.Response(status=202)
        reply = {"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]}
        return web.Response(text=json.dumps(reply, indent=2).replace("\n", "\r\n"), content_type="application/json")

    app = web.Application()
    app.router.add_post("/mcp", answer)
    await (runner := web.AppRunner(app)).setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"


@pytest.mark.parametrize("transport", ["stdio", "sse"])
async def test_an_indented_result_reaches_the_caller_whole(stack, reach, indenting, transport):
    if transport == "stdio":
        mount = f"s.mount(Client.http({indenting!r}, protocol={HANDSHAKE!r}))"
        program = f"from aifei.mcp import Client, Server; s = Server(); {mount}; s.run()"
        client = await stack.enter_async_context(Client.stdio(sys.executable, "-c", program))
    else:
        gateway = Server()
        gateway.mount(Client.http(indenting, protocol=HANDSHAKE))
        client = await reach("sse", HANDSHAKE, gateway)
    result = await client.call_tool("t", timeout=5)
    assert (result.text, result.structured) == ("a\nb", {"rows": [1, 2]})
