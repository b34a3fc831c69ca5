"""Tokens that act for a person, wherever that person's browser is."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from ..protocol.issuers import same_issuer
from . import code_grant
from .auth import TokenAuth
from .discovery import Discovery
from .documents import canonical
from .errors import CLIENT_REFUSED, OAuthError, Refused
from .requests import challenges_of
from .store import TokenStore
from .tokens import Login, Registration, refresh, revoke

_log = logging.getLogger("aifei.mcp")


class PersonAuth(TokenAuth):
    """Refreshes and revokes a person's logins. A subclass says how to ask the person. The options are `OAuth`'s."""

    _grant_type = "authorization_code"

    def __init__(
        self,
        store: TokenStore,
        *,
        scopes: str | Iterable[str] = (),
        client_id: str | None = None,
        client_secret: str | None = None,
        issuer: str | None = None,
        provider: str | None = None,
        dpop: bool = False,
        client_metadata_url: str | None = None,
        client_name: str = "aifei",
    ) -> None:
        if client_secret and not client_id:
            raise ValueError("A client secret needs its client id.")
        if client_metadata_url and not client_metadata_url.startswith("https://"):
            raise ValueError("The client metadata URL must start with https://.")
        super().__init__(store, issuer, scopes, provider, dpop)
        self.client_id, self._secret = client_id, client_secret or ""
        self.client_metadata_url, self.client_name = client_metadata_url, client_name

    async def logout(self, url: str) -> bool:
        """Forget the login to the server at `url`, revoke its tokens, and say whether there was one.

        If the issuer cannot be told, the login is still forgotten, and a warning is logged.
        """
        slot, login = self._slot(url), None
        async with self.store.lock(slot.server):
            with suppress(OAuthError):
                login = await self._load(slot.server)
            slot.take(None, "store")
            existed = await self.store.delete(slot.server)
        try:
            if login:
                await revoke(self._with_secret(login))
        except OAuthError as error:
            _log.warning("The login to %s is forgotten, but its tokens were not revoked. %s", slot.server, error)
        return existed

    def _with_secret(self, login: Login) -> Login:
        """Use the configured secret, which may be newer than the stored one, at an issuer that the user has named."""
        if self._secret and login.client.client_id == self.client_id and (self.issuer or login.issuer_chosen):
            return replace(login, client=replace(login.client, client_secret=self._secret))
        return login

    async def _next(self, login: Login) -> Login | None:
        if not login.refresh_token:
            return None
        login = replace(self._with_secret(login), provider=self.provider or login.provider)
        try:
            return (await refresh(replace(login, issuer_chosen=login.issuer_chosen or bool(self.issuer))))[0]
        except OAuthError as error:
            # A secret that the user gave can be corrected. A registration that the issuer has dropped is gone for good.
            if isinstance(error, Refused) or (error.error in CLIENT_REFUSED and not self._has_given_secret(login)):
                return replace(login, access_token="", refresh_token="", renew_at=None)
            raise

    def _has_given_secret(self, login: Login) -> bool:
        """Tell whether a login's client secret came from the user: in these options, or when the login was made."""
        is_given = login.client.client_id == self.client_id or (login.issuer_chosen and not self.issuer)
        return is_given and bool(login.client.client_secret)

    async def _survey(self, url: str) -> tuple[Discovery, tuple[str, ...]]:
        """Find where to log in, and for which scopes, when no call has met a challenge."""
        server, schemes, before = self._slot(url).server, await challenges_of(url), None
        found = await self._discover(server, schemes, None)
        with suppress(OAuthError):  # Logging in is the cure for a damaged record.
            before = await self._load(server)
        asked = (schemes or {}).get("bearer") or (schemes or {}).get("dpop", {})
        kept = before if before and same_issuer(before.issuer, found.issuer_url) else None
        return found, self._scopes(asked, found, kept)

    def _require_named_issuer(self, found: Discovery) -> None:
        """Raise `OAuthError` if the client secret would go to an issuer that only the server has named."""
        if self._secret and not found.chosen:
            name = canonical(found.issuer_url)
            raise OAuthError(
                f"The server asks for a login at {name}, and a client secret goes only to an issuer that you name. "
                f"If the secret belongs there, set `issuer` to {name}, or give that to `aifei login --issuer`."
            )

    async def _require_same_issuer(self, server: str, found: Discovery) -> None:
        """Raise `OAuthError` if the configured client id was last used at another issuer."""
        before = await self._load(server)
        if before and before.client.client_id == self.client_id and not same_issuer(before.issuer, found.issuer_url):
            moved = f"{server} has moved to {canonical(found.issuer_url)}"
            raise OAuthError(f"{moved}, but the client id belongs to {canonical(before.issuer)}.")

    async def _client(
        self, found: Discovery, redirect_uri: str, scopes: tuple[str, ...], working: Login | None, *, native: bool
    ) -> Registration:
        """Return the client to log in with, which may have to register first."""
        self._require_named_issuer(found)
        if self.client_id:
            return Registration(self.client_id, self._secret, found.issuer.secret_method)
        # Only a registration that still works is used again, because a lost one would strand the person on an error
        # page. One that named its scopes is good for no others.
        if working and working.redirect_uri == redirect_uri and not working.client.scope:
            return working.client
        if self.client_metadata_url and found.issuer.client_id_metadata_document_supported:
            return Registration(self.client_metadata_url)
        return await code_grant.register(found, self.client_name, redirect_uri, scopes, native=native)
