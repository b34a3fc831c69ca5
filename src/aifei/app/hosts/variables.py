"""A host's variables, rewritten so that they are filled in like those of `app.yml`."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from aifei.app.hosts.dialects import Dialect
from aifei.app.hosts.vscode import folder_variables, input_defaults, usual_name
from aifei.documents import ConfigError, Pairs
from aifei.spelling import listed

_log = logging.getLogger("aifei.app")

_BRACED = r"\$\$\{|\$\{(?P<braced>[^{}]++)\}"
_PATTERNS = {
    "${NAME}": _BRACED,
    "$NAME": _BRACED + r"|\$(?P<bare>[A-Za-z_]\w*+)",
    "{env:NAME}": r"\$\$\{|\$\{(?!env:)(?P<braced>[^{}]++)\}|\$?\{env:(?P<env>[^{}]++)\}|\{file:(?P<file>[^{}]++)\}",
}


def literal(text: str) -> str:
    """Return the way to write this text so that nothing is filled into it."""
    return text.replace("${", "$${")


class Variables:
    """The variables of one file, whose servers are under the key `place`."""

    def __init__(self, dialect: Dialect, file: Path, document: Pairs, place: str, environ: Mapping[str, str]) -> None:
        self.environ, self._syntax, self._folder = environ, dialect.variables, file.absolute().parent
        root = str(self._folder.parent if self._folder.name == ".claude-plugin" else self._folder)
        self._paths = {
            "CLAUDE_PLUGIN_ROOT": root,
            "CLAUDE_PROJECT_DIR": os.getcwd(),
            "extensionPath": root,
            "workspacePath": os.getcwd(),
        }
        self._folders, self._defaults = folder_variables(file, document), input_defaults(document, place)

    def rewrite(self, node: Any, path: str, own: Collection[str] = ()) -> Any:
        """Return a node with its variables in our form.

        `own` are the variables that the entry sets for its program. Raises `ConfigError` for an unknown folder.
        """
        if isinstance(node, Pairs):
            return Pairs((key, self.rewrite(value, path, own)) for key, value in node)
        if isinstance(node, list):
            return [self.rewrite(item, path, own) for item in node]
        if self._syntax == "none":
            text = literal(node)
        else:
            text = re.sub(_PATTERNS[self._syntax], lambda found: self._replace(found, node.origin, path, own), node)
        return node if text == node else node.like(text)

    def _replace(self, found: re.Match[str], origin: str, path: str, own: Collection[str]) -> str:
        name = found[found.lastgroup] if found.lastgroup else ""
        if found.lastgroup == "file":
            return f"${{file:{self._folder / os.path.expanduser(name)}}}"
        if found.lastgroup == "env":  # opencode takes an unset variable for an empty one.
            return literal(self.environ.get(name, ""))
        if found.lastgroup == "bare":
            if name not in self.environ and name not in own:
                _log.warning("%s: %s: a $NAME stays as it is written, since that variable is not set", origin, path)
            return literal(self.environ.get(name, found[0]))
        if name in self.environ:
            return found[0]
        if name in own:  # A program such as mcp-remote fills it in itself, which keeps it out of the process list.
            return literal(found[0])
        if name in self._paths:
            return literal(self._paths[name])
        if (usual := usual_name(name)) in self._folders:
            return literal(self._folders[usual])
        if re.fullmatch(r"workspaceFolder(Basename)?(:(?!-).*)?", usual):
            known = listed(f"${{{each}}}" for each in self._folders if each.startswith("workspaceFolder:"))
            raise ConfigError(f"{origin}: {path}: {found[0]} names no single folder; known: {known or 'none'}")
        if usual != name:
            return f"${{{usual}}}"
        if name in self._defaults:
            return f"${{{name}:-{self._defaults[name]}}}"
        return found[0].replace("${user_config.", "${input:")  # Claude Code would ask for it, as VS Code does.
