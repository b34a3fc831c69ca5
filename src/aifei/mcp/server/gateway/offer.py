"""What an upstream lists, under its own names and before any rule of the gateway's."""

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ....functions import to_json
from ...protocol import apps, messages, types
from ...protocol.templates import UriTemplate, Values
from ..catalog.entry import Entry, key_of
from ..catalog.table import Table
from ..lock.changes import Definitions
from ..lock.file import by_name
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


@cache
def _known_fields(listing: types.Listing) -> tuple[Collection[str], Collection[str], Callable[[Raw], object]]:
    """Return the fields of an item and of its annotations, and a decoder that refuses a page with any other."""

    def only(names: Collection[str], **inner: Any) -> Any:
        return msgspec.defstruct("Known", [(it, inner.get(it, Raw), None) for it in names], forbid_unknown_fields=True)

    # `execution` offers the tasks of 2025-11-25. A client must not use it with a gateway, which does not declare them.
    known = {*listing.item.__struct_encode_fields__, "execution"}
    hints = (types.ToolAnnotations if listing is types.TOOLS else types.Annotations).__struct_encode_fields__
    return known, hints, msgspec.json.Decoder(list[only(known, annotations=only(hints) | None)]).decode  # type: ignore[misc]


def unknown_fields_in(listing: types.Listing, pages: list[Raw]) -> dict[str, Any]:
    """Return the fields of each item that our types lack, with unknown hints under "annotations"."""
    known, hints, refuse_unknown = _known_fields(listing)
    named_by = {types.RESOURCES: "uri", types.TEMPLATES: "uriTemplate"}.get(listing, "name")
    found: dict[str, Any] = {}
    for page in pages:
        with contextlib.suppress(*messages.UNREADABLE):
            refuse_unknown(page)
            continue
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

    def __init__(self, listed: Table, after: Table | None) -> None:
        super().__init__(after=after)
        self.key = ""
        self.by_own_name: dict[str, Entry] = {}
        self.made_from: Any = None  # It is made again when this has changed.
        self._listed = listed

    def match(self, uri: str) -> tuple[Entry, Values] | None:
        """Return the entry that the upstream would choose for a URI, unless that one is not served."""
        found = self._listed.match(uris.unqualify(uri, self.key))
        entry = found and self.by_own_name.get(found[0].name)
        return (entry, {}) if entry else None


class Lists(Struct, frozen=True, rename="camel"):
    """All that an upstream has said about itself. A listing's items are under that listing's key."""

    tools: list[types.Tool] = []
    resources: list[types.Resource] = []
    resource_templates: list[types.ResourceTemplate] = []
    prompts: list[types.Prompt] = []
    skills: list[Any] = []
    unknown_fields: dict[str, dict[str, Any]] = {}  # By the key of a listing, and then by the name of an item.
    info: types.Implementation | None = None
    instructions: str | None = None
    extensions: dict[str, Any] = {}
    experimental: dict[str, Any] = {}
    readable: bool = False  # It takes `resources/read`, perhaps also for what it does not list.
    stateless: bool = False

    def items(self, listing: types.Listing) -> list[Any]:
        """Return the items of a listing."""
        items: list[Any] = getattr(self, FIELDS[listing.key])
        return items


FIELDS = dict(zip(Lists.__struct_encode_fields__, Lists.__struct_fields__, strict=True))
"""The field of `Lists` for the key of each listing."""


def definitions_in(lists: Lists) -> Definitions:
    """Return the tools, prompts and instructions of an upstream, with the fields that our types lack."""
    tools, prompts = by_name(lists.tools), by_name(lists.prompts)
    for listing, definitions in ((types.TOOLS, tools), (types.PROMPTS, prompts)):
        for name, unknown in lists.unknown_fields.get(listing.key, {}).items():
            if name in definitions:
                hints = unknown.get("annotations", {}) | definitions[name].get("annotations", {})
                definitions[name] |= unknown | ({"annotations": hints} if hints else {})
    return Definitions(lists.instructions, prompts, tools)


class Offer:
    """An upstream's `Lists`, with the tables that are made of them. A change of the lists gives a new offer.

    Without `lists`, the upstream has not answered yet. `after` is the offer that this one replaces, whose ranks its
    entries keep. `real` has the entries by kind and name, if the upstream is in this process. `live` is what the
    upstream has said. Under a lock, `lists` is what may be served of that.
    """

    def __init__(
        self, lists: Lists | None = None, after: "Offer | None" = None, real: Mapping[tuple[str, str], Entry] = {}
    ) -> None:
        self.known, self.lists, self.real = lists is not None, lists or Lists(), real
        self.live = self.lists
        self.resources = Table(map(_Listed, [*self.lists.resources, *self.lists.resource_templates]))
        self.served: dict[str, ServedTable] = {
            kind: ServedTable(self.resources, after.served[kind] if after else None) for kind in types.KINDS
        }

    def serve(self, lists: Lists) -> None:
        """Serve these lists in place of the live ones. They have the same resources."""
        self.lists = lists
        vars(self).pop("has_ui", None)
        for table in self.served.values():
            table.made_from = None

    @cached_property
    def has_ui(self) -> bool:
        """Whether any of its tools has a page."""
        return any(apps.mentions_ui(tool.meta) for tool in self.lists.tools)

    @cached_property
    def keeps_results(self) -> bool:
        """Whether it may send an outline in place of a large result."""
        return any(tool.name == "read_result" for tool in self.live.tools)

    @property
    def kinds(self) -> set[str]:
        """The kinds of which it lists anything."""
        return {listing.capability for listing in types.LISTINGS if self.lists.items(listing)}

    def differences_from(self, other: "Offer") -> set[str]:
        """Return the kinds in which another offer lists something else."""
        if other is self:
            return set()
        ours, theirs = self.lists, other.lists
        return {
            listing.capability
            for listing in types.LISTINGS
            if ours.items(listing) != theirs.items(listing)
            or ours.unknown_fields.get(listing.key, {}) != theirs.unknown_fields.get(listing.key, {})
        }


class Offers:
    """The offers of one upstream. Users who are listed the same get one, and so share its tables and search index."""

    def __init__(self) -> None:
        self._by_content: weakref.WeakValueDictionary[bytes, Offer] = weakref.WeakValueDictionary()
        self.restrict: Callable[[Offer], Lists] | None = None  # A lock sets it. It gives what an offer may serve.

    def restrict_again(self) -> None:
        """Ask `restrict` about each offer that is in use."""
        if self.restrict:
            for offer in list(self._by_content.values()):
                offer.serve(self.restrict(offer))

    def of(self, lists: Lists, after: Offer) -> Offer:
        """Return the offer that has these lists."""
        digest = hashlib.sha256(to_json(lists)).digest()
        if (offer := self._by_content.get(digest)) is None:
            offer = Offer(lists, after)
            if self.restrict:
                offer.serve(self.restrict(offer))
            self._by_content[digest] = offer
        return offer
