"""The command `serve`."""

import contextlib
import ipaddress
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from aifei.app import ConfigError
from aifei.app.changes import stamps
from aifei.app.guards import token_guard
from aifei.app.reloading import Reloader, pass_hangups_to_workers, when_usable
from aifei.app.remotes import require_usable
from aifei.app.schema import Config, ServerConfig
from aifei.cli import report, start_trace, verbose_option
from aifei.cli.log import serving_log
from aifei.cli.targets import Target, app_with, import_server, resolve, target_options
from aifei.cli.terminal import Misuse, note
from aifei.cli.workers import python_files, stop_on_signals, supervise

if TYPE_CHECKING:
    from aifei.mcp import Server

_METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


@dataclass(repr=False)
class Hosting:
    """What the command line says about serving HTTP. Each worker gets a copy."""

    path: str | None
    sse: bool
    token: str | None
    redis: str | None
    workers: int
    needs_guard: bool
    allow_origin: tuple[str, ...]
    allow_host: tuple[str, ...]
    tls: tuple[str, str] | None
    reload: bool
    verbose: bool
    log_format: str
    secret: str = field(default_factory=secrets.token_urlsafe)

    def __post_init__(self) -> None:
        if self.redis and "://" not in self.redis:
            raise Misuse("--redis takes a URL, such as redis://127.0.0.1:6379/0")

    def amend(self, config: Config) -> None:
        """Put the settings that logins depend on into a configuration, before its server is built."""
        if own := config.mcp.server:
            given = {"base_path": self.path, "redis": self.redis}
            config.mcp.server = own.changed(**{key: value for key, value in given.items() if value})

    def apply(self, server: "Server") -> None:
        """Configure a server. Raises `Misuse` if it would have two kinds of authentication, or needs one."""
        own = server.deployment
        if self.token and own.get("authorize"):
            raise Misuse("this server has authentication of its own; leave out --token-env")
        if self.needs_guard and not (self.token or own.get("authorize")):
            raise Misuse("anyone who can reach this address could use the server; add --token-env NAME, or --no-auth")
        server.configure(
            authorize=token_guard(self.token) if self.token else None,
            redis=self.redis,
            allowed_origins=[*own.get("allowed_origins", ()), *self.allow_origin],
            allowed_hosts=[*own.get("allowed_hosts", ()), *self.allow_host],
        )
        if self.workers > 1:
            from aifei.mcp.server.server import parts_of

            # As the server's `secret` it would encrypt people's keys, which the next run could then not read.
            parts_of(server).replay.workers_secret = self.secret
            shared = bool(server.deployment.get("redis"))
            server.configure(sessions=shared and own.get("sessions", True))


@click.command()
@target_options
@click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="Serve HTTP, not stdio.")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--unix-socket", metavar="PATH", help="Serve HTTP on a Unix socket, not on a port.")
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this PEM certificate.")
@click.option("--tls-key", metavar="FILE", help="Its key, if that is not in the same file.")
@click.option("--path", help="The endpoint.  [default: /mcp]")
@click.option("--sse", is_flag=True, help="Also serve legacy SSE, at /sse.")
@click.option("--token-env", metavar="NAME", help="Require the bearer token in this variable.")
@click.option("--no-auth", is_flag=True, help="Serve beyond loopback with no authentication.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="A web page's origin to admit.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A Host header to admit, as behind a proxy.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Processes on the one port.")
@click.option("--redis", metavar="URL", help="Share sessions and notifications between workers.")
@click.option("--reload", is_flag=True, help="Follow changes to the target's files.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="The log on stderr.")
@verbose_option
def serve(
    port: int | None, unix_socket: str | None, reload: bool, verbose: bool, log_format: str, **options: Any
) -> None:
    """Serve a server on stdio or HTTP.

    A configuration serves what its ai.mcp.server exposes, and another host's file all of its servers. Both are
    reloaded in place on SIGHUP. A command or a URL is bridged from its transport to this one, and an OpenAPI document
    is served as tools.
    """
    click.get_current_context().with_resource(serving_log(log_format))
    where = {key: options.pop(key) for key in ("target", "header", "env", "timeout", "protocol", "base_url")}
    if options.pop("user"):
        raise Misuse("--user does not go with serve, where each caller's token says who they are")
    sys.dont_write_bytecode |= reload  # Cached code is dated to the second, and edits come faster.
    if port is None and not unix_socket:
        for name in filter(options.get, options):
            raise Misuse(f"--{name.replace('_', '-')} is for HTTP; add --port")
        target = resolve(**where)
        if reload and not _reloads_in_place(target):
            from aifei.cli.relay import relay

            stop_on_signals()
            words = [word for word in sys.argv[1:] if word != "--reload"]
            return relay([sys.executable, "-B", "-P", "-m", "aifei", *words], _watcher(target, where))
        return _start(target, watch=reload).run()

    host = options.pop("host")
    if unix_socket and (host or port is not None):
        raise Misuse("--unix-socket takes the place of --host and --port")
    address, is_local = ("", True) if unix_socket else _address_of(host or "127.0.0.1", port)
    hosting = _hosting(options | {"log_format": log_format}, is_local=is_local, reload=reload, verbose=verbose)
    with _shared_metrics() if hosting.workers > 1 else contextlib.nullcontext():
        _serve_http(where, hosting, partial(_listen, address, port or 0, unix_socket))


def _address_of(host: str, port: int | None) -> tuple[str, bool]:
    """Return the address of a host, and whether only this machine can reach it."""
    try:
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][-1][0])
    except (OSError, UnicodeError) as error:
        raise Misuse(f"cannot listen on {host}: {error}") from None
    return address, ipaddress.ip_address(address).is_loopback


def _hosting(options: dict[str, Any], *, is_local: bool, reload: bool, verbose: bool) -> Hosting:
    from aifei.mcp.server.transports.http.listening import tls_context

    variable, certificate, key = (options.pop(name) for name in ("token_env", "tls_cert", "tls_key"))
    token = os.environ.get(variable, "").strip() if variable else None
    if token == "":
        raise Misuse("--token-env takes the name of a variable, and that variable is not set or is empty")
    if options["path"] and not options["path"].startswith("/"):
        raise Misuse("--path starts with /")
    if key and not certificate:
        raise Misuse("--tls-key needs --tls-cert")
    tls = (certificate, key or certificate) if certificate else None
    try:
        tls_context(tls)
    except ValueError as error:
        raise Misuse(str(error)) from None
    needs_guard = not (options.pop("no_auth") or is_local)
    options |= {"workers": options["workers"] or 1, "token": token, "tls": tls}
    return Hosting(**options, needs_guard=needs_guard, reload=reload, verbose=verbose)


@contextlib.contextmanager
def _shared_metrics() -> Iterator[None]:
    """Give the workers a folder in which their metrics add up. prometheus_client looks for it when it is imported."""
    stop_on_signals()
    with tempfile.TemporaryDirectory(prefix="aifei-metrics-", dir=os.environ.get(_METRICS_FOLDER) or None) as folder:
        os.environ[_METRICS_FOLDER] = folder
        yield


@contextlib.contextmanager
def _listen(address: str, port: int, unix_socket: str | None) -> Iterator[socket.socket]:
    from aifei.mcp.server.transports.http.listening import listen

    with contextlib.ExitStack() as stack:
        try:
            sock = stack.enter_context(listen(address, port, unix_socket))
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise Misuse(f"cannot listen on {unix_socket or f'{address}:{port}'}: {cause}") from None
        yield sock


def _serve_http(
    where: dict[str, Any], hosting: Hosting, listen: Callable[[], contextlib.AbstractContextManager[socket.socket]]
) -> None:
    target = resolve(**where)
    in_place = _reloads_in_place(target)
    restarts = hosting.reload and not in_place
    serves_here = hosting.workers == 1 and not restarts
    if in_place and not serves_here:
        pass_hangups_to_workers()
    run = _prepare(target, hosting, serves_here=serves_here, warn=True)
    with listen() as sock:
        if serves_here:
            return run(sock=sock)
        stop_on_signals()
        supervise(_work, (where, hosting, sock), hosting.workers, _watcher(target, where) if restarts else None)


def _watcher(target: Target, where: dict[str, Any]) -> Callable[[], object]:
    """Return a function whose value changes when the target has to be restarted."""
    own = target.app.files if target.app else [target.file] if target.entry and target.file else None

    def watch() -> object:
        return stamps(own or python_files(target.folder))

    if not target.entry:  # A Python file can be tried only by running it.
        return watch
    return when_usable(watch, lambda: build_server(resolve(**where)), note)


def _prepare(target: Target, hosting: Hosting, *, serves_here: bool, warn: bool = False) -> partial[None]:
    """Build and check the server, and return the function that serves it on a socket."""
    if target.app and not target.entry:
        target.app._amend(hosting.amend)
    server = _start(target, watch=hosting.reload) if serves_here else build_server(target)
    hosting.apply(server)
    own = (not target.entry and target.app and target.app.config.mcp.server) or ServerConfig()
    sse_path = own.sse_path or ("/sse" if hosting.sse else None)
    if hosting.workers > 1 and not server.deployment.get("redis"):
        if sse_path:
            raise Misuse("legacy SSE on several workers needs --redis")
        if warn:
            lost = "tasks, ctx.state, change notifications, and questions other than those of replay=True tools"
            apart = "Each worker also keeps its own rate counts, approvals and /admin"
            note(f"several workers without --redis turn off {lost}. {apart}", "warning", "yellow")
    paths = {"path": hosting.path or own.base_path, "sse_path": sse_path, "message_path": own.message_path}
    return partial(server.run_http, **paths, tls=hosting.tls)  # type: ignore[arg-type]


def _work(where: dict[str, Any], hosting: Hosting, sock: socket.socket) -> None:
    if hosting.verbose:
        start_trace()
    try:
        with serving_log(hosting.log_format):
            _prepare(resolve(**where), hosting, serves_here=True)(sock=sock)
    except Exception as error:
        sys.exit(report(error))


def _reloads_in_place(target: Target) -> bool:
    return bool(target.app and not target.entry)


def _start(target: Target, *, watch: bool) -> "Server":
    """Build the server that this process is about to run, and have a configuration follow its files."""
    reloader = Reloader(target.app, note, watch=watch) if target.app and _reloads_in_place(target) else None
    server = build_server(target)
    if reloader:
        reloader.start(server)
    return server


def build_server(target: Target) -> "Server":
    """Return the server that a target stands for. Raises `Misuse` or `ConfigError` if it cannot be built."""
    if target.entry:
        require_usable(target.entry)
        target.app = target.app or app_with(target.name, target.entry)
    if not target.app:
        return import_server(target)
    target.app._amend(target.apply_overrides)
    offer = _expose_one if target.entry else _expose_all if target.app.is_bare else _require_offer
    target.app._amend(partial(offer, target))
    target.app.client_options["on_stderr"] = note
    server = target.app.server
    assert server is not None
    return server


def _expose_one(target: Target, config: Config) -> None:
    """Serve one entry under its own names. The policies and the guard of the file's server hold for it."""
    entry, own = config.mcp.servers[target.name], config.mcp.server or ServerConfig(name=target.name)
    name = entry.prefix or target.name  # A rule may spell this in front of a tool's name.
    config.mcp.servers = {name: entry if entry.login.per_user else entry.changed(prefix="")}
    config.agents, config.mcp.server = {}, own.changed(expose=[name], functions=[], skills=[], files={}, ui={})


def _expose_all(target: Target, config: Config) -> None:
    """Serve every server of another host's file. One that cannot be used is named, and does not stop the others."""
    enabled = {name: entry for name, entry in config.mcp.servers.items() if not entry.disabled}
    usable = [name for name, entry in enabled.items() if not entry.problem]
    problems = [f"{name} is left out: {entry.problem}" for name, entry in enabled.items() if entry.problem]
    if not usable:
        raise ConfigError("; ".join(problems) or f"{target.file} exposes nothing, since it has no enabled server")
    for problem in problems:
        note(problem, "warning", "yellow")
    config.mcp.server = ServerConfig(name=target.name, expose=usable)


def _require_offer(target: Target, config: Config) -> None:
    is_reload = target.app is not None and config is not target.app.config  # It may take away the last server.
    if not (config.mcp.server and (config.mcp.server.offers_something or is_reload)):
        names = ", ".join([name for name, it in config.mcp.servers.items() if not it.disabled] + list(config.agents))
        raise ConfigError(f"{target.file} exposes nothing; name what to serve, as in ai.mcp.server.expose: [{names}]")
