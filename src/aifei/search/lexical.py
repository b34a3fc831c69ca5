"""Scoring by words, with BM25 over weighted fields."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from .words import terms_of

# These are BM25's usual values.
_SATURATION = 1.2
_LENGTH_EFFECT = 0.75

_UNITS = 2**14  # Scores are whole numbers, so that a sum does not depend on the order of its terms.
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
    """An inverted index of documents that `weigh` has prepared.

    How rare a term is depends on all indexes that are searched together, so that comes with each query.
    """

    def __init__(self, documents: Sequence[dict[str, float]]) -> None:
        lengths = [sum(counts.values()) for counts in documents]
        average = sum(lengths) / len(lengths) if any(lengths) else 1
        holders = Counter(term for counts in documents for term in counts)
        self.size = len(documents)
        self._postings: dict[str, Scores] = {term: {} for term in holders}
        for position, counts in enumerate(documents):
            damping = _SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * lengths[position] / average)
            for term, count in counts.items():
                self._postings[term][position] = math.ceil(_UNITS * count / (count + damping))
        self._peaks = {term: max(posting.values()) for term, posting in self._postings.items()}
        # The holders of each common term, with the highest score first.
        self._common = {
            term: sorted(posting, key=posting.__getitem__, reverse=True)
            for term, posting in self._postings.items()
            if len(posting) > _COMMON_SHARE * len(documents)
        }

    def holders(self, term: str) -> int:
        """Count the documents that hold a term."""
        return len(self._postings.get(term, ()))

    def _summed(self, rarities: Mapping[str, int]) -> Scores:
        scores: Scores = {}
        for term, rarity in rarities.items():
            for position, score in self._postings[term].items():
                scores[position] = scores.get(position, 0) + rarity * score
        return scores

    def of(self, rarities: Mapping[str, int]) -> Scores:
        """Return the score of each document that holds any of these terms."""
        return self._summed({term: rarity for term, rarity in rarities.items() if term in self._postings})

    def ceiling(self, rarities: Mapping[str, int]) -> int:
        """Return a score that no document exceeds."""
        return sum([rarity * self._peaks.get(term, 0) for term, rarity in rarities.items()])

    def best(self, rarities: Mapping[str, int], limit: int, bar: int = 0) -> list[tuple[int, int]]:
        """Return the positions and scores that are highest in `of`, best first, without working out all of those.

        Only scores above `bar` are wanted.
        """
        common = {term: rarity for term, rarity in rarities.items() if term in self._common}
        scores = self.of({term: rarity for term, rarity in rarities.items() if term not in common})
        if common:
            self._add_common(common, scores, limit, bar)
        return heapq.nlargest(limit, [it for it in scores.items() if it[1] > bar], key=lambda scored: scored[1])

    def _add_common(self, rarities: Mapping[str, int], scores: Scores, limit: int, bar: int) -> None:
        """Add common terms to the scores, and bring in a further document only while it could be among the best."""
        postings = [(rarity, self._postings[term]) for term, rarity in rarities.items()]
        for rarity, posting in postings:
            for position in scores.keys() & posting.keys():
                scores[position] += rarity * posting[position]
        leading = sorted(heapq.nlargest(limit, [*scores.values(), *[bar] * limit]))  # It is a heap, with the bar first.
        peaks = [rarity * self._peaks[term] for term, rarity in rarities.items()]
        for index, (term, rarity) in enumerate(rarities.items()):
            most_from_later_terms = sum(peaks[index + 1 :])
            for position in self._common[term]:
                if rarity * self._postings[term][position] + most_from_later_terms <= leading[0]:
                    break
                if position not in scores:
                    scores[position] = sum([each * posting.get(position, 0) for each, posting in postings])
                    heapq.heappushpop(leading, scores[position])


def best_in(indexes: Sequence[WordScores], rarities: Mapping[str, int], limit: int) -> list[tuple[int, int]]:
    """Return the number of the index and the position in it of the best documents of all, best first.

    The most promising index comes first, so that the others need little work. It also wins a tie.
    """
    ceilings = [index.ceiling(rarities) for index in indexes]
    leading: list[tuple[int, int, int]] = []
    for number in sorted(range(len(indexes)), key=ceilings.__getitem__, reverse=True):
        if ceilings[number] <= (bar := leading[-1][0] if len(leading) == limit else 0):
            break
        leading += [(score, number, position) for position, score in indexes[number].best(rarities, limit, bar)]
        leading = heapq.nlargest(limit, leading, key=lambda found: found[0])
    return [(number, position) for _, number, position in leading]


def rarities_in(query: str, indexes: Sequence[WordScores]) -> dict[str, int]:
    """Return how rare each term of a query is among the documents of some indexes, the rarest first."""
    total = sum(index.size for index in indexes)
    holders = {term: sum(index.holders(term) for index in indexes) for term in dict.fromkeys(terms_of(query))}
    held = sorted(((term, count) for term, count in holders.items() if count), key=lambda pair: pair[1])
    return {term: math.ceil(_UNITS * math.log(1 + (total - count + 0.5) / (count + 0.5))) for term, count in held}
