"""What a TARGET word stands for."""

import asyncio
import contextlib
import functools
import importlib
import inspect
import itertools
import math
import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from aifei.app import App, ConfigError
from aifei.app.binding import split_command
from aifei.app.config import Loaded
from aifei.app.imports import import_file
from aifei.app.registry import default_file
from aifei.app.schema import Config, McpConfig, RemoteConfig
from aifei.app.sections import Command, Place
from aifei.cli.terminal import Misuse, note
from aifei.mcp.protocol.versions import SUPPORTED_VERSIONS
from aifei.spelling import suggest

if TYPE_CHECKING:
    from aifei.mcp import Server, User

_FILE = re.compile(r"(?i)(.+\.(py|ya?ml|jsonc?|toml|code-workspace))(?::(.+))?")
# These programs run another one, whose name is among their arguments.
_LAUNCHER = re.compile(
    r"(?i)npx|bunx|pnpm|yarn|npm|uvx?|pipx|node|bun|deno|tsx|python.*|py|java|dotnet|go|docker|podman|(ba)?sh|cmd"
)
_LAUNCHER_WORDS = ("run", "dlx", "exec", "tool", "/c")
_OPTIONS_WITH_VALUES = (
    *("-e", "--env", "--env-file", "-v", "--volume", "--mount", "--name", "--network", "-w", "-p", "-cp"),
    *("--package", "--from", "--with", "--directory", "--project", "--python"),
)


@dataclass
class Target:
    """What a command works on: one server or API, a configuration, or a server in Python."""

    name: str
    entry: RemoteConfig | None = None  # One server or API that we can be the client of.
    app: App | None = None  # A configuration. With `entry`, it is the one that the entry is from.
    file: Path | None = None  # That configuration, an OpenAPI document, or a Python file.
    module: str = ""
    attribute: str = ""
    overrides: dict[str, Any] = field(default_factory=dict)  # What the command line says for each server.
    user: "User | None" = None  # The configuration's named user that the command acts as.

    @property
    def label(self) -> str:
        """What an error calls its file or module."""
        return self.file.name if self.file else self.module

    @property
    def folder(self) -> str:
        """The folder of the user's own code."""
        return str(self.file.parent) if self.file else os.getcwd()

    def apply_overrides(self, config: Config) -> None:
        """Put what the command line says into each server of a configuration."""
        servers = config.mcp.servers | ({self.name: self.entry} if self.entry else {})
        config.mcp.servers = {name: it.changed(**self.overrides) for name, it in servers.items()}


def app_with(name: str, entry: RemoteConfig) -> App:
    """Return an app that has one entry, and nothing else."""
    return App(lambda: Loaded(Config(mcp=McpConfig(servers={name: entry})), [], is_bare=True))


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError("expected a number of seconds, more than 0")
    return float(text)


timeout_option = click.option("--timeout", type=_seconds, metavar="SECONDS", help="Silence to allow a server.")


def overrides_of(timeout: float | None, protocol: str | None = None) -> dict[str, Any]:
    """Return the keys of a server's entry that `--timeout` and `--protocol` replace."""
    given = {"request_timeout": timeout, "start_timeout": timeout, "protocol": protocol}
    return {key: value for key, value in given.items() if value}


def target_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add TARGET to a command, and the options that say how to reach it. `resolve` takes them all."""
    for option in (
        click.option("--user", metavar="NAME", help="Act as one of a configuration's named users."),
        click.option("--base-url", metavar="URL", help="Where the API of an OpenAPI document is."),
        click.option("--protocol", metavar="REVISION", help="Speak only this revision of MCP."),
        timeout_option,
        click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for the server."),
        click.option("-H", "--header", multiple=True, metavar="'NAME: VALUE'", help="A header for a URL or an API."),
        click.argument("target"),
    ):
        command = option(command)
    return command


def resolve(
    target: str,
    header: tuple[str, ...] = (),
    env: tuple[str, ...] = (),
    timeout: float | None = None,
    protocol: str | None = None,
    base_url: str | None = None,
    user: str | None = None,
) -> Target:
    """Return what a TARGET stands for. Raises `Misuse` if it is nothing, or an option does not fit it."""
    if not all(re.fullmatch(r"[\w-]+:[^\r\n]*", line) for line in header):
        raise Misuse("write a header as 'Name: value'")
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in header)}
    found = _identify(target.strip(), headers)
    if protocol and protocol not in SUPPORTED_VERSIONS:
        raise Misuse(f"--protocol is one of {', '.join(SUPPORTED_VERSIONS)}")
    found.overrides, found.user = overrides_of(timeout, protocol), _named_user(found, user) if user else None
    entry = found.entry
    if header and not (entry and (entry.url or entry.is_api)):
        raise Misuse("--header needs a TARGET that is one server at a URL, or an API")
    if base_url and not (entry and entry.is_api):
        raise Misuse("--base-url needs a TARGET that is an OpenAPI document")
    if not (entry or found.app):
        os.environ.update(variables(env))  # Python runs in this process.
    elif env and not (entry and entry.command):
        raise Misuse("--env needs a TARGET that is Python or one command")
    if entry:
        replaced = {name.lower() for name in headers}
        headers |= {name: value for name, value in (entry.headers or {}).items() if name.lower() not in replaced}
        changes = {"headers": headers or None, "env": {**entry.env, **variables(env)}}
        found.entry = entry.changed(**changes, **({"base_url": base_url} if base_url else {}))
    return found


def _named_user(target: Target, name: str) -> "User":
    from aifei.app.guards import named_user

    own = target.app and target.app.config.mcp.server
    if not (own and own.auth and own.auth.users):
        raise Misuse("--user needs a TARGET that is a configuration with ai.mcp.server.auth.users")
    if name not in own.auth.enabled_users:
        raise Misuse(f"no user is named {name!r}; {suggest(name, own.auth.enabled_users)}")
    own.auth.enabled_users[name].require_variables()
    return named_user(own.auth, name)


def variables(words: tuple[str, ...] | list[str]) -> dict[str, str]:
    """Return the variables that words such as NAME=value stand for. A bare NAME passes on ours."""
    for word in words:
        if word.startswith("="):
            raise Misuse("write a variable as NAME=value")
        if "=" not in word and word not in os.environ:
            raise Misuse(f"the variable {word} is not set")
    return {name: value if given else os.environ[name] for name, given, value in (w.partition("=") for w in words)}


def is_python(text: str) -> bool:
    """Tell whether a word has the form of a Python target: `server.py`, `server.py:name` or `package:name`."""
    file = _FILE.fullmatch(text)
    return file[2].lower() == "py" if file else re.fullmatch(r"\w[\w.]*:\w+", text) is not None


def _is_api(place: str, headers: dict[str, str]) -> bool:
    from aifei.mcp.server.openapi.loading import is_openapi

    return is_openapi(place, headers)


def _at_url(text: str, headers: dict[str, str]) -> Target:
    try:
        host = urlsplit(text).hostname
    except ValueError:
        host = None
    if not host:
        raise Misuse("the URL has no valid host")
    # The usual paths of MCP save the request that tells.
    if not re.fullmatch(r"(.*/(mcp|sse))?/?", urlsplit(text).path) and _is_api(text, headers):
        return Target(host, RemoteConfig(openapi=Place(text)))
    return Target(host, RemoteConfig(url=text))


def _in_file(file: str, ending: str, name: str | None, headers: dict[str, str]) -> Target:
    if not os.path.isfile(file):
        nearby = Path(file).parent.glob(f"*.{ending}")
        raise Misuse(f"{file}: no such file; {suggest(file, map(str, nearby))}".removesuffix("; there are none"))
    if ending.lower() == "py":
        return Target(Path(file).stem, file=Path(file).absolute(), attribute=name or "")
    if not name and _is_api(file, headers):
        return Target(Path(file).stem, RemoteConfig(openapi=Place(file)), file=Path(file).absolute())
    return _in_config(Path(file), name)


def _identify(text: str, headers: dict[str, str]) -> Target:
    if re.match(r"(?i)https?://", text):
        return _at_url(text, headers)
    is_word = len(text.split()) == 1
    if (match := _FILE.fullmatch(text)) and (os.path.isfile(file := os.path.expanduser(match[1])) or is_word):
        return _in_file(file, match[2], match[3], headers)
    names: list[str] = []
    if is_word and default_file().exists():
        try:
            names = list(App.load().config.mcp.servers)
        except ConfigError as error:  # It may be another program's app.yml.
            if ":" not in text and not shutil.which(text):
                raise
            note(str(error), "warning", "yellow")
        if text in names:
            return _in_config(default_file(), text)
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", text):
        raise Misuse(f"a URL starts with its scheme: http://{text}")
    if match := re.fullmatch(r"(\w[\w.]*):(\w+)", text):
        return Target(match[1].rpartition(".")[2], module=match[1], attribute=match[2])
    return _command(text, names)


def _command(text: str, names: list[str]) -> Target:
    """Return the target of a command line. `names` are the servers that a mistyped one may have meant."""
    try:
        words = [text] if os.path.isfile(text) else split_command(text)
    except ValueError as error:
        raise Misuse(f"cannot split the command: {error}") from None
    start = next((index for index, word in enumerate(words) if not re.match(r"\w+=", word)), len(words))
    command = [os.path.expanduser(word) for word in words[start:]]  # The shell has not done so inside quotes.
    if not command or not shutil.which(command[0]):
        what = "is no URL, Python file, configuration or program"
        tip = suggest(text, names) if names else "see aifei --help"
        if re.fullmatch(r"\w+(\.\w+)+", text):
            tip = f"a server in a module is written {text}:NAME"
        raise Misuse(f"{''.join(command[:1])!r} {what}; {tip}")
    env: dict[str, Any] = variables(words[:start])
    return Target(_name_of(command), RemoteConfig(command=Command(command), env=env))


def _name_of(command: list[str]) -> str:
    """Return `notes` for `npx -y @scope/notes@2 data`, for `node notes/dist/index.js` and for `notes data`."""
    subjects = [
        word
        for before, word in itertools.pairwise(command)
        if not (word.startswith("-") or word in _LAUNCHER_WORDS or before in _OPTIONS_WITH_VALUES)
    ]
    subject = subjects[0] if subjects and _LAUNCHER.fullmatch(Path(command[0]).stem) else command[0]
    parts = [re.sub(r"[@.:=].*", "", part) for part in Path(subject).parts]
    telling = [part for part in parts if part not in ("", "/", "index", "main", "dist", "build", "src")]
    return telling[-1] if telling else Path(command[0]).stem


def _in_config(file: Path, name: str | None) -> Target:
    app = App.load(file)
    servers = app.config.mcp.servers
    if name and name not in servers:
        raise Misuse(f"{file} has no server named {name!r}; {suggest(name, servers)}")
    if name:
        servers[name].require_variables()
    own = app.config.mcp.server
    return Target(name or (own.name if own else file.stem), servers.get(name or ""), app, file.absolute())


@contextlib.contextmanager
def blaming(target: Target) -> Iterator[None]:
    """Turn a failure of the user's own code into a `Misuse` of one line, with its place."""
    try:
        yield
    except Misuse:
        raise
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(target.folder)]
        where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else target.label
        raise Misuse(f"{where}: {type(error).__name__}: {error}") from None


@contextlib.contextmanager
def _loading(target: Target) -> Iterator[None]:
    """Run the user's code without letting it serve: a file may end in a bare `server.run()`, which never returns."""
    from aifei.mcp import Server

    kind: Any = Server
    originals = kind.run, kind.run_http, kind.serve_stdio
    kind.run = kind.run_http = lambda *args, **kwargs: None
    kind.serve_stdio = lambda server: asyncio.sleep(0)
    try:
        with blaming(target), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        kind.run, kind.run_http, kind.serve_stdio = originals


def import_server(target: Target) -> "Server":
    """Import the server that a Python target names. Raises `Misuse` if that fails, or if it is unclear which."""
    from aifei.concurrency import new_loop
    from aifei.mcp.server.server import parts_of

    with _loading(target):
        found, what = _named_by(target)
        if not inspect.isawaitable(found):
            return _as_server(target, found, what)
        loop = new_loop()
        server = _as_server(target, loop.run_until_complete(found), what)
    parts_of(server).lifecycle.make_loop = lambda: loop  # What the function has opened works only on its loop.
    return server


async def load_server(target: Target) -> "Server":
    """Do as `import_server` does, for a server that will run on this event loop."""
    with _loading(target):
        found, what = _named_by(target)
        return _as_server(target, await found if inspect.isawaitable(found) else found, what)


def _named_by(target: Target) -> tuple[object, str]:
    """Return the value that a target names, or what its function returns, and the words for that in an error."""
    sys.path.insert(0, target.folder)
    sys.argv = [target.label]
    names = vars(import_file(target.file) if target.file else importlib.import_module(target.module))
    name = target.attribute if target.attribute in names else _choose(target, names)
    found, what = names[name], f"{target.label}:{name} is"
    if inspect.isroutine(found) or isinstance(found, functools.partial):
        return _call_factory(found, what), f"{target.label}:{name} returned"
    return found, what


def _as_server(target: Target, found: object, what: str) -> "Server":
    from aifei.mcp import Server

    if isinstance(found, Server):
        return found
    if not _is_fastapi(found):
        raise Misuse(f"{what} a {type(found).__name__}, not an aifei.mcp.Server or a FastAPI app")
    server = Server(target.name)
    server.add_api(found)
    return server


def _is_fastapi(value: object) -> bool:
    return "fastapi" in sys.modules and isinstance(value, sys.modules["fastapi"].FastAPI)


def _choose(target: Target, names: dict[str, Any]) -> str:
    """Return the name of a module's server, or else of its FastAPI app. A function is called only if it is named."""
    from aifei.mcp import Server

    label = target.label
    found = {name: value for name, value in names.items() if isinstance(value, Server)}
    found = found or {name: value for name, value in names.items() if _is_fastapi(value)}
    if not found:
        tips = f'name a function that makes one as {label}:NAME, or run it as a program with "python {label}"'
        raise Misuse(f"{label} holds no aifei.mcp.Server; {tips}")
    usual = "mcp" if "mcp" in found and "server" not in found else "server"  # FastMCP's command looks for `mcp`.
    chosen = target.attribute or (next(iter(found)) if len(set(found.values())) == 1 else usual)
    if chosen not in found:
        raise Misuse(f"name one of its servers as {label}:NAME; {suggest(chosen, found)}")
    return chosen


def _call_factory(factory: Callable[..., Any], what: str) -> object:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        raise Misuse(f"{what} a function that needs arguments; name one that makes a server without any") from None
    return factory()
