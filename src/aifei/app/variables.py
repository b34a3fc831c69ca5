"""The `${…}` in a file's texts: how they are written, and what they stand for."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from aifei.app.templates import USER_VARIABLE
from aifei.documents import ConfigError, Text, is_yaml, read_text
from aifei.redaction import note_file

_OPENING = re.compile(r"\$\$\{|\$\{([A-Za-z_/][^{}]*+)")
_EDITORS = (".vscode", ".cursor")
_IN_PROJECTS = (*_EDITORS, ".gemini", ".codex", ".zed", ".devcontainer")


class Variable(NamedTuple):
    """One `${name}` or `${name:-default}`, and its place in a text. The escape `$${` is one with an empty name."""

    name: str
    has_default: bool
    place: slice


def substitute(text: str, value_of: Callable[[Variable], str | None]) -> Iterator[str]:
    """Yield the pieces of a text, with `value_of(variable)` in the place of each variable.

    Where that is None, the variable's default is read in its place, and may hold variables to any depth. A default
    ends at the brace that pairs with the variable's own. A `${` that begins no variable stays as it is.
    """
    closing = _closing_braces(text)
    at, ends = 0, [len(text)]  # The text ends here, and so does each default that is being read.
    while ends:
        if not (found := _OPENING.search(text, at, ends[-1])):
            yield text[at : ends[-1]]
            at = ends.pop() + 1
            continue
        yield text[at : found.start()]
        name, separator, _ = (found[1] or "").partition(":-")
        brace = closing.get(found.start() + 1) if name else found.end() - 1
        if brace is None or (name and not separator and brace != found.end()):
            yield "${"
            at = found.start() + 2
        elif (value := value_of(Variable(name, bool(separator), slice(found.start(), brace + 1)))) is not None:
            yield value
            at = brace + 1
        else:
            at = found.start(1) + len(name + separator)
            ends.append(brace)


def _closing_braces(text: str) -> dict[int, int]:
    """Return the position of the closing brace for that of each opening one."""
    closing, opened = {}, []
    for found in re.finditer("[{}]", text):
        if found[0] == "{":
            opened.append(found.start())
        elif opened:
            closing[opened.pop()] = found.start()
    return closing


class _Gap(str):
    """The name of a value of the user, which is filled in for each call."""


class Filler:
    """Fills variables into texts.

    `unset` gets a message for each variable that is missing, which then stays as it is written. `files` gets each file
    that a `${file:…}` names, whether or not it exists.
    """

    def __init__(self, environ: Mapping[str, str], files: list[Path]) -> None:
        self._environ, self._files = environ, files
        self.unset: list[str] = []

    def fill(self, text: Text, path: str) -> str:
        """Return a text with its variables filled in. Raises `ConfigError` if it names a value of the user."""
        return self.parts(text, path, has_user=False)[0]

    def parts(self, text: Text, path: str, *, has_user: bool) -> tuple[str, ...]:
        """Fill in a text's variables. Return its pieces, with the name of a value of the user between each two."""
        if not text.file:  # An override's value has been through a shell already, and is final.
            return (text[:],)
        parts: list[list[str]] = [[]]
        for piece in substitute(text, lambda variable: self._value(variable, text, path, has_user)):
            if isinstance(piece, _Gap):
                parts += [[str(piece)], []]
            else:
                parts[-1].append(piece)
        return tuple(map("".join, parts))

    def _value(self, variable: Variable, text: Text, path: str, has_user: bool) -> str | None:
        if not variable.name:
            return "${"
        if has_user and USER_VARIABLE.fullmatch(variable.name) and not variable.has_default:
            return _Gap(variable.name)
        name = variable.name.removeprefix("env:")
        if name.startswith("user."):
            forms = "${user.id} and ${user.claims.NAME}, like "
            forms += "${user.secrets.NAME} and ${user.providerToken}, take no default, and go only"
            raise ConfigError(
                f"{text.origin}: {path}: {forms} in a server's `headers`, `env` and `credentials`, and in `fixed`"
            )
        try:
            value = self._look_up(name, text.file)
        except ConfigError as error:
            if variable.has_default:
                return None
            self.unset.append(f"{text.origin}: {path}: {error}")
            return text[variable.place]
        return None if variable.has_default and not value else value

    def _look_up(self, name: str, source: Path | None) -> str:
        """Return a variable's value. Raises `ConfigError` with the reason if it has none."""
        if name.startswith("file:"):
            self._files.append(file := folder_of(source) / os.path.expanduser(name.removeprefix("file:")))
            if not (content := read_text(file)[0].strip()):
                raise ConfigError(f"{file}: the file is empty")
            note_file(file.stem, content)
            return content
        if name.startswith("input:"):  # VS Code would ask for it.
            name = re.sub(r"\W", "_", name.removeprefix("input:")).upper()
        if (value := _predefined(name, source) or self._environ.get(name)) is None:
            raise ConfigError(f"the variable {name} is not set" if name.isidentifier() else "unknown kind of ${…}")
        return value


def _predefined(name: str, file: Path | None) -> str | None:
    """Return one of the variables that editors fill into their own files."""
    if name in ("workspaceFolder", "workspaceFolderBasename"):
        workspace = project_of(file) or Path.cwd()
        return str(workspace) if name == "workspaceFolder" else workspace.name
    return {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep}.get(name)


def project_of(file: Path | None) -> Path | None:
    """Return the project that a host's file, such as `.vscode/mcp.json`, belongs to."""
    if not file or (is_yaml(file) and file.parent.name not in _EDITORS):  # The other hosts have no YAML, so it is ours.
        return None
    folder = file.parent
    if folder.parent.name == ".devcontainer":  # A project with several containers has a folder for each.
        folder = folder.parent
    return folder.parent if folder.name in _IN_PROJECTS and folder.parent != Path.home() else None


def folder_of(file: Path | None) -> Path:
    """Return what a file's relative paths start from."""
    return project_of(file) or (file.parent if file else Path.cwd())
