"""What holds for agents and providers because they go through the app's one server."""

import asyncio
import json
import os

import pytest

from aifei import ConfigError
from aifei.ai import Prompt, register_doer
from aifei.app.registry import route_of
from aifei.app.switching import serve
from aifei.bridge import RemoteTalent
from aifei.mcp import Client, Limits, RpcError, Server, User
from tests.app.test_app import PEER
from tests.gateway import notebook
from tests.gateway.test_users import ERAS
from tests.guarantees.world import model
from tests.support import ROOT, until


@pytest.fixture
def team(load):
    def make(entry=None, **server):
        register_doer("route", model)
        entry = {"command": [*notebook.COMMAND, os.devnull], "cwd": str(ROOT)} | (entry or {})
        models = {"m": {"model": "m", "apiUrl": "http://127.0.0.1/v1", "doer": "route"}}
        mcp = {"servers": {"up": entry}, "server": {"expose": ["clerk"]} | server}
        return load(json.dumps({"ai": {"models": models, "agents": {"clerk": {"tools": ["up"]}}, "mcp": mcp}}))

    return make


async def through_clerk(client, tool, **arguments):
    return (await client.call_tool("clerk", {"prompt": json.dumps({"name": tool, "arguments": arguments})})).text


@pytest.mark.parametrize("era", ERAS)
async def test_a_question_of_an_exposed_agents_tool_goes_to_its_caller(team, era):
    async def ask(app, name):
        async with Client.local(app.server, user=name, protocol=era, on_elicit=lambda _: {"name": name}) as client:
            return await through_clerk(client, "ask", question="Who?")

    async with team(maxConcurrency=1) as app:  # The agent's own call must not take the one permit.
        assert await asyncio.gather(ask(app, "ada"), ask(app, "bob")) == ["ada", "bob"]


async def test_an_entry_that_is_not_exposed_stays_out_of_clients_reach(team):
    async with team() as app, Client.local(app.server, user="ada") as ada:
        assert await through_clerk(ada, "add", text="one") == "one"
        assert (await app.provider().call_tool("add", {"text": "two"}, attrs={"user": "ada"})).text == "one two"
        assert [tool.name for tool in await ada.list_tools()] == ["clerk"] and await ada.list_resources() == []
        for use in ada.call_tool("up_add", {"text": "x"}), ada.read_resource("note://news"):
            with pytest.raises(Exception, match=r"Unknown tool|not found"):
                await use


@pytest.mark.parametrize("expose", [["clerk"], ["clerk", "up"]])
async def test_an_exposed_agents_kept_answer_needs_the_right_to_the_tools_that_it_used(team, expose):
    async with team({"scopes": ["notes"]}, keepResults=1000, expose=expose) as app:
        async with Client.local(app.server, user=User("ada", ["notes"])) as ada:
            prompt = json.dumps({"name": "add", "arguments": {"text": "x" * 2000 + "\nsecret\n" + "x" * 2000}})
            reading = {"id": (await ada.call_tool("clerk", {"prompt": prompt})).meta["aifei/result"], "find": "secret"}
            assert "secret" in (await ada.call_tool("read_result", reading)).text
        async with Client.local(app.server, user=User("ada")) as ada:
            refused = await ada.call_tool("read_result", reading)
    assert refused.is_error and "add, which you may no longer use" in refused.text


async def test_an_exposed_agent_finishes_its_turn_while_the_server_closes(team):
    asked, answer = asyncio.Event(), asyncio.Event()

    async def on_elicit(request):
        asked.set()
        await answer.wait()
        return {"name": "Ada"}

    async with team() as app, Client.local(app.server, protocol="2025-11-25", on_elicit=on_elicit) as client:
        call = asyncio.create_task(through_clerk(client, "ask", question="Who?"))
        await asked.wait()
        closing = asyncio.create_task(app.server.close())
        await asyncio.sleep(0)
        answer.set()
        assert await call == "Ada"
        await closing


async def test_an_exposed_agent_says_which_server_it_went_without(team):
    async with team({"env": {"KEY": "${user.claims.key}"}}) as app:
        async with Client.local(app.server, user=User("bob")) as bob:
            said = (await bob.call_tool("clerk", {"prompt": "null"})).text
    assert said.startswith("[]") and "went on without up" in said and "'bob' has none" in said


async def test_an_agent_needs_no_token_of_the_server_and_keeps_its_child_over_a_reload(team):
    async with team(auth={"token": "${UNSET}"}) as app:
        await app.provider().call_tool("add", {"text": "one"})
        await app.reload()
        assert (await app.provider().call_tool("add", {"text": "two"})).text == "one two"
        with pytest.raises(ConfigError, match="UNSET"):
            app.server  # noqa: B018


async def test_each_callback_of_the_app_hears_a_report_once(load):
    heard = []
    options = {"on_progress": lambda *report: heard.append(report)}
    async with load(f"mcpServers: {{p: {{command: {PEER}}}}}", client_options=options) as app:
        call = asyncio.create_task(app.provider().call_tool("wait"))
        await until(lambda: heard)
        await app.provider().call_tool("add", {"a": 1, "b": 2})
        call.cancel()
    assert len(heard) == len(set(heard))


def test_a_limit_is_judged_alike_in_python_and_in_a_file(load):
    assert Limits(drain=0, mount_wait=0) and load("ai: {mcp: {server: {limits: {drain: 0, mountWait: 0}}}}").server
    with pytest.raises(ValueError, match="max_calls"):
        Limits(max_calls=-1)
    with pytest.raises(ConfigError, match="maxCalls"):
        load("ai: {mcp: {server: {limits: {maxCalls: -1}}}}")


async def test_the_first_use_of_an_entry_leaves_the_programs_own_mounts(team):
    mine = Server()
    mine.tool(lambda: "mine", name="own")
    async with team() as app, Client.local(app.server) as client:
        app.server.mount(mine)
        await app.provider().call_tool("peek")
        await app.reload()
        assert (await client.call_tool("own")).text == "mine"


async def test_a_server_that_is_first_asked_for_during_a_reload_has_its_guard(team):
    async with team(expose=[], auth={"token": "open"}) as app:
        await app.provider().call_tool("peek")
        gateway = route_of(app).gateway
        offering = gateway.prepare(gateway.served.parts)
        guard = app.server.deployment["authorize"]
        await serve(gateway, offering)
        assert app.server.deployment["authorize"] is guard is not None


def test_a_child_outlasts_the_loops_and_blocks_that_use_it(team):
    async def add(app):
        async with app.provider() as provider:
            return (await provider.call_tool("add", {"text": "x"}, attrs={"user": 7})).text

    with team() as app:
        assert app.server and [asyncio.run(add(app)) for _ in range(2)] == ["x", "x x"]
        assert asyncio.run(app.provider().call_tool("peek", attrs={"user": 8})).text != "x x"
        with pytest.raises(ValueError, match="takes no headers"):
            asyncio.run(app.provider().call_tool("peek", headers={"Authorization": "hers"}))


async def test_the_steps_of_a_talent_are_for_agents_and_not_for_clients_whom_allow_restricts(load):
    entry = f"{{command: {PEER}, env: {{TALENT: 1}}, allow: [add]}}"
    async with load(f"ai: {{mcp: {{servers: {{p: {entry}}}, server: {{expose: [p]}}}}}}") as app:
        assert await RemoteTalent(app.provider()).is_supported(Prompt.of("The sum of 1 and 2?"))
        async with Client.local(app.server) as client:
            with pytest.raises(RpcError, match="Unknown tool"):
                await client.call_tool("p_isSupportedMcp")
