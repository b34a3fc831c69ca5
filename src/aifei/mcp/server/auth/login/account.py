"""The page at which a person sees what they have connected, and ends any of it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ....protocol.errors import RpcError
from ...core.identity import User
from ...core.session import Emit
from ...routes import Response
from ...state.cluster import Cluster
from ..access import Access
from ..several import SeveralWays
from .errors import GrantError
from .people import People, Visit
from .personal import PersonalRecords
from .proxy import OAuthProxy
from .sign_in import proxy_of
from .stored_logins import FormerLogins
from .user_secrets import UserSecrets

_log = logging.getLogger("aifei.mcp")


class Section(Protocol):
    """One part of the page."""

    async def show(self, visit: Visit) -> tuple[str, dict[str, Any]] | None:
        """Return a template and its values, which it reads from `part`. None leaves the section out."""

    async def act(self, visit: Visit) -> str | Response | None:
        """Carry out a form and say what was done, or return None if its field `do` is another section's."""


class AccountPage:
    """Shows `sections` to each person, and tells all workers when one of them has changed a credential.

    `follow` does that on one worker. It takes the user's id, and whether their sessions at upstreams have to end.
    `logins` is the server's `UpstreamLogins`, if it has any.
    """

    def __init__(
        self, people: People, access: Access, cluster: Cluster, follow: Callable[[str, bool], Awaitable[None]]
    ) -> None:
        self._name, self._access, self._cluster, self._follow = people.name, access, cluster, follow
        self.secrets = UserSecrets(people, self.changed)
        self.logins: Any = None
        self._applications = _Applications(access, self.changed)
        self._people = people
        self._former = FormerLogins(
            self._logins_records, lambda: self.logins._urls() if self.logins else (), self.changed
        )
        self.sections: list[Section] = [self.secrets, self._former, self._applications]

    def _logins_records(self) -> PersonalRecords:
        records: PersonalRecords = self.logins._records if self.logins else self._people.records_in(self._people.vault)
        return records

    async def serve(self, visit: Visit) -> Response:
        """Show the page, or carry out one of its forms."""
        if visit.request.method != "POST":
            parts = [part for section in self.sections if (part := await section.show(visit))]
            return visit.page("account.html", "Your account", server=self._name, parts=parts)
        if visit.request.form.get("do") == "sign-out":
            return visit.sign_out()
        for section in self.sections:
            if (news := await section.act(visit)) is not None:
                return news if isinstance(news, Response) else visit.done(news)
        raise GrantError("invalid_request", "This form is out of date. Open your account page again.")

    async def end_logins(self, user_id: str) -> None:
        """End all of a user's logins, with this server and with its upstreams. Their keys stay."""
        await self._applications.end_all(user_id)
        await self.changed(user_id, False)
        if logins := self.logins:
            await asyncio.gather(*(logins.logout(name, user_id) for name in logins._upstreams))
        if logins or self._people.may_have_records:
            await self._former.end_all(user_id)

    async def changed(self, user_id: str, ends_sessions: bool) -> None:
        """Have each worker forget what it knows of a user's credentials, and judge their rights again."""
        await self.hear((user_id, ends_sessions), None)
        if self._cluster.shared:
            try:
                await self._cluster.tell("account", (user_id, ends_sessions))
            except RpcError as error:
                _log.warning("The other workers will notice a changed credential only by themselves: %s", error)

    async def hear(self, payload: Any, emit: Emit | None) -> None:
        """Do this worker's part of `changed`."""
        user_id, ends_sessions = payload
        self.secrets.forget(user_id)
        if self.logins:
            self.logins._forget(user_id)
        if proxy := proxy_of(self._access.authorize):
            proxy._grants.checked.clear()
        await self._follow(user_id, ends_sessions)


class _Applications:
    """The clients that a person has logged in with, through the server's `OAuthProxy`."""

    def __init__(self, access: Access, changed: Callable[[str, bool], Awaitable[None]]) -> None:
        self._access, self._changed = access, changed

    def _at_proxy(self, user: User) -> tuple[OAuthProxy, str] | None:
        authorize = self._access.authorize
        if not (proxy := proxy_of(authorize)):
            return None
        own = authorize.at_way(proxy, user) if isinstance(authorize, SeveralWays) else user
        return (proxy, own.id) if own else None

    async def end_all(self, user_id: str) -> None:
        if found := self._at_proxy(User(user_id)):
            proxy, own_id = found
            for grant in await proxy._grants.of_user(own_id):
                await proxy._grants.end_for(own_id, grant.id)

    async def show(self, visit: Visit) -> tuple[str, dict[str, Any]] | None:
        if not (found := self._at_proxy(visit.user)):
            return None
        proxy, user_id = found
        rows = []
        for grant in reversed(await proxy._grants.of_user(user_id)):
            try:
                name = (await proxy._clients.find(grant.asked.client_id)).name
            except GrantError:
                name = "An application that is no longer registered"
            rows.append({"id": grant.id, "name": name, "address": grant.asked.redirect_uri, "scopes": grant.scopes})
        return "account_applications.html", {"applications": rows}

    async def act(self, visit: Visit) -> str | None:
        if visit.request.form.get("do") != "disconnect" or not (found := self._at_proxy(visit.user)):
            return None
        proxy, user_id = found
        if not await proxy._grants.end_for(user_id, visit.request.form.get("id", "")):
            return "That application is not connected."
        await self._changed(visit.user.id, False)
        return "The application is disconnected."
