"""A server with one of everything. Run it for stdio, or with a port for HTTP."""

import asyncio
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from aifei.mcp import (
    Annotations,
    AudioContent,
    Context,
    EmbeddedResource,
    Icon,
    ImageContent,
    PromptMessage,
    ResourceContents,
    ResourceLink,
    RpcError,
    Server,
    TextContent,
    ToolError,
)


@dataclass
class Confirm:
    sure: bool
    note: str = "none"


@dataclass
class Weather:
    city: str
    degrees: float


def build(**options):
    server = Server("sample", version="1.2.3", instructions="For tests.", **options)
    counts = Counter()

    @server.tool(title="Echo", read_only=True, icons=[Icon("https://example.com/e.png")], meta={"a": 1})
    async def echo(text: str) -> str:
        """Say it back."""
        return text

    @server.tool
    def add(a: int, b: int = 0) -> int:
        return a + b

    @server.tool
    async def weather(city: str) -> Weather:
        return Weather(city, 21.5)

    @server.tool
    async def media():
        return [
            TextContent("t", annotations=Annotations(priority=1, last_modified="2027-01-01T00:00:00Z"), meta={"a": 1}),
            ImageContent(b"\x89PNG", "image/png"),
            AudioContent(b"RIFF", "audio/wav"),
            EmbeddedResource(ResourceContents("memo://x", "inside")),
            ResourceLink("memo://notes", "notes"),
        ]

    @server.tool
    async def fail(how: Literal["tool", "rpc", "crash"]):
        raise {"tool": ToolError("No luck."), "rpc": RpcError(7, "Seven.", [7]), "crash": OSError("pw=hunter2")}[how]

    @server.tool
    async def count(name: str) -> int:
        return counts[name]

    @server.tool
    async def pid() -> int:
        return os.getpid()

    @server.tool
    async def wait(seconds: float, ctx: Context, steps: int = 0) -> str:
        counts["wait started"] += 1
        try:
            for step in range(steps):
                await ctx.progress(step, steps, f"step {step}")
                await asyncio.sleep(seconds / steps)
            await asyncio.sleep(0 if steps else seconds)
        finally:
            counts["wait ended"] += 1
        return "waited"

    @server.tool
    def block(seconds: float) -> str:
        counts["block started"] += 1
        time.sleep(seconds)
        return "blocked"

    @server.tool
    def chatter(ctx: Context) -> str:
        ctx.debug("quiet")
        ctx.progress(1, 2)
        ctx.log("error", {"loud": True}, logger="db")
        return "done"

    @server.tool
    async def who(ctx: Context) -> dict:
        return {
            "session": ctx.session_id,
            "client": ctx.client_info and ctx.client_info.name,
            "token": ctx.headers.get("X-Token"),
            "user": ctx.user and ctx.user.id,
            "version": ctx.protocol_version,
        }

    async def interview(ctx, name):
        counts[name] += 1
        answer = await ctx.elicit("Sure?", Confirm)
        if answer is None:
            return "declined"
        said, roots = await asyncio.gather(ctx.sample("Hello", max_tokens=5), ctx.roots())
        return f"{answer.sure} {answer.note} {said.text} {roots[0].uri}"

    @server.tool
    async def ask(ctx: Context) -> str:
        return await interview(ctx, "ask")

    @server.tool(replay=True)
    async def ask_again(ctx: Context) -> str:
        return await interview(ctx, "ask_again")

    @server.tool
    def ask_plain(ctx: Context) -> str:
        counts["ask_plain"] += 1
        try:
            answer = ctx.elicit("Sure?", Confirm)
            return f"{answer.sure} {answer.note} {ctx.sample('Hello').text} {ctx.roots()[0].uri}"
        finally:
            counts["ask_plain ended"] += 1

    @server.tool
    async def confirm(ctx: Context, message: str = "Sure?", url: str | None = None) -> bool:
        return await ctx.elicit(message, url=url)

    @server.prompt
    async def asking_prompt(ctx: Context):
        return await interview(ctx, "asking_prompt")

    @server.resource("memo://asking")
    async def asking_resource(ctx: Context):
        return await interview(ctx, "asking_resource")

    @server.tool
    def touch(uri: str):
        server.notify_resource_updated(uri)

    @server.tool
    async def announce(level: str, text: str):
        await server.notify_log(level, text)

    @server.tool
    def grow(name: str):
        server.tool(lambda: "new", name=name)
        server.prompt(lambda: "new", name=name)
        server.resource(f"memo://{name}")(lambda: "new")

    @server.tool(task=True)
    async def job(seconds: float, ctx: Context, ask: bool = False) -> str:
        counts["job started"] += 1
        try:
            await ctx.progress(1, 2, "half")
            await asyncio.sleep(seconds)
            return f"job {await ctx.elicit('Sure?') if ask else 'done'}"
        finally:
            counts["job ended"] += 1

    @server.resource("memo://notes", title="Notes", mime_type="text/x-note")
    def notes():
        """The notes."""
        return "note text"

    @server.resource("bin://logo")
    async def logo():
        return b"\x00\x01"

    @server.resource("db://users/{id}/posts{?sort}", complete={"id": lambda value, known: [value + "1"]})
    async def posts(id: int, ctx: Context, sort: Literal["new", "old"] = "new"):
        return {"id": id, "sort": sort, "uri": ctx.uri, "variables": ctx.variables}

    @server.prompt(complete={"name": ["Ada", "Alan", "Grace"]})
    def greet(name: str, times: int = 1):
        """Greet someone.

        Args:
            name: Who it is.
        """
        return [f"hi {name}" * times, PromptMessage("assistant", ImageContent(b"x", "image/png"))]

    return server


if __name__ == "__main__":
    if len(sys.argv) > 1:
        build().run_http(port=int(sys.argv[1]), sse_path="/sse")
    else:
        build().run()
