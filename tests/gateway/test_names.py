"""The names and URIs under which a gateway serves its upstreams, and the overrides of their tools."""

import asyncio

import pytest

from aifei.mcp import Client, Context, Override, ResourceLink, RpcError, Server, User
from tests.support import free_port, serving, until
from tests.ways import HANDSHAKE, STATELESS


@pytest.fixture(params=["remote", "in process"])
def as_upstream(request):
    return Client.local if request.param == "remote" else lambda server: server


def tracker():
    server = Server("tracker")

    @server.tool(tags=["write"], meta={"fastmcp": {"tags": ["write"]}})
    def create_issue(repo: str, title: str) -> str:
        return f"{repo}: {title}"

    server.tool(lambda: "listed", name="list_issues")
    return server


async def test_an_override_renames_describes_and_fixes(as_upstream):
    gateway = Server()
    override = Override(name="file_bug", description="File a bug.", fixed={"repo": "acme/app"}, scopes=["write"])
    gateway.mount(as_upstream(tracker()), prefix="gh", tools={"create_issue": override})
    async with gateway, Client.local(gateway, user=User("a", {"write"})) as client, Client.local(gateway) as guest:
        tool = (await client.list_tools())[0]
        assert (tool.name, tool.description, "repo" in str(tool.input_schema)) == ("gh_file_bug", "File a bug.", False)
        assert (await client.call_tool("gh_file_bug", {"title": "Crash"})).text == "acme/app: Crash"
        for spelling in ("repo", "REPO"):
            result = await client.call_tool("gh_file_bug", {"title": "Crash", spelling: "other/app"})
            assert result.is_error and "Unknown argument" in result.text
        for caller, name, why in (client, "gh_create_issue", "Unknown tool"), (guest, "gh_file_bug", "scopes: write"):
            with pytest.raises(RpcError, match=why):
                await caller.call_tool(name, {"title": "Crash"})


async def test_a_tool_with_fixed_arguments_learns_that_it_was_cancelled(as_upstream):
    inner, started, seen = Server("inner"), asyncio.Event(), []

    @inner.tool
    async def wait(repo: str, ctx: Context) -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            seen.append(ctx.cancelled)

    gateway = Server()
    gateway.mount(as_upstream(inner), tools={"wait": Override(fixed={"repo": "acme/app"})})
    async with gateway, Client.local(gateway) as client:
        call = asyncio.create_task(client.call_tool("wait"))
        await started.wait()
        call.cancel()
        await until(lambda: seen)
    assert seen == [True]


async def test_a_misspelled_override_is_logged_and_opens_nothing(as_upstream, caplog):
    gateway = Server()
    gateway.mount(
        as_upstream(tracker()), tools={"create_issue": Override(fixed={"rep": "a"}), "list_isues": Override()}
    )
    async with gateway, Client.local(gateway) as client:
        assert [tool.name for tool in await client.list_tools()] == ["list_issues"]
    assert "did you mean 'repo'" in caplog.text and "did you mean 'list_issues'" in caplog.text


async def test_rules_may_name_tags(as_upstream):
    gateway = Server()
    gateway.mount(as_upstream(tracker()), prefix="ro", deny=["tag:write"])
    gateway.mount(as_upstream(tracker()), prefix="rw", allow=["tag:write"])
    async with gateway, Client.local(gateway) as client:
        assert [tool.name for tool in await client.list_tools()] == ["ro_list_issues", "rw_create_issue"]


async def test_an_upstreams_search_does_not_get_around_deny(as_upstream):
    inner, gateway = Server(search=True), Server()
    inner.tool(lambda: "dropped", name="drop")
    gateway.mount(as_upstream(inner), deny=["drop"])
    async with gateway, Client.local(gateway) as client:
        with pytest.raises(RpcError, match="Unknown tool"):
            await client.call_tool("call_tool", {"name": "drop"})


async def test_limits_of_a_mount_count_all_its_tools(as_upstream):
    inner, gateway = tracker(), Server()

    @inner.tool
    async def hang():
        await asyncio.Event().wait()

    gateway.mount(as_upstream(inner), prefix="gh", rate_limit="2/day", tools={"hang": Override(timeout=0.05)})
    async with gateway, Client.local(gateway) as client:
        results = [await client.call_tool(f"gh_{name}") for name in ("hang", "list_issues", "list_issues")]
    assert "timeout" in results[0].text and results[1].text == "listed" and "Too many calls" in results[2].text


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"prefx": "a"}, "Did you mean `prefix`"),
        ({"rate_limit": "often"}, "often"),
        ({"tools": {"a": {"name": "b"}}}, "must be an Override"),
        ({"timeout": -1}, "timeout"),
        ({"headers": {"a": "b"}}, "function of the user"),
        ({"env": lambda user: {}}, "Client.stdio"),
    ],
)
def test_a_bad_option_fails_at_once(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        Server().mount(Client.http("http://127.0.0.1/mcp"), **options)


async def test_long_names_are_cut_and_stay_distinct(as_upstream):
    inner, gateway = Server(), Server()
    for ending in "ab":
        inner.tool(lambda ending=ending: ending, name="n" * 40 + ending)
    gateway.mount(as_upstream(inner), prefix="io.github.example/" + "p" * 50)
    async with gateway, Client.local(gateway) as client:
        tools = await client.list_tools()
        assert [(len(it.name), (await client.call_tool(it.name)).text) for it in tools] == [(64, "a"), (64, "b")]


def database(name):
    server = Server("database")
    server.resource("db://customers")(lambda: name)
    server.resource("rows://{id}", complete={"id": [name]})(lambda id: f"{name} {id}")
    server.resource(f"own://{name}")(lambda: name)

    @server.tool
    def export(uri: str = "db://customers"):
        if uri.startswith("report"):
            server.resource(uri)(lambda: name)
        return ResourceLink(uri, "rows")

    return server


async def follow(client, tool, **arguments):
    link = (await client.call_tool(tool, arguments)).content[0].uri
    [contents] = (await client.read_resource(link)).contents
    assert contents.uri == link
    return contents.text


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_colliding_uris_each_stay_reachable(as_upstream, era):
    gateway, servers, updates = Server(), {name: database(name) for name in ("prod", "staging")}, []
    for name, server in servers.items():
        gateway.mount(as_upstream(server), prefix=name)
    async with gateway, Client.local(gateway, protocol=era, on_resource_updated=updates.append) as client:
        listed = {it.uri: (await client.read_resource(it.uri)).text for it in await client.list_resources()}
        assert listed == {
            "db://customers": "prod",
            "own://prod": "prod",
            "db://~staging/customers": "staging",
            "own://staging": "staging",
        }
        for name, template in zip(servers, await client.list_resource_templates(), strict=True):
            assert (await client.read_resource(template.uri_template.format(id=7))).text == f"{name} 7"
            assert (await client.complete(template.uri_template, "id")).values == [name]
            assert await follow(client, f"{name}_export") == name
            assert await follow(client, f"{name}_export", uri="rows://7") == f"{name} 7"
        await client.subscribe("db://~staging/customers")
        await client.subscribe("own://prod")
        await servers["prod"].notify_resource_updated("db://customers")
        await servers["staging"].notify_resource_updated("own://prod")
        await servers["staging"].notify_resource_updated("db://customers")
        await until(lambda: updates)
        assert updates == ["db://~staging/customers"]


async def test_a_link_holds_when_an_earlier_upstream_gets_its_uri_later():
    gateway, port = Server(), free_port()
    gateway.mount(Client.http(f"http://127.0.0.1:{port}/mcp"), prefix="prod")
    gateway.mount(database("staging"), prefix="staging")
    async with gateway, Client.local(gateway) as client:
        links = [(await client.call_tool("staging_export")).content[0].uri]
        async with serving(database("prod").asgi(), port):
            await until(lambda: "prod_export" in gateway.tools)
            links.append((await client.call_tool("staging_export", {"uri": "report://1"})).content[0].uri)
            await client.call_tool("prod_export", {"uri": "report://1"})
            await until(lambda: "report://~staging/1" in gateway.resources)
            assert [(await client.read_resource(link)).text for link in links] == ["staging", "staging"]


async def test_a_link_to_the_web_stays_as_it_is():
    gateway = Server()
    for name in ("prod", "staging"):
        gateway.mount(database(name), prefix=name)
    async with gateway, Client.local(gateway) as client:
        result = await client.call_tool("staging_export", {"uri": "https://example.com/a"})
        assert result.content[0].uri == "https://example.com/a"


async def test_a_removed_resource_cannot_be_read(as_upstream):
    gateway = Server()
    gateway.mount(as_upstream(database("prod")), name="prod")
    async with gateway, Client.local(gateway) as client:
        await client.list_resources()
        del gateway.resources["db://customers"]
        for uri in ("db://customers", "db://~prod/customers"):
            with pytest.raises(RpcError, match="not found"):
                await client.read_resource(uri)


async def test_skills_of_the_same_name_are_both_served(as_upstream, tmp_path):
    gateway = Server()
    for name in ("own", "a", "b"):
        (folder := tmp_path / name / "tidy").mkdir(parents=True)
        (folder / "SKILL.md").write_text(f"---\nname: tidy\ndescription: Tidy.\n---\n{name}")
        (server := gateway if name == "own" else Server()).add_skills(folder)
        if server is not gateway:
            gateway.mount(as_upstream(server), prefix=name)
    async with gateway, Client.local(gateway) as client:
        skills = await client.list_skills()
        assert [(await client.read_skill(skill)).text.split()[-1] for skill in skills] == ["own", "a", "b"]
        assert [await client.get_skill(skill.uri) for skill in skills] == skills


def app(name, helper):
    server = Server(name)
    server.resource("ui://app/page", mime_type="text/html;profile=mcp-app")(lambda: f"<p>{name}")
    server.tool(lambda: "shown", name="show", meta={"ui": {"resourceUri": "ui://app/page", "visibility": ["model"]}})
    for tool in (helper, "refresh"):
        server.tool(lambda: name, name=tool, meta={"ui": {"visibility": ["app"]}})
    return server


async def test_an_app_finds_its_page_and_its_tools(as_upstream):
    gateway = Server()
    gateway.mount(as_upstream(app("a", "sort")), prefix="a", deny=["sort"])
    gateway.mount(as_upstream(app("b", "zoom")), prefix="b")
    async with gateway, Client.local(gateway) as client:
        pages = [tool.meta["ui"]["resourceUri"] for tool in await client.list_tools() if tool.name.endswith("show")]
        assert pages == [resource.uri for resource in await client.list_resources()]
        assert [(await client.read_resource(page)).text for page in pages] == ["<p>a", "<p>b"]
        assert pages[1].startswith("ui://") and (await client.call_tool("zoom")).text == "b"
        assert "io.modelcontextprotocol/ui" in client.server_capabilities["extensions"]
        for name, why in ("sort", "Unknown tool"), ("show", "Unknown tool"), ("refresh", "a_refresh or b_refresh"):
            with pytest.raises(RpcError, match=why):
                await client.call_tool(name)
