"""Whatever a client sees directly, it sees through a gateway."""

import asyncio
import json
import re

import pytest

from aifei.mcp import (
    SUPPORTED_VERSIONS,
    Client,
    Context,
    Icon,
    Implementation,
    Limits,
    RpcError,
    SampleResult,
    Server,
    TextContent,
    ToolResult,
)
from tests.gateway.frames import Recorder, problems
from tests.gateway.scripted import Scripted
from tests.server import sample
from tests.support import node_peer, until
from tests.ways import HANDSHAKE, STATELESS

PAGE = {"mode": "url", "elicitationId": "e1", "url": "https://example.com/connect", "message": "Log in"}
NEEDS_VISIT = {"error": {"code": -32042, "message": "More is needed.", "data": {"elicitations": [PAGE]}}}


def build_upstream(skills):
    server = sample.build(cache_ttl=60)
    server.add_skills(skills)

    @server.tool
    async def tenant(ctx: Context):
        return ToolResult([TextContent(ctx.meta["example.com/tenant"])], meta={"example.com/cost": 3})

    @server.tool
    async def exact() -> dict:
        return {"big": 2**70}

    @server.tool
    async def folders(ctx: Context) -> str:
        return " ".join(root.uri for root in await ctx.roots())

    @server.tool
    async def poem(ctx: Context) -> str:
        return (await ctx.sample("Hello", system_prompt="Rhyme.")).text

    @server.resource("memo://kept", cache_ttl=30, cache_scope="public")
    def kept():
        return "kept"

    return server


def scenarios(version):
    def call(name, meta=None, **arguments):
        return "tools/call", {"name": name, "arguments": arguments} | ({"_meta": meta} if meta else {})

    template = {"type": "ref/resource", "uri": "db://users/{id}/posts{?sort}"}
    yield from [(f"{kind}/list", {}) for kind in ("tools", "prompts", "resources", "resources/templates")]
    yield from [call("echo", text="é\U0001f600"), call("add", a=1), call("add", a="x"), call("weather", city="Oslo")]
    yield from [call("media"), call("exact"), call("chatter"), call("nothing"), call("folders"), call("poem")]
    yield from [call("fail", how=how) for how in ("tool", "rpc", "crash")]
    yield call("tenant", {"example.com/tenant": "acme"})
    for uri in ("memo://notes", "memo://kept", "bin://logo", "db://users/7/posts?sort=old", "memo://missing"):
        yield "resources/read", {"uri": uri}
    yield from [("prompts/get", {"name": name, "arguments": {"name": "Ada"}}) for name in ("greet", "nothing")]
    yield (
        "completion/complete",
        {"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {"name": "name", "value": "A"}},
    )
    yield "completion/complete", {"ref": template, "argument": {"name": "id", "value": "1"}}
    if version >= "2025-06-18":
        yield from [
            call("ask"),
            ("prompts/get", {"name": "asking_prompt"}),
            ("resources/read", {"uri": "memo://asking"}),
        ]
    if version >= HANDSHAKE:
        yield call("confirm", url="https://example.com/")
    if version >= STATELESS:
        yield from [("skills/list", {}), ("skills/get", {"uri": "skill://tidy/SKILL.md"})]
        yield from [("resources/directory/read", {"uri": "skill://tidy"})]


async def observe(transports, version, lowest, broadcasts):
    """All that a client of this revision sees in the scenarios that the `lowest` revision on the way can carry."""
    seen, updates, changes = [], [], []

    def answering(answer):
        return lambda request: seen.append(request) or answer

    client = Client(
        transports,
        protocol=version,
        roots=["file:///work"],
        on_elicit=answering({"sure": True}),
        on_sample=answering(SampleResult("assistant", [TextContent("a")], "m")),
        on_log=seen.append,
        on_progress=lambda *report: seen.append(report),
        on_resource_updated=updates.append,
        on_tools_changed=lambda: changes.append(1),
    )
    async with client:
        seen += [client.server_info, client.instructions]
        for method, params in scenarios(lowest):
            try:
                result = await client.request(method, params)
            except RpcError as error:
                result = error.body()
            without_id = re.sub(r" \(call id \w+\)", "", json.dumps(result))  # Each call has its own.
            seen.append((method, params, json.loads(without_id)))
        if lowest >= "2025-06-18":  # For a stateless client this is a task.
            seen.append((await client.call_tool("job", {"seconds": 0, "ask": True})).text)
        await client.subscribe("memo://notes")
        await client.call_tool("touch", {"uri": "memo://notes"})
        await until(lambda: updates)
        changes.clear()
        await client.call_tool("grow", {"name": "fresh"})
        await until(lambda: changes)
        seen += [updates, (await client.call_tool("fresh")).text]
        if broadcasts:  # The stateless era has no log messages outside a call.
            await client.call_tool("announce", {"level": "info", "text": "to all"})
            await until(lambda: getattr(seen[-1], "data", None) == "to all")
    return seen


@pytest.fixture
def skills(tmp_path):
    (tmp_path / "tidy").mkdir()
    (tmp_path / "tidy" / "SKILL.md").write_text("---\nname: tidy\ndescription: Tidy up.\n---\nDo it.\n")
    return tmp_path


PAIRS = [(caller, upstream) for caller in SUPPORTED_VERSIONS for upstream in (*SUPPORTED_VERSIONS, "in process")]


@pytest.mark.parametrize(("caller", "upstream"), PAIRS)
async def test_the_same_scenarios_give_the_same_direct_and_through_a_gateway(skills, caller, upstream):
    lowest, broadcasts = min(caller, upstream), STATELESS not in (caller, upstream)
    gateway, behind = Server(), build_upstream(skills)
    front, back = Recorder(gateway), Recorder(behind)
    gateway.mount(behind if upstream == "in process" else Client(back, protocol=upstream))
    async with gateway, behind, build_upstream(skills) as alone:
        direct = await observe(Recorder(alone), caller, lowest, broadcasts)
        relayed = await observe(front, caller, lowest, broadcasts)
    assert front.problems(caller) == back.problems(upstream) == []
    assert len(direct) == len(relayed)
    if lowest == caller:  # An older upstream cannot say all that a direct connection does.
        for one, other in zip(direct, relayed, strict=True):
            assert other == one


def test_the_check_of_frames_finds_a_bad_one():
    question = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "sampling/createMessage",
        "params": {"messages": [], "maxTokens": 1},
    }
    answer = {"jsonrpc": "2.0", "id": 1, "result": {"role": "assistant", "model": "m", "content": []}}
    frames = [("server", question), ("client", answer)]
    assert problems(frames, "2025-06-18") != [] == problems(frames, HANDSHAKE)


async def through(stack, script, caller=None, **options):
    gateway = Server()
    gateway.mount(Client(script))
    await stack.enter_async_context(gateway)
    recorder = Recorder(gateway)
    return await stack.enter_async_context(Client(recorder, protocol=caller, **options)), recorder


def replying(result):
    async def on_call(peer, params):
        return result

    return on_call


def asking(method, params, answers):
    async def on_call(peer, _):
        answers.append(await peer.ask(method, params))
        return {"content": []}

    return on_call


@pytest.mark.parametrize("caller", SUPPORTED_VERSIONS)
async def test_a_sloppy_result_is_mended(stack, caller):
    blocks = [{"type": "text", "text": "a", "annotations": None}, {"type": "video", "url": "x"}, {"type": "text"}]
    for given in (
        {"content": blocks, "isError": None, "_meta": None},
        {"content": None, "structuredContent": {"a": 1}},
    ):
        client, recorder = await through(stack, Scripted(replying(given)), caller)
        assert (await client.call_tool("t")).text.startswith(("a\n", '{"a"'))
        assert recorder.problems(caller) == []


async def test_a_failure_keeps_all_its_content_and_a_read_all_its_parts(stack):
    failure = {"content": [{"type": "image", "data": "AA==", "mimeType": "image/png"}], "isError": True}
    parts = [
        {"uri": "a://1", "text": "one", "mimeType": "text/x"},
        {"uri": "a://1#2", "blob": "AA=="},
        {"uri": "a://3"},
    ]
    odd_listing = {"content": [], "isError": True}  # Some servers answer a listing as if it were a call.
    script = Scripted(replying(failure), resources_read={"contents": parts}, resources_list=odd_listing)
    client, _ = await through(stack, script, HANDSHAKE)
    assert await client.request("tools/call", {"name": "t"}) == failure and await client.list_resources() == []
    read = await client.request("resources/read", {"uri": "a://1"})
    assert read["contents"] == [*parts[:2], {"uri": "a://3", "text": ""}]


async def test_members_that_we_do_not_know_pass_in_results(stack):
    given = {"content": [{"type": "text", "text": "a", "vendor": 1}], "toolResult": [2]}
    client, _ = await through(stack, Scripted(replying(given)), HANDSHAKE)
    assert await client.request("tools/call", {"name": "t"}) == given


async def test_the_callers_own_envelope_does_not_reach_an_older_upstream(stack):
    client, _ = await through(stack, script := Scripted(replying({"content": []})))
    await client.request("tools/call", {"name": "t", "_meta": {"traceparent": "00-ab", "example.com/a": None}})
    meta = script.peers[0].heard[-1]["params"]["_meta"]
    assert meta.keys() == {"traceparent", "example.com/a", "progressToken"}


@pytest.mark.parametrize("caller", SUPPORTED_VERSIONS[1:])
@pytest.mark.parametrize("upstream", ["2025-06-18", HANDSHAKE])
async def test_a_sampled_answer_fits_both_revisions(stack, caller, upstream):
    text, answers = {"type": "text", "text": "hi"}, []
    params = {
        "maxTokens": 5,
        "messages": [{"role": "user", "content": [text, text] if upstream == HANDSHAKE else text}],
    }
    two = SampleResult("assistant", [TextContent("a"), TextContent("b")], "m")
    script = Scripted(asking("sampling/createMessage", params, answers), upstream)
    client, recorder = await through(stack, script, caller, on_sample=lambda request: two)
    await client.call_tool("t")
    question = {"jsonrpc": "2.0", "id": "q0", "method": "sampling/createMessage", "params": params}
    assert recorder.problems(caller) == problems([("server", question), ("client", answers[0])], upstream) == []
    assert "b" in json.dumps(answers[0]["result"]["content"])


async def test_a_form_fits_an_older_caller(stack):
    fields = {"c": {"type": "string", "oneOf": [{"const": "r", "title": "Red"}], "default": "r"}}
    params = {"mode": "form", "message": "?", "requestedSchema": {"type": "object", "properties": fields}}
    params["_meta"] = {"a/why": 1}
    script = Scripted(asking("elicitation/create", params, answers := []))
    client, recorder = await through(stack, script, "2025-06-18", on_elicit=lambda request: {"c": "r"})
    await client.call_tool("t")
    [asked] = [frame["params"] for frame in recorder.sent("server") if frame.get("method") == "elicitation/create"]
    assert asked["requestedSchema"]["properties"] == {"c": {"type": "string", "enum": ["r"], "enumNames": ["Red"]}}
    assert ("mode" in asked, asked["_meta"]["a/why"], answers[0]["result"]["content"]) == (False, 1, {"c": "r"})


@pytest.mark.parametrize("caller", [STATELESS, HANDSHAKE])
async def test_a_call_that_needs_a_visit_goes_on_after_it(stack, caller):
    visited = []

    async def on_call(peer, params):
        return {"content": [{"type": "text", "text": "in"}]} if visited else NEEDS_VISIT

    client, recorder = await through(
        stack, Scripted(on_call), caller, on_elicit=lambda q: visited.append(q.url) or True
    )
    assert ((await client.call_tool("t")).text, visited) == ("in", [PAGE["url"]])
    assert recorder.problems(caller) == []


@pytest.mark.parametrize("caller", [STATELESS, "2025-06-18"])
async def test_a_caller_that_cannot_be_asked_to_visit_is_told_the_url(stack, caller):
    client, recorder = await through(stack, Scripted(replying(NEEDS_VISIT)), caller)
    try:
        told = (await client.call_tool("t")).text
    except RpcError as error:
        told = error.message
    assert PAGE["url"] in told and recorder.problems(caller) == []


async def test_the_end_of_a_visit_is_passed_on_under_its_id(stack):
    script = Scripted(asking("elicitation/create", PAGE, []))
    client, recorder = await through(stack, script, HANDSHAKE, on_elicit=lambda request: True)
    await client.call_tool("t")
    script.peers[0].say(method="notifications/elicitation/complete", params={"elicitationId": "e1"})
    await until(
        lambda: [frame.get("params", {}).get("elicitationId") for frame in recorder.sent("server")].count("e1") == 2
    )


async def test_an_update_of_a_part_reaches_the_subscriber_of_the_whole(stack):
    listed = {"resources": [{"uri": "dir://a", "name": "a"}]}
    script, updates = Scripted(None, resources_list=listed, resources_subscribe={}), []
    client, _ = await through(stack, script, HANDSHAKE, on_resource_updated=updates.append)
    await client.subscribe("dir://a")
    for uri in ("dir://ab", "dir://a/b"):
        script.peers[0].say(method="notifications/resources/updated", params={"uri": uri})
    await until(lambda: updates)
    assert updates == ["dir://a/b"]


async def test_the_log_level_is_asked_for_upstream(stack):
    script = Scripted(replying({"content": []}), logging_setLevel={})
    client, _ = await through(stack, script, HANDSHAKE)
    await client.set_log_level("notice")
    await client.call_tool("t")
    assert [it["params"]["level"] for it in script.peers[0].heard if it["method"] == "logging/setLevel"] == ["notice"]


async def test_an_upstream_that_keeps_roots_gets_the_callers_and_their_changes(stack):
    async def on_call(peer, params):
        if any(frame.get("method") == "notifications/roots/list_changed" for frame in peer.heard) or not kept:
            peer.heard.clear()
            kept[:] = [root["uri"] for root in (await peer.ask("roots/list", {}))["result"]["roots"]]
        return {"content": [{"type": "text", "text": " ".join(kept)}]}

    kept = []
    client, _ = await through(stack, Scripted(on_call), HANDSHAKE, roots=["file:///a"])
    assert (await client.call_tool("t")).text == "file:///a"
    await client.set_roots(["file:///b"])
    assert (await client.call_tool("t")).text == "file:///b"


async def test_upstreams_say_who_they_are():
    info = Implementation("wiki", "2.0", title="Wiki", icons=[Icon("https://example.com/w.png")])
    bridge, gateway = Server("bridge"), Server("gateway")
    bridge.mount(Client.local(Server(info, instructions="Search first.")))
    gateway.mount(Client.local(Server(info, instructions="Search first.")), prefix="wiki")
    gateway.mount(Server(instructions="For operators."), prefix="ops", scopes=["ops"])
    async with bridge, gateway, Client.local(bridge) as one, Client.local(gateway) as other:
        assert one.server_info == Implementation("bridge", "2.0", title="Wiki", icons=info.icons)
        assert other.server_info == Implementation("gateway", "0.0.0")
        assert "wiki_" in other.instructions and other.instructions.endswith("\nSearch first.")


@pytest.mark.isolated
async def test_server_filesystem_opens_the_callers_roots(tmp_path):
    for name in ("given", "root"):
        (tmp_path / name).mkdir()
    gateway = Server()
    gateway.mount(Client.stdio(*node_peer("server-filesystem"), tmp_path / "given"), prefix="fs")
    async with gateway, Client.local(gateway, roots=[tmp_path / "root"], protocol=HANDSHAKE) as client:
        async with asyncio.timeout(20):  # That server takes in its roots in the background.
            while str(tmp_path / "root") not in (await client.call_tool("fs_list_allowed_directories")).text:
                await asyncio.sleep(0.02)


@pytest.mark.isolated
async def test_two_of_server_everything_keep_their_links_apart():
    gateway = Server(limits=Limits(mount_wait=30))
    for prefix in "ab":
        gateway.mount(Client.stdio(*node_peer("server-everything")), prefix=prefix)
    async with gateway, Client.local(gateway) as client:
        uris = [resource.uri for resource in await client.list_resources()]
        assert len(set(uris)) == len(uris) == 2 * sum("~b/" in uri for uri in uris) > 0
        for prefix in "ab":
            link = (await client.call_tool(f"{prefix}_get-resource-links", {"count": 1})).content[-1].uri
            assert ("~b/" in link) == (prefix == "b")  # The first mount's own resources keep their URIs.
            assert (await client.read_resource(link)).contents[0].uri == link


@pytest.mark.parametrize("caller", [STATELESS, HANDSHAKE])
async def test_the_meta_of_progress_and_logs_passes(stack, caller):
    async def on_call(peer, params):
        report = {"progressToken": params["_meta"]["progressToken"], "progress": 1, "_meta": {"a/step": 1}}
        peer.say(method="notifications/progress", params=report)
        peer.say(method="notifications/message", params={"level": "info", "data": "x", "_meta": {"a/step": 2}})
        return {"content": []}

    client, recorder = await through(stack, Scripted(on_call), caller, on_log=lambda log: None)
    await client.call_tool("t")
    sent = {frame["method"]: frame.get("params") for frame in recorder.sent("server") if "method" in frame}
    assert [sent[f"notifications/{name}"]["_meta"]["a/step"] for name in ("progress", "message")] == [1, 2]
    assert recorder.problems(caller) == []


@pytest.mark.parametrize("caller", [STATELESS, HANDSHAKE])
async def test_fields_and_hints_that_we_do_not_know_pass_in_listings(stack, caller):
    tool = {"name": "t", "inputSchema": {"type": "object"}, "securitySchemes": [{"type": "noauth"}]}
    tool["annotations"] = {"readOnlyHint": True, "costHint": 3}
    resource = {"uri": "a://1", "name": "a", "etag": "7"}
    listed = {"tools": [tool | {"execution": {"taskSupport": "optional"}}, "broken"]}
    client, _ = await through(
        stack, Scripted(None, tools_list=listed, resources_list={"resources": [resource]}), caller
    )
    assert (await client.request("tools/list", {}))["tools"] == [tool]
    assert (await client.request("resources/list", {}))["resources"] == [resource]
