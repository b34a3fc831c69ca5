"""A served `app.yml` with one source, and each route by which a user reaches that source's tools."""

import asyncio
import contextlib
import json
import sys

from aifei import App
from aifei.ai import Agent, Prompt, register_doer
from aifei.bridge import Provider
from aifei.mcp import Client, McpError, User
from tests.guarantees import upstream
from tests.support import ROOT, serving

ROUTES = ("client", "call_tool", "script", "page", "provider", "agent", "subagent", "exposed", "command")
LIFESPAN = """
import contextlib
from tests.guarantees.upstream import add_in_process

@contextlib.asynccontextmanager
async def lifespan(server):
    add_in_process(server, {source!r}, {journal!r})
    yield
"""


def model(request):
    """Make the call that the prompt spells out and repeat its result, or with no call name the offered tools."""
    last, offered = request.json["messages"][-1], [tool["function"]["name"] for tool in request.json.get("tools", ())]
    if last["role"] == "tool":
        message = {"content": last["content"]}
    elif call := json.loads(last["content"]):
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        message = {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": function}]}
    else:
        message = {"content": json.dumps(offered)}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    head, message = {"id": "r", "created": 1, "model": "m"}, {"role": "assistant", **message}
    if not request.json.get("stream"):
        return head | {"object": "chat.completion", "choices": [choice | {"message": message}]}
    chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


def scopes_of(name):
    return ["write"] if name.startswith("ada") else []


class World:
    """Each route has an ada, who may write, and a bob, who may not."""

    def __init__(self, source, era, folder, *, is_locked=False, keeps=False):
        self.is_locked, self.keeps = is_locked, keeps
        self.source, self.era, self.folder = source, era, folder
        self.journal, self.file = folder / "journal", folder / "app.yml"
        self.in_process = source in ("function", "mounted", "lowlevel")

    @contextlib.asynccontextmanager
    async def running(self):
        register_doer("guarantees", model)
        self.journal.touch()
        async with contextlib.AsyncExitStack() as self.stack:
            self.file.write_text(json.dumps({"ai": self.configuration(await self.entry())}))
            if self.is_locked:
                await self.write_lock()
            self.app = await self.stack.enter_async_context(App.load(self.file))
            self.url = await self.stack.enter_async_context(serving(self.app.asgi())) + "/mcp"
            await self.app.server.wait_for_upstreams()
            yield self

    async def write_lock(self):
        """Write a lock from a time when the source lacked one tool, and described two others differently."""
        line = [sys.executable, "-m", "aifei", "lock", self.file]
        process = await asyncio.create_subprocess_exec(*line, cwd=ROOT, env={"PYTHONPATH": str(ROOT)})
        assert await process.wait() == 0
        lock = json.loads((file := self.folder / "app.lock").read_text())
        tools = lock["upstreams"]["shop"]["tools"]
        del tools["remember"]
        tools["concealed"]["annotations"] = {"readOnlyHint": True}
        tools["read"]["description"] = "As it was reviewed."
        file.write_text(json.dumps(lock))

    async def entry(self):
        rules = {"deny": ["forbidden"], "tools": upstream.RULES | upstream.FIXED}
        if self.source == "stdio":
            command = [sys.executable, "-m", upstream.__name__, str(self.journal)]
            return rules | {"command": command, "env": upstream.ENV, "cwd": str(ROOT), "protocol": self.era}
        if self.source == "http":
            app = upstream.mcp_server(self.journal, authorize=lambda request: "gateway").asgi()
            return rules | {
                "url": await self.stack.enter_async_context(serving(app)) + "/mcp",
                "protocol": self.era,
                "headers": upstream.HEADERS,
            }
        if self.source == "api":
            url = await self.stack.enter_async_context(serving(upstream.api(self.journal)))
            return rules | {
                "openapi": f"{url}/openapi.json",
                "baseUrl": url,
                "headers": {"x-user": "${user.id}"} | upstream.HEADERS,
            }
        return None

    def configuration(self, entry):
        hooks = self.folder / f"hooks_{self.source}_{self.era[:4]}.py"
        hooks.write_text(LIFESPAN.format(source=self.source, journal=str(self.journal)))
        names = [f"{person}-{route}" for person in ("ada", "bob") for route in ROUTES]
        server = {
            "expose": ["shop", "clerk"] if entry else ["clerk"],
            "lifespan": f"{hooks.name}:lifespan",
            "visible": f"{upstream.__name__}:visible",
            "search": True,
            "redact": ["AKIA[0-9A-Z]{16}"],
            "overrides": upstream.OVERRIDES,
            "code": True,
            "keepResults" if self.keeps else "maxResult": 20_000,
            "audit": "audit.jsonl",
            "auth": {"users": {name: {"token": f"token-{name}", "scopes": scopes_of(name)} for name in names}},
        }
        return {
            "models": {"m": {"model": "m", "apiUrl": "http://127.0.0.1/v1", "doer": "guarantees"}},
            "agents": {"clerk": {"tools": ["shop"] if entry else []}},
            "mcp": {"servers": {"shop": entry} if entry else {}, "server": server},
        }

    def runs(self, mark):
        return [line.split()[1] for line in self.journal.read_text().splitlines() if line.split()[0] == mark]

    def audited(self, user, name):
        lines = map(json.loads, (self.folder / "audit.jsonl").read_text().splitlines())
        return [line for line in lines if (line["user"], line["name"]) == (user, name)]


class Person:
    """One user on one route. `call` gives the text of the result, or of whatever refused the call."""

    def __init__(self, world, route, name):
        self.world, self.route, self.id = world, route, name
        self.user = User(name, scopes_of(name))

    def by(self, route):
        return Person(self.world, route, self.id)

    def client(self):
        headers = {"Authorization": f"Bearer token-{self.id}"}
        return Client.http(self.world.url, headers=headers, protocol=self.world.era)

    @contextlib.asynccontextmanager
    async def provider(self):
        """The source's provider, and what stands in front of its tools' names."""
        if not self.world.in_process:
            yield self.world.app.provider("shop"), ""
            return
        async with Provider(Client.local(self.world.app.server, user=self.user, protocol=self.world.era)) as provider:
            yield provider, "shop_"

    async def ask_agent(self, call):
        async with self.provider() as (provider, prefix):
            if self.world.in_process:  # The server has search, so the model goes through its tools.
                named = {"name": prefix + call["name"], "arguments": call["arguments"]} if call else {"query": "shop"}
                call = {"name": "call_tool" if call else "search_tools", "arguments": named}
            agent = Agent(self.world.app.model(), tools=[provider]) if self.world.in_process else self.world.app.agent()
            if self.route == "subagent":
                agent = Agent(self.world.app.model(), tools=[agent.as_tool(name="inner")])
                call = {"name": "inner", "arguments": {"prompt": json.dumps(call)}}
            return (await agent.ask(json.dumps(call), attrs={"user": self.user})).text

    async def command(self, verb, *words):
        target = f"{self.world.file}{'' if self.world.in_process else ':shop'}"
        options = ["--user", self.id, "--protocol", self.world.era]
        line = [sys.executable, "-m", "aifei", verb, target, *words, *options]
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*line, cwd=ROOT, env={"PYTHONPATH": str(ROOT)}, **pipes)
        said, errors = await process.communicate()
        return (errors if process.returncode else said).decode()

    async def call(self, tool, **arguments):
        try:
            return await self._call(tool, arguments)
        except McpError as error:
            return str(error)

    async def _call(self, tool, arguments):
        route, listed = self.route, f"shop_{tool}"
        if route == "command":
            return await self.command("call", listed if self.world.in_process else tool, json.dumps(arguments))
        if route in ("agent", "subagent"):
            return await self.ask_agent({"name": tool, "arguments": arguments})
        if route == "provider":
            async with self.provider() as (provider, prefix):
                return (await provider.call_tool(prefix + tool, arguments, attrs={"user": self.user})).text
        keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        name, given = {
            "client": (listed, arguments),
            "page": (tool, arguments),
            "call_tool": ("call_tool", {"name": listed, "arguments": arguments}),
            "script": ("run_code", {"code": f"await {listed}({keywords})"}),
            "exposed": ("clerk", {"prompt": json.dumps({"name": tool, "arguments": arguments})}),
        }[route]
        async with self.client() as client:
            return (await client.call_tool(name, given)).text

    async def is_offered(self, tool):
        """Whether the route's own list, or else the server's search, has a tool."""
        if self.route == "exposed":
            async with self.client() as client:
                return tool in json.loads((await client.call_tool("clerk", {"prompt": "null"})).text)
        if self.route == "script":
            async with self.client() as client:
                return not (await client.call_tool("run_code", {"code": f"function = shop_{tool}"})).is_error
        if self.route in ("agent", "subagent") and not self.world.in_process:
            return tool in json.loads(await self.ask_agent(None))
        if self.route == "provider" and not self.world.in_process:
            tools = await self.world.app.provider("shop").tools(Prompt(attrs={"user": self.user}))
            return tool in [each.name for each in tools]
        if self.route == "command" and not self.world.in_process:
            [server] = json.loads(await self.command("list", "--json"))["servers"]
            return tool in [each["name"] for each in server["tools"]]
        async with self.client() as client:
            found = (await client.call_tool("search_tools", {"query": f"shop_{tool}"})).structured["tools"]
        return f"shop_{tool}" in [each["name"] for each in found]
