import asyncio
import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import aiohttp
import psutil
import pytest

from aifei.app import App
from aifei.mcp import Client, ElicitResult, Implementation, TransportError
from tests.cli.conftest import AIFEI, COMMAND, aifei, expect, started
from tests.support import free_port, need, until


@contextlib.asynccontextmanager
async def serving(*words, workers=1):
    async with started("serve", *words, "--port", "0") as process:
        found = await expect(process.stderr, rf"(?s)(?:.*?Serving \S+ at (http://[\d.:]+/[a-z]+)){{{workers}}}")
        yield process, found[1]


async def about(url, **options):
    async with Client.http(url, **options) as client:
        return (await client.call_tool("about")).structured


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_another_hosts_file_becomes_one_server_on_stdio():
    servers = {"a": {"command": COMMAND, "allow": "add"}, "b": {"command": COMMAND, "disabled": True}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    async with Client.stdio(*AIFEI, "serve", "mcp.json") as client:
        assert [tool.name for tool in await client.list_tools()] == ["a_add"]
        assert (await client.call_tool("a_add", {"a": 2, "b": 2})).text == "4"


async def test_a_command_is_bridged_to_http_behind_a_token(monkeypatch):
    monkeypatch.setenv("TOKEN", "open")
    async with serving(COMMAND, "--token-env", "TOKEN", "--sse") as (process, url):
        child = (await about(url, headers={"Authorization": "Bearer open"}))["pid"]
        with pytest.raises(TransportError, match="401"):
            await about(url)
        words = "call", url.replace("/mcp", "/sse"), "add", "a=5", "-H", "Authorization: Bearer open"
        assert (await asyncio.to_thread(aifei, *words)).out == "5\n"
        refused = await asyncio.to_thread(aifei, "list", url)
        assert refused.code == 3 and "--header" in refused.err
        process.terminate()
        assert await process.wait() == 0
    assert is_gone(child)


async def test_a_configuration_and_the_command_line_both_shape_the_server():
    Path("app.yml").write_text(
        "ai: {mcp: {servers: {p: {command: x}}, server: {expose: p, basePath: /own, allowedOrigins: 'http://a'}}}"
    )
    async with serving("app.yml", "--allow-origin", "http://b") as (_, url), aiohttp.ClientSession() as http:
        replies = [await http.options(url, headers={"Origin": f"http://{name}"}) for name in "abc"]
    assert url.endswith("/own") and [reply.ok for reply in replies] == [True, True, False]


async def test_a_url_is_bridged_to_stdio():
    async with (
        serving("peer.py", "--path", "/tools") as (_, url),
        Client.stdio(*AIFEI, "serve", url, "-H", "X-Key: 7") as client,
    ):
        assert (await client.call_tool("who")).structured["key"] == "[hidden]"  # It has arrived, and is a credential.
    assert url.endswith("/tools")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["peer.py", "--port", "0", "--host", "0.0.0.0"], "add --token-env NAME, or --no-auth"),
        (["peer.py", "--port", "0", "--token-env", "NOT_SET"], "not set or is empty"),
        (["peer.py", "--workers", "2"], "--workers is for HTTP; add --port"),
        (["peer.py", "--port", "0", "--workers", "2", "--sse"], "needs --redis"),
        (["app.yml"], "exposes nothing; name what to serve, as in ai.mcp.server.expose: [fs]"),
    ],
)
def test_refusals(words, message):
    Path("app.yml").write_text("ai: {mcp: {servers: {fs: {command: x}}}}")
    done = aifei("serve", *words)
    assert done.code == 2 and message in done.err


async def test_workers_need_no_sessions_and_share_a_secret():
    async def answer(request):
        """Kill the worker that asked, so that the other has to take the answer."""
        workers[0].resume()
        workers[1].kill()
        await until(lambda: not psutil.pid_exists(workers[1].pid))  # a zombie's other thread still holds its sockets
        return ElicitResult("accept", {"size": "small"})

    async with serving("peer.py", "--workers", "2", workers=2) as (process, url):
        workers = [child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())]
        workers[0].suspend()
        async with Client.http(url, on_elicit=answer) as client:
            assert (await client.call_tool("order")).text == "Order(size='small', count=1)"
        await expect(process.stderr, "(?s)restarting.*Serving")
        async with Client.http(url, protocol="2025-11-25") as old:
            results = await asyncio.gather(*(old.call_tool("add", {"a": n}) for n in range(30)))
        assert [result.text for result in results] == list(map(str, range(30)))
        children = psutil.Process(process.pid).children()
        process.kill()
        await until(lambda: all(is_gone(child.pid) for child in children))


async def test_workers_share_sessions_on_redis():
    need(shutil.which("redis-server"), "needs redis-server")
    port = str(free_port())
    command = ["redis-server", "--port", port, "--bind", "127.0.0.1", "--save", ""]
    redis = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        await expect(redis.stdout, "Ready to accept")
        async with serving("peer.py", "--workers", "2", "--redis", f"redis://127.0.0.1:{port}", workers=2) as (
            process,
            url,
        ):
            async with Client.http(url, protocol="2025-11-25", info=Implementation("me", "1")) as client:
                first = (await client.call_tool("about")).structured["pid"]
                results = await asyncio.gather(*(client.call_tool("who") for _ in range(30)))
            assert {result.structured["client"] for result in results} == {"me"}  # which only the session knows
            process.terminate()
            assert await process.wait() == 0 and is_gone(first)
    finally:
        redis.terminate()
        await redis.wait()


async def test_reload_survives_a_broken_edit():
    source = Path("peer.py").read_text()
    async with serving("peer.py", "--reload") as (process, url):
        Path("peer.py").write_text("def (")
        await expect(process.stderr, "SyntaxError")
        Path("peer.py").write_text(source.replace("a + b", "a * b"))
        await expect(process.stderr, "Serving")
        async with Client.http(url) as client:
            assert (await client.call_tool("add", {"a": 3, "b": 4})).text == "12"


async def test_a_rule_means_the_same_to_a_bridge_and_to_an_agent():
    entry = {"command": COMMAND, "allow": ["my_p_a*", "who"], "deny": ["my_p_about"]}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"my p": entry}}))
    async with Client.stdio(*AIFEI, "serve", "mcp.json:my p") as client, App.load("mcp.json") as app:
        for tools in await client.list_tools(), await app.provider().tools():
            assert {tool.name for tool in tools} == {"add", "who"}


async def test_workers_without_redis_say_once_what_is_off():
    async with started("serve", "peer.py", "--port", "0", "--workers", "2") as process:
        shown = (await expect(process.stderr, "(?s)Serving.*Serving")).string
    assert shown.count("without --redis turn off tasks") == 1
