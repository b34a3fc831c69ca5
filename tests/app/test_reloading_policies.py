"""A reload changes `search`, `code`, `middleware` and `limits`, and names the limits that it cannot change."""

import pytest

from aifei import App
from aifei.mcp import Client, RpcError, ToolError
from tests.support import serving


def echo(values: list[int]) -> int:
    return len(values)


async def closed(ctx, call_next):
    if ctx.method == "tools/call":
        raise ToolError("Closed today.")
    return await call_next(ctx)


async def test_policies_change_in_place(tmp_path):
    def write(keys):
        (tmp_path / "app.yml").write_text(f"ai: {{mcp: {{server: {{functions: ['{__name__}:echo'], {keys}}}}}}}")

    write("")
    async with App.load(tmp_path / "app.yml") as app, serving(app.asgi()) as url, Client.http(f"{url}/mcp") as client:

        async def names_with(keys):
            write(keys)
            assert await app.reload() == []
            async with Client.http(f"{url}/mcp") as fresh:
                return {tool.name for tool in await fresh.list_tools()}

        many = {"values": list(range(900))}
        assert await names_with("search: true, code: true") == {"search_tools", "call_tool", "run_code"}
        assert (await client.call_tool("call_tool", {"name": "echo", "arguments": many})).text == "900"
        assert "2" in (await client.call_tool("run_code", {"code": "await echo(values=[5, 5])"})).text
        assert await names_with(f"middleware: ['{__name__}:closed']") == {"echo"}
        assert "Closed today." in (await client.call_tool("echo", many)).text
        await names_with("limits: {maxValues: 100}")
        with pytest.raises(RpcError, match="max_values"):
            await client.call_tool("echo", many)
        write("limits: {maxConnections: 50}")
        assert await app.reload() == ["ai.mcp.server.limits.maxConnections"]
        assert (await client.call_tool("echo", many)).text == "900"
