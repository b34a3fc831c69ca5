"""Servers that leave the probe unanswered, or give their reason only in an error's data."""

import asyncio
import sys

import pytest

from aifei.ai import Agent, ChatModel
from aifei.bridge import Provider
from aifei.mcp import Client, McpError
from tests.client.scripted import http_server, reply_to, response

TOOLS = {"tools/list": {"tools": [{"name": "x", "inputSchema": {"type": "object"}}]}}


async def test_an_unanswered_probe_is_followed_by_the_handshake():
    greeted = asyncio.Event()

    async def script(message, head, writer):
        if message.get("method") == "server/discover":
            await greeted.wait()
            return b""

    async with http_server(script) as url, Client.http(url, start_timeout=8) as client:
        assert (await client.call_tool("x")).text == "ok"
        greeted.set()


@pytest.mark.parametrize("status", [200, 400])
async def test_a_slow_stateless_server_keeps_its_era(status):
    refused, heads = asyncio.Event(), []

    async def script(message, head, writer):
        heads.append(head)
        if message.get("method") == "initialize":
            refused.set()
            return response(status, reply_to(message | {"method": "unknown"}) if status == 200 else b"")
        await refused.wait()

    known = {"server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}} | TOOLS
    async with http_server(script, known) as url, Client.http(url, start_timeout=8) as client:
        assert (await client.call_tool("x")).text == "ok"
        assert "mcp-protocol-version: 2026-07-28" in heads[-1]


async def refuse_calls(message, head, writer):
    if message.get("method") == "tools/call":
        error = {"code": -32603, "message": "Internal error", "data": {"missing": "occasion", "trace": "x" * 9000}}
        return response(200, {"jsonrpc": "2.0", "id": message["id"], "error": error})


async def test_the_model_is_told_the_data_of_an_error():
    def model(request):
        last = request.json["messages"][-1]
        call = {"id": "1", "type": "function", "function": {"name": "x", "arguments": "{}"}}
        message = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [call]}
        choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": "stop"}
        return {"id": "1", "object": "chat.completion", "created": 1, "model": "any", "choices": [choice]}

    async with http_server(refuse_calls, TOOLS) as url, Provider(Client.http(url)) as provider:
        told = (await Agent(ChatModel("any", doer=model), tools=[provider]).ask("Go.")).text
    assert 'Internal error: {"missing":"occasion"' in told
    assert len(told) < 2100


@pytest.mark.parametrize("status", [400, 403, 500, 503])
async def test_the_data_of_an_error_is_kept_under_any_status(status):
    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            error = {"code": -32603, "message": "Internal error", "data": {"missing": "occasion"}}
            return response(status, {"jsonrpc": "2.0", "id": message["id"], "error": error})

    async with http_server(script, TOOLS) as url, Client.http(url) as client:
        with pytest.raises(McpError, match='"missing":"occasion"'):
            await client.call_tool("x")


async def test_the_command_line_shows_the_data_of_an_error():
    async with http_server(refuse_calls, TOOLS) as url:
        command = sys.executable, "-m", "aifei", "call", url, "x"
        process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
        assert b'{"missing":"occasion"' in (await process.communicate())[1]
