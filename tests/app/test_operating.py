"""What an operator meets: mistakes at a reload, the log, and the trail of a call that was ended."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from aifei import App, ConfigError
from aifei.mcp import Client, McpError, RpcError, Server, User
from tests.app.test_revoking import assert_refused
from tests.app.test_rights import SHOP
from tests.app.test_team import connect, names
from tests.cli.test_serve_configuration import on_a_port
from tests.oauth.conftest import redis  # noqa: F401
from tests.support import serving, until

GOOD = """\
ai:
  mcp:
    servers:
      shop: {openapi: shop.json, baseUrl: "http://127.0.0.1:9", tools: {refund: {scopes: [write]}}}
      old: {openapi: shop.json, baseUrl: "http://127.0.0.1:9", allow: [orders]}
    server:
      expose: [shop, old]
      timeout: 30
      auth:
        users:
          ada: {token: a, scopes: [write]}
          bob: {token: b, scopes: [write]}
          cy: {token: c}
"""
ALL = {"shop_orders", "shop_refund", "old_orders"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    Path("shop.json").write_text(SHOP)
    Path("app.yml").write_text(GOOD)


async def reload_fails(app, text):
    Path("app.yml").write_text(text)
    with pytest.raises(ConfigError):
        await app.reload()


@pytest.mark.parametrize(
    "mistake",
    [
        ("timeout: 30", "timeuot: 30"),
        ("timeout: 30", "timeout: soon"),
        ("timeout: 30", "timeout: 30\n      skills: {a: b}"),
        ("ada: {token: a,", "dan: {tokn: d}\n          ada: {token: a,"),
        ("tools: {", "tool: {"),
    ],
)
async def test_a_mistake_in_a_file_does_not_hold_back_that_files_removals(mistake):
    kept = [line for line in GOOD.splitlines(keepends=True) if not line.lstrip().startswith(("cy:", "old:"))]
    text = "".join(kept).replace("[shop, old]", "[shop]").replace("b, scopes: [write]", "b, scopes: [read]")
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "a") as ada, connect(url, "b") as bob:
        for _ in range(2):
            await reload_fails(app, text.replace(*mistake))
            await assert_refused(url, "c")
            assert await names(bob) == {"shop_orders"}
            assert await names(ada) == {"shop_orders", "shop_refund"}


@pytest.mark.parametrize(
    "mistake",
    [
        ("users:", "userz:"),
        ("expose:", "exposed:"),
        ("servers:", "servrs:"),
        ("a, scopes:", "a, scope:"),
        ("          ada:", "        ada:"),
        ("          cy:", "        cy:"),
        ("[shop, old]", "[shop, odl]"),
    ],
)
async def test_a_misspelled_or_misplaced_key_takes_nothing_away(mistake):
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "a") as ada, connect(url, "c") as cy:
        await reload_fails(app, GOOD.replace(*mistake))
        assert await names(ada) == ALL
        assert await names(cy) == ALL - {"shop_refund"}


async def test_a_childs_credentials_are_blanked_in_its_stderr():
    code = "import os, sys; from aifei.mcp import Server\n"
    code += "print(*map(os.environ.get, ['OWN_TOKEN', 'FOLDER', 'PRIVATE_KEY']), file=sys.stderr, flush=True)\n"
    code += "s = Server(); s.tool(lambda: 1, name='one'); s.run()"
    lines, server = [], Server("gateway")
    env = {"FOLDER": "/srv/shared", "PRIVATE_KEY": "first-line-of-the-key\nsecond-line-of-the-key"}
    child = Client.stdio(sys.executable, "-c", code, env=env, on_stderr=lines.append)
    server.mount(child, prefix="up", env=lambda user: {"OWN_TOKEN": f"key-of-{user.id}"})
    async with server, Client.local(server, user=User("ada")) as ada:
        await ada.call_tool("up_one")
        await until(lambda: len(lines) == 2)
    assert lines == ["[up] [hidden] /srv/shared [hidden]", "[up] [hidden]"]


@pytest.mark.parametrize("era", ["2026-07-28", "2025-11-25"])
async def test_a_call_that_a_block_ends_has_its_id_and_a_reason(era):
    server, started = Server("s", authorize=lambda request: "bob", audit="audit.jsonl"), asyncio.Event()

    @server.tool
    async def work() -> None:
        started.set()
        await asyncio.Event().wait()

    async with serving(server.asgi()) as url, connect(url, "b", protocol=era) as bob:
        call = asyncio.ensure_future(bob.call_tool("work"))
        await started.wait()
        await server.block_user("bob")
        with pytest.raises(McpError, match="withdrawn") as raised:
            await call
    [line] = [it for it in map(json.loads, Path("audit.jsonl").read_text().splitlines()) if it["name"] == "work"]
    assert (line["outcome"], line["reason"]) == ("cancelled", "forbidden")
    assert str(raised.value).count(f"(call id {line['id']})") == 1


def test_lock_says_what_to_do_when_nobody_has_entered_a_key():
    servers = {"git": {"command": [sys.executable, "-c", ""], "env": {"TOKEN": "${user.secrets.git}"}}}
    server = {"expose": ["git"], "auth": {"users": {"ada": "a"}}}
    Path("app.yml").write_text(json.dumps({"ai": {"mcp": {"servers": servers, "server": server}}}))
    done = subprocess.run([sys.executable, "-m", "aifei", "lock"], capture_output=True, text=True)
    assert done.returncode == 3 and "running gateway" in done.stderr and "--skip git" in done.stderr
    assert not Path("app.lock").exists()


CHILD = """
import asyncio, os
from aifei.mcp import Context, Server
server = Server("git")
server.tool(lambda: os.environ["TOKEN"].upper(), name="token")
server.tool(lambda: os._exit(1), name="crash")
@server.tool
async def wait(ctx: Context) -> None:
    await ctx.progress(1)
    await asyncio.Event().wait()
server.run()
"""


def serve_git_with_keys(**more):
    servers = {"git": {"command": [sys.executable, "-c", CHILD], "env": {"TOKEN": "${user.secrets.git}"}}}
    server = {"expose": ["git"], "metrics": True, "auth": {"users": {"ada": {"token": "a", "scopes": "aifei:metrics"}}}}
    server |= more
    Path("app.yml").write_text(json.dumps({"ai": {"mcp": {"servers": servers, "server": server}}}))


def browser():
    return aiohttp.ClientSession(headers={"Authorization": "Bearer a"}, cookie_jar=aiohttp.CookieJar(unsafe=True))


async def on_account_page(url, **form):
    page = f"{url}/account"
    async with browser() as session:
        ticket = re.search(r'name="ticket" value="([^"]+)"', await (await session.get(page)).text())[1]
        assert (await session.post(page, data={"ticket": ticket, "name": "git", **form})).status == 200


async def is_up(url):
    async with browser() as session:
        text = await (await session.get(f"{url}/metrics")).text()
    return bool(float(re.search(r"(?m)^aifei_upstream_up\{.*\} (.*)", text)[1]))


async def test_keys_outlast_a_restart_of_several_workers():
    serve_git_with_keys()
    async with on_a_port("app.yml", workers=2) as (_, root):
        await on_account_page(root, do="save-key", value="key-of-ada")
    async with on_a_port("app.yml", workers=2) as (_, root), connect(root, "a") as ada:
        assert (await ada.call_tool("git_token")).text == "KEY-OF-ADA"


async def test_one_users_key_is_no_outage_and_a_real_ones_end_is_logged(caplog):
    serve_git_with_keys()
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "a") as ada:
        assert await names(ada) == {"git_enter_key"} and "left out" not in caplog.text
        await on_account_page(url, do="save-key", value="key-of-ada")
        assert "unavailable" in (await ada.call_tool("git_crash")).text
        assert not (await ada.call_tool("git_token")).is_error
        assert caplog.text.count("answers again") == 1

        started = asyncio.Event()
        call = asyncio.ensure_future(ada.call_tool("git_wait", on_progress=lambda *_: started.set()))
        await started.wait()
        await on_account_page(url, do="remove-key")
        assert "your credential" in (text := (await call).text) and "may have run" in text
        assert await is_up(url)


async def test_a_store_that_is_away_during_a_call_is_not_blamed_on_the_tool():
    server = Server("s", audit="audit.jsonl")

    @server.tool
    def work() -> None:
        raise RpcError(50300, "The server cannot use its Redis.")

    async with server, Client.local(server) as client:
        assert (await client.call_tool("work")).is_error
    assert json.loads(Path("audit.jsonl").read_text())["reason"] == "busy"


@pytest.mark.parametrize("more", [{}, {"baseUrl": "http://127.0.0.1"}])
async def test_keys_and_blocks_carry_over_when_redis_is_added(redis, more):  # noqa: F811
    serve_git_with_keys()
    async with App.load() as app, serving(app.asgi()) as url:
        await on_account_page(url, do="save-key", value="key-of-ada")
        await app.server.block_user("ada")
    serve_git_with_keys(redis=redis, **more)
    async with App.load() as app, serving(app.asgi()) as url:
        with pytest.raises(McpError, match="blocked"):
            await connect(url, "a").list_tools()
        await app.server.unblock_user("ada")
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "a") as ada:
        assert (await ada.call_tool("git_token")).text == "KEY-OF-ADA"
        if not more:  # The page's forms are for the base URL.
            await on_account_page(url, do="remove-key")
            assert "enter their key" in (await ada.call_tool("git_token")).text
