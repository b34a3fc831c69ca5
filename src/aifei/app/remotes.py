"""From an entry of `ai.mcp.servers` to a client, a mount or an API."""

import io
from typing import Any

from aifei.app.schema import RemoteConfig
from aifei.app.schema.remotes import OverrideConfig
from aifei.app.templates import Template, UserValue, UserValues, common, for_each_user, varies
from aifei.documents import read_text
from aifei.mcp import Client, Implementation
from aifei.mcp.client.options import ClientOptions
from aifei.mcp.server.context import account_of_context
from aifei.mcp.server.source_options import ApiOptions, MountOptions, Override, OverrideOptions, SourceOptions
from aifei.mcp.server.user_login import UserLogin
from aifei.options import options_among
from aifei.version import __version__


def require_usable(entry: RemoteConfig) -> None:
    """Raise `ConfigError` if an entry lacks a variable, or must not be used."""
    entry.require_variables()
    if entry.disabled:
        raise entry.error("disabled", "this server is turned off")
    if entry.sandbox_enabled:
        raise entry.error("sandbox_enabled", "aifei has no sandbox; remove the key to run this server without one")


def make_client(entry: RemoteConfig, **options: Any) -> Client:
    """Make a client of an MCP server, without the headers and variables that differ for each user.

    `options` are keywords of `Client`. The entry's own settings win over them.
    """
    require_usable(entry)
    options |= entry.keywords(ClientOptions) | entry.given("roots")
    if entry.on_stderr:
        options["on_stderr"] = entry.on_stderr.function()
    if entry.heartbeat and entry.heartbeat > 0:
        options["heartbeat"] = entry.heartbeat
    if entry.client_name or entry.client_version:
        options["info"] = Implementation(entry.client_name or "aifei", entry.client_version or __version__)
    if entry.command:
        return Client.stdio(*entry.command, *entry.args, env=_environment(entry), cwd=entry.cwd, **options)
    options.pop("on_stderr", None)
    connect = Client.sse if entry.transport == "sse" else Client.http
    headers = common(entry.headers) or None
    return connect(entry.url or "", headers=headers, auth=make_auth(entry), unix_socket=entry.unix_socket, **options)


def _environment(entry: RemoteConfig) -> dict[str, str]:
    if not entry.env_file:
        return common(entry.env)
    import dotenv

    from_file = dotenv.dotenv_values(stream=io.StringIO(read_text(entry.env_file)[0], newline=None))
    return common({name: value for name, value in from_file.items() if value is not None} | dict(entry.env))


def make_auth(entry: RemoteConfig) -> Any:
    """Return the `auth=` of an entry's client. It is None if there is no login, or if each user has their own."""
    login = entry.login
    if login.type == "none" or login.per_user:
        return None
    from aifei import mcp

    settings = login.given(but=("type", "per_user", "private_key_file", "token", "token_file"))
    if login.private_key_file:
        settings["private_key"] = read_text(login.private_key_file)[0]
    if login.type in ("oauth", "client-credentials"):
        return (mcp.OAuth if login.type == "oauth" else mcp.ClientCredentials)(**settings)
    if not (token := login.token or login.token_file):
        raise login.error("", "needs `token` or `tokenFile`")
    return (mcp.WorkloadIdentity if login.type == "workload" else mcp.EnterpriseAuth)(token, **settings)


def _source_options(name: str, entry: RemoteConfig, options: Any) -> dict[str, Any]:
    """Return the keywords that an entry gives to `Server.mount` or `Server.add_api`, as far as both are alike."""
    tools = overrides_of(name, entry.tools)
    named = {"name": name, "prefix": entry.prefix_for(name), "tools": tools}
    return entry.keywords(options) | entry.given("allow", "deny") | named


def overrides_of(server: str, sections: dict[str, OverrideConfig]) -> dict[str, Override]:
    """Return the `Override` of each selector. `server` is what the error for a user's missing value calls it."""
    overrides = {}
    for selector, changes in sections.items():
        given = changes.keywords(OverrideOptions) | changes.given("require")
        with changes.blamed():
            overrides[selector] = Override(**given, fixed=_with_user_values(server, changes.fixed))
    return overrides


def _with_user_values(server: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_user_values(server, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_user_values(server, inner) for inner in value]
    return UserValue(server, value.parts) if isinstance(value, Template) else value


def source_options(name: str, entry: RemoteConfig) -> dict[str, Any]:
    """Return the options that say how an entry of any kind is served."""
    return options_among(SourceOptions, _source_options(name, entry, ApiOptions if entry.is_api else MountOptions))


def mount_options(name: str, entry: RemoteConfig) -> dict[str, Any]:
    """Return the options of `Server.mount` for an MCP server."""
    options = _source_options(name, entry, MountOptions)
    if entry.roots:  # It has roots of its own, which a caller's must not replace unasked.
        options.setdefault("roots", False)
    for key, values in ("headers", entry.headers), ("env", entry.env):
        if varies(values):
            options[key] = UserValues(for_each_user(name, values, options["prefix"]))
    return options


def _login_of_caller(prefix: str) -> UserLogin:
    """Return the login that the gateway adds under this prefix. It does so after the API is built."""
    return UserLogin(
        lambda ctx, is_call: account_of_context(ctx).logins._credentials(prefix, ctx, is_call),
        lambda ctx, error: account_of_context(ctx).logins._renew(prefix, ctx, error),
    )


def api_arguments(name: str, entry: RemoteConfig) -> tuple[Any, Any]:
    """Return the API and the options of `Server.add_api`."""
    require_usable(entry)
    options = _source_options(name, entry, ApiOptions)
    if timeout := entry.option("request_timeout"):
        options.setdefault("timeout", timeout)
    for key, values in ("headers", entry.headers), ("auth", entry.credentials):
        options[key] = common(values) | for_each_user(name, values)
    if entry.auth and entry.auth.type != "none":
        options["auth"] = _login_of_caller(options["prefix"]) if entry.auth.per_user else make_auth(entry)
    return entry.fastapi.load() if entry.fastapi else entry.openapi, options
