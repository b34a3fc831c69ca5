"""The large results of detached calls. Any number can be finished in one turn of the loop, before one is passed on."""

from collections.abc import Awaitable

from ....concurrency import Account
from ....functions import to_json
from ...protocol import messages
from ...protocol.errors import INTERNAL_ERROR, RpcError
from ..core.exchange import Result
from ..core.spool import DROPPED, Disk, Spool, Spooled, SpoolFull
from ..limits import Limits

_LARGE = 256 * 1024
_UNMEASURED = 8  # Measuring a result means encoding it, which is saved until this many have piled up.
_READ_LATER = ("_meta", "resultType")


def _encoded(result: Result) -> bytes:
    try:
        return to_json({name: value for name, value in result.items() if name not in _READ_LATER})
    except (TypeError, ValueError):  # Whoever sends it reports that.
        return b""


def _put(spool: Spool, account: Account, result: Result, data: bytes) -> Awaitable[Result]:
    try:
        spooled = spool.put(account, data)
    except SpoolFull:
        raise RpcError(INTERNAL_ERROR, DROPPED) from None
    return _restored(spooled, {name: result[name] for name in _READ_LATER if name in result})


async def _restored(spooled: Spooled, rest: Result) -> Result:
    return messages.members(await spooled.read()) | rest


def spool_if_needed(spool: Spool, account: Account, result: Result) -> Awaitable[Result] | None:
    """Put a large result on disk if it has to wait, and return the wait for it. Raises `RpcError` if that is full."""
    if spool.is_needed(account) and len(data := _encoded(result)) > _LARGE:
        return _put(spool, account, result, data)
    return None


class Burst:
    """Counts the results that have been finished since a request last took one. Its owner sets `count` to 0 then."""

    def __init__(self, limits: Limits, disk: Disk) -> None:
        self.count = self._bytes = 0
        self._most, self._spool = limits.max_unread // 4, Spool(disk)

    def add(self, account: Account, result: Result) -> Awaitable[Result] | None:
        """Count a result. If too many bytes have piled up, put it on disk, and return the wait for it."""
        self.count += 1
        if self.count <= _UNMEASURED:
            self._bytes = 0
            return None
        self._bytes += len(data := _encoded(result))
        return _put(self._spool, account, result, data) if self._bytes > self._most and len(data) > _LARGE else None
