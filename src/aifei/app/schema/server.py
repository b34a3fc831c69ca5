"""The keys of `ai.mcp.server`: the server that we are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from aifei.app.imports import ImportPath
from aifei.app.schema.checks import check_url
from aifei.app.schema.guard import GuardConfig, ProxyConfig
from aifei.app.schema.remotes import OverrideConfig
from aifei.app.sections import Document, Entry, Place, Section


class FilesConfig(Section, kw_only=True):
    """A folder to serve as resources. The other keys are those of `Server.add_files`."""

    shorthand: ClassVar[str] = "folder"

    folder: Path | None = None
    max_size: int | None = None
    scopes: list[str] | None = None
    tags: list[str] | None = None


class UiConfig(Section, kw_only=True):
    """The page of an MCP App. The keys are those of `Server.add_ui`."""

    shorthand: ClassVar[str] = "path"

    path: Path | None = None
    html: str | None = None
    csp: dict[str, list[str]] | None = None
    permissions: list[str] | None = None
    domain: str | None = None
    prefers_border: bool | None = None
    name: str | None = None
    title: str | None = None
    description: str | None = None
    meta: Document | None = None
    scopes: list[str] | None = None
    tags: list[str] | None = None


class UpstreamLoginsConfig(Section, kw_only=True):
    """Where users' own logins to upstreams are kept. The keys are those of `UpstreamLogins`."""

    secret: str | None = None
    store: Place | None = None
    sign_in: ProxyConfig | None = None


class ServerConfig(Entry, kw_only=True):
    """The server that we are."""

    name: str = "aifei"
    version: str | None = None
    title: str | None = None
    description: str | None = None
    website_url: str | None = None
    icons: list[str] | None = None
    """What clients are told. `icons` are URLs."""
    expose: list[str] = []
    """Servers, APIs and agents to serve."""
    functions: list[ImportPath] = []
    """Import paths of your own tools: functions, objects with documented methods, or a whole `Server`."""
    skills: list[Path] = []
    """Folders of [skills](skills.md)."""
    files: dict[str, FilesConfig] = {}
    """For each start of a URI, a folder to serve as resources: `{"manual://": manuals}`. In place of the folder, a map
    of `folder`, `maxSize`, `scopes` and `tags`."""
    ui: dict[str, UiConfig] = {}
    """For each `ui://` URI, the HTML file of an [MCP App](apps.md), or a map of `path` or `html`, `csp`,
    `permissions`, `domain`, `prefersBorder`, `name`, `title`, `description`, `meta`, `scopes` and `tags`."""
    middleware: list[ImportPath] = []
    """Import paths, as for `Server`."""
    base_path: str = "/mcp"
    sse_path: str | None = None
    message_path: str = "/message"
    """The HTTP endpoint (`/mcp`); the two of legacy SSE (off, and `/message`)."""
    auth: GuardConfig | None = None
    """Guards HTTP. stdio has one caller, who is no user and so has no scopes."""
    upstream_logins: UpstreamLoginsConfig | None = None
    """For `perUser`: `secret`, `store`, and `signIn`, which has the keys of `auth.login`."""

    # These are described where Python's keywords are declared.
    search: bool | str | None = None
    overrides: dict[str, OverrideConfig] = {}
    base_url: str | None = None

    @staticmethod
    def takes() -> dict[Any, Mapping[str, str]]:
        """Return the options of `Server`."""
        from aifei.mcp.server.options import PolicyOptions, ServerOptions

        return {PolicyOptions: {}, ServerOptions: {"authorize": "", "base_url": ""}}

    @property
    def offers_something(self) -> bool:
        """Whether the file itself gives it anything to serve."""
        return bool(self.expose or self.functions or self.skills or self.files or self.ui)

    def check(self) -> None:
        """Raise if a path or a URL is invalid."""
        for field, path in self.given("base_path", "sse_path", "message_path").items():
            if not path.startswith(("/", "${")):
                raise self.error(field, "must start with /")
        check_url(self, "base_url", "website_url")
