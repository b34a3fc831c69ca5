"""What a model gets in place of a large result: its size, its shape, and a sample from both ends."""

import itertools
from collections.abc import Sequence
from typing import Any

from .values import as_json, end_of, field_name, parsed, size_of, start_of

_MOST_BYTES = 1500  # A larger outline costs more tokens than the one further read that it might save.
_LEAST_BYTES = 600
_MOST_NOTE_BYTES = 600
_SAMPLED = 20  # The shape of an array is that of so many items from each end.
_MOST_KEYS = 100
_DEEPEST = 5


def separate(texts: Sequence[str], structured: Any = None) -> tuple[str, list[str]]:
    """Return the one text to keep of a result, and its short notes, such as a link to the next page.

    The structured form is kept too, unless a text says the same.
    """
    texts = list(texts)
    if structured is not None:
        members = list(structured.values()) if isinstance(structured, dict) else []
        sole = members[0] if len(members) == 1 else structured
        if not any(_says(text, structured) or _says(text, sole) for text in texts):
            others = [text for text in texts if not any(_says(text, member) for member in members)]
            if _are_notes(others):
                return as_json(structured), others
            return as_json({"text": "\n".join(others), "structured": structured}), []
    largest = max(range(len(texts)), key=lambda index: len(texts[index]))
    others = texts[:largest] + texts[largest + 1 :]
    return (texts[largest], others) if _are_notes(others) else ("\n".join(texts), [])


def _says(text: str, value: Any) -> bool:
    return bool(text == value or (isinstance(value, dict | list) and parsed(text) == value))


def _are_notes(texts: list[str]) -> bool:
    return sum(size_of(text) + 1 for text in texts) <= _MOST_NOTE_BYTES


def outline(text: str, id: str, tool: str, limit: int) -> str:
    """Describe the text that `tool` reads under `id`. `limit` is the size from which results are kept."""
    room = max(min(limit, _MOST_BYTES), _LEAST_BYTES)
    value = parsed(text)
    if value is None:
        lines = text.count("\n") + (not text.endswith("\n"))
        head = f"[Not shown in full: {size_of(text):,} bytes of text, {lines:,} lines."
        head += f' To search it, call {tool} with id="{id}" and find.]'
        room -= size_of(head)
    else:
        head = f"[Not shown in full: {size_of(text):,} bytes of JSON."
        head += f' To see the rest, call {tool} with id="{id}" and a query or find.]'
        head += f"\nShape: {_fitted_shape(value, room * 3 // 5)}"
        room = min(room - size_of(head), room // 5)  # A sample mostly repeats the keys of the shape.
    each = (room - len("\nStart:\n...\nEnd:\n...")) // 2
    return f"{head}\nStart:\n{start_of(text, each)}...\nEnd:\n...{end_of(text, each)}"


def _fitted_shape(value: Any, room: int) -> str:
    """Return the deepest shape that fits. If not even the first level does, it is cut."""
    best = _shape([value], 1, room)
    if size_of(best) > room:
        return start_of(best, room - 3) + "..."
    for depth in range(2, _DEEPEST + 1):
        if size_of(deeper := _shape([value], depth, room)) > room:
            break
        best = deeper
    return best


def _shape(values: list[Any], depth: int, room: int) -> str:
    """Describe the values at one place, to a `depth` of objects. Scalars give "". The work stops past `room`."""
    if objects := [value for value in values if isinstance(value, dict)]:
        return _object_shape(objects, depth, room) if depth else "{}"
    arrays = [value for value in values if isinstance(value, list)]
    if not arrays:
        return ""
    items = [item for array in arrays for item in _ends(array)]
    is_nested = any(isinstance(item, list) for item in items)
    inner = _shape(_ends(items), max(depth - is_nested, 0), room) if depth or not is_nested else ""
    count = f"{len(arrays[0])} items" if len(values) == 1 else ""
    return f"[{count}{' of ' if count and inner else ''}{inner}]"


def _ends(items: list[Any]) -> list[Any]:
    return items if len(items) <= 2 * _SAMPLED else items[:_SAMPLED] + items[-_SAMPLED:]


def _object_shape(objects: list[dict[str, Any]], depth: int, room: int) -> str:
    keys = list(dict.fromkeys(key for each in objects for key in itertools.islice(each, _MOST_KEYS)))
    fields = []
    for key in keys:
        inner = _shape([each[key] for each in objects if key in each], depth - 1, room)
        fields.append(f"{field_name(key)}:{inner}" if inner else field_name(key))
        if (room := room - len(fields[-1])) < 0:
            break
    if (most := max(map(len, objects))) > _MOST_KEYS:
        fields.insert(0, f"({most} keys)")
    return "{" + ",".join(fields) + "}"
