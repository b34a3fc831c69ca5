"""`aifei check` for one server: the size of each tool, and the rules that it breaks."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from aifei.cli.session import Remote, run
from aifei.cli.targets import Target, blaming, load_server
from aifei.cli.terminal import Failure, one_line, write_json, write_line
from aifei.cli.tool_rules import Finding, findings_in, tokens_of
from aifei.mcp import Client, Tool, ToolError, User

if TYPE_CHECKING:
    from aifei.mcp.server.catalog.catalog import Catalog

_TO_ACCEPT = "`aifei lock` accepts the change."
_AT_RUN_TIME = "The server compares it for each user; `aifei admin URL status` shows what is held back."
_COLOURS = {"error": "bold red", "warning": "yellow"}


def check_tools(target: Target, as_json: bool) -> int:
    """Report on a server's tools, and return the exit code."""
    listed, held_back = run(_listed(target))
    tools = sorted(listed, key=tokens_of, reverse=True)
    findings, total = held_back + findings_in(tools), sum(map(tokens_of, tools))
    if as_json:
        sizes = [{"name": tool.name, "tokens": tokens_of(tool)} for tool in tools]
        write_json({"tokens": total, "tools": sizes, "findings": [finding._asdict() for finding in findings]})
    else:
        _show(tools, total, findings)
    return Failure.exit_code if any(finding.level == "error" for finding in findings) else 0


async def _listed(target: Target) -> tuple[list[Tool], list[Finding]]:
    """List the tools as a user who has every scope that one of them needs, and say what a lock holds back."""
    from aifei.mcp.server.server import parts_of

    server = await load_server(target)
    catalog, timeout = parts_of(server).catalog, target.overrides.get("request_timeout", 60)
    async with contextlib.AsyncExitStack() as stack:
        with blaming(target):  # Its lifespan runs here.
            await stack.enter_async_context(server)
        held_back = await _held_back(catalog) if catalog.lock else []
        tools = await Remote(await stack.enter_async_context(Client.local(server, timeout=timeout))).tools()
        entries = [
            catalog.overridden(it) for source in catalog.sources for it in source.table("tools").entries.values()
        ]
        if scopes := {scope for entry in entries if entry for scope in entry.scopes}:
            client = Client.local(server, user=User("aifei-check", scopes), timeout=timeout)
            tools = await Remote(await stack.enter_async_context(client)).tools()
        return tools, held_back


async def _held_back(catalog: "Catalog") -> list[Finding]:
    """Ask each locked upstream what it lists. There is no user here, so one that needs a user gets a warning."""
    from aifei.cli.lock import listed_now, upstreams_in

    locked = [it for it in upstreams_in(catalog) if catalog.locked(it.upstream)]
    outcomes = await asyncio.gather(*(listed_now(it, None) for it in locked), return_exceptions=True)
    unchecked = []
    for source, outcome in zip(locked, outcomes, strict=True):
        if isinstance(outcome, ToolError) and getattr(source, "is_personal", False):
            problem = f"is not compared with the lock: {outcome}"
            unchecked.append(Finding("lock-per-user", "warning", str(source.upstream), problem, _AT_RUN_TIME))
        elif isinstance(outcome, BaseException):
            raise outcome
    return unchecked + [
        Finding("lock", "error", f"{it.upstream}: {it.tool}", f"is held back ({why.kind}): {why.detail}", _TO_ACCEPT)
        for it in catalog.held_back()
        for why in it.reasons
    ]


def _show(tools: list[Tool], total: int, findings: list[Finding]) -> None:
    for tool in tools:
        write_line((f"{tokens_of(tool):>7,}  ", "dim"), (one_line(tool.name), "bold"))
    write_line((f"{total:>7,}  tokens, roughly, in every request to a model", ""))
    for finding in findings:
        text = one_line(f"{finding.tool}: {finding.problem}" if finding.tool else finding.problem)
        write_line((f"{finding.level:<9}", _COLOURS[finding.level]), (text, ""), (f" [{finding.rule}]", "dim"), hang=9)
    for rule, source in {finding.rule: finding.source for finding in findings}.items():
        write_line((f"[{rule}] {source}", "dim"))
