"""Plain HTTP routes that are served beside MCP: what a route is, what it is given, and what it returns."""

import functools
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from ...functions import to_json
from ..protocol.errors import INVALID_REQUEST
from ..protocol.messages import UNREADABLE
from .core.errors import Headers, Refusal
from .core.identity import Request, parse_fields

# These patterns are compiled on first use, so that a server with no routes starts faster.
_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_CONTROL = r"[\x00-\x08\x0a-\x1f\x7f]"
_FRAMING = ("content-length", "transfer-encoding", "connection")


def encode_header(name: str, value: str) -> tuple[bytes, bytes]:
    """Return a header in its wire form. Raises ValueError if it would not stay one header."""
    if not re.fullmatch(_TOKEN, name) or re.search(_CONTROL, value):
        raise ValueError(f"The header {name!r} has a character that HTTP does not allow there.")
    return name.lower().encode(), value.strip(" \t").encode()


class RouteRequest(Request):
    """A request to a route. It has all that a `Request` has, the `body`, and the variables of the path as `params`."""

    def __init__(self, request: Request, body: bytes, params: Mapping[str, str]) -> None:
        super().__init__(request.scope)
        self.user, self.body, self.params = request.user, body, params

    @functools.cached_property
    def json(self) -> Any:
        """The body, read as JSON. If it is not JSON, the client gets a 400."""
        try:
            return msgspec.json.decode(self.body.removeprefix(BOM_UTF8))
        except UNREADABLE as error:
            raise Refusal(400, INVALID_REQUEST, f"The body is not JSON: {error}") from None

    @functools.cached_property
    def form(self) -> Mapping[str, str]:
        """The fields of a URL-encoded form. A body of another type gets a 415, and a repeated field a 400."""
        kind = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if self.body and kind != "application/x-www-form-urlencoded":
            raise Refusal(415, INVALID_REQUEST, "The Content-Type must be application/x-www-form-urlencoded.")
        try:
            return parse_fields(self.body)
        except ValueError as error:
            raise Refusal(400, INVALID_REQUEST, f"The form is not valid: {error}") from None


class Response:
    """What a route returns when it needs a status or headers of its own.

    Args:
        body: Text is sent as plain text, bytes as they are, None as no body, and anything else as JSON.
        status: The HTTP status, from 200 to 599.
        headers: A mapping, or pairs where a name is repeated, as `Set-Cookie` may be.
        content_type: The media type, in place of the one that follows from `body`.

    Raises:
        ValueError: If the status or a header is invalid, or is one of those that frame the message.
    """

    def __init__(
        self,
        body: Any = None,
        status: int = 200,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
        *,
        content_type: str | None = None,
    ) -> None:
        if not 200 <= status <= 599:
            raise ValueError(f"A response's status is from 200 to 599, and not {status}.")
        if body is None or isinstance(body, (bytes, bytearray)):
            self.body, implied = bytes(body or b""), None if body is None else "application/octet-stream"
        elif isinstance(body, str):
            self.body, implied = body.encode(), "text/plain; charset=utf-8"
        else:
            self.body, implied = to_json(body), "application/json"
        if self.body and status in (204, 304):
            raise ValueError(f"A response with the status {status} has no body.")
        pairs = list(headers.items() if isinstance(headers, Mapping) else headers)
        names = {name.lower() for name, _ in pairs}
        if not names.isdisjoint(_FRAMING):
            raise ValueError(f"The server sets {', '.join(_FRAMING)} itself.")
        if "content-type" not in names and (kind := content_type or implied):
            pairs.append(("content-type", kind))
        self.status = int(status)
        self.headers: Headers = [encode_header(name, value) for name, value in pairs]

    @classmethod
    def redirect(
        cls, url: str, status: int = 303, headers: Mapping[str, str] | Iterable[tuple[str, str]] = ()
    ) -> "Response":
        """Send the client to `url`. With the default status, a browser fetches it with GET, also after a form."""
        response = cls(None, status, headers)
        response.headers.append(encode_header("location", quote(url, safe="%/:?#[]@!$&'()*+,;=")))
        return response


class Route:
    """A function that answers plain HTTP requests at one path.

    `Server.route` makes these. An `authorize` object may have a list of them as `routes`, which are all public.
    If that object has a `close()`, it is called when the server closes.

    Args:
        path: Starts with a slash. A segment such as `{id}` matches any one segment, and is put in `request.params`.
        function: Takes a `RouteRequest`. It returns a `Response` or the body of one. A plain one runs in a thread.
        methods: The HTTP methods that it answers. GET implies HEAD.
        public: It is served without asking `authorize`.
        any_origin: Any web page may call it and read the response, whatever `allowed_origins` says.

    Raises:
        ValueError: If the path or the methods are invalid.
    """

    def __init__(
        self,
        path: str,
        function: Callable[[RouteRequest], Any],
        methods: Collection[str] = ("GET",),
        *,
        public: bool = False,
        any_origin: bool = False,
    ) -> None:
        if not isinstance(path, str) or not path.startswith("/"):
            raise ValueError('A route needs a path that starts with a slash: @server.route("/version")')
        if isinstance(methods, str) or not methods or not all(re.fullmatch(_TOKEN, name) for name in methods):
            raise ValueError('methods is a list such as ["GET", "POST"]')
        self.path, self.function, self.public, self.any_origin = path.rstrip("/"), function, public, any_origin
        self.methods = [method.upper() for method in methods]
        self._segments = self.path.split("/")
        for segment in self._segments:
            if ("{" in segment or "}" in segment) and not re.fullmatch(r"\{\w+\}", segment):
                raise ValueError(f"A variable in a route's path is a whole segment, as in /items/{{id}}: {path}")

    def _match(self, path: str) -> dict[str, str] | None:
        """Return the values of the variables if this is the route's path, and otherwise None."""
        if "{" not in self.path:
            return {} if path == self.path else None
        given, params = path.split("/"), {}
        if len(given) != len(self._segments):
            return None
        for wanted, segment in zip(self._segments, given, strict=True):
            if wanted.startswith("{") and segment:
                params[wanted[1:-1]] = segment
            elif wanted != segment:
                return None
        return params
