"""What real clients and proxies send, on both hosts."""

import asyncio
import gzip
import json
import shutil
import subprocess

import pytest
from fastapi import FastAPI

from aifei.mcp import Server
from tests.http.hosts import HOSTS, call, connected, get, on_own_socket, post
from tests.http.wire import ACCEPT
from tests.server import sample
from tests.support import need

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "peer", "version": "1"}}
INITIALIZE = PING | {"method": "initialize", "params": HELLO}


@pytest.fixture(params=HOSTS)
async def peer(request):
    server = sample.build(
        allowed_hosts=["*.corp.example", "mcp:*"], allowed_origins=["http://localhost:*", "vscode-file://vscode-app"]
    )
    async with HOSTS[request.param](server.asgi(sse_path="/sse")) as url, connected(url) as peer:
        yield peer


async def test_harmless_variations_are_served(peer):
    for headers in [
        {"accept": "application/json"},
        {"accept": None},
        {"content-type": "Application/JSON; charset=UTF-8"},
        {"content-type": "application/json, application/json"},
        {"content-encoding": "identity"},
        {"cookie": "a=" + "x" * 30_000},
        {"host": "mcp.eu.corp.example.:8443"},
        {"host": "mcp:51403"},
        {"host": "a.corp.example:443", "origin": "https://a.corp.example"},
        {"origin": "http://localhost:6274"},
        {"origin": "vscode-file://vscode-app"},
    ]:
        assert (await peer.ask(call("echo", headers, text="é"))).text == "é", headers
    body = json.dumps(INITIALIZE).encode()
    chunked = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    for data in [
        post(b"\xef\xbb\xbf" + body),
        post(chunked, {"transfer-encoding": "chunked", "content-length": None}),
        post(body, target="/mcp/?api_key=1"),
        post(body, target="http://localhost:8000/mcp"),
    ]:
        assert "mcp-session-id" in (await peer.ask(data)).headers, data


async def test_their_harmful_neighbours_are_refused(peer):
    for headers, status in [
        ({"content-type": "application/json;, text/plain"}, 415),
        ({"host": "evilcorp.example"}, 403),
        ({"host": "corp.example.evil.example"}, 403),
        ({"origin": "http://localhost.evil.example:6274"}, 403),
        ({"origin": "https://localhost:6274"}, 403),
    ]:
        assert (await peer.ask(call("echo", headers, text="x"))).status == status, headers
    zipped = await peer.ask(post(gzip.compress(b"{}"), {"content-encoding": "gzip"}))
    assert (zipped.status, "'gzip'" in zipped.json["error"]["message"]) == (415, True)


async def test_a_header_that_is_sent_twice_counts_once_if_both_agree(peer):
    id = (await peer.ask(post(INITIALIZE))).headers["mcp-session-id"]
    twice = {"mcp-session-id": id, "Mcp-Session-Id": id, "mcp-protocol-version": "2025-11-25, 2025-11-25"}
    assert (await peer.ask(post(PING, twice))).json["result"] == {}
    assert (await peer.ask(post(PING, twice | {"mcp-protocol-version": "2025-11-25, 2025-06-18"}))).status == 400
    assert (await peer.ask(call("echo", {"mcp-protocol-version": "2026-07-28, 2026-07-28"}, text="a"))).text == "a"


async def test_probes_get_the_answers_that_clients_fall_back_on(peer):
    assert (await peer.ask(get("/mcp", method="HEAD"), "HEAD")).status == 405
    assert (
        (await peer.ask(get("/mcp", ACCEPT))).status == (await peer.ask(post(INITIALIZE, target="/sse"))).status == 405
    )
    assert "/mcp" in (await peer.ask(post(INITIALIZE, target="/"))).json["error"]["message"]
    asking = {"origin": "http://localhost:1", "access-control-request-private-network": "true"}
    preflight = await peer.ask(get("/mcp", asking, method="OPTIONS"))
    assert preflight.headers["access-control-allow-private-network"] == "true"


@pytest.mark.parametrize(("prefix", "told"), [("/team/a/", "/team/a/message"), ("//evil.example", "/message")])
async def test_legacy_sse_behind_a_proxy_that_strips_a_prefix(peer, prefix, told):
    peer.send(get("/sse", {"x-forwarded-prefix": prefix}))
    assert (await peer.reader.readuntil(b"?session_id=")).endswith(f"data: {told}?session_id=".encode())


@pytest.mark.parametrize("host", HOSTS)
async def test_a_login_is_asked_for_before_the_body_is_judged(host):
    async with HOSTS[host](Server(authorize=lambda request: False).asgi()) as url, connected(url) as peer:
        assert (await peer.ask(post(b"", {"content-type": None}))).status == 403


JAVA = """
import java.net.URI;
import java.net.http.*;

class Call {
    public static void main(String[] words) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int n = 0; n < 2; n++) {
            var request = HttpRequest.newBuilder(URI.create(words[0])).header("Content-Type", "application/json")
                .expectContinue(n == 1).POST(HttpRequest.BodyPublishers.ofString(words[1])).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


async def test_the_default_client_of_java_which_offers_h2c(tmp_path):
    need(shutil.which("javac"), "needs a Java development kit")
    (tmp_path / "Call.java").write_text(JAVA)
    offers = []
    server = Server("for java", authorize=lambda request: offers.append("http2-settings" in request.headers) or True)
    async with on_own_socket(server.asgi()) as url:
        command = ["java", tmp_path / "Call.java", url + "/mcp", json.dumps(INITIALIZE)]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    assert [json.loads(line)["result"]["serverInfo"]["name"] for line in done.stdout.splitlines()] == ["for java"] * 2
    assert offers[0]


def test_a_wsgi_app_is_refused_with_the_remedy():
    class Flask:
        def __call__(self, environ, start_response): ...

    for app in (Flask(), lambda environ, start_response: []):
        with pytest.raises(TypeError, match="WsgiToAsgi"):
            Server().asgi(app)
    with pytest.raises(TypeError, match="path="):
        Server().asgi("/mcp")
    assert Server().asgi(FastAPI())
