"""Large results stay on the server, and `read_result` reads them."""

import asyncio
import json
import random
import re
from dataclasses import dataclass

import pytest

from aifei.ai import Prompt
from aifei.bridge import Provider
from aifei.mcp import Client, Limits, Override, Server, User
from aifei.mcp.protocol import types
from tests.support import serving

LOG = "".join(f"INFO step {number} is done\n" for number in range(5000)) + "FATAL the disk is full\n"
ADA, BOB = User("ada", ["read"]), User("bob", ["read"])


@dataclass
class Order:
    id: int
    state: str
    note: str


def shop(**options):
    server = Server("shop", **{"keep_results": 5000} | options)
    server.runs = []

    @server.tool
    def log() -> str:
        server.runs.append("log")
        return LOG

    @server.tool(scopes=["read"])
    def orders(count: int = 2000) -> list[Order]:
        return [Order(id, "lost" if id == 777 else "sent", "Grüße") for id in range(count)]

    return server


@pytest.fixture
def connect(stack):
    async def make(server, user=ADA, **options):
        return await stack.enter_async_context(Client.local(server, user=user, **options))

    return make


async def keep(client, tool, **arguments):
    """Call a tool, and return its outline and a function that reads its result."""
    result = await client.call_tool(tool, arguments)
    id = result.meta["aifei/result"]
    assert id in result.text and len(result.text.encode()) <= 3000 and result.structured is None

    async def read(by=client, fails=False, **how):
        answer = await by.call_tool("read_result", {"id": id, **how})
        assert answer.is_error == fails and len(answer.text.encode()) <= 5000, answer.text
        return answer.text

    return result.text, read


async def all_pages(read, **how):
    text = ""
    while more := re.search(
        r"\n\[[\d,]+ more characters.*offset=(\d+).*\]\Z", page := await read(offset=len(text), **how)
    ):
        text += page[: more.start()]
        assert int(more[1]) == len(text)
    return text + page


@pytest.mark.parametrize("protocol", ["2026-07-28", "2025-11-25", "2024-11-05"])
async def test_a_log_is_outlined_and_read_without_a_second_run(connect, protocol):
    outline, read = await keep(await connect(server := shop(), protocol=protocol), "log")
    assert "5,001 lines" in outline and "INFO step 0 " in outline and "FATAL the disk is full" in outline
    assert await read(find="fatal") == "Matches: 1\n[5000]: FATAL the disk is full"
    assert await read(query="[7:9]") == "INFO step 7 is done\nINFO step 8 is done"
    assert await all_pages(read) == LOG
    assert "past the end" in await read(offset=len(LOG), fails=True)
    assert server.runs == ["log"]


async def test_json_has_a_shape_and_is_queried(connect):
    outline, read = await keep(await connect(shop()), "orders")
    assert "[2000 items of {id,state,note}]" in outline and '"id":1999' in outline
    assert await read(query="[?state=='lost'].id") == "[777]"
    assert await read(find="LOST") == 'Matches: 1\n[777]: {"id":777,"state":"lost","note":"Grüße"}'
    assert json.loads(await all_pages(read, query="[].id")) == list(range(2000))
    assert "JMESPath" in await read(query="[?", fails=True)


async def test_a_small_result_is_as_it_was_and_no_output_schema_is_promised(connect):
    client = await connect(shop())
    assert (await client.call_tool("orders", {"count": 1})).structured["result"][0]["id"] == 0
    assert {tool.name: tool.output_schema for tool in await client.list_tools()} == dict.fromkeys(
        ["read_result", "log", "orders"]
    )


@pytest.mark.parametrize(
    "query",
    ["[@,@]|" * 60 + "@", "[@,@][]|" * 60 + "length(@)", "to_string([@,@])|" * 60 + "@", "join(to_string(@),[].note)"],
)
async def test_a_query_that_multiplies_its_data_is_refused(connect, query):
    _, read = await keep(await connect(shop()), "orders")
    assert "too much data" in await read(query=query, fails=True)


async def test_any_value_gives_a_bounded_outline_and_can_be_read_back(connect):
    chance = random.Random(1)

    def made(depth):
        if not depth:
            return chance.choice([None, 1.5, "城" * chance.randrange(900), 'a "b"\n'])
        size = chance.randrange(1, 6)
        keys = ["🙂" * chance.randrange(300) + str(number) for number in range(size)]
        return chance.choice([list, lambda items: dict(zip(keys, items, strict=True))])([made(depth - 1) for _ in keys])

    server, values = Server(keep_results=1000), [{"é" * 600: made(3), "end": "needle"} for _ in range(12)]
    server.tool(lambda index: values[index], name="value")
    client = await connect(server)
    for index, value in enumerate(values):
        _, read = await keep(client, "value", index=index)
        assert json.loads(await all_pages(read)) == value
        assert await read(find="needle") == 'Matches: 1\nend: "needle"'


async def test_errors_notes_images_and_differing_structured_content_are_not_lost(connect):
    server = Server(keep_results=5000)
    blocks = [types.TextContent(LOG), types.TextContent("Page 1 of 9"), types.ImageContent(b"png", "image/png")]
    server.tool(lambda: types.ToolResult(blocks, is_error=True), name="failing")
    server.tool(lambda: types.ToolResult(blocks[:1], {"code": 7, "host": "a"}), name="both")
    client = await connect(server)
    result = await client.call_tool("failing")
    assert result.is_error and "Page 1 of 9" in result.text and result.content[1] == blocks[2]
    _, read = await keep(client, "both")
    assert await read(query="structured.code") == "7" and "FATAL the disk" in await read(find="FATAL")


async def test_a_result_belongs_to_its_user_and_needs_the_right_to_its_tool(connect):
    hidden = set()
    server = shop(visible=lambda user, entry: entry.name not in hidden)
    _, read = await keep(await connect(server), "orders")
    for other in BOB, None:
        assert "no result with this id" in await read(await connect(server, other), fails=True)
    assert "may no longer use" in await read(await connect(server, User("ada")), fails=True)
    assert await read(await connect(server), query="[1].id") == "1"
    hidden.add("orders")
    assert "may no longer use" in await read(fails=True)


async def test_what_middleware_removes_is_not_kept(connect):
    server = shop()

    @server.middleware
    async def blank(ctx, call_next):
        result = await call_next(ctx)
        return (
            {"content": [types.TextContent(LOG.replace("disk", "****"))]} if ctx.params.get("name") == "log" else result
        )

    _, read = await keep(await connect(server), "log")
    assert await read(find="disk") == "Matches: 0"


async def test_a_users_newer_results_displace_only_their_own(connect):
    server = shop(limits=Limits(max_kept=6 * len(LOG)))
    ada, bob = await connect(server), await connect(server, BOB)
    _, bobs = await keep(bob, "log")
    adas = [(await keep(ada, "log"))[1] for _ in range(8)]
    assert "max_kept" in await adas[0](fails=True)
    assert "FATAL" in await adas[-1](find="FATAL") and "FATAL" in await bobs(find="FATAL")


async def test_a_result_expires(connect):
    client = await connect(shop(limits=Limits(kept_ttl=0.05)))
    id = (await client.call_tool("log")).meta["aifei/result"]
    async with asyncio.timeout(10):
        while not (answer := await client.call_tool("read_result", {"id": id})).is_error:
            await asyncio.sleep(0.02)
    assert "expired" in answer.text


async def test_a_result_that_cannot_be_kept_or_read_later_is_sent_whole(connect):
    assert (await (await connect(shop(limits=Limits(max_kept=100)))).call_tool("log")).text == LOG
    async with serving(shop(sessions=False).asgi()) as url, Client.http(url + "/mcp") as client:
        assert (await client.call_tool("log")).text == LOG


async def test_callers_that_are_not_offered_read_result_get_whole_results(connect):
    server = shop()
    assert (await (await connect(server)).call_tool("log", whole=True)).text == LOG
    async with Provider(Client.local(server), allow=["log"]) as provider:
        [tool] = await provider.tools(Prompt())
        assert (await tool.call({})).text == LOG
    async with serving(shop().asgi()) as url:
        for upstream in shop(), Client.http(url + "/mcp"):
            async with Server() as gateway:
                gateway.mount(upstream, allow=["log"])
                assert (await (await connect(gateway)).call_tool("log")).text == LOG


async def test_a_tool_with_a_page_keeps_its_result_and_its_schema(connect):
    server = Server(keep_results=100)
    server.add_ui("ui://shop/page", html="<p>Shop</p>")

    @server.tool(ui="ui://shop/page")
    def chart() -> list[int]:
        return list(range(1000))

    client = await connect(server)
    assert len((await client.call_tool("chart")).structured["result"]) == 1000
    assert (await client.list_tools())[-1].output_schema


async def test_it_works_beside_search(connect):
    client = await connect(shop(search=True))
    assert "read_result" in [tool.name for tool in await client.list_tools()]
    _, read = await keep(client, "call_tool", name="log")
    assert "FATAL" in await read(query="[-1]")


async def test_a_url_that_selects_tools_and_an_override_of_all_tools_leave_read_result():
    server = shop(overrides={"*": Override(timeout=60)})
    async with serving(server.asgi()) as url, Client.http(url + "/mcp?tools=log") as client:
        assert [tool.name for tool in await client.list_tools()] == ["read_result", "log"]
        _, read = await keep(client, "log")
        assert "FATAL" in await read(query="[-1]")


async def test_a_script_gets_whole_results_and_its_own_needs_the_rights_to_what_it_called(connect):
    server = shop(code=True)
    _, read = await keep(await connect(server), "run_code", code="[order['id'] for order in await orders()]")
    assert "1999" in await read(find="1999")
    assert "from orders, which you may no longer use" in await read(await connect(server, User("ada")), fails=True)


@pytest.mark.parametrize("depth", [1, 2])
async def test_the_result_of_a_mounted_servers_script_needs_the_rights_to_what_it_called(connect, depth):
    hidden = set()
    server = shop(code=True, keep_results=None, visible=lambda user, entry: entry.name not in hidden)
    for level in range(depth):
        inner, server = server, Server(f"gateway{level}", keep_results=5000)
        server.mount(inner, prefix="in")
    _, read = await keep(await connect(server), "in_" * depth + "run_code", code="await orders()")
    assert "lost" in await read(query="[777]")
    assert "from orders, which you may no longer use" in await read(await connect(server, User("ada")), fails=True)
    hidden.add("orders")
    assert "from orders, which you may no longer use" in await read(fails=True)
