"""The links that tools have given to each user. Where rules limit an upstream's resources, these can still be read."""

import contextlib
import hashlib

import msgspec
from cachetools import TTLCache

from ....functions import to_json
from ...protocol.errors import RpcError
from ..core.exchange import Result
from ..state.cluster import Cluster
from . import uris

_MOST = 100_000
_MOST_IN_RESULT = 1_000
_LIFE = 86_400


class _Block(msgspec.Struct):
    uri: str | None = None
    resource: "_Block | None" = None


def links_in(result: Result) -> list[str]:
    """Return the URIs of the links and the embedded resources in a tool's result."""
    content = to_json(result.get("content") or [])
    try:
        blocks = msgspec.json.decode(content, type=list[_Block]) if b'"uri"' in content else ()
    except msgspec.ValidationError:
        return []
    return [uri for block in blocks if (uri := (block.resource or block).uri)]


class GivenLinks:
    """Remembers for a day which tool gave a link. With Redis, every worker knows."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._givers: TTLCache[str, str] = TTLCache(_MOST, _LIFE)

    async def note(self, mount: str, user: str | None, tool: str, links: list[str]) -> None:
        """Remember the links that a tool has given. `mount` is the key of the tool's source."""
        names = [_record(mount, user, uris.unqualify(uri, mount)) for uri in links[:_MOST_IN_RESULT]]
        self._givers.update(dict.fromkeys(names, tool))
        with contextlib.suppress(RpcError):  # The tool has run, so its result must arrive also while Redis is down.
            for name in names if self._cluster.shared else ():
                await self._cluster.backend.write(name, {"tool": tool.encode()}, _LIFE)

    async def giver_of(self, mount: str, user: str | None, uri: str) -> str | None:
        """Return the tool that gave a user one of the upstream's own URIs, or None. Raises `RpcError` in an outage."""
        name = _record(mount, user, uri)
        if (tool := self._givers.get(name)) or not self._cluster.shared:
            return tool
        stored = await self._cluster.backend.read_field(name, "tool")
        return stored.decode() if stored else None


def _record(mount: str, user: str | None, uri: str) -> str:
    return f"link:1:{hashlib.sha256(to_json([mount, user, uri])).hexdigest()}"
