"""Holding a call back until its caller, or a second person, has approved it."""

import asyncio
import contextlib
import contextvars
import hashlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw, structs

from .... import concurrency
from ...protocol import messages
from ...protocol.errors import MISSING_CAPABILITY, RpcError, ToolError
from ..calls.backchannel import Backchannel
from ..catalog.catalog import Catalog
from ..catalog.entry import Entry
from ..context import Contexts
from ..core.errors import RepeatAfterApproval
from ..core.exchange import Exchange, Result, replace
from ..core.identity import Request, User
from ..core.lifecycle import Loop, Service
from ..core.methods import Handler
from ..core.observer import Observer, display_name
from ..core.rights import Rights
from ..state.cluster import token
from .showing import as_lines, read_arguments, visible, without_fixed_secrets
from .store import ApprovalRequest, ApprovalStore, Decision, has_expired

_log = logging.getLogger("aifei.mcp")
_POLL = 1  # Seconds between a waiting call's reports, and its looks for a decision that another worker has taken.
_STEP = 1e-6  # Progress has to rise, and the tool's own reports are still to come.


@dataclass(frozen=True)
class ApprovingServer:
    """The parts of a server that approvals use.

    `account_url` gives the address of /account for a request, or None if the server has no users. It is told whether
    the address is for somebody other than that request's sender. `on_approval` gives that option as it is now.
    """

    name: str
    contexts: Contexts
    observer: Observer
    rights: Rights
    catalog: Catalog
    account_url: Callable[[Request | None, bool], str | None]
    on_approval: Callable[[], Callable[[ApprovalRequest], Any] | None]


@dataclass(frozen=True)
class _Call:
    """What is to be approved. `digest` covers the values that `arguments_json` leaves blank too."""

    tool: str
    scopes: frozenset[str]
    arguments_json: str
    digest: str


class Approvals(Service):
    """The approvals of one server, and of the servers that are mounted in it, since people reach only its pages."""

    def __init__(self, server: ApprovingServer, store: ApprovalStore) -> None:
        self._server, self.store = server, store
        self._sleeping: dict[asyncio.Future[None], str] = {}  # With the id of the request that each waits for.
        self._is_stopping = False

    def guard(self, entry: Entry, scopes: frozenset[str], rest: Handler) -> Handler:
        """Wrap an entry's run in the wait for somebody who has these scopes, or with no scopes for the caller."""
        server = self._server

        async def run(exchange: Exchange) -> Result:
            if exchange.method == "completion/complete":
                return await rest(exchange)
            exchange = _with_each_key_once(exchange)
            call = self._describe(entry, scopes, exchange)
            if exchange.state.call:  # Each round of a replay would need another approval, or could use one again.
                exchange.state.call.replay = False
            outermost: Approvals = exchange.inherited.approvals() if exchange.inherited.approvals else self
            with server.contexts.open(exchange)[0] as back:
                try:
                    decision = await outermost._obtain(call, back, server.on_approval())
                except ToolError:
                    exchange.record.reason = "not_approved"
                    raise
            exchange.record.note(**{"approved_by" if decision.approved else "refused_by": decision.by})
            if not decision.approved:
                exchange.record.reason = "not_approved"
                who = "The approver" if scopes and decision.by != exchange.state.owner else "The user"
                raise ToolError(f"{who} refused this call of {call.tool}, so it did not run (approve).")
            exchange = await server.rights.require(exchange)
            await self._judge_again(entry, call, exchange)
            return await rest(exchange)

        return run

    async def _judge_again(self, entry: Entry, call: _Call, exchange: Exchange) -> None:
        """Raise `ToolError` if the user's claims or a reload have changed what may run."""
        catalog, kind = self._server.catalog.part_for(exchange.source), entry.listing.capability
        found = await catalog.find(kind, entry.name, exchange)
        if not (offered := [found[0]] if found else await catalog.unlisted(kind, entry.name, exchange)):
            raise ToolError(f"{call.tool} is no longer served. It did not run.")
        if (present := offered[0]).error:  # A new lock may hold it back.
            raise present.error
        if any(self._describe(it, call.scopes, exchange) != call for it in (entry, present)):
            exchange.record.reason = "not_approved"
            raise ToolError(f"The arguments of {call.tool} have changed since they were approved. It did not run.")

    def _describe(self, entry: Entry, scopes: frozenset[str], exchange: Exchange) -> _Call:
        params = exchange.params
        arguments = {"uri": params.uri} if hasattr(params, "uri") else read_arguments(entry.final_arguments(exchange))
        shown = without_fixed_secrets(arguments, entry.fixed_names | exchange.inherited.fixed_names)
        target = self._server.name, entry.source.key, entry.kind, entry.name
        whole = msgspec.json.encode((exchange.state.owner, target, sorted(scopes), arguments), order="sorted")
        return _Call(
            visible(entry.name), scopes, msgspec.json.encode(shown).decode(), hashlib.sha256(whole).hexdigest()
        )

    async def _obtain(self, call: _Call, back: Backchannel, notify: Callable[..., Any] | None) -> Decision:
        """Return the decision on a call. Raises `ToolError` if there is none."""
        if not call.scopes and (decision := await self._ask_caller(call, back)):
            return decision
        exchange, server = back.exchange, self._server
        user, url = exchange.state.user, server.account_url(exchange.request, bool(call.scopes))
        if user is None or url is None:
            needs = "a second person's approval" if call.scopes else "approval, this client cannot be asked"
            raise ToolError(f"{call.tool} did not run: it needs {needs}, and nobody is logged in (approve).")
        while True:
            request, is_new = await self.store.open(
                call.digest, user.id, display_name(user) or user.id, call.tool, call.arguments_json, call.scopes, url
            )
            if is_new and call.scopes:
                self._announce(request, user, server.on_approval() or notify)
            decision = await self.store.decision(request.id)
            if decision is None and not call.scopes:
                raise RepeatAfterApproval(
                    f"{call.tool} did not run: it needs the user's approval (approve). Ask the user to approve it at "
                    f"{request.url} and then repeat the call with the same arguments."
                )
            decision = decision or await self._wait(request, back)
            await _require_live_token(call, exchange)
            # If an equal call has used the approval, this one needs its own.
            if await self.store.use(request.id) or not decision.approved:
                return decision

    async def _ask_caller(self, call: _Call, back: Backchannel) -> Decision | None:
        """Put the question to the caller's client. Return None if that cannot show it."""
        message = f"Allow this call of {call.tool}?\n{as_lines(call.arguments_json)}"
        question = {"message": message, "requestedSchema": {"type": "object", "properties": {}}}
        try:  # The key is random, so that no request can bring an answer before it was asked.
            answer = await back.ask("elicitation/create", question, f"approval-{token()}")
        except RpcError as error:
            if error.code == MISSING_CAPABILITY:
                return None
            raise
        except ToolError as error:
            raise ToolError(f"{call.tool} did not run, because it was not approved (approve). {error}") from None
        state, approved = back.exchange.state, answer.get("action") == "accept"
        outcome = "ok" if approved else "refused"
        self._server.observer.audit("approval", state.user, call.tool, outcome, caller=state.owner, call=state.call_id)
        return Decision(approved, state.owner)

    def _announce(self, request: ApprovalRequest, user: User, notify: Callable[..., Any] | None) -> None:
        async def tell(function: Callable[..., Any]) -> None:
            try:
                await concurrency.call(function, request)
            except Exception:
                _log.exception("on_approval failed for the request %s, which still waits", request.id)

        _log.info("%r waits for the approval %s of %r", user.id, request.id, request.tool)
        if notify:
            concurrency.spawn(tell(notify), contextvars.Context())

    async def _wait(self, request: ApprovalRequest, back: Backchannel) -> Decision:
        """Wait for a second person. The request outlasts this call, so that a repeated one can go on waiting."""
        exchange = back.exchange
        wanted = f"someone else who has the scope {' and '.join(request.scopes)}"
        if exchange.state.call:
            await exchange.state.call.become_task()
        try:
            with exchange.waiting_for_answer():  # A script or a gateway around this call has limits too.
                for count in itertools.count(1):
                    await back.progress(count * _STEP, None, f"Waiting for {wanted} to approve at {request.url}")
                    await self._sleep(request.id)
                    if has_expired(request) or self._is_stopping:
                        break
                    with contextlib.suppress(RpcError):  # The store may be back before the request expires.
                        if decision := await self.store.decision(request.id):
                            return decision
        finally:
            if not ((task := asyncio.current_task()) and task.cancelling()):
                await back.take_permits_back()
        why = "the server is stopping. Repeat the call" if self._is_stopping else "nobody approved it in time"
        raise ToolError(f"{request.tool} needs the approval of {wanted} (approve). It did not run: {why}.")

    async def _sleep(self, id: str) -> None:
        woken = asyncio.get_running_loop().create_future()
        self._sleeping[woken] = id
        try:
            await asyncio.wait([woken], timeout=_POLL)
        finally:
            del self._sleeping[woken]

    async def decide(self, request: ApprovalRequest, by: User, *, approved: bool) -> bool:
        """Record the decision of somebody who may take it, and tell whether it was the first."""
        if not await self.store.decide(request.id, Decision(approved, by.id)):
            return False
        outcome = "ok" if approved else "refused"
        self._server.observer.audit("approval", by, request.tool, outcome, caller=request.user, approval=request.id)
        for woken, id in self._sleeping.items():
            if id == request.id:
                concurrency.settle(woken)
        return True

    async def end_requests_of(self, user: str) -> None:
        """End the requests of a user whose access has ended, also those that are approved and not yet used."""
        with contextlib.suppress(RpcError):  # Without its store nothing can be approved either.
            for id in await self.store.open_ids(user):
                await self.store.decide(id, Decision(False, None))
                await self.store.use(id)

    def drain(self) -> None:
        """End the calls that wait, since no decision could reach this worker in time."""
        self._is_stopping = True
        for woken in self._sleeping:
            concurrency.settle(woken)

    def reopen(self) -> None:
        """Let calls wait again."""
        self._is_stopping = False

    def leave(self, loop: Loop) -> None:
        """Forget the lock of that loop."""
        self.store.forget_loop()


async def _require_live_token(call: _Call, exchange: Exchange) -> None:
    """Raise if a call could not run any more, so that it leaves its approval to a repeated one."""
    await exchange.state.confirm_rights()
    if exchange.live.state.muted:
        raise ToolError(f"{call.tool} did not run: its token expired while it waited (approve). Repeat the call.")


def _with_each_key_once(exchange: Exchange) -> Exchange:
    """Encode the arguments anew. Of a key that comes twice, an upstream might take the value that nobody was shown."""
    if not hasattr(exchange.params, "arguments"):
        return exchange
    try:
        arguments = Raw(msgspec.json.encode(read_arguments(exchange.params.arguments)))
    except messages.UNREADABLE as error:
        raise ToolError(f"Invalid arguments for {exchange.params.name}: {error}") from None
    return replace(exchange, params=structs.replace(exchange.params, arguments=arguments))
