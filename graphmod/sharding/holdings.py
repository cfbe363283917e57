"""Which ranks hold each parameter and buffer, or each slice of one."""

from dataclasses import dataclass

import torch

from graphmod.planner.schedule import even_sizes


@dataclass(eq=False)
class Holding:
    """One tensor of a model, which may have several names.

    `ranks` each hold all of it, or with a `dim`, one slice each in that order. `tensor` is what the modules hold, with
    the whole shape on every rank.
    """

    names: tuple[str, ...]
    ranks: tuple[int, ...]
    dim: int | None
    tensor: torch.Tensor

    @property
    def sliced(self) -> bool:
        return self.dim is not None and len(self.ranks) > 1

    @property
    def suppliers(self) -> tuple[int, ...]:
        """The ranks whose pieces make up the tensor once."""
        return self.ranks if self.sliced else self.ranks[:1]

    def is_whole_at(self, rank: int) -> bool:
        return rank in self.ranks and not self.sliced

    @property
    def sizes(self) -> list[int]:
        """The length of each rank's slice."""
        assert self.dim is not None
        return even_sizes(self.tensor.shape[self.dim], len(self.ranks))
