"""A URL, taken apart for sending."""

import base64
import string
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from yarl import URL

from .errors import HttpError
from .proxies import proxy_for, shown


class Origin(NamedTuple):
    """How to reach one server. `login` is the Authorization header for a user and password in the URL."""

    url: str
    host: str
    port: int
    login: str | None
    proxy: str | None
    name: str
    needs_tls: bool


def split(url: str) -> tuple[str, str]:
    """Return a URL's scheme with its authority, and its path with its query.

    The path and query stay as they are written. Only characters that no request line can hold are encoded.
    """
    parts = urlsplit(url)
    rest = f"{parts.path or '/'}?{parts.query}" if parts.query else parts.path or "/"
    return f"{parts.scheme}://{parts.netloc}", quote(rest, safe=string.punctuation)


def find_origin(start: str, *, direct: bool) -> Origin:
    """Work out how to reach a server. Raises ValueError for a bad URL, and `HttpError` for a proxy we cannot use."""
    url, parts = URL(start), urlsplit(start)
    if url.scheme not in ("http", "https") or not url.raw_host or not url.port:
        raise ValueError("not an HTTP URL")
    login = None
    if parts.username or parts.password:
        pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        login = f"Basic {base64.b64encode(pair.encode()).decode()}"
    origin = str(url.origin())
    proxy = None if direct else proxy_for(origin)
    if proxy and not proxy.lower().startswith(("http://", "https://")):
        raise HttpError(
            f"Cannot connect to {origin} through the proxy {shown(proxy)}: SOCKS and other proxies that do not speak "
            f"HTTP are not supported. Set {url.scheme}_proxy to an HTTP proxy, or add the host to no_proxy."
        )
    name = f"{origin} through the proxy {shown(proxy)}" if proxy else origin
    return Origin(origin, url.raw_host, url.port, login, proxy, name, url.scheme == "https" or proxy is not None)
