"""`aifei read`."""

from pathlib import Path
from typing import Any

import click

from aifei.cli.content import output_option, show
from aifei.cli.session import connect, entries_of, json_option, run, verbose_option
from aifei.cli.targets import resolve, target_options
from aifei.cli.terminal import Misuse, show_progress, stdout, write_json
from aifei.mcp import ResourceResult


@click.command()
@target_options
@click.argument("uri")
@output_option
@json_option
@verbose_option
def read(uri: str, output: Path, as_json: bool, verbose: bool, **where: Any) -> None:
    """Read a resource."""
    target = resolve(**where)
    servers = list(entries_of(target)) or [target.name]
    if len(servers) > 1:
        raise Misuse("name the server that has it: " + " or ".join(f"{where['target']}:{name}" for name in servers))

    async def work() -> ResourceResult:
        async with connect(target, servers[0], verbose) as remote:
            return await remote.client.read_resource(uri, on_progress=show_progress)

    result = run(work())
    if as_json:
        return write_json({"contents": result.contents})
    is_copy = len(result.contents) == 1 and not stdout().isatty()  # With `> file`, no line break may be added.
    for part in result.contents:
        show(part, output, uri, end="" if is_copy else "\n")
