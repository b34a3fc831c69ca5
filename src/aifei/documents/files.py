"""Reading a file, in the format that its name says."""

import json
from pathlib import Path
from typing import Any

from .errors import ConfigError, not_utf8
from .jsonc import parse_json
from .toml import parse_toml
from .yaml_tree import parse_yaml

MAX_BYTES = 16 << 20
_PARSERS = {".json": parse_json, ".jsonc": parse_json, ".code-workspace": parse_json, ".toml": parse_toml}


def read_text(file: Path) -> tuple[str, str]:
    """Return a file's text and its encoding. Raises `ConfigError`."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except ValueError as error:  # The name holds a character that no file's name can.
        raise ConfigError(f"{str(file)!r}: {error}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{file}: larger than {MAX_BYTES >> 20} MiB")
    try:
        return data.decode(encoding := json.detect_encoding(data)), encoding
    except UnicodeDecodeError as error:
        raise not_utf8(str(file), error) from None


def is_yaml(file: Path) -> bool:
    """Tell whether `read` takes a file for YAML, as it does with any name that does not say JSON or TOML."""
    return file.suffix.lower() not in _PARSERS


def read(file: Path) -> Any:
    """Read a JSON, TOML or YAML file as a tree. Raises `ConfigError`."""
    parse = _PARSERS.get(file.suffix.lower(), parse_yaml)
    return parse(read_text(file)[0], str(file), file.absolute())
