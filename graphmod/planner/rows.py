"""Dividing rows among workers of unequal shares."""

import functools
import heapq
from collections.abc import Sequence


def shares_of(shares: Sequence[float], workers: Sequence[int]) -> tuple[float, ...]:
    """Those of some workers. No `shares` means equal ones."""
    return tuple(shares[worker] for worker in workers) if shares else (1.0,) * len(workers)


@functools.lru_cache(maxsize=4096)
def shared_sizes(rows: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Each gets a row, and each further one goes where the rows for a share stay fewest, on a tie to the first."""
    spare, total = max(0, rows - len(shares)), sum(shares)
    sizes = [max(int(place < rows), int(spare * share / total)) for place, share in enumerate(shares)]
    heap = [((size + 1) / share, place) for place, (size, share) in enumerate(zip(sizes, shares, strict=True))]
    heapq.heapify(heap)
    for _ in range(rows - sum(sizes)):
        place = heap[0][1]
        sizes[place] += 1
        heapq.heapreplace(heap, ((sizes[place] + 1) / shares[place], place))
    return tuple(sizes)
