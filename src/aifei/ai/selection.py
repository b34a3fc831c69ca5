"""Which tools a request offers: all of them, or a tool that searches them and what it has found."""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from .messages import Message
from .settings import ModelSettings
from .tools import FunctionTool, Toolbox

if TYPE_CHECKING:
    from ..search import Ranking, ToolIndex

_MOST_FOUND = 32  # So many of the most recently found or used tools stay on offer.
_MOST_LISTS = 64
_LEAST_IN_SEARCH = 2  # The tool that searches, and one that it has found.
_FEW = 8  # Searching so few tools would save no room.


class _Found(msgspec.Struct):
    name: str
    description: str


class _SearchResult(msgspec.Struct):
    tools: list[_Found]


class Selection:
    """All the tools that one user may call, in `toolbox`. `search_tool` is set if the model has to search them."""

    def __init__(self, toolbox: Toolbox, index: "ToolIndex | None" = None) -> None:
        self.toolbox, self.search_tool = toolbox, None
        self.reader_name: str | None = None
        if index is not None:
            self._index, self._searched = index, list(toolbox.named.items())
            self.search_tool = FunctionTool.from_function(self._search, name="search_tools", read_only=True)
            self._search_name = self._add(self.search_tool)

    def free_name(self, name: str) -> str:
        """Return the name that a tool of the agent's own gets, since a gateway may offer one of this name too."""
        while name in self.toolbox.named:
            name += "_"
        return name

    def _add(self, tool: FunctionTool) -> str:
        name = self.free_name(tool.name)
        self.toolbox = self.toolbox.only(self.toolbox.named)  # Other turns share the first one.
        self.toolbox.named[name] = tool
        return name

    def add_reader(self, tool: FunctionTool) -> str:
        """Offer the tool that reads kept results from now on, and return its name."""
        self.reader_name = self._add(tool)
        return self.reader_name

    def has_room(self, model: ModelSettings) -> bool:
        """Tell whether a model can take one more tool."""
        if self.search_tool:
            return not model.max_tools or model.max_tools > _LEAST_IN_SEARCH
        # A list that is past the limit is sent all the same, so one more tool cannot be why it is refused.
        return not model.max_tools or model.max_tools != len(self.toolbox.named)

    def is_own(self, tool: object) -> bool:
        """Tell whether a tool is one that the agent has added, to search its tools or to read a kept result."""
        return tool is not None and tool in (self.search_tool, self.toolbox.named.get(self.reader_name or ""))

    @functools.cached_property
    def _ranking(self) -> "Ranking":
        from ..search import Document, Ranking

        documents = [Document(n, tool.description, tool.input_schema, title=tool.title) for n, tool in self._searched]
        return Ranking(documents)

    async def _search(self, query: str, limit: Annotated[int, msgspec.Meta(ge=1, le=20)] = 5) -> _SearchResult:
        """Find tools for a task. There are many more than you see. Those found can be called in your next step.

        Args:
            query: What the tool has to do, in a few words.
            limit: The most tools to return.
        """
        found = [self._searched[place] for _, place in await self._index.search([self._ranking], query, limit)]
        return _SearchResult([_Found(name, tool.description[:200]) for name, tool in found])

    def offered(
        self, messages: Sequence[Message], pinned: Sequence[FunctionTool], wanted: str | None, model: ModelSettings
    ) -> Toolbox:
        """Return the tools for the next request to a model. `wanted` names one that the model has to call."""
        if self.search_tool is None:
            return self.toolbox
        always = [self.reader_name] if self.reader_name else []
        always += [name for name, tool in self._searched if tool.pinned or tool in pinned]
        names = dict.fromkeys([self._search_name, *([wanted] if wanted else []), *always])
        most = min(len(names) + _MOST_FOUND, model.max_tools or len(self.toolbox.named))
        room = model.context_length // 2 if model.context_length else float("inf")
        for name in self._mentioned(messages):
            if name in self.toolbox.named and name not in names:
                room -= self.toolbox.only([name]).tokens
                if len(names) >= most or (room < 0 and len(names) > len(always) + 1):
                    break
                names[name] = None
        # A steady order lets the vendor cache the start of the request.
        return self.toolbox.only(sorted(list(names)[:most]))

    def _mentioned(self, messages: Sequence[Message]) -> Iterator[str]:
        """Yield the names of the tools that were found or called, newest first."""
        for message in reversed(messages):
            yield from (call.name for call in message.tool_calls)
            if message.call and message.call.name == self._search_name:
                try:
                    yield from (tool.name for tool in msgspec.json.decode(message.text, type=_SearchResult).tools)
                except ValueError:  # The search failed, or its result was cut.
                    continue


class Selections:
    """Keeps what has been worked out for each list of tools, since users' lists differ and seldom change.

    `search` is True, an embedder, False, or None to search only when a model could not take all the tools.
    """

    def __init__(self, search: Any) -> None:
        self._search = search
        self._toolbox = functools.lru_cache(_MOST_LISTS)(Toolbox)
        self._searching = functools.lru_cache(_MOST_LISTS)(lambda toolbox: Selection(toolbox, self._index))
        if not isinstance(search, bool | None):
            _ = self._index  # What is no embedder is refused now, and not in the first turn.

    @functools.cached_property
    def _index(self) -> "ToolIndex":
        from ..search import ToolIndex

        return ToolIndex(None if isinstance(self._search, bool | None) else self._search)

    def of(self, tools: Iterable[FunctionTool], models: Sequence[ModelSettings]) -> Selection:
        """Return the selection of these tools, for a turn that any of these models may have to answer."""
        toolbox = self._toolbox(tuple(tools))
        if self._search is None:
            searches = any(_too_many(toolbox, model) for model in models)
        else:
            searches = self._search is not False and bool(toolbox.named)
        return copy.copy(self._searching(toolbox)) if searches else Selection(toolbox)


def _too_many(toolbox: Toolbox, model: ModelSettings) -> bool:
    count = len(toolbox.named)
    if model.max_tools and (count > model.max_tools or count == model.max_tools > _LEAST_IN_SEARCH):
        return True  # Tools that fill every place would leave none for `read_result`.
    return bool(model.context_length and count > _FEW and toolbox.tokens > model.context_length * 0.75)
