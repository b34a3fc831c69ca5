"""How each host reads its file, and which host a file is from."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aifei.app.hosts.nodes import find, members, setting
from aifei.app.sections import squash
from aifei.documents import Pairs


@dataclass(frozen=True)
class Dialect:
    """What differs between hosts. Keys that have one meaning everywhere are understood in any host's file."""

    variables: Literal["${NAME}", "$NAME", "{env:NAME}", "none"] = "${NAME}"
    milliseconds_from: float = math.inf  # A `timeout` of at least this is in milliseconds, and any other in seconds.
    default_timeouts: tuple[str, ...] = ()  # The first of these that is set is the default `timeout`.
    callback: str = "http://localhost:{port}/callback"  # This is the redirect URI that `callbackPort` stands for.


COMMON = Dialect()  # Claude Desktop, Cline, Cursor, VS Code, Windsurf, and any host that cannot be told.
CLAUDE_CODE = Dialect(milliseconds_from=1000)
CODEX = Dialect("none", callback="http://127.0.0.1:{port}/callback")
GEMINI = Dialect("$NAME", milliseconds_from=1000)
OPENCODE = Dialect(
    "{env:NAME}",
    milliseconds_from=1000,
    default_timeouts=("mcp.timeout.execution", "mcp.timeout", "experimental.mcp_timeout"),
    callback="http://127.0.0.1:{port}/mcp/oauth/callback",
)
# Zed counted milliseconds at first, and counts seconds now.
ZED = Dialect("none", milliseconds_from=5000, default_timeouts=("context_server_timeout",))

_BY_NAME = {
    ".mcp.json": CLAUDE_CODE,
    ".claude.json": CLAUDE_CODE,
    "gemini-extension.json": GEMINI,
    "opencode.json": OPENCODE,
    "opencode.jsonc": OPENCODE,
}
_BY_FOLDER = {".claude-plugin": CLAUDE_CODE, ".codex": CODEX, ".gemini": GEMINI, ".zed": ZED, "zed": ZED, "Zed": ZED}
_BY_PLACE = {"context_servers": ZED, "mcp": OPENCODE}
_GEMINI_KEYS = {"httpurl", "includetools", "excludetools", "trust"}


def dialect_by_path(file: Path) -> Dialect | None:
    """Return the dialect of the host that keeps a file of this name or in this folder, if there is one."""
    return _BY_NAME.get(file.name) or _BY_FOLDER.get(file.absolute().parent.name)


def dialect_of(file: Path, document: Pairs, place: str) -> Dialect:
    """Return the dialect of a file whose servers are under the key `place`, which is empty for the top."""
    if file.suffix.lower() == ".toml":
        return CODEX
    if place in _BY_PLACE:
        return _BY_PLACE[place]
    if (dialect := dialect_by_path(file)) in (CLAUDE_CODE, GEMINI, OPENCODE):
        return dialect or COMMON
    if not place:
        return CLAUDE_CODE
    servers = [server for _, server in members(find(document, place))]
    if place == "mcp.servers" and any(setting(server, "type") in ("local", "remote") for server in servers):
        return OPENCODE
    keys = {squash(key) for server in servers for key, _ in members(server)}
    return GEMINI if keys & _GEMINI_KEYS else COMMON
