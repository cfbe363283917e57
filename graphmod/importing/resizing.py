"""Making calls of other sizes out of one example."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphmod.tables import leaves, refill

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MAX_ATTEMPTS = 48


def _resized(arguments: Arguments, places: list[tuple[int, int]], size: int) -> Arguments:
    """With that size in some dimensions of some tensors. Entries are dropped from the end, or repeated."""
    tensors = leaves(arguments, torch.Tensor)
    for number, dim in places:
        tensor = tensors[number]
        tensors[number] = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return refill(arguments, tensors, torch.Tensor)


def other_sizes(arguments: Arguments, runs: Callable[[Arguments], bool]) -> Iterator[Arguments]:
    """Dimensions of one size are changed together, or if the model refuses that, some of them."""
    groups: dict[int, list[tuple[int, int]]] = {}
    for number, tensor in enumerate(leaves(arguments, torch.Tensor)):
        for dim, size in enumerate(tensor.shape if tensor.layout is torch.strided else ()):
            groups.setdefault(size, []).append((number, dim))
    attempts = itertools.count()

    def working(places: list[tuple[int, int]], size: int) -> list[Arguments]:
        smaller = (_resized(arguments, places, each) for each in dict.fromkeys([size - 1, size // 2]) if each > 1)
        found = [next((each for each in smaller if next(attempts) < _MAX_ATTEMPTS and runs(each)), None)]
        for other in [1] * (size > 1) + [3] * (size < 3):
            if next(attempts) < _MAX_ATTEMPTS and runs(changed := _resized(arguments, places, other)):
                found.append(changed)
        return [each for each in found if each]

    for size, places in groups.items():
        by_dim = [[place for place in places if place[1] == dim] for dim in sorted({dim for _, dim in places})]
        yield from (together := working(places, size) if size else [])
        if size and not together and len(by_dim) > 1:
            for some in by_dim:
                yield from working(some, size)
