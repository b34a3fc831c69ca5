"""OAuth issuers: how their metadata is found, and how some well-known ones depart from the standards.

The table here is the only place that names a vendor's departures. The caller does all fetching.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from ...spelling import suggest
from .errors import McpError

Fetch = Callable[[str], Awaitable[dict[str, Any]]]
"""Returns the JSON object at a URL, or {} if there is none. An outage must raise, so that it is not taken for that."""

_GUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_ANY_TENANT = "{tenantid}"


class Provider(Struct, frozen=True, kw_only=True):
    """How one vendor's issuer behaves. The defaults are what the standards say."""

    name: str = ""
    title: str = ""
    # The issuer's URL, where the vendor has only one.
    issuer: str = ""
    # It does PKCE with S256, whatever its metadata says.
    unlisted_pkce: bool = False
    # It takes the `resource` parameter. Otherwise each scope starts with the name of its API.
    takes_resource: bool = True
    # The first segment of the issuer's path is a tenant, which the metadata and the tokens may name in another way.
    has_tenants: bool = False
    # What else a login must send to get a refresh token. None means `offline_access` with `prompt=consent`.
    offline_query: Mapping[str, str] | None = None
    # It knows `offline_access`, whatever its metadata says.
    unlisted_offline_access: bool = False
    # A refresh has to name the scopes again.
    refresh_needs_scope: bool = False
    # Its access tokens may have no `aud`. They name the app in `client_id`, and say what they are in `token_use`.
    audience_in_client_id: bool = False
    # Its tokens may leave the scheme out of `iss`.
    bare_issuer: bool = False
    # The scopes besides `openid` that a login asks for to learn who a person is, if the issuer lists them.
    identity_scopes: tuple[str, ...] = ("email", "profile")
    scope_claims: tuple[str, ...] = ("scope", "scp")
    group_claims: tuple[str, ...] = ("groups",)
    organization_claim: str = ""
    email_verified_claim: str = "email_verified"
    # Outside an organization it vouches only for addresses in these domains. It checked any other just once, long ago.
    own_email_domains: tuple[str, ...] = ()
    # Its UserInfo endpoint takes the access tokens that a login gives.
    has_userinfo: bool = True
    # It gives every app a token for any API, with no scope in it, and leaves it to the API to refuse that.
    gives_empty_tokens: bool = False
    # The domains of its issuers. They only ever make a check stricter: an allowance needs the vendor's name.
    domains: tuple[str, ...] = ()


STANDARD = Provider()
PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider(
            name="entra",
            title="Microsoft",
            unlisted_pkce=True,
            takes_resource=False,
            has_tenants=True,
            offline_query={},  # Where only administrators may consent, `prompt=consent` stops everyone else.
            unlisted_offline_access=True,
            refresh_needs_scope=True,
            scope_claims=("scp", "roles"),
            group_claims=("groups", "roles"),
            organization_claim="tid",
            email_verified_claim="xms_edov",
            has_userinfo=False,
            gives_empty_tokens=True,
            domains=(
                "login.microsoftonline.com",
                "login.microsoftonline.us",
                "login.partner.microsoftonline.cn",
                "sts.windows.net",
                "ciamlogin.com",
            ),
        ),
        Provider(
            name="cognito",
            title="Amazon Cognito",
            unlisted_pkce=True,
            audience_in_client_id=True,
            identity_scopes=("email",),  # A pool lists `profile`, but a new app client may not ask for it.
            group_claims=("cognito:groups",),
        ),
        Provider(
            name="google",
            title="Google",
            issuer="https://accounts.google.com",
            offline_query={"access_type": "offline", "prompt": "consent"},
            bare_issuer=True,
            organization_claim="hd",
            own_email_domains=("gmail.com", "googlemail.com"),
        ),
        Provider(name="github", title="GitHub", issuer="https://github.com", offline_query={}),
    )
}


def provider_named(name: str | None) -> Provider:
    """Return a row of the table, or the standard one for no name. Raises ValueError for an unknown name."""
    if name and name not in PROVIDERS:
        raise ValueError(f"There is no provider {name!r}; {suggest(name, PROVIDERS)}")
    return PROVIDERS[name] if name else STANDARD


def provider_at(issuer: str) -> Provider:
    """Return the row of the vendor in whose domains an issuer is, or the standard one."""
    host = f".{urlsplit(issuer).hostname}"
    return next((it for it in PROVIDERS.values() if any(host.endswith(f".{name}") for name in it.domains)), STANDARD)


def provider_hint(has_departure: Callable[[Provider], bool]) -> str:
    """Return a sentence that names the settings which allow a departure."""
    settings = [f'provider="{name}"' for name, provider in PROVIDERS.items() if has_departure(provider)]
    return f"If this is that vendor's issuer, set {' or '.join(settings)}."


def scope_list(*groups: str | Iterable[Any]) -> tuple[str, ...]:
    """Return the union of scopes given as text or as lists, in order. Whatever is not printable text is left out."""
    lists = ([group] if isinstance(group, str) else group for group in groups)
    words = (word for items in lists for item in items if isinstance(item, str) for word in item.split())
    return tuple(dict.fromkeys(word for word in words if word.isprintable()))


def is_guid(text: Any) -> bool:
    """Tell whether this is a GUID, which is how Entra names tenants and apps in tokens."""
    return isinstance(text, str) and _GUID.fullmatch(text) is not None


def tenant_of(issuer: str) -> str:
    """Return the first segment of an issuer's path."""
    return [*issuer.split("/"), "", "", ""][3]


def with_tenant(issuer: str, tenant: str) -> str:
    """Return an issuer's URL with another first segment."""
    parts = issuer.split("/")
    return "/".join([*parts[:3], tenant, *parts[4:]])


def same_issuer(first: str, second: str) -> bool:
    """Tell whether two names differ by a final slash at most. Both lead to the same metadata."""
    return first.strip().rstrip("/") == second.strip().rstrip("/")


def fits_issuer(claimed: Any, issuer: str) -> bool:
    """Tell whether `claimed` is exactly the issuer that the metadata named, for any tenant if it left that open."""
    if isinstance(claimed, str) and tenant_of(issuer) == _ANY_TENANT and is_guid(tenant_of(claimed)):
        return claimed == with_tenant(issuer, tenant_of(claimed))
    return bool(claimed == issuer)


def is_alias(name: str, claimed: str) -> bool:
    """Tell whether `name` has a tenant's domain, or a word such as "organizations", where `claimed` has its id."""
    tenant = tenant_of(claimed)
    names_tenant = is_guid(tenant) or tenant == _ANY_TENANT
    return names_tenant and not is_guid(tenant_of(name)) and same_issuer(with_tenant(name, tenant), claimed)


class WrongIssuer(ValueError):
    """The metadata at an issuer's address is that of another issuer."""

    def __init__(self, name: str, claimed: Any) -> None:
        message = f"The metadata of the issuer {name!r:.200} claims to be that of {claimed!r:.200}."
        if isinstance(claimed, str) and is_alias(name, claimed):
            message += " " + provider_hint(lambda provider: provider.has_tenants)
        super().__init__(message)


async def first_document(addresses: Iterable[str], fetch: Fetch, field: str) -> dict[str, Any] | None:
    """Return the first document at these addresses that has `field`, or None.

    Some sites answer an unknown path with a server error, so a failure is raised only if no later address helps.
    """
    failure = None
    for address in dict.fromkeys(addresses):
        try:
            if field in (document := await fetch(address)):
                return document
        except ServerFailure as error:
            failure = failure or error
    if failure:
        raise failure
    return None


class ServerFailure(McpError):
    """What a `Fetch` raises when the site answers, but with a server error."""


async def discover_issuer(
    name: str, fetch: Fetch, field: str, provider: Provider = STANDARD, *, openid_first: bool = False
) -> dict[str, Any] | None:
    """Return the first of an issuer's metadata documents (RFC 8414, OpenID Discovery) that has `field`, or None.

    The order is the one that MCP prescribes, or with `openid_first` its reverse. Where an issuer has both documents,
    only the OpenID one may name the UserInfo endpoint. Raises `WrongIssuer` if it names another issuer.
    """
    url = urlsplit(name.strip())
    origin, path = f"{url.scheme}://{url.netloc}", url.path.rstrip("/")
    addresses = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    metadata = await first_document(reversed(addresses) if openid_first else addresses, fetch, field)
    if metadata is not None:
        claimed = metadata.get("issuer")
        if not (
            isinstance(claimed, str)
            and (same_issuer(name, claimed) or (provider.has_tenants and is_alias(name, claimed)))
        ):
            raise WrongIssuer(name, claimed)
    return metadata
