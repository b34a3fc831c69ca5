"""Gemini CLI takes a text that is JSON for structured content. tests/hosts shows that with the real one."""

import pytest

from aifei.mcp import Client, Server
from aifei.mcp.protocol.types import Implementation


async def structured(client_name, value):
    server = Server("echo")
    server.tool(lambda: value, name="give")
    async with Client.local(server, protocol="2025-11-25", info=Implementation(client_name, "1")) as client:
        return (await client.call_tool("give")).structured


@pytest.mark.parametrize("text", ["5", "[1,2]", " null\n", '"quoted"', "true"])
async def test_only_gemini_cli_gets_an_object_beside_any_other_json(text):
    assert await structured("gemini-cli-mcp-client", text) == {"result": text}
    assert await structured("another", text) is None


@pytest.mark.parametrize("value", ["5 apples", "", "[1,", '{"a":1}', {"a": 1}, None])
async def test_other_results_are_the_same_for_it(value):
    assert await structured("gemini-cli-mcp-client", value) == await structured("another", value)
