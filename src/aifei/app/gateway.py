"""The server that `ai.mcp.server` describes, and keeping it in step with the file while it runs."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aifei.app import remotes
from aifei.app.changes import files_under, fingerprint, stamps
from aifei.app.guards import Authorize, lost_access, make_guard, make_proxy, rights_changed
from aifei.app.parts import Parts
from aifei.app.schema import Config, RemoteConfig, ServerConfig
from aifei.app.sections import camel, fields_of
from aifei.app.servers import limits_of, make_server
from aifei.concurrency import spawn
from aifei.mcp import Mount, RpcError

_RELOADED = ("expose", "skills", "auth")
_TO_TELL = 0.25  # Seconds that a reload waits for its notifications to be sent.


@dataclass(frozen=True)
class _AgentTool:
    agent: Any
    description: str
    scopes: frozenset[str]


@dataclass(frozen=True)
class _UserLogin:
    url: str
    options: dict[str, Any]


@dataclass
class Offering:
    """All that a reload can change, checked and built but not yet served."""

    entry: ServerConfig
    authorize: Authorize | None = None
    mounts: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)
    logins: dict[str, _UserLogin] = field(default_factory=dict)  # By prefix.
    apis: list[Any] = field(default_factory=list)
    agents: dict[str, _AgentTool] = field(default_factory=dict)
    skills: dict[Path, tuple[object, Any]] = field(default_factory=dict)  # Each folder's stamps, and its content.


class Gateway:
    """Owns `server`, which serves what `entry` names out of `parts`. `authorize` guards it if the file does not.

    Raises `ConfigError` if a setting cannot be used.
    """

    def __init__(self, entry: ServerConfig, parts: Parts, authorize: Authorize | None) -> None:
        entry.require_variables()
        if entry.auth:  # Only a server that is running goes on without its token.
            entry.auth.require_variables()
        self._first, self._first_embedder = entry, _embedder(parts.config)
        self._served = Offering(entry, make_guard(entry, entry.auth) if entry.auth else None)
        self._logins: Any = None
        self._login_hooks: dict[str, Any] = {}
        with entry.blamed():
            guard = self._served.authorize or authorize
            self.server, self._own_mounts = make_server(entry, guard, parts.search(entry.search))
            offering = self.prepare(parts)
            for mount in self._put(offering):
                self.server.mount(mount.upstream, **mount.served, **mount.connection)

    def prepare(self, parts: Parts) -> Offering:
        """Build what a reading of the file offers, and change nothing that is served. Raises `ConfigError`."""
        if (entry := parts.config.mcp.server) is None:
            raise parts.config.error("mcp", "has no `server` any more")
        entry.require_variables()
        offering = Offering(entry, self._guard_for(entry))
        for name in dict.fromkeys(entry.expose):
            remote = parts.config.mcp.servers.get(name)
            if name in parts.config.agents:
                offering.agents[name] = self._agent_tool(name, parts)
            elif remote and remote.is_api and not remote.disabled:
                offering.apis.append(parts.api(name, limits_of(self._first)))
            elif remote and not remote.disabled:
                client = parts.client(name)
                with remote.blamed():
                    Mount(client, **(options := remotes.mount_options(name, remote, exposed=True)))  # It checks them.
                    if remote.login.per_user:
                        offering.logins[options["prefix"]] = self._user_login(remote, options["prefix"], offering)
                        options["auth"] = None
                offering.mounts.append((client, options))
        with entry.blamed():
            offering.skills = {folder: self._read_skills(folder) for folder in filter(None, entry.skills)}
        return offering

    def _guard_for(self, entry: ServerConfig) -> Authorize | None:
        served = self._served
        if fingerprint(entry.auth) == fingerprint(served.entry.auth):
            return served.authorize
        if entry.auth is None:  # The file may be only half written, and that must never open the server to all.
            raise entry.error("auth", "is gone, and only a restart turns authentication off")
        if self.server.deployment.get("authorize") is not served.authorize:
            raise entry.error("auth", "cannot be used, since the server was given other authentication")
        return make_guard(self._first, entry.auth)

    def _agent_tool(self, name: str, parts: Parts) -> _AgentTool:
        about = parts.config.agents[name]
        if self._first.strict_tool_names is not False and not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name):
            raise about.error("", "is exposed as a tool, so its name is 1 to 128 of A-Z, a-z, 0-9, _, . and -")
        description = about.description or f"Ask the agent {name}" + (f" ({about.role})." if about.role else ".")
        scopes = list(about.scopes)
        for server in parts.servers_of(about):  # Or else the agent would lend its servers to those who lack them.
            remote = parts.config.mcp.servers[server]
            scopes += remote.scopes or ()
            scopes += [scope for tool in remote.tools.values() for scope in tool.scopes or ()]
        return _AgentTool(parts.agent(name), description, frozenset(" ".join(scopes).split()))

    def _user_login(self, remote: RemoteConfig, prefix: str, offering: Offering) -> _UserLogin:
        from aifei.mcp import OAuth, UpstreamLogins
        from aifei.mcp.oauth.documents import secure_setting

        first, options = self._first, remote.login.given(but=("type", "per_user"))
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", prefix):
            raise remote.error("", "has `perUser`, so its name or `prefix` is up to 50 letters, digits, _ and -")
        if options.get("client_secret") and not options.get("issuer"):
            raise remote.login.error("client_secret", "needs `issuer`, the only one that it is sent to")
        OAuth(**options)  # It checks them.
        if self._logins is None:
            guard, settings = offering.entry.auth, first.upstream_logins.given() if first.upstream_logins else {}
            if not (offering.authorize or self.server.deployment.get("authorize")) or (guard and guard.token):
                raise remote.login.error("per_user", "needs an `ai.mcp.server.auth` that tells users apart")
            if "sign_in" in settings:
                settings["sign_in"] = make_proxy(first, settings["sign_in"])
            has_proxy = "sign_in" in settings or (guard and guard.login)
            if not (has_proxy or (first.base_url and (first.secret or "secret" in settings))):
                raise remote.login.error("per_user", "needs `baseUrl` and `secret` in `ai.mcp.server`")
            self._logins = UpstreamLogins(self.server, base_url=first.base_url, **settings)
        return _UserLogin(secure_setting(remote.url or ""), options | {"tool_scopes": remote.scopes or ()})

    def _read_skills(self, folder: Path) -> tuple[object, Any]:
        from aifei.mcp.server.extensions.skill_folders import read_folder

        now, before = stamps(files_under(folder)), self._served.skills.get(folder)
        return before if before and before[0] == now else (now, read_folder(folder))

    def _put(self, new: Offering) -> list[Mount]:
        """Serve an offering's skills, agents, APIs and login tools, and return its mounts."""
        old, server = self._served, self.server
        try:
            self._put_skills(old, new)
        except ValueError:  # Two skills have one URI, which shows only now. Nothing else has been changed yet.
            self._put_skills(new, old)
            raise
        gone = [f"{it}_{verb}" for it in old.logins.keys() - new.logins.keys() for verb in ("login", "logout")]
        for name in (*gone, *old.agents.keys() - new.agents.keys()):
            with contextlib.suppress(KeyError):  # The program has removed it already.
                del server.tools[name]
        for name, tool in new.agents.items():
            if old.agents.get(name) != tool:
                from aifei.app.agents import as_tool

                server.tool(as_tool(tool.agent), name=name, description=tool.description, scopes=tool.scopes)
        for prefix, login in new.logins.items():
            if old.logins.get(prefix) != login:
                self._login_hooks[prefix] = self._logins.add(prefix, login.url, **login.options)
        if new.apis != old.apis:
            server.replace_sources(old.apis, new.apis)
        self._served = new
        mounts = list(self._own_mounts)
        for client, options in new.mounts:
            hook = {"auth": self._login_hooks[options["prefix"]]} if "auth" in options else {}
            mounts.append(Mount(client, **options | hook))
        return mounts

    def _put_skills(self, old: Offering, new: Offering) -> None:
        for folder, read in old.skills.items():  # All that go are taken away first, since a skill may have moved.
            if read is not new.skills.get(folder):
                self.server.skills.publish(os.path.realpath(folder), [], {})
        for folder, read in new.skills.items():
            if read is not old.skills.get(folder):
                with new.entry.blamed():
                    self.server.skills.publish(os.path.realpath(folder), *read[1])

    async def serve(self, new: Offering) -> None:
        """Serve an offering in place of the present one. Call this on the server's loop."""
        old, server = self._served, self.server
        if views_changed := rights_changed(old.entry.auth, new.entry.auth):
            await self._tell_clients()  # The stream of a user whose scopes have changed is about to end.
        # Nothing from here to the change of `authorize` gives way to a request, so none sees half of a reload.
        mounts = self._put(new)
        if mounts or old.mounts:
            await server.replace_mounts(mounts)
        if new.authorize is not old.authorize:
            await server.replace_authorize(new.authorize)
            await asyncio.gather(*map(server.disconnect_user, lost_access(old.entry.auth, new.entry.auth)))
        if views_changed:
            await self._tell_clients()

    async def _tell_clients(self) -> None:
        """Tell clients that their lists have changed. A Redis that is slow or down does not hold up the reload."""

        async def tell(notify: Callable[[], Any]) -> None:
            with contextlib.suppress(RpcError):  # The clients of this worker have been told all the same.
                await notify()

        server = self.server
        kinds = server.notify_tools_changed, server.notify_resources_changed, server.notify_prompts_changed
        await asyncio.wait([spawn(tell(notify)) for notify in kinds], timeout=_TO_TELL)

    def needing_restart(self, config: Config) -> list[str]:
        """Return the keys of the server that differ from those that it started with, and cannot be reloaded."""
        first, entry = self._first, config.mcp.server
        fields = [name for name in fields_of(ServerConfig) if name not in _RELOADED]
        changed = [name for name in fields if fingerprint(getattr(first, name)) != fingerprint(getattr(entry, name))]
        if "search" not in changed and _embedder(config) != self._first_embedder:
            changed.append("search")
        return [f"{first.location}.{camel(name)}" for name in changed]

    async def close(self) -> None:
        """Close the server, and the store of its users' logins."""
        try:
            await self.server.close()
        finally:
            if self._logins:
                await self._logins.close()


def _embedder(config: Config) -> object:
    """Return the settings of the embedding model that the server searches with."""
    name = config.mcp.server and config.mcp.server.search
    return fingerprint(config.embedding.models.get(name)) if isinstance(name, str) else None
