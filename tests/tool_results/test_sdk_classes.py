"""Functions that still build their results from the classes of the official SDK."""

from unittest.mock import ANY

import mcp.types as sdk

from aifei.mcp import Client, ImageContent, Server, TextContent, ToolResult

TEXT = sdk.TextContent(type="text", text="No such row.")
IMAGE = sdk.ImageContent(type="image", data="AA==", mime_type="image/png")


async def test_a_failure_stays_a_failure_and_content_stays_content():
    server = Server()

    @server.tool
    def fail() -> sdk.CallToolResult:
        return sdk.CallToolResult(content=[TEXT], is_error=True)

    @server.tool
    def annotated() -> list[sdk.TextContent | sdk.ImageContent]:
        return [TEXT, IMAGE]

    server.tool(lambda: ["No such row.", IMAGE], name="mixed")
    server.tool(lambda: ToolResult([TEXT, IMAGE]), name="inside")
    async with Client.local(server) as client:
        assert [tool.output_schema for tool in await client.list_tools()] == [None] * 4
        assert await client.call_tool("fail") == ToolResult([TextContent(TEXT.text)], is_error=True, meta=ANY)
        for name in "annotated", "mixed", "inside":
            assert (await client.call_tool(name)).content == [TextContent(TEXT.text), ImageContent(b"\0", "image/png")]


async def test_prompts_and_resources():
    server = Server()

    @server.prompt
    def say() -> sdk.GetPromptResult:
        return sdk.GetPromptResult(messages=[sdk.PromptMessage(role="assistant", content=TEXT)])

    server.resource("memo://a")(lambda: [sdk.TextResourceContents(uri="memo://a", text="a")])
    async with Client.local(server) as client:
        [message] = (await client.get_prompt("say")).messages
        assert (message.role, message.text, (await client.read_resource("memo://a")).text) == (
            "assistant",
            TEXT.text,
            "a",
        )


async def test_a_helper_class_of_another_library_fails_the_call(caplog):
    server = Server()
    server.tool(lambda: type("ToolResult", (), {"__module__": "fastmcp.tools.base"})(), name="ported")
    async with Client.local(server) as client:
        assert (await client.call_tool("ported")).is_error
    assert "Return the classes of aifei.mcp" in caplog.text
