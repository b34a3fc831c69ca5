"""`schema_hook` changes the schemas that are listed, and not the checks of a call."""

from aifei.mcp import Client, Server


def add(a: int, b: int = 1) -> int:
    return a + b


def without_properties(schema):
    schema["properties"].clear()
    return schema


async def test_generated_schemas_are_changed_and_calls_are_still_checked():
    server, own = Server(schema_hook=without_properties), {"type": "object", "properties": {"x": {}}}
    server.tool(add)
    server.tool(lambda arguments: arguments, name="own", input_schema=own, output_schema=own)
    async with Client.local(server) as client:
        generated, written = await client.list_tools()
        assert generated.input_schema["properties"] == generated.output_schema["properties"] == {}
        assert written.input_schema == written.output_schema == own
        assert (await client.call_tool("add", {"a": "2"})).structured == {"result": 3}
        assert (await client.call_tool("add", {"a": "x"})).is_error


async def test_a_hook_that_returns_nothing_is_named_in_the_log(caplog):
    server = Server(schema_hook=lambda schema: None)
    server.tool(add)
    async with Client.local(server) as client:
        assert await client.list_tools() == []
    assert "schema_hook has to return" in caplog.text
