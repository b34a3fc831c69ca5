"""What a client does while nobody calls it: the heartbeat, and connecting again in order to listen."""

import asyncio
import contextlib
import logging
import time
from typing import Protocol

from ....concurrency import backoff
from ...protocol.errors import RpcError, TransportError
from ..address import Address, Credentials, Key
from ..call import Call
from .events import Events
from .session import Session

_log = logging.getLogger("aifei.mcp")
_STABLE = 10  # A connection that lasted so many seconds starts the pauses afresh.


class Sessions(Protocol):
    """What the keeper needs of `Connections`."""

    sessions: dict[Key, Session]
    latest: Credentials | None
    address: Address | None

    async def session_for(self, credentials: Credentials) -> Session:
        """Return this caller's session, and connect if there is none."""

    def retire(self, session: Session) -> None:
        """Use a session no more."""


class Keeper:
    """Replaces lost connections unprompted. Its loops survive any exception."""

    def __init__(self, connections: Sessions, events: Events) -> None:
        self._connections, self._events = connections, events
        self._beat_now, self._listen_again = asyncio.Event(), asyncio.Event()
        self._refused = False

    def connection_lost(self) -> None:
        """Take note that a session has ended."""
        self._beat_now.set()
        self._listen_again.set()

    def credentials_refused(self) -> None:
        """Take note of a 401 or 403 in the background, after which the headers function is asked again."""
        self._refused = True
        self._listen_again.set()

    async def _current(self, credentials: Credentials, refused: bool) -> Session:
        if address := self._connections.address:
            credentials = await address.renewed(credentials, ask_function=refused)
        return await self._connections.session_for(credentials)

    async def listen(self) -> None:
        """Whenever a connection is lost, make one for each caller who waits for changes."""
        failures, tried = 0, float("-inf")
        while True:
            await self._listen_again.wait()
            failures = failures + 1 if time.monotonic() - tried < _STABLE else 0
            await asyncio.sleep(backoff(failures, 0.1, 20))
            self._listen_again.clear()
            refused, self._refused = self._refused, False
            listeners = {subscriber.key: subscriber for subscriber in list(self._events.subscriptions.values())}
            if self._events.has_list_callbacks and (latest := self._connections.latest):
                listeners[latest.key] = latest
            for listener in listeners.values():
                try:
                    await self._listen_for(listener, refused)
                except Exception as error:
                    _log.info("Connecting again failed: %s", error)
                    self._refused |= refused or getattr(error, "status", None) in (401, 403)
                    self._listen_again.set()
            tried = time.monotonic()

    async def _listen_for(self, listener: Credentials, refused: bool) -> None:
        session = await self._current(listener, refused)
        if session.credentials.key != listener.key:  # The token or the login has changed, and subscriptions follow it.
            moved = self._events.subscribed_by(listener.key)
            self._events.subscriptions.update(dict.fromkeys(moved, session.credentials))
            if old := self._connections.sessions.get(listener.key):
                self._connections.retire(old)
            await session.restore()
            self._events.interrupted = False
            self._events.reconnected(session.capabilities, session.credentials)
        else:
            await session.restore()

    async def beat(self, interval: float) -> None:
        """Ping the server as the latest caller, and replace a connection that does not answer."""
        failures, answered, refused = 0, time.monotonic(), False
        while True:
            self._beat_now.clear()
            if failures:
                await asyncio.sleep(backoff(failures - 1, min(interval, 1)))
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(interval):
                        await self._beat_now.wait()
                    await asyncio.sleep(backoff(0, min(interval, 1)))
            if (latest := self._connections.latest) is None:
                continue
            session = None
            try:
                session = await self._current(latest, refused)
                with Call("server/discover" if session.link.stateless else "ping", {}, max(interval, 1)) as ping:
                    ping.background = True
                    await session.request(ping)
            except Exception as error:
                refused = getattr(error, "status", None) in (401, 403)
                if session and isinstance(error, RpcError):  # The server has answered, so it is alive.
                    failures, answered = 0, time.monotonic()
                    continue
                _log.info("The heartbeat failed: %s", error)
                # Many servers cannot answer while a tool runs, so those get as long as a call does.
                if session and time.monotonic() - answered < max((call.timeout for call in session.working), default=0):
                    continue
                failures += 1
                if session:
                    self._connections.retire(session)
                    session.link.lose(TransportError(f"The heartbeat failed: {error}"))
            else:
                failures, answered, refused = 0, time.monotonic(), False
