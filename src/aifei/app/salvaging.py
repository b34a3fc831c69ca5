"""Which changes to a configuration's files can be read, while others are mistakes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aifei.documents import ConfigError, Pairs, Text, read

Documents = Mapping[Path, Any]


class _Edit(NamedTuple):
    """One difference between two readings of a file."""

    file: Path
    keys: tuple[Text, ...]  # These lead to the value. With none, it is the whole document.
    value: Any  # None if the key was removed.


def salvaged(earlier: Documents, check: Callable[[Documents], object]) -> Documents:
    """Return the `earlier` documents with each change since then for which `check` raises no `ConfigError`.

    A key that seems to be only misspelled or misplaced does not count as removed.
    """

    def works(edits: Sequence[_Edit]) -> bool:
        try:
            check(_edited(earlier, edits))
        except ConfigError:
            return False
        return True

    edits: list[_Edit] = []
    for file, document in earlier.items():
        with contextlib.suppress(ConfigError):
            edits += _edits(file, (), document, read(file))
    taken = _accepted([], edits, works)
    # A key is unknown if it is refused even with no value.
    unknown = [it for it in edits if it not in taken and it.keys and it.value is not None]
    unknown = [it for it in unknown if not works([it._replace(value=Text("null", it.keys[-1].origin, plain=True))])]
    unknown = [it for it in unknown if not _has(earlier[it.file], it.keys)]
    if unknown:
        taken = _accepted([], [it for it in edits if not any(_may_be(it, key) for key in unknown)], works)
    return _edited(earlier, taken)


def _may_be(edit: _Edit, unknown: _Edit) -> bool:
    """Tell whether an edit removes a key that now stands, under another name or in another place, as `unknown`."""
    is_near = edit.keys[:-1] == unknown.keys[:-1] or edit.keys[-1:] == unknown.keys[-1:]
    return edit.value is None and edit.file == unknown.file and is_near


def _accepted(taken: list[_Edit], edits: list[_Edit], works: Callable[[Sequence[_Edit]], bool]) -> list[_Edit]:
    """Add to `taken` the edits that work. One may need another, so those left over are tried again."""
    while True:
        more = _by_halves(taken, edits, works)
        if len(more) == len(taken):
            return taken
        taken, edits = more, [it for it in edits if it not in more]


def _by_halves(taken: list[_Edit], edits: list[_Edit], works: Callable[[Sequence[_Edit]], bool]) -> list[_Edit]:
    if not edits or works(taken + edits):
        return taken + edits
    if half := len(edits) // 2:
        return _by_halves(_by_halves(taken, edits[:half], works), edits[half:], works)
    return taken


def _edits(file: Path, keys: tuple[Text, ...], old: Any, new: Any) -> Iterator[_Edit]:
    if old == new:
        return
    if not all(isinstance(it, Pairs) and len(dict(it)) == len(it) for it in (old, new)):
        yield _Edit(file, keys, new)
        return
    before, now = dict(old), dict(new)
    for key in now | before:
        yield from _edits(file, (*keys, key), before.get(key), now.get(key))


def _has(node: Any, keys: Sequence[Text]) -> bool:
    return keys[-1] in functools.reduce(lambda inner, key: dict(inner[key]), keys[:-1], dict(node))


def _edited(documents: Documents, edits: Sequence[_Edit]) -> Documents:
    result = dict(documents)
    for file, keys, value in edits:
        result[file] = _with(result[file], keys, value)
    return result


def _with(node: Any, keys: Sequence[Text], value: Any) -> Any:
    if not keys:
        return value
    members = dict(node)
    members[keys[0]] = _with(members.get(keys[0]), keys[1:], value)
    return Pairs((key, it) for key, it in members.items() if it is not None)
