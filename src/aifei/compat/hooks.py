"""What the SDK's low-level server has besides its handlers of entries. The others have it as `_mcp_server`."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from ..mcp.protocol.errors import INVALID_PARAMS, RpcError
from ..mcp.server.context import Context as NativeContext
from ..mcp.server.server import Server
from . import models
from .context import Context, current, serving
from .errors import instead_of
from .subscriptions import Handler, Subscriptions

Decorator = Callable[[Any], Any]
_STDIO = object()


@contextlib.asynccontextmanager
async def stdio_server() -> AsyncIterator[tuple[object, object]]:
    """Give what `Server.run` takes as its two streams."""
    yield _STDIO, _STDIO


class InitializationOptions(models.Model):
    """The `server_name`, `server_version` and `instructions` that `Server.run` serves with."""

    _optional = "serverName serverVersion instructions"


@dataclass
class NotificationOptions:
    """Which changes to advertise. All are advertised, whatever this says."""

    prompts_changed: bool = False
    resources_changed: bool = False
    tools_changed: bool = False


def rename(server: Server, **changes: Any) -> None:
    """Change the `name` or the `version` that a server gives its clients. An empty value changes nothing."""
    for field, value in changes.items():
        setattr(server.info, field, value or getattr(server.info, field))
    server._parts.dispatcher.introduce(server.info)


class Hooks:
    """The members that both the low-level `Server` and `_mcp_server` have."""

    _served: Server
    _subscriptions: Subscriptions | None = None
    _level_handler: Handler | None = None

    @property
    def request_context(self) -> Context:
        """The context of the running call. Raises LookupError outside one."""
        if (ctx := current()) is None:
            raise LookupError("No request is being served.")
        return ctx

    def create_initialization_options(self, *args: Any, **options: Any) -> InitializationOptions:
        """Return the options for `run`."""
        return InitializationOptions()

    def get_capabilities(self, *args: Any, **options: Any) -> dict[str, Any]:
        """Return what the server advertises."""
        return dict(self._served._parts.profile.capabilities)

    def run(
        self,
        read_stream: Any = None,
        write_stream: Any = None,
        initialization_options: InitializationOptions | None = None,
        raise_exceptions: bool = False,
        stateless: bool = False,
    ) -> Any:
        """Return a coroutine that serves the streams of `stdio_server`. With no streams, do as `aifei.mcp.Server`."""
        if read_stream is None:
            return Server.run(self._served)
        if read_stream is not _STDIO:
            raise TypeError("run takes only the streams of stdio_server(). For HTTP, use run_http() or asgi().")
        if given := initialization_options:
            rename(self._served, name=given.server_name, version=given.server_version)
            profile = self._served._parts.profile
            profile.instructions = given.instructions or profile.instructions
        return self._served.serve_stdio()

    def subscribe_resource(self) -> Decorator:
        """Return a decorator for the function that takes the URI of a new subscription, and may raise to refuse it."""
        return self._hook_decorator("subscribe_resource")

    def unsubscribe_resource(self) -> Decorator:
        """Return a decorator for the function that takes the URI of a subscription that has ended."""
        return self._hook_decorator("unsubscribe_resource")

    def set_logging_level(self) -> Decorator:
        """Return a decorator for the function that takes the level which a client has set for its session."""
        return self._hook_decorator("set_logging_level")

    def _hook_decorator(self, name: str) -> Decorator:
        def register(function: Any) -> Any:
            async def handler(ctx: Context, params: Any) -> None:
                from pydantic import AnyUrl

                try:
                    await function(params.level if name == "set_logging_level" else AnyUrl(params.uri))
                except RpcError:
                    raise
                except Exception as error:  # Version 1 shows the text of any exception.
                    raise RpcError(INVALID_PARAMS, str(error)) from error

            self._set_hook(name, handler)
            return function

        return register

    def _set_hook(self, name: str, handler: Handler) -> None:
        if name != "set_logging_level":
            self._subscriptions = self._subscriptions or Subscriptions(self._served)
            self._subscriptions.handlers[name] = handler
            return
        if self._level_handler is None:
            Server.middleware(self._served, self._tell_level)
        self._level_handler = handler

    async def _tell_level(self, call: NativeContext, call_next: Any) -> Any:
        result = await call_next(call)
        if call.method == "logging/setLevel" and self._level_handler:
            with serving(call, self._served) as ctx:
                await self._level_handler(ctx, models.Model(**call.params))
        return result


class LowLevelView(Hooks):
    """The `_mcp_server` of a server whose entries are decorated functions."""

    def __init__(self, server: Server) -> None:
        self._served = server

    def __getattr__(self, name: str) -> Any:
        if name in ("name", "version", "instructions"):
            return getattr(self._served, name)
        advice = instead_of("request_handlers" if name.startswith(("list_", "call_", "get_", "read_")) else name)
        raise AttributeError(f"The _mcp_server of aifei.compat has no {name}. {advice}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "name":
            rename(self._served, name=value)
        elif name in ("version", "instructions"):
            setattr(self._served, name, value)
        elif name in ("_served", "_subscriptions", "_level_handler"):
            super().__setattr__(name, value)
        else:  # It would be ignored, and it may guard something.
            raise AttributeError(f"The _mcp_server of aifei.compat cannot be given {name}. {instead_of(name)}")


class Described(Server):
    """A server whose `version` and `instructions` can be set after it is made."""

    @property
    def version(self) -> str:
        """The version that clients are told."""
        return self.info.version

    @version.setter
    def version(self, version: str) -> None:
        rename(self, version=version)

    @property
    def instructions(self) -> str | None:
        """What a model is told about the server."""
        return self._parts.profile.instructions

    @instructions.setter
    def instructions(self, instructions: str | None) -> None:
        self._parts.profile.instructions = instructions
