"""One entry of a host's list, rewritten as an entry of `ai.mcp.servers`."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from aifei.app.binding import Binder, Map, normalise
from aifei.app.hosts.dialects import CODEX, OPENCODE, Dialect
from aifei.app.hosts.keys import Keys
from aifei.app.hosts.nodes import members, setting, switch, texts
from aifei.app.hosts.variables import Variables, literal
from aifei.app.schema import LoginConfig, RemoteConfig
from aifei.app.sections import squash
from aifei.documents import ConfigError, Pairs, Text

_log = logging.getLogger("aifei.app")

# These keys only matter to a host's own interface: how it shows a server, and when it asks before a call.
_COSMETIC = (
    *("trust", "source", "remote", "required", "title", "icon", "alwaysLoad", "watchPaths", "metadata"),
    *("default_tools_approval_mode", "supports_parallel_tool_calls", "startup_readiness", "remoteConfigured"),
    "codemode",
)
# Cline stores its own login in the entry. Those tokens are not ours to use.
_STORED_LOGIN = (
    *("tokens", "clientInformation", "codeVerifier", "discoveryState", "redirectUrl"),
    *("lastAuthenticatedAt", "lastError"),
)
_HELPER = "aifei does not run a command for headers; write them in `headers`"
_ELSEWHERE = "aifei cannot start a server in another environment"
# Each key has the one value that changes nothing, and the reason why any other value cannot be used.
_UNSUPPORTED = {
    "headersHelper": ("", _HELPER),
    "http_headers_helper": ("", _HELPER),
    "authProviderType": ("dynamic_discovery", "aifei cannot use Google's credentials; put a token in `headers`"),
    "environment_id": ("local", _ELSEWHERE),
    "experimental_environment": ("local", _ELSEWHERE),
}
_TRANSPORTS = {"local": "stdio", "remote": "http"}


class HostServer(Map):
    """An entry from another host's file. Our own files and variables may add to it, as to any entry."""

    problem = ""  # Why the host's entry cannot be used, whatever is added to it.
    is_sound = True  # Whether it is right as the host has it, so that a mistake in it must be in what was added.

    def bind(self, environ: Mapping[str, str], path: str, files: list[Path] | None = None) -> RemoteConfig:
        """Return the checked entry, or one that raises its problem when it is used. `files` is as for `Binder`."""
        problem = self.problem
        if not problem:
            try:
                entry: RemoteConfig = Binder(environ, files).bind(self, RemoteConfig, path)
                return entry
            except ConfigError as error:
                if self.is_sound:
                    raise
                problem = str(error)
        return RemoteConfig.failed(path, self.origin, problem, disabled=bool(switch(self.get("disabled"))))


def read_server(node: Any, name: Text, path: str, dialect: Dialect, variables: Variables, timeout: Any) -> HostServer:
    """Rewrite one entry. A mistake in it is kept in the result, and never raised. `timeout` is the file's default."""
    server = HostServer()
    server.origin = name.origin
    try:
        keys = Keys(node, path, name.origin)
        if switch(keys.peek("disabled")) or False in (switch(keys.peek("enabled")), switch(keys.peek("isActive"))):
            server["disabled"] = name.like("true")  # This holds even if the rest cannot be read.
        rewritten = _Rewriter(keys, name, dialect, variables).entry(timeout)
        server |= normalise(rewritten, RemoteConfig, path, name.origin) | server
    except ConfigError as error:
        server.problem = str(error)
    try:
        server.bind(variables.environ, path)
    except ConfigError:
        server.is_sound = False
    return server


class _Rewriter:
    """Takes a host's keys from one entry, and collects ours."""

    def __init__(self, keys: Keys, name: Text, dialect: Dialect, variables: Variables) -> None:
        self._keys, self._text, self._dialect, self._variables = keys, name.like, dialect, variables
        self._fields: dict[str, Any] = {}

    def entry(self, default_timeout: Any) -> Pairs:
        """Return the entry in our keys. Raises `ConfigError`."""
        keys = self._keys
        keys.spread("transport")  # Cline nests the address.
        keys.spread("command", path="command")  # So does Zed's older form.
        keys.take(*_COSMETIC)
        for name, (harmless, reason) in _UNSUPPORTED.items():
            if keys.take(name) not in (None, harmless):
                raise keys.error(name, reason)
        for name in ("enabled", "isActive"):
            if (value := keys.take(name)) is not None and switch(value) is None:
                raise keys.error(name, "expected true or false")
        self._address()
        self._tools()
        self._timeouts(default_timeout)
        self._login()
        given = [(self._text(field), value) for field, value in self._fields.items() if value is not None]
        return Pairs([*given, *self._rewrite(Pairs(keys.rest(RemoteConfig)))])

    def _rewrite(self, node: Any) -> Any:
        return None if node is None else self._variables.rewrite(node, self._keys.path)

    def _address(self) -> None:
        keys = self._keys
        transport, url = keys.take("type", "transport", "transportType"), keys.take("httpUrl", "url", "serverUrl")
        if isinstance(transport, Text):
            transport = self._text(_TRANSPORTS.get(transport.strip().lower(), transport))
        command = keys.take("command")
        if keys.take("settings") is not None and not (command or url):
            raise keys.error("settings", "an extension of Zed starts this server; write its `command` or `url`")
        if command and url and transport:  # Cline keeps the keys of the transport that is not in use.
            command, url = (command, None) if transport == "stdio" else (None, url)
            keys.take("headers" if command else "args")
        if isinstance(url, Text) and (socket := re.fullmatch(r"unix://([^#]+)(?:#/?(.*))?", url)):
            self._fields["unix_socket"] = self._rewrite(self._text(unquote(socket[1])))
            url = self._text(f"http://localhost/{socket[2] or ''}")
        self._fields |= {"transport": transport, "url": self._rewrite(url)}
        self._program(command)
        self._headers()

    def _program(self, command: Any) -> None:
        keys, environ = self._keys, self._variables.environ
        env = self._rewrite(keys.take("env", "environment"))
        own = [name for name, _ in members(env)]
        if isinstance(passed := keys.take("env_vars"), list):
            names = texts([setting(each, "name") if isinstance(each, Pairs) else each for each in passed])
            values = {name: self._text(literal(environ[name])) for name in names if name in environ and name not in own}
            env = Pairs([*values.items(), *members(env)])
        self._fields["env"] = env
        for field, value in ("command", command), ("args", keys.take("args")):
            self._fields[field] = None if value is None else self._variables.rewrite(value, keys.path, own)

    def _headers(self) -> None:
        keys, environ = self._keys, self._variables.environ
        headers = self._rewrite(keys.take("headers", "http_headers"))
        added = {
            header: literal(environ[name])
            for header, name in members(keys.take("env_http_headers"))
            if isinstance(name, Text) and environ.get(name, "").strip()
        }
        if token := keys.take("bearer_token"):
            added[self._text("Authorization")] = literal(f"Bearer {token}")
        if name := keys.take("bearer_token_env_var"):
            if not (isinstance(name, Text) and name.isidentifier()):
                raise keys.error("bearer_token_env_var", "expected the name of a variable")
            added[self._text("Authorization")] = f"Bearer ${{{name}}}"
        if added:
            replaced = {header.lower() for header in added}
            kept = [(header, value) for header, value in members(headers) if header.lower() not in replaced]
            headers = Pairs([*kept, *((header, self._text(value)) for header, value in added.items())])
        self._fields["headers"] = headers

    def _tools(self) -> None:
        keys = self._keys
        denied = [each for name in ("disabledTools", "excludeTools") for each in self._names(name) or []]
        if self._dialect is CODEX:  # Its `tools` is a table of settings for each tool.
            denied += [name for name, tool in members(keys.take("tools")) if switch(setting(tool, "enabled")) is False]
        lists = ["enabledTools", "includeTools", *["tools"] * isinstance(keys.peek("tools"), list)]
        given = ["allow"] * bool(keys.peek("allow")) + [name for name in lists if keys.peek(name) is not None]
        if len(given) > 1:
            raise keys.error(given[1], f"does not go with `{given[0]}`")
        for name in lists:
            if (allowed := self._names(name)) is not None:
                keys.take("allow")
                # Gemini CLI admits `name(arguments)`. An empty list admits nothing.
                self._fields["allow"] = [each.like(each.partition("(")[0]) for each in allowed] or None
                denied += [] if allowed else [self._text("*")]
        if denied:
            self._fields["deny"] = [*denied, *(self._names("deny") or [])]

    def _names(self, key: str) -> list[Text] | None:
        value = self._keys.take(key)
        if isinstance(value, Pairs) or (isinstance(value, list) and len(texts(value)) < len(value)):
            raise self._keys.error(key, "expected a list of texts")
        if isinstance(value, Text):  # A variable in it may stand for several names.
            value = self._text(Binder(self._variables.environ).require(value, str, f"{self._keys.path}.{key}"))
        return None if value is None else texts(value)

    def _timeouts(self, default: Any) -> None:
        keys = self._keys
        written, start = keys.take("timeout"), keys.take("startup_timeout_ms")
        if has_phases := self._dialect is OPENCODE and isinstance(written, Pairs):
            written, start = setting(written, "execution"), setting(written, "startup")
        timeout = self._timeout(written)
        start = keys.take("startup_timeout_sec") or (self._seconds(start) if _is_number(start) else start)
        request = keys.take("requestTimeout", "tool_timeout_sec") or timeout
        if request is None and _is_number(default) and float(default):
            request = self._timeout(default)
        start = (
            keys.take("startTimeout") or start or (timeout if self._dialect is OPENCODE and not has_phases else None)
        )
        self._fields |= {"request_timeout": self._rewrite(request), "start_timeout": self._rewrite(start)}

    def _timeout(self, node: Any) -> Any:
        """Return a timeout in seconds. A number too small to be meant as milliseconds is in seconds for every host."""
        return self._seconds(node) if _is_number(node) and float(node) >= self._dialect.milliseconds_from else node

    def _seconds(self, milliseconds: Text) -> Text:
        return self._text(str(float(milliseconds) / 1000))

    def _login(self) -> None:
        login, resource = self._keys.take("oauth", "auth"), self._keys.take("oauth_resource")
        if isinstance(resource, Text) and resource.rstrip("/") not in ("", str(self._fields["url"]).rstrip("/")):
            reason = "is not used; a login asks for the resource that the server's own metadata names"
            _log.warning("%s", self._keys.error("oauth_resource", reason))
        scopes = self._keys.take("scopes") if self._dialect is CODEX else None
        if isinstance(login, Text) and not (scopes and squash(login) == "oauth"):
            self._fields["auth"] = self._text({True: "oauth", False: "none", None: login}[switch(login)])
        elif login is not None or scopes:
            node = Pairs() if login is None or isinstance(login, Text) else login
            self._fields["auth"] = self._oauth(Keys(node, f"{self._keys.path}.oauth", self._keys.origin), scopes)

    def _oauth(self, keys: Keys, scopes: Any) -> Any:
        if switch(keys.take("enabled")) is False:
            return self._text("none")
        keys.take(*_STORED_LOGIN)
        fields = []
        if isinstance(scopes := keys.take("scopes", "scope") or scopes, Text) and "${" not in scopes:
            scopes = self._text(",".join(scopes.split()))
        if scopes:
            fields.append((self._text("scopes"), scopes))
        if (port := keys.take("callbackPort")) and not keys.peek("redirectUri"):
            fields.append((self._text("redirectUri"), self._text(self._dialect.callback.format(port=port))))
        return self._rewrite(Pairs([*fields, *keys.rest(LoginConfig)]))


def _is_number(node: Any) -> bool:
    return isinstance(node, Text) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", node) is not None
