"""Puts the policies that a server's options ask for into its pipeline."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ....concurrency import is_async
from ..catalog.entry import Entry, Policy
from ..core.budgets import Budgets
from ..core.dispatcher import Dispatcher
from ..core.identity import User
from ..core.observer import Observer
from ..core.pipeline import Phase, Pipeline
from ..limits import Limits
from ..state.cluster import Cluster
from .approval import Approval
from .concurrency import ConcurrencyLimits
from .fetching import Fetching
from .outcomes import Outcomes
from .rates import RateLimits
from .redaction import redacting
from .result_size import cap_results
from .timeouts import Timeouts

if TYPE_CHECKING:
    from ..catalog.server_overrides import ServerOverrides

Visible = Callable[[User | None, Entry], Any]


def policies_for(
    options: Mapping[str, Any],
    cluster: Cluster,
    limits: Limits,
    budgets: Budgets,
    approval: Approval,
) -> list[Policy]:
    """Return the policies that limit a call, the outermost first. Each also applies the settings of single entries.

    Most are put inside `approval`. What those that they replace there have counted goes on counting.
    """
    by_type: dict[type, Any] = {type(policy): policy for policy in approval.inner}
    rates = RateLimits(options.get("rate_limit"), cluster, limits)
    policies: list[Policy] = [functools.partial(redacting, options.get("redact"))]
    if "max_result" in options:
        policies.append(functools.partial(cap_results, options["max_result"]))
    # A timeout covers the wait for a turn too.
    policies += [
        Timeouts(options.get("timeout")),
        ConcurrencyLimits(options.get("max_concurrency"), by_type.get(ConcurrencyLimits)),
    ]
    policies.append(by_type.get(Fetching) or Fetching(budgets, limits))
    approval.overall, approval.inner = options.get("approve"), policies
    return [rates, approval]  # The rate bounds how often people are asked, and their wait is outside all other limits.


def report_calls(pipeline: Pipeline, dispatcher: Dispatcher, observer: Observer) -> None:
    """Add the stage that tells an observer's watchers of each call."""
    outcomes = Outcomes(observer)
    pipeline.add_stage(Phase.OBSERVE, outcomes.stage)
    dispatcher.on_refused.append(outcomes.refused)


def rules_in(options: Mapping[str, Any]) -> tuple[Visible | None, "ServerOverrides | None"]:
    """Return a server's `visible` and `overrides` as its catalog takes them. Raises TypeError or ValueError."""
    visible = None if (given := options.get("visible")) is None else _hiding_on_failure(given)
    if not options.get("overrides"):
        return visible, None
    from ..catalog.server_overrides import ServerOverrides

    return visible, ServerOverrides(options["overrides"])


def _hiding_on_failure(visible: Visible) -> Callable[[User | None, Entry], bool]:
    """Return `visible` as a rule that hides an entry whenever it fails, as it may for a caller with no user."""
    logged: set[type] = set()

    def rule(user: User | None, entry: Entry) -> bool:
        try:
            return bool(visible(user, entry))
        except Exception as error:
            if type(error) not in logged:
                logged.add(type(error))
                logging.getLogger("aifei.mcp").exception("visible() failed for %r, which is hidden", entry.name)
            return False

    if is_async(visible):  # Its coroutine would be true, and so show everything.
        raise TypeError("visible must be a plain function.")
    return rule
