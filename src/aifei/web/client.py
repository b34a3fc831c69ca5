"""Pools of connections, and finding the pool and the address for a request."""

import asyncio
import contextvars
import functools
import os
import socket
import ssl
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Self

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from multidict import istr
from yarl import URL

from ..concurrency import is_usable, run_on
from ..version import __version__
from .cookies import Cookies
from .errors import HttpError, HttpTimeout
from .response import Reply, Response
from .sending import only_once, send_request
from .targets import Origin, find_origin, split

Guard = Callable[[str, int], Awaitable[Sequence[str]]]
"""Gets a host and a port, and returns the IP addresses that may be used for them. It refuses with an OSError."""

Post = Callable[[bytes], Awaitable[Response]]
"""Sends a body in a POST whose URL and headers are settled. It returns and raises as `HttpClient.send` does."""

_LONGEST_HEADER = 256 * 1024
_approved: contextvars.ContextVar[Sequence[str]] = contextvars.ContextVar("approved", default=())

# A pool's loop, and whether it has TLS, a guard's resolver, and a new connection for each request.
_Kind = tuple[asyncio.AbstractEventLoop, bool, bool, bool]


class HttpClient:
    """Sends HTTP/1.1 requests from any event loop, and keeps connections for each loop until that loop ends.

    It follows no redirect, keeps no cookie by itself, and repeats no request but GET, HEAD, OPTIONS and TRACE.
    Proxies and certificates come from the environment.

    Args:
        guard: Judges the host of each request, and only the addresses that it returns are connected to. It is not
            asked about a request that goes through a proxy. Its refusal becomes the `__cause__` of an `HttpError`.
        unix_socket: The path of a Unix socket that gets every request, whatever host the URL names.
    """

    def __init__(self, *, guard: Guard | None = None, unix_socket: str | os.PathLike[str] | None = None) -> None:
        self._guard, self._socket = guard, unix_socket and os.fspath(unix_socket)
        self._pools: dict[_Kind, tuple[aiohttp.ClientSession, AsyncGenerator[None]]] = {}
        self._origin = functools.lru_cache(64)(functools.partial(find_origin, direct=bool(unix_socket)))
        self._latest: tuple[str, URL, Origin] | None = None

    async def fetch(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        timeout: float | None = 30,
        max_bytes: int = 1024 * 1024,
    ) -> Reply:
        """Make a request and read its whole response. Raises `HttpTimeout`, `BodyTooLarge` or another `HttpError`."""
        try:
            async with asyncio.timeout(timeout):
                with await self.send(method, url, headers, body) as response:
                    received = {name.lower(): response.header(name) for name in response.headers}
                    return Reply(response.status, received, await response.read(max_bytes))
        except TimeoutError:
            raise HttpTimeout(f"{self._target(url)[2].name} did not answer in {timeout:g} s.", sent=True) from None

    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        cookies: Cookies | None = None,
        new_connection: bool = False,
    ) -> Response:
        """Make a request, and return as soon as the head of its response is here. Raises `HttpError`.

        Only connecting has a time limit, of 30 s. The URL's path and query are sent as they are written.
        """
        _, target, origin = latest if (latest := self._latest) and latest[0] == url else self._target(url)
        headers = _with_login(headers or {}, origin)
        guarded = await self._ask_guard(self._guard, origin) if self._guard else False
        kind = asyncio.get_running_loop(), origin.needs_tls, guarded, new_connection
        start = functools.partial(
            (self._pools.get(kind) or await self._open_pool(kind))[0].request,
            method,
            target,
            headers=headers,
            skip_auto_headers=("Content-Type",) if body is None else None,
            allow_redirects=False,
            proxy=origin.proxy,
            middlewares=(only_once,) if method in ("PUT", "DELETE") else None,
        )
        return await send_request(start, target, origin, headers, cookies, body)

    def prepare_post(self, url: str, headers: Mapping[str, str], *, cookies: Cookies | None = None) -> Post:
        """Prepare a POST that is sent many times, on the running loop and until `close`. Raises `HttpError`.

        It is faster than `send` if the client has no guard and no proxy, and has already made a request to that server.
        """
        _, target, origin = self._target(url)
        pool = self._pools.get((asyncio.get_running_loop(), origin.needs_tls, False, False))
        if pool is None or self._guard or origin.proxy:  # aiohttp would show a session's headers to a proxy.
            return functools.partial(self.send, "POST", url, headers, cookies=cookies)
        # aiohttp copies a session's headers in one step, and a request's one by one. So these get their own session.
        headers = _with_login(headers, origin)
        session = _new_session(pool[0].connector, headers, owns_connector=False)
        start = functools.partial(session.request, "POST", target, allow_redirects=False)
        weakref.finalize(start, session.detach).atexit = False
        return functools.partial(send_request, start, target, origin, headers, cookies)

    def _target(self, url: str) -> tuple[str, URL, Origin]:
        try:
            start, rest = split(url)
            origin = self._origin(start)
        except ValueError:
            raise HttpError("A URL starts with http:// or https://, and names a host with a valid port.") from None
        if self._socket:
            origin = origin._replace(name=f"the socket {self._socket}")
        self._latest = latest = url, URL(origin.url + rest, encoded=True), origin
        return latest

    async def _ask_guard(self, guard: Guard, origin: Origin) -> bool:
        if origin.proxy or self._socket:
            return False
        try:
            _approved.set(await guard(origin.host, origin.port))
        except OSError as error:
            raise HttpError(f"Cannot connect to {origin.name}: {error}") from error
        return True

    async def _open_pool(self, kind: _Kind) -> tuple[aiohttp.ClientSession, AsyncGenerator[None]]:
        _, tls, guarded, single_use = kind
        for ended in [known for known in list(self._pools) if known[0].is_closed()]:
            self._pools.pop(ended, None)
        # Common servers close an idle connection after 5 s, and a request that races with that is lost.
        keep = None if single_use else 4
        connector: aiohttp.BaseConnector
        if self._socket:
            connector = aiohttp.UnixConnector(self._socket, limit=0, force_close=single_use, keepalive_timeout=keep)
        else:
            connector = aiohttp.TCPConnector(
                limit=0,
                force_close=single_use,
                keepalive_timeout=keep,
                ssl=_trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")) if tls else True,
                resolver=_ApprovedAddresses() if guarded else None,
                use_dns_cache=not guarded,
            )
        session = _new_session(connector, {}, owns_connector=True)
        self._pools[kind] = pool = session, _closing(session)
        await anext(pool[1])
        return pool

    async def close(self) -> None:
        """End all connections, which fails the requests in flight. A later request makes a new one."""
        pools, self._pools = self._pools, {}
        for (loop, *_), (session, closing) in pools.items():
            if loop is asyncio.get_running_loop():
                await closing.aclose()
            elif is_usable(loop):
                await run_on(loop, session.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _new_session(
    connector: aiohttp.BaseConnector | None, headers: Mapping[str, str], *, owns_connector: bool
) -> aiohttp.ClientSession:
    merged = {"user-agent": f"aifei/{__version__}"} | {name.lower(): value for name, value in headers.items()}
    return aiohttp.ClientSession(
        connector=connector,
        connector_owner=owns_connector,
        headers={istr(name): value for name, value in merged.items()},  # aiohttp need not fold the case of an `istr`.
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        max_line_size=_LONGEST_HEADER,
        max_field_size=_LONGEST_HEADER,
        max_headers=256,
    )


async def _closing(session: aiohttp.ClientSession) -> AsyncGenerator[None]:
    """Close a pool when its loop ends or its client is dropped. A loop finishes its generators in both cases."""
    async with session:
        yield


class _ApprovedAddresses(AbstractResolver):
    """Gives the addresses that the guard approved for this request, so that no second look-up can differ."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        if not _approved.get():
            raise OSError("no address was approved")
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in _approved.get()
        ]

    async def close(self) -> None:
        pass


@functools.lru_cache(maxsize=4)
def _trust(file: str | None, folder: str | None) -> ssl.SSLContext:
    return ssl.create_default_context()  # OpenSSL reads both variables. They are arguments only to key the cache.


def _with_login(headers: Mapping[str, str], origin: Origin) -> Mapping[str, str]:
    """Add the user and password of the URL, unless the headers have an Authorization of their own."""
    if origin.login and not any(name.lower() == "authorization" for name in headers):
        return {**headers, "authorization": origin.login}
    return headers
