"""The requests that are timed, each with the check of its reply."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

from bench.servers.tools import binary, table

ECHOED = '"text":"hello"'


class Failed(Exception):
    """A contestant gave no answer or a wrong one."""


@dataclass
class Work:
    method: str
    params: dict
    is_right: Callable[[dict], bool]
    reports: int = 0  # How many progress notifications must come first.
    marker: str = ECHOED  # wrk cannot call `is_right`, and looks for this text in every reply.

    def check(self, result):
        try:
            right = not result.get("isError") and self.is_right(result)
        except (LookupError, TypeError):
            right = False
        if not right:
            raise Failed(f"wrong reply: {str(result)[:300]}")


def call(name, arguments, text, reports=0):
    params = {"name": name, "arguments": arguments}
    return Work("tools/call", params, lambda result: result["content"][0]["text"] == text, reports)


def echo(size=0, tool="echo"):
    text = "0123456789" * (size // 10) or "hello"
    return call(tool, {"text": text}, text)


def total(lines):
    order = {"customer": "c", "lines": [{"sku": f"sku-{i}", "quantity": 2, "tags": ["a", "b"]} for i in range(lines)]}
    return call("total", {"order": order}, str(2 * lines))


def steps(count):
    return call("steps", {"count": count}, "done", reports=count)


def ask():
    return call("ask", {}, "answered")


def rows(count):
    def is_right(result):  # the specification asks for a text copy too
        return result["structuredContent"] == table(count) and f"row {count - 1}" in result["content"][0]["text"][-200:]

    return Work("tools/call", {"name": "rows", "arguments": {"count": count}}, is_right)


def image(size):
    data = base64.b64encode(binary(size)).decode()
    params = {"name": "image", "arguments": {"count": size}}
    return Work("tools/call", params, lambda result: result["content"][0]["data"] in (data, binary(size)))


def items(count):
    params = {"name": "items", "arguments": {"count": count}}
    last = f'"name":"row {count - 1}"'
    return Work("tools/call", params, lambda result: result["structuredContent"] == table(count), marker=last)


def calls(upstreams):
    """Return a call for each upstream of the company's gateway, made as a model makes it after a search."""
    named = [{"name": f"shop{number}_tool_1", "arguments": {"text": "hello"}} for number in range(upstreams)]
    return [call("call_tool", arguments, "hello") for arguments in named]


def searches(upstreams):
    """Return a search for each upstream. Every tool matches some of its words, and one tool matches all."""

    def search(upstream):
        def is_right(result):
            return f"{upstream}_tool_7" in [tool["name"] for tool in result["structuredContent"]["tools"]]

        params = {"name": "search_tools", "arguments": {"query": f"text collection {upstream} tool 7"}}
        return Work("tools/call", params, is_right, marker='"inputSchema"')

    return [search(f"shop{number}") for number in range(upstreams)]


def listing(count):
    def is_right(result):
        return len({tool["name"] for tool in result["tools"] if "text" in tool["inputSchema"]["properties"]}) == count

    return Work("tools/list", {}, is_right)


def make(name, *arguments):
    """Rows name their work, so that it can be built in another process, and only when needed."""
    return globals()[name](*arguments)
