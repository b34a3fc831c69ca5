"""The one rule for what is a credential. A value is one because of its name, its form, its place or its origin."""

import base64
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

SHORTEST = 6
"""A shorter value would also be found in ordinary words."""

looked_up: ContextVar[set[str] | None] = ContextVar("looked_up", default=None)
"""While this holds a set, that gets each key and token of a user's that is looked up."""

# The patterns are compiled on first use, since many programs have no upstream.
_WORDS = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
_SECRET_NAME = (
    r"authorization|cookie|secret|passw|passphrase|credential|apikey|(access|private)key"
    r"|token\b|\b(auth|bearer|jwt|keys?|pass|pat|pwd|sig|signature)\b"
)
# These names are of something that only goes with a credential, or of another kind of key or token.
_OTHER_NAME = (
    r"\b(dir|enabled|endpoint|file|header|host|id|issuer|method|mode|name|path|provider|scopes?|type|uri|url|user)$"
    r"|\b(cache|foreign|idempotency|issue|partition|primary|project|public|sort|space) keys?$|\bprogress token$|^pwd$"
)
# A function that gives a user's headers often gives these too.
_PLAIN_HEADER = r"^accept\b|\b(agent|email|language|locale|org|organization|region|tenant|timezone|version)$"
_SWITCHES = frozenset({"", "0", "1", "disabled", "enabled", "false", "no", "none", "null", "off", "on", "true", "yes"})
# The passwords of tutorials. Blanking them everywhere would spoil data, and names such as `postgres_query`.
_WELL_KNOWN = r"(?i)admin|changeme|default|example|guest|mysql|pass(word)?|postgres|redis|root|secret|test|token|user"
_WITH_SCHEME = r"(?i)(bearer|basic|token|dpop) +(\S+)"
_PAIR = r"""([\w.-]+)["']? *[=:] *(?:"([^"]*)"|'([^']*)'|((?i:bearer |basic )?[^\s;&,"'{]+))"""

_from_files: set[str] = set()


class FilledText(str):
    """A text whose maker knows which `credentials` it has put into it."""

    credentials: tuple[str, ...]

    def __new__(cls, text: str, credentials: Iterable[str] = ()) -> Self:
        """Make the text."""
        self = super().__new__(cls, text)
        self.credentials = tuple(credentials)
        return self


def _words_of(name: str) -> str:
    return " ".join(re.findall(_WORDS, name)).lower()


@functools.lru_cache(maxsize=1024)
def is_credential_name(name: str) -> bool:
    """Tell whether a header, a variable, an option or a field with this name holds a credential."""
    words = _words_of(name)
    return bool(re.search(_SECRET_NAME, words)) and not re.search(_OTHER_NAME, words)


def is_ordinary(credential: str) -> bool:
    """Tell whether a credential is a word that data often has too, so that only a label tells the two apart."""
    return len(credential) < 4 or bool(re.fullmatch(_WELL_KNOWN, credential))


def note_lookup(credential: str) -> str:
    """Return a user's key or token, and add it to `looked_up`."""
    if (found := looked_up.get()) is not None:
        found.add(credential)
    return credential


def note_file(name: str, content: str) -> None:
    """Take a word that a configuration keeps in a file of its own for a credential, unless a name says otherwise."""
    is_word = len(content) >= SHORTEST and not re.search(r"\s|://", content)
    if is_word and content not in _from_files and not (is_ordinary(content) or _is_path(content) or _is_plain(name)):
        _from_files.add(content)
        _credentials_in.cache_clear()


def credentials_of_user_in(values: Iterable[str], claims: Mapping[str, object]) -> set[str]:
    """Return the claims that are named like credentials, and that are part of one of these values."""
    sent = "\n".join(values)
    return {it for name, it in claims.items() if isinstance(it, str) and it in sent and is_credential_name(name)}


def credentials_among(named: Iterable[tuple[str, object]]) -> set[str]:
    """Return the credentials in values, each of which comes with its name, or with "" if it has none."""
    return {found for name, value in named if isinstance(value, str) for found in _credentials_in(name, value)}


def credentials_filled_into(value: object) -> set[str]:
    """Return the credentials that a value is known to have been made from."""
    return {it.strip() for it in value.credentials} if isinstance(value, FilledText) else set()


def credentials_in_own_header(name: str, value: object, identity: Iterable[object]) -> set[str]:
    """Return the credentials in a header that a function has given for one user, whose id and claims are `identity`.

    It is taken for a credential, unless it says who the user is, or its name says that it is something else.
    """
    if isinstance(value, FilledText):
        return credentials_filled_into(value)
    if value in identity or _is_plain(name):
        return set()
    return {it for it in credentials_among([("secret", value)]) if len(it) >= SHORTEST}


@functools.lru_cache(maxsize=1024)
def _is_plain(name: str) -> bool:
    return bool(re.search(f"{_OTHER_NAME}|{_PLAIN_HEADER}", _words_of(name)))


def credentials_in_command(words: Sequence[str]) -> set[str]:
    """Return the credentials in a command line. A word's name is the option before it."""
    names = (before if before.startswith("-") and "=" not in before else "" for before in ["", *words])
    return credentials_among(
        ("" if word.startswith("--") else name, word) for name, word in zip(names, words, strict=False)
    )


@functools.lru_cache(maxsize=1024)
def _credentials_in(name: str, value: str) -> frozenset[str]:
    found = set(_in_value(name, value.strip()))
    # A value may hold named values itself, as a cookie, a connection string, JSON and `--token=x` do.
    for inner_name, *spellings in re.findall(rf"(?<![\w.-]){_PAIR}", value.replace('\\"', '"')):
        found.update(_in_value(inner_name, inner := "".join(spellings)))
        if name.lower() == "cookie" and len(inner) >= SHORTEST:  # A short one is a setting, as `theme=dark` is.
            found.update(_in_value("cookie", inner))
    for url in re.findall(r"""(?<![\w+])[\w+]+://[^\s"']+""", value):
        with contextlib.suppress(ValueError):
            found.update(_in_url(url))
    found.update(it for it in _in_environment() if it in value)
    if not _is_plain(name):
        found.update(it for it in list(_from_files) if it in value)
    return frozenset(it for it in found if it.lower() not in _SWITCHES)


def _in_environment() -> Iterator[str]:
    """Yield the credentials among this process's variables. They stay credentials under whatever name they are sent."""
    for name in filter(is_credential_name, os.environ):
        values = _in_value(name, os.environ.get(name, "").strip())
        yield from (it for it in values if len(it) >= SHORTEST and not is_ordinary(it) and "://" not in it)


def _in_value(name: str, value: str) -> Iterator[str]:
    is_named = is_credential_name(name)
    if (parts := re.fullmatch(_WITH_SCHEME, value)) and (is_named or parts[1].lower() == "bearer"):
        yield parts[2]
        if parts[1].lower() == "basic":
            with contextlib.suppress(ValueError):
                user, _, password = base64.b64decode(parts[2]).decode().partition(":")
                yield password or user
    elif _is_path(value):
        return
    elif is_named:
        yield value
        if name.lower().endswith("authorization"):  # It may have a scheme of the API's own.
            yield value.rpartition(" ")[2]
    elif _looks_generated(value):
        yield value


def _in_url(url: str) -> Iterator[str]:
    parts = urlsplit(url)
    if parts.password:
        yield from (parts.password, unquote(parts.password))
    if parts.username:
        yield base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        yield from _in_value("", unquote(parts.username))
    for name, value in [*parse_qsl(parts.query), *(("", unquote(step)) for step in parts.path.split("/"))]:
        yield from _in_value(name, value)


def _is_path(value: str) -> bool:
    """A key in base64 may start with a slash too, but it has no dot and names no file."""
    return bool(re.match(r"[.~]{0,2}/|[A-Za-z]:\\", value)) and ("." in value or os.path.exists(value))


def _looks_generated(value: str) -> bool:
    """Tell whether a value is one word with a long run that mixes digits and both cases, as most issued keys are."""
    runs = re.findall(r"[A-Za-z0-9]{20,}", value) if re.fullmatch(r"[\w.+-]+=*", value) else ()
    return any(all(re.search(kind, run) for kind in ("[a-z]", "[A-Z]", "[0-9]")) for run in runs)
