"""The keys of `ai.mcp.server`: the server that we are."""

from pathlib import Path
from typing import ClassVar, Literal

from aifei.app.imports import ImportPath
from aifei.app.schema.checks import check_positive, check_rate, check_url, section_like
from aifei.app.schema.guard import GuardConfig, ProxyConfig
from aifei.app.sections import Document, Entry, Place, Section
from aifei.mcp.protocol.versions import SUPPORTED_VERSIONS
from aifei.mcp.server.limits import Limits

LimitsConfig = section_like(Limits, check=check_positive)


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
    instructions: str | None = None
    capabilities: Document | None = None
    versions: list[Literal[SUPPORTED_VERSIONS]] | None = None  # type: ignore[valid-type]
    cache_ttl: float | None = None
    cache_scope: Literal["private", "public"] | None = None

    expose: list[str] = []
    functions: list[ImportPath] = []
    skills: list[Path] = []
    files: dict[str, FilesConfig] = {}
    ui: dict[str, UiConfig] = {}
    lifespan: ImportPath | None = None
    middleware: list[ImportPath] = []
    search: bool | str | None = None
    strict_tool_names: bool | None = None
    unknown_arguments: Literal["refuse", "ignore"] | None = None

    timeout: float | None = None
    max_concurrency: int | None = None
    rate_limit: str | None = None
    max_result: int | None = None
    visible: ImportPath | None = None
    show_errors: bool | list[ImportPath] | None = None
    audit: bool | Path | None = None
    audit_details: list[Literal["arguments", "result"]] | None = None
    metrics: bool | None = None
    limits: LimitsConfig | None = None  # type: ignore[valid-type]

    base_url: str | None = None
    base_path: str = "/mcp"
    sse_path: str | None = None
    message_path: str = "/message"
    auth: GuardConfig | None = None
    upstream_logins: UpstreamLoginsConfig | None = None
    redis: str | None = None
    sessions: bool | None = None
    secret: str | None = None
    allowed_origins: list[str] | None = None
    allowed_hosts: list[str] | None = None

    @property
    def offers_something(self) -> bool:
        """Whether the file itself gives it anything to serve."""
        return bool(self.expose or self.functions or self.skills or self.files or self.ui)

    def check(self) -> None:
        """Raise if a path, a URL or a limit is invalid."""
        for field, path in self.given("base_path", "sse_path", "message_path").items():
            if not path.startswith(("/", "${")):
                raise self.error(field, "must start with /")
        check_url(self, "base_url", "website_url")
        check_positive(self, "timeout", "max_concurrency", "max_result")
        check_rate(self, self.rate_limit)
