"""`aifei check`."""

import asyncio
import sys
import time
from typing import Any

import click

from aifei.app import App, ConfigError
from aifei.app.locks import lock_in
from aifei.app.schema import RemoteConfig
from aifei.cli import report
from aifei.cli.check_tools import check_tools
from aifei.cli.lock import changes_for_users, listed_now
from aifei.cli.session import connect, json_option, run
from aifei.cli.targets import Target, app_with, is_python, overrides_of, resolve, timeout_option
from aifei.cli.terminal import Failure, Misuse, Unreachable, note, one_line, width_of, write_json, write_line
from aifei.mcp import McpError, ToolError
from aifei.mcp.server.lock.changes import Change
from aifei.mcp.server.lock.file import Locked
from aifei.mcp.server.lock.holding import effect_of, holds_back, judge

_COLOURS = {"ok": "green", "failed": "bold red", "disabled": "dim", "per user": "dim"}


@click.command()
@click.argument("config", required=False)
@click.option("--offline", is_flag=True, help="Only check the file; start and contact nothing.")
@click.option("--models", is_flag=True, help="Also send each model one small request.")
@timeout_option
@json_option
def check(config: str | None, offline: bool, models: bool, timeout: float | None, as_json: bool) -> None:
    """Check a configuration, or a server's tools.

    CONFIG is ./app.yml unless given. All servers are tried at once. Models are contacted only with --models.

    For server.py or package:server, it shows the size of each tool, and what a vendor or a host would refuse.
    """
    if offline and models:
        raise Misuse("--models contacts the models, so it cannot be used with --offline")
    if config and is_python(config):
        if offline or models:
            raise Misuse("--offline and --models are for a configuration")
        sys.exit(check_tools(resolve(config, timeout=timeout), as_json))
    app = App.load(config)
    remotes = app.config.mcp.servers
    codes, lock = [0], lock_in(app.config)

    async def probe(name: str) -> dict[str, Any]:
        if remotes[name].disabled:
            return {"name": name, "status": "disabled"}
        started = time.perf_counter()
        try:
            locked = lock.of(name) if lock else None
            if offline or remotes[name].is_per_user:  # Only a lock is worth using the named users' credentials for.
                app.client(name)
                changes = await changes_for_users(config, name, locked, timeout) if locked and not offline else None
                found = {} if changes is None else _lock_report(changes)
                codes.append(Failure.exit_code if found.get("heldBack") else 0)
                return {"name": name, "status": "ok" if offline else "per user", **found}
            found = await _try_server(name, remotes[name], timeout, locked)
            codes.append(Failure.exit_code if found.get("heldBack") else 0)
            return {"name": name, "status": "ok", **found, "seconds": round(time.perf_counter() - started, 3)}
        except (McpError, ToolError, ConfigError) as error:
            codes.append((Misuse if isinstance(error, ConfigError) else Unreachable).exit_code)
            return {"name": name, "status": "failed", "error": str(error)}

    async def probe_model(name: str, embeds: bool) -> dict[str, Any]:
        from aifei.ai import AgentError, ModelError

        row, started = {"name": name, "kind": "embedding" if embeds else "chat"}, time.perf_counter()
        try:
            async with asyncio.timeout(timeout):
                model = await _try_model(app, name, embeds)
            return {**row, "status": "ok", "model": model, "seconds": round(time.perf_counter() - started, 3)}
        except (ModelError, AgentError, TimeoutError, ConfigError, ImportError) as error:
            codes.append((Misuse if isinstance(error, ConfigError | ImportError) else Unreachable).exit_code)
            return {**row, "status": "failed", "error": str(error) or "no answer within --timeout"}

    async def work() -> tuple[list[dict[str, Any]], list[dict[str, Any]], list[str]]:
        wanted = [(name, False) for name in app.model_names] + [(name, True) for name in app.embedding_names]
        async with app:
            rows = await asyncio.gather(*map(probe, remotes), *(probe_model(*each) for each in wanted if models))
            return rows[: len(remotes)], rows[len(remotes) :], _problems(app)

    servers, tried, problems = run(work())
    problems = [problem for problem in problems if problem not in [row.get("error") for row in servers + tried]]
    if as_json:
        found = {"files": list(map(str, app.files)), "problems": problems, "servers": servers}
        write_json(found | {"models": tried} if models else found)
    else:
        _show(app, servers, tried)
    sys.exit(max(codes + [report(ConfigError(problem)) for problem in problems]))


async def _try_server(name: str, entry: RemoteConfig, timeout: float | None, locked: Locked | None) -> dict[str, Any]:
    """Connect to an entry by itself, so that a mistake elsewhere in the file does not hide what it serves."""
    async with connect(Target(name, entry, app_with(name, entry), overrides=overrides_of(timeout)), name) as remote:
        source: Any = remote.source
        tools = source.table("tools").entries  # These include the ones that need scopes.
        found = {"tools": len(tools), "unmatched": source.rules.unmatched, "protocolVersion": remote.introduction[1]}
        if locked:
            found |= _lock_report(judge(locked, await listed_now(source, None)).changes)
        return found


def _lock_report(changes: list[Change]) -> dict[str, Any]:
    return {"changes": changes, "heldBack": sorted({change.tool for change in changes if holds_back(change)})}


async def _try_model(app: App, name: str, embeds: bool) -> str:
    """Send a model one request, and return the model's name at its vendor."""
    from aifei.ai import Agent

    if embeds:
        await app.embedding(name).embed("Hello")
        return app.embedding(name).model
    model = app.model(name)
    model.fallback = ()  # Another model's answer would hide this one's failure.
    await Agent(model, max_retries=1).ask("Say OK.", max_tokens=16)
    return model.model


def _problems(app: App) -> list[str]:
    """Build everything, which finds the variables that are missing."""
    problems = []
    for build, names in (
        (app.model, app.model_names),
        (app.embedding, app.embedding_names),
        (app.agent, app.agent_names),
        (lambda _: app.server, [""]),
    ):
        for name in names:
            try:
                build(name)
            except (ConfigError, ImportError) as error:
                problems.append(str(error))
    if (own := app.config.mcp.server) and own.auth:
        problems += [user.problem for user in own.auth.enabled_users.values() if user.problem]
    if app.model_names or app.embedding_names:
        from aifei.ai.base import missing_extra

        problems += filter(None, [missing_extra()])
    return list(dict.fromkeys(problems))


def _show(app: App, servers: list[dict[str, Any]], models: list[dict[str, Any]]) -> None:
    rows = servers + models
    counts = {
        "model": len(app.model_names + app.embedding_names),
        "agent": len(app.agent_names),
        "server": len(servers),
    }
    summary = ", ".join(_count(number, noun) for noun, number in counts.items() if number)
    note(summary or "empty", " + ".join(map(str, app.files)))
    width = max((width_of(one_line(row["name"])) for row in rows), default=0)
    for row in rows:
        name, detail = one_line(row["name"]), one_line(row.get("error", ""))
        if "tools" in row:
            detail = f"{one_line(row['protocolVersion'])}  {_count(row['tools'], 'tool'):>9}  {row['seconds']:5.2f} s"
        elif "model" in row:
            detail = f"{row['kind']} model {one_line(row['model'])}  {row['seconds']:5.2f} s"
        status = f"{row['status']:<8}" if detail else row["status"]
        write_line(
            (name + " " * (width - width_of(name) + 2), "bold"), (status, _COLOURS[row["status"]]), (detail, ""), hang=2
        )
        for change in row.get("changes", ()):
            what = effect_of(change)
            write_line((one_line(f"{change.tool} {what} ({change.kind}): {change.detail}"), "yellow"), indent=2, hang=2)
        if row.get("unmatched"):
            note(
                f"{name} has no tool that {', '.join(row['unmatched'])} in allow or deny would match",
                "warning",
                "yellow",
            )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
