"""A server on our own socket in the test's loop, and a client made of raw bytes whose responses h11 judges."""

import asyncio
import contextlib
import json
import socket
from urllib.parse import urlsplit

import h11

from aifei.mcp.server.transports.http.hosting import Host
from tests.http.wire import mirrors, request
from tests.support import serving


@contextlib.asynccontextmanager
async def on_own_socket(app, port=0):
    """Serve what `server.asgi()` serves in the way of `run_http`. Gives the base URL."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        host = Host(app._site, listener)
        running = asyncio.create_task(host.serve())
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            host.stop()
            await running


HOSTS = {"socket": on_own_socket, "asgi": serving}


def post(body, headers=(), target="/mcp", version="1.1", method="POST"):
    """The bytes of a request. A header whose value is None is left out."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"host": "localhost", "content-type": "application/json", "content-length": len(body)} | dict(headers)
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"{method} {target} HTTP/{version}\r\n{lines}\r\n".encode() + body


def get(target, headers=(), **options):
    return post(
        b"", {"content-type": None, "content-length": None} | dict(headers), target, **{"method": "GET"} | options
    )


def call(tool, headers=(), progress=False, version="1.1", **arguments):
    """The bytes of a stateless call."""
    message = request("tools/call", name=tool, arguments=arguments)
    if progress:
        message["params"]["_meta"]["progressToken"] = 1
    return post(message, mirrors(message) | dict(headers), version=version)


class Answer:
    def __init__(self, head, interim):
        self.status, self.interim, self.body = head.status_code, interim, b""
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}

    @property
    def json(self):
        return json.loads(self.body.rpartition(b"data: ")[2])

    @property
    def text(self):
        return self.json["result"]["content"][0]["text"]


def answers_in(data, methods=(), closed=True):
    """The whole responses in these bytes, as h11 reads them. It raises for anything that is not valid HTTP."""
    found, methods = [], iter(methods)
    while data:
        judge, interim = h11.Connection(h11.CLIENT), []
        judge.send(h11.Request(method=next(methods, "GET"), target="/", headers=[("host", "localhost")]))
        judge.receive_data(data)
        if closed:
            judge.receive_data(b"")
        while not isinstance(event := judge.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                return found
            if isinstance(event, h11.InformationalResponse):
                interim.append(event.status_code)
            elif isinstance(event, h11.Response):
                answer = Answer(event, interim)
            else:
                answer.body += event.data
        found.append(answer)
        data = judge.trailing_data[0]
    return found


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write
        self._data, self._methods = b"", []

    async def answer(self, method="GET"):
        """The next response."""
        self._methods.append(method)
        while len(found := answers_in(self._data, self._methods, closed=False)) < len(self._methods):
            part = await self.reader.read(1 << 20)
            assert part, f"the connection closed after {self._data[-200:]}"
            self._data += part
        return found[len(self._methods) - 1]

    async def ask(self, data, method="GET"):
        self.send(data)
        return await self.answer(method)

    async def rest(self):
        """All further responses, until the server closes the connection."""
        return answers_in(self._data + await self.reader.read(), self._methods)[len(self._methods) :]


@contextlib.asynccontextmanager
async def connected(url, **options):
    peer = Peer(*await asyncio.open_connection("127.0.0.1", urlsplit(url).port, **options))
    try:
        yield peer
    finally:
        peer.writer.transport.abort()
