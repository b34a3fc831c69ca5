"""Pages of a list. A cursor holds the rank of the last item that was sent, so it survives changes to its list."""

import bisect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ...protocol.errors import INVALID_PARAMS, RpcError

K = TypeVar("K")
Rank = tuple[int, ...]

_CURSOR = r"after(?::-?[0-9]{1,18}){1,200}"


def rerank(keys: Collection[K], before: Mapping[K, Rank], counter: Iterator[int]) -> dict[K, Rank]:
    """Return rising ranks for a list that has changed. What is still in its old order keeps its old rank."""
    ranks: dict[K, Rank] = {}
    last_kept: Rank = ()
    change, still_to_come = next(counter), sum(key in before for key in keys)
    for position, key in enumerate(keys):
        still_to_come -= key in before
        if before.get(key, ()) > last_kept:
            ranks[key] = last_kept = before[key]
        elif still_to_come:  # This sorts right behind the last kept rank, ahead of what older changes put there.
            ranks[key] = (*last_kept, -1 - change, position)
        else:
            ranks[key] = (next(counter),)
    return ranks


def within(outer: Rank, inner: Rank) -> Rank:
    """Return the rank of an item in a list of lists. The number between the two sorts below any that `rerank` adds."""
    return (*outer, -999_999_999, *inner)


def page_of(ranked: Sequence[tuple[Rank, Any]], cursor: str | None, size: int) -> tuple[list[Any], dict[str, str]]:
    """Return the items that follow a cursor, and the `nextCursor` field if more follow those.

    `ranked` is sorted by rank. Raises `RpcError` for a cursor that is not one of ours.
    """
    start = 0
    if cursor:
        if not re.fullmatch(_CURSOR, cursor):
            raise RpcError(INVALID_PARAMS, "Invalid cursor")
        start = bisect.bisect_right(ranked, tuple(map(int, cursor.split(":")[1:])), key=lambda item: item[0])
    page = ranked[start : start + size]
    more = {"nextCursor": ":".join(["after", *map(str, page[-1][0])])} if start + size < len(ranked) else {}
    return [item for _, item in page], more
