"""The method table, and the stages that stand between admission and a method's handler."""

import enum
from collections.abc import Callable, Collection
from typing import Any

from msgspec import Raw

from ....functions import to_json
from ...protocol import messages
from ...protocol.errors import INVALID_PARAMS, RpcError
from .exchange import Exchange, Inherited, Record, replace
from .methods import Handler, Method

Stage = Callable[[Method, Handler], Handler]
"""Wraps the rest of a method's pipeline. A stage with nothing to do for that method returns the rest as it is."""


class Phase(enum.IntEnum):
    """Where a stage stands, from the outside in. Within a phase, the stage that was added first is outermost."""

    START = enum.auto()  # Makes the server ready. It sees every request.
    RESUME = enum.auto()  # Decides a call's mode. What follows sees a call once, with all its rounds of questions.
    UNWRAP = enum.auto()  # Turns a request that only stands for another into that one.
    OBSERVE = enum.auto()  # Watches a request and its outcome, and changes neither.
    KEEP = enum.auto()  # Sends an outline in place of a large result.
    MIDDLEWARE = enum.auto()  # May change a request, refuse it, or ask the client.


class Pipeline:
    """Puts each method's stages together when the configuration changes, so that an absent stage costs nothing."""

    def __init__(self, capabilities: Collection[str]) -> None:
        self.methods: dict[str, Method] = {}
        self._capabilities = capabilities
        self._stages: list[tuple[Phase, Stage]] = []

    def add_methods(self, *methods: Method) -> None:
        """Serve these methods, in place of any with the same name."""
        for method in methods:
            if method.capability is None or method.capability in self._capabilities:
                self._compose(method)
                self.methods[method.name] = method

    def add_stage(self, phase: Phase, stage: Stage) -> None:
        """Add a stage around the handlers of all methods."""
        self._stages = sorted([*self._stages, (phase, stage)], key=lambda placed: placed[0])
        self.compose_all()

    def compose_all(self) -> None:
        """Ask each stage again what it has to do. Requests that are running keep the stages that they have."""
        for method in list(self.methods.values()):
            self._compose(method)

    def has(self, phase: Phase) -> bool:
        """Tell whether any stage stands in this phase."""
        return any(placed is phase for placed, _ in self._stages)

    def around(self, method: Method) -> Method:
        """Put all stages around a method that is not in the table, such as a subscription that a gateway passes on."""
        self._compose(method)
        return method

    def _compose(self, method: Method) -> None:
        handler = method.handler
        for _, stage in reversed(self._stages):
            handler = stage(method, handler)
        method.run = handler


def nested_request(outer: Exchange, method: Method, params: dict[str, Any], inherited: Inherited) -> Exchange:
    """Make a request of a mounted server as a part of `outer`. Its reports and questions go to the same client."""
    meta = messages.members(outer.raw).get("_meta")
    raw = Raw(to_json(params | {"_meta": meta} if meta else params))
    try:
        decoded = method.decode(raw)
    except messages.UNREADABLE as error:
        raise RpcError(INVALID_PARAMS, f"Invalid params: {error}") from None
    request = {"method": method.name, "raw": raw, "params": decoded, "mirrored": False, "source": None}
    return replace(outer, **request, record=Record(), nested=True, inherited=inherited)
