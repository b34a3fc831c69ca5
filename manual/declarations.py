"""Reads the name, default and meaning of options from the three forms in which the package declares them."""

import ast
import inspect
import itertools
import re
from typing import Any, NamedTuple

import msgspec

from aifei.options import declared


class Row(NamedTuple):
    """One or more options that share a meaning."""

    names: list[str]
    defaults: list[Any]
    meaning: str


def of_options(options: Any, *but: Any) -> list[Row]:
    """Read a `TypedDict` of `Option`s, without the fields that it has from the sets in `but`.

    Fields that stand together and have the same `Option` share a row.
    """
    inherited = {name for other in but for name in declared(other)}
    fields = {name: field.option for name, field in declared(options).items() if name not in inherited}
    groups = [(option, list(names)) for option, names in itertools.groupby(fields, fields.get)]
    return [Row(names, [option.default] * len(names), option.doc) for option, names in groups]


def of_arguments(function: Any, *but: str) -> list[Row]:
    """Read the parameters of a class or function from the `Args:` of its docstring, without those named in `but`."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(function), re.MULTILINE)[1]
    meanings = dict(re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section, re.MULTILINE))
    parameters = inspect.signature(function).parameters
    return [Row([name], [each.default], meanings[name]) for name, each in parameters.items() if name not in but]


def of_fields(struct: type[msgspec.Struct]) -> list[Row]:
    """Read a struct's fields. A docstring describes the fields on the lines above it, back to an empty line."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(struct)}
    rows, names, end = [], [], 0
    for node in ast.parse(inspect.getsource(struct)).body[0].body:
        if node.lineno > end + 1:
            names = []
        end = node.end_lineno
        if isinstance(node, ast.AnnAssign) and node.target.id in defaults:
            names.append(node.target.id)
        elif names and isinstance(node, ast.Expr):
            rows.append(Row(names, [defaults[name] for name in names], node.value.value))
            names = []
    return rows
