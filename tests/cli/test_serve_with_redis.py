"""`aifei serve` with two workers on Redis and TLS, reloaded while things fail."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import trustme

from aifei import App
from aifei.mcp import Client, McpError, TransportError
from tests.cli.conftest import COMMAND, expect
from tests.cli.test_serve_configuration import bearer, configure, on_a_port
from tests.support import free_port, need, process_on, serving, until

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs signals")
SESSIONS = "2025-11-25"


@pytest.fixture
def redis():
    need(shutil.which("redis-server"), "needs redis-server")
    port = free_port()
    command = "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""
    with process_on(port, *command, stdout=subprocess.DEVNULL) as process:
        process.url = f"redis://127.0.0.1:{port}"
        yield process


def write_team(redis, users, expose="[p]", key="scopes"):
    entry = f"{key}: [dev], env: {{KEY: '${{user.claims.key}}'}}, tools: {{about: {{fixed: {{variable: KEY}}}}}}"
    server = f"expose: {expose}, redis: '{redis.url}', audit: audit.jsonl, metrics: true, auth: {{users: {users}}}"
    servers = f"{{p: {{command: {json.dumps(COMMAND)}, {entry}}}}}"
    Path("app.yml").write_text(f"ai: {{mcp: {{servers: {servers}, server: {{{server}}}}}}}")


def users(**keys):
    """Each user's token is their name. One with no key has no scope either."""
    entries = {
        name: {"token": name, "scopes": ["dev"] * bool(key), "claims": {"key": key}} for name, key in keys.items()
    }
    return json.dumps(entries)


async def waiting(client):
    """Start a call that does not end by itself. Return its task, and the process id of the child that runs it."""
    said = []
    task = asyncio.create_task(client.call_tool("p_wait", on_progress=lambda *report: said.append(str(report))))
    await until(lambda: said or task.done(), 30)
    return task, int(said[0].partition("pid ")[2].split()[0])


async def test_two_workers_follow_each_kind_of_change(redis, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("tls.pem")
    monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("ca.pem"))
    write_team(redis, users(ada="A", bob="B"))
    changes = []
    async with (
        on_a_port("app.yml", "--tls-cert", "tls.pem", workers=2) as (process, url),
        Client.http(
            f"{url}/mcp", headers=bearer("ada"), protocol=SESSIONS, on_tools_changed=lambda *_: changes.append(1)
        ) as ada,
        Client.http(f"{url}/mcp", headers=bearer("bob")) as bob,
    ):

        async def reload(*settings, said="reloaded: ", **keywords):
            write_team(redis, *settings, **keywords)
            process.send_signal(signal.SIGHUP)
            await expect(process.stderr, f"(?s){said}.*{said}")

        async def key_of(client):
            return (await client.call_tool("p_about")).structured["value"]

        assert [await key_of(ada), await key_of(bob)] == ["A", "B"]
        (stale, stale_child), (ended, child) = await waiting(ada), await waiting(bob)
        await reload(users(ada="A", bob="B"), key="scops", said="unknown key")
        assert await key_of(bob) == "B"
        await reload(users(ada="A2"))
        with pytest.raises(McpError):
            await ended
        await until(lambda: not psutil.pid_exists(child))
        with pytest.raises(TransportError, match="401"):
            await key_of(bob)
        assert await key_of(ada) == "A2"
        assert (await stale).is_error  # Its child had the old key.
        await until(lambda: not psutil.pid_exists(stale_child))
        for settings, count in [((users(ada=""),), 0), ((users(ada="A2"),), 7), ((users(ada="A2"), "[]"), 0)]:
            changes.clear()
            await reload(*settings)
            await until(lambda: changes)
            assert len(await ada.list_tools()) == count
    lines = [json.loads(line) for line in Path("audit.jsonl").read_text().splitlines()]
    assert [line["user"] for line in lines if line.get("name") == "p_about"].count("ada") == 2


@pytest.mark.parametrize("key", ["A", "A2"], ids=["alone", "beside another change"])
async def test_users_are_removed_while_redis_is_down(redis, key):
    write_team(redis, users(ada="A", bob="B", cy="C"))
    async with App.load("app.yml") as app, serving(app.asgi()) as url, contextlib.AsyncExitStack() as stack:
        clients = [Client.http(f"{url}/mcp", headers=bearer(name), protocol=SESSIONS) for name in ("bob", "cy")]
        calls = [await waiting(await stack.enter_async_context(client)) for client in clients]
        redis.kill()
        redis.wait()
        write_team(redis, users(ada=key))
        await app.reload()
        assert list(app.config.mcp.server.auth.users) == ["ada"]
        for call, child in calls:
            with pytest.raises(McpError):
                await call
            await until(lambda child=child: not psutil.pid_exists(child))


async def test_a_file_that_was_missing_is_noticed_when_it_appears():
    configure()
    async with on_a_port("app.yml", "--reload") as (process, url):
        configure(server="auth: {users: {cy: c}}, instructions: '${file:about.txt}'")
        await expect(process.stderr, "not reloaded")
        Path("about.txt").write_text("Add.\n")
        async with asyncio.timeout(15):
            assert "not reloaded" not in (await expect(process.stderr, r"(?m)^\S+ reloaded")).string
        async with Client.http(f"{url}/mcp", headers=bearer("c")) as cy:
            assert (await cy.call_tool("p_add", {"a": 1})).text == "1"
