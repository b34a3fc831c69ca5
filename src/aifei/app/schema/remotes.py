"""The keys of an entry of `ai.mcp.servers`: an MCP server or an API that we are the client of."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from aifei.app.imports import ImportPath
from aifei.app.schema.checks import check_headers, check_url
from aifei.app.sections import Command, Entry, FilledDocument, Place, Section, UserDocument, UserText, camel
from aifei.app.templates import credentials_in, varies
from aifei.mcp.client.options import ClientOptions
from aifei.mcp.server.source_options import ApiOptions, MountOptions, OverrideOptions, SourceOptions
from aifei.options import declared

# For each type of login, the keys that it needs and the others that it takes, besides `scopes` and `dpop`.
_LOGINS = {
    "oauth": (
        "",
        "client_id client_secret issuer provider client_metadata_url client_name redirect_uri login_timeout per_user",
    ),
    "client-credentials": ("client_id issuer", "client_secret provider private_key private_key_file algorithm key_id"),
    "workload": ("issuer", "client_id token token_file"),
    "enterprise": ("idp idp_client_id issuer client_id", "idp_client_secret client_secret token token_file"),
}


class LoginConfig(Section, kw_only=True):
    """How we prove ourselves to a remote server."""

    shorthand: ClassVar[str] = "type"
    aliases: ClassVar[dict[str, str]] = {"scope": "scopes", "idToken": "token", "idTokenFile": "token_file"}
    advice: ClassVar[str] = "an API's keys go under `credentials`"

    type: Literal["oauth", "client-credentials", "workload", "enterprise", "none"] = "oauth"
    """`oauth` (a person; the default), `client-credentials` (a service), `workload` (a platform's JWT), `enterprise`
    (single sign-on), or `none`."""
    per_user: bool | None = None
    """For `oauth`: each user of the gateway [logs in as themselves](upstream-logins.md). An API also needs `issuer`
    here, and its own `baseUrl`."""
    client_id: str | None = None
    client_secret: str | None = None
    """A client that you registered."""
    issuer: str | None = None
    """The only authorization server that gets these credentials. Only `oauth` with no secret can do without it."""
    provider: str | None = None
    """A vendor whose known departures are allowed: `entra` or `cognito`."""
    scopes: list[str] | None = None
    dpop: bool | None = None
    """Permissions to ask for; whether to bind tokens to a key."""
    client_metadata_url: str | None = None
    client_name: str | None = None
    redirect_uri: str | None = None
    login_timeout: float | None = None
    """For `oauth`, [as in Python](logging-in.md)."""
    private_key: str | None = None
    private_key_file: Path | None = None
    algorithm: str | None = None
    key_id: str | None = None
    """For `client-credentials`, in place of a secret: a PEM key, and how to sign with it."""
    token: str | None = None
    token_file: Path | None = None
    """For `workload`, its JWT; for `enterprise`, the person's ID token. A file is read for each new access token."""
    idp: str | None = None
    idp_client_id: str | None = None
    idp_client_secret: str | None = None
    """For `enterprise`: the identity provider, and our client there."""

    def check(self) -> None:
        """Raise if a key is missing that this type needs, or is given and would be ignored."""
        needed, taken = map(str.split, _LOGINS.get(self.type, _LOGINS["oauth"]))
        for field in self.given(but=("type", "scopes", "dpop", *needed, *taken)):
            raise self.error(field, f"does not go with `type: {self.type}`")
        if needed and len(self.given(*needed)) < len(needed):
            *first, last = (f"`{camel(field)}`" for field in needed)
            raise self.error("", f"needs {', '.join(first)}{' and ' * bool(first)}{last}")
        if "token" in taken and self.token and self.token_file:
            raise self.error("token", "does not go with `tokenFile`")
        if self.per_user and self.type == "none":
            raise self.error("per_user", "does not go with `type: none`")
        for field in self.given("redirect_uri", "login_timeout") if self.per_user else ():
            raise self.error(field, "does not go with `perUser`")


class OverrideConfig(Section, kw_only=True):
    """The changes to the tools that one selector picks."""

    fixed: UserDocument | None = None
    require: FilledDocument | None = None

    @staticmethod
    def takes() -> dict[Any, Mapping[str, str]]:
        """Return the keywords of `Override`."""
        return {OverrideOptions: {}}

    def check(self) -> None:
        """Raise if a fixed value has a user's credential, which an argument would show to the tool's logs and pages."""
        for gap in credentials_in(self.fixed):
            raise self.error("fixed", f"cannot have ${{{gap}}}, which works only in `headers`, `env` and `credentials`")


_FOR_SOURCES = {"timeout": "call_timeout", "name": ""}
SERVING_KEYS = tuple(_FOR_SOURCES.get(keyword, keyword) for keyword in declared(SourceOptions))
"""The keys that say how an entry's tools are served. A change to them needs no new client."""

_KINDS = ("command", "url", "openapi", "fastapi")
_FOR_APIS = ("base_url", "variables", "credentials")
_FOR_MCP = ("transport", "args", "unix_socket", "shared", "caller_roots")
_MISFITS = {
    "command": ("headers", "auth", "unix_socket", "lifespan", *_FOR_APIS),
    "url": ("args", "lifespan", *_FOR_APIS),
    "openapi": ("env", "env_file", "lifespan", *_FOR_MCP),
    "fastapi": ("env", "env_file", *_FOR_MCP),
}


class RemoteConfig(Entry, kw_only=True):
    """A server or an API that we are the client of."""

    aliases: ClassVar[dict[str, str]] = {
        "type": "transport",
        "transportType": "transport",
        "serverUrl": "url",
        "timeout": "request_timeout",
        "disabledTools": "deny",
        "oauth": "auth",
        # Other hosts keep these for their own interface.
        **dict.fromkeys(("autoApprove", "alwaysAllow", "name", "description", "version", "dev", "gallery"), ""),
        "sandbox": "",
    }
    keeps_blank: ClassVar[tuple[str, ...]] = ("allow", "prefix")

    command: Command | None = None
    args: list[str] = []
    """A list, or one line that is split as a shell would. No shell runs it. With `args`, `command` is the program
    alone."""
    env: dict[str, UserText] = {}
    env_file: Path | None = None
    """Variables for the child, besides the client's short list; a dotenv file of them. `env` wins."""
    cwd: Path | None = None
    """Where the child starts. By default, the file's folder."""
    url: str | None = None
    unix_socket: Path | None = None
    """An HTTP endpoint; a Unix socket to send its requests to."""
    transport: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    """`stdio`, `http` (or `streamable-http`), or `sse`. By default it follows from `command` or `url`. `http` falls
    back to legacy SSE."""
    headers: dict[str, UserText] | None = None
    """HTTP headers, for a URL or an API."""
    auth: LoginConfig | None = None
    """[How to log in](configuration.md#logging-in-to-a-server). By default `oauth`, or with `headers`, `none`."""
    openapi: Place | None = None
    """The path or URL of a document whose operations [become tools](apis.md)."""
    fastapi: ImportPath | None = None
    """The import path of a FastAPI app to call in this process."""
    credentials: dict[str, UserText] | None = None
    """For each of the API's security schemes, a key, a token, or `name:password`."""
    prefix: str | None = None
    """By default its name behind a gateway, and none for an agent. `""` is no prefix."""
    allow: list[str] | None = None
    deny: list[str] = []
    """An empty `allow` is an error, since it could mean all or none. A rule that matches no tool is logged."""
    client_name: str | None = None
    client_version: str | None = None
    """How we introduce ourselves."""
    on_stderr: ImportPath | None = None
    """A function that gets the child's standard error."""
    cache_ttl: float | None = None
    """How old an agent's list of tools may be (30). 0 fetches it for each turn."""
    disabled: bool = False
    """Keep the entry, and do not use it."""
    sandbox_enabled: bool = False
    """Other hosts have this key. aifei has no sandbox, so such an entry is an error when it is used."""

    # These are described where Python's keywords are declared.
    heartbeat: float | None = None  # Other hosts turn it off with a negative one.
    roots: list[Path] | None = None
    tools: dict[str, OverrideConfig] = {}

    @staticmethod
    def takes() -> dict[Any, Mapping[str, str]]:
        """Return the options of the entry's client, and of its mount or API."""
        return {
            ClientOptions: {"timeout": "request_timeout", "name": "", "info": "", "raise_errors": ""},
            MountOptions: _FOR_SOURCES | {"roots": "caller_roots"},
            ApiOptions: _FOR_SOURCES,
        }

    @property
    def is_api(self) -> bool:
        """Whether this is an HTTP API, and no MCP server."""
        return bool(self.openapi or self.fastapi)

    @property
    def login(self) -> LoginConfig:
        """How to log in. As in other hosts, an entry with no credentials uses the login that is stored for its URL."""
        return self.auth or LoginConfig(type="none" if self.headers else "oauth")

    @property
    def is_per_user(self) -> bool:
        """Whether it is reached with each user's own credential."""
        return bool(self.login.per_user) or any(map(varies, (self.headers, self.env, self.credentials)))

    def prefix_for(self, name: str) -> str:
        """Return the prefix of its tools behind a gateway, which is empty if it has none."""
        return name if self.prefix is None else self.prefix

    def _check_api_login(self, login: LoginConfig) -> None:
        if login.type == "oauth" and not (login.per_user and login.issuer and self.option("base_url")):
            raise self.error("auth", "of an API is a service's login, or has `perUser` and `issuer` beside `baseUrl`")
        if self.credentials:
            raise self.error("auth", "does not go with `credentials`; put a further key in `headers`")

    def check(self) -> None:
        """Raise unless the entry is of one kind, and all of its keys fit that kind."""
        kinds = [kind for kind in _KINDS if getattr(self, kind)]
        if not kinds:
            raise self.error("", "needs `command` or `url`, or for an API `openapi`")
        if len(kinds) > 1:
            raise self.error("", f"has both `{kinds[0]}` and `{kinds[1]}`; keep one")
        misfit = f"does not go with `{kinds[0]}`"
        if self.transport and (self.transport == "stdio") != bool(self.command):
            raise self.error("transport", f"{self.transport} {misfit}")
        for field in _MISFITS[kinds[0]]:
            if getattr(self, field):
                raise self.error(field, misfit)
        if self.is_api and self.auth:
            self._check_api_login(self.auth)
        if self.url and varies(self.env):
            raise self.error("env", f"{misfit}; put ${{user…}} in `headers`")
        if self.allow == []:
            advice = 'For all, remove the key. For none, write `deny: ["*"]` or `disabled: true`'
            raise self.error("allow", f"is empty, which could mean all tools or none. {advice}")
        if self.login.per_user and self.prefix == "":
            raise self.error("prefix", "cannot be empty with `perUser`, since the login tools are named by it")
        check_url(self, "url", "base_url")
        check_headers(self, self.headers)
