"""Real hosts, set up by `aifei install`, use our servers.

A host takes seconds to start, so each test does several things in one session.
"""

import re
from pathlib import Path

import pytest

from aifei.mcp import Client, Context, OAuthProxy, User
from tests.hosts.hosts import Codex, CodexWithPerson, Gemini, Inspector, Opencode
from tests.hosts.shop import shop
from tests.oauth.issuer import answering
from tests.oauth.site import Browser
from tests.oauth.vendors import APP, SECRET, OpenId
from tests.support import free_port, serving

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(600)]
each_host = pytest.mark.parametrize("kind", [Codex, Gemini, Opencode, Inspector])


def by_token(request):
    """A user's token is their id. Olga may approve."""
    id = request.headers.get("authorization", "").removeprefix("Bearer ")
    return id in ("ada", "olga") and User(id, ["ops"] if id == "olga" else [])


async def list_and_call(host, server):
    schema = await host.schema(server, "pack")
    assert schema["required"] == ["items"] and schema["properties"]["speed"]["enum"] == ["slow", "fast"]
    items = [{"name": "cup", "count": 2}, {"name": "pot"}]
    assert "3 items go fast to 北京" in await host.call(server, "pack", items=items, speed="fast", note="北京")


async def read_a_kept_result(host, server):
    outline = await host.call(server, "orders")
    assert len(outline) < 4000 and "lost" not in outline
    id = re.search(r'read_result with id="(\w+)"', outline)[1]
    assert "[2777]" in await host.call(server, "read_result", id=id, query="[?state=='lost'].id")


@each_host
async def test_a_host_lists_calls_reads_a_kept_result_and_waits_for_an_approver(kind, tmp_path):
    host, events = kind(tmp_path), []

    async def approve(request):
        events.append(f"{request.user} asks for {request.arguments}")
        async with Client.http(f"{base}/mcp", headers={"Authorization": "Bearer olga"}) as olga:
            await olga.request("aifei/admin", {"command": "approve", "arguments": {"id": request.id}})

    server = shop(authorize=by_token, on_approval=approve)

    @server.tool(approve="ops")
    def refund(order: int) -> str:
        events.append("it runs")
        return f"refunded {order}"

    async with serving(server.asgi()) as base:
        await host.install("stdio", Path(__file__).with_name("shop.py"))
        token = "ada" if kind is Inspector else "${SHOP_TOKEN}"  # The Inspector fills in no variables.
        await host.install("http", f"{base}/mcp", "-H", f"Authorization: Bearer {token}")
        host.env["SHOP_TOKEN"] = "ada"
        async with host.session():
            await list_and_call(host, "stdio")
            await list_and_call(host, "http")
            if kind is not Inspector:  # Each of its runs starts a new server, which has kept nothing.
                await read_a_kept_result(host, "stdio")
            await read_a_kept_result(host, "http")
            assert "refunded 7" in await host.call("http", "refund", order=7)
    assert events == ["ada asks for {'order': 7}", "it runs"]


@each_host
async def test_a_person_logs_in_through_a_host_and_decides_on_their_own_call(kind, tmp_path):
    host, vendor, browser, port, refunded = kind(tmp_path), OpenId(), Browser(), free_port(), []
    async with answering(vendor) as vendor.url:
        app = {"client_id": APP, "client_secret": SECRET, "base_url": f"http://127.0.0.1:{port}"}
        server = shop(authorize=OAuthProxy(vendor.url, allow=["domain:acme.example"], **app))

        @server.tool(approve=True)
        def refund(order: int, ctx: Context) -> str:
            refunded.append(order)
            return f"refunded {order} for {ctx.user.id}"

        async with serving(server.asgi(), port) as base:
            await host.install("shop", f"{base}/mcp")
            await host.log_in("shop", browser)
            async with host.session():
                refusal = await host.call("shop", "refund", order=8)
                assert refunded == []
                if kind is Codex:  # It can be asked, and in batch mode it says no to every question.
                    assert "The user refused" in refusal
                    return
                link, id = re.search(rf"({base}/account)#approval-(\w+)", refusal).groups()
                await browser.press(await browser.open(link), do="approve", id=id)
                assert "refunded 8 for ada" in await host.call("shop", "refund", order=8)
    assert refunded == [8]


async def test_codex_asks_its_person_and_the_call_runs_once_after_a_yes(tmp_path):
    host, server, runs = CodexWithPerson(tmp_path), shop(), []

    @server.tool(approve=True)
    def refund(order: int) -> str:
        runs.append((order, len(host.asked)))
        return f"refunded {order}"

    async with serving(server.asgi()) as base:
        await host.install("shop", f"{base}/mcp")
        async with host.session():
            assert "refunded 8" in await host.call("shop", "refund", order=8)
    [question] = host.asked
    assert "refund" in question["message"] and runs == [(8, 1)]
