"""Deciding what a locked upstream may serve, and telling the log what has changed."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from ...protocol.reasons import CallError, Reason
from ...protocol.scripts import runs_scripts
from .changes import Change, Definitions, compare

SEARCH_TOOLS = ("call_tool", "search_tools")

_log = logging.getLogger("aifei.mcp")
_HOLDING = ("added", "breaking", "safety")
_MOST_LINES = 50
_LONGEST_TEXT = 300


class HeldBack(NamedTuple):
    """A tool that a lock keeps from being served, under its upstream's own name. A prompt is `prompt NAME`."""

    upstream: str
    tool: str
    reasons: list[Change]


class Verdict(NamedTuple):
    """The locked definitions that an upstream still fits, and all ways in which it differs from the lock."""

    served: Definitions
    changes: list[Change]

    @property
    def holding(self) -> list[Change]:
        """The changes for which something is held back."""
        return [change for change in self.changes if holds_back(change)]


def has_search(definitions: Definitions) -> bool:
    """Tell whether a server has the tools through which a model finds and calls tools that are not listed."""
    return all(name in definitions.tools for name in SEARCH_TOOLS)


def judge(locked: Definitions, live: Definitions) -> Verdict:
    """Compare what an upstream lists with its lock."""
    changes = compare(locked, live)
    if has_search(live):
        present = [name for name in (*SEARCH_TOOLS, "call_read_only_tool") if name in live.tools]
        changes += [Change(name, "safety", "search would get around the lock") for name in present]
    scripted = [name for name, tool in live.tools.items() if runs_scripts(tool.get("_meta"))]
    changes += [Change(name, "safety", "a script would get around the lock") for name in scripted]
    out = {change.tool for change in changes if change.kind in (*_HOLDING, "removed")}
    prompts = {name: prompt for name, prompt in locked.prompts.items() if f"prompt {name}" not in out}
    tools = {name: tool for name, tool in locked.tools.items() if name not in out}
    return Verdict(Definitions(locked.instructions, prompts, tools), changes)


def held_back(upstream: str, verdicts: Iterable[Verdict]) -> list[HeldBack]:
    """Return what any of these verdicts holds back, once each."""
    reasons: dict[str, list[Change]] = {}
    for change in dict.fromkeys(change for verdict in verdicts for change in verdict.holding):
        reasons.setdefault(change.tool, []).append(change)
    return [HeldBack(upstream, tool, reasons[tool]) for tool in sorted(reasons)]


def held_back_error(name: str) -> CallError:
    """Make the error for a call of a tool that is held back."""
    return CallError(
        f"{name} is held back, because it has changed since it was locked. The call did not run.", Reason.HELD_BACK
    )


def holds_back(change: Change) -> bool:
    """Tell whether a lock keeps a tool from being served for this change."""
    return change.kind in _HOLDING


def effect_of(change: Change) -> str:
    """Say what a change means under a lock, in words that follow the tool's name."""
    return "is held back" if holds_back(change) else "differs from the lock"


def log_changes(upstream: str, changes: Iterable[Change], *, locked: bool) -> None:
    """Log each change that is not cosmetic. Names and details are an upstream's text, so they are quoted and cut."""
    worth_telling = [change for change in changes if change.kind != "cosmetic"]
    worth_telling.sort(key=lambda change: change.kind not in _HOLDING)
    for change in worth_telling[:_MOST_LINES]:
        what = effect_of(change) if locked else "has changed"
        tool, detail = change.tool[:_LONGEST_TEXT], change.detail[:_LONGEST_TEXT]
        _log.warning("%r of the upstream %r %s (%s): %r", tool, upstream, what, change.kind, detail)
    if len(worth_telling) > _MOST_LINES:
        _log.warning("The upstream %r has %d more changes", upstream, len(worth_telling) - _MOST_LINES)
