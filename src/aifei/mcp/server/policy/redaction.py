"""The policy that blanks the patterns of `redact` in all that a call sends back."""

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec

from ....concurrency import in_thread
from ....functions import to_json
from ...protocol import messages
from ...protocol.errors import RpcError
from ..catalog.entry import Entry
from ..core.exchange import Exchange, Result, replace
from ..core.methods import Handler
from ..source_options import as_patterns

if TYPE_CHECKING:
    from ....redaction import Blanker

_LARGE = 100_000  # To blank more bytes than this would keep other callers waiting.


def redacting(common: Collection[str] | None, entry: Entry, rest: Handler) -> Handler:
    """Wrap the run of an entry, if the server, its source or the entry itself has patterns."""
    if (blanker := blanker_for(common, entry.source.settings.get("redact"), entry.settings.get("redact"))) is None:
        return rest

    async def run(exchange: Exchange) -> Result:
        try:
            result = await rest(replace(exchange, blankers=(*exchange.blankers, blanker)))
        except RpcError as error:
            body = msgspec.json.decode(messages.error_body(error))
            error.message, error.data = blanker.in_text(body["message"]), blanker.in_value(body.get("data"))
            raise
        data = to_json(result)
        blanked = await in_thread(blanker.in_json, data) if len(data) > _LARGE else blanker.in_json(data)
        if blanked == data:
            return result
        members = messages.members(blanked).items()  # Structured content stays encoded, to keep all its digits.
        return {name: value if name == "structuredContent" else msgspec.json.decode(value) for name, value in members}

    return run


def blanker_for(*given: Collection[str] | None) -> "Blanker | None":
    """Return what blanks all these values of `redact`, or None if they have no pattern."""
    patterns = frozenset(pattern for each in given for pattern in as_patterns(each))
    return _blanker(patterns) if patterns else None


@functools.lru_cache(maxsize=128)
def _blanker(patterns: frozenset[str]) -> "Blanker":
    from ....redaction.patterns import Patterns

    return Patterns(patterns)
