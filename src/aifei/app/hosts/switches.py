"""The settings outside a host's list that turn its servers or their tools off."""

from typing import Any

from aifei.app.hosts.dialects import GEMINI, OPENCODE, Dialect
from aifei.app.hosts.nodes import setting, texts
from aifei.app.hosts.opencode import lists_for, rules_of
from aifei.app.hosts.servers import HostServer
from aifei.documents import Pairs, Text


class Switches:
    """Those settings of one file. `project` is what Claude Code's file says about the current folder."""

    def __init__(self, document: Pairs, project: Any, dialect: Dialect) -> None:
        def listed(*paths: str) -> list[Text]:
            return [name for path in paths for name in texts(setting(document, path))]

        self._excluded = {*listed("mcp.excluded", "excludeMCPServers"), *texts(setting(project, "disabledMcpServers"))}
        self._allowed = set(listed("mcp.allowed", "allowMCPServers"))
        excluded_tools = listed("tools.exclude", "excludeTools") if dialect is GEMINI else []
        self._excluded_tools = [rule for rule in excluded_tools if "(" not in rule]  # The rest are shell commands.
        self._rules = rules_of(document) if dialect is OPENCODE else []

    def apply(self, server: HostServer, name: Text) -> None:
        """Disable a server, or some of its tools, where these settings say so."""
        if name in self._excluded or (self._allowed and name not in self._allowed):
            server["disabled"] = name.like("true")
        allowed, denied = lists_for(self._rules, name)
        denied += [rule.removeprefix(f"{name}__").removeprefix(f"mcp_{name}_") for rule in self._excluded_tools]
        if allowed and server.get("allow"):
            server.problem = f"{name.origin}: {name}: has two lists of allowed tools; keep one"
        elif allowed:
            server["allow"] = [name.like(rule) for rule in allowed]
        if denied:
            server["deny"] = [*texts(server.get("deny")), *map(name.like, denied)]
