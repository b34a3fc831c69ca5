"""What an upstream lists, under its own names and before any rule of the gateway's."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from ...protocol import apps, messages, types
from ...protocol.templates import UriTemplate, Values
from ..catalog.entry import Entry, key_of
from ..catalog.table import Table
from . import uris


class _Listed(Entry):
    """A resource or a template that is only matched, and never run."""

    def __init__(self, description: Any) -> None:
        self.name = key_of(description)
        if isinstance(description, types.ResourceTemplate):
            try:
                self.template = UriTemplate(self.name)
            except ValueError:  # The upstream does the matching. We only need to know whose URI it is.
                self.template = UriTemplate(self.name.partition("{")[0].replace("}", "") + "{+rest}")


def _unknown_fields(listing: types.Listing, pages: list[Raw]) -> dict[str, Any]:
    """Return the fields of each item that our types lack, with unknown hints under "annotations"."""
    # `execution` offers the tasks of 2025-11-25. A client must not use it with a gateway, which does not declare them.
    known = {*listing.item.__struct_encode_fields__, "execution"}
    hints = (types.ToolAnnotations if listing is types.TOOLS else types.Annotations).__struct_encode_fields__
    named_by = {types.RESOURCES: "uri", types.TEMPLATES: "uriTemplate"}.get(listing, "name")
    found: dict[str, Any] = {}
    for page in pages:
        for item in msgspec.json.decode(page, type=list[Raw] | None) or ():
            with contextlib.suppress(*messages.UNREADABLE, KeyError):  # The client has named what is broken.
                members = messages.members(item)
                fields = {name: msgspec.json.decode(members[name]) for name in members if name not in known}
                given = msgspec.json.decode(members.get("annotations", b"{}")) if "annotations" in known else None
                if isinstance(given, dict) and (more := {name: given[name] for name in given if name not in hints}):
                    fields["annotations"] = more
                if fields := {name: value for name, value in fields.items() if value is not None}:
                    found.setdefault(msgspec.json.decode(members[named_by], type=str), fields)
    return found


class ServedTable(Table):
    """An offer's entries of one kind as the gateway serves them. A resource matches with or without its key."""

    def __init__(self, listed: Table) -> None:
        super().__init__()
        self.key = ""
        self.by_own_name: dict[str, Entry] = {}
        self.made_from: Any = None  # It is made again when this has changed.
        self._listed = listed

    def match(self, uri: str) -> tuple[Entry, Values] | None:
        """Return the entry that the upstream would choose for a URI, unless that one is not served."""
        found = self._listed.match(uris.unqualify(uri, self.key))
        entry = found and self.by_own_name.get(found[0].name)
        return (entry, {}) if entry else None


class Offer:
    """The lists that an upstream gave to one connection. `route` is how a call gets back to that connection."""

    def __init__(self, route: Any = None) -> None:
        self.route = route
        self.items: dict[types.Listing, list[Any]] = {listing: [] for listing in types.LISTINGS}
        self.hints: dict[types.Listing, dict[str, Any]] = {}
        self.unknown_fields: dict[types.Listing, dict[str, Any]] = {}  # For each item, by its name.
        self.skills: list[Any] = []
        self.traits: dict[tuple[str, str], Entry] = {}  # The real entries, if the upstream is in this process.
        self.known = False  # The upstream has answered at least once.
        self.readable = False  # It takes `resources/read`, perhaps also for what it does not list.
        self.has_ui = False
        self.info: types.Implementation | None = None
        self.instructions: str | None = None
        self.extensions: Mapping[str, Any] = {}
        self.experimental: Mapping[str, Any] = {}
        self.resources = Table()
        self.served = {kind: ServedTable(self.resources) for kind in types.KINDS}
        self.changes = dict.fromkeys(types.KINDS, 0)
        self._compared: tuple[int, int, bool] = (-1, -1, False)

    @property
    def generation(self) -> int:
        """A number that rises with each change of the lists."""
        return sum(self.changes.values())

    def lists_the_same(self, common: "Offer") -> bool:
        """Tell whether the common offer has the same lists. They are compared again only after a change."""
        if self._compared[:2] != (generations := (self.generation, common.generation)):
            same = self.items == common.items and self.unknown_fields == common.unknown_fields
            self._compared = (*generations, same)
        return self._compared[2] and self.skills == common.skills

    def update(
        self, items: Mapping[types.Listing, list[Any]], pages: Mapping[types.Listing, list[Raw]] = {}
    ) -> set[str]:
        """Take new lists, and return the kinds in which they differ from the old ones. `pages` are as they came."""
        kinds = {listing.capability for listing, listed in items.items() if listed != self.items[listing]}
        for listing, given in pages.items():
            if (unknown := _unknown_fields(listing, given)) != self.unknown_fields.get(listing, {}):
                self.unknown_fields[listing] = unknown
                kinds.add(listing.capability)
        self.items.update(items)
        self.known = True
        for kind in kinds:
            self.changes[kind] += 1
        if "resources" in kinds:
            self.resources.replace(map(_Listed, self.items[types.RESOURCES] + self.items[types.TEMPLATES]))
        if "tools" in kinds:
            self.has_ui = any(apps.mentions_ui(tool.meta) for tool in self.items[types.TOOLS])
        return kinds
