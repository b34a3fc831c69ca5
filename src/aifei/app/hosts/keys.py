"""The keys of a host's map, and what becomes of those that we do not know."""

import difflib
import logging
import re
from typing import Any

from aifei.app.hosts.nodes import is_null, switch
from aifei.app.sections import Section, camel, spellings_of, squash
from aifei.documents import ConfigError, Pairs, Text, entries
from aifei.spelling import suggest

_log = logging.getLogger("aifei.app")

_FORBIDS = re.compile(
    "deny|denied|disable|disallow|exclude|block|blacklist|forbid|restrict|omit|hidden|sandbox|readonly|confirm|approval"
)
_PERMITS = re.compile("allow|enable|include|whitelist|permi[st]|polic[yi]|filter")
_SWITCHES = ("allow", "deny", "disabled", "enabled", "disabledtools", "enabledtools", "includetools", "excludetools")


class Keys:
    """The keys of one map. Each is taken once, in any spelling, and `rest` judges those that are left."""

    def __init__(self, node: Any, path: str, origin: str) -> None:
        if not isinstance(node, Pairs):
            raise ConfigError(f"{origin}: {path}: expected a map of keys and values")
        self.path, self.origin = path, origin
        self._left = entries(node, path + ".", lambda key: "" if is_comment(key) else squash(key))

    def peek(self, name: str) -> Any:
        """Return a key's value, or None if it is absent or null."""
        _, value = self._left.get(squash(name), (None, None))
        return None if is_null(value) else value

    def take(self, *names: str) -> Any:
        """Remove these keys, and return the value of the first that has one, or None."""
        values = [value for name in names if (value := self.peek(name)) is not None]
        for name in names:
            self._left.pop(squash(name), None)
        return values[0] if values else None

    def spread(self, name: str, **renamed: str) -> None:
        """If the value of `name` is a map, put its keys in its place."""
        if isinstance(self.peek(name), Pairs):
            for inner, member in Keys(self.take(name), f"{self.path}.{name}", self.origin)._left.items():
                self._left[renamed.get(inner, inner)] = member

    def error(self, name: str, problem: str) -> ConfigError:
        """Return the error for one of these keys."""
        return ConfigError(f"{self.origin}: {self.path}.{name}: {problem}")

    def rest(self, section: type[Section]) -> list[tuple[Text, Any]]:
        """Return the remaining keys that `section` knows, and warn of the others.

        Raises `ConfigError` for an unknown key that seems to restrict something.
        """
        known, spellings = [], spellings_of(section)
        for name, (key, value) in self._left.items():
            if name in spellings:
                known.append((key, value))
                continue
            shown = re.split(r"[^\w.-]", key)[0]  # What follows may be a secret.
            nearest = suggest(camel(shown), {camel(field) for field in spellings.values() if field})
            hint = f"; {nearest}" if nearest.endswith("?") else ""
            if _restricts(name, value):
                raise self.error(shown, f"unknown key that seems to restrict this server, so it is not used{hint}")
            _log.warning("%s", self.error(shown, f"unknown key, which is ignored{hint}"))
        return known


def is_comment(key: str) -> bool:
    """Tell whether a key is one of those that people use for remarks in JSON."""
    return key.startswith(("x-", "$", "//", "#")) or re.match(r"(?i)_*(comment|note)", key) is not None


def _restricts(name: str, value: Any) -> bool:
    name = next(iter(difflib.get_close_matches(name, _SWITCHES, 1, 0.75)), "") + name  # It may be misspelled.
    if is_null(value):
        return False
    if _FORBIDS.search(name) and value and switch(value) is not False:
        return True
    return bool(_PERMITS.search(name)) and switch(value) is not True
