"""Reading single values from the tree of a host's file, whose nodes may have any shape."""

from typing import Any

from aifei.app.binding import SWITCHES
from aifei.app.sections import squash
from aifei.documents import Pairs, Text, entries

_ADDRESSES = ("command", "url", "httpUrl", "serverUrl")


def find(node: Any, path: str) -> Any:
    """Return the node at a dotted path, however its keys are spelled, or None. A repeated key is an error.

    One key may hold several steps, as `"mcp.servers"` does in VS Code's settings.
    """
    if not isinstance(node, Pairs):
        return None
    wanted = squash(path) + "."
    starts = entries(node, "", lambda key: step if wanted.startswith(step := squash(key) + ".") else "")
    for start, (_, value) in starts.items():
        if (found := value if start == wanted else find(value, wanted[len(start) : -1])) is not None:
            return found
    return None


def is_server(node: Any) -> bool:
    """Tell whether a node is the entry of one server, as opposed to a list of them."""
    return any(key in _ADDRESSES and not isinstance(value, Pairs) for key, value in members(node))


def setting(node: Any, path: str) -> Any:
    """Return a host's setting at a dotted path, or None. As in the hosts, the last of two equal keys wins."""
    for step in path.split("."):
        node = dict(members(node)).get(Text(step, ""))
    return node


def is_null(node: Any) -> bool:
    """Tell whether a node is JSON's null."""
    return isinstance(node, Text) and node.plain and node == "null"


def switch(node: Any) -> bool | None:
    """Return True or False for a node that says so, and None for any other."""
    return SWITCHES.get(node.lower()) if isinstance(node, Text) else None


def texts(node: Any) -> list[Text]:
    """Return the texts of a list, or of one text with commas in it."""
    if isinstance(node, Text):
        return [] if is_null(node) else [node.like(item.strip()) for item in node.split(",") if item.strip()]
    return [item for item in elements(node) if isinstance(item, Text)]


def elements(node: Any) -> list[Any]:
    """Return a list's items, or none for any other node."""
    return node if isinstance(node, list) else []


def members(node: Any) -> Pairs:
    """Return a map's keys and values, or none for any other node."""
    return node if isinstance(node, Pairs) else Pairs()
