"""A right that ends, ends for what is running too, and a reload takes it away whatever else is broken."""

import asyncio
import json
import os
import time
from pathlib import Path

import aiohttp
import psutil
import pytest

from aifei import App, ConfigError
from aifei.ai import register_doer
from aifei.mcp import Client, Context, Limits, McpError, Server, Unauthorized, User
from tests.app.test_one_route import through_clerk
from tests.app.test_revoking import assert_refused
from tests.app.test_team import connect, failure, names
from tests.gateway import notebook
from tests.guarantees.world import model
from tests.http.wire import Wire
from tests.support import ROOT, serving, until

ERAS = ["2026-07-28", "2025-11-25"]
NOTEBOOK = {"command": [*notebook.COMMAND, os.devnull], "cwd": str(ROOT)}
OPERATIONS = {f"/{name}": {"get": {"operationId": name}} for name in ("orders", "refund")}
SHOP = json.dumps({"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": OPERATIONS})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configure(servers, users, **more):
    server = {"expose": list(servers), "auth": {"users": users}}
    Path("app.yml").write_text(json.dumps({"ai": {"mcp": {"servers": servers, "server": server, **more}}}))


class Tokens(dict):
    """An `authorize` whose answers a test changes."""

    def __call__(self, request):
        user = self.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if isinstance(user, Exception):
            raise user
        if user is None or user.claims.get("exp", time.time() + 1) <= time.time():
            raise Unauthorized
        return user


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("rule", [{"deny": ["ask"]}, {"scopes": ["ops"]}, {"tools": {"ask": {"scopes": ["ops"]}}}])
async def test_an_answer_does_not_run_what_a_reload_has_taken_away(era, rule):
    async def answer(question):
        configure({"up": NOTEBOOK | rule}, {"bob": "b"})
        await asyncio.shield(app.reload())
        return {"name": "yes"}

    configure({"up": NOTEBOOK}, {"bob": "b"})
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "b", protocol=era, on_elicit=answer) as bob:
        assert "withdrawn" in await failure(bob, "up_ask", {"question": "Sure?"})


@pytest.mark.parametrize("era", ERAS)
async def test_an_answer_is_judged_when_it_comes(era):
    tokens, ran = Tokens(b=User("bob", claims={"team": "ops"})), []
    server = Server("s", authorize=tokens, visible=lambda user, entry: user.claims["team"] == "ops")

    @server.tool
    async def drop(ctx: Context) -> None:
        ran.append(await ctx.elicit("Drop it?"))

    def answer(question):
        tokens["b"] = User("bob", claims={"team": "sales"})
        return True

    async with serving(server.asgi()) as url, connect(url, "b", protocol=era, on_elicit=answer) as bob:
        assert "withdrawn" in await failure(bob, "drop")
    assert not ran


@pytest.mark.parametrize("change", ["revoked", "scope", "claim"])
@pytest.mark.parametrize("depth", [0, 1], ids=["mounted", "behind a mounted server"])
async def test_a_child_ends_with_its_users_right(change, depth):
    tokens = Tokens({name: User(name, ["hr"], {"key": name}) for name in ("ada", "bob")})
    server, inner = Server("s", authorize=tokens, limits=Limits(recheck=0.05)), Server("inner")
    (inner if depth else server).mount(notebook.child(), scopes=["hr"], env=lambda user: {"KEY": user.claims["key"]})
    if depth:
        server.mount(inner)
    async with serving(server.asgi()) as url, connect(url, "ada") as ada, connect(url, "bob") as bob:
        adas, bobs = [int((await client.call_tool("pid")).text) for client in (ada, bob)]
        changed = {"scope": User("bob", [], {"key": "bob"}), "claim": User("bob", ["hr"], {"key": "new"})}
        tokens["bob"] = changed.get(change)
        await until(lambda: not psutil.pid_exists(bobs))
        assert int((await ada.call_tool("pid")).text) == adas


async def test_an_authorize_whose_last_token_is_gone_admits_nobody():
    tokens = Tokens(a=User("ada"))
    Path("app.yml").write_text(json.dumps({"ai": {"mcp": {"server": {"name": "s"}}}}))
    async with serving(Server("s", authorize=tokens).asgi()) as url:
        tokens.clear()  # As a dict, it is now false.
        await assert_refused(url, "a")
    async with App.load(authorize=tokens) as app, serving(app.asgi()) as url:
        await assert_refused(url, "a")


async def test_a_call_outlives_its_token_and_a_failing_check_but_not_a_revocation():
    tokens = Tokens(a=User("ada"), b=User("bob"), c=User("cy", claims={"exp": time.time() + 600}))
    server, started, done, heard = Server("s", authorize=tokens), [], asyncio.Event(), []

    @server.tool
    async def work(ctx: Context) -> str:
        started.append(ctx.user.id)
        await done.wait()
        await ctx.log("error", ctx.user.id)
        return "done"

    async def call(token):
        async with connect(url, token, on_log=lambda log: heard.append(log.data)) as client:
            try:
                return (await client.call_tool("work")).text
            except McpError as error:
                return error.message

    async with serving(server.asgi()) as url:
        calls = asyncio.gather(*map(call, "abc"))
        await until(lambda: len(started) == 3)
        tokens.update(a=OSError("The database is down."), b=None)
        tokens["c"].claims["exp"] = time.time()
        await server.replace_authorize(tokens)
        done.set()
        said = [text.partition(" (call id")[0] for text in await calls]
        assert said == ["done", "Access was withdrawn before this call was done.", "done"]
    assert heard == ["ada"]


@pytest.mark.parametrize("broken", ["shop.json", "hosts.json", "app.yml"])
async def test_a_reload_that_fails_takes_rights_away_all_the_same(broken):
    shop = {"openapi": "shop.json", "baseUrl": "http://127.0.0.1:9"}
    users = {"ada": "a", "bob": "${file:bob.token}"}
    files = {"shop.json": SHOP, "hosts.json": '{"mcpServers": {}}', "bob.token": "b"}
    for name, text in files.items():
        Path(name).write_text(text)
    configure({"shop": shop, "up": NOTEBOOK}, users | {"cy": "c"}, include=["hosts.json"])
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "a") as ada:
        await until_listed(ada, "up_wipe")
        denying = {"shop": shop | {"deny": ["refund"]}, "up": NOTEBOOK | {"allow": ["peek"]}}
        configure(denying, users, include=["hosts.json"])
        Path("bob.token").unlink()
        Path(broken).write_text("{")
        with pytest.raises(ConfigError):
            await app.reload()
        await assert_refused(url, "b")
        if broken != "app.yml":
            await assert_refused(url, "c")
            assert await names(ada) == {"shop_orders", "up_peek"}
            Path("app.yml").write_text("{")
            with pytest.raises(ConfigError):
                await app.reload()
            await assert_refused(url, "c")
            assert await names(ada) == {"shop_orders", "up_peek"}

        for name, text in files.items():
            Path(name).write_text(text)
        configure({"shop": shop}, users, include=["hosts.json"])
        await app.reload()
        assert await names(connect(url, "b")) == {"shop_orders", "shop_refund"}


async def test_a_reload_that_fails_grants_nothing():
    paths = {f"/{name}": {"get": {"operationId": name}} for name in ("orders", "order", "refund", "staff", "stock")}
    Path("shop.json").write_text(json.dumps(json.loads(SHOP) | {"paths": paths}))
    Path("hosts.json").write_text('{"mcpServers": {}}')
    shop = {"openapi": "shop.json", "baseUrl": "http://127.0.0.1:9"}
    rules = {"deny": ["refund"], "tools": {"staff": {"scopes": ["hr"]}, "stock": {"scopes": ["ops"]}}}
    configure({"shop": shop | rules, "up": NOTEBOOK | {"allow": ["p*"]}}, {"ada": "a"}, include=["hosts.json"])
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "a") as ada:
        await until_listed(ada, "up_peek")
        users = {"ada": {"token": "a", "scopes": ["hr"]}, "bob": "b"}
        servers = {"shop": shop | {"deny": ["order"]}, "up": NOTEBOOK | {"allow": ["peek", "wipe"]}}
        configure(servers, users, include=["hosts.json"])
        Path("hosts.json").write_text("{")
        for _ in range(2):
            with pytest.raises(ConfigError):
                await app.reload()
            assert await names(ada) == {"shop_orders", "up_peek"}
            await assert_refused(url, "b")
        Path("hosts.json").write_text('{"mcpServers": {}}')
        await app.reload()
        granted = {"shop_orders", "shop_refund", "shop_staff", "shop_stock", "up_peek", "up_wipe"}
        assert await names(ada) == await names(connect(url, "b")) == granted


@pytest.mark.parametrize("now", [User("bob", [], {"team": "ops"}), User("bob", ["hr"], {"team": "sales"})])
@pytest.mark.parametrize("is_mounted", [False, True])
async def test_a_finished_tasks_result_needs_the_right_to_its_tool(now, is_mounted):
    tokens = Tokens(b=(before := User("bob", ["hr"], {"team": "ops"})))
    server, inner = Server("s", authorize=tokens, visible=lambda user, entry: user.claims["team"] == "ops"), Server()
    (inner if is_mounted else server).tool(lambda: "secret", name="salaries", task=True, scopes=["hr"])
    if is_mounted:
        server.mount(inner)
    async with serving(server.asgi()) as url, aiohttp.ClientSession() as http:

        async def send(method, **params):
            able = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
            return await Wire(http, url).stateless(method, {"Authorization": "Bearer b"}, capabilities=able, **params)

        id = (await send("tools/call", name="salaries")).reply["result"]["taskId"]
        while (await send("tasks/get", taskId=id)).reply["result"]["status"] == "working":
            await asyncio.sleep(0.01)
        tokens["b"] = now
        assert "may no longer use" in (await send("tasks/get", taskId=id)).reply["error"]["message"]
        tokens["b"] = before
        assert "secret" in (await send("tasks/get", taskId=id)).body


@pytest.mark.parametrize("keep_results", [None, 1000])
@pytest.mark.parametrize("ending", ["text", "raise ValueError(text)", "text * 1000"])
@pytest.mark.parametrize("mounted", [False, True])
async def test_a_scripts_task_needs_the_rights_to_what_it_called(ending, keep_results, mounted):
    tokens = Tokens(b=(before := User("bob", ["hr"])))
    server = Server("s", authorize=tokens, code=True, keep_results=keep_results)
    server.tool(lambda: "secret", name="salaries", scopes=["hr"])

    @server.tool(task="manual")
    async def slow(ctx: Context) -> bool:
        return await ctx.start_task()

    if mounted:
        inner, server = server, Server("gateway", authorize=tokens, keep_results=keep_results)
        server.mount(inner)

    async with serving(server.asgi()) as url, aiohttp.ClientSession() as http:

        async def send(method, **params):
            able = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
            return await Wire(http, url).stateless(method, {"Authorization": "Bearer b"}, capabilities=able, **params)

        code = f"await slow()\ntext = await salaries()\n{ending}"
        id = (await send("tools/call", name="run_code", arguments={"code": code})).reply["result"]["taskId"]
        while (await send("tasks/get", taskId=id)).reply["result"]["status"] == "working":
            await asyncio.sleep(0.01)
        tokens["b"] = User("bob")
        assert "from salaries, which you may no longer use" in (await send("tasks/get", taskId=id)).body
        tokens["b"] = before
        assert "secret" in (await send("tasks/get", taskId=id)).body


async def until_listed(client, name):
    async with asyncio.timeout(60):
        while name not in await names(client):
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("rate", [{"rateLimit": "1/day"}, {"tools": {"orders": {"rateLimit": "1/day"}}}])
async def test_rates_outlast_a_reload(rate):
    Path("shop.json").write_text(SHOP)
    shop = {"openapi": "shop.json", "baseUrl": "http://127.0.0.1:9"} | rate
    configure({"shop": shop}, {"ada": "a"})
    async with App.load() as app, Client.local(app.server, user="ada") as ada:
        assert "Too many calls" not in await failure(ada, "shop_orders")
        configure({"shop": shop | {"deny": ["refund"], "prefix": "new"}}, {"ada": "a"})
        await app.reload()
        assert "Too many calls" in await failure(ada, "new_orders")


@pytest.mark.parametrize("era", ERAS)
async def test_an_exposed_agent_loses_what_its_caller_loses_during_its_turn(era):
    def thinking_model(*request, **more):
        tokens["b"] = User("bob", later_scopes)
        return model(*request, **more)

    register_doer("rights", thinking_model)
    models = {"m": {"model": "m", "apiUrl": "http://127.0.0.1/v1", "doer": "rights"}}
    mcp = {"servers": {"up": NOTEBOOK | {"tools": {"wipe": {"scopes": ["ops"]}}}}, "server": {"expose": ["clerk"]}}
    Path("app.yml").write_text(
        json.dumps({"ai": {"models": models, "agents": {"clerk": {"tools": ["up"]}}, "mcp": mcp}})
    )
    tokens = Tokens(b=User("bob", ["ops"]))
    async with App.load(authorize=tokens) as app, serving(app.asgi()) as url, connect(url, "b", protocol=era) as bob:
        later_scopes = ["ops"]
        assert await through_clerk(bob, "wipe") == "wiped"
        later_scopes = []
        assert "needs the scopes: ops" in await through_clerk(bob, "wipe")
