"""Calling a FastAPI app in this process, as an ASGI server would."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from ....concurrency import current_user, settle, spawn
from ....concurrency.room import wait_for_room
from ...protocol.errors import ToolError
from ..core.budgets import SMALL
from ..core.identity import Request, merge_headers
from ..core.spool import DROPPED, Disk, Spool, Spooled, SpoolFull
from ..limits import Limits
from ..state.lifespan import Lifespan
from .answers import ApiAnswer
from .sending import too_large

_log = logging.getLogger("aifei.mcp")
_ASGI = {"version": "3.0", "spec_version": "2.3"}


@contextlib.asynccontextmanager
async def _lifespan_of(app: Any) -> AsyncIterator[dict[str, Any]]:
    """Start an app, yield the state that its lifespan gives to requests, and stop it."""
    state: dict[str, Any] = {}
    events: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    started: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    async def send(message: dict[str, Any]) -> None:
        settle(started, message["type"] == "lifespan.startup.complete")

    events.put_nowait({"type": "lifespan.startup"})
    task = spawn(app({"type": "lifespan", "asgi": _ASGI, "state": state}, events.get, send))
    task.add_done_callback(lambda _: settle(started, False))
    try:
        if not await started:
            await task
            raise RuntimeError("The app's lifespan ended before it had started.")
        yield state
        events.put_nowait({"type": "lifespan.shutdown"})
        if not task.done():
            await task
    finally:
        task.cancel()


def _routes_of(app: Any) -> list[Any]:
    """Return all routes of an app in the order in which it tries them, also those that its document leaves out."""
    from fastapi import routing

    flattened = getattr(routing, "iter_route_contexts", iter)  # Newer versions keep included routers nested.
    return [route for route in flattened(app.routes) if getattr(route, "path_regex", None)]


class InProcess:
    """Sends requests through an app's own middleware and dependencies, with the caller's `Authorization`.

    Args:
        app: The FastAPI app.
        limits: They bound an answer, and the wait for background tasks at the end.
        disk: It bounds the answers that wait on disk.
        runs_elsewhere: Tells whether an ASGI server, or the user, runs the app's lifespan. If not, the first call does.
        own_host: The `Host` is that of the request's URL, and not the caller's.
    """

    def __init__(
        self, app: Any, limits: Limits, disk: Disk, runs_elsewhere: Callable[[], bool], own_host: bool
    ) -> None:
        self._app, self._limits, self._runs_elsewhere, self._own_host = app, limits, runs_elsewhere, own_host
        self._lifespan = Lifespan(lambda: _lifespan_of(app), limits)
        self._routes = _routes_of(app)
        self._running: set[asyncio.Task[None]] = set()
        self._arrivals = _Arrivals(limits, disk)

    def reaches(self, method: str, template: str, path: str) -> bool:
        """Tell whether the app would give this path to the route that has this template."""
        decoded = unquote(path)
        for route in self._routes:
            if route.path_regex.match(decoded) and method in (getattr(route, "methods", None) or [method]):
                return bool(route.path_format == template)
        return "/" not in unquote(path.replace("/", ""))  # With a slash of its own, it might be redirected to one.

    def has_other(self, template: str, path: str) -> bool:
        """Tell whether another route, of any method, has this path with or without its last slash."""
        paths = unquote(path), unquote(path).rstrip("/")
        return any(it.path_format != template and any(map(it.path_regex.match, paths)) for it in self._routes)

    async def _scope(self, method: str, url: str, headers: dict[str, str], caller: Request | None) -> dict[str, Any]:
        outer = caller.scope if caller else {}
        if outer.get("app") is self._app or self._runs_elsewhere():
            state = outer.get("state", {})
        else:
            await self._lifespan.start()
            state = self._lifespan.value
        parts, inherited = urlsplit(url), caller.raw if caller else {}
        as_caller = not self._own_host and b"host" in inherited
        raw = {b"host": inherited[b"host"] if as_caller else parts.netloc.encode()}
        if b"authorization" in inherited:
            raw[b"authorization"] = inherited[b"authorization"]
        raw |= {name.encode(): value.encode() for name, value in headers.items()}
        return {
            "type": "http",
            "asgi": _ASGI,
            "http_version": "1.1",
            "method": method,
            "scheme": outer.get("scheme", "http") if as_caller else parts.scheme,
            "path": unquote(parts.path),
            "raw_path": parts.path.encode(),
            "root_path": "",
            "query_string": parts.query.encode(),
            "headers": list(raw.items()),
            # An app may trust loopback, so it sees where the caller really is.
            "client": outer.get("client") if caller else ("127.0.0.1", 0),
            "server": outer.get("server"),
            "state": dict(state),
        }

    async def send(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None, caller: Request | None
    ) -> ApiAnswer:
        """Run one request. This returns once the response is whole, and the app's background tasks go on."""
        sized = headers if body is None else headers | {"content-length": str(len(body))}
        scope = await self._scope(method, url, sized, caller)
        call = _Call(method, body or b"", self._limits.max_message, self._arrivals)
        self._running.add(task := spawn(call.run(self._app, scope)))
        task.add_done_callback(self._running.discard)
        try:
            answer = await call.read()
        except BaseException:
            call.answer.cancel()
            task.cancel()
            raise
        finally:
            self._arrivals.forget(call)
        # The app builds absolute URLs from the Host that it was given, and those lead to the app itself.
        own = f"{scope['scheme']}://{dict(scope['headers'])[b'host'].decode('latin-1')}/"
        if (location := answer.headers.get("location", "")).startswith(own):
            return answer._replace(headers={**answer.headers, "location": "/" + location.removeprefix(own).lstrip("/")})
        return answer

    async def fetch_elsewhere(self, method: str, url: str, origin: str) -> None:
        """Fetch nothing, since an app in this process has no network of its own."""

    async def close(self) -> None:
        """Give background tasks `Limits.drain` to finish, and then leave the app's lifespan."""
        if tasks := [task for task in self._running if task.get_loop() is asyncio.get_running_loop()]:
            for late in (await asyncio.wait(tasks, timeout=self._limits.drain))[1]:
                late.cancel()
        await self._lifespan.close()


class _Arrivals:
    """The whole answers that their calls have not taken yet. An app can finish any number in one turn of the loop."""

    def __init__(self, limits: Limits, disk: Disk) -> None:
        self._free, self._spool = limits.max_unread // 4, Spool(disk)
        self._sizes: dict[_Call, int] = {}
        self.spooled: dict[_Call, Spooled] = {}

    def keep(self, call: "_Call", body: bytearray) -> bytes:
        """Return a call's body if there is room for it, and else put it among the `spooled`. Raises `SpoolFull`."""
        if len(body) > SMALL:
            if self._sizes and len(body) > self._free:
                self.spooled[call] = self._spool.put(current_user.get(), body)
                return b""
            self._sizes[call] = len(body)
            self._free -= len(body)
        return bytes(body)

    def forget(self, call: "_Call") -> None:
        """Take note that a call has its answer, or wants it no more."""
        self._free += self._sizes.pop(call, 0)
        if spooled := self.spooled.pop(call, None):
            spooled.discard()


class _Call:
    """One request to an app. `answer` is set as soon as the response is whole."""

    def __init__(self, method: str, body: bytes, most: int, arrivals: _Arrivals) -> None:
        self.answer: asyncio.Future[ApiAnswer] = asyncio.get_running_loop().create_future()
        self._method, self._most, self._arrivals = method, most, arrivals
        self._unread = [{"type": "http.request", "body": body, "more_body": False}]
        self._status, self._headers, self._received = 500, dict[str, str](), bytearray()
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self.answer.add_done_callback(lambda _: self._has_news.set())

    async def read(self) -> ApiAnswer:
        """Return the answer. An app that sends it in parts is held back while there is no room for more."""
        while not self.answer.done():
            await wait_for_room(len(self._received))
            self._has_room.set()
            await self._has_news.wait()
            self._has_news.clear()
        self._has_room.set()
        if spooled := self._arrivals.spooled.get(self):
            return self.answer.result()._replace(body=await spooled.read())
        return self.answer.result()

    def _finish(self) -> None:
        received, self._received = self._received, bytearray()
        try:
            body = b"" if self._method == "HEAD" else self._arrivals.keep(self, received)
        except SpoolFull:
            self.answer.set_exception(ToolError(DROPPED))
        else:
            self.answer.set_result(ApiAnswer(self._status, self._headers, body))

    async def run(self, app: Any, scope: dict[str, Any]) -> None:
        """Run the app to its end. What it raises is only logged, as an ASGI server does."""
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            _log.exception("%s %r failed in the app", self._method, scope["path"])
        finally:
            settle(self.answer, ApiAnswer(500, {}, b"The app's response is not complete."))

    async def _receive(self) -> dict[str, Any]:
        if self._unread:
            return self._unread.pop()
        await asyncio.wait([self.answer])
        return {"type": "http.disconnect"}

    async def _send(self, message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            headers = merge_headers([(name.lower(), value) for name, value in message.get("headers", ())])
            self._headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
            self._status = message["status"]
        elif message["type"] == "http.response.body" and not self.answer.done():
            self._received += message.get("body", b"")
            if len(self._received) > self._most:
                self.answer.set_exception(too_large(self._most, self._method))
            elif not message.get("more_body"):
                self._finish()
            else:
                self._has_room.clear()
                self._has_news.set()
                await self._has_room.wait()
        if self.answer.done() and message.get("more_body"):
            await asyncio.sleep(0)  # An endless stream may never wait by itself, and could then not be cancelled.
