"""What `fixed` and `require` do to a tool's listed schema, and to the arguments of each call."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from ....concurrency import is_async
from ....functions import ArgumentError, to_json
from ....functions.requirements import compile_rule, schemas_in
from ....functions.validator import Validator
from ...protocol import messages
from ...protocol.reasons import CallError, Reason
from ..core.identity import User
from ..source_options import Override

_JSON_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")


def check_fixed(override: Override) -> None:
    """Raise TypeError unless each fixed value has a JSON form, or is a plain function."""

    def check(function: Callable[..., Any]) -> None:
        if is_async(function):
            raise TypeError("A function in `fixed` must be a plain one.")

    to_json(_filled(override.options.get("fixed", {}), check))


def lacking_arguments(schema: Mapping[str, Any], override: Override) -> list[str]:
    """Return the fixed and the required arguments that a tool's schema plainly does not have."""
    known = schema.get("properties")
    open_ended = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
    if not known or not isinstance(known, dict) or any(schema.get(key) not in (None, False) for key in open_ended):
        return []
    named = {**override.options.get("fixed", {}), **override.options.get("require", {})}
    return [name for name in named if name not in known]


class ArgumentRules:
    """The rules of one tool. `tool` is its listed name, and `schema` is the input schema that its source gives."""

    def __init__(self, tool: str, schema: dict[str, Any], override: Override) -> None:
        self._tool, self._schema = tool, schema
        self._fixed: Mapping[str, Any] = override.options.get("fixed", {})
        self._required: Mapping[str, Any] = override.options.get("require", {})
        self._guarded = {_spelling(name) for name in (*self._fixed, *self._required)}
        self._properties = {
            name: form for part in _parts_of(schema, schema) for name, form in _properties_of(part).items()
        }
        self._validators: dict[str, list[Validator]] = {}

    def listed_schema(self) -> dict[str, Any]:
        """Return the schema without the fixed arguments, and with those that have a rule as required ones."""
        schema = self._schema
        # A schema that is only a reference has its properties in the definition that it names.
        section, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
        if isinstance(schema.get(section), dict) and name in schema[section]:
            schema = schema | {section: schema[section] | {name: _without(schema[section][name], self._fixed)}}
        listed: dict[str, Any] = _without(schema, self._fixed)
        required = listed["required"] if isinstance(listed.get("required"), list) else []
        if added := [name for name in self._required if name not in self._fixed and name not in required]:
            listed["required"] = [*required, *added]
        return listed

    def apply(self, arguments: Raw, user: User | None) -> Raw:
        """Return the arguments that the tool gets. Raises `ToolError` if they break a rule.

        They are encoded anew, so of a key that was sent twice the tool gets only the value that was checked.
        """
        given: dict[str, Any] = messages.members(arguments)
        for name in given:
            is_other_argument = name in self._properties or name in self._required
            if name in self._fixed or (not is_other_argument and _spelling(name) in self._guarded):
                raise CallError(f"Invalid arguments for {self._tool}: Unknown argument `{name}`.", Reason.BAD_ARGUMENTS)
        for name, value in self._fixed.items():
            given[name] = Raw(to_json(self._fixed_for(user, name, value)))
        for name in self._required:
            given[name] = self._checked(name, given.get(name, b"null"))
        return Raw(msgspec.json.encode(given))

    def _fixed_for(self, user: User | None, name: str, fixed: Any) -> Any:
        def own_value(function: Callable[[User], Any]) -> Any:
            try:
                value = user and function(user)
            except KeyError:
                value = None
            if value is None:
                who = f"the user {user.id!r} has none" if user else "this caller is not logged in"
                message = f"{self._tool} takes `{name}` from the user's own values, and {who}."
                raise CallError(message, Reason.CREDENTIAL_NEEDED)
            return value

        return _filled(fixed, own_value)

    def _checked(self, name: str, encoded: Raw | bytes) -> Any:
        rule = self._required[name]
        try:
            if (value := msgspec.json.decode(encoded)) is None:  # The tool would use a default that nobody has checked.
                problem = "is missing"
            elif isinstance(value, dict | list) and _has_other_spelling(value, rule):
                problem = "has a key in another spelling"
            else:
                for validator in self._validators_of(name):
                    validator.check(value)
                return value
        except (ArgumentError, *messages.UNREADABLE):  # The validator's text has the value, which may be a fixed one.
            problem = "is not allowed"
        kinds = f" It is of type {' or '.join(kinds)}." if (kinds := self._types_of(name)) else ""
        raise CallError(
            f"Invalid arguments for {self._tool}: `{name}` {problem}. It must meet the rule"
            f" {to_json(rule).decode()} (require).{kinds}",
            Reason.FORBIDDEN,
        )

    def _validators_of(self, name: str) -> list[Validator]:
        if name not in self._validators:
            # `maximum` lets the text "99" pass, and a tool may then convert it. So the tool's own type holds too.
            own_type = [Validator({"type": kinds})] if (kinds := self._types_of(name)) else []
            self._validators[name] = [*own_type, compile_rule(self._required[name])]
        return self._validators[name]

    def _types_of(self, name: str) -> list[str]:
        declared = [part.get("type") for part in _parts_of(self._properties.get(name), self._schema)]
        named = [kind for each in declared for kind in (each if isinstance(each, list) else [each])]
        return [kind for kind in _JSON_TYPES if kind in named and kind != "null"]


def _spelling(name: str) -> str:
    """Return what `repo_name`, `RepoName` and `repo-name` share. Some decoders take one for another."""
    return re.sub(r"[\s_-]", "", name).upper().casefold()


def _has_other_spelling(value: Any, rule: Any) -> bool:
    """Tell whether an object in a value has a key that a decoder may take for one of the properties in a rule."""
    names = {name for part in schemas_in(rule) for name in _properties_of(part)}
    keys: set[str] = set()
    waiting = [value] if names else []
    while waiting:
        if isinstance(item := waiting.pop(), dict):
            keys.update(item)
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item
    return not set(map(_spelling, names)).isdisjoint(map(_spelling, keys - names))


def _filled(value: Any, call: Callable[[Any], Any]) -> Any:
    """Return a fixed value with `call(function)` in the place of each function in it."""
    if isinstance(value, Mapping):
        return {key: _filled(inner, call) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_filled(inner, call) for inner in value]
    return call(value) if callable(value) else value


def _properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), Mapping) else {}


def _parts_of(schema: Any, root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a schema, the schemas that it is combined from, and the definitions in `root` that these refer to."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(part := waiting.pop(), dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            section, _, name = str(part.get("$ref", "")).removeprefix("#/").partition("/")
            if isinstance(root.get(section), dict):
                waiting.append(root[section].get(name))
            for key in ("allOf", "anyOf", "oneOf"):
                waiting += part[key] if isinstance(part.get(key), list) else []


def _without(schema: Any, names: Collection[str]) -> Any:
    """Return an object's schema without some of its properties, also where it is made of several schemas."""
    if not isinstance(schema, dict):
        return schema
    rest = dict(schema)
    if isinstance(schema.get("properties"), dict):
        rest["properties"] = {name: form for name, form in schema["properties"].items() if name not in names}
    if isinstance(schema.get("required"), list):
        rest["required"] = [name for name in schema["required"] if name not in names]
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(schema.get(key), list):
            rest[key] = [_without(part, names) for part in schema[key]]
    return rest
