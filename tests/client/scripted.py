"""Badly behaved peers. Run it, with a manner, for a stdio server; `http_server` is the same over a raw socket."""

import asyncio
import contextlib
import json
import os
import sys


def reply_to(message, results=None):
    """What a plain handshake-era server would answer, or None for a notification."""
    if "id" not in message:
        return None
    known = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "old"}},
        "tools/call": {"content": [{"type": "text", "text": "ok"}]},
        "ping": {},
    } | (results or {})
    if message["method"] in known:
        return {"jsonrpc": "2.0", "id": message["id"], "result": known[message["method"]]}
    return {"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "Unknown"}}


def response(status, body=b"", kind="application/json", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return (
        f"HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n{''.join(lines)}\r\n".encode()
        + body
    )


@contextlib.asynccontextmanager
async def http_server(script, results=None, ssl=None):
    """`script(message, head, writer)` gives the response's bytes, b"" to hang up, or None for the plain answer."""
    writers = set()

    async def serve(reader, writer):
        writers.add(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                length = int(head.partition("content-length: ")[2].partition("\r")[0] or 0)
                message = json.loads(await reader.readexactly(length)) if length else {}
                if (answer := await script(message, head, writer)) == b"":
                    return
                reply = reply_to(message, results)
                writer.write(answer or (response(200, reply) if reply else response(202 if message else 405)))

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=ssl) as server:
        try:
            yield f"http{'s' if ssl else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp"
        finally:
            for writer in writers:
                writer.close()


def main(manner):
    if manner == "noisy":
        os.write(1, b"Welcome!\n\n\xff\xfe\n[1]\n42\n")
        sys.stderr.write("x" * 1_000_000)
        sys.stderr.flush()
    for line in sys.stdin:
        message = json.loads(line)
        if message["method"] == "server/discover" and manner in ("silent", "exits"):
            if manner == "exits":
                sys.exit(1)
            continue
        if message["method"] == "tools/call" and manner == "dies":
            print("out of memory", file=sys.stderr)
            sys.exit(3)
        if reply := reply_to(message):
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
