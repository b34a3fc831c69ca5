"""One client and several users: they share no session, list, cookie or context."""

import asyncio
import contextlib
import contextvars
import threading

import pytest

from aifei.mcp import Client, Context, RpcError, Server, SyncClient, TransportError, User
from aifei.mcp.protocol.exchange import upstream_of
from tests.client.scripted import http_server, reply_to, response
from tests.support import free_port, serving, until

HANDSHAKE, STATELESS = ERAS = ["2025-11-25", "2026-07-28"]
who = contextvars.ContextVar("who", default=None)


@contextlib.asynccontextmanager
async def shop(revoked=(), port=0):
    def authorize(request):
        name = request.headers.get("authorization", "")
        return None if not name or name in revoked else User(name.partition(".")[0], {name})

    server = Server("shop", authorize=authorize, cache_ttl=300)
    server.tool(lambda: "", name="secret", scopes=["admin"])
    server.resource("memo://a")(lambda: "a")

    @server.tool
    async def me(ctx: Context) -> str:
        return f"{ctx.user.id} {ctx.session_id}"

    async with server, serving(server.asgi(sse_path="/sse"), port) as base:
        yield server, base


class Login:
    def __init__(self, token):
        self.token = token

    async def headers(self, url):
        return {"Authorization": self.token}

    async def challenged(self, *details):
        return False


class KnownLogin(Login):
    def identity(self, url):
        return self.token.partition(".")[0]


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
@pytest.mark.parametrize("way", ["function", "call", "auth"])
async def test_each_user_keeps_one_session_of_their_own(way, path):
    class CurrentUser(Login):
        async def headers(self, url):
            return {"Authorization": who.get() + ""}  # This raises where there is no user.

        def identity(self, url):
            return who.get()

    async def shopper(name):
        who.set(name)
        headers = {"Authorization": name} if way == "call" else None
        return {(await client.call_tool("me", headers=headers)).text for _ in range(5)}

    options = {"function": {"headers": lambda: {"Authorization": who.get()}}, "auth": {"auth": CurrentUser("")}}
    async with shop() as (server, base):
        client = (Client.sse if path == "/sse" else Client.http)(
            base + path, protocol=HANDSHAKE, **options.get(way, {})
        )
        seen = await asyncio.gather(*map(shopper, names := ["ann", "bob", "cy"]))
        await client.close()
        await until(lambda: server.session_count == 0)
    assert [[text.split()[0] for text in texts] for texts in seen] == [[name] for name in names]
    assert len({text.split()[1] for texts in seen for text in texts}) == 3


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_headers_function_runs_in_the_callers_thread(blocking):
    local = threading.local()

    def request(name):
        local.name = name
        return (client.call_tool("me") if blocking else asyncio.run(client.aio.call_tool("me"))).text.split()[0]

    async with shop() as (_, base):
        client = SyncClient.http(f"{base}/mcp", headers=lambda: {"Authorization": local.name})
        assert await asyncio.gather(*(asyncio.to_thread(request, name) for name in "ab")) == ["a", "b"]
        await client.aio.close()


@pytest.mark.parametrize("era", ERAS)
async def test_a_list_is_never_kept_for_another_login(era):
    async with shop() as (_, base), Client.http(f"{base}/mcp", auth=(login := Login("admin")), protocol=era) as client:
        assert "secret" in [tool.name for tool in await client.list_tools()]
        login.token = "guest"
        assert "secret" not in [tool.name for tool in await client.list_tools()]


async def test_a_refreshed_token_keeps_its_session_and_a_new_login_takes_the_subscriptions():
    login, updated = KnownLogin("ann.1"), []
    async with shop() as (server, base):
        async with Client.http(f"{base}/mcp", auth=login, protocol=HANDSHAKE, on_resource_updated=updated.append) as c:
            await c.subscribe("memo://a")
            first = (await c.call_tool("me")).text
            login.token = "ann.2"
            assert (await c.call_tool("me")).text == first
            login.token = "bob.1"
            assert (await c.call_tool("me")).text.split()[1] != first.split()[1]
            await until(lambda: updated and server.session_count == 1)
            await server.notify_resource_updated("memo://a")
            await until(lambda: len(updated) == 2)


@pytest.mark.parametrize("era", ERAS)
async def test_a_listener_whose_token_expired_asks_the_function_again(era):
    token, updated = ["ann.1"], []
    options = {"headers": lambda: {"Authorization": token[0]}, "on_resource_updated": updated.append}
    client = Client.http(f"http://127.0.0.1:{(port := free_port())}/mcp", protocol=era, **options)
    async with shop(port=port):
        await client.subscribe("memo://a")
    token[0] = "ann.2"
    async with shop(["ann.1"], port) as (server, _):
        await until(lambda: updated)
        updated.clear()
        await server.notify_resource_updated("memo://a")
        await until(lambda: updated)
        await client.close()


async def test_cookies_stay_with_their_caller():
    async def script(message, head, writer):
        name = head.partition("x-user: ")[2].partition("\r")[0]
        if "cookie:" in head:
            pairs.add((name, head.partition("cookie: ")[2].partition("\r")[0]))
        return response(200, reply, set_cookie=f"for={name}") if (reply := reply_to(message, found)) else None

    pairs, found = set(), {"server/discover": {"supportedVersions": [STATELESS], "capabilities": {}}}
    async with http_server(script) as url:
        client = Client.http(url)
        for name in "abab":
            await client.call_tool("x", headers={"X-User": name})
        await client.close()
    assert pairs == {("a", "for=a"), ("b", "for=b")}


async def test_instructions_are_asked_for_each_caller():
    async def script(message, head, writer):
        text = head.partition("x-user: ")[2].partition("\r")[0]
        found = {"supportedVersions": [STATELESS], "instructions": text}
        return response(200, reply_to(message, {"server/discover": found}))

    async with http_server(script) as url, Client.http(url) as client:
        assert [await client.get_instructions(headers={"X-User": name}) for name in "ab"] == ["a", "b"]


async def test_auth_signs_each_request_and_sees_each_response():
    class Signer(Login):
        nonce = "0"

        def sign(self, method, url, headers):
            return {**headers, "Proof": f"{method} {self.nonce}"}

        def observe(self, url, headers):
            self.nonce = headers.get("nonce", self.nonce)

    async def script(message, head, writer):
        proofs.append(head.partition("proof: ")[2].partition("\r")[0])
        return response(200, reply, Nonce="1", mcp_session_id="s") if (reply := reply_to(message)) else None

    proofs = []
    async with http_server(script) as url, Client.http(url, auth=Signer("t"), protocol="2025-06-18"):
        pass
    assert proofs == ["post 0", "post 1", "delete 1"]


@pytest.mark.parametrize("era", ERAS)
async def test_callbacks_run_in_the_context_of_their_call(era):
    server, logs = Server("bank"), []

    @server.tool
    async def pay(name: str, ctx: Context) -> str:
        await ctx.warning(name)
        return str(await ctx.elicit(name))

    async def user(name):
        who.set(name)
        return (await client.call_tool("pay", {"name": name})).text

    def on_elicit(request):
        return (request.message, request.server) == (who.get(), "bank")

    options = {"on_elicit": on_elicit, "on_log": lambda log: logs.append((log.data, who.get()))}
    async with Client.local(server, protocol=era, **options) as client:
        assert await asyncio.gather(user("ann"), user("bob")) == ["True", "True"]
    assert sorted(logs) == [("ann", "ann"), ("bob", "bob")]


class Relay:
    client_capabilities, log_level, needs_stateless = {"elicitation": {}}, "debug", False

    def __init__(self):
        self.heard = []

    async def log(self, level, data, *, logger=None):
        await asyncio.sleep(0.01)
        self.heard.append(data)

    async def ask(self, method, params):
        self.heard.append(params["message"])
        return {"action": "decline"}


async def unnamed(peer, message):
    peer.say(method="notifications/message", params={"level": "info", "data": "whose?"})
    await peer.ask("elicitation/create", {"message": "who?", "requestedSchema": {"type": "object"}})
    peer.say(id=message["id"], result={"content": []})


async def test_a_message_that_names_no_call_gets_an_empty_context(peer):
    seen = []
    who.set("ann")
    record = lambda _: seen.append(who.get())  # noqa: E731
    async with Client(peer(unnamed), on_log=record, on_elicit=record) as client:
        await client.call_tool("x")
        assert seen == [None, None]


async def test_a_message_that_names_no_call_goes_to_the_owner_and_not_to_the_only_caller(peer):
    owner, caller = Relay(), Relay()
    client = upstream_of(Client(peer(unnamed))).sibling(owner, lambda *_: None, "peer")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.close)
        await client.relay("tools/call", {"name": "x"}, caller)
        assert (sorted(owner.heard), caller.heard) == (["who?", "whose?"], [])


async def test_a_mounts_own_header_takes_the_place_of_the_clients_login():
    async with shop() as (_, base), Client.http(f"{base}/mcp", auth=Login("ann")) as client, Server() as gateway:
        gateway.mount(client, headers=lambda user: {"Authorization": user.id})
        async with Client.local(gateway, user="bob") as other:
            assert (await other.call_tool("me")).text.startswith("bob")
        assert (await client.call_tool("me")).text.startswith("ann")


async def test_a_subscription_is_checked_for_each_user():
    async with shop(["eve"]) as (_, base):
        client = Client.http(f"{base}/mcp", headers=lambda: {"Authorization": who.get()})
        who.set("ann")
        await client.subscribe("memo://a")
        who.set("eve")
        with pytest.raises((RpcError, TransportError)):
            await client.subscribe("memo://a")
        await client.close()
