"""Which ranks hold each parameter and buffer, and which part of it each has."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from graphmod.planner.schedule import even_sizes
from graphmod.sharding.placements import Shard

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Share:
    """The part of a tensor that one rank holds: for some dimensions, the ranges of its indices. By default, all."""

    cuts: tuple[tuple[int, tuple[range, ...]], ...] = ()

    def ranges(self, dim: int, length: int) -> tuple[range, ...]:
        return dict(self.cuts).get(dim, (range(length),))

    def shape(self, whole: Sequence[int]) -> torch.Size:
        return torch.Size(sum(map(len, self.ranges(dim, length))) for dim, length in enumerate(whole))

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """It is a view if `is_view`."""
        for dim, ranges in self.cuts:
            runs = [whole.narrow(dim, each.start, len(each)) for each in ranges or [range(0)]]
            whole = runs[0] if len(runs) == 1 else torch.cat(runs, dim)
        return whole

    @property
    def is_view(self) -> bool:
        return all(len(ranges) < 2 for _, ranges in self.cuts)

    def blocks(self, piece: torch.Tensor) -> Iterator[tuple[torch.Size, torch.Tensor]]:
        """The views of a piece that are each in one place in the whole tensor, with their offsets there."""
        found = [([0] * piece.dim(), piece)] if piece.numel() else []
        for dim, ranges in self.cuts:
            found = [
                ([*offsets[:dim], each.start, *offsets[dim + 1 :]], run)
                for offsets, block in found
                for each, run in zip(ranges, block.split(list(map(len, ranges)), dim), strict=True)
            ]
        return ((torch.Size(offsets), block) for offsets, block in found)

    def put(self, piece: torch.Tensor, whole: torch.Tensor) -> None:
        for offsets, block in self.blocks(piece):
            whole[tuple(slice(start, start + size) for start, size in zip(offsets, block.shape, strict=True))] = block

    def cut(self, dim: int, length: int, start: int, stop: int) -> "Share":
        """What is from `start` to `stop` in its piece, along a dimension that has `length` in the whole tensor."""
        ranges = self.ranges(dim, length)
        starts = itertools.accumulate(map(len, ranges), initial=0)
        kept = [each[max(0, start - at) : max(0, stop - at)] for each, at in zip(ranges, starts, strict=False)]
        return Share(tuple((dict(self.cuts) | {dim: tuple(filter(None, kept))}).items()))


@dataclass(frozen=True)
class Sharding:
    """How a tensor is laid out over `ranks`, which are a mesh of [copies, shards, degree]. Other ranks hold nothing.

    `group_slice` gives each place in a group of `degree` its piece, which is cut evenly along `dim` into `shards`.
    Eight ranks with two of each:

        rank    0 1 2 3 4 5 6 7
        place   0 1 0 1 0 1 0 1      0 and 2 are *peers*: they gather the piece of their place.
        shard   0 0 1 1 0 0 1 1      0 and 4 are *replicas*: they hold the same, and sum their gradients.
        copy    0 0 0 0 1 1 1 1
    """

    ranks: Ranks
    dim: int | None = None
    shards: int = 1
    group_slice: Shard | None = None
    degree: int = 1

    @staticmethod
    def of(
        ranks: Ranks,
        dim: int | None = None,
        shards: int | None = None,
        group_slice: Shard | None = None,
        degree: int = 1,
    ) -> "Sharding":
        """By default there is one copy. Equal layouts come out equal."""
        degree = degree if group_slice else 1
        shards = 1 if dim is None else shards or len(ranks) // degree
        return Sharding(ranks, dim if shards > 1 else None, shards, group_slice if degree > 1 else None, degree)

    @property
    def parts(self) -> int:
        return self.shards * self.degree

    @property
    def sliced(self) -> bool:
        return self.parts > 1

    @property
    def suppliers(self) -> Ranks:
        """The ranks whose pieces make up the tensor once."""
        return self.ranks[: self.parts]

    @functools.cached_property
    def copies(self) -> tuple[Ranks, ...]:
        return tuple(self.ranks[start : start + self.parts] for start in range(0, len(self.ranks), self.parts))

    @functools.cached_property
    def replica_sets(self) -> tuple[Ranks, ...]:
        """For each part, the ranks that hold it, in rising order."""
        return tuple(tuple(sorted(self.ranks[part :: self.parts])) for part in range(self.parts))

    def is_whole_at(self, rank: int) -> bool:
        return rank in self.ranks and not self.sliced

    def replicas(self, rank: int) -> Ranks:
        return self.replica_sets[self.ranks.index(rank) % self.parts]

    def peers(self, rank: int) -> Ranks:
        """The ranks that share one copy of this rank's place with it, in the order of their shards."""
        copy, part = divmod(self.ranks.index(rank), self.parts)
        return self.copies[copy][part % self.degree :: self.degree]

    def suits(self, workers: Ranks) -> bool:
        """Whether a stage on these workers has all their peers, and each worker at its own place in a group."""
        if not set(workers).issubset(self.ranks) or len(workers) % self.parts:
            return False
        return not self.sliced or set(Sharding(workers, shards=self.parts).copies).issubset(self.copies)

    def lane(self, rank: int) -> Share:
        """What a rank and its peers hold together."""
        if self.group_slice is None:
            return Share()
        return Share(((self.group_slice.dim, tuple(self.group_slice.ranges(self.ranks.index(rank) % self.degree))),))

    def sizes(self, shape: Sequence[int], rank: int) -> list[int]:
        """The length along `dim` of each peer's piece."""
        assert self.dim is not None
        return even_sizes(self.lane(rank).shape(shape)[self.dim], self.shards)

    def share(self, shape: Sequence[int], rank: int) -> Share | None:
        if rank not in self.ranks:
            return None
        if self.dim is None:
            return self.lane(rank)
        sizes, shard = self.sizes(shape, rank), self.ranks.index(rank) % self.parts // self.degree
        return self.lane(rank).cut(self.dim, shape[self.dim], sum(sizes[:shard]), sum(sizes[: shard + 1]))

    def piece_of(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        share = self.share(whole.shape, rank)
        return share.of(whole) if share else torch.empty(0, dtype=whole.dtype, device=whole.device)

    def join(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        """The whole tensor from the pieces of its `suppliers`. It is differentiable."""
        if self.dim is not None:
            pieces = [torch.cat(list(pieces[place :: self.degree]), self.dim) for place in range(self.degree)]
        return self.group_slice.join(pieces[: len(self.group_slice.sizes)]) if self.group_slice else pieces[0]

    def __str__(self) -> str:
        cuts = [f"along dim {self.group_slice.dim} in groups of {self.degree}"] if self.group_slice else []
        if self.dim is not None:
            cuts.append(f"along dim {self.dim} in {self.shards} shards")
        return f"{'sliced ' + ' and '.join(cuts) if cuts else 'whole'} on ranks {list(self.ranks)}"


@dataclass(eq=False)
class Holding:
    """One tensor of a model, which may have several names. `tensor` has the whole shape on every rank."""

    names: tuple[str, ...]
    sharding: Sharding
    tensor: torch.Tensor

    @property
    def group_slice(self) -> Shard | None:
        return self.sharding.group_slice
