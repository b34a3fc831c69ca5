"""`run_http` as a real process: TLS, Unix sockets, signals and shared sockets. Also health checks and the trace."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
import subprocess
import sys

import pytest
import trustme
from fastapi import FastAPI

from aifei.mcp import Server
from tests.http.hosts import HOSTS, Peer, call, connected, get, on_own_socket
from tests.server import sample
from tests.support import ROOT, until

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix sockets and signals")


@contextlib.contextmanager
def running(options, server="", **popen):
    """The sample server in a process. Gives the process, and the line in which it says where it listens."""
    imports = "import socket; from tests.server import sample"
    code = f"{imports}; sample.build({server}).run_http({options}); print('returned')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes, **popen) as process:
        try:
            yield process, process.stderr.readline().strip()
        finally:
            process.kill()


async def test_tls(tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    issued, files = authority.issue_cert("127.0.0.1"), (str(tmp_path / "cert.pem"), str(tmp_path / "key.pem"))
    issued.cert_chain_pems[0].write_to_path(files[0])
    issued.private_key_pem.write_to_path(files[1])
    with running(f"port=0, tls={files}") as (process, line):
        url = line.rpartition(" ")[2]
        assert url.startswith("https://127.0.0.1:")
        async with connected(url) as plain:
            plain.send(get("/healthz"))
            with contextlib.suppress(ConnectionError):
                assert b"ok" not in await plain.reader.read()
        async with connected(url, ssl=trusting) as peer:
            peer.send(call("echo", text="x" * 300_000) + call("wait", seconds=0.2, steps=2, progress=True))
            peer.send(get("/healthz", {"connection": "close"}))
            large, slow, last = await peer.rest()
            assert (len(large.text), slow.text, last.body) == (300_000, "waited", b"ok")
        process.terminate()
        assert process.communicate()[1] == ""
    for tls, problem in [(files[0], "certificate and its key"), (tmp_path / "none.pem", "does not exist")]:
        with pytest.raises(ValueError, match=problem):
            await asyncio.to_thread(Server().run_http, port=0, tls=tls)


@posix
async def test_a_unix_socket_replaces_only_an_abandoned_one_and_is_removed(tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "s"
    path.write_text("precious")
    with pytest.raises(OSError, match="in use"):
        await asyncio.to_thread(Server().run_http, unix_socket=path)
    assert path.read_text() == "precious"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind(str(path))
    with running(f"unix_socket={str(path)!r}") as (process, line):
        assert line.endswith(str(path))
        with pytest.raises(OSError, match="in use"):
            await asyncio.to_thread(Server().run_http, unix_socket=path)
        peer = Peer(*await asyncio.open_unix_connection(path))
        assert (await peer.ask(call("echo", text="hi"))).text == "hi"
        peer.writer.close()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode, path.exists()) == (("returned\n", ""), 0, False)


@posix
async def test_a_draining_worker_finishes_its_calls_and_sends_clients_to_the_other():
    with socket.create_server(("127.0.0.1", 0)) as shared:
        url = f"http://127.0.0.1:{shared.getsockname()[1]}"
        worker = f"sock=socket.socket(fileno={shared.fileno()})", "sessions=False"
        with running(*worker, pass_fds=[shared.fileno()]) as (first, _):
            async with connected(url) as busy, connected(url) as idle:
                assert (await idle.ask(get("/readyz"))).status == (await busy.ask(get("/readyz"))).status == 200
                with running(*worker, pass_fds=[shared.fileno()]):
                    busy.send(call("wait", seconds=2, steps=100, progress=True))
                    busy._data += await busy.reader.readline()
                    first.terminate()
                    while (answer := await idle.ask(call("echo", text="a"))).status == 200:
                        pass
                    assert (answer.status, answer.headers["connection"]) == (503, "close")
                    for _ in range(20):
                        async with connected(url) as fresh:
                            assert (await fresh.ask(call("echo", text="b"))).text == "b"
                    assert (await busy.answer()).text == "waited"
                    await until(lambda: first.poll() == 0)


@posix
async def test_a_second_ctrl_c_does_not_wait_for_calls():
    with running("port=0") as (process, line):
        async with connected(url := line.rpartition(" ")[2]) as peer:
            peer.send(call("wait", seconds=60, steps=6000, progress=True))
            await peer.reader.readline()
            process.send_signal(signal.SIGINT)
            status = 200
            while status == 200:
                async with connected(url) as prober:
                    status = (await prober.ask(get("/readyz"))).status
            process.send_signal(signal.SIGINT)
            await until(lambda: process.poll() is not None, seconds=8)
            assert process.communicate() == ("returned\n", "")


def test_a_lifespan_that_fails_ends_the_process():
    with running("port=0", "lifespan=lambda server: 1 / 0") as (process, _):
        assert "ZeroDivisionError" in process.stderr.read() and process.wait() == 3


async def test_ready_follows_the_lifespan_and_the_drain():
    @contextlib.asynccontextmanager
    async def lifespan(server):
        await may_start.wait()
        yield

    async def health():
        answers = []
        for path in ("/healthz", "/readyz"):
            async with connected(url) as peer:
                answers.append(await peer.ask(get(path, {"host": "pod.example"})))
        return [(answer.status, answer.body) for answer in answers]

    may_start, server = asyncio.Event(), Server(lifespan=lifespan, authorize=lambda request: False)
    async with on_own_socket(server.asgi()) as url:
        assert await health() == [(200, b"ok"), (503, b"not ready")]
        may_start.set()
        assert await health() == [(200, b"ok"), (200, b"ok")]
        await server.close()
        assert await health() == [(200, b"ok"), (503, b"not ready")]


async def test_a_server_whose_redis_is_away_is_not_ready():
    with socket.socket() as reserved:  # It is bound and does not listen, so a connection is refused.
        reserved.bind(("127.0.0.1", 0))
        server = Server(redis=f"redis://127.0.0.1:{reserved.getsockname()[1]}")
        async with on_own_socket(server.asgi()) as url, connected(url) as peer:
            assert [(await peer.ask(get(path))).status for path in ("/healthz", "/readyz")] == [200, 503]


async def test_health_checks_give_way_to_a_route_and_to_another_app():
    server, api = Server(), FastAPI()
    server.route("/healthz")(lambda request: "mine")
    api.get("/readyz")(lambda: "theirs")
    async with HOSTS["asgi"](server.asgi(api)) as url, connected(url) as peer:
        assert [(await peer.ask(get(path))).body for path in ("/healthz", "/readyz")] == [b"mine", b'"theirs"']


@pytest.mark.parametrize("host", HOSTS)
async def test_a_slow_sender_is_checked_by_the_authorize_that_holds_when_it_is_done(host):
    asked = []
    server = sample.build(authorize=lambda request: asked.append(request) or "ada")
    async with HOSTS[host](server.asgi()) as url, connected(url) as peer:
        data = call("echo", text="late")
        peer.send(data[:-1])
        await until(lambda: asked)
        await server.replace_authorize(lambda request: False)
        assert (await peer.ask(data[-1:])).status == 403


@pytest.mark.parametrize("host", HOSTS)
async def test_the_wire_trace_shows_each_message_and_no_credential(host, caplog):
    caplog.set_level(logging.DEBUG, "aifei.wire")
    async with HOSTS[host](sample.build(authorize=lambda request: "ada").asgi()) as url, connected(url) as peer:
        await peer.ask(call("wait", {"authorization": "Bearer hunter2"}, seconds=0, steps=1, progress=True))
    received, progress, result = (record.getMessage() for record in caplog.records if record.name == "aifei.wire")
    assert received.startswith("received from ada at 127.0.0.1:") and "hunter2" not in caplog.text
    assert "notifications/progress" in progress and result.startswith("sent to ada") and "waited" in result
