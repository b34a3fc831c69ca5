"""examples/team, started as its first lines say, with its real servers and the official clients."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from aifei.mcp import Client, FileTokenStore, MemoryTokenStore, OAuth
from tests.cli.conftest import aifei, expect
from tests.oauth.site import Browser
from tests.support import NODE, ROOT, free_port, need, node_peer

pytestmark = pytest.mark.isolated

HERE = Path(__file__).parent
FOR_ALL = {"tickets_list", "handbook_pages", "handbook_read_text_file", "memory_create_entities", "memory_read_graph"}
FOR_ADA = FOR_ALL | {"tickets_open", "handbook_write_file", "time_get_current_time", "time_convert_time"}


@pytest.fixture
async def gateway(tmp_path):
    """The process, its URL and what it has said. `npx` and `uvx` start installed copies, and download nothing."""
    memory = HERE / "node_modules" / "@modelcontextprotocol" / "server-memory" / "dist" / "index.js"
    need(os.name == "posix" and memory.exists(), "needs a shell and the memory server: run `make peers`")
    script = f"""#!/bin/sh
        case "$1 $2" in
          "-y @modelcontextprotocol/server-filesystem") exec {shlex.join(node_peer("server-filesystem"))} "$3";;
          "-y @modelcontextprotocol/server-memory") exec {shlex.join([NODE, str(memory)])};;
          "mcp-server-time ") exec {shlex.quote(sys.executable)} -m mcp_server_time;;
        esac
        exit 9
        """
    for name in ("npx", "uvx"):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    shutil.copytree(ROOT / "examples" / "team", tmp_path / "team")
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "XDG_CONFIG_HOME": str(tmp_path)}
    command = sys.executable, "team/start.py", str(free_port())
    process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, env=env, stderr=subprocess.PIPE)
    try:
        serving = await expect(process.stderr, r"Serving team at (\S+/mcp)")
        yield process, serving[1], serving.string
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def choose(browser, page, name):
    """Pick a person at the stand-in for the sign-on."""
    assert f">{name}</a>" in page.page
    return await browser.open(page.url.update_query({"as": name}))


async def token_of(url, name, store=MemoryTokenStore):
    async def sign_on(address):
        await choose(browser := Browser(), await browser.log_in(address), name)

    await (auth := OAuth(store=store())).login(url, browser=sign_on)
    return (await auth.headers(url))["Authorization"].removeprefix("Bearer ")


def connect(url, token, **options):
    return Client.http(url, headers={"Authorization": f"Bearer {token}"}, **options)


async def test_people_services_and_the_admin_can_follow_the_tour(gateway, tmp_path, monkeypatch):
    _, url, tour = gateway
    base, browser = url.removesuffix("/mcp"), Browser()
    ci, scraper, issuer = re.search(r"(?s)CI is (\w+), .*? is (\w+)\..*credentials (\S+)", tour).groups()
    async with connect(url, await token_of(url, "ada")) as ada:
        assert f"{base}/account" in (await ada.call_tool("tickets_list")).text
        account = await choose(browser, await browser.open(f"{base}/account"), "ada")
        await browser.press(account, do="save-key", name="tickets", value="key-of-ada")
        assert json.loads((await ada.call_tool("tickets_open", {"title": "Hi"})).text) == {"title": "Hi", "by": "ada"}
    async with aiohttp.ClientSession() as http:
        service = await (await http.post(issuer, data={"grant_type": "client_credentials"})).json()
        assert (await http.get(f"{base}/metrics", headers={"Authorization": f"Bearer {scraper}"})).status == 200
    for token in ci, service["access_token"]:
        async with connect(url, token) as script:
            assert "welcome.md" in (await script.call_tool("handbook_pages")).text
    shown = await choose(browser := Browser(), await browser.open(f"{base}/admin"), "ops")
    assert all(text in shown.page for text in ("tickets_open", "token:ci", "jwt:reports"))
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    await token_of(url, "ops", FileTokenStore)  # This is what `aifei login` leaves.
    assert (await asyncio.to_thread(aifei, "admin", url, "block", "ada")).out == "ada is blocked.\n"


@contextlib.asynccontextmanager
async def official_client(url, token, mode):
    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http:
        async with mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client:
            yield client


@pytest.mark.filterwarnings("ignore")
async def test_the_official_clients_get_each_users_rights(gateway, tmp_path):
    process, url, _ = gateway
    tokens = {name: await token_of(url, name) for name in ("ada", "bob")}
    note = {"entities": [{"name": "surprise", "entityType": "plan", "observations": []}]}
    async with official_client(url, tokens["ada"], "auto") as ada, official_client(url, tokens["bob"], "legacy") as bob:
        assert not (await ada.call_tool("memory_create_entities", note)).is_error
        assert not (await ada.call_tool("handbook_write_file", {"path": "new.md", "content": "By Ada."})).is_error
        assert "Oslo" in (await ada.call_tool("time_get_current_time", {"timezone": "Europe/Oslo"})).content[0].text
        assert "surprise" not in (await bob.call_tool("memory_read_graph", {})).content[0].text
        assert (await bob.call_tool("handbook_read_text_file", {"path": "new.md"})).content[0].text == "By Ada."
        assert {tool.name for tool in (await ada.list_tools()).tools} == FOR_ADA
        assert {tool.name for tool in (await bob.list_tools()).tools} == FOR_ALL
    for user, tools in ("ada", FOR_ADA), ("bob", FOR_ALL):
        command = [NODE, HERE / "client.js", url, tokens[user]]
        seen = json.loads(await asyncio.to_thread(subprocess.check_output, command))
        assert set(seen["tools"]) == tools and "welcome.md" in seen["pages"]
        assert ("surprise" in seen["memory"], seen["time"] is not None) == (user == "ada", user == "ada")
    process.terminate()
    await process.wait()
    lines = [json.loads(line) for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    assert {(line["user"], line["upstream"]) for line in lines} >= {("ada", "time"), ("bob", "handbook")}


@pytest.mark.timeout(180)
async def test_a_hundred_reloads_under_load_fail_no_call(gateway, tmp_path):
    process, url, _ = gateway
    file = tmp_path / "team" / "app.yml"
    original, reloads, calls = file.read_text(), 0, 0

    async def work(client, tool, arguments, expected):
        nonlocal calls
        while reloads < 100:
            result = await client.call_tool(tool, arguments)
            assert not result.is_error and expected in result.text
            calls += 1

    async def reload():
        nonlocal reloads
        for turn in range(100):
            text = original.replace("team's handbook", f"handbook in edition {turn}")
            text += f"          guest{turn}: guest-token-{turn}\n"
            # Now and then a server that is being called has to be started anew.
            file.write_text(
                text.replace("    allow: [list_", f"    env: {{ROUND: {turn // 20}}}\n        allow: [list_")
            )
            process.send_signal(signal.SIGHUP)
            assert "not reloaded" not in (await expect(process.stderr, "reloaded: ")).string
            reloads, before = turn + 1, calls
            while calls == before and reloads < 100:
                await asyncio.sleep(0.001)

    async with contextlib.AsyncExitStack() as stack:
        jobs = []
        for user, protocol in ("ada", "2026-07-28"), ("bob", "2025-11-25"):
            client = connect(url, await token_of(url, user), protocol=protocol)
            await stack.enter_async_context(client)
            jobs += [(client, "handbook_pages", {}, "welcome.md"), (client, "memory_read_graph", {}, "entities")]
        jobs.append((jobs[0][0], "time_get_current_time", {"timezone": "Europe/Oslo"}, "Oslo"))
        await asyncio.gather(*(client.call_tool(tool, arguments) for client, tool, arguments, _ in jobs))
        async with asyncio.TaskGroup() as group:
            for job in jobs * 2:
                group.create_task(work(*job))
            group.create_task(reload())
        assert "edition 99" in str(await client.list_tools()) and calls >= 100
