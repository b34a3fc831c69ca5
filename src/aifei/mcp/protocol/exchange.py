"""Where a client and a server meet without knowing each other: a transport, and a mounted upstream."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from msgspec import Raw

from .errors import TransportError
from .types import Implementation, Listing

# Called with a notification's method and parameters, or with DISCONNECTED when some may have been missed.
Watcher = Callable[[str, dict[str, Any]], None]
DISCONNECTED = "disconnected"


class Transport(Protocol):
    """A two-way stream of JSON-RPC messages. Each connection gets a new one."""

    async def open(self, receive: Callable[[bytes], None], lost: Callable[[TransportError], None]) -> None:
        """Connect. From then on call `receive` with each message, and `lost` if the stream ends."""

    async def send(self, data: bytes) -> None:
        """Send one message. Raise `TransportError`, with `maybe_executed` unless it surely did not arrive."""

    async def close(self) -> None:
        """Release everything. This is also called after `lost`, and after an `open` that failed."""


class Servable(Protocol):
    """What `Client.local` needs of a server."""

    def transport(self, user: Any = None, *, reopen: bool = True) -> Transport:
        """Return a new connection on which handlers see `user`. With `reopen`, it opens a closed server."""


class Relay(Protocol):
    """The caller on whose behalf a gateway makes a request. Reports and questions go back to it."""

    @property
    def client_capabilities(self) -> dict[str, Any]:
        """What the caller has declared."""

    @property
    def needs_stateless(self) -> bool:
        """Whether the request must fail with `NoLongerStateless`, rather than be sent in a session."""

    @property
    def log_level(self) -> str | None:
        """The lowest level of log messages that the caller wants."""

    async def progress(
        self,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> None:
        """Pass on a progress report."""

    async def log(
        self, level: Any, data: Any, *, logger: str | None = None, meta: dict[str, Any] | None = None
    ) -> None:
        """Pass on a log message."""

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Pass on a question, and return the answer."""


class Upstream(Protocol):
    """What `Server.mount` needs of a client. `Client` describes each method."""

    @property
    def instructions(self) -> str | None:
        """What the server says about using it."""

    @property
    def protocol_version(self) -> str | None:
        """The revision of the latest connection."""

    @property
    def server_info(self) -> Implementation | None:
        """The name and version that the server gave for itself."""

    @property
    def server_capabilities(self) -> dict[str, Any]:
        """What the server has declared."""

    @property
    def is_child(self) -> bool:
        """Whether each connection is a child process."""

    def sibling(
        self, *, headers: Any = None, env: Any = None, auth: Any = ..., owner: Relay | None = None, label: str = ""
    ) -> "Upstream":
        """Return a new client of the same server, with a connection of its own."""

    def pin(self) -> None:
        """Keep the connection on the running loop."""

    async def connect(self) -> None:
        """Connect now, also after `close`."""

    async def list_all(self, listing: Listing) -> list[Any]:
        """Return all items of a listing."""

    def list_hints(self, listing: Listing) -> dict[str, Any]:
        """Return the cache hints that came with the latest `list_all`."""

    def take_pages(self, listing: Listing) -> list[Any] | None:
        """Return the encoded pages of the latest `list_all`, once."""

    async def ping(self) -> None:
        """Check that the server answers."""

    async def notify(self, method: str) -> None:
        """Send a notification."""

    async def set_log_level(self, level: Any) -> None:
        """Ask for log messages of this level and above."""

    def relay(self, method: str, params: dict[str, Any], caller: Relay) -> Awaitable[Raw]:
        """Make a request for the caller, and return its result as JSON."""

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        """Call `watcher` on each change, until the returned function is called."""

    async def subscribe(self, uri: str) -> None:
        """Have watchers hear of a resource."""

    async def unsubscribe(self, uri: str) -> None:
        """Undo `subscribe`."""

    async def close(self) -> None:
        """End the connection."""
