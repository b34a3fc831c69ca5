"""Paces the large replies that go to other workers, so that they pile up neither in memory nor in Redis."""

from collections.abc import Awaitable, Callable

from ....concurrency import Account
from ..core.spool import Disk, Spool, Spooled

_AT_ONCE = 4


class Handover:
    """Has one large reply of an account on its way at a time, and a few in all. The others wait on disk."""

    def __init__(self, disk: Disk) -> None:
        self.unfinished = 0
        self._sending: set[Account] = set()
        self._spool = Spool(disk, lambda account: account not in self._sending and len(self._sending) < _AT_ONCE)

    def send(self, account: Account, data: bytes, publish: Callable[[bytes], Awaitable[object]]) -> Awaitable[None]:
        """Return the wait for a reply to be taken. The caller lets go of it and awaits that. Raises `SpoolFull`."""
        return self._send(account, self._spool.put(account, data) if self._spool.is_needed(account) else data, publish)

    async def _send(
        self, account: Account, reply: bytes | Spooled, publish: Callable[[bytes], Awaitable[object]]
    ) -> None:
        self.unfinished += 1
        try:
            data = await reply.read() if isinstance(reply, Spooled) else reply
            self._sending.add(account)
            try:
                await publish(data)
            finally:
                self._sending.remove(account)
        finally:
            self.unfinished -= 1
