"""From a server's URL and its challenge to the authorization server that issues its tokens."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ...web import URL
from ..protocol.issuers import STANDARD, Provider, WrongIssuer, discover_issuer, first_document, same_issuer
from .documents import canonical, parse_url, secure_url, shaped
from .errors import OAuthError
from .requests import Requests


class Issuer(msgspec.Struct, frozen=True):
    """What we use of an authorization server's metadata (RFC 8414)."""

    issuer: str
    token_endpoint: str
    authorization_endpoint: str = ""
    registration_endpoint: str = ""
    scopes_supported: tuple[str, ...] = ()
    code_challenge_methods_supported: tuple[str, ...] = ()
    grant_types_supported: tuple[str, ...] = ()
    token_endpoint_auth_methods_supported: tuple[str, ...] = ()
    dpop_signing_alg_values_supported: tuple[str, ...] = ()
    authorization_response_iss_parameter_supported: bool = False
    client_id_metadata_document_supported: bool = False
    revocation_endpoint: str = ""
    userinfo_endpoint: str = ""
    jwks_uri: str = ""

    @property
    def secret_method(self) -> str:
        """How this issuer wants a client secret sent."""
        methods = ("client_secret_basic", "client_secret_post", "none")
        return next((method for method in methods if method in self.token_endpoint_auth_methods_supported), methods[0])


class Resource(msgspec.Struct, frozen=True):
    """What we use of a protected resource's metadata (RFC 9728). Some servers give a list of names as `resource`."""

    resource: tuple[str, ...]
    authorization_servers: tuple[str, ...] = ()
    scopes_supported: tuple[str, ...] = ()
    dpop_bound_access_tokens_required: bool = False


class Discovery(msgspec.Struct, frozen=True):
    """All that is known of where one server's tokens come from.

    `issuer_url` is the name by which the issuer was found. `issuer.issuer` is what it calls itself, which may differ
    by a final slash or by how it names a tenant. `chosen` says that the user named the issuer, and not the server.
    """

    resource: str
    issuer_url: str
    issuer: Issuer
    provider: Provider = STANDARD
    chosen: bool = False
    scopes_supported: tuple[str, ...] = ()
    needs_dpop: bool = False

    @property
    def web(self) -> Requests:
        """Sends requests to the issuer."""
        return Requests(self.issuer_url if self.chosen else self.resource)


async def discover(
    server: str,
    challenge: Mapping[str, str] | None,
    expected: str | None,
    provider: Provider,
    declared: Iterable[Issuer] = (),
) -> Discovery:
    """Find a server's metadata and its issuer's. Raises `OAuthError`.

    `challenge` is None if the server has not asked for a token. `expected` is the only issuer to use, if there is one.
    Without metadata, the first of `declared` is used whose token endpoint is at the origin of `expected`.
    """
    web, url = Requests(server), secure_url(server)
    issuer_web = Requests(expected) if expected else web
    origin, root = str(url.origin()), f"{url.origin()}/.well-known/oauth-protected-resource"
    addresses = [root + url.raw_path.rstrip("/"), root]
    if named := (challenge or {}).get("resource_metadata"):
        with suppress(ValueError):
            named = str(url.join(URL(named)))
        addresses.insert(0, named)
    document = await first_document(addresses, web.fetch, "resource")
    if document is None:
        if named:
            raise OAuthError(f"{server} names metadata at {canonical(named)}, but none is there.")
        # In revision 2025-03-26 the server is its own issuer, with or without metadata.
        issuer = await find_issuer(issuer_web, expected or origin, provider)
        for flow in declared if issuer is None else ():
            if expected is None or parse_url(flow.token_endpoint).origin() == parse_url(expected).origin():
                name = expected or str(parse_url(flow.token_endpoint).origin())
                return Discovery(server, name, replace(flow, issuer=name), provider, bool(expected))
        if issuer is None and (challenge is None or expected not in (None, origin)):
            raise OAuthError(f"Found no OAuth metadata for {expected or server}.")
        issuer = issuer or Issuer(origin, f"{origin}/token", f"{origin}/authorize", f"{origin}/register", (), ("S256",))
        return Discovery(server, expected or origin, issuer, provider, bool(expected))
    resource = shaped(document, Resource, f"The metadata of {server}")
    own_name = _own_name(server, resource)
    listed = resource.authorization_servers or (origin,)
    names = [name for name in listed if expected is None or same_issuer(name, expected)]
    if not names:
        raise OAuthError(f"{server} takes tokens from {list(listed)!r:.500}, not from {expected}.")
    for name in names[:3]:
        if issuer := await find_issuer(issuer_web, name, provider):
            found = Discovery(own_name, name, issuer, provider, bool(expected), resource.scopes_supported)
            return replace(found, needs_dpop=resource.dpop_bound_access_tokens_required)
    raise OAuthError(f"Found no OAuth metadata for the issuer {canonical(names[0])}.")


def _own_name(server: str, resource: Resource) -> str:
    for name in resource.resource:
        if name.lower().startswith("http") and f"{server}/".startswith(f"{canonical(name)}/"):
            return name
    raise OAuthError(f"{server} asks for a token for another resource, {' '.join(resource.resource)!r:.300}.")


async def find_issuer(web: Requests, name: str, provider: Provider, *, openid: bool = False) -> Issuer | None:
    """Return an issuer's metadata, or None. With `openid`, it is that for checking ID tokens. Raises `OAuthError`."""
    parse_url(name)
    try:
        field = "jwks_uri" if openid else "token_endpoint"
        found = await discover_issuer(name, web.fetch, field, provider, openid_first=openid)
    except WrongIssuer as error:
        raise OAuthError(str(error)) from None
    return shaped(found, Issuer, f"The metadata of {canonical(name)}") if found else None


async def require_issuer(
    name: str, provider: Provider = STANDARD, web: Requests | None = None, *, openid: bool = False
) -> Issuer:
    """Return the metadata of an issuer that has to have some. Raises `OAuthError`."""
    issuer = await find_issuer(web or Requests(name), name, provider, openid=openid)
    if issuer is None:
        raise OAuthError(f"Found no OAuth metadata for the issuer {canonical(name)}.")
    return issuer
