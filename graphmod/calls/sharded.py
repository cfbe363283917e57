"""Split steps whose weights are sliced across their ranks.

columns   every rank computes its output features for all rows, then gets all features of its own rows
rows      every rank computes its input features' part of the result for all rows, and parts are summed by row
gathered  the weights are put together for the step, dropped after it, and put together again for its backward
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from graphmod import internals
from graphmod.calls.shard import Shard
from graphmod.calls.split import ShardCall
from graphmod.ir.standard import is_standard_layer
from graphmod.ir.steps import Step
from graphmod.sharding.collectives import Group, all_to_all
from graphmod.sharding.holdings import Holding
from graphmod.tables import leaves, map_type

FindHolding = Callable[[torch.Tensor], Holding | None]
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


def sharded_call(call: ShardCall, sharding: str | None, find: FindHolding) -> Callable[..., Any] | None:
    """What takes the place of a shard's call, if any of its weights is sliced."""
    if not any(holding and holding.sliced for holding in map(find, call.state.tensors)):
        return None
    dims = sliced_dims(call.step, sharding) or {}
    holdings = {name: find(getattr(call.step.target, name)) for name in dims}
    if (weight := holdings.get("weight")) and all(each and each.dim == dims[name] for name, each in holdings.items()):
        return _SlicedLayer(call, weight, sharding == "columns")
    return _Gathered(call, find)


class _SlicedLayer:
    """Two all-to-alls in forward, and two in backward."""

    def __init__(self, call: ShardCall, weight: Holding, by_columns: bool) -> None:
        self._sizes, self._by_columns = weight.sizes, by_columns
        self._layer: Any = call.step.target
        self._axis = call.decision.outputs.axis

    def __call__(self, shard: Shard, x: torch.Tensor) -> torch.Tensor:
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


class _InBackward(torch.autograd.Function):
    """Calls `action` in backward once `tensors` have their gradients."""

    @staticmethod
    def forward(ctx: Any, action: Callable[[], None], *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.action = action
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.action()
        return None, *grads


def _in_backward(action: Callable[[], None], value: Any) -> Any:
    tensors = {id(each): each for each in leaves(value, torch.Tensor) if each.requires_grad}
    linked = dict(zip(tensors, _InBackward.apply(action, *tensors.values()), strict=True)) if tensors else {}
    return map_type(torch.Tensor, lambda tensor: linked.get(id(tensor), tensor), value)


def _unshard(own: torch.Tensor, holding: Holding, group: Group) -> torch.Tensor:
    """An all-gather of slices that may differ in size. Backward is a reduce-scatter."""
    assert holding.dim is not None
    shapes = [(*own.shape[: holding.dim], size, *own.shape[holding.dim + 1 :]) for size in holding.sizes]
    return torch.cat(all_to_all([own] * group.size, shapes, group), holding.dim)


def _refill(group: Group, weights: Sequence[tuple[torch.Tensor, torch.Tensor, Holding]]) -> None:
    for whole, own, holding in weights:
        whole.untyped_storage().resize_(whole.nbytes)
        whole.copy_(_unshard(own, holding, group))


def _drop(weights: Sequence[tuple[torch.Tensor, torch.Tensor, Holding]]) -> None:
    for whole, _, _ in weights:
        whole.untyped_storage().resize_(0)


class _Gathered:
    def __init__(self, call: ShardCall, find: FindHolding) -> None:
        self._call, self._find = call, find

    def __call__(self, shard: Shard, *operands: Any) -> Any:
        state, group = self._call.state, shard.group
        holdings = {id(each): self._find(each) for each in state.tensors}
        sliced = {key: each for key, each in holdings.items() if each and each.sliced}
        wholes = {key: _unshard(shard.weights[key], holding, group) for key, holding in sliced.items()}
        # `.data` shares the memory that backward will save, but neither its history nor its count of writes.
        weights = [(wholes[key].data, shard.weights[key].detach(), holding) for key, holding in sliced.items()]
        drop, grad = functools.partial(_drop, weights), torch.is_grad_enabled()
        if grad:
            wholes, operands = _in_backward(drop, (wholes, operands))
        inner = shard.with_changes(weights={**shard.weights, **wholes})
        result = inner.call(state, state.copies(inner.weights), self._call, *operands)
        shard.counted = inner.counted
        if not grad:
            return result
        storages = set(map(internals.storage_id, wholes.values()))
        result = map_type(
            torch.Tensor, lambda each: each.clone() if internals.storage_id(each) in storages else each, result
        )
        drop()
        return _in_backward(functools.partial(_refill, group, weights), result)
