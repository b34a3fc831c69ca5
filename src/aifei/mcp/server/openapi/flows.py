"""The OAuth endpoints that a document names, for an issuer that publishes no metadata."""

from collections.abc import Iterable
from urllib.parse import urljoin

from ...oauth.discovery import Issuer
from .document import Json, as_dict, as_text

_GRANTS = {
    "authorizationCode": "authorization_code",
    "accessCode": "authorization_code",
    "clientCredentials": "client_credentials",
    "application": "client_credentials",
}


def flows_in(schemes: Iterable[Json], base_url: str) -> list[Issuer]:
    """Return the endpoints of each flow that we can use. Relative URLs start from the API's own."""
    found = []
    for scheme in schemes:
        # In OpenAPI 2, a scheme is itself its one flow.
        for kind, flow in (as_dict(scheme.get("flows")) or {as_text(scheme.get("flow")): scheme}).items():
            token, page = (as_text(as_dict(flow).get(key)) for key in ("tokenUrl", "authorizationUrl"))
            if token and kind in _GRANTS:
                token, page = urljoin(f"{base_url}/", token), page and urljoin(f"{base_url}/", page)
                # A document cannot say whether PKCE works, and an issuer that lacks it ignores the challenge.
                grants = (_GRANTS[kind],)
                found.append(
                    Issuer("", token, page, code_challenge_methods_supported=("S256",), grant_types_supported=grants)
                )
    return found
