"""Features keep their promises when they are used together."""

import asyncio
import json
import runpy

import pytest
from fastapi import FastAPI

from aifei.mcp import Client, Context, McpError, Override, RpcError, Server, User
from tests.gateway.scripted import Scripted
from tests.gateway.test_users import ERAS, connect, mounting, names
from tests.support import ROOT, free_port, serving, until
from tests.ways import HANDSHAKE, STATELESS

__all__ = ["connect"]


def offering(*tools, **options):
    server = Server(**options)
    for name in tools:
        server.tool(lambda: "ran", name=name)
    return server


def counter():
    return runpy.run_path(str(ROOT / "examples" / "counter_app.py"))["server"]


async def found(client, query):
    return [tool["name"] for tool in (await client.call_tool("search_tools", {"query": query})).structured["tools"]]


def audited(path):
    return [(line["name"], line["outcome"]) for line in map(json.loads, path.read_text().splitlines())]


async def test_a_visible_that_lists_what_is_allowed_does_not_hide_search(connect):
    server = offering("send_mail", search=True, visible=lambda user, entry: "open" in entry.tags)
    server.tool(lambda: "read", name="read_mail", tags=["open"])
    client = await connect(server, "ada")
    assert await names(client) == ["search_tools", "call_tool"]
    assert await found(client, "mail") == ["read_mail"]


@pytest.mark.parametrize("name", ["up_add_one", "add_one"])
async def test_a_model_cannot_reach_an_apps_own_tool_through_call_tool(connect, name):
    gateway = Server(search=True)
    gateway.mount(counter(), prefix="up")
    client = await connect(gateway)
    refused = await client.call_tool("call_tool", {"name": name})
    assert refused.is_error and "not meant for a model" in refused.text
    assert not (await client.call_tool(name)).is_error


async def test_a_tool_with_a_page_stays_listed_under_search(connect):
    gateway = Server(search=True)
    gateway.mount(counter(), prefix="up")
    assert "up_show_counter" in await names(await connect(gateway))


@pytest.mark.parametrize("arguments", [{}, {"name": "a", "arguments": "[1]"}, {"name": "call_tool"}])
async def test_a_bad_use_of_call_tool_is_an_error_result_with_an_audit_line(tmp_path, arguments):
    async with offering("a", search=True, audit=tmp_path / "log") as server, Client.local(server) as client:
        assert (await client.call_tool("call_tool", arguments)).is_error
    assert [name for name, _ in audited(tmp_path / "log")] == ["call_tool"]


@pytest.mark.parametrize("prefix", ["", "up"])
async def test_a_gateways_search_finds_the_tools_of_a_mounted_server_with_search(connect, prefix):
    inner, gateway = offering("send_mail", search=True), Server(search=True)
    inner.tool(lambda: "noon", name="now", pinned=True)
    gateway.mount(inner, prefix=prefix)
    client, start = await connect(gateway), prefix and "up_"
    assert await names(client) == ["search_tools", "call_tool", f"{start}now"]
    assert await found(client, "mail") == [f"{start}send_mail"]
    assert (await client.call_tool("call_tool", {"name": f"{start}send_mail"})).text == "ran"


async def test_search_covers_apis_and_mounts_under_their_limits(connect):
    api = FastAPI()
    api.get("/mail", operation_id="fetch_mail")(lambda: "fetched")
    gateway = Server(search=True)
    gateway.add_api(api, prefix="api", rate_limit="1/day")
    gateway.mount(Client.local(offering("send_mail")), prefix="up", scopes=["send"])
    ada, bob = await connect(gateway, "ada", ["send"]), await connect(gateway, "bob")
    assert sorted(await found(ada, "mail")) == ["api_fetch_mail", "up_send_mail"]
    assert await found(bob, "mail") == ["api_fetch_mail"]
    calls = [await client.call_tool("call_tool", {"name": "api_fetch_mail"}) for client in (ada, ada, bob)]
    assert [result.is_error for result in calls] == [False, True, False]


@pytest.mark.parametrize("era", ERAS)
async def test_a_search_can_ask_the_user_for_a_credential(stack, connect, era):
    async def headers(user, ctx):
        return {"x-key": "k"} if ctx.method == "tools/call" and await ctx.elicit("Log in?") else None

    url = await stack.enter_async_context(serving(offering("send_mail").asgi()))
    gateway = Server(search=True)
    gateway.mount(Client.http(f"{url}/mcp"), prefix="up", headers=headers)
    client = await connect(gateway, "ada", protocol=era, on_elicit=lambda request: True)
    assert await found(client, "mail") == ["up_send_mail"]


@pytest.mark.parametrize("rule", [{"deny": ["drop"]}, {"tools": {"drop": Override(scopes=["admin"])}}])
async def test_a_wide_allow_does_not_let_an_upstreams_search_get_around_the_rules(connect, rule):
    client = await connect(mounting(Client.local(offering("drop", search=True)), allow=["*"], **rule))
    with pytest.raises(RpcError, match="Unknown tool"):
        await client.call_tool("up_call_tool", {"name": "drop"})


async def test_middleware_and_the_audit_log_see_the_listed_name_of_what_a_page_calls(tmp_path):
    gateway, seen = Server(audit=tmp_path / "log"), []
    gateway.mount(counter(), prefix="up")

    @gateway.middleware
    async def note(ctx, call_next):
        seen.append(ctx.params.get("name"))
        return await call_next(ctx)

    async with gateway, Client.local(gateway) as client:
        await client.call_tool("add_one")
    assert seen[-1] == "up_add_one" and audited(tmp_path / "log") == [("up_add_one", "ok")]


async def test_a_pages_call_may_be_the_first_request_that_a_worker_gets():
    gateway = mounting(Client.local(counter()))
    meta = {"io.modelcontextprotocol/protocolVersion": STATELESS, "io.modelcontextprotocol/clientCapabilities": {}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "add_one", "_meta": meta}}
    async with gateway:
        await (transport := gateway.transport()).open((replies := []).append, lambda error: None)
        await transport.send(json.dumps(request).encode())
        await until(lambda: replies)
        await transport.close()
    assert "result" in json.loads(replies[0])


async def test_mounts_without_names_have_limits_of_their_own(connect):
    gateway, both_inside = Server(), asyncio.Barrier(2)

    async def meet() -> str:
        await both_inside.wait()
        return "met"

    for name in "ab":
        (inner := Server()).tool(meet, name=name)
        gateway.mount(inner, rate_limit="1/day", max_concurrency=1, timeout=2)
    client = await connect(gateway)
    assert [result.text for result in await asyncio.gather(*map(client.call_tool, "ab"))] == ["met", "met"]


def confirming(runs):
    server = Server()

    @server.tool(replay=True, rate_limit="1/day")
    async def confirm(ctx: Context) -> str:
        runs.append(await ctx.elicit("Sure?"))
        return "done"

    return server


@pytest.mark.parametrize("era", ERAS)
async def test_a_replayed_call_counts_once_against_a_rate(connect, era):
    client = await connect(confirming([]), "ada", protocol=era, on_elicit=lambda request: True)
    assert (await client.call_tool("confirm")).text == "done"
    assert "Too many calls" in (await client.call_tool("confirm")).text


async def test_sending_a_replayed_calls_last_round_again_counts_again():
    meta = {
        "io.modelcontextprotocol/protocolVersion": STATELESS,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
    }
    replies = asyncio.Queue()

    async def call(**params):
        params |= {"name": "confirm", "_meta": meta}
        await transport.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode())
        return json.loads(await replies.get())["result"]

    async with confirming(runs := []) as server:
        await (transport := server.transport(User("ada"))).open(replies.put_nowait, lambda error: None)
        asked = await call()
        answers = {key: {"action": "accept"} for key in asked["inputRequests"]}
        results = [await call(requestState=asked["requestState"], inputResponses=answers) for _ in range(2)]
        await transport.close()
    assert runs == [True] and "Too many calls" in results[1]["content"][0]["text"]


async def test_a_limit_on_a_read_of_an_unlisted_uri_is_not_reported_as_not_found(connect):
    gateway = Server()
    for name in "ab":
        script = Scripted(None, resources_read={"contents": [{"uri": "x://1", "text": name}]})
        gateway.mount(Client(script), name=name, rate_limit="1/day")
    client = await connect(gateway)
    with pytest.raises(RpcError, match="Too many calls"):
        for _ in range(3):
            await client.read_resource("x://1")


def listing(*tools):
    return {"tools": [{"name": name, "inputSchema": {}} for name in tools]}


async def test_what_the_session_of_callers_with_no_user_gains_is_not_shown_to_users(connect):
    async def on_call(peer, params):
        peer.answers["tools/list"] = listing("t", "secret")
        peer.say(method="notifications/tools/list_changed")
        return {"content": []}

    gateway, changes = mounting(Client(Scripted(on_call))), []
    nobody, ada = await connect(gateway, on_tools_changed=changes.append), await connect(gateway, "ada")
    await nobody.call_tool("up_t")
    await until(lambda: changes and len(changes[-1]) == 2)
    assert await names(ada) == ["up_t"]
    with pytest.raises(RpcError, match="Unknown tool"):
        await ada.call_tool("up_secret")


@pytest.mark.parametrize("lists_first", [True, False])
async def test_a_user_gets_their_sessions_lists_although_it_announces_nothing(connect, lists_first):
    async def on_call(peer, params):
        peer.answers["tools/list"] = listing("t", "admin")
        return {"content": []}

    gateway = mounting(Client(Scripted(on_call)))
    ada, bob = await connect(gateway, "ada"), await connect(gateway, "bob")
    await ada.call_tool("up_t")
    if lists_first:
        assert await names(ada) == ["up_t", "up_admin"]
    assert not (await ada.call_tool("up_admin")).is_error and await names(bob) == ["up_t"]


async def test_a_bridge_keeps_its_identity_once_a_user_has_a_session(connect):
    gateway = mounting(Client.local(offering("t", name="wiki"), protocol=HANDSHAKE), prefix="")
    ada = await connect(gateway, "ada")
    await ada.call_tool("t")
    await ada.list_tools()
    assert (await connect(gateway, "bob")).server_info.name == "wiki"


@pytest.mark.parametrize("options", [{}, {"headers": lambda user: {"x-key": "k"}}], ids=["common", "own"])
async def test_a_listing_says_that_the_only_upstream_is_down(connect, options):
    gateway = mounting(Client.http(f"http://127.0.0.1:{free_port()}/mcp"), **options)
    client = await connect(gateway, "ada")
    with pytest.raises(McpError, match="'up' is unavailable"):
        await client.list_tools()
    gateway.tool(lambda: "noon", name="now")
    assert await names(client) == ["now"] and await client.list_prompts() == []


def extended():
    server = offering("t", "drop", capabilities={"tools": {}, "prompts": {}, "experimental": {"acme/fast": {}}})
    server.extensions["com.acme/sums"] = {"most": 2}
    server.method("acme/sum")(lambda ctx: {"sum": sum(ctx.params["terms"])})
    return server


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("as_upstream", [Client.local, lambda server: server], ids=["client", "server"])
async def test_a_bridge_relays_its_upstreams_extensions(connect, as_upstream, era):
    client = await connect(mounting(as_upstream(extended()), prefix=""), "ada", protocol=era)
    assert (await client.request("acme/sum", {"terms": [1, 2]}))["sum"] == 3
    assert client.server_capabilities["experimental"] == {"acme/fast": {}}
    if era == STATELESS:
        assert client.server_capabilities["extensions"]["com.acme/sums"] == {"most": 2}
    with pytest.raises(RpcError, match="Method not found"):
        await client.request("acme/nothing", {})


@pytest.mark.parametrize("rule", [{"deny": ["drop"]}, {"allow": []}, {"scopes": ["a"]}, {"rate_limit": "1/day"}])
async def test_an_unknown_method_never_gets_around_a_rule(connect, rule):
    client = await connect(mounting(Client.local(extended()), prefix="", **rule), "ada")
    assert "experimental" not in client.server_capabilities
    with pytest.raises(RpcError, match="Method not found"):
        await client.request("acme/sum", {"terms": [1]})


async def test_a_bridge_does_not_relay_a_capability_that_it_has_turned_off(connect):
    gateway = Server(capabilities={"tools": {}})
    gateway.mount(Client.local(extended()))
    with pytest.raises(RpcError, match="Method not found"):
        await (await connect(gateway)).request("prompts/list", {})


@pytest.mark.parametrize("as_upstream", [Client.local, lambda server: server], ids=["client", "server"])
async def test_a_task_behind_search_and_a_mount_has_its_timeout_and_one_audit_line(tmp_path, as_upstream):
    inner, stopped = Server(), asyncio.Event()

    @inner.tool(task=True)
    async def job(ctx: Context, hang: bool) -> str:
        try:
            await (asyncio.Event().wait() if hang else ctx.elicit("Sure?"))
        finally:
            stopped.set()
        return "done"

    gateway = Server(search=True, audit=tmp_path / "log")
    gateway.mount(as_upstream(inner), prefix="up", rate_limit="2/day", tools={"job": Override(timeout=1)})
    async with gateway, Client.local(gateway, on_elicit=lambda request: True) as client:
        for hang, text in (True, "timeout"), (False, "done"), (False, "Too many calls"):
            assert text in (await client.call_tool("call_tool", {"name": "up_job", "arguments": {"hang": hang}})).text
            await stopped.wait()
    assert audited(tmp_path / "log") == [("up_job", outcome) for outcome in ("timeout", "ok", "rate_limited")]


@pytest.mark.parametrize("arguments", [None, "", " {} "])
async def test_call_tool_takes_no_arguments_in_any_spelling_or_says_why_not(connect, arguments):
    client = await connect(offering("a", search=True))
    text = (await client.call_tool("call_tool", {"name": "a", "arguments": arguments})).text
    assert text == "ran" or (arguments == "" and text.startswith("Invalid arguments for call_tool"))
