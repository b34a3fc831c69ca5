"""The records of approvals, which all workers share. Each step that must happen once is the creation of a record."""

import asyncio
import datetime
import time
from collections.abc import Collection
from typing import Any

import msgspec

from ...protocol.errors import ToolError
from ..limits import Limits, full
from ..state.cluster import Cluster, token

_PREFIX = "approval:1:"  # The number is the version of these records.
_OPEN = f"{_PREFIX}open"  # It has a field for each request that has been neither used nor ended.
_MOST_FOR_USER = 25
_LONGEST_ARGUMENTS = 100_000


class ApprovalRequest(msgspec.Struct, frozen=True):
    """A call that waits for approval.

    `user` is the caller's id, and `name` what people know them by. The approver needs all of `scopes`, and with none
    is the caller. `arguments_json` has the final arguments, with any fixed value that may be a secret left blank.
    `url` is the page at which to decide, until `expires`.
    """

    id: str
    user: str
    name: str
    tool: str
    arguments_json: str
    scopes: tuple[str, ...]
    expires: datetime.datetime
    url: str

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments as a dict."""
        return msgspec.json.Decoder(dict[str, Any], float_hook=float).decode(self.arguments_json)


class Decision(msgspec.Struct, frozen=True):
    """A yes or a no, and the id of the user who gave it."""

    approved: bool
    by: str | None


class _Open(msgspec.Struct, frozen=True):
    """What it takes to find a request without reading its arguments."""

    user: str
    call: str  # A digest of the user, the tool and the arguments.
    scopes: tuple[str, ...]
    expires: float


class ApprovalStore:
    """Keeps each request for `Limits.answer_timeout`. The methods raise `RpcError` while the store is out of reach."""

    def __init__(self, cluster: Cluster, limits: Limits) -> None:
        self._cluster, self._limits = cluster, limits
        self.forget_loop()

    def forget_loop(self) -> None:
        """Let the store be used on another event loop."""
        self._opening = asyncio.Lock()

    def _ttl(self, requests: dict[str, _Open]) -> float:
        """Return a time that outlasts these requests and a new one. They may be from before the limit was lowered."""
        left = max((it.expires - time.time() for it in requests.values()), default=0)
        return 2 * max(left, self._limits.answer_timeout) + 60

    async def _open_requests(self) -> dict[str, _Open]:
        backend, now = self._cluster.backend, time.time()
        found = {id: msgspec.json.decode(data, type=_Open) for id, data in (await backend.read(_OPEN)).items()}
        if expired := [id for id, it in found.items() if it.expires <= now]:
            await backend.write(_OPEN, dict.fromkeys(expired), self._ttl(found))
        return {id: it for id, it in found.items() if it.expires > now}

    async def open(
        self, call: str, user: str, name: str, tool: str, arguments_json: str, scopes: Collection[str], url: str
    ) -> tuple[ApprovalRequest, bool]:
        """Return the open request for a call, and whether it is new. Raises `ToolError` or `RpcError` past a limit."""
        if len(arguments_json) > _LONGEST_ARGUMENTS:
            raise ToolError(f"{tool} needs approval, so its arguments may have {_LONGEST_ARGUMENTS:,} characters.")
        async with self._opening:  # Calls that arrive together must see each other's requests.
            others = await self._open_requests()
            for id, other in others.items():
                if other.call == call and (request := await self._read(id)):
                    return request, False
            if sum(other.user == user for other in others.values()) >= _MOST_FOR_USER:
                raise ToolError(f"{tool} needs approval, and {_MOST_FOR_USER} calls of this user already wait for one.")
            if len(others) >= self._limits.max_parked:
                raise full("calls that wait for approval", "max_parked")
            lifetime, ttl = self._limits.answer_timeout, self._ttl(others)
            id, ends, backend = token()[:16], time.time() + lifetime, self._cluster.backend
            expires = datetime.datetime.fromtimestamp(ends, datetime.UTC)
            request = ApprovalRequest(
                id, user, name, tool, arguments_json, tuple(sorted(scopes)), expires, f"{url}#approval-{id}"
            )
            await backend.write(f"{_PREFIX}request:{id}", {"value": msgspec.json.encode(request)}, lifetime + 1)
            await backend.write(_OPEN, {id: msgspec.json.encode(_Open(user, call, request.scopes, ends))}, ttl)
            return request, True

    async def _read(self, id: str) -> ApprovalRequest | None:
        data = await self._cluster.backend.read_field(f"{_PREFIX}request:{id}", "value")
        request = msgspec.json.decode(data, type=ApprovalRequest) if data else None
        return request if request and not has_expired(request) else None

    async def undecided(self, id: str) -> ApprovalRequest | None:
        """Return a request that waits for a decision, or None."""
        return None if await self.decision(id) else await self._read(id)

    async def waiting(self, user: str, scopes: Collection[str] | None) -> list[ApprovalRequest]:
        """Return the undecided requests of a user, and those that these scopes can approve, or with None all.

        The oldest comes first.
        """
        found = sorted((await self._open_requests()).items(), key=lambda item: item[1].expires)
        ids = [id for id, it in found if scopes is None or it.user == user or (it.scopes and {*it.scopes} <= {*scopes})]
        return [request for id in ids if (request := await self.undecided(id))]

    async def open_ids(self, user: str) -> list[str]:
        """Return the ids of a user's requests that have been neither used nor ended."""
        return [id for id, it in (await self._open_requests()).items() if it.user == user]

    async def decide(self, id: str, decision: Decision) -> bool:
        """Record a decision, and tell whether it is the first one, which alone counts."""
        fields, ttl = {"value": msgspec.json.encode(decision)}, self._ttl(await self._open_requests())
        return await self._cluster.backend.create(f"{_PREFIX}decision:{id}", fields, ttl)

    async def decision(self, id: str) -> Decision | None:
        """Return the decision on a request, if there is one."""
        data = await self._cluster.backend.read_field(f"{_PREFIX}decision:{id}", "value")
        return msgspec.json.decode(data, type=Decision) if data else None

    async def use(self, id: str) -> bool:
        """End a decided request. Of all calls that try this, on any worker, one gets True."""
        backend, ttl = self._cluster.backend, self._ttl(await self._open_requests())
        is_first = await backend.create(f"{_PREFIX}used:{id}", {"value": b"1"}, ttl)
        await backend.write(_OPEN, {id: None}, ttl)
        await backend.delete(f"{_PREFIX}request:{id}")
        return is_first


def has_expired(request: ApprovalRequest) -> bool:
    """Tell whether it is too late to decide a request, or to use its approval."""
    return request.expires.timestamp() <= time.time()
