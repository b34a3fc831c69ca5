"""Each adapter in its real framework, whose own model client talks to a scripted vendor."""

import asyncio
import os
import re
import signal
import sys
from dataclasses import dataclass

import pytest

from aifei.bridge import for_langchain, for_openai_agents, for_pydantic_ai
from aifei.mcp import Client, Context, ImageContent, Server, ToolError
from tests.ai.samples import PNG
from tests.ai.vendors import KEY, Calls
from tests.support import ROOT, free_port, serving


def pydantic_ai_agent(url, providers, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel("m", provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, toolsets=[for_pydantic_ai(each, **options) for each in providers])

    async def ask(context=None):
        return (await agent.run("Go.", deps=context)).output

    return ask


def langchain_graph(url, providers, tools=(), **options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url, api_key=KEY, use_responses_api=True)
    return create_agent(model, tools, middleware=[for_langchain(each, **options) for each in providers])


def langchain_agent(url, providers, **options):
    graph = langchain_graph(url, providers, **options)

    async def ask(context=None):
        return (await graph.ainvoke({"messages": "Go."}, context=context))["messages"][-1].text

    return ask


def openai_agent(url, providers, **options):
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner
    from openai import AsyncOpenAI

    model = OpenAIResponsesModel("m", AsyncOpenAI(base_url=url, api_key=KEY))
    agent = Agent("test", model=model, mcp_servers=[for_openai_agents(each, **options) for each in providers])

    async def ask(context=None):
        return (
            await Runner.run(agent, "Go.", context=context, run_config=RunConfig(tracing_disabled=True))
        ).final_output

    return ask


@pytest.fixture(autouse=True)
def no_traces(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture(params=[pydantic_ai_agent, langchain_agent, openai_agent])
def agent(request, vendor):
    return lambda *providers, **options: request.param(f"{vendor.url}/v1", providers, **options)


async def test_the_list_is_live_within_a_run(agent, server, provide, vendor):
    @server.tool
    async def unlock() -> str:
        server.tool(lambda: "gold", name="treasure")
        del server.tools["unlock"]
        return "open"

    vendor.script(Calls(("unlock", {})), Calls(("treasure", {})), "Rich.")
    assert await agent(provide(server))() == "Rich."
    assert [list(seen.tools) for seen in vendor.seen] == [["unlock"], ["treasure"], ["treasure"]]
    assert vendor.seen[-1].results == ["open", "gold"]


async def test_images_odd_names_and_two_providers(agent, server, provide, vendor):
    schema = {"type": "object", "properties": {"a b": {"type": "string"}, "config": {}, "self": {}}}
    server.tool(lambda arguments: str(sorted(arguments)), name="odd.name", input_schema=schema)
    server.tool(lambda: ImageContent(PNG, "image/png"), name="picture")
    server.tool(lambda: "x" * 500, name="long")

    async def call_all(request):
        odd = (await request.json())["tools"][0]
        return Calls(
            (odd["name"], dict.fromkeys(odd["parameters"]["properties"], "1")), ("b_picture", {}), ("b_long", {})
        )

    vendor.script(call_all, "Seen.")
    providers = provide(server, allow=["odd.*"]), provide(server, prefix="b", deny=["odd.*"])
    assert await agent(*providers, max_result_chars=100)() == "Seen."
    last = vendor.seen[-1]
    assert last.results[0] == "['a b', 'config', 'self']" and last.images == 1
    assert last.results[2] == "x" * 50 + "\n[Cut: 400 of 500 characters.]\n" + "x" * 50


async def test_the_model_reads_what_a_server_has_kept(agent, provide, vendor):
    server = Server(keep_results=20_000)
    server.tool(lambda: "fine\n" * 20_000 + "FATAL\n" + "fine\n" * 20_000, name="log")

    async def read(request):
        [id] = re.findall(r'id=\\"(\w+)', await request.text())
        return Calls(("read_result", {"id": id, "query": None, "find": "fatal"}))

    vendor.script(Calls(("log", {})), read, "Seen.")
    assert await agent(provide(server))() == "Seen."
    assert vendor.seen[-1].results[-1] == "Matches: 1\n[20000]: FATAL"


async def test_the_model_can_act_on_each_error(agent, server, provide, vendor):
    @server.tool
    def buy(count: int) -> str:
        if count > 2:
            raise ToolError("Only 2 are left.")
        return "bought"

    vendor.script(*(Calls(("buy", {"count": count})) for count in ("many", 5, 4, 2)), "Done.")
    assert await agent(provide(server))() == "Done."
    wrong, five, four, two = vendor.seen[-1].results
    assert "Error: " in wrong and "count" in wrong and two == "bought"
    assert "Error: Only 2 are left." in five and five == four


@dataclass(slots=True)
class User:
    token: str


async def test_each_user_has_their_own_headers_and_list(agent, server, provide, vendor):
    both = asyncio.Barrier(2)

    @server.tool
    async def who(ctx: Context) -> str:
        await both.wait()
        return ctx.headers["authorization"]

    listed = []

    @server.middleware
    async def note(ctx, call_next):
        listed.extend([ctx.headers["authorization"]] * (ctx.method == "tools/list"))
        return await call_next(ctx)

    async def repeat(request):
        return (await request.json())["input"][-1]["output"]

    async def repeat_text(request):
        output = await repeat(request)
        return output if isinstance(output, str) else output[0]["text"]

    vendor.script(Calls(("who", {})), Calls(("who", {})), repeat_text, repeat_text)
    async with serving(server.asgi()) as url:
        provider = provide(Client.http(f"{url}/mcp"), headers=lambda attrs: {"Authorization": attrs["token"]})
        ask = agent(provider)
        assert await asyncio.gather(ask({"token": "ann-key"}), ask(User("bob-key"))) == ["ann-key", "bob-key"]
        await provider.close()
    assert set(listed) == {"ann-key", "bob-key"}


async def test_cancelling_a_run_cancels_the_tool(agent, server, provide, vendor):
    started, cancelled = asyncio.Event(), asyncio.Event()

    @server.tool
    async def wait() -> str:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    vendor.script(Calls(("wait", {})))
    run = asyncio.create_task(agent(provide(server))())
    await started.wait()
    run.cancel()
    await cancelled.wait()
    with pytest.raises(asyncio.CancelledError):
        await run


KILLABLE = """
import os
from aifei.mcp import Server
server = Server("killable")
server.tool(lambda: str(os.getpid()), name="pid")
server.tool(lambda: os.kill(os.getpid(), 9), name="die")
server.run()
"""


async def test_a_run_goes_on_after_the_server_is_killed(agent, provide, vendor):
    provider = provide(Client.stdio(sys.executable, "-c", KILLABLE, cwd=ROOT))
    ask = agent(provider)
    vendor.script(Calls(("pid", {})), Calls(("die", {})), Calls(("pid", {})), "Alive.")
    assert await ask() == "Alive."
    first, lost, second = vendor.seen[-1].results
    assert "the tool may have run" in lost and int(first) != int(second)

    gone = asyncio.Event()
    provider.client.watch(lambda method, params: gone.set())
    os.kill(int(second), signal.SIGKILL)
    await gone.wait()
    vendor.script(Calls(("pid", {})), "Again.")
    assert await ask() == "Again." and vendor.seen[-1].results[0].isdigit()


async def test_a_server_that_is_down_is_left_out_or_keeps_its_last_list(agent, server, provide, vendor, caplog):
    server.tool(lambda: "here", name="hello")
    port = free_port()
    provider = provide(Client.http(f"http://127.0.0.1:{port}/mcp"), name="shop")
    ask = agent(provider)
    vendor.script("Without.", Calls(("hello", {})), "With.")
    assert await ask() == "Without." and "Going on without shop" in caplog.text
    async with serving(server.asgi(), port):
        assert await ask() == "With." and vendor.seen[-1].results == ["here"]
    provider.invalidate()
    vendor.script(Calls(("hello", {})), "Down.")
    assert await ask() == "Down." and "Error: the server gave no answer" in vendor.seen[-1].results[0]


async def test_langchain_blocking_with_own_tools_and_no_call_to_an_unlisted_one(server, provide, vendor):
    def own() -> str:
        """The agent's own."""
        return "local"

    server.tool(lambda: "remote", name="own")
    server.tool(lambda: {"n": 1}, name="data")
    server.tool(lambda: "secret", name="page_only", meta={"ui": {"visibility": ["app"]}})
    vendor.script(Calls(("own", {}), ("data", {}), ("page_only", {})), "Done.")
    async with serving(server.asgi()) as url:
        provider = provide(Client.http(f"{url}/mcp"))
        graph = langchain_graph(f"{vendor.url}/v1", [provider], [own])
        local, data, hidden = (await asyncio.to_thread(graph.invoke, {"messages": "Go."}))["messages"][2:5]
        assert (local.text, data.artifact, hidden.status) == ("local", {"n": 1}, "error")
        assert await (await for_langchain(provider).list_tools())[0].ainvoke({}) == "remote"
        await provider.close()


async def test_the_openai_agents_server_has_prompts(server, provide):
    server.prompt(lambda topic: f"Write on {topic}.", name="essay")
    adapter = for_openai_agents(provide(server))
    assert [prompt.name for prompt in (await adapter.list_prompts()).prompts] == ["essay"]
    assert (await adapter.get_prompt("essay", {"topic": "tea"})).messages[0].content.text == "Write on tea."


def test_mistakes_are_named(server, provide):
    with pytest.raises(TypeError, match=r"Provider\(client\)"):
        for_pydantic_ai(Client.local(server))
    with pytest.raises(TypeError, match="max_result_chars"):
        for_pydantic_ai(provide(server), max_result_char=1)
