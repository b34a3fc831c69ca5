"""What one reading of the file offers: checked and built, with no change to what is being served."""

import contextlib
import importlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aifei.app import remotes
from aifei.app.changes import files_under, fingerprint, stamps
from aifei.app.guards import Authorize, check_ids_stay, make_guard
from aifei.app.locks import lock_in
from aifei.app.logins import Logins, UserLogin, secrets_of, user_login
from aifei.app.parts import Parts
from aifei.app.schema import RemoteConfig, ServerConfig
from aifei.app.sections import Section
from aifei.app.servers import policies_of
from aifei.documents import ConfigError
from aifei.mcp import Client, Limits, Mount, Server
from aifei.mcp.server.catalog.invoker import exception_types
from aifei.mcp.server.options import PolicyOptions
from aifei.mcp.server.policy.install import rules_in
from aifei.mcp.server.server import parts_of
from aifei.options import read_options

if TYPE_CHECKING:
    from aifei.mcp.server.catalog.source import Source
    from aifei.mcp.server.lock.file import Lock


@dataclass(frozen=True)
class _AgentTool:
    agent: Any
    description: str
    scopes: frozenset[str]


@dataclass
class Offering:
    """All that a reload can change, checked and built but not yet served.

    `mounts` and `apis` have each entry that is in use, by its name. Clients get only those in `exposed`.
    """

    parts: Parts
    entry: ServerConfig
    authorize: Authorize | None = None
    lock: "Lock | None" = None
    policies: dict[str, Any] = field(default_factory=dict)  # The server's `PolicyOptions`.
    own_tools: dict[str, Any] = field(default_factory=dict)  # Its `search` and `code`.
    limits: Limits = field(default_factory=Limits)
    middleware: list[Any] = field(default_factory=list)
    is_published: bool = False
    exposed: frozenset[str] = frozenset()
    mounts: dict[str, tuple[Client, dict[str, Any]]] = field(default_factory=dict)
    apis: "dict[str, Source]" = field(default_factory=dict)
    logins: dict[str, UserLogin] = field(default_factory=dict)  # By prefix.
    agents: dict[str, _AgentTool] = field(default_factory=dict)
    skills: dict[Path, tuple[object, Any]] = field(default_factory=dict)  # Each folder's stamps, and its content.

    def read_policies(self) -> None:
        """Fill in all that the server's section says about each call. Raises `ConfigError` or ImportError."""
        entry = self.entry
        self.policies = checked_policies(entry)
        with entry.blamed():
            self.own_tools = {"search": self.parts.search(entry.search) or False, "code": entry.option("code")}
            self.limits = limits_of(entry)
            self.middleware = [path.function() for path in entry.middleware]
            if self.own_tools["code"]:  # A missing extra has to show before anything is changed.
                importlib.import_module("aifei.mcp.server.extensions.scripts.tool")

    def has(self, name: str) -> bool:
        """Tell whether an entry of `ai.mcp.servers` is among the sources."""
        return name in self.mounts or name in self.apis

    @property
    def entries(self) -> dict[str, RemoteConfig]:
        """The entries of `ai.mcp.servers` that are among the sources."""
        return {name: remote for name, remote in self.parts.config.mcp.servers.items() if self.has(name)}


class OfferingBuilder:
    """Builds the offerings of a server that has started with the settings `first`. Its methods raise `ConfigError`."""

    def __init__(self, server: Server, first: ServerConfig, logins: Logins) -> None:
        self._server, self._first, self._logins = server, first, logins

    def build(self, served: Offering, parts: Parts, used: Collection[str], *, publishes: bool) -> Offering:
        """Return what follows on `served`. The entries in `used` are among its sources, exposed or not."""
        entry = parts.config.mcp.server or ServerConfig()
        entry.require_variables()
        offering = Offering(parts, entry, lock=lock_in(parts.config), is_published=publishes)
        offering.read_policies()
        if served.lock and not offering.lock:  # It may be missing only for a moment, as during a checkout.
            raise ConfigError(f"{parts.config.lock_file} is gone, and only a restart turns the lock off")
        if publishes:
            offering.authorize, offering.exposed = self.guard_for(served, entry), frozenset(entry.expose)
            for name in dict.fromkeys(entry.expose):
                if name in parts.config.agents:
                    offering.agents[name] = self._agent_tool(name, parts)
                else:
                    self.add_source(offering, name)
            for name in offering.agents:
                for server in parts.servers_of(parts.config.agents[name]):
                    self.add_source(offering, server)
            with entry.blamed():
                offering.skills = {folder: _read_skills(served, folder) for folder in filter(None, entry.skills)}
        for name in sorted(used):
            with contextlib.suppress(ConfigError):  # This is said when it is next used.
                self.add_source(offering, name)
        return offering

    def add_source(self, offering: Offering, name: str) -> None:
        """Add an entry of `ai.mcp.servers` to an offering, unless it is gone or disabled."""
        parts = offering.parts
        remote = parts.config.mcp.servers.get(name)
        if remote is None or remote.disabled or offering.has(name):
            return
        if secrets_of(remote):
            self._require_users(remote, "", offering)
        if remote.is_api:
            if remote.login.per_user:
                with remote.blamed():
                    self._add_login(offering, remote, remote.prefix_for(name))
            offering.apis[name] = parts.api(name)
            return
        client = parts.upstream(name)
        with remote.blamed():
            options = remotes.mount_options(name, remote)
            Mount(client, **options)  # It checks them.
            if remote.login.per_user:
                self._add_login(offering, remote, options["prefix"])
                options["auth"] = None
        offering.mounts[name] = client, options

    def guard_for(self, served: Offering, entry: ServerConfig) -> Authorize | None:
        """Return the `authorize` that follows on that of `served`."""
        if fingerprint(entry.auth) == fingerprint(served.entry.auth):
            return served.authorize
        if entry.auth is None:  # The file may be only half written, and that must never open the server to all.
            raise entry.error("auth", "is gone, and only a restart turns authentication off")
        if self._server.deployment.get("authorize") is not served.authorize:
            raise entry.error("auth", "cannot be used, since the server was given other authentication")
        check_ids_stay(served.entry.auth if served.is_published else None, entry.auth)
        authorize = make_guard(self._first, entry.auth)
        with entry.auth.blamed():  # Otherwise this would fail when half of the reload is done.
            parts_of(self._server).for_people.with_same_ids(authorize)
        return authorize

    def _agent_tool(self, name: str, parts: Parts) -> _AgentTool:
        about = parts.config.agents[name]
        if self._first.option("strict_tool_names") is not False and not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name):
            raise about.error("", "is exposed as a tool, so its name is 1 to 128 of A-Z, a-z, 0-9, _, . and -")
        description = about.description or f"Ask the agent {name}" + (f" ({about.role})." if about.role else ".")
        return _AgentTool(parts.agent(name), description, frozenset(" ".join(about.scopes).split()))

    def _add_login(self, offering: Offering, remote: RemoteConfig, prefix: str) -> None:
        offering.logins[prefix] = user_login(remote, prefix)
        self._require_users(remote.login, "per_user", offering)
        self._logins.open()

    def _require_users(self, section: Section, field: str, offering: Offering) -> None:
        guard = offering.entry.auth
        if not (offering.authorize or self._server.deployment.get("authorize")) or (guard and guard.token):
            raise section.error(field, "needs an `ai.mcp.server.auth` that tells users apart")


def _read_skills(served: Offering, folder: Path) -> tuple[object, Any]:
    from aifei.mcp.server.extensions.skill_folders import read_folder

    now, before = stamps(files_under(folder)), served.skills.get(folder)
    return before if before and before[0] == now else (now, read_folder(folder))


def limits_of(entry: ServerConfig) -> Limits:
    """Return the limits that the file gives the server."""
    return Limits(**given.given()) if (given := entry.option("limits")) else Limits()


def checked_policies(entry: ServerConfig) -> dict[str, Any]:
    """Return the `PolicyOptions` that the file gives the server. Raises `ConfigError`."""
    with entry.blamed():
        options = read_options(PolicyOptions, policies_of(entry))
        rules_in(options)  # These two check them.
        exception_types(options.get("show_errors"))
    return options
