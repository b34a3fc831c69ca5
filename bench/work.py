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
    fails: bool = False  # Whether the right reply is an error result.

    def check(self, result):
        try:
            right = bool(result.get("isError")) == self.fails and self.is_right(result)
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


def failure(name, arguments, text):
    params = {"name": name, "arguments": arguments}
    return Work("tools/call", params, lambda result: text in result["content"][0]["text"], fails=True)


def read(uri, text):
    return Work("resources/read", {"uri": uri}, lambda result: result["contents"][0]["text"] == text)


def page(path, text):
    return Work("GET", {"path": path}, lambda result: text.encode() in result["page"])


def names(expected):
    return Work("tools/list", {}, lambda result: [tool["name"] for tool in result["tools"]] == expected)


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


def search(count):
    """Every tool matches two words of this query, and one tool matches all three."""
    name, arguments = f"tool_{count // 2}", {"query": f"text collection {count // 2}"}

    def is_right(result):
        return result["structuredContent"]["tools"][0]["name"] == name

    return Work("tools/call", {"name": "search_tools", "arguments": arguments}, is_right, marker=f'"name":"{name}"')


def listing(count):
    def is_right(result):
        return len({tool["name"] for tool in result["tools"] if "text" in tool["inputSchema"]["properties"]}) == count

    return Work("tools/list", {}, is_right)


def make(name, *arguments):
    """Rows name their work, so that it can be built in another process, and only when needed."""
    return globals()[name](*arguments)
