"""One user or upstream does not hold up the others, and limits hold for every source and method."""

import asyncio
import gc
import threading

import aiohttp
import pytest
from fastapi import FastAPI

from aifei.mcp import Client, Context, RpcError, Server, SyncContext, User
from aifei.mcp.server.catalog import views
from aifei.mcp.server.gateway.source import MountedSource
from aifei.search import Ranking
from tests.gateway import notebook
from tests.gateway.test_users import ERAS, connect, mounting
from tests.policies.test_policies import pair
from tests.support import serving, until

__all__ = ["connect", "pair"]


class Person:
    """Answers each question once `go` is set."""

    def __init__(self):
        self.asked, self.answered, self.go = 0, 0, asyncio.Event()

    async def answer(self, request):
        self.asked += 1
        await self.go.wait()
        self.answered += 1
        return True


@pytest.mark.parametrize("era", ERAS)
async def test_a_call_lends_its_place_while_it_asks_and_wins_it_back(pair, reach, era, request):
    (server, inner), order, finish, person = pair(max_concurrency=1), [], asyncio.Event(), Person()

    @inner.tool
    async def ask(ctx: Context):
        await ctx.elicit("Sure?")
        order.append("answered")

    @inner.tool
    async def work():
        order.append("began")
        await finish.wait()
        order.append("ended")

    ada = await reach("local", era, server, user=User("ada"), on_elicit=person.answer)
    bob = await reach("local", era, server, user=User("bob"))
    asking = asyncio.create_task(ada.call_tool("ask"))
    await until(lambda: person.asked)
    working = asyncio.create_task(bob.call_tool("work"))
    await until(lambda: order)
    person.go.set()
    await until(lambda: person.answered)
    await asyncio.wait([asking], timeout=0.1)
    finish.set()
    await asyncio.gather(asking, working)
    is_relayed = "mounted client" in request.node.name  # An upstream's answer never waits for a place.
    assert order == (["began", "answered", "ended"] if is_relayed else ["began", "ended", "answered"])

    person.go.clear()  # A call that is given up while it asks neither loses a place nor adds one.
    asking = asyncio.create_task(ada.call_tool("ask"))
    await until(lambda: person.asked == 2)
    asking.cancel()
    order.clear(), finish.clear()
    both = asyncio.gather(bob.call_tool("work"), bob.call_tool("work"))
    await until(lambda: order)
    await asyncio.wait([both], timeout=0.1)
    finish.set()
    await both
    assert order == ["began", "ended"] * 2


async def test_plain_functions_lend_their_threads_while_they_ask(connect):
    server, person = Server(), Person()

    @server.tool(max_concurrency=2)
    def ask(ctx: SyncContext):
        return ctx.elicit("Sure?")

    ada = await connect(server, "ada", on_elicit=person.answer)
    calls = asyncio.gather(*(ada.call_tool("ask") for _ in range(5)))
    await until(lambda: person.asked == 5)
    person.go.set()
    assert [result.text for result in await calls] == ["true"] * 5


async def test_a_function_on_one_thread_keeps_all_its_places(connect):
    inner, person = Server(), Person()

    @inner.tool(max_concurrency=1)
    def ask(ctx: SyncContext):
        ctx.elicit("Sure?")
        return threading.get_ident()

    ada = await connect(mounting(inner, max_concurrency=1), "ada", on_elicit=person.answer)
    calls = asyncio.gather(*(ada.call_tool("up_ask") for _ in range(3)))
    await until(lambda: person.asked)
    await asyncio.wait([calls], timeout=0.1)
    assert person.asked == 1
    person.go.set()
    assert len({result.text for result in await calls}) == 1


async def test_a_hung_upstream_does_not_delay_the_renewal_of_other_subscriptions(connect):
    gateway, tries, hanging, heard = Server(), [], [], []
    for name in ("slow", "quick"):
        inner = Server(name)
        inner.resource(f"{name}://it")(lambda: "it")
        gateway.mount(inner, name=name)

        @inner.middleware
        async def hold(ctx, call_next, name=name):
            if ctx.method == "resources/subscribe":
                tries.append(name)
                if hanging and name == "slow":
                    await asyncio.Event().wait()
            return await call_next(ctx)

    ada = await connect(gateway, "ada", on_resource_updated=heard.append)
    await ada.subscribe("slow://it")
    await ada.subscribe("quick://it")
    hanging.append(True)
    for number in range(2):
        before = tries.count("quick")
        gateway.resource(f"own://{number}")(lambda: "it")
        await until(lambda before=before: tries.count("quick") > before)


async def test_the_views_that_are_kept_have_a_bounded_size(connect, monkeypatch):
    def rankings():
        gc.collect()
        return sum(type(it) is Ranking for it in gc.get_objects())

    monkeypatch.setattr(views, "_MOST_ENTRIES", 40)
    inner, gateway = Server(), Server(search=True, visible=lambda user, entry: entry.name != f"t{user.id}")
    for number in range(20):
        inner.tool(lambda: "ran", name=f"t{number}")
    gateway.mount(inner)
    before = rankings()
    for number in [*range(18), 0]:
        client = await connect(gateway, str(number))
        assert (await client.call_tool("search_tools", {"query": "t19"})).structured["tools"][0]["name"] == "t19"
    assert rankings() - before <= 10


async def test_completion_has_the_timeout_and_a_rate_of_its_own(pair, connect):
    server, inner = pair(timeout=0.5, rate_limit="2/day")

    async def suggest(value, others):
        return ["oslo"] if value else await asyncio.Event().wait()

    inner.prompt(lambda city: city, name="trip", complete={"city": suggest})
    ada = await connect(server, "ada")
    assert (await ada.complete("trip", "city", "o")).values == ["oslo"]
    with pytest.raises(RpcError, match=r"\(timeout\)"):
        await ada.complete("trip", "city", "")
    with pytest.raises(RpcError, match=r"\(rate_limit\)"):
        await ada.complete("trip", "city", "o")
    assert (await ada.get_prompt("trip", {"city": "oslo"})).messages


async def test_getting_a_skill_counts_against_the_rate(pair, connect, tmp_path):
    server, inner = pair(rate_limit="1/day")
    (folder := tmp_path / "greet").mkdir()
    (folder / "SKILL.md").write_text("---\nname: greet\ndescription: Greets.\n---\nSay hello.\n")
    inner.add_skills(tmp_path)
    ada = await connect(server, "ada")
    [skill] = await ada.list_skills()
    assert (await ada.get_skill(skill.uri)).uri == skill.uri
    with pytest.raises(RpcError, match=r"\(rate_limit\)"):
        await ada.get_skill(skill.uri)


def api_with(operation):
    api = FastAPI(title="shop")
    api.get("/it", operation_id=operation)(lambda: "it")
    return api


async def test_two_apis_with_one_title_have_limits_of_their_own(connect):
    server = Server()
    for operation in ("first", "second"):
        server.add_api(api_with(operation), rate_limit="1/day")
    ada = await connect(server, "ada")
    assert [(await ada.call_tool(name)).is_error for name in ("first", "second") * 2] == [False, False, True, True]


async def test_metrics_name_the_api_of_a_call():
    server = Server("with-api", metrics=True)
    server.add_api(api_with("fetch"), rate_limit="1/day")
    async with serving(server.asgi()) as url, aiohttp.ClientSession() as http, Client.http(f"{url}/mcp") as client:
        await client.call_tool("fetch")
        await client.call_tool("fetch")
        page = await (await http.get(f"{url}/metrics")).text()
    tail = 'server="with-api",upstream="shop"} 1.0'
    assert [line for line in page.splitlines() if line.startswith("aifei_calls_total")] == [
        f'aifei_calls_total{{method="tools/call",name="fetch",outcome="{outcome}",{tail}'
        for outcome in ("ok", "rate_limited")
    ]


async def test_users_share_the_search_index_of_what_they_have_in_common(connect):
    gateway = Server(search=True)
    for number in range(50):
        gateway.tool(lambda: "ran", name=f"common{number}")
    gateway.mount(notebook.child(), prefix="up", env=lambda user: {"WHO": user.id})
    for name in "ada", "bob", "eve":
        found = (await (await connect(gateway, name)).call_tool("search_tools", {"query": "peek"})).structured
        assert found["tools"][0]["name"] == "up_peek"
    gc.collect()
    assert sum(type(it) is Ranking and len(it.documents) == 50 for it in gc.get_objects()) == 1


async def test_a_change_at_one_upstream_asks_nothing_about_the_others_entries(connect, monkeypatch):
    gateway, upstreams, made = Server(), [Server(f"s{number}") for number in range(10)], []
    for upstream in upstreams:
        upstream.resource(f"{upstream.name}://doc")(lambda: "text")
        gateway.mount(upstream, prefix=upstream.name)
    client = await connect(gateway)
    await client.list_resources()
    listed_uri = MountedSource.listed_uri
    monkeypatch.setattr(MountedSource, "listed_uri", lambda *given: made.append(given[1]) or listed_uri(*given))
    upstreams[0].resource("s0://new")(lambda: "text")
    assert len(await client.list_resources()) == 11
    assert set(made) == {"s0://doc", "s0://new"}
