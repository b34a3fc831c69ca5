"""Finding users' patterns with RE2, which cannot backtrack, so that no text can make the search slow."""

import json
import re
from collections.abc import Collection
from typing import Any

import re2  # type: ignore[import-untyped]

from .blanking import BLANK, DEEPEST, Blanker

_ANCHOR = r"(?<!\[)\^|\$|\\[Az]"
_MEDIA = rb'"[A-Za-z0-9+/\\]{200,}+=*"'
_decode = json.JSONDecoder(strict=False).decode


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    return re2.compile(pattern.encode(), options)


def _unescaped(data: bytes) -> bytes:
    """Undo one level of JSON's escapes in all strings at once. Raises `ValueError` for a backslash that begins none."""
    inner = data.replace(b"\\\\", b"\\u005c").replace(b'\\"', b'"').replace(b'"', b'\\"')
    text: str = _decode(f'"{inner.decode(errors="replace")}"')
    return text.encode(errors="replace")


def problem_with(pattern: str) -> str | None:
    """Return why a pattern cannot be used, or None if it can."""
    try:
        return (
            "it matches empty text"
            if _compiled(f"(?:{pattern})").search(b"") or _compiled(pattern).search(b"")
            else None
        )
    except re2.error as error:
        return bytes(error.args[0]).decode(errors="replace")


class Patterns(Blanker):
    """Blanks whatever matches one of some regular expressions."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._each = [_compiled(pattern) for pattern in patterns]
        self._any = _compiled("|".join(f"(?:{pattern})" for pattern in patterns))
        self._is_anchored = any(re.search(_ANCHOR, pattern) for pattern in patterns)

    def may_be_in(self, data: bytes) -> bool:
        """Tell quickly whether encoded JSON may hold a match, also in JSON within JSON. With an anchor, any may."""
        if self._is_anchored:
            return True
        for _ in range(DEEPEST + 1):
            try:
                data = _unescaped(data) if b"\\" in data else data
            except ValueError:
                return True
            if self._any.search(data) is not None:
                return True
            if b"\\" not in data:
                return False
        return True

    def _replace(self, text: str) -> str:
        data = text.encode(errors="replace")
        if self._any.search(data) is None:
            return text
        # Each pattern sees the whole text, so that a match of one does not cut a longer match of another.
        spans = sorted(found.span() for pattern in self._each for found in pattern.finditer(data) if found[0])
        parts, position = [], 0
        for start, end in spans:
            if start >= position:
                parts += [data[position:start], BLANK.encode()]
            position = max(position, end)
        return b"".join([*parts, data[position:]]).decode(errors="replace")

    def _skips(self, field: bytes, token: bytes) -> bool:
        """Also skip images and other base64, in which a pattern would match by chance."""
        return super()._skips(field, token) or (field in (b'"data"', b'"blob"') and bool(re.fullmatch(_MEDIA, token)))
