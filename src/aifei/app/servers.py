"""From `ai.mcp.server` to a `Server`, as it is at its start."""

import inspect
import re
from typing import Any

from aifei.app.imports import ImportPath
from aifei.app.remotes import overrides_of
from aifei.app.schema import ServerConfig
from aifei.documents import ConfigError
from aifei.mcp import Icon, Implementation, Mount, Server
from aifei.mcp.server.options import PolicyOptions, ServerOptions


def make_server(entry: ServerConfig, search: Any) -> Server:
    """Return a server with the policies and the middleware that the file gives it. It has no entries yet."""
    about = entry.given("title", "description", "website_url")
    icons = [Icon(url) for url in entry.icons] if entry.icons else None
    info = Implementation(entry.name, entry.version or "0.0.0", icons=icons, **about)
    server = Server(info, **entry.keywords(ServerOptions) | policies_of(entry), search=search or False)
    for path in entry.middleware:
        server.middleware(path.function())
    return server


def policies_of(entry: ServerConfig) -> dict[str, Any]:
    """Return the `PolicyOptions` that the file gives the server."""
    return entry.keywords(PolicyOptions) | {"overrides": overrides_of(entry.name, entry.overrides)}


def add_own_entries(server: Server, entry: ServerConfig) -> list[Mount]:
    """Add the files, the pages and the functions. Return a mount for each `Server` among the last."""
    for uri, files in entry.files.items():
        if not files.folder:
            raise files.error("", "needs `folder`")
        with files.blamed():
            server.add_files(files.folder, uri=uri, **files.given(but=("folder",)))
    for uri, page in entry.ui.items():
        options = page.given(but=("path",))
        if page.csp:
            options["csp"] = {_snake(key): origins for key, origins in page.csp.items()}
        if page.permissions:
            options["permissions"] = list(map(_snake, page.permissions))
        with page.blamed():
            server.add_ui(uri, page.path, **options)
    return _add_functions(server, entry.functions)


def _add_functions(server: Server, paths: list[ImportPath]) -> list[Mount]:
    mounts = []
    for path in paths:
        thing = path.load()
        try:
            if isinstance(thing, Server):
                mounts.append(Mount(thing, name=thing.name))
            elif callable(thing) and not inspect.isclass(thing):
                server.tool(thing)
            else:
                server.add_tools(thing)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{path.where}: {path!s}: {error}") from None
    return mounts


def _snake(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
