"""Adding up a loss whose shards did not meet."""

from typing import NamedTuple

import torch

from graphmod.runtime.exact import Counted
from graphmod.runtime.transfers import move


class Plain(NamedTuple):
    """An addend as numbers, which every rank can be told."""

    value: float
    dtype: torch.dtype
    found: float | None
    assumed: int
    differentiable: bool


class Addend(NamedTuple):
    value: torch.Tensor
    counted: Counted | None

    def plain(self) -> Plain:
        found, assumed = (self.counted.found.item(), self.counted.assumed) if self.counted else (None, 1)
        return Plain(self.value.item(), self.value.dtype, found, assumed, self.value.requires_grad)


def add_up(every: dict[int, Plain], own: dict[int, Addend], device: torch.device) -> tuple[torch.Tensor, float]:
    """The loss, differentiable through the `own` addends, and by how much their gradients were too small."""
    first = every[min(every)]
    wide = torch.promote_types(first.dtype, torch.float32)
    parts = [
        move(own[shard].value, device).to(wide)
        if shard in own
        else torch.tensor(every[shard].value, dtype=wide, device=device)
        for shard in sorted(every)
    ]
    total = torch.stack(parts).sum()
    if first.found is None:
        return total.to(first.dtype), 1.0
    found = sum(each.found or 0 for each in every.values())
    return (total * first.assumed / found).to(first.dtype), first.assumed / found if found else 1.0
