"""Spreading one operator's strategy to its neighbours, forwards and backwards, as far as their rules allow."""

from collections import deque

from graphmod.sharding.dataflow import Node, Value
from graphmod.sharding.labels import PRODUCTS
from graphmod.sharding.placements import PARTIAL, Runs, Shard, merged
from graphmod.sharding.strategies import Strategy
from graphmod.sharding.views import Slicing


def is_layer(node: Node) -> bool:
    """Whether it is a product of an activation and a weight, or has a rule of the user's and weights."""
    if node.rule is None or not (node.op.name in PRODUCTS or node.body.is_call):
        return False
    operands = node.operands
    return any(each.heavy and each.static for each in operands) and not all(each.static for each in operands)


def slices_weights(node: Node, strategy: Strategy) -> bool:
    pairs = zip(node.operands, strategy.placements, strict=False)
    return any(value.static and value.heavy and isinstance(placement, Shard) for value, placement in pairs)


class Spread:
    """The strategies that follow from one. It is `closed` if it ends only at weights and at layers that slice theirs.

    One that `gives_up` stops as soon as it is not.
    """

    def __init__(self, seed: Node, strategy: Strategy, degree: int, *, gives_up: bool = False) -> None:
        self.chosen: dict[Node, Strategy] = {}
        self.shards: dict[Value, Shard] = {}
        self.closed, self._degree = True, degree
        self._queue: deque[Value] = deque()
        self._windows: dict[Value, tuple[int, dict[int, Runs]]] = {}
        self._take(seed, strategy)
        while (self._queue or self._windows) and (self.closed or not gives_up):
            if self._queue:
                self._visit(self._queue.popleft())
            else:
                self._join_windows(next(iter(self._windows)))

    def _take(self, node: Node, strategy: Strategy) -> None:
        self.chosen[node] = strategy
        sums = PARTIAL in strategy.placements
        if strategy.communicates or (not slices_weights(node, strategy) if is_layer(node) else sums):
            self.closed = False
        for value, placement in zip(node.values, strategy.placements, strict=True):
            if isinstance(placement, Shard) and value.heavy:
                self._mark(value, placement)

    def _mark(self, value: Value, shard: Shard) -> None:
        if value not in self.shards:
            self.shards[value] = shard
            self._queue.append(value)
        self.closed &= self.shards[value] == shard

    def _visit(self, value: Value) -> None:
        shard = self.shards[value]
        self.closed &= value.producer is not None or value.static
        for node, position in [*filter(None, [value.producer]), *value.readers]:
            if earlier := self.chosen.get(node) or node.strategy:
                self.closed &= earlier.placements[position] == shard
            elif strategy := node.follow(position, shard, self._degree):
                self._take(node, strategy)
            elif position and isinstance(node.rule, Slicing) and (offer := node.rule.offered(position, shard)):
                dim, windows = self._windows.setdefault(node.values[0], (offer[0], {}))
                self.closed &= dim == offer[0]
                if dim == offer[0]:
                    windows[offer[1]] = shard.runs
            else:
                self.closed = False

    def _join_windows(self, value: Value) -> None:
        """As the query, key and value of a fused layer give its runs. What no window has shown is cut evenly."""
        dim, windows = self._windows.pop(value)
        runs: list[tuple[int, int]] = []
        for start, own in [*sorted(windows.items()), (value.slot.shape[dim], ())]:
            if (gap := start - sum(length for _, length in runs)) >= 0:
                runs += [*Shard.even(dim, gap, self._degree).runs, *own]
        if value not in self.shards:
            self._mark(value, Shard(dim, merged(runs)))
