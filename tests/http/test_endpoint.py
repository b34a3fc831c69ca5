"""The server over HTTP, seen from the wire."""

import asyncio
import contextlib
import gc
import json
import signal
import subprocess
import sys
import tracemalloc
from urllib.parse import urlsplit

import pytest
from fastapi import FastAPI

from aifei.mcp import Client, Limits, Server, Unauthorized, User
from tests.http.wire import ACCEPT, mirrors, request, wired
from tests.server import sample
from tests.support import ROOT, free_port, process_on, serving, until
from tests.ways import HANDSHAKE, counted


def text(response):
    return response.reply["result"]["content"][0]["text"]


async def raw(wire, head, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(wire.url).port)
    lines = "".join(f"{name}: {value}\r\n" for name, value in head.items())
    writer.write(
        f"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n{lines}\r\n".encode() + body
    )
    return reader, writer


def with_lifespan(name, events):
    @contextlib.asynccontextmanager
    async def lifespan(server):
        events.append(f"{name} up")
        await asyncio.sleep(0.01)
        yield name
        events.append(f"{name} down")

    server = Server(name, lifespan=lifespan)

    @server.tool
    def state(ctx: sample.Context):
        return ctx.lifespan

    return server


async def test_servers_mounted_in_fastapi_which_forwards_no_lifespan():
    events, api = [], FastAPI()
    first, second = with_lifespan("a", events), with_lifespan("b", events)
    api.mount("/mcp", first.asgi())
    api.mount("/b", second.asgi(sse_path="/sse"))
    async with wired(api) as wire:
        calls = [wire.stateless("tools/call", url=wire.base + path, name="state") for path in ["/mcp/", "/b/mcp"] * 3]
        assert [text(response) for response in await asyncio.gather(*calls)] == ["a", "b"] * 3
        for path, name in [("/mcp", "a"), ("/b/sse", "b")]:
            async with Client.http(wire.base + path) as client:
                assert (await client.call_tool("state")).text == name
        await first.close()
        assert sorted(events) == ["a down", "a up", "b up"]
        assert (await wire.stateless("tools/list", url=wire.url + "/")).status == 503
        await second.close()


@pytest.mark.parametrize("spelling", ["in front", "middleware"])
async def test_in_front_of_another_app(spelling):
    @contextlib.asynccontextmanager
    async def lifespan(api):
        events.append("api up")
        yield
        events.append("api down")

    events = []
    api, server = FastAPI(lifespan=lifespan), with_lifespan("mcp", events)
    api.get("/health")(lambda: "fine")
    if spelling == "middleware":
        api.add_middleware(server.asgi, path="/mcp")
    async with wired(api if spelling == "middleware" else server.asgi(api)) as wire:
        for path in ("/mcp", "/mcp/"):
            assert text(await wire.stateless("tools/call", url=wire.base + path, name="state")) == "mcp"
        async with wire.http.get(wire.base + "/health") as response:
            assert await response.json() == "fine"
    assert events == ["mcp up", "api up", "mcp down", "api down"]


async def test_an_open_stream_does_not_hold_up_a_foreign_hosts_shutdown():
    port = free_port()
    code = f"import uvicorn; from tests.server import sample; uvicorn.run(sample.build().asgi(), port={port})"
    with process_on(port, sys.executable, "-c", code, cwd=ROOT, stderr=subprocess.DEVNULL) as host:
        async with Client.http(f"http://127.0.0.1:{port}/mcp", on_tools_changed=print):
            host.send_signal(signal.SIGINT)
            await until(lambda: host.poll() is not None)


async def test_hosts_origins_and_cors():
    server = sample.build(
        allowed_origins=["https://app.example"],
        allowed_hosts=["mcp.example"],
        authorize=lambda r: "x-token" in r.headers,
    )
    async with wired(server.asgi()) as wire:
        for headers, status, named in [
            ({"origin": "https://evil.example"}, 403, "allowed_origins"),
            ({"origin": "null"}, 403, "allowed_origins"),
            ({"host": "evil.example", "origin": "http://evil.example"}, 403, "allowed_hosts"),
            ({"host": "localhost.evil.example"}, 403, "allowed_hosts"),
            ({"host": "mcp.example:443"}, 200, "tools"),
            ({"origin": wire.base}, 200, "tools"),
        ]:
            response = await wire.stateless("tools/list", {"x-token": "a", **headers})
            assert (response.status, named in response.body) == (status, True)
        asking = {"origin": "https://app.example", "access-control-request-headers": "x-token, mcp-session-id"}
        async with wire.http.options(wire.url, headers=asking) as preflight:
            assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (200, "https://app.example")
            assert "x-token" in preflight.headers["access-control-allow-headers"]
        await wire.open_session(headers={"origin": "https://app.example", "x-token": "a"})
        assert "mcp-session-id" in wire.opened.headers["access-control-expose-headers"]


async def test_what_authorize_may_say():
    async def authorize(request):
        verdict = verdicts[request.headers["x-case"]]
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    verdicts = {"true": True, "id": "ada", "user": User("alan"), "none": None, "one": 1, "empty": ""}
    verdicts |= {"crash": OSError("hunter2"), "login": Unauthorized(challenge='Bearer realm="x"')}
    async with wired(sample.build(authorize=authorize).asgi()) as wire:
        responses = {case: await wire.stateless("tools/call", {"x-case": case}, name="who") for case in verdicts}
        assert [response.status for response in responses.values()] == [200, 200, 200, 403, 403, 403, 403, 401]
        assert [json.loads(text(responses[case]))["user"] for case in ("true", "id", "user")] == [None, "ada", "alan"]
        assert responses["login"].headers["www-authenticate"] == 'Bearer realm="x"'
        assert "hunter2" not in responses["crash"].body
        session = await wire.open_session(headers={"x-case": "id"})
        assert [(await wire.send("ping", session | {"x-case": case})).status for case in ("id", "user", "true")] == [
            200,
            404,
            404,
        ]


async def test_two_calls_in_one_session_see_their_own_headers():
    async with wired(sample.build().asgi()) as wire:
        session = await wire.open_session()
        calls = [wire.send("tools/call", session | {"x-token": token}, id=token, name="who") for token in "ab"]
        seen = [json.loads(text(response)) for response in await asyncio.gather(*calls)]
    assert [(who["token"], who["session"]) for who in seen] == [(token, session["mcp-session-id"]) for token in "ab"]


async def test_keep_alive_holds_a_quiet_call_open_through_a_proxy():
    async def pipe(reader, writer, patience):
        with contextlib.suppress(TimeoutError, OSError), contextlib.closing(writer):
            while data := await asyncio.wait_for(reader.read(65536), patience):
                writer.write(data)

    async def proxy(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pipe(reader, inner_writer, None), pipe(inner_reader, writer, 1))

    async with serving(sample.build(limits=Limits(keep_alive=0.1)).asgi()) as url:
        async with await asyncio.start_server(proxy, "127.0.0.1", 0) as front:
            async with Client.http(f"http://127.0.0.1:{front.sockets[0].getsockname()[1]}/mcp") as client:
                assert (await client.call_tool("wait", {"seconds": 3})).text == "waited"


async def test_sessions_by_the_thousand_leave_nothing_behind():
    async def churn(count):
        statuses = set()
        for n in range(count):
            session = await wire.open_session()
            statuses.add(wire.opened.status)
            if n % 2:
                (await wire.http.delete(wire.url, headers=session)).release()
        await until(lambda: server.session_count == 0)
        gc.collect()
        return statuses

    server = sample.build(limits=Limits(session_idle=0.4, max_sessions=10))
    async with wired(server.asgi()) as wire:
        await churn(100)
        tasks = len(asyncio.all_tasks())
        tracemalloc.start()
        try:
            assert await churn(1500) == {200, 503}
            ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/aifei/*")])
        finally:
            tracemalloc.stop()
        assert sum(trace.size for trace in ours.traces) < 30_000
        await until(lambda: len(asyncio.all_tasks()) <= tasks)


async def test_an_idle_session_expires_and_a_busy_one_does_not():
    async with wired(sample.build(limits=Limits(session_idle=0.4)).asgi()) as wire:
        idle, busy = await wire.open_session(), await wire.open_session()
        assert text(await wire.send("tools/call", busy, name="wait", arguments={"seconds": 1.5})) == "waited"
        assert [(await wire.send("ping", session)).status for session in (busy, idle)] == [200, 404]


async def test_clients_that_drop_bother_nobody(caplog):
    server = sample.build(limits=Limits(body_timeout=0.3))
    async with wired(server.asgi()) as wire, Client.http(wire.url) as client:
        _, writer = await raw(wire, {"content-length": 1000}, b'{"jsonrpc"')
        await asyncio.sleep(0.01)
        writer.close()
        reader, writer = await raw(wire, {"content-length": 1000}, b'{"jsonrpc"')
        assert b" 408 " in await reader.readline()
        writer.close()
        message = request("tools/call", name="wait", arguments={"seconds": 60, "steps": 6000})
        message["params"]["_meta"]["progressToken"] = 1
        async with wire.http.post(wire.url, json=message, headers=mirrors(message)) as response:
            await response.content.readline()
        while not await counted(client, "wait ended"):
            await asyncio.sleep(0.01)
        session = await wire.open_session()
        for id in range(50):
            call = wire.send("tools/call", session, id=id, name="wait", arguments={"seconds": id / 20_000})
            cancel = wire.send("notifications/cancelled", session, id=None, requestId=id)
            assert [response.status for response in await asyncio.gather(call, cancel)] == [200, 202]
    assert caplog.text == ""


async def test_a_dropped_response_does_not_cancel_in_the_handshake_era():
    server, finished = Server(), []

    @server.tool
    async def work(ctx: sample.Context):
        await ctx.info("started")
        await asyncio.sleep(0.3)
        finished.append(True)

    async with wired(server.asgi()) as wire:
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "work"}}
        (await wire.http.post(wire.url, json=message, headers=await wire.open_session())).close()
        await until(lambda: finished)


async def test_bad_requests_get_the_right_status():
    async with wired(sample.build(limits=Limits(max_message=300_000)).asgi()) as wire:
        session = await wire.open_session()

        async def outcome(data, headers=session, kind="application/json"):
            async with wire.http.post(wire.url, data=data, headers=headers | {"content-type": kind}) as response:
                return response.status, (await response.json())["error"]["code"]

        async def chunks():
            for _ in range(4):
                yield b" " * 100_000

        ping = b'{"jsonrpc":"2.0","id":1,"method":"ping"}'
        assert await outcome(b"{broken") == await outcome(b"[" * 100_000) == await outcome(b'"\xff"') == (400, -32700)
        assert await outcome(b"5") == await outcome(b"[%b]" % ping) == await outcome(ping, ACCEPT) == (400, -32600)
        assert await outcome(ping, session | {"mcp-protocol-version": "1999-01-01"}) == (400, -32600)
        assert await outcome(b" " * 400_000) == await outcome(chunks()) == (413, -32600)
        assert await outcome(ping, kind="text/plain") == (415, -32600)
        assert await outcome(ping, {"mcp-session-id": "unknown"}) == (404, -32600)
        assert await outcome(ping.replace(b"ping", b"pong")) == (200, -32601)
        assert (await wire.stateless("pong")).status == (await wire.stateless("ping")).status == 404
        assert (await wire.stateless("tools/list", cursor="x")).reply["error"]["code"] == -32602
        assert (await wire.send("ping", session)).reply["result"] == {}


async def test_batches_in_the_revision_that_has_them():
    batch = [
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": {"text": "a"}}},
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        {"id": 2},
    ]
    async with wired(sample.build().asgi()) as wire:
        session = await wire.open_session("2025-03-26")
        first, second = (await wire.post(batch, session)).reply
        assert (first["result"]["content"][0]["text"], second["id"], second["error"]["code"]) == ("a", 2, -32600)
        assert (await wire.post(batch[1:2], session)).status == 202


@pytest.mark.parametrize(
    ("version", "tool_fields", "blocks", "structured"),
    [
        ("2024-11-05", set(), ["text", "image", "text", "resource", "text"], False),
        ("2025-03-26", {"annotations"}, ["text", "image", "audio", "resource", "text"], False),
        ("2025-06-18", {"annotations", "title", "_meta", "outputSchema"}, None, True),
        ("2025-11-25", {"annotations", "title", "_meta", "outputSchema", "icons"}, None, True),
    ],
)
async def test_an_old_peer_gets_only_what_its_revision_has(version, tool_fields, blocks, structured):
    async with wired(sample.build().asgi()) as wire:
        session = await wire.open_session(version)
        assert ("completions" in wire.opened.reply["result"]["capabilities"]) == (version > "2024-11-05")
        listing = (await wire.send("tools/list", session)).reply["result"]
        media = (await wire.send("tools/call", session, name="media")).reply["result"]["content"]
        added = (await wire.send("tools/call", session, name="add", arguments={"a": 1})).reply["result"]
    assert list(listing) == ["tools"]
    assert {key for tool in listing["tools"] for key in tool} - {"name", "description", "inputSchema"} == tool_fields
    assert [block["type"] for block in media] == (blocks or ["text", "image", "audio", "resource", "resource_link"])
    assert ("structuredContent" in added, "_meta" in media[0], "lastModified" in media[0]["annotations"]) == (
        structured,
    ) * 3


async def test_a_listener_that_never_reads_holds_up_nobody():
    server, logs = sample.build(limits=Limits(max_backlog=10)), []
    async with wired(server.asgi()) as wire:
        deaf = await wire.http.get(wire.url, headers=await wire.open_session())
        async with Client.http(wire.url, protocol=HANDSHAKE, on_log=logs.append):
            tracemalloc.start()
            try:
                for _ in range(400):
                    await server.notify_log("info", "x" * 100_000)
                    await until(lambda: logs)
                    logs.clear()
                held = tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()
        deaf.close()
    assert held < 10_000_000


async def test_a_quiet_standing_stream_is_kept_alive():
    async with wired(sample.build(limits=Limits(keep_alive=0.01)).asgi()) as wire:
        async with wire.http.get(wire.url, headers=await wire.open_session()) as stream:
            assert [await stream.content.readuntil(b"\n\n") for _ in range(3)] == [b": keep-alive\n\n"] * 3


async def test_run_http_closes_connections_that_bring_no_request_and_keeps_busy_ones():
    port = free_port()
    code = (
        f"from tests.http.test_endpoint import *; sample.build(limits=Limits(connection_idle=1)).run_http(port={port})"
    )
    with process_on(port, sys.executable, "-c", code, cwd=ROOT):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"POST /mcp HTTP/1.1\r\n")
        async with Client.http(f"http://127.0.0.1:{port}/mcp") as client:
            assert (await client.call_tool("wait", {"seconds": 2.5})).text == "waited"
        assert await reader.read() == b""
        writer.close()
