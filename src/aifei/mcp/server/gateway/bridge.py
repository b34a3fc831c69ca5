"""A gateway with one upstream and no prefix stands in for it: it takes on its identity and its extensions."""

from collections.abc import Callable

import msgspec
from msgspec import Raw, structs

from ...protocol import apps, messages, types
from ...protocol.errors import METHOD_NOT_FOUND, RpcError
from ...protocol.framing import on_one_line
from ..catalog.entry import NotStarted
from ..catalog.source import Source
from ..core.exchange import Exchange, Result
from ..core.methods import ANY_OTHER, Method
from ..limits import unavailable
from ..state.introduction import Profile
from .connection import SKILLS_EXTENSION
from .source import Gateway, MountedSource

_UNNAMED = types.Implementation("aifei", "0.0.0")
_OWN_EXTENSIONS = (apps.EXTENSION, SKILLS_EXTENSION, messages.TASKS_EXTENSION)
# The gateway answers for these families itself. A method of theirs that it does not serve is meant to be off.
_OWN_FAMILIES = frozenset(
    {*types.KINDS, "completion", "logging", "notifications", "server", "skills", "subscriptions", "tasks"}
)
_OWN_NOTIFICATIONS = _OWN_FAMILIES | {"elicitation", "initialized", "roots"}


class Bridge:
    """Makes a server's `profile` follow its sole upstream, and relays the messages of that upstream's extensions.

    The gateway cannot tell what such a method does, so it could get around any rule. It is therefore relayed only
    where there is no rule: the mount has no option that limits or renames, and the server has no `visible`.
    """

    def __init__(self, gateway: Gateway, profile: Profile, sources: Callable[[], list[MountedSource]]) -> None:
        self._gateway, self._profile, self._sources = gateway, profile, sources
        self._own_info, self._own_capabilities = profile.info, profile.capabilities
        self._taken: list[str] = []
        gateway.passes = self._passes

    def _passes(self, source: Source, method: str) -> bool:
        family = method.removeprefix("notifications/").partition("/")[0]
        return source is self._unruled() and family not in _OWN_NOTIFICATIONS

    def _sole(self) -> MountedSource | None:
        sources = self._sources()
        sole = sources[0] if len(sources) == 1 else None
        return sole if sole and not (sole.rules.prefix or sole.rules.scopes or sole.is_personal) else None

    def _unruled(self) -> MountedSource | None:
        if (sole := self._sole()) is None or self._gateway.catalog.visible or "allow" in sole.mount.served:
            return None
        return None if any(value for name, value in sole.mount.served.items() if name != "name") else sole

    def take_on(self) -> None:
        """Bring the profile up to date with what the upstream has said about itself."""
        profile, sole, unruled = self._profile, self._sole(), self._unruled()
        theirs = sole.offer.info if sole else None
        profile.info = _completed(self._own_info, theirs) if theirs else self._own_info
        while self._taken:
            profile.extensions.pop(self._taken.pop(), None)
        profile.capabilities = own = self._own_capabilities
        if unruled:
            offer = unruled.offer
            self._taken = [name for name in offer.extensions if name not in (*_OWN_EXTENSIONS, *profile.extensions)]
            profile.extensions.update({name: offer.extensions[name] for name in self._taken})
            if offer.experimental:
                profile.capabilities = own | {"experimental": {**offer.experimental, **own.get("experimental", {})}}

    def method(self) -> Method:
        """Return the method that gets every request which the gateway does not serve itself."""
        return Method(ANY_OTHER, self._relay)

    async def _relay(self, exchange: Exchange) -> Result:
        source = None if exchange.method.partition("/")[0] in _OWN_FAMILIES else self._unruled()
        if source:
            await self._gateway.catalog.ready("tools")
        if not source or not (source.offer.experimental or source.offer.extensions.keys() - _OWN_EXTENSIONS):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {exchange.method[:200]}")
        params: dict[str, Raw] = msgspec.json.decode(on_one_line(exchange.raw), type=dict[str, Raw] | None) or {}
        params.pop("_meta", None)
        exchange.ran = True
        try:
            return await source.relay(params, exchange, source.offer)
        except NotStarted as reason:
            exchange.ran = False
            raise unavailable(str(reason)) from None


def _completed(own: types.Implementation, theirs: types.Implementation) -> types.Implementation:
    """Return the gateway's identity, with the upstream's wherever the gateway was given none."""
    unset = [name for name in own.__struct_fields__ if getattr(own, name) == getattr(_UNNAMED, name)]
    return structs.replace(own, **{name: getattr(theirs, name) for name in unset})
