"""An API's operations under a lock."""

import copy
from collections.abc import Callable

import msgspec

from ....functions import to_json
from ....redaction import Secrets
from ...protocol import types
from ...protocol.errors import ToolError
from ..catalog.entry import Entry
from ..catalog.overrides import SourceRules
from ..context import Context
from ..core.exchange import Exchange, Result
from ..lock.changes import Definition, Definitions, compare
from ..lock.file import as_listed, by_name
from ..lock.holding import HeldBack, held_back, held_back_error, judge, log_changes
from ..lock.secrets import without_secrets
from .tool import OperationTool


def definitions_of(tools: list[OperationTool]) -> Definitions:
    """Return the definitions that an API's document gives. They have the tags too, since rules go by those."""
    definitions = by_name(tool.description for tool in tools)
    for tool in tools:
        definitions[tool.name] |= {"tags": sorted(tool.tags)} if tool.tags else {}
    return Definitions(tools=definitions)


def blank_secrets_in(tools: list[OperationTool]) -> None:
    """Blank the credentials that all users share in the tools' descriptions, since a document may repeat one."""
    if secrets := Secrets(tools[0].signer.common_secrets if tools else ()):
        for tool in tools:
            if secrets.in_json(data := to_json(tool.description)) != data:
                blanked = without_secrets(msgspec.json.decode(data), secrets)
                tool.description = msgspec.convert(blanked | {"name": tool.name}, types.Tool)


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


def refusal_of(name: str, locked: Definitions, held: list[HeldBack], rules: SourceRules) -> Entry | None:
    """Return an entry that says that a tool is held back, if it is, and has this name under the lock and the rules."""
    error = held_back_error(name)
    known = Definitions(tools={it.tool: locked.tools[it.tool] for it in held if it.tool in locked.tools})
    for served in rules.apply(unread_tools(known, lambda _: error)):
        if served.name == name:
            refusal = _Unread(served.description, served.tags, lambda _: error)
            refusal.upstream, refusal.scopes, refusal.error = rules.name, served.scopes, error
            refusal.is_overridable = False
            return refusal
    return None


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
