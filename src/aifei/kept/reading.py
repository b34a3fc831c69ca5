"""Reading a kept text: by a query, by matching lines or items, or page by page."""

import re
import time
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta

from ..functions import ToolError
from .query import check_time, search
from .values import as_json, field_name, lines_of, parsed, start_of

_SECONDS = 5
_MOST_PAGE_BYTES = 8000
_LEAST_PAGE_BYTES = 500
_FOOTER_BYTES = 120
_LONGEST_MATCH = 500  # Of a longer line or item, only the part that matches is shown.
_LONGEST_FIND = 200


def read_result(
    id: str,
    query: Annotated[str, "Optional JMESPath. A text is an array of lines."] = "",
    find: Annotated[str, "A word to search for."] = "",
    offset: Annotated[int, Meta(ge=0)] = 0,
) -> None:
    """Search or read a result that was not shown in full."""


def read(text: str, limit: int, query: str = "", find: str = "", offset: int = 0) -> str:
    """Return one page of a text, or of what `query` and then `find` select from it. Raises `ToolError`.

    `limit` is the size from which results are kept. This may take seconds, so call it in a thread.
    """
    if query or find:
        try:
            text = _selected(text, query, find, time.monotonic() + _SECONDS)
        except RecursionError:
            raise ToolError("This result is nested too deeply to search. Read it by offset.") from None
    if offset and offset >= len(text):
        raise ToolError(f"The offset is past the end, which is at {len(text)}.")
    size = max(min(limit, _MOST_PAGE_BYTES), _LEAST_PAGE_BYTES) - _FOOTER_BYTES
    page = start_of(text[offset : offset + size], size)
    if (end := offset + len(page)) < len(text):
        return f"{page}\n[{len(text) - end:,} more characters. Repeat this call with offset={end} for the next.]"
    return page


def _selected(text: str, query: str, find: str, deadline: float) -> str:
    data = parsed(text)
    value: Any = lines_of(text) if data is None else data
    if query:
        value = search(query, value, len(text), deadline)
    if find:
        if len(find) > _LONGEST_FIND:
            raise ToolError(f"find has at most {_LONGEST_FIND} characters.")
        matches = list(_Finder(find, deadline).matches(value, ""))
        return "\n".join([f"Matches: {len(matches)}", *matches])
    if data is None and value and isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value if value and isinstance(value, str) else as_json(value)


class _Finder:
    """Finds a text in a value, in upper or lower case. Each match starts with the query that selects it."""

    def __init__(self, wanted: str, deadline: float) -> None:
        self._plain = re.compile(re.escape(wanted), re.IGNORECASE)
        self._forms = {wanted.lower(), as_json(wanted)[1:-1].lower()}  # JSON escapes some characters.
        self._deadline = deadline

    def _is_in(self, text: str) -> bool:
        lowered = text.lower()
        return any(form in lowered for form in self._forms)

    def matches(self, value: Any, path: str) -> Iterator[str]:
        check_time(self._deadline)
        text = value if isinstance(value, str) else as_json(value)
        if not self._is_in(text):
            return
        if len(text) <= _LONGEST_MATCH:
            yield f"{path or '@'}: {text}"
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from self.matches(item, f"{path}[{index}]")
        elif isinstance(value, dict):
            for key, member in value.items():
                yield from self._in_member(key, member, f"{path}.{field_name(key)}".removeprefix("."))
        else:
            yield from self._in_long_text(text, path or "@")

    def _in_member(self, key: str, member: Any, path: str) -> Iterator[str]:
        text = as_json(member)
        if len(text) <= _LONGEST_MATCH:
            if self._is_in(f"{as_json(key)}:{text}") or self._is_in(key):
                yield f"{path}: {text}"
            return
        if self._is_in(key):
            yield f"{path}: {text[:100]}..."
        yield from self.matches(member, path)

    def _in_long_text(self, text: str, path: str) -> Iterator[str]:
        """Yield the line around each match, or a part of that line, with the offset at which it starts."""
        end = 0
        while found := self._plain.search(text, end):
            check_time(self._deadline)
            start, end = max(found.start() - _LONGEST_MATCH // 2, end), found.end() + _LONGEST_MATCH // 2
            start = max(start, text.rfind("\n", start, found.start()) + 1)
            if (line_end := text.find("\n", found.end(), end)) >= 0:
                end = line_end
            yield f"{path} at offset {start}: {text[start:end]}"
