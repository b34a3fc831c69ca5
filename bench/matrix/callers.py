"""The interfaces that call a server in its own process. Each gives one user a function that makes a checked request."""

import json

from aifei.mcp import Client, SyncClient

from .feature import script


def request(client, work):
    """Start a request. `Client` and `SyncClient` have the same methods."""
    if work.method == "tools/list":
        return client.list_tools()
    if work.method == "resources/read":
        return client.read_resource(work.params["uri"])
    return client.call_tool(work.params["name"], work.params["arguments"])


def as_sent(work, result):
    """Put a typed result back in the shape that the checks read."""
    if work.method == "tools/list":
        return {"tools": [{"name": tool.name} for tool in result]}
    if work.method == "resources/read":
        return {"contents": [{"text": result.text}]}
    block = result.content[0]
    content = {"data": block.data} if hasattr(block, "data") else {"text": getattr(block, "text", block)}
    return {"content": [content], "structuredContent": result.structured, "isError": result.is_error}


async def local(feature, server, user):
    client = await Client.local(server, user=user).__aenter__()

    async def do(work):
        work.check(as_sent(work, await request(client, work)))

    return do


async def sync(feature, server, user):
    client = SyncClient.local(server, user=user)
    return lambda work: work.check(as_sent(work, request(client, work)))


async def provider(feature, server, user):
    from aifei.bridge import Provider

    tools = await Provider(Client.local(server, user=user), cache_ttl=0).__aenter__()  # A listing is really made.

    async def do(work):
        work.check(as_sent(work, await (tools.tools() if work.method == "tools/list" else request(tools, work))))

    return do


async def agent(feature, server, user):
    """A whole turn: the model calls the tool, and then reports the result that it was given."""
    from aifei.ai import Agent
    from aifei.bridge import Provider

    tools = await Provider(Client.local(server, user=user)).__aenter__()
    asked = Agent(feature.shared_model, tools=[tools], search=False)

    async def do(work):
        [text] = json.loads((await asked.ask(script([work.params]))).text)["results"]
        structured = json.loads(text) if text.startswith("{") else None
        work.check(
            {"content": [{"text": text}], "structuredContent": structured, "isError": text.startswith("Error: ")}
        )

    return do
