"""The layers of a configuration, the last winning: included files, the file, its profile, variables."""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aifei.app.binding import Binder, Map, merge, normalise
from aifei.app.hosts import HostServer, find, read_servers
from aifei.app.overrides import apply_overrides
from aifei.app.schema import Config
from aifei.app.schema.checks import check_known
from aifei.app.variables import folder_of
from aifei.documents import ConfigError, Pairs, Text, is_yaml, read
from aifei.spelling import suggest

_log = logging.getLogger("aifei.app")


class Loaded(NamedTuple):
    """A checked configuration, and where it came from."""

    config: Config
    files: list[Path]  # These are the file, its profile if it has one, and those that it includes.
    is_bare: bool  # The file is only a list of servers, with no section of ours.
    # Reads the files again, with what this reading has in place of each part that is broken now.
    read_what_works: "Callable[[], Loaded] | None" = None


def load_config(
    file: Path, prefix: str, profile: str | None, environ: Mapping[str, str], known: Mapping[Path, Any] | None = None
) -> Loaded:
    """Read a file with all its layers, and check the result. Raises `ConfigError`.

    The files in `known` are not read, and have the documents that it gives.
    """
    documents: dict[Path, Any] = {}

    def layer(path: Path) -> tuple[Map, bool]:
        documents[path] = known[path] if known and path in known else read(path)
        return _layer(documents[path], path, prefix, environ)

    tree, is_ours = layer(file)
    files = [file]
    if name := profile or environ.get("AIFEI_ENV") or environ.get("AIFEI_PROFILE"):
        overlay = file.parent / f"{file.stem}-{name}{file.suffix}"
        if profile or overlay.exists():  # A variable is set for every file, and not each has that profile.
            _merge_profile(tree, layer(overlay)[0])
            files.append(overlay)

    apply_overrides(tree, Config, prefix, environ, only_under="MCP_INCLUDE")  # The others need the servers' names.
    mcp = tree["mcp"] = tree.get("mcp") or Map()
    included = Map()
    for path in filter(None, Binder(environ).require(mcp.get("include") or [], list[Path], f"{prefix}.mcp.include")):
        # Entries are replaced whole, because one file's token must not go to another file's URL.
        included.update(_servers(layer(path)[0]))
        files.append(path)
    mcp["servers"] = merge(included, mcp.get("servers") or Map())
    apply_overrides(tree, Config, prefix, environ, only_under="" if is_ours else "MCP_")

    config = _bind(tree, prefix, environ)
    for agent in config.agents.values():
        agent.talents = [
            str(folder_of(file.absolute()) / os.path.expanduser(name)) if name.startswith((".", "~")) else name
            for name in agent.talents
        ]
    _check_names(config)
    config._folder = file.absolute().parent
    config.use_lock_file(file.absolute().with_suffix(".lock"))
    load = functools.partial(load_config, file, prefix, profile, environ)
    return Loaded(config, files, not is_ours, functools.partial(_read_what_works, load, documents))


def _read_what_works(load: Callable[[Mapping[Path, Any]], Loaded], earlier: Mapping[Path, Any]) -> Loaded:
    from aifei.app.salvaging import salvaged

    return load(salvaged(earlier, load))


def _servers(tree: Map) -> dict[str, Any]:
    return (tree.get("mcp") or {}).get("servers") or {}


def _layer(document: Any, file: Path, prefix: str, environ: Mapping[str, str]) -> tuple[Map, bool]:
    """Take one file, and tell whether it is ours. Keys outside our root belong to the user's program, or to a host."""
    origin = str(file)
    if not isinstance(document, Pairs):
        raise ConfigError(f"{file}: expected a map with `{prefix}` or `mcpServers` in it")
    if not document:
        _log.warning("%s: the file is empty", file)
    tree = Map()
    tree.origin = origin
    ours = find(document, prefix)
    if ours is None and document and not is_yaml(file):
        servers = read_servers(document, file, f"{prefix}.mcp.servers", environ)
        if servers is not None:
            tree["mcp"] = Map(servers=servers)
            return tree, False
    places = ["mcpServers"] if ours is not None else ["mcpServers", "servers", "mcp.servers"]
    pasted = next((found for place in places if (found := find(document, place)) is not None), None)
    if ours is None and pasted is None and document:
        keys = ", ".join(key.partition(":")[0] for key, _ in document[:10])
        raise ConfigError(f"{file}: has neither `{prefix}` nor `mcpServers` at the top, only: {keys}")
    if pasted is not None:
        wrapped = Pairs([(Text("mcp", origin), Pairs([(Text("servers", origin), pasted)]))])
        merge(tree, normalise(wrapped, Config, prefix, origin))
    merge(tree, normalise(ours or Pairs(), Config, prefix, origin) or Map())
    return tree, pasted is None or ours is not None


def _merge_profile(tree: Map, profile: Map) -> None:
    """Merge a profile in. A server whose entry in the profile cannot be read must not run without that entry."""
    merge(tree, profile)
    for name, server in _servers(profile).items():
        if isinstance(server, HostServer) and server.problem:
            _servers(tree)[name] = server


def _bind(tree: Map, prefix: str, environ: Mapping[str, str]) -> Config:
    """Check a merged tree. A mistake in another host's entry fails only that entry."""
    servers = _servers(tree)
    files: list[Path] = []  # The binders list here what `${file:…}` names.
    for name, server in servers.items():
        if server is not None:
            _settle_command(server)
        if isinstance(server, HostServer):
            servers[name] = server.bind(environ, f"{prefix}.mcp.servers.{name}", files)
    config: Config = Binder(environ, files).require(tree, Config, prefix)
    return config


def _settle_command(server: Map) -> None:
    """Give a command its folder, and keep it from being split if it has `args`."""
    command = server.get("command")
    if command and isinstance(command, Text) and server.get("args"):
        server["command"] = command = [command]
    if command and not server.get("cwd"):
        first = command if isinstance(command, Text) else command[0]
        server["cwd"] = Text(str(folder_of(first.file)), first.origin)


def _check_names(config: Config) -> None:
    """Raise unless each model, server and agent that a key names is there."""
    servers = config.mcp.servers
    check_known(config, "default", "model", config.models)
    check_known(config.embedding, "default", "embedding model", config.embedding.models)
    for agent in config.agents.values():
        check_known(agent, "model", "model", config.models)
        check_known(agent, "tools", "server", servers)
        for name in agent.talents:
            if not (name in servers or name.rpartition("/")[0] in servers or os.path.isabs(name) or "${" in name):
                nearest = suggest(name.rpartition("/")[0] or name, servers)
                raise agent.error("talents", f"no server is named {name!r}; {nearest} (a folder starts with ./)")
        if not (agent.model or config.default or len(config.models) == 1):
            raise agent.error("", "needs `model`, since there is no `default`")
    if server := config.mcp.server:
        check_known(server, "expose", "server or agent", [*servers, *config.agents])
        for name in servers.keys() & config.agents.keys() & set(server.expose):
            raise server.error("expose", f"{name!r} is both a server and an agent; rename one")
