"""One tool, resource, template or prompt, whatever its source."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Raw, Struct

from ....functions import to_json
from ...protocol import headers, messages, types
from ...protocol.shaping import shape
from ...protocol.templates import UriTemplate
from ..context import Context
from ..core.exchange import Exchange, Result
from ..core.methods import Handler
from ..source_options import as_words as as_words

OnUpdate = Callable[[dict[str, Any] | None], None]
"""Gets the parameters of each update of a resource, or None once the subscription has been lost."""

Policy = Callable[["Entry", Handler], Handler]
"""Wraps the run of one entry. A policy with nothing to do for that entry returns the handler as it is."""

UNLISTED = "an unlisted resource"  # The name of an entry that only tries a URI. Metrics go by name, so it is fixed.


class NotStarted(Exception):
    """An entry raises this, with a reason for the client, if it is too busy to start. The call may be sent again."""


class SourceSettings(Struct):
    """The `CallOptions` that all entries of a source share. `key` tells it from other sources, on every worker."""

    key: str = ""
    settings: Mapping[str, Any] = {}


class Entry:
    """Something that a client can list and run. A source makes entries by subclassing this.

    A `visible` function may read `name`, `kind`, `tags`, `scopes`, `upstream` and `description`.
    """

    listing: types.Listing
    description: Any  # The wire type that a listing shows.
    name: str  # Its name as clients see it. For a resource this is the URI or the template.
    template: UriTemplate | None = None
    upstream: str | None = None  # The name of the server or API that runs it, if that is not this one.
    built_in = False  # It is only a way to other entries, as the tools of search are, so `visible` is not asked.
    delegates = False  # Its work is to call other entries of this server, as an agent's is.
    may_use_threads = False
    takes_context = True
    sends_body = False  # It is an API's operation, so an override may give it a `body`.
    replay = False
    task: bool | str = False
    scopes: frozenset[str] = frozenset()
    tags: frozenset[str] = frozenset()
    settings: Mapping[str, Any] = MappingProxyType({})  # Its own `ToolSettings`.
    source = SourceSettings()
    unknown_fields: Mapping[str, Any] = MappingProxyType({})  # What an upstream lists that our types lack.
    handler: Handler | None = None  # This entry inside its server's policies, once it has been called.
    policies: object = None  # The list of policies that `handler` was made with.
    error: Exception | None = None  # It is set if this only stands for an entry that cannot be used, and says why.
    fixed_names: frozenset[str] = frozenset()  # The arguments that an override sets.
    is_overridable = True  # Whether the server's `overrides` are still to be applied to it.
    overridden: "tuple[object, Entry | None] | None" = None  # Those overrides, and what they have made of it.
    before_overrides: "Entry | None" = None  # What they have made it from.

    @property
    def kind(self) -> str:
        """One of "tool", "resource" and "prompt"."""
        return self.listing.capability.removesuffix("s")

    @property
    def own_name(self) -> str:
        """Its name without the prefix of its source."""
        return self.name

    @property
    def source_key(self) -> str:
        """What tells its source from the others, also after a reload."""
        return self.source.key

    @property
    def is_personal(self) -> bool:
        """Whether it comes from one user's own lists, so that its name may be that user's secret."""
        return False

    @property
    def may_ask(self) -> bool:
        """Whether it may put a question to the client while it runs."""
        return self.takes_context

    @property
    def hints(self) -> types.ToolAnnotations | None:
        """What a tool's listing claims about it."""
        return self.description.annotations if self.listing is types.TOOLS else None

    @property
    def is_read_only(self) -> bool:
        """Whether it is a tool whose listing says that it changes nothing."""
        return bool((hints := self.hints) and hints.read_only_hint is True)

    def final_arguments(self, exchange: Exchange) -> Raw:
        """Return a call's arguments as the tool gets them. Raises `ToolError` if an override refuses them."""
        arguments: Raw = exchange.params.arguments
        return arguments

    def is_for(self, audience: Literal["model", "app"]) -> bool:
        """Tell whether a tool's listing lets a model, or an app's page, call it."""
        meta = self.description.meta or {}
        given = meta["ui"].get("visibility") if isinstance(meta.get("ui"), dict) else None
        if audience == "model" and meta.get("hide"):  # A talent's client calls these.
            return False
        return not isinstance(given, list) or audience in given

    def listed(self, version: str) -> Any:
        """Return what a listing shows to a client of this revision."""
        item = shape(self.description, version)
        if not self.unknown_fields:
            return item
        known = messages.plain(item)
        if "annotations" in known and "annotations" in self.unknown_fields:
            known["annotations"] = self.unknown_fields["annotations"] | known["annotations"]
        return {name: value for name, value in self.unknown_fields.items() if name != "annotations"} | known

    @cached_property
    def _encoded(self) -> dict[str, Raw]:
        return {}

    def encoded(self, version: str) -> Raw:
        """Return `listed` as JSON. It is kept, so that a change to one entry does not encode the others again."""
        if version not in self._encoded:
            self._encoded[version] = Raw(to_json(self.listed(version)))
        return self._encoded[version]

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        """Serve a call, a read or a prompt. `ctx` is None unless `takes_context` is set."""
        raise NotImplementedError

    async def complete(self, exchange: Exchange, ctx: Context) -> types.Completion:
        """Suggest values for an argument."""
        return types.Completion([])

    async def subscribe(self, uri: str, exchange: Exchange, on_update: OnUpdate) -> Callable[[], None]:
        """Have `on_update` called for the updates that this server does not announce itself. Return what ends that.

        Raises `RpcError` for a refusal, and `ToolError` if it is worth trying again.
        """
        return lambda: None

    @cached_property
    def describable(self) -> bool:
        """Whether it can be listed. Descriptions are made late, and one that fails must not spoil the listing."""
        try:
            to_json(self.description)
            return self.mirrors is not None
        except Exception:
            logging.getLogger("aifei.mcp").exception("%r cannot be described, and is left out", self.name)
            return False

    @cached_property
    def mirrors(self) -> headers.Mirrors:
        """The arguments of a tool that stateless HTTP repeats in headers."""
        return headers.find_mirrors(self.description.input_schema) if self.listing is types.TOOLS else {}


def key_of(description: Any) -> str:
    """Return the name, URI or template by which a client asks for a listed thing."""
    return str(getattr(description, "uri", None) or getattr(description, "uri_template", None) or description.name)
