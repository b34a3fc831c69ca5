"""`App`: the things that a configuration names, reading it again, and their end."""

import asyncio
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from aifei.app.config import Loaded, load_config
from aifei.app.parts import Parts
from aifei.app.route import EntryRoute
from aifei.app.schema import Config
from aifei.concurrency import in_thread, run_blocking, run_on, spawn
from aifei.documents import ConfigError

if TYPE_CHECKING:  # A command that only calls a tool does not wait for these.
    from aifei.ai import Agent, ChatModel, EmbeddingModel
    from aifei.app.offering import Offering
    from aifei.bridge import Provider
    from aifei.mcp import Client, Server

_log = logging.getLogger("aifei.app")
_TO_BUILD = 0.5  # Seconds after which a reload that is still being built has its rights applied ahead of the rest.


class App:
    """The models, agents and servers of a configuration. Make one with `App.load`.

    Each is built once, when it is first asked for. A name may be left out where there is a default or only one entry.
    The accessors raise `UnknownName` for a name that the file lacks, and `ConfigError` for a setting that is unusable.
    """

    def __init__(
        self,
        read: Callable[[], Loaded],
        *,
        authorize: Callable[..., Any] | None = None,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._read, self._authorize, self.client_options = read, authorize, dict(client_options or {})
        self._amendments: list[Callable[[Config], None]] = []
        loaded = self._last_read = read()
        self.files, self.is_bare = loaded.files, loaded.is_bare
        self._route = EntryRoute(lambda: self._parts, authorize, self.client_options)
        self._parts: Parts = self._checked(Parts(loaded.config, self.client_options, self._route))
        auth = self.config.mcp.server and self.config.mcp.server.auth
        if auth and auth.has_empty_token:  # A reload takes this, and admits nobody.
            raise auth.error("token", "is empty")
        self._retired: list[Any] = []  # What a reload has replaced, and running calls may still use.
        self._reloading = threading.Lock()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        prefix: str = "ai",
        profile: str | None = None,
        environ: Mapping[str, str] | None = None,
        authorize: Callable[..., Any] | None = None,
        client_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read and check a file, by default `./app.yml`. This imports, starts and connects to nothing that it names.

        Args:
            prefix: The root key.
            profile: Lays `app-<profile>.yml` over the file.
            environ: The variables to use in place of `os.environ`.
            authorize: Guards `ai.mcp.server`, if that has no `auth`.
            client_options: Keywords such as `on_elicit`, for each server's `Client`.

        Raises:
            ConfigError: If the file cannot be read, or has a mistake.
        """
        file = Path(path).expanduser() if path else default_file()
        read = functools.partial(load_config, file, prefix, profile, os.environ if environ is None else environ)
        return cls(read, authorize=authorize, client_options=client_options)

    def _checked(self, parts: Parts) -> Parts:
        config = parts.config
        for name, model in config.models.items():
            if not (model.problem or model.fallback or model.may_lack_url):
                parts.model(name)  # This checks its dialect.
        for name, embedder in config.embedding.models.items():
            if not (embedder.problem or embedder.may_lack_url):
                parts.embedding(name)
        if self._authorize is not None and config.mcp.server and config.mcp.server.auth:
            raise config.mcp.server.error("auth", "cannot be used together with authorize=")
        return parts

    @property
    def config(self) -> Config:
        """The settings, as they were last read."""
        return self._parts.config

    def _amend(self, change: Callable[[Config], None]) -> None:
        """Have a function change the settings now, and after each reload. Call this before anything is used."""
        change(self.config)
        self._amendments.append(change)

    @property
    def model_names(self) -> list[str]:
        """The names of the chat models."""
        return list(self.config.models)

    @property
    def embedding_names(self) -> list[str]:
        """The names of the embedding models."""
        return list(self.config.embedding.models)

    @property
    def agent_names(self) -> list[str]:
        """The names of the agents."""
        return list(self.config.agents)

    @property
    def provider_names(self) -> list[str]:
        """The names of the servers that are not disabled."""
        return [name for name, remote in self.config.mcp.servers.items() if not remote.disabled]

    def model(self, name: str | None = None) -> "ChatModel":
        """Return a chat model."""
        return self._parts.model(name)

    def embedding(self, name: str | None = None) -> "EmbeddingModel":
        """Return an embedding model."""
        return self._parts.embedding(name)

    def agent(self, name: str | None = None, **overrides: Any) -> "Agent":
        """Return an agent.

        `overrides` are keywords of `Agent` that replace the file's settings, and `model` and `search` may be names in
        the file. With them the agent is a new one, which shares the app's models and connections.
        """
        return self._parts.agent(name, **overrides)

    def provider(self, name: str | None = None) -> "Provider":
        """Return a server's tools as a model gets them, under the same rules as the clients of `server`."""
        return self._parts.provider(name)

    def client(self, name: str | None = None) -> "Client":
        """Return a client of a server. Unless that is an API, it knows nothing of `allow`, `deny` and overrides."""
        return self._parts.client(name)

    @property
    def server(self) -> "Server | None":
        """What `ai.mcp.server` describes, or None. Add tools of your own to it as to any server."""
        if self.config.mcp.server is None:
            return None
        self._route.gateway.publish()
        return self._route.gateway.server

    @property
    def server_path(self) -> str | None:
        """The path of that server's HTTP endpoint, or None."""
        return self.config.mcp.server.base_path if self.config.mcp.server else None

    def asgi(self, app: Any = None) -> Any:
        """Return the server as an ASGI app, in front of `app` if one is given. With no server, that is `app` itself."""
        server, entry = self.server, self.config.mcp.server
        if server is not None and entry:
            return server.asgi(app, path=entry.base_path, sse_path=entry.sse_path, message_path=entry.message_path)
        if app is None:
            raise self.config.error("mcp", "has no `server`, so there is nothing to serve")
        return app

    async def reload(self) -> list[str]:
        """Read the files again, and serve what they say now. Return the changed keys that need a restart.

        Whatever has not changed stays the same object, with its connections. What has is closed once the server's
        running calls have ended. Raises `ConfigError` for a mistake. Then only who may use what is taken from the
        files, as far as they can be read. A reload goes on to its end even if its caller is cancelled.
        """
        return await asyncio.shield(self._audited_reload())

    async def _audited_reload(self) -> list[str]:
        try:
            unchanged = await self._reload()
        except Exception as error:
            self._audit_reload("failed", reason="bad_configuration" if isinstance(error, ConfigError) else "exception")
            raise
        self._audit_reload("ok", **{"needs_restart": unchanged} if unchanged else {})
        return unchanged

    def _audit_reload(self, outcome: str, **notes: Any) -> None:
        if gateway := self._route.made:
            file = str(self.files[0]) if self.files else None
            gateway.server._parts.observer.audit("reload", None, file, outcome, **notes)

    async def _reload(self) -> list[str]:
        while not self._reloading.acquire(blocking=False):  # Reloads may come from several threads and loops.
            await asyncio.sleep(0.01)
        try:
            try:
                loaded = await in_thread(self._read_again, self._read)
            except ConfigError:
                with contextlib.suppress(ConfigError):
                    if read := self._last_read.read_what_works:
                        await self._apply_rights(await in_thread(self._read_again, read))
                raise
            building = asyncio.ensure_future(in_thread(self._prepare, loaded))
            await asyncio.wait([building], timeout=_TO_BUILD)
            if not building.done() or building.exception():
                await self._apply_rights(loaded)
            await self._on_gateways_loop(self._switch(loaded, *await building))
            return self._needing_restart(loaded.config)
        finally:
            self._reloading.release()

    def _needing_restart(self, config: Config) -> list[str]:
        if (gateway := self._route.made) is None:
            return []
        from aifei.app.switching import needing_restart

        return needing_restart(gateway, config)

    def _read_again(self, read: Callable[[], Loaded]) -> Loaded:
        loaded = self._last_read = read()
        for change in self._amendments:
            change(loaded.config)
        return loaded

    def _prepare(self, loaded: Loaded) -> tuple[Parts, "Offering | None"]:
        parts = self._checked(self._parts.successor(loaded.config))
        return parts, self._route.made.prepare(parts) if self._route.made else None

    async def _apply_rights(self, loaded: Loaded) -> None:
        if gateway := self._route.made:
            from aifei.app.switching import apply_rights

            await self._on_gateways_loop(apply_rights(gateway, loaded.config))

    async def _on_gateways_loop(self, work: Coroutine[Any, Any, None]) -> None:
        loop = self._route.made.loop if self._route.made else None
        await (run_on(loop, work) if loop and loop is not asyncio.get_running_loop() else work)

    async def _switch(self, loaded: Loaded, parts: Parts, offering: "Offering | None") -> None:
        if gateway := self._route.made:
            from aifei.app.switching import serve

            await serve(gateway, offering or gateway.prepare(parts))
        parts.forget_earlier()
        kept = set(map(id, parts.closable()))
        replaced = [thing for thing in self._parts.closable() if id(thing) not in kept]
        self._parts, self.files = parts, loaded.files
        if replaced:
            self._retired += replaced
            spawn(self._retire(replaced))

    async def _retire(self, things: list[Any]) -> None:
        if self._route.made:
            await self._route.made.wait_for_calls()
        for error in await _close_all(things):
            _log.error("Closing failed", exc_info=error)
        closed = set(map(id, things))
        self._retired = [thing for thing in self._retired if id(thing) not in closed]

    async def close(self) -> None:
        """End the server, then every connection and child. If one fails the rest still end, and its error is raised."""
        route, things = self._route, self._parts.closable() + self._retired
        self._route = EntryRoute(lambda: self._parts, self._authorize, self.client_options)
        self._parts, self._retired = Parts(self.config, self.client_options, self._route), []
        errors: list[BaseException] = []
        try:
            errors += await _close_all([route])  # Its running calls need the others.
        finally:
            errors += await _close_all(things)
        for error in errors[1:]:
            _log.error("Closing failed", exc_info=error)
        if errors:
            raise errors[0]

    def close_sync(self) -> None:
        """Do as `close` does, from plain code."""
        run_blocking(self.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close_sync()

    def __repr__(self) -> str:
        return f"App({', '.join(map(str, self.files))})"


def route_of(app: App) -> EntryRoute:
    """Return how an app's entries are reached, for the command line."""
    return app._route


async def _close_all(things: Iterable[Any]) -> list[BaseException]:
    return list(filter(None, await asyncio.gather(*(thing.close() for thing in things), return_exceptions=True)))


def default_file() -> Path:
    """Return `./app.yml`, or `./app.yaml` if only that exists."""
    return next(filter(Path.exists, map(Path, ("app.yml", "app.yaml"))), Path("app.yml"))
