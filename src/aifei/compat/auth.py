"""The old libraries' checks of bearer tokens and of hosts, as options of `Server`."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..mcp.server.auth.access import Unauthorized
from ..mcp.server.core.errors import MissingScopes
from ..mcp.server.core.identity import Request, User
from .errors import refuse_others


@dataclass
class AccessToken:
    """What a verifier knows of a token. `expires_at` is in seconds since 1970."""

    token: str
    client_id: str
    scopes: list[str] = field(default_factory=list)
    expires_at: float | None = None
    resource: str | None = None
    subject: str | None = None
    claims: dict[str, Any] = field(default_factory=dict)


class TokenVerifier:
    """The base of a check of bearer tokens, for `auth=`. Each token must have the `required_scopes`."""

    required_scopes: Sequence[str] = ()

    def __init__(self, base_url: str | None = None, required_scopes: Sequence[str] | None = None) -> None:
        self.base_url, self.required_scopes = base_url, required_scopes or ()

    async def verify_token(self, token: str) -> AccessToken | None:
        """Return what is known of a valid token, and None for any other."""
        raise NotImplementedError

    async def __call__(self, request: Request) -> User:
        """Admit or refuse a request, as the option `authorize` of `Server` does."""
        token = bearer_token(request)
        found = await self.verify_token(token) if token else None
        if not found or (found.expires_at is not None and found.expires_at < time.time()):
            raise Unauthorized("This server needs a valid bearer token.", "Bearer")
        if not set(self.required_scopes or ()) <= set(found.scopes):
            raise MissingScopes(self.required_scopes)
        claims = {**(found.claims or {}), "client_id": found.client_id}
        if found.expires_at is not None:  # A running call outlasts its token's expiry, but not its revocation.
            claims["exp"] = found.expires_at
        # Many people may share one client, and must not share its sessions and state.
        subject = found.subject or claims.get("sub")
        return User(str(subject or found.client_id), found.scopes, claims)


AuthProvider = TokenVerifier


def parse_scopes(value: str | Sequence[str] | None) -> list[str] | None:
    """Return the scopes in a list, in its JSON, or in a text that has commas or spaces between them."""
    if isinstance(value, str):
        return list(json.loads(value)) if value.lstrip().startswith("[") else value.replace(",", " ").split()
    return None if value is None else list(value)


class StaticTokenVerifier(TokenVerifier):
    """Admits the keys of `tokens`. Each value has a `client_id`, and perhaps `scopes` and `expires_at`."""

    def __init__(self, tokens: Mapping[str, dict[str, Any]], required_scopes: Sequence[str] | None = None) -> None:
        super().__init__(required_scopes=required_scopes)
        self.tokens = tokens

    async def verify_token(self, token: str) -> AccessToken | None:
        """Look the token up."""
        if (known := self.tokens.get(token)) is None:
            return None
        return AccessToken(token, known["client_id"], known.get("scopes", []), known.get("expires_at"), claims=known)


def bearer_token(request: Request) -> str:
    """Return a request's bearer token, or empty text."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def as_authorize(auth: Any) -> Any:
    """Return `auth=` as `authorize=`. Raises TypeError for an old library's object, which could not be honoured."""
    is_old = any(base.__module__.partition(".")[0] in ("mcp", "fastmcp") for base in type(auth).__mro__)
    if is_old or not callable(auth):
        refuse_others("This server", {"auth": auth})
    return auth


@dataclass
class TransportSecuritySettings:
    """The `Host` and `Origin` headers to accept. They are checked even without `enable_dns_rebinding_protection`."""

    enable_dns_rebinding_protection: bool = True
    allowed_hosts: list[str] = field(default_factory=list)
    allowed_origins: list[str] = field(default_factory=list)
