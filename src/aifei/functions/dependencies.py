"""Parameters that are filled by calling another function, and never by the caller."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from typing import Any

from .. import concurrency
from .annotations import Node, resolve
from .hints import parameters_of, signature_of

Overrides = Mapping[Callable[..., Any], Callable[..., Any]]
_Step = tuple[asyncio.Future[Any], Callable[[], Any], contextvars.Context]
_LEND_AFTER = 0.1  # Seconds for which a call's idle thread keeps its place in the pool.
_calls: set[asyncio.Task[Any]] = set()  # The loop holds tasks only weakly.


class Depends:
    """Marks a parameter that gets what `dependency` returns or yields: `db: Annotated[Session, Depends(database)]`.

    A dependency that catches the call's error does not make the call succeed. A thread cannot be interrupted, so after
    a cancellation the clean-up waits until a plain tool has returned. A context variable that an async dependency sets
    is seen by all that follows. One that a plain dependency sets is seen only on the call's thread.

    Args:
        dependency: A plain or async function, a generator of either kind, or a class. By default, the annotated class.
        use_cache: False calls it again for this parameter. Otherwise it runs once for each call.
    """

    def __init__(self, dependency: Callable[..., Any] | None = None, *, use_cache: bool = True) -> None:
        self.dependency, self.use_cache = dependency, use_cache

    def __repr__(self) -> str:
        return f"Depends({self.dependency!r}, use_cache={self.use_cache})"


def _is_from_fastapi(thing: Any) -> bool:
    return type(thing).__module__.startswith("fastapi.")


def stands_for(node: Node, kind: type) -> bool:
    """Tell whether a type is this class, perhaps as optional or with type arguments."""
    return any(alternative.kind is kind for alternative in node.alternatives())


def _notes_on(parameter: inspect.Parameter, node: Node) -> list[Any]:
    """Return all that could mark a parameter: its default, its types and their metadata."""
    return [parameter.default, *(note for each in node.alternatives() for note in (each.hint, *each.notes))]


def marker_of(parameter: inspect.Parameter, node: Node) -> Depends | None:
    """Return a parameter's marker, ours or FastAPI's. Raises TypeError for a marker that cannot be honoured."""
    for note in _notes_on(parameter, node):
        name = type(note).__name__
        if isinstance(note, Depends) or (_is_from_fastapi(note) and hasattr(note, "dependency")):
            if not callable(dependency := note.dependency or node.hint) or dependency is Any:
                raise TypeError(f"the Depends of `{parameter.name}` needs a function")
            return Depends(dependency, use_cache=note.use_cache)
        if _is_from_fastapi(note) and name in ("Header", "Cookie"):
            raise TypeError(f"`{parameter.name}` needs an HTTP request; read `ctx.headers` instead")
        if name.lstrip("_") == "Depends":
            raise TypeError(f"`{parameter.name}` has the Depends of {type(note).__module__}; use that of aifei")
    return None


class _Dependency:
    """What one dependency needs, and how it is called."""

    def __init__(self, function: Callable[..., Any], inject: type | None) -> None:
        source, hints = signature_of(function)
        body = inspect.unwrap(source if hasattr(source, "__name__") else source.__call__)
        self.yields = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
        self.is_async = inspect.isasyncgenfunction(body) or concurrency.is_async(function)
        self.needs: dict[str, Depends] = {}
        self.injected: list[str] = []
        for name, parameter in _parameters(function).items():
            hint = resolve(hints.get(name, Any))
            if marker := marker_of(parameter, hint):
                self.needs[name] = marker
            elif inject and stands_for(hint, inject):
                self.injected.append(name)
            elif parameter.default is parameter.empty or _reads_request(parameter, hint):
                raise TypeError(
                    f"nothing can fill `{name}` of the dependency {getattr(source, '__name__', source)}: "
                    "a dependency gets no HTTP request and no arguments, only the context and other dependencies"
                )


def _reads_request(parameter: inspect.Parameter, node: Node) -> bool:
    notes = _notes_on(parameter, node)
    return any(_is_from_fastapi(note) or getattr(note, "__module__", "") == "starlette.requests" for note in notes)


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        found = parameters_of(function)
    except ValueError:  # Some builtins, such as `dict`, have no signature.
        return {}
    fixed = getattr(function, "keywords", {})
    return {n: p for n, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and n not in fixed}


class Dependencies:
    """The dependencies of one function, by parameter. Raises TypeError if one of them cannot be called."""

    def __init__(self, needs: dict[str, Depends], inject: type | None) -> None:
        self.needs, self._inject = needs, inject
        self._known: dict[int, tuple[Any, _Dependency]] = {}
        self._check(needs, (), set())
        self._only_coroutines = all(plan.is_async and not plan.yields for _, plan in self._known.values())

    def _check(self, needs: dict[str, Depends], inside: tuple[Any, ...], checked: set[Hashable]) -> None:
        for name, marker in needs.items():
            if marker.dependency in inside:
                raise TypeError(f"the dependency of `{name}` depends on itself")
            if (key := _key_of(marker.dependency)) not in checked:  # Many paths may lead to one dependency.
                self._check(self.describe(marker.dependency).needs, (*inside, marker.dependency), checked)
                checked.add(key)

    def describe(self, function: Any) -> _Dependency:
        """Return how a dependency, or its override, is called."""
        if (known := self._known.get(id(function))) is None:
            known = self._known[id(function)] = function, _Dependency(function, self._inject)
        return known[1]

    def call(
        self, function: "functools.partial[Any]", injected: Any, overrides: Overrides, pool: concurrency.Threads
    ) -> Awaitable[Any]:
        """Call the function with its dependencies, and clean them up afterwards."""
        call, is_async = _Call(self, injected, overrides, pool), concurrency.is_async(function.func)
        if is_async and self._only_coroutines and not overrides:  # There is no thread, and nothing to clean up.
            return call.run(function, is_async)
        return call.run_in_task(function, is_async)


def _key_of(dependency: Hashable) -> Hashable:
    """Return what tells dependencies apart. A callable object that cannot be hashed is known by its identity."""
    try:
        hash(dependency)
    except TypeError:
        return id(dependency)
    return dependency


def _forget(task: asyncio.Task[Any]) -> None:
    _calls.discard(task)
    if not task.cancelled():
        task.exception()  # The caller has it, or has left.


class _CallThread:
    """One thread of a pool, which does all the plain steps of one call. sqlite3 needs that."""

    def __init__(self, pool: concurrency.Threads) -> None:
        self._pool = pool
        self._steps: queue.SimpleQueue[_Step | None] = queue.SimpleQueue()
        self._job: asyncio.Future[None] | None = None
        self._lock = threading.Lock()
        self._started = self._dropped = self.busy = False
        self._context = contextvars.Context()  # The call's context variables, as they were at the last step.

    async def run(self, step: Callable[[], Any]) -> Any:
        """Run a step. Once the thread has started, a cancellation takes effect only after the step."""
        done = asyncio.get_running_loop().create_future()
        self._job = self._job or self._pool.run(self._work)
        self._steps.put((done, step, contextvars.copy_context()))
        self.busy = True
        try:
            await asyncio.wait([done, self._job], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            with self._lock:
                self._dropped = not self._started
            if self._dropped:
                self._job.cancel()
            while self._started and not done.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([done])
            if done.done():
                done.exception()
            raise
        finally:
            self.busy = False
        return (done if done.done() else self._job).result()

    def _work(self) -> None:
        with self._lock:
            if self._dropped:
                return
            self._started = True
        while item := self._next():
            done, step, context = item
            self._take_over(context)
            value, error = None, None
            try:
                value = step()
            except BaseException as raised:
                error = RuntimeError(repr(raised)) if isinstance(raised, StopIteration) else raised
            concurrency.call_on(done.get_loop(), concurrency.settle, done, value, error)

    def _take_over(self, context: contextvars.Context) -> None:
        """Set the context variables that async dependencies have set since the last step."""
        for variable, value in context.items():
            if variable not in self._context or self._context[variable] is not value:
                variable.set(value)
        self._context = context

    def _next(self) -> Any:
        with contextlib.suppress(queue.Empty):
            return self._steps.get(timeout=_LEND_AFTER)
        with concurrency.waiting():
            return self._steps.get()

    def release(self) -> None:
        """Give the thread back to the pool."""
        self._steps.put(None)


class _Call:
    """The values and clean-ups of one call."""

    def __init__(
        self, dependencies: Dependencies, injected: Any, overrides: Overrides, pool: concurrency.Threads
    ) -> None:
        self._dependencies, self._injected, self._overrides, self._pool = dependencies, injected, overrides, pool
        self._values: dict[Hashable, Any] = {}

    async def run_in_task(self, function: Callable[..., Any], is_async: bool) -> Any:
        """Do as `run` does, with a thread for the plain steps, and then clean up.

        A thread cannot be interrupted. If the call is cancelled while one works, the task outlives the call, and cleans
        up when the thread is done.
        """
        self._thread, self._exits = _CallThread(self._pool), contextlib.AsyncExitStack()

        async def run_and_clean_up() -> Any:
            try:
                async with self._exits:
                    return await self.run(function, is_async)
            finally:
                self._thread.release()

        task = asyncio.create_task(run_and_clean_up())
        _calls.add(task)
        task.add_done_callback(_forget)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            if not self._thread.busy:
                await asyncio.wait([task])
            raise

    async def run(self, function: Callable[..., Any], is_async: bool) -> Any:
        """Call the dependencies, and then the function."""
        given = await self._fill(self._dependencies.needs)
        if is_async:
            return _finished(await function(**given))
        return await concurrency.resolve(await self._thread.run(lambda: _finished(function(**given))))

    async def _fill(self, needs: dict[str, Depends]) -> dict[str, Any]:
        given = {}
        for name, marker in needs.items():
            key = _key_of(marker.dependency)
            if marker.use_cache and key in self._values:
                given[name] = self._values[key]
            else:
                given[name] = await self._value_of(marker.dependency)
                self._values.setdefault(key, given[name])
        return given

    async def _value_of(self, dependency: Any) -> Any:
        if self._overrides:
            dependency = next((new for old, new in self._overrides.items() if old == dependency), None) or dependency
        plan = self._dependencies.describe(dependency)
        given = await self._fill(plan.needs) if plan.needs else {}
        for name in plan.injected:
            given[name] = self._injected
        if plan.is_async:
            return await (self._enter_async(dependency(**given)) if plan.yields else dependency(**given))
        start = functools.partial(dependency, **given)
        return await (self._enter_plain(start) if plan.yields else concurrency.resolve(await self._thread.run(start)))

    async def _enter_async(self, made: Any) -> Any:
        manager = made if hasattr(made, "__aenter__") else contextlib.asynccontextmanager(lambda: made)()
        value = await manager.__aenter__()
        self._on_exit(manager.__aexit__)
        return value

    async def _enter_plain(self, start: Callable[[], Any]) -> Any:
        entered: list[Any] = []

        def enter() -> Any:
            made = start()
            manager = made if hasattr(made, "__enter__") else contextlib.contextmanager(lambda: made)()
            value = manager.__enter__()
            entered.append(manager)
            return value

        try:
            return await self._thread.run(enter)
        finally:  # The call may have been cancelled while the thread entered.
            if entered:
                self._on_exit(lambda *error: self._thread.run(lambda: entered[0].__exit__(*error)))

    def _on_exit(self, leave: Callable[..., Awaitable[Any]]) -> None:
        async def leave_and_keep_error(*error: Any) -> None:
            await leave(*error)  # A dependency that swallows the error does not make the call a success.

        self._exits.push_async_exit(leave_and_keep_error)


def _finished(value: Any) -> Any:
    """Read a cursor or a generator to its end, while what it reads from is still open."""
    return list(value) if isinstance(value, Iterator) else value
