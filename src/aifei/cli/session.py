"""Connecting to a target, with a person at the terminal."""

import asyncio
import contextlib
import functools
import logging
import signal
import sys
from collections.abc import AsyncIterator, Coroutine, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import click

from aifei.app import App
from aifei.app.registry import route_of
from aifei.app.remotes import make_client, require_usable
from aifei.app.schema import Config, RemoteConfig
from aifei.app.sections import section_like
from aifei.cli import questions
from aifei.cli import verbose_option as verbose_option
from aifei.cli.targets import Target, app_with, blaming, load_server
from aifei.cli.terminal import Misuse, note, show_progress
from aifei.concurrency import new_loop
from aifei.functions import to_json
from aifei.functions.names import shown_prefix
from aifei.mcp import Client, Implementation, LogMessage, RequestTimeout, Server, Tool
from aifei.mcp.client.client import router_of
from aifei.mcp.client.options import ClientOptions
from aifei.mcp.client.requests import Requests
from aifei.mcp.protocol.types import TOOLS, Listing
from aifei.options import defaults_of
from aifei.spelling import suggest

if TYPE_CHECKING:
    from aifei.mcp.server.catalog.source import Source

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
    source: "Source | None" = None  # The mount or API that the client gets, if it goes through a configuration.

    async def listed(self, listing: Listing) -> list[Any]:
        """List all of one kind, under the server's own names. A kind that the server does not declare is empty."""
        return await router_of(self.client).run(Requests.list_declared, listing)

    async def tools(self) -> list[Tool]:
        """List the tools."""
        return await self.listed(TOOLS)

    @property
    def introduction(self) -> tuple[Implementation | None, str | None]:
        """The server's name and version, and the revision that it speaks. An entry's are its upstream's."""
        upstream = next(iter(getattr(self.source, "connections", ())), None)
        client = upstream.client if upstream else self.client
        info = (
            Implementation(self.source.upstream or "", "0.0.0") if self.source and not upstream else client.server_info
        )
        return info, client.protocol_version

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
    async with opened(target, verbose), connect_to_one(target, name, verbose, item) as remote:
        yield remote


@contextlib.asynccontextmanager
async def opened(target: Target, verbose: bool) -> AsyncIterator[None]:
    """Get a target's configuration ready for `connect_to_one`, and close it afterwards."""
    if target.entry and target.entry.is_api:
        target.app = target.app or app_with(target.name, target.entry)
    if app := target.app:
        app.client_options |= {"on_stderr": note if verbose else None}
        if entries := entries_of(target):
            app._amend(target.apply_overrides)
            # The command reports such a failure itself, unless the connection is one user's own.
            logging.getLogger("aifei.mcp.outages").disabled = not any(it.is_per_user for it in entries.values())
        if not target.user and (own := app.config.mcp.server) and own.auth and own.auth.users:
            note("acting as no user, who has no scopes and no credentials; --user NAME acts as one")
    async with app or contextlib.nullcontext():
        yield


@contextlib.asynccontextmanager
async def connect_to_one(target: Target, name: str, verbose: bool = False, item: str = "") -> AsyncIterator[Remote]:
    """Connect to one server of a target that has been `opened`."""
    options = client_options(verbose)
    async with contextlib.AsyncExitStack() as stack:
        if (entry := entries_of(target).get(name)) and target.app:
            remote = await _entry(target, target.app, name, entry, options)
        elif entry:  # A bare URL or command has no rules.
            with entry.blamed():
                remote = Remote(make_client(entry.changed(**target.overrides), **options, name=name))
        else:
            if target.app:
                server = await _gateway(target, target.app, item)
            else:
                server = await load_server(target)
                with blaming(target):  # Its lifespan runs here.
                    await stack.enter_async_context(server)
            options.pop("on_stderr", None)
            settings = {key.removeprefix("request_"): value for key, value in target.overrides.items()}
            remote = Remote(Client.local(server, user=target.user, **options, **settings))
        await stack.enter_async_context(remote.client)
        yield remote


async def _entry(target: Target, app: App, name: str, entry: RemoteConfig, options: dict[str, Any]) -> Remote:
    """Reach one entry through its configuration's server. Raises the cause if the entry cannot be reached."""
    require_usable(entry)
    if entry.is_per_user and not target.user:
        raise entry.error("", "has a credential for each user; say whose with --user NAME")
    route = route_of(app)
    source = route.source(name)
    await route.gateway.server.__aenter__()  # The app closes it.
    for failure in (await route.gateway.server.wait_for_upstreams([name])).values():
        raise failure
    prefix = "" if target.entry else shown_prefix(entry.prefix or name)
    return Remote(route.client(name, entry, target.user, **options), prefix, source)


async def _gateway(target: Target, app: App, item: str) -> Server:
    """Return a configuration's server once its upstreams have answered, since a command lists only once."""
    app.client_options |= {key: value for key, value in target.overrides.items() if key == "start_timeout"}
    names = upstreams_of(target, item)
    usual = defaults_of(ClientOptions)["start_timeout"]
    if waits := [
        entry.option("start_timeout") or usual for entry in names.values() if target.user and entry.is_per_user
    ]:
        # A user's own connection is opened by their first listing, so that listing has to wait for it.
        app._amend(functools.partial(_let_listings_wait, target.overrides.get("start_timeout") or max(waits)))
    server = app.server
    assert server is not None
    for name, outcome in (await server.wait_for_upstreams(names)).items():
        if isinstance(outcome, RequestTimeout):  # The gateway itself reports one that fails quickly.
            note(f"{name}: {outcome}", "warning", "yellow")
    return server


def _let_listings_wait(seconds: float, config: Config) -> None:
    if own := config.mcp.server:
        from aifei.mcp import Limits

        limits = own.option("limits") or section_like(Limits)()
        config.mcp.server = own.changed(limits=limits.changed(mount_wait=seconds))


def owner_of(target: Target, name: str) -> tuple[str, str]:
    """Return the server that has a tool or prompt, and its name there. The others need not be started."""
    entries = {} if target.entry else entries_of(target)
    prefixes = {shown_prefix(entry.prefix or server): server for server, entry in entries.items()}
    for prefix in sorted(prefixes, key=len, reverse=True):
        if name.startswith(prefix):
            return prefixes[prefix], name.removeprefix(prefix)
    if len(prefixes) > 1:
        raise Misuse(f"put the server's name first: {' or '.join(prefix + name for prefix in prefixes)}")
    return next(iter(prefixes.values()), target.name), name
