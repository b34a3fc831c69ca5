"""Bad peers of one worker that has a memory cap and no proxy in front, while a good client keeps calling."""

import asyncio
import contextlib
import re
import socket
import time

import psutil

from soak.run import at_rest, connect
from tests.support import until
from tests.workers.fleet import Fleet
from tests.workers.wire import STATELESS, raw_request

_CAP = 768 << 20
_WAIT = 2  # body_timeout and send_timeout, which are longer by default
_POST = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
_CHUNKED = _POST + b"transfer-encoding: chunked\r\n\r\n"
_CHUNK = b"10000\r\n%b\r\n" % (b" " * 0x10000)
_DEEP = b"[" * 400_000 + b"]" * 400_000


def _call(tool, arguments=None, **meta):
    return raw_request("tools/call", {"name": tool, "arguments": arguments or {}, "_meta": meta})


def _with_brackets(request):
    head, _, body = request.partition(b"\r\n\r\n")
    body = body.replace(b'"DEEP"', _DEEP)
    return re.sub(rb"length: \d+", b"length: %d" % len(body), head) + b"\r\n\r\n" + body


async def _answer(port, start, more=b"", times=0, pause=0):
    """Send `start` and then `more` so many times, and give what came back."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def send():
        with contextlib.suppress(OSError, RuntimeError):
            writer.write(start)
            for _ in range(times):
                await writer.drain()
                await asyncio.sleep(pause)
                writer.write(more)

    sending = asyncio.create_task(send())
    try:
        async with asyncio.timeout(30):
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            return f"{head[9:12].decode()} {(await reader.readexactly(int(length[1]) if length else 0)).decode()}"
    except TimeoutError:
        return "no answer"
    except (OSError, EOFError):
        return "closed"
    finally:
        sending.cancel()
        writer.transport.abort()


async def _crowd(port):
    """Bodies just under the limit, which together pass the memory cap."""
    answers = await asyncio.gather(*(_answer(port, _CHUNKED, _CHUNK, 500) for _ in range(40)))
    return " and ".join(sorted({answer[:3] for answer in answers}))


async def _never_read(worker, data):
    process, loop = psutil.Process(worker.popen.pid), asyncio.get_running_loop()
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", worker.port))
        deaf.setblocking(False)

        def held():
            return deaf.getsockname() in [connection.raddr for connection in process.net_connections()]

        await until(held)
        with contextlib.suppress(OSError, TimeoutError):
            await asyncio.wait_for(loop.sock_sendall(deaf, data), 30)
        for _ in range(300):
            if not held():
                return "dropped"
            await asyncio.sleep(0.1)
        return "still held"


def _attacks(worker):
    """What is sent, what has to come of it, and whether a timeout must pass first."""
    port, endless, refused = worker.port, 20_000, '-32700|-32602|"isError":true'
    big = _call("echo", {"text": "x" * 20_000_000})
    yield "never reads endless progress", _never_read(worker, _call("flood", progressToken=1)), "dropped", True
    yield "never reads a 40 MB reply", _never_read(worker, big), "dropped", True
    yield "never reads, and sends on", _never_read(worker, raw_request("tools/list") * 20_000), "dropped", True
    yield (
        "queues a request behind endless progress",
        _never_read(worker, _call("flood", progressToken=1) * 2),
        "dropped",
        True,
    )
    yield "a body that never ends", _answer(port, _CHUNKED, _CHUNK, endless), "413", False
    yield "a body that trickles", _answer(port, _CHUNKED, b"1\r\n \r\n", endless, 0.1), "408", True
    yield "a body said to be a terabyte", _answer(port, _POST + b"content-length: %d\r\n\r\n" % 10**12), "413", False
    yield "40 bodies of 31 MB that never end", _crowd(port), "^408( and 503)?$", True
    yield "a header that never ends", _answer(port, _POST + b"x: ", b"x" * 65536, endless), "^(400|431|closed)", False
    for where, request in {
        "the body": _POST + b'content-length: 6\r\n\r\n"DEEP"',
        "an argument": _call("echo", {"text": "DEEP"}),
        "an argument with a schema": _call("backtrack", {"a": "DEEP"}),
        "_meta": _call("who", other="DEEP"),
    }.items():
        yield f"400,000 brackets in {where}", _answer(port, _with_brackets(request)), refused, False
    for length in (40, 1_000_000):
        request = _call("backtrack", {"a": "a" * length + "b"})
        yield f"a pattern that backtracks, on {length} letters", _answer(port, request), refused, False
    maze = raw_request("resources/read", {"uri": "maze://" + "a-" * 1500 + "/" + "a/-" * 1500 + "/.end"})
    yield "a URI built to make a template backtrack", _answer(port, maze), "Resource not found", False


async def hostile(run):
    waits = []

    async def bystander():
        async with connect(worker.url, STATELESS) as client:
            while True:
                started = time.monotonic()
                assert (await client.call_tool("echo", {"text": "well"})).text == "well"
                waits.append(time.monotonic() - started)
                await asyncio.sleep(0.01)

    with Fleet(1, memory_cap=_CAP, limits={"body_timeout": _WAIT, "send_timeout": _WAIT}) as fleet:
        [worker] = fleet.workers
        calling = asyncio.create_task(bystander())
        await until(lambda: waits)
        before = await at_rest(worker)
        for what, attack, expected, timed in _attacks(worker):
            started = time.monotonic()
            outcome = await attack
            run.check(what, outcome[:150], re.search(expected, outcome))
            run.quick("  after", time.monotonic() - started, 2 * _WAIT + 1 if timed else 1)
        after = await at_rest(worker)
        run.check("calls of the good client, none failed", len(waits), not calling.done())
        calling.cancel()
        await asyncio.wait([calling])
        run.quick("its slowest call", max(waits), 1)
        run.check("tasks, before and after", (before["tasks"], after["tasks"]), after["tasks"] <= before["tasks"] + 1)
        run.show(f"peak memory, under a cap of {_CAP >> 20} MiB", f"{after['peak'] >> 20} MiB")
        run.none("tracebacks", fleet.crashes())
