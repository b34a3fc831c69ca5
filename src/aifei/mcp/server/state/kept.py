"""The records of kept results. Each belongs to one caller, counts against that caller's share, and expires."""

import os
import time
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from ....concurrency import Account
from ..core.budgets import Budgets, Claim
from ..core.exchange import Exchange, Origin
from ..core.lifecycle import Service
from ..limits import Limits
from .cluster import Cluster
from .user_state import caller_key

FORMAT_VERSION = 1
_RECORD_BYTES = 512  # What a record counts as besides its text.


class KeptResult(NamedTuple):
    """A result's text, and the tools that it came from."""

    text: str
    tools: list[Origin]


_ORIGINS = msgspec.json.Decoder(list[Origin])


class _Written(NamedTuple):
    expires: float
    account: Account
    claim: Claim


class KeptResults(Service):
    """Writes and reads the records. Any worker can read one, and the worker that wrote it counts it."""

    def __init__(self, cluster: Cluster, limits: Limits, budgets: Budgets) -> None:
        self._cluster, self._limits, self._budget = cluster, limits, budgets.kept
        self._written: OrderedDict[str, _Written] = OrderedDict()  # The oldest comes first.

    def _key(self, exchange: Exchange, id: str) -> str:
        """A key names its caller, so nobody else can reach it. Callers with no user have only the id's secrecy."""
        return f"result:{FORMAT_VERSION}:{caller_key(exchange, 'result') or ''}:{id}"

    async def write(self, exchange: Exchange, result: KeptResult) -> str:
        """Keep a result, if need be in place of the caller's oldest, and return its id. Raises `RpcError`."""
        fields = {"text": result.text.encode(), "tools": msgspec.json.encode(result.tools)}
        size, account = len(fields["text"]) + _RECORD_BYTES, exchange.account
        if size > self._budget.total:
            raise self._budget.refusal()
        await self._make_room(account, size)
        id = os.urandom(8).hex()
        key, ttl = self._key(exchange, id), self._limits.kept_ttl
        self._written[key] = _Written(time.monotonic() + ttl, account, self._budget.claim(account, size))
        try:
            await self._cluster.backend.write(key, fields, ttl)
        except BaseException:
            self._forget(key)
            raise
        return id

    async def _make_room(self, account: Account, size: int) -> None:
        while self._written and next(iter(self._written.values())).expires < time.monotonic():
            self._forget(next(iter(self._written)))
        while not self._budget.fits(account, size):
            oldest = next((key for key, written in self._written.items() if written.account == account), None)
            if oldest is None:
                return
            self._forget(oldest)
            await self._cluster.backend.delete(oldest)

    def _forget(self, key: str) -> None:
        if written := self._written.pop(key, None):
            written.claim.release()

    async def read(self, exchange: Exchange, id: str) -> KeptResult | None:
        """Return one of the caller's results, or None if it has none with this id."""
        if not (id.isascii() and id.isalnum() and len(id) <= 64):
            return None
        fields = await self._cluster.backend.read(self._key(exchange, id))
        return KeptResult(fields["text"].decode(), _ORIGINS.decode(fields["tools"])) if fields else None

    async def close(self) -> None:
        """Stop counting the records. Those on Redis stay for the other workers."""
        for key in list(self._written):
            self._forget(key)
