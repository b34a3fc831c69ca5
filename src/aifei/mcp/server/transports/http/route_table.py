"""Finding and running plain HTTP routes."""

import logging
from collections.abc import Awaitable, Callable
from itertools import compress
from typing import NamedTuple

from ..... import concurrency
from ....protocol.errors import INTERNAL_ERROR, RpcError
from ...auth.access import Access, Unauthorized
from ...core.errors import Refusal
from ...core.lifecycle import Service
from ...limits import unavailable
from ...routes import Response, Route, RouteRequest
from .health import Health
from .reply import HttpReply

_log = logging.getLogger("aifei.mcp")


class Match(NamedTuple):
    """A route that has a request's path, with the values of that path's variables."""

    route: Route
    params: dict[str, str]
    public: bool


class Found(NamedTuple):
    """The route for each HTTP method at one path."""

    methods: dict[str, Match]


Check = Callable[[], Awaitable[bool]]
"""A health check."""


class _RouteIndex:
    """Finds the routes that may have a path, in a time that does not depend on how many routes there are.

    A route's form says which of its segments are fixed. Routes are filed by their form, and then by those segments.
    """

    def __init__(self, routes: list[Route]) -> None:
        self._routes, self._filed = routes, 0  # The server may append to the list at any time.
        self._forms: dict[tuple[bool, ...], dict[tuple[str, ...], dict[int, Route]]] = {}

    def candidates(self, path: str) -> list[Route]:
        """Return the routes whose fixed segments are those of this path, in the order in which they were added."""
        while (position := self._filed) < len(self._routes):
            segments = self._routes[position].path.split("/")
            form = tuple(not segment.startswith("{") for segment in segments)
            alike = self._forms.setdefault(form, {}).setdefault(tuple(compress(segments, form)), {})
            alike[position], self._filed = self._routes[position], position + 1
        segments = path.split("/")
        found: dict[int, Route] = {}
        for form, by_segments in list(self._forms.items()):
            if len(form) == len(segments):
                found |= by_segments.get(tuple(compress(segments, form)), {})
        return [found[position] for position in sorted(found)]


class RouteTable(Service):
    """The routes of a server, those that come with its `authorize`, and its health `checks` by path."""

    def __init__(self, routes: list[Route], access: Access, health: Health) -> None:
        self.checks: dict[str, Check] = {"/healthz": health.alive, "/readyz": health.ready}
        self._own, self._access = _RouteIndex(routes), access
        self._running = 0

    def busy(self) -> bool:
        """Tell whether a route's function is running, so that a server which drains waits for it."""
        return self._running > 0

    def find(self, path: str) -> dict[str, Match]:
        """Return the route for each HTTP method at this path.

        A path without variables wins over one with them, and otherwise the route that was added last wins.
        """
        candidates = [(route, route.public) for route in self._own.candidates(path)]
        if not candidates:
            candidates = [(route, True) for route in self._access.pages()]
        candidates += [(route, True) for route in self._access.routes()]
        matches = [
            Match(route, params, public) for route, public in candidates if (params := route._match(path)) is not None
        ]
        matches.sort(key=lambda match: -len(match.params))
        found = {method: match for match in matches for method in match.route.methods}
        if "GET" in found:
            found.setdefault("HEAD", found["GET"])
        return found

    async def run(self, match: Match, reply: HttpReply, body: bytes) -> None:
        """Call a route's function, and send what it returns. Raises `RpcError`."""
        request = RouteRequest(reply.request, body, match.params)
        self._running += 1
        try:
            value = await concurrency.call(match.route.function, request)
            response = value if isinstance(value, Response) else Response(value, 204 if value is None else 200)
        except Unauthorized as error:
            raise error._refusal() from None
        except concurrency.ThreadsBusy as error:
            raise unavailable(str(error)) from None
        except Exception as error:
            if isinstance(error, RpcError) and not error.remote:
                raise
            _log.exception("The route %s failed", match.route.path or "/")
            raise Refusal(500, INTERNAL_ERROR, "The route failed. The server's log has the cause.") from None
        finally:
            self._running -= 1
        await reply.respond(response.status, response.headers, response.body)
