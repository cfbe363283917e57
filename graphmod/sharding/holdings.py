"""Which ranks hold each parameter and buffer, or each slice of one."""

from dataclasses import dataclass

import torch

from graphmod.planner.schedule import even_sizes


@dataclass(eq=False)
class Holding:
    """One tensor of a model, which may have several names.

    `ranks` each hold all of it, or with a `dim`, one slice each in that order. `own` is the user's tensor object,
    with this rank's share as its data: nothing, on any other rank. `seen` is what the modules hold: `own` if that is
    all of it, and otherwise a meta tensor of the whole shape.
    """

    names: tuple[str, ...]
    ranks: tuple[int, ...]
    dim: int | None
    own: torch.Tensor
    seen: torch.Tensor

    @property
    def sliced(self) -> bool:
        return self.dim is not None and len(self.ranks) > 1

    def is_whole_at(self, rank: int) -> bool:
        return rank in self.ranks and not self.sliced

    @property
    def sizes(self) -> list[int]:
        """The length of each rank's slice."""
        assert self.dim is not None
        return even_sizes(self.seen.shape[self.dim], len(self.ranks))
