"""The policy that bounds how often each user calls."""

import math
import time

from ...protocol.errors import ToolError
from ..catalog.entry import Entry
from ..core.errors import RepeatAfterApproval
from ..core.exchange import Exchange, Result
from ..core.methods import Handler
from ..limits import Limits, parse_rate
from ..state.cluster import Cluster

_MOST_ROUNDS = 100  # For each call that the rate allows. Past that, rounds count as calls.


def _counters_of(exchange: Exchange, counter: str) -> list[str]:
    """Return the counters that an allowed call has raised."""
    if exchange.meta.caller is None:
        return [counter]
    return [_total_counter(exchange, counter), f"{counter}:{exchange.account!r}"]


def _total_counter(exchange: Exchange, counter: str) -> str:
    """Return the counter of all users of a gateway. A trusted one's own calls have a rate apart from theirs."""
    return f"all-{counter}" if exchange.is_from_trusted_gateway else counter


class RateLimits:
    """Applies `rate_limit`. `overall` is the limit of the whole server.

    Calls are counted in windows of the clock, with the backend's `increment`, so workers on Redis share the count.
    """

    def __init__(self, overall: str | None, cluster: Cluster, limits: Limits) -> None:
        self._overall, self._cluster, self._limits = overall, cluster, limits

    def __call__(self, entry: Entry, rest: Handler) -> Handler:
        """Wrap the run of an entry in each limit that applies to it."""
        source = entry.source
        # The narrowest limit is outermost, so that a call which it refuses does not count against the wider ones.
        upstream, own = f"the upstream {entry.upstream!r}", f"the {entry.kind} {entry.own_name!r}"
        for what, key, rates in (
            ("this server", "this server", self._overall),
            (upstream, upstream + source.key, source.settings.get("rate_limit")),
            # It is counted without its prefix, which a reload may change.
            (f"the {entry.kind} {entry.name!r}", own + source.key, entry.settings.get("rate_limit")),
        ):
            for rate in (rates or "").split(","):  # Several overrides may each have given one.
                if parsed := parse_rate(rate):
                    rest = self._limited(f"rate:1:{key}:{parsed[1]}:", f"{what} allows {rate}", *parsed, rest)
        return rest

    def _limited(self, start: str, rule: str, most: int, seconds: int, rest: Handler) -> Handler:
        cluster = self._cluster

        async def is_next_round(state: str, counter: str) -> bool:
            """A replayed call comes here in each round. Its state could be sent again, so it is free only once."""
            import hashlib

            if await cluster.backend.increment(f"rounds-{counter}", 1, seconds) > most * _MOST_ROUNDS:
                return False
            used = f"used-{start}{hashlib.sha256(state.encode()).hexdigest()}"
            return await cluster.backend.increment(used, 1, self._limits.answer_timeout) == 1

        async def run(exchange: Exchange) -> Result:
            now, call = time.time(), exchange.state.call
            counter = f"{start}{int(now // seconds)}:{exchange.owner!r}"
            if exchange.method == "completion/complete":  # Typing must not use up the calls that it prepares.
                counter += ":completion"
            if call and (state := call.first_params.request_state) and await is_next_round(state, counter):
                is_allowed = True
            elif exchange.meta.caller is None:
                is_allowed = await cluster.backend.increment(counter, 1, seconds) <= most
            else:
                is_allowed = await self._count_behind_gateway(exchange, counter, most, seconds)
            if not is_allowed:
                exchange.record.outcome = "rate_limited"
                wait = math.ceil(seconds - now % seconds)
                raise ToolError(f"Too many calls: {rule} (rate_limit). Try again in {wait} s.")
            try:
                return await rest(exchange)
            except RepeatAfterApproval:  # Only the repeated call counts, or it might be refused for this one.
                for counted in _counters_of(exchange, counter):
                    await cluster.backend.increment(counted, -1, seconds)
                raise

        return run

    async def _count_behind_gateway(self, exchange: Exchange, counter: str, most: int, seconds: int) -> bool:
        """Count the call of one of a gateway's users, and tell whether it is allowed.

        Anybody can claim to be a gateway. So its users share its one rate, or `Limits.max_gateway_rates` of them if it
        is trusted. Each may use one rate at most, and about as much as stays free.
        """
        backend, (counter, own_counter) = self._cluster.backend, _counters_of(exchange, counter)
        shared = most * self._limits.max_gateway_rates if exchange.is_from_trusted_gateway else most
        if (total := await backend.increment(counter, 1, seconds)) <= shared:
            if await backend.increment(own_counter, 1, seconds) <= min(most, shared - total + 1):
                return True
            await backend.increment(own_counter, -1, seconds)
        await backend.increment(counter, -1, seconds)  # One user's refused calls must not use up the others'.
        return False
