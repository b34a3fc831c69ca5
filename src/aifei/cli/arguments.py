"""`name=value` words and JSON objects as a call's arguments, converted by the tool's schema."""

import re
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from aifei.app.binding import SWITCHES
from aifei.cli.terminal import Misuse
from aifei.functions.schema import inline_refs
from aifei.mcp import Prompt
from aifei.spelling import suggest

_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


def branches(schema: Any) -> list[dict[str, Any]]:
    """Return the alternatives of a schema, each with what they have in common."""
    if not isinstance(schema, dict):
        return [{}]
    for key in ("anyOf", "oneOf", "allOf"):
        if schema.get(key) and isinstance(schema[key], list):
            common = {name: value for name, value in schema.items() if name in ("type", "items")}
            return [common | branch for choice in schema[key] for branch in branches(choice)]
    return [schema]


def choices_of(schema: Any) -> list[Any]:
    """Return the values that a schema lists, if it allows no others but null."""
    choices: list[Any] = []
    for branch in branches(schema):
        listed = [branch["const"]] if "const" in branch else branch.get("enum")
        if isinstance(listed, list):
            choices += listed
        elif branch.get("type") != "null":
            return []
    return choices


def types_of(schema: Any) -> list[str]:
    """Return the JSON types that a schema names, or none if it takes any."""
    names: list[str] = []
    for branch in branches(schema):
        named = branch.get("type") or [_JSON_TYPES.get(type(value), "null") for value in choices_of(branch)]
        if not named:
            return []
        names += map(str, named if isinstance(named, list) else [named])
    return list(dict.fromkeys(names))


def items_of(schema: Any) -> Any:
    """Return the schema of an array's items."""
    return next((branch["items"] for branch in branches(schema) if "items" in branch), {})


def parameters_of(schema: Any) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return an object schema's properties and required names. A peer wrote it, so any part may be malformed."""
    schema = inline_refs(schema) if isinstance(schema, dict) else {}
    properties, required = schema.get("properties"), schema.get("required")
    return (
        {name: each if isinstance(each, dict) else {} for name, each in properties.items()}
        if isinstance(properties, dict)
        else {},
        list(map(str, required)) if isinstance(required, list) else [],
    )


def schema_of_prompt(prompt: Prompt) -> dict[str, Any]:
    """Return a prompt's arguments as the schema of an object."""
    return {
        "properties": {each.name: {"type": "string", "description": each.description} for each in prompt.arguments},
        "required": [each.name for each in prompt.arguments if each.required],
    }


def convert(text: str, schema: Any) -> Any:
    """Return a typed word as a value of the schema's type. Raises ValueError if it is none."""
    types = types_of(schema)
    if types and set(types) <= {"string", "null"}:
        return text
    try:
        value = msgspec.json.decode(text)
        kind = _JSON_TYPES.get(type(value), "null")
        if kind != "string" and (not types or kind in types or (kind == "integer" and "number" in types)):
            return value
    except (ValueError, RecursionError):
        pass
    if not types or "string" in types:
        return text
    if "boolean" in types and text.lower() in SWITCHES:
        return SWITCHES[text.lower()]
    for name, pattern, number in ("integer", r"[-+]?\d+", int), ("number", r"[-+]?(\d+\.?|\d*\.\d+)", float):
        if name in types and re.fullmatch(pattern, text):  # People also type 007, +1 and .5.
            return number(text)
    if "array" in types and not text.lstrip().startswith("["):
        return [convert(text, items_of(schema))]
    raise ValueError(f"expected {' or '.join('JSON ' * (name in ('object', 'array')) + name for name in types)}")


def parse_arguments(words: Iterable[str], schema: Any) -> dict[str, Any]:
    """Return the arguments that the words give. Raises Misuse for one that is unknown, missing or of a wrong type."""
    properties, required = parameters_of(schema)
    is_open = not properties or schema.get("additionalProperties") or schema.get("patternProperties")
    given: dict[str, Any] = {}
    typed: dict[str, Any] = {}
    for word in words:
        if re.search("[\ud800-\udfff]", word):
            raise Misuse(f"{word.partition('=')[0][:40]}: not valid UTF-8")
        if word == "-" or word.lstrip().startswith("{"):
            try:
                text = sys.stdin.buffer.read().decode("utf-8-sig") if word == "-" else word
                given |= msgspec.json.decode(text, type=dict)
            except (ValueError, RecursionError) as error:
                raise Misuse(f"the arguments are not a JSON object: {error}") from None
            continue
        name, equals, text = word.partition("=")
        if not equals:
            raise Misuse(f"write an argument as name=value, such as {next(iter(properties), 'name')}={word}")
        try:
            value = convert(text, properties.get(name))
        except ValueError as error:
            raise Misuse(f"{name}: {error}") from None
        if name in typed and not (isinstance(typed[name], list) and isinstance(value, list)):
            raise Misuse(f"{name} is given twice")
        typed[name] = typed[name] + value if name in typed else value
    given |= typed
    if not is_open and (unknown := [name for name in given if name not in properties]):
        raise Misuse(f"no argument is named {unknown[0]!r}; {suggest(unknown[0], properties)}")
    if missing := [name for name in required if name not in given]:
        raise Misuse(f"missing: {' '.join(name + '=…' for name in missing)}")
    return given
