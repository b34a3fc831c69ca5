"""Moving a server that is running from one reading of the file to the next."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aifei.app.changes import fingerprint
from aifei.app.gateway import Gateway
from aifei.app.guards import lost_access, rights_changed
from aifei.app.narrowing import narrowed_offering
from aifei.app.narrowing_guards import narrowed_guard
from aifei.app.offering import Offering, limits_of
from aifei.app.schema import Config, ServerConfig
from aifei.app.sections import camel, fields_of
from aifei.concurrency import spawn
from aifei.documents import ConfigError
from aifei.mcp import RpcError, Server
from aifei.mcp.server.options import FIXED_LIMITS, PolicyOptions
from aifei.mcp.server.server import parts_of
from aifei.options import declared

_RELOADED = ("lock", "expose", "skills", "auth", "limits", "middleware", "search", "code", *declared(PolicyOptions))
_TO_TELL = 0.25  # Seconds that a reload waits for its notifications to be sent.


async def apply_rights(gateway: Gateway, config: Config) -> None:
    """Apply what a reading takes away, though it cannot be served whole. Call this on the server's loop."""
    old, entry = gateway.served, config.mcp.server
    if (entry is None and old.parts.config.mcp.server) or (old.entry.auth and not (entry and entry.auth)):
        return  # The file may be only half written.
    new = narrowed_offering(old, config, parts_of(gateway.server).catalog.all_sources)
    if gateway.is_published and old.entry.auth and entry and entry.auth:
        with contextlib.suppress(ConfigError):  # The reload reports it.
            narrowed = old.entry.changed(auth=narrowed_guard(old.entry.auth, entry.auth))
            new.authorize, new.entry = gateway.builder.guard_for(old, narrowed), narrowed
    if replace(new, entry=old.entry) != old:
        await _switch(gateway, new)


async def serve(gateway: Gateway, new: Offering) -> None:
    """Serve an offering in place of the present one. Call this on the server's loop."""
    await _switch(gateway, new)
    _read_documents_again(gateway)


async def _switch(gateway: Gateway, new: Offering) -> None:
    server = gateway.server
    if views_changed := gateway.is_published and rights_changed(gateway.served.entry.auth, new.entry.auth):
        await _tell_clients(server)  # The stream of a user whose scopes have changed is about to end.
    # Nothing from here to the change of `authorize` gives way to a request, so none sees half of a reload.
    old, new = gateway.swap(new), gateway.served
    if new.authorize is not old.authorize:
        await server.replace_authorize(new.authorize)
        await asyncio.gather(*map(server.disconnect_user, lost_access(old.entry.auth, new.entry.auth)))
    else:
        await parts_of(server).rights.review()
    if views_changed:
        await _tell_clients(server)


def _read_documents_again(gateway: Gateway) -> None:
    """Have each API whose document is at a URL read it anew. The reload does not wait for that."""
    for api in gateway.served.apis.values():
        from aifei.mcp.server.openapi.fetched import FetchedApi

        if isinstance(api, FetchedApi):
            api.read_again(gateway.wait_for_calls)


async def _tell_clients(server: Server) -> None:
    """Tell clients that their lists have changed. A Redis that is slow or down does not hold up the reload."""

    async def tell(notify: Callable[[], Any]) -> None:
        with contextlib.suppress(RpcError):  # The clients of this worker have been told all the same.
            await notify()

    kinds = server.notify_tools_changed, server.notify_resources_changed, server.notify_prompts_changed
    await asyncio.wait([spawn(tell(notify)) for notify in kinds], timeout=_TO_TELL)


def needing_restart(gateway: Gateway, config: Config) -> list[str]:
    """Return the keys of the server that differ from those that it started with, and cannot be reloaded."""
    first, entry = gateway.first, config.mcp.server or ServerConfig()
    fields = [name for name in fields_of(ServerConfig) if name not in _RELOADED]
    changed = [name for name in fields if fingerprint(getattr(first, name)) != fingerprint(getattr(entry, name))]
    before, now = limits_of(first), limits_of(entry)
    changed += [f"limits.{name}" for name in FIXED_LIMITS if getattr(before, name) != getattr(now, name)]
    return [".".join([first.location, *map(camel, name.split("."))]) for name in changed]
