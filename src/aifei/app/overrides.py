"""`AIFEI_<PATH>` variables as layers. An underscore may end a name or sit inside one: the schema tells which."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from aifei.app.binding import merge, normalise
from aifei.app.sections import DOCUMENTS, TEXTS, Section, fields_of, is_section, spellings_of, squash
from aifei.documents import ConfigError, Pairs, Text, parse_yaml
from aifei.spelling import suggest

MAX_NAME = 512


def spell(name: str) -> str:
    """Return a key or a name as it is written in a variable."""
    return re.sub(r"\W", "_", name).upper()


def apply_overrides(
    tree: Any, root: type[Section], prefix: str, environ: Mapping[str, str], only_under: str = ""
) -> None:
    """Merge the variables that name a key into a tree. Raises `ConfigError` for one that names none, or two."""
    start = f"AIFEI_{spell(prefix)}_"
    for variable in sorted(name for name in environ if name.startswith(start + only_under)):
        if not environ[variable] and "_SERVER_AUTH_" not in variable:  # Ignoring an empty token would admit everyone.
            continue
        words = variable.removeprefix(start).split("_")
        readings = list(_readings(words, root, tree)) if len(variable) <= MAX_NAME else []
        if not readings:
            nearest = suggest(variable, (start + name for name in _variables(root, tree)))
            raise ConfigError(f"{variable} names no key" + (f"; {nearest}" if nearest.endswith("?") else ""))
        if len(readings) > 1:
            paths = " or ".join(".".join([prefix, *keys]) for keys, _ in readings)
            raise ConfigError(f"{variable} could mean {paths}; rename one of them")
        (keys, kind), value = readings[0], environ[variable]
        structured = kind not in (*TEXTS, *DOCUMENTS) and value.lstrip().startswith(("[", "{"))
        node = parse_yaml(value, variable) if structured else Text(value, variable)
        for key in reversed(keys):
            node = Pairs([(Text(key, variable), node)])
        merge(tree, normalise(node, root, prefix, variable))


def _readings(words: list[str], kind: Any, tree: Any, parent: str = "") -> Iterator[tuple[list[str], Any]]:
    """Yield each path of keys that the words can stand for, with the type at its end."""

    def through(key: str, used: int, inner: Any) -> list[tuple[list[str], Any]]:
        return [([key, *keys], last) for keys, last in _readings(words[used:], inner, (tree or {}).get(key), key)]

    heads = ["_".join(words[:used]) for used in range(1, len(words) + 1)]
    if not words:
        yield [], kind
    elif is_section(kind):
        for used, head in enumerate(heads, 1):
            field = spellings_of(kind).get(squash(head))
            if field and (found := through(field, used, fields_of(kind)[field])):
                yield from found
                return
    elif get_origin(kind) is dict:
        inner = get_args(kind)[1]
        named = [
            (name, used) for used, head in enumerate(heads, 1) for name in tree or {} if spell(name) == head.upper()
        ]
        if found := [reading for name, used in named for reading in through(name, used, inner)]:
            yield from found
        elif inner in TEXTS:
            yield [("-" if parent == "headers" else "_").join(words)], str
        else:  # It is a new entry, with the shortest name that leaves a key.
            new = (through(head.lower(), used, inner) for used, head in enumerate(heads[:-1], 1) if head)
            yield from next(filter(None, new), [])


def _variables(kind: Any, tree: Any) -> Iterator[str]:
    if is_section(kind):
        children = fields_of(kind)
    else:
        children = dict.fromkeys(tree or {}, get_args(kind)[1]) if get_origin(kind) is dict else {}
    for key, inner in children.items():
        yield spell(key)
        yield from (f"{spell(key)}_{rest}" for rest in _variables(inner, (tree or {}).get(key)))
