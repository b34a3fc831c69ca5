"""The examples that need a model, run as their docstrings say: with a scripted model and the real filesystem server."""

import asyncio
import os
import shlex
import subprocess
import sys

import aiohttp
import psutil
import pytest

from aifei.mcp import Client
from tests.ai.vendors import KEY, Calls, Vendor
from tests.support import ROOT, free_port, need, node_peer, process_on

pytestmark = pytest.mark.isolated

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def npx(write, monkeypatch):
    """Starts the installed copy of the one package that the examples name, and downloads nothing."""
    need(os.name == "posix", "the stand-in for npx is a shell script")
    script = f"""\
        #!/bin/sh
        [ "$1 $2" = "-y @modelcontextprotocol/server-filesystem" ] || exit 9
        shift 2
        exec {shlex.join(node_peer("server-filesystem"))} "$@"
        """
    program = write("bin/npx", script)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)


@pytest.fixture
async def vendor(monkeypatch):
    async with Vendor() as vendor:
        monkeypatch.setenv("AIFEI_AI_MODELS_LOCAL_API_URL", f"{vendor.url}/api/chat")
        monkeypatch.setenv("AIFEI_AI_MODELS_LOCAL_API_KEY", KEY)
        yield vendor


async def run(example, *words):
    done = await asyncio.to_thread(subprocess.run, [sys.executable, EXAMPLES / example, *words], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


async def test_agent(vendor, write):
    write("data/a.txt", "Buy milk.")
    vendor.script(Calls(("read_text_file", {"path": "a.txt"})), "It says to buy milk.")
    shown = await run("agent.py", "data", "What is in a.txt?", "--api-url", f"{vendor.url}/api/chat?key={KEY}")
    assert shown == "[read_text_file {'path': 'a.txt'}]\nIt says to buy milk.\n"
    assert vendor.seen[1].results == ["Buy milk."] and "write_file" not in vendor.seen[0].tools


async def test_app_agent(vendor):
    vendor.script(Calls(("list_directory", {"path": "."})), "Several.")
    assert await run("app_agent.py", "Which examples are there?") == "Several.\n"
    assert "app_agent.py" in vendor.seen[1].results[0] and "write_file" not in vendor.seen[0].tools


async def test_app_fastapi(vendor):
    port = free_port()
    url, listing = f"http://127.0.0.1:{port}", Calls(("list_directory", {"path": "."}))
    vendor.script(listing, "By the web.", listing, "By MCP.")
    command = sys.executable, "-B", "-m", "uvicorn", "app_fastapi:application", "--app-dir", EXAMPLES, "--port", port
    with process_on(port, *command) as process:
        async with aiohttp.ClientSession() as http, Client.http(f"{url}/mcp") as client:
            assert await (await http.get(f"{url}/ask?question=Which")).json() == "By the web."
            assert (await client.call_tool("librarian", {"prompt": "Which?"})).text == "By MCP."
            assert "app.yml" in (await client.call_tool("files_list_directory", {"path": "."})).text
            assert "files_write_file" not in [tool.name for tool in await client.list_tools()]
        children = [child for child in psutil.Process(process.pid).children() if "filesystem" in str(child.cmdline())]
    assert len(children) == 1  # The agent and the gateway's callers use the same mount.
    assert not any(child.is_running() for child in children)
    assert all("app.yml" in seen.results[0] for seen in vendor.seen[1::2])
