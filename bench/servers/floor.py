"""The bare server, behind clients and gateways and as a limit. It decodes, echoes and encodes, and checks nothing."""

import asyncio
import os
import sys

import msgspec
import uvloop

from bench.servers.hosting import body_of, respond, serve

transport, kit, size, *addresses = sys.argv[1:]
encode, decode = msgspec.json.encode, msgspec.json.decode
encode_lines, decode_lines = msgspec.json.Encoder().encode_lines, msgspec.json.Decoder().decode_lines
FIELDS = {"text": {"type": "string"}, "limit": {"type": "integer"}, "exact": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["text"]}
NAMES = [f"tool_{i}" for i in range(int(size))] if kit == "tools" else ["echo", *["delete"] * (kit == "pair")]
TOOLS = [{"name": name, "description": "Search one collection for a text.", "inputSchema": SCHEMA} for name in NAMES]
COMPLETE = {"resultType": "complete"}
FRESH = {**COMPLETE, "ttlMs": 0, "cacheScope": "private"}
ABOUT = {"capabilities": {"tools": {}}, "serverInfo": {"name": "floor", "version": "1"}}
HEAD = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"

METHODS = {
    "tools/call": lambda params: {"content": [{"type": "text", "text": params["arguments"]["text"]}], **COMPLETE},
    "tools/list": lambda params: {"tools": TOOLS, **FRESH},
    "server/discover": lambda params: {"supportedVersions": ["2026-07-28"], **ABOUT, **FRESH},
    "initialize": lambda params: {"protocolVersion": params["protocolVersion"], **ABOUT},
}


def answer(message):
    if handler := METHODS.get(message["method"]):
        return {"jsonrpc": "2.0", "id": message["id"], "result": handler(message.get("params"))}
    return {"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "Method not found"}}


class Stdio(asyncio.Protocol):
    def __init__(self):
        self.partial, self.ended = [], asyncio.Event()

    def data_received(self, data):
        self.partial.append(data)
        if b"\n" not in data:
            return
        self.partial[-1], _, rest = data.rpartition(b"\n")
        messages = decode_lines(b"".join(self.partial))
        self.partial = [rest] if rest else []
        self.out.write(encode_lines([answer(message) for message in messages if "id" in message]))

    def connection_lost(self, error):
        self.ended.set()


async def serve_stdio():
    if addresses:  # It is a contestant's child, and must not share the measured core.
        getattr(os, "sched_setaffinity", lambda *_: None)(0, {int(addresses[0])})
    loop, stdio = asyncio.get_running_loop(), Stdio()
    stdio.out, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    await loop.connect_read_pipe(lambda: stdio, sys.stdin)
    await stdio.ended.wait()


def reply_to(method, body):
    if method != b"POST":
        return 405, b""
    message = decode(body)
    return (200, encode(answer(message))) if "id" in message else (202, b"")


async def app(scope, receive, send):
    await respond(send, *reply_to(scope["method"].encode(), await body_of(receive)))


class Http(asyncio.Protocol):
    """The same on httptools alone. It reads no header, and keeps no limit."""

    def connection_made(self, connection):
        import httptools

        self.write, self.body = connection.write, []
        self.on_body = self.body.append
        self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_message_complete(self):
        status, body = reply_to(self.parser.get_method(), b"".join(self.body))
        self.body.clear()
        self.write(HEAD % (status, len(body)) + body)


async def serve_protocol():
    server = await asyncio.get_running_loop().create_server(Http, "127.0.0.1", int(addresses[0]))
    await server.serve_forever()


def main():
    if transport == "stdio":
        uvloop.run(serve_stdio())
    elif kit == "asgi":
        uvloop.run(serve(app, addresses[0], lifespan="off"))
    else:
        uvloop.run(serve_protocol())


if __name__ == "__main__":
    main()
