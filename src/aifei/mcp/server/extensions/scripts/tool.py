"""The tool `run_code`, and which tools a caller's scripts have."""

import itertools
import re
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta

from ....protocol import messages, types
from ....protocol.scripts import SCRIPTS_KEY, runs_scripts
from ...catalog.catalog import Catalog
from ...catalog.entry import Entry, NotStarted
from ...catalog.source import Source
from ...catalog.view import Segment, View
from ...context import Context
from ...core.budgets import Budget, Budgets
from ...core.delegation import delegate
from ...core.exchange import Exchange, Result
from ...core.pipeline import Pipeline
from ...core.rights import Rights
from ...limits import Limits
from ..own_tool import OwnTool
from .run import Run
from .sandbox import LACKS, Sandbox
from .signatures import function_name, signature


def _run_code(code: Annotated[str, Meta(max_length=100_000)]) -> None:
    """Run a Python script that calls this server's tools, to chain calls or filter large results.

    Call a tool with keywords: `await get_user(id=1)`. It returns its structured value or else its text, or raises
    RuntimeError. In names, `_` replaces other signs, and follows a keyword or builtin. You get the last expression,
    with any images, and what you print.
    """


def _is_for_scripts(entry: Entry) -> bool:
    is_for_models = entry.describable and entry.is_for("model")
    return is_for_models and not entry.built_in and not runs_scripts(entry.description.meta)


def _functions_of(segment: Segment) -> dict[str, list[Entry]]:
    """Return the tools of a segment that are for scripts, by their functions' names."""
    if "functions" not in segment.derived:
        found: dict[str, list[Entry]] = {}
        for _, entry in segment.ranked:
            if _is_for_scripts(entry):
                found.setdefault(function_name(entry.name), []).append(entry)
        segment.derived["functions"] = found
    functions: dict[str, list[Entry]] = segment.derived["functions"]
    return functions


def _tool_named(name: str, view: View) -> Entry | None:
    """Return the tool of a function. If several are spelled alike, only one with that very name has a function."""
    alike = [entry for segment in view.segments for entry in _functions_of(segment).get(name, ())]
    return alike[0] if len(alike) == 1 else next((entry for entry in alike if entry.name == name), None)


def _tools_among(names: Iterable[str], view: View) -> dict[str, types.Tool]:
    return {name: entry.description for name in names if (entry := _tool_named(name, view))}


def with_signature(entry: Entry, view: View, version: str) -> Any:
    """Return a tool as search shows it. Its signature takes the place of its output schema, which is longer."""
    if _tool_named(function_name(entry.name), view) is not entry:
        return entry.listed(version)
    listed = dict(messages.plain(entry.listed(version)))
    listed.pop("outputSchema", None)
    return listed | {"signature": signature(entry.description)}


class _RunCode(OwnTool):
    delegates = True
    task = "manual"  # A tool that it calls may ask a question, or become a task.

    def __init__(self, catalog: Catalog, pipeline: Pipeline, rights: Rights, budgets: Budgets, limits: Limits) -> None:
        super().__init__(_run_code)
        self.description.description = " ".join([*str(self.description.description).split(), LACKS])
        self.description.meta = {SCRIPTS_KEY: True}
        self.settings = {**self.settings, "timeout": None}  # Each call has its own, and a script has script_timeout.
        self.sandbox = Sandbox(limits)
        self._catalog, self._pipeline, self._rights, self._limits = catalog, pipeline, rights, limits
        # A script holds its process while it waits, so each user gets only a share of the processes.
        self._running = Budget(budgets, limits, "max_scripts", "running scripts")

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        assert ctx is not None
        code, calls = self.arguments(exchange)["code"], itertools.count(1)
        view = await self._catalog.view(types.TOOLS, exchange)
        tools = _tools_among(dict.fromkeys(re.findall(r"\w+", code)), view)

        async def call_tool(outer: Exchange, params: dict[str, Any]) -> Result:
            await ctx.progress(next(calls), message=params["name"])  # Otherwise a long script would look like silence.
            method = self._pipeline.methods["tools/call"]
            return await delegate(self._rights, outer, method, params, lambda _: None, for_script=True)

        if not self._running.fits(exchange.account):
            raise NotStarted(self._running.refusal().message)
        with self._running.claim(exchange.account, 1):
            return await Run(exchange, tools, call_tool, self._limits).result(self.sandbox, code)


class Scripts(Source):
    """The source of `run_code`. A script has the tools in its caller's view of the catalog."""

    def __init__(self, catalog: Catalog, pipeline: Pipeline, rights: Rights, budgets: Budgets, limits: Limits) -> None:
        super().__init__()
        tool = _RunCode(catalog, pipeline, rights, budgets, limits)
        self.sandbox = tool.sandbox
        self.put(tool)
