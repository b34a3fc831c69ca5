"""A ready `authorize` for bearer tokens that are JWTs."""

import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cachetools import LRUCache

from ...oauth.documents import secure_setting
from ...oauth.signing import require_extra
from ...protocol.errors import FORBIDDEN
from ...protocol.issuers import is_guid, provider_at, provider_hint, provider_named, scope_list
from ..core.errors import Refusal
from ..core.identity import Request, User
from .bearer import BearerAuth, ScopeRules, audiences_of, groups_of, try_later
from .keys import BadToken, IssuerKeys, is_shared, wrong_claim


class JwtAuth(BearerAuth):
    """Admits requests whose bearer token was signed by `issuer` for `audience`, and has not expired.

    Args:
        issuer: What a token's `iss` must be.
        audience: What a token's `aud` must name.
        resource: The URL at which clients reach this server, if that is not `audience`.
        provider: "entra" or "cognito", whose tokens [depart from the standards](authorization.md#entra-and-cognito).
        tenants: With an Entra issuer that serves all tenants, the ids of those to admit, or `["*"]`.
        jwks_url: Where the issuer's keys are. By default its metadata says. A key that cannot be used is skipped.
        required_scopes: Scopes that every token must have.
        scopes_supported: Further scopes that clients are told to ask for. They are not enforced.
        implies: Scopes that include others, such as `{"admin": ["read", "write"]}`.
        groups: Maps a group or a role that a token names to the scopes that it grants.
        leeway: The seconds by which clocks may differ.
        keys_ttl: Seconds until keys are fetched again. An unknown key fetches them at once, at most every 5 seconds.
        keys_grace: The seconds for which old keys still serve while the issuer is down.
        cache_size: Tokens that are remembered as checked, until they expire or the keys change.

    Raises:
        ValueError: If a setting would admit more than is meant, or a URL is plain HTTP and not on loopback.
        ImportError: Without the extra "auth".
    """

    _way = "jwt"
    metadata_url: str
    metadata: dict[str, Any]

    def __init__(
        self,
        issuer: str,
        audience: str,
        *,
        resource: str | None = None,
        provider: str | None = None,
        tenants: Collection[str] = (),
        jwks_url: str | None = None,
        required_scopes: str | Iterable[str] = (),
        scopes_supported: str | Iterable[str] = (),
        implies: Mapping[str, Iterable[str]] | None = None,
        groups: Mapping[str, Iterable[str]] | None = None,
        leeway: int = 30,
        keys_ttl: float = 300,
        keys_grace: float = 3600,
        cache_size: int = 10_000,
    ) -> None:
        require_extra("JwtAuth")
        if not audience:
            raise ValueError("The audience is empty: without one, tokens meant for any service would be admitted.")
        self.issuer, self._provider = secure_setting(issuer), provider_named(provider)
        self.provider = self._provider.name
        self._vendor = self._provider if self.provider else provider_at(self.issuer)
        self._tenants = {tenant.lower() for tenant in scope_list(tenants)}
        if is_shared(self.issuer, self._provider) != bool(self._tenants):
            raise ValueError(
                'An issuer that serves all tenants of provider="entra" needs `tenants`, the ids of those to admit '
                'or ["*"], and no other issuer takes that option.'
            )
        self._audiences, self._api = {audience.rstrip("/")}, ""
        required, supported = scope_list(required_scopes), scope_list(scopes_supported)
        if self._provider.takes_resource:
            advertised = (*required, *supported)
        else:
            # Clients put the API's name before a scope, and tokens leave it out. A required name may be a role, which
            # no client can ask for. Tokens of version 2 name the API by its bare id.
            self._api = f"api://{audience}" if is_guid(audience) else audience.rstrip("/")
            self._audiences.add(self._api)
            if is_guid(app := self._api.removeprefix("api://")):
                self._audiences.add(app)
            required = tuple(scope.rpartition("/")[2] for scope in required)
            self._asks_default = not supported
            self._scope_prefix = next((name.rpartition("/")[0] for name in supported if "/" in name), self._api)
            advertised = self._scopes_to_ask(supported)
        if self._provider.audience_in_client_id and resource:
            self._audiences.add(resource.rstrip("/"))
        super().__init__(resource or audience, self.issuer, advertised, audience)
        self._rules, self._audience = ScopeRules(required, implies, groups), audience
        url = jwks_url and secure_setting(jwks_url)
        self._keys = IssuerKeys(self.issuer, self._provider, url, leeway=leeway, ttl=keys_ttl, grace=keys_grace)
        self._leeway = leeway
        self._admitted: LRUCache[str, tuple[User, float, object]] = LRUCache(cache_size)

    def _scopes_to_ask(self, scopes: Iterable[str]) -> tuple[str, ...]:
        """Return scopes as a client has to write them for this issuer."""
        if not self._api:
            return tuple(scopes)
        if self._asks_default:  # This stands for all that the client may have, and cannot be mixed with other scopes.
            return (f"{self._api}/.default",)
        return tuple(scope if "/" in scope else f"{self._scope_prefix}/{scope}" for scope in scopes)

    async def __call__(self, request: Request) -> User:
        """Return the user of a request's token. Raises `Unauthorized`, `MissingScopes`, or a 503 in an outage."""
        token, keys = self._token_of(request), self._keys
        try:
            if time.monotonic() >= keys.fresh_until:
                await keys.update()
            known = self._admitted.get(token)
            if known and time.time() < known[1] and known[2] is keys.current:
                return known[0]
            claims = await keys.verify(token.strip())
            self._check_purpose(claims)
            id, groups = self.user_id(claims), groups_of(claims, self._provider.group_claims)
            if self._tenants:  # Each tenant names its own groups.
                groups = [f"{claims['tid']}/{group}" for group in groups]
            user = User(id, self._rules.granted(claims, self._provider.scope_claims, groups), claims)
        except BadToken as error:
            raise self._invalid(str(error).replace('"', "'")) from None
        except ConnectionError:
            raise try_later() from None
        if self._admitted.maxsize:
            self._admitted[token] = user, claims["exp"] + self._leeway, keys.current
        return user

    def _check_purpose(self, claims: dict[str, Any]) -> None:
        """Refuse a token for another service, and an ID token, which some vendors give the same audience."""
        provider = self._provider
        if provider.audience_in_client_id:
            if claims.get("token_use") != "access":
                raise wrong_claim("token_use")
            if "aud" not in claims and claims.get("client_id") == self._audience:
                return
        if (self._audiences | self._other_names).isdisjoint(audiences_of(claims)):
            helps = "aud" not in claims and "token_use" in claims and not provider.audience_in_client_id
            raise wrong_claim("aud", provider_hint(lambda row: row.audience_in_client_id) if helps else "")
        if provider.has_tenants and ("nonce" in claims or claims.keys().isdisjoint(("scp", "roles", "azp", "appid"))):
            raise BadToken("This is an ID token, and the server needs an access token.")
        if self._vendor.gives_empty_tokens and not any(claims.get(name) for name in self._vendor.scope_claims):
            raise Refusal(403, FORBIDDEN, "The token has neither a scope nor a role. Assign an app role to this app.")

    def user_id(self, claims: Mapping[str, Any]) -> str:
        """Return the id of the user that a checked token names. Raises `BadToken` if it names none that is admitted."""
        subject = claims.get("sub") or claims.get("client_id")
        if not subject or type(subject) not in (str, int):
            raise wrong_claim("sub")
        if not self._tenants:
            return str(subject)
        if self._tenants.isdisjoint(("*", claims["tid"].lower())):
            raise wrong_claim("tid")
        return f"{claims['tid']}:{subject}"  # A subject is unique only within its tenant.
