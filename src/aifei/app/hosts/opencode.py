"""What only opencode's files have: two layouts of their list, and rules for tools outside it."""

import fnmatch
import re
from typing import Any

from aifei.app.hosts.nodes import elements, is_server, members, setting, switch
from aifei.documents import Pairs, Text

Rule = tuple[str, bool]
"""A glob over `server_tool`, and whether it turns those tools on."""


def servers_of(document: Pairs) -> Pairs:
    """Return the servers directly under `mcp`, and those under `mcp.servers`, which win. Version 2 reads both."""
    mcp = members(setting(document, "mcp"))
    settings = {key: node for key, node in mcp if key in ("servers", "timeout") and not is_server(node)}
    nested = members(settings.get(Text("servers", "")))
    taken = {*settings, *(name for name, _ in nested)}
    return Pairs([*((name, node) for name, node in mcp if name not in taken), *nested])


def rules_of(document: Pairs) -> list[Rule]:
    """Return the rules of `tools`, `permission` and version 2's `permissions`, in the order in which they apply."""
    permission = setting(document, "permission")
    # A rule may name a pattern of arguments, and only `*` applies to an MCP tool.
    effects: list[tuple[Any, Any]] = [("*", permission)]
    effects += [(rule, setting(value, "*") or value) for rule, value in members(permission)]
    effects += [
        (setting(rule, "action"), setting(rule, "effect"))
        for rule in elements(setting(document, "permissions"))
        if setting(rule, "resource") == "*"
    ]
    return [
        *((rule, switch(value) is not False) for rule, value in members(setting(document, "tools"))),
        *((rule, effect != "deny") for rule, effect in effects if isinstance(rule, str) and isinstance(effect, Text)),
    ]


def lists_for(rules: list[Rule], name: str) -> tuple[list[str], list[str]]:
    """Return the `allow` and `deny` that rules amount to for a server. The last rule that fits a tool decides."""
    prefix = re.sub(r"[^A-Za-z0-9_-]", "_", name)  # This is how opencode spells the server in a tool's name.
    are_all_off = False
    allowed: list[str] = []
    denied: dict[str, None] = {}
    for written, is_on in rules:
        rule = prefix + written.removeprefix(name) if written.startswith(f"{name}_") else written
        tool = rule.removeprefix(f"{prefix}_")
        if rule.endswith("*") and fnmatch.fnmatchcase(f"{prefix}_", rule):
            are_all_off, allowed, denied = not is_on, [], {}
        elif not rule.startswith((f"{prefix}_", "*")):
            continue
        elif is_on:
            allowed.append(tool)
            denied.pop(tool, None)
        else:
            denied[tool] = None
    if are_all_off:
        return allowed, list(denied) if allowed else ["*"]
    return [], list(denied)
