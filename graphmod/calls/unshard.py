"""Weights that are put together for some steps, dropped after them, and put together again for their backward."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.calls.in_backward import in_backward
from graphmod.calls.replicas import State
from graphmod.calls.shard import ShardContext
from graphmod.ir.steps import Stored
from graphmod.sharding.holdings import Holding
from graphmod.tables import leaves, map_type

FindHolding = Callable[[torch.Tensor], Holding | None]
Tensors = Sequence[torch.Tensor]
Grads = Sequence[torch.Tensor | None]


class Gathered(abc.ABC):
    """The sharded weights of one call. Autograd saves views of the `wholes`, which are emptied and filled in place."""

    keys: list[int]
    pieces: list[torch.Tensor]
    wholes: list[torch.Tensor]

    @abc.abstractmethod
    def release(self) -> None:
        """Forward is over."""

    @abc.abstractmethod
    def refill(self) -> None:
        """Backward begins."""

    @abc.abstractmethod
    def reduce(self, grads: Grads) -> Grads:
        """Backward is over. The gradients of the pieces are returned, or else are added to theirs later."""


class _Unshard(torch.autograd.Function):
    """From the pieces to the whole weights. The operands pass through, so that backward ends here for all."""

    @staticmethod
    def forward(ctx: Any, gathered: Gathered, *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gathered, wholes = gathered, [whole.detach() for whole in gathered.wholes]
        ctx.mark_non_differentiable(*[a for a, b in zip(wholes, gathered.pieces, strict=True) if not b.requires_grad])
        return *wholes, *[each.detach() for each in tensors[len(wholes) :]]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        count = len(ctx.gathered.keys)
        return None, *ctx.gathered.reduce(grads[:count]), *grads[count:]


def _differentiable(value: Any) -> list[torch.Tensor]:
    return list({id(each): each for each in leaves(value, torch.Tensor) if each.requires_grad}.values())


def _replaced(value: Any, old: Tensors, new: Tensors) -> Any:
    linked = dict(zip(map(id, old), new, strict=True))
    return map_type(torch.Tensor, lambda tensor: linked.get(id(tensor), tensor), value)


class Unsharded:
    """Calls `function(shard, *operands)` with all of the weights of a `state`, and of the operands that are `stored`.

    It is the stage's gathering of that `number`.
    """

    def __init__(self, number: int, state: State, stored: Mapping[int, Stored], function: Callable[..., Any]) -> None:
        self._number, self._state, self._stored, self._function = number, state, stored, function

    def __call__(self, shard: ShardContext, *operands: Any) -> Any:
        assert shard.gather
        gathered: Gathered = shard.gather(self._number)
        try:
            result = self._call(shard, gathered, list(operands))
            storages = set(map(internals.storage_id, gathered.wholes))
            result = map_type(torch.Tensor, functools.partial(_apart_from, storages), result)
        finally:  # A recomputation is cut short by an exception.
            gathered.release()
        wanted = _differentiable(result) if torch.is_grad_enabled() else []
        return _replaced(result, wanted, in_backward(lambda _: gathered.refill(), wanted))

    def _call(self, shard: ShardContext, gathered: Gathered, operands: list[Any]) -> Any:
        given = _differentiable([each for place, each in enumerate(operands) if place not in self._stored])
        made = _Unshard.apply(gathered, *gathered.pieces, *given)
        weights = {**shard.weights, **dict(zip(gathered.keys, made, strict=False))}
        operands = _replaced(operands, given, made[len(gathered.keys) :])
        for place, stored in self._stored.items():
            operands[place] = weights[id(stored.read())]
        inner = shard.with_changes(weights=weights)
        result = inner.call(self._state, self._state.copies(weights), self._function, *operands)
        shard.counted = inner.counted
        return result


def _apart_from(storages: set[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.layout is torch.strided and internals.storage_id(tensor) in storages else tensor


def with_unshard(call: Unsharded, shard: ShardContext, *operands: Any) -> Any:
    """How generated code spells it."""
    return call(shard, *operands)
