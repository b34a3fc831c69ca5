"""The rules of `require`: JSON Schemas with one more keyword, `within`, which holds a path to a folder."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ..spelling import suggest
from .validator import Validator

_LONGEST_PATH = 4096
_WITH_SCHEMAS = [
    "not",
    "if",
    "then",
    "else",
    "allOf",
    "anyOf",
    "oneOf",
    "items",
    "prefixItems",
    "contains",
    "unevaluatedItems",
    "additionalProperties",
    "propertyNames",
    "unevaluatedProperties",
]
_WITH_NAMED_SCHEMAS = ["properties", "patternProperties", "dependentSchemas", "$defs"]
_WITH_VALUES = [
    "within",
    "type",
    "enum",
    "const",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minItems",
    "maxItems",
    "uniqueItems",
    "minContains",
    "maxContains",
    "required",
    "dependentRequired",
    "minProperties",
    "maxProperties",
    "$ref",
    "$schema",
    "$comment",
    "title",
    "description",
    "examples",
]
_KEYWORDS = (*_WITH_SCHEMAS, *_WITH_NAMED_SCHEMAS, *_WITH_VALUES)


def is_within(path: str, folder: str) -> bool:
    """Tell whether a path is a folder or lies under it, also once the links on this machine are followed."""
    from pathlib import PurePath

    if len(path) > _LONGEST_PATH or not path.isprintable() or _hides_a_step_up(path):
        return False
    readings = (os.path.normpath, os.path.realpath) if os.path.isabs(folder) else (os.path.normpath,)
    return all(PurePath(read(path)).is_relative_to(read(folder)) for read in readings)


def _hides_a_step_up(path: str) -> bool:
    """Tell whether a path has a `..` whose effect depends on how a server decodes, trims or expands the path."""
    import unicodedata

    if re.fullmatch(r"[\w./-]*", path, re.ASCII):
        return False
    decoded = unicodedata.normalize("NFKC", unquote(unquote(path)))
    return any(".." in step and not step.strip(". \"'\0\t\r\n") for step in re.split(r"[/\\]", decoded))


class _Within:
    """The keyword `within`, in the form that the validator takes. Its value is a folder, or a list of them."""

    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        self._folders = _as_list(value)

    def validate(self, instance: Any) -> None:
        for path in _as_list(instance):
            if not (isinstance(path, str) and any(is_within(path, folder) for folder in self._folders)):
                raise ValueError("the path is not within the folder")


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def schemas_in(schema: Any) -> Iterator[Mapping[str, Any]]:
    """Yield a schema and all schemas in it, at any depth."""
    if isinstance(schema, Mapping):
        yield schema
        for keyword, value in schema.items():
            if keyword in _WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
                value = list(value.values())
            elif keyword not in _WITH_SCHEMAS:
                continue
            for inner in _as_list(value):
                yield from schemas_in(inner)


def _is_folder(folder: Any) -> bool:
    return isinstance(folder, str) and os.path.normpath(folder).split(os.sep)[0] not in (".", "..", "~")


def compile_rule(schema: Any) -> Validator:
    """Return the validator of a rule. Raises ValueError for an unknown keyword too, which would let everything pass."""
    if not isinstance(schema, Mapping):
        raise ValueError("a rule is a JSON Schema, such as {'enum': ['a', 'b']} or {'within': '/srv'}")
    for part in schemas_in(schema):
        for keyword in part:
            if keyword not in _KEYWORDS:
                raise ValueError(f"`{keyword}` is no keyword of a rule ({suggest(str(keyword), _KEYWORDS)})")
        if "within" in part and not (part["within"] and all(map(_is_folder, _as_list(part["within"])))):
            raise ValueError("`within` takes a folder such as /srv/shared or docs, or a list of them")
    return Validator(schema, keywords={"within": _Within}, validate_formats=True)


def check_rules(rules: Mapping[str, Any]) -> str | None:
    """Check the option `require`."""
    for name, schema in rules.items():
        try:
            compile_rule(schema)
        except ValueError as error:
            return f"must have a valid rule for `{name}`: {error}"
    return None


def both_rules(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rules that hold each argument to two values of `require`."""
    shared = {name: {"allOf": [earlier[name], rule]} for name, rule in later.items() if earlier.get(name, rule) != rule}
    return {**earlier, **later, **shared}
