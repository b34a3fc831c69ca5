"""Finding the list of servers in a host's file, and reading it."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aifei.app.binding import Map
from aifei.app.hosts.dialects import OPENCODE, dialect_by_path, dialect_of
from aifei.app.hosts.keys import is_comment
from aifei.app.hosts.nodes import find, is_null, is_server, members, setting
from aifei.app.hosts.opencode import servers_of
from aifei.app.hosts.servers import read_server
from aifei.app.hosts.switches import Switches
from aifei.app.hosts.variables import Variables
from aifei.documents import ConfigError, Pairs, Text, read

_log = logging.getLogger("aifei.app")

_PLACES = (
    *("mcpServers", "servers", "mcp.servers", "context_servers"),
    *("settings.mcp.servers", "customizations.vscode.mcp.servers", "customizations.vscode.settings.mcp.servers"),
)


def _find_list(document: Pairs) -> tuple[str, Any] | None:
    """Return the key that a document's servers are under, and its value. The key is empty for a plugin's bare list."""
    for place in _PLACES:  # A server may itself be named `servers` or `mcp`.
        if (found := find(document, place)) is not None and (place == "mcpServers" or not is_server(found)):
            return place, found
    mcp = find(document, "mcp")
    if any(isinstance(server, Pairs) for _, server in members(mcp)) and not is_server(mcp):
        return "mcp", mcp
    maps = [value for key, value in document if isinstance(value, Pairs) or not is_comment(key)]
    is_bare = all(isinstance(each, Pairs) for each in maps) and any(map(is_server, maps))
    return ("", document) if is_bare else None


def read_servers(document: Pairs, file: Path, path: str, environ: Mapping[str, str]) -> Map | None:
    """Return the servers of another host's JSON or TOML file, or None if it does not look like such a file.

    `path` is where errors say that the servers are. Raises `ConfigError` only if the list as a whole is wrong.
    """
    found = _find_list(document)
    project = next((value for folder, value in members(setting(document, "projects")) if folder == os.getcwd()), None)
    local = members(setting(project, "mcpServers"))  # Claude Code keeps each project's own servers and switches here.
    if found and local:
        names = ", ".join(repr(str(name)) for name, _ in local)
        _log.warning("%s: only the servers for all projects are read, and not this project's: %s", file, names)
    elif local:
        found = "mcpServers", local
    if not found or (not found[0] and file.suffix.lower() == ".toml"):
        if not dialect_by_path(file):
            return None
        _log.warning("%s: lists no servers", file)
        return Map()
    place, listed = found
    dialect = dialect_of(file, document, place)
    if dialect is OPENCODE and place in ("mcp", "mcp.servers"):
        listed = servers_of(document) or listed
    variables, servers = Variables(dialect, file, document, place, environ), Map()
    switches = Switches(document, project, dialect)
    timeout = next(
        (found for key in dialect.default_timeouts if isinstance(found := setting(document, key), Text)), None
    )
    for name, node in _listed(listed, file, place):
        if is_comment(name) and not isinstance(node, Pairs):
            continue
        if is_null(node):
            servers[name] = None
            continue
        server = read_server(node, name, f"{path}.{name}", dialect, variables, timeout)
        if name in servers:
            server.problem = f"{name.origin}: {path}.{name}: given twice"
        switches.apply(server, name)
        servers[str(name)] = server
    return servers


def _listed(listed: Any, file: Path, place: str) -> list[tuple[Text, Any]]:
    """Return a list's entries. A plugin's manifest may name other files in their place."""
    if isinstance(listed, Pairs) or is_null(listed) or not listed:
        return list(members(listed))
    root = file.absolute().parent
    if root.name != ".claude-plugin":
        raise ConfigError(f"{file}: {place}: expected a map of servers by name")
    found: list[tuple[Text, Any]] = []
    for part in listed if isinstance(listed, list) else [listed]:
        if isinstance(part, Text):
            part = (_find_list(members(read(root.parent / part))) or ("", None))[1]
        found += members(part)
    return found
