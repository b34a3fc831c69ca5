"""Judging a user's right again, for all that outlasts the moment at which its request was admitted.

Whatever acts later for a user calls `Rights.require` first. Whatever only waits, such as a stream or a child process,
is among the `holders`, and is judged by each `review`.
"""

import asyncio
import contextlib
import contextvars
import enum
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from ....concurrency import call_on, running_loop, spawn
from ...protocol.errors import FORBIDDEN, UNAVAILABLE, RpcError, ToolError
from ..limits import unavailable
from .errors import failure_result
from .exchange import Exchange, Result, replace
from .identity import Request, User
from .lifecycle import Loop, Service
from .methods import Handler

Check = Callable[[], Awaitable[None]]
"""Judges one thing that a user holds, and ends it if their right has ended."""

UserNow = Callable[[User | None, Request | None], Awaitable[User | None]]
"""`Rights.user_now`, or what stands in for it behind a mounted server."""

_log = logging.getLogger("aifei.mcp")
_AT_ONCE = 16  # A check may ask an issuer, which should not get thousands at once.
_PATIENCE = 10  # Seconds for which `authorize` is waited for.


class Standing(enum.Enum):
    """How a user stands with an entry now."""

    ALLOWED = enum.auto()
    GONE = enum.auto()  # It is no longer served. A call of it may finish, but gets no answer and calls nothing else.
    REFUSED = enum.auto()


Judge = Callable[[Exchange, User | None], Standing]
"""Tells how a user stands with one entry now."""


class Withdrawn(RpcError):
    """A right has ended. With `expired`, a token has only reached its `exp`, and its user may bring another."""

    def __init__(self, *, expired: bool = False) -> None:
        super().__init__(FORBIDDEN, "Access was withdrawn before this call was done.")
        self.expired = expired


class _Use(Struct, eq=False):
    """One running call of one entry."""

    rights: "Rights"
    exchange: Exchange
    judge: Judge
    task: asyncio.Task[Any] | None
    ended: bool = False

    async def _standing(self) -> Standing:
        """Judge the call, and end it if it is refused. Raises `RpcError` if that cannot be told now."""
        exchange, state = self.exchange, self.exchange.live.state
        try:
            user = await self.rights.user_of(exchange)
            if not exchange.nested:  # A mounted server may not know the token.
                state.muted = False
        except Withdrawn as refusal:
            if not refusal.expired:
                return self._end()
            user, state.muted = exchange.user, True  # To cut a call off because time has passed would lose its outcome.
        standing = self.judge(exchange, user)
        return self._end() if standing is Standing.REFUSED else standing

    def _end(self) -> Standing:
        if self.task and not self.ended:
            self.ended = True
            self.task.cancel()
        return Standing.REFUSED

    async def check(self) -> None:
        await self._standing()

    async def confirm(self) -> None:
        if await self._standing() is not Standing.ALLOWED:
            raise Withdrawn


class Rights(Service):
    """Asks again who a request's user is, and ends what they may no longer have.

    `identify` asks the server's `authorize` about a request, if `is_guarded` says that there is one. `is_mounted` tells
    whether a gateway may have named the user. While anything is held, it is reviewed each `interval` seconds. Each of
    `holders` gives a `Check` for each thing of its kind.
    """

    def __init__(
        self,
        identify: Callable[[Request], Awaitable[User | None]],
        is_guarded: Callable[[], bool],
        is_mounted: Callable[[], bool],
        interval: float,
    ) -> None:
        self.holders: list[Callable[[], Iterable[Check]]] = [lambda: [use.check for use in self._uses]]
        self._identify, self._is_guarded, self._is_mounted, self._interval = identify, is_guarded, is_mounted, interval
        self._uses: dict[_Use, None] = {}
        # For each user who holds something, their latest request. It stands in for a token that has expired.
        self._latest: dict[str, Request] = {}
        self._judged: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._loop: Loop | None = None  # That of the timer. Asking for the running loop takes a system call.
        self._reviewing: asyncio.Task[None] | None = None
        self._is_due = False

    def admitted(self, request: Request, user: User | None) -> None:
        """Take note that `authorize` has admitted a new request."""
        if user and user.id in self._latest:
            self._latest[user.id] = request
        if self._timer is None:
            self._review_later()

    async def bearer_of(self, request: Request) -> User | None:
        """Return the user whom `authorize` names now for an earlier request.

        Raises `Withdrawn` if it refuses the request, and another `RpcError` if it cannot tell now.
        """
        if not self._is_guarded():
            return None
        try:
            async with asyncio.timeout(_PATIENCE):
                return await self._identify(request)
        except TimeoutError:
            raise unavailable("The token cannot be checked now. Try again shortly.") from None
        except RpcError as error:
            if error.code == UNAVAILABLE:
                raise
            raise Withdrawn from None

    async def user_now(self, user: User | None, request: Request | None) -> User | None:
        """Return the sender of an earlier request with their present scopes and claims. Raises as `bearer_of` does."""
        if request is None or not self._is_guarded():
            return user
        if user:
            self._judged.add(user.id)
            self._latest.setdefault(user.id, request)
        try:
            found = await self.bearer_of(request)
        except Withdrawn:
            if not (user and _has_expired(user)):
                raise
            try:
                found = await self.bearer_of(self._latest.get(user.id, request))
            except Withdrawn:
                raise Withdrawn(expired=True) from None
        if found is None and self._is_mounted():
            return user
        if user and not (found and found.id == user.id):
            raise Withdrawn
        return found

    async def confirm_reply(self, user: User | None, request: Request | None) -> None:
        """Raise `Withdrawn` if the sender of a request has lost their token or any scope while its reply has waited.

        Any scope counts, since a reply may hold the results of nested calls, whose entries are no longer known.
        """
        try:
            found = await self.user_now(user, request)
        except RpcError as error:
            if isinstance(error, Withdrawn) and not error.expired:
                raise
            return
        if user and found and not set(user.scopes).issubset(found.scopes):
            raise Withdrawn

    def user_of(self, exchange: Exchange) -> Awaitable[User | None]:
        """Do as `user_now` does for a call. After a question, the request that has brought the answer counts."""
        live = exchange.live
        return self.user_now(exchange.user if exchange.nested else live.user, live.request)

    async def require(self, exchange: Exchange) -> Exchange:
        """Judge a running call again, and return its exchange with the user as they are now.

        Raises `Withdrawn` unless its user is still admitted, and may still use each entry that the call is running.
        Raises another `RpcError` if that cannot be told now.
        """
        await exchange.state.confirm_rights()
        return replace(exchange, user=await self.user_of(exchange))

    def guarding(self, judge: Judge, rest: Handler) -> Handler:
        """Wrap the run of an entry, so that it ends with `Withdrawn` when its user's right does.

        This stands outside all policies, so it also lets them fail a call with `ToolError`, just as its handler would.
        """

        async def run(exchange: Exchange) -> Result:
            if self._timer is None:
                self._review_later()
            use, uses = _Use(self, exchange, judge, asyncio.current_task(self._loop)), exchange.state.uses
            self._uses[use] = uses[use] = None
            try:
                return await rest(exchange)
            except ToolError as error:
                return failure_result(error, exchange)
            finally:
                task, use.task = use.task, None
                del self._uses[use], uses[use]
                if use.ended and task:
                    with contextlib.suppress(asyncio.CancelledError):  # The handler may have ended before it came.
                        await asyncio.sleep(0)
                    exchange.record.outcome = "cancelled"
                    if task.uncancel():  # Somebody else has cancelled it too.
                        raise asyncio.CancelledError
                    raise Withdrawn from None

        return run

    async def review(self) -> None:
        """Judge all that users hold on this worker, and end what they have no right to any more."""

        async def work(checks: Iterator[Check]) -> None:
            for check in checks:
                try:
                    await check()
                except RpcError:
                    pass  # An issuer that is down has taken no right away. The next review asks again.
                except Exception:
                    _log.exception("Judging a right again failed")
                await asyncio.sleep(0)

        if checks := [check for holder in self.holders for check in holder()]:
            shared = iter(checks)
            await asyncio.gather(*(work(shared) for _ in checks[:_AT_ONCE]))
            if self._timer is None:
                self._review_later()

    def review_soon(self) -> None:
        """Start a review, because a rule has changed. A burst of changes causes one."""

        async def review() -> None:
            self._is_due = False
            await self.review()

        if self._timer and not self._is_due and running_loop():  # With no timer, nothing is held.
            self._is_due = True
            spawn(review(), contextvars.Context())

    def use_interval(self, interval: float) -> None:
        """Review at another interval, counted from now."""
        self._interval = interval
        if self._timer:
            self._timer.cancel()
            self._review_later()

    def _review_later(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(self._interval, self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        self._timer = None
        if not any(True for holder in self.holders for _ in holder()):
            self._latest, self._judged = {}, set()
            return
        self._review_later()
        if self._reviewing is None or self._reviewing.done():
            self._latest = {id: request for id, request in self._latest.items() if id in self._judged}
            self._judged = set()
            self._reviewing = spawn(self.review())

    def leave(self, loop: Loop) -> None:
        """Stop reviewing on that loop."""
        for pending in (self._timer, self._reviewing):
            if pending:
                call_on(loop, pending.cancel)
        self._timer, self._reviewing, self._is_due = None, None, False

    async def close(self) -> None:
        """Stop reviewing."""
        self.leave(asyncio.get_running_loop())


def _has_expired(user: User) -> bool:
    expires = user.claims.get("exp")
    return isinstance(expires, int | float) and expires <= time.time()
