"""A gateway with one upstream and no prefix stands in for it: it takes on its identity and its extensions."""

import msgspec
from msgspec import Raw, structs

from ...protocol import apps, messages, types
from ...protocol.errors import METHOD_NOT_FOUND, RpcError
from ...protocol.framing import on_one_line
from ..catalog.entry import NotStarted
from ..core.exchange import Exchange, Result
from ..core.identity import User
from ..core.methods import ANY_OTHER, Method
from ..core.rights import Rights, Standing
from ..limits import unavailable
from ..state.introduction import Profile
from .callers import with_stream_id
from .connection import SKILLS_EXTENSION
from .source import OWN_FAMILIES, GatewayContext, MountedSource

_UNNAMED = types.Implementation("aifei", "0.0.0")
_OWN_EXTENSIONS = (apps.EXTENSION, SKILLS_EXTENSION, messages.TASKS_EXTENSION)


class Bridge:
    """Makes a server's `profile` follow its sole upstream, and relays the messages of that upstream's extensions.

    The gateway cannot tell what such a method does, so it could get around any rule. It is therefore relayed only
    where there is no rule: the mount has no option that limits or renames, and the server has no `visible`.
    """

    def __init__(self, gateway: GatewayContext, profile: Profile) -> None:
        self._gateway, self._profile = gateway, profile
        self._own_info, self._own_capabilities = profile.info, profile.capabilities
        self._taken: list[str] = []

    def _sole(self) -> MountedSource | None:
        return next((source for source in self._gateway.mounts if source.stands_alone), None)

    def _unruled(self) -> MountedSource | None:
        return sole if (sole := self._sole()) and sole.is_transparent else None

    def take_on(self) -> None:
        """Bring the profile up to date with what the upstream has said about itself."""
        profile, sole, unruled = self._profile, self._sole(), self._unruled()
        theirs = sole.offer.lists.info if sole else None
        profile.info = _completed(self._own_info, theirs) if theirs else self._own_info
        while self._taken:
            profile.extensions.pop(self._taken.pop(), None)
        profile.capabilities = own = self._own_capabilities
        if unruled:
            offer = unruled.offer.lists
            self._taken = [name for name in offer.extensions if name not in (*_OWN_EXTENSIONS, *profile.extensions)]
            profile.extensions.update({name: offer.extensions[name] for name in self._taken})
            if offer.experimental:
                profile.capabilities = own | {"experimental": {**offer.experimental, **own.get("experimental", {})}}

    def method(self, rights: Rights) -> Method:
        """Return the method that gets every request which the gateway does not serve itself."""
        return Method(ANY_OTHER, rights.guarding(self._standing, self._relay))

    def _standing(self, exchange: Exchange, user: User | None) -> Standing:
        """Such a request may be a stream that never finishes, so it also ends when its token has expired."""
        return Standing.ALLOWED if self._unruled() and not exchange.live.state.muted else Standing.REFUSED

    async def _relay(self, exchange: Exchange) -> Result:
        is_own = exchange.method.partition("/")[0] in OWN_FAMILIES or exchange.source is not None
        source = None if is_own else self._unruled()
        if source:
            await self._gateway.catalog.ready("tools")
        if not source or not (
            source.offer.lists.experimental or source.offer.lists.extensions.keys() - _OWN_EXTENSIONS
        ):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {exchange.method[:200]}")
        params: dict[str, Raw] = msgspec.json.decode(on_one_line(exchange.raw), type=dict[str, Raw] | None) or {}
        params.pop("_meta", None)
        exchange.record.ran = True
        try:
            return with_stream_id(await source.relay(params, exchange, source.offer), exchange.id)
        except NotStarted as reason:
            exchange.record.ran = False
            raise unavailable(str(reason)) from None


def _completed(own: types.Implementation, theirs: types.Implementation) -> types.Implementation:
    """Return the gateway's identity, with the upstream's wherever the gateway was given none."""
    unset = [name for name in own.__struct_fields__ if getattr(own, name) == getattr(_UNNAMED, name)]
    return structs.replace(own, **{name: getattr(theirs, name) for name in unset})
