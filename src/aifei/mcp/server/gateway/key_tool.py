"""The tool that stands for an upstream whose tools cannot be listed until the user has entered their key."""

from ...protocol import types
from ..catalog.entry import Entry
from ..catalog.overrides import SourceRules
from ..catalog.results import tool_result
from ..context import Context
from ..core.exchange import Exchange, Result

OWN_NAME = "enter_key"


class KeyTool(Entry):
    """Looking for any of the upstream's names asks the user for the key, so this runs only once that is there."""

    listing, takes_context, is_overridable = types.TOOLS, False, False

    def __init__(self, rules: SourceRules) -> None:
        self.name, self.upstream, self.scopes = rules.shown(OWN_NAME), rules.name, rules.scopes
        self.settings = {"approve": False}
        self.description = types.Tool(
            name=self.name,
            description=f"Have the user enter their key for {rules.name or 'this server'}. Its tools then appear.",
            input_schema={"type": "object"},
            annotations=types.ToolAnnotations(read_only_hint=True),
        )

    async def run(self, exchange: Exchange, ctx: Context | None) -> Result:
        """Say that the tools are there."""
        said = types.TextContent("The user has entered their key. List the tools again.")
        return tool_result(types.ToolResult(content=[said]), exchange.version)
