"""Blanking parts of JSON so that it stays JSON, with the same types, and with every other byte as it was."""

import base64
import json
import re
from typing import Any

import msgspec

BLANK = "[hidden]"
"""What stands in the place of a secret."""

_TOKEN = rb'(?s)("(?:[^"\\]++|\\.)*+")(\s*+:)?|-?[0-9][0-9.eE+-]*+'
_PIECE = rb'(?s)(?:"(?:[^"\\]++|\\.)*+"(?:\s*+:)?|[^"]++){1,64}'  # Some whole tokens.
_FIELD_NAME = rb'"[$A-Za-z_]{1,20}"'
# The values of these fields say how to read the others.
_KIND_FIELDS = (b'"type"', b'"role"', b'"mimeType"', b'"mode"', b'"resultType"')
_KIND = rb'"[a-z_/]{1,16}"'
DEEPEST = 8  # JSON in a string that lies deeper than this is treated as plain text.


class Blanker:
    """Blanks whatever a subclass finds. A string keeps its other text, and a number becomes 0."""

    def may_be_in(self, data: bytes) -> bool:
        """Tell quickly whether encoded JSON may hold something to blank. False is certain."""
        raise NotImplementedError

    def _replace(self, text: str) -> str:
        raise NotImplementedError

    def _skips(self, field: bytes, token: bytes) -> bool:
        return field in _KIND_FIELDS and bool(re.fullmatch(_KIND, token))

    def _is_labelled(self, field: bytes, token: bytes) -> bool:
        """Tell whether a string is a secret only because of the field that it is in."""
        return False

    def in_json(self, data: bytes, depth: int = 0) -> bytes:
        """Return valid JSON with its secrets blanked. If it has none, the result is equal to `data`."""
        if not self._needs_a_look(data):
            return data
        field = b""
        passed: list[bytes] = []  # The pieces since `field` was found.

        def blanked(found: re.Match[bytes]) -> bytes:
            nonlocal field
            string, colon = found.groups()
            if string is None:
                return found[0] if self._replace(number := found[0].decode()) == number else b"0"
            if colon:
                field = string
                return found[0] if re.fullmatch(_FIELD_NAME, string) else self._in_string(string, depth) + colon
            if self._is_labelled(field, string):
                return b'"%s"' % BLANK.encode()
            if field == b'"blob"':
                string = self._in_blob(string, depth)
            return string if self._skips(field, string) else self._in_string(string, depth)

        def blanked_piece(found: re.Match[bytes]) -> bytes:
            """Go through the tokens only where that may change one, which in most of a large result it does not."""
            nonlocal field
            if not self._needs_a_look(b"%b:%b" % (field, found[0])):
                passed.append(found[0])
                return found[0]
            field = _last_field_in(passed) or field
            passed.clear()
            return re.sub(_TOKEN, blanked, found[0])

        return re.sub(_PIECE, blanked_piece, data)

    def _needs_a_look(self, data: bytes) -> bool:
        return self.may_be_in(data) or b'"blob"' in data

    def in_text(self, text: str, depth: int = 0) -> str:
        """Return text with its secrets blanked. Text that is JSON, as a tool's often is, stays JSON."""
        if depth < DEEPEST and text.lstrip().startswith(("{", "[", '"')) and _is_json(text):
            text = self.in_json(text.encode(), depth + 1).decode()
        return self._replace(text)

    def in_value(self, value: Any) -> Any:
        """Return dicts, lists and scalars with their secrets blanked."""
        data = json.dumps(value).encode()
        return value if (blanked := self.in_json(data)) == data else json.loads(blanked)

    def _in_string(self, token: bytes, depth: int) -> bytes:
        if not self.may_be_in(token):
            return token
        # Half of a surrogate pair is valid in JSON, but cannot be encoded.
        text = json.loads(token.decode(errors="replace"), strict=False).encode(errors="replace").decode()
        return token if (blanked := self.in_text(text, depth)) == text else msgspec.json.encode(blanked)

    def _in_blob(self, token: bytes, depth: int) -> bytes:
        """Blank the text of a resource that was sent in base64. Binary data stays as it is."""
        try:
            text = base64.b64decode(json.loads(token)).decode()
        except ValueError:
            return token
        return token if (blanked := self.in_text(text, depth)) == text else b'"%s"' % base64.b64encode(blanked.encode())


def _last_field_in(pieces: list[bytes]) -> bytes | None:
    tokens = (token for piece in reversed(pieces) for token in reversed(re.findall(_TOKEN, piece)))
    return next((string for string, colon in tokens if colon), None)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
