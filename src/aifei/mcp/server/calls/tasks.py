"""The Tasks extension: a call that goes on after its request. Its record lets any worker answer for it."""

import asyncio
import contextlib
import contextvars
import datetime
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Raw

from ....concurrency import Account, spawn
from ....functions import to_json
from ...protocol import messages
from ...protocol.errors import FORBIDDEN, INTERNAL_ERROR, INVALID_PARAMS, RpcError, missing_capability
from ...protocol.messages import TASK_PROGRESS_KEY, TASKS_EXTENSION, error_body
from ..core.budgets import SMALL, Budgets, Claim
from ..core.exchange import Exchange, Origin, Record, Result
from ..core.lifecycle import Service
from ..core.methods import Method
from ..core.params import Params
from ..core.session import Emit
from ..core.spool import Spool
from ..limits import Limits
from ..state.cluster import Cluster
from ..state.sessions import Sessions
from .call import Call
from .forwarding import forward
from .large_results import spool_if_needed
from .results import Results

_log = logging.getLogger("aifei.mcp")
_WAIT_FOR_ROOM = 30.0
_UNFINISHED = ("working", "input_required")

LostTool = Callable[[list[Origin], Exchange], Awaitable[str | None]]
"""Gives the name of one of these tools that a caller may no longer use."""


class _TaskParams(Params):
    task_id: str
    input_responses: dict[str, Any] = {}


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _failed(message: str) -> Result:
    return {"status": "failed", "statusMessage": message, "error": RpcError(INTERNAL_ERROR, message).body()}


class _Task:
    """A running task, and its state as a client sees it."""

    def __init__(self, id: str, call: Call, tool: Origin, record: Record, ttl: float, term: int, room: Claim) -> None:
        self.id, self.key, self.call = id, f"task:{id}", call
        self.owner, self.account = call.exchange.owner, call.exchange.account
        self._tool, self._record = tool, record
        self.term = term  # The worker's lease under which the task was last known not to be given up.
        self.room = room  # What its outcome holds of `max_task_results`.
        self.outcome: Result | None = None
        self.size = 0
        self.delivered = False
        self.expires = time.monotonic() + ttl
        self.polled_at = time.monotonic()  # When its owner last asked any worker about it.
        self.stopped: Result = {"status": "cancelled"}  # How it ends if its handler is cancelled.
        self.saving = asyncio.Lock()  # An older view must not overtake a newer one.
        self._last: Result = {}
        self._head: Result = {"taskId": id, "createdAt": _now(), "ttlMs": int(ttl * 1000)}

    @property
    def tools(self) -> list[Origin]:
        """The tools that its result is from."""
        return [self._tool, *self._record.used]

    def view(self) -> Result:
        if (state := self._state()) != self._last:
            self._last, self._head["lastUpdatedAt"] = state, _now()
        return self._head | state

    def end_with(self, outcome: Result) -> None:
        self.outcome, self.size = outcome, len(outcome.get("result") or outcome.get("error") or b"") + 1024

    def _outcome(self) -> Result:
        handler = self.call.task
        if handler.cancelled():
            return self.stopped
        try:
            return {"status": "completed", "result": Raw(to_json({"resultType": "complete", **handler.result()}))}
        except RpcError as error:
            body = error_body(error)
            return _failed(msgspec.json.decode(body)["message"]) | {"error": body}
        except Exception:
            return _failed("The task's result has no JSON form.")

    def _state(self) -> Result:
        call = self.call
        view: Result = {"status": "working"}
        if call.task.done() and self.outcome is None:
            self.end_with(self._outcome())
        if self.outcome is not None:
            if self.size > SMALL and not self.room.fits(self.size):
                return view
            self.room.resize(self.size, force=True)
            return self.outcome
        if call.progress:
            view["_meta"] = {TASK_PROGRESS_KEY: call.progress}
            view |= {"statusMessage": call.progress["message"]} if "message" in call.progress else {}
        return view | {"status": "input_required", "inputRequests": call.input_requests} if call.questions else view


class Tasks(Service):
    """The tasks that run on this worker, and the methods by which a client follows one."""

    def __init__(
        self, cluster: Cluster, sessions: Sessions, limits: Limits, budgets: Budgets, lost_tool: LostTool
    ) -> None:
        self._lost_tool = lost_tool
        self._cluster, self._sessions, self._limits, self._budgets = cluster, sessions, limits, budgets
        self._running: dict[str, _Task] = {}
        self._waiting_for_room: set[_Task] = set()
        self._results = Results(cluster, budgets.task_results)
        self._spool = Spool(budgets.disk, self._has_room)
        cluster.topics["delivered"] = self._hear_of_delivery
        cluster.topics["polled"] = self._hear_of_poll
        cluster.on_joining.append(self._save_again)
        cluster.on_new_term.append(self._check_all)

    def methods(self) -> list[Method]:
        """Return this part of the method table."""
        handlers = {"tasks/get": self._get, "tasks/update": self._change, "tasks/cancel": self._change}
        return [Method(name, handler, _TaskParams, handshake=False) for name, handler in handlers.items()]

    def allowed(self, exchange: Exchange) -> bool:
        """Tell whether this client can follow a task."""
        extensions = exchange.capabilities.get("extensions")
        declared = exchange.stateless and isinstance(extensions, dict) and TASKS_EXTENSION in extensions
        return declared and self._sessions.remembers(exchange)

    def require(self, exchange: Exchange) -> None:
        """Raise `RpcError` unless this client can follow a task."""
        if not self._sessions.remembers(exchange):
            raise RpcError(INTERNAL_ERROR, "This server's workers share nothing, so it has no tasks. It needs redis=.")
        if not self.allowed(exchange):
            raise missing_capability(TASKS_EXTENSION, {"extensions": {TASKS_EXTENSION: {}}})

    async def adopt(self, tool: Origin, record: Record, call: Call) -> Result:
        """Make a call a task. It is on record before the client hears of it."""
        cluster, budgets, owner = self._cluster, self._budgets, call.exchange.account
        await cluster.join()
        for _ in range(10):  # A result that has just been fetched can be freed once it is on record.
            roomy = await self._results.make_room(owner, 1)
            if roomy or not any(task.delivered for task in self._running.values()):
                break
            await asyncio.sleep(0.02)
        # Dropping a result that nobody has seen would lose it, so it is the next task that is refused.
        if not roomy or any(task.account == owner for task in self._waiting_for_room):
            raise budgets.task_results.refusal()
        place = budgets.tasks.claim(owner, 1)
        room = budgets.task_results.claim(owner)
        task = _Task(cluster.mint(), call, tool, record, self._limits.task_ttl, cluster.term, room)
        self._running[task.id] = task
        try:
            await self._save(task, view := task.view())
        except BaseException:
            del self._running[task.id]
            place.release()
            raise
        call.outlive_request(budgets.uploads)
        spawn(self._keep(task, place), contextvars.Context())
        return self._paced(view) | {"resultType": "task"}

    def spooled(self, account: Account, result: Result) -> Awaitable[Result] | None:
        """Put a task's large result on disk if it has to wait for room, and return the wait for it."""
        return spool_if_needed(self._spool, account, result)

    def _has_room(self, account: Account) -> bool:
        """Tell whether all finished results of an account have been given room among those that are kept."""
        return not any(
            task.account == account and task.call.task.done() and not task.room.amount
            for task in self._running.values()
        )

    def _check_all(self) -> None:
        """Look at each task's record, since a client may have been told of its failure while the lease was gone."""
        for task in self._running.values():
            task.call.changed.set()

    def _is_undisturbed(self, task: _Task) -> bool:
        return self._cluster.leased(task.term) and not task.call.task.done()

    async def _save(self, task: _Task, view: Result) -> None:
        fields = {"owner": to_json(task.owner), "tools": msgspec.json.encode(task.tools), "view": to_json(view)}
        async with task.saving:
            await self._cluster.backend.write(task.key, fields, max(task.expires - time.monotonic(), 1))

    async def _save_again(self) -> None:
        for task in list(self._running.values()):
            with contextlib.suppress(TypeError, ValueError):  # One task's report must not keep the worker out.
                await self._save(task, task.view())

    async def _keep(self, task: _Task, place: Claim) -> None:
        """Keep the record current until the task has ended and that is on record."""
        call, recorded = task.call, False
        try:
            async with asyncio.timeout(task.expires - time.monotonic()):
                while True:
                    call.changed.clear()
                    self._end_if_abandoned(task)
                    try:
                        if recorded := await self._record(task):
                            return
                    except RpcError:
                        pass  # The backend is out of reach, and the next turn tries again.
                    except Exception:
                        _log.exception("Recording a task failed")
                    await asyncio.sleep(0.02)  # A burst of progress reports is one write.
                    pause = min(5 if self._is_undisturbed(task) else 0.25, self._limits.session_idle / 4)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(pause):
                            await call.changed.wait()
        except TimeoutError:
            with contextlib.suppress(RpcError):
                await self._cluster.backend.delete(task.key)
        finally:
            del self._running[task.id]
            place.release()
            if recorded:
                self._results.add(task.id, task.account, task.room, task.expires, delivered=task.delivered)
            else:
                task.room.release()
            call.cancel()
            if call.task.done():  # This cycle would keep a large result until the garbage collector runs.
                call.exchange.state.call = None

    def _end_if_abandoned(self, task: _Task) -> None:
        """Cancel a task that nobody polls. A client may come back on any connection, so only time says it has gone."""
        idle, call = self._limits.session_idle, task.call
        if time.monotonic() - task.polled_at > idle and not (call.cancelled or call.task.done()):
            task.stopped = _failed(f"The task was ended, since nobody polled it for {idle:g} s (Limits.session_idle).")
            call.cancel()

    async def _record(self, task: _Task) -> bool:
        """Bring a task's record up to date, and return whether it has ended."""
        cluster = self._cluster
        term = cluster.term
        if cluster.shared and await cluster.backend.read_field(task.key, "final"):  # Another worker has failed it.
            return True
        if not cluster.leased(term):
            return False
        task.term = term
        view = task.view()
        if task.outcome and view["status"] in _UNFINISHED:
            await self._wait_for_room(task)
            view = task.view()
        await self._save(task, view)
        return view["status"] not in _UNFINISHED

    async def _wait_for_room(self, task: _Task) -> None:
        """Let a large result wait until clients have fetched those before it."""
        deadline = time.monotonic() + _WAIT_FOR_ROOM
        try:
            while not task.room.amount and not await self._results.make_room(task.account, task.size):
                if time.monotonic() > deadline:
                    problem = "The task has run, but its result could not be kept (Limits.max_task_results)."
                    return task.end_with(_failed(problem))
                self._waiting_for_room.add(task)
                await asyncio.sleep(0.05)
        finally:
            self._waiting_for_room.discard(task)

    async def _read(self, exchange: Exchange) -> tuple[Result, list[Origin]]:
        """Return a task's view, and the tools that are on record for it."""
        id, cluster = exchange.params.task_id, self._cluster
        self.require(exchange)
        task = self._running.get(id)
        if task and task.owner == exchange.owner:
            self._note_poll(id)
            if cluster.leased(task.term):
                return task.view(), task.tools
        worker = cluster.holder(id)
        # This is asked first, because the worker may finish the task and leave.
        alive = task is not None or (worker is not None and await cluster.alive(worker))
        record = await cluster.backend.read(f"task:{id}")
        if record.get("owner") != to_json(exchange.owner):
            raise RpcError(INVALID_PARAMS, "The task is unknown or has expired.")
        tools = msgspec.json.decode(record.get("tools", b"[]"), type=list[Origin])
        members = messages.members(record.get("final") or record["view"])
        view: Result = {name: raw if name == "result" else msgspec.json.decode(raw) for name, raw in members.items()}
        if view["status"] in _UNFINISHED and alive and worker:
            cluster.hint(worker, "polled", id)
        if view["status"] in _UNFINISHED and not alive:
            final = {name: value for name, value in view.items() if name != "inputRequests"}
            final |= _failed("The worker that ran this task has died.") | {"lastUpdatedAt": _now()}
            # It has a field of its own, so that the end stays the same even if that worker only slept.
            fields, ttl = {"final": to_json(final)}, view["ttlMs"] / 1000
            if await cluster.backend.write_unless(f"worker:{worker}", f"task:{id}", fields, ttl):
                return final, tools
        return view, tools

    async def _get(self, exchange: Exchange) -> Result:
        id, (view, tools) = exchange.params.task_id, await self._read(exchange)
        # A task that is still running is ended when its right does. What has ended is judged here.
        if view["status"] in ("completed", "failed") and (tool := await self._lost_tool(tools, exchange)):
            raise RpcError(FORBIDDEN, f"This task is from {tool}, which you may no longer use.")
        if view["status"] not in _UNFINISHED:
            if worker := self._cluster.holder(id):
                self._cluster.hint(worker, "delivered", id)
            else:
                self._note_delivery(id)
        return self._paced(view)

    def _paced(self, view: Result) -> Result:
        """Short tasks are polled soon, long ones once a second, and all before they would count as abandoned."""
        age = time.time() - datetime.datetime.fromisoformat(view["createdAt"]).timestamp()
        return view | {"pollIntervalMs": int(min(max(min(age, self._limits.session_idle) * 250, 10), 1000))}

    def _note_poll(self, id: str) -> None:
        if task := self._running.get(id):
            task.polled_at = time.monotonic()

    async def _hear_of_poll(self, id: str, emit: Emit) -> None:
        self._note_poll(id)

    def _note_delivery(self, id: str) -> None:
        if task := self._running.get(id):
            task.delivered = True
        self._results.note_delivery(id)

    async def _hear_of_delivery(self, id: str, emit: Emit) -> None:
        self._note_delivery(id)

    async def _change(self, exchange: Exchange) -> Result:
        id = exchange.params.task_id
        if (await self._read(exchange))[0]["status"] not in _UNFINISHED:
            return {}
        if worker := self._cluster.holder(id):
            return await forward(
                self._cluster, exchange, worker, RpcError(INTERNAL_ERROR, "The task's worker has gone.")
            )
        if (task := self._running.get(id)) is None:
            return {}
        if exchange.method == "tasks/cancel":
            task.call.cancel()
            task.delivered = True  # Its client wants no result, so none has to be kept for it.
            await asyncio.wait([task.call.task], timeout=0.1)
        else:
            task.call.answer(exchange.params.input_responses)
        if self._cluster.leased(task.term) and id in self._running:
            await self._save(task, task.view())
        return {}

    def disconnect(self, user: str) -> None:
        """Cancel a user's running tasks."""
        for task in self._running.values():
            if task.owner == user:
                task.call.cancel()

    def busy(self) -> bool:
        """Tell whether a task is still running."""
        return bool(self._running)

    def abort(self) -> None:
        """Cancel the running tasks, and record them as failed."""
        for task in self._running.values():
            task.stopped = _failed("The server shut down before the task was done.")
            task.call.cancel()

    async def close(self) -> None:
        """Stop counting the results on record. Those on Redis stay for the other workers."""
        self._results.clear()
