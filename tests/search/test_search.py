"""Search on a server."""

import pytest

from aifei.mcp import Context, Server, TransportError, User
from tests.ways import HANDSHAKE, STATELESS

TOOLS = {
    "create_issue": "Open a new issue in a repository.",
    "listPullRequests": "Show the open changes.",
    "get_weather": "查询一个城市的天气预报",
    "send_mail": "发送电子邮件",
    "report": "Summarize the company's finances.",
}


def build(search=True, **options):
    server = Server(search=search, **options)
    for name, description in TOOLS.items():
        server.tool(lambda: "ran", name=name, description=description)
    return server


async def found(client, query, **more):
    result = await client.call_tool("search_tools", {"query": query, **more})
    return [tool["name"] for tool in result.structured["tools"]]


async def test_a_listing_has_only_the_two_tools_and_the_pinned_ones(reach):
    server = build()
    server.tool(lambda: "", name="help", pinned=True)
    tools = await (await reach("local", server=server)).list_tools()
    assert [tool.name for tool in tools] == ["search_tools", "call_tool", "help"]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("creating issues", ["create_issue"]),
        ("the pull request", ["listPullRequests"]),
        ("明天北京天气怎么样", ["get_weather"]),
        ("financial", ["report"]),
        ("what is the", []),
    ],
)
async def test_words_are_matched_before_any_listing(reach, query, best):
    assert await found(await reach("local", server=build()), query, limit=1) == best


async def test_a_user_finds_only_what_they_may_call_and_the_index_follows_changes(reach):
    server, inner = build(visible=lambda user, entry: "hidden" not in entry.tags), Server()
    server.mount(inner, prefix="in")
    inner.tool(lambda: "", name="wipe_disk", scopes=["admin"])
    server.tool(lambda: "", name="wipe_all", tags=["hidden"])
    guest, admin = [await reach("local", server=server, user=user) for user in (None, User("ada", ["admin"]))]
    assert (await found(admin, "wipe"), await found(guest, "wipe")) == (["in_wipe_disk"], [])
    del inner.tools["wipe_disk"]
    server.tool(lambda: "", name="wipe_cache")
    assert await found(admin, "wipe") == await found(guest, "wipe") == ["wipe_cache"]


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_call_tool_passes_the_same_pipeline_as_a_direct_call(reach, era):
    server, seen = build(authorize=lambda request: "ada"), []
    server.tool(lambda: "", name="wipe", scopes=["admin"])

    @server.tool(rate_limit="2/day", task=True)
    async def confirm(what: str, ctx: Context):
        return f"{what} {await ctx.elicit('Sure?')}"

    @server.middleware
    async def note(ctx, call_next):
        seen.append(ctx.params.get("name"))
        return await call_next(ctx)

    client = await reach("http", era, server, on_elicit=lambda _: True)
    wrapped = {"name": "confirm", "arguments": {"what": "a"}}
    assert (await client.call_tool("call_tool", wrapped)).text == "a True"
    assert (await client.call_tool("call_tool", wrapped | {"arguments": '{"what": "b"}'})).text == "b True"
    assert "rate_limit" in (await client.call_tool("confirm", {"what": "c"})).text
    assert list(filter(None, seen)) == ["confirm"] * 3
    for mistake in {"name": "nothing"}, {"name": "call_tool", "arguments": wrapped}, {"nam": "confirm"}:
        assert (await client.call_tool("call_tool", mistake)).is_error
    with pytest.raises(TransportError) as raised:
        await client.call_tool("call_tool", {"name": "wipe"})
    assert raised.value.status == 403


async def test_an_embedder_sees_each_tool_once_and_words_stand_in_while_it_fails(reach):
    embedded, broken = [], True

    def embedder(texts):
        if broken:
            raise OSError("down")
        embedded.extend(texts)
        return [[float("issue" in text or "bug" in text), 0.1] for text in texts]

    server = build(embedder)
    client = await reach("local", server=server)
    assert (await found(client, "mail"), await found(client, "bug")) == (["send_mail"], [])
    broken = False
    assert await found(client, "bug", limit=1) == ["create_issue"]
    server.tool(lambda: "", name="another")
    assert await found(client, "mail", limit=1) == ["send_mail"]
    assert len(embedded) == len(set(embedded)) == len(TOOLS) + 1 + 2
