"""The SDK's low-level `Server`, in both versions."""

import asyncio

import pytest

import aifei.mcp
from aifei.compat import Client, MCPError, SdkFastMCP, Server, types
from tests.support import serving, until

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


def make(**options):
    server = Server("low", **options)

    @server.list_tools()
    async def list_tools():
        user = server.request_context.native.user
        return [types.Tool(name=name, inputSchema=SCHEMA) for name in ("echo", *([user.id] if user else []))]

    @server.call_tool()
    async def call_tool(name, arguments):
        if name != "echo":
            raise ValueError(f"No {name} here")
        return arguments

    @server.read_resource()
    async def read_resource(uri):
        return uri.scheme

    @server.get_prompt()
    async def get_prompt(name, arguments):
        raise types.McpError(types.ErrorData(code=types.INVALID_PARAMS, message="Not that one"))

    return server


async def test_decorators():
    async with Client(make()) as client:
        assert (await client.list_tools()).tools == [types.Tool(name="echo", input_schema=SCHEMA)]
        assert (await client.call_tool("echo", {"n": 1})).structuredContent == {"n": 1}
        assert (await client.call_tool("echo", {"n": "x"})).content[0].text.startswith("Input validation error")
        assert (await client.call_tool("other")).content[0].text == "No other here"
        assert (await client.read_resource("memo://a")).contents[0].text == "memo"
        with pytest.raises(MCPError, match="Not that one"):
            await client.get_prompt("a")


async def test_each_user_gets_their_own_listing_and_policies_hold():
    server = make(rate_limit="1/hour")
    for user in ("ann", "bob"):
        async with Client(server, user=user) as client:
            assert [tool.name for tool in await client.list_tools()] == ["echo", user]
            assert [(await client.call_tool("echo")).isError for _ in range(2)] == [False, True]


async def test_it_can_be_mounted():
    gateway = aifei.mcp.Server()
    gateway.mount(make(), prefix="low")
    async with aifei.mcp.Client.local(gateway) as client:
        assert [tool.name for tool in await client.list_tools()] == ["low_echo"]
        assert (await client.call_tool("low_echo", {"n": 1})).structured == {"n": 1}


async def test_handlers_of_version_2():
    async def list_tools(ctx, params):
        return types.ListToolsResult(tools=[types.Tool(name="echo", input_schema=SCHEMA)])

    async def call_tool(ctx, params):
        return types.CallToolResult(content=[types.TextContent(text=str(params.arguments["n"]))])

    async with Client(Server("low", on_list_tools=list_tools, on_call_tool=call_tool)) as client:
        assert [tool.name for tool in await client.list_tools()] == ["echo"]
        assert (await client.call_tool("echo", {"n": 1})).content[0].text == "1"
        assert "KeyError" not in (await client.call_tool("echo", {})).content[0].text


@pytest.mark.parametrize(
    "rule", [{"overrides": {"ann": aifei.mcp.Override(scopes=["own"])}}, {"visible": lambda user, entry: False}]
)
async def test_a_rule_holds_for_a_tool_that_the_handler_lists_only_for_others(rule):
    async with Client(make(**rule), user="bob") as client:
        with pytest.raises(MCPError, match="Unknown tool"):
            await client.call_tool("ann")


def with_subscriptions(low):
    """Give a server handlers that note what they hear, and keep each subscriber's session."""
    events, sessions = [], {}

    @low.subscribe_resource()
    async def subscribe(uri):
        if uri.host == "private":
            raise ValueError("Not that one")
        events.append(f"+{uri}")
        sessions[id(low.request_context.session)] = low.request_context.session

    @low.unsubscribe_resource()
    async def unsubscribe(uri):
        del sessions[id(low.request_context.session)]
        events.append(f"-{uri}")

    return events, sessions


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
@pytest.mark.parametrize("way", ["direct", "http", "mounted", "_mcp_server"])
async def test_the_handlers_of_subscriptions(protocol, way):
    server, heard = SdkFastMCP() if way == "_mcp_server" else make(), []
    events, sessions = with_subscriptions(server._mcp_server if way == "_mcp_server" else server)
    if way == "mounted":
        low, server = server, aifei.mcp.Server()
        server.mount(low)
    options = {"protocol": protocol, "on_resource_updated": heard.append}
    async with serving(server.asgi()) as base:
        kind = aifei.mcp.Client
        async with kind.http(f"{base}/mcp", **options) if way == "http" else kind.local(server, **options) as client:
            with pytest.raises(aifei.mcp.RpcError):
                await client.subscribe("memo://private")
            await client.subscribe("memo://a")
            async with asyncio.timeout(10):
                while not heard:  # Over HTTP, the subscription is taken anew when the client's stream has opened.
                    for session in list(sessions.values()):
                        await session.send_resource_updated("memo://a")
                    await asyncio.sleep(0.01)
            await client.unsubscribe("memo://a")
            await until(lambda: not sessions)
            assert events == ["+memo://a", "-memo://a"] * (len(events) // 2 if way == "http" else 1)
            await client.subscribe("memo://b")
        await until(lambda: events[-1] == "-memo://b")


async def test_the_handler_of_the_logging_level():
    server, levels = make(), []

    @server.set_logging_level()
    async def set_level(level: types.LoggingLevel) -> types.EmptyResult:
        levels.append(level)
        return types.EmptyResult()

    async with aifei.mcp.Client.local(server, protocol="2025-11-25") as client:
        await client.set_log_level("error")
    assert levels == ["error"]


async def test_the_low_level_server_inside_another_describes_it_and_refuses_what_it_would_ignore():
    server = SdkFastMCP("notes")
    server._mcp_server.version, server._mcp_server.instructions = "1.2", "Be brief."
    async with aifei.mcp.Client.local(server) as client:
        assert (client.server_info.version, client.instructions) == ("1.2", "Be brief.")
    for name in ("request_handlers", "call_tool"):
        with pytest.raises(AttributeError, match="middleware"):
            getattr(server._mcp_server, name)
    with pytest.raises(AttributeError, match="middleware"):
        server._mcp_server.request_handlers = {}


async def test_a_mounted_servers_page_is_read_and_calls_its_tool_by_its_own_name():
    low, gateway, listings = Server("low"), aifei.mcp.Server(), []

    @low.list_tools()
    async def list_tools():
        listings.append(1)
        return [types.Tool(name="show", inputSchema=SCHEMA, meta={"ui": {"resourceUri": "ui://low/page"}})]

    @low.call_tool()
    async def call_tool(name, arguments):
        return [types.TextContent(text=name)]

    @low.read_resource()
    async def read_resource(uri):
        return f"<p>{uri}</p>"

    gateway.mount(low, prefix="low")
    async with aifei.mcp.Client.local(gateway) as client:
        [tool] = await client.list_tools()
        assert (await client.read_resource(tool.meta["ui"]["resourceUri"])).text == "<p>ui://low/page</p>"
        assert (await client.call_tool("show")).text == "show"
        listings.clear()
        assert (await client.call_tool("low_show")).text == "show" and not listings


@pytest.mark.parametrize("place", ["own", "gateway"])
async def test_a_hidden_resource_is_not_read_as_an_unlisted_one(place):
    rule = {"visible": lambda user, entry: entry.description.name != "secret"}
    server = low = make(**rule if place == "own" else {})

    @low.list_resources()
    async def list_resources():
        return [types.Resource(name="secret", uri="memo://a"), types.Resource(name="open", uri="memo://b")]

    if place == "gateway":
        server = aifei.mcp.Server(**rule)
        server.mount(low)
    async with Client(server) as client:
        assert (await client.read_resource("memo://b"))[0].text == "memo"
        for spelling in ("memo://a", "MEMO://a"):
            with pytest.raises(MCPError, match="not found"):
                await client.read_resource(spelling)
