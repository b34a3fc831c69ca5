"""The schema of what a function returns, and the check of a returned value against it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, get_args, get_origin

import msgspec

from .encoding import require_finite, strict_json, to_json
from .hints import hints_of, is_pydantic, writes_aliases
from .schema import without_strict_formats
from .trimming import trimmer
from .types import adapt, describe, load_custom
from .validator import ArgumentError, Validator


class Output:
    """Structured output is always an object: any other value travels as `{"result": value}`."""

    def __init__(self, annotation: Any = Any, *, schema: dict[str, Any] | str | None = None) -> None:
        self._validator = None if schema is None else Validator(schema)
        self._adapted = adapt(annotation, "output")
        self._decode = msgspec.json.Decoder(self._adapted, dec_hook=load_custom).decode
        self._dump = _pydantic_dump(annotation)
        self._trim = trimmer(annotation)

    @cached_property
    def _own_schema(self) -> dict[str, Any]:
        return self._validator.schema if self._validator else without_strict_formats(describe(self._adapted))

    @cached_property
    def wraps(self) -> bool:
        """Whether the value travels as `{"result": value}`."""
        schema = self._own_schema
        return schema.get("type", "object" if "properties" in schema else None) != "object"

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The output schema, which is always that of an object."""
        if not self.wraps:
            return {"type": "object"} | self._own_schema
        inner = dict(self._own_schema)
        root: dict[str, Any] = {key: inner.pop(key) for key in ("$schema", "$defs", "definitions") if key in inner}
        return {"type": "object", "properties": {"result": inner}, "required": ["result"], **root}

    def encode(self, value: Any) -> bytes:
        """The value as JSON, unwrapped. Raises `ArgumentError` if it breaks the schema."""
        value = self._trim(value)
        data = self._write(value)
        try:
            if self._dump or self._validator:
                self._validator = self._validator or Validator(self._own_schema)
                self._validator.check_text(data)
            else:
                self._decode(data)
        except (ArgumentError, msgspec.ValidationError) as error:
            if "null" in str(error):  # The null may stand for a number that JSON lacks.
                require_finite(value)
            raise ArgumentError(str(error)) from None
        return data

    def _write(self, value: Any) -> bytes:
        if self._dump:
            with contextlib.suppress(ValueError):  # It may hold what only `to_json` can write.
                return strict_json(self._dump(value))
        return to_json(value)


def _pydantic_dump(annotation: Any) -> Callable[[Any], bytes] | None:
    """Return a writer that honours the serializers in an annotation, and writes many models in one step."""

    def mentions_pydantic(part: Any) -> bool:
        is_new = isinstance(part, type) and not is_pydantic(part) and part not in seen
        fields = hints_of(part).values() if is_new and dataclasses.is_dataclass(part) else ()
        seen.append(part)
        return any([is_pydantic(part), *map(mentions_pydantic, [*get_args(part), *fields])])

    seen: list[Any] = []
    if not mentions_pydantic(annotation) or any(get_origin(part) in (Iterable, Iterator) for part in seen):
        return None
    settings = {writes_aliases(part) for part in seen if hasattr(part, "__pydantic_fields__")}
    if len(settings) > 1:  # One step cannot write some models by alias and others by name.
        return None
    import pydantic

    try:
        return functools.partial(pydantic.TypeAdapter(annotation).dump_json, by_alias=all(settings), warnings=False)
    except pydantic.PydanticUserError:  # it also holds something that only msgspec knows
        return None
