"""An API's operations under a lock."""

import copy
from collections.abc import Callable

from ....redaction import Secrets
from ...protocol import types
from ...protocol.errors import ToolError
from ..catalog.entry import Entry
from ..context import Context
from ..core.exchange import Exchange, Result
from ..lock.changes import Definition, Definitions, compare
from ..lock.file import as_listed, by_name
from ..lock.holding import HeldBack, held_back, judge, log_changes
from ..lock.secrets import without_secrets
from .tool import OperationTool


def definitions_of(tools: list[OperationTool]) -> Definitions:
    """Return the definitions that an API's document gives. They have the tags too, since rules go by those."""
    definitions = by_name(tool.description for tool in tools)
    for tool in tools:
        definitions[tool.name] |= {"tags": sorted(tool.tags)} if tool.tags else {}
    secrets = Secrets(tools[0].signer.common_secrets if tools else ())
    return Definitions(tools=without_secrets(definitions, secrets) if secrets else definitions)


def _tags_in(definition: Definition) -> frozenset[str]:
    tags = definition.get("tags")
    return frozenset(map(str, tags)) if isinstance(tags, list) else frozenset()


class _Unread(Entry):
    """Stands for an operation while only the lock says that there is one."""

    listing, takes_context, sends_body = types.TOOLS, False, True

    def __init__(self, description: types.Tool, tags: frozenset[str], error: Callable[[Exchange], ToolError]) -> None:
        self.name, self.description, self.tags, self._error = description.name, description, tags, error

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        """Raise why the document has not been read."""
        raise self._error(exchange)


def unread_tools(locked: Definitions, error: Callable[[Exchange], ToolError]) -> list[Entry]:
    """Return an entry for each locked operation, which can be listed, and whose call raises `error`."""
    return [_Unread(tool, _tags_in(locked.tools[tool.name]), error) for tool in as_listed(locked.tools, types.Tool)]


def hold(upstream: str, tools: list[OperationTool], locked: Definitions) -> tuple[list[OperationTool], list[HeldBack]]:
    """Return the tools that fit the lock, each with its locked definition, and those that are held back."""
    verdict = judge(locked, definitions_of(tools))
    log_changes(upstream, verdict.changes, locked=True)
    descriptions = {tool.name: tool for tool in as_listed(verdict.served.tools, types.Tool)}
    served = [copy.copy(tool) for tool in tools if tool.name in descriptions]
    for tool in served:
        tool.description, tool.tags = descriptions[tool.name], _tags_in(locked.tools[tool.name])
    return served, held_back(upstream, [verdict])


def log_new_document(upstream: str, old: list[OperationTool], new: list[OperationTool]) -> None:
    """Log how the tools of an API that has no lock have changed."""
    log_changes(upstream, compare(definitions_of(old), definitions_of(new)), locked=False)
