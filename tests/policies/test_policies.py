"""Policies apply alike to a server's own tools and to mounted ones."""

import asyncio
import json
import logging
import os
import sqlite3
import subprocess
import sys
import threading

import aiohttp
import pytest

from aifei.mcp import Client, Context, RpcError, Server, SyncContext, ToolError, TransportError, User
from tests.support import serving, until
from tests.ways import HANDSHAKE, STATELESS

ADA, BOB = User("ada", ["ops"]), User("bob")


@pytest.fixture(params=["own", "mounted server", "mounted client"])
def pair(request):
    """Makes a server with some options, and gives with it the server on which its tools are to be registered."""

    def make(**options):
        server = Server("shop", **options)
        if request.param == "own":
            return server, server
        inner = Server("inner")
        server.mount(inner if request.param == "mounted server" else Client.local(inner), name="up")
        return server, inner

    return make


async def test_a_timeout_ends_the_call_and_reaches_its_thread(pair, reach):
    (server, inner), stopped = pair(timeout=0.3), threading.Event()

    @inner.tool
    def spin(ctx: SyncContext):
        while not ctx.cancelled:
            stopped.wait(0.005)
        stopped.set()

    result = await (await reach("local", server=server)).call_tool("spin")
    assert result.is_error and "within 0.3 s (timeout)" in result.text
    await until(stopped.is_set)


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_the_wait_for_an_answer_does_not_count_against_a_timeout(reach, era):
    server = Server()

    @server.tool(timeout=1)
    async def ask(ctx: Context):
        return await ctx.elicit("Sure?")

    @server.tool(timeout=1.2)
    async def hang():
        await asyncio.Event().wait()

    async def answer_after_a_longer_timeout_has_passed(request):
        return (await client.call_tool("hang")).is_error

    client = await reach("local", era, server, on_elicit=answer_after_a_longer_timeout_has_passed)
    assert (await client.call_tool("ask")).text == "true"


async def test_users_take_turns_under_a_concurrency_limit(pair, reach):
    (server, inner), order, go, arrived = pair(max_concurrency=1), [], asyncio.Event(), []

    @server.middleware
    async def count(ctx, call_next):
        arrived.append(ctx.method)
        return await call_next(ctx)

    @inner.tool
    async def work(who: str):
        order.append(who)
        await go.wait()

    ada, bob = await reach("local", server=server, user=ADA), await reach("local", server=server, user=BOB)
    calls = [asyncio.create_task(ada.call_tool("work", {"who": "ada"})) for _ in range(6)]
    await until(lambda: order and arrived.count("tools/call") == 6)
    calls.append(asyncio.create_task(bob.call_tool("work", {"who": "bob"})))
    await until(lambda: arrived.count("tools/call") == 7)
    assert order == ["ada"]
    calls.pop(3).cancel()
    go.set()
    await asyncio.gather(*calls)
    assert order.index("bob") == 2


async def test_a_limit_of_one_keeps_a_plain_tool_on_one_thread(reach):
    server, together = Server(), threading.Barrier(3)
    server.tool(lambda: threading.get_ident(), name="pinned", max_concurrency=1)
    server.tool(lambda: together.wait(), name="other")
    client = await reach("local", server=server)
    results = await asyncio.gather(*(client.call_tool(name) for name in ["pinned", "other"] * 9))
    assert len({result.text for result in results[::2]}) == 1


async def test_a_rate_limit_is_for_each_user(pair, reach):
    (server, inner), runs = pair(rate_limit="2/day"), []
    inner.tool(lambda: runs.append(1), name="work")
    ada, bob = await reach("local", server=server, user=ADA), await reach("local", server=server, user=BOB)
    results = [await client.call_tool("work") for client in (ada, ada, ada, bob)]
    assert [result.is_error for result in results] == [False, False, True, False] and len(runs) == 3
    assert "2/day (rate_limit). Try again in" in results[2].text


async def test_a_call_that_a_tools_rate_refuses_does_not_count_against_the_servers(reach):
    server = Server(rate_limit="2/day")
    server.tool(lambda: "", name="rare", rate_limit="1/day")
    server.prompt(lambda: "hi", name="greet")
    client = await reach("local", server=server)
    assert [(await client.call_tool("rare")).is_error for _ in range(3)] == [False, True, True]
    assert (await client.get_prompt("greet")).text == "hi"
    with pytest.raises(RpcError, match="this server allows 2/day"):
        await client.get_prompt("greet")


@pytest.mark.parametrize(
    "options", [{"rate_limit": "10 a minute"}, {"rate_limit": "5/ms"}, {"timeout": 0}, {"max_concurrency": 1.5}]
)
def test_a_bad_limit_fails_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Server(**options)
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Server().tool(lambda: "", name="t", **options)


async def test_a_large_result_is_a_clear_error(pair, reach):
    server, inner = pair(max_result=1000)

    @inner.tool
    def dump(size: int):
        return "x" * size

    client = await reach("local", server=server)
    assert (await client.call_tool("dump", {"size": 500})).text == "x" * 500
    assert "the limit is 1,000 (max_result)" in (await client.call_tool("dump", {"size": 5000})).text


async def test_what_is_not_visible_cannot_be_used(pair, reach):
    server, inner = pair(visible=lambda user, entry: "secret" not in entry.name or "ops" in user.scopes)
    inner.tool(lambda: "tool", name="secret")
    inner.prompt(lambda name: "prompt", name="secret", complete={"name": ["x"]})
    inner.resource("secret://{name}")(lambda name: "resource")
    uses = [
        lambda client: client.call_tool("secret"),
        lambda client: client.get_prompt("secret", {"name": "x"}),
        lambda client: client.complete("secret", "name"),
        lambda client: client.read_resource("secret://a"),
    ]
    ada = await reach("local", server=server, user=ADA)
    for user in BOB, None:
        client = await reach("local", server=server, user=user)
        assert await client.list_tools() == await client.list_resource_templates() == [] != await ada.list_tools()
        for use in uses:
            assert await use(ada)
            with pytest.raises(RpcError, match=r"Unknown|not found"):
                await use(client)


async def test_only_the_chosen_errors_are_shown(reach):
    server = Server(show_errors=[sqlite3.Error])
    server.tool(lambda: sqlite3.connect(":memory:").execute("selec"), name="sql")
    server.tool(lambda: {}["hunter2"], name="other")
    client = await reach("local", server=server)
    assert "syntax error" in (await client.call_tool("sql")).text
    assert "hunter2" not in (await client.call_tool("other")).text


def fail():
    raise ToolError("No.")


async def test_the_audit_log_has_every_call_and_refusal_once_and_no_arguments(pair, tmp_path):
    server, inner = pair(audit=tmp_path / "audit", authorize=lambda request: request.headers.get("x-user"))
    inner.tool(fail)

    @inner.tool
    async def ask(text: str, ctx: Context):
        return await ctx.elicit("Sure?")

    async with serving(server.asgi()) as url:
        async with Client.http(f"{url}/mcp", headers={"x-user": "ada"}, on_elicit=lambda _: True) as client:
            await client.call_tool("ask", {"text": "hunter2"})
            await client.call_tool("fail")
            for method, params in ("tools/call", {"name": "no\nsuch"}), ("no/such", {}):
                with pytest.raises(RpcError):
                    await client.request(method, params)
        with pytest.raises(TransportError):
            await Client.http(f"{url}/mcp").ping()
        await server.close()
    text = (tmp_path / "audit").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert [(line["user"], line["method"], line["name"], line["outcome"]) for line in lines] == [
        ("ada", "tools/call", "ask", "ok"),
        ("ada", "tools/call", "fail", "error"),
        ("ada", "tools/call", "no\nsuch", "refused"),
        ("ada", "no/such", None, "refused"),
        (None, "POST", "/mcp", "refused"),
    ]
    assert set(lines[0]) == {
        "v",
        "time",
        "user",
        "method",
        "name",
        "upstream",
        "outcome",
        "ms",
        "id",
        "client",
        "bytes",
    }
    assert lines[0]["upstream"] == (None if inner is server else "up") and "hunter2" not in text


async def test_audit_lines_wait_while_their_file_cannot_be_written(tmp_path, caplog):
    (folder := tmp_path / "logs").mkdir()
    server = Server(audit=folder / "audit", audit_details=["arguments"])
    server.tool(lambda n: n, name="echo")
    async with server, Client.local(server) as client:
        folder.rename(tmp_path / "away")
        await asyncio.gather(*(client.call_tool("echo", {"n": n}) for n in range(1200)))
        await until(lambda: "cannot be written" in caplog.text)
        folder.mkdir()
    lines = (folder / "audit").read_text().splitlines()
    assert sorted(json.loads(line)["arguments"]["n"] for line in lines) == list(range(1200))


async def test_the_audit_logger(caplog):
    server = Server(audit=True)
    server.tool(lambda: "", name="work")
    async with server, Client.local(server) as client:
        await client.call_tool("work")
    [record] = [record for record in caplog.records if record.name == "aifei.audit"]
    assert (record.levelno, json.loads(record.getMessage())["name"]) == (logging.INFO, "work")


async def test_metrics_are_behind_authorize_and_callers_cannot_add_labels(pair):
    users = {"ada": User("ada", ["aifei:metrics"])}
    server, inner = pair(metrics=True, authorize=lambda request: users.get(request.headers.get("x-user")))
    inner.tool(fail)
    inner.resource("note://{name}")(lambda name: name)
    async with serving(server.asgi()) as url, aiohttp.ClientSession() as http:
        async with Client.http(f"{url}/mcp", headers={"x-user": "ada"}) as client:
            await client.call_tool("fail")
            for number in range(5):
                await client.read_resource(f"note://{number}")
                with pytest.raises(RpcError):
                    await client.call_tool(f"unknown{number}")
        assert (await http.get(f"{url}/metrics")).status == 403
        page = await (await http.get(f"{url}/metrics", headers={"x-user": "ada"})).text()
    tail = f'server="shop",upstream="{"" if inner is server else "up"}"}}'
    assert [line for line in page.splitlines() if line.startswith("aifei_calls_total")] == [
        f'aifei_calls_total{{method="tools/call",name="fail",outcome="error",{tail} 1.0',
        f'aifei_calls_total{{method="resources/read",name="note://{{name}}",outcome="ok",{tail} 5.0',
        'aifei_calls_total{method="tools/call",name="",outcome="refused",server="shop",upstream=""} 5.0',
    ]


FORKING = """
import asyncio, os, sys
from aifei.mcp import Client, Server

server = Server(audit=sys.argv[1])
for name in ("parent", "child"):
    server.tool(lambda: "done", name=name)

async def call(name):
    async with Client.local(server) as client:
        await client.call_tool(name)

asyncio.run(call("parent"))
if os.fork():
    os.wait()
else:
    asyncio.run(call("child"))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_a_forked_worker_does_not_repeat_the_audit_lines_of_its_parent(tmp_path):
    subprocess.run([sys.executable, "-c", FORKING, tmp_path / "audit"], check=True)
    names = [json.loads(line)["name"] for line in (tmp_path / "audit").read_text().splitlines()]
    assert sorted(names) == ["child", "parent"]
