"""The nodes of a tree: `Text` for a scalar, `Pairs` for a map, and a plain list."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from .errors import ConfigError


class Text(str):
    """A scalar as it was typed."""

    origin: str  # This is a place such as "app.yml:12", or the name of a variable.
    file: Path | None
    plain: bool  # It is unquoted, so it may stand for null, a number or a switch.

    def __new__(cls, text: str, origin: str, file: Path | None = None, plain: bool = False) -> Self:
        """Return the text, with where it was typed."""
        self = super().__new__(cls, text)
        self.origin, self.file, self.plain = origin, file, plain
        return self

    def like(self, text: str) -> "Text":
        """Return other text with the same origin."""
        return Text(text, self.origin, self.file)


class Pairs(tuple[tuple[Text, Any], ...]):
    """A map as written, with its repeated keys and its `<<`."""


def entries(node: Pairs, path: str, rename: Callable[[Text], str] = str) -> dict[str, tuple[Text, Any]]:
    """Return a map's keys and values by name, with `<<` merged in. Raises `ConfigError` for a repeated key."""
    own: dict[str, tuple[Text, Any]] = {}
    inherited: dict[str, tuple[Text, Any]] = {}
    for key, value in node:
        if key.plain and key == "<<":
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, Pairs):
                    raise ConfigError(f"{key.origin}: {path}<<: expected a map")
                inherited = entries(source, path, rename) | inherited
        elif key.plain and ":" in key and value == "":  # {apiKey:secret} is one key, and must not be shown.
            raise ConfigError(f"{key.origin}: {path}{key.partition(':')[0]}: put a space after the colon")
        elif (name := rename(key)) in own:
            raise ConfigError(f"{key.origin}: {path}{key}: given twice (first as {own[name][0]!r})")
        elif name:
            own[name] = key, value
    return inherited | own


def as_tree(value: Any, name: str, file: Path | None) -> Any:
    """Turn what a JSON or TOML parser returns into a tree. Those parsers do not tell the lines."""
    if isinstance(value, Pairs | Text):
        return value
    if isinstance(value, list):
        return [as_tree(item, name, file) for item in value]
    if isinstance(value, dict):
        return Pairs((Text(key, name, file), as_tree(item, name, file)) for key, item in value.items())
    if value is None or isinstance(value, int | float):
        return Text(json.dumps(value), name, file, plain=True)
    return Text(str(value), name, file)
