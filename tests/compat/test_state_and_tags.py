"""What FastMCP's middleware and tools share: a request's state, and the tags of what is listed."""

import pytest

import aifei.mcp
from aifei.compat import Client, Context, FastMCP, FastMCP2, MCPError, Middleware, ToolError


async def test_state_of_fastmcp_2_is_not_awaited_and_lasts_for_one_request():
    class Mark(Middleware):
        async def on_call_tool(self, context, call_next):
            context.fastmcp_context.set_state("who", [context.fastmcp_context.native.user.id, object()])
            return await call_next(context)

    server, inner = FastMCP2(middleware=[Mark()]), FastMCP2()

    def plain(ctx: Context) -> str:
        return ctx.get_state("who")[0]

    @server.tool
    async def count(ctx: Context) -> int:
        if ctx.get_state("n") is None:
            ctx.set_state("n", 0)
        ctx.set_state("n", ctx.get_state("n") + 1)
        return ctx.get_state("n")

    server.tool(plain)
    inner.tool(plain)
    server.mount(inner, prefix="in")
    for user in ("ann", "bob"):
        async with Client(server, user=user) as client:
            results = [await client.call_tool(name) for name in ("plain", "in_plain", "count", "count")]
        assert [result.data for result in results] == [user, user, 1, 1]


@pytest.mark.parametrize("use", [lambda value: f"{value}", lambda value: value + 1])
async def test_state_that_is_not_awaited_fails_the_call_with_advice(use):
    server = FastMCP()

    @server.tool
    def read(ctx: Context):
        return use(ctx.get_state("n"))

    async with Client(server) as client:
        with pytest.raises(ToolError, match="import FastMCP2 as FastMCP"):
            await client.call_tool("read")


async def test_a_guard_that_does_not_await_state_lets_nobody_pass(caplog):
    class Guard(Middleware):
        async def on_call_tool(self, context, call_next):
            if context.fastmcp_context.get_state("admin") is None:
                raise ToolError("Not for you.")
            return await call_next(context)

    server, ran = FastMCP(middleware=[Guard()]), []
    server.tool(lambda: ran.append(1), name="wipe")
    async with Client(server) as client:
        with pytest.raises(MCPError, match="log has the cause"):
            await client.call_tool("wipe")
    assert not ran
    assert "import FastMCP2 as FastMCP" in caplog.text


async def test_middleware_guards_by_tag():
    async def public(self, context, call_next):
        return [item for item in await call_next(context) if "private" not in item.tags]

    class Private(Middleware):
        on_list_tools = on_list_prompts = on_list_resources = on_list_resource_templates = public

        async def on_call_tool(self, context, call_next):
            tool = await context.fastmcp_context.fastmcp.get_tool(context.message.name)
            if "private" in tool.tags or not tool.enabled:
                raise ToolError("Not for you.")
            return await call_next(context)

    server, inner = FastMCP(middleware=[Private()]), FastMCP()
    for each in (server, inner):
        for tag in ("private", "open"):
            each.tool(lambda: "ran", name=tag, tags={tag})
            each.prompt(lambda: "text", name=tag, tags={tag})
            each.resource(f"{tag}://{id(each)}", name=tag, tags={tag})(lambda: "text")
            each.resource(f"{tag}://{id(each)}/{{key}}", name=tag, tags={tag})(lambda key: key)
    server.mount(inner, prefix="in")
    async with Client(server) as client:
        for name in ("in_private", "private"):
            with pytest.raises(ToolError, match="Not for you"):
                await client.call_tool(name)
        assert texts(await client.call_tool("in_open")) == ["ran"]
        for listing in (client.list_tools, client.list_prompts, client.list_resources, client.list_resource_templates):
            items = await listing()
            assert [item.name.removeprefix("in_") for item in items] == ["open", "open"]
            assert "tags" not in items[0].model_dump()
    assert (await server.get_tool("open")).parameters["type"] == "object"
    assert await server.get_tool("missing") is None


def texts(result):
    return [block.text for block in result.content]


async def test_a_tool_reads_the_resources_that_its_user_may_read():
    server = FastMCP()
    server.resource("a://text", scopes=["read"])(lambda: "words")
    server.resource("a://bytes")(lambda: b"\xff")

    @server.tool
    async def read(uri: str, ctx: Context) -> str:
        return repr((await ctx.read_resource(uri))[0].content)

    async with Client(server, user=aifei.mcp.User("ann", ["read"])) as client:
        assert (await client.call_tool("read", {"uri": "a://text"})).data == "'words'"
        assert (await client.call_tool("read", {"uri": "a://bytes"})).data == repr(b"\xff")
    async with Client(server, user="bob") as client:
        assert (await client.call_tool("read", {"uri": "a://text"}, raise_on_error=False)).is_error
