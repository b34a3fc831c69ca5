"""Checking values against a hand-written JSON Schema."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec

from ..spelling import did_you_mean, listed

_BACKTRACK_LIMIT = 100_000


class ArgumentError(ValueError):
    """A value does not fit its type or schema. The message is one line that a model can act on."""

    def __init__(self, message: str) -> None:
        line = " ".join(message.split())
        super().__init__(line if len(line) <= 500 else f"{line[:300]} … {line[-195:]}")


def unknown_name(what: str, name: str, known: list[str]) -> ArgumentError:
    """Return the error for a name that is not among the `known` ones, with a suggestion."""
    hint = did_you_mean(name, known) or (f"The {what}s are: {listed(known)}." if known else f"It takes no {what}s.")
    return ArgumentError(f"Unknown {what} `{name}`. {hint}")


class Validator:
    """A compiled schema. It never fetches a `$ref`, and a pattern that backtracks without end fails quickly."""

    def __init__(self, schema: Mapping[str, Any] | str) -> None:
        import jsonschema_rs

        try:
            self.schema: dict[str, Any] = (
                msgspec.json.decode(schema, type=dict) if isinstance(schema, str) else dict(schema)
            )
            patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=_BACKTRACK_LIMIT)
            self._options: dict[str, Any] = {"offline": True, "pattern_options": patterns}
            self._compiled = jsonschema_rs.validator_for(self.schema, **self._options)
        except ValueError as error:
            raise ValueError(f"Invalid JSON Schema: {getattr(error, 'message', error)}") from None

    @cached_property
    def _for_text(self) -> Any:
        import jsonschema_rs

        return jsonschema_rs.JsonTextValidator(self.schema, **self._options)

    def check_text(self, data: bytes) -> None:
        """Like `check`, but builds Python objects only to explain a failure."""
        if not self._for_text.is_valid(data):
            self.check(msgspec.json.decode(data))

    def check(self, value: Any) -> None:
        """Raise `ArgumentError` if the value breaks the schema."""
        try:
            self._compiled.validate(value)
        except ValueError as error:
            path = ".".join(map(str, getattr(error, "instance_path", ())))
            message = getattr(error, "message", str(error))
            raise ArgumentError(f"{message} - at `$.{path}`" if path else message) from None
