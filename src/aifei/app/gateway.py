"""The one server of an app, and putting on it what the file offers."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from aifei.app.guards import Authorize, make_guard
from aifei.app.locks import lock_in
from aifei.app.logins import Logins, secrets_of
from aifei.app.offering import Offering, OfferingBuilder
from aifei.app.parts import Parts
from aifei.app.schema import ServerConfig
from aifei.app.servers import add_own_entries, make_server
from aifei.mcp import Mount
from aifei.mcp.server.gateway.options import HiddenMount
from aifei.mcp.server.server import parts_of


class Gateway:
    """Owns `server`, through which each call of an entry goes, whoever makes it.

    At first it has only the policies of `ai.mcp.server`, and the entries that `use` names. `publish` adds what is for
    clients, so a program that only runs an agent needs no token of that section, and imports none of its functions.
    `authorize` guards it if the file does not. Raises `ConfigError` if a setting cannot be used.
    """

    def __init__(self, parts: Parts, authorize: Authorize | None) -> None:
        entry = parts.config.mcp.server or ServerConfig()
        entry.require_variables()
        self.is_published = False
        self.first, self._given_guard = entry, authorize
        self.served = Offering(parts, entry, lock=lock_in(parts.config))
        self._used: frozenset[str] = frozenset()
        self._own_mounts: list[Mount] = []
        self._lock = threading.RLock()  # Until the server has a loop, several threads may change it.
        with entry.blamed():
            self.server = make_server(entry, parts.search(entry.search))
            self.server.configure(base_url=entry.base_url)
            self.served.read_policies()
        self._logins = Logins(self.server, entry)
        self.builder = OfferingBuilder(self.server, entry, self._logins)
        self._inside = parts_of(self.server)
        self._inside.catalog.lock = self.served.lock
        self._inside.folder = str(parts.config._folder or Path())

    @property
    def calls_own_app(self) -> bool:
        """Whether an entry is one of the program's FastAPI apps, which expects the program's event loop."""
        return any(entry.fastapi for entry in self.served.parts.config.mcp.servers.values())

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop on which the server is serving, or None."""
        return self._inside.lifecycle.home

    async def wait_for_calls(self) -> None:
        """Wait until the calls that are running now have ended. Call this on the server's loop."""
        await self._inside.wait_for_calls()

    def _change(self, change: Callable[[], None]) -> None:
        def locked() -> None:
            with self._lock:
                change()

        self._inside.lifecycle.at_home(locked)

    def publish(self) -> None:
        """Add the guard, the functions and all that the file exposes."""
        if not self.is_published:
            self._change(self._publish)

    def _publish(self) -> None:
        if self.is_published:
            return
        parts, entry = self.served.parts, self.served.entry
        if entry.auth:  # Only a server that is running goes on without its token.
            entry.auth.require_variables()
        self.served.authorize = make_guard(self.first, entry.auth) if entry.auth else None
        if (guard := self.served.authorize if entry.auth else self._given_guard) is not None:
            self.server.deployment["authorize"] = guard
            self._inside.access.replace(guard)
        with entry.blamed():
            self._own_mounts = add_own_entries(self.server, self.first)
            self._put(self.builder.build(self.served, parts, self._used, publishes=True))
        self.is_published = True

    def use(self, name: str) -> None:
        """Have an entry among the sources from now on, whether or not it is exposed."""
        if name not in self._used or not self.served.has(name):
            self._change(lambda: self._use(name))

    def _use(self, name: str) -> None:
        remote = self.served.parts.config.mcp.servers.get(name)
        if remote and (remote.login.per_user or secrets_of(remote)) and self.served.parts.config.mcp.server:
            self._publish()  # Its users log in, or enter their keys, at this server.
        self._inside.serve_single_sources()
        if remote and not self.served.has(name):
            old = self.served
            new = replace(old, mounts=dict(old.mounts), apis=dict(old.apis), logins=dict(old.logins))
            self.builder.add_source(new, name)
            self._put(new)
        self._used |= {name}

    def prepare(self, parts: Parts) -> Offering:
        """Build what a reading of the file offers, and change nothing that is served. Raises `ConfigError`."""
        if parts.config.mcp.server is None and self.served.parts.config.mcp.server:
            raise parts.config.error("mcp", "has no `server` any more")
        return self.builder.build(self.served, parts, self._used, publishes=self.is_published)

    def swap(self, new: Offering) -> Offering:
        """Serve an offering, but for its `authorize`, and return the one that it replaces."""
        with self._lock:
            if self.is_published and not new.is_published:  # It was published meanwhile.
                new = self.prepare(new.parts)
            old = self.served
            self._put(new)
        return old

    def _put(self, new: Offering) -> None:
        """Serve an offering's skills, agents, login tools and sources."""
        old, server = self.served, self.server
        try:
            self._put_skills(old, new)
        except ValueError:  # Two skills have one URI, which shows only now. Nothing else has been changed yet.
            self._put_skills(new, old)
            raise
        self._logins.remove(old.logins.keys() - new.logins.keys())
        for name in old.agents.keys() - new.agents.keys():
            with contextlib.suppress(KeyError):  # The program has removed it already.
                del server.tools[name]
        for name, tool in new.agents.items():
            if old.agents.get(name) != tool:
                from aifei.app.exposed_agents import expose_agent

                expose_agent(server, tool.agent, name=name, description=tool.description, scopes=tool.scopes)
        for prefix, login in new.logins.items():
            if old.logins.get(prefix) != login:
                self._logins.add(prefix, login)
        catalog = self._inside.catalog
        catalog.lock = new.lock
        self._inside.replace_policies(new.policies | new.own_tools)
        self._inside.replace_limits(new.limits)
        if new.middleware != old.middleware:  # The program's own come after those of the file, and stay.
            self._inside.replace_middleware(new.middleware + self._inside.middleware.functions[len(old.middleware) :])
        self._logins.ask_for_secrets(old.entries, new.entries)
        self._put_apis(old, new)
        self.served = new
        mounts = list(self._own_mounts)
        for name, (client, options) in new.mounts.items():
            hook = {"auth": self._logins.hooks[options["prefix"]]} if "auth" in options else {}
            mounts.append((Mount if name in new.exposed else HiddenMount)(client, **options | hook))
        if mounts or old.mounts:
            ours = [*(mount.upstream for mount in self._own_mounts), *(client for client, _ in old.mounts.values())]
            added = [it.mount for it in self._inside.mounts.sources if it.mount.upstream not in ours]  # By the program.
            self._inside.mounts.replace([*mounts, *added])
        if new.lock != old.lock:
            if self._inside.is_gateway:  # The program's own mounts are held to it too.
                self._inside.mounts.replace([source.mount for source in self._inside.mounts.sources])
            catalog.arrange(catalog.all_sources)

    def _put_apis(self, old: Offering, new: Offering) -> None:
        if new.apis == old.apis and all(api.exposed == (name in new.exposed) for name, api in new.apis.items()):
            return
        for name, api in new.apis.items():
            api.exposed = name in new.exposed
            if old.apis.get(name, api) is not api and not self._inside.catalog.locked(name):
                _log_new_document(name, old.apis[name], api)
            api.rules.shared.key = f"api:{name}"  # type: ignore[attr-defined]  # Rates outlast a new document or rule.
        catalog, replaced = self._inside.catalog, {*old.apis.values()}
        others = [source for source in catalog.all_sources if source not in replaced]
        # APIs come before the mounts, so a tool's name never depends on which upstream has answered.
        place = next((at for at, source in enumerate(others) if source.per_caller), len(others))
        catalog.arrange([*others[:place], *new.apis.values(), *others[place:]])

    def _put_skills(self, old: Offering, new: Offering) -> None:
        for folder, read in old.skills.items():  # All that go are taken away first, since a skill may have moved.
            if read is not new.skills.get(folder):
                self._inside.skills.publish(os.path.realpath(folder), [], {})
        for folder, read in new.skills.items():
            if read is not old.skills.get(folder):
                with new.entry.blamed():
                    self._inside.skills.publish(os.path.realpath(folder), *read[1])

    async def close(self) -> None:
        """Close the server, and the store of its users' logins."""
        try:
            await self.server.close()
        finally:
            await self._logins.close()


def _log_new_document(name: str, old: Any, new: Any) -> None:
    from aifei.mcp.server.openapi.locked import log_new_document

    # A document at a URL may not have been read yet, and a `NarrowedApi` has none of its own.
    if getattr(old, "tools", None) and getattr(new, "tools", None):
        log_new_document(name, old.tools, new.tools)
