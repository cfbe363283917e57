"""Where the values of one tensor are among the ranks, and the collectives that bring them together."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from graphmod.distributed import votes
from graphmod.distributed.traffic import Share, share_of
from graphmod.distributed.world import World, start_all_gather

PATIENCE = datetime.timedelta(seconds=30)


@dataclass(frozen=True)
class Placement:
    """`ranks` each hold all of a tensor, or with a `dim`, one slice each in that order. The others hold nothing."""

    world: World
    ranks: tuple[int, ...]
    dim: int | None

    @staticmethod
    def of(world: World, ranks: tuple[int, ...], dim: int | None) -> "Placement":
        return Placement(world, ranks, dim if len(ranks) > 1 else None)

    @property
    def is_replicated(self) -> bool:
        return self.dim is None and len(self.ranks) == self.world.size

    @property
    def is_whole_here(self) -> bool:
        return self.dim is None and self.world.rank in self.ranks

    @property
    def suppliers(self) -> tuple[int, ...]:
        """The ranks whose pieces make up the tensor once."""
        return self.ranks[:1] if self.dim is None else self.ranks

    def share(self, shape: Sequence[int]) -> Share | None:
        return share_of(shape, self.ranks, self.dim, self.world.rank)

    def piece_of(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part, as a view if it has any."""
        share = self.share(whole.shape)
        return share.of(whole) if share else torch.empty(0, dtype=whole.dtype, device=whole.device)

    def all_gather(self, piece: torch.Tensor, whole: torch.Tensor) -> None:
        """Fill `whole` on every rank, by a broadcast from each supplier."""
        for rank in self.suppliers:
            share = share_of(whole.shape, self.ranks, self.dim, rank)
            assert share
            part = share.of(whole)
            room = part if part.is_contiguous() else torch.empty_like(part, memory_format=torch.contiguous_format)
            if rank == self.world.rank:
                room.copy_(piece)
            if room.numel():  # As bytes, since gloo knows only some dtypes.
                dist.broadcast(room.reshape(room.numel()).as_strided([room.numel()], [1]).view(torch.uint8), rank)
            if room is not part:
                part.copy_(room)


def meet(world: World, operator: Any, shapes: Sequence[Sequence[int]]) -> None:
    """A vote before the collectives of an operator, so that code which only some ranks run is an error, not a hang."""
    more = f" and {len(shapes) - 1} more" if len(shapes) > 1 else ""
    occasion = f"computing {operator} of a sharded tensor of shape {list(shapes[0])}{more}"
    votes.Vote(world, occasion).result(patience=PATIENCE)


def all_gather_numbers(world: World, numbers: torch.Tensor) -> torch.Tensor:
    """Every rank's, stacked."""
    gathered, work = start_all_gather(numbers, world.default, world.size)
    work.wait()
    return gathered
