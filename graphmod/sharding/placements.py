"""The placements of a tensor on one axis of a mesh: `Shard`, `Replicate` and `Partial`."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from graphmod.planner.schedule import even_sizes
from graphmod.tables import Leaf

Runs = tuple[tuple[int, int], ...]


def merged(runs: Iterable[tuple[int, int]]) -> Runs:
    """With no empty run, and no two neighbours of one part."""
    grouped = itertools.groupby((run for run in runs if run[1]), lambda run: run[0])
    return tuple((part, sum(length for _, length in group)) for part, group in grouped)


@dataclass(frozen=True)
class Shard(Leaf):
    """Each index along `dim` belongs to one part. `runs` goes through them in order, as `(part, length)`.

    A part's piece has its indices in order. Six query, key and value features on two ranks, as a fused layer has them:

        q q q q q q k k k k k k v v v v v v
        0 0 0 1 1 1 0 0 0 1 1 1 0 0 0 1 1 1      runs = ((0, 3), (1, 3)) * 3
    """

    dim: int
    runs: Runs

    @staticmethod
    def even(dim: int, length: int, parts: int) -> "Shard":
        return Shard(dim, merged(enumerate(even_sizes(length, parts))))

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The length of each piece, up to the last that has any."""
        sizes = [0] * (1 + max((part for part, _ in self.runs), default=-1))
        for part, length in self.runs:
            sizes[part] += length
        return tuple(sizes)

    def ranges(self, part: int) -> list[range]:
        starts = itertools.accumulate((length for _, length in self.runs), initial=0)
        pairs = zip(self.runs, starts, strict=False)
        return [range(start, start + length) for (owner, length), start in pairs if owner == part]

    def shape(self, whole: Sequence[int], part: int) -> tuple[int, ...]:
        return (*whole[: self.dim], self.sizes[part], *whole[self.dim + 1 :])

    def piece(self, whole: torch.Tensor, part: int) -> torch.Tensor:
        blocks, lengths = self._blocks
        if blocks:
            own = whole.unflatten(self.dim, (blocks, -1)).narrow(self.dim + 1, sum(lengths[:part]), lengths[part])
            return own.flatten(self.dim, self.dim + 1)
        return torch.cat([whole.narrow(self.dim, run.start, len(run)) for run in self.ranges(part)], self.dim)

    def split(self, whole: torch.Tensor) -> Sequence[torch.Tensor]:
        """Every piece. It is a view if its part has one run."""
        blocks, lengths = self._blocks
        if blocks:
            pieces = whole.unflatten(self.dim, (blocks, -1)).split(lengths, self.dim + 1)
            return [piece.flatten(self.dim, self.dim + 1) for piece in pieces]
        own: list[list[torch.Tensor]] = [[] for _ in self.sizes]
        for (part, _), run in zip(self.runs, whole.split(lengths, self.dim), strict=True):
            own[part].append(run)
        return [runs[0] if len(runs) == 1 else torch.cat(runs, self.dim) for runs in own]

    def join(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        """The inverse of `split`."""
        blocks, _ = self._blocks
        if blocks:
            unflattened = [piece.unflatten(self.dim, (blocks, -1)) for piece in pieces]
            return torch.cat(unflattened, self.dim + 1).flatten(self.dim, self.dim + 1)
        own = [iter(piece.split(list(map(len, self.ranges(part))), self.dim)) for part, piece in enumerate(pieces)]
        return torch.cat([next(own[part]) for part, _ in self.runs], self.dim)

    @functools.cached_property
    def _blocks(self) -> tuple[int, list[int]]:
        """How often one run of each part repeats, with their lengths. Otherwise 0, with the lengths of all runs."""
        first = self.runs[: len(self.sizes)]
        blocks = len(self.runs) // len(first)
        if self.runs == first * blocks and [part for part, _ in first] == list(range(len(first))):
            return blocks, [length for _, length in first]
        return 0, [length for _, length in self.runs]

    def __repr__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True)
class Replicate(Leaf):
    """Every worker has all of it. Its gradient is the sum of their gradients."""


@dataclass(frozen=True)
class Partial(Leaf):
    """It is the sum of what the workers have."""


Placement = Shard | Replicate | Partial
REPLICATE, PARTIAL = Replicate(), Partial()
