"""A tool does not escape an override by a new name, whoever it is listed for and wherever the override stands."""

import asyncio
import json
import sys

import pytest
from aiohttp import web

from aifei import App
from aifei.mcp import Client, Override, RpcError, Server, User
from tests.oauth.issuer import answering
from tests.support import serving, until

GUARDS = [Override(scopes=["ops"]), Override(fixed={"table": "scratch"})]


def database(dropping, **options):
    """Only ada is shown the tool that drops."""
    server = Server("db", visible=lambda user, entry: entry.name == "look" or user.id == "ada", **options)
    server.tool(lambda: "seen", name="look")
    server.tool(lambda table: "dropped", name=dropping)
    return server


def by_header(request):
    return request.headers["x-user"]


def mounting(url, override):
    gateway = Server("gateway")
    gateway.mount(Client.http(f"{url}/mcp"), headers=lambda user: {"x-user": user.id}, tools={"drop": override})
    return gateway


async def names(client):
    return [tool.name for tool in await client.list_tools()]


async def assert_left_out(client):
    with pytest.raises(RpcError, match="Unknown tool"):
        await client.call_tool("drop_table", {"table": "orders"})
    assert "drop_table" not in await names(client)


@pytest.mark.parametrize("override", GUARDS)
async def test_at_an_upstream_with_a_credential_for_each_user(override):
    async with (
        serving(database("drop_table", authorize=by_header).asgi()) as url,
        mounting(url, override) as gateway,
        Client.local(gateway, user="ada") as ada,
    ):
        await assert_left_out(ada)


@pytest.mark.parametrize("override", GUARDS)
async def test_at_a_mounted_server_that_shows_each_user_other_tools(override):
    gateway = Server("gateway")
    gateway.mount(database("drop_table"), tools={"drop": override})
    async with gateway, Client.local(gateway, user="ada") as ada:
        await assert_left_out(ada)


async def test_a_user_who_is_not_shown_the_guarded_tool_gets_those_that_were_listed_beside_it():
    changed = []
    async with (
        serving(database("drop", authorize=by_header).asgi()) as url,
        mounting(url, GUARDS[0]) as gateway,
        Client.local(gateway, user=User("ada", ["ops"])) as ada,
        Client.local(gateway, user="bob", on_tools_changed=lambda: changed.append(1)) as bob,
    ):
        assert await names(bob) == []
        changed.clear()
        assert await names(ada) == ["look", "drop"]
        await until(lambda: changed)
        assert await names(bob) == ["look"]


@pytest.mark.parametrize("override", GUARDS)
async def test_under_the_servers_own_overrides(override):
    upstream, gateway, changed = Server("db"), Server("gateway", overrides={"drop": override}), []
    upstream.tool(lambda: "seen", name="look")
    upstream.tool(lambda table: "dropped", name="drop")
    gateway.mount(Client.local(upstream))
    async with gateway, Client.local(gateway, user="bob", on_tools_changed=lambda: changed.append(1)) as bob:
        assert "look" in await names(bob)
        changed.clear()
        del upstream.tools["drop"]
        upstream.tool(lambda table: "dropped", name="drop_table")
        await until(lambda: changed)
        await assert_left_out(bob)
        assert await names(bob) == ["look"]


async def test_in_a_document_that_also_has_a_broken_operation():
    paths = {"/drop": {"post": {"operationId": "drop_table"}}, "/broken": {"$ref": "#/nowhere"}}
    document = {"openapi": "3.1.0", "info": {"title": "db", "version": "1"}, "paths": paths}
    gateway = Server("gateway")
    gateway.add_api(document, base_url="http://127.0.0.1:9", tools={"drop": GUARDS[0]})
    async with gateway, Client.local(gateway, user="bob") as bob:
        await assert_left_out(bob)


def shop(*operations):
    paths = {f"/{name}": {"post": {"operationId": name}} for name in operations}
    return {"openapi": "3.1.0", "info": {"title": "db", "version": "1"}, "paths": paths}


@pytest.mark.parametrize("kind", ["mount", "api"])
async def test_a_key_of_the_server_closes_the_source_with_its_prefix_from_the_start(kind):
    gateway = Server("gateway", overrides={"db_drop": GUARDS[0], "db_2_drop": GUARDS[0], "own_drop": GUARDS[0]})
    for prefix, tool in ("db", "drop_table"), ("db_2", "drop"), ("own", "look"):
        if kind == "api":
            gateway.add_api(shop(tool), base_url="http://127.0.0.1:9", prefix=prefix)
        else:
            (upstream := Server()).tool(lambda: "ran", name=tool)
            gateway.mount(Client.local(upstream), prefix=prefix)
    gateway.tool(lambda: "ran", name="own_drop")
    async with gateway, Client.local(gateway, user=User("ada", ["ops"])) as ada:
        assert sorted(await names(ada)) == ["db_2_drop", "own_drop", "own_look"]
        with pytest.raises(RpcError, match="Unknown tool"):
            await ada.call_tool("db_drop_table")


@pytest.mark.parametrize("place", ["entry", "server"])
async def test_a_pattern_stays_with_an_api_whose_document_is_read_again(place, tmp_path, caplog):
    async def answer(request):
        return web.json_response(shop(*operations))

    operations, guard = ["look", "drop"], {"*dro?": {"scopes": ["ops"]}}
    async with answering(answer) as url:
        entry = {"openapi": f"{url}/api.json", "baseUrl": url} | ({"tools": guard} if place == "entry" else {})
        server = {"expose": ["db"]} | ({"overrides": guard} if place == "server" else {})
        (file := tmp_path / "app.yml").write_text(
            json.dumps({"ai": {"mcp": {"servers": {"db": entry}, "server": server}}})
        )
        async with App.load(file) as app, Client.local(app.server, user="bob") as bob:
            assert await names(bob) == ["db_look"]
            operations[:] = "look", "drop_table"
            await app.reload()
            await until(lambda: "may have renamed" in caplog.text or "no tool" in caplog.text)
            assert await names(bob) == ["db_look"]


def add_upstream(gateway, kind, prefix, *tools, **options):
    if kind == "api":
        return gateway.add_api(shop(*tools), base_url="http://127.0.0.1:9", prefix=prefix, **options)
    upstream = Server()
    for tool in tools:
        upstream.tool(lambda: "ran", name=tool)
    gateway.mount(upstream if kind == "server" else Client.local(upstream), prefix=prefix, **options)
    return upstream


@pytest.mark.parametrize("kind", ["client", "server", "api"])
@pytest.mark.parametrize(
    ("key", "tool", "options", "served"),
    [
        ("drop", "drop_table", {}, ["own"]),
        ("drop", "drop", {}, ["db_drop", "own", "web_look"]),
        ("drop", "drop", {"deny": ["drop"]}, ["own", "web_look"]),
        ("drop", "x", {"tools": {"x": Override(name="drop")}}, ["db_drop", "own", "web_look"]),
        ("own", "x", {}, ["db_x", "own", "web_look"]),
        ("drop_*", "x", {}, ["db_x", "own", "web_look"]),
        ("tag:risky", "x", {}, ["db_x", "own", "web_look"]),
    ],
)
async def test_a_key_with_no_prefix_closes_all_upstreams_unless_a_source_has_it(kind, key, tool, options, served):
    gateway = Server("gateway", overrides={key: GUARDS[0]})
    add_upstream(gateway, kind, "web", "look")
    add_upstream(gateway, kind, "db", tool, **options)
    gateway.tool(lambda: "ran", name="own")
    async with gateway, Client.local(gateway, user=User("ada", ["ops"])) as ada:
        assert sorted(await names(ada)) == served


async def test_a_first_call_waits_for_the_upstream_that_has_a_key_with_no_prefix():
    async def slowly(request):
        await asyncio.sleep(0.1)
        return "ada"

    gateway = Server("gateway", overrides={"drop": GUARDS[0]})
    add_upstream(gateway, "client", "web", "look")
    async with serving(database("drop", authorize=slowly).asgi()) as url:
        gateway.mount(Client.http(f"{url}/mcp"), prefix="db")
        async with gateway, Client.local(gateway, user="bob") as bob:
            assert (await bob.call_tool("web_look")).text == "ran"


async def test_closed_upstreams_open_when_one_lists_the_tool():
    gateway, changed = Server("gateway", overrides={"drop": GUARDS[0]}), []
    add_upstream(gateway, "client", "web", "look")
    upstream = add_upstream(gateway, "client", "", "drop_table")
    async with gateway, Client.local(gateway, user="bob", on_tools_changed=lambda: changed.append(1)) as bob:
        await assert_left_out(bob)
        changed.clear()
        upstream.tool(lambda: "ran", name="drop")
        await until(lambda: changed)
        assert sorted(await names(bob)) == ["drop_table", "web_look"]


async def test_an_upstream_that_is_down_closes_no_other():
    gateway = Server("gateway", overrides={"drop": GUARDS[0]})
    add_upstream(gateway, "client", "web", "look")
    gateway.mount(Client.stdio(sys.executable, "-c", "pass"), prefix="db")
    async with gateway, Client.local(gateway, user="bob") as bob:
        await gateway.wait_for_upstreams()
        assert await names(bob) == ["web_look"]
