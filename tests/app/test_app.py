"""An App with real children, a scripted model and its own server."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest
from fastapi import FastAPI

import aifei
from aifei import ConfigError, UnknownName
from aifei.ai import register_doer
from aifei.mcp import Client, Context, Server, TransportError
from tests.ai.vendors import KEY, Calls, Vendor
from tests.oauth.issuer import Issuer, answering
from tests.support import free_port, node_peer, serving

HERE = Path(__file__).parent
PEER = json.dumps([sys.executable, str(HERE / "peer.py")])
MODELS = "models: {m: {model: m, apiUrl: '${URL}/v1', apiKey: '${KEY}'}}"


@pytest.fixture
async def vendor():
    async with Vendor() as started:
        yield started


@pytest.fixture
def port():
    return free_port()


def url_of(port, path="/mcp"):
    return f"http://127.0.0.1:{port}{path}"


@pytest.mark.isolated
async def test_one_file_gives_an_agent_the_real_filesystem_server(load, write, vendor):
    command = [*node_peer("server-filesystem"), "data"]
    note = write("project/data/note.txt", "Meet at 十点.")
    text = f"""
        ai:
          {MODELS}
          agents:
            helper: {{role: librarian, tools: [fs, off]}}
          mcp:
            servers:
              fs: {{command: {json.dumps(command)}, allow: [read_text_file, list_*], deny: [list_allowed_*]}}
              off: {{command: no-such-program, disabled: true}}
        """
    vendor.script(Calls(("read_text_file", {"path": str(note)})), "At ten.")
    async with load(text, "project/app.yml", URL=vendor.url, KEY=KEY) as app:
        reply = await app.agent("helper").ask("When do we meet?")
    assert (reply.text, list(reply.failures)) == ("At ten.", [])
    assert set(vendor.seen[0].tools) == {"read_text_file", "list_directory", "list_directory_with_sizes"}
    assert vendor.seen[1].results == ["Meet at 十点."]


def test_loading_starts_and_contacts_nothing_and_imports_little():
    script = f"""
import sys
events = ("socket.connect", "socket.getaddrinfo", "socket.bind", "subprocess.Popen")
def forbid(event, _):
    assert event not in events, event
sys.addaudithook(forbid)
import aifei.mcp
print(*[name for name in ("yaml", "aifei.app", "aifei.ai") if name in sys.modules], end="")
import aifei, threading
app = aifei.App.load({str(HERE / "samples" / "app.yml")!r})
app.agent("helper"), app.provider("fs"), app.embedding(), app.server
print(*[name for name in ("pydantic_ai", "aiohttp", "uvicorn", "rich") if name in sys.modules], end="")
print(threading.active_count())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "1\n"


async def test_an_entrys_settings_reach_its_client(load, write, tmp_path):
    write("work/.env", b'\xef\xbb\xbfexport A="from file"\r\nB=loses\r\n')
    entry = "cwd: work, envFile: work/.env, env: {B: wins}, clientName: me, protocol: 2025-06-18, heartbeat: 30"
    async with load(f"mcpServers: {{p: {{command: {PEER}, {entry}}}}}") as app:
        a, b = [(await app.provider("p").call_tool("about", {"variable": name})).structured for name in "AB"]
        who = (await app.client("p").call_tool("who")).structured
    assert (a["value"], b["value"], a["cwd"], a["pid"]) == ("from file", "wins", str(tmp_path / "work"), b["pid"])
    assert (who["client"], who["version"]) == ("me", "2025-06-18")


async def test_the_keys_of_a_server_at_a_url_take_effect(load, port):
    server, methods = Server(), []

    @server.middleware
    async def count(ctx, call_next):
        methods.append(ctx.method)
        return await call_next(ctx)

    @server.tool
    async def who(ctx: Context, wait: float = 0) -> str:
        await asyncio.sleep(wait)
        return f"{ctx.client_info.version} {ctx.headers['x-key']}"

    entry = f"url: '{url_of(port)}', headers: {{X-Key: k}}, clientVersion: 1.10, requestTimeout: 1, cacheTtl: 0"
    async with serving(server.asgi(), port), load(f"mcpServers: {{s: {{{entry}}}}}") as app:
        provider = app.provider()
        assert await provider.tools() == await provider.tools() and methods.count("tools/list") == 2
        assert (await provider.call_tool("who")).text == "1.10 k"
        assert "timed out. The call may have run" in (await provider.call_tool("who", {"wait": 60})).text


async def test_a_remote_talent_joins_only_the_prompts_that_it_is_for(load, vendor):
    text = f"""
        ai: {{{MODELS}, agents: {{a: {{talents: [p]}}}}}}
        mcpServers: {{p: {{command: {PEER}, env: {{TALENT: 1}}}}}}
        """
    vendor.script("3", "Hi")
    async with load(text, URL=vendor.url, KEY=KEY) as app:
        await app.agent().ask("The sum of 1 and 2?")
        await app.agent().ask("Hello")
    assert ["Show your work." in seen.system for seen in vendor.seen] == [True, False]


async def test_tools_timeout_also_bounds_a_servers_talent_and_skills(load, vendor):
    silent = json.dumps([sys.executable, "-c", "import sys; sys.stdin.read()"])
    text = f"""
        ai: {{{MODELS}, agents: {{a: {{talents: [s, s/*], toolsTimeout: 0.1}}}}}}
        mcpServers: {{s: {{command: {silent}}}}}
        """
    vendor.script("Hi")
    async with load(text, URL=vendor.url, KEY=KEY) as app:
        reply = await app.agent().ask("Hello")
    assert (reply.text, ["timeout=0.1" in str(failure) for failure in reply.failures]) == ("Hi", [True, True])


async def test_a_task_is_an_ordinary_call_through_the_gateway_and_the_bridge(load, port):
    jobs = Server("jobs")
    jobs.tool(lambda: "built", name="build", task="required")
    text = f"ai: {{mcp: {{servers: {{jobs: {{url: '{url_of(port)}'}}}}, server: {{expose: [jobs]}}}}}}"
    async with serving(jobs.asgi(), port), load(text) as app:
        assert (await app.provider().call_tool("build")).text == "built"
        for protocol in "2025-06-18", "2026-07-28":
            async with Client.local(app.server, protocol=protocol) as client:
                assert (await client.call_tool("jobs_build")).text == "built"


async def test_closing_ends_every_child_even_if_one_close_fails(load):
    app = load(f"ai: {{mcp: {{server: {{}}, servers: {{a: {{command: {PEER}}}, b: {{command: {PEER}}}}}}}}}")
    results = await asyncio.gather(*(app.client(name).call_tool("about") for name in "ab"))

    async def fail():
        raise RuntimeError("stuck")

    app.server.close = fail
    with pytest.raises(RuntimeError, match="stuck"):
        await app.close()
    assert [psutil.pid_exists(result.structured["pid"]) for result in results] == [False, False]
    await app.close()


def test_an_unknown_name_lists_the_known_ones(load):
    app = load("ai: {models: {big: {model: b}, small: {model: s}}}")
    with pytest.raises(UnknownName, match=r"no model is named 'smal'; did you mean 'small'\? \(known: big, small\)"):
        app.model("smal")
    with pytest.raises(LookupError, match="there is no default; known: big, small"):
        app.model()
    with pytest.raises(UnknownName, match="no agent is named 'x'; there are none"):
        app.agent("x")


def test_the_shortcuts_and_blocking_use(load, write):
    answer = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}]}
    register_doer("stub", lambda request: answer | {"id": "1", "created": 1, "model": "m", "object": "chat.completion"})
    write("app.yml", "ai: {models: {m: {model: m, apiUrl: 'http://127.0.0.1/v1', doer: stub}}, agents: {a: }}")
    try:
        with aifei.default_app() as app:
            assert aifei.agent("a").ask_sync("Hello").text == "Hi"
            assert aifei.model() is app.model() and aifei.server() is None
        aifei.set_default_app(load((HERE / "samples" / "app.yml").read_text("utf-8"), "other.yml"))
        assert (aifei.embedding().model, aifei.provider("fs").name) == ("text-embedding-3-small", "fs")
        assert (aifei.server().name, aifei.server_path()) == ("my-server", "/mcp")
    finally:
        aifei.set_default_app(None)


async def test_the_server_exposes_only_what_is_named(load, vendor, port):
    text = f"""
        ai:
          {MODELS}
          agents:
            helper: {{description: Does sums., tools: [hidden]}}
            private: {{}}
          mcp:
            servers:
              shown: {{command: {PEER}, allow: [add, who], deny: [who]}}
              hidden: {{command: {PEER}}}
              off: {{command: x, disabled: true}}
            server: {{basePath: /tools, expose: [shown, helper, off], auth: {{token: "${{TOKEN}}"}}}}
        """
    api = FastAPI()
    api.get("/health")(lambda: "fine")
    vendor.script(Calls(("add", {"a": 20, "b": 22})), "It is 42.")
    url = url_of(port, "/tools")
    async with load(text, URL=vendor.url, KEY=KEY, TOKEN="open") as app, serving(app.asgi(api), port):
        async with Client.http(url, headers={"Authorization": "Bearer open"}) as client:
            tools = {tool.name: tool for tool in await client.list_tools()}
            assert (set(tools), tools["helper"].description) == ({"shown_add", "helper"}, "Does sums.")
            assert (await client.call_tool("shown_add", {"a": 1, "b": 2})).text == "3"
            assert (await client.call_tool("helper", {"prompt": "20 + 22?"})).text == "It is 42."
            assert vendor.seen[1].results == ["42"]
        async with aiohttp.ClientSession() as http:
            assert await (await http.get(url_of(port, "/health"))).json() == "fine"
            for headers in {}, {"Authorization": "Bearer opeN"}, {"Authorization": "Bearer é"}:
                assert (await http.post(url, json={}, headers=headers)).status == 401


async def test_authorize_guards_the_server(load, port):
    def authorize(request):
        return request.headers.get("x-key") == "1"

    async with load("ai: {mcp: {server: {}}}", authorize=authorize) as app, serving(app.asgi(), port):
        async with Client.http(url_of(port), headers={"X-Key": "1"}) as client:
            assert await client.list_tools() == []
        with pytest.raises(TransportError, match="403"):
            async with Client.http(url_of(port)):
                pass
    with pytest.raises(ConfigError, match="cannot be used together with authorize="):
        load("ai: {mcp: {server: {auth: {token: x}}}}", authorize=authorize)


async def test_oauth_at_both_ends(load, port):
    issuer = Issuer()
    issuer.clients["job"] = {"client_secret": "s3"}
    text = """
        ai:
          mcp:
            server:
              auth: {issuer: ${ISSUER}, audience: ${URL}, requiredScopes: read}
            servers:
              self:
                url: ${URL}
                auth: {type: client-credentials, clientId: job, clientSecret: s3, issuer: ${ISSUER}, scopes: [read]}
              nobody: {url: ${URL}, auth: none}
        """
    async with (
        answering(issuer) as issuer.url,
        load(text, ISSUER=issuer.url, URL=url_of(port)) as app,
        serving(app.asgi(), port),
    ):
        app.server.tool(lambda: "in", name="enter")
        assert (await app.provider("self").call_tool("enter", {})).text == "in"
        with pytest.raises(TransportError, match="401"):
            await app.client("nobody").list_tools()


async def test_a_question_for_an_agent_does_not_reach_a_caller_of_the_gateway(load):
    asked, started = [], asyncio.Event()
    text = f"ai: {{mcp: {{server: {{expose: [p]}}, servers: {{p: {{command: {PEER}, protocol: 2025-06-18}}}}}}}}"
    async with load(text) as app, Client.local(app.server, on_elicit=asked.append) as caller:
        waiting = asyncio.create_task(caller.call_tool("p_wait", on_progress=lambda *_: started.set()))
        await started.wait()
        assert (await app.provider().call_tool("order", attrs={"user": "job"})).is_error
        assert asked == []
        waiting.cancel()
