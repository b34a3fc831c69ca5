"""What a person has granted to a client, and the code and tokens that stand for it."""

import asyncio
import contextvars
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from .....concurrency import call_on, spawn
from ....oauth.errors import OAuthError, Refused
from ....oauth.signing import digest
from ....oauth.tokens import Login, Secret, refresh
from ....protocol.errors import RpcError
from ...core.identity import User
from .errors import GrantError
from .providers import IdentityProvider, Memory
from .rules import Account, AdmissionRules
from .vault import Vault

_log = logging.getLogger("aifei.mcp")
LOGIN_CLAIM = "login_id"
_CODE_TTL = 120
_RECHECK = 5  # For so many seconds a worker may miss that another has ended a login.
_RETRY = 0.5  # Seconds between two tries to store what the store has refused.
_MOST_CHECKED = 10_000
_MOST_FOR_A_USER = 100
_MOST_IN_GRACE = 20
_FOREVER = 10 * 365 * 86400  # A refresh token lives as long as its login's record does.


class Lifetimes(NamedTuple):
    """The seconds that an access token lasts, that an unused login lasts, and that a used refresh token still works."""

    token: float
    login: float
    grace: float


class Asked(Struct, frozen=True, array_like=True):
    """A client's request for a login, after it has been checked. `scopes` are those that the consent page shows."""

    client_id: str
    has_secret: bool
    redirect_uri: str
    challenge: str
    scopes: tuple[str, ...]
    state: str | None


class Grant(Secret, frozen=True):
    """One login of one person with one client. This is the stored record.

    `generation` counts the refresh tokens, and is 0 until the code is used. `retired` says when recent ones were used.
    `admitted_by` has the rules of `allow` that fitted the person when they were last judged.
    """

    id: str
    asked: Asked
    account_id: str
    user_id: str
    scopes: tuple[str, ...]
    claims: dict[str, Any]
    provider: Login
    generation: int = 0
    retired: dict[int, float] = {}
    memory: Memory = msgspec.field(default_factory=Memory)
    admitted_by: tuple[str, ...] = ()

    @property
    def user(self) -> User:
        """The user that its tokens stand for."""
        return User(self.user_id, frozenset(self.scopes), {**self.claims, LOGIN_CLAIM: self.id})


Authenticate = Callable[[Asked], None]
"""Raises `GrantError` unless the request comes from the client that asked for the login."""


class Grants:
    """Issues, checks, rotates and revokes tokens.

    A token is the encrypted id of its grant, so the store holds none. Methods raise `GrantError` for a bad request,
    `OAuthError` while the provider is down, and `RpcError` while the store is.
    """

    def __init__(self, vault: Vault, provider: IdentityProvider, rules: AdmissionRules, lifetimes: Lifetimes) -> None:
        self._vault, self._provider, self._rules, self._lifetimes = vault, provider, rules, lifetimes
        self.checked: LRUCache[str, tuple[User, float]] = LRUCache(_MOST_CHECKED)
        # The provider's new tokens that the store has not taken, by the grant and the spent token that it still has.
        self._unsaved: LRUCache[tuple[str, str], Login] = LRUCache(_MOST_CHECKED)
        self._saving: asyncio.Task[None] | None = None
        self._changes = 0  # Counts the logins that this worker has changed or ended.

    async def begin(self, asked: Asked, login: Login, account: Account, memory: Memory) -> tuple[str, User]:
        """Return the code and the user for a person who has logged in, if `allow` admits them."""
        grant = Grant(secrets.token_urlsafe(16), replace(asked, state=None), account.id, "", (), {}, login)
        grant = await self._judge(grant, account, memory)
        await self._vault.put(("grant", grant.id), grant, _CODE_TTL)
        await self._note_use(grant)
        return self._vault.seal("code", grant.id, _CODE_TTL), grant.user

    async def _judge(self, grant: Grant, account: Account, memory: Memory) -> Grant:
        if account.id != grant.account_id:
            raise GrantError("access_denied", "The provider now names another account.")
        user = await self._rules.require(account)
        scopes = sorted({*grant.asked.scopes, *grant.scopes}.intersection(user.scopes))
        if unlisted := set(user.scopes).difference(scopes, self._rules.scopes):
            _log.warning("allow gives %s, which no consent page shows. Name them in `scopes`.", sorted(unlisted))
        claims = msgspec.to_builtins(dict(user.claims or account.claims))
        rules = self._rules.fitting(account)
        return replace(grant, user_id=user.id, scopes=tuple(scopes), claims=claims, memory=memory, admitted_by=rules)

    def _under_present_rules(self, grant: Grant) -> Grant | None:
        """Return a login with the scopes that `allow` still gives it, or None if its rules are gone."""
        scopes = self._rules.remaining(grant.scopes, grant.admitted_by)
        return None if scopes is None else replace(grant, scopes=scopes)

    async def redeem(self, form: Mapping[str, str], authenticate: Authenticate) -> tuple[Grant, dict[str, Any]]:
        """Exchange a code. Return the grant and the token response."""
        id = self._vault.unseal("code", form.get("code", ""), str)
        if id is None:
            raise GrantError("invalid_grant", "The code is unknown, or has expired.")

        async def redeem() -> tuple[Grant, dict[str, Any]]:
            grant = await self._require(id)
            authenticate(asked := grant.asked)
            verifier = form.get("code_verifier", "")
            if not (43 <= len(verifier) <= 128 and hmac.compare_digest(digest(verifier), asked.challenge)):
                raise GrantError("invalid_grant", "The code verifier is missing or wrong.")
            if form.get("redirect_uri", asked.redirect_uri) != asked.redirect_uri:
                raise GrantError("invalid_grant", "The redirect URI is not the one that the code was sent to.")
            if grant.generation:
                await self._end(id)  # One of the two who used it had stolen it.
                raise GrantError("invalid_grant", "The code has been used before.")
            return await self._issue(replace(grant, generation=1))

        return await self._vault.exclusively(("grant", id), redeem)

    async def refresh(self, token: str, authenticate: Authenticate) -> tuple[Grant, dict[str, Any]]:
        """Exchange a refresh token, if `allow` still admits its person. Return the grant and the token response."""
        id, generation = self._vault.unseal("refresh", token, tuple[str, int]) or ("", 0)
        if not id:
            raise GrantError("invalid_grant", "The refresh token is unknown.")

        async def rotate() -> tuple[Grant, dict[str, Any]]:
            grant = await self._require(id)
            authenticate(grant.asked)
            if generation != grant.generation:
                if time.time() < grant.retired.get(generation, 0) + self._lifetimes.grace:
                    # This refresh ran beside another, or its answer was lost. `allow` was asked for that one.
                    return grant, self._response(grant, judged_at=max(grant.retired.values()))
                _log.warning("A used refresh token of %r came again, so that login is ended.", grant.user_id)
                await self._end(id)
                raise GrantError("invalid_grant", "This refresh token has been used before. Log in again.")
            try:
                grant, response = await self._renew_provider(grant)
                grant = await self._judge(grant, *await self._provider.account(grant.provider, response, grant.memory))
            except (Refused, GrantError) as error:
                _log.info("The login of %r is over. %s", grant.user_id, error)
                await self._end(id)
                raise GrantError("invalid_grant", "This login is no longer allowed. Log in again.") from None
            retired = dict([*grant.retired.items(), (generation, time.time())][-_MOST_IN_GRACE:])
            return await self._issue(replace(grant, generation=generation + 1, retired=retired))

        issued = await self._vault.exclusively(("grant", id), rotate)
        with suppress(RpcError):  # The old refresh token is used up, so the client has to get the new one.
            await self._note_use(issued[0])
        return issued

    async def _renew_provider(self, grant: Grant) -> tuple[Grant, dict[str, Any]]:
        """Refresh the provider's tokens, which also brings a new ID token. The caller holds the grant's lock."""
        if not (grant.provider.refresh_token and (grant.provider.due or self._provider.describes_in_tokens)):
            if grant.provider.expired:
                raise Refused("The provider's token has expired, and it gave no refresh token.")
            return grant, {}
        stored = grant.id, grant.provider.refresh_token
        login, response = await refresh(self._provider.with_secret(self._unsaved.get(stored, grant.provider)))
        grant, self._unsaved[stored] = replace(grant, provider=login), login
        try:
            await self._save(grant)  # The old refresh token may be spent, so this cannot wait for the next steps.
        except RpcError:
            if self._saving is None or self._saving.done():
                self._saving = spawn(self._save_when_possible(), contextvars.Context())
            raise
        self._unsaved.pop(stored, None)
        return grant, response

    async def _save_when_possible(self) -> None:
        """Keep offering the store the tokens that it has not taken, since other workers and a restart need them."""
        while self._unsaved:
            await asyncio.sleep(_RETRY)
            for id, spent in list(self._unsaved):
                with suppress(RpcError):
                    async with self._vault.locked(("grant", id)):
                        grant, login = await self._find(id), self._unsaved.get((id, spent))
                        if grant and login and grant.provider.refresh_token == spent:
                            await self._save(replace(grant, provider=login))
                        self._unsaved.pop((id, spent), None)

    def stop(self) -> None:
        """Stop the work in the background, because the store is being closed."""
        if saving := self._saving:
            call_on(saving.get_loop(), saving.cancel)

    async def _issue(self, grant: Grant) -> tuple[Grant, dict[str, Any]]:
        await self._save(grant)
        self._forget(grant.id)
        return grant, self._response(grant, judged_at=time.time())

    def _response(self, grant: Grant, judged_at: float) -> dict[str, Any]:
        """Return a token response. The access token's life is counted from when `allow` last admitted the person."""
        life = max(1.0, self._lifetimes.token - int(time.time() - judged_at))
        return {
            "access_token": self._vault.seal("access", (grant.id, time.time() + life), life),
            "token_type": "Bearer",
            "expires_in": int(life),
            "refresh_token": self._vault.seal("refresh", (grant.id, grant.generation), _FOREVER),
        } | ({"scope": " ".join(grant.scopes)} if grant.scopes else {})

    async def check(self, token: str) -> User | None:
        """Return the user of an access token, or None if it is no good. A good one is noted in `checked`."""
        changes = self._changes
        id, expires = self._vault.unseal("access", token.strip(), tuple[str, float]) or ("", 0.0)
        grant = await self._find(id) if id else None
        self.checked.pop(token, None)
        if grant is None or (grant := self._under_present_rules(grant)) is None:
            return None
        user = replace(grant.user, claims={**grant.user.claims, "exp": expires})  # It tells expiry from revocation.
        if changes == self._changes:  # Otherwise the login may have ended while it was being read.
            self.checked[token] = user, min(expires, time.time() + _RECHECK)
        return user

    async def provider_token(self, user: User) -> str:
        """Return a user's current access token at the provider. Raises `Refused` if their login is over."""
        id = str(user.claims.get(LOGIN_CLAIM))

        async def current(*, may_renew: bool) -> str | None:
            grant = await self._find(id)
            if grant is None or grant.user_id != user.id:
                raise Refused("The login has ended.")
            if not (grant.provider.due and (grant.provider.refresh_token or grant.provider.expired)):
                return grant.provider.access_token
            if not may_renew:
                return None
            try:
                return (await self._renew_provider(grant))[0].provider.access_token
            except Refused:
                await self._end(id)
                raise
            except OAuthError:
                if grant.provider.expired:
                    raise
                return grant.provider.access_token  # The provider is down, but the token is good a little longer.

        token = await current(may_renew=False)
        return token or await self._vault.exclusively(("grant", id), lambda: current(may_renew=True)) or ""

    async def revoke(self, token: str, authenticate: Authenticate) -> None:
        """End the login that an access token or a refresh token belongs to. An unknown token is no error."""
        refreshes = self._vault.unseal("refresh", token, tuple[str, int])
        id, _ = refreshes or self._vault.unseal("access", token, tuple[str, float]) or ("", 0)

        async def revoke() -> None:
            if grant := await self._find(id):
                authenticate(grant.asked)
                await self._end(id)

        if id:
            await self._vault.exclusively(("grant", id), revoke)

    async def _note_use(self, grant: Grant) -> None:
        """Keep the list of a person's logins, and end the one that was used longest ago if there are too many."""
        await self._note_in(("grants of", grant.account_id), grant)
        if grant.user_id != grant.account_id:  # An `allow` function has named them, and pages know only that id.
            await self._note_in(("grants of user", grant.user_id), grant)

    async def _note_in(self, key: tuple[str, str], grant: Grant) -> None:
        async with self._vault.locked(key):
            ids = [*(id for id in await self._vault.get(key, list[str]) or () if id != grant.id), grant.id]
            if len(ids) > _MOST_FOR_A_USER:  # Logins that have ended meanwhile do not count.
                ids = [id for id in ids if await self._find(id)]
            await self._vault.put(key, ids[-_MOST_FOR_A_USER:], self._lifetimes.login + _CODE_TTL)
        for id in ids[:-_MOST_FOR_A_USER]:
            async with self._vault.locked(("grant", id)):
                await self._end(id)

    async def of_user(self, user_id: str) -> list[Grant]:
        """Return the logins with which a user's clients can come in, with the one used last at the end."""
        lists = [await self._vault.get((kind, user_id), list[str]) or [] for kind in ("grants of", "grants of user")]
        found = [await self._find(id) for id in dict.fromkeys(lists[0] + lists[1])]
        return [grant for grant in found if grant and grant.user_id == user_id and grant.generation]

    async def end_for(self, user_id: str, id: str) -> bool:
        """End a login if it is this user's, and say whether it was."""
        if not ((grant := await self._find(id)) and grant.user_id == user_id):
            return False
        await self._vault.exclusively(("grant", id), lambda: self._end(id))
        return True

    async def _find(self, id: str) -> Grant | None:
        """Return a login, unless it is with an earlier provider, which must never be sent the present secret."""
        grant = await self._vault.get(("grant", id), Grant)
        return grant if grant and self._provider.issued(grant.provider) else None

    async def _require(self, id: str) -> Grant:
        grant = await self._find(id)
        if grant is None:
            raise GrantError("invalid_grant", "This login has ended. Log in again.")
        return grant

    async def _save(self, grant: Grant) -> None:
        await self._vault.put(("grant", grant.id), grant, self._lifetimes.login)

    async def _end(self, id: str) -> None:
        await self._vault.delete(("grant", id))
        self._forget(id)

    def _forget(self, id: str) -> None:
        self._changes += 1
        for token in [token for token, (user, _) in self.checked.items() if user.claims[LOGIN_CLAIM] == id]:
            del self.checked[token]
