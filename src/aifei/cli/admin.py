"""The command `admin`."""

import datetime
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from aifei.app.remotes import make_client
from aifei.cli.session import json_option, run
from aifei.cli.targets import resolve
from aifei.cli.terminal import Failure, Misuse, note, one_line, width_of, write, write_json
from aifei.mcp import RpcError
from aifei.mcp.protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND

Result = dict[str, Any]


def _tell(result: Result) -> None:
    write(one_line(result["message"]))


def _show_status(result: Result) -> None:
    hour = result["lastHour"]
    write(one_line(f"server: {result['server']}"))
    write(f"workers: {result['workers']:d}")
    write(f"users: {result['users']:d}, of whom {result['blocked']:d} blocked")
    write(f"calls in the last hour: {hour['calls']:d}, of which {hour['errors']:d} failed")
    upstreams = [
        (it["name"], "up" if it["up"] else "down", f"{_when(it['lastErrorAt'])} {it['lastError'] or ''}")
        for it in result["upstreams"]
    ]
    held_back = [(it["tool"], it["upstream"], "; ".join(it["reasons"])) for it in result["heldBack"]]
    for titles, rows in (("UPSTREAM", "HEALTH", "LAST ERROR"), upstreams), (("HELD BACK", "OF", "WHY"), held_back):
        if rows:
            write("")
            _table(titles, rows)


def _show_users(result: Result) -> None:
    rows = (
        (
            it["id"],
            it["name"],
            "blocked" if it["blocked"] else "allowed",
            _when(it["lastSeen"]),
            it["calls"],
            it["errors"],
            " ".join(it["scopes"]),
        )
        for it in result["users"]
    )
    _table(("ID", "NAME", "ACCESS", "LAST SEEN", "CALLS", "ERRORS", "SCOPES"), rows)


def _show_calls(result: Result) -> None:
    rows = (
        (it["id"], _when(it["time"]), it["user"], it["name"], it["outcome"], it["reason"]) for it in result["calls"]
    )
    _table(("ID", "TIME", "USER", "CALL", "OUTCOME", "REASON"), rows)


def _show_approvals(result: Result) -> None:
    # The arguments are in ASCII, so that a terminal shows each character that is being approved.
    rows = (
        (
            it["id"],
            it["user"],
            it["tool"],
            " ".join(it["scopes"]) or "caller",
            _when(it["expires"]),
            json.dumps(it["arguments"]),
        )
        for it in result["approvals"]
    )
    _table(("ID", "USER", "TOOL", "APPROVER", "EXPIRES", "ARGUMENTS"), rows)


# For each command: the name of its one argument, which may be left out if it ends with "?", and what shows its result.
_COMMANDS: dict[str, tuple[str, Callable[[Result], None]]] = {
    "status": ("", _show_status),
    "users": ("", _show_users),
    "calls": ("search?", _show_calls),
    "block": ("user", _tell),
    "unblock": ("user", _tell),
    "approvals": ("", _show_approvals),
    "approve": ("id", _tell),
    "refuse": ("id", _tell),
}


@click.command()
@click.argument("url")
@click.argument("command", type=click.Choice(list(_COMMANDS)), metavar="COMMAND")
@click.argument("argument", required=False)
@click.option("-H", "--header", multiple=True, metavar="'NAME: VALUE'", help="A header, such as your token.")
@json_option
def admin(url: str, command: str, argument: str | None, header: tuple[str, ...], as_json: bool) -> None:
    """Look at a running server, block users, and approve calls.

    URL is its MCP endpoint. You need the scope aifei:admin, by a header or by `aifei login`. To approve a call,
    you need only the scope that it asks for.

    \b
    A COMMAND is any of these:
      status        upstreams and their health
      users         who has been seen, and their ids
      calls [TEXT]  recent calls, by id, user or tool
      block USER    end all that a user has
      unblock USER  let them in again
      approvals     the calls that wait for approval
      approve ID    let one of them run, once
      refuse ID     refuse it
    """
    wanted, show = _COMMANDS[command]
    if argument is not None and not wanted:
        raise Misuse(f"{command} takes no argument")
    if not argument and wanted and not wanted.endswith("?"):
        raise Misuse(f"write: aifei admin URL {command} {wanted.upper()}")
    result = run(_ask(url, header, command, {wanted.rstrip("?"): argument} if argument else {}))
    result = {key: value for key, value in result.items() if key not in ("_meta", "resultType")}
    try:
        (write_json if as_json else show)(result)
    except (LookupError, TypeError, ValueError):
        raise Failure("the server's answer is not one of this version of aifei; --json shows it") from None
    if warning := result.get("warning"):
        note(one_line(str(warning)), "warning", "yellow")


async def _ask(url: str, header: tuple[str, ...], command: str, arguments: dict[str, str]) -> Result:
    entry = resolve(url, header).entry
    if not (entry and entry.url):
        raise Misuse("give the URL of a running server, such as http://localhost:8000/mcp")
    with entry.blamed():
        client = make_client(entry)
    async with client:
        try:
            return await client.request("aifei/admin", {"command": command, "arguments": arguments})
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND:
                raise Failure("that server is no aifei server, or an older one") from None
            if error.code == INVALID_PARAMS:  # The command has refused, in words that are meant for people.
                raise Failure(error.message) from None
            raise


def _when(moment: str | None) -> str:
    return f"{datetime.datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write rows in columns. Each cell is made one safe line, since users and upstreams have written some of them."""
    lines = [titles, *([one_line("" if cell is None else str(cell)) or "-" for cell in row] for row in rows)]
    widths = [min(max(map(width_of, column)), 40) for column in zip(*lines, strict=True)]
    for line in lines:
        write(
            "  ".join(cell + " " * (width - width_of(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        )
