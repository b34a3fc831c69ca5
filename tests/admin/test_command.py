"""`aifei admin` against real `aifei serve` processes, with and without Redis."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import redis as redis_py

from aifei.mcp import Client, McpError, Server, User
from tests.cli import test_lock
from tests.cli.conftest import aifei, expect, private_folder, started  # noqa: F401
from tests.oauth.conftest import redis  # noqa: F401
from tests.oauth.site import Browser
from tests.support import serving, until

USERS = {"root": {"token": "root", "scopes": ["aifei:admin"]}, "ada": "ada", "bob": "bob"}


def configure(**server):
    shutil.copy(Path(__file__).with_name("upstream.py"), "upstream.py")
    child = {"command": [sys.executable, "upstream.py"], "env": {"WHO": "${user.id}"}}
    server |= {"name": "acme", "expose": ["child"], "functions": ["upstream.py:own"], "auth": {"users": USERS}}
    config = {"servers": {"child": child}, "server": server | {"audit": "audit.jsonl"}}
    Path("app.yml").write_text(json.dumps({"ai": {"mcp": config}}))


@contextlib.asynccontextmanager
async def worker(**options):
    async with started("serve", str(Path("app.yml").absolute()), "--port", "0", **options) as process:
        yield (await expect(process.stderr, r"Serving acme at (\S+/mcp)"))[1]


def connect(url, user, **options):
    return Client.http(url, headers={"Authorization": f"Bearer {user}"}, **options)


async def admin(url, *words, user="root"):
    return await asyncio.to_thread(aifei, "admin", url, *words, "-H", f"Authorization: Bearer {user}")


async def child_of(url, user):
    async with connect(url, user) as client:
        return int((await client.call_tool("child_pid")).text)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("shared", [False, True])
async def test_a_block_ends_everything_on_each_worker_and_outlasts_a_restart(request, shared, tmp_path):
    configure(**{"redis": request.getfixturevalue("redis")} if shared else {})
    async with worker() as one, worker() as other, contextlib.AsyncExitStack() as stack:
        bobs, adas = await child_of(other, "bob"), await child_of(other, "ada")
        calls = {}
        for mark, protocol in ("task", "2026-07-28"), ("call", "2025-11-25"):
            client = await stack.enter_async_context(connect(other, "bob", protocol=protocol))
            calls[mark] = asyncio.ensure_future(client.call_tool("wait", {"mark": mark}))
            await until(Path(f"{mark}.began").exists)

        done = await admin(one, "block", "bob")
        assert (done.code, done.out) == (0, "bob is blocked.\n")
        if shared:  # The command has waited for the other worker, and knows its users.
            assert not done.err and Path("call.ended").exists()
        await until(lambda: not is_alive(bobs) and all(Path(f"{mark}.ended").exists() for mark in calls))
        assert all(isinstance(it, McpError) for it in await asyncio.gather(*calls.values(), return_exceptions=True))
        assert await child_of(other, "ada") == adas

    (tmp_path / "elsewhere").mkdir()
    async with worker(cwd="elsewhere") as url:
        with pytest.raises(McpError, match="blocked"):
            await child_of(url, "bob")
        users = {it["id"]: it for it in json.loads((await admin(url, "users", "--json")).out)["users"]}
        assert (users["bob"]["blocked"], users["bob"]["blockedBy"], users["root"]["blocked"]) == (True, "root", False)
        assert (await admin(url, "unblock", "bob")).out == "bob is no longer blocked.\n"
        assert await child_of(url, "bob")
    lines = [json.loads(line) for line in Path("audit.jsonl").read_text().splitlines()]
    events = [(it["method"], it["user"], it["name"]) for it in lines if "block" in (it["method"] or "")]
    assert events == [("block", "root", "bob"), ("unblock", "root", "bob")]
    assert {it["user"] for it in lines if it.get("status") == 403 and "blocked" in it["reason"]} == {"bob"}


async def test_reports_cover_all_workers_and_a_redis_that_lost_a_block_gets_it_back(redis):  # noqa: F811
    configure(redis=redis)
    async with worker() as one, worker() as other:
        await child_of(one, "ada"), await child_of(other, "ada")
        status = json.loads((await admin(one, "status", "--json")).out)
        assert (status["workers"], status["lastHour"]) == (2, {"calls": 2, "errors": 0})
        assert {it["name"]: it["up"] for it in status["upstreams"]}["child"] is True
        assert "UPSTREAM" in (await admin(one, "status")).out
        assert (await admin(other, "calls", "ada")).out.count("child_pid") == 2
        await admin(one, "block", "ada")
        with redis_py.from_url(redis) as store:
            key = "aifei:1:acme:blocks:1"
            assert store.delete(key)
            await until(lambda: store.hexists(key, "ada"))


async def test_status_and_the_page_show_what_the_lock_holds_back():
    shop = {"command": test_lock.COMMAND, "shared": True}
    test_lock.configure(shop, name="acme", auth={"users": USERS})
    test_lock.upstream_lists({"read": {}})
    await asyncio.to_thread(test_lock.lock)
    test_lock.upstream_lists({"read": {}, "purge_all": {}})
    async with worker() as url, connect(url, "ada") as ada:
        await ada.call_tool("shop_read")
        assert re.search("HELD BACK.*\npurge_all +shop +added", (await admin(url, "status")).out)
        shown = await Browser().open(url.replace("/mcp", "/admin"), headers={"Authorization": "Bearer root"})
        assert "Held back by the lock" in shown.page and "purge_all" in shown.page


async def test_mistakes_are_explained():
    configure()
    async with worker() as url:
        for words, user, code, said in [
            (["block", "ada"], "bob", 1, "aifei:admin"),
            (["users"], "stranger", 3, "401"),
            (["block", "root"], "root", 1, "cannot block yourself"),
            (["block"], "root", 2, "block USER"),
            (["block", "bbo"], "root", 0, "Nobody with that id has been seen"),
            (["unblock", "ada"], "root", 0, "was not blocked"),
        ]:
            done = await admin(url, *words, user=user)
            assert said in done.out + done.err and bool(done.code) == bool(code), done
        async with connect(url, "ada") as ada:
            with pytest.raises(McpError):
                await ada.call_tool("\x1b[2Jtwo\nlines")
        shown = (await admin(url, "calls", "ada")).out
        assert "\\u001b[2Jtwo lines" in shown and len(shown.splitlines()) == 2


async def test_a_refusal_is_shown_without_its_code():
    server = Server(authorize=lambda request: User("root", ["aifei:admin"]))
    server.tool(lambda: "dropped", name="drop", approve="ops")
    async with serving(server.asgi()) as url:
        done = await admin(f"{url}/mcp", "approve", "wrong")
    assert done.code == 1 and "No such approval" in done.err and "JSON-RPC" not in done.err
