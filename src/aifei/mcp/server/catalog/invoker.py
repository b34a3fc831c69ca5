"""The end of the pipeline: checking that a caller may use an entry, and running it inside the policies."""

import functools
from collections.abc import Awaitable
from typing import Any

from ...protocol.errors import RpcError, ToolError
from ..calls.entrance import Entrance
from ..context import Contexts
from ..core.admission import check_mirrored_arguments
from ..core.errors import MissingScopes, explain, failure_result
from ..core.exchange import Exchange, Mode, Result
from ..core.methods import Handler
from ..core.pipeline import Pipeline
from ..limits import unavailable
from .entry import Entry, NotStarted


def check_scopes(entry: Entry, exchange: Exchange) -> None:
    """Raise `MissingScopes` unless the caller has all scopes of an entry."""
    if entry.scopes and not (exchange.user and entry.scopes.issubset(exchange.user.scopes)):
        raise MissingScopes(entry.scopes)


def _exception_types(show_errors: Any) -> tuple[type[BaseException], ...]:
    if isinstance(show_errors, bool):
        return (Exception,) if show_errors else ()
    kinds = (show_errors,) if isinstance(show_errors, type) else tuple(show_errors)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError("show_errors is True, or a list of exception classes.")
    return kinds


class Invoker:
    """Runs entries. Entries of every source pass the same checks and the same policies."""

    def __init__(self, pipeline: Pipeline, entrance: Entrance, contexts: Contexts, show_errors: Any) -> None:
        self._shown = _exception_types(show_errors)
        self._pipeline, self._entrance, self._contexts = pipeline, entrance, contexts

    def invoke(self, entry: Entry, exchange: Exchange) -> Awaitable[Result]:
        """Run an entry for a request. A tool's failure is an error result; all others raise `RpcError`."""
        exchange.entry = entry
        if entry.scopes or entry.task or (exchange.mirrored and entry.mirrors):
            self._check(entry, exchange)
        policies = self._pipeline.policies
        if entry.wrapped is None or entry.wrapped[0] is not policies:
            entry.wrapped = policies, self._wrap(entry)
        return entry.wrapped[1](exchange)

    def _check(self, entry: Entry, exchange: Exchange) -> None:
        """Refuse a request that may not use this entry. Each round of a call's questions passes this."""
        check_scopes(entry, exchange)
        if exchange.method == "tools/call":
            if exchange.mirrored and entry.mirrors:
                check_mirrored_arguments(exchange, entry.mirrors)
            if entry.task == "required" and self._entrance.tasks:
                self._entrance.tasks.require(exchange)

    def limited(self, entry: Entry, handler: Handler) -> Handler:
        """Put a handler inside the policies of the entry that it works on. They raise `ToolError`."""
        for policy in reversed(self._pipeline.policies):
            handler = policy(entry, handler)
        return handler

    def _wrap(self, entry: Entry) -> Handler:
        handler = self.limited(entry, self._run)
        return handler if handler == self._run else _with_error_results(handler)

    async def _run(self, exchange: Exchange) -> Result:
        entry: Entry = exchange.entry
        if exchange.call and exchange.mode is Mode.DETACHED:
            exchange.call.check_round = functools.partial(self._check, entry)
            await self._entrance.prepare(exchange, entry)
        ran_before, exchange.ran = exchange.ran, True
        try:
            if not entry.takes_context:
                return await entry.run(exchange, None)
            caller, ctx = self._contexts.open(exchange)
            with caller:
                return await entry.run(exchange, ctx)
        except NotStarted as reason:
            exchange.ran = ran_before or bool(exchange.call and exchange.call.as_task)
            raise unavailable(str(reason)) from None
        except BaseException as raised:
            error = explain(raised, exchange, f"{exchange.method} {entry.name}", self._shown)
            if isinstance(error, RpcError):
                raise error from None
            return failure_result(error, exchange)


def _with_error_results(handler: Handler) -> Handler:
    """Let a policy fail a call just as its handler would."""

    async def run(exchange: Exchange) -> Result:
        try:
            return await handler(exchange)
        except ToolError as error:
            return failure_result(error, exchange)

    return run
