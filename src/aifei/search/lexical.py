"""Scoring by words, with BM25 over weighted fields."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from .words import terms_of

# These are BM25's usual values.
_SATURATION = 1.2
_LENGTH_EFFECT = 0.75

_UNITS = 2**24  # Scores are whole numbers, so that a sum does not depend on the order of its terms.
_COMMON_SHARE = 0.25  # A term is common if more of the documents than this hold it.

Scores = dict[int, int]
"""The score of each document, by its position."""


def weigh(fields: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return how often each term stands in a document, with each field counted by its weight."""
    counts: dict[str, float] = defaultdict(float)
    for text, weight in fields:
        for term in terms_of(text):
            counts[term] += weight
    return counts


class WordScores:
    """An inverted index of documents that `weigh` has prepared."""

    def __init__(self, documents: Sequence[dict[str, float]]) -> None:
        lengths = [sum(counts.values()) for counts in documents]
        average = sum(lengths) / len(lengths) if any(lengths) else 1
        holders = Counter(term for counts in documents for term in counts)
        rarity = {term: _UNITS * math.log(1 + (len(documents) - n + 0.5) / (n + 0.5)) for term, n in holders.items()}
        self._postings: dict[str, Scores] = {term: {} for term in holders}
        for position, counts in enumerate(documents):
            damping = _SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * lengths[position] / average)
            for term, count in counts.items():
                self._postings[term][position] = math.ceil(rarity[term] * count / (count + damping))
        # The holders of each common term, with the highest score first.
        self._common = {
            term: sorted(posting, key=posting.__getitem__, reverse=True)
            for term, posting in self._postings.items()
            if len(posting) > _COMMON_SHARE * len(documents)
        }

    def _terms_in(self, query: str) -> list[str]:
        """Return the terms of a query that some document holds, the rarest first."""
        terms = [term for term in dict.fromkeys(terms_of(query)) if term in self._postings]
        return sorted(terms, key=lambda term: len(self._postings[term]))

    def _summed(self, terms: Sequence[str]) -> Scores:
        scores = dict(self._postings[terms[-1]]) if terms else {}  # Copying the longest is much faster than adding it.
        for term in terms[:-1]:
            for position, score in self._postings[term].items():
                scores[position] = scores.get(position, 0) + score
        return scores

    def of(self, query: str) -> Scores:
        """Return the score of each document that shares a term with the query."""
        return self._summed(self._terms_in(query))

    def best(self, query: str, limit: int) -> list[int]:
        """Return the positions with the highest scores in `of`, best first, without working out all of those."""
        terms = self._terms_in(query)
        scores = self._summed([term for term in terms if term not in self._common])
        if common := [term for term in terms if term in self._common]:
            self._add_common(common, scores, limit)
        return heapq.nlargest(limit, scores, key=scores.__getitem__)

    def _add_common(self, terms: Sequence[str], scores: Scores, limit: int) -> None:
        """Add common terms to the scores, and bring in a further document only while it could be among the best."""
        postings = [self._postings[term] for term in terms]
        for posting in postings:
            for position in scores.keys() & posting.keys():
                scores[position] += posting[position]
        leading = sorted(heapq.nlargest(limit, [*scores.values(), *[0] * limit]))  # It is a heap, with the bar first.
        peaks = [self._postings[term][self._common[term][0]] for term in terms]
        for index, term in enumerate(terms):
            most_from_later_terms = sum(peaks[index + 1 :])
            for position in self._common[term]:
                if postings[index][position] + most_from_later_terms <= leading[0]:
                    break
                if position not in scores:
                    scores[position] = sum([posting.get(position, 0) for posting in postings])
                    heapq.heappushpop(leading, scores[position])
