"""Lets a call be held back between any two of its steps, which are the stretches of code between two awaits.

Cancelling would come too late. When a worker wakes from a long pause, the steps whose waits have ended meanwhile are
due at once, ahead of any code that could notice the pause.
"""

import asyncio
import contextvars
import functools
import types
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

from ..core.exchange import Exchange, Result
from ..core.methods import Handler
from .call import Call

T = TypeVar("T")

_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar("aifei_gated_call", default=None)


async def gated(handler: Handler, exchange: Exchange) -> Result:
    """Run a handler for an exchange's call, and wait before each step for whatever the call's `hold` gives."""

    async def work() -> Result:
        return await handler(exchange)

    _call.set(exchange.call)
    return await _step_by_step(work(), exchange.call)


def gate_new_tasks() -> None:
    """Also hold back the asyncio tasks that a gated handler starts on this loop, as `gather` and `wait_for` do."""
    loop = asyncio.get_running_loop()
    factory = loop.get_task_factory()
    if getattr(factory, "func", None) is not _make_task:
        loop.set_task_factory(functools.partial(_make_task, factory))


def _make_task(factory: Any, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    context = options.get("context")
    call = _call.get() if context is None else context.get(_call)
    work = _run(coroutine, call) if call and call.hold else coroutine
    task: asyncio.Task[Any] = factory(loop, work, **options) if factory else asyncio.Task(work, loop=loop, **options)
    if work is not coroutine:
        task.add_done_callback(lambda _: coroutine.close())  # It may be cancelled before it has started.
    return task


async def _run(coroutine: Coroutine[Any, Any, T], call: Call) -> T:
    return await _step_by_step(coroutine, call)


@types.coroutine
def _step_by_step(coroutine: Coroutine[Any, Any, T], call: Call) -> Generator[Any, None, T]:
    error: BaseException | None = None
    cleaning_up = False
    while True:
        # The cancellation of the whole call passes, and so does the clean-up that follows. A timeout of its own waits.
        cleaning_up = cleaning_up or (call.cancelled and isinstance(error, asyncio.CancelledError))
        try:
            if not cleaning_up and call.hold and (turn := call.hold()):
                yield from turn.__await__()
                continue
        except BaseException as thrown:
            error = thrown
            cleaning_up = isinstance(thrown, GeneratorExit)
            continue
        try:
            awaited = coroutine.send(None) if error is None else coroutine.throw(error)
        except StopIteration as end:
            result: T = end.value
            return result
        error = None
        try:
            yield awaited
        except BaseException as thrown:
            error, cleaning_up = thrown, cleaning_up or isinstance(thrown, GeneratorExit)
