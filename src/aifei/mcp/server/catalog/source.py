"""The contract between the catalog and anything that supplies it with entries."""

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import TTLCache

from ...protocol.types import KINDS, Listing
from ..core.exchange import Exchange, Origin
from ..core.lifecycle import Loop
from .entry import Entry
from .health import Health
from .table import Table

if TYPE_CHECKING:
    from ..lock.file import Locked
    from ..lock.holding import HeldBack

_log = logging.getLogger("aifei.mcp")
_QUIET = 600  # Seconds for which one reason to leave a source out of a user's listing is not logged again.


class Guards(NamedTuple):
    """The `keys` of the server's `overrides` that guard a tool.

    Those that are `meant` may be for this source. `on_fit` is told of each key that fits one of its tools.
    """

    keys: tuple[str, ...] = ()
    meant: frozenset[str] = frozenset()
    on_fit: Callable[[str], None] = lambda key: None


NO_GUARDS = Guards()


class Source:
    """A supply of tools, resources and prompts. A source changes only its own tables.

    As it stands, this is a source whose entries are all known, such as a server's own functions. A source that has to
    fetch its entries, or that differs from caller to caller, overrides more of it.
    """

    upstream: str | None = None  # Set if it stands for another server or an API. It may be "".
    exposed = True  # If not, only a caller in this process that asks for this very source gets it.
    per_caller = False  # Whether `is_common` has to be asked.

    def __init__(self) -> None:
        self.tables = {kind: Table() for kind in KINDS}
        self.health = Health()
        self.watchers: list[Callable[[Source, str], None]] = []
        self._left_out: TTLCache[tuple[str | None, str], None] = TTLCache(1024, _QUIET)

    @property
    def available(self) -> bool:
        """While this is False its entries are not listed, but their names stay its own."""
        return True

    @property
    def failure(self) -> Exception | None:
        """Why its entries could not be fetched at the latest attempt."""
        return None

    def changed(self, kind: str) -> None:
        """Tell the watchers that a list has changed."""
        for watcher in list(self.watchers):
            watcher(self, kind)

    def table(self, kind: str) -> Table:
        """Return the entries of a kind. Their names belong to this source, whoever is asking."""
        return self.tables[kind]

    def could_name(self, kind: str, name: str | None) -> bool:
        """Tell whether an entry of this source could have this name."""
        return True

    def shown_name(self, own_name: str) -> str:
        """Return the name under which the server lists what this source calls a tool or a prompt."""
        return own_name

    def is_common(self, kind: str, exchange: Exchange, name: str | None = None) -> bool:
        """Tell whether a `per_caller` source knows at once that `table` has what `table_for` would give."""
        return False

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return the entries of a kind that this request's caller may list, or among which it looks for `name`.

        A listing also asks this while the source is not `available`. Raising `ToolError` fails the whole request.
        """
        return self.table(kind)

    def leave_out(self, exchange: Exchange, reason: str) -> None:
        """Log that a caller's listing lacks this source, and keep that listing from being cached."""
        exchange.record.incomplete = True
        if (key := (exchange.owner, reason)) not in self._left_out:
            self._left_out[key] = None
            whose = f"the user {exchange.owner!r}" if exchange.user else "a caller with no user"
            _log.warning("%r is left out of the lists of %s: %s", self.upstream or "An upstream", whose, reason)

    def put(self, entry: Entry) -> None:
        """Add an entry, in place of any that has its name."""
        self.tables[entry.listing.capability].put(entry)
        self.changed(entry.listing.capability)

    def remove(self, kind: str, name: str) -> None:
        """Remove an entry. Raises KeyError if there is none of that name."""
        self.table(kind).remove(name)
        self.changed(kind)

    def start(self) -> None:
        """Begin what should not wait for the first request, because the server is starting. This must not wait."""

    def wake(self) -> None:
        """Start to fetch the entries, or fetch them again if they are old. This must not wait."""

    async def refresh(self, user: str | None, max_age: float) -> None:
        """Fetch a user's entries again if they are older than so many seconds, and wait for that."""

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether its first fetch is not over, and may yet bring this name (with None, any name)."""
        return False

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait until that is no longer `pending`. `wake` has been called."""

    def login_flows(self, prefix: str) -> list[Any]:
        """Return the OAuth endpoints that its own description names, if it has this prefix."""
        return []

    def claims(self, uri: str) -> bool:
        """Tell whether a URI names this very source, so that no other is asked for it."""
        return False

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Return an entry for a name that no source lists, such as the URI of a link in a tool's result."""
        return None

    async def still_allows(self, origin: Origin, exchange: Exchange) -> bool:
        """Tell whether a stored result's tool is inside this source, and the caller may still use it."""
        return False

    def list_hints(self, listing: Listing) -> Mapping[str, Any] | None:
        """Return the cache hints of its part of a listing, if it has any of its own."""
        return None

    def use_lock(self, locked: "Locked | None") -> None:
        """Serve only what fits these definitions, or for None all. A source of the program's own code has no lock."""

    def use_guards(self, guards: Guards) -> None:
        """Leave out each tool that may have escaped one of these by a new name. The program's own code needs none."""

    def held_back(self) -> "list[HeldBack]":
        """Return what its lock keeps from being served."""
        return []

    def leave(self, loop: Loop) -> None:
        """Forget what belongs to a loop that the server no longer serves on."""

    async def close(self) -> None:
        """Release everything. `wake` starts the source again."""
