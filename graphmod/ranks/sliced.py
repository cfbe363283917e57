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
from graphmod.analysis.forms import Form
from graphmod.ir.standard import is_standard_layer
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.ranks.holdings import Holding
from graphmod.ranks.register import Register
from graphmod.runtime.call import mark_trail
from graphmod.runtime.flows import gates
from graphmod.runtime.flows.circle import Circle
from graphmod.runtime.flows.post import Port
from graphmod.runtime.guard import Worker
from graphmod.runtime.region import ShardCall
from graphmod.tables import map_type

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


def specialise(register: Register, shardings: dict[Ref, str], call: ShardCall) -> Callable[..., Any]:
    if not any(register.is_sliced(register.find(tensor)) for tensor in call.state.tensors()):
        return call
    step = call.verdict.step
    dims = sliced_dims(step, sharding := shardings.get(step.ref)) or {}
    holdings = {name: register.find(getattr(step.target, name)) for name in dims}
    if (weight := holdings.get("weight")) and all(each and each.dim == dims[name] for name, each in holdings.items()):
        return _SlicedLayer(call, weight, sharding == "columns")
    return _Gathered(call, register)


def _circle(worker: Worker) -> Circle:
    assert isinstance(worker.meeting, Circle)
    return worker.meeting


class _SlicedLayer:
    def __init__(self, call: ShardCall, weight: Holding, by_columns: bool) -> None:
        self._step, self._sizes, self._by_columns = call.verdict.step, weight.sizes, by_columns
        self._layer: Any = self._step.target
        self._result: Form = call.verdict.outputs

    def __call__(self, worker: Worker, x: torch.Tensor) -> torch.Tensor:
        layer, circle = self._layer, _circle(worker)
        originals = dict(layer.named_parameters(remove_duplicate=False))
        worker.borrow(list(originals.values()))
        own = {name: worker.copies[id(tensor)] for name, tensor in originals.items()}
        first = worker.index - circle.place
        shapes = [self._result.shape_at(rows) for rows in worker.cut.sizes[first : first + len(circle.workers)]]
        counts = [math.prod(shape[:-1]) for shape in shapes]
        count, shape = counts[circle.place], shapes[circle.place]
        x = x.reshape(count, layer.in_features) if isinstance(layer, nn.Linear) else self._checked(x).reshape(count)
        by_features = isinstance(layer, nn.Linear) and not self._by_columns
        parts = x.split(self._sizes, 1) if by_features else [x] * len(counts)
        rows = torch.cat(circle.swap(parts, [(each, *parts[circle.place].shape[1:]) for each in counts]))
        if isinstance(layer, nn.Linear):
            y = functional.linear(rows, own["weight"], own.get("bias") if self._by_columns else None)
        else:
            y = self._look_up(rows, own["weight"], circle.place)
        if self._by_columns:
            y = torch.cat(circle.swap(y.split(counts), [(count, size) for size in self._sizes]), 1)
        else:
            y = torch.stack(circle.swap(y.split(counts))).sum(0).to(y.dtype)
            y = y + own["bias"].to(y.dtype) if "bias" in own else y
        mark_trail(worker.trail, self._step, result := y.view(shape))
        return result

    def _checked(self, indices: torch.Tensor) -> torch.Tensor:
        """No slice would notice an index that is in none of them."""
        if not self._by_columns and ((indices < 0) | (indices >= self._layer.num_embeddings)).any():
            raise IndexError("index out of range in self")
        return indices

    def _look_up(self, indices: torch.Tensor, weight: torch.Tensor, place: int) -> torch.Tensor:
        padding = self._layer.padding_idx
        if self._by_columns:
            return functional.embedding(indices, weight, padding)
        start = sum(self._sizes[:place])
        here = (indices >= start) & (indices < start + len(weight))
        padding = padding - start if padding is not None and start <= padding < start + len(weight) else None
        return functional.embedding((indices - start) * here, weight, padding).masked_fill(~here[:, None], 0)


class _InBackward(torch.autograd.Function):
    """Calls `action` in backward once `tensors` have their gradients: on every rank, as it is in the chain."""

    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, action: Callable[[], None], *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.action = action
        return token.detach(), *[tensor.detach() for tensor in tensors]

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.action()
        return None, None, *grads


def _in_backward(port: Port, action: Callable[[], None], value: Any) -> Any:
    tensors = gates.differentiated(value)
    port.token, *linked = _InBackward.apply(port.token, action, *tensors)
    return gates.replaced(value, tensors, linked)


def _join(circle: Circle, own: torch.Tensor, holding: Holding) -> torch.Tensor:
    assert holding.dim is not None
    shapes = [(*own.shape[: holding.dim], size, *own.shape[holding.dim + 1 :]) for size in holding.sizes]
    return torch.cat(circle.swap([own] * len(shapes), shapes), holding.dim)


def _refill(circle: Circle, weights: Sequence[tuple[torch.Tensor, torch.Tensor, Holding]]) -> None:
    for whole, own, holding in weights:
        whole.untyped_storage().resize_(whole.nbytes)
        whole.copy_(_join(circle, own, holding))


def _drop(weights: Sequence[tuple[torch.Tensor, torch.Tensor, Holding]]) -> None:
    for whole, _, _ in weights:
        whole.untyped_storage().resize_(0)


class _Gathered:
    def __init__(self, call: ShardCall, register: Register) -> None:
        self._call, self._register = call, register

    def __call__(self, worker: Worker, *operands: Any) -> Any:
        circle, originals = _circle(worker), self._call.state.tensors()
        worker.borrow(originals)
        holdings = {id(each): self._register.find(each) for each in originals}
        sliced = {key: each for key, each in holdings.items() if each and self._register.is_sliced(each)}
        slices = {key: worker.copies[key] for key in sliced}
        wholes = {key: _join(circle, slices[key], holding) for key, holding in sliced.items()}
        # `.data` shares the memory that backward will save, but neither its history nor its count of writes.
        weights = [(wholes[key].data, slices[key].detach(), holding) for key, holding in sliced.items()]
        drop, grad = functools.partial(_drop, weights), torch.is_grad_enabled()
        if grad:
            wholes, operands = _in_backward(circle.port, drop, (wholes, operands))
        worker.copies.update(wholes)
        try:
            result = self._call(worker, *operands)
        finally:
            worker.copies.update(slices)
        if not grad:
            return result
        storages = set(map(internals.storage_id, wholes.values()))
        result = map_type(
            torch.Tensor, lambda each: each.clone() if internals.storage_id(each) in storages else each, result
        )
        drop()
        return _in_backward(circle.port, functools.partial(_refill, circle.aside(), weights), result)
