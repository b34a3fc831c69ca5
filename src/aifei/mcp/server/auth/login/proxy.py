"""An authorization server for MCP clients, in front of one app at a provider that lets no client register."""

import base64
import hmac
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_plus, urlencode, urlsplit

from .....network import Zone, is_loopback
from .....redaction import note_lookup
from ....oauth.documents import canonical, secure_setting
from ....oauth.errors import OAuthError, Refused
from ....oauth.signing import require_extra
from ....oauth.tokens import Registration
from ....protocol.errors import RpcError, ToolError
from ....protocol.issuers import STANDARD, Provider, provider_named, scope_list
from ....protocol.reasons import CallError, Reason
from ...core.identity import Request, User
from ...core.observer import AuditEvent
from ...pages import NOT_STORED
from ...routes import Response, Route, RouteRequest
from ..bearer import BearerAuth, try_later
from .browser import Browsers, Endpoint, as_grant_errors, for_people
from .clients import AUTH_METHODS, Clients, FixedClient
from .consent import Consent
from .errors import GrantError
from .grants import Asked, Authenticate, Grants, Lifetimes
from .providers import GitHubProvider, OpenIdProvider
from .rules import AdmissionRules, Allow
from .vault import Vault

_LARGEST_REGISTRATION = 65536


class OAuthProxy(BearerAuth):
    """Lets people log in with GitHub, Google, Entra or any OpenID issuer, and issues tokens for this server alone.

    Register one app at the provider, with `callback_url` as its redirect URI, and give this object to the server as
    `authorize`.

    A person has at most 100 logins, and a new one ends the one that was used longest ago. At a refresh, only `allow` or
    the provider's own refusal of the grant ends a login. If the refresh brings no ID token, the last one's claims still
    count. With an issuer that gives no refresh token, a login ends when its access token does. If a worker is killed
    during a refresh, that login's refreshes get a 503 for up to a minute.

    An unused registration lasts a day, and past `max_registrations` a new one replaces the oldest. One that is in use
    lasts 60 days longer than its login. A faulty authorization request is redirected back only to loopback.

    A client ID document has at most 64 KiB, comes with no redirect, and describes a public client. It is kept as
    `Cache-Control` says, for an hour at most. A server on loopback may also fetch one from loopback.

    Args:
        provider: "github", "google", "entra", "cognito", or an OpenID issuer's URL.
        client_id: The app's id at the provider.
        client_secret: The app's secret.
        base_url: Where browsers and clients reach the server, without `path`. It is HTTPS, except on loopback.
        allow: Who may log in. Rules are "user:", "id:", "domain:", "org:" and "group:" with a value. Give a list of
            them, a mapping from each to the scopes that it grants, or a plain or async function that takes an
            `Account` and returns a `User`, True or None. It is asked again at each refresh.
        tenant: For Entra, the tenant's id or domain, or "organizations".
        issuer: The provider's URL, where it is not the usual one, as for Cognito or GitHub Enterprise.
        path: The path of the MCP endpoint.
        scopes: Scopes for everyone whom a rule, or True, admits. A function can grant no others. A client may ask for
            fewer of these and of a mapping's.
        provider_scopes: What to ask the provider for, besides what `allow` needs.
        store: A file's path or a Redis URL. By default, the server's Redis or else a file in the user's folder.
        secret: Encrypts tokens, logins and keys. By default `client_secret` does. When that changes, give its
            old value here.
        token_ttl: The seconds that an access token lasts.
        login_ttl: The seconds that a login lasts without a refresh.
        refresh_grace: The seconds for which a used refresh token still works. A later use ends the login.
        max_registrations: How many registrations that nobody has logged in with are kept.
        redirect_schemes: The schemes of apps, such as "cursor", that may get codes besides HTTPS and loopback.
        client_documents: Whether a client may name its client ID document, which this server then has to fetch.
        clients: Those that [need not register](login-proxy.md#clients), by id, with `redirect_uris`, `name` and
            `secret`.

    Raises:
        ValueError: If a setting is missing or unsafe.
        ImportError: Without the extra "auth".
    """

    _way = "login"

    def __init__(
        self,
        provider: str,
        *,
        client_id: str,
        client_secret: str,
        base_url: str,
        allow: Allow,
        tenant: str | None = None,
        issuer: str | None = None,
        path: str = "/mcp",
        scopes: str | Iterable[str] = (),
        provider_scopes: str | Iterable[str] = (),
        store: str | os.PathLike[str] | None = None,
        secret: str | bytes | None = None,
        token_ttl: float = 900,
        login_ttl: float = 30 * 86400,
        refresh_grace: float = 60,
        max_registrations: int = 10_000,
        redirect_schemes: Collection[str] = (),
        client_documents: bool = True,
        clients: Mapping[str, FixedClient] | None = None,
    ) -> None:
        require_extra("OAuthProxy", "jinja2")
        if not (client_id and client_secret):
            raise ValueError("OAuthProxy needs the client_id and the client_secret of your app at the provider.")
        if min(token_ttl, login_ttl, max_registrations) <= 0 or refresh_grace < 0:
            raise ValueError("token_ttl, login_ttl and max_registrations are above 0, and refresh_grace is not below.")
        row, issuer = _locate(provider, issuer, tenant)
        path = f"/{path.strip('/')}".rstrip("/")
        base = canonical(secure_setting(base_url))
        self.base_url = base = base.removesuffix(path) if urlsplit(base).path.endswith(path) else base
        self.callback_url = f"{base}/oauth/callback"
        self._resource = base + path
        rules = AdmissionRules(allow, scopes, groups_ignore_case=row.name == "github")
        if not callable(allow) and "org" in rules.kinds and not (row.organization_claim or row.name == "github"):
            raise ValueError('Only GitHub, Google and Entra tell a person\'s "org:". Use "domain:" or "group:".')
        super().__init__(self._resource, base, rules.scopes)
        self.vault = vault = Vault(base, secret or client_secret, store)
        self._browsers = Browsers(vault, base)
        kind = GitHubProvider if row.name == "github" else OpenIdProvider
        app = Registration(client_id, client_secret)
        self._provider = kind(issuer, row, app, self.callback_url, scope_list(provider_scopes), rules.kinds)
        zones = {Zone.PUBLIC, Zone.LOOPBACK} if is_loopback(urlsplit(base).hostname) else {Zone.PUBLIC}
        self._takes_documents, kept = client_documents, login_ttl + 60 * 86400
        self._clients = Clients(
            vault, zones if client_documents else (), redirect_schemes, max_registrations, kept, clients or {}
        )
        self._grants = Grants(vault, self._provider, rules, Lifetimes(token_ttl, login_ttl, refresh_grace))
        self._consent = Consent(
            base,
            self._check_resource,
            browsers=self._browsers,
            clients=self._clients,
            grants=self._grants,
            provider=self._provider,
            rules=rules,
        )
        self._scopes = rules.scopes
        self._base_path = prefix = unquote(urlsplit(base).path)
        self.callback_route = Route(f"{prefix}/oauth/callback", for_people(self._consent.come_back))
        self.routes = [
            Route(f"/.well-known/oauth-authorization-server{prefix}", _for_programs(self._describe), any_origin=True),
            Route(f"{prefix}/oauth/register", _for_programs(self._register, 201), ["POST"], any_origin=True),
            Route(f"{prefix}/oauth/token", _for_programs(self._token), ["POST"], any_origin=True),
            Route(f"{prefix}/oauth/revoke", _for_programs(self._revoke), ["POST"], any_origin=True),
            Route(f"{prefix}/oauth/authorize", for_people(self._ask)),
            # The form checks its origin against `base_url` itself, since a reverse proxy may have changed the Host.
            Route(f"{prefix}/oauth/consent", for_people(self._consent.answer), ["POST"], any_origin=True),
            self.callback_route,
        ]

    async def __call__(self, request: Request) -> User:
        """Return the user of a request's token. Raises `Unauthorized`, or a 503 while the store is down."""
        token = self._token_of(request)
        known = self._grants.checked.get(token)
        if known and time.time() < known[1]:
            return known[0]
        try:
            user = await self._grants.check(token)
        except RpcError:
            raise try_later() from None
        if user is None:
            raise self._invalid("The token is not one of this server, has expired, or was revoked.")
        return user

    async def provider_token(self, user: User) -> str:
        """Return a user's access token at the provider, refreshed if need be. Raises `ToolError` if there is none."""
        try:
            return note_lookup(await self._grants.provider_token(user))
        except Refused:
            raise CallError(
                f"Your login with {self._provider.title} has ended. Log in again.", Reason.CREDENTIAL_NEEDED
            ) from None
        except (OAuthError, RpcError) as error:
            raise ToolError(f"Your login with {self._provider.title} cannot be used now. Try again later.") from error

    def _use_redis(self, url: str | None) -> None:
        """Keep logins in the server's Redis, unless `store` was given. The server calls this."""
        self.vault.use_redis(url)

    def _use_audit(self, audit: AuditEvent) -> None:
        """Write each login to the server's audit log. The server calls this."""
        self._consent.audit = audit

    async def close(self) -> None:
        """Release the store's connections. The server calls this."""
        self._grants.stop()
        await self.vault.close()

    async def _describe(self, request: RouteRequest) -> dict[str, Any]:
        endpoints = {"authorization": "authorize", "token": "token", "registration": "register", "revocation": "revoke"}
        return {
            "issuer": self.base_url,
            **{f"{name}_endpoint": f"{self.base_url}/oauth/{path}" for name, path in endpoints.items()},
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "grant_types_supported": ["authorization_code", "refresh_token"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": AUTH_METHODS,
            "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
            "authorization_response_iss_parameter_supported": True,
            "client_id_metadata_document_supported": self._takes_documents,
        } | ({"scopes_supported": self._scopes} if self._scopes else {})

    async def _register(self, request: RouteRequest) -> dict[str, Any]:
        if len(request.body) > _LARGEST_REGISTRATION:
            raise GrantError("invalid_client_metadata", "The registration is larger than 64 KiB.")
        return await self._clients.register(request.json)

    async def _ask(self, request: RouteRequest) -> Response:
        query = self._with_one_resource(request.scope.get("query_string", b""))
        return await self._consent.ask(RouteRequest(Request({**request.scope, "query_string": query}), b"", {}))

    async def _token(self, request: RouteRequest) -> dict[str, Any]:
        request = RouteRequest(request, self._with_one_resource(request.body), {})
        form = request.form
        self._check_resource(form)
        client_id, authenticate = self._credentials(request)
        try:
            match form.get("grant_type"):
                case "authorization_code":
                    grant, response = await self._grants.redeem(form, authenticate)
                case "refresh_token":
                    grant, response = await self._grants.refresh(form.get("refresh_token", ""), authenticate)
                case _:
                    raise GrantError("unsupported_grant_type", "The grants are authorization_code and refresh_token.")
        except GrantError as error:
            # Only this code makes a client register again. Otherwise its next login would end on an error page.
            if error.code == "invalid_grant" and await self._clients.is_forgotten(client_id):
                raise GrantError("invalid_client", "This client is not registered. Register again.") from None
            raise
        with suppress(RpcError):  # The code or token is used up, so the client has to get its answer.
            await self._clients.keep(client_id, grant.account_id)
        return response

    async def _revoke(self, request: RouteRequest) -> dict[str, Any]:
        if "token" not in request.form:
            raise GrantError("invalid_request", "The token is missing.")
        await self._grants.revoke(request.form["token"], self._credentials(request)[1])
        return {}

    def _credentials(self, request: RouteRequest) -> tuple[str, Authenticate]:
        """Return the client that a request claims to be from, and the check of that against a login."""
        client_id, secret = request.form.get("client_id", ""), request.form.get("client_secret", "")
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            try:
                client_id, _, secret = map(unquote_plus, base64.b64decode(encoded).decode().partition(":"))
            except ValueError:
                raise GrantError("invalid_client", "The Authorization header is not valid.") from None

        def authenticate(asked: Asked) -> None:
            if client_id != asked.client_id:
                raise GrantError("invalid_grant", "This belongs to another client.")
            if asked.has_secret and not hmac.compare_digest(
                secret.encode(), self._clients.secret_of(client_id).encode()
            ):
                raise GrantError("invalid_client", "The client secret is missing or wrong.")

        return client_id, authenticate

    def _with_one_resource(self, fields: bytes) -> bytes:
        """Return a query or a form without repeats of `resource`, which RFC 8707 allows. A foreign one stays."""
        try:
            pairs = parse_qsl(fields.decode(errors="replace"), keep_blank_values=True, max_num_fields=1000)
        except ValueError:
            return fields  # Reading them gives the reason.
        resources = sorted((pair for pair in pairs if pair[0] == "resource"), key=lambda pair: self._is_ours(pair[1]))
        return urlencode([pair for pair in pairs if pair[0] != "resource"] + resources[:1]).encode()

    def _is_ours(self, resource: str) -> bool:
        try:
            return canonical(resource or self._resource) in (self._resource, self.base_url, *self._other_names)
        except OAuthError:
            return False

    def _check_resource(self, fields: Mapping[str, str]) -> None:
        if not self._is_ours(fields.get("resource", "")):
            raise GrantError("invalid_target", f"This server issues tokens only for {self._resource}.")


def _locate(provider: str, issuer: str | None, tenant: str | None) -> tuple[Provider, str]:
    """Return the provider's row in the table, and its issuer's URL."""
    if "://" in provider and issuer:
        raise ValueError("The provider is a URL already, so leave out `issuer`.")
    row, issuer = (STANDARD, provider) if "://" in provider else (provider_named(provider), issuer)
    if tenant and (issuer or not row.has_tenants):
        raise ValueError('`tenant` goes only with "entra", and in place of `issuer`.')
    if tenant:
        issuer = f"https://login.microsoftonline.com/{tenant.strip()}/v2.0"
    if not (issuer := issuer or row.issuer):
        raise ValueError(f"The provider {provider!r} needs its `{'tenant' if row.has_tenants else 'issuer'}`.")
    return row, secure_setting(issuer).rstrip("/")


def _for_programs(endpoint: Callable[[RouteRequest], Awaitable[dict[str, Any]]], status: int = 200) -> Endpoint:
    """Make an endpoint answer in JSON, with OAuth's form of an error."""

    async def answer(request: RouteRequest) -> Response:
        try:
            with as_grant_errors():
                return Response(await endpoint(request), status, [NOT_STORED])
        except GrantError as error:
            challenge = [("www-authenticate", 'Basic realm="clients"')] if error.status == 401 else []
            return Response(error.fields(), error.status, [NOT_STORED, *challenge])

    return answer
