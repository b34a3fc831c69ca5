"""The limits of a turn, and the count of what it has spent."""

from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import msgspec

from ..options import Option, above_zero
from .errors import BudgetExceeded
from .messages import Usage


class Budget(msgspec.Struct, frozen=True, kw_only=True):
    """The most that one turn may spend, with the agents that it calls and across `resume`. None is no limit.

    Attributes:
        tokens: Input and output tokens. No request starts once they are used up, so the last one may go over.
        requests: Attempts at a model request.
        tool_calls: Calls of tools. None of a step's calls starts unless all of them fit.

    Raises ValueError unless each limit is a whole number, 0 or more.
    """

    tokens: int | None = None
    requests: int | None = None
    tool_calls: int | None = None

    def __post_init__(self) -> None:
        for name, limit in msgspec.structs.asdict(self).items():
            if limit is not None and (type(limit) is not int or limit < 0):
                raise ValueError(f"{name} must be a whole number, 0 or more, not {limit!r}")


class LimitOptions(TypedDict, total=False):
    """The limits of an agent that are off by default."""

    budget: Annotated[Budget | None, Option("The most that [one turn](agents.md#budgets) may spend.")]
    function_timeout: Annotated[
        float | None, Option("The seconds that each bare function in `tools` may take.", check=above_zero)
    ]


class Spent(msgspec.Struct):
    """What a turn has spent since it began. It is saved with the turn."""

    tokens: int = 0
    requests: int = 0
    tool_calls: int = 0


@dataclass(eq=False)
class Meter:
    """Charges a turn, and each turn that it works for. `usage` counts from the latest `ask` or `resume`."""

    budget: Budget
    spent: Spent
    outer: "Meter | None"
    usage: Usage = field(default_factory=Usage)

    def _chain(self) -> "list[Meter]":
        return [*(self.outer._chain() if self.outer else ()), self]

    def charges(self, spent: object) -> bool:
        """Tell whether this is the count of our turn, or of one that it works for."""
        return any(meter.spent is spent for meter in self._chain())

    def start_request(self) -> None:
        """Count a request that is about to be made. Raises BudgetExceeded if there is no room for it."""
        for meter in self._chain():
            meter._require("tokens", 1)
            meter._require("requests", 1)
        for meter in self._chain():
            meter.spent.requests += 1

    def start_calls(self, count: int) -> None:
        """Count calls that are about to run. Raises BudgetExceeded unless there is room for all."""
        for meter in self._chain():
            meter._require("tool_calls", count)
        for meter in self._chain():
            meter.spent.tool_calls += count

    def add(self, usage: Usage) -> None:
        """Count the tokens of a request."""
        for meter in self._chain():
            meter.usage += usage
            meter.spent.tokens += usage.total_tokens

    def _require(self, name: str, more: int) -> None:
        limit, spent = getattr(self.budget, name), getattr(self.spent, name)
        if more and limit is not None and spent + more > limit:
            error = BudgetExceeded(f"The turn needs more than its budget of {name}={limit}. It has spent {spent}.")
            error._spent = self.spent
            raise error
