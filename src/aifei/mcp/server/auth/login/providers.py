"""The provider at which people log in: any OpenID issuer, or GitHub."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from ....oauth import code_grant
from ....oauth.discovery import Discovery, Issuer, require_issuer
from ....oauth.documents import parse_url
from ....oauth.errors import OAuthError, Refused
from ....oauth.requests import Requests
from ....oauth.tokens import Login, Registration, new_login
from ....protocol.issuers import Provider, scope_list
from ..bearer import audiences_of
from ..keys import BadToken, IssuerKeys, is_shared
from .rules import Account

_METADATA_TTL = 3600
_MOST_PAGES = 20
_USERINFO = "userinfo"
_MEMBER_ROLES = ("admin", "member")  # GitHub also lists billing managers, who are no members.
# These claims describe the ID token, and not the person.
_TOKEN_CLAIMS = ("aud", "exp", "iat", "nbf", "nonce", "at_hash", "c_hash", "jti", "azp", "sid", "aio", "rh", "uti")


class Memory(Struct, frozen=True):
    """What a login keeps of the provider's last description, because the next one may be less complete.

    `claims` are those that only the ID token had. `sources` are the endpoints that answered. If one of them fails
    later, that is an outage, and does not mean that the person has lost what it told of.
    """

    claims: dict[str, Any] = {}
    sources: frozenset[str] = frozenset()


class IdentityProvider(ABC):
    """Our one app at a provider. `needs` are the kinds of `allow` rule that will be asked about.

    The async methods raise `Refused` when the provider says no, and another `OAuthError` when it is out of reach.
    """

    describes_in_tokens = False
    """Whether it takes a refresh to learn who a person is now. If not, a token that a tool holds is left alone."""

    def __init__(
        self,
        issuer: str,
        provider: Provider,
        client: Registration,
        redirect_uri: str,
        scopes: tuple[str, ...],
        needs: Collection[str],
    ) -> None:
        self.title = provider.title or parse_url(issuer).host or issuer
        self._issuer, self._provider, self._client, self._redirect_uri = issuer, provider, client, redirect_uri
        self._extra_scopes, self._needs = scopes, needs

    @abstractmethod
    async def _metadata(self) -> Issuer:
        """Return the provider's endpoints."""

    @abstractmethod
    def _own_scopes(self, issuer: Issuer) -> list[str]:
        """Return the scopes that it takes to learn who a person is."""

    @abstractmethod
    async def account(
        self, login: Login, response: Mapping[str, Any], before: Memory, nonce: str | None = None
    ) -> tuple[Account, Memory]:
        """Ask who a login's person is now. `response` is the token response, if the tokens are new."""

    async def _prepare(self) -> tuple[Discovery, Login]:
        issuer = await self._metadata()
        found = Discovery("", self._issuer, issuer, self._provider, chosen=True)
        client = replace(self._client, token_endpoint_auth_method=issuer.secret_method)
        login = new_login(found, client, scope_list(self._own_scopes(issuer), self._extra_scopes))
        return found, replace(login, redirect_uri=self._redirect_uri)

    async def scopes(self) -> tuple[str, ...]:
        """Return all the scopes that a person will be asked for."""
        found, login = await self._prepare()
        return code_grant.scopes_to_send(found, login.scopes)

    async def page(self, state: str, verifier: str, nonce: str) -> str:
        """Return the address of the provider's login page."""
        found, login = await self._prepare()
        await found.web.check(found.issuer.authorization_endpoint)
        return code_grant.login_page(found, login, state, verifier, nonce=nonce if "openid" in login.scopes else "")

    async def redeem(self, answer: Mapping[str, str], verifier: str, nonce: str) -> tuple[Login, Account, Memory]:
        """Finish a login with the query that the browser came back with."""
        login, response = await code_grant.redeem(*await self._prepare(), answer, verifier)
        return login, *await self.account(login, response, Memory(), nonce)

    def issued(self, login: Login) -> bool:
        """Tell whether a stored login is from this provider and this app. The settings may have changed since."""
        return (login.issuer, login.client.client_id) == (self._issuer, self._client.client_id)

    def with_secret(self, login: Login) -> Login:
        """Return a stored login with the app's present secret, which may have been replaced since."""
        return replace(login, client=replace(login.client, client_secret=self._client.client_secret))


class OpenIdProvider(IdentityProvider):
    """An issuer that says who a person is in an ID token, and at its UserInfo endpoint."""

    describes_in_tokens = True
    _known: tuple[Issuer, IssuerKeys] | None = None
    _known_until = 0.0

    async def _metadata(self) -> Issuer:
        return (await self._describe())[0]

    async def _describe(self) -> tuple[Issuer, IssuerKeys]:
        if self._known is None or time.monotonic() >= self._known_until:
            try:
                issuer = await require_issuer(self._issuer, self._provider, openid=True)
            except OAuthError:
                if self._known is None:
                    raise
                issuer = self._known[0]
            if self._known is None or issuer != self._known[0]:
                self._known = issuer, IssuerKeys(self._issuer, self._provider, issuer.jwks_uri)
            self._known_until = time.monotonic() + _METADATA_TTL
        return self._known

    def _own_scopes(self, issuer: Issuer) -> list[str]:
        usual = self._provider.identity_scopes
        offered = issuer.scopes_supported or usual
        wanted = (*usual, "groups") if "group" in self._needs else usual
        return ["openid", *(scope for scope in wanted if scope in offered)]

    async def account(
        self, login: Login, response: Mapping[str, Any], before: Memory, nonce: str | None = None
    ) -> tuple[Account, Memory]:
        """Ask who a login's person is now. A refresh need not bring an ID token, and then the last one still counts."""
        issuer, keys = await self._describe()
        claims = before.claims
        if response.get("id_token") or nonce:
            claims = await self._read_id_token(keys, str(response.get("id_token")), nonce)
        claims = {name: value for name, value in claims.items() if name not in _TOKEN_CLAIMS}
        info = await self._userinfo(issuer, login, is_needed=_USERINFO in before.sources or not claims)
        if info and info["sub"] != claims.get("sub", info["sub"]):
            raise Refused(f"The ID token and the UserInfo of {self.title} name different people.", "access_denied")
        if "email" in info and claims.get("email") != info["email"]:
            claims.pop(self._provider.email_verified_claim, None)  # It vouches for another address.
        if not (claims | info).get("sub"):
            raise OAuthError(f"{self.title} does not say who this person is.")
        kept = {name: value for name, value in claims.items() if name not in info or name in ("sub", "email")}
        return self._read(claims | info), Memory(kept, frozenset([_USERINFO] if info else []))

    async def _userinfo(self, issuer: Issuer, login: Login, *, is_needed: bool) -> dict[str, Any]:
        """Return the claims at the UserInfo endpoint, or {} from an issuer that does not open it to our tokens."""
        if not (issuer.userinfo_endpoint and self._provider.has_userinfo):
            return {}
        answer = await login.web.send("GET", issuer.userinfo_endpoint, headers=login.headers)
        if answer.status == 200 and "sub" in answer.document:
            return {name: value for name, value in answer.document.items() if name not in _TOKEN_CLAIMS}
        if is_needed and answer.status == 401:
            raise Refused(f"{self.title} no longer takes this person's token.")
        if is_needed or answer.status >= 500 or answer.status in (408, 429):
            raise OAuthError(f"The UserInfo endpoint of {self.title} answered HTTP {answer.status}.")
        return {}

    async def _read_id_token(self, keys: IssuerKeys, token: str, nonce: str | None) -> dict[str, Any]:
        # A bad token starts no login. At a refresh it ends none, since it is no verdict on the person.
        unfit = functools.partial(Refused, error="access_denied") if nonce else OAuthError
        try:
            claims = await keys.verify(token)
        except BadToken as error:
            raise unfit(f"{self.title} gave no good ID token. {error}") from None
        except ConnectionError as error:
            raise OAuthError(str(error)) from None
        ours = self._client.client_id
        if ours.rstrip("/") not in audiences_of(claims) or claims.get("azp", ours) != ours:
            raise unfit(f"The ID token from {self.title} is for another app.")
        if nonce and claims.get("nonce") != nonce:
            raise unfit(f"The ID token from {self.title} is from another login.")
        return claims

    def _read(self, claims: dict[str, Any]) -> Account:
        provider, subject, email = self._provider, str(claims["sub"]), claims.get("email")
        organization = str(claims.get(provider.organization_claim) or "")
        verified = (
            isinstance(email, str) and "@" in email and claims.get(provider.email_verified_claim) in (True, "true", "1")
        )
        if provider.own_email_domains and not organization:
            verified = verified and str(email).lower().rpartition("@")[2] in provider.own_email_domains
        lists = (value if isinstance(value := claims.get(name), list) else [value] for name in provider.group_claims)
        groups = [group for values in lists for group in values if isinstance(group, str)]
        if is_shared(self._issuer, provider):  # Any tenant can make up these names, so they count only within it.
            subject, groups = f"{organization}:{subject}", [f"{organization}/{group}" for group in groups]
        is_member = organization and not (provider.has_tenants and _is_guest(claims, organization))
        emails, organizations = (str(email),) if verified else (), (organization,) if is_member else ()
        return Account(subject, "", emails, organizations, tuple(groups), claims)


def _is_guest(claims: Mapping[str, Any], tenant: str) -> bool:
    """Tell whether Entra only invited a person. The optional `acct` says so, and otherwise `idp` names their home."""
    if "acct" in claims:
        return claims["acct"] not in (0, "0")
    return tenant not in str(claims.get("idp", tenant)).split("/")


class GitHubProvider(IdentityProvider):
    """GitHub has no ID tokens, so its REST API says who a person is."""

    async def _metadata(self) -> Issuer:
        base = f"{self._issuer}/login/oauth"
        methods = ("client_secret_post",)
        return Issuer(base, f"{base}/access_token", f"{base}/authorize", token_endpoint_auth_methods_supported=methods)

    def _own_scopes(self, issuer: Issuer) -> list[str]:
        scopes = {"domain": "user:email", "org": "read:org", "group": "read:org"}
        return [scope for kind, scope in scopes.items() if kind in self._needs]

    async def account(
        self, login: Login, response: Mapping[str, Any], before: Memory, nonce: str | None = None
    ) -> tuple[Account, Memory]:
        """Ask who a login's person is now, and only for the lists that `allow` needs."""
        api = _GitHubApi(self._issuer, login, before.sources)
        user = await api.get("/user")
        if not isinstance(user, dict) or not user.get("id"):
            raise OAuthError("GitHub does not say who this person is.")
        emails = await api.rows("/user/emails") if "domain" in self._needs else []
        memberships = await api.rows("/user/memberships/orgs") if "org" in self._needs else []
        teams = await api.teams() if "group" in self._needs else []
        members = [row for row in memberships if row.get("state") == "active" and row.get("role") in _MEMBER_ROLES]
        verified = [
            row["email"] for row in sorted(emails, key=lambda row: not row.get("primary")) if row.get("verified")
        ]
        claims = {name: user.get(name) for name in ("id", "login", "name", "avatar_url")}
        account = Account(
            str(user["id"]),
            str(user.get("login", "")),
            tuple(verified),
            tuple(row["organization"]["login"] for row in members),
            tuple(teams),
            claims | ({"email": verified[0]} if verified else {}),
        )
        return account, Memory(sources=frozenset(api.answered))


class _GitHubApi:
    """GitHub's REST API, as one person. The paths in `expected` have answered them before."""

    def __init__(self, issuer: str, login: Login, expected: Collection[str]) -> None:
        self._issuer, self._login, self._expected = issuer, login, expected
        self.answered: set[str] = set()

    async def teams(self) -> list[str]:
        """Return the person's teams, and all above them: the members of a child team are members of its parent."""
        rows = {(row["organization"]["login"], row["slug"]): row for row in await self.rows("/user/teams")}
        unread = list(rows)
        while unread:
            organization, _ = team = unread.pop()
            if (parent := rows[team].get("parent")) and (above := (organization, parent["slug"])) not in rows:
                # A team names only the one right above it.
                rows[above] = await self.get(f"/orgs/{quote(above[0], '')}/teams/{quote(above[1], '')}") or {}
                unread.append(above)
        return ["/".join(team) for team in rows]

    async def rows(self, path: str) -> list[dict[str, Any]]:
        """Return all pages of a list."""
        rows: list[dict[str, Any]] = []
        for page in range(1, _MOST_PAGES + 1):
            found = await self.get(f"{path}?per_page=100&page={page}")
            rows += found if isinstance(found, list) else []
            if len(rows) < page * 100:
                break
        return rows

    async def get(self, path: str) -> Any:
        """Return the JSON at a path, or None if the app lacks the permission for it."""
        url = parse_url(self._issuer)
        hosted = url.host == "github.com" or str(url.host).endswith(".ghe.com")
        api = f"https://api.{url.host}" if hosted else f"{self._issuer}/api/v3"
        headers = {**self._login.headers, "Accept": "application/vnd.github+json"}
        answer = await Requests(self._issuer).send("GET", api + path, headers=headers)
        is_limited = answer.headers.get("x-ratelimit-remaining") == "0" or "retry-after" in answer.headers
        if answer.status == 401:
            raise Refused("GitHub no longer takes this person's token.")
        is_closed = answer.status in (403, 404) and not is_limited and "rate limit" not in str(answer.document).lower()
        if is_closed and path not in self._expected:
            return None
        if answer.status != 200 or answer.value is None:
            raise OAuthError(f"GitHub's API answered HTTP {answer.status}.")
        self.answered.add(path)
        return answer.value
