"""The driver's connections: JSON-RPC over stdio, streamable HTTP and legacy SSE, with as little work as possible."""

import asyncio
import itertools
from urllib.parse import urljoin, urlsplit

import httptools
import msgspec

from bench.work import Failed

ANSWER = {"action": "accept", "content": {"word": "answered"}}


class Message(msgspec.Struct):
    id: int | str | None = None
    method: str = ""
    result: msgspec.Raw = msgspec.Raw()
    error: dict | None = None


decode = msgspec.json.Decoder(Message).decode


class Lines:
    def __init__(self):
        self.partial = []

    def feed(self, data):
        *lines, rest = data.split(b"\n") if b"\n" in data else [data]
        if lines and self.partial:
            lines[0], self.partial = b"".join([*self.partial, lines[0]]), []
        if rest:
            self.partial.append(rest)
        return lines


class Wire:
    def __init__(self):
        self.loop, self.ids = asyncio.get_running_loop(), itertools.count(1)
        self.waiting, self.transports, self.headers = {}, [], {}
        self.reports, self.failure = 0, None

    def request(self, method, params, headers=b""):
        """A future of the result, still encoded."""
        if self.failure:
            raise self.failure
        id = next(self.ids)
        self.waiting[id] = future = self.loop.create_future()
        self.send(b'{"jsonrpc":"2.0","id":%d,"method":"%b","params":%b}' % (id, method, params), headers)
        return future

    def receive(self, data):
        message = decode(data)
        if message.method == "notifications/progress":
            self.reports += 1
        elif message.method == "elicitation/create":
            self.send(msgspec.json.encode({"jsonrpc": "2.0", "id": message.id, "result": ANSWER}), b"")
        elif message.error:
            self.fail(f"error reply: {message.error}")
        elif not message.method and not (future := self.waiting.pop(message.id)).cancelled():
            future.set_result(message.result)

    def fail(self, cause):
        self.failure = Failed(cause)
        while self.waiting:
            if not (future := self.waiting.popitem()[1]).done():
                future.set_exception(self.failure)

    def close(self):
        for transport in self.transports:
            transport.close()


class Stdio(Wire, asyncio.Protocol):
    async def open(self, process):
        self.lines, self.queued = Lines(), []
        self.out, _ = await self.loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        self.transports = [self.out, (await self.loop.connect_read_pipe(lambda: self, process.stdout))[0]]
        return self

    def send(self, data, headers):
        if not self.queued:
            self.loop.call_soon(self.flush)
        self.queued.append(data)

    def flush(self):
        self.out.write(b"\n".join([*self.queued, b""]))
        self.queued.clear()

    def data_received(self, data):
        for line in self.lines.feed(data):
            self.receive(line)

    def connection_lost(self, error):
        self.fail(repr(error) if error else "the server ended")


class Http(Wire):
    async def open(self, url):
        self.url, self.idle, self.tasks = url, [], set()
        self.headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self.head = None
        if url.endswith("/sse"):  # the stream's first event names the place to post to
            self.waiting["endpoint"] = endpoint = self.loop.create_future()
            self.write(self.head_for("GET") + b"\r\n")
            self.url = urljoin(url, await endpoint)
        return self

    def head_for(self, verb):
        url = urlsplit(self.url)
        start = f"{verb} {url.path}{url.query and '?'}{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\n"
        return (start + "".join(f"{name}: {value}\r\n" for name, value in self.headers.items() if value)).encode()

    def set_header(self, name, value):
        self.headers[name], self.head = value, None

    def send(self, data, headers):
        self.head = self.head or self.head_for("POST")
        self.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (self.head, headers, len(data), data))

    def write(self, request):
        if self.idle:
            self.idle.pop().write(request)
        else:
            self.tasks.add(self.loop.create_task(self.connect(lambda: Socket(self, request))))

    async def connect(self, protocol):
        try:
            await self.loop.create_connection(protocol, "127.0.0.1", urlsplit(self.url).port)
        except OSError as error:
            self.fail(repr(error))


class Socket(asyncio.Protocol):
    """One keep-alive connection of an `Http`."""

    def __init__(self, wire, first):
        self.wire, self.first, self.parser = wire, first, httptools.HttpResponseParser(self)
        self.body, self.events = [], None

    def connection_made(self, transport):
        self.transport = transport
        self.wire.transports.append(transport)
        transport.write(self.first)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_header(self, name, value):
        if value.startswith(b"text/event-stream"):
            self.events = Lines()
        elif name.lower() == b"mcp-session-id" and "Mcp-Session-Id" not in self.wire.headers:
            self.wire.set_header("Mcp-Session-Id", value.decode())

    def on_body(self, data):
        if not self.events:
            return self.body.append(data)
        for line in self.events.feed(data):
            if line.startswith(b"data:") and (event := line[5:].strip()):
                if endpoint := self.wire.waiting.pop("endpoint", None):
                    endpoint.set_result(event.decode())
                else:
                    self.wire.receive(event)

    def on_message_complete(self):
        status, body, self.body, self.events = self.parser.get_status_code(), b"".join(self.body), [], None
        self.wire.idle.append(self.transport)
        if status >= 300:
            self.wire.fail(f"HTTP {status}: {body[:300]}")
        elif status == 200 and body:
            self.wire.receive(body)

    def connection_lost(self, error):
        if self.transport in self.wire.idle:
            self.wire.idle.remove(self.transport)
        else:
            self.wire.fail(repr(error) if error else "the server closed a connection")
