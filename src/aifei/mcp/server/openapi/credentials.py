"""The headers and credentials that the server adds to a request, which may differ from user to user."""

import base64
from collections.abc import Mapping
from typing import Any

from .... import concurrency
from ....functions import ArgumentError
from ....redaction import credentials_among, credentials_in_own_header
from ....spelling import suggest
from ...protocol.errors import ToolError
from ...protocol.reasons import CallError, Reason
from ..context import Context
from ..core.identity import User
from ..source_options import Credentials
from ..user_login import UserLogin, takes_context
from .arguments import Draft
from .document import Broken, Document, Json, as_dict, as_list, as_text
from .operations import Operation
from .styles import TOKEN, cookie_text, escape, header_value

Requirements = list[tuple[str, ...]]
"""The ways to be admitted to an operation. Each names the security schemes that it needs together."""


async def _for_user(given: Any, user: User | None, ctx: Context | None) -> Any:
    """Return a value, or what a function gives for this user. None means that the user has none."""
    if not callable(given):
        return given
    try:
        return await concurrency.call(given, *((user, ctx) if ctx and takes_context(given) else (user,)))
    except LookupError:
        return None
    except AttributeError:
        if user is None:  # The function has read a field of the user that there is not.
            return None
        raise


class Signer:
    """Adds `headers` to every request, and those credentials of `auth` that its operation asks for.

    `api` is what errors call the API. An `auth` that is an OAuth login is not added, but kept as `login`.
    Raises ValueError for an unknown scheme or an unusable value.
    """

    def __init__(
        self, document: Document, operations: list[Operation], api: str, headers: Credentials, auth: Any
    ) -> None:
        self.login: Any = auth if isinstance(auth, UserLogin) or hasattr(auth, "challenged") else None
        auth = {} if self.login else auth
        for option, given in (("headers", headers), ("auth", auth)):
            if not isinstance(given, Mapping) and not callable(given):
                raise TypeError(f"`{option}` must be a dict by name, or a function from the user to such a dict.")
        self._api, self._headers, self._auth = api, headers, auth
        given_values = [it for given in (headers, auth) for it in ([given] if callable(given) else given.values())]
        self.takes_context = any(callable(it) and takes_context(it) for it in (*given_values, self.login))
        self.schemes = _read_schemes(document)
        self._named = set(self.schemes if callable(auth) else auth)
        # Many documents describe a scheme and apply it nowhere. It is then meant for every operation.
        used = {name for operation in operations for way in _ways(operation) for name in way}
        self._everywhere = [(name,) for name in self.schemes if name in self._named - used]
        for name in sorted(self._named - self.schemes.keys()):
            hint = suggest(name, self.schemes)
            raise ValueError(f"{document.name} has no security scheme {name!r} ({hint}). `headers` sends any header.")
        self.common_secrets: list[str] = []  # Those that are the same for all users.
        try:  # A value that could never be sent is an error now, and not on each call.
            for add, given in ((self._add_header, headers), (self._add_credential, auth)):
                for name, value in {} if callable(given) else given.items():
                    if not callable(value):
                        self.common_secrets += add(Draft("", [], {}, []), name, value)
        except ArgumentError as error:
            raise ValueError(str(error)) from None

    def requirements(self, operation: Operation) -> Requirements:
        """Return the ways into an operation for which `auth` has all schemes. The way with none comes last."""
        ways = _ways(operation)
        usable = [way for way in ways if way and self._named.issuperset(way)]
        if not usable and self._everywhere and (ways or operation.fields.get("security") != []):
            usable = list(self._everywhere)
        # An operation that lists several schemes together may get the others from `headers`.
        usable = usable or [part for way in ways if (part := tuple(name for name in way if name in self._named))]
        return usable + [()] * (() in ways) if usable else []

    def supplied(self, requirements: Requirements) -> set[tuple[str, str]]:
        """Return the place and the name, in lower case, of each parameter that this sets."""
        schemes = (self.schemes[name] for way in requirements for name in way)
        keys = {(it["in"], it["name"].lower()) for it in schemes if it.get("type") == "apiKey"}
        return keys | {("header", name.lower()) for name in (() if callable(self._headers) else self._headers)}

    async def sign(self, draft: Draft, requirements: Requirements, user: User | None, ctx: Context | None) -> list[str]:
        """Add to a request, and return the secrets that it now holds. Raises `ToolError` if the user lacks one."""
        secrets: list[str] = []
        if self._headers and (headers := await _for_user(self._headers, user, ctx)) is None:
            raise self._lacking(user, "the headers")
        for name, given in headers.items() if self._headers else ():
            if (value := await _for_user(given, user, ctx)) in (None, ""):
                raise self._lacking(user, f"the header {name}")
            secrets += self._add_header(draft, name, value)
            if callable(given) or callable(self._headers):
                identity = (user.id, *user.claims.values()) if user else ()
                secrets += sorted(credentials_in_own_header(name, value, identity))
        if not requirements:
            return secrets
        auth = await _for_user(self._auth, user, ctx) or {}
        for way in requirements:
            values = {name: await _for_user(auth.get(name), user, ctx) for name in way}
            if all(values.values()):
                return secrets + [it for name in way for it in self._add_credential(draft, name, values[name])]
        raise self._lacking(user, "a credential for " + " or ".join(" and ".join(way) for way in requirements))

    def _lacking(self, user: User | None, what: str) -> ToolError:
        who = f"the user {user.id!r} has none" if user else "the caller is not logged in"
        return CallError(f"{self._api} needs {what}, and {who}. Nothing was sent.", Reason.CREDENTIAL_NEEDED)

    def _add_header(self, draft: Draft, name: str, value: Any) -> list[str]:
        if not TOKEN.fullmatch(name) or not isinstance(value, str):
            raise ArgumentError(f"The header {name!r} must have a legal name, and text as its value.")
        text = header_value(name, value.strip())
        has_own_type = "json" not in draft.headers.get("content-type", "json")  # A form or a file keeps its type.
        if not (name.lower() == "content-type" and has_own_type):
            draft.headers[name.lower()] = text
        return sorted(credentials_among([(name, text)]))

    def _add_credential(self, draft: Draft, name: str, value: Any) -> list[str]:
        scheme = self.schemes[name]
        kind, word = scheme.get("type"), as_text(scheme.get("scheme")) if scheme.get("type") == "http" else "Bearer"
        basic = kind == "basic" or word.lower() == "basic"
        if basic and isinstance(value, tuple | list) and len(value) == 2 and all(type(it) is str for it in value):
            value = ":".join(value)
        if not isinstance(value, str) or not value.strip() or (basic and ":" not in value):
            wanted = "(name, password)" if basic else "text, and not empty"
            raise ArgumentError(f"The credential for {name!r} must be {wanted}.")
        if kind == "mutualTLS" or word.lower() == "digest":
            raise ArgumentError(f"The scheme {name!r} needs a client certificate or Digest, which is not supported.")
        if basic:
            token = base64.b64encode(value.encode()).decode()
            draft.headers["authorization"] = f"Basic {token}"
            return [token, value.partition(":")[2]]
        value = header_value(name, value.strip())
        if kind != "apiKey":
            word = "Bearer" if word.lower() in ("bearer", "") else word
            token = value[len(word) + 1 :] if value.lower().startswith(word.lower() + " ") else value
            draft.headers["authorization"] = header_value(name, f"{word} {token}")
            return [token]
        if scheme["in"] == "query":
            draft.query.append(f"{escape(scheme['name'])}={escape(value)}")
        elif scheme["in"] == "cookie":
            draft.cookies.append((scheme["name"], cookie_text(value)))
        else:
            self._add_header(draft, scheme["name"], value)
        return [value, value.rpartition(" ")[2]]


def _ways(operation: Operation) -> Requirements:
    return [tuple(way) for way in as_list(operation.inherited("security")) if isinstance(way, dict)]


def _read_schemes(document: Document) -> dict[str, Json]:
    """Return the security schemes by name, without those that are broken."""
    section = as_dict(document.root.get("components")).get("securitySchemes", document.root.get("securityDefinitions"))
    schemes = {}
    for name, node in as_dict(section).items():
        try:
            scheme = document.resolve(node)
        except Broken:
            continue
        placed = scheme.get("in") in ("query", "header", "cookie") and as_text(scheme.get("name"))
        if placed or scheme.get("type") != "apiKey":
            schemes[name] = scheme
    return schemes
