"""Moving whole weights and their slices between ranks, through the host, one tensor at a time."""

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed.world import World
from graphmod.scratch import scratch
from graphmod.sharding.holdings import Sharding


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """gloo knows only some dtypes."""
    return tensor.view(-1).view(torch.uint8)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(CPU).resolve_conj().resolve_neg().contiguous()


def send(tensor: torch.Tensor, rank: int, world: World) -> None:
    if tensor.numel():
        dist.send(_bytes(_packed(tensor)), rank, world.control)


def receive(into: torch.Tensor, rank: int | None, world: World) -> None:
    """Fill a tensor with what `rank` sends, or if that is None, with what rank 0 broadcasts."""
    if not into.numel():
        return
    direct = into.device == CPU and into.is_contiguous() and not into.is_conj() and not into.is_neg()
    room = into.detach() if direct else scratch(into.shape, into.dtype)
    if rank is None:
        dist.broadcast(_bytes(room), 0, world.control)
    else:
        dist.recv(_bytes(room), rank, world.control)
    if not direct:
        into.detach().copy_(room)


def broadcast(tensor: torch.Tensor, world: World) -> None:
    """Give every rank's tensor the values of rank 0's."""
    if world.rank:
        receive(tensor, None, world)
    elif tensor.numel():
        dist.broadcast(_bytes(_packed(tensor)), 0, world.control)


def collect(
    own: torch.Tensor, like: torch.Tensor, sharding: Sharding, world: World, *, brief: bool = False
) -> torch.Tensor:
    """A tensor of which this rank has its `own` share, whole on rank 0's host. The others get an empty one.

    If it is `brief`, it is in scratch memory.
    """
    shape = (0,) if world.rank else like.shape
    whole = scratch(shape, like.dtype) if brief else torch.empty(shape, dtype=like.dtype, device=CPU)
    if world.rank in sharding.suppliers and world.rank:
        send(own, 0, world)
    for source in () if world.rank else sharding.suppliers:
        share = sharding.share(like.shape, source)
        assert share
        if source == 0:
            share.put(own.detach(), whole)
        elif share.is_view:
            receive(share.of(whole), source, world)
        else:
            receive(piece := scratch(share.shape(like.shape), like.dtype), source, world)
            share.put(piece, whole)
    return whole
