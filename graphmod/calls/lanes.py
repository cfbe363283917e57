"""Calling a step that its group divides."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod.calls.grouped import Lane
from graphmod.calls.guard import loss_of_rows
from graphmod.calls.protection import copy_operands
from graphmod.calls.shard import ShardContext
from graphmod.calls.split import ShardCall, recomputed_shard
from graphmod.errors import GraphError
from graphmod.sharding.division import LocalStep
from graphmod.sharding.placements import REPLICATE
from graphmod.sharding.strategies import local_shape
from graphmod.tables import leaves, refill
from graphmod.tracing import losses
from graphmod.tracing.trace import Slot

Tensor = torch.Tensor


class GroupCall:
    """`special` takes the place of the step's own call. What depends on sizes comes with the shard."""

    def __init__(self, call: ShardCall, special: Callable[..., Any] | None) -> None:
        self.call, self.special = call, special
        script = next(iter(call.decision.scripts.values()), [])
        self.meeting_losses = [line.meets for line in script if line.name in losses.ALL]

    def __call__(self, shard: ShardContext, *operands: Any) -> Any:
        call, group = self.call, shard.lanes
        assert group and shard.programs
        body, code = shard.programs.find(call.step.ref, shard.rows, group.place)
        if call.step.recompute and not body.is_call and not shard.checkpointed and torch.is_grad_enabled():
            return recomputed_shard(call.step, call.state, self, shard, *operands)
        lane, keys = _Worker(self, shard, operands, body.outputs), call.state.keys
        weights = [shard.weights[keys[place]] for place in body.weights.values()]
        found = code.plain(lane, group, *leaves(operands, Tensor), *weights)
        return found[0] if type(lane.result) is Slot else refill(lane.result, found, (Slot, Tensor))


class _Worker(Lane):
    def __init__(self, owner: GroupCall, shard: ShardContext, operands: tuple[Any, ...], result: Any) -> None:
        self._owner, self._shard, self._operands, self.result, self.device = (
            owner,
            shard,
            operands,
            result,
            shard.device,
        )

    def random(self, apart: bool) -> contextlib.AbstractContextManager[Any]:
        return self._shard.random.apart if apart else self._shard.random

    def loss(self, number: int, function: Callable[..., Any], given: dict[str, Any]) -> Tensor:
        if any(self._owner.meeting_losses[number : number + 1]):
            return loss_of_rows(self._shard, self._owner.call.step, function, given)
        return function(**given)

    def call(self, local: LocalStep, *tensors: Tensor) -> Sequence[Tensor]:
        shard, call, count = self._shard, self._owner.call, len(local.body.inputs)
        own = {
            call.state.keys[place]: each
            for place, each in zip(local.body.weights.values(), tensors[count:], strict=True)
        }
        whole = set(local.strategies[0].placements) <= {REPLICATE}
        function = self._owner.special or (call if whole else self._on_pieces)
        operands = refill(self._operands, tensors[:count], Tensor)
        if all(shard.weights[key] is tensor for key, tensor in own.items()):
            self.result = function(shard, *operands)
        else:
            inner = shard.with_changes(weights=ChainMap(own, shard.weights))  # type: ignore[arg-type]
            self.result = inner.call(call.state, call.state.copies(inner.weights), function, *operands)
            shard.counted = inner.counted
        found = leaves(self.result, Tensor)
        if not whole:
            self._check_shapes(local, found)
        return found

    def _on_pieces(self, shard: ShardContext, *operands: Any) -> Any:
        call = self._owner.call
        with shard.random.apart if call.draws else contextlib.nullcontext():
            return shard.replica.function(call.step)(*copy_operands(operands, call.copied))

    def _check_shapes(self, local: LocalStep, found: Sequence[Tensor]) -> None:
        assert self._shard.lanes
        (op,), place = local.body.ops, self._shard.lanes.place
        pairs = zip(op.results, local.strategies[0].placements[len(op.operands) :], strict=True)
        expected = [list(local_shape(slot, placement, place)) for slot, placement in pairs]
        if (shapes := [list(each.shape) for each in found]) != expected:
            raise GraphError(
                f"{self._owner.call.step.title} does not do what its dimension labels say.\n"
                f"  expected, for a piece of its input: {expected}\n  received: {shapes}\n"
                "  Put a ^ after the label of a dimension that must stay whole."
            )
