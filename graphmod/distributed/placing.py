"""Giving each rank its share of a module's weights, with the values that rank 0 or the files have."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.distributed import initial, traffic
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of, wrap
from graphmod.distributed.slots import Slots, find_slots
from graphmod.distributed.votes import barrier, together
from graphmod.distributed.world import World
from graphmod.errors import PlanError, describe
from graphmod.pretrained.stored import Stored
from graphmod.sharding.holdings import Holding, Sharding, Share
from graphmod.tracing.specs import has_values, is_dense


class _Source(NamedTuple):
    """Where rank 0 finds a tensor's values: nowhere yet, with the ranks of a `former` plan, or else in the tensor."""

    empty: bool
    former: Sharding | None


def _source(slots: Slots, stored: Stored) -> _Source:
    tensor = slots.tensor
    if tensor in stored:
        return _Source(True, None)
    return _Source(tensor.is_meta, tensor.sharding if isinstance(tensor, ShardedTensor) else None)


def _account(slots: Slots) -> str:
    tensor = slots.tensor
    shape = "not yet initialised" if nn.parameter.is_lazy(tensor) else describe(tensor)
    frozen = ", frozen" if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ""
    return f"{' = '.join(map(repr, slots.names))} ({shape}{frozen})"


def _check_alike(tensors: Sequence[Slots], world: World) -> None:
    own = [_account(slots) for slots in tensors]
    pairs = itertools.zip_longest(world.broadcast_object(own), own, fillvalue="nothing")
    for rank, odd in enumerate(world.all_gather_object(next((pair for pair in pairs if pair[0] != pair[1]), None))):
        if odd:
            raise PlanError(
                f"the ranks have different graphs: where rank 0 has {odd[0]}, rank {rank} has {odd[1]}.\n"
                "  Declare the same graph on every rank."
            )
    if lazy := [slots for slots in tensors if nn.parameter.is_lazy(slots.tensor)]:
        raise PlanError(f"{lazy[0].names[0]!r} has no shape yet.\n  Call the graph once before parallelize.")


def _overlapping(tensors: Sequence[Slots]) -> list[int]:
    """The places of those that are tied through their memory, which only whole copies can keep up."""
    spans = []
    for place, tensor in enumerate(each.tensor for each in tensors):
        if is_dense(tensor) and has_values(tensor) and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size(), place))
    found, reach = [], (0, 0)
    for start, end, place in sorted(spans):
        found += [reach[1], place] if start < reach[0] else []
        reach = max(reach, (end, place))
    return found


def _sharding(slots: Slots, wanted: Mapping[str, Sharding], world: World) -> Sharding:
    if not is_dense(slots.tensor):  # No sharded tensor can stand for it.
        return Sharding(world.ranks)
    asked = {wanted[name] for name in slots.names if name in wanted}
    if not any(each.sliced for each in asked):
        return Sharding(tuple(sorted({rank for each in asked for rank in each.ranks})) or world.ranks)
    if len(asked) > 1:
        raise PlanError(f"{' and '.join(map(repr, slots.names))} are one tensor, which cannot be sliced in two ways.")
    return asked.pop()


def _supply(whole: torch.Tensor, sharding: Sharding, world: World) -> torch.Tensor | None:
    """This rank's share of rank 0's `whole`. Another rank's `whole` gives the layout, and the room if it has any."""
    share, data = sharding.share(whole.shape, world.rank), None
    if whole.layout is not torch.strided or whole.is_quantized:
        whole = world.broadcast_object(None if world.rank else whole.to(CPU))
        return share.of(whole).to(world.device) if share else None
    if share and not sharding.sliced and whole.device == world.device and 0 not in whole.stride():
        data = whole
    elif share:
        data = torch.empty_like(share.of(whole), device=world.device)
        if world.rank == 0:
            data.copy_(share.of(whole))
    if sharding == Sharding(world.ranks):
        assert data is not None
        traffic.broadcast(data, world)
    elif world.rank and data is not None:
        traffic.receive(data, 0, world)
    elif world.rank == 0:
        for rank in sorted(set(sharding.ranks) - {0}):
            traffic.send(sharding.piece_of(whole, rank), rank, world)
    return data


def _hold(slots: Slots, sharding: Sharding, data: torch.Tensor | None, world: World) -> Holding:
    tensor = slots.tensor
    if data is None:
        data = torch.empty(0, dtype=tensor.dtype, device=world.device)
    if sharding != Sharding(world.ranks):
        data = wrap(data.data, torch.empty_like(tensor, device="meta"), sharding, world)
        data.title = repr(slots.names[0])
    slots.fill(data)
    return Holding(tuple(slots.names), sharding, tensor)


def _make(
    module: nn.Module, tensors: Sequence[Slots], shares: Mapping[Slots, Share | None], stored: Stored, world: World
) -> dict[Slots, torch.Tensor]:
    seed = world.broadcast_object(initial.seed_for(list(shares), stored))
    with together(world):
        made = initial.initial_values(module, tensors, shares, stored, seed, dict.fromkeys(shares, world.device))
    barrier(world, "in placing the weights")
    return made


def place_weights(
    module: nn.Module, wanted: Mapping[str, Sharding], world: World, stored: Stored | None = None
) -> list[Holding]:
    """Leave this rank with its share of each parameter and buffer. All ranks call it together.

    `wanted` is by name. A tensor that it leaves out is held by all. If this raises, the module is as it was.
    """
    tensors, stored = find_slots(module), stored or Stored(module)
    _check_alike(tensors, world)
    shared = set(world.broadcast_object(_overlapping(tensors)))
    shardings = {
        slots: Sharding(world.ranks) if at in shared else _sharding(slots, wanted, world)
        for at, slots in enumerate(tensors)
    }
    sources = dict(zip(tensors, world.broadcast_object([_source(slots, stored) for slots in tensors]), strict=True))
    shares: dict[Slots, Share | None] = {
        slots: shardings[slots].share(slots.tensor.shape, world.rank) for slots in tensors if sources[slots].empty
    }
    holdings = []
    with torch.inference_mode(False), torch.no_grad(), internals.no_function_modes():
        made = _make(module, tensors, shares, stored, world) if shares else {}
        for slots, (empty, former) in sources.items():
            whole = slots.tensor.detach()
            if former:
                mine, whole = piece_of(whole), torch.empty_like(whole, device="meta")
                collected = traffic.collect(mine, whole, former, world)
                whole = whole if world.rank else torch.empty_like(whole, device=CPU).copy_(collected)
            elif not has_values(whole):
                whole = torch.empty_like(whole, device="meta")
            data = made.pop(slots, None) if empty else _supply(whole, shardings[slots], world)
            holdings.append(_hold(slots, shardings[slots], data, world))
    for each in module.modules():
        if isinstance(each, nn.RNNBase) and all(map(has_values, each.parameters())):
            each.flatten_parameters()
    return holdings
