"""Nothing runs twice, listeners come back, queues work after an overflow, and no child stays behind."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import tempfile

import psutil
import pytest

from aifei.mcp import Client, McpError, RpcError, Server, TransportError
from tests.client.scripted import http_server, reply_to, response
from tests.support import free_port, need, serving, until

CHILD = """
import os, sys, threading, time
from aifei.mcp import Server, Server
server = Server()
server.tool(lambda: str(os.getpid()), name="pid")
server.tool(lambda: " ".join(sorted(n for n in os.environ if n.lower().endswith("_proxy"))), name="proxies")
print("started", file=sys.stderr, flush=True)
server.run()
"""


def error_for(message, status, code, words="Session not found"):
    return response(status, {"jsonrpc": "2.0", "id": message["id"], "error": {"code": code, "message": words}})


@pytest.mark.parametrize(("status", "code"), [(404, -32601), (400, -32602), (400, -32000), (404, -32001)])
@pytest.mark.parametrize("stateless", [False, True])
async def test_a_tools_own_error_is_not_taken_for_a_lost_session(status, code, stateless):
    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            runs.append(1)
            return error_for(message, status, code)
        return response(200, reply, mcp_session_id="s") if (reply := reply_to(message, found)) else None

    runs, found = [], {"server/discover": {"supportedVersions": ["2026-07-28"]}} if stateless else {}
    async with http_server(script) as url, Client.http(url) as client:
        with pytest.raises(RpcError):
            await client.call_tool("x")
    assert runs == [1]


async def test_a_400_for_a_lost_session_is_understood_in_any_words():
    async def script(message, head, writer):
        if message.get("method") == "initialize":
            sessions.append(f"s{len(sessions)}")
            return response(200, reply_to(message), mcp_session_id=sessions[-1])
        if "id" in message and "mcp-session-id: s0" in head:
            return error_for(message, 400, -32000, "Unbekannt")

    sessions = []
    async with http_server(script) as url, Client.http(url) as client:
        assert ((await client.call_tool("x")).text, sessions) == ("ok", ["s0", "s1"])


@pytest.mark.parametrize(("status", "expected"), [(307, ["/mcp", "/b", "/mcp", "/b"]), (308, ["/mcp", "/b", "/b"])])
async def test_only_a_permanent_redirect_is_remembered(status, expected):
    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            paths.append(head.split()[1])
            return response(status, location="/b") if paths[-1] == "/mcp" else None

    paths = []
    async with http_server(script) as url, Client.http(url) as client:
        await client.call_tool("x")
        await client.call_tool("x")
    assert paths == expected


async def test_a_draining_worker_is_left_for_a_new_connection():
    async def script(message, head, writer):
        if not draining:
            old.add(writer)
        elif writer in old:
            error = {"code": 50300, "message": "Draining.", "data": {"aifei/refused": True}}
            return response(503, {"jsonrpc": "2.0", "id": message["id"], "error": error})

    old, draining = set(), False
    async with http_server(script) as url, Client.http(url) as client:
        await asyncio.gather(*(client.call_tool("x") for _ in range(8)))
        draining = True
        assert (await client.call_tool("x")).text == "ok"


@pytest.mark.parametrize("era", ["2025-11-25", "2026-07-28"])
async def test_a_client_that_only_listens_comes_back_and_learns_of_the_gap(era):
    @contextlib.asynccontextmanager
    async def running():
        server = Server()
        server.resource("memo://a")(lambda: "a")
        async with server, serving(server.asgi(), port):
            yield server

    port, updated = free_port(), []
    client = Client.http(f"http://127.0.0.1:{port}/mcp", protocol=era, on_resource_updated=updated.append)
    async with running():
        await client.subscribe("memo://a")
    async with running() as server:
        await until(lambda: updated)
        updated.clear()
        await server.notify_resource_updated("memo://a")
        await until(lambda: updated)
        await client.close()


async def test_a_subscription_that_could_not_be_heard_raises():
    async def plainly(message, head, writer):
        return None

    async with http_server(plainly, {"resources/subscribe": {}}) as url, Client.http(url) as client:
        with pytest.raises(TransportError, match="Updates cannot reach"):
            await client.subscribe("memo://a")


async def test_a_flood_drops_no_change_and_stops_no_later_one(peer):
    heard = []
    options = {"on_tools_changed": lambda: heard.append("tools"), "on_resource_updated": heard.append}
    async with Client(server := peer(None), max_backlog=6, on_log=lambda _: None, **options):
        for round in (1, 2):
            server.say(method="notifications/tools/list_changed")
            for uri in ["rare"] + ["busy"] * 50:
                server.say(method="notifications/resources/updated", params={"uri": uri})
                server.say(method="notifications/message", params={"level": "info", "data": ""})
            await until(lambda: heard.count("tools") == heard.count("rare") == round)  # noqa: B023


async def test_the_heartbeat_survives_a_login_that_raises():
    class Flaky:
        async def headers(self, url):
            if failures and failures.pop():
                raise KeyError("the vault is down")
            return {}

    async def script(message, head, writer):
        pings.extend([len(failures)] if message.get("method") == "ping" else [])

    failures, pings = [], []
    async with http_server(script) as url, Client.http(url, auth=Flaky(), heartbeat=0.01):
        failures += [True] * 3
        await until(lambda: 0 in pings)


async def test_an_infinite_argument_is_refused_before_it_is_sent(peer):
    async with Client(server := peer(None)) as client:
        with pytest.raises(ValueError, match="limit"):
            await client.call_tool("x", {"limit": float("inf")})
    assert server.tasks == []


async def test_calls_queue_when_descriptors_are_few():
    need(os.name == "posix", "needs POSIX")
    program = """
import asyncio, resource, sys
from aifei.mcp import Server, Client
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
async def main():
    async with Client.http(sys.argv[1]) as client:
        print(len(await asyncio.gather(*(client.call_tool("x") for _ in range(300)))))
asyncio.run(main())
"""

    async def slowly(message, head, writer):
        await asyncio.sleep(0.02)

    async with http_server(slowly) as url:
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, url, stdout=-1)
        assert (await process.communicate())[0].strip() == b"300"


async def test_a_stubborn_child_ends_when_its_parent_is_killed():
    need(os.name == "posix", "needs POSIX")
    child = "import os, signal as s, time; s.signal(15, s.SIG_IGN); os.write(2, b'%d\\n' % os.getpid()); time.sleep(40)"
    parent = f"""
import sys
from aifei.mcp import Server, SyncClient
SyncClient.stdio(sys.executable, "-c", {child!r}, on_stderr=lambda line: print(line, flush=True)).connect()
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", parent, stdout=-1)
    orphan = psutil.Process(int(await process.stdout.readline()))
    process.kill()
    await process.wait()

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return orphan.status() == psutil.STATUS_ZOMBIE
        return True

    await until(gone, 20)


async def test_a_child_gets_proxies_without_passwords_and_its_lines_carry_its_name(monkeypatch):
    for name, value in {"HTTPS_PROXY": "http://me:pw@p.test", "no_proxy": "a", "http_proxy": "http://p.test"}.items():
        monkeypatch.setenv(name, value)
    lines = []
    parent = Client.stdio(sys.executable, "-c", CHILD, on_stderr=lines.append)
    gateway = Server()
    gateway.mount(parent, name="notes", env=lambda user: {"HTTP_PROXY": "http://own.test"})
    async with gateway, Client.local(gateway, user="ann") as client:
        assert (await client.call_tool("proxies")).text == "HTTP_PROXY no_proxy"
        await until(lambda: "[notes] started" in lines)


async def test_a_unix_socket_and_the_wire_trace(caplog):
    need(hasattr(socket, "AF_UNIX"), "needs Unix sockets")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/s"
        program = CHILD.replace("server.run()", f"server.run_http(unix_socket={path!r})")
        client = Client.http("http://localhost/mcp", unix_socket=path, headers={"X-Key": "hidden-value"})
        with pytest.raises(McpError, match=path):
            await client.connect()
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
        try:
            await until(lambda: accepts(path), 30)
            with caplog.at_level(logging.DEBUG, "aifei.wire"):
                assert (await client.call_tool("pid")).text == str(process.pid)
        finally:
            await client.close()
            process.terminate()
            await process.wait()
    assert "sent to http://localhost/mcp" in caplog.text and "received from" in caplog.text
    assert "hidden-value" not in caplog.text


def accepts(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0
