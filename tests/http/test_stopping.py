"""A stop loses nothing, and bounds on bytes hold, with and without TLS."""

import asyncio
import collections
import contextlib
import signal
import socket
import ssl
import sys

import pytest
import trustme

from aifei.mcp import Limits, Server, User
from aifei.mcp.server.transports.http.hosting import Host
from tests.http.hosts import Peer, call, connected, on_own_socket
from tests.http.test_hosting import running
from tests.support import until

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs what Linux tells about a socket")
SIZE = 12_000_000


class Served:
    """A server on a socket, whose tool `export` has a reply of `SIZE` bytes."""

    def __init__(self, stack, tls, **limits):
        self.stack, self.server, self.trust = stack, Server(limits=Limits(**limits)), None
        self.server.tool(lambda: "x" * SIZE, name="export", description="Export.")
        context = None
        if tls:
            authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("localhost").configure_cert(context)
            authority.configure_trust(trust := ssl.create_default_context())
            self.trust = trust
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address, self.host = listener.getsockname(), Host(self.server.asgi()._site, listener, context)
        self.serving = asyncio.create_task(self.host.serve())
        stack.push_async_callback(asyncio.wait, [self.serving])
        stack.callback(self.host.stop)

    async def connect(self, source="127.0.0.1", tls=True):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        sock.bind((source, 0))
        sock.connect(self.address)
        secure = {"ssl": self.trust, "server_hostname": "localhost"} if tls and self.trust else {}
        peer = Peer(*await asyncio.open_connection(sock=sock, **secure))
        self.stack.callback(peer.writer.transport.abort)
        return peer

    async def export(self):
        """Call the tool, and read only the head. Give the status, the announced length and the reader."""
        (peer := await self.connect()).send(call("export"))
        self.stack.callback(lambda: peer)  # A writer that nobody refers to closes its connection.
        head = await peer.reader.readuntil(b"\r\n\r\n")
        return int(head[9:12]), int(head.partition(b"content-length: ")[2].split()[0]), peer.reader


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
async def serve(request):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **limits: Served(stack, request.param, **limits)


async def read_slowly(reader, length, seconds):
    """Read some 600 kB a second for a while, and then the rest. Raises if the connection ends first."""
    for _ in range(seconds * 20):
        length -= len(await reader.readexactly(32768))
        await asyncio.sleep(0.05)
    return await reader.readexactly(length)


async def test_a_reply_that_is_being_read_gets_the_whole_drain(serve):
    served = serve(drain=60)
    _, length, reader = await served.export()
    served.host.stop()
    assert (await read_slowly(reader, length, 3)).endswith(b"}")
    assert await served.serving


@linux
async def test_a_slow_steady_reader_is_not_dropped(serve):
    _, length, reader = await serve(send_timeout=1.5).export()
    assert (await read_slowly(reader, length, 3)).endswith(b"}")


async def test_unread_replies_count_until_they_are_read(serve):
    served = serve(max_unread=2 * SIZE)
    replies = [await served.export() for _ in range(4)]
    assert [status for status, _, _ in replies] == [200, 200, 503, 503]
    await replies[0][2].readexactly(replies[0][1])
    assert (await served.export())[0] == 200


@linux
async def test_one_address_cannot_fill_the_room_for_unfinished_heads(serve):
    served = serve(max_uploads=1 << 20)
    head = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncookie: " + b"a" * 50_000
    hogs = [await served.connect("127.0.0.2") for _ in range(10)]
    for hog in hogs:
        hog.send(head)
    answers = [asyncio.create_task(hog.reader.read(12)) for hog in hogs]
    await until(lambda: sum(answer.done() for answer in answers) >= 8)
    assert {answer.result() for answer in answers if not answer.cancel()} == {b"HTTP/1.1 503"}
    other = await served.connect()
    assert (await other.ask(call("missing", {"cookie": "a" * 50_000}))).json["id"]


@linux
async def test_handshakes_of_one_address_wait_their_turn_and_keep_nobody_out():
    async with contextlib.AsyncExitStack() as stack:
        served = Served(stack, True, max_uploads=16 << 20)
        silent = [await served.connect("127.0.0.2", tls=False) for _ in range(8)]
        waiting = asyncio.create_task(served.connect("127.0.0.2"))
        for _ in range(5):
            assert (await (await served.connect()).ask(call("missing"))).json["id"]
        assert not waiting.done()
        silent[0].writer.close()
        assert (await (await waiting).ask(call("missing"))).json["id"]
        for peer in silent:
            peer.writer.close()


async def test_a_burst_past_the_limit_gets_answers_and_no_resets():
    server = Server(limits=Limits(max_connections=10))
    server.tool(lambda: "done", name="order", description="Order.")
    async with on_own_socket(server.asgi()) as url, contextlib.AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(connected(url)) for _ in range(60)]
        answers = await asyncio.gather(*(peer.ask(call("order")) for peer in peers))
    assert {answer.status for answer in answers} == {200, 503}


@linux
async def test_after_sigterm_no_connection_is_taken_and_then_reset():
    async def keep_asking():
        while process.poll() is None:
            try:
                async with connected(url) as peer:
                    ends[(await peer.ask(call("echo", text="a"))).status] += 1
            except ConnectionRefusedError:
                ends["refused"] += 1
                await asyncio.sleep(0.01)

    ends = collections.Counter()
    with running("port=0") as (process, line):
        async with connected(url := line.rpartition(" ")[2]):  # A proxy keeps idle connections.
            asking = asyncio.gather(*(keep_asking() for _ in range(8)))
            await until(lambda: ends[200] > 20)
            process.send_signal(signal.SIGTERM)
            await asking
        assert ends.keys() <= {200, 503, "refused"} and process.returncode == 0


async def outcomes_of_exports(server, count, go, **options):
    """Have so many large results finish at once, when `go` is set. Return "whole" or the error for each."""
    started = []

    @server.tool(**options)
    async def export() -> str:
        started.append(True)
        await go.wait()
        return "x" * SIZE

    async def outcome(peer):
        return (await peer.answer()).json.get("error", {}).get("message", "whole")

    async with on_own_socket(server.asgi()) as url, contextlib.AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(connected(url)) for _ in range(count)]
        for peer in peers:
            peer.send(call("export"))
        await until(lambda: len(started) == count)
        go.set()
        return await asyncio.gather(*map(outcome, peers))


async def test_results_that_pile_up_wait_on_disk_and_past_that_become_errors():
    server = Server(limits=Limits(max_unread=SIZE, max_spooled=4 * SIZE))
    outcomes = await outcomes_of_exports(server, 6, asyncio.Event())
    assert outcomes.count("whole") == 4 and sum("ran, but its result was dropped" in it for it in outcomes) == 2


@pytest.mark.parametrize("afterwards", [False, User("ada")], ids=["token", "scope"])
async def test_a_result_that_waits_on_disk_is_not_sent_after_its_users_right_has_ended(afterwards):
    ada, go = User("ada", ["ops"]), asyncio.Event()
    server = Server(authorize=lambda request: afterwards if go.is_set() else ada, limits=Limits(max_unread=SIZE))
    outcomes = await outcomes_of_exports(server, 4, go, scopes=["ops"])
    assert outcomes.count("whole") == 1 and sum("withdrawn" in it for it in outcomes) == 3
