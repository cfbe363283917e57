"""Moving whole weights and their slices between ranks, through the host, one tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed.world import World
from graphmod.planner.schedule import even_sizes
from graphmod.scratch import scratch


@dataclass(frozen=True)
class Share:
    """The part of a tensor that one rank holds: all of it, or `length` entries along `dim`."""

    dim: int | None = None
    start: int = 0
    length: int = 0

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.dim is None else whole.narrow(self.dim, self.start, self.length)


def share_of(shape: Sequence[int], ranks: Sequence[int], dim: int | None, rank: int) -> Share | None:
    if rank not in ranks:
        return None
    if dim is None:
        return Share()
    sizes, place = even_sizes(shape[dim], len(ranks)), ranks.index(rank)
    return Share(dim, sum(sizes[:place]), sizes[place])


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
    own: torch.Tensor, like: torch.Tensor, ranks: Sequence[int], dim: int | None, world: World, *, brief: bool = False
) -> torch.Tensor:
    """A tensor whose shares `ranks` hold, whole on rank 0's host. The others get an empty one.

    If it is `brief`, it is in scratch memory.
    """
    sources = ranks if dim is not None else [min(ranks)]
    shape = (0,) if world.rank else like.shape
    whole = scratch(shape, like.dtype) if brief else torch.empty(shape, dtype=like.dtype, device=CPU)
    if world.rank == 0:
        for source in sources:
            share = share_of(like.shape, ranks, dim, source)
            assert share
            if source == 0:
                share.of(whole).copy_(own.detach())
            else:
                receive(share.of(whole), source, world)
    elif world.rank in sources:
        send(own, 0, world)
    return whole
