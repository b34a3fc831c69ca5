"""The HTTP/1.1 of `run_http`, on real sockets, with h11 as the judge."""

import asyncio
import contextlib
import contextvars
import email.utils
import socket
import time
from urllib.parse import urlsplit

import pytest

from aifei.mcp import Context, Limits, Server
from tests.http import test_endpoint, wire
from tests.http.hosts import HOSTS, call, connected, get, on_own_socket, post
from tests.server import sample
from tests.support import until


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


@pytest.fixture
async def url():
    async with on_own_socket(sample.build().asgi()) as url:
        yield url


@pytest.fixture
async def peer(url):
    async with connected(url) as peer:
        yield peer


def held(**limits):
    """A server whose tool `hold` runs until `server.go` is set. `server.seen` has what became of each call."""
    server = Server(limits=Limits(**limits), authorize=lambda request: request.headers.get("x-user", True))
    server.go, server.seen = asyncio.Event(), []

    @server.tool
    async def hold(ctx: Context, text: str = "") -> str:
        server.seen.append("started")
        await ctx.progress(1)
        try:
            await server.go.wait()
        except asyncio.CancelledError:
            server.seen.append("cancelled")
            raise
        return "done"

    @server.tool
    async def flood(ctx: Context) -> str:
        try:
            while True:
                await ctx.progress(len(server.seen), message="x" * 50_000)
                server.seen.append("sent")
        finally:
            server.seen.append("cancelled")

    server.tool(lambda text="": text, name="echo")
    return server


@pytest.mark.parametrize(
    "test",
    [
        test_endpoint.test_hosts_origins_and_cors,
        test_endpoint.test_bad_requests_get_the_right_status,
        test_endpoint.test_a_dropped_response_does_not_cancel_in_the_handshake_era,
        test_endpoint.test_a_quiet_standing_stream_is_kept_alive,
    ],
)
async def test_what_holds_on_asgi_holds_here(test, monkeypatch):
    monkeypatch.setattr(wire, "serving", on_own_socket)
    await test()


async def test_pipelined_requests_are_all_answered_in_order(peer):
    peer.send(
        call("wait", seconds=0.2, steps=2, progress=True) + b"".join(call("echo", text=str(n)) for n in range(500))
    )
    peer.send(get("/healthz", {"connection": "close"}) + call("echo", text="never"))
    first, *echoes, last = await peer.rest()
    assert (first.headers["transfer-encoding"], first.text) == ("chunked", "waited")
    assert [answer.text for answer in echoes] == [str(n) for n in range(500)]
    assert (last.body, last.headers["connection"]) == (b"ok", "close")
    for answer in (first, echoes[0], last):
        assert abs(email.utils.parsedate_to_datetime(answer.headers["date"]).timestamp() - time.time()) < 60


@pytest.mark.parametrize(("version", "progress"), [("1.1", False), ("1.1", True), ("1.0", False), ("1.0", True)])
async def test_a_client_that_has_finished_sending_gets_its_slow_reply(peer, version, progress):
    peer.send(call("wait", seconds=0.4, steps=2, progress=progress, version=version))
    peer.writer.write_eof()
    [answer] = await peer.rest()
    assert answer.text == "waited"
    if version == "1.0":
        assert (answer.interim, "transfer-encoding" in answer.headers) == ([], False)


@pytest.mark.parametrize(("version", "progress"), [("1.1", False), ("1.1", True), ("1.0", False)])
async def test_a_client_that_leaves_cancels_its_call_and_those_behind_it(version, progress):
    server = held()
    async with on_own_socket(server.asgi()) as url, connected(url) as peer:
        peer.send(call("hold", progress=progress, version=version) * 2)
        await until(lambda: server.seen)
        if progress:
            await peer.reader.readuntil(b"\n\n\r\n")  # With nothing unread, closing sends no reset.
        peer.writer.close()
        await until(lambda: "cancelled" in server.seen)
        await asyncio.sleep(0.05)
        assert server.seen == ["started", "cancelled"]


async def test_expect_continue_is_answered_only_when_the_body_is_wanted(url):
    head, _, body = call("echo", {"expect": "100-continue"}, text="hi").partition(b"\r\n\r\n")
    async with connected(url) as peer:
        peer.send(head + b"\r\n\r\n")
        assert await peer.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert (await peer.ask(body)).text == "hi"
        refused = await peer.ask(post(b"", {"expect": "100-continue", "content-length": 10**12}))
        assert (refused.status, refused.interim, await peer.rest()) == (413, [], [])


async def test_a_refusal_reaches_a_client_that_sends_its_whole_body_first(url):
    def upload():
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as plain:
            plain.sendall(post(b" " * 20_000_000, {"content-type": "text/plain"}))
            return plain.recv(12)

    assert await asyncio.to_thread(upload) == b"HTTP/1.1 415"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01", 400),
        (b"GET /healthz HTTP/1.1\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.1\r\nhost: a\r\nhost: b\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.1\r\nhost : a\r\n\r\n", 400),
        (b"GET /healthz HTTP/2.0\r\nhost: a\r\n\r\n", 505),
        (b"CONNECT localhost:1 HTTP/1.1\r\nhost: localhost:1\r\n\r\n", 501),
        (post(b"0\r\n\r\n", {"transfer-encoding": "chunked"}), 400),
        (post(b"0\r\n\r\n", {"transfer-encoding": "chunked", "content-length": None}, version="1.0"), 400),
        (post(b"0\r\n\r\n", {"transfer-encoding": "gzip, chunked", "content-length": None}), 501),
        (post(b"zz\r\n", {"transfer-encoding": "chunked", "content-length": None}), 400),
        (post(b"{}", {"content-length": "+2"}), 400),
        (post(b"{}", {"Content-Length": 3}), 400),
        (get("/healthz", {"x": "x" * 200_000}), 431),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_bad_request_is_refused_after_the_good_one_before_it(peer, data, status):
    peer.send(call("echo", text="good") + data + call("echo", text="never"))
    good, bad = await peer.rest()
    assert (good.text, bad.status, bad.headers["connection"]) == ("good", status, "close")
    assert bad.json["error"]["code"] == -32600


async def test_the_scope_is_that_of_asgi():
    async def scope_of(host):
        server = Server()
        server.route("/é x")(lambda request: scopes.append(dict(request.scope)))
        async with HOSTS[host](server.asgi()) as url, connected(url) as peer:
            assert (await peer.ask(get("/%C3%A9%20x?a=%20", {"X-One": "1"}))).status == 204
            assert scopes[-1].pop("client") == peer.writer.get_extra_info("sockname")
            assert scopes[-1].pop("server") == ("127.0.0.1", urlsplit(url).port)
            return scopes[-1] | {"asgi": scopes[-1]["asgi"]["version"]}

    scopes = []
    ours, theirs = await scope_of("socket"), await scope_of("asgi")
    assert ours == {name: theirs[name] for name in ours}
    assert ours["path"] == "/é x"


async def test_a_request_never_sees_the_context_of_the_one_before_it():
    server, mark = Server(), contextvars.ContextVar("mark", default="none")

    @server.tool
    async def swap(text: str) -> str:
        before = mark.get()
        mark.set(text)
        return before

    async with on_own_socket(server.asgi()) as url, connected(url) as peer:
        peer.send(call("swap", text="x" * 100_000) * 8)
        assert [(await peer.answer()).text for _ in range(8)] == ["none"] * 8


async def test_a_client_that_never_reads_is_dropped_and_its_queue_never_runs():
    server = held(send_timeout=0.5)
    async with on_own_socket(server.asgi()) as url, connected(url) as peer:
        peer.writer.transport.pause_reading()
        peer.send(call("flood", progress=True) + call("hold") * 20)
        await until(lambda: "cancelled" in server.seen)
        assert "started" not in server.seen and len(server.seen) < 1000


async def test_slow_heads_and_bodies_end():
    async with on_own_socket(held(body_timeout=0.2, connection_idle=0.6).asgi()) as url:
        async with connected(url) as head, connected(url) as body:
            head.send(b"POST /mcp HTTP/1.1\r\n")
            body.send(call("echo")[:-1])
            assert ([answer.status for answer in await body.rest()], await head.rest()) == ([408], [])


@pytest.mark.parametrize("hog", [b"", call("echo", {"x-user": "hog"})[:-1], get("/sse", {"x-user": "hog"})], ids=len)
async def test_one_client_cannot_hold_all_connections(hog):
    server = held(max_connections=12)
    async with on_own_socket(server.asgi(sse_path="/sse")) as url, contextlib.AsyncExitStack() as stack:
        busy, listening = [await stack.enter_async_context(connected(url)) for _ in range(2)]
        busy.send(call("hold", {"x-user": "hog"}))
        listening.send(get("/sse", {"x-user": "ada"}))
        await listening.reader.readuntil(b"session_id")
        await until(lambda: server.seen)
        for _ in range(30):
            (await stack.enter_async_context(connected(url))).send(hog)
            await asyncio.sleep(0.005)
        async with connected(url) as newcomer:
            assert (await newcomer.ask(call("echo", {"x-user": "alan"}, text="in"))).text == "in"
        server.go.set()
        assert (await busy.answer()).text == "done"
        assert not (listening.reader.at_eof() or listening.reader.exception())


async def test_a_connection_past_the_limit_gets_a_503_when_all_others_have_calls():
    server = held(max_connections=2)
    async with on_own_socket(server.asgi()) as url, connected(url) as first, connected(url) as second:
        first.send(call("hold"))
        second.send(call("hold"))
        await until(lambda: len(server.seen) == 2)
        async with connected(url) as third:
            refused = await third.ask(call("echo"))
        server.go.set()
        assert (refused.status, refused.json["error"]["code"], refused.headers["retry-after"]) == (503, 50300, "1")


@pytest.mark.parametrize("host", HOSTS)
async def test_bytes_count_until_the_call_ends_and_each_user_has_a_share(host):
    server, text = held(max_message=110_000, max_uploads=880_000), "x" * 100_000
    async with HOSTS[host](server.asgi()) as url, contextlib.AsyncExitStack() as stack:

        async def send(user, tool):
            peer = await stack.enter_async_context(connected(url))
            peer.send(call(tool, {"x-user": user}, text=text))
            return asyncio.create_task(peer.answer())

        calls = [await send("hog", "hold") for _ in range(12)]
        await until(lambda: len(server.seen) + sum(task.done() for task in calls) == 12)
        assert 1 <= len(server.seen) < 8
        assert {task.result().status for task in calls if task.done()} == {503}
        assert (await (await send("ada", "echo"))).text == text
        async with connected(url) as small:
            assert (await small.ask(call("echo", {"x-user": "hog"}, text="small"))).text == "small"
        server.go.set()
        await asyncio.gather(*calls)
        for _ in range(10):
            assert (await (await send("hog", "echo"))).text == text


async def test_a_sound_head_is_judged_also_if_a_broken_chunk_comes_with_it(peer):
    chunked = {"content-length": None, "transfer-encoding": "chunked", "origin": "https://elsewhere.example"}
    assert (await peer.ask(post(b"zz\r\n", chunked))).status == 403


@pytest.mark.parametrize("host", HOSTS)
async def test_a_scope_shows_repeated_headers_one_by_one(host):
    server = Server()

    @server.route("/via")
    async def via(request):
        return [value.decode() for name, value in request.scope["headers"] if name == b"via"]

    async with HOSTS[host](server.asgi()) as url, connected(url) as peer:
        assert (await peer.ask(get("/via", {"via": "a", "Via": "b"}))).json == ["a", "b"]
        assert (await peer.ask(get("/via", {"via": "c"}))).json == ["c"]
