"""Bytes from a client as HTTP/1 requests. httptools does the parsing; this adds the checks and bounds that it lacks."""

from collections.abc import Mapping, MutableMapping
from typing import Any, Protocol
from urllib.parse import unquote

import httptools
from msgspec import Struct

from ...core.errors import Headers
from ...core.identity import Request, merge_headers

MAX_HEAD = 64 * 1024
_HALF_HEAD = MAX_HEAD // 2
_HEADER_COST = 160  # What Python takes for a header, besides its text.
_NO_PARSER = httptools.HttpRequestParser(None)


class BadRequest(Exception):
    """The bytes are not a request that we can serve. Nothing after them can be trusted, so the connection ends."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class _Target(Struct):
    """What most requests of a connection have in common: their target, and the connection's part of a scope."""

    sent: bytes
    path: str
    query: bytes
    connection_scope: Mapping[str, Any]


class SocketRequest(Request):
    """A request to our own socket. Its ASGI scope is made only if somebody asks for it."""

    __slots__ = ("_known", "keep_alive", "version")

    def __init__(self, method: str, raw: dict[bytes, bytes], version: str, keep_alive: bool, known: _Target) -> None:
        self.method, self.raw, self.user = method, raw, None
        self.version, self.keep_alive = version, keep_alive
        self.path, self._query, self._known = known.path, known.query, known

    @property
    def scope(self) -> MutableMapping[str, Any]:
        """The scope that an ASGI server would give."""
        if not hasattr(self, "_scope"):
            raw_path, _, query = self._known.sent.partition(b"?")
            self._scope = {
                "type": "http",
                "asgi": {"version": "3.0"},
                "http_version": self.version,
                "method": self.method,
                "path": self.path,
                "raw_path": raw_path,
                "query_string": query,
                "root_path": "",
                "headers": list(self.raw.items()),
                "state": {},
                **self._known.connection_scope,
            }
        return self._scope


class Receiver(Protocol):
    """Is told of each request as it arrives. `complete` says that nothing more of that request follows."""

    def on_request(self, request: SocketRequest, body: bytes, complete: bool) -> None:
        """Take a request, with as much of its body as came with its head."""

    def on_body(self, part: bytes, complete: bool) -> None:
        """Take a further part of that request's body."""

    def on_error(self, error: BadRequest) -> None:
        """Take note that the bytes are no request. Nothing more may be fed to the parser."""


class RequestParser:
    """Parses the requests of one connection. `connection_scope` has the `scheme`, `client` and `server` of ASGI.

    The names that start with `on_` are the callbacks of httptools.
    """

    def __init__(self, receiver: Receiver, connection_scope: Mapping[str, Any]) -> None:
        self._receiver, self._known = receiver, _Target(b"/", "/", b"", connection_scope)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._repeated: Headers = []  # The headers whose names are in `_headers` already.
        self._request: SocketRequest | None = None  # Its head is complete, and the receiver has not been told yet.
        self._parts: list[bytes] = []  # The parts of a body that the receiver has not been given yet.
        self.bytes_pending = 0  # Bytes received since the receiver was last given anything.
        self._head_to_reparse = b""  # The head of a request that offered an upgrade, without that offer.
        self.on_body = self._parts.append  # httptools keeps this method, so the list is emptied, and never replaced.
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, data: bytes) -> None:
        """Parse more bytes, and pass on all that they bring."""
        self.bytes_pending += len(data)
        while True:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self._head_to_reparse:
                    return self._receiver.on_error(BadRequest(505, "This server speaks HTTP/1.1."))
                # The parser takes the body for another protocol. We decline the offer, as RFC 9110 7.8 allows.
                data, self._head_to_reparse = self._head_to_reparse + data[upgrade.args[0] :], b""
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserCallbackError as error:
                if not isinstance(error.__context__, BadRequest):
                    raise
                return self._receiver.on_error(error.__context__)
            except httptools.HttpParserError as error:
                if self._request:  # Its head is sound, so it gets the answer that it would get before a late body.
                    self._pass_on(False)
                return self._receiver.on_error(BadRequest(400, f"This is not valid HTTP/1.1: {error}"))
            else:
                break
        if self._request or self._parts:
            self._pass_on(False)
        elif self.bytes_pending > MAX_HEAD:
            self._receiver.on_error(_head_too_large())

    @property
    def size(self) -> int:
        """About how much memory the unfinished head takes."""
        return self.bytes_pending + _HEADER_COST * (len(self._headers) + len(self._repeated))

    def close(self) -> None:
        """Free what has been gathered. Nothing more may be fed."""
        self._target, self._headers, self._repeated, self.bytes_pending = b"", {}, [], 0
        self._parser = _NO_PARSER

    def on_url(self, part: bytes) -> None:
        """Take a part of the request's target."""
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        """Take a header. A trailer arrives here too, and is dropped with the end of its request."""
        if (name := name.lower()) in self._headers:
            self._repeated.append((name, value.rstrip()))
        else:
            self._headers[name] = value.rstrip()

    def on_headers_complete(self) -> None:
        """Check a head, and make its request."""
        parser, target, raw, pairs = self._parser, self._target, self._headers, None
        self._target, self._headers = b"", {}
        method, version, keep_alive = (
            parser.get_method().decode(),
            parser.get_http_version(),
            parser.should_keep_alive(),
        )
        if (
            self._repeated
            or self.bytes_pending > _HALF_HEAD  # This is only an estimate, so the head is measured below.
            or version != "1.1"
            or b"host" not in raw
            or b"transfer-encoding" in raw
            or parser.should_upgrade()
        ):
            pairs, self._repeated = [*raw.items(), *self._repeated], []
            if _head_size(target, pairs) > MAX_HEAD:
                raise _head_too_large()
            if parser.should_upgrade():
                return self._decline_upgrade(method, target, version, pairs)
            raw, keep_alive = _check_unusual(version, pairs), keep_alive and version == "1.1"
        if target != self._known.sent:
            if not target.startswith(b"/") and target != b"*":
                target = _origin_form(target, raw)
            path, _, query = target.partition(b"?")
            self._known = _Target(target, unquote(path.decode(errors="replace")), query, self._known.connection_scope)
        self._request = SocketRequest(method, raw, version, keep_alive, self._known)
        if pairs and len(pairs) > len(raw):  # A scope shows repeated headers one by one.
            self._request.scope["headers"] = [(name, raw[name] if name == b"host" else value) for name, value in pairs]

    def _decline_upgrade(self, method: str, target: bytes, version: str, pairs: Headers) -> None:
        if method == "CONNECT":
            raise BadRequest(501, "This server is not a proxy.")
        self.bytes_pending = 0
        lines = [b"%b: %b\r\n" % pair for pair in pairs if pair[0] != b"upgrade"]
        self._head_to_reparse = b"%b %b HTTP/%b\r\n%b\r\n" % (
            method.encode(),
            target,
            version.encode(),
            b"".join(lines),
        )

    def on_message_complete(self) -> None:
        """Pass on the end of the request."""
        if self._headers:  # These are trailers.
            self._headers, self._repeated = {}, []
        if not self._head_to_reparse:
            self._pass_on(True)

    def _pass_on(self, complete: bool) -> None:
        request, body = self._request, b"".join(self._parts)
        self._request, self.bytes_pending = None, 0
        self._parts.clear()
        if request:
            self._receiver.on_request(request, body, complete)
        else:
            self._receiver.on_body(body, complete)


def _head_size(target: bytes, pairs: Headers) -> int:
    """Return the length of a head as clients write it, with one space after each colon."""
    return len(b"GET  HTTP/1.1\r\n\r\n") + len(target) + sum(len(name) + len(value) + 4 for name, value in pairs)


def _head_too_large() -> BadRequest:
    return BadRequest(431, f"A request's head has at most {MAX_HEAD} bytes.")


def _check_unusual(version: str, pairs: Headers) -> dict[bytes, bytes]:
    """Return the headers by name. Refuse what a proxy in front of us might read in another way."""
    if version not in ("1.0", "1.1"):
        raise BadRequest(505, "This server speaks HTTP/1.1.")
    hosts = sum(name == b"host" for name, _ in pairs)
    if hosts > 1 or (hosts == 0 and version == "1.1"):
        raise BadRequest(400, "A request has exactly one Host header.")
    codings = [value.lower() for name, value in pairs if name == b"transfer-encoding"]
    if codings and (version == "1.0" or any(name == b"content-length" for name, _ in pairs)):
        raise BadRequest(400, "A request with Transfer-Encoding is HTTP/1.1, and has no Content-Length.")
    if codings not in ([], [b"chunked"]):
        raise BadRequest(501, "The only Transfer-Encoding that this server reads is chunked.")
    return merge_headers(pairs)


def _origin_form(target: bytes, raw: dict[bytes, bytes]) -> bytes:
    """Return the path and query of a target that is a whole URL. Its host replaces Host, as RFC 9112 3.2.2 says."""
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserInvalidURLError:
        raise BadRequest(400, "The request's target is neither a path nor a URL.") from None
    if not url.host:
        raise BadRequest(400, "The request's target is neither a path nor a URL.")
    host = b"[%b]" % url.host if b":" in url.host else url.host
    raw[b"host"] = b"%b:%d" % (host, url.port) if url.port else host
    return bytes((url.path or b"/") + (b"?" + url.query if url.query else b""))
