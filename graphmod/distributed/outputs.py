"""Giving every rank the whole of a call's results.

Every rank then computes the same gradient for them, and each takes only that of the rows which it made. So nothing is
sent back, and nothing is counted twice.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed import packing
from graphmod.distributed.channel import Channel
from graphmod.distributed.packing import Dense
from graphmod.distributed.world import start_all_gather
from graphmod.passes.layout import Unknown
from graphmod.runtime.communicator import Payload
from graphmod.runtime.tape import GradientBox, collecting
from graphmod.sharding.redistribute import Tie
from graphmod.sharding.shards import Shards, cut_up
from graphmod.sharding.transfers import move
from graphmod.tables import Leaf, leaves, refill
from graphmod.tracing.specs import Count, Partition, TensorSpec


@dataclass
class Remote(Leaf):
    """A whole value that another rank has made."""

    specs: Any


def foreign(tensor: torch.Tensor, differentiable: bool) -> torch.Tensor:
    """A tensor whose gradient is another rank's business."""
    return collecting(tensor, GradientBox()) if differentiable and torch.is_grad_enabled() else tensor.detach()


def _broadcast(tensor: torch.Tensor | None, dense: Dense, source: int, channel: Channel) -> torch.Tensor:
    world = channel.world
    result = dense.empty(world.device) if tensor is None else tensor
    if result.numel() and world.size > 1:
        on_host = dense.on_host and world.device != CPU
        data = move(dense.bytes_of(result), CPU if on_host else world.device)
        dist.broadcast(data, source, world.control if on_host else channel.data_group(world.ranks))
    return result


def broadcast_value(value: Any, specs: Any, home: int, channel: Channel) -> Any:
    """A whole value from its `home`: a broadcast for each tensor, after one of a header if its specs are unknown."""
    world, here = channel.world, channel.world.rank == home
    if isinstance(specs, Unknown):
        payload = packing.pack(value) if here else None
        header = world.broadcast_object(payload and packing.header_of(payload), home)
        tensors = list((payload or packing.room_for(header, world.device)).tensors)
        for place, each in enumerate(header.tensors):
            if isinstance(each, Dense):
                _broadcast(tensors[place], each, home, channel)
            if not here:
                tensors[place] = foreign(tensors[place], header.differentiable[place])
        return value if here else packing.unpack(Payload(header.wrapping, tensors))
    wanted, found = leaves(specs, TensorSpec), []
    for spec, own in zip(wanted, leaves(value, torch.Tensor) if here else [None] * len(wanted), strict=True):
        tensor = _broadcast(own, Dense(spec.shape, spec.dtype, spec.order, spec.device == CPU), home, channel)
        found.append(tensor if here else foreign(tensor, spec.requires_grad))
    return value if here else refill(specs, found, TensorSpec)


class _Shared(torch.autograd.Function):
    """Has the numbers of `whole`. Each piece here gets the gradient of its rows, over their number of copies.

    So the workers of a group make the same graph, also in a backward that is itself differentiated.
    """

    @staticmethod
    def forward(ctx: Any, whole: list[torch.Tensor], spec: TensorSpec, places: list[int], *pieces: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.places = spec, places
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        axis, partition = ctx.spec.axis, ctx.spec.partition
        if grad is None or axis is None:
            return None, None, None, *[None if grad is None else grad / len(partition.sizes)] * len(ctx.places)
        rows = cut_up(grad, axis, partition.lane(0).sizes)
        return None, None, None, *[rows[place // partition.degree] / partition.degree for place in ctx.places]


def _from_groups(shards: Shards, spec: TensorSpec, partition: Partition, channel: Channel) -> torch.Tensor:
    """The first worker of each group sends its rows. If all ranks are one group, each has them all."""
    world, degree = channel.world, partition.degree
    own = {place: piece for place, piece in enumerate(shards.pieces) if piece is not None}
    lane = dataclasses.replace(spec, partition=partition.lane(0))
    with torch.no_grad():
        if degree < world.size:
            whole = all_gather_shards(Shards(shards.pieces[::degree], lane), channel)
        else:
            whole = Shards(list(own.values()), lane).whole(world.device)
    return _Shared.apply([whole], spec, list(own), *own.values()) if own else foreign(whole, spec.requires_grad)


def all_gather_shards(shards: Shards, channel: Channel) -> Any:
    """Rows come through one all-gather if every rank has some, and otherwise through a broadcast from each that has."""
    spec, world = shards.spec, channel.world
    if isinstance(spec, Count):
        return shards.whole()
    assert spec.partition
    if spec.partition.degree > 1:
        return _from_groups(shards, spec, spec.partition, channel)
    workers, own = spec.partition.workers, [piece for piece in shards.pieces if piece is not None]
    if not spec.axis:
        tensor = _broadcast(shards.pieces[0], Dense(spec.shape, spec.dtype, spec.order), workers[0], channel)
        if workers[0] != world.rank:
            tensor = foreign(tensor, spec.requires_grad)
        others = [piece.reshape(-1)[:0] for piece in own if piece is not tensor and piece.requires_grad]
        return Tie.apply(tensor, *others) if others else tensor  # All replicas go through backward, or none.
    described = [Dense(spec.shape_at(rows), spec.dtype, spec.order) for rows in spec.partition.sizes]
    sizes = [math.prod(each.shape) * spec.dtype.itemsize for each in described]
    places: dict[int, list[int]] = {}
    for place, worker in enumerate(workers):
        places.setdefault(worker, []).append(place)
    totals = {worker: sum(sizes[place] for place in held) for worker, held in places.items()}
    data = [described[place].bytes_of(shards.pieces[place]) for place in places.get(world.rank, ())]
    if len(places) == world.size > 1 and max(totals.values()):
        padding = data[0].new_zeros(max(totals.values()) - totals[world.rank])
        gathered, work = start_all_gather(torch.cat([*data, padding]), channel.data_group(world.ranks), world.size)
        work.wait()
        flats = dict(enumerate(gathered))
    else:
        flats = {
            worker: _broadcast(
                torch.cat(data) if worker == world.rank else None, Dense((total,), torch.uint8, None), worker, channel
            )
            for worker, total in totals.items()
        }
    pieces = list(shards.pieces)
    for worker, held in places.items():
        parts = flats[worker][: totals[worker]].split([sizes[place] for place in held])
        for place, part in zip(held, parts, strict=True) if worker != world.rank else ():
            described[place].bytes_of(piece := described[place].empty(world.device)).copy_(part)
            pieces[place] = foreign(piece, spec.requires_grad)
    return Shards(pieces, spec).whole(world.device)
