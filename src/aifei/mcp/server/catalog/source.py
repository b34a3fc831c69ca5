"""The contract between the catalog and anything that supplies it with entries."""

from collections.abc import Callable, Mapping
from typing import Any

from ...protocol.types import KINDS, Listing
from ..core.exchange import Exchange
from .entry import Entry
from .table import Table


class Source:
    """A supply of tools, resources and prompts. A source changes only its own tables.

    As it stands, this is a source whose entries are all known, such as a server's own functions. A source that has to
    fetch its entries, or that differs from caller to caller, overrides more of it.
    """

    upstream: str | None = None  # Set if it stands for another server or an API. It may be "".
    available = True  # While this is False its entries are not listed, but their names stay its own.
    per_caller = False  # Whether `table_for` has to be asked. A listing also asks it while `available` is False.

    def __init__(self) -> None:
        self.tables = {kind: Table() for kind in KINDS}
        # The catalog sets these. A source calls them when a list has changed, and to notify this server's clients.
        self.changed: Callable[[str], None] = lambda kind: None
        self.notify: Callable[[str, dict[str, Any]], None] = lambda method, params: None

    def table(self, kind: str) -> Table:
        """Return the entries of a kind. Their names belong to this source, whoever is asking."""
        return self.tables[kind]

    def forget_tables(self) -> None:
        """Drop whatever `table` has computed, because a list of the server has changed."""

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Return the entries of a kind that this request's caller may list, or among which it looks for `name`.

        Raising `ToolError` fails the whole request.
        """
        return self.table(kind)

    def is_common(self, kind: str, exchange: Exchange) -> bool:
        """Tell whether a `per_caller` source can say at once that this caller may use whatever is in `table`."""
        return False

    def put(self, entry: Entry) -> None:
        """Add an entry, in place of any that has its name."""
        self.tables[entry.listing.capability].put(entry)
        self.changed(entry.listing.capability)

    def remove(self, kind: str, name: str) -> None:
        """Remove an entry. Raises KeyError if there is none of that name."""
        self.table(kind).remove(name)
        self.changed(kind)

    def wake(self) -> None:
        """Start to fetch the entries, or fetch them again if they are old. This must not wait."""

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether its first fetch is not over, and may yet bring this name (with None, any name)."""
        return False

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait until that is no longer `pending`. `wake` has been called."""

    def claims(self, uri: str) -> bool:
        """Tell whether a URI names this very source, so that no other is asked for it."""
        return False

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Return an entry for a name that no source lists, such as the URI of a link in a tool's result."""
        return None

    def list_hints(self, listing: Listing) -> Mapping[str, Any] | None:
        """Return the cache hints of its part of a listing, if it has any of its own."""
        return None

    async def close(self) -> None:
        """Release everything. `wake` starts the source again."""
