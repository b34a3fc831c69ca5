"""What a relayed request carries besides its parameters: its `_meta`, and an extension's headers."""

from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from ...protocol import messages
from ...protocol.framing import on_one_line
from ..core.exchange import Exchange
from ..state.user_state import account_key, caller_key
from .offer import Offer

# These keys of `_meta` describe the hop from the caller to the gateway. The client writes its own for the next hop.
_OWN_META = frozenset(
    {messages.VERSION_KEY, messages.CLIENT_INFO_KEY, messages.CAPABILITIES_KEY, messages.LOG_LEVEL_KEY, "progressToken"}
    | {messages.ACCOUNT_KEY}
)


class _WithMeta(Struct, gc=False):
    meta: dict[str, Raw] | None = field(default=None, name="_meta")


_decode_meta = msgspec.json.Decoder(_WithMeta).decode


def meta_for(exchange: Exchange, offer: Offer, gateway_name: str) -> dict[str, Any]:
    """Return the `_meta` that an upstream gets: the caller's own keys, and those that tell callers apart."""
    meta = _foreign_meta(exchange) if exchange.params.meta else {}
    if key := caller_key(exchange, gateway_name):
        meta[messages.CALLER_KEY] = key
    if exchange.meta.caller is not None:
        meta[messages.ACCOUNT_KEY] = account_key(exchange, gateway_name)
    if offer.keeps_results:  # Our caller may not be offered its read_result, and our policies need the result.
        meta[messages.WHOLE_KEY] = True
    return meta


def _foreign_meta(exchange: Exchange) -> dict[str, Any]:
    """Return the keys of a request's `_meta` that are meant for the upstream."""
    meta = _decode_meta(exchange.raw).meta or {}
    if _OWN_META.issuperset(meta):
        return {}
    return {name: Raw(on_one_line(value)) for name, value in meta.items() if name not in _OWN_META}


def mirrored_headers(exchange: Exchange) -> dict[str, str]:
    """Return the headers that repeat parts of an extension's request. Only the extension knows which parts."""
    headers = exchange.request.headers if exchange.request else {}
    return {name: headers[name] for name in headers if name == "mcp-name" or name.startswith("mcp-param-")}
