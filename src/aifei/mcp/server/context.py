"""What a handler knows about its call, and how it talks back."""

# `SyncContext` redeclares the async methods as blocking ones on purpose.
# mypy: disable-error-code="override, empty-body"

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import msgspec

from ...concurrency import must_be_awaited, runs_on
from ...functions import ArgumentError
from ..protocol import messages, types
from ..protocol.errors import ToolError, TransportError
from ..protocol.reading import read
from ..protocol.shaping import shape_sample_messages
from .calls.backchannel import Backchannel, invalid_answer
from .calls.forms import form_schema, read_form
from .core.exchange import Exchange
from .core.identity import HeaderMap, User
from .core.params import read_client_info
from .limits import Limits
from .state.lifespan import Lifespan
from .state.user_state import State, States, SyncState

T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    LifespanT = typing_extensions.TypeVar("LifespanT", default=Any)
else:
    LifespanT = TypeVar("LifespanT")

# A report is normally sent at once, so its thread keeps its place in the pool. Only a stalled client makes it wait.
_reports = runs_on(lambda ctx: ctx._back.loop, keep_place=1)
_waits = runs_on(lambda ctx: ctx._back.loop)


class Context(Generic[LifespanT]):
    """The call that a handler is serving. Add a parameter of this type to a handler to get one.

    Write `Context[Database]` to give `lifespan` that type. In a plain `def`, call the methods without `await`,
    and annotate the parameter as `SyncContext`.
    """

    def __init__(self, back: Backchannel, server: "Contexts") -> None:
        self._back, self._exchange, self._server = back, back.exchange, server

    @property
    def method(self) -> str:
        """The JSON-RPC method, such as "tools/call"."""
        return self._exchange.method

    @property
    def request_id(self) -> int | str:
        """The id of the request that started the call."""
        id: int | str = self._exchange.id
        return id

    @property
    def params(self) -> dict[str, Any]:
        """The request's parameters in their wire form. Middleware may change them, or assign new ones."""
        return self._back.params

    @params.setter
    def params(self, params: dict[str, Any]) -> None:
        self._back.params = params

    @property
    def meta(self) -> dict[str, Any]:
        """The request's `_meta`."""
        return self.params.get("_meta") or {}

    @property
    def protocol_version(self) -> str:
        """The revision that this client speaks."""
        return self._exchange.version

    @property
    def session_id(self) -> str | None:
        """The id of the session. A stateless client has none."""
        return self._exchange.session.id if self._exchange.session else None

    @property
    def client_info(self) -> types.Implementation | None:
        """The name and version that the client gave for itself."""
        session = self._exchange.session
        return session.client_info if session else read_client_info(self._exchange.meta.client_info)

    @property
    def client_capabilities(self) -> dict[str, Any]:
        """What the client has declared, in wire form."""
        return self._exchange.capabilities

    @property
    def headers(self) -> Mapping[str, str]:
        """This call's HTTP headers. They are empty on other transports."""
        return self._exchange.request.headers if self._exchange.request else HeaderMap({})

    @property
    def user(self) -> User | None:
        """Who `authorize` said is calling."""
        return self._exchange.user

    @property
    def uri(self) -> str | None:
        """The URI of the resource that is being read."""
        return getattr(self._exchange.params, "uri", None)

    @property
    def variables(self) -> Mapping[str, Any]:
        """The values of a resource template's variables."""
        return self._exchange.variables

    @property
    def lifespan(self) -> LifespanT:
        """What the server's lifespan yielded. A mounted server that has none gets that of the server around it."""
        value: LifespanT = self._server.lifespan.value_for(self._exchange)
        return value

    @property
    def state(self) -> State:
        """The calling user's values, which last from one call to the next on any worker: `get`, `set` and `delete`."""
        return State(self._server.states, self._exchange, self._back.loop)

    @property
    def progress_token(self) -> int | float | str | None:
        """The token under which the client wants progress reports, or None if it wants none."""
        return self._exchange.live.meta.progress_token

    @property
    def log_level(self) -> str | None:
        """The lowest level that the client wants, or None if it wants no log."""
        return self._back.log_level

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled or timed out. A thread cannot be interrupted, so a plain `def` looks here."""
        return self._back.cancelled

    @_reports
    async def progress(
        self,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> None:
        """Report progress. It has to rise, so a report that does not is dropped. `meta` is the report's `_meta`."""
        await self._back.progress(progress, total, message, meta)

    @_reports
    async def log(
        self, level: types.LogLevel, data: Any, *, logger: str | None = None, meta: dict[str, Any] | None = None
    ) -> None:
        """Send the client a log message, if it wants that level. Raises ValueError for an unknown level."""
        await self._back.log(level, data, logger, meta)

    @_reports
    async def debug(self, data: Any) -> None:
        """Send the client a log message of the level "debug"."""
        await self._back.log("debug", data, None)

    @_reports
    async def info(self, data: Any) -> None:
        """Send the client a log message of the level "info"."""
        await self._back.log("info", data, None)

    @_reports
    async def warning(self, data: Any) -> None:
        """Send the client a log message of the level "warning"."""
        await self._back.log("warning", data, None)

    @_reports
    async def error(self, data: Any) -> None:
        """Send the client a log message of the level "error"."""
        await self._back.log("error", data, None)

    @overload
    async def elicit(self, message: str, form: type[T], *, key: str | None = None) -> T | None: ...
    @overload
    async def elicit(self, message: str, form: dict[str, Any], *, key: str | None = None) -> dict[str, Any] | None: ...
    @overload
    async def elicit(self, message: str, *, url: str | None = None, key: str | None = None) -> bool: ...
    @must_be_awaited
    @_waits
    async def elicit(self, message: str, form: Any = None, *, url: str | None = None, key: str | None = None) -> Any:
        """Ask the user a question.

        With a `form` (a dataclass, a model or a JSON Schema), return it filled in, or None if the user says no.
        Otherwise return whether the user agrees, or agrees to visit `url`. `key` names the question on the wire.
        Raises `RpcError` if the client cannot be asked, or if its answer does not fit the form.
        """
        params: dict[str, Any] = {"message": message}
        if url is not None:
            params |= {"mode": "url", "url": url}
        else:
            params["requestedSchema"] = form_schema({} if form is None else form)
        given = await self._back.ask("elicitation/create", params, key)
        with _checked("elicitation"):
            answer = msgspec.convert(given, types.ElicitResult)
            if form is None or url is not None:
                return answer.action == "accept"
            return read_form(form, answer.content or {}) if answer.action == "accept" else None

    @_waits
    async def sample(
        self,
        prompt: str | Sequence[str | types.SampleMessage],
        *,
        max_tokens: int = 1024,
        key: str | None = None,
        **options: Any,
    ) -> types.SampleResult:
        """Ask the client's model. `options` are the other fields of `SampleRequest`, such as `system_prompt`.

        Raises `RpcError` if the client offers no model.
        """
        turns = [prompt] if isinstance(prompt, str) else prompt
        said = [types.SampleMessage("user", types.TextContent(t)) if isinstance(t, str) else t for t in turns]
        request = types.SampleRequest(shape_sample_messages(said, self.protocol_version), max_tokens, **options)
        answer = await self._back.ask("sampling/createMessage", messages.plain(request), key)
        with _checked("sampling"):
            return read(msgspec.json.encode(answer), types.SampleResult)

    @_waits
    async def roots(self, *, key: str | None = None) -> list[types.Root]:
        """Return the folders that the client lets this server work in. Raises `RpcError` if it offers none."""
        answer = await self._back.ask("roots/list", {}, key)
        with _checked("roots"):
            return msgspec.convert(answer.get("roots"), list[types.Root])

    @_waits
    async def provider_token(self) -> str:
        """Return the user's access token at the provider of `OAuthProxy`. Raises `ToolError` if there is none."""
        find = getattr(self._server.authorize(), "provider_token", None)
        if find is None or self.user is None:
            raise ToolError("This needs a login through the server's OAuthProxy.")
        return str(await find(self.user))

    @_reports
    async def start_task(self) -> bool:
        """In a `task="manual"` tool, become a task from here on. Return False if this client cannot follow one."""
        return (call := self._exchange.state.call) is not None and await call.become_task()

    @_waits
    async def ask(self, method: str, params: dict[str, Any], key: str | None = None) -> dict[str, Any]:
        """Send the client one of the three questions in its wire form, and return the answer likewise."""
        return await self._back.ask(method, params, key)


if TYPE_CHECKING:

    class SyncContext(Context[LifespanT]):
        """`Context` as a plain `def` sees it: the same object, whose methods block and are not awaited."""

        @property
        def state(self) -> SyncState:
            """The calling user's values."""

        def progress(
            self,
            progress: float,
            total: float | None = None,
            message: str | None = None,
            meta: dict[str, Any] | None = None,
        ) -> None:
            """Report progress. Raises CancelledError once the call has been cancelled."""

        def log(
            self, level: types.LogLevel, data: Any, *, logger: str | None = None, meta: dict[str, Any] | None = None
        ) -> None:
            """Send the client a log message, if it wants that level."""

        def debug(self, data: Any) -> None:
            """Send the client a log message of the level "debug"."""

        def info(self, data: Any) -> None:
            """Send the client a log message of the level "info"."""

        def warning(self, data: Any) -> None:
            """Send the client a log message of the level "warning"."""

        def error(self, data: Any) -> None:
            """Send the client a log message of the level "error"."""

        @overload
        def elicit(self, message: str, form: type[T], *, key: str | None = None) -> T | None: ...
        @overload
        def elicit(self, message: str, form: dict[str, Any], *, key: str | None = None) -> dict[str, Any] | None: ...
        @overload
        def elicit(self, message: str, *, url: str | None = None, key: str | None = None) -> bool: ...
        def elicit(self, message: str, form: Any = None, *, url: str | None = None, key: str | None = None) -> Any:
            """Ask the user a question, as `Context.elicit` does."""

        def sample(
            self,
            prompt: str | Sequence[str | types.SampleMessage],
            *,
            max_tokens: int = 1024,
            key: str | None = None,
            **options: Any,
        ) -> types.SampleResult:
            """Ask the client's model, as `Context.sample` does."""

        def roots(self, *, key: str | None = None) -> list[types.Root]:
            """Return the folders that the client lets this server work in."""

        def provider_token(self) -> str:
            """Return the user's access token at the provider of `OAuthProxy`."""

        def start_task(self) -> bool:
            """In a `task="manual"` tool, become a task from here on."""

        def ask(self, method: str, params: dict[str, Any], key: str | None = None) -> dict[str, Any]:
            """Send the client one of the three questions in its wire form."""

else:
    SyncContext = Context


def exchange_of_context(ctx: Context) -> Exchange:
    """Return the request that a context belongs to, for the requests that are made as a part of it."""
    return ctx._exchange


def account_of_context(ctx: Context) -> Any:
    """Return the `AccountPage` of a context's server, which has its users' keys and logins."""
    return ctx._server.account()


class Contexts:
    """Makes the contexts of one server's handlers. `authorize` returns what admits its users at present."""

    def __init__(
        self,
        lifespan: Lifespan,
        states: States,
        limits: Limits,
        authorize: Callable[[], Any],
        account: Callable[[], Any],
        *,
        logs: bool,
    ) -> None:
        self.states, self.authorize, self.account = states, authorize, account
        self.lifespan, self.logs, self._limits = lifespan, logs, limits

    def open(self, exchange: Exchange) -> tuple[Backchannel, Context]:
        """Return a context and the way back to its client. Run the handler inside a `with` block of the latter."""
        back = Backchannel(exchange, self.logs, self._limits.answer_timeout)
        return back, Context(back, self)


@contextlib.contextmanager
def _checked(name: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, msgspec.ValidationError, TransportError) as error:
        raise invalid_answer(name, error) from None
