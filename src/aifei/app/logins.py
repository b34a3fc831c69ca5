"""What users bring to an app's upstreams: their own logins, and their own keys."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aifei.app.guards import make_proxy
from aifei.app.schema import RemoteConfig, ServerConfig
from aifei.app.templates import secrets_in
from aifei.mcp import Server
from aifei.mcp.server.server import parts_of


@dataclass(frozen=True)
class UserLogin:
    """How each user logs in to one upstream."""

    url: str
    options: dict[str, Any]


def user_login(remote: RemoteConfig, prefix: str) -> UserLogin:
    """Return the login of an entry with `perUser`. Raises `ConfigError` or ValueError for a bad setting."""
    from aifei.mcp import OAuth
    from aifei.mcp.oauth.documents import secure_setting

    options = remote.login.given(but=("type", "per_user"))
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", prefix):
        raise remote.error("", "has `perUser`, so its name or `prefix` is up to 50 letters, digits, _ and -")
    if options.get("client_secret") and not options.get("issuer"):
        raise remote.login.error("client_secret", "needs `issuer`, the only one that it is sent to")
    OAuth(**options)  # It checks them.
    url = secure_setting(remote.url or remote.option("base_url"))
    return UserLogin(url, options | {"tool_scopes": remote.option("scopes") or ()})


def secrets_of(remote: RemoteConfig) -> list[str]:
    """Return the names of the keys that each user has to enter for an entry."""
    return secrets_in(remote.headers, remote.env, remote.credentials)


class Logins:
    """Keeps a server's login tools and account page in step with what it serves.

    `hooks` has the `auth` of a mount, for each prefix that has a login.
    """

    def __init__(self, server: Server, entry: ServerConfig) -> None:
        self.hooks: dict[str, Any] = {}
        self._server, self._entry = server, entry
        self._store: Any = None

    def open(self) -> None:
        """Make the store of users' logins, unless it is there."""
        from aifei.mcp import UpstreamLogins

        if self._store is None:
            entry = self._entry
            settings = entry.upstream_logins.given() if entry.upstream_logins else {}
            if "sign_in" in settings:
                settings["sign_in"] = make_proxy(entry, settings["sign_in"])
            self._store = UpstreamLogins(self._server, base_url=entry.base_url, **settings)

    def remove(self, prefixes: set[str]) -> None:
        """Stop offering the logins with these prefixes."""
        for prefix in prefixes:
            for verb in ("login", "logout"):
                with contextlib.suppress(KeyError):  # The program has removed it already.
                    del self._server.tools[f"{prefix}_{verb}"]
            self._store._stop_offering(prefix)

    def add(self, prefix: str, login: UserLogin) -> None:
        """Offer a login, in place of any with that prefix."""
        self.hooks[prefix] = self._store.add(prefix, login.url, **login.options)

    def ask_for_secrets(self, old: Mapping[str, RemoteConfig], new: Mapping[str, RemoteConfig]) -> None:
        """Have the account page ask for the keys of the `new` entries, and no longer for those of the `old` ones."""
        before, now = _by_secret(old), _by_secret(new)
        for name in before.keys() - now.keys():
            parts_of(self._server).for_people.account.secrets.wanted.pop(name, None)
        for name, entries in now.items():
            scopes = set.intersection(*(set(entry.option("scopes") or ()) for entry in entries.values()))
            self._server.add_secret(name, f"Used for {', '.join(entries)}", scopes=scopes)

    async def close(self) -> None:
        """Close the store."""
        if self._store:
            await self._store.close()


def _by_secret(entries: Mapping[str, RemoteConfig]) -> dict[str, dict[str, RemoteConfig]]:
    found: dict[str, dict[str, RemoteConfig]] = {}
    for name, remote in entries.items():
        for secret in secrets_of(remote):
            found.setdefault(secret, {})[name] = remote
    return found
