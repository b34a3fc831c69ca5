"""The person's part of a login: the consent page, the visit to the provider, and the way back to the client."""

import re
from collections.abc import Callable, Collection, Mapping
from urllib.parse import urlencode, urlsplit

from .....network import is_loopback
from ....protocol.issuers import scope_list
from ...core.identity import User
from ...core.observer import AuditEvent, audit_nothing
from ...pages import Header, page, redirect
from ...routes import Response, RouteRequest
from .browser import Browsers, as_grant_errors
from .clients import Client, Clients
from .errors import GrantError
from .grants import Asked, Grants
from .providers import IdentityProvider
from .rules import AdmissionRules, name_of

_LONGEST_STATE = 1500


class Consent:
    """The endpoints that a browser visits. Each raises `GrantError` for what only the person should see.

    Consent is asked at every login and never remembered. Any program can use a client id whose redirect is on
    loopback, so an earlier yes says nothing about who is asking now.
    """

    def __init__(
        self,
        issuer: str,
        check_resource: Callable[[Mapping[str, str]], None],
        *,
        browsers: Browsers,
        clients: Clients,
        grants: Grants,
        provider: IdentityProvider,
        rules: AdmissionRules,
    ) -> None:
        self._issuer, self._check_resource = issuer, check_resource
        self._browsers, self._clients, self._grants = browsers, clients, grants
        self._provider, self._rules = provider, rules
        self.audit: AuditEvent = audit_nothing

    async def ask(self, request: RouteRequest) -> Response:
        """Check a client's request, and show the consent page."""
        query = request.query
        client = await self._clients.find(query.get("client_id", ""))
        uri = query.get("redirect_uri") or (client.redirect_uris[0] if len(client.redirect_uris) == 1 else "")
        self._clients.require_redirect(client, uri)
        url = urlsplit(uri)
        is_web = url.scheme in ("http", "https")
        is_on_loopback = is_web and is_loopback(url.hostname)
        try:
            with as_grant_errors():
                asked = self._read(query, client, uri, self._rules.scopes)
                provider_scopes = await self._provider.scopes()
        except GrantError as error:
            # Anyone can register any site, so the browser goes to one only after the person has seen its name.
            if not is_on_loopback:
                raise
            return self._back(uri, query.get("state", "")[:_LONGEST_STATE] or None, error.fields())
        ticket, cookie = self._browsers.ticket(request, "consent", asked)
        if is_web:
            destination = f"this device ({url.hostname})" if is_on_loopback else url.hostname
        else:
            destination = f"the app “{url.scheme}”"
        return page(
            "consent.html",
            "Allow this application?",
            headers=[cookie],
            client=client.name,
            is_fixed=self._clients.is_fixed(client.id),
            publisher=urlsplit(client.id).hostname,
            server=urlsplit(self._issuer).netloc,
            destination=destination,
            redirect_uri=uri,
            is_local=is_on_loopback or not is_web,
            scopes=asked.scopes,
            provider=self._provider.title,
            provider_scopes=provider_scopes,
            ticket=ticket,
            action=f"{self._issuer}/oauth/consent",
        )

    def _read(self, query: Mapping[str, str], client: Client, uri: str, known: Collection[str]) -> Asked:
        if query.get("response_type") != "code":
            raise GrantError("unsupported_response_type", "The only response type is code.")
        challenge = query.get("code_challenge", "")
        if query.get("code_challenge_method") != "S256" or not re.fullmatch(r"[A-Za-z0-9_-]{43}", challenge):
            raise GrantError("invalid_request", "The application has to use PKCE with S256.")
        if len(query.get("state", "")) > _LONGEST_STATE:
            raise GrantError("invalid_request", f"The state is longer than {_LONGEST_STATE} characters.")
        self._check_resource(query)
        # Clients ask for scopes such as openid out of habit, so unknown ones are left out and not refused.
        scopes = tuple(scope for scope in scope_list(query.get("scope", "")) if scope in known) or tuple(known)
        return Asked(client.id, client.has_secret, uri, challenge, scopes, query.get("state"))

    async def answer(self, request: RouteRequest) -> Response:
        """Take the person's answer. Only a yes sends them to the provider."""
        asked = self._browsers.read_ticket(request, "consent", Asked)
        try:
            if request.form.get("answer") != "allow":
                raise GrantError("access_denied", "The person did not allow this application.")
            with as_grant_errors():
                return await self.visit_provider(asked)
        except GrantError as error:
            return self._back(asked.redirect_uri, asked.state, error.fields())

    def signed_in(self, request: RouteRequest) -> tuple[User, str] | None:
        """Return the user that `visit_provider` has lately found in this browser, and their account's name.

        Raises `GrantError` if the browser is back from a visit that failed.
        """
        self._browsers.outcome(request)
        if not (known := self._browsers.recall(request, "user", tuple[str, list[str], str, list[str]])):
            return None
        id, scopes, name, admitted_by = known
        remaining = self._rules.remaining(scopes, admitted_by)
        return None if remaining is None else (User(id, frozenset(remaining)), name)

    def sign_out(self) -> Header:
        """Return the header after which `signed_in` knows nobody in a browser."""
        return self._browsers.forget("user")

    async def visit_provider(self, purpose: Asked | str) -> Response:
        """Send the browser to the provider: for a client, or only to learn who is there and go on to a URL of ours."""
        state, cookie = self._browsers.depart(purpose)
        address = await self._provider.page(state, self._browsers.verifier(state), self._browsers.nonce(state))
        return redirect(address, cookie)

    async def come_back(self, request: RouteRequest) -> Response:
        """Finish the login at the provider, and send the browser to the client with a code or an error."""
        browsers = self._browsers
        purpose: Asked | str
        state, purpose, spent = await browsers.arrive(request, Asked | str)  # type: ignore[arg-type]
        account = None
        try:
            with as_grant_errors():
                login, account, memory = await self._provider.redeem(
                    request.query, browsers.verifier(state), browsers.nonce(state)
                )
                await browsers.spend(state)
                if isinstance(purpose, str):
                    user = await self._rules.require(account)
                    self.audit("login", user, name_of(account))
                    known = user.id, user.scopes, name_of(account), self._rules.fitting(account)
                    return redirect(purpose, spent, browsers.remember("user", known))
                code, user = await self._grants.begin(purpose, login, account, memory)
                self.audit("login", user, name_of(account), redirect_uri=purpose.redirect_uri.partition("?")[0][:200])
                outcome = {"code": code}
        except GrantError as error:
            self.audit("login", None, name_of(account) if account else None, "refused", reason=error.code)
            if isinstance(purpose, str):
                return redirect(browsers.with_outcome(purpose, error.code, str(error)), spent)
            outcome = error.fields()
        return self._back(purpose.redirect_uri, purpose.state, outcome, spent)

    def _back(self, uri: str, state: str | None, outcome: Mapping[str, str], *headers: Header) -> Response:
        query = {**outcome, "iss": self._issuer} | ({} if state is None else {"state": state})
        return redirect(f"{uri}{'&' if '?' in uri else '?'}{urlencode(query)}", *headers)
