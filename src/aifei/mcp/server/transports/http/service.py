"""The HTTP side of one server: its endpoints put together, and what a reload does to open connections."""

import asyncio
import functools
import logging
from typing import TYPE_CHECKING

from ....protocol.errors import FORBIDDEN, RpcError
from ...auth.access import Access, Authorize
from ...core.dispatcher import Dispatcher
from ...core.identity import User
from ...core.lifecycle import Lifecycle
from ...core.rights import Rights, Withdrawn
from ...limits import Limits
from ...routes import Route
from ...state.cluster import Cluster
from ...state.lifespan import Lifespan
from ...state.notifications import Notifier
from ...state.sessions import Sessions
from ..connection import Connector
from .card import Card
from .endpoints import Endpoints
from .health import Health
from .legacy import LegacyEndpoints
from .reply import HttpReply
from .route_table import RouteTable
from .site import Methods, Site
from .streams import Streams

if TYPE_CHECKING:
    from .listening import Tls, Where

_log = logging.getLogger("aifei.mcp")


class HttpService:
    """Puts the endpoints of one server together. All of its ASGI apps and sockets share them."""

    def __init__(
        self,
        *,
        access: Access,
        rights: Rights,
        routes: list[Route],
        dispatcher: Dispatcher,
        connector: Connector,
        sessions: Sessions,
        notifier: Notifier,
        cluster: Cluster,
        lifespan: Lifespan,
        lifecycle: Lifecycle,
        limits: Limits,
        card: Card,
    ) -> None:
        self._access, self._dispatcher, self._sessions = access, dispatcher, sessions
        self._lifecycle, self._limits, self._card = lifecycle, limits, card
        self._streams = Streams(notifier, lifecycle)
        self._main = Endpoints(dispatcher, sessions, self._streams, access, rights)
        self._legacy = LegacyEndpoints(dispatcher, connector, cluster, sessions, self._streams)
        self._routes = RouteTable(routes, access, Health(lifecycle, lifespan, cluster))
        self._cluster, self._rights = cluster, rights
        self._unconfirmed: set[HttpReply] = set()  # Streams that an earlier `authorize` has admitted.
        rights.holders.append(lambda: [functools.partial(self._check, reply) for reply in self._streams.open])
        lifecycle.services.append(self._routes)

    def site(self, path: str, sse_path: str | None, message_path: str) -> Site:
        """Return the endpoints at these paths. Raises ValueError if two of them are the same."""
        main, legacy = self._main, self._legacy
        paths: dict[str, Methods] = {_canonical(path): {"POST": main.post, "GET": main.get, "DELETE": main.delete}}
        if sse_path is not None:
            paths[_canonical(sse_path)] = {"GET": functools.partial(legacy.get, _canonical(message_path))}
            paths[_canonical(message_path)] = {"POST": legacy.post}
            if len(paths) < 3:
                raise ValueError("path, sse_path and message_path must differ")
            self._access.serve_legacy(*map(_canonical, (path, sse_path, message_path)))
        card = self._card.route(_canonical(path))
        return Site(paths, card, self._routes, self._access, self._lifecycle, self._limits, self._dispatcher.budgets)

    def run(self, site: Site, name: str, where: "Where", tls: "Tls | None") -> None:
        """Serve a site until a signal arrives, on a socket that is bound already or at a host, port and Unix socket."""
        from . import hosting, listening

        context = listening.tls_context(tls)
        if isinstance(where, tuple):
            with listening.listen(*where) as sock:
                hosting.run(site, sock, context, name, hand_over=False)
        else:  # Workers share a socket that they are given, and each can serve any client if none keeps state alone.
            hosting.run(site, where, context, name, hand_over=self._cluster.shared or not self._sessions.enabled)

    async def replace_authorize(self, authorize: Authorize | None) -> None:
        """Use another `authorize`, and end all that it does not admit."""
        self._access.replace(authorize)
        self._unconfirmed = set(self._streams.open)
        await self._rights.review()

    async def _check(self, reply: HttpReply) -> None:
        """End a stream unless its own request is admitted as the very same user. Its client then opens another."""
        is_unconfirmed = reply in self._unconfirmed
        self._unconfirmed.discard(reply)
        try:
            user, before = await self._rights.bearer_of(reply.request), reply.request.user
            ends = _rights(user) != _rights(before)
        except RpcError as error:
            ends = is_unconfirmed or isinstance(error, Withdrawn)
        if ends and reply in self._streams.open:
            reply.end()

    async def disconnect_user(self, id: str) -> None:
        """End the running calls, streams and sessions that a user has on this worker."""
        for call in list(self._dispatcher.running):
            if call.owner == id:
                call.cancel(RpcError(FORBIDDEN, "Access was withdrawn before this call was done."))
        for reply in list(self._streams.open):
            if reply.request.user and reply.request.user.id == id:
                reply.end()
        sessions = [session_id for session_id, session in self._sessions.known.items() if session.owner == id]
        await asyncio.gather(*map(self._delete_session, sessions))

    async def _delete_session(self, id: str) -> None:
        try:
            await self._sessions.delete(id)
        except RpcError as error:  # Redis is out of reach, and that must not keep the rest of a user's work alive.
            _log.warning("The session of a disconnected user is left to expire: %s", error)


def _rights(user: User | None) -> object:
    return (user.id, set(user.scopes), user.claims) if user else None


def _canonical(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")
