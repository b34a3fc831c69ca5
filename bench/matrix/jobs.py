"""The features that are not one request to a server: loading, reloading, agents and clients."""

import itertools
import json

from bench import work
from bench.servers import real, tools

from .feature import IN_FLIGHT, Feature, expect, script

INTERFACES = {"python": "Python", "blocking": "Python, blocking", "file": "`App.load`", "command": "Command"}


class Job(Feature):
    """A subclass has a method for each of its interfaces, which returns a function that does the work once.

    `command` instead returns the arguments of `aifei`, and a check of what that prints.
    """

    in_flight = 1

    def config(self):
        return {}

    async def job(self, interface):
        return await getattr(self, interface)()

    def load(self, name="app.yml"):
        from aifei import App

        return App.load(self.path(name))


class Registering(Job):
    title, small, interfaces = "Making a server and its first listing; tools", 50, ("python", "file", "command")

    def tools(self):
        return list(tools.many_tools(self.size))

    def config(self):
        return {"mcp": {"server": {"functions": [f"bench.matrix.imported:tool_{i}" for i in range(self.size)]}}}

    def fill(self, server):
        for function in self.tools():
            server.tool(function)

    async def check(self, server):
        from aifei.mcp import Client

        async with server, Client.local(server) as client:
            expect(len(await client.list_tools()), self.size)

    async def python(self):
        from aifei.mcp import Server

        async def once():
            self.fill(server := Server("bench"))
            await self.check(server)

        return once

    async def file(self):
        async def once():
            async with self.load() as app:
                await self.check(app.server)

        return once

    def command(self):
        return ["list", self.path("app.yml"), "--json"], lambda text: expect(len(listed(text)["tools"]), self.size)


def listed(text):
    [server] = json.loads(text)["servers"]
    return server


class ReadingApi(Registering):
    title = "The same from OpenAPI; operations"

    def files(self):
        def operation(number):
            body = {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/Item{number}"}}}}
            return {"put": real.ITEMS | {"operationId": f"put_{number}", "requestBody": body}}

        item = {"type": "object", "properties": {"name": {"type": "string"}, "score": {"type": "number"}}}
        paths = {f"/shelf{number}/{{count}}": operation(number) for number in range(self.size)}
        schemas = {f"Item{number}": item for number in range(self.size)}
        return {"api.json": real.DOCUMENT | {"paths": paths, "components": {"schemas": schemas}}}

    def config(self):
        api = {"openapi": "api.json", "baseUrl": self.backend}
        return {"mcp": {"servers": {"api": api}, "server": {"expose": ["api"]}}}

    def fill(self, server):
        server.add_api(self.path("api.json"), base_url=self.backend)


class Loading(Job):
    title, small, interfaces = "Loading `app.yml`; servers", 20, ("file", "command")
    name = "app.yml"

    def servers(self):
        program, *args = self.child
        return {f"s{i}": {"command": program, "args": [*args], "env": {"HOME": "${HOME}"}} for i in range(self.size)}

    def config(self):
        return {"mcp": {"servers": self.servers()}}

    async def file(self):
        async def once():
            expect(len(self.load(self.name).provider_names), self.size)

        return once

    def command(self):
        arguments = ["check", self.path(self.name), "--offline", "--json"]
        return arguments, lambda text: expect(len(json.loads(text)["servers"]), self.size)


class HostFile(Loading):
    title, name = "Loading another host's file; servers", "mcp.json"

    def files(self):
        return {self.name: {"mcpServers": self.servers()}}


class Reloading(Job):
    """Each reload changes the prefix of one upstream, and a call under the new name shows that it has."""

    title, small, interfaces = "A reload that changes one upstream; upstreams", 5, ("python", "file")

    def prefixes(self, changed):
        return [changed, *(f"s{number}" for number in range(1, self.size))]

    def config(self, changed="old"):
        servers = {f"s{i}": {"url": self.upstream, "prefix": name} for i, name in enumerate(self.prefixes(changed))}
        return {"mcp": {"servers": servers, "server": {"expose": list(servers)}}}

    async def changing(self, server, change):
        from aifei.mcp import Client

        client, turns = await Client.local(server).__aenter__(), itertools.cycle(["new", "old"])

        async def once():
            await change(prefix := next(turns))
            expect((await client.call_tool(f"{prefix}_echo", {"text": "hello"})).text, "hello")

        return once

    async def python(self):
        from aifei.mcp import Client, Mount, Server

        server, clients = Server("bench"), [Client.http(self.upstream) for _ in range(self.size)]

        async def change(prefix):
            pairs = zip(clients, self.prefixes(prefix), strict=True)
            await server.replace_mounts([Mount(client, prefix=name) for client, name in pairs])

        return await self.changing(server, change)

    async def file(self):
        app, texts = self.load(), {name: self.as_yaml(self.config(name)) for name in ("old", "new")}

        async def change(prefix):
            self.write("app.yml", texts[prefix])
            await app.reload()

        return await self.changing(app.server, change)


class Turn(Job):
    """One turn of an agent. Each subclass has the agent in Python and in `app.yml`, and checks the model's report."""

    interfaces = ("python", "blocking", "file")
    prompt = script()

    def agent(self):
        from aifei.ai import Agent

        return Agent(self.chat_model())

    def models(self):
        return {"scripted": self.model_entry()}

    def model_entry(self, **keys):
        return {"provider": "openai", "model": "scripted", "apiUrl": self.model, "apiKey": "none"} | keys

    def agent_entry(self):
        return {"instruction": "Follow the script."}

    def config(self):
        return {"default": "scripted", "models": self.models(), "agents": {"agent": self.agent_entry()}}

    def conversation(self):
        return None

    def check(self, report, conversation):
        raise NotImplementedError

    def asking(self, agent):
        async def once():
            reply = await agent.ask(self.prompt, conversation=(conversation := self.conversation()))
            self.check(json.loads(reply.text), conversation)

        return once

    async def python(self):
        return self.asking(self.agent())

    async def file(self):
        return self.asking(self.load().agent())

    async def blocking(self):
        agent = self.agent()

        def once():
            reply = agent.ask_sync(self.prompt, conversation=(conversation := self.conversation()))
            self.check(json.loads(reply.text), conversation)

        return once


class Saved(Turn):
    title, small, interfaces = "Loading a conversation, a turn, and saving it; messages", 20, tuple(INTERFACES)

    def files(self):
        from aifei.ai import Conversation, Message

        roles = itertools.islice(itertools.cycle(["user", "assistant"]), self.size)
        return {"saved.json": Conversation([Message(role, "Some words. " * 20) for role in roles]).to_json()}

    def conversation(self):
        from aifei.ai import Conversation

        with open(self.path("saved.json")) as file:
            return Conversation.from_json(file.read())

    def check(self, report, conversation):
        expect(report["messages"] > self.size, True)
        expect(conversation.to_json().count("Some words."), 20 * self.size)

    def command(self):
        self.write("chat.json", self.files()["saved.json"])  # The command adds its turn to the file.
        arguments = ["chat", "-c", self.path("app.yml"), "--conversation", self.path("chat.json"), "-m", self.prompt]
        return arguments, lambda text: expect(json.loads(text)["messages"] > self.size, True)


class Fitting(Saved):
    title, small, interfaces = "The same, cut to `context_length`; messages", 100, Turn.interfaces

    def agent(self):
        from aifei.ai import Agent

        return Agent(self.chat_model(context_length=4000))

    def models(self):
        return {"scripted": self.model_entry(contextLength=4000)}

    def check(self, report, conversation):
        expect(2 < report["messages"] < 50, True)
        expect(conversation.to_json().count("Some words."), 20 * self.size)


def always(call, prompt):
    return True


class Approval(Turn):
    title, small = "Approval after saving and loading; calls", 2

    def agent(self):
        from aifei.ai import Agent

        return Agent(self.chat_model(), tools=[tools.echo], needs_approval=always)

    def agent_entry(self):
        return {"functions": ["bench.servers.tools:echo"], "needsApproval": ["echo"]}

    def approve(self, conversation):
        """Return a copy as another process would load it, and a yes for each call."""
        expect(len(conversation.pending), self.size)
        return type(conversation).from_json(conversation.to_json()), {call.id: True for call in conversation.pending}

    def asking(self, agent):
        from aifei.ai import Conversation

        async def once():
            await agent.ask(script([work.echo().params] * self.size), conversation=(conversation := Conversation()))
            reply = await agent.resume(*self.approve(conversation))
            expect(json.loads(reply.text)["results"], ["hello"] * self.size)

        return once

    async def blocking(self):
        from aifei.ai import Conversation

        agent = self.agent()

        def once():
            agent.ask_sync(script([work.echo().params] * self.size), conversation=(conversation := Conversation()))
            expect(json.loads(agent.resume_sync(*self.approve(conversation)).text)["results"], ["hello"] * self.size)

        return once


class Events(Turn):
    title, small, interfaces = "A streamed turn, with each event as JSON; calls", 2, ("python", "file")

    def agent(self):
        from aifei.ai import Agent

        return Agent(self.chat_model(), tools=[tools.echo])

    def agent_entry(self):
        return {"functions": ["bench.servers.tools:echo"]}

    def asking(self, agent):
        from aifei.ai import event_to_json

        async def once():
            events = [event_to_json(event) async for event in agent.stream(script([work.echo().params] * self.size))]
            results = [event["text"] for event in map(json.loads, events) if event["type"] == "tool_result"]
            expect(results, ["hello"] * self.size)

        return once


class Fallback(Turn):
    title, small, record = "Fallback; models that are down", 1, ("stderr", "This model is down.")

    def agent(self):
        from aifei.ai import Agent

        down = {"api_url": f"{self.model}/down", "max_retries": 1}
        others = [*(self.chat_model(**down) for _ in range(1, self.size)), self.chat_model()]
        return Agent(self.chat_model(**down, fallback=others))

    def models(self):
        down = {"apiUrl": f"{self.model}/down", "maxRetries": 1}
        others = {f"down{i}": self.model_entry(**down) for i in range(1, self.size)} | {"up": self.model_entry()}
        return {"scripted": self.model_entry(**down, fallback=list(others)), **others}

    def check(self, report, conversation):
        expect(report["results"], [])


class AgentSearch(Turn):
    title, small = "A turn that searches and calls; tools", 200
    prompt = property(lambda self: script([work.search(self.size).params], [self.wanted().params]))

    def wanted(self):
        return work.echo(0, f"tool_{self.size // 2}")

    def tools(self):
        return list(tools.many_tools(self.size))

    def agent(self):
        from aifei.ai import Agent

        return Agent(self.chat_model(), tools=self.tools(), search=True)

    def agent_entry(self):
        return {"functions": [f"bench.matrix.imported:tool_{i}" for i in range(self.size)], "search": True}

    def check(self, report, conversation):
        expect((report["results"], report["tools"] < 10), (["hello"], True))


class Calling(Job):
    """A client's calls of the bare server over HTTP, with no `async with`."""

    interfaces, in_flight = ("python", "blocking", "file"), IN_FLIGHT

    def options(self):
        return {}

    def entry(self):
        return {"url": self.upstream}

    def config(self):
        return {"mcp": {"servers": {"remote": self.entry()}}}

    def text(self):
        return "x" * self.size

    def calling(self, client):
        async def once():
            expect((await client.call_tool("echo", {"text": self.text()})).text, self.text())

        return once

    async def python(self):
        from aifei.mcp import Client

        return self.calling(Client.http(self.entry()["url"], **self.options()))

    async def file(self):
        return self.calling(self.load().client())

    async def blocking(self):
        from aifei.mcp import SyncClient

        client = SyncClient.http(self.entry()["url"], **self.options())
        return lambda: expect(client.call_tool("echo", {"text": self.text()}).text, self.text())

    def command(self):
        arguments = ["call", self.path("app.yml:remote"), "echo", f"text={self.text()}"]
        return arguments, lambda text: expect(text.strip(), self.text())


class AnyLoop(Calling):
    title, small, interfaces = "A client for any loop or thread; characters", 1000, tuple(INTERFACES)


class OwnHeaders(Calling):
    title, small, interfaces = "A client with headers for each user; users", 10, ("python", "blocking")
    users = property(lambda self: self.size)

    def options(self):
        users = itertools.cycle([{"Authorization": f"Bearer user{number}"} for number in range(self.size)])
        return {"headers": lambda: next(users)}

    def text(self):
        return "hello"


class Dpop(Calling):
    title, small, interfaces = "A client with DPoP; characters", 1000, tuple(INTERFACES)

    def options(self):
        from aifei.mcp import ClientCredentials

        return {"auth": ClientCredentials("bench", real.SECRET, issuer=self.backend, dpop=True)}

    def entry(self):
        login = {"clientId": "bench", "clientSecret": real.SECRET, "issuer": self.backend, "dpop": True}
        return {"url": f"{self.backend}/bound", "auth": {"type": "client-credentials", **login}}


FEATURES = {
    "registering": Registering,
    "reading-openapi": ReadingApi,
    "loading": Loading,
    "host-file": HostFile,
    "reloading": Reloading,
    "conversations": Saved,
    "context": Fitting,
    "approval": Approval,
    "events": Events,
    "fallback": Fallback,
    "agent-search": AgentSearch,
    "any-loop": AnyLoop,
    "own-headers": OwnHeaders,
    "dpop": Dpop,
}
