"""The Skills extension through a gateway: the server's own skills first, and then those of its mounts."""

import contextlib
from collections.abc import Callable
from typing import Any

from ...protocol import messages
from ...protocol.errors import INVALID_PARAMS, RpcError, ToolError
from ..catalog.entry import Entry
from ..core.exchange import Exchange, Result
from ..core.methods import Handler, Method
from ..core.params import ListParams, UriParams
from ..core.pipeline import Policy
from . import uris
from .source import Gateway, MountedSource

_CURSOR = "mounted:"
_MOST_IN_PAGE = 100


class _DirectoryParams(ListParams, kw_only=True):
    uri: str


class RelayedSkills:
    """Answers the extension's methods. `own` has the handlers of the server's own skills, if it has any."""

    def __init__(self, gateway: Gateway, sources: Callable[[], list[MountedSource]], limited: Policy) -> None:
        self.own: dict[str, Handler] = {}
        self._gateway, self._sources, self._limited = gateway, sources, limited

    def methods(self) -> list[Method]:
        """Return this part of the method table."""
        return [
            Method("skills/list", self._list, ListParams, capability="resources", cacheable=True),
            Method("skills/get", self._relay, UriParams, capability="resources", cacheable=True),
            Method("resources/directory/read", self._relay, _DirectoryParams, capability="resources"),
        ]

    async def _entries(self, uri: str, exchange: Exchange) -> list[Entry]:
        """Return the entries through which this caller may read a URI at an upstream."""
        catalog = self._gateway.catalog
        reached = await catalog.reach(uri, exchange)
        return [entry for entry in reached if entry.upstream is not None and catalog.shows(entry, exchange.user)]

    async def _list(self, exchange: Exchange) -> Result:
        from ...protocol.skills import SKILLS

        cursor = exchange.params.cursor or ""
        page: Result = {"skills": []}
        start = cursor.removeprefix(_CURSOR) if cursor.startswith(_CURSOR) else "0"
        if not cursor.startswith(_CURSOR) and (own := self.own.get(exchange.method)):
            if "nextCursor" in (page := await own(exchange)):
                return page
        elif cursor and not (cursor.startswith(_CURSOR) and start.isdecimal() and len(start) < 10):
            raise RpcError(INVALID_PARAMS, "Invalid cursor")
        await self._gateway.catalog.ready("resources")
        skills = []
        for source in self._sources():
            with contextlib.suppress(RpcError, ToolError):  # A mount that refuses this caller costs only its own.
                offer, listed = await source.skills(exchange) if source.admits(exchange) else (source.offer, [])
                for skill in map(messages.plain, listed if source.available else ()):
                    if source.link(skill["uri"], offer) != skill["uri"]:
                        skill = _qualified(skill, source.key)
                    if await self._entries(skill["uri"], exchange):
                        skills.append(skill)
        exchange.cache_hints = self._gateway.catalog.upstream_hints(SKILLS, exchange.user)
        end = int(start) + _MOST_IN_PAGE
        more = {"nextCursor": f"{_CURSOR}{end}"} if end < len(skills) else {}
        return {"skills": [*page["skills"], *skills[int(start) : end]], **more}

    async def _relay(self, exchange: Exchange) -> Result:
        uri = exchange.params.uri
        failure: Exception = RpcError(INVALID_PARAMS, f"Nothing of a skill is served at {uri[:200]}")
        if own := self.own.get(exchange.method):
            try:
                return await own(exchange)
            except RpcError as error:
                failure = error
        source = next((source for source in self._sources() if source.claims(uri)), None)
        for entry in await self._entries(uri, exchange):
            exchange.entry = entry
            with contextlib.suppress(RpcError):
                result = await self._limited(entry, _ask_upstream)(exchange)
                if source and "skill" in result:
                    return result | {"skill": _qualified(result["skill"], source.key)}
                return _qualified(result, source.key) if source else result
        raise failure


async def _ask_upstream(exchange: Exchange) -> Result:
    entry: Entry = exchange.entry
    return await entry.run(exchange, None)


def _qualified(item: dict[str, Any], key: str) -> dict[str, Any]:
    """Return a skill, a file or a directory's listing with the upstream's key in each of its URIs."""
    changed: dict[str, Any] = {"uri": uris.qualify(item["uri"], key)} if "uri" in item else {}
    if isinstance(item.get("resources"), list):
        changed["resources"] = [_qualified(part, key) for part in item["resources"]]
    return item | changed
