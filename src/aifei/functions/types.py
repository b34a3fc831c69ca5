"""Python annotations in the form that msgspec checks and describes.

Most need nothing. The rest (records, pydantic types, unions that msgspec cannot tell apart, patterns, paths) become
`Custom` types, which carry their own conversion and schema.
"""

import collections.abc
import contextlib
import dataclasses
import datetime
import functools
import os
import types
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Union

import msgspec

from .annotations import Form, Node, TypeDefinition, is_named_tuple, resolve
from .encoding import field_names, to_json
from .hints import is_pydantic, is_typed_dict, writes_aliases
from .schema import ANY_MARK, ORDER_MARK, inline_refs, with_items, without_marks
from .unions import branching, check_attempts, is_unchanged, remembering
from .validator import ArgumentError, Validator, located, unknown_name, with_whole_path

# Arguments are data in which a misspelled field is an error. Output is checked without building any of the user's
# classes, which would run their code a second time.
Mode = Literal["data", "arguments", "output"]
Inside = Mapping[TypeDefinition, Callable[[], Any]]  # Makes a reference to each type that is being adapted.
NONE = type(None)

_PLAIN = {str, int, float, bool, bytes, NONE, Any, dict, list}
_CONTAINERS = (list, dict, tuple, set, frozenset)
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
    try:
        return kind.load(value)
    except msgspec.ValidationError as error:  # msgspec adds the outer place only to errors that are not its own.
        raise ValueError(str(error)) from None


def load(value: Any, adapted: Any, strict: bool = False) -> Any:
    """Convert JSON data to a type that `adapt` returned. Raises `msgspec.ValidationError`."""
    return msgspec.convert(value, adapted, strict=strict, dec_hook=load_custom)


def _describe_custom(kind: Any) -> dict[str, Any]:
    if not isinstance(kind, Custom):
        raise TypeError(f"{getattr(kind, '__name__', kind)} has no JSON form: use a dataclass, a TypedDict or a model")
    return kind.describe() or {ANY_MARK: True}  # msgspec takes an empty schema for a missing one.


def describe(adapted: Any) -> dict[str, Any]:
    """The JSON Schema of a type that `adapt` returned."""
    (schema,), definitions = msgspec.json.schema_components([adapted], schema_hook=_describe_custom)
    for definition in definitions.values():
        definition.pop("title", None)  # It only repeats the name of the class.
    schema = schema | {"$defs": schema.get("$defs", {}) | definitions}
    return with_items(without_marks(inline_refs(schema)))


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
    """Return a type that msgspec supports, for an annotation or its tree. Raises TypeError if it has no JSON form."""
    node = resolve(annotation)
    if not node.notes:
        return _bare(node, mode, inside)
    if mode == "output" and len(_alias_settings(node)) > 1:  # Each model needs a schema of its own.
        return _bare(node, mode, inside)
    if any(map(is_pydantic, (node.hint, *node.notes))):
        return _pydantic(node, Annotated[(node.hint, *node.notes)], mode)
    return _annotated(node, node.notes, mode, inside)


def _bare(node: Node, mode: Mode, inside: Inside) -> Any:
    """Adapt a node without regard to its notes."""
    kind = node.kind
    if node.form is Form.UNION:
        return _union(tuple(adapt(member, mode, inside) for member in node.arguments))
    if node.hint is kind and is_pydantic(kind):
        return _pydantic(node, kind, mode)
    if node.form is Form.ALIAS:
        return _named(node, inside, lambda inside: adapt(node.definition.value, mode, inside))
    if node.form is Form.RECORD and (field_names(kind) is not None or is_typed_dict(kind)):
        return _named(node, inside, lambda inside: _record(node, mode, inside))
    if is_named_tuple(kind):
        return _named(node, inside, lambda inside: _named_tuple(node, mode, inside))
    return _generic(node, mode, inside) if node.arguments or kind is collections.abc.Callable else _leaf(node, mode)


def _generic(node: Node, mode: Mode, inside: Inside) -> Any:
    """Adapt a type that has type arguments, such as a list."""
    kind, arguments = node.kind, node.arguments
    if kind is collections.abc.Callable:
        raise TypeError("a function has no JSON form")
    if kind is list and mode != "output" and is_pydantic(arguments[0].written):
        return _pydantic(node, node.hint, mode)  # One call of pydantic is faster than one for each item.
    adapted = (*(adapt(argument, mode, inside) for argument in arguments), *[...] * node.is_variadic)
    hint = (list if kind in _LISTS else kind)[adapted if len(adapted) > 1 else adapted[0]]
    if kind not in _CONTAINERS:
        describe(hint)
    return hint


def _leaf(node: Node, mode: Mode) -> Any:
    """Adapt a type that holds no other."""
    hint = node.hint
    if hint is None or (isinstance(hint, type) and hint in _PLAIN):
        return hint
    if hint is object:
        return Any
    if hint is datetime.datetime and mode == "arguments":  # Models often leave out seconds and zones.
        return _custom(_read_datetime, lambda: {"type": "string", "format": "date-time"})
    if isinstance(hint, type) and issubclass(hint, os.PathLike):
        path: Any = hint
        return _custom(lambda value: path(msgspec.convert(value, str)), lambda: {"type": "string"})
    describe(hint)  # A type with no JSON form fails now, and not at the first listing.
    if (choices := list(dict.fromkeys(node.choices or ()))) and not _is_sorted(choices):  # msgspec sorts them.
        return Annotated[hint, msgspec.Meta(extra_json_schema={ORDER_MARK: choices})]
    return hint


def _is_sorted(choices: list[Any]) -> bool:
    return len(set(map(type, choices))) == 1 and choices == sorted(choices)


def _is_struct(kind: Any) -> bool:
    return hasattr(kind, "__struct_fields__")


_adapt_once = functools.lru_cache(maxsize=256)(adapt)


def _read_datetime(value: Any) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise ValueError("Expected a date and time such as 2027-01-31T09:00:00Z") from None


def _named(node: Node, inside: Inside, build: Callable[[Inside], Any]) -> Any:
    """Adapt a type that may refer to itself."""
    if node.definition in inside:
        return inside[node.definition]()
    name = f"{node.kind.__name__}Ref"  # msgspec uses the plain name for the type's twin.

    @functools.cache
    def itself() -> Custom:
        return _custom(lambda value: load(value, adapted), lambda: {"$ref": f"#/$defs/{name}"})

    adapted = build({**inside, node.definition: itself})
    if not itself.cache_info().currsize:
        return adapted
    return _custom(itself().load, lambda: itself().describe() | {"$defs": {name: describe(adapted)}})


def _pydantic(node: Node, annotation: Any, mode: Mode) -> Custom:
    import pydantic

    from .pydantic_schemas import schema_from

    with warnings.catch_warnings(action="ignore"):  # It warns of aliases and defaults, which `Function` applies.
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
    if mode == "output":  # A model need not be able to read what it writes, so only its schema can judge.
        by_alias = all(_alias_settings(node))
        schema = functools.cache(lambda: schema_from(adapter, mode="serialization", by_alias=by_alias))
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

    has_text_rival = functools.cache(lambda: any(map(_has_text_rival, node.parts(into=lambda record: True))))

    def validate(value: Any) -> Any:
        if isinstance(value, (dict, list)) and members() > 1:
            check_attempts(value, members())
        if has_text_rival():  # From JSON, pydantic gives text to the first member that can read it.
            with contextlib.suppress(pydantic.ValidationError):
                return adapter.validate_python(value)
        try:
            return adapter.validate_json(to_json(value))  # Strict models accept dates and enums only from JSON.
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise ValueError(located(first["msg"], _steps(value, first["loc"], first["type"] == "missing"))) from None

    return _custom(validate, lambda: schema_from(adapter))


def _has_text_rival(node: Node) -> bool:
    """Tell whether this is a union of `str` and a type that may be read from text, such as a date."""
    kinds = {each.kind for each in node.alternatives() if each.form is Form.PLAIN}
    return str in kinds and not kinds <= {str, int, float, bool, NONE, list, dict}


def _steps(value: Any, location: tuple[str | int, ...], is_missing: bool) -> list[str | int]:
    """Return the keys and indexes in pydantic's location of an error, which also names members of unions."""
    steps = []
    for step in location[: -1 if is_missing else None]:
        if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            steps.append(step)
            value = value[step]
    return [*steps, *location[-1:]] if is_missing else steps


def _annotated(node: Node, notes: tuple[Any, ...], mode: Mode, inside: Inside) -> Any:
    def gather(*names: str) -> dict[str, Any]:
        found = ((name, getattr(note, name, None)) for note in notes if not isinstance(note, str) for name in names)
        return {name: value for name, value in found if value is not None}

    constraints, pattern = gather(*_CONSTRAINTS), gather("pattern")
    words: dict[str, Any] = next(({"description": note} for note in notes if isinstance(note, str)), {})
    words |= gather("title", "description", "examples", "extra_json_schema")
    if (
        constraints or pattern
    ) and node.form is Form.UNION:  # msgspec can constrain a union's members, but not the union.
        rule = msgspec.Meta(**constraints, **pattern)
        adapted = _union(
            tuple(NONE if m.hint is NONE else _annotated(m, (*m.notes, rule), mode, inside) for m in node.arguments)
        )
    else:
        adapted = node.hint if "tz" in constraints else _bare(node, mode, inside)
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


def _union(members: tuple[Any, ...]) -> Any:
    union: Any = Union[members]  # noqa: UP007
    try:
        msgspec.json.Decoder(union)
        return union
    except TypeError:
        pass  # msgspec takes a union only if the JSON type or a tag tells its members apart.
    fields = functools.cache(lambda: [set(describe(member).get("properties", ())) for member in members])

    def load_best(value: Any) -> Any:
        order: Any = range(len(members))
        if isinstance(value, dict):  # The member that would drop the fewest keys is tried first.
            order = sorted(order, key=lambda index: len(value.keys() - fields()[index]) if fields()[index] else 0.5)
        converted, failures = [], []
        for index in order:
            try:
                loaded = load(value, members[index], strict=not isinstance(value, dict))
            except msgspec.ValidationError as error:
                failures.append(with_whole_path(str(error))[:200])
                continue
            if is_unchanged(loaded, value):  # For `bytes | str`, "test" is that text, though it is base64 too.
                return loaded
            converted.append(loaded)
        if converted:
            return converted[0]
        raise ValueError(f"Fits no member of the union: {'; '.join(failures)}.")

    return _custom(remembering(load_best), lambda: {"anyOf": [describe(member) for member in members]})


def _record(node: Node, mode: Mode, inside: Inside) -> Any:
    """Adapt a dataclass, an attrs class, a Struct or a TypedDict. Where needed, a twin is checked in its place."""
    if error := node.definition.error:
        raise error
    kind, fields = node.kind, node.definition.fields
    adapted = {name: adapt(field, mode, inside) for name, field in fields.items()}
    if _is_struct(kind) and mode != "output" and all(adapted[name] == it.written for name, it in fields.items()):
        return node.hint  # A Struct says itself whether it forbids other fields.
    closed = mode == "arguments" and not _is_struct(kind)
    twin = _typed_dict_twin(node, adapted) if is_typed_dict(kind) else _struct_twin(kind, adapted, mode)
    if mode == "output":
        return twin

    def build(value: Any) -> Any:
        if closed and isinstance(value, dict) and not value.keys() <= names:
            raise unknown_name("field", min(value.keys() - names), sorted(names))
        loaded = load(value, twin)
        if type(loaded) is dict:
            return loaded
        given = msgspec.structs.asdict(loaded)
        return kind(**{keywords.get(name, name): it for name, it in given.items()} if keywords else given)

    keywords = {field.name: field.alias for field in getattr(kind, "__attrs_attrs__", ())}
    names = set(getattr(twin, "__struct_fields__", adapted))
    return _custom(build, lambda: describe(twin) | ({"additionalProperties": False} if closed else {}))


def _named_tuple(node: Node, mode: Mode, inside: Inside) -> Any:
    """Adapt a named tuple through a twin, since msgspec would resolve its hints again and take them as they are."""
    if error := node.definition.error:
        raise error
    kind, fields = node.kind, node.definition.fields
    make: Any = collections.namedtuple
    twin = make(kind.__name__, kind._fields, rename=True, defaults=kind._field_defaults.values())
    twin.__annotations__ = {name: adapt(fields[name], mode, inside) for name in kind._fields if name in fields}
    twin.__doc__ = kind.__doc__
    return twin if mode == "output" else _custom(lambda value: kind._make(load(value, twin)), lambda: describe(twin))


def _typed_dict_twin(node: Node, adapted: dict[str, Any]) -> Any:
    kind = node.kind

    def marked(name: str, hint: Any) -> Any:
        required = node.definition.fields[name].required
        is_required = name in kind.__required_keys__ if required is None else required
        return typing.Required[hint] if is_required else typing.NotRequired[hint]

    twin = typing.cast(Any, typing.TypedDict)(kind.__name__, {n: marked(n, hint) for n, hint in adapted.items()})
    twin.__doc__ = kind.__doc__
    return twin


def _struct_fields(kind: Any) -> dict[str, Any]:
    # `msgspec.structs.fields` would resolve the hints again, and fail on a name that is local to a factory.
    names, defaults = kind.__struct_fields__, kind.__struct_defaults__
    padded = (*[msgspec.NODEFAULT] * (len(names) - len(defaults)), *defaults)
    fields = zip(names, kind.__struct_encode_fields__, padded, strict=True)
    return {name: msgspec.field(default=default, name=key) for name, key, default in fields}


def _dataclass_fields(kind: Any, mode: Mode) -> dict[str, Any]:
    specs = {}
    for field in dataclasses.fields(kind):
        if field.init or mode == "output":
            given: dict[str, Any] = {"default": field.default, "default_factory": field.default_factory}
            specs[field.name] = msgspec.field(**{key: it for key, it in given.items() if it is not dataclasses.MISSING})
    return specs


def _attrs_fields(kind: Any, mode: Mode) -> dict[str, Any]:
    import attr

    def spec(default: Any) -> Any:
        if isinstance(default, (list, dict, set)):  # msgspec refuses a mutable default.
            return msgspec.field(default_factory=default.copy)
        if not hasattr(default, "takes_self"):
            return msgspec.field(default=msgspec.NODEFAULT if default is attr.NOTHING else default)
        # For NOTHING, the class calls a factory that needs the instance.
        return msgspec.field(default_factory=(lambda: attr.NOTHING) if default.takes_self else default.factory)

    names = field_names(kind) if mode == "output" else [field.name for field in attr.fields(kind) if field.init]
    return {name: spec(getattr(attr.fields(kind), name).default) for name in names or ()}


def _struct_twin(kind: Any, adapted: dict[str, Any], mode: Mode) -> Any:
    is_struct = _is_struct(kind)
    read_fields = _dataclass_fields if dataclasses.is_dataclass(kind) else _attrs_fields
    specs = _struct_fields(kind) if is_struct else read_fields(kind, mode)
    fields = [(name, adapted.get(name, Any), spec) for name, spec in specs.items()]
    kept = ("tag", "tag_field", "forbid_unknown_fields", "array_like", "omit_defaults") if is_struct else ()
    options = {key: getattr(kind.__struct_config__, key) for key in kept}
    doc = None if (kind.__doc__ or "").startswith(f"{kind.__name__}(") else kind.__doc__  # A dataclass makes one up.
    return msgspec.defstruct(kind.__name__, fields, kw_only=True, namespace={"__doc__": doc}, **options)


def _alias_settings(node: Node) -> set[bool]:
    """Return whether each outermost pydantic model in a type is written by its aliases."""
    return {writes_aliases(part.kind) for part in node.parts() if part.is_model}
