"""A server's own `overrides`, which hold for the tools of every source, on top of each source's own."""

import logging
from collections.abc import Mapping

from ...protocol import types
from ..source_options import Override
from .entry import Entry
from .overridden import Overridden, missing_from
from .overrides import Served, guarding_keys
from .selectors import UNCHANGED, OverrideMap, merged
from .table import Table

_log = logging.getLogger("aifei.mcp")


class ServerOverrides:
    """Gives each tool and each table its form under these overrides, and keeps that form on the original.

    Raises as `OverrideMap` does, and ValueError for a `name` or a `body`.
    """

    def __init__(self, overrides: Mapping[str, Override]) -> None:
        self._map = OverrideMap("overrides", overrides)
        self.guarding = guarding_keys(overrides)
        for key, override in overrides.items():
            for option in override.options.keys() & {"name", "body"}:
                raise ValueError(f"overrides[{key!r}] cannot have a `{option}`. Give it in the source's own `tools`.")

    def tool(self, entry: Entry) -> Entry | None:
        """Return an entry as clients get it, or None if it lacks an argument that an override guards."""
        if entry.listing is not types.TOOLS or entry.built_in or not entry.is_overridable:
            return entry
        if entry.overridden is None or entry.overridden[0] is not self:
            entry.overridden = self, self._changed(entry)
        return entry.overridden[1]

    def _changed(self, tool: Entry) -> Entry | None:
        if (override := self._map.for_tool(tool, tool.name, tool.upstream)) is UNCHANGED:
            return tool
        if missing := missing_from(tool.inner if isinstance(tool, Served) else tool, override):
            _log.warning("%r has no argument %r, which `overrides` names, so it is left out", tool.name, missing[0])
            return None
        if isinstance(tool, Served):
            changed: Entry = Served(tool.inner, tool.rules, merged(tool.override, override))
        else:
            changed = Overridden(tool, override)
        changed.before_overrides, changed.is_overridable = tool, False
        return changed

    def table(self, table: Table) -> Table:
        """Return a table of tools as clients get it."""
        if table.overridden is None or table.overridden[0] is not self:
            table.overridden = self, Table(filter(None, map(self.tool, table.entries.values())), after=table)
        return table.overridden[1]
