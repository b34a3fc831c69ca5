"""The parts of a server that are for people: its pages, their accounts, an admin's commands and approvals."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ..protocol import types
from ..protocol.errors import FORBIDDEN, RpcError
from .auth.access import Access
from .auth.several import SeveralWays
from .catalog.catalog import Catalog
from .catalog.health import Health
from .context import Contexts
from .core.exchange import Exchange, Result
from .core.identity import User
from .core.lifecycle import Lifecycle, Service
from .core.observer import Observer
from .core.pipeline import Pipeline
from .core.rights import Rights
from .limits import Limits, unavailable
from .options import Deployment
from .routes import Response
from .state.cluster import Cluster
from .state.notifications import Notifier

if TYPE_CHECKING:  # These are imported on first use, so that a server which does without them starts faster.
    from pathlib import Path

    from .admin.commands import Admin
    from .admin.ids import StoredIds
    from .approvals.deciding import Deciding
    from .approvals.waiting import Approvals
    from .auth.login.account import AccountPage
    from .auth.login.people import People, Visit

_log = logging.getLogger("aifei.mcp")


class _Server(Protocol):
    """The other parts of the server, as `Parts` has them."""

    name: str
    folder: str
    options: dict[str, Any]
    deployment: Deployment
    limits: Limits
    access: Access
    catalog: Catalog
    cluster: Cluster
    contexts: Contexts
    lifecycle: Lifecycle
    notifier: Notifier
    observer: Observer
    pipeline: Pipeline
    rights: Rights

    @property
    def apps_behind(self) -> Sequence[object]: ...
    @property
    def is_gateway(self) -> bool: ...
    def upstream_health(self) -> dict[str, Health]: ...
    async def disconnect_user(self, id: str) -> None: ...
    async def end_upstream_sessions(self, user: str | None) -> None: ...


class PeopleParts(Service):
    """Makes each of these parts on first use, and connects it with the rest of the server."""

    def __init__(self, server: _Server) -> None:
        self._server = server

    async def start(self) -> None:
        """Raise ValueError if users' ids would change. For a lone function, its first user's request shows it."""
        authorize = self._server.access.authorize
        if isinstance(authorize, SeveralWays) or (
            hasattr(authorize, "_way") and getattr(authorize, "_names_users", True)
        ):
            with contextlib.suppress(RpcError):  # Redis is down, so this too is left to the first user's request.
                await self._load_ids()

    async def _load_ids(self) -> None:
        await self._ids.load()
        self._server.access.use_naming(self._ids.hold(self._server.access.authorize))

    async def screen_first_user(self, user: User, is_new: bool) -> None:
        """Refuse all users while they would get other ids than their records have. Then leave them to the blocks."""
        access = self._server.access
        reserved = getattr(access.authorize, "reserved", None)
        await self.admin.screen(user, False)  # A blocked user learns why at once, before their connection is ended.
        try:
            await self._load_ids()
        except ValueError as error:
            _log.error("Nobody is admitted. %s", error)
            raise unavailable("The server cannot name its users. Its log has the cause.") from None
        if self._ids.has_records:
            await self._note_ids()
        access.screen = self.admin.screen
        if reserved != getattr(access.authorize, "reserved", None):  # This user was named by another rule.
            raise unavailable("The server has only now read how it names its users. Try again.")
        await self.admin.screen(user, is_new)

    def with_same_ids(self, authorize: Any) -> Any:
        """Return another `authorize` as it has to name users. Raises ValueError if it would change their ids."""
        return self._ids.hold(authorize) if "_ids" in vars(self) else authorize

    @functools.cached_property
    def _ids(self) -> "StoredIds":
        from .admin.ids import StoredIds

        return StoredIds(self.admin.blocks)

    async def _note_ids(self, vault: str | None = None) -> None:
        await self._ids.note(self._server.access.authorize, vault)

    @property
    def _folder(self) -> "Path":
        from pathlib import Path

        return Path(self._server.folder).resolve()

    @functools.cached_property
    def people(self) -> "People":
        """The pages of a server that has users, and the store of what those users keep there."""
        from .auth.login.people import People

        server = self._server
        settings, is_beside_app = lambda: server.deployment, lambda: any(server.apps_behind)
        people = People(server.name, server.access, settings, is_beside_app, self._note_ids, lambda: self._ids.vaults)
        people.folder = self._folder
        people.pages["/admin"] = self._show_admin
        people.pages["/account"] = lambda visit: self.account.serve(visit)
        self._server.lifecycle.services.insert(0, people)
        return people

    @functools.cached_property
    def account(self) -> "AccountPage":
        """The page of a person's own keys and logins."""
        from .auth.login.account import AccountPage

        account = AccountPage(self.people, self._server.access, self._server.cluster, self._follow_account)
        account.sections.insert(0, self._deciding)
        return account

    async def _follow_account(self, user: str, ends_sessions: bool) -> None:
        if ends_sessions:
            await self._server.end_upstream_sessions(user)
        elif self._server.is_gateway:
            for kind in types.KINDS:
                self._server.notifier.tell(kind, lambda listener: listener.owner == user)
        await self._server.rights.review()

    @functools.cached_property
    def admin(self) -> "Admin":
        """Blocks, recent calls and the commands of an admin. The first user's request makes it."""
        from .admin.commands import Admin, AdministeredServer

        server = AdministeredServer(
            self._server.name,
            self._folder,
            self._server.catalog,
            self._server.cluster,
            self._server.observer,
            self._server.pipeline,
            self._server.rights,
            upstream_health=self._server.upstream_health,
            disconnect_user=self._server.disconnect_user,
            end_logins=lambda user: self.account.end_logins(user),
        )
        admin = Admin(server)
        admin.blocks.before_deciding = self._note_ids
        self._server.lifecycle.services.append(admin.blocks)
        self._deciding.add_to(admin)
        return admin

    @functools.cached_property
    def approvals(self) -> "Approvals":
        """The calls that wait for a person's yes."""
        from .approvals.links import account_url
        from .approvals.store import ApprovalStore
        from .approvals.waiting import Approvals, ApprovingServer

        access = self._server.access
        server = ApprovingServer(
            self._server.name,
            self._server.contexts,
            self._server.observer,
            self._server.rights,
            self._server.catalog,
            account_url=lambda *asked: None if access.authorize is None else account_url(self.people, *asked),
            on_approval=lambda: self._server.options.get("on_approval"),
        )
        approvals = Approvals(server, ApprovalStore(self._server.cluster, self._server.limits))
        self._server.lifecycle.services.append(approvals)
        return approvals

    @functools.cached_property
    def _deciding(self) -> "Deciding":
        from .approvals.deciding import Deciding

        return Deciding(self.approvals)

    async def serve_admin(self, exchange: Exchange) -> Result:
        """Serve the method `aifei/admin`."""
        if exchange.user is None:
            raise RpcError(FORBIDDEN, "This needs a user who has the scope aifei:admin, and the server has named none.")
        return await self.admin.serve(exchange.user, exchange.raw)

    async def _show_admin(self, visit: "Visit") -> Response:
        from .admin.page import serve_page

        return await serve_page(self.admin, visit)
