"""Choosing each operator's strategy, for tensor parallelism, sequence parallelism or both.

Each choice starts at one operator and spreads. A poor one costs a collective, and never a result.

    heads      from attention back to the layers that make its operands, and on to the one that reads its result
    features   from a layer's input back to the layers that make it, as in an MLP; then each layer that is left
    tokens     from a value of the residual stream to all that has no strategy yet
"""

import math
from collections.abc import Callable, Iterator

import torch

from graphmod.planner.schedule import even_sizes
from graphmod.sharding.dataflow import Dataflow, Node, Value
from graphmod.sharding.labels import ATTENTION, PRODUCTS
from graphmod.sharding.placements import PARTIAL, Shard, merged
from graphmod.sharding.spreading import Spread, is_layer, slices_weights
from graphmod.sharding.strategies import Strategy
from graphmod.tracing.declarations import is_experts
from graphmod.tracing.experts import number_of_experts

Stored = Callable[[torch.Tensor], Shard | None]
_ON_TOKENS = ("embedding", "layer_norm", "rms_norm", "add")


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _mixes_tokens(node: Node) -> bool:
    """Whether it may be attention: a batched product of activations, or a call of the user's that has heads."""
    if node.rule is None or is_layer(node) or sum(each.heavy and not each.static for each in node.operands) < 2:
        return False
    if node.body.is_call:
        return not node.member.step.modules and node.results[0].slot.ndim > 3
    return node.op.name in PRODUCTS | {ATTENTION} and node.results[0].slot.ndim > 2


class Chooser:
    """Fills in the strategies of a `Dataflow`. Where weights are sliced already, `stored` says how."""

    def __init__(self, flow: Dataflow, degree: int, stored: Stored | None) -> None:
        self._flow, self._degree, self._stored = flow, degree, stored
        self._layers = list(filter(is_layer, flow.nodes))

    def tensor(self) -> dict[int, Shard]:
        """Returns the slices of each weight that all its readers slice alike, by its id."""
        weights = {key: value for key, value in self._flow.weights.items() if value.heavy and value.readers}
        for value in weights.values() if self._stored else ():
            assert self._stored and value.weight is not None
            for node, position in value.readers if (shard := self._stored(value.weight)) else ():
                if shard and not node.strategy and (strategy := node.follow(position, shard, self._degree)):
                    self._commit(Spread(node, strategy, self._degree).chosen)
        self._heads(with_layers=True)
        self._hidden_features()
        self._output_features()
        self._vocabularies()
        wanted = {key: {node.placements[at] for node, at in value.readers} for key, value in weights.items()}
        return {key: shard for key, (shard, *others) in wanted.items() if isinstance(shard, Shard) and not others}

    def sequence(self) -> None:
        self._heads(with_layers=False)
        self.tokens()

    def tokens(self) -> None:
        """Values with a batch and a length of their own come first, since they show how a merged one is to be cut."""
        seeds = [node for node in self._flow.nodes if node.op.name in _ON_TOKENS or node.body.is_call or is_layer(node)]
        tried: set[Node] = set()
        for node in sorted(seeds, key=lambda node: not node.results or node.results[0].slot.ndim != 3):
            if node not in tried and (strategy := self._by_tokens(node)):
                spread = Spread(node, strategy, self._degree)
                tried.update(spread.chosen)
                if self._saves_work(spread):
                    self._commit(spread.chosen)

    def experts(self) -> None:
        """With no sequence parallelism around them, they still take a share of the tokens each."""
        for node in self._flow.nodes:
            if node.body.is_call and (is_experts(node.member.step.target) or number_of_experts(node.member.step)):
                node.strategy = node.strategy or self._by_tokens(node)

    def _cut(self, dim: int, size: int, unit: int = 1, blocks: int = 1) -> Shard:
        sizes = even_sizes(size // unit // blocks, self._degree)
        return Shard(dim, merged([(part, unit * each) for part, each in enumerate(sizes)] * blocks))

    def _even(self, node: Node, position: int) -> Iterator[Strategy]:
        """The strategies that cut one of its tensors evenly, along each dimension from the last."""
        for dim, size in reversed(list(enumerate(node.values[position].slot.shape))):
            if size >= self._degree and (strategy := node.follow(position, self._cut(dim, size), self._degree)):
                yield strategy

    @staticmethod
    def _commit(chosen: dict[Node, Strategy]) -> None:
        for node, strategy in chosen.items():
            node.strategy = strategy

    def _heads(self, *, with_layers: bool) -> None:
        for node in filter(_mixes_tokens, self._flow.nodes):
            if node.strategy or (chosen := self._best_heads(node)) is None:
                continue
            if not with_layers:
                chosen = {each: own for each, own in chosen.items() if not is_layer(each) and not _is_static(each)}
            self._commit(chosen)

    def _best_heads(self, node: Node) -> dict[Node, Strategy] | None:
        """Those that reach the most layers. Query heads that share a key head stay together if that does."""
        best, most = None, 0
        for strategy in self._head_cuts(node):
            spread = Spread(node, strategy, self._degree)
            reached = [slices_weights(each, own) for each, own in spread.chosen.items() if is_layer(each)]
            if all(reached) and len(reached) > most:
                best, most = spread.chosen, len(reached)
                if spread.closed:
                    break
        return best

    def _head_cuts(self, node: Node) -> Iterator[Strategy]:
        """A dimension of heads may have the batch merged into it, as blocks."""
        shape, position = node.results[0].slot.shape, len(node.operands)
        for dim in reversed(range(min(1, len(shape) - 3), len(shape) - (1 if node.body.is_call else 2))):
            counts = [each for each in _divisors(shape[dim]) if shape[dim] // each >= self._degree]
            for unit, blocks in [(1, each) if len(shape) == 3 else (each, 1) for each in counts]:
                if strategy := node.follow(position, self._cut(dim, shape[dim], unit, blocks), self._degree):
                    yield strategy

    def _hidden_features(self) -> None:
        """The widest first, so that what is summed is narrow. A layer that widens its input is cut by its outputs."""
        for node in sorted(self._layers, key=lambda node: -_activation(node)[1]):
            if node.strategy or _width(node) > _activation(node)[1]:
                continue
            for strategy in self._even(node, _activation(node)[0]):
                spread = Spread(node, strategy, self._degree, gives_up=True)
                if PARTIAL in strategy.placements and spread.closed and sum(map(is_layer, spread.chosen)) > 1:
                    self._commit(spread.chosen)
                    break

    def _output_features(self) -> None:
        """A layer that narrows its input is not worth an all-gather, unless nothing has to follow it."""
        for node in self._layers:
            for strategy in () if node.strategy else self._even(node, len(node.operands)):
                if slices_weights(node, strategy):
                    spread = Spread(node, strategy, self._degree)
                    widens = _width(node) >= _activation(node)[1]
                    if widens or spread.closed or any(own.communicates for own in spread.chosen.values()):
                        self._commit(spread.chosen)
                    break
            else:
                if node.body.is_call and not node.strategy:  # Its labels may offer only a sum.
                    sums = (each for each in self._even(node, _activation(node)[0]) if PARTIAL in each.placements)
                    node.strategy = next(sums, None)

    def _vocabularies(self) -> None:
        """Summing what was looked up must cost less than summing the table's gradient."""
        for node in () if self._stored else self._flow.nodes:
            if node.op.name == "embedding" and node.rule and not node.strategy and not node.results[0].static:
                words, lookups = node.values[1].slot.shape[0], math.prod(node.values[0].slot.shape)
                if words >= lookups and node.values[1].heavy:
                    node.strategy = node.follow(1, self._cut(0, words), self._degree)

    def _by_tokens(self, node: Node) -> Strategy | None:
        """Along the longest dimension of its result but the last."""
        if node.strategy or not node.results or (result := node.results[0]).static or not result.heavy:
            return None
        shape = result.slot.shape
        for dim in sorted(range(len(shape) - 1), key=lambda dim: -shape[dim]):
            strategy = node.follow(len(node.operands), self._cut(dim, shape[dim]), self._degree)
            if strategy and not (is_layer(node) and slices_weights(node, strategy)):
                return strategy
        return None

    @staticmethod
    def _saves_work(spread: Spread) -> bool:
        """It has a layer, or takes the place of half an all-reduce."""
        if any(is_layer(node) or (node.body.is_call and node.member.step.modules) for node in spread.chosen):
            return True
        producers = filter(None, [value.producer for value in spread.shards])
        labelled = any(node.body.is_call and node.member.own_backward for node in spread.chosen)
        return labelled or any(node.placements[position] == PARTIAL for node, position in producers)


def _is_static(node: Node) -> bool:
    return all(each.static for each in node.values)


def _activation(node: Node) -> tuple[int, int]:
    """The position of a layer's input, and its width."""
    position = next(at for at, each in enumerate(node.operands) if not each.static)
    return position, _features(node, node.values[position])


def _width(node: Node) -> int:
    return _features(node, node.results[0])


def _features(node: Node, value: Value) -> int:
    return (value.slot.shape or (1,))[1 if node.op.name.startswith("conv") else -1]
