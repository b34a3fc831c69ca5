"""The old libraries' `Context`, and their functions that find the running call."""

import base64
import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any, Self

from ..concurrency import must_be_awaited
from ..mcp.protocol import types
from ..mcp.server.context import Context as NativeContext
from ..mcp.server.context import exchange_of_context
from ..mcp.server.core.identity import Request
from .auth import AccessToken, bearer_token
from .client import Client, Items
from .models import Model, native, plain

_current: contextvars.ContextVar["Context"] = contextvars.ContextVar("aifei.compat")
# Code passes these headers on to other services, so it does not get credentials or what describes this connection.
_WITHHELD = {
    *("authorization", "cookie", "proxy-authenticate", "proxy-authorization", "mcp-session-id", "host", "accept"),
    *("content-length", "content-type", "connection", "proxy-connection", "keep-alive", "transfer-encoding"),
    *("upgrade", "te", "expect"),
}


class AnyTypeArguments:
    """A class that annotations may give any type arguments, since their number differs between the old libraries."""

    def __class_getitem__(cls, arguments: Any) -> type[Self]:
        return cls


class ServerSession:
    """The way back to the client, as `ctx.session`. Servers key state by it, so a session has only one."""

    def __init__(self, call: NativeContext, server: Any) -> None:
        self._first_call, self._server = call, server

    @property
    def _call(self) -> NativeContext:
        """The running call if it is this client's, and else an earlier one."""
        return ctx.native if (ctx := current()) and ctx.session is self else self._first_call

    async def send_log_message(self, level: types.LogLevel, data: Any, logger: str | None = None, **_: Any) -> None:
        """Send the client a log message."""
        await self._call.log(level, data, logger=logger)

    async def send_progress_notification(
        self, progress_token: Any, progress: float, total: float | None = None, message: str | None = None, **_: Any
    ) -> None:
        """Report the progress of this call."""
        await self._call.progress(progress, total, message)

    async def send_resource_updated(self, uri: Any) -> None:
        """Tell the clients that have subscribed to a resource."""
        await self._server.notify_resource_updated(str(uri))

    async def send_tool_list_changed(self) -> None:
        """Tell clients to list the tools again."""
        await self._server.notify_tools_changed()

    async def send_resource_list_changed(self) -> None:
        """Tell clients to list the resources again."""
        await self._server.notify_resources_changed()

    async def send_prompt_list_changed(self) -> None:
        """Tell clients to list the prompts again."""
        await self._server.notify_prompts_changed()


class Context(AnyTypeArguments):
    """The call that a handler is serving. It is its own `request_context`. `native` is the `aifei.mcp.Context`."""

    def __init__(self, call: NativeContext, server: Any) -> None:
        self.native, self.fastmcp, self.mcp_server = call, server, server
        outer = _current.get(None)
        is_same_call = outer and exchange_of_context(outer.native).state is exchange_of_context(call).state
        # This and `_make_state_key` have FastMCP's names, since it has no public way to read only a request's values.
        self._request_state: dict[str, Any] = outer._request_state if outer and is_same_call else {}
        self._state_reads: list[Coroutine[Any, Any, Any]] = []

    @property
    def request_context(self) -> Self:
        """This object."""
        return self

    @property
    def request_id(self) -> str:
        """The id of the request."""
        return str(self.native.request_id)

    @property
    def session_id(self) -> str | None:
        """The id of the session. A stateless client has none."""
        return self.native.session_id

    @property
    def client_id(self) -> str | None:
        """What the request's `_meta` gives as `client_id`."""
        return self.native.meta.get("client_id")

    @property
    def lifespan_context(self) -> Any:
        """What the server's lifespan yielded."""
        return {} if self.native.lifespan is None else self.native.lifespan

    @property
    def meta(self) -> Model:
        """The request's `_meta`."""
        return Model(**{"progressToken": None} | self.native.meta)

    @property
    def request(self) -> Request | None:
        """The HTTP request, with its `headers`. Other transports have none."""
        return exchange_of_context(self.native).request

    @property
    def session(self) -> ServerSession:
        """The way back to the client."""
        exchange = exchange_of_context(self.native)
        kept = vars(exchange.session) if exchange.session else self._request_state  # It lasts as long as they do.
        ours: dict[object, ServerSession] = kept.setdefault("aifei.compat", {})
        return ours.setdefault(self.fastmcp, ServerSession(self.native, self.fastmcp))

    async def report_progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        """Report progress."""
        await self.native.progress(progress, total, message)

    async def log(self, *given: Any, level: Any = None, logger_name: str | None = None, **named: Any) -> None:
        """Send a log message. The SDK has the level first, and FastMCP the message, so both orders are taken."""
        parts = [*given, *(named[key] for key in ("message", "data") if key in named)]
        if level is None and len(parts) > 1:
            level = parts.pop(0 if isinstance(parts[0], str) and parts[0] in types.SEVERITY else 1)
        data = {"msg": parts[0], "extra": named["extra"]} if named.get("extra") else parts[0]
        await self.native.log(level or "info", data, logger=logger_name)

    async def debug(self, message: Any, logger_name: str | None = None, **options: Any) -> None:
        """Send a log message of the level "debug"."""
        await self.log(message, level="debug", logger_name=logger_name, **options)

    async def info(self, message: Any, logger_name: str | None = None, **options: Any) -> None:
        """Send a log message of the level "info"."""
        await self.log(message, level="info", logger_name=logger_name, **options)

    async def warning(self, message: Any, logger_name: str | None = None, **options: Any) -> None:
        """Send a log message of the level "warning"."""
        await self.log(message, level="warning", logger_name=logger_name, **options)

    async def error(self, message: Any, logger_name: str | None = None, **options: Any) -> None:
        """Send a log message of the level "error"."""
        await self.log(message, level="error", logger_name=logger_name, **options)

    @must_be_awaited
    async def elicit(self, message: str, response_type: Any = None, *, schema: Any = None) -> Model:
        """Ask the user for a record or for one value. The `action` is "accept", with `data`, or else "decline"."""
        form = response_type or schema
        if form is None:
            return Model(action="accept" if await self.native.elicit(message) else "decline", data={})
        is_record = dataclasses.is_dataclass(form) or bool(getattr(form, "__annotations__", None))
        if isinstance(form, list):
            form = {"properties": {"value": {"type": "string", "enum": form}}, "required": ["value"]}
        elif not is_record:
            form = dataclasses.make_dataclass("Answer", [("value", form)])
        if (answer := await self.native.elicit(message, form)) is None:
            return Model(action="decline", data=None)
        fields = answer if isinstance(answer, dict) else vars(answer) if not is_record else {}
        return Model(action="accept", data=answer if is_record else fields["value"])

    async def sample(self, messages: Any, *, max_tokens: int | None = None, **options: Any) -> Model:
        """Ask the client's model, and return its `text`. `options` are such as `system_prompt`."""
        turns = [messages] if isinstance(messages, str) else messages
        said = [turn if isinstance(turn, str) else native(turn, types.SampleMessage) for turn in turns]
        text = (await self.native.sample(said, max_tokens=max_tokens or 512, **options)).text
        return Model(type="text", text=text, result=text)

    async def list_roots(self) -> list[Model]:
        """Return the folders that the client lets this server work in."""
        return [Model(**{"name": None} | plain(root)) for root in await self.native.roots()]

    async def read_resource(self, uri: Any) -> Items:
        """Read one of the server's resources as this user. Each of its `contents` has a `content` and a `mime_type`."""
        async with Client(self.fastmcp, user=self.native.user) as client:
            parts = await client.read_resource(uri)
        for part in parts:
            part.content = part.text if hasattr(part, "text") else base64.b64decode(part.blob)
        return parts

    def _make_state_key(self, key: str) -> str:
        return f"{self.session_id or ''}/{key}"

    @must_be_awaited
    def get_state(self, key: str) -> Any:
        """Return a value that `set_state` has kept, or None. It is awaited, except on a `FastMCP2`."""
        if not self._awaits_state:
            return self._request_state.get(self._make_state_key(key))
        self._state_reads.append(read := self._read_state(key))
        return read

    def set_state(self, key: str, value: Any, *, serializable: bool = True) -> Any:
        """Keep a value for this user's session. One that is not `serializable` lasts for this request.

        It is awaited, except on a `FastMCP2`, where every value lasts for this request.
        """
        if self._awaits_state:
            return self._write_state(key, value, serializable)
        self._request_state[self._make_state_key(key)] = value
        return None

    @property
    def _awaits_state(self) -> bool:
        return getattr(self.fastmcp, "_awaits_state", True)

    def _refuse_unawaited_state(self) -> None:
        """Raise TypeError if code has taken a coroutine for a value, since `is None` would let anyone pass a guard."""
        reads, self._state_reads = self._state_reads, []
        if unawaited := [read for read in reads if inspect.getcoroutinestate(read) == inspect.CORO_CREATED]:
            for read in unawaited:
                read.close()
            raise TypeError("ctx.get_state() was not awaited. For FastMCP 2, import FastMCP2 as FastMCP.")

    async def _read_state(self, key: str) -> Any:
        key = self._make_state_key(key)
        return self._request_state[key] if key in self._request_state else await self.native.state.get(key)

    async def _write_state(self, key: str, value: Any, serializable: bool) -> None:
        key = self._make_state_key(key)
        if serializable:
            self._request_state.pop(key, None)
            await self.native.state.set(key, value)
        else:
            self._request_state[key] = value


RequestContext = ServerRequestContext = Context


def serving(call: NativeContext | None, server: Any) -> contextlib.AbstractContextManager[Context]:
    """Give the context of a call, and let `get_context` find it meanwhile."""
    assert call is not None
    return as_current(Context(call, server))


@contextlib.contextmanager
def as_current(ctx: Context) -> Iterator[Context]:
    """Let `get_context` find this context inside the block."""
    token = _current.set(ctx)
    try:
        yield ctx
    except Exception:
        ctx._refuse_unawaited_state()  # That would be the cause.
        raise
    else:
        ctx._refuse_unawaited_state()
    finally:
        _current.reset(token)


def current() -> Context | None:
    """Return the context of the running call, if there is one."""
    return _current.get(None)


def get_context() -> Context:
    """Return the context of the running call. Raises RuntimeError outside one."""
    if (ctx := current()) is None:
        raise RuntimeError("No active context found.")
    return ctx


def get_http_request() -> Request:
    """Return the running call's HTTP request, which is an `aifei.mcp.Request`. Raises RuntimeError if there is none."""
    if (ctx := current()) is None or ctx.request is None:
        raise RuntimeError("No active HTTP request found.")
    return ctx.request


def get_http_headers(include_all: bool = False, include: set[str] | None = None) -> dict[str, str]:
    """Return the running call's HTTP headers. Credentials are left out unless they are asked for."""
    headers: Mapping[str, str] = ctx.native.headers if (ctx := current()) else {}
    withheld = set() if include_all else _WITHHELD - {name.lower() for name in include or ()}
    return {name.lower(): value for name, value in headers.items() if name.lower() not in withheld}


def get_access_token() -> AccessToken | None:
    """Return what is known of the running call's user, or None if it has none."""
    if (ctx := current()) is None or (user := ctx.native.user) is None:
        return None
    token, client = bearer_token(ctx.request) if ctx.request else "", user.claims.get("client_id", user.id)
    return AccessToken(
        token, client, list(user.scopes), user.claims.get("exp"), subject=user.id, claims=dict(user.claims)
    )
