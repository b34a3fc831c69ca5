"""A function's signature as a JSON Schema, and arguments checked against it."""

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, MutableMapping
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any

import msgspec

from .. import concurrency
from .annotations import Form, Node, is_record, resolve
from .dependencies import Dependencies, Depends, Overrides, marker_of, stands_for
from .encoding import arguments_json, to_json
from .hints import aliases_of, is_pydantic, is_typed_dict, parameters_of, signature_of
from .numbers import require_unrounded
from .output import Output
from .schema import admits
from .trimming import Trim, trimmer, unchanged
from .types import adapt, describe, load_custom
from .validator import ArgumentError, Validator, unknown_name

# Sections of a docstring, in Google, NumPy and reST style. The parameters move into the schema.
_PARAMETER_SECTION = r"""(?mx)
    ^(?:Args|Arguments|Parameters|Params):[ ]*\n (?:\n*[ \t].*\n)+ \n?
  | ^Parameters\n-+\n (?:\n*[ \t].*\n | \n*[\w*, ]+[ ]:.*\n | [\w*]+\n(?=[ \t]))+ \n?
  | ^:(?:param|parameter|arg|type)[ ].*\n (?:[ \t].*\n)*
"""
_RESULT_SECTION = r"""(?mx)
    ^(?:Returns?|Yields?|Raises):(?:[ ]*\n (?:\n*[ \t].*\n)+ | [ ]+\S.*\n (?:[ \t].*\n)*) \n?
  | ^(?:Returns|Yields|Raises)\n-+\n (?:.+\n | \n+[ \t].*\n | \n+(?!.*\n-+\n).+\n(?=[ \t]))+ \n?
  | ^:(?:returns?|rtype|yields?|raises?)\b[^:\n]*:.*\n (?:[ \t].*\n)*
"""
_FOR_DEPENDENCIES = "for dependencies"  # Stands for the injected parameter if only dependencies may want it.
_NO_OVERRIDES: Overrides = {}
_ENCODED = (msgspec.Raw, bytes)
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ToolError(Exception):
    """Raise this to fail with a text that the caller may read. The text of any other exception is only logged."""


class Function:
    """A callable with a name, a description and checked arguments.

    With `schema`, the function takes the checked arguments as one dict, or as `**kwargs`. A parameter annotated with
    `inject` is left out of the schema, and named by `injected`, for the caller to fill. One with `Depends` is
    left out too, and `start` fills it. `ignore_unknown` drops arguments that the function does not take.

    Raises TypeError for a signature that cannot be served.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        schema: Mapping[str, Any] | str | None = None,
        inject: type | None = None,
        ignore_unknown: bool = False,
    ) -> None:
        self.function = function
        self.is_async = concurrency.is_async(function)
        self._source: Any = function
        while isinstance(self._source, functools.partial):
            self._source = self._source.func
        self.name: str = getattr(self._source, "__name__", type(self._source).__name__)
        self.injected: str | None = None
        self.splits_docstring = True  # False leaves the section on parameters in the description.
        self.describes_results = False  # True leaves the sections on results and exceptions there.
        if isinstance(schema, str) and not schema.strip():
            schema = {"type": "object", "properties": {}}
        self._validator = None if schema is None else Validator(schema)
        self._trims: dict[Any, Trim] = {}
        self._ignore_unknown = ignore_unknown
        self._dependencies: Dependencies | None = None
        self._takes_extras = self._may_round = False
        self._defaults: dict[str, Any] = {}
        self._synonyms: dict[str, str] = {}  # For each further alias of a parameter, the name in the schema.
        try:
            parameters = self._read_signature(inject)
            self.parameters = [parameter.name for parameter, _ in parameters]
            if self._validator is None:
                self._build_decoder(parameters)
            elif self._validator.schema.setdefault("type", "object") != "object":
                raise TypeError('its schema must have "type": "object"')
            else:
                self._require_room(parameters, self._validator.schema.get("properties", {}))
        except (TypeError, NameError) as error:
            raise TypeError(f"Cannot use {self.name}(): {error}") from None
        self.is_direct = self.is_async and not self.injected  # `start` would do no more than call it.

    def _require_room(self, parameters: list[tuple[inspect.Parameter, Node]], names: Mapping[str, Any]) -> None:
        """Raise TypeError unless the function can be given the arguments of a schema that has these properties."""
        if parameters:
            name, hint = parameters[0][0].name, parameters[0][1]
            # An unannotated parameter with the name of a property expects that property, and not the dict.
            fits = len(parameters) == 1 and _takes_dict(hint) and not (hint.kind is Any and name in names)
        else:
            fits = self._takes_extras or not names
        if not fits:
            raise TypeError("with a schema of its own, it takes the arguments as one dict, or as `**kwargs`")
        if not parameters and (taken := [name for name in names if name in self._reserved]):
            raise TypeError(f"`{taken[0]}` is both in its schema and a parameter that the server fills")

    def _read_signature(self, inject: type | None) -> list[tuple[inspect.Parameter, Node]]:
        source = self._source
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise TypeError("it is a generator; return the whole result")
        hints = signature_of(source)[1]
        returns = Any if isinstance(source, type) else hints.get("return", Any)
        self.returns = resolve(returns, getattr(source, "__module__", ""))
        # Names that are local to a factory can be found only while it runs.
        list(self.returns.parts(into=lambda record: "<locals>" in record.kind.__qualname__))
        bound = getattr(self.function, "keywords", {})  # what a partial fixed is not the caller's to see or change
        parameters = []
        needs: dict[str, Depends] = {}
        for name, parameter in parameters_of(self.function).items():
            hint = resolve(hints.get(name, Any))
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"`{name}` cannot be passed by name")
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_extras, self._extras = not bound, dict[str, adapt(hint, "arguments")]  # type: ignore[misc]
            elif name not in bound and (marker := marker_of(parameter, hint)):
                needs[name] = marker
            elif inject and stands_for(hint, inject):
                self.injected = name
            elif inject and name == "ctx" and name not in hints and name not in bound:
                raise TypeError(f"annotate `ctx` with {inject.__name__}, or it would be an argument for the caller")
            elif inject and _is_foreign_context(hint):
                raise TypeError(f"`{name}` is annotated with another library's Context; import Context from aifei.mcp")
            elif name not in bound:
                parameters.append((parameter, hint))
        if needs:
            self._dependencies = Dependencies(needs, inject)
            self.injected = self.injected or _FOR_DEPENDENCIES
        return parameters

    @property
    def required(self) -> set[str]:
        """The parameters that have no default."""
        return {field.name for field in msgspec.structs.fields(self._struct) if field.required}

    def _build_decoder(self, parameters: list[tuple[inspect.Parameter, Node]]) -> None:
        fields: list[Any] = []
        for parameter, hint in parameters:
            name, default, alias = parameter.name, parameter.default, None
            if hasattr(default, "is_required") and is_pydantic(default):  # x: int = Field(...)
                hint, default = resolve(Annotated[hint.written, default]), parameter.empty
            spec: dict[str, Any] = {}
            for note in hint.notes:
                if hasattr(note, "is_required") and is_pydantic(note):
                    if aliases := aliases_of(note):
                        alias = aliases[0]
                        self._synonyms |= dict.fromkeys(aliases[1:], alias)
                    if note.default_factory:
                        spec = {"default_factory": note.default_factory}
                    elif not note.is_required():
                        default = note.default
            if default is not parameter.empty:
                self._defaults[alias or name] = default
                plain = default is None or type(default) in (str, int, float, bool)
                spec = {"default": default} if plain else {"default_factory": functools.partial(_fresh, default)}
            fields.append((name, adapt(hint, "arguments"), msgspec.field(**spec, name=alias)))
        self._struct = msgspec.defstruct(
            "Arguments",
            fields,
            kw_only=True,
            forbid_unknown_fields=not (self._takes_extras or self._ignore_unknown),
            gc=False,
        )
        kinds = [part.kind for _, hint in parameters for part in hint.parts(into=lambda record: True)]
        self._may_round = float in kinds or (int in kinds and any(map(is_record, kinds)))
        self._float_hook = _exact_number if Decimal in kinds else None
        self._decode = msgspec.json.Decoder(self._struct, dec_hook=load_custom, float_hook=self._float_hook).decode

    @cached_property
    def _docs(self) -> tuple[str | None, dict[str, str]]:
        text = inspect.getdoc(self._source)
        if not text or "\n" not in text or not self.splits_docstring:
            return text or None, {}
        import docstring_parser

        parsed = docstring_parser.parse(text)
        described = {entry.arg_name: entry.description for entry in parsed.params if entry.description}
        kept = re.sub(_PARAMETER_SECTION, "", text + "\n") if described else text + "\n"
        if self.describes_results:
            return kept.strip() or None, described
        # A docstring that says only what is returned has no other words for the tool.
        return re.sub(_RESULT_SECTION, "", kept).strip() or kept.strip() or None, described

    @property
    def description(self) -> str | None:
        """The docstring, without its sections on parameters, results and exceptions."""
        return self._docs[0]

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        if self._validator:
            return self._validator.schema
        schema = describe(self._struct)
        if not schema.get("required"):
            schema.pop("required", None)
        for name, key in zip(self._struct.__struct_fields__, self._struct.__struct_encode_fields__, strict=True):
            entry = schema["properties"][key]
            if name in self._docs[1]:
                entry.setdefault("description", self._docs[1][name])
            if key in self._defaults:
                with contextlib.suppress(TypeError):  # a default with no JSON form is still a default
                    entry["default"] = msgspec.json.decode(to_json(self._defaults[key]))
        return schema

    @cached_property
    def output(self) -> Output | None:
        """The structured form of the return annotation. Text, and what is not annotated, have none."""
        returns = self.returns
        members = [each.written for each in (returns.arguments if returns.form is Form.UNION else [returns])]
        if returns.form is Form.TEXT or Any in members or all(each in (str, bytes, type(None)) for each in members):
            return None
        try:
            return Output(self.returns)
        except (TypeError, NameError):
            return None

    @cached_property
    def plain_results(self) -> set[type] | None:
        """Which of `str`, `bytes` and None's type the return annotation allows. None if it allows anything else."""
        kinds = {each.kind for each in self.returns.alternatives() if each.form not in (Form.UNION, Form.ALIAS)}
        return kinds if kinds <= {str, bytes, type(None)} else None

    def trim(self, value: Any, keep: type | tuple[type, ...] = ()) -> Any:
        """Return a result without the fields that the return annotation lacks.

        Instances of `keep`, such as content blocks, pass as they are, alone or in a list. Raises TypeError if it cannot
        be told which fields may be sent.
        """
        if (trim := self._trims.get(keep)) is None:
            trim = self._trims[keep] = trimmer(self.returns, keep)
        if trim is unchanged or isinstance(value, keep):
            return value
        if isinstance(value, (list, tuple)) and any(isinstance(item, keep) for item in value):
            others = trim([None if isinstance(item, keep) else item for item in value])
            return [item if isinstance(item, keep) else cut for item, cut in zip(value, others, strict=True)]
        return trim(value)

    def bind(self, arguments: Mapping[str, Any] | bytes | msgspec.Raw, ignore_unknown: bool = False) -> dict[str, Any]:
        """Return keyword arguments for the function, from a JSON object. Raises `ArgumentError`.

        `ignore_unknown` does for one call what the constructor's does for all.
        """
        try:
            data = arguments if isinstance(arguments, _ENCODED) else arguments_json(arguments)
            bound = None
            if self._validator is None and not self._takes_extras and not self._synonyms:
                try:  # noqa: SIM105
                    bound = msgspec.structs.asdict(self._decode(data))
                except msgspec.ValidationError:
                    pass
            if bound is None:
                bound = self._bind_leniently(_decode_object(data), ignore_unknown or self._ignore_unknown)
                require_unrounded(data, bound)
            elif self._may_round:
                require_unrounded(data, bound)
            return bound
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ArgumentError(str(error)) from None

    @cached_property
    def _reserved(self) -> set[str | None]:
        """The names that `**kwargs` must not bring, because they belong to other parameters."""
        return {*self.parameters, *(self._dependencies.needs if self._dependencies else ()), self.injected}

    def _bind_leniently(self, given: dict[str, msgspec.Raw], ignore_unknown: bool) -> dict[str, Any]:
        """Mend what models commonly get wrong: JSON text for a list or a number, and null for 'not given'."""
        properties, required = self.input_schema.get("properties", {}), self.input_schema.get("required", ())
        for synonym, name in self._synonyms.items():
            if synonym in given and synonym not in properties and name not in given:
                given[name] = given.pop(synonym)
        for name, raw in list(given.items()):  # all else stays raw, so that no number loses digits
            first = bytes(memoryview(raw)[:1])
            if first == b"n" and name not in required and not admits(properties.get(name), "null"):
                del given[name]
            elif first == b'"' and not admits(properties.get(name), "string"):
                with contextlib.suppress(msgspec.DecodeError):
                    given[name] = msgspec.json.decode(msgspec.json.decode(raw), type=msgspec.Raw)
        unknown = [name for name in given if name not in properties]
        if self._validator:
            return self._bind_to_schema(self._validator, given, unknown, ignore_unknown)
        refused = [name for name in unknown if not self._takes_extras or name in self._reserved]
        if refused and not ignore_unknown:
            raise unknown_name("argument", refused[0], list(properties))
        unknown = [name for name in unknown if self._takes_extras and name not in self._reserved]
        extras = self._read({name: given[name] for name in unknown}, self._extras) if unknown else {}
        known = {name: raw for name, raw in given.items() if name in properties}
        return {**extras, **msgspec.structs.asdict(self._read(known, self._struct))}

    def _read(self, given: dict[str, msgspec.Raw], kind: Any) -> Any:
        decoder = msgspec.json.Decoder(kind, strict=False, dec_hook=load_custom, float_hook=self._float_hook)
        return decoder.decode(to_json(given))

    def _bind_to_schema(
        self, validator: Validator, given: dict[str, msgspec.Raw], unknown: list[str], ignore_unknown: bool
    ) -> dict[str, Any]:
        schema = validator.schema
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            refused = set(unknown)
        elif self.parameters:
            refused = set()
        else:
            refused = {name for name in unknown if not self._takes_extras or name in self._reserved}
        if refused and not ignore_unknown:
            raise unknown_name("argument", min(refused), list(schema.get("properties", ())))
        arguments: dict[str, Any] = msgspec.json.decode(to_json({n: it for n, it in given.items() if n not in refused}))
        validator.check(arguments)
        return dict.fromkeys(self.parameters, arguments) if self.parameters else arguments

    @property
    def may_use_threads(self) -> bool:
        """Whether it is a plain function, or has dependencies, which may be plain ones."""
        return not self.is_async or self._dependencies is not None

    def start(
        self,
        arguments: dict[str, Any],
        threads: concurrency.Threads = concurrency.threads,
        overrides: Overrides = _NO_OVERRIDES,
    ) -> Awaitable[Any]:
        """Call with what `bind` gave. A plain function runs in one of `threads`; if they are busy, this raises."""
        if self._dependencies:
            injected = arguments.pop(_FOR_DEPENDENCIES, arguments.get(self.injected or ""))
            return self._dependencies.call(functools.partial(self.function, **arguments), injected, overrides, threads)
        if self.is_async:
            started: Awaitable[Any] = self.function(**arguments)
            return started
        return _value_of(threads.run(lambda: self.function(**arguments)))


async def _value_of(running: Awaitable[Any]) -> Any:
    return await concurrency.resolve(await running)


def _exact_number(text: str) -> float | Decimal:
    """Keep the digits that a float would lose. Inside a record, a number is read before its field's type is known."""
    try:
        exact = Decimal(text)
    except ArithmeticError:
        raise ValueError("Number out of range") from None
    return float(text) if Decimal(repr(float(text))) == exact else exact


def _takes_dict(hint: Node) -> bool:
    kinds = (each.kind for each in hint.alternatives())
    return any(is_typed_dict(kind) or kind in (Any, dict, Mapping, MutableMapping, object) for kind in kinds)


def _fresh(default: Any) -> Any:
    """One caller's changes to a default must not reach the next."""
    return copy.deepcopy(default) if isinstance(default, (list, dict, set)) else default


def documented_methods(instance: object) -> Iterator[Callable[..., Any]]:
    """Each public method that the object's own class defines and documents."""
    for name, member in vars(type(instance)).items():
        function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
        if not name.startswith("_") and inspect.isfunction(function) and function.__doc__:
            yield getattr(instance, name)


def _is_foreign_context(node: Node) -> bool:
    """Tell whether a ported function still names its old library's context, which would become an argument."""
    return any(
        base.__name__ == "Context" and base.__module__.partition(".")[0] in ("mcp", "fastmcp")
        for alternative in node.alternatives()
        for base in getattr(alternative.kind, "__mro__", ())
    )
