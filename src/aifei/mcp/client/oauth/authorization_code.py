"""A program that acts for a person: the authorization code grant."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import closing

from msgspec.structs import replace

from ...oauth import code_grant
from ...oauth.discovery import Discovery
from ...oauth.errors import OAuthError
from ...oauth.person import PersonAuth
from ...oauth.store import FileTokenStore, TokenStore
from ...oauth.tokens import Login, new_login
from .browser import Browser, Redirect
from .errors import LoginRequired


class OAuth(PersonAuth):
    """Uses a person's stored login to each server, and refreshes it.

    A login remembers its `issuer`, `provider` and DPoP key, so a plain `OAuth()` can refresh it. A refused request is
    sent again at most three times, and a scope that was withheld is not asked for again until the next `login`. A
    server of revision 2025-03-26, which has no resource metadata, is taken to be its own issuer. A final slash on an
    issuer makes no difference.

    A server's name counts as private or local only if the server shows its certificate at that address. Behind an HTTP
    proxy, a name is judged by what it resolves to here, and one that only the proxy can resolve is left to the proxy.

    Args:
        browser: What happens when there is no login. False: the call raises `LoginRequired`. True: the system's
            browser opens. "paste": the person is asked on the terminal. A function is given the page's URL; it may
            return the address that the browser ended at, or else that is awaited on loopback.
        scopes: What to ask for, besides those in the server's challenge. By default, those that the server names.
        client_id: A client that you registered with the issuer.
        client_secret: Its secret. Without `issuer`, the login is refused, and the error names the server's issuer.
        issuer: The only authorization server to use. By default, the first that the server names.
        provider: "entra" or "cognito", to allow their [known departures](authorization.md#entra-and-cognito).
        dpop: Bind tokens to a key even if the server does not require it.
        client_metadata_url: Your client ID metadata document, which is used if the issuer takes those.
        client_name: The name under which a client with neither an id nor a document registers.
        redirect_uri: For an issuer that needs an exact match. By default `http://127.0.0.1:PORT/callback`, on a free
            port.
        store: Where logins are kept. By default, a `FileTokenStore()`.
        login_timeout: The seconds that a person has.

    Raises:
        ValueError: If the options do not fit together.
    """

    def __init__(
        self,
        *,
        browser: Browser = False,
        scopes: str | Iterable[str] = (),
        client_id: str | None = None,
        client_secret: str | None = None,
        issuer: str | None = None,
        provider: str | None = None,
        dpop: bool = False,
        client_metadata_url: str | None = None,
        client_name: str = "aifei",
        redirect_uri: str | None = None,
        store: TokenStore | None = None,
        login_timeout: float = 600,
    ) -> None:
        if not callable(browser) and browser not in (True, False, "paste"):
            raise ValueError(f'browser is True, False, "paste" or a function, not {browser!r}.')
        super().__init__(
            FileTokenStore() if store is None else store,
            scopes=scopes,
            client_id=client_id,
            client_secret=client_secret,
            issuer=issuer,
            provider=provider,
            dpop=dpop,
            client_metadata_url=client_metadata_url,
            client_name=client_name,
        )
        self.browser, self.redirect_uri, self.login_timeout = browser, redirect_uri, login_timeout

    async def login(self, url: str, *, browser: Browser | None = None) -> None:
        """Log in to the server at `url` now, and store the tokens. Raises `OAuthError`.

        By default this opens the system's browser.
        """
        slot = self._slot(url)
        async with slot.turn():
            found, scopes = await self._survey(url)
            await self._authorize(browser or self.browser or True, slot.server, found, scopes, None)

    async def _grant(self, server: str, found: Discovery, scopes: tuple[str, ...], working: Login | None) -> Login:
        self._require_named_issuer(found)
        await self._require_same_issuer(server, found)
        if self.browser:
            return await self._authorize(self.browser, server, found, scopes, working)
        raise LoginRequired(
            server,
            scopes if working or self.scopes else (),
            client_id=self.client_id,
            redirect_uri=self.redirect_uri,
            issuer=found.issuer_url if found.chosen else None,
            provider=found.provider.name,
            dpop=self.dpop,
        )

    async def _authorize(
        self, browser: Browser, server: str, found: Discovery, scopes: tuple[str, ...], working: Login | None
    ) -> Login:
        """Ask the person, and store their login before the browser is told that it worked."""
        await code_grant.check_issuer(found)
        state, verifier = secrets.token_urlsafe(), code_grant.new_verifier()
        uri = self.redirect_uri or (working.redirect_uri if working else None)
        with closing(Redirect(uri, required=bool(self.redirect_uri))) as redirect:
            client = await self._client(found, redirect.uri, scopes, working, native=bool(redirect.socket))
            login = replace(new_login(found, client, scopes), redirect_uri=redirect.uri)
            login = replace(login, id=working.id) if working else login
            async with redirect.visit(browser, code_grant.login_page(found, login, state, verifier), state) as arrival:
                try:
                    answer = await asyncio.wait_for(arrival, self.login_timeout)
                except TimeoutError:
                    raise OAuthError(f"Nobody logged in to {server} in {self.login_timeout:g} s.") from None
                login, _ = await code_grant.redeem(found, login, answer, verifier)
                await self._keep(self._slot(server), login)
        return login
