"""The end of the pipeline: checking that a caller may use an entry, and running it inside the policies."""

import functools
from collections.abc import Awaitable, Sequence
from typing import Any

from ...protocol.errors import RpcError
from ..calls.entrance import Entrance
from ..context import Contexts
from ..core.admission import check_mirrored_arguments
from ..core.errors import MissingScopes, explain, failure_result
from ..core.exchange import Exchange, Mode, Result, replace
from ..core.methods import Handler
from ..core.rights import Rights
from ..limits import unavailable
from .catalog import Catalog
from .entry import Entry, NotStarted, Policy
from .standing import standing_with

ExceptionTypes = tuple[type[BaseException], ...]


def check_scopes(entry: Entry, exchange: Exchange) -> None:
    """Raise `MissingScopes` unless the caller has all scopes of an entry."""
    if entry.scopes and not (exchange.user and entry.scopes.issubset(exchange.user.scopes)):
        raise MissingScopes(entry.scopes)


def exception_types(show_errors: Any) -> ExceptionTypes | None:
    """Return the classes that the option `show_errors` names, or None if it is not set. Raises TypeError."""
    if show_errors is None:
        return None
    if isinstance(show_errors, bool):
        return (Exception,) if show_errors else ()
    kinds = (show_errors,) if isinstance(show_errors, type) else tuple(show_errors)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError("show_errors is True, or a list of exception classes.")
    return kinds


class Invoker:
    """Runs entries. Entries of every source pass the same checks and the same policies, the outermost first."""

    def __init__(
        self,
        catalog: Catalog,
        rights: Rights,
        policies: Sequence[Policy],
        entrance: Entrance,
        contexts: Contexts,
        show_errors: ExceptionTypes | None,
    ) -> None:
        self._catalog, self._rights = catalog, rights
        self.policies, self._entrance, self._contexts, self._shown = policies, entrance, contexts, show_errors

    def invoke(self, entry: Entry, exchange: Exchange) -> Awaitable[Result]:
        """Run an entry for a request. A tool's failure is an error result; all others raise `RpcError`."""
        exchange.record.entry = entry
        if entry.scopes or entry.task or (exchange.mirrored and entry.mirrors):
            self._check(entry, exchange)
        if exchange.state.call and exchange.state.mode is Mode.DETACHED and not exchange.nested:
            self._entrance.prepare(exchange, entry, entry.source.key, functools.partial(self._check, entry))
        if (handler := entry.handler) is None or entry.policies is not self.policies:
            handler = entry.handler = self._wrap(entry)
            entry.policies = self.policies
        return handler(exchange)

    def use(self, policies: Sequence[Policy], show_errors: ExceptionTypes | None) -> None:
        """Run the calls that begin from now on inside other policies."""
        self.policies, self._shown = policies, show_errors

    def _check(self, entry: Entry, exchange: Exchange) -> None:
        """Refuse a request that may not use this entry. Each round of a call's questions passes this."""
        check_scopes(entry, exchange)
        if exchange.method == "tools/call":
            if exchange.mirrored and entry.mirrors:
                check_mirrored_arguments(exchange, entry.mirrors)
            if entry.task == "required":
                self._entrance.require_tasks(exchange)

    def limited(self, entry: Entry, handler: Handler) -> Handler:
        """Put a handler inside the policies of the entry that it works on. They raise `ToolError`."""
        for policy in reversed(self.policies):
            handler = policy(entry, handler)
        return handler

    def shown_errors(self, exchange: Exchange) -> ExceptionTypes:
        """Return the exceptions whose texts reach this request's caller."""
        return exchange.inherited.show_errors if self._shown is None else self._shown

    def _wrap(self, entry: Entry) -> Handler:
        handler = self.limited(entry, functools.partial(self._run, entry))
        judge = functools.partial(standing_with, self._catalog, entry)
        return self._rights.guarding(judge, handler)

    async def _run(self, entry: Entry, exchange: Exchange) -> Result:
        state, record = exchange.state, exchange.record
        if state.call and not exchange.nested:
            await state.call.begin()
        if exchange.threads and exchange.threads.limit == 1 and entry.may_use_threads:
            exchange = replace(exchange, keeps_permits=True)
        ran_before, record.ran = record.ran, True
        try:
            if not entry.takes_context:
                return await entry.run(exchange, None)
            back, ctx = self._contexts.open(exchange)
            with back:
                return await entry.run(exchange, ctx)
        except NotStarted as reason:
            record.ran = ran_before or bool(state.call and state.call.as_task)
            raise unavailable(str(reason)) from None
        except BaseException as raised:
            error = explain(raised, record, f"{exchange.method} {entry.name}", self.shown_errors(exchange))
            if isinstance(error, RpcError):
                raise error from None
            return failure_result(error, exchange)
