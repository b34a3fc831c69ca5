"""`approve`: who is asked, what they see, and what their answer lets run."""

import asyncio
import json
import re

import aiohttp
import pytest

from aifei.mcp import Client, Context, ElicitResult, Limits, McpError, Override, Server, User
from tests.oauth.conftest import private_home  # noqa: F401
from tests.support import serving, until

ERAS = ("2026-07-28", "2025-11-25")
both_eras = pytest.mark.parametrize("era", ERAS)


class Team:
    """A served server, whose users' tokens are their ids. `ran` has the arguments of each run of `drop`."""

    def __init__(self, stack):
        self.stack, self.ran, self.asked, self.requests = stack, [], [], asyncio.Queue()
        self.scopes = {"ada": ["write", "ops"], "bob": ["write"], "olga": ["ops"], "root": ["aifei:admin"]}

    def authorize(self, request):
        id = request.headers.get("authorization", "").removeprefix("Bearer ")
        return id in self.scopes and User(id, self.scopes[id])

    async def drop(self, table: str, owner: str = "", api_key: str = "", dsn: str = "") -> str:
        self.ran.append(table)
        return f"dropped {table}"

    def server(self, **options):
        return Server("acme", authorize=self.authorize, on_approval=self.requests.put, **options)

    async def serve(self, server=None, **options):
        if server is None:
            (server := self.server()).tool(self.drop, **options)
        self.base = await self.stack.enter_async_context(serving(server.asgi()))

    def client(self, user, answer=None, **options):
        async def on_elicit(request):
            self.asked.append(request.message)
            return ElicitResult(answer)

        options |= {"on_elicit": on_elicit} if answer else {}
        return Client.http(f"{self.base}/mcp", headers={"Authorization": f"Bearer {user}"}, **options)

    async def call(self, user, table="users", answer=None, tool="drop", **options):
        async with self.client(user, answer, **options) as client:
            return (await client.call_tool(tool, {"table": table})).text

    async def start(self, user, **options):
        """Begin a call that needs a second person, and return it with its request."""
        call = asyncio.create_task(self.call(user, **options))
        return call, await asyncio.wait_for(self.requests.get(), 30)

    async def admin(self, user, command, /, **arguments):
        async with self.client(user) as client:
            return await client.request("aifei/admin", {"command": command, "arguments": arguments})


@pytest.fixture
def team(stack):
    return Team(stack)


def id_in(text):
    return re.search(r"/account#approval-(\w+)", text)[1]


@both_eras
async def test_only_the_callers_yes_runs_the_call_and_each_call_is_asked_about(team, era):
    await team.serve(approve=True)
    for answer in ("decline", "cancel"):
        assert "The user refused" in await team.call("ada", answer=answer, protocol=era)
    for _ in range(2):
        assert await team.call("ada", answer="accept", protocol=era) == "dropped users"
    assert team.ran == ["users"] * 2
    assert team.asked == ['Allow this call of drop?\ntable: "users"'] * 4


@pytest.mark.parametrize("where", ["gateway", "mounted server"])
async def test_the_question_has_the_final_arguments_without_secrets_or_hidden_characters(team, where):
    (inner := Server("inner")).tool(team.drop, approve=where == "mounted server")
    fixed = {"owner": "acme", "api_key": "hunter2", "dsn": "postgres://app:hunter3@db/app"}
    (server := team.server()).mount(inner, tools={"drop": Override(fixed=fixed, approve=where == "gateway")})
    await team.serve(server)
    await team.call("ada", "a\u202e\nowner: b", "accept")
    assert team.asked[0].splitlines()[1:] == [
        r'table: "a\u202e\nowner: b"',
        'owner: "acme"',
        'api_key: "***"',
        'dsn: "***"',
    ]


async def test_an_upstream_gets_only_the_shown_value_of_a_key_that_was_sent_twice(team):
    bodies = []
    (upstream := Server("upstream")).tool(team.drop)
    app = upstream.asgi()

    async def recording(scope, receive, send):
        async def record():
            bodies.append((message := await receive()).get("body", b""))
            return message

        await app(scope, record, send)

    url = await team.stack.enter_async_context(serving(recording))
    (server := team.server()).mount(Client.http(f"{url}/mcp"), approve="ops")
    await team.serve(server)
    meta = {"io.modelcontextprotocol/protocolVersion": ERAS[0], "io.modelcontextprotocol/clientCapabilities": {}}
    params = f'{{"name":"drop","arguments":{{"table":"users","table":"scratch"}},"_meta":{json.dumps(meta)}}}'
    headers = {"Authorization": "Bearer bob", "Mcp-Protocol-Version": ERAS[0], "Mcp-Method": "tools/call"}
    headers |= {"Mcp-Name": "drop", "Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    async def send():
        body = f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}'
        async with aiohttp.request("POST", f"{team.base}/mcp", data=body, headers=headers) as response:
            return await response.text()

    call = asyncio.create_task(send())
    request = await asyncio.wait_for(team.requests.get(), 30)
    await team.admin("olga", "approve", id=request.id)
    assert "dropped scratch" in await call
    assert request.arguments == {"table": "scratch"} and b"users" not in b"".join(bodies)


@both_eras
async def test_a_client_that_cannot_be_asked_gets_a_link_which_is_for_one_call_of_one_user(team, era):
    await team.serve(approve=True)
    text = await team.call("ada", protocol=era)
    assert f"{team.base}/account" in text
    id = id_in(text)
    assert id_in(await team.call("ada", protocol=era)) == id
    for other, why in ("olga", "No such approval"), ("root", "Only the caller"):
        with pytest.raises(McpError, match=why):
            await team.admin(other, "approve", id=id)
    await team.admin("ada", "approve", id=id)
    await team.call("bob", protocol=era)
    await team.call("ada", "orders", protocol=era)
    assert team.ran == []
    texts = await asyncio.gather(*(team.call("ada", protocol=era) for _ in range(5)))
    assert texts.count("dropped users") == 1 and team.ran == ["users"]
    assert team.requests.empty()


@both_eras
async def test_a_second_person_decides_and_the_audit_log_says_who(team, era, tmp_path):
    (server := team.server(audit=(log := tmp_path / "audit.jsonl"))).tool(team.drop, approve="ops")
    await team.serve(server)
    call, request = await team.start("ada", answer="accept", protocol=era)
    assert (request.user, request.tool, request.arguments) == ("ada", "drop", {"table": "users"})
    assert request.url.startswith(f"{team.base}/account")
    for user, why in ("ada", "your own call"), ("bob", "No such approval"), ("root", "need the scope ops"):
        with pytest.raises(McpError, match=why):
            await team.admin(user, "approve", id=request.id)
    seen = {user: len((await team.admin(user, "approvals"))["approvals"]) for user in team.scopes}
    assert seen == {"ada": 1, "bob": 0, "olga": 1, "root": 1}
    await team.admin("olga", "approve", id=request.id)
    assert await call == "dropped users"
    call, request = await team.start("ada", protocol=era)
    await team.admin("root", "refuse", id=request.id)
    with pytest.raises(McpError, match="No such approval"):
        await team.admin("olga", "approve", id=request.id)
    assert "The approver refused" in await call
    assert team.ran == ["users"] and team.asked == []

    def lines(method):
        return [line for line in map(json.loads, log.read_text().splitlines()) if line["method"] == method]

    await until(lambda: len(lines("tools/call")) == 2)
    assert [(line["user"], line["outcome"]) for line in lines("approval")] == [("olga", "ok"), ("root", "refused")]
    assert [line["notes"] for line in lines("tools/call")] == [{"approved_by": "olga"}, {"refused_by": "root"}]


@both_eras
@pytest.mark.parametrize("where", ["gateway", "mounted server"])
async def test_a_waiting_call_reports_progress_and_uses_up_no_limit(team, era, where):
    (inner := Server("inner")).tool(team.drop, approve=where == "mounted server" and "ops")
    inner.tool(lambda table: "seen", name="look")
    server = team.server(timeout=1.5, max_concurrency=1)
    server.mount(inner, tools={"drop": Override(approve=where == "gateway" and "ops")})
    await team.serve(server)
    reports = []
    async with team.client("bob", protocol=era) as client:
        waiting = client.call_tool("drop", {"table": "users"}, on_progress=lambda *report: reports.append(report))
        call = asyncio.create_task(waiting)
        request = await team.requests.get()
        assert await team.call("ada", tool="look") == "seen"
        await until(lambda: len(reports) > 2)  # They are a second apart, so the timeout has passed.
        await team.admin("olga", "approve", id=request.id)
        assert (await call).text == "dropped users" and request.url in str(reports[0])


async def test_a_task_tool_becomes_a_task_while_it_waits(team):
    await team.serve(approve="ops", task=True)
    async with team.client("bob") as client:
        task = await client.start_tool("drop", {"table": "users"})
        await team.admin("olga", "approve", id=(await team.requests.get()).id)
        assert (await task.result()).text == "dropped users"


async def test_a_call_that_was_cut_off_runs_only_when_it_is_repeated(team):
    await team.serve(approve="ops")
    async with team.client("bob") as client:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit:
                requested = asyncio.create_task(team.requests.get())
                requested.add_done_callback(lambda _: limit.reschedule(0))
                await client.call_tool("drop", {"table": "users"})
    async with asyncio.timeout(30):
        while not (await team.admin("root", "calls"))["calls"]:
            await asyncio.sleep(0.02)
    await team.admin("olga", "approve", id=requested.result().id)
    assert team.ran == []
    assert await team.call("bob") == "dropped users" and team.requests.empty()


async def test_no_answer_means_no_and_an_approval_expires(team):
    server = team.server(limits=Limits(answer_timeout=2))
    server.tool(team.drop, approve="ops")
    server.tool(team.drop, name="own", approve=True)
    await team.serve(server)
    await team.admin("ada", "approve", id=(id := id_in(await team.call("ada", tool="own"))))
    call, request = await team.start("ada")
    assert "nobody approved it in time" in await call
    with pytest.raises(McpError, match="No such approval"):
        await team.admin("olga", "approve", id=request.id)
    assert id_in(await team.call("ada", tool="own")) != id and team.ran == []


async def test_blocking_a_user_ends_their_requests_and_unused_approvals(team):
    (server := team.server()).tool(team.drop, approve="ops")
    server.tool(team.drop, name="own", approve=True)
    await team.serve(server)
    await team.admin("bob", "approve", id=id_in(await team.call("bob", tool="own")))
    (call, request), (others_call, others) = await team.start("bob"), await team.start("ada")
    await team.admin("root", "block", user="bob")
    await asyncio.gather(call, return_exceptions=True)
    assert [it["id"] for it in (await team.admin("olga", "approvals"))["approvals"]] == [others.id]
    with pytest.raises(McpError, match="No such approval"):
        await team.admin("olga", "approve", id=request.id)
    await team.admin("root", "unblock", user="bob")
    assert "needs the user's approval" in await team.call("bob", tool="own") and team.ran == []
    await team.admin("olga", "approve", id=others.id)
    assert await others_call == "dropped users"


async def test_a_caller_who_has_lost_the_right_meanwhile_is_refused(team):
    await team.serve(approve="ops", scopes=["write"])
    call, request = await team.start("bob")
    team.scopes["bob"] = []
    await team.admin("olga", "approve", id=request.id)
    with pytest.raises(McpError, match="withdrawn"):
        await call
    assert team.ran == []


async def test_a_handler_that_is_replayed_needs_one_approval_for_all_its_rounds(team):
    async def drop(table: str, ctx: Context) -> str:
        return f"sure: {await ctx.elicit('Sure?')}"

    (server := team.server()).tool(drop, approve="ops", replay=True)
    await team.serve(server)
    call, request = await team.start("bob", answer="accept")
    await team.admin("olga", "approve", id=request.id)
    assert await call == "sure: True" and team.requests.empty()


async def test_a_servers_approve_holds_for_its_working_tools_unless_one_opts_out(team):
    server = team.server(approve=True, search=True)
    server.tool(team.drop)
    server.tool(team.drop, name="free", approve=False)
    server.tool(team.drop, name="strict", approve="ops")
    server.resource("note://a")(lambda: "a note")
    await team.serve(server)
    async with team.client("bob", "accept") as client:
        await client.call_tool("search_tools", {"query": "drop"})
        await client.read_resource("note://a")
        await client.call_tool("free", {"table": "a"})
        assert team.asked == []
        await client.call_tool("call_tool", {"name": "drop", "arguments": {"table": "b"}})
    call, request = await team.start("bob", tool="strict", answer="accept")
    await team.admin("olga", "approve", id=request.id)
    await call
    assert team.asked == ['Allow this call of drop?\ntable: "b"'] and team.ran == ["a", "b", "users"]


async def test_where_overrides_meet_the_strictest_holds(team):
    overrides = {"d*": Override(approve="ops"), "dr*": Override(approve="write"), "drop": Override(approve=False)}
    (server := team.server(overrides=overrides)).tool(team.drop, approve=True)
    await team.serve(server)
    call, request = await team.start("bob")
    with pytest.raises(McpError):
        await team.admin("olga", "approve", id=request.id)
    await team.admin("ada", "approve", id=request.id)
    assert await call == "dropped users" and request.scopes == ("ops", "write")


async def test_a_forged_host_does_not_reach_the_link_that_approvers_get(team):
    (server := team.server(allowed_hosts=["other.example"])).tool(team.drop, approve="ops")
    await team.serve(server)
    headers = {"Authorization": "Bearer bob", "Host": "other.example"}
    async with Client.http(f"{team.base}/mcp", headers=headers) as client:
        call = asyncio.create_task(client.call_tool("drop", {"table": "users"}))
        request = await asyncio.wait_for(team.requests.get(), 30)
        await team.admin("bob", "refuse", id=request.id)
        assert (await call).is_error and request.url.startswith(team.base)


async def test_the_call_that_gives_the_link_does_not_use_up_the_rate_of_its_repeat(team):
    await team.serve(approve=True, rate_limit="1/day")
    await team.admin("ada", "approve", id=id_in(await team.call("ada")))
    assert await team.call("ada") == "dropped users"
    assert "Too many calls" in await team.call("ada")


async def test_what_one_user_can_leave_waiting_is_bounded(team):
    await team.serve(approve=True)
    assert "100,000 characters" in await team.call("ada", "x" * 100_001)
    texts = await asyncio.gather(*(team.call("ada", str(number)) for number in range(27)))
    assert sum("already wait" in text for text in texts) == 2
    assert id_in(await team.call("bob"))


@pytest.mark.parametrize("approve", [True, "ops"])
async def test_with_no_users_a_call_that_nobody_can_approve_fails_at_once(team, approve):
    (server := Server("acme")).tool(team.drop, approve=approve)
    async with Client.local(server) as client:
        assert "nobody is logged in" in (await client.call_tool("drop", {"table": "users"})).text
    assert team.ran == []


def test_a_blank_scope_is_refused():
    with pytest.raises(ValueError, match="approve must be"):
        Override(approve=" ")


@both_eras
async def test_a_script_needs_no_approval_but_each_call_in_it_does(team, era):
    (server := team.server(approve=True, code=True)).tool(team.drop)
    await team.serve(server)
    async with team.client("bob", "accept", protocol=era) as client:
        await client.call_tool("run_code", {"code": "for name in 'ab':\n    await drop(table=name)"})
    assert team.asked == [f'Allow this call of drop?\ntable: "{name}"' for name in "ab"] and team.ran == ["a", "b"]


async def test_an_authorize_that_is_false_as_a_value_still_has_pages_for_approvals():
    class Anyone(dict):
        def __call__(self, request):
            return User("ada")

    server = Server(authorize=Anyone(), approve=True)
    server.tool(lambda: "ran", name="drop")
    async with serving(server.asgi()) as url, Client.http(f"{url}/mcp") as ada:
        assert f"{url}/account" in (first := (await ada.call_tool("drop")).text)
        await server.disconnect_user("ada")
        assert id_in((await ada.call_tool("drop")).text) != id_in(first)
