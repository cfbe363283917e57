"""Layers that compute with their slices of a weight, and exchange activations.

columns   every rank computes its output features for all rows, then gets all features of its own rows
rows      every rank computes its input features' part of the result for all rows, and parts are summed by row
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from graphmod.calls.shard import ShardContext
from graphmod.calls.split import ShardCall
from graphmod.calls.unshard import FindHolding
from graphmod.ir.standard import is_standard_layer
from graphmod.ir.steps import Step
from graphmod.sharding.collectives import all_to_all
from graphmod.sharding.holdings import Ranks, Sharding

# The dimension along which each weight is sliced.
_DIMS: dict[tuple[type, str | None], dict[str, int | None]] = {
    (nn.Linear, "columns"): {"weight": 0, "bias": 0},
    (nn.Linear, "rows"): {"weight": 1, "bias": None},
    (nn.Embedding, "columns"): {"weight": 1},
    (nn.Embedding, "rows"): {"weight": 0},
}


def sliced_dims(step: Step, sharding: str | None) -> dict[str, int | None] | None:
    """How a layer's weights are sliced by columns or rows, if it can be computed that way."""
    layer: Any = step.target
    if (
        not isinstance(layer, nn.Module)
        or not is_standard_layer(layer)
        or step.kwargs
        or step.args != step.operands[:1]
    ):
        return None
    if isinstance(layer, nn.Embedding) and (layer.max_norm is not None or layer.sparse or layer.scale_grad_by_freq):
        return None
    dims = _DIMS.get((type(layer), sharding))
    return {name: dim for name, dim in dims.items() if getattr(layer, name) is not None} if dims else None


def sliced_layer(call: ShardCall, sharding: str | None, find: FindHolding, workers: Ranks) -> Callable[..., Any] | None:
    """What takes the place of a shard's call, if its weights are sliced by columns or rows."""
    layer: Any = call.step.target
    dims = sliced_dims(call.step, sharding) or {}
    for name, dim in dims.items():
        holding, wanted = find(getattr(layer, name)), Sharding.of(workers, dim)
        if not holding or dataclasses.replace(holding.sharding, ranks=workers) != wanted:
            return None
    if not dims or len(workers) == 1:
        return None
    sizes = Sharding.of(workers, dims["weight"]).sizes(layer.weight.shape, workers[0])
    return _SlicedLayer(call, sizes, sharding == "columns")


class _SlicedLayer:
    """Two all-to-alls in forward, and two in backward."""

    def __init__(self, call: ShardCall, sizes: list[int], by_columns: bool) -> None:
        self._sizes, self._by_columns = sizes, by_columns
        self._layer: Any = call.step.target
        self._axis = call.decision.outputs.axis

    def __call__(self, shard: ShardContext, x: torch.Tensor) -> torch.Tensor:
        layer, group = self._layer, shard.group
        own = {name: shard.weights[id(each)] for name, each in layer.named_parameters(remove_duplicate=False)}
        first = shard.index - group.place
        leading = x.shape[:-1] if isinstance(layer, nn.Linear) else x.shape
        count = math.prod(leading)
        sizes = shard.partition.sizes[first : first + group.size]
        counts = [count // shard.rows * rows if self._axis else count for rows in sizes]
        x = x.reshape(count, layer.in_features) if isinstance(layer, nn.Linear) else x.reshape(count)
        by_features = isinstance(layer, nn.Linear) and not self._by_columns
        parts = x.split(self._sizes, 1) if by_features else [x] * group.size
        rows = torch.cat(all_to_all(parts, [(each, *parts[group.place].shape[1:]) for each in counts], group))
        if isinstance(layer, nn.Linear):
            y = functional.linear(rows, own["weight"], own.get("bias") if self._by_columns else None)
        else:
            y = self._look_up(rows, own["weight"], group.place)
        if self._by_columns:
            y = torch.cat(all_to_all(y.split(counts), [(count, size) for size in self._sizes], group), 1)
        else:
            y = torch.stack(all_to_all(y.split(counts), [(count, y.shape[1])] * group.size, group)).sum(0).to(y.dtype)
            if "bias" in own:
                y = y + own["bias"].to(y.dtype)
        return y.view(*leading, y.shape[1])

    def _look_up(self, indices: torch.Tensor, weight: torch.Tensor, place: int) -> torch.Tensor:
        padding = self._layer.padding_idx
        if self._by_columns:
            return functional.embedding(indices, weight, padding)
        start = sum(self._sizes[:place])
        here = (indices >= start) & (indices < start + len(weight))
        nowhere = (indices < 0) | (indices >= self._layer.num_embeddings)  # These stay out of range, for the kernel.
        padding = padding - start if padding is not None and start <= padding < start + len(weight) else None
        found = functional.embedding((indices - start) * (here | nowhere), weight, padding)
        return found.masked_fill(~here[:, None], 0)
