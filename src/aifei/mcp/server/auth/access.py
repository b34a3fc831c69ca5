"""Who may reach the server over HTTP: the Host and Origin checks, CORS, and `authorize`."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from ....concurrency import resolve, spawn
from ....network import is_loopback
from ...protocol.errors import FORBIDDEN
from ..core.errors import Headers, MissingScopes, Refusal
from ..core.identity import Request, User
from ..core.lifecycle import Service
from ..core.observer import AuditEvent, audit_nothing
from ..limits import unavailable
from ..routes import Response, Route
from .several import SeveralWays
from .unauthorized import Unauthorized as Unauthorized

_log = logging.getLogger("aifei.mcp")
_METADATA_ROOT = "/.well-known/oauth-protected-resource"
_RETIRE_AFTER = 60  # Seconds in which requests that a replaced `authorize` is still checking can finish.
_EXPOSED = b"access-control-expose-headers", b"mcp-session-id, mcp-protocol-version, www-authenticate, retry-after"


Authorize = Callable[[Request], Any] | Sequence[Callable[[Request], Any]]
"""A function that admits requests, or several of which any may."""


class _LegacyPaths(NamedTuple):
    main: str
    stream: str
    messages: str


class Access(Service):
    """The checks that every HTTP request passes.

    `authorize` may be an object with more than a call: `routes` are public routes that are served with it,
    `metadata` is served at `metadata_url`, and `close()`, plain or async, is called when the server closes. `hosts`
    are names of this server, `use_redis(url)` is given the server's Redis, and `scopes_to_ask(scopes)` spells scopes as
    a client has to ask the issuer for them.

    Each of `on_refused` is called with the request, the status and the reason when HTTP itself refuses a request.
    `on_admitted` is called for each new request that `authorize` admits. `screen` gets each user whom it names, and
    whether their request is new, and raises `RpcError` for one who is blocked.
    `base_paths` are the paths of base URLs below which public routes were added. `pages` returns the routes of
    the server's own pages, which give way to any other route.
    """

    def __init__(self) -> None:
        self.on_refused: list[Callable[[Request, int, str], None]] = []
        self.base_paths: set[str] = set()
        self.pages: Callable[[], list[Route]] = list
        self._legacy: _LegacyPaths | None = None
        self.on_admitted: Callable[[Request, User | None], None] = lambda request, user: None
        self.screen: Callable[[User, bool], Awaitable[None]] | None = None
        self.audit: AuditEvent = audit_nothing
        self._retired: list[Any] = []
        self._redis: str | None = None
        self.configure(None, (), ())

    def configure(self, authorize: Authorize | None, origins: Collection[str], hosts: Collection[str]) -> None:
        """Set the function that admits users, and the origins and hosts that are allowed."""
        if isinstance(origins, str) or isinstance(hosts, str):
            raise TypeError("allowed_origins and allowed_hosts are lists")
        self.authorize = _as_one(authorize)
        self._offer_audit()
        self._describe_legacy()
        # People give a URL for a host, and a bare name for an origin.
        self._origins = {_with_scheme(origin.lower().rstrip("/")) for origin in origins}
        self._hosts = {host.lower().rpartition("://")[2].rstrip("/").removesuffix(":*").rstrip(".") for host in hosts}
        self._domains = tuple(host[1:] for host in self._hosts if host.startswith("*."))
        self._last_good_host: bytes | None = b"localhost"

    def _offer_audit(self) -> None:
        if use := getattr(self.authorize, "_use_audit", None):
            use(self.audit)

    def use_redis(self, url: str | None) -> None:
        """Offer the server's Redis to `authorize`, and to those that replace it."""
        self._redis = url
        if use := getattr(self.authorize, "_use_redis", None):
            use(url)

    def serve_legacy(self, path: str, sse_path: str, message_path: str) -> None:
        """Note where legacy SSE is served beside `path`. Each of these has no final slash."""
        self._legacy = _LegacyPaths(path, sse_path, message_path)
        self._describe_legacy()

    def _describe_legacy(self) -> None:
        """Give legacy SSE metadata of its own, as a client refuses one that names another URL (RFC 9728, 3.3)."""
        self._legacy_metadata: tuple[str, dict[str, Any]] | None = None
        paths, metadata = self._legacy, getattr(self.authorize, "metadata", None)
        if not (paths and metadata and (also_serve := getattr(self.authorize, "_also_serve", None))):
            return
        url = urlsplit(metadata["resource"].rstrip("/"))
        if url.path.endswith(paths.main) and not paths.stream.startswith(f"{paths.main}/"):
            origin, path = f"{url.scheme}://{url.netloc}", url.path.removesuffix(paths.main) + quote(paths.stream)
            also_serve(origin + path)
            self._legacy_metadata = origin + _METADATA_ROOT + path, metadata | {"resource": origin + path}

    def _metadata_url(self, request: Request) -> str:
        """Return where the endpoint of a request is described, or "" if there is no issuer."""
        paths = self._legacy
        if paths and self._legacy_metadata and request.path.rstrip("/").endswith((paths.stream, paths.messages)):
            return self._legacy_metadata[0]
        return getattr(self.authorize, "metadata_url", None) or ""

    def prefixes(self) -> set[str]:
        """Return the paths of the server's base URLs, which a reverse proxy may strip from requests."""
        return {*self.base_paths, getattr(self.authorize, "_base_path", "")} - {""}

    def replace(self, authorize: Authorize | None) -> None:
        """Use another `authorize` from now on. The old one is closed a little later."""
        old, self.authorize = self.authorize, _as_one(authorize)
        self._last_good_host = b"localhost"
        self.use_redis(self._redis)
        self._offer_audit()
        self._describe_legacy()
        if old is not authorize and hasattr(old, "close"):
            self._retired.append(old)
            asyncio.get_running_loop().call_later(_RETIRE_AFTER, self._close_oldest)

    def use_naming(self, authorize: Any) -> None:
        """Ask an `authorize` that has the same ways as the present one, and may give some users other ids."""
        self.authorize = authorize
        self._offer_audit()

    def _close_oldest(self) -> None:
        if self._retired and (old := self._retired.pop(0)) is not self.authorize:
            spawn(_close(old))

    async def close(self) -> None:
        """Close `authorize`, and those that it has replaced."""
        retired, self._retired = self._retired, []
        for authorize in (*retired, self.authorize):
            await _close(authorize)

    def check_site(self, request: Request, *, public: bool = False, any_origin: bool = False) -> Headers:
        """Raise `Refusal` for a foreign Host or Origin. Return the CORS headers of the reply.

        A `public` route may be called by its own pages under any name, and one for `any_origin` by all pages.
        """
        if request.raw.get(b"host") == self._last_good_host and b"origin" not in request.raw and not any_origin:
            return []
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if self._knows(host):
            self._last_good_host = request.raw.get(b"host")
        elif self._hosts or _is_local(request):
            raise Refusal(403, FORBIDDEN, f"The host {host[:100]!r} is not in the server's allowed_hosts.")
        if any_origin:  # A cache may give this reply to any page, so it does not depend on the request's origin.
            return [(b"access-control-allow-origin", b"*"), _EXPOSED]
        if origin is None:
            return []
        # A rebound name is its own origin too, so that counts only for a host that we know as ours.
        own = _is_origin_of(origin, host) and (public or (self._knows(host) and "*" not in self._hosts))
        if not (own or self._admits_origin(origin.lower())):
            raise Refusal(403, FORBIDDEN, f"The origin {origin[:100]!r} is not in the server's allowed_origins.")
        return [(b"access-control-allow-origin", origin.encode("latin-1")), _EXPOSED, (b"vary", b"origin")]

    def _knows(self, host: str) -> bool:
        host = host.lower()
        name = _without_port(host).rstrip(".")
        hosts = self._hosts.union(known.lower() for known in getattr(self.authorize, "hosts", ()))
        return is_loopback(name) or not hosts.isdisjoint((name, host, "*")) or name.endswith(self._domains)

    def _admits_origin(self, origin: str) -> bool:
        return not self._origins.isdisjoint((origin, f"{_without_port(origin)}:*", "*"))

    async def identify(self, request: Request, *, again: bool = False) -> User | None:
        """Return the user that `authorize` admits, or None if it admits without naming one. Raises `RpcError`.

        With `again`, the request was admitted before, and an `authorize` that fails has decided nothing.
        """
        assert self.authorize is not None
        try:
            verdict = self.authorize(request)
            if type(verdict) is not User and inspect.isawaitable(verdict):
                verdict = await verdict
        except Unauthorized as error:
            if self._legacy_metadata and (usual := getattr(self.authorize, "metadata_url", None)):
                error.challenge = error.challenge.replace(f'"{usual}"', f'"{self._metadata_url(request)}"')
            raise error._refusal() from None
        except (Refusal, MissingScopes):
            raise
        except Exception:
            _log.exception("authorize() failed")
            if again:
                raise unavailable("The user cannot be checked now. Try again shortly.") from None
            verdict = False
        if isinstance(verdict, str) and verdict:
            verdict = User(verdict)
        elif not (isinstance(verdict, User) or verdict is True):
            raise Refusal(403, FORBIDDEN, "Access denied.")
        user = None if verdict is True else verdict
        if user and self.screen:
            await self.screen(user, not again)
        if not again:
            self.on_admitted(request, user)
        return user

    def report(self, request: Request, status: int, reason: str) -> None:
        """Tell `on_refused` of a refusal. A callback that fails does not keep the client from its reply."""
        for callback in self.on_refused:
            try:
                callback(request, status, reason)
            except Exception:
                _log.exception("A callback for refused requests failed")

    def routes(self) -> list[Route]:
        """Return the public routes that come with `authorize`, among them its OAuth protected-resource metadata."""
        routes = list(getattr(self.authorize, "routes", ()))
        url, metadata = getattr(self.authorize, "metadata_url", None), getattr(self.authorize, "metadata", None)
        if url and metadata is not None:
            routes += [Route(path, _serving(metadata)) for path in (unquote(urlsplit(url).path), _METADATA_ROOT)]
        if legacy := self._legacy_metadata:
            routes.append(Route(unquote(urlsplit(legacy[0]).path), _serving(legacy[1])))
        return routes

    def scope_challenge(self, request: Request, scopes: str) -> Headers:
        """Return the header that tells a client to come back with these scopes, if it has an issuer to ask."""
        if not (url := self._metadata_url(request)):
            return []
        if to_ask := getattr(self.authorize, "_scopes_to_ask", None):
            scopes = " ".join(to_ask(scopes.split()))
        challenge = f'Bearer error="insufficient_scope", scope="{scopes}", resource_metadata="{url}"'
        return [(b"www-authenticate", challenge.encode())]


def _as_one(authorize: Authorize | None) -> Callable[[Request], Any] | None:
    if authorize is None or callable(authorize):
        return authorize
    return authorize[0] if len(authorize) == 1 and callable(authorize[0]) else SeveralWays(authorize)


def _serving(document: Any) -> Callable[[Request], Awaitable[Response]]:
    async def describe(request: Request) -> Response:
        return Response(document)

    return describe


def _with_scheme(origin: str) -> str:
    return origin if "://" in origin or origin in ("*", "null") else f"https://{origin}"


def _without_port(address: str) -> str:
    name, _, port = address.rpartition(":")
    return name if name and port.isdigit() else address


def _is_origin_of(origin: str, host: str) -> bool:
    """Tell whether an origin names this host. A proxy may spell out the default port, which a browser leaves out."""
    scheme, _, site = origin.lower().partition("://")
    return bool(site) and host.lower() in (site, f"{site}:{443 if scheme == 'https' else 80}")


def _is_local(request: Request) -> bool:
    """Tell whether the request came to a loopback address, where a web page may reach it by a rebound name."""
    return is_loopback((request.scope.get("server") or ("",))[0])


async def _close(authorize: Any) -> None:
    if close := getattr(authorize, "close", None):
        await resolve(close())
