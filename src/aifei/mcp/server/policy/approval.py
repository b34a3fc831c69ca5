"""The policy that lets a call run only after a person has said yes. The work is done in `approvals/`."""

from collections.abc import Callable

from ...protocol import types
from ...protocol.errors import ToolError
from ..catalog.entry import Entry, Policy
from ..core.exchange import Exchange, Result
from ..core.methods import Handler

Guard = Callable[[Entry, frozenset[str], Handler], Handler]
"""Wraps an entry's run in the wait for somebody who has these scopes, or with no scopes for the caller."""


def approver_scopes(entry: Entry, overall: bool | str | None) -> frozenset[str] | None:
    """Return the scopes that an entry's approver needs. They are empty for the caller, and None if nobody is asked.

    The entry's `approve`, its source's and the server's all hold, but False sets the wider ones aside. Those are only
    for tools that do the work themselves: the calls inside a script or an agent are approved one by one.
    """
    levels = [entry.settings.get("approve")]
    if entry.listing is types.TOOLS and not (entry.built_in or entry.delegates):
        levels += entry.source.settings.get("approve"), overall
    scopes: frozenset[str] | None = None
    for level in levels:
        if level is False:
            break
        if level is not None:
            scopes = (scopes or frozenset()).union(level.split() if isinstance(level, str) else ())
    return scopes


class Approval:
    """The policy that asks, together with the policies inside it, which a call meets once its wait is over.

    It outlasts a reload, which sets `overall` and `inner`. `served_now` gives an entry under the present rules.
    """

    def __init__(self, guard: Guard, served_now: Callable[[Entry, Exchange], Entry | None]) -> None:
        self._guard, self._served_now = guard, served_now
        self.overall: bool | str | None = None
        self.inner: list[Policy] = []  # The outermost comes first.

    def __call__(self, entry: Entry, run: Handler) -> Handler:
        """Wrap the run of an entry. An approved call gets the policies of that moment, not those before its wait."""
        if (scopes := approver_scopes(entry, self.overall)) is None:
            return self._limited(entry, run)

        async def run_approved(exchange: Exchange) -> Result:
            present = self._served_now(entry, exchange) or entry
            if not scopes.issuperset(approver_scopes(present, self.overall) or ()):
                exchange.record.reason = "not_approved"
                raise ToolError("This call now needs another approver (approve). It did not run. Repeat the call.")
            return await self._limited(present, run)(exchange)

        return self._guard(entry, scopes, run_approved)

    def _limited(self, entry: Entry, handler: Handler) -> Handler:
        for policy in reversed(self.inner):
            handler = policy(entry, handler)
        return handler
