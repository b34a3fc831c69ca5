"""The server's own pages for the people who use it: where they are, who is at them, and forms that nobody can forge."""

import functools
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ....oauth.signing import require_extra
from ...core.errors import Refusal
from ...core.identity import Request, User, base_of
from ...core.lifecycle import Service
from ...pages import Header, notice, page, redirect
from ...routes import Response, Route, RouteRequest
from ..access import Access
from .browser import Browsers, for_people
from .personal import PersonalRecords
from .sign_in import SignIn, proxy_of
from .vault import Vault

_log = logging.getLogger("aifei.mcp")
_NEWS_TTL = 600


@dataclass(frozen=True)
class Visit:
    """One request of a signed-in person to a page.

    `name` is what a page may call them, `root` the URL below which all pages are, and `url` that of this page.
    """

    request: RouteRequest
    user: User
    name: str
    root: str
    url: str
    _browsers: Browsers
    _vault: Vault
    _sign_out: Header

    def page(self, template: str, title: str, status: int = 200, **values: Any) -> Response:
        """Render a template. It also gets `visit`, the `ticket` that forms have to send, and the `news` of `done`."""
        ticket, cookie = self._browsers.ticket(self.request, f"form {self.user.id}", True)
        news = self._vault.unseal(f"news {self.user.id}", self.request.query.get("done", ""), str)
        return page(template, title, status, [cookie], visit=self, ticket=ticket, news=news, **values)

    def done(self, news: str) -> Response:
        """Answer a form: go back to the page, which then says `news`. A reload sends nothing again."""
        return redirect(f"{self.url}?done={self._vault.seal(f'news {self.user.id}', news[:500], _NEWS_TTL)}")

    def sign_out(self) -> Response:
        """Answer a form by signing this browser out."""
        return notice("You are signed out", "Your applications stay connected.", 200, [self._sign_out])


Page = Callable[[Visit], Awaitable[Response]]


class People(Service):
    """Serves `pages`, by their paths, to whoever the server's `authorize` names. It needs no set-up.

    A page's function gets a GET, or a POST that has passed the check against forgery: it has the ticket of this
    person's browser, or else a bearer token of its own. Whether the person may see the page is for the function to say.

    `settings` returns the server's `Deployment`. Without a base URL, `folder` keeps apart the records of servers with
    one `name`. If `is_beside_app`, other paths are an app's, and the pages are below `/aifei`. `note_vault` is called
    before a person's record is stored, with its vault's place if that is the server's own. `noted_vaults` has those.
    """

    def __init__(
        self,
        name: str,
        access: Access,
        settings: Callable[[], Mapping[str, Any]],
        is_beside_app: Callable[[], bool],
        note_vault: Callable[[str | None], Awaitable[None]],
        noted_vaults: Callable[[], Collection[str]],
    ) -> None:
        self.name, self.folder = name, Path.cwd()
        self.pages: dict[str, Page] = {}
        self._access, self._settings, self._is_beside_app = access, settings, is_beside_app
        self._note_vault, self._noted_vaults = note_vault, noted_vaults
        self._own_vaults: dict[str, Vault] = {}  # Those with the server's secret and store, by their places.

    @property
    def base_url(self) -> str | None:
        """The URL at which browsers reach the server, if it was told."""
        proxy = proxy_of(self._access.authorize)
        return proxy.base_url if proxy else (self._settings().get("base_url") or "").rstrip("/") or None

    @property
    def _below(self) -> str:
        return "/aifei" if self._is_beside_app() else ""

    def root(self, request: Request | None) -> str:
        """Return the URL below which the pages are, as the sender of this request reaches them."""
        return self.base(request) + self._below

    def base(self, request: Request | None) -> str:
        """Return the base URL, or else the one by which the sender of this request has reached the server."""
        if self.base_url or request is None:
            return self.base_url or ""
        return base_of(request)

    @functools.cached_property
    def vault(self) -> Vault:
        """Where people's records are kept: with the logins of an `OAuthProxy`, or else under the server's secret."""
        require_extra("Signing in at a page", "jinja2")
        if proxy := proxy_of(self._access.authorize):
            return proxy.vault
        return self.make_vault(None, None)

    @property
    def may_have_records(self) -> bool:
        """Whether `vault` is worth opening. That would make its file and its secret, and needs the `oauth` extra."""
        return bool(proxy_of(self._access.authorize) or self._noted_vaults())

    def make_vault(self, secret: str | bytes | None, store: str | os.PathLike[str] | None) -> Vault:
        """Return a vault of this server. By default its secret is the server's, or else the machine's."""
        place = self.base_url or (self.name if self._settings().get("redis") else f"{self.name} {self.folder}")
        return self._vault_at(place, secret, store) if secret or store else self.own_vault(place)

    def own_vault(self, place: str) -> Vault:
        """Return the vault of a place that has the server's own secret and store."""
        if place not in self._own_vaults:
            self._own_vaults[place] = self._vault_at(place, None, None)
        return self._own_vaults[place]

    def _vault_at(self, place: str, secret: str | bytes | None, store: str | os.PathLike[str] | None) -> Vault:
        redis, secret = self._settings().get("redis"), secret or self._settings().get("secret")
        if redis and not secret:
            _log.warning("This machine's own secret encrypts people's records. Several machines need one `secret`.")
        vault = Vault(place, secret or _secret_of_machine(), store)
        vault.use_redis(redis)
        return vault

    def records_in(self, vault: Vault) -> PersonalRecords:
        """Return people's records in a vault, with those stored before the server had a login, a base URL or Redis."""

        def earlier() -> list[Vault]:
            others = (self.own_vault(place) for place in sorted(self._noted_vaults()))
            found = [other for other in others if not other.is_same_as(vault)]
            return found + [former for it in (vault, *found) if (former := it.before_redis)]

        place = vault.place if vault in self._own_vaults.values() else None
        return PersonalRecords(vault, earlier, lambda: self._note_vault(place))

    async def close(self) -> None:
        """Release the stores' connections."""
        for vault in {*self._own_vaults.values(), *([self.vault] if "vault" in vars(self) else [])}:
            await vault.close()

    def routes(self) -> list[Route]:
        """Return the route of each page. A server whose `authorize` names nobody has none."""
        authorize = self._access.authorize
        if authorize is None or not getattr(authorize, "_names_users", True):
            return []
        prefix = unquote(urlsplit(self.base_url or "").path)
        self._access.base_paths.add(prefix)
        # The origin is checked against the base URL, since a reverse proxy may have changed the Host.
        return [
            Route(prefix + self._below + path, self._endpoint(path), ("GET", "POST"), public=True, any_origin=True)
            for path in self.pages
        ]

    def _endpoint(self, path: str) -> Callable[[RouteRequest], Awaitable[Response]]:
        return for_people(functools.partial(self._serve, path), "This page cannot be shown now")

    async def _serve(self, path: str, request: RouteRequest) -> Response:
        root = self.root(request)
        origin = "/".join(root.split("/")[:3])
        if request.headers.get("origin", origin) != origin:
            return notice("This request came from another site", f"Open {root}{path} yourself.", 403)
        try:
            vault = self.vault
        except ImportError as error:
            return Response(str(error), 501)
        browsers, url = Browsers(vault, root), root + path.format_map(request.params)
        sign_in = SignIn(browsers, lambda: self._access.authorize)
        query = request.scope.get("query_string", b"").decode("latin-1")
        here = f"{url}?{query}" if query else url
        visitor = await sign_in.visitor(request, here)
        if isinstance(visitor, Response):
            return visitor
        try:
            if screen := self._access.screen:  # A browser's sign-in has not passed the server's own checks.
                await screen(visitor.user, True)
        except Refusal as refusal:
            return notice("You cannot use this server", refusal.message, refusal.status, [sign_in.sign_out(request)])
        if visitor.headers:  # They have just entered their token.
            return redirect(here, *visitor.headers)
        # Another site cannot make a browser send a bearer token, but a reverse proxy may add one to what it sends.
        is_program = "authorization" in request.headers and request.headers.get("content-type") == "application/json"
        if request.method == "POST" and not is_program:
            browsers.read_ticket(request, f"form {visitor.user.id}", bool)
        visit = Visit(request, visitor.user, visitor.name, root, url, browsers, vault, sign_in.sign_out(request))
        return await self.pages[path](visit)


def _secret_of_machine() -> str:
    """Return a random secret that is kept in the user's folder. Workers that start together get the same one."""
    import click

    path = Path(click.get_app_dir("aifei"), "secret")
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = path.with_name(f"secret-{secrets.token_hex(8)}")
        draft.touch(0o600)
        draft.write_text(secrets.token_urlsafe(32))
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return path.read_text()
