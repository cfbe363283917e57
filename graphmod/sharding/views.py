"""The rules of the operators that only rearrange a tensor."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from graphmod.sharding import runs
from graphmod.sharding.placements import Placement, Shard
from graphmod.sharding.rules import dim_argument
from graphmod.sharding.strategies import Call, Labelled, Rule, Strategy, from_end, local_shape
from graphmod.tables import leaves
from graphmod.tracing.trace import Op, Slot


class Reshape(Rule):
    def __init__(self, op: Op) -> None:
        super().__init__(op)
        source, result = self.slots
        if source.dtype != result.dtype or 0 in source.shape:
            raise ValueError("it is no reshape")

    def follow(self, position: int, shard: Shard) -> Strategy | None:
        if (other := runs.reshaped(shard, self.slots[position].shape, self.slots[1 - position].shape)) is None:
            return None
        source, result = self.slots
        pair = (other, shard) if position else (shard, other)
        return Strategy(pair, lambda place: (torch.reshape, (source, pair[1].shape(result.shape, place)), {}))


def permute(op: Op) -> Rule:
    """The order is read off a tensor whose dimensions all differ."""
    (source,) = op.operands
    probe = torch.empty(list(range(2, 2 + source.ndim)), device="meta")
    args = [probe if arg is source else arg for arg in op.args]
    return Labelled(op, [list(probe.shape), list(op.function(*args, **op.kwargs).shape)])


def expand(op: Op) -> Rule:
    (source,), (result,) = op.operands, op.results

    def local(label: Hashable, placements: tuple[Placement, ...]) -> Any:
        return lambda place: (torch.Tensor.expand, (source, local_shape(result, placements[1], place)), {})

    return Labelled(op, [from_end(source), from_end(result)], local=local)


def repeat(op: Op) -> Rule:
    (source,), (result,) = op.operands, op.results
    interleaves = op.name == "repeat_interleave"
    if interleaves and (dim_argument(op, 2) is None or "output_size" in op.kwargs):
        raise ValueError("it flattens, or is told the size of its result")
    kept = [dim if interleaves or source.shape[dim] == result.shape[dim] else None for dim in range(-source.ndim, 0)]
    return Labelled(op, [kept, [None] * (result.ndim - source.ndim) + kept])


class Slicing(Labelled):
    """Each result is a window on the operand. Along the dimensions in `starts`, it begins at these indices.

    Several such windows show how the operand is sharded only together: see `offered`.
    """

    def __init__(self, op: Op, labels: Sequence[Sequence[Hashable]], starts: dict[int, list[int]]) -> None:
        super().__init__(op, labels)
        self._starts, self._spelled = starts, labels

    def offered(self, position: int, shard: Shard) -> tuple[int, int] | None:
        """The dimension of the operand and the index there, at which the shard of a result that is a window begins."""
        dim = self._spelled[position][shard.dim]
        return (dim, self._starts[dim][position - 1]) if isinstance(dim, int) and dim in self._starts else None

    def follow(self, position: int, shard: Shard) -> Strategy | None:
        dim = self._spelled[position][shard.dim]
        if dim not in self._starts:
            return super().follow(position, shard)
        if position:
            return None
        bounds, placements = [], [shard]
        for start, result, labels in zip(self._starts[shard.dim], self.op.results, self._spelled[1:], strict=True):
            stop = start + result.shape[labels.index(dim)]
            bounds.append((start, stop))
            placements.append(Shard(labels.index(dim), runs.window(shard.runs, start, stop)))

        def local(place: int) -> Call:
            own = [[runs.count_before(shard.runs, index, place) for index in pair] for pair in bounds]
            return self.local_call(shard.dim, [slice(*pair) for pair in own])

        return Strategy(tuple(placements), local)

    def local_call(self, dim: int, windows: list[slice]) -> Call:
        source, lengths = self.operands[0], [each.stop - each.start for each in windows]
        if self.op.name == "narrow":
            return torch.narrow, (source, dim, windows[0].start, lengths[0]), {}
        return torch.Tensor.split_with_sizes, (source, lengths, dim), {}


def split(op: Op) -> Rule:
    (source,) = op.operands
    dim = dim_argument(op, 1 if op.name == "narrow" else 2, 0) % source.ndim
    lengths = [result.shape[dim] for result in op.results]
    if op.name == "narrow":
        starts = [op.get(2, "start") % source.shape[dim]]
    elif sum(lengths) == source.shape[dim]:
        starts = list(itertools.accumulate(lengths[:-1], initial=0))
    else:
        raise ValueError("its results overlap")
    return Slicing(op, [list(range(source.ndim))] * (1 + len(op.results)), {dim: starts})


def select(op: Op) -> Rule:
    (source,) = op.operands
    dim = dim_argument(op, 1, 0) % source.ndim
    kept = [each for each in range(source.ndim) if each != dim]
    return Labelled(op, [[None if each == dim else each for each in range(source.ndim)], *[kept] * len(op.results)])


class _Indexing(Slicing):
    """By integers, slices and None."""

    def __init__(self, op: Op, items: list[Any]) -> None:
        source = op.operands[0]
        rest = [slice(None)] * (source.ndim - sum(item is not None and item is not ... for item in items))
        at = next((place for place, item in enumerate(items) if item is ...), len(items))
        self._items = [*items[:at], *rest, *items[at + 1 :]]
        given: list[Hashable] = []
        made: list[Hashable] = []
        starts = {}
        for item in self._items:
            if item is None:
                made.append(None)
            elif type(item) is int:
                given.append(None)
            else:
                dim, taken = len(given), range(source.shape[len(given)])[item]
                given.append(dim if taken.step == 1 else None)
                made.append(given[-1])
                if taken.step == 1 and len(taken) < source.shape[dim]:
                    starts[dim] = [taken.start]
        super().__init__(op, [given, made], starts)

    def follow(self, position: int, shard: Shard) -> Strategy | None:
        strategy = super().follow(position, shard)
        if strategy is None or strategy.local or not isinstance(own := strategy.placements[0], Shard):
            return strategy
        return Strategy(strategy.placements, lambda place: self.local_call(own.dim, [slice(None)]))

    def local_call(self, dim: int, windows: list[slice]) -> Call:
        items = list(self._items)
        items[[place for place, item in enumerate(items) if item is not None][dim]] = windows[0]
        return self.op.function, (self.operands[0], tuple(items)), {}


def index(op: Op) -> Rule:
    source, given = op.args
    if isinstance(given, Slot) and given.dtype in (torch.int64, torch.int32):
        rest, rows = list(range(1, source.ndim)), from_end(given)
        return Labelled(op, [[None, *rest], rows, [*rows, *rest]])
    items = list(given) if isinstance(given, tuple) else [given]
    if leaves(items, Slot) or not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        raise ValueError("it has advanced indices")
    return _Indexing(op, items)


def join(op: Op) -> Rule:
    (result,), dim = op.results, dim_argument(op, 1, 0) % op.results[0].ndim
    labels = [None if each == dim else each for each in range(result.ndim)]
    own = labels[:dim] + labels[dim + 1 :] if op.name == "stack" else labels
    return Labelled(op, [*[own] * len(op.operands), labels])
