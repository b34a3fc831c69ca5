"""The wire trace: each message at either end, on the `aifei.wire` logger at the level DEBUG, without credentials."""

import logging
import re
from collections.abc import Mapping
from logging import DEBUG
from typing import Any

import msgspec

_log = logging.getLogger("aifei.wire")
_MOST_SHOWN = 4000
_MOST_PARSED = 1 << 20
_BLANK = "***"
# This is compiled on first use, since most programs never trace.
_HARMLESS_HEADER = r"(?i)accept|content-(type|length)|host|user-agent|mcp-(protocol-version|method|name)"


def enabled() -> bool:
    """Tell whether to call `trace`. Only a level that is set on this very logger counts, since messages hold data."""
    return _log.level == DEBUG


def trace(direction: str, peer: object, data: bytes, headers: Mapping[str, str] | None = None) -> None:
    """Log one message. `direction` is "sent" or "received", and `peer` names the other end."""
    shown = {name: value if re.fullmatch(_HARMLESS_HEADER, name) else _BLANK for name, value in (headers or {}).items()}
    text = f"{direction} {'to' if direction == 'sent' else 'from'} {peer}: {_without_secrets(data)} {shown or ''}"
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    _log.debug("%s", text.rstrip())


def _without_secrets(data: bytes) -> str:
    try:
        if len(data) <= _MOST_PARSED:
            text = msgspec.json.encode(blanked(msgspec.json.decode(data))).decode()
            return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}… ({len(data)} bytes)"
    except (ValueError, RecursionError):
        return f"({len(data)} bytes that are not JSON)"
    return f"({len(data)} bytes)"


def blanked(node: Any, is_secret: bool = False) -> Any:
    """Return decoded JSON with `***` for each value under a name that is a credential's."""
    if isinstance(node, list):
        return [blanked(item, is_secret) for item in node]
    if isinstance(node, dict):
        return {name: blanked(value, is_secret or _is_secret(name)) for name, value in node.items()}
    if is_secret and node is not None and not isinstance(node, bool):
        return _BLANK
    return _blanked_text(node) if isinstance(node, str) else node


def _is_secret(name: str) -> bool:
    from .redaction import is_credential_name

    return name == "requestState" or is_credential_name(name)  # Whoever has that state can answer for the user.


def _blanked_text(text: str) -> str:
    """A tool's result repeats its structured content as JSON in a text."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        value = msgspec.json.decode(text)
    except ValueError:
        return text
    return text if (shown := blanked(value)) == value else msgspec.json.encode(shown).decode()
