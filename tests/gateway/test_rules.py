"""What `allow`, `deny`, overrides and `visible` leave of an upstream's resources, prompts and tools."""

import json

import aiohttp
import pytest
import redis

from aifei.mcp import Client, Override, ResourceLink, RpcError, Server, User
from tests.support import serving, until
from tests.workers.fleet import Fleet

kinds = pytest.mark.parametrize("reach", [lambda server: server, Client.local], ids=["nested", "remote"])


def drive():
    server = Server("drive")
    server.add_ui("ui://viewer", html="<p>viewer</p>")
    server.add_ui("ui://editor", html="<p>editor</p>")
    server.resource("doc://readme")(lambda: "readme")
    server.resource("doc://salaries")(lambda: "salaries")
    server.resource("file://{name}")(lambda name: name)
    server.prompt(lambda: "Sum it up.", name="summary")
    server.prompt(lambda: "Write it.", name="draft")
    server.tool(lambda: ResourceLink(uri="file://report", name="report"), name="read_report", ui="ui://viewer")
    server.tool(lambda: "", name="write", ui="ui://editor")
    return server


async def readable(client):
    found = set()
    for uri in ("ui://viewer", "ui://editor", "doc://readme", "doc://salaries", "file://report", "file://other"):
        try:
            await client.read_resource(uri)
            found.add(uri.partition("//")[2])
        except RpcError:
            pass
    return found | {prompt.name for prompt in await client.list_prompts()}


@kinds
async def test_an_allowed_tool_keeps_its_page_and_its_links_and_nothing_else_is_served(reach):
    gateway = Server("gateway")
    gateway.mount(reach(drive()), allow=["read_*"])
    async with gateway, Client.local(gateway, user="ada") as ada, Client.local(gateway, user="bob") as bob:
        assert [it.uri for it in await ada.list_resources()] == ["ui://viewer"]
        assert await readable(ada) == {"viewer"}
        await ada.call_tool("read_report")
        assert await readable(ada) == {"viewer", "report"}
        assert await readable(bob) == {"viewer"}
        with pytest.raises(RpcError, match="Unknown prompt"):
            await ada.get_prompt("draft")


@kinds
@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ({"allow": ["resource:doc://read*", "prompt:summary"]}, "readme summary"),
        ({"allow": ["resource:*", "prompt:*"]}, "viewer editor readme salaries report other summary draft"),
        (
            {"deny": ["resource:doc://sal*", "resource:file://other", "prompt:d*"]},
            "viewer editor readme report summary",
        ),
    ],
)
async def test_resources_and_prompts_have_rules(reach, rules, left):
    gateway = Server("gateway")
    gateway.mount(reach(drive()), **rules)
    async with gateway, Client.local(gateway) as client:
        assert await readable(client) == set(left.split())


@kinds
@pytest.mark.parametrize("override", [Override(scopes=["ops"]), Override(fixed={"table": "scratch"})])
async def test_a_guarded_tool_is_not_served_unguarded_under_a_new_name(reach, override):
    upstream, changed = Server("db"), []
    upstream.tool(lambda: "", name="look")
    upstream.tool(lambda table: "", name="drop")

    def gateway():
        server = Server("gateway")
        server.mount(reach(upstream), tools={"drop": override})
        return server

    async with (
        gateway() as running,
        Client.local(running, user="bob", on_tools_changed=lambda: changed.append(1)) as bob,
    ):
        assert "look" in [tool.name for tool in await bob.list_tools()]
        changed.clear()
        del upstream.tools["drop"]
        upstream.tool(lambda table: "", name="drop_table")
        await until(lambda: changed)
        assert [tool.name for tool in await bob.list_tools()] == ["look"]
        with pytest.raises(RpcError, match="Unknown tool"):
            await bob.call_tool("drop_table", {"table": "orders"})
        async with gateway() as restarted, Client.local(restarted, user="bob") as again:
            assert await again.list_tools() == []


@kinds
async def test_an_upstreams_call_tool_does_not_get_around_visible(reach):
    upstream, gateway = Server("db", search=True), Server("gateway", visible=lambda user, entry: entry.name != "drop")
    upstream.tool(lambda: "dropped", name="drop")
    gateway.mount(reach(upstream))
    async with gateway, Client.local(gateway) as client:
        with pytest.raises(RpcError, match="Unknown tool"):
            await client.call_tool("call_tool", {"name": "drop"})


async def test_a_visible_that_is_an_empty_table_hides_everything():
    class Shown(set):
        def __call__(self, user, entry):
            return entry.name in self

    server = Server("s", visible=Shown())
    server.tool(lambda: "dropped", name="drop")
    async with server, Client.local(server) as client:
        assert await client.list_tools() == []


async def test_metrics_need_their_scope_and_name_nothing_of_one_user():
    def authorize(request):
        return User(name := request.headers["x-user"], ["aifei:metrics"] if name == "scraper" else [])

    gateway = Server("gateway", metrics=True, authorize=authorize)
    async with serving(drive().asgi()) as upstream:
        gateway.mount(Client.http(f"{upstream}/mcp"), name="drive", headers=lambda user: {"x-user": user.id})
        async with serving(gateway.asgi()) as url, aiohttp.ClientSession() as http:
            async with Client.http(f"{url}/mcp", headers={"x-user": "ada"}) as ada:
                await ada.read_resource("doc://salaries")
            assert (await http.get(f"{url}/metrics", headers={"x-user": "ada"})).status == 403
            page = await (await http.get(f"{url}/metrics", headers={"x-user": "scraper"})).text()
    assert 'upstream="drive"' in page and "salaries" not in page


async def test_audit_details_have_no_credentials(tmp_path):
    server = Server("s", audit=tmp_path / "audit", audit_details=["arguments", "result"])

    @server.tool
    def create(name: str, password: int, secrets: list[str]) -> dict[str, str]:
        return {"name": name, "apiKey": "made-up-key"}

    async with server, Client.local(server) as client:
        await client.call_tool("create", {"name": "dan", "password": 123456789, "secrets": ["made-up-secret"]})
    line = (tmp_path / "audit").read_text()
    assert json.loads(line)["arguments"] == {"name": "dan", "password": "***", "secrets": ["***"]}
    assert "made-up" not in line and json.loads(line)["result"]["structuredContent"]["name"] == "dan"


async def test_every_worker_knows_a_link_and_its_stored_form_stays():
    def worker():
        server = Server("gateway")
        server.mount(drive(), name="drive", allow=["read_*"])
        server.configure(redis=fleet.redis_url)
        return server

    with Fleet(1) as fleet, redis.Redis.from_url(fleet.redis_url) as store:
        async with worker() as one, worker() as other:
            async with Client.local(one, user="ada") as here, Client.local(other, user="ada") as there:
                assert await readable(there) == {"viewer"}
                await here.call_tool("read_report")
                assert await readable(there) == {"viewer", "report"}
        (name,) = store.keys("*link:*")
        assert name.decode().endswith("link:1:a4a42345e349a20139352d9810b7df4c1295b4485d887d6d3e8269fffa0d4657")
        assert store.hgetall(name) == {b"tool": b"read_report"}
