"""One user asks for ten times each bound in bytes, of a worker with a memory cap, while another keeps calling."""

import asyncio
import contextlib
import itertools
import json
import socket
import ssl
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import trustme
from aiohttp import web

from tests.http.wire import mirrors, request
from tests.workers.fleet import Fleet, worker_command
from tests.workers.wire import raw_request

_MIB = 1 << 20
_CAP = 1024 * _MIB
_MOST_RESIDENT = 500_000_000
_HEAD = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\n"
_SOURCES = {
    None: "a function",
    "mounted": "a mounted server",
    "local": "a client in the process",
    "app": "an app in the process",
    "stdio": "a child",
    "sse": "an upstream on legacy SSE",
    "http": "an upstream on HTTP",
}
_DOCUMENT = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}}


class Greedy(contextlib.AsyncExitStack):
    """The greedy user's ways to fill a worker. `bound` is its `max_uploads` and its `max_unread`."""

    def __init__(self, port, tls, bound):
        super().__init__()
        self._port, self._tls, self._bound, self._size = port, tls, bound, bound // 25

    async def _connect(self, data, tls=True):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        sock.bind(("127.0.0.2", 0))  # The other user is at another address.
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", self._port))
        secure = {"ssl": self._tls, "server_hostname": "127.0.0.1"} if tls and self._tls else {}
        reader, writer = await asyncio.open_connection(sock=sock, **secure)
        self.callback(lambda: writer.transport.abort())  # This keeps the writer, which would close once it is freed.
        writer.write(data)
        return reader, writer

    async def _status(self, data, wait=60):
        try:
            reader, writer = await self._connect(data)
            status = (await asyncio.wait_for(reader.readline(), wait))[9:12].decode()
        except TimeoutError:
            return "held"
        except OSError:
            return "reset"
        writer.transport.pause_reading()
        return status or "closed"

    def _call(self, tool, **arguments):
        call = raw_request("tools/call", {"name": tool, "arguments": arguments})
        return call.replace(b"\r\n", b"\r\nx-user: greedy\r\n", 1)

    async def _in_batches(self, count, data, wait):
        tasks = []
        for n in range(count):
            tasks.append(asyncio.create_task(self._status(data, wait)))
            if n % 20 == 0:
                await asyncio.sleep(0.1 if self._tls else 0.02)
        return Counter(await asyncio.gather(*tasks))

    async def unread_replies(self, tool):
        """All calls are admitted before the first reply exists."""
        call = self._call(tool, size=self._size // 2, seconds=3)
        return Counter(await asyncio.gather(*(self._status(call) for _ in range(500))))

    async def uploads(self):
        start = self._call("echo", text="x" * self._size)[:-1]
        return await self._in_batches(250, start, 3)

    async def heads(self):
        """Each of these short headers takes some 150 bytes in memory."""
        return await self._in_batches(10 * (self._bound // 4) // 1_500_000, _HEAD + b"a:b\r\n" * 10_000, 3)

    async def handshakes(self):
        """Each announces a ClientHello of 128 KiB, and sends most of it."""
        hello = b"\x01\x02\x00\x00" + bytes(7 * 16384 - 4)
        records = b"".join(b"\x16\x03\x01\x40\x00" + hello[n : n + 16384] for n in range(0, len(hello), 16384))
        for _ in range(count := 10 * (self._bound // _MIB)):
            await self._connect(records, tls=False)
        await asyncio.sleep(1)
        return Counter(begun=count)

    async def audit_lines(self):
        """Each line has the argument and the result, some 30 KB. The backlog is 32 MiB at the usual `bound`."""

        async def keep_calling():
            reader, writer = await self._connect(b"")
            for _ in range(10 * (self._bound // 8) // 30_000 // 4):
                writer.write(call)
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                statuses[head[9:12].decode()] += 1

        call, statuses = self._call("echo", text="x" * 15_000), Counter()
        await asyncio.gather(*(keep_calling() for _ in range(4)))
        return statuses

    async def answers(self, tool, **arguments):
        """These replies are read, so each call has to get its result."""

        async def call():
            reader, _ = await self._connect(
                self._call(tool, **arguments).replace(b"\r\n", b"\r\nconnection: close\r\n", 1)
            )
            size, status = 0, (await reader.readline())[9:12].decode()
            while part := await reader.read(_MIB):
                size += len(part)
            return "whole" if size > self._size else f"{status} with no result"

        return Counter(await asyncio.gather(*(call() for _ in range(100))))


async def _start_api(stack, size, folder):
    """Serve an API whose one operation gives `size` bytes. Return the path of its document."""
    export = json.dumps([{"id": n, "name": "x" * 76} for n in range(size // 100 + 1)]).encode()

    async def answer(request):
        await asyncio.sleep(3)  # All calls are admitted before the first answer comes.
        await (response := web.StreamResponse(headers={"content-type": "application/json"})).prepare(request)
        for start in range(0, len(export), 65536):
            await response.write(export[start : start + 65536])
        return response

    app = web.Application()
    app.router.add_get("/export", answer)
    await (runner := web.AppRunner(app)).setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    where = {"servers": [{"url": f"http://127.0.0.1:{runner.addresses[0][1]}"}]}
    paths = {"paths": {"/export": {"get": {"operationId": "export"}}}}
    (file := folder / "api.json").write_text(json.dumps(_DOCUMENT | where | paths))
    return str(file)


@contextlib.contextmanager
def _unwritable(file):
    file.unlink()
    file.mkdir()
    try:
        yield
    finally:
        file.rmdir()


async def _beside(worker, tls, work):
    """Await `work` while another user keeps calling, each time on a new connection."""
    url, statuses = f"http{'s' if tls else ''}://127.0.0.1:{worker.port}/mcp", Counter()
    message, process = request("tools/call", name="echo", arguments={"text": "well"}), worker.popen.pid
    Path(f"/proc/{process}/clear_refs").write_text("5")  # This resets the peak of resident memory.
    connector = aiohttp.TCPConnector(ssl=tls or True, force_close=True)
    async with aiohttp.ClientSession(connector=connector, headers=mirrors(message) | {"x-user": "ada"}) as http:
        working = asyncio.ensure_future(work)
        while not working.done():
            async with http.post(url, json=message) as reply:
                statuses[reply.status if "well" in await reply.text() else "failed"] += 1
            await asyncio.sleep(0.05)
    peak = int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    figures = f"{dict(working.result())}, peak {peak // 10**6} MB, the other user got {dict(statuses)}"
    return working.result(), figures, peak < _MOST_RESIDENT and statuses.keys() == {200}


async def bounds(run):
    bound = run.size(256, 16) * _MIB
    limits = {"max_uploads": bound, "max_unread": bound, "max_message": bound // 8}
    limits["keep_alive"] = run.size(15, 4)  # A reply that waits on disk gets its status with the first comment.
    size = bound // 25
    unread, whole = ({"200"}, {"503"}), ({"whole"}, set())

    def answers(source):
        return lambda greedy: greedy.answers(f"{source}_export" if source else "export", size=size, seconds=3)

    cases = [
        ("replies that are not read", None, lambda greedy: greedy.unread_replies("export"), *unread),
        ("a child's answers that are not read", "stdio", lambda greedy: greedy.unread_replies("stdio_export"), *unread),
        ("unfinished uploads", None, Greedy.uploads, {"held", "503"}, set()),
        ("unfinished heads", None, Greedy.heads, {"held", "503"}, set()),
        ("answers of an API", "api", lambda greedy: greedy.answers("api_export"), *whole),
        *((f"answers of {what}", source, answers(source), *whole) for source, what in _SOURCES.items()),
        ("audit lines that cannot be written", "audit", Greedy.audit_lines, {"200"}, set()),
        ("unfinished handshakes", None, Greedy.handshakes, {"begun"}, set()),
    ]
    async with contextlib.AsyncExitStack() as stack:
        folder, authority = Path(stack.enter_context(tempfile.TemporaryDirectory())), trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(folder / "both.pem"))
        authority.configure_trust(trusting := ssl.create_default_context())
        far = stack.enter_context(Fleet(1, shared=False)).worker(0)
        sources = {"api": await _start_api(stack, size, folder), "http": f"{far.url}/mcp", "sse": f"{far.url}/sse"}
        sources |= {"stdio": worker_command(), "mounted": None, "local": None, "app": None}
        setups = {None: {}} | {source: {"sources": {source: place}} for source, place in sources.items()}
        setups["audit"] = {"audit": str(audit := folder / "audit"), "audit_details": ["arguments", "result"]}
        for tls, (what, setup, fill, expected, allowed) in itertools.product((None, trusting), cases):
            if (fill is Greedy.handshakes and not tls) or (run.short and tls and setup):
                continue
            with Fleet(1, shared=False, memory_cap=_CAP, limits=limits, tls=tls and pem, **setups[setup]) as fleet:
                with _unwritable(audit) if setup == "audit" else contextlib.nullcontext():
                    async with Greedy((worker := fleet.worker(0)).port, tls, bound) as greedy:
                        ends, figures, is_bounded = await _beside(worker, tls, fill(greedy))
                    await asyncio.to_thread(worker.stop)
                is_expected = expected <= ends.keys() <= expected | allowed
                has_ended_well = worker.popen.returncode == (4 if setup == "audit" else 0) and not fleet.crashes()
                run.check(
                    f"{what}{', with TLS' if tls else ''}", figures, is_bounded and is_expected and has_ended_well
                )
