"""A child is started only for a user who needs one, and nobody loses a list or their state without being told."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from aifei.mcp import Client, Limits, Override, RpcError, Server, User
from tests.gateway.notebook import child
from tests.gateway.test_users import connect, mounting, names  # noqa: F401
from tests.gateway.test_workers import redis  # noqa: F401
from tests.support import node_peer, until

# ruff: noqa: F811


@pytest.fixture
def starts(tmp_path):
    return tmp_path / "starts"


def count(starts):
    return len(starts.read_text().split())


def own_variable(user):
    return {"WHO": user.id}


async def add(client, text="x"):
    return (await client.call_tool("up_add", {"text": text})).text


async def test_users_who_only_list_cost_one_child(connect, starts):
    gateway = mounting(child(starts))
    for number in range(200):
        assert "up_add" in await names(await connect(gateway, f"user{number}"))
    assert count(starts) == 1


async def test_listings_by_others_do_not_end_a_users_child(connect):
    gateway = mounting(child(), Limits(max_children=2), env=own_variable)
    ada = await connect(gateway, "ada")
    await add(ada, "one")
    others = [await connect(gateway, f"user{number}") for number in range(5)]
    assert all("up_add" in listed for listed in await asyncio.gather(*map(names, others)))
    assert await add(ada, "two") == "one two"


async def test_a_user_whose_child_made_room_is_told_once(connect):
    gateway = mounting(child(), Limits(max_children=1))
    ada, bob = await connect(gateway, "ada"), await connect(gateway, "bob")
    assert (await add(ada, "one"), await add(bob, "his")) == ("one", "his")
    assert "lost its state for you" in await add(ada, "two")
    assert await add(ada, "three") == "three"


async def test_each_call_that_was_sent_beside_the_first_is_told_too(connect):
    gateway = mounting(child(), Limits(max_children=1))
    ada, bob = await connect(gateway, "ada"), await connect(gateway, "bob")
    assert (await add(ada, "one"), await add(bob, "his")) == ("one", "his")
    assert all("lost its state for you" in text for text in await asyncio.gather(add(ada, "two"), add(ada, "three")))
    assert await add(ada, "four") == "four"


async def test_what_a_listing_lacks_is_logged_and_announced(connect, caplog):
    gateway, changes = mounting(child(), Limits(mount_wait=0), env=own_variable), []
    gateway.mount(child(), prefix="other", env=own_variable)
    ada = await connect(gateway, "ada", on_tools_changed=lambda *_: changes.append(1))
    assert await names(ada) == []
    assert "'up' is left out of the lists of the user 'ada'" in caplog.text
    await until(lambda: changes)


async def test_a_mistyped_uri_starts_no_child(connect, starts):
    gateway = mounting(child(starts))
    gateway.mount(child(starts), prefix="other")
    bob = await connect(gateway, "bob")
    await gateway.wait_for_upstreams()
    with pytest.raises(RpcError, match="not found"):
        await bob.read_resource("note://nwes")
    assert count(starts) == 2


@pytest.mark.isolated
async def test_a_child_has_its_roots_for_its_first_call(connect, tmp_path):
    configured, wanted = tmp_path / "configured", tmp_path / "wanted"
    configured.mkdir(), wanted.mkdir()
    gateway = mounting(Client.stdio(*node_peer("server-filesystem"), str(configured)))
    client = await connect(gateway, roots=[wanted])
    await client.list_tools()
    assert str(wanted) in (await client.call_tool("up_list_allowed_directories")).text


async def test_two_workers_lead_a_user_to_one_child(connect, redis, starts):
    workers = [mounting(child(starts)) for _ in range(2)]
    for worker in workers:
        worker.configure(redis=redis)
    answer = {"on_elicit": lambda request: {"name": "Ada"}}
    clients = [await connect(worker, "ada", **answer) for worker in workers]
    said = await asyncio.gather(*(add(client) for client in clients * 4))
    assert sorted(len(text.split()) for text in said) == list(range(1, 9))
    assert [(await client.call_tool("up_ask", {"question": "Who?"})).text for client in clients] == ["Ada"] * 2
    assert await add(await connect(workers[1], "bob")) == "x"


async def test_a_tools_timeout_holds_above_that_of_the_holders_client(connect, redis):
    program = """
import asyncio
from aifei.mcp import Server
async def wait(seconds: float) -> str:
    return await asyncio.sleep(seconds, "done")
server = Server(versions=["2025-11-25"])
server.tool(wait)
server.run()
"""
    clients = []
    for _ in range(2):
        worker = mounting(
            Client.stdio(sys.executable, "-c", program, timeout=1.5), tools={"wait": Override(timeout=60)}
        )
        worker.configure(redis=redis)
        clients.append(await connect(worker, "ada"))
    for client, seconds in zip(clients, (0, 2), strict=True):
        assert (await client.call_tool("up_wait", {"seconds": seconds})).text == "done"


async def test_a_saved_record_of_a_holder_opens(connect, redis):
    """The sample names a worker that is dead by now, so the next caller's worker follows it."""
    from redis.asyncio import Redis

    [(key, fields)] = json.loads((Path(__file__).parent / "holder-1.json").read_text()).items()
    gateway = mounting(child())
    gateway.configure(redis=redis)
    async with Redis.from_url(redis, decode_responses=True) as store:
        await store.hset(key, mapping=fields)
        assert await add(await connect(gateway, "ada")) == "x"
        follower = await store.hgetall(f"{key}:{fields['worker']}")
        assert await store.hgetall(key) == follower != fields and follower.keys() == fields.keys()


async def test_an_aifei_upstream_gives_each_user_of_a_gateway_their_own_rate(connect):
    upstream = Server()
    upstream.tool(lambda: "sent", name="send", rate_limit="2/day")
    gateway = mounting(Client.local(upstream, user=User("gateway", ["aifei:gateway"])))
    ada, bob = await connect(gateway, "ada"), await connect(gateway, "bob")
    said = [(await client.call_tool("up_send")).text for client in (ada, ada, ada, bob, bob)]
    assert [text == "sent" for text in said] == [True, True, False, True, True]


async def test_a_trusted_gateway_has_an_overall_rate(connect):
    upstream = Server(limits=Limits(max_gateway_rates=3))
    upstream.tool(lambda: "sent", name="send", rate_limit="1/day")
    gateway = mounting(Client.local(upstream, user=User("gateway", ["aifei:gateway"])))
    said = [(await (await connect(gateway, f"user{n}")).call_tool("up_send")).text for n in range(5)]
    assert [text == "sent" for text in said] == [True, True, True, False, False]


async def test_a_caller_who_invents_users_gains_no_rate(connect):
    upstream = Server()
    upstream.tool(lambda: "sent", name="send", rate_limit="4/day")
    gateway = mounting(Client.local(upstream, user=User("gateway")))
    ada = await connect(gateway, "ada")
    hers = [(await ada.call_tool("up_send")).text for _ in range(4)].count("sent")
    others = [(await (await connect(gateway, f"user{n}")).call_tool("up_send")).text for n in range(6)].count("sent")
    assert hers < 4 and hers + others == 4


async def test_a_gateways_user_who_invents_users_gains_no_rate_upstream(connect):
    upstream = Server()
    upstream.tool(lambda: "sent", name="send", rate_limit="2/day")
    bob = await connect(mounting(Client.local(upstream)), "bob")
    calls = [{"name": "up_send", "_meta": {"aifei/caller": name, "aifei/account": name}} for name in "abc"]
    assert [bool((await bob.request("tools/call", call)).get("isError")) for call in calls] == [False, False, True]


async def test_a_worker_that_is_closing_still_serves_the_sessions_that_it_holds(connect, redis):
    workers, release = [mounting(child()) for _ in range(2)], asyncio.Event()
    for worker in workers:
        worker.configure(redis=redis)
    workers[0].tool(release.wait, name="wait")
    here, there = [await connect(worker, "ada") for worker in workers]
    await add(here, "one")
    waiting = asyncio.create_task(here.call_tool("wait"))
    await here.ping()
    closing = asyncio.create_task(workers[0].close())
    assert await add(there, "two") == "one two"
    release.set()
    await asyncio.gather(waiting, closing)
