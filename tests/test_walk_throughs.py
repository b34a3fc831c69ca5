"""Follows each walk-through as a reader does.

A block with a title is added to the end of that file. Each command of a `console` block is run. Its output has to be
what the page shows, and it fails only if that is an `error:`. There `…` stands for any text, and `<id>` for a word that
later commands use. A command that ends in `&` runs on, and the page shows how its output begins.
"""

import asyncio
import contextlib
import json
import os
import re
import sys
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support import ROOT, free_port
from tests.test_docs import BLOCK

COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def pattern_of(shown):
    """Return the expression for the output that a page shows. The width of a gap or a column does not count."""
    escaped = r"\s+".join(map(re.escape, shown.split()))
    return re.compile(escaped.replace("…", ".*?").replace("<id>", r"(?P<id>\S+)"), re.DOTALL)


class Reader:
    """A person with an empty folder and a shell."""

    def __init__(self, home):
        self.folder, self.port, self.id = home / "project", free_port(), ""
        self.folder.mkdir()
        self.jobs = []
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.environment = {"HOME": str(home), "PATH": path, "COLUMNS": "200", "PYTHONUTF8": "1"}

    async def follow(self, page):
        text = (ROOT / "docs" / page).read_text("utf-8").replace("8000", str(self.port))
        for language, title, code in BLOCK.findall(text):
            if title:
                with (self.folder / title).open("a", encoding="utf-8") as file:
                    file.write(code)
                continue
            assert language == "console" and code.startswith("$ "), f"A reader can do nothing with:\n{code}"
            for command, shown in COMMAND.findall(code):
                await self.type(command.replace("<id>", self.id), shown)

    async def type(self, command, shown):
        expected = pattern_of(shown)
        if command.startswith("export "):
            job = await self.start(f"{command} && env -0")
            variables = (await job.communicate())[0].decode().split("\0")[:-1]
            self.environment = dict(variable.split("=", 1) for variable in variables)
            return
        if command.endswith(" &"):
            self.jobs.append(job := await self.start(command.removesuffix(" &")))
            output = ""
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(60):
                    while not expected.fullmatch(output.strip()) and (line := await job.stdout.readline()):
                        output += line.decode()
        else:
            job = self.jobs[-1] if command == "wait $!" else await self.start(command)
            output = (await job.communicate())[0].decode()
            assert bool(job.returncode) == shown.startswith("error:"), f"$ {command}\n{output}"
        found = expected.fullmatch(output.strip())
        assert found, f"$ {command}\n{output}"
        self.id = found.groupdict().get("id", self.id)

    async def start(self, command):
        pipes = {
            "stdin": asyncio.subprocess.DEVNULL,
            "stdout": asyncio.subprocess.PIPE,
            "stderr": asyncio.subprocess.STDOUT,
        }
        return await asyncio.create_subprocess_exec(
            "bash", "-c", command, cwd=self.folder, env=self.environment, **pipes
        )


@pytest.fixture
async def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    for job in reversed(reader.jobs):
        if job.returncode is None:
            job.terminate()
        await job.wait()


async def test_a_first_server(reader):
    await reader.follow("first-server.md")
    assert json.loads((reader.folder / "notes.json").read_text()) == {"todo": "Buy milk."}


async def test_a_gateway_for_a_company(reader):
    await reader.follow("first-gateway.md")
    async with aiohttp.ClientSession() as browser, browser.get(f"http://127.0.0.1:{reader.port}/admin") as page:
        assert page.content_type == "text/html"
        assert 'type="password"' in await page.text()


def scripted_answer(request):
    """Answer as a model would, from nothing but the request's messages and tools."""
    tools = [tool["function"]["name"] for tool in request.get("tools", [])]
    last = request["messages"][-1]
    if last["role"] == "tool":
        return {"content": last["content"]}
    if not tools:
        return {"content": "Hello! How can I help?"}
    if not (order := re.search(r"\d+", last["content"])):
        return {"content": "You asked: " + next(it["content"] for it in request["messages"] if it["role"] == "user")}
    if "clerk" in tools:
        name, arguments = "clerk", {"prompt": last["content"]}
    else:
        name, arguments = "refund" if "Refund" in last["content"] else "find_order", {"order": int(order[0])}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": 0, "id": "call", "type": "function", "function": function}]}


async def chat_completions(request):
    body = await request.json()
    message = {"role": "assistant", **scripted_answer(body)}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    answer = {"id": "1", "created": 1, "model": body["model"]}
    if not body.get("stream"):
        return web.json_response(answer | {"object": "chat.completion", "choices": [choice | {"message": message}]})
    chunk = answer | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


async def test_an_agent(reader):
    ollama = web.Application()
    ollama.router.add_post("/v1/chat/completions", chat_completions)
    async with TestServer(ollama) as server:
        reader.environment["AIFEI_AI_MODELS_LOCAL_API_URL"] = str(server.make_url(""))
        await reader.follow("first-agent.md")
    assert "Order 8 is refunded." in (reader.folder / "manager.json").read_text()
