"""Behind a gateway, users stay apart."""

import asyncio
import sys

import psutil
import pytest

from aifei.mcp import Client, Context, Limits, McpError, RpcError, Server, ToolError, User
from tests.gateway.scripted import Scripted
from tests.server import sample
from tests.support import free_port, serving, until
from tests.ways import HANDSHAKE, STATELESS

ERAS = [STATELESS, HANDSHAKE]


@pytest.fixture
def connect(stack):
    async def make(gateway, name=None, scopes=(), claims=None, **options):
        await stack.enter_async_context(gateway)
        user = User(name, scopes, claims or {}) if name else None
        return await stack.enter_async_context(Client.local(gateway, user=user, **options))

    return make


def mounting(upstream, limits=None, **options):
    gateway = Server(limits=limits)
    gateway.mount(upstream, **{"prefix": "up"} | options)
    return gateway


def child(**options):
    return Client.stdio(sys.executable, sample.__file__, protocol=HANDSHAKE, **options)


async def names(client):
    return [tool.name for tool in await client.list_tools()]


async def session_of(client):
    return (await client.call_tool("up_who")).structured["session"]


@pytest.mark.parametrize("transport", ["local", "http", "sse"])
@pytest.mark.parametrize("shared", [False, True])
async def test_each_user_has_a_session_unless_it_is_shared(reach, connect, transport, shared):
    gateway = mounting(await reach(transport, HANDSHAKE), shared=shared)
    clients = [await connect(gateway, name) for name in ("ada", "ada", "bob", None, None)]
    ada, again, bob, guest, other = [await session_of(client) for client in clients]
    assert (ada, guest) == (again, other) and len({ada, bob, guest}) == (1 if shared else 3)


async def test_a_child_is_started_on_first_use_and_stopped_when_idle(connect):
    gateway = mounting(child(), Limits(upstream_idle=0.2))
    ada, bob = await connect(gateway, "ada"), await connect(gateway, "bob")
    pids = [int(result.text) for result in await asyncio.gather(ada.call_tool("up_pid"), bob.call_tool("up_pid"))]
    assert len(set(pids)) == 2
    await until(lambda: not any(map(psutil.pid_exists, pids)))
    assert int((await ada.call_tool("up_pid")).text) not in pids


async def test_one_user_cannot_take_all_sessions(stack, connect):
    upstream, release, started = Server(), asyncio.Event(), []

    @upstream.tool
    async def hold() -> str:
        started.append(1)
        await release.wait()
        return "done"

    url = await stack.enter_async_context(serving(upstream.asgi()))
    limits = Limits(max_upstream_sessions=2)
    gateway = mounting(Client.http(f"{url}/mcp"), limits, headers=lambda user: {"x-key": user.claims["key"]})
    ada, twin = [await connect(gateway, "ada", claims={"key": key}) for key in "12"]
    calls = [asyncio.create_task(ada.call_tool("up_hold"))]
    await until(lambda: len(started) == 1)
    with pytest.raises(McpError, match="max_upstream_sessions"):
        await twin.call_tool("up_hold")
    calls.append(asyncio.create_task((await connect(gateway, "bob", claims={"key": "3"})).call_tool("up_hold")))
    await until(lambda: len(started) == 2)
    eve = await connect(gateway, "eve", claims={"key": "4"})
    with pytest.raises(McpError, match="max_upstream_sessions"):
        await eve.call_tool("up_hold")
    release.set()
    assert [result.text for result in await asyncio.gather(*calls)] == ["done", "done"]
    assert (await eve.call_tool("up_hold")).text == "done"  # An idle session has made room.


@pytest.mark.parametrize("shared", [False, True])
async def test_a_late_log_or_question_reaches_its_own_user_or_nobody(connect, shared):
    heard, bob_is_waiting, release = {"ada": [], "bob": []}, asyncio.Event(), asyncio.Event()

    async def on_call(peer, params):
        if params["arguments"]:
            bob_is_waiting.set()
            await release.wait()
        return {"content": []}

    gateway = mounting(Client(script := Scripted(on_call)), shared=shared)
    ada, bob = [
        await connect(gateway, name, protocol=HANDSHAKE, on_log=own.append, on_elicit=own.append)
        for name, own in heard.items()
    ]
    await ada.call_tool("up_t")
    adas = script.peers[-1]
    waiting = asyncio.create_task(bob.call_tool("up_t", {"wait": True}))
    await bob_is_waiting.wait()
    adas.say(method="notifications/message", params={"level": "info", "data": "salary"})
    form = {"message": "Mail it?", "requestedSchema": {"type": "object", "properties": {}}}
    answer = await adas.ask("elicitation/create", form)
    release.set()
    await waiting
    assert (heard["bob"], "error" in answer) == ([], shared)
    await until(lambda: len(heard["ada"]) == (0 if shared else 2))


async def test_overlapping_calls_of_a_stateless_child_each_get_their_logs(reach, connect):
    gateway, logs = mounting(await reach("stdio", STATELESS)), {"ada": [], "bob": []}
    clients = [await connect(gateway, name, on_log=own.append) for name, own in logs.items()]
    await asyncio.gather(*(client.call_tool("up_chatter") for client in clients for _ in range(5)))
    assert [len(own) for own in logs.values()] == [10, 10]


async def test_patterns_are_blanked_in_a_log_message_of_no_call(connect):
    async def on_call(peer, params):
        return {"content": []}

    script, logs = Scripted(on_call), []
    ada = await connect(mounting(Client(script), redact=r"card-\d+"), "ada", protocol=HANDSHAKE, on_log=logs.append)
    await ada.call_tool("up_t")
    script.peers[-1].say(method="notifications/message", params={"level": "error", "data": "bad card-42"})
    await until(lambda: logs)
    assert logs[0].data == "bad [hidden]"


async def test_a_tool_that_a_session_gains_is_that_users_alone(connect):
    async def on_call(peer, params):
        peer.answers["tools/list"] = {"tools": [{"name": "admin", "inputSchema": {}}]}
        peer.say(method="notifications/tools/list_changed")
        return {"content": []}

    gateway, changes = mounting(Client(Scripted(on_call))), []
    ada, bob = await connect(gateway, "ada", on_tools_changed=changes.append), await connect(gateway, "bob")
    await ada.call_tool("up_t")
    await until(lambda: changes and [tool.name for tool in changes[-1]] == ["up_admin"])
    assert await names(bob) == ["up_t"]
    with pytest.raises(RpcError, match="Unknown tool"):
        await bob.call_tool("up_admin")


async def test_roots_from_another_machine_reach_a_child_only_if_allowed(reach):
    for roots in (None, True):
        answers = {"on_elicit": lambda request: {"sure": True}, "on_sample": lambda request: "hi"}
        client = await reach("http", HANDSHAKE, mounting(child(), roots=roots), roots=["file:///"], **answers)
        assert ("file:///" in (await client.call_tool("up_ask")).text) == bool(roots)


@pytest.fixture
async def guarded(stack):
    """The URL of an upstream that knows users by their keys, and shows each a tool of their own."""
    upstream = sample.build(
        authorize=lambda request: (
            request.headers.get("authorization", "").startswith("k-") and request.headers["authorization"][2:]
        ),
        visible=lambda user, entry: not entry.name.startswith("only-") or entry.name == f"only-{user.id}",
    )
    for id in ("ada", "bob"):
        upstream.tool(lambda: "mine", name=f"only-{id}")
    return await stack.enter_async_context(serving(upstream.asgi())) + "/mcp"


@pytest.mark.parametrize("era", ERAS)
async def test_each_user_has_their_own_credential_and_list(connect, guarded, era):
    vault = {"ada": "k-ada", "bob": "k-bob", "eve": "stale"}
    pattern = Client.http(guarded, headers={"Authorization": "k-gateway"}, protocol=era)
    gateway = mounting(pattern, headers=lambda user: {"Authorization": vault[user.id]}, allow=["who", "only-*"])
    ada, bob, eve, sam, guest = [await connect(gateway, name) for name in ("ada", "bob", "eve", "sam", None)]
    assert (await names(ada), await names(bob)) == (["up_who", "up_only-ada"], ["up_who", "up_only-bob"])
    assert [(await it.call_tool("up_who")).structured["user"] for it in (ada, bob)] == ["ada", "bob"]
    with pytest.raises(RpcError, match="Unknown tool"):
        await bob.call_tool("up_only-ada")
    for client, why in (eve, "refused your credential"), (sam, "'sam' has none"), (guest, "not logged in"):
        assert await names(client) == [] and why in (await client.call_tool("up_who")).text
    vault |= {"sam": "k-sam", "eve": "k-eve"}
    assert [(await it.call_tool("up_who")).structured["user"] for it in (sam, eve)] == ["sam", "eve"]


async def test_a_child_gets_its_users_variables_and_its_stderr_its_name(connect):
    code = "import os, sys; from aifei.mcp import Server; print('disk full', file=sys.stderr, flush=True)\n"
    code += "s = Server(); s.tool(lambda: os.environ['KEY'].upper(), name='key'); s.run()"
    pattern = Client.stdio(sys.executable, "-c", code, env={"KEY": "common"}, on_stderr=(lines := []).append)
    gateway = mounting(pattern, env=lambda user: {"KEY": user.claims.get("key")})
    ada, sam = await connect(gateway, "ada", claims={"key": "adas"}), await connect(gateway, "sam")
    assert (await ada.call_tool("up_key")).text == "ADAS" and "has none" in (await sam.call_tool("up_key")).text
    assert lines == ["[up] disk full"]


@pytest.mark.parametrize("era", ERAS)
async def test_the_credentials_function_may_ask_the_user_and_give_an_auth_object(connect, guarded, era):
    class Key:
        async def headers(self, url):
            return {"Authorization": "k-ada"}

        async def challenged(self, *details):
            return False

    async def log_in(user, ctx: Context):
        if user.id not in logins:
            if ctx.method != "tools/call" or not await ctx.elicit("Log in", url="https://example.com/login"):
                raise ToolError("Log in first.")
            logins[user.id] = Key()
        return logins[user.id]

    logins, visits = {}, []
    gateway = mounting(Client.http(guarded), auth=log_in)
    ada = await connect(gateway, "ada", protocol=era, on_elicit=lambda request: visits.append(request.url) or True)
    assert await names(ada) == []
    assert (await ada.call_tool("up_who")).structured["user"] == "ada"
    assert len(visits) == 1 and "up_who" in await names(ada)


async def test_a_failing_credentials_function_tells_nothing_of_its_error(connect, guarded, caplog):
    def broken(user):
        raise OSError("pw=hunter2")

    told = (await (await connect(mounting(Client.http(guarded), headers=broken), "ada")).call_tool("up_who")).text
    assert "could not be looked up" in told and "hunter2" not in told and "hunter2" in caplog.text


async def test_a_users_sessions_can_be_ended_at_once(connect):
    started = asyncio.Event()

    async def on_call(peer, params):
        if params["arguments"]:
            started.set()
            await asyncio.Event().wait()
        return {"content": []}

    gateway = mounting(Client(script := Scripted(on_call)))
    ada, bob = await connect(gateway, "ada"), await connect(gateway, "bob")
    await bob.call_tool("up_t")
    call = asyncio.create_task(ada.call_tool("up_t", {"wait": True}))
    await started.wait()
    await gateway.end_upstream_sessions("ada")
    assert "may have run" in (await call).text and [peer.closed for peer in script.peers] == [False, False, True]


def secrets(**options):
    server = Server(**options)
    server.tool(lambda: "secret", name="read", tags=["secret"])
    server.prompt(lambda topic="": "secret", name="brief", tags=["secret"], complete={"topic": ["secret"]})
    server.resource("memo://secret", tags=["secret"])(lambda: "secret")
    server.resource("vault://{key}", tags=["secret"], complete={"key": ["secret"]})(lambda key: "secret")
    return server


def hiding(how):
    """A server on which only a user with the scope `ops` gets anything, and the server that announces updates."""
    inner, gateway = secrets(), Server()

    def visible(user, entry):
        return "ops" in user.scopes

    if how == "plain visible":
        return (server := secrets(visible=visible)), server
    if how == "middleware":

        @inner.middleware
        async def refuse(ctx, call_next):
            if "ops" not in ctx.user.scopes:
                raise RpcError(1, "No.")
            return await call_next(ctx)

    inner = secrets(visible=visible) if how == "inner visible" else inner
    gateway = Server(visible=visible) if how == "outer visible" else gateway
    remote = how in ("outer visible", "remote scopes")
    gateway.mount(Client.local(inner) if remote else inner, name="in", scopes=["ops"] if "scopes" in how else [])
    return gateway, inner


async def assert_shut_out(client):
    assert await client.list_tools() == await client.list_prompts() == await client.list_resources() == []
    attempts = [client.call_tool("read"), client.get_prompt("brief")]
    attempts += [client.complete("brief", "topic"), client.complete("vault://{key}", "key")]
    for uri in ("memo://secret", "vault://a", "memo://~in/secret"):
        attempts += [client.read_resource(uri)] + ([] if "~" in uri else [client.subscribe(uri)])
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert all(isinstance(outcome, McpError) for outcome in outcomes), outcomes


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    "how", ["plain visible", "inner visible", "outer visible", "scopes", "remote scopes", "middleware"]
)
async def test_what_is_hidden_cannot_be_used_in_any_way(connect, how, era):
    (server, announcer), updates = hiding(how), []
    await assert_shut_out(await connect(server, "guest", protocol=era))
    ops = await connect(server, "ops", ["ops"], protocol=era, on_resource_updated=updates.append)
    assert (await ops.call_tool("read")).text == (await ops.read_resource("vault://a")).text == "secret"
    await ops.subscribe("memo://secret")
    await announcer.notify_resource_updated("memo://secret")
    await until(lambda: updates == ["memo://secret"])


@pytest.mark.parametrize("era", ERAS)
async def test_a_mounted_servers_authorize_holds(stack, era):
    inner = secrets(authorize=lambda request: request.headers.get("x-key") == "right" and User("ops", {"ops"}))
    inner.tool(lambda: "ran", name="restart", scopes=["ops"])
    gateway, logs = mounting(inner, prefix="", name="in"), {"right": [], "wrong": []}
    url = await stack.enter_async_context(serving(gateway.asgi())) + "/mcp"
    ops, guest = [
        await stack.enter_async_context(Client.http(url, headers={"x-key": key}, protocol=era, on_log=own.append))
        for key, own in logs.items()
    ]
    await assert_shut_out(guest)
    assert (await ops.call_tool("restart")).text == "ran" and await names(ops) == ["read", "restart"]
    if era == HANDSHAKE:
        for text in ("one", "two"):
            await inner.notify_log("info", text)
        await until(lambda: len(logs["right"]) == 2)
        assert logs["wrong"] == []


async def test_a_resource_that_comes_after_the_subscription_stays_hidden(connect):
    server, updates = Server(), []
    guest = await connect(server, "guest", on_resource_updated=updates.append)
    for uri in ("memo://later", "memo://open"):
        await guest.subscribe(uri)
    server.resource("memo://later", scopes=["ops"])(lambda: "secret")
    for uri in ("memo://later", "memo://open"):
        await server.notify_resource_updated(uri)
    await until(lambda: updates)
    assert updates == ["memo://open"]


@pytest.mark.parametrize("era", ERAS)
async def test_a_subscription_that_the_upstream_refuses_raises(connect, era):
    script = Scripted(None, resources_list={"resources": [{"uri": "memo://a", "name": "a"}]})
    with pytest.raises(RpcError):
        await (await connect(mounting(Client(script)), protocol=era)).subscribe("memo://a")


async def test_a_users_updates_are_not_anothers(connect):
    script = Scripted(None, resources_list={"resources": [{"uri": "me://inbox", "name": "a"}]}, resources_subscribe={})
    gateway, updates = mounting(Client(script)), {"ada": [], "bob": []}
    for name, own in updates.items():
        await (await connect(gateway, name, on_resource_updated=own.append)).subscribe("me://inbox")
    for peer, part in zip(script.peers[1:], updates, strict=True):
        peer.say(method="notifications/resources/updated", params={"uri": f"me://inbox/{part}"})
    await until(lambda: all(updates.values()))
    assert updates == {"ada": ["me://inbox/ada"], "bob": ["me://inbox/bob"]}


async def test_a_failed_listing_is_tried_again_and_empties_nothing(connect):
    listed = {"prompts": [{"name": "p"}]}
    script, changes = Scripted(None, prompts_list={"error": {"code": -32603, "message": "Busy."}}), []
    client = await connect(mounting(Client(script)), on_prompts_changed=changes.append)
    assert await client.list_prompts() == []
    script.peers[0].answers["prompts/list"] = listed
    await until(lambda: changes and changes[-1])


async def test_a_call_of_an_upstream_that_was_never_reached_says_so(connect):
    client = await connect(mounting(Client.http(f"http://127.0.0.1:{free_port()}/mcp")))
    assert "'up' is unavailable. The call did not run." in (await client.call_tool("up_echo")).text


@pytest.mark.parametrize("era", ERAS)
async def test_an_upstreams_state_is_each_users_own_on_one_connection(connect, era):
    upstream = Server()

    @upstream.tool
    async def swap(value: str, ctx: Context) -> str:
        before = await ctx.state.get("value")
        await ctx.state.set("value", value)
        return str(before)

    gateway = mounting(Client.local(upstream, protocol=era), shared=True)
    ada, bob = await connect(gateway, "ada"), await connect(gateway, "bob")
    swaps = [(ada, "a"), (bob, "b"), (ada, "c")]
    assert [(await client.call_tool("up_swap", {"value": value})).text for client, value in swaps] == [
        "None",
        "None",
        "a",
    ]


async def test_a_question_whose_call_is_cancelled_is_refused_quietly(connect, caplog):
    asked, answers = asyncio.Event(), []

    async def on_call(peer, params):
        form = {"message": "?", "requestedSchema": {"type": "object", "properties": {}}}
        answers.append(await peer.ask("elicitation/create", form))
        return {"content": []}

    async def never(request):
        asked.set()
        await asyncio.Event().wait()

    client = await connect(mounting(Client(Scripted(on_call))), "ada", protocol=HANDSHAKE, on_elicit=never)
    call = asyncio.create_task(client.call_tool("up_t"))
    await asked.wait()
    call.cancel()
    await until(lambda: answers)
    assert "error" in answers[0] and "Traceback" not in caplog.text


async def test_users_do_not_share_the_session_of_an_upstream_that_comes_back_in_the_handshake_era(stack, connect):
    def upstream(versions):
        server = Server(versions=versions)

        @server.tool
        def who(ctx: Context) -> dict:
            return {"session": ctx.session_id}

        return server

    running = [upstream([STATELESS])]
    url = await stack.enter_async_context(serving(lambda *asgi: running[0].asgi()(*asgi), interface="asgi3"))
    gateway = mounting(Client.http(f"{url}/mcp"))
    callers = [await connect(gateway, name) for name in ("ada", "bob", None)]
    assert [await session_of(caller) for caller in callers] == [None] * 3
    running[0] = upstream([HANDSHAKE])
    during = await asyncio.gather(*map(session_of, callers))
    assert len(set(during)) == 3
    assert [await session_of(caller) for caller in callers] == during


async def test_a_task_of_an_upstream_that_comes_back_in_the_handshake_era_fails_and_is_not_run_again(stack, connect):
    new, old, runs = Server(versions=[STATELESS]), Server(versions=[HANDSHAKE]), []
    running = [new]

    async def work() -> str:
        runs.append(1)
        running[0] = old
        await release.wait()
        return "done"

    release = asyncio.Event()
    new.tool(work, task="required")
    old.tool(work)
    url = await stack.enter_async_context(serving(lambda *asgi: running[0].asgi()(*asgi), interface="asgi3"))
    ada = await connect(mounting(Client.http(f"{url}/mcp", timeout=20)), "ada")
    assert "is unavailable. The call may have run." in (await ada.call_tool("up_work")).text
    assert runs == [1]
    release.set()
