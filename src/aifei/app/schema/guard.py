"""The keys of `ai.mcp.server.auth`: how callers prove themselves to our server."""

from typing import ClassVar, Literal

from aifei.app.imports import ImportPath
from aifei.app.schema.checks import check_url
from aifei.app.sections import Entry, Place, Section, camel


def _require(section: Section, *fields: str) -> None:
    for field in fields:
        if getattr(section, field) is None:
            raise section.error("", f"needs `{camel(field)}`")


class UserConfig(Entry, kw_only=True):
    """A named user, who is known by a bearer token.

    A missing variable or an empty token fails only this user. If it failed the file, deleting a token's file would
    stop the reload, and the user would stay admitted.
    """

    shorthand: ClassVar[str] = "token"
    keeps_blank: ClassVar[tuple[str, ...]] = ("token",)

    token: str | None = None
    scopes: list[str] = []
    claims: dict[str, str] = {}
    disabled: bool = False

    def check(self) -> None:
        """Raise if a user who is not disabled lacks the key `token`."""
        if not self.disabled:
            _require(self, "token")
        if not (self.token or "").strip():
            self._unset.append(str(self.error("token", "is empty")))


class IntrospectionConfig(Section, kw_only=True):
    """Where to ask about opaque tokens. What a token must be is said beside this section, as it is for JWTs."""

    url: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    auth_method: Literal["client_secret_basic", "client_secret_post"] | None = None
    cache_ttl: float | None = None

    def check(self) -> None:
        """Raise if the endpoint or the client is missing."""
        _require(self, "url", "client_id", "client_secret")
        check_url(self, "url")


class FixedClientConfig(Section, kw_only=True):
    """A client of the login proxy that need not register."""

    redirect_uris: list[str] | None = None
    name: str | None = None
    secret: str | None = None

    def check(self) -> None:
        """Raise if nothing says where its codes may go."""
        _require(self, "redirect_uris")


class ProxyConfig(Section, kw_only=True):
    """The provider that people log in with. The keys are the arguments of `OAuthProxy`."""

    provider: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    base_url: str | None = None
    allow: list[str] | dict[str, list[str]] | None = None
    admit: ImportPath | None = None
    tenant: str | None = None
    issuer: str | None = None
    path: str | None = None
    scopes: list[str] | None = None
    provider_scopes: list[str] | None = None
    store: Place | None = None
    secret: str | None = None
    token_ttl: float | None = None
    login_ttl: float | None = None
    refresh_grace: float | None = None
    max_registrations: int | None = None
    redirect_schemes: list[str] | None = None
    client_documents: bool | None = None
    clients: dict[str, FixedClientConfig] | None = None

    def check(self) -> None:
        """Raise if the app at the provider is not described, or nothing says who may log in."""
        _require(self, "provider", "client_id", "client_secret")
        check_url(self, "base_url", "issuer")
        if bool(self.allow) == bool(self.admit):
            raise self.error("", 'needs either `allow`, such as ["org:acme"], or `admit` to say who may log in')


_FOR_TOKENS = ("audience", "resource", "required_scopes", "scopes_supported", "implies", "groups", "cache_size")
_FOR_JWTS = ("provider", "tenants", "jwks_url", "leeway", "keys_ttl", "keys_grace")
# Each way to admit callers, with the other keys that it takes.
_WAYS = {
    "token": (),
    "users": (),
    "login": (),
    "function": (),
    "introspection": ("issuer", *_FOR_TOKENS),
    "issuer": (*_FOR_TOKENS, *_FOR_JWTS),
}


class GuardConfig(Entry, kw_only=True):
    """The ways to admit callers."""

    keeps_blank: ClassVar[tuple[str, ...]] = ("users", "token")

    token: str | None = None
    users: dict[str, UserConfig] | None = None
    login: ProxyConfig | None = None
    function: ImportPath | None = None
    introspection: IntrospectionConfig | None = None
    issuer: str | None = None
    audience: str | None = None
    resource: str | None = None
    provider: str | None = None
    tenants: list[str] | None = None
    jwks_url: str | None = None
    required_scopes: list[str] | None = None
    scopes_supported: list[str] | None = None
    implies: dict[str, list[str]] | None = None
    groups: dict[str, list[str]] | None = None
    leeway: int | None = None
    keys_ttl: float | None = None
    keys_grace: float | None = None
    cache_size: int | None = None
    keep_ids: Literal["users", "login", "issuer", "introspection", "function"] | None = None

    @property
    def enabled_users(self) -> dict[str, UserConfig]:
        """The named users who are not disabled."""
        return {name: user for name, user in (self.users or {}).items() if not user.disabled}

    @property
    def admitted_users(self) -> dict[str, UserConfig]:
        """The enabled users who have a token, and lack no variable."""
        return {name: user for name, user in self.enabled_users.items() if not user.problem}

    @property
    def ways(self) -> list[str]:
        """The keys of the ways in that are given. Beside `introspection`, `issuer` is only a setting of it."""
        return [way for way in _WAYS if way in self.given() and not (way == "issuer" and self.introspection)]

    @property
    def main_way(self) -> str:
        """The key of the way whose users' ids get no prefix."""
        ranked = ("login", "introspection", "issuer", "function", "users", "token")
        return self.keep_ids or min(self.ways, key=ranked.index)

    @property
    def has_empty_token(self) -> bool:
        """Whether `token` is given, and has nothing in it."""
        return self.token is not None and not self.token.strip()

    def check(self) -> None:
        """Raise unless the keys describe one or more ways, and no two users have one token."""
        if self.token == "" and len(self.given()) > 1:  # An empty token beside another way says nothing.
            self.token = None
        given, ways = self.given(but=("keep_ids",)), self.ways
        taken = {key for way in ways for key in (way, *_WAYS[way])}
        is_token_mixed = "token" in ways and len(ways) > 1  # It names nobody, so no right of a user could hold.
        if not ways or is_token_mixed or given.keys() - taken or ("audience" in taken and not self.audience):
            others = "`users`, `login`, `function`, and `issuer` or `introspection` with `audience`"
            raise self.error("", f"needs either `token` alone, or any of {others}")
        if self.keep_ids and "token" in ways:
            raise self.error("keep_ids", "does not go with `token`, which names no users")
        if self.has_empty_token:
            self._unset.append(str(self.error("token", "is empty")))  # At a reload, this admits nobody.
        self._check_users()

    def _check_users(self) -> None:
        owners: dict[str, str] = {}
        for name, user in (self.users or {}).items() if self.keep_ids == "users" else ():
            if ":" in name:
                raise user.error("", "has a colon in its name, which is kept for the ids of the other ways in")
        for name, user in self.admitted_users.items():
            if (owner := owners.setdefault((user.token or "").strip(), name)) != name:
                raise user.error("token", f"is also the token of {owner!r}")
