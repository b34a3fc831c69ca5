"""The classes and types that the keys of `app.yml` are declared with."""

import contextlib
import functools
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, NewType, Self, Union, get_args, get_origin

import msgspec

from aifei.documents import ConfigError

Command = NewType("Command", list[str])  # A list, or one line that is split as a shell would.
Document = NewType("Document", dict[str, Any])  # Any JSON object, as a map or as text.
FilledDocument = NewType("FilledDocument", dict[str, Any])  # The same, with variables filled into its texts.
Place = NewType("Place", str)  # A URL, or a path that starts from the file's folder.
UserText = NewType("UserText", str)  # A text that is a `Template` if it names a value of the user.

TEXTS = (str, UserText)
DOCUMENTS = (Document, FilledDocument)


class Section(msgspec.Struct, kw_only=True):
    """A map with fixed keys. The fields of a subclass are those keys, and their types say how to read them."""

    aliases: ClassVar[dict[str, str]] = {}  # Other spellings of a key. "" stands for one that is ignored.
    shorthand: ClassVar[str] = ""  # The key that a bare value in the section's place stands for.
    keeps_blank: ClassVar[tuple[str, ...]] = ()  # The keys for which an empty value is not the same as none.
    advice: ClassVar[str] = ""  # What to add to the error for an unknown key.

    _path: str = ""
    _origins: dict[str, str] = {}
    _files: list[Path] = []

    @property
    def location(self) -> str:
        """The path of keys that leads to this section."""
        return self._path

    @property
    def files_read(self) -> list[Path]:
        """The files that a `${file:…}` of the configuration was read from."""
        return list(self._files)

    def error(self, field: str, message: str) -> ConfigError:
        """Return an error that names the file, the line and the key. An empty `field` means the whole section."""
        origin = self._origins.get(field) or self._origins.get("")
        path = ".".join(filter(None, [self._path, camel(field)]))
        return ConfigError(": ".join(filter(None, [origin, path, message])))

    def given(self, *fields: str, but: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return those of these fields, or of all, that are set. The defaults stay with the code that takes them."""
        values = {field: getattr(self, field) for field in fields or fields_of(type(self)) if field not in but}
        return {field: value for field, value in values.items() if value is not None}

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Say where the settings are that a constructor refuses."""
        try:
            yield
        except (ValueError, TypeError) as error:
            raise error if isinstance(error, ConfigError) else self.error("", str(error)) from None

    def check(self) -> None:
        """Raise if the keys do not fit together."""

    def __repr__(self) -> str:
        return f"<{self._path}>"  # Any value may be a secret.


class Entry(Section, kw_only=True):
    """A section that may lack a variable until somebody uses it."""

    _unset: list[str] = []

    @classmethod
    def failed(cls, path: str, origin: str, problem: str, **fields: Any) -> Self:
        """Return an entry that cannot be used: whoever asks for it gets `problem` as a `ConfigError`."""
        return cls(**fields, _path=path, _origins={"": origin}, _unset=[problem])

    @property
    def problem(self) -> str:
        """Why it cannot be used, or an empty text if it can."""
        return "; ".join(self._unset)

    def require_variables(self) -> None:
        """Raise `ConfigError` unless it can be used."""
        if self._unset:
            raise ConfigError(self.problem)


def squash(key: str) -> str:
    """Return the one spelling that `api_key`, `api-key` and `apiKey` share."""
    return key.replace("-", "").replace("_", "").lower()


def camel(field: str) -> str:
    """Return a field's name as a file spells it."""
    return re.sub("_(.)", lambda found: found[1].upper(), field)


def is_section(kind: Any) -> bool:
    """Tell whether a field's type is a section."""
    return isinstance(kind, type) and issubclass(kind, Section)


@functools.cache
def fields_of(section: type[Section]) -> dict[str, Any]:
    """Return the type of each key of a section, without None."""

    def required(kind: Any) -> Any:
        return functools.reduce(operator.or_, [each for each in alternatives(kind) if each is not NoneType])

    return {field.name: required(field.type) for field in msgspec.structs.fields(section) if field.name[0] != "_"}


def alternatives(kind: Any) -> tuple[Any, ...]:
    """Return the types of a union, or else the one type."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


@functools.cache
def spellings_of(section: type[Section]) -> dict[str, str]:
    """Return the field that each squashed key of a section stands for."""
    spellings = section.aliases | {field: field for field in fields_of(section)}
    return {squash(spelling): field for spelling, field in spellings.items()}
