"""An index of tools, and the ranking of one list of them."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from cachetools import LRUCache

from .. import concurrency
from .lexical import Scores, WordScores, best_in, rarities_in, weigh

if TYPE_CHECKING:
    from .vectors import Vectors

_log = logging.getLogger("aifei.search")
_MOST_KEPT = 100_000
_MOST_CHARS = 2000  # Of a query, and of each field. What follows rarely says what a tool is for.
_EMBEDDER_WAIT = 10.0
_FEW = 200  # So few tools are indexed faster than a thread could be asked.


class _EmbeddingModel(Protocol):
    async def embed(self, texts: Any, *, query: bool = False) -> Any: ...


Position = tuple[int, int]
"""Which of several lists a tool is in, and where in that list."""

Embedder = _EmbeddingModel | Callable[[list[str]], Any]
"""An `EmbeddingModel`, or a plain or async function that returns one vector for each of a list of texts."""


class Document:
    """What is searched of one tool."""

    def __init__(
        self,
        name: str,
        description: str | None = None,
        input_schema: Mapping[str, Any] | None = None,
        *,
        title: str | None = None,
        tags: Collection[str] = (),
    ) -> None:
        self.name = name
        self._description, self._schema, self._title, self._tags = description or "", input_schema or {}, title, tags

    def fields(self) -> tuple[tuple[str, float], ...]:
        """Return each text with its weight. A name says more about a tool than its parameters do."""
        properties = self._schema.get("properties")
        parameters = [
            f"{name} {form.get('description', '') if isinstance(form, dict) else ''}"
            for name, form in (properties.items() if isinstance(properties, dict) else ())
        ]
        return (
            (self.name, 2.0),
            (" ".join([self._title or "", *sorted(self._tags)])[:_MOST_CHARS], 1.5),
            (self._description[:_MOST_CHARS], 1.0),
            (" ".join(parameters)[:_MOST_CHARS], 0.3),
        )

    def sentence(self) -> str:
        """Return the text that is embedded."""
        name = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", self.name)
        return f"{name}: {self._description or self._title or ''}"[:_MOST_CHARS]


class Ranking:
    """One list of tools, with its index. That is built at the first search."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self.documents = documents
        self.by_name = {document.name.lower(): position for position, document in enumerate(documents)}
        self.words: WordScores | None = None
        self.matrix: Any = None


class ToolIndex:
    """Searches lists of tools. It keeps what it has worked out about each tool, so a changed list costs its changes.

    With an `embedder`, tools are ranked by meaning as well as by words. Raises TypeError if that is no embedder.
    """

    def __init__(self, embedder: Embedder | None = None) -> None:
        self._weighed: LRUCache[Any, dict[str, float]] = LRUCache(_MOST_KEPT)
        self._vectors: Vectors | None = None
        self._indexing = threading.Lock()
        if embedder is not None:
            if not (callable(embedder) or hasattr(embedder, "embed")):
                raise TypeError("search is True, an EmbeddingModel, or a function from texts to vectors.")
            from . import vectors

            self._vectors = vectors.Vectors(embedder)

    async def search(self, rankings: Sequence[Ranking], query: str, limit: int = 5) -> list[Position]:
        """Return the best tools of some lists together, best first. Scores depend on no tool outside these lists.

        If the embedder fails or is slow, words alone decide.
        """
        if limit < 1 or not any(ranking.documents for ranking in rankings):
            return []
        query = query[:_MOST_CHARS]
        indexes = [ranking.words or await self._index(ranking) for ranking in rankings]
        rarities = rarities_in(query, indexes)
        best = (
            await self._with_meaning(rankings, query, [index.of(rarities) for index in indexes], limit)
            if self._vectors
            else None
        )
        best = best or best_in(indexes, rarities, limit)
        name = query.strip().lower()
        named = [(part, ranking.by_name[name]) for part, ranking in enumerate(rankings) if name in ranking.by_name]
        return list(dict.fromkeys([*named, *best]))[:limit]

    async def _index(self, ranking: Ranking) -> WordScores:
        if len(ranking.documents) <= _FEW and not self._indexing.locked():
            return self._build(ranking)
        words: WordScores = await concurrency.call(self._build, ranking)
        return words

    def _build(self, ranking: Ranking) -> WordScores:
        with self._indexing:  # Searches that arrive together build the index once.
            if ranking.words is None:
                known, fields = self._weighed, [document.fields() for document in ranking.documents]
                ranking.words = WordScores([known.get(each) or known.setdefault(each, weigh(each)) for each in fields])
            return ranking.words

    async def _with_meaning(
        self, rankings: Sequence[Ranking], query: str, scores: Sequence[Scores], limit: int
    ) -> list[Position] | None:
        assert self._vectors is not None
        parts = [part for part, ranking in enumerate(rankings) if ranking.documents]
        try:
            async with asyncio.timeout(_EMBEDDER_WAIT):
                for ranking in (rankings[part] for part in parts):
                    if ranking.matrix is None:
                        ranking.matrix = await self._vectors.matrix_of([each.sentence() for each in ranking.documents])
                best = await self._vectors.best([(rankings[part].matrix, scores[part]) for part in parts], query, limit)
        except Exception as error:
            _log.warning("Searching by words alone, because the embedder failed: %r", error)
            return None
        return [(parts[part], position) for part, position in best]
