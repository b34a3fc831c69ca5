"""The nulls that APIs return in fields where their own documents allow none."""

from collections.abc import Iterator
from typing import Any

from ....functions.schema import admits
from ...protocol.types import TextContent
from .document import Json, as_dict, as_list

_MOST_NAMED = 20


def without_forbidden_nulls(value: Any, schemas: list[Any], definitions: Json) -> Any:
    """Return a value without each null in an optional field that none of its possible `schemas` allows."""
    if not schemas or not isinstance(value, dict | list):
        return value
    forms = _forms(schemas, definitions)
    if isinstance(value, list):
        items = [form["items"] for form in forms if "items" in form]
        return [without_forbidden_nulls(item, items, definitions) for item in value]
    kept = {}
    for name, item in value.items():
        own = [form["properties"][name] for form in forms if name in as_dict(form.get("properties"))]
        if item is not None or not own or _keeps_null(name, own, forms, definitions):
            others = [it["additionalProperties"] for it in forms if as_dict(it.get("additionalProperties"))]
            kept[name] = without_forbidden_nulls(item, own or others, definitions)
    return kept


def left_out(given: Any, kept: Any, path: str = "$") -> Iterator[str]:
    """Yield the path of each field that `without_forbidden_nulls` has taken out of a value."""
    if isinstance(given, list):
        for index, (item, rest) in enumerate(zip(given, kept, strict=True)):
            yield from left_out(item, rest, f"{path}[{index}]")
    elif isinstance(given, dict):
        for name, item in given.items():
            yield from left_out(item, kept[name], f"{path}.{name}") if name in kept else [f"{path}.{name}"]


def notes_on(paths: list[str]) -> list[TextContent]:
    """Return what a caller is told of such fields, since it may have meant to clear them."""
    if not paths:
        return []
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    named = ", ".join(paths[:_MOST_NAMED]) + more
    return [TextContent(f"These were not sent, because the API's document allows no null in them: {named}.")]


def admitting_nulls(schema: Any) -> Any:
    """Return a schema that also takes null for each field and each item, at any depth."""
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    for key, inner in schema.items():
        if key in ("items", "additionalProperties"):
            changed[key] = _or_null(inner)
        elif key in ("properties", "patternProperties", "$defs"):
            changed[key] = {name: _or_null(each) for name, each in inner.items()}
        elif key in ("prefixItems", "anyOf"):
            changed[key] = [_or_null(each) for each in inner]
    return changed


def _or_null(schema: Any) -> Any:
    # Unlike `anyOf`, this reports the inner schema's own error.
    return {"if": {"type": "null"}, "else": admitting_nulls(schema)} if isinstance(schema, dict) else schema


def _keeps_null(name: str, own: list[Any], parents: list[Json], definitions: Json) -> bool:
    if any(name in as_list(parent.get("required")) for parent in parents):
        return True
    plain = (form for form in _forms(own, definitions) if "$ref" not in form and "anyOf" not in form)
    return any(admits(form, "null") for form in plain)


def _forms(schemas: list[Any], definitions: Json) -> list[Json]:
    """Return these schemas, and those that their references and unions lead to, each once."""
    found: dict[int, Json] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(form := waiting.pop(), dict) and id(form) not in found:
            found[id(form)] = form
            waiting += [*as_list(form.get("anyOf")), definitions.get(form.get("$ref", "").removeprefix("#/$defs/"))]
    return list(found.values())
