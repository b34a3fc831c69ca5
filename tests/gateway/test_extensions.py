"""Extensions, search and the newer era work through a gateway as they do directly."""

import asyncio

import pytest

from aifei.mcp import Client, RpcError, Server, User
from aifei.mcp.client.connection import negotiation
from tests.gateway.scripted import Scripted
from tests.gateway.test_users import ERAS, connect, mounting
from tests.support import serving, until
from tests.ways import HANDSHAKE, STATELESS

__all__ = ["connect"]

APPS = "io.modelcontextprotocol/ui"


class Tapped:
    """A transport to a server, which keeps all that the client receives."""

    def __init__(self, server, user):
        self._inner, self.received = server.transport(User(user)), b""
        self.send, self.close = self._inner.send, self._inner.close

    async def open(self, receive, lost):
        def keep(data):
            self.received += data
            receive(data)

        await self._inner.open(keep, lost)


async def announcing(peer, params):
    peer.say(method="notifications/acme/ping", params={"for": params["arguments"]["who"]})
    peer.say(method="notifications/tasks/status", params={"taskId": "theirs"})
    return {"content": []}


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("options", "passes"), [({}, (True, True)), ({"shared": True}, (True, False)), ({"deny": ["x"]}, (False, False))]
)
async def test_an_extensions_notification_reaches_only_its_user(stack, era, options, passes):
    gateway = await stack.enter_async_context(mounting(Client(Scripted(announcing)), prefix="", **options))
    taps = {name: Tapped(gateway, name) for name in ("ada", "bob")}
    for name, tap in taps.items():
        client = await stack.enter_async_context(Client(lambda tap=tap: tap, protocol=era))
        await client.call_tool("t", {"who": name})
    for (name, tap), passed in zip(taps.items(), passes, strict=True):
        assert tap.received.count(b"acme/ping") == tap.received.count(f'"for":"{name}"'.encode()) == passed
        assert b"tasks/status" not in tap.received


async def test_an_extensions_notification_between_calls_reaches_the_standing_stream(stack):
    script = Scripted(announcing)
    tap = Tapped(await stack.enter_async_context(mounting(Client(script), prefix="")), "ada")
    client = await stack.enter_async_context(Client(lambda: tap, protocol=HANDSHAKE))
    await client.call_tool("t", {"who": "ada"})
    script.peers[-1].say(method="notifications/acme/later")
    await until(lambda: b"acme/later" in tap.received)


@pytest.mark.parametrize("era", ERAS)
async def test_a_users_session_declares_the_extensions_of_their_client(connect, era):
    gateway = mounting(Client(script := Scripted(announcing)))
    declared = {"extensions": {"acme/ink": {"colour": "red"}}, "experimental": {"draft": {}}}
    for name, capabilities in (("ada", declared), ("bob", {})):
        client = await connect(gateway, name, protocol=era, capabilities=capabilities)
        await client.call_tool("up_t", {"who": name})
    common, ada, bob = [
        frame["params"]["capabilities"]
        for peer in script.peers
        for frame in peer.heard
        if frame.get("method") == "initialize"
    ]
    assert ada["extensions"] == common["extensions"] | declared["extensions"]
    assert ada["experimental"] == declared["experimental"]
    assert bob == common
    assert list(common["extensions"]) == [APPS]


def searching():
    server = Server(search=True)
    server.tool(lambda: "sent", name="send")
    return Client.local(server)


@pytest.mark.parametrize("prefix", ["", "up"])
async def test_a_tool_behind_an_upstreams_search_can_be_called_by_name(connect, prefix):
    ada, start = await connect(mounting(searching(), prefix=prefix), "ada"), prefix and "up_"
    assert (await ada.call_tool(f"{start}send")).text == "sent"
    with pytest.raises(RpcError, match="Unknown tool"):
        await ada.call_tool(f"{start}other")


@pytest.mark.parametrize(
    ("rules", "hidden"),
    [
        ({"deny": ["send"]}, ""),
        ({"deny": ["send"], "allow": ["call_tool", "*"]}, ""),
        ({"allow": ["search_tools", "send"]}, ""),
        ({"scopes": ["mail"]}, ""),
        ({}, "up_send"),
        ({}, "up_call_tool"),
    ],
)
async def test_a_call_by_name_does_not_get_around_a_rule(connect, rules, hidden):
    gateway = Server(visible=lambda user, entry: entry.name != hidden)
    gateway.mount(searching(), prefix="up", **rules)
    with pytest.raises(RpcError, match="Unknown tool"):
        await (await connect(gateway, "ada")).call_tool("up_send")


async def test_a_slow_upstream_does_not_send_the_client_to_the_handshake_era(connect, monkeypatch):
    monkeypatch.setattr(negotiation, "_SILENCE", 0.3)
    inner = Server(instructions="Be kind.")

    @inner.middleware
    async def slow(ctx, call_next):
        if ctx.method == "tools/list":
            await asyncio.sleep(0.8)
        return await call_next(ctx)

    client = await connect(mounting(Client.local(inner), prefix=""))
    assert (client.protocol_version, client.instructions) == (STATELESS, "Be kind.")


async def test_a_relayed_request_of_an_extension_carries_its_mirrored_headers(stack):
    upstream = Server()
    upstream.extensions["acme/events"] = {}
    upstream.method("events/poll")(lambda ctx: {"named": ctx.headers.get("mcp-name")})
    direct = await stack.enter_async_context(serving(upstream.asgi()))
    url = await stack.enter_async_context(serving(mounting(Client.http(f"{direct}/mcp"), prefix="").asgi()))
    async with Client.http(f"{url}/mcp", headers={"Mcp-Name": "tick"}) as client:
        assert (await client.request("events/poll", {"name": "tick"}))["named"] == "tick"
