"""Connecting to a target, with a person at the terminal."""

import asyncio
import contextlib
import functools
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import click
import msgspec

from aifei.app.remotes import START_TIMEOUT, local_client, make_bridge, make_client
from aifei.app.schema import Config, LimitsConfig, RemoteConfig
from aifei.cli import questions
from aifei.cli import verbose_option as verbose_option
from aifei.cli.targets import Target, blaming, import_server
from aifei.cli.terminal import Misuse, note, show_progress
from aifei.concurrency import new_loop
from aifei.functions import to_json
from aifei.functions.names import shown_prefix
from aifei.mcp import Client, LogMessage, RequestTimeout, Server, Tool
from aifei.mcp.protocol.types import TOOLS
from aifei.spelling import suggest

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def run(work: Coroutine[Any, Any, T], runner: asyncio.Runner | None = None) -> T:
    """Run a command's work. Ctrl-C and SIGTERM cancel it, so that it ends its children on the way out."""

    async def guarded() -> T:
        task = asyncio.current_task()
        assert task
        with contextlib.suppress(NotImplementedError):  # Windows has no such handlers.
            task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await work

    quiet = contextlib.redirect_stdout(sys.stderr)  # A tool's print() is not the result.
    try:
        with contextlib.nullcontext(runner) if runner else asyncio.Runner(loop_factory=new_loop) as running, quiet:
            return running.run(guarded())
    except asyncio.CancelledError:
        raise click.Abort from None
    finally:
        show_progress(None)


def client_options(verbose: bool) -> dict[str, Any]:
    """Return the keywords of a `Client` that show its logs and questions on the terminal."""

    def on_log(message: LogMessage) -> None:
        if verbose or message.level != "debug":
            note(message.data if isinstance(message.data, str) else to_json(message.data).decode(), message.level)

    return {"on_log": on_log, "on_elicit": questions.elicit} | ({"on_stderr": note} if verbose else {})


@dataclass
class Remote:
    """One server of a target. Where there are several, names carry its prefix, as they would behind a gateway."""

    client: Client
    prefix: str = ""
    admits: Callable[[str], bool] = bool

    async def tools(self) -> list[Tool]:
        """List the tools that the entry allows, under the server's own names."""
        return [tool for tool in await self.client.list_all(TOOLS) if self.admits(tool.name)]

    def unknown(self, kind: str, typed: str, known: Iterable[str]) -> Misuse:
        """Return the error for a name that the server does not have."""
        return Misuse(f"no {kind} is named {typed!r}; {suggest(typed, (self.prefix + name for name in known))}")


def entries_of(target: Target) -> dict[str, RemoteConfig]:
    """Return the servers that a target stands for. There are none if it is a server in this process."""
    if target.entry:
        return {target.name: target.entry}
    own = target.app and target.app.config.mcp.server
    if not target.app or (own and own.offers_something):
        return {}
    if not target.app.provider_names:
        raise Misuse(f"{target.file} names no server that is enabled")
    return {name: target.app.config.mcp.servers[name] for name in target.app.provider_names}


def upstreams_of(target: Target, item: str) -> dict[str, RemoteConfig]:
    """Return the servers behind a gateway that may have this tool or prompt, or all of them if `item` is empty."""
    if not (target.app and (mcp := target.app.config.mcp).server):
        return {}
    exposed = {name: mcp.servers[name] for name in target.app.provider_names if name in mcp.server.expose}
    return {n: entry for n, entry in exposed.items() if not item or item.startswith(shown_prefix(entry.prefix_for(n)))}


@contextlib.asynccontextmanager
async def connect(target: Target, name: str, verbose: bool = False, item: str = "") -> AsyncIterator[Remote]:
    """Connect to a target. `name` is one of its `entries_of`, and `item` the one tool or prompt that is wanted."""
    options = client_options(verbose)
    async with contextlib.AsyncExitStack() as stack:
        if entry := entries_of(target).get(name):
            entry = msgspec.structs.replace(entry, **target.overrides)
            with entry.blamed():
                client = await _client_of(name, entry, target, options, stack)
            admits = entry.name_filter(name)
            remote = Remote(client, "" if target.entry else admits.prefix, admits)
        else:
            if target.app:
                await stack.enter_async_context(target.app)
                server = await _gateway(target, verbose, item)
            else:
                server = import_server(target)
                with blaming(target):  # Its lifespan runs here.
                    await stack.enter_async_context(server)
            options.pop("on_stderr", None)
            settings = {key.removeprefix("request_"): value for key, value in target.overrides.items()}
            remote = Remote(Client.local(server, user=target.user, **options, **settings))
        await stack.enter_async_context(remote.client)
        yield remote


async def _client_of(
    name: str, entry: RemoteConfig, target: Target, options: dict[str, Any], stack: contextlib.AsyncExitStack
) -> Client:
    if entry.is_per_user and not target.user and not entry.login.per_user:
        raise entry.error("", "has a credential for each user; say whose with --user NAME")
    if not (entry.is_reshaped or entry.is_per_user):
        return make_client(entry, **options, name=name)
    bridge = await stack.enter_async_context(make_bridge(name, entry, **options))
    for failure in (await bridge.wait_for_upstreams()).values():
        raise failure
    return local_client(bridge, entry, **options, name=name, user=target.user)


async def _gateway(target: Target, verbose: bool, item: str) -> Server:
    """Return a configuration's server once its upstreams have answered, since a command lists only once."""
    app = target.app
    assert app
    app.client_options |= {"on_stderr": note if verbose else None}
    app.client_options |= {key: value for key, value in target.overrides.items() if key == "start_timeout"}
    names = upstreams_of(target, item)
    if waits := [entry.start_timeout or START_TIMEOUT for entry in names.values() if target.user and entry.is_per_user]:
        # A user's own connection is opened by their first listing, so that listing has to wait for it.
        app.amend(functools.partial(_let_listings_wait, target.overrides.get("start_timeout") or max(waits)))
    server = app.server
    assert server is not None
    if not target.user and (own := app.config.mcp.server) and own.auth and own.auth.users:
        note("acting as no user, who has no scopes and no credentials; --user NAME acts as one")
    for name, outcome in (await server.wait_for_upstreams(names)).items():
        if isinstance(outcome, RequestTimeout):  # The gateway itself reports one that fails quickly.
            note(f"{name}: {outcome}", "warning", "yellow")
    return server


def _let_listings_wait(seconds: float, config: Config) -> None:
    if own := config.mcp.server:
        own.limits = msgspec.structs.replace(own.limits or LimitsConfig(), mount_wait=seconds)


def owner_of(target: Target, name: str) -> tuple[str, str]:
    """Return the server that has a tool or prompt, and its name there. The others need not be started."""
    entries = {} if target.entry else entries_of(target)
    prefixes = {entry.name_filter(server).prefix: server for server, entry in entries.items()}
    for prefix in sorted(prefixes, key=len, reverse=True):
        if name.startswith(prefix):
            return prefixes[prefix], name.removeprefix(prefix)
    if len(prefixes) > 1:
        raise Misuse(f"put the server's name first: {' or '.join(prefix + name for prefix in prefixes)}")
    return next(iter(prefixes.values()), target.name), name
