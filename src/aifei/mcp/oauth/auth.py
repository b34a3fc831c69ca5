"""What all the ways of logging in share: keeping a token fresh, and answering a server's challenge."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Literal

import msgspec
from msgspec.structs import replace

from ..protocol.issuers import STANDARD, provider_named, same_issuer, scope_list
from .discovery import Discovery, Issuer, discover
from .documents import canonical, parse_challenges
from .errors import OAuthError
from .signing import proof, require_extra
from .store import TokenStore, holding
from .tokens import FORMAT, Login

_log = logging.getLogger("aifei.mcp")
_MAX_ATTEMPTS = 3

Source = Literal["store", "renewal", "grant"]


class Slot:
    """What one auth object knows of one server. `identity` is replaced when another login takes the place of one."""

    def __init__(self, server: str) -> None:
        self.server = server
        self.loaded = False
        self.login: Login | None = None
        self.source: Source = "store"
        self.identity = object()
        self.nonce: str | None = None
        self.spent: Login | None = None  # What the store still has, because it could not take the tokens that followed.
        self._lock = threading.Lock()
        self._failure: OAuthError | None = None

    def take(self, login: Login | None, source: Source) -> None:
        """Use this login from now on."""
        if self.login and (login is None or login.id != self.login.id):
            self.identity = object()
        if login != self.login:
            self.login, self.source = login, source
        self.loaded = True

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Admit one caller at a time. Those who waited for a failure share it, so ten calls ask a person only once."""
        before = self._failure
        async with holding(self._lock):
            if self._failure is not None and self._failure is not before:
                raise self._failure
            try:
                yield
            except OAuthError as error:
                self._failure = error
                raise


class TokenAuth(ABC):
    """The `auth=` of an HTTP client. A subclass says how to get a first token, and how to get the next."""

    _grant_type = "client_credentials"

    def __init__(
        self, store: TokenStore, issuer: str | None, scopes: str | Iterable[str], provider: str | None, dpop: bool
    ) -> None:
        if dpop:
            require_extra("DPoP")
        self.store, self.scopes, self.dpop = store, scope_list(scopes), dpop
        self.issuer = issuer.strip().rstrip("/") if issuer else None
        self.provider = provider_named(provider).name
        self._slots: dict[str, Slot] = {}
        self._flows: Callable[[], Iterable[Issuer]] = tuple  # The endpoints that an API's document names.

    @abstractmethod
    async def _grant(self, server: str, found: Discovery, scopes: tuple[str, ...], working: Login | None) -> Login:
        """Get new tokens. `working` is the login that lacks a scope, if that is the reason."""

    @abstractmethod
    async def _next(self, login: Login) -> Login | None:
        """Get the tokens that follow these, if that takes no person."""

    async def headers(self, url: str) -> Mapping[str, str]:
        """Return the headers of the next request to `url`. Raises `OAuthError` if the issuer is needed and down."""
        slot = self._slot(url)
        if not slot.loaded or slot.spent or (slot.login and slot.login.due):
            async with slot.turn():
                if not slot.loaded:
                    with suppress(OAuthError):  # This server may need no token. If it does, its challenge reports this.
                        slot.take(await self._load(slot.server), "store")
                    slot.loaded = True
                if slot.spent:
                    await self._store_late(slot)
                if (login := slot.login) and login.due:
                    try:
                        await self._renew(slot, login)
                    except OAuthError:
                        if login.expired:
                            raise
                        if slot.login is login:  # The issuer is down, but the token is good for a little longer.
                            slot.login = replace(login, renew_at=login.expires_at)
        return slot.login.headers if slot.login else {}

    def identity(self, url: str) -> Hashable:
        """Return what stands for the login to `url`. It outlasts a refresh, but not a logout or another login."""
        return self._slot(url).identity

    def sign(self, method: str, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        """Return the result of `headers`, with a proof for this one request if the token is bound to a key."""
        presented = headers.get("Authorization", "")
        if presented.startswith("DPoP ") and (slot := self._slot_near(url, presented)) and slot.login:
            return {**headers, "DPoP": proof(slot.login.proof_key, method, url, slot.nonce, presented[5:])}
        return headers

    def observe(self, url: str, headers: Mapping[str, str]) -> None:
        """Note the nonce in a response's headers, which the server wants in the next proofs."""
        if (nonce := headers.get("dpop-nonce")) and (slot := self._slot_near(url)):
            slot.nonce = nonce

    async def challenged(self, url: str, status: int, challenge: str, sent: Mapping[str, str], attempt: int) -> bool:
        """Answer a 401 or 403, and say whether the request is worth sending again. Raises `OAuthError`."""
        slot, schemes = self._slot(url), parse_challenges(challenge)
        asked = schemes.get("dpop", {}) | schemes.get("bearer", {})
        lacks_scope = asked.get("error") == "insufficient_scope"
        if attempt >= _MAX_ATTEMPTS or (status == 403 and not lacks_scope):
            return False
        if schemes.get("dpop", {}).get("error") == "use_dpop_nonce" and slot.login and slot.login.proof_key:
            return True
        async with slot.turn():
            slot.take(login := await self._load(slot.server), "store")
            if login and login.access_token and login.headers != sent:
                return True  # Another call or process got there first.
            if login and login.access_token:
                if lacks_scope and set(scope_list(asked.get("scope", ""))) <= set(login.scopes):
                    return False  # We asked for these before, and were not given them.
                if not lacks_scope and attempt and slot.source == "grant":
                    return False  # The server refuses a brand-new token.
            found = await self._discover(slot.server, schemes, login)
            same = login if login and _belongs(login, found) else None
            if same and not lacks_scope and not (attempt and slot.source == "renewal"):
                await self._renew(slot, same)
                if slot.login and slot.login.headers not in ({}, sent):
                    return True
            working = same if lacks_scope else None
            granted = await self._grant(slot.server, found, self._scopes(asked, found, same), working)
            await self._keep(slot, replace(granted, id=working.id) if working else granted)
            return True

    async def _discover(
        self, server: str, schemes: Mapping[str, dict[str, str]] | None, before: Login | None
    ) -> Discovery:
        """Find the server's issuer. What the user chose for the stored login holds for the next one too."""
        asked = None if schemes is None else schemes.get("dpop", {}) | schemes.get("bearer", {})
        issuer = self.issuer or (before.issuer if before and before.issuer_chosen else None)
        provider = provider_named(self.provider or (before.provider if before else None))
        flows = sorted(self._flows(), key=lambda flow: self._grant_type not in flow.grant_types_supported)
        found = await discover(server, asked, issuer, provider, flows)
        if before and not self.provider and not same_issuer(before.issuer, found.issuer_url):
            found = replace(found, provider=STANDARD)  # Allowances for one issuer are none for its successor.
        only_dpop = schemes is not None and "dpop" in schemes and "bearer" not in schemes
        return replace(found, needs_dpop=True) if self.dpop or only_dpop else found

    def _slot(self, url: str) -> Slot:
        slot = self._slots.get(url)
        if slot is None:
            server = canonical(url)
            slot = self._slots[url] = self._slots.setdefault(server, Slot(server))
        return slot

    def _slot_near(self, url: str, presented: str | None = None) -> Slot | None:
        """Find the server that a request belongs to. With legacy SSE, messages go to another path of its origin."""
        if slot := self._slots.get(url):
            return slot
        origin = canonical(url).split("/")[:3]
        near = [slot for slot in list(self._slots.values()) if slot.server.split("/")[:3] == origin]
        holders = [slot for slot in near if slot.login and slot.login.headers.get("Authorization") == presented]
        return next(iter(holders + near), None)

    def _scopes(self, asked: Mapping[str, str], found: Discovery, before: Login | None) -> tuple[str, ...]:
        wanted = scope_list(self.scopes, asked.get("scope", "")) or found.scopes_supported
        return scope_list(before.scopes if before else (), wanted)

    async def _load(self, server: str) -> Login | None:
        record = await self.store.get(server)
        if record is None:
            return None
        if record.get("version") != FORMAT:
            raise OAuthError(f"The stored login for {server} is not in format {FORMAT}. Log in again.")
        try:
            login = msgspec.convert(record, Login, strict=False)
        except msgspec.ValidationError as error:
            raise OAuthError(f"The stored login for {server} is not valid: {error}. Log in again.") from None
        if login == (slot := self._slot(server)).spent:
            return slot.login
        return login if self.issuer is None or same_issuer(self.issuer, login.issuer) else None

    async def _keep(self, slot: Slot, login: Login) -> None:
        async with self.store.lock(slot.server):
            await self._store(slot, login)
        slot.take(login, "grant")

    async def _store(self, slot: Slot, login: Login) -> None:
        await self.store.set(slot.server, msgspec.to_builtins(login))
        slot.spent = None

    async def _store_late(self, slot: Slot) -> None:
        """Try again to store the tokens that are only in memory, unless the record has been changed since."""
        with suppress(Exception):  # The first failure was logged, and the tokens work all the same.
            async with self.store.lock(slot.server):
                if (login := await self._load(slot.server)) and login is slot.login:
                    await self._store(slot, login)
                slot.spent = None

    async def _renew(self, slot: Slot, stale: Login) -> None:
        async def renew() -> None:
            async with self.store.lock(slot.server):
                login = await self._load(slot.server)
                if login is None or (login.access_token != stale.access_token and not login.due):
                    return slot.take(login, "store")
                if login.refresh_token:  # It is not spent while the store could not take its successor.
                    await self._store(slot, login)
                renewed = await self._next(login) or replace(login, renew_at=None)
                slot.take(renewed, "renewal")
                try:
                    await self._store(slot, renewed)
                except Exception as error:
                    slot.spent = slot.spent or login
                    _log.warning("The login to %s stays in memory until it can be stored: %s", slot.server, error)

        # A refresh token may work only once, so its answer is stored even if the caller gives up and disconnects.
        await asyncio.shield(renew())


def _belongs(login: Login, found: Discovery) -> bool:
    """Tell whether a login's tokens are from this issuer, for this resource, and bound to a key if they have to be."""
    is_bound = bool(login.proof_key) or not found.needs_dpop
    return same_issuer(login.issuer, found.issuer_url) and login.resource == found.resource and is_bound
