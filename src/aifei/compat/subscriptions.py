"""The SDK's handlers for the start and the end of a client's subscription to a resource."""

import asyncio
import contextvars
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..concurrency import running_loop, spawn
from ..mcp.server.core.exchange import Exchange
from ..mcp.server.server import Server
from . import models
from .context import Context, as_current, serving

Handler = Callable[[Context, Any], Awaitable[Any]]  # As in version 2, it takes the context and the parameters.


@dataclass
class _Subscription:
    """One client's subscription. The server renews it by taking a new hold before it gives up the old one."""

    ctx: Context | None = None  # Set once the handler has accepted it.
    holds: int = 0
    turn: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


class Subscriptions:
    """Calls the handlers when a client's subscription begins and when it ends, in either era and through a mount."""

    def __init__(self, server: Server) -> None:
        self.handlers: dict[str, Handler] = {}
        self._server = server
        self._held: dict[object, _Subscription] = {}
        server._parts.following.on_watch = self._hold

    async def _hold(self, exchange: Exchange, uri: str) -> Callable[[], None]:
        key = exchange.session, exchange.user and exchange.user.id, uri
        subscription = self._held.setdefault(key, _Subscription())
        subscription.holds += 1

        def release() -> None:
            if running_loop():
                spawn(self._release(key, uri), contextvars.Context())

        try:
            async with subscription.turn:
                subscription.ctx = subscription.ctx or await self._begin(exchange, uri)
        except BaseException:
            release()
            raise
        return release

    async def _begin(self, exchange: Exchange, uri: str) -> Context:
        back, call = self._server._parts.contexts.open(exchange)
        with back, serving(call, self._server) as ctx:
            if handler := self.handlers.get("subscribe_resource"):
                await handler(ctx, models.Model(uri=uri))
        return ctx

    async def _release(self, key: object, uri: str) -> None:
        subscription = self._held[key]
        async with subscription.turn:
            if subscription.holds == 1 and (begun := subscription.ctx):
                subscription.ctx = None
                await self._end(begun, uri)
            subscription.holds -= 1
            if not subscription.holds:
                del self._held[key]

    async def _end(self, begun: Context, uri: str) -> None:
        if handler := self.handlers.get("unsubscribe_resource"):
            try:
                with as_current(begun) as ctx:
                    await handler(ctx, models.Model(uri=uri))
            except Exception:
                logging.getLogger("aifei.mcp").exception("unsubscribe_resource failed")
