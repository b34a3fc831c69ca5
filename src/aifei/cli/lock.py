"""`aifei lock`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from aifei.app import App
from aifei.app.changes import fingerprint
from aifei.app.guards import named_user
from aifei.app.registry import default_file, route_of
from aifei.app.schema import Config, RemoteConfig
from aifei.cli.session import run, verbose_option
from aifei.cli.targets import Target, import_server, overrides_of, resolve, timeout_option
from aifei.cli.terminal import Misuse, Unreachable, note
from aifei.mcp import McpError, ToolError, User
from aifei.mcp.protocol.reasons import Reason, reason_of
from aifei.mcp.server.core.exchange import CallState, Exchange
from aifei.mcp.server.core.session import NoChannel
from aifei.mcp.server.gateway.offer import definitions_in
from aifei.mcp.server.gateway.remote import RemoteSource
from aifei.mcp.server.lock.changes import Change, Definition
from aifei.mcp.server.lock.file import VERSION, Lock, Locked, being_written, lock_text, read_lock
from aifei.mcp.server.lock.holding import has_search, judge
from aifei.mcp.server.lock.secrets import without_matches, without_secrets
from aifei.mcp.server.openapi.api import Api
from aifei.mcp.server.openapi.fetched import FetchedApi
from aifei.mcp.server.openapi.locked import definitions_of
from aifei.mcp.server.server import parts_of
from aifei.mcp.server.source_options import as_patterns
from aifei.redaction import SHORTEST, Secrets, credentials_among, credentials_in_command
from aifei.spelling import suggest
from aifei.storage import write_atomically

if TYPE_CHECKING:
    from aifei.mcp.server.catalog.catalog import Catalog
    from aifei.mcp.server.catalog.source import Source


@click.command()
@click.argument("config", required=False)
@click.option("--user", multiple=True, metavar="NAME", help="List per-user upstreams as this named user only.")
@click.option("--skip", multiple=True, metavar="NAME", help="Leave this upstream unlocked.")
@timeout_option
@verbose_option
def lock(
    config: str | None, user: tuple[str, ...], skip: tuple[str, ...], timeout: float | None, verbose: bool
) -> None:
    """Write what the upstreams list to a lock.

    CONFIG is ./app.yml unless given, and its lock is app.lock beside it. It may also be Python that holds a
    Server(lock=path). Nothing is written unless every upstream answers.
    """
    target = resolve(config or str(default_file()), timeout=timeout)
    if target.entry:
        raise Misuse("lock takes a whole configuration, or Python that holds a Server(lock=path)")
    if target.app:
        file = target.app.config.lock_file
        assert file
        _refuse_other_file(file)
        new = lock_of(target, verbose, user, skip)
    else:
        file, new = _lock_of_python(target, skip)
        _refuse_other_file(file)
    file.touch()  # So it gets the usual permissions, which the new file keeps.
    write_atomically(file, lock_text(new).encode(), keep_mode=True)
    tools = sum(len(it.tools) for it in new.upstreams.values())
    note(f"{file} (upstreams: {len(new.upstreams)}, tools: {tools})", "wrote", "cyan")


def _refuse_other_file(file: Path) -> None:
    if file.exists() and (data := file.read_bytes()).strip() and b"lockVersion" not in data:
        raise Misuse(f"{file} is not a lock of aifei's, so it is not replaced")


def lock_of(target: Target, verbose: bool, users: Sequence[str] = (), skip: Collection[str] | None = None) -> Lock:
    """Ask each upstream of a configuration what it lists. Without `skip`, those that are unlocked now stay so."""
    app = target.app
    assert app
    if skip is None and (file := app.config.lock_file):
        with contextlib.suppress(ValueError):
            skip = [name for name in read_lock(file).unlocked if name in app.config.mcp.servers]
    unlocked = _known(skip or (), app.config.mcp.servers, "server")
    names = [name for name in ([target.name] if target.entry else app.provider_names) if name not in unlocked]
    askers = {name: _askers(name, app.config, users) for name in names}
    redact = as_patterns(app.config.mcp.server.option("redact") if app.config.mcp.server else None)
    app._amend(lambda config: config.use_lock_file(None))
    app._amend(target.apply_overrides)

    async def work() -> dict[str, Locked]:
        async with app:
            route = route_of(app)
            sources = {name: route.source(name) for name in names}
            await route.gateway.server.__aenter__()  # The app closes it.
            return await _all_locked({name: (it, askers[name]) for name, it in sources.items() if it}, redact)

    app.client_options |= {"on_stderr": note if verbose else None}
    return _blanked(Lock(VERSION, run(work()), unlocked), _named_values(app.config))


def _lock_of_python(target: Target, skip: Collection[str]) -> tuple[Path, Lock]:
    with being_written():
        server = import_server(target)
    parts = parts_of(server)
    if parts.catalog.lock_file is None:
        raise Misuse(f"the server in {target.label} names no lock; give it Server(lock=path)")

    async def work() -> Lock:
        async with server:
            sources = upstreams_in(parts.catalog)
            names = [str(source.upstream) for source in sources]
            if twice := [name for name in names if names.count(name) > 1]:
                raise Misuse(f"two upstreams are named {twice[0]!r}; give each a `name` of its own")
            unlocked = _known(skip, names, "upstream")
            wanted = {name: (it, [None]) for name, it in zip(names, sources, strict=True) if name not in unlocked}
            return Lock(VERSION, await _all_locked(wanted, as_patterns(parts.options.get("redact"))), unlocked)

    with asyncio.Runner(loop_factory=parts.lifecycle.make_loop) as runner:
        return parts.catalog.lock_file, _blanked(run(work(), runner), iter(()))


def upstreams_in(catalog: "Catalog") -> "list[Source]":
    """Return the sources that can be locked: the servers behind a client, and the APIs."""
    return [it for it in catalog.all_sources if isinstance(it, RemoteSource | Api | FetchedApi)]


def _known(names: Collection[str], known: Collection[str], noun: str) -> list[str]:
    for name in names:
        if name not in known:
            raise Misuse(f"no {noun} is named {name!r}; {suggest(name, known)}")
    return sorted(set(names))


def _askers(name: str, config: Config, users: Sequence[str]) -> Sequence[User | None]:
    """Return those as whom an upstream is listed. An API's document is the same for all."""
    entry, guard = config.mcp.servers[name], config.mcp.server and config.mcp.server.auth
    named = guard.enabled_users if guard else {}
    chosen = _known(users, named, "user") or sorted(named)
    if entry.is_api or not entry.is_per_user:
        return [None]
    if not (guard and chosen):
        raise Misuse(f"{name} has a credential for each user; add a named user who has one, or use --skip {name}")
    return [named_user(guard, user) for user in chosen]


async def _all_locked(
    wanted: "Mapping[str, tuple[Source, Sequence[User | None]]]", redact: list[str]
) -> dict[str, Locked]:
    logging.getLogger("aifei.mcp.outages").disabled = True  # The command reports a failure itself.
    outcomes = await asyncio.gather(*(_locked(*it) for it in wanted.values()), return_exceptions=True)
    found = {}
    for name, outcome in zip(wanted, outcomes, strict=True):
        if isinstance(outcome, ToolError) and reason_of(outcome) is Reason.CREDENTIAL_NEEDED:
            raise Unreachable(
                f"{name} has a credential for each user, and none of those asked has one. Give a named user theirs "
                f"(a key is entered at /account of the running gateway), or use --skip {name}. The cause: {outcome}"
            )
        if isinstance(outcome, McpError | ToolError):
            raise Unreachable(f"{name}: {outcome}")
        if isinstance(outcome, BaseException):
            raise outcome
        if has_search(outcome):
            raise Misuse(f"{name} has search, which would get around a lock; lock it there, and use --skip {name}")
        found[name] = _redacted(outcome, wanted[name][0], redact)
    return found


def _redacted(locked: Locked, source: Any, common: list[str]) -> Locked:
    """Blank what the server's and the source's `redact` match."""
    if not (given := common + as_patterns(source.rules.shared.settings.get("redact"))):
        return locked
    from aifei.redaction.patterns import Patterns

    return msgspec.convert(without_matches(msgspec.to_builtins(locked), Patterns(given)), Locked)


async def changes_for_users(
    config: str | None, name: str, locked: Locked, timeout: float | None
) -> list[Change] | None:
    """Return how a per-user upstream differs from its lock for any named user, or None if none has a credential."""
    app = App.load(config)
    app._amend(lambda config: config.use_lock_file(None))
    app._amend(Target(name, app.config.mcp.servers[name], app, overrides=overrides_of(timeout)).apply_overrides)
    async with app:
        try:
            users, route = _askers(name, app.config, ()), route_of(app)
            source = route.source(name)
            assert source
            await route.gateway.server.__aenter__()  # The app closes it.
            listings = await _listed_to(source, users)
        except Misuse:
            return None
        except ToolError:
            if _has_failed(source):
                raise
            return None
    changes = dict.fromkeys(change for listed in listings.values() for change in judge(locked, listed).changes)
    return [change for change in changes if change.kind != "removed"]  # A user may be listed less than the lock has.


async def _listed_to(source: "Source", users: Sequence[User | None]) -> dict[str, Locked]:
    """Return what each user is listed, by their id. One who has no credential for the upstream is passed over."""
    found, failures = {}, []
    for user in users:
        try:
            found[user.id if user else ""] = await listed_now(source, user)
        except ToolError as error:
            if user is None or _has_failed(source):
                raise
            failures.append(error)
    if not found:
        raise failures[0]
    return found


def _has_failed(source: object) -> bool:
    return any(connection.failure for connection in getattr(source, "connections", ()))


async def _locked(source: "Source", users: Sequence[User | None]) -> Locked:
    """Return all that any of these users is listed."""
    by_user = await _listed_to(source, users)
    found = list(by_user.values())
    tools: dict[str, Definition] = {}
    prompts: dict[str, Definition] = {}
    for listed in found:
        differing = [repr(name) for name, it in listed.tools.items() if tools.setdefault(name, it) != it]
        differing += [repr(name) for name, it in listed.prompts.items() if prompts.setdefault(name, it) != it]
        if differing or listed.instructions != found[0].instructions:  # One user's words may hold that user's data.
            what = differing[0] if differing else "its instructions"
            raise Misuse(f"{source.upstream} words {what} differently for each user; say whose all get, with --user")
    has_resources = any(listed.has_resources for listed in found)
    listed_to: dict[str, list[str]] = {}
    for id, listed in sorted(by_user.items()):
        for label in (*listed.tools, *(f"prompt {name}" for name in listed.prompts)):
            listed_to.setdefault(label, []).append(id)
    only_for = {label: ids for label, ids in listed_to.items() if len(ids) < len(found)}
    return msgspec.structs.replace(
        found[0], tools=tools, prompts=prompts, has_resources=has_resources, only_for=only_for
    )


async def listed_now(source: Any, user: User | None) -> Locked:
    """Return what a mount or an API lists, before any rule or lock. Raises why it cannot be asked."""
    source.wake()
    await (source.read() if isinstance(source, FetchedApi) else source.wait("tools", None))
    if source.failure:
        raise source.failure
    if not isinstance(source, RemoteSource):
        return Locked(tools=definitions_of(source.tools).tools)
    exchange = Exchange.on_behalf_of(CallState(0, "tools/list", NoChannel(None), user, None), source.upstream)
    lists = (await source.offer_for(exchange, for_call=True)).live
    said, has_resources = definitions_in(lists), bool(lists.resources or lists.resource_templates or lists.skills)
    return Locked(said.instructions, said.prompts, said.tools, lists.extensions, lists.experimental, has_resources)


def _named_values(config: Config) -> Iterator[tuple[str, Any]]:
    """Yield each value that a configuration gives its upstreams, under a name that tells whether it is secret."""
    guard = config.mcp.server and config.mcp.server.auth
    for entry in config.mcp.servers.values():
        yield from _values_of(entry)
        templates = str(fingerprint({"headers": entry.headers, "credentials": entry.credentials}))
        for user in guard.enabled_users.values() if guard else ():
            yield from (("secret" if name in templates else name, value) for name, value in user.claims.items())


def _values_of(entry: RemoteConfig) -> Iterator[tuple[str, Any]]:
    yield from (*entry.env.items(), *(entry.headers or {}).items(), *entry.login.given().items())
    yield from (("credential", value) for value in (entry.credentials or {}).values())
    yield from (("credential", value) for value in credentials_in_command([*(entry.command or ()), *entry.args]))
    yield from (("", str(address or "")) for address in (entry.url, entry.openapi))


def _blanked(new: Lock, named: Iterator[tuple[str, Any]]) -> Lock:
    # Each upstream's own short credentials are gone already. Those of another would match its words by chance.
    secrets = Secrets(it for it in credentials_among([*named, *os.environ.items()]) if len(it) >= SHORTEST)
    upstreams = {name: without_secrets(msgspec.to_builtins(it), secrets) for name, it in new.upstreams.items()}
    return Lock(VERSION, msgspec.convert(upstreams, dict[str, Locked]), new.unlocked)
