"""The variables that only VS Code's files have."""

import os
import re
from pathlib import Path
from typing import Any

from aifei.app.hosts.nodes import elements, find, setting
from aifei.app.variables import project_of
from aifei.documents import Pairs, Text

_OTHER_NAMES = {
    "workspaceRoot": "workspaceFolder",
    "workspaceRootFolderName": "workspaceFolderBasename",
    "cwd": "workspaceFolder",
    "containerWorkspaceFolder": "workspaceFolder",
    "containerWorkspaceFolderBasename": "workspaceFolderBasename",
}


def usual_name(name: str) -> str:
    """Return the name that `app.yml` has for a variable of VS Code or of a dev container."""
    if found := re.fullmatch(r"(?:localEnv|containerEnv):(\w+)", name):
        return f"env:{found[1]}"
    kind, colon, folder = name.partition(":")
    return _OTHER_NAMES.get(kind, kind) + colon + folder


def folder_variables(file: Path, document: Pairs) -> dict[str, str]:
    """Return the values of `${workspaceFolder}` and its kin, also in the form `${workspaceFolder:name}`.

    A `.code-workspace` file lists its folders, and only a sole one can be meant without a name.
    """
    file = file.absolute()
    if file.suffix.lower() == ".code-workspace":
        listed = elements(setting(document, "folders"))
        named = dict(_folder(file, each) for each in listed if isinstance(setting(each, "path"), Text))
        is_sole = len(listed) == 1
    else:
        project = project_of(file) or Path.cwd()
        named, is_sole = {project.name: project}, True
    values: dict[str, str] = {}
    for name, folder in named.items():
        for suffix in (f":{name}", "") if is_sole else (f":{name}",):
            values |= {f"workspaceFolder{suffix}": str(folder), f"workspaceFolderBasename{suffix}": folder.name}
    return values


def _folder(file: Path, node: Any) -> tuple[str, Path]:
    folder, name = Path(os.path.abspath(file.parent / setting(node, "path"))), setting(node, "name")
    return str(name) if isinstance(name, Text) else folder.name, folder


def input_defaults(document: Pairs, place: str) -> dict[str, Text]:
    """Return the default of each `${input:id}` that has one. Inputs stand beside the servers at `place`."""
    inputs = elements(find(document, re.sub(r"\w*$", "inputs", place, count=1)))
    return {
        f"input:{setting(each, 'id')}": default
        for each in inputs
        if isinstance(default := setting(each, "default"), Text) and not re.search("[{}]", default)
    }
