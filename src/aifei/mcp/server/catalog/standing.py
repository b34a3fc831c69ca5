"""How a user stands now with an entry whose call began earlier, perhaps under other rules."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..core.exchange import Exchange, Origin, replace
from ..core.identity import User
from ..core.rights import Standing
from .catalog import Catalog
from .entry import UNLISTED, Entry

if TYPE_CHECKING:
    from .overrides import Served, SourceRules


def standing_with(catalog: Catalog, entry: Entry, exchange: Exchange, user: User | None) -> Standing:
    """Judge an entry by the rules that are served now. This asks no upstream, so it never waits."""
    judged, standing = as_served_now(catalog, entry, exchange)
    if judged is None:
        return Standing.REFUSED
    is_visible = judged.name == UNLISTED or catalog.is_visible(judged, user)
    if not (is_visible and judged.scopes.issubset(user.scopes if user else ())):
        return Standing.REFUSED
    return standing


def as_served_now(catalog: Catalog, entry: Entry, exchange: Exchange) -> tuple[Entry | None, Standing]:
    """Return an entry under the present rules, or None if they refuse it, and its standing with one who may use it."""
    from .overrides import Served

    entry = entry.before_overrides or entry
    present = _under_present_rules(catalog, entry, exchange) if isinstance(entry, Served) else _own(catalog, entry)
    if isinstance(present, Entry):
        return catalog.overridden(present), Standing.ALLOWED
    return None if present is Standing.REFUSED else catalog.overridden(entry), present


async def lost_tool(catalog: Catalog, tools: Iterable[Origin], exchange: Exchange) -> str | None:
    """Return one of the tools that a stored result is from, if the caller may no longer use it."""
    for origin in tools:
        tool, key, source, mounts = origin
        if mounts:
            if not any([await it.still_allows(origin, exchange) for it in catalog.all_sources]):
                return tool
            continue
        part, asking = catalog.part_for(source), replace(exchange, source=source)
        found = await part.find("tools", tool, asking)
        entries = [found[0]] if found else await part.unlisted("tools", tool, asking)
        if not any(it.source.key == key and part.shows(it, exchange.user) for it in entries):
            return tool
    return None


def _own(catalog: Catalog, entry: Entry) -> Entry | Standing:
    tables = (source.table(entry.listing.capability) for source in catalog.all_sources if source.upstream is None)
    # A function may remove itself and then ask, but an agent that is no longer exposed calls nothing more.
    removed = Standing.GONE if entry.delegates else entry
    return next((table.entries[entry.name] for table in tables if entry.name in table.entries), removed)


def _under_present_rules(catalog: Catalog, entry: "Served", exchange: Exchange) -> Entry | Standing:
    for source in catalog.all_sources:
        rules: SourceRules | None = getattr(source, "rules", None)
        if rules and rules.shared.key == entry.source.key:
            if not source.exposed and exchange.source is None:
                return Standing.REFUSED
            if rules.shared is entry.source or entry.name == UNLISTED:
                return entry if rules.shared is entry.source else rules.unlisted(entry.inner)
            return next(iter(rules.apply([entry.inner])), Standing.REFUSED)
    return Standing.GONE
