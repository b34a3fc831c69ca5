"""What an admin can do. A terminal reaches it by the method `aifei/admin`, and a browser by the forms of /admin."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ....concurrency import spawn
from ...protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, McpError, RpcError
from ..catalog.catalog import Catalog
from ..catalog.health import Health
from ..core.errors import MissingScopes, UserRefusal
from ..core.exchange import Exchange, Result
from ..core.identity import User
from ..core.methods import Handler, Method
from ..core.observer import Observer
from ..core.pipeline import Phase, Pipeline
from ..core.rights import Rights
from ..state.cluster import Cluster
from .activity import Activity
from .blocks import Blocks, default_file
from .report import HeldTool, Report, Upstream, WorkerView, combine

ADMIN_SCOPE = "aifei:admin"
BLOCKED = "This user is blocked. Ask the server's admin."

_log = logging.getLogger("aifei.mcp")
_LONGEST_ID = 1000

Command = Callable[[User, Mapping[str, str]], Awaitable[dict[str, Any]]]
"""Takes the admin and the arguments. A `message` in its result is what people are told. It refuses by `RpcError`."""


@dataclass(frozen=True)
class AdministeredServer:
    """The parts of a server that an admin looks at or acts on."""

    name: str
    folder: Path
    catalog: Catalog
    cluster: Cluster
    observer: Observer
    pipeline: Pipeline
    rights: Rights
    upstream_health: Callable[[], dict[str, Health]]
    disconnect_user: Callable[[str], Awaitable[None]]  # On this worker.
    end_logins: Callable[[str], Awaitable[None]]  # In the store that all workers share.


class _Asked(msgspec.Struct):
    command: str
    arguments: dict[str, str] = {}


class Admin:
    """Keeps blocked users out, and serves `commands` to those who have the scope `aifei:admin`.

    `sections` are further parts of the page: for a template's name, a function that returns what it shows an admin.
    """

    def __init__(self, server: AdministeredServer) -> None:
        self.name, self._server = server.name, server
        self.blocks = Blocks(server.cluster, default_file(server.name, server.folder), self._end_work)
        self.commands: dict[str, Command] = {
            "status": self._status,
            "users": self._users,
            "calls": self._calls,
            "block": self._block,
            "unblock": self._unblock,
        }
        self.for_all_users: set[str] = set()  # The commands that judge each user's right themselves.
        self.sections: dict[str, Callable[[User], Awaitable[Any]]] = {}
        self._activity = Activity()
        self._has_stage = self._is_watching = False

    def _watch_calls(self) -> None:
        """Start to keep recent calls. A server whose users are all in its own process has nobody to show them to."""
        if not self._is_watching:
            self._is_watching = True
            self._server.observer.watch(self._activity.note_calls)

    async def screen(self, user: User, is_new: bool) -> None:
        """Raise `RpcError` if a user is blocked, or if that cannot be told. `is_new` means that they just asked."""
        if not self.blocks.is_current:
            spawn(self._join())
            await self.blocks.load()
        if is_new:
            if not self._is_watching:
                self._watch_calls()
            self._activity.note_user(user)
        if self.blocks.blocked:
            self._refuse_if_blocked(user)

    async def _join(self) -> None:
        """Start to hear the other workers, who ask for this one's view. A join that fails keeps trying."""
        with contextlib.suppress(RpcError):
            await self._server.cluster.join()

    def _refuse_if_blocked(self, user: User | None) -> None:
        if user and user.id in self.blocks.blocked:
            raise UserRefusal(user, BLOCKED)

    def _stage(self, method: Method, rest: Handler) -> Handler:
        """Refuse what was admitted before a block and has arrived after it, and calls from within this process."""

        def run(exchange: Exchange) -> Awaitable[Result]:
            self._refuse_if_blocked(exchange.user)
            return rest(exchange)

        return run

    async def _end_work(self, ids: list[str]) -> None:
        if not self._has_stage:
            self._has_stage = True
            self._server.pipeline.add_stage(Phase.START, self._stage)
        for failure in await asyncio.gather(*map(self._server.disconnect_user, ids), return_exceptions=True):
            if failure:
                _log.error("Ending the work of a blocked user failed", exc_info=failure)
        self._server.rights.review_soon()

    async def serve(self, by: User, params: msgspec.Raw) -> Result:
        """Answer the method `aifei/admin`."""
        try:
            asked = msgspec.json.decode(params, type=_Asked)
        except msgspec.DecodeError as error:
            raise RpcError(INVALID_PARAMS, f"Invalid params: {error}") from None
        result: Result = msgspec.to_builtins(await self.run(by, asked.command, asked.arguments))
        return result

    async def run(self, by: User, command: str, arguments: Mapping[str, str]) -> dict[str, Any]:
        """Run a command. Raises `RpcError` if the user is no admin, or the command refuses."""
        if ADMIN_SCOPE not in by.scopes and command not in self.for_all_users:
            raise MissingScopes([ADMIN_SCOPE])
        if command not in self.commands:
            raise RpcError(INVALID_PARAMS, f"This server's admin commands are {', '.join(self.commands)}.")
        self._watch_calls()
        return await self.commands[command](by, arguments)

    async def set_blocked(self, user: str, *, blocked: bool, by: User | None = None) -> None:
        """Block or unblock a user on all workers. It is finished even if the caller leaves."""

        async def apply() -> None:
            await self.blocks.decide(user, blocked=blocked, by=by.id if by else None)
            self._server.observer.audit("block" if blocked else "unblock", by, user)
            await asyncio.gather(self.blocks.refresh(), self._server.cluster.tell("admin", None, confirm=True))
            if blocked:
                try:
                    await self._server.end_logins(user)
                except McpError as error:
                    problem = f"{user} is blocked, but may still have logins. Block them again to end those. {error}"
                    raise RpcError(INTERNAL_ERROR, problem) from None

        if not (isinstance(user, str) and 0 < len(user) <= _LONGEST_ID):
            raise RpcError(INVALID_PARAMS, f"Name the user by their id, which has 1 to {_LONGEST_ID} characters.")
        await asyncio.shield(apply())

    async def hear(self, search: str | None) -> bytes | None:
        """Answer another worker. It asks for this one's view, or with None says that the blocks have changed."""
        if search is None:
            await self.blocks.refresh()
            return None
        return msgspec.msgpack.encode(self._view(search))

    def _view(self, search: str) -> WorkerView:
        server, activity = self._server, self._activity
        upstreams = [
            Upstream(name, it.is_up, it.last_error, it.last_error_at) for name, it in server.upstream_health().items()
        ]
        held_back = [
            HeldTool(it.upstream, it.tool, tuple(f"{change.kind}: {change.detail}"[:300] for change in it.reasons[:5]))
            for it in server.catalog.held_back()
        ]
        minutes = [(minute, calls, errors) for minute, (calls, errors) in activity.minutes.items()]
        return WorkerView(upstreams, held_back, list(activity.users.values()), activity.calls(search), minutes)

    async def report(self, search: str = "") -> Report:
        """Return what all workers know, with the calls whose id, user or name contains `search`."""
        search = search.strip()[:_LONGEST_ID]
        await self.blocks.load()
        replies = await self._server.cluster.tell("admin", search, confirm=True)
        others = [msgspec.msgpack.decode(reply, type=WorkerView) for reply in replies if reply]
        return combine([self._view(search), *others], self.blocks.blocked)

    async def _status(self, by: User, arguments: Mapping[str, str]) -> dict[str, Any]:
        report = await self.report()
        return {
            "server": self.name,
            "workers": report.workers,
            "users": len(report.users),
            "blocked": sum(user.blocked for user in report.users),
            "lastHour": {key: sum(getattr(it, key) for it in report.minutes) for key in ("calls", "errors")},
            "upstreams": report.upstreams,
            "heldBack": report.held_back,
        }

    async def _users(self, by: User, arguments: Mapping[str, str]) -> dict[str, Any]:
        return {"users": (await self.report()).users}

    async def _calls(self, by: User, arguments: Mapping[str, str]) -> dict[str, Any]:
        return {"calls": (await self.report(arguments.get("search", ""))).calls}

    async def _block(self, by: User, arguments: Mapping[str, str]) -> dict[str, Any]:
        id = arguments.get("user", "")
        if id == by.id:
            raise RpcError(INVALID_PARAMS, "You cannot block yourself, because you could not undo it.")
        await self.set_blocked(id, blocked=True, by=by)
        result = {"user": id, "blocked": True, "message": f"{id} is blocked."}
        users = [user for user in (await self.report()).users if user.last_seen]
        if all(user.id != id for user in users):  # People choose their own names, so a name never stands for an id.
            alike = [it.id for it in users if id.casefold() in ((it.name or "").casefold(), it.id.partition(":")[2])]
            advice = f"To block the user of that name, give the id {' or '.join(alike)}." if alike else "Check the id."
            result["warning"] = f"Nobody with that id has been seen since the server started. {advice}"
        return result

    async def _unblock(self, by: User, arguments: Mapping[str, str]) -> dict[str, Any]:
        id = arguments.get("user", "")
        await self.blocks.refresh()
        if id not in self.blocks.blocked:
            return {"user": id, "blocked": False, "message": f"{id} was not blocked."}
        await self.set_blocked(id, blocked=False, by=by)
        return {"user": id, "blocked": False, "message": f"{id} is no longer blocked."}
