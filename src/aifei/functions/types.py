"""Python annotations in the form that msgspec checks and describes.

Most need nothing. The rest (records, pydantic types, unions that msgspec cannot tell apart, patterns, paths) become
`Custom` types, which carry their own conversion and schema.
"""

import collections.abc
import dataclasses
import datetime
import functools
import os
import types
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from .encoding import to_json
from .hints import hints_of, is_alias, is_pydantic, is_typed_dict, is_union, writes_aliases
from .schema import inline_refs, with_items
from .unions import branching, check_attempts, remembering
from .validator import ArgumentError, Validator, unknown_name

# Arguments are data in which a misspelled field is an error. Output is checked without building any of the user's
# classes, which would run their code a second time.
Mode = Literal["data", "arguments", "output"]
Inside = Mapping[Any, Callable[[], Any]]  # For each type that is being adapted, it makes a reference to that type.
NONE = type(None)

_PLAIN = {str, int, float, bool, bytes, NONE, Any, dict, list}
_CONTAINERS = (list, dict, tuple, set, frozenset, typing.Required, typing.NotRequired)
_LISTS = (collections.abc.Iterable, collections.abc.Iterator)
_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "tz")


class Custom(type):
    """A type that carries its own conversion and schema."""

    load: Callable[[Any], Any]
    describe: Callable[[], dict[str, Any]]

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec asks this of whatever `load` returned.


def _custom(load: Callable[[Any], Any], describe: Callable[[], dict[str, Any]]) -> Custom:
    return Custom("Custom", (), {"load": staticmethod(load), "describe": staticmethod(describe)})


def load_custom(kind: Any, value: Any) -> Any:
    """Convert a value for a `Custom` type. This is the `dec_hook` of msgspec."""
    return kind.load(value)


def load(value: Any, adapted: Any, strict: bool = False) -> Any:
    """Convert JSON data to a type that `adapt` returned. Raises `msgspec.ValidationError`."""
    return msgspec.convert(value, adapted, strict=strict, dec_hook=load_custom)


def _describe_custom(kind: Any) -> dict[str, Any]:
    if not isinstance(kind, Custom):
        raise TypeError(f"{getattr(kind, '__name__', kind)} has no JSON form: use a dataclass, a TypedDict or a model")
    return kind.describe() or {"title": "Any"}  # msgspec takes an empty schema for a missing one.


def describe(adapted: Any) -> dict[str, Any]:
    """The JSON Schema of a type that `adapt` returned."""
    return with_items(inline_refs(msgspec.json.schema(adapted, schema_hook=_describe_custom)))


def schema_of(annotation: Any) -> dict[str, Any]:
    """Return the JSON Schema of an annotation. Raises TypeError if it has no JSON form."""
    return describe(_adapt_once(annotation))


def convert(value: Any, annotation: Any) -> Any:
    """JSON data as an instance of the annotation."""
    try:
        return load(value, _adapt_once(annotation))
    except msgspec.ValidationError as error:
        raise ArgumentError(str(error)) from None


def adapt(annotation: Any, mode: Mode = "data", inside: Inside = types.MappingProxyType({})) -> Any:
    """An equivalent type that msgspec supports: the very same object where it does already. Raises TypeError."""
    if annotation is None or (isinstance(annotation, type) and annotation in _PLAIN):
        return annotation
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is object:
        return Any
    if origin is collections.abc.Callable:
        raise TypeError("a function has no JSON form")
    if origin is Annotated:
        if mode == "output" and len(_alias_settings(arguments[0])) > 1:  # Each model needs a schema of its own.
            return adapt(arguments[0], mode, inside)
        if any(map(is_pydantic, arguments)):
            return _pydantic(annotation, mode)
        return _annotated(arguments[0], arguments[1:], mode, inside)
    if origin is list and mode != "output" and any(map(is_pydantic, arguments)):
        return _pydantic(annotation, mode)  # One call of pydantic is faster than one for each item.
    if origin is not None and origin is not Literal:
        adapted = tuple(item if item is ... else adapt(item, mode, inside) for item in arguments)
        if is_union(annotation):
            return _union(adapted, annotation if adapted == arguments else None)
        if adapted != arguments or origin in _LISTS:
            annotation = (list if origin in _LISTS else origin)[adapted if len(adapted) > 1 else adapted[0]]
        if origin in _CONTAINERS:
            return annotation
    elif origin is None:
        if annotation in inside:
            return inside[annotation]()
        if is_pydantic(annotation):
            return _pydantic(annotation, mode)
        if annotation is datetime.datetime and mode == "arguments":  # Models often leave out seconds and zones.
            return _custom(_read_datetime, lambda: {"type": "string", "format": "date-time"})
        if isinstance(annotation, typing.NewType):
            return adapt(annotation.__supertype__, mode, inside)
        if is_alias(annotation):
            return _named(annotation, inside, lambda inside: adapt(annotation.__value__, mode, inside))
        if isinstance(annotation, type) and issubclass(annotation, os.PathLike):
            path: Any = annotation
            return _custom(lambda value: path(msgspec.convert(value, str)), lambda: {"type": "string"})
        if (
            dataclasses.is_dataclass(annotation)
            or hasattr(annotation, "__struct_fields__")
            or is_typed_dict(annotation)
        ):
            return _named(annotation, inside, lambda inside: _record(annotation, mode, inside))
    describe(annotation)  # A type with no JSON form fails now, and not at the first listing.
    return annotation


_adapt_once = functools.lru_cache(maxsize=256)(adapt)


def _read_datetime(value: Any) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise ValueError("Expected a date and time such as 2027-01-31T09:00:00Z") from None


def _named(kind: Any, inside: Inside, build: Callable[[Inside], Any]) -> Any:
    """A type that may refer to itself."""
    name = f"{kind.__name__}Ref"  # msgspec uses the plain name for the type's twin.

    @functools.cache
    def itself() -> Custom:
        return _custom(lambda value: load(value, adapted), lambda: {"$ref": f"#/$defs/{name}"})

    adapted = build({**inside, kind: itself})
    if not itself.cache_info().currsize:
        return adapted
    return _custom(itself().load, lambda: itself().describe() | {"$defs": {name: describe(adapted)}})


def _pydantic(annotation: Any, mode: Mode) -> Custom:
    import pydantic

    with warnings.catch_warnings(action="ignore"):  # It warns of aliases and defaults, which `Function` applies.
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
    if mode == "output":  # A model need not be able to read what it writes, so only its schema can judge.
        by_alias = writes_aliases(annotation)
        schema = functools.cache(lambda: inline_refs(adapter.json_schema(mode="serialization", by_alias=by_alias)))
        validator = functools.cache(lambda: Validator(schema()))

        def check(value: Any) -> Any:
            validator().check(value)
            return value

        return _custom(check, schema)

    @functools.cache
    def members() -> int:
        try:
            return branching(adapter.json_schema())
        except pydantic.PydanticUserError:  # It has no schema.
            return 1

    def validate(value: Any) -> Any:
        if isinstance(value, (dict, list)) and members() > 1:
            check_attempts(value, members())
        try:
            return adapter.validate_json(to_json(value))  # Strict models accept dates and enums only from JSON.
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"]))
            raise ValueError(f"{where}: {first['msg']}" if where else first["msg"]) from None

    return _custom(validate, lambda: inline_refs(adapter.json_schema()))


def _annotated(base: Any, notes: tuple[Any, ...], mode: Mode, inside: Inside) -> Any:
    def gather(*names: str) -> dict[str, Any]:
        found = ((name, getattr(note, name, None)) for note in notes if not isinstance(note, str) for name in names)
        return {name: value for name, value in found if value is not None}

    constraints, pattern = gather(*_CONSTRAINTS), gather("pattern")
    words: dict[str, Any] = next(({"description": note} for note in notes if isinstance(note, str)), {})
    words |= gather("title", "description", "examples", "extra_json_schema")
    if (constraints or pattern) and is_union(base):  # msgspec can constrain a union's members, but not the union.
        rule = msgspec.Meta(**constraints, **pattern)
        members = tuple(m if m is NONE else _annotated(m, (rule,), mode, inside) for m in get_args(base))
        adapted = _union(members, None)
    else:
        adapted = base if "tz" in constraints else adapt(base, mode, inside)
        if constraints:
            adapted = Annotated[adapted, msgspec.Meta(**constraints)]
        if pattern:  # Python's `re` can backtrack for hours on a short string, and the schema validator cannot.
            adapted = _tested(adapted, Validator(pattern).check, pattern)
    for note in notes:
        if type(note).__name__ == "Predicate" and mode != "output":  # This is the class of annotated_types.
            adapted = _tested(adapted, functools.partial(_require, note.func), {})
    return Annotated[adapted, msgspec.Meta(**words)] if words else adapted


def _require(predicate: Callable[[Any], bool], value: Any) -> None:
    if not predicate(value):
        raise ValueError(f"Fails the check {getattr(predicate, '__name__', '')}")


def _tested(adapted: Any, test: Callable[[Any], None], keywords: dict[str, Any]) -> Custom:
    def load_and_test(value: Any) -> Any:
        test(loaded := load(value, adapted))
        return loaded

    return _custom(load_and_test, lambda: describe(adapted) | keywords)


def _union(members: tuple[Any, ...], unchanged: Any) -> Any:
    union = unchanged or Union[members]  # noqa: UP007
    try:
        msgspec.json.Decoder(union)
        return union
    except TypeError:
        pass  # msgspec takes a union only if the JSON type or a tag tells its members apart.
    fields = functools.cache(lambda: [set(describe(member).get("properties", ())) for member in members])

    def load_first(value: Any) -> Any:
        order: Any = range(len(members))
        if isinstance(value, dict):  # The member that would drop the fewest keys is tried first.
            order = sorted(order, key=lambda index: len(value.keys() - fields()[index]) if fields()[index] else 0.5)
        failures = []
        for index in order:
            try:
                return load(value, members[index], strict=not isinstance(value, dict))
            except msgspec.ValidationError as error:
                failures.append(str(error)[:200])
        raise ValueError("Fits no member of the union: " + "; ".join(failures))

    return _custom(remembering(load_first), lambda: {"anyOf": [describe(member) for member in members]})


def _record(kind: Any, mode: Mode, inside: Inside) -> Any:
    """A dataclass, Struct or TypedDict. Where msgspec cannot take it as it is, a twin is checked in its place."""
    hints = {name: hint for name, hint in hints_of(kind).items() if get_origin(hint) is not typing.ClassVar}
    adapted = {name: adapt(hint, mode, inside) for name, hint in hints.items()}
    is_struct = hasattr(kind, "__struct_fields__")
    if adapted == hints and is_struct and mode != "output":
        return kind  # A Struct says itself whether it forbids other fields.
    closed = mode == "arguments" and not is_struct
    twin = _typed_dict_twin(kind, adapted) if is_typed_dict(kind) else _struct_twin(kind, adapted, mode)
    if mode == "output":
        return twin

    def build(value: Any) -> Any:
        if closed and isinstance(value, dict) and not value.keys() <= names:
            raise unknown_name("field", min(value.keys() - names), sorted(names))
        loaded = load(value, twin)
        return loaded if type(loaded) is dict else kind(**msgspec.structs.asdict(loaded))

    names = set(getattr(twin, "__struct_fields__", adapted))
    return _custom(build, lambda: describe(twin) | ({"additionalProperties": False} if closed else {}))


def _typed_dict_twin(kind: Any, adapted: dict[str, Any]) -> Any:
    def marked(name: str, hint: Any) -> Any:
        if get_origin(hint) in (typing.Required, typing.NotRequired):
            return hint
        return typing.Required[hint] if name in kind.__required_keys__ else typing.NotRequired[hint]

    twin = typing.cast(Any, typing.TypedDict)(kind.__name__, {n: marked(n, hint) for n, hint in adapted.items()})
    twin.__doc__ = kind.__doc__
    return twin


def _struct_twin(kind: Any, adapted: dict[str, Any], mode: Mode) -> Any:
    is_struct = hasattr(kind, "__struct_fields__")
    fields: list[Any] = []
    for field in msgspec.structs.fields(kind) if is_struct else dataclasses.fields(kind):
        if getattr(field, "init", True) or mode == "output":
            given: dict[str, Any] = {key: getattr(field, key) for key in ("default", "default_factory")}
            given = {key: value for key, value in given.items() if value is not dataclasses.MISSING}
            fields.append(
                (field.name, adapted[field.name], msgspec.field(**given, name=getattr(field, "encode_name", None)))
            )
    kept = ("tag", "tag_field", "forbid_unknown_fields", "array_like", "omit_defaults") if is_struct else ()
    options = {key: getattr(kind.__struct_config__, key) for key in kept}
    doc = None if (kind.__doc__ or "").startswith(f"{kind.__name__}(") else kind.__doc__  # A dataclass makes one up.
    return msgspec.defstruct(kind.__name__, fields, kw_only=True, namespace={"__doc__": doc}, **options)


def _alias_settings(hint: Any) -> set[bool]:
    """Return whether each pydantic model in a hint is written by its aliases."""
    if hasattr(hint, "__pydantic_fields__"):
        return {writes_aliases(hint)}
    return {setting for part in get_args(hint) for setting in _alias_settings(part)}
