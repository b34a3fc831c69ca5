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
# These are compiled on first use, since most programs never trace.
_SECRET_NAME = (
    r"(?i)authorization|cookie|secret|passw|credential|(api|private|access).?key|requestState|(?<!progress)token$"
)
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
            text = msgspec.json.encode(_blanked(msgspec.json.decode(data))).decode()
            return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}… ({len(data)} bytes)"
    except (ValueError, RecursionError):
        return f"({len(data)} bytes that are not JSON)"
    return f"({len(data)} bytes)"


def _blanked(node: Any) -> Any:
    if isinstance(node, list):
        return [_blanked(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        name: _BLANK if isinstance(value, str) and re.search(_SECRET_NAME, name) else _blanked(value)
        for name, value in node.items()
    }
