import pytest

from aifei.mcp import CallNext, Client, Context, Server, ToolError


async def test_a_client_can_raise_on_an_error_result():
    server = Server()
    server.tool(lambda: "fine", name="good")

    @server.tool(task=True)
    def bad() -> str:
        raise ToolError("Out of stock.")

    @server.middleware
    async def pass_on(ctx: Context, call_next: CallNext):
        return await call_next(ctx)

    async with server, Client.local(server, raise_errors=True) as client, Client.local(server) as usual:
        assert (await client.call_tool("good")).text == "fine"
        assert (await usual.call_tool("bad")).is_error
        with pytest.raises(ToolError, match="Out of stock"):
            await client.call_tool("bad")
        task = await client.start_tool("bad")
        with pytest.raises(ToolError, match="Out of stock"):
            await task.result()
