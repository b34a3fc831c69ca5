"""Scoring by meaning, with an embedder."""

import asyncio
from collections.abc import Sequence
from typing import Any

try:
    import numpy
except ImportError:
    raise ImportError('An embedder needs the extra "search". In a clone, run: pip install ".[search]"') from None

from .. import concurrency
from .lexical import Scores

_BATCH = 64
_BATCH_WAIT = 120.0  # After this, a later search starts again. Otherwise one hung request would hold up all for ever.
_MOST_KEPT = 100_000
_SHARE_OF_WORDS = 0.3


class Vectors:
    """Embeds each text once. `embedder` is an `EmbeddingModel`, or a plain or async function from texts to vectors."""

    def __init__(self, embedder: Any) -> None:
        self._embedder = embedder
        self._known: dict[str, Any] = {}
        self._filling: asyncio.Task[Exception | None] | None = None

    async def _embed(self, texts: list[str], *, query: bool) -> Any:
        if hasattr(self._embedder, "embed"):
            vectors = (await self._embedder.embed(texts, query=query)).vectors
        else:
            vectors = await concurrency.call(self._embedder, texts)
        matrix = numpy.asarray(list(vectors), dtype=numpy.float32)
        if matrix.ndim != 2 or len(matrix) != len(texts) or not numpy.isfinite(matrix).all():
            raise ValueError("The embedder must return one vector of finite numbers for each text.")
        return matrix / numpy.maximum(numpy.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)

    async def matrix_of(self, texts: Sequence[str]) -> Any:
        """Return a row for each text. Callers share the work, which goes on if they stop waiting for it."""
        while missing := [text for text in dict.fromkeys(texts) if text not in self._known]:
            filling = self._filling
            if filling is None or filling.done() or filling.get_loop() is not asyncio.get_running_loop():
                if len(self._known) > _MOST_KEPT:
                    self._known = {text: self._known[text] for text in texts if text in self._known}
                filling = self._filling = concurrency.spawn(self._fill(missing))
            if error := await asyncio.shield(filling):
                raise error
        return numpy.stack([self._known[text] for text in texts])

    async def _fill(self, texts: list[str]) -> Exception | None:
        try:
            for start in range(0, len(texts), _BATCH):
                batch = texts[start : start + _BATCH]
                async with asyncio.timeout(_BATCH_WAIT):
                    self._known.update(zip(batch, await self._embed(batch, query=False), strict=True))
        except Exception as error:
            return error
        return None

    async def best(self, matrix: Any, query: str, by_words: Scores, limit: int) -> list[int]:
        """Return the best rows by meaning and words together. Each score is first scaled to lie between 0 and 1."""
        closeness = matrix @ (await self._embed([query], query=True))[0]
        scores = (1 - _SHARE_OF_WORDS) * (closeness - closeness.min()) / max(numpy.ptp(closeness), 1e-6)
        if by_words:
            found = numpy.fromiter(by_words.values(), numpy.float32)
            scores[list(by_words)] += _SHARE_OF_WORDS * found / found.max()
        return [int(position) for position in numpy.argsort(-scores, kind="stable")[:limit]]
