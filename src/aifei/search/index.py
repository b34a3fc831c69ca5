"""An index of tools, and the ranking of one list of them."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from .. import concurrency
from .lexical import Scores, WordScores, weigh

_log = logging.getLogger("aifei.search")
_MOST_KEPT = 100_000
_MOST_CHARS = 2000  # Of a query, and of each field. What follows rarely says what a tool is for.
_EMBEDDER_WAIT = 10.0
_indexing = threading.Lock()
_FEW = 200  # So few tools are indexed faster than a thread could be asked.


class _EmbeddingModel(Protocol):
    async def embed(self, texts: Any, *, query: bool = False) -> Any: ...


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


class ToolIndex:
    """Keeps what it has worked out about each tool, so that a changed list costs only its changes.

    With an `embedder`, tools are ranked by meaning as well as by words. Raises TypeError if that is no embedder.
    """

    def __init__(self, embedder: Embedder | None = None) -> None:
        self._weighed: dict[Any, dict[str, float]] = {}
        self._vectors: Any = None
        if embedder is not None:
            if not (callable(embedder) or hasattr(embedder, "embed")):
                raise TypeError("search is True, an EmbeddingModel, or a function from texts to vectors.")
            from .vectors import Vectors

            self._vectors = Vectors(embedder)

    def over(self, documents: Sequence[Document]) -> "Ranking":
        """Return a ranking of these tools. Nothing is computed before its first search."""
        return Ranking(documents, self._word_scores, self._vectors)

    def _word_scores(self, documents: Sequence[Document]) -> WordScores:
        if len(self._weighed) > _MOST_KEPT:
            self._weighed = {}
        known = self._weighed
        fields = [document.fields() for document in documents]
        return WordScores([known.get(each) or known.setdefault(each, weigh(each)) for each in fields])


class Ranking:
    """Searches one list of tools. Its scores depend on no tool outside that list."""

    def __init__(
        self, documents: Sequence[Document], prepare: Callable[[Sequence[Document]], WordScores], vectors: Any
    ) -> None:
        self._documents, self._prepare, self._vectors = documents, prepare, vectors
        self._by_name = {document.name.lower(): position for position, document in enumerate(documents)}
        self._words: WordScores | None = None
        self._matrix: Any = None

    async def search(self, query: str, limit: int = 5) -> list[int]:
        """Return the positions of the best tools, best first. If the embedder fails or is slow, words alone decide."""
        if not self._documents or limit < 1:
            return []
        query = query[:_MOST_CHARS]
        if self._words is None:
            few = len(self._documents) <= _FEW
            self._words = self._prepare(self._documents) if few else await concurrency.call(self._indexed)
        assert self._words is not None
        words = self._words
        best = await self._with_meaning(query, words.of(query), limit) if self._vectors else None
        best = best or words.best(query, limit)
        if (named := self._by_name.get(query.strip().lower())) is not None:
            best = list(dict.fromkeys([named, *best]))[:limit]
        return best

    def _indexed(self) -> WordScores:
        with _indexing:  # Searches that arrive together build the index once.
            self._words = self._words or self._prepare(self._documents)
            return self._words

    async def _with_meaning(self, query: str, scores: Scores, limit: int) -> list[int] | None:
        try:
            async with asyncio.timeout(_EMBEDDER_WAIT):
                if self._matrix is None:
                    self._matrix = await self._vectors.matrix_of([each.sentence() for each in self._documents])
                best: list[int] = await self._vectors.best(self._matrix, query, scores, limit)
                return best
        except Exception as error:
            _log.warning("Searching by words alone, because the embedder failed: %r", error)
            return None
