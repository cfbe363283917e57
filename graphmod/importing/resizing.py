"""Making calls of other sizes out of one example."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphmod.tables import leaves, refill

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MAX_ATTEMPTS = 64
_LONG = 66  # Just past the usual sizes of a window or chunk.
_MOST_GROWTH = 33  # Of a tensor's number of elements.
_MOST_ELEMENTS = 1 << 12  # In a tensor that has grown by more than 1 along a dimension.


def _resized(arguments: Arguments, places: list[tuple[int, int]], size: int) -> Arguments:
    """With that size in some dimensions of some tensors. Entries are dropped from the end, or repeated."""
    tensors = leaves(arguments, torch.Tensor)
    for number, dim in places:
        tensor = tensors[number]
        tensors[number] = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return refill(arguments, tensors, torch.Tensor)


def _larger(arguments: Arguments, places: list[tuple[int, int]], size: int) -> list[int]:
    """Sizes above the example's that are cheap enough to try, the largest first."""
    tensors, dims = leaves(arguments, torch.Tensor), Counter(number for number, _ in places)

    def cheap(other: int) -> bool:
        growth = {number: (other / size) ** count for number, count in dims.items()}
        return all(by <= _MOST_GROWTH and by * tensors[at].numel() <= _MOST_ELEMENTS for at, by in growth.items())

    sizes = [each for each in (_LONG, 17, 2 * size + 1, 2 * size) if each > max(size, 2) and cheap(each)]
    return sorted({*sizes, max(size + 1, 3)}, reverse=True)


def other_sizes(arguments: Arguments, runs: Callable[[Arguments], bool]) -> Iterator[Arguments]:
    """Dimensions of one size are changed together, or if the model refuses that, some of them."""
    groups: dict[int, list[tuple[int, int]]] = {}
    for number, tensor in enumerate(leaves(arguments, torch.Tensor)):
        for dim, size in enumerate(tensor.shape if tensor.layout is torch.strided else ()):
            groups.setdefault(size, []).append((number, dim))
    attempts = itertools.count()

    def working(places: list[tuple[int, int]], size: int) -> list[Arguments]:
        smaller = [each for each in dict.fromkeys([size - 1, size // 2]) if each > 1]
        found: list[Arguments] = []
        for choices in (smaller, [1] * (size > 1), _larger(arguments, places, size)):
            calls = (_resized(arguments, places, each) for each in choices if next(attempts) < _MAX_ATTEMPTS)
            found += itertools.islice(filter(runs, calls), 1)
        return found

    for size, places in groups.items():
        by_dim = [[place for place in places if place[1] == dim] for dim in sorted({dim for _, dim in places})]
        yield from (together := working(places, size) if size else [])
        if size and not together and len(by_dim) > 1:
            for some in by_dim:
                yield from working(some, size)
