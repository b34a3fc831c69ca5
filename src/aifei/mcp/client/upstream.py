"""A client as a gateway uses it: as the pattern for connections of the gateway's own."""

from collections.abc import Awaitable, Collection, Mapping
from types import EllipsisType
from typing import Any

from msgspec import Raw

from ..protocol import types
from ..protocol.exchange import Listed, Relay, Watcher
from . import preferences
from .address import Address, Auth, Headers
from .call import Call, seconds
from .connection.shared import SharedHttp, SharedPages
from .requests import Requests, new_call
from .routing import Router, Target
from .transports.child import Child

_NO_HINTS = {"ttlMs": 0, "cacheScope": "private"}


class ClientUpstream:
    """The `Upstream` of the client that has this router."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self.is_child, self.is_http = isinstance(router.target, Child), isinstance(router.target, Address)
        self._http, self._pages = SharedHttp(), SharedPages()

    def sibling(
        self,
        owner: Relay,
        watcher: Watcher,
        name: str,
        *,
        headers: Headers | None = None,
        env: Mapping[str, str] | None = None,
        auth: Auth | EllipsisType | None = ...,
        secrets: Collection[str] = (),
    ) -> "Sibling":
        """Make a connection of its own. By default its login is the client's, unless `headers` has Authorization."""
        target, options = self._router.copy_for(headers, env, auth, name)
        router = self._router_for(target, options, owner, watcher)
        router.events.secrets = frozenset(secrets)
        return Sibling(router)

    def _router_for(self, target: Target, options: Any, owner: Relay, watcher: Watcher) -> Router:
        router = Router(target, options, threaded=self._router.events.threaded, owner=owner)
        router.events.log_level = self._router.events.log_level
        router.events.shared_http, router.events.shared_pages = self._http, self._pages
        router.events.watchers.append(watcher)
        router.pin()
        return router


class Sibling:
    """The `UpstreamClient` of a gateway. That protocol describes the members."""

    def __init__(self, router: Router) -> None:
        self._router, self._events, options = router, router.events, router.events.options
        self._timeout, self._max_timeout = seconds(options["timeout"]), seconds(options["max_timeout"])

    @property
    def instructions(self) -> str | None:
        """What the server says about using it."""
        return self._events.server.instructions

    @property
    def protocol_version(self) -> str | None:
        """The revision of the latest connection."""
        return self._events.server.version

    @property
    def server_info(self) -> types.Implementation | None:
        """The name and version that the server gave for itself."""
        return self._events.server.info

    @property
    def server_capabilities(self) -> dict[str, Any]:
        """What the server has declared."""
        return self._events.server.capabilities

    async def connect(self) -> None:
        """Connect now, unless it is connected."""
        await self._router.run(Requests.version)

    async def list_all(self, listing: types.Listing) -> Listed:
        """Return a listing, which is empty if the server does not declare that kind."""
        items = await self._router.run(Requests.list_declared, listing)
        hints = self._events.list_hints.get(listing, _NO_HINTS)
        return Listed(items, hints, self._events.list_pages.pop(listing, None))

    async def ping(self) -> None:
        """Check that a handshake-era server answers."""
        await self._router.send(new_call(self._events.options, "ping", {}, None, None))

    async def notify(self, method: str) -> None:
        """Send a notification."""
        await self._router.run(preferences.notify, method, None)

    async def set_log_level(self, level: types.LogLevel) -> None:
        """Ask for log messages of this level and above."""
        await self._router.run(preferences.set_log_level, level)

    def relay(self, method: str, params: dict[str, Any], caller: Relay, at_least: float = 0) -> Awaitable[Raw]:
        """Make a request whose reports and questions go to `caller`, and return its result as JSON."""
        tool = params["name"] if method == "tools/call" else None
        silence, whole = max(self._timeout, at_least), max(self._max_timeout, at_least)
        return self._router.send(Call(method, params, silence, whole, None, tool, caller=caller))

    async def subscribe(self, uri: str) -> None:
        """Have the watcher hear of a resource."""
        await self._router.run(preferences.subscribe, uri)

    async def unsubscribe(self, uri: str) -> None:
        """Undo `subscribe`."""
        await self._router.run_as_nobody(preferences.unsubscribe, uri)

    async def close(self) -> None:
        """End the connection."""
        await self._router.close()
