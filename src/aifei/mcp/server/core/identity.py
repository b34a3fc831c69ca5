"""Who sent a request, and the HTTP request that carried it."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from msgspec import Struct

from ...protocol.errors import INVALID_REQUEST, RpcError


class User(Struct, frozen=True):
    """Who is calling.

    `id` must be stable, because sessions, questions and tasks belong to it. `scopes` are the user's rights, and
    `claims` is whatever else is known of them. Raises TypeError if `scopes` is one string.
    """

    id: str
    scopes: Collection[str] = frozenset()
    claims: Mapping[str, Any] = {}

    def __post_init__(self) -> None:
        if isinstance(self.scopes, str):  # `in` would match parts of words.
            raise TypeError("scopes is a collection of strings, not one string")

    def __repr__(self) -> str:
        return f"User({self.id!r})"


def parse_fields(data: bytes) -> dict[str, str]:
    """Return the fields of a query or a form. Raises ValueError for a repeated name, or for too many fields."""
    pairs = parse_qsl(data.decode(errors="replace"), keep_blank_values=True, max_num_fields=1000)
    fields: dict[str, str] = {}
    for name, value in pairs:
        if name in fields:  # A proxy might check one of the values, and the handler use the other.
            raise ValueError(f"{name[:100]!r} is given twice")
        fields[name] = value
    return fields


def merge_headers(pairs: Sequence[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Return headers by name. Repeated lines become one list, so that a proxy and we cannot read two things."""
    repeated: dict[bytes, list[bytes]] = {}
    for name, value in pairs:
        repeated.setdefault(name, []).append(value)
    return {name: (b"; " if name == b"cookie" else b", ").join(values) for name, values in repeated.items()}


class Request:
    """An HTTP request, as `authorize` sees it.

    `method` is the HTTP method, and `path` the decoded path without the query. `raw` has the headers as bytes.
    `user` is set once `authorize` has named one.
    """

    __slots__ = ("_query", "_scope", "method", "path", "raw", "user")

    def __init__(self, scope: MutableMapping[str, Any]) -> None:
        self._scope = scope
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self._query: bytes = scope.get("query_string", b"")
        self.user: User | None = None
        pairs = scope["headers"]
        self.raw: dict[bytes, bytes] = dict(pairs)
        if len(self.raw) < len(pairs):
            self.raw = merge_headers(pairs)

    @property
    def scope(self) -> MutableMapping[str, Any]:
        """The ASGI scope, which has the client's address and the scheme among other things."""
        return self._scope

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers, found by a name in any case."""
        return HeaderMap(self.raw)

    @property
    def query(self) -> Mapping[str, str]:
        """The parameters of the query. Reading it refuses the request if a name is repeated."""
        try:
            return parse_fields(self._query)
        except ValueError as error:
            raise RpcError(INVALID_REQUEST, f"The query is not valid: {error}") from None

    @property
    def cookies(self) -> Mapping[str, str]:
        """The cookies. Of two with one name the first counts, since a browser sends the more specific one first."""
        pairs = (pair.partition("=") for pair in reversed(self.headers.get("cookie", "").split(";")))
        return {name.strip(): value.strip().strip('"') for name, equals, value in pairs if equals}


class HeaderMap(Mapping[str, str]):
    """Headers, found by a name in any case. A value is decoded only when it is read."""

    __slots__ = ("_raw",)

    def __init__(self, raw: dict[bytes, bytes]) -> None:
        self._raw = raw

    def __getitem__(self, name: str) -> str:
        return self._raw[name.lower().encode()].decode("latin-1")

    def get(self, name: str, default: Any = None) -> Any:
        """Return a header's value, or `default`. This is faster than the inherited method, which catches KeyError."""
        value = self._raw.get(name.lower().encode())
        return default if value is None else value.decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return (name.decode("latin-1") for name in self._raw)

    def __len__(self) -> int:
        return len(self._raw)

    def __repr__(self) -> str:
        return f"<headers {', '.join(self)}>"


def base_of(request: Request) -> str:
    """Return the base URL by which the sender of a request has reached the server."""
    # The sender can forge these headers, but only to be given a wrong address themselves.
    is_secure = "https" in (request.scope.get("scheme"), request.headers.get("x-forwarded-proto"))
    origin = f"{'https' if is_secure else 'http'}://{request.headers.get('host', 'localhost')}"
    return f"{origin}{request.scope.get('root_path', '').rstrip('/')}"
