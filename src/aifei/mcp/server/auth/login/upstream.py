"""Each user's own OAuth login to the servers behind a gateway."""

import functools
import logging
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypedDict, Unpack
from urllib.parse import parse_qs, unquote, urlsplit

from cachetools import LRUCache
from msgspec.structs import replace

from .....options import read_options
from ....oauth import code_grant
from ....oauth.discovery import Discovery
from ....oauth.documents import canonical, secure_setting
from ....oauth.errors import OAuthError
from ....oauth.person import PersonAuth
from ....oauth.signing import require_extra
from ....oauth.store import TokenStore
from ....oauth.tokens import Login, Secret, new_login
from ....protocol.errors import URL_ELICITATION_REQUIRED, RpcError, ToolError
from ....protocol.issuers import scope_list
from ....protocol.reasons import CallError, Reason
from ....protocol.shaping import pages_to_visit
from ...context import Context, exchange_of_context
from ...core.identity import Request, User
from ...pages import Header, notice, redirect
from ...routes import Response, RouteRequest
from ...user_login import UserLogin
from .browser import STEP_TTL, Browsers, as_grant_errors, for_people
from .errors import GrantError
from .people import Visit
from .proxy import OAuthProxy
from .sign_in import SignIn, Visitor, proxy_of
from .stored_logins import UserStore
from .vault import Vault
from .waiting import is_call_of, send_to_page, user_id_of

_log = logging.getLogger("aifei.mcp")
_RECHECK = 5  # For so many seconds a worker may miss that the user has logged out on another.
_MOST_TABS = 8  # So many logins of one user to one upstream can be under way.
_MOST_USERS = 10_000
_REPLACED = "This login was replaced by a later one. Start again."


class UpstreamOptions(TypedDict, total=False):
    """How to log in to one upstream. These mean what they do for `OAuth`."""

    scopes: str | Iterable[str]
    client_id: str | None
    client_secret: str | None
    issuer: str | None
    provider: str | None
    dpop: bool
    client_metadata_url: str | None
    client_name: str


class _UserAuth(PersonAuth):
    """The `auth=` of one user's connection to one upstream. For a new login, it raises what `needs` returns."""

    def __init__(
        self, store: TokenStore, url: str, options: dict[str, Any], needs: Callable[[tuple[str, ...]], Exception]
    ) -> None:
        super().__init__(store, **options)
        self.url, self._needs, self.checked_until = url, needs, 0.0
        self.base = ""  # The URL at which this user last reached the gateway.

    async def is_logged_in(self, *, refresh: bool = False, scopes: Collection[str] = ()) -> bool:
        """Tell whether the user has a token. The store is asked again every few seconds, and until they have one.

        With `refresh`, a token that is due is refreshed first, which shows whether the issuer has ended the login.
        A login counts only if it has asked for all of `scopes`.
        """
        slot = self._slot(self.url)

        def has_token() -> bool:
            return bool(slot.login and slot.login.access_token and set(scopes) <= set(slot.login.scopes))

        if time.monotonic() >= self.checked_until or not has_token():
            async with slot.turn():
                slot.take(await self._load(slot.server), "store")
            self.checked_until = time.monotonic() + _RECHECK
        if refresh:
            with suppress(OAuthError):  # An outage ends no login, and the call itself will report it.
                await self.headers(self.url)
        return has_token()

    async def refresh(self) -> None:
        """Refresh the stored login now, if it can be, which shows whether it still works. Raises `OAuthError`."""
        slot = self._slot(self.url)
        async with slot.turn():
            slot.take(login := await self._load(slot.server), "store")
            if login and login.refresh_token:
                await self._renew(slot, login)

    async def prepare(self, redirect_uri: str, more: tuple[str, ...]) -> tuple[Discovery, Login]:
        """Return where to log in, and the login that has no tokens yet."""
        found, scopes = await self._survey(self.url)
        await self._require_same_issuer(canonical(self.url), found)
        await code_grant.check_issuer(found)
        scopes = scope_list(scopes, more)
        client = await self._client(found, redirect_uri, scopes, None, native=redirect_uri.startswith("http:"))
        return found, replace(new_login(found, client, scopes), redirect_uri=redirect_uri)

    async def accept(self, login: Login) -> None:
        """Store the tokens of a finished login."""
        await self._keep(self._slot(self.url), login)

    async def _next(self, login: Login) -> Login:
        """Refresh the tokens. One that cannot be refreshed is dropped, so that the user is offered a new login."""
        return await super()._next(login) or replace(login, access_token="", renew_at=None)

    async def _grant(self, server: str, found: Discovery, scopes: tuple[str, ...], working: Login | None) -> Login:
        if server != canonical(self.url):
            raise ToolError("The gateway's login is set up for another URL than its upstream has.")
        raise self._needs(scopes)


class _Begun(Secret, frozen=True):
    """A login for which the browser is at the upstream's issuer."""

    state: str
    found: Discovery
    login: Login


class UpstreamLogins:
    """Lets each user of a gateway log in to its upstreams as themselves. `add` gives an upstream's `auth=`.

    A user who has no login is sent a link. Before it leads anywhere, the browser has to show that it belongs to that
    user, or else a link could be passed to someone whose account would then be used by the sender.

    Args:
        server: The gateway, which has an `authorize` that names its users.
        base_url: The URL at which browsers reach the gateway. By default, the server's or each request's own.
        sign_in: Tells whose browser it is, if `authorize` is no `OAuthProxy` itself. It has to give the same user ids.
            With neither, the browser's own request has to pass `authorize`, or the person enters their token.
        secret: Encrypts the stored logins. By default, that of the `OAuthProxy`, the server or the machine.
        store: A file's path or a Redis URL. By default, the server's Redis or else a file in the user's folder.

    Raises:
        ValueError: If the server has no `authorize`.
    """

    def __init__(
        self,
        server: Any,
        *,
        base_url: str | None = None,
        sign_in: OAuthProxy | None = None,
        secret: str | bytes | None = None,
        store: str | os.PathLike[str] | None = None,
    ) -> None:
        require_extra("UpstreamLogins", "jinja2")
        self._server = server
        parts = server._parts
        if parts.access.authorize is None:
            raise ValueError("Logins for each user need a server whose `authorize` names its users.")
        proxy, self._people, self._other_proxy = (
            proxy_of(parts.access.authorize) or sign_in,
            parts.for_people.people,
            sign_in,
        )
        base_url = base_url or (proxy.base_url if proxy else self._people.base_url)
        self._base = canonical(secure_setting(base_url)) if base_url else ""
        common = proxy.vault.derive("upstream logins") if proxy else server.deployment.get("secret")
        if proxy and not (secret or store):
            self._vault = proxy.vault
        elif self._base and common and not (secret or store):
            self._vault = self._people.own_vault(self._base)
        elif self._base and (secret := secret or common):
            self._vault = Vault(self._base, secret, store)
        else:
            self._vault = self._people.make_vault(secret, store)
        self._vault.use_redis(server.deployment.get("redis"))
        parts.add_service(self._vault)
        self._records = self._people.records_in(self._vault)
        self._account = parts.for_people.account
        self._account.logins = self
        self._account.sections.insert(1, _LoginsSection(self))
        self._scopes: dict[str, set[str]] = {}
        self._upstreams: dict[str, tuple[str, dict[str, Any]]] = {}
        self._auths: LRUCache[tuple[str, str], _UserAuth] = LRUCache(_MOST_USERS)
        server._parts.access.base_paths.add(prefix := unquote(urlsplit(self._base).path))
        path = f"{prefix}/oauth/upstream/{{name}}"
        server.route(path, methods=["GET", "POST"], public=True, any_origin=True)(for_people(self._open_link))
        server.route(f"{path}/callback", public=True)(for_people(self._come_back))
        if sign_in:
            sign_in._use_redis(server.deployment.get("redis"))
            server._parts.add_service(sign_in.vault)
            server.route(sign_in.callback_route.path, public=True)(sign_in.callback_route.function)

    def add(
        self, name: str, url: str, *, tool_scopes: Collection[str] = (), **options: Unpack[UpstreamOptions]
    ) -> UserLogin:
        """Return the `auth=` for the server or the API at `url`, which gets the prefix `name`.

        An upstream's tools are listed only after a login, so this adds the tools `NAME_login` and `NAME_logout`, for
        users who have `tool_scopes`. A client that you register at the upstream's issuer needs the redirect URI
        `BASE_URL/oauth/upstream/NAME/callback`. Raises ValueError if the name or an option is unfit.
        """
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", name):
            raise ValueError(f"The name {name!r} goes into URLs and tool names, so it is letters, digits, _ and -.")
        given = read_options(UpstreamOptions, options)
        if given.get("client_secret") and not given.get("issuer"):  # Otherwise only a user's browser would be told.
            raise ValueError("A client secret needs its `issuer`, the only one that it is sent to.")
        given["scopes"] = scope_list(given.get("scopes", ()))
        # This object is made only to check the options now, and not at a user's first call.
        _UserAuth(UserStore(self._records, ""), secure_setting(url), given, lambda _: ValueError())
        self._upstreams[name], self._scopes[name] = (url, given), set(tool_scopes)
        for key in [key for key in self._auths if key[0] == name]:
            del self._auths[key]

        async def log_in(ctx: Context) -> str:
            try:
                await self._auth(name, user_id_of(ctx)).refresh()
            except OAuthError as error:
                _log.warning("A login to %s cannot be refreshed. %s", name, error)
                advice = f"Try again later, or call {name}_logout and log in anew."
                raise ToolError(f"The user's login to {name} is kept, but was not renewed. {error}. {advice}") from None
            await self._require_login(name, ctx, may_ask=True)
            return f"The user is logged in to {name}."

        async def log_out(ctx: Context) -> str:
            await self.logout(name, user_id_of(ctx))
            return f"The user is logged out of {name}."

        about = f"Log the user in to {name}. Its tools can be used only after this."
        self._server.tool(log_in, name=f"{name}_login", description=about, scopes=tool_scopes, approve=False)
        self._server.tool(
            log_out,
            name=f"{name}_logout",
            description=f"Log the user out of {name}.",
            scopes=tool_scopes,
            approve=False,
        )
        return UserLogin(functools.partial(self._credentials, name), functools.partial(self._renew, name))

    async def _renew(self, name: str, ctx: Context, error: RpcError) -> bool:
        """Wait for the login that an error asks for. False means that it names another page than one of our links."""
        for _, url in pages_to_visit(error):
            link = parse_qs(url.partition("?")[2]).get("link", [""])[0]
            if opened := self._vault.unseal(f"link {name}", link, tuple[str, tuple[str, ...]]):
                await self._require_login(name, ctx, may_ask=True, scopes=opened[1])
                return True
        return False

    async def _credentials(self, name: str, ctx: Context, is_call: bool) -> _UserAuth:
        return await self._require_login(name, ctx, may_ask=is_call or is_call_of(ctx, f"{name}_"))

    async def logout(self, name: str, user_id: str) -> bool:
        """Forget and revoke a user's login to an upstream, and say whether there was one."""
        existed = await self._auth(name, user_id).logout(self._upstreams[name][0])
        await self._account.changed(user_id, True)
        return existed

    async def close(self) -> None:
        """Release the store's connections. The server does this when it closes."""
        await self._vault.close()

    def _auth(self, name: str, user_id: str) -> _UserAuth:
        key = name, user_id
        if key not in self._auths:
            needs = functools.partial(self._visit_required, name, user_id)
            self._auths[key] = _UserAuth(UserStore(self._records, user_id, name), *self._upstreams[name], needs)
            catalog = self._server._parts.catalog
            self._auths[key]._flows = lambda: [flow for it in catalog.all_sources for flow in it.login_flows(name)]
        return self._auths[key]

    def _urls(self) -> set[str]:
        """Return the URLs under which logins to the present upstreams are stored."""
        return {canonical(url) for url, _ in self._upstreams.values()}

    def _stop_offering(self, name: str) -> None:
        """Offer no new login to an upstream at the account page. Those who have one can still end it."""
        self._scopes.pop(name, None)

    def _forget(self, user_id: str) -> None:
        """Read a user's logins from the store when they are next needed."""
        for name in self._upstreams:
            if auth := self._auths.get((name, user_id)):
                auth.checked_until = 0

    def _base_for(self, request: Request | None) -> str:
        return self._base or str(self._people.base(request))

    def _link(self, name: str, user_id: str, scopes: tuple[str, ...] = ()) -> str:
        sealed = self._vault.seal(f"link {name}", (user_id, scopes), STEP_TTL)
        return f"{self._auth(name, user_id).base}/oauth/upstream/{name}?link={sealed}"

    def _visit_required(self, name: str, user_id: str, scopes: tuple[str, ...]) -> RpcError:
        visit = {"mode": "url", "message": f"Log in to {name} again.", "url": self._link(name, user_id, scopes)}
        visit["elicitationId"] = secrets.token_urlsafe(12)
        return RpcError(URL_ELICITATION_REQUIRED, f"{name} needs a new login.", {"elicitations": [visit]})

    async def _require_login(
        self, name: str, ctx: Context, *, may_ask: bool, scopes: tuple[str, ...] = ()
    ) -> _UserAuth:
        auth = self._auth(name, user_id := user_id_of(ctx))
        auth.base = self._base or self._people.base(exchange_of_context(ctx).request)
        if await auth.is_logged_in(refresh=may_ask, scopes=scopes):
            return auth
        link, failure, key = self._link(name, user_id, scopes), None, ("failure", user_id, name)

        async def is_over() -> bool:
            return await auth.is_logged_in(scopes=scopes) or bool(await self._vault.get(key, str))

        if may_ask:
            if "inputResponses" not in ctx.params:  # A stateless caller comes here again with the person's answer.
                await self._vault.delete(key)
            await send_to_page(
                ctx, f"Log in to {name}, so that its tools can act as you.", link, f"the login to {name}", is_over
            )
            if await auth.is_logged_in(scopes=scopes):  # The person may have used the link, whatever they answered.
                return auth
            failure = await self._vault.get(key, str)
        raise CallError(
            f"{failure or ''} The user has to log in to {name} first, at this address: {link}".strip(),
            Reason.CREDENTIAL_NEEDED,
        )

    @asynccontextmanager
    async def _telling_calls(self, name: str, user_id: str) -> AsyncIterator[None]:
        """Raise any failure as a `GrantError`, and note it for the calls that wait for this login."""
        try:
            with as_grant_errors():
                yield
        except GrantError as error:
            with suppress(RpcError):
                await self._vault.put(("failure", user_id, name), str(error), STEP_TTL)
            raise

    async def _open_link(self, request: RouteRequest) -> Response:
        name, link = request.params["name"], request.query.get("link", "")
        opened = self._vault.unseal(f"link {name}", link, tuple[str, tuple[str, ...]])
        if opened is None or name not in self._upstreams:
            raise GrantError("invalid_request", "This link has expired. Ask for a new one in your application.")
        (user_id, scopes), base = opened, self._base_for(request)
        sign_in = SignIn(Browsers(self._vault, base), lambda: self._server._parts.access.authorize, self._other_proxy)
        async with self._telling_calls(name, user_id):
            visitor = await sign_in.visitor(request, f"{base}/oauth/upstream/{name}?link={link}")
            if not isinstance(visitor, Visitor):
                return visitor
            if visitor.user.id != user_id:
                message = f"It was made for another user than {visitor.name}. Change accounts, and open it again."
                return notice("This link cannot be used here", message, 403, [sign_in.sign_out(request)])
            return await self._begin(name, user_id, scopes, request, *visitor.headers)

    async def _begin(
        self, name: str, user_id: str, scopes: tuple[str, ...], request: Request, *headers: Header, back_to: str = ""
    ) -> Response:
        """Send a browser that is this user's to the upstream's issuer. `back_to` is where a success leads."""
        auth, browsers = self._auth(name, user_id), Browsers(self._vault, base := self._base_for(request))
        found, login = await auth.prepare(f"{base}/oauth/upstream/{name}/callback", scopes)
        tab = str(await self._vault.count(("tabs", user_id, name), STEP_TTL) % _MOST_TABS)
        state, cookie = browsers.depart((name, user_id, tab, back_to))
        await self._vault.put(("begun", user_id, name, auth.url, tab), _Begun(state, found, login), STEP_TTL)
        return redirect(code_grant.login_page(found, login, state, browsers.verifier(state)), cookie, *headers)

    async def _come_back(self, request: RouteRequest) -> Response:
        browsers = Browsers(self._vault, base := self._base_for(request))
        if title := browsers.outcome(request):
            return notice(title, "You can close this tab and go back to the application.")
        state, (name, user_id, tab, back_to), spent = await browsers.arrive(request, tuple[str, str, str, str])
        # Each upstream has a redirect URI of its own, so that one issuer cannot pass its code off as another's.
        if name != request.params["name"] or name not in self._upstreams:
            raise GrantError("invalid_request", _REPLACED)
        auth = self._auth(name, user_id)
        key = "begun", user_id, name, auth.url, tab  # A reload may have given the name to another URL since.
        outcome = "", f"You are logged in to {name}"
        try:
            async with self._telling_calls(name, user_id):
                begun = await self._vault.get(key, _Begun)
                if begun is None or begun.state != state:
                    raise GrantError("invalid_request", _REPLACED)
                verifier = browsers.verifier(state)
                login, _ = await code_grant.redeem(begun.found, begun.login, request.query, verifier)
                await self._vault.delete(key)
                await auth.accept(login)
                self._server._parts.observer.audit("upstream_login", user_id, name)
                await self._account.changed(user_id, True)
        except GrantError as error:
            outcome = error.code, str(error)
        if back_to and not outcome[0]:
            return redirect(back_to, spent)
        return redirect(browsers.with_outcome(f"{base}/oauth/upstream/{name}/callback", *outcome), spent)


class _LoginsSection:
    """A person's logins to upstreams, at their account page."""

    def __init__(self, logins: UpstreamLogins) -> None:
        self._logins = logins

    def _is_for(self, name: str, user: User) -> bool:
        return name in self._logins._scopes and self._logins._scopes[name] <= set(user.scopes)

    async def show(self, visit: Visit) -> tuple[str, dict[str, Any]] | None:
        logins, rows = self._logins, []
        logins._forget(visit.user.id)
        for name, (url, _) in list(logins._upstreams.items()):
            is_on = await logins._auth(name, visit.user.id).is_logged_in()
            if is_on or self._is_for(name, visit.user):
                rows.append({"name": name, "host": urlsplit(url).hostname, "is_on": is_on})
        return ("account_logins.html", {"rows": rows}) if rows else None

    async def act(self, visit: Visit) -> str | Response | None:
        logins, form, user = self._logins, visit.request.form, visit.user
        name = form.get("name", "")
        if form.get("do") == "log-out" and name in logins._upstreams:
            await logins.logout(name, user.id)
            return f"You are logged out of {name}."
        if form.get("do") == "log-in" and self._is_for(name, user):
            return await logins._begin(name, user.id, (), visit.request, back_to=visit.url)
        return None
