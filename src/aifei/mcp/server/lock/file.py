"""The lock file: the definitions of each upstream, as JSON with sorted keys."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ....functions import to_json
from ...protocol import types
from .changes import Definition, Definitions

VERSION = 1
T = TypeVar("T")

_is_being_written = ContextVar("is_being_written", default=False)


class Locked(Definitions, frozen=True, rename="camel"):
    """One upstream in a lock. Besides its definitions, it has what a gateway must know before the upstream starts.

    `only_for` names the users who were listed a tool or a `prompt NAME`, if others were not.
    """

    extensions: dict[str, Any] = {}
    experimental: dict[str, Any] = {}
    has_resources: bool = False
    only_for: dict[str, list[str]] = {}

    def listed_to(self, user: str | None) -> Definitions:
        """Return the definitions that were listed to this user, or to all users."""
        others = {label for label, users in self.only_for.items() if user not in users}
        prompts = {name: it for name, it in self.prompts.items() if f"prompt {name}" not in others}
        return Definitions(
            self.instructions, prompts, {name: it for name, it in self.tools.items() if name not in others}
        )


class _Versioned(Struct, frozen=True):
    version: int = msgspec.field(name="lockVersion")


class Lock(_Versioned, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A lock file. The upstreams in `unlocked` are served as they are."""

    upstreams: dict[str, Locked]
    unlocked: list[str] = []

    def of(self, name: str) -> Locked | None:
        """Return what an upstream is held to, or None if it is unlocked. One that is not named has nothing."""
        return None if name in self.unlocked else self.upstreams.get(name, _NOTHING)


_NOTHING = Locked()


def by_name(items: Iterable[Any]) -> dict[str, Definition]:
    """Return tools or prompts as plain JSON, under their names. Of two with one name, the first counts."""
    found: dict[str, Definition] = {}
    for item in msgspec.json.decode(to_json(list(items)), type=list[Definition]):
        found.setdefault(str(item.pop("name", "")), item)
    return found


def as_listed(definitions: Mapping[str, Definition], kind: type[T]) -> list[T]:
    """Undo `by_name`. Raises `ValueError` for a definition that is not of this kind."""
    return [msgspec.convert(definition | {"name": name}, kind) for name, definition in definitions.items()]


def read_lock(file: Path) -> Lock:
    """Read a lock. Raises `ValueError` if the file cannot be read, or is no lock."""
    try:
        data = file.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            raise ValueError(f"it has lockVersion {version}, and this aifei reads only {VERSION}")
        lock = msgspec.json.decode(data, type=Lock)
        for locked in lock.upstreams.values():  # A mistake shows now, and not at the first listing.
            as_listed(locked.tools, types.Tool)
            as_listed(locked.prompts, types.Prompt)
        return lock
    except FileNotFoundError:
        raise ValueError(f"{file}: there is no such lock; `aifei lock` writes it") from None
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not a lock that can be used: {error}") from None


@contextlib.contextmanager
def being_written() -> Iterator[None]:
    """Let servers be made without their locks, so that `aifei lock` can import one whose lock does not exist yet."""
    token = _is_being_written.set(True)
    try:
        yield
    finally:
        _is_being_written.reset(token)


def lock_for_server(file: Path) -> Lock | None:
    """Read the lock of a new server, unless it is `being_written`."""
    return None if _is_being_written.get() else read_lock(file)


def lock_text(lock: Lock) -> str:
    """Return a lock file's text. Characters that a reviewer could not see are spelled out."""
    data = msgspec.to_builtins(lock)
    text = json.dumps(data, indent=2, sort_keys=True, ensure_ascii=False)
    hidden = {ord(it): json.dumps(it)[1:-1] for it in set(text) if it != "\n" and not it.isprintable()}
    return text.translate(hidden) + "\n"
