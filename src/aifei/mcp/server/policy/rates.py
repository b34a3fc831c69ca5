"""The policy that bounds how often each user calls."""

import math
import time

from ...protocol.errors import ToolError
from ..catalog.entry import Entry
from ..core.exchange import Exchange, Result
from ..core.methods import Handler
from ..limits import parse_rate
from ..state.cluster import Cluster

_MOST_ROUNDS = 100  # For each call that the rate allows. Past that, rounds count as calls.


class RateLimits:
    """Applies `rate_limit`. `overall` is the limit of the whole server. A request state lasts `state_ttl` seconds.

    Calls are counted in windows of the clock, with the backend's `increment`, so workers on Redis share the count.
    """

    def __init__(self, overall: str | None, cluster: Cluster, state_ttl: float) -> None:
        self._overall, self._cluster, self._state_ttl = overall, cluster, state_ttl

    def __call__(self, entry: Entry, rest: Handler) -> Handler:
        """Wrap the run of an entry in each limit that applies to it."""
        source = entry.settings.get("source", {})
        # The narrowest limit is outermost, so that a call which it refuses does not count against the wider ones.
        for what, key, rate in (
            ("this server", "", self._overall),
            (f"the upstream {source.get('name')!r}", source.get("key", ""), source.get("rate_limit")),
            (f"the {entry.kind} {entry.name!r}", "", entry.settings.get("rate_limit")),
        ):
            if rate:
                rest = self._limited(what, key, rate, rest)
        return rest

    def _limited(self, what: str, key: str, rate: str, rest: Handler) -> Handler:
        most, seconds = parse_rate(rate)
        start, cluster = f"rate:1:{what}{key}:{seconds}:", self._cluster

        async def is_next_round(state: str, counter: str) -> bool:
            """A replayed call comes here in each round. Its state could be sent again, so it is free only once."""
            import hashlib

            if await cluster.backend.increment(f"rounds-{counter}", 1, seconds) > most * _MOST_ROUNDS:
                return False
            used = f"used-{start}{hashlib.sha256(state.encode()).hexdigest()}"
            return await cluster.backend.increment(used, 1, self._state_ttl) == 1

        async def run(exchange: Exchange) -> Result:
            now = time.time()
            counter = f"{start}{int(now // seconds)}:{exchange.owner!r}"
            if exchange.method == "completion/complete":  # Typing must not use up the calls that it prepares.
                counter += ":completion"
            state = exchange.call.params.request_state if exchange.call else None
            if not (state and await is_next_round(state, counter)) and (
                await cluster.backend.increment(counter, 1, seconds) > most
            ):
                exchange.outcome = "rate_limited"
                wait = math.ceil(seconds - now % seconds)
                raise ToolError(f"Too many calls: {what} allows {rate} (rate_limit). Try again in {wait} s.")
            return await rest(exchange)

        return run
