"""Finding known values, however JSON, a URL or XML has escaped them."""

import json
import re
from collections.abc import Iterable

from .blanking import BLANK, Blanker
from .credentials import SHORTEST, is_credential_name, is_ordinary

_MOST_LATER = 32  # So many values are remembered of those that come and go, as access tokens do.
# No encoder has to escape these characters, but JSON allows it.
_PLAIN_RUN = r"[A-Za-z0-9._-]+"
_ESCAPED_PLAIN = re.compile(rb"u00(?:2[deDE]|3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|5[fF])")
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_WORD_START = r"(?:(?<![\w-])(?<!\d\.)|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_WORD_END = r"(?![\w-]|\.\d)"
# A scheme, a URL's user, or a name. A quoted name needs a quoted value, since a number in JSON must stay one.
_LABEL = (
    r"(?P<label>(?i:bearer) +|://[^\s:/@]*+:"
    r"""|(?<![\w.-])(?P<name>[\w.-]++)(?:\\*+["'] *+[=:] *+\\*+["']| *+[=:] *+\\*+["']?))"""
)


class Secrets(Blanker):
    """Blanks some values. It is false while it has none.

    A short value is blanked where it is a whole word, and an ordinary one where it follows a credential's label.
    """

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._first = {value for value in values if value}
        self._later: dict[str, None] = {}
        self._index()

    def __bool__(self) -> bool:
        return bool(self._anchors)

    @property
    def values(self) -> list[str]:
        """The values that are blanked now."""
        return self._values

    def add(self, values: Iterable[str]) -> None:
        """Blank these values too. Of those that are added, the ones that were added longest ago are forgotten."""
        given = dict.fromkeys(value for value in values if value and value not in self._first)
        is_new = not given.keys() <= self._later.keys()
        later = [*(value for value in self._later if value not in given), *given]
        self._later = dict.fromkeys(later[-max(_MOST_LATER, len(given)) :])
        if is_new:
            self._index()

    def _index(self) -> None:
        """Find each value's longest plain run. That is the same in every usual escaping, so it is cheap to look for."""
        self._values = sorted({*self._first, *self._later}, key=len, reverse=True)
        self._anchors = [max(re.findall(_PLAIN_RUN, value), key=len, default="").encode() for value in self._values]
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._ordinary = {json.dumps(value).encode() for value in self._values if is_ordinary(value)}

    def _is_labelled(self, field: bytes, token: bytes) -> bool:
        return token in self._ordinary and is_credential_name(field[:100].decode(errors="replace"))

    def may_be_in(self, data: bytes) -> bool:
        """Tell quickly whether encoded JSON may hold one of the values. False is certain."""
        for anchor in self._anchors:
            if anchor in data:
                return True
        return b"\\u00" in data and _ESCAPED_PLAIN.search(data) is not None

    def _replace(self, text: str) -> str:
        data = text.encode(errors="replace")
        is_disguised = _ESCAPED_PLAIN.search(data) is not None
        for value, anchor in zip(self._values, self._anchors, strict=True):
            if is_disguised or anchor in data:
                if value not in self._patterns:
                    self._patterns[value] = re.compile(_pattern_for(value))
                text = self._patterns[value].sub(_blank_if_labelled if is_ordinary(value) else BLANK, text)
        return text


def _pattern_for(value: str) -> str:
    spelled = "".join(map(_spellings, re.findall(r"(?s)\\+|.", value)))
    if is_ordinary(value):
        return _LABEL + spelled + _WORD_END
    return spelled if len(value) >= SHORTEST else _WORD_START + spelled + _WORD_END


def _blank_if_labelled(found: re.Match[str]) -> str:
    return found["label"] + BLANK if found["name"] is None or is_credential_name(found["name"][-100:]) else found[0]


def _spellings(character: str) -> str:
    """Return a pattern for a character as it is, and as URLs, XML and JSON within JSON may escape it.

    A run of backslashes counts as one character. Each may be doubled, so one by one they would match in too many ways.
    That run also takes the backslash of an escape that follows it, which is therefore optional.
    """
    if character[0] == "\\":
        return rf"(?i:\\u005c|%(?:25)?5c|&#x0*5c;|&#0*92;|\\){{{len(character)},{8 * len(character) + 7}}}+"
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    in_json = "".join(rf"\\{{0,8}}+u{unit}" for unit in units)
    if re.fullmatch(_PLAIN_RUN, character):
        return f"(?:{re.escape(character)}|(?i:{in_json}))"
    code, plain = ord(character), "[ +]" if character in " +" else re.escape(character)
    if character in _SHORT_ESCAPES:
        plain = f"[{character}{_SHORT_ESCAPES[character]}]"
    in_url = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="replace"))
    return rf"(?:(?i:{in_url}|{in_json}|&#x0*{code:x};|&#0*{code};)|\\{{0,8}}+{plain})"
