"""`aifei install`: adding a server to another host's list."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from aifei.cli import hosts
from aifei.cli.serve import build_server
from aifei.cli.targets import Target, resolve, variables
from aifei.cli.terminal import Misuse, note, write_json
from aifei.documents import toml_edit

# A host that is started from the desktop has these folders on its PATH, and not those that a shell adds.
_EVERY_PATH = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")


@click.command()
@click.argument("target")
@click.option("--into", "host", required=True, type=click.Choice(hosts.HOSTS))
@click.option("--name", help="The entry's name.")
@click.option("-H", "--header", multiple=True, metavar="'NAME: VALUE'", help="A header for a URL.")
@click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for the server.")
@click.option("--file", type=click.Path(dir_okay=False, path_type=Path), help="In place of the host's own file.")
@click.option("--force", is_flag=True, help="Replace an entry of the same name.")
@click.option("--print", "only_print", is_flag=True, help="Show the entry, and change nothing.")
def install(
    target: str,
    host: str,
    name: str | None,
    header: tuple[str, ...],
    env: tuple[str, ...],
    file: Path | None,
    force: bool,
    only_print: bool,
) -> None:
    """Add a server to another host's configuration."""
    if file and host == "vscode" and file.name.endswith((".code-workspace", "devcontainer.json", "settings.json")):
        raise Misuse(f"VS Code would not find a server at the top of {file}; pass --file .vscode/mcp.json")
    # The file is found first, since a variable that is meant for the server, such as HOME, must not move it.
    if not (file or only_print):
        file = hosts.file_of(host)
    os.environ.update(variables(env))  # A Python target is imported once here, and may need them for that.
    found = resolve(target, header)
    if not found.entry:
        build_server(found)  # A mistake is easier to read here than in the host's log.
    entry = _entry(found, host, header, variables(env))
    name, section = name or found.name, hosts.section_of(host)
    if host == "codex":  # Codex refuses a server whose name has other characters.
        name = re.sub(r"[^A-Za-z0-9_-]", "-", name)
    if only_print and host == "codex":
        return click.echo(toml_edit.table(section, name, entry), nl=False)
    if only_print or not file:
        return write_json({section: {name: entry}})
    hosts.add_entry(file, section, name, entry, force)
    note(f"{name} in {file}; restart {host} to use it", "installed", "green")


def _entry(target: Target, host: str, headers: tuple[str, ...], env: dict[str, str]) -> dict[str, Any]:
    """Return the entry. A host starts its servers in another folder and with another PATH, so paths are absolute."""
    remote = None if target.app else target.entry
    if remote and remote.url and (entry := _url_entry(host, remote.url, remote.headers)):
        return entry
    if remote and remote.command:
        program, *words = remote.command
        command, env = [_located(program) or os.path.abspath(program), *map(_absolute, words)], remote.env | env
        programs = _interpreters(command[0])
    else:
        if remote:
            spelled = target.file or remote.url or remote.openapi
        else:
            part = target.name if target.entry else target.attribute
            spelled = f"{target.file or target.module}{':' * bool(part)}{part}"
        command = [sys.executable, "-m", "aifei", "serve", str(spelled), *(f"--header={line}" for line in headers)]
        env = ({"PYTHONPATH": os.getcwd()} if target.module else {}) | env
        servers = [target.entry] if target.entry else target.app.config.mcp.servers.values() if target.app else []
        started = [server.command[0] for server in servers if server.command]
        programs = [each for program in started for each in (program, *_interpreters(program))]
    env = _path_for(programs) | env
    kind = {"type": "stdio"} if host in ("claude-code", "vscode") else {}
    return kind | {"command": command[0], "args": command[1:]} | ({"env": env} if env else {})


def _url_entry(host: str, url: str, headers: Mapping[str, str] | None) -> dict[str, Any] | None:
    """Return a host's own form of a URL, or None if `aifei serve` has to stand between them."""
    is_sse = urlsplit(url).path.rstrip("/").endswith("/sse")
    if host == "claude-desktop" or (host == "codex" and is_sse):
        return None
    address = {
        "claude-code": {"type": "sse" if is_sse else "http", "url": url},
        "gemini": {"url" if is_sse else "httpUrl": url},
        "vscode": {"type": "http", "url": url},
    }.get(host, {"url": url})
    return {**address, "http_headers" if host == "codex" else "headers": headers} if headers else address


def _located(program: str) -> str | None:
    """Return a program's absolute path, if it can be found."""
    if not (found := shutil.which(program)):
        return None
    folder, name = os.path.split(os.path.abspath(found))
    # fnm puts a link on the PATH that lasts only as long as the shell.
    return os.path.join(os.path.realpath(folder) if "fnm_multishells" in folder else folder, name)


def _interpreters(program: str) -> list[str]:
    """Return what a script looks for on the PATH when it starts, as `npx` does with `#!/usr/bin/env node`."""
    try:
        with open(shutil.which(program) or "", "rb") as script:
            first_line = script.readline(256).decode(errors="replace")
    except OSError:
        return []
    return re.findall(r"^#! *\S*/env +(?:-\S+ +)*(\S+)", first_line)


def _path_for(programs: list[str]) -> dict[str, str]:
    """Return a PATH on which these programs are found, or nothing if every host finds them anyway."""
    found = [_located(program) for program in programs if not os.path.dirname(program)]
    folders = [os.path.dirname(path) for path in found if path and os.path.dirname(path) not in _EVERY_PATH]
    if not folders or sys.platform == "win32":  # A host on Windows gets the user's own PATH.
        return {}
    return {"PATH": os.pathsep.join(dict.fromkeys([*folders, "/usr/local/bin", *_EVERY_PATH]))}


def _absolute(word: str) -> str:
    if os.path.isabs(word) or not os.path.exists(word):
        return word
    if "." in word or os.sep in word:
        return os.path.abspath(word)
    note(f"{word!r} is kept as a plain word; if it is the path, write ./{word}", "note", "yellow")
    return word
