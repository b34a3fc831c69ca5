"""What has to work the same on every transport and in both eras."""

import asyncio

import pytest

from aifei.mcp import ElicitResult, RequestTimeout, RpcError
from tests.support import until
from tests.ways import HANDSHAKE, STATELESS, counted

ANSWERS = {"on_elicit": lambda request: {"sure": True}, "on_sample": lambda request: "Hi", "roots": ["file:///a"]}


async def eventually(client, name, expected):
    async with asyncio.timeout(10):
        while await counted(client, name) != expected:
            await asyncio.sleep(0.01)


async def test_tools(connect, way, caplog):
    client = await connect()
    assert not client.connected
    echo = (await client.list_tools())[0]
    assert (client.connected, client.protocol_version, client.instructions) == (True, way[1], "For tests.")
    assert (client.server_info.name, client.server_info.version) == ("sample", "1.2.3")
    assert (echo.name, echo.title, echo.description, echo.meta) == ("echo", "Echo", "Say it back.", {"a": 1})
    assert echo.annotations.read_only_hint and echo.icons[0].src.endswith("e.png")
    assert (await client.call_tool("echo", {"text": "a\n中"})).text == "a\n中"
    added = await client.call_tool("add", {"a": "2", "b": 3})
    assert (added.text, added.structured) == ("5", {"result": 5})
    assert (await client.call_tool("weather", {"city": "Oslo"})).structured == {"city": "Oslo", "degrees": 21.5}
    media = (await client.call_tool("media")).content
    assert [block.type for block in media] == ["text", "image", "audio", "resource", "resource_link"]
    assert media[1].data == b"\x89PNG"
    who = (await client.call_tool("who")).structured
    assert (who["client"], who["session"] is None) == ("aifei", way[1] == STATELESS)
    await client.ping()


async def test_failures(connect):
    client = await connect()
    refused = await client.call_tool("fail", {"how": "tool"})
    assert (refused.is_error, refused.text) == (True, "No luck.")
    crashed = await client.call_tool("fail", {"how": "crash"})
    assert crashed.is_error and "hunter2" not in crashed.text
    misspelled = await client.call_tool("add", {"a": 1, "bb": 2})
    assert misspelled.is_error and "Did you mean `b`?" in misspelled.text and "\n" not in misspelled.text
    with pytest.raises(RpcError) as raised:
        await client.call_tool("fail", {"how": "rpc"})
    assert (raised.value.code, raised.value.message, raised.value.data) == (7, "Seven.", [7])
    for method, params, code in [("tools/call", {"name": "nope"}, -32602), ("no/such", {}, -32601)]:
        with pytest.raises(RpcError) as raised:
            await client.request(method, params)
        assert raised.value.code == code


async def test_resources_prompts_and_completion(connect, way):
    client = await connect()
    assert [resource.uri for resource in await client.list_resources()] == [
        "memo://asking",
        "memo://notes",
        "bin://logo",
    ]
    notes = await client.read_resource("memo://notes")
    assert (notes.text, notes.contents[0].mime_type) == ("note text", "text/x-note")
    assert (await client.read_resource("bin://logo")).blob == b"\x00\x01"
    [template] = await client.list_resource_templates()
    assert (await client.read_resource("db://users/7/posts?sort=old")).text == (
        '{"id":7,"sort":"old","uri":"db://users/7/posts?sort=old","variables":{"id":"7","sort":"old"}}'
    )
    with pytest.raises(RpcError) as raised:
        await client.read_resource("memo://没有")
    assert (raised.value.code, raised.value.data) == (-32002 if way[1] == HANDSHAKE else -32602, {"uri": "memo://没有"})
    arguments = (await client.list_prompts())[1].arguments
    assert [(a.name, a.description, a.required) for a in arguments] == [
        ("name", "Who it is.", True),
        ("times", None, False),
    ]
    greeting = await client.get_prompt("greet", {"name": "张三", "times": 2})
    assert (greeting.text, [message.role for message in greeting.messages]) == ("hi 张三" * 2, ["user", "assistant"])
    assert (await client.complete("greet", "name", "a")).values == ["Ada", "Alan"]
    assert (await client.complete(template.uri_template, "id", "4")).values == ["41"]
    assert (await client.complete(template.uri_template, "sort", "o")).values == ["old"]


async def test_ten_megabytes_of_chinese(connect):
    text = "汉字\n" * 1_500_000
    assert (await (await connect()).call_tool("echo", {"text": text})).text == text


async def test_progress_restarts_the_timeout_and_silence_ends_the_call(connect):
    client, reports = await connect(), []
    result = await client.call_tool(
        "wait", {"seconds": 1.2, "steps": 12}, timeout=0.6, on_progress=lambda *r: reports.append(r)
    )
    assert (result.text, reports) == ("waited", [(step, 12, f"step {step}") for step in range(12)])
    with pytest.raises(RequestTimeout, match=r"0\.2 s \(timeout\)") as raised:
        await client.call_tool("wait", {"seconds": 60}, timeout=0.2)
    assert raised.value.maybe_executed
    await eventually(client, "wait ended", 2)


async def test_cancelling_one_call_spares_the_others(connect):
    client = await connect()
    doomed, spared = (asyncio.create_task(client.call_tool("wait", {"seconds": s})) for s in (60, 0.3))
    await eventually(client, "wait started", 2)
    doomed.cancel()
    assert (await spared).text == "waited"
    await eventually(client, "wait ended", 2)
    assert doomed.cancelled()


async def test_logs_by_level(connect):
    logs = []
    client = await connect(on_log=logs.append)
    await client.call_tool("chatter")
    await client.set_log_level("warning")
    await client.call_tool("chatter")
    await until(lambda: len(logs) == 3)
    loud = ("error", {"loud": True}, "db")
    assert [(log.level, log.data, log.logger) for log in logs] == [("debug", "quiet", None), loud, loud]


async def test_questions(connect, way):
    client, said = await connect(**ANSWERS), "True none Hi file:///a"
    for tool in ("ask", "ask_plain", "ask_again"):
        assert (await client.call_tool(tool)).text == said
    assert (await client.get_prompt("asking_prompt")).text == (await client.read_resource("memo://asking")).text == said
    for name in ("ask", "ask_plain", "asking_prompt", "asking_resource"):
        assert await counted(client, name) == 1
    assert await counted(client, "ask_again") == (3 if way[1] == STATELESS else 1)
    await client.set_roots(["file:///b"])
    assert (await client.call_tool("ask")).text.endswith("file:///b")


async def test_declining_urls_and_slow_people(connect):
    async def on_elicit(request):
        await asyncio.sleep(0.7 if request.url else 0)
        return request.url == "https://example.com/pay" or ElicitResult("cancel")

    client = await connect(on_elicit=on_elicit)
    assert (await client.call_tool("ask")).text == "declined"
    assert (await client.call_tool("confirm", {"url": "https://example.com/pay"}, timeout=0.5)).text == "true"


async def test_a_client_without_the_capability_is_told_at_once(connect):
    with pytest.raises(RpcError, match="elicitation") as raised:
        await (await connect()).call_tool("ask_plain")
    assert raised.value.data == {"requiredCapabilities": {"elicitation": {}}}


async def test_notifications(connect):
    tools, changed, updated = [], set(), []
    client = await connect(
        on_tools_changed=tools.append,
        on_prompts_changed=lambda: changed.add("prompts"),
        on_resources_changed=lambda: changed.add("resources"),
        on_resource_updated=updated.append,
    )
    await client.call_tool("grow", {"name": "fresh"})
    await until(lambda: tools and len(changed) == 2)
    assert tools[-1][-1].name == "fresh"
    await asyncio.gather(client.subscribe("memo://a"), client.subscribe("memo://b"))
    await client.call_tool("touch", {"uri": "memo://a"})
    await until(lambda: updated)
    await client.unsubscribe("memo://a")
    for uri in ("memo://other", "memo://a", "memo://b"):
        await client.call_tool("touch", {"uri": uri})
    await until(lambda: "memo://b" in updated)
    assert updated == ["memo://a", "memo://b"]


async def test_a_task_is_an_ordinary_call_to_its_caller(connect):
    client, reports = await connect(on_elicit=lambda request: True), []
    result = await client.call_tool("job", {"seconds": 0.2, "ask": True}, on_progress=lambda *r: reports.append(r))
    assert (result.text, reports) == ("job True", [(1, 2, "half")])
    waiting = asyncio.create_task(client.call_tool("job", {"seconds": 60}))
    await eventually(client, "job started", 2)
    await asyncio.sleep(0.05)
    waiting.cancel()
    await eventually(client, "job ended", 2)
