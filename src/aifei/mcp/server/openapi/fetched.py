"""An API whose document is at a URL, and so may be out of reach."""

import asyncio
import contextvars
import logging
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

from ....concurrency import Threads, backoff, call_on, spawn
from ....options import options_among, read_options
from ...protocol import types
from ...protocol.errors import ToolError
from ...protocol.reasons import CallError, Reason
from ..catalog.entry import Entry
from ..catalog.overrides import SourceRules
from ..catalog.source import NO_GUARDS, Guards, Source
from ..catalog.table import Table
from ..context import Context
from ..core.exchange import Exchange, Result
from ..core.lifecycle import Loop
from ..limits import Limits
from ..lock.file import Locked
from ..lock.holding import HeldBack
from ..source_options import ApiOptions, SourceOptions
from .api import Api
from .locked import log_new_document, unread_tools
from .tool import OperationTool

_log = logging.getLogger("aifei.mcp")
_LONGEST_PAUSE = 30  # Seconds between two attempts.
_readers = Threads(limit=8, by_user=False)  # Busy tools must not keep a document from being read.


class FetchedApi(Source):
    """An `Api` that is read in the background, and tried again until that works. `options` must have its `name`.

    Until then it has no tools, and `failure` says why. Once it has tools, it keeps them until it has newer ones. With a
    lock, its tools are listed from that, and the first call of one has the document read.
    """

    def __init__(self, url: str, options: ApiOptions, limits: Limits) -> None:
        super().__init__()
        shared: Any = options_among(SourceOptions, read_options(ApiOptions, options))
        self.rules = SourceRules(**shared)
        if not (isinstance(url, str) and self.rules.name):
            raise ValueError("An API that is read in the background needs its document's URL, and a prefix or a name.")
        self.upstream = self.rules.name
        self.rules.shared.key = f"{self.upstream}:{zlib.crc32(url.encode()):08x}"  # It is the same on every worker.
        self._read = lambda: Api(url, options, limits, health=self.health)
        self._api: Api | None = None
        self._failure: Exception | None = None
        self._locked: Locked | None = None
        self._guards = NO_GUARDS
        self._is_current = self._is_needed = False
        self._reading: asyncio.Task[None] | None = None
        self._tried = asyncio.Event()
        self._replaced: list[Api] = []  # Calls may still be running on their connections.
        self._wait_for_calls: Callable[[], Awaitable[None]] | None = None

    @property
    def available(self) -> bool:
        """Whether it has tools, or may be about to."""
        return self._api is not None or self._failure is None or self._locked is not None

    @property
    def failure(self) -> Exception | None:
        """Why the latest attempt to read the document failed."""
        return self._failure

    @property
    def tools(self) -> list[OperationTool]:
        """The tools as the document has them, before the lock and the rules."""
        return self._api.tools if self._api else []

    def use_lock(self, locked: Locked | None) -> None:
        """Hold this document, and each later one, to these definitions."""
        was, self._locked = self._locked, locked
        if self._api and locked != was:
            self._api.use_lock(locked)
            self.tables["tools"].replace(self._api.table("tools").entries.values())
        elif locked != was:
            self.per_caller = locked is not None  # So `is_common` is asked, which has a call go to `table_for`.
            self.tables["tools"].replace(self.rules.apply(unread_tools(locked, self._unavailable)) if locked else ())

    def use_guards(self, guards: Guards) -> None:
        """Hold this document, and each later one, to these."""
        was, self._guards = self._guards, guards
        if self._api and guards != was:
            self._api.use_guards(guards)
            self.tables["tools"].replace(self._api.table("tools").entries.values())

    def is_common(self, kind: str, exchange: Exchange, name: str | None = None) -> bool:
        """Tell whether the lock's tools do for a request. They do not for a call of one by a caller who may use it."""
        return name not in self.table(kind).entries or not self._admits(exchange)

    def _admits(self, exchange: Exchange) -> bool:
        return self.rules.scopes.issubset(exchange.user.scopes if exchange.user else ())

    async def read(self) -> None:
        """Have the document read whether or not there is a lock, and wait for the first attempt."""
        self._is_needed = True
        self.wake()
        while self._reading and self._api is None and self._failure is None:
            await self._tried.wait()

    def held_back(self) -> list[HeldBack]:
        """Return what the lock holds back of the latest document."""
        return self._api.held_back() if self._api else []

    def login_flows(self, prefix: str) -> list[Any]:
        """Return the OAuth endpoints that the latest document names, if the API has this prefix."""
        return self._api.login_flows(prefix) if self._api else []

    def could_name(self, kind: str, name: str | None) -> bool:
        """Tell whether one of its tools could have this name."""
        return kind == "tools" and (name is None or self.rules.could_show(name))

    def shown_name(self, own_name: str) -> str:
        """Return a tool's name with the prefix."""
        return self.rules.shown(own_name)

    def start(self) -> None:
        """Try the document at once, so that a mistake is logged at the start and not at the first request."""
        self.wake()

    def wake(self) -> None:
        """Start to read the document, unless that is done or under way, or the lock does for now."""
        if not self._is_current and self._reading is None and (self._is_needed or self._locked is None):
            self._is_needed = True
            self._tried = asyncio.Event()
            self._reading = spawn(self._keep_trying(), contextvars.Context())

    def read_again(self, wait_for_calls: Callable[[], Awaitable[None]]) -> None:
        """Start to read the document anew. The old connections are closed after `wait_for_calls`."""
        self._wait_for_calls, self._is_current = wait_for_calls, False
        if self._reading:  # Otherwise it is not in use, and is read when it is next needed.
            self._stop_reading()
            self.wake()

    async def _keep_trying(self) -> None:
        failures = 0
        while not await self._try():
            await asyncio.sleep(backoff(failures, 0.5, _LONGEST_PAUSE))
            failures += 1
        if self._wait_for_calls and self._replaced:
            await self._wait_for_calls()
            await self._close_replaced()

    async def _try(self) -> bool:
        try:
            api = await _readers.run(self._read)
        except Exception as error:
            if str(error) != str(self._failure):
                _log.warning("The document of %r cannot be used, and will be tried again: %s", self.upstream, error)
            self._failure = error
            # With an earlier document, calls go on, and only they show whether the API is down.
            (self.health.note_error if self._api else self.health.failed)(error)
        else:
            api.follow(self.rules, self._guards)
            api.use_lock(self._locked)
            if self._api and not self._locked:
                log_new_document(self.rules.name, self._api.tools, api.tools)
            if self._api is None:
                self.health.answered()
            self._replaced += [self._api] if self._api else []
            self._api, self._failure, self._is_current, self.per_caller = api, None, True, False
            self.tables["tools"].replace(api.table("tools").entries.values())
            self.changed("tools")
        self._tried.set()
        return self._is_current

    def pending(self, kind: str, name: str | None) -> bool:
        """Tell whether the first attempt is not over, and may yet bring this name."""
        return not (self._api or self._failure or self._locked) and self.could_name(kind, name)

    async def wait(self, kind: str, name: str | None) -> None:
        """Wait until that is no longer `pending`."""
        while self._reading and self.pending(kind, name):
            await self._tried.wait()

    async def table_for(self, kind: str, exchange: Exchange, name: str | None = None) -> Table:
        """Leave it out of a listing while it is down. A caller who has asked for this API alone gets the error."""
        if self._locked and name in self.table(kind).entries:
            await self.read()
        if kind == "tools" and not self.available:
            if exchange.source is not None:
                raise self._unavailable(exchange)
            self.leave_out(exchange, "its document has not been read")
        return self.table(kind)

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Tell why a name is unknown, if it may be this API's and the caller has the scopes for that."""
        if self._api:
            return await self._api.unlisted(kind, name, exchange)
        is_meant = self.rules.prefix or exchange.source is not None
        if self.available or not (is_meant and self._admits(exchange) and self.could_name(kind, name)):
            return None
        return _Unavailable(self.upstream, self._unavailable(exchange))

    def _unavailable(self, exchange: Exchange) -> ToolError:
        # The cause names the document's address, which is only for the program and for whoever has started it.
        cause = "Try again later." if exchange.user or exchange.request else self._failure
        return CallError(f"The API {self.upstream!r} is unavailable. {cause}", Reason.UPSTREAM_DOWN)

    def _stop_reading(self) -> None:
        if reading := self._reading:
            self._reading = None
            call_on(reading.get_loop(), reading.cancel)
            call_on(reading.get_loop(), self._tried.set)

    def leave(self, loop: Loop) -> None:
        """Stop reading on that loop."""
        self._stop_reading()

    async def _close_replaced(self) -> None:
        while self._replaced:
            await self._replaced.pop().close()

    async def close(self) -> None:
        """Stop reading, and close the connections to the API."""
        self._stop_reading()
        await self._close_replaced()
        if self._api:
            await self._api.close()


class _Unavailable(Entry):
    """Stands for any tool of an API whose tools are not known."""

    listing, takes_context = types.TOOLS, False
    name = "a tool of an unavailable API"  # Metrics go by name, so it is not the one that the caller has given.

    def __init__(self, upstream: str | None, error: ToolError) -> None:
        self.upstream, self._error = upstream, error
        self.description = types.Tool(name=self.name, input_schema={"type": "object"})

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        """Raise the reason."""
        raise self._error
