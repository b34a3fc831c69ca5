"""Which endpoint a request is for, and the checks that every request passes. ASGI and our own socket share this."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from ..... import wire
from .....functions import to_json
from ....protocol import messages
from ....protocol.errors import INVALID_REQUEST, RpcError
from ...auth.access import Access
from ...core.budgets import Budgets
from ...core.errors import Refusal, UserRefusal, drop_frames
from ...core.identity import Request
from ...core.lifecycle import Lifecycle
from ...limits import Limits, unavailable
from ...routes import Route
from .endpoints import status_of
from .reply import HttpReply, ReplyMonitor
from .route_table import Check, Found, Match, RouteTable

Methods = dict[str, Callable[[HttpReply, bytes], Awaitable[None]]]
"""The MCP endpoint for each HTTP method at one path. It is given the reply, and the body of a POST."""

Target = Methods | Found | Check | None

_JSON = b"application/json"


class Site:
    """The paths of a server. The first of `paths` is that of streamable HTTP."""

    def __init__(
        self,
        paths: dict[str, Methods],
        card: Route,
        routes: RouteTable,
        access: Access,
        lifecycle: Lifecycle,
        limits: Limits,
        budgets: Budgets,
    ) -> None:
        self.path = next(iter(paths)) or "/"
        self.lifecycle, self.limits, self.report = lifecycle, limits, access.report
        self._paths, self._routes, self._access, self._budgets = paths, routes, access, budgets
        self._card = card
        self._monitor: ReplyMonitor | None = None

    def monitor_on(self, loop: asyncio.AbstractEventLoop) -> ReplyMonitor:
        """Return the monitor of replies. `loop` is the one that the server is serving on."""
        if self._monitor is None or self._monitor.loop is not loop:
            self._monitor = ReplyMonitor(loop, self.limits, self._budgets)
        return self._monitor

    def find(self, path: str, root: str = "", alone: bool = True) -> Target:
        """Return what is served at a path. `root` is the prefix of a mount or a proxy. `alone` means no other app."""
        if not root and (methods := self._paths.get(path)):
            return methods
        inner = (path.removeprefix(root) if root else path).rstrip("/")
        if methods := self._paths.get(inner):
            return methods
        if found := self._routes.find(inner) or (root and self._routes.find(path.rstrip("/"))):
            return Found(found)
        if found := self._find_stripped(inner):
            return Found(found)
        if inner == self._card.path:
            return Found(dict.fromkeys(("GET", "HEAD"), Match(self._card, {}, public=True)))
        if not alone:  # The other app may have health checks of its own.
            return None
        if root and not inner:  # The app is mounted, and answers at the mount point itself.
            return next(iter(self._paths.values()))
        return self._routes.checks.get(inner)

    def _find_stripped(self, path: str) -> dict[str, Match]:
        """Return the public routes at a path from which a reverse proxy has stripped the path of the base URL."""
        for prefix in self._access.prefixes():
            # If MCP itself is served below the prefix, nothing strips it, and the bare path may be another app's.
            if not f"{self.path}/".startswith(f"{prefix}/") and (found := self._routes.find(prefix + path)):
                return {method: match for method, match in found.items() if match.public}
        return {}

    async def serve(self, target: Target, reply: HttpReply) -> None:
        """Answer one request."""
        access, request = self._access, reply.request
        try:
            if self.lifecycle.closed:
                reply.last = True  # The client's next connection may reach a worker that is not draining.
            if not isinstance(target, dict) or request.method == "OPTIONS":
                await self._serve_other(target, reply)
                return
            if cors := access.check_site(request):
                reply.headers = cors
            if (authorize := access.authorize) is not None:
                request.user = await access.identify(request)
            if (endpoint := target.get(request.method)) is None:
                raise _not_allowed(target)
            if request.method == "POST":  # It is read while the server drains, as it may bring an answer to a call.
                body = _checked_body(reply)
                body = await reply.read_body() if body is None else body
                if wire.enabled():
                    reply.trace("received", body)
            else:
                self._require_open()
                body = b""
            while access.authorize is not authorize:  # It was replaced while the client was sending.
                authorize = await self._admit_again(reply)
            await endpoint(reply, body)
        except RpcError as error:
            await self._refuse(target, reply, error)
        except BaseException:
            reply.release()
            raise
        finally:
            if reply.claim:
                reply.claim.release()

    def _require_open(self) -> None:
        if self.lifecycle.closed:
            raise unavailable("The server is shutting down.")

    async def _refuse(self, target: Target, reply: HttpReply, error: RpcError) -> None:
        drop_frames(error)
        status = status_of(error, reply, self._access)
        if isinstance(error, UserRefusal):
            reply.request.user = error.user
        self._access.report(reply.request, status, error.message)
        if isinstance(target, Found):
            await reply.finish(status, to_json({"error": error.message}))
        else:
            await reply.finish(status, messages.failure(getattr(error, "id", None), error))

    async def _admit_again(self, reply: HttpReply) -> Callable[[Request], Any] | None:
        """Ask the present `authorize` about a request, and return that `authorize`."""
        authorize = self._access.authorize
        reply.request.user = await self._access.identify(reply.request) if authorize is not None else None
        return authorize

    async def _serve_other(self, target: Target, reply: HttpReply) -> None:
        """Answer all but the requests that carry MCP."""
        if isinstance(target, Found):
            await self._serve_route(target.methods, reply)
        elif callable(target):  # A prober knows the worker by its address, so the Host is not checked.
            well = await target()
            headers = [(b"content-type", b"text/plain"), (b"cache-control", b"no-store")]
            await reply.respond(200 if well else 503, headers, b"ok" if well else b"not ready")
        else:
            reply.headers = self._access.check_site(reply.request)
            if reply.request.method != "OPTIONS":
                raise Refusal(404, INVALID_REQUEST, f"Not found. MCP is served at {self.path}.")
            await _preflight(reply, ("GET", "POST", "DELETE"))

    async def _serve_route(self, found: dict[str, Match], reply: HttpReply) -> None:
        access, request = self._access, reply.request
        asked = request.headers.get("access-control-request-method") if request.method == "OPTIONS" else None
        match = found.get(asked or request.method)
        rules = match or next(iter(found.values()))
        reply.headers = access.check_site(request, public=rules.public, any_origin=rules.route.any_origin)
        if request.method == "OPTIONS" and (asked or match is None):
            await _preflight(reply, found)
            return
        authorize = None if rules.public else await self._admit_again(reply)
        if match is None:
            raise _not_allowed(found)
        body = await reply.read_body()
        reply.release()
        while not match.public and access.authorize is not authorize:
            authorize = await self._admit_again(reply)
        self._require_open()
        await self._routes.run(match, reply, body)


def _checked_body(reply: HttpReply) -> bytes | None:
    """Check what a POST says about its body, and return that body if it has arrived already."""
    request = reply.request
    if request.raw.get(b"content-type") != _JSON or b"content-encoding" in request.raw:
        _check_media_type(request)
    if reply.body is not None:
        reply.monitor.add(reply)
    return reply.body


def _check_media_type(request: Request) -> None:
    """Refuse a body that is not plain JSON. A web page can post a form or text anywhere, but JSON needs a preflight."""
    # Some clients repeat the header. All values have to agree, because a browser goes by the last one.
    kinds = {kind.partition(b";")[0].strip() for kind in request.raw.get(b"content-type", b"").lower().split(b",")}
    if kinds != {_JSON}:
        raise Refusal(415, INVALID_REQUEST, "The Content-Type must be application/json.")
    coding = request.headers.get("content-encoding", "").lower()
    if coding not in ("", "identity"):
        problem = f"The Content-Encoding {coding[:40]!r} is not supported. Send the body uncompressed."
        raise Refusal(415, INVALID_REQUEST, problem, [(b"accept-encoding", b"identity")])


def _not_allowed(methods: Iterable[str]) -> Refusal:
    return Refusal(405, INVALID_REQUEST, "Method not allowed.", [(b"allow", ", ".join(methods).encode())])


async def _preflight(reply: HttpReply, methods: Iterable[str]) -> None:
    """Answer a browser that asks whether a page may call. That page's origin has been admitted."""
    sent = reply.request.raw
    reply.headers += [
        (b"access-control-allow-methods", ", ".join(methods).encode()),
        (b"access-control-allow-headers", sent.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    ]
    if b"access-control-request-private-network" in sent:
        reply.headers.append((b"access-control-allow-private-network", b"true"))
    await reply.finish(200)
