"""The requests that a running call makes of its own server, as an exposed agent and a script do."""

from collections.abc import Callable
from typing import Any

from .exchange import Exchange, Origin, Result, replace
from .methods import Method
from .pipeline import nested_request
from .rights import Rights


async def delegate(
    rights: Rights,
    outer: Exchange,
    method: Method,
    params: dict[str, Any],
    on_progress: Callable[[dict[str, Any]], None],
    source: str | None = None,
    *,
    for_script: bool = False,
) -> Result:
    """Run a request through the whole pipeline as a part of the call `outer`, whose user is judged again first.

    Its questions and log messages go to that call's client. `source` names the one mount or API that it may use.
    """
    inner = nested_request(await rights.require(outer), method, params, outer.inherited)
    inner.record.for_script = for_script
    try:
        return await method.run(replace(inner, source=source, threads=None, on_progress=on_progress))
    finally:
        if method.name == "tools/call" and inner.record.ran and (tool := inner.record.entry):
            outer.record.used |= {Origin(tool.name, tool.source_key, source), *inner.record.used}
