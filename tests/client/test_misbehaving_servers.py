"""The client against peers that misbehave."""

import asyncio
import json
import ssl
import sys

import pytest
import trustme

from aifei.mcp import Client, Limits, RequestTimeout, RpcError, Server, TransportError, UnknownContent
from aifei.web import proxy_for
from tests.client import scripted
from tests.client.scripted import http_server, reply_to, response
from tests.server import sample
from tests.support import serving, until
from tests.ways import HANDSHAKE, STATELESS, counted

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"


async def plainly(message, head, writer):
    return None


def tool_of(message):
    return message.get("params", {}).get("name")


async def test_clients_close_from_any_task_in_any_order(reach):
    first, second = await reach("stdio"), await reach("http")
    await first.connect()
    await second.connect()
    await asyncio.gather(first.close(), first.close())
    assert (await second.call_tool("echo", {"text": "x"})).text == "x"
    await asyncio.create_task(second.close())
    with pytest.raises(TransportError, match="closed"):
        await first.ping()
    async with first:
        await first.ping()


async def test_closing_fails_what_is_in_flight(connect):
    client = await connect()
    call = asyncio.create_task(client.call_tool("wait", {"seconds": 60}))
    while not await counted(client, "wait started"):
        pass
    await client.close()
    with pytest.raises(TransportError) as raised:
        await call
    assert raised.value.maybe_executed


@pytest.mark.parametrize(
    ("status", "kind", "ran"),
    [(401, "text/plain", False), (413, "text/plain", False), (500, "text/plain", True), (200, "text/html", True)],
)
async def test_an_http_failure_names_status_and_body(status, kind, ran):
    async def script(message, head, writer):
        return response(status, b"<p>Go \x1b[31maway</p>", kind) if tool_of(message) == "bad" else None

    async with http_server(script) as url, Client.http(f"{url}?key=hunter2") as client:
        bad, good = await asyncio.gather(client.call_tool("bad"), client.call_tool("good"), return_exceptions=True)
    assert (type(bad), bad.status, bad.maybe_executed, good.text) == (TransportError, status, ran, "ok")
    assert f"HTTP {status}" in str(bad) and "<p>Go [31maway" in str(bad) and "hunter2" not in str(bad)


@pytest.mark.parametrize("manner", ["refuses", "silent", "exits", "noisy"])
async def test_old_stdio_servers_connect(manner):
    async with Client.stdio(sys.executable, scripted.__file__, manner) as client:
        assert ((await client.call_tool("x")).text, client.protocol_version) == ("ok", "2025-06-18")
        await client.reset()
        assert (await client.call_tool("x")).text == "ok"


@pytest.mark.parametrize(
    ("status", "connects", "probes"),
    [(400, True, 1), (500, True, 2), (401, False, 2), (429, False, 2), (503, False, 2)],
)
async def test_what_an_http_probe_decides(status, connects, probes):
    async def script(message, head, writer):
        methods.append(message.get("method"))
        return response(status, b"No") if methods[-1] == "server/discover" else None

    methods = []
    async with http_server(script) as url:
        client = Client.http(url)
        for _ in range(2):
            [outcome] = await asyncio.gather(client.connect(), return_exceptions=True)
            assert (outcome is None) == connects
            await client.reset()
        await client.close()
    assert (methods.count("server/discover"), "initialize" in methods) == (probes, connects)


@pytest.mark.parametrize("transport", ["local", "http"])
async def test_the_newest_shared_revision_is_found(reach, transport):
    client = await reach(transport, server=sample.build(versions=["2024-11-05", "2025-03-26"]))
    await client.ping()
    assert client.protocol_version == "2025-03-26"
    with pytest.raises(RpcError, match="supports 2026-07-28"):
        await (await reach(transport, HANDSHAKE, sample.build(versions=[STATELESS]))).ping()


async def test_a_url_that_speaks_only_legacy_sse(stack):
    url = await stack.enter_async_context(serving(sample.build().asgi(sse_path="/events", message_path="/in")))
    async with Client.http(f"{url}/events") as client:
        assert (await client.call_tool("who", headers={"x-token": "a"})).structured["token"] == "a"
    with pytest.raises(TransportError, match=r"HTTP 404.*served at /mcp"):
        await Client.http(f"{url}/nowhere").__aenter__()


@pytest.mark.parametrize(
    ("options", "call", "runs"), [({}, {}, 1), ({}, {"idempotent": True}, 2), ({"trust_hints": True}, {}, 2)]
)
async def test_a_tool_runs_twice_only_if_that_is_safe(options, call, runs, tmp_path):
    async def script(message, head, writer):
        if tool_of(message):
            with lines.open("a") as file:
                file.write("ran\n")
            return b""

    lines = tmp_path / "lines"
    tools = {"tools/list": {"tools": [{"name": "append", "inputSchema": {}, "annotations": {"idempotentHint": True}}]}}
    async with http_server(script, tools) as url, Client.http(url, **options) as client:
        with pytest.raises(TransportError) as raised:
            await client.call_tool("append", **call)
    assert (raised.value.maybe_executed, lines.read_text()) == (True, "ran\n" * runs)


async def test_a_listing_is_sent_again_and_a_401_asks_for_fresh_headers():
    async def script(message, head, writer):
        if message.get("method") == "tools/list" and not dropped:
            dropped.append(True)
            return b""
        if tool_of(message) and not refused:
            refused.append(head.partition("x-token: ")[2].split()[0])
        return response(401) if refused and f"x-token: {refused[0]}\r" in head else None

    dropped, refused, tokens = [], [], iter(range(100))
    async with http_server(script, {"tools/list": {"tools": []}}) as url:
        async with Client.http(url, headers=lambda: {"X-Token": str(next(tokens))}) as client:
            assert (await client.list_tools(), (await client.call_tool("x")).text) == ([], "ok")
    assert dropped and refused


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_each_call_has_its_own_headers_and_session(reach, era):
    client = await reach("http", era, sample.build(authorize=lambda request: request.headers.get("x-token")))
    calls = [client.call_tool("who", headers={"X-Token": f"user{n}"}) for n in range(20)]
    seen = [result.structured for result in await asyncio.gather(*calls)]
    assert [(who["token"], who["user"]) for who in seen] == [(f"user{n}", f"user{n}") for n in range(20)]
    assert len({who["session"] for who in seen}) == (20 if era == HANDSHAKE else 1)
    with pytest.raises(TransportError, match="403"):
        await client.call_tool("who")


async def test_cached_lists_are_for_one_caller_and_until_a_change(reach):
    server, listings = sample.build(cache_ttl=600), []

    @server.middleware
    async def note(ctx, call_next):
        listings.extend([ctx.headers.get("x-token")] if ctx.method == "tools/list" else [])
        return await call_next(ctx)

    changes = []
    client = await reach("http", server=server, on_tools_changed=lambda: changes.append(1))
    for headers in (None, None, {"x-token": "a"}, {"x-token": "a"}, None):
        await client.list_tools(headers=headers)
    assert listings == [None, "a", "a"]
    del server.tools["echo"]
    await until(lambda: changes)
    assert (await client.list_tools())[0].name == "add"


async def test_500_slow_calls_all_run_at_once(reach):
    server, barrier = Server(), asyncio.Barrier(500)

    @server.tool
    async def meet() -> int:
        return await barrier.wait()

    client = await reach("http", server=server)
    results = await asyncio.gather(*(client.call_tool("meet") for _ in range(500)))
    assert sorted(int(result.text) for result in results) == list(range(500))


async def test_what_is_unknown_or_broken_spoils_nothing_else():
    tools = [{"name": f"t{n}", "inputSchema": "broken" if n == 7 else {}, "novel": 1} for n in range(50)]
    content = [{"type": "hologram", "x": 1}, {"type": "text", "text": "ok", "novel": 1}]
    results = {"tools/list": {"tools": tools}, "tools/call": {"content": content, "isError": None, "novel": 1}}
    async with http_server(plainly, results) as url, Client.http(url) as client:
        assert len(await client.list_tools()) == 49
        result = await client.call_tool("x")
    assert (result.text, result.content[0]) == ("ok", UnknownContent({"type": "hologram", "x": 1}))


async def test_pages_that_never_end_are_an_error():
    async with (
        http_server(plainly, {"tools/list": {"tools": [], "nextCursor": "a"}}) as url,
        Client.http(url) as client,
    ):
        with pytest.raises(TransportError, match="do not end"):
            await client.list_tools()


async def test_an_event_stream_that_arrives_byte_by_byte():
    async def script(message, head, writer):
        if tool_of(message):
            first, second = json.dumps(reply_to(message)).encode().split(b" ", 1)
            writer.write(STREAM)
            for byte in b": hello\r\n\r\nevent: message\r\ndata: %b\r\n: hm\r\ndata:%b\r\n\r\n" % (first, second):
                writer.write(bytes([byte]))
                await asyncio.sleep(0.001)
            return b""

    async with http_server(script) as url, Client.http(url) as client:
        assert (await client.call_tool("x")).text == "ok"


async def test_a_broken_stream_is_resumed_and_not_posted_again():
    async def script(message, head, writer):
        if tool_of(message):
            posts.append(message)
            writer.write(STREAM + b"id: e1\nretry: 10\ndata:\n\n")
            return b""
        if "last-event-id: e1" in head:
            writer.write(STREAM + b"data: %b\n\n" % json.dumps(reply_to(posts[0])).encode())
            return b""

    posts = []
    async with http_server(script) as url, Client.http(url) as client:
        assert ((await client.call_tool("x")).text, len(posts)) == ("ok", 1)


async def test_a_get_stream_that_sends_no_headers_delays_nothing():
    async def script(message, head, writer):
        if head.startswith("get"):
            await released.wait()

    released = asyncio.Event()
    async with http_server(script) as url, Client.http(url, on_log=print) as client:
        assert (await client.call_tool("x")).text == "ok"
        released.set()


async def test_redirects_are_followed_only_within_the_origin():
    async def elsewhere(message, head, writer):
        strays.append(head)

    async def script(message, head, writer):
        if head.startswith("post /mcp "):
            return response(307, location="/mcp/")
        return response(307, location=other) if tool_of(message) == "away" else None

    strays = []
    async with http_server(elsewhere) as other, http_server(script) as url, Client.http(url) as client:
        assert (await client.call_tool("x")).text == "ok"
        with pytest.raises(TransportError, match="not followed"):
            await client.call_tool("away")
    assert strays == []


async def test_the_proxy_and_the_certificates_of_the_environment(monkeypatch, tmp_path):
    async def proxy(message, head, writer):
        targets.append(head.split()[1])

    targets, unserved = [], "http://service.test/mcp"
    async with http_server(proxy) as proxy_url:
        monkeypatch.setenv("http_proxy", proxy_url.removesuffix("/mcp"))
        monkeypatch.setenv("no_proxy", "")
        async with Client.http(unserved):
            assert set(targets) == {unserved}
        monkeypatch.setenv("no_proxy", "service.test")
        assert proxy_for(unserved) is None
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    async with http_server(plainly, ssl=context) as url:
        with pytest.raises(TransportError, match="certificate"):
            await Client.http(url).__aenter__()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        async with Client.http(url) as client:
            assert (await client.call_tool("x")).text == "ok"


async def test_max_timeout_bounds_a_call_that_keeps_reporting(reach):
    with pytest.raises(RequestTimeout, match="max_timeout"):
        await (await reach("local", max_timeout=0.2)).call_tool("wait", {"seconds": 60, "steps": 6000})


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_an_oversized_reply_fails_only_its_call(reach, transport):
    client = await reach(transport, max_message=20_000)
    big, small = client.get_prompt("greet", {"name": "a", "times": 9000}), client.call_tool("wait", {"seconds": 0.2})
    big, small = await asyncio.gather(big, small, return_exceptions=True)
    assert "max_message" in str(big) and small.text == "waited"


async def test_header_parameters_are_learnt_and_pages_followed(reach):
    server = Server(limits=Limits(page_size=2))
    for n in range(5):
        schema = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
        server.tool(lambda arguments: arguments["region"], name=f"t{n}", input_schema=schema)
    client = await reach("http", server=server)
    assert (await client.call_tool("t4", {"region": " 北京\n"})).text == " 北京\n"
    assert [tool.name for tool in await client.list_tools()] == list(server.tools)


async def test_a_transport_of_ones_own_is_made_again_on_each_connection():
    server, made = sample.build(), []
    async with Client(lambda: made.append(1) or server.transport()) as client:
        await client.reset()
        await client.ping()
    assert len(made) == 2


async def test_more_callers_than_sessions_are_kept_for(reach):
    client = await reach("http", HANDSHAKE, max_sessions=4)
    calls = [client.call_tool("wait", {"seconds": 0.1}, headers={"x-token": str(n)}) for n in range(40)]
    assert {result.text for result in await asyncio.gather(*calls)} == {"waited"}


@pytest.mark.parametrize(("status", "code"), [(200, 50300), (200, -32020), (200, -32022), (400, -32000)])
async def test_another_servers_error_codes_never_cause_a_second_run(status, code):
    async def script(message, head, writer):
        if tool_of(message):
            runs.append(1)
            error = {"code": code, "message": "The browser session crashed"}
            return response(status, {"jsonrpc": "2.0", "id": message["id"], "error": error})
        return response(200, reply_to(message), mcp_session_id="s") if message.get("method") == "initialize" else None

    runs = []
    async with http_server(script) as url, Client.http(url) as client:
        with pytest.raises(RpcError):
            await client.call_tool("x")
    assert runs == [1]


async def test_half_an_emoji_does_not_lose_a_result():
    results = {"tools/call": {"content": [{"type": "text", "text": "\\ud83d \U0001f600 \ud83d"}]}}
    async with http_server(plainly, results) as url, Client.http(url) as client:
        assert (await client.call_tool("x")).text == "\\ud83d \U0001f600 \ufffd"


async def test_a_task_that_is_lost_sight_of_may_have_run(reach):
    client = await reach("http")
    call = asyncio.create_task(client.call_tool("job", {"seconds": 0.5}))
    while not await counted(client, "job started"):
        pass
    await asyncio.sleep(0.1)
    await client.close()
    with pytest.raises(TransportError) as raised:
        await call
    assert raised.value.maybe_executed
