"""Keeping credentials out of a lock, since an upstream may repeat one in a description or a default."""

from typing import Any

from ....redaction import BLANK, Blanker, Secrets

_FREE_TEXT = ("instructions", "title", "description", "default", "examples", "example")


def without_secrets(value: Any, secrets: Secrets) -> Any:
    """Return JSON with each secret blanked. A default that holds one is left out, since a blank would be wrong."""
    return _without_blank_defaults(secrets.in_value(value))


def without_matches(value: Any, patterns: Blanker) -> Any:
    """Blank the patterns of `redact` in JSON's words and defaults. To blank a name or a choice would break its tool."""

    def blanked(value: Any) -> Any:
        if isinstance(value, list):
            return [blanked(item) for item in value]
        if not isinstance(value, dict):
            return value
        free = {key for key in _FREE_TEXT if key in value and not isinstance(value[key], dict)}
        return {key: patterns.in_value(it) if key in free else blanked(it) for key, it in value.items()}

    return _without_blank_defaults(blanked(value))


def _without_blank_defaults(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_blank_defaults(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: _without_blank_defaults(it) for key, it in value.items() if key != "default" or BLANK not in str(it)}
