"""What analysis knows of a value: everything but its numbers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphmod.errors import dtype_name
from graphmod.planner.rows import shared_sizes, shares_of
from graphmod.planner.schedule import even_sizes
from graphmod.tables import LITERALS, Leaf, outline
from graphmod.tracing.calls import literal_key


@dataclass(frozen=True, slots=True)
class Axis(Leaf):
    """Where the rows of the batch lie: dimension `dim`, seen as `[outer, rows, inner]` flattened.

    `[batch, time, width]` viewed as `[batch * time, width]` has `inner=time`, and its time-major twin `outer=time`.
    """

    dim: int
    outer: int = 1
    inner: int = 1

    def size(self, rows: int) -> int:
        return self.outer * rows * self.inner


@dataclass(frozen=True, slots=True)
class Partition(Leaf):
    """The shards of a batch, in the order of its rows: the device, number of rows and worker of each.

    With micro-batches, the first has the first shard of every worker, the second the next, and so on. Each
    `degree` neighbouring shards are a group, whose workers have the same rows. A place in the groups is a *lane*.
    """

    devices: tuple[torch.device, ...]
    sizes: tuple[int, ...]
    workers: tuple[int, ...]
    microbatches: int = 1
    degree: int = 1

    @staticmethod
    def of(rows: int, devices: tuple[torch.device, ...]) -> "Partition":
        """As even as can be. Workers that would get no row are left out, but one always remains."""
        return Partition.over(rows, range(len(devices)), devices)

    @staticmethod
    def over(
        rows: int,
        workers: Sequence[int],
        devices: Sequence[torch.device] | Mapping[int, torch.device],
        microbatches: int = 1,
        degree: int = 1,
        shares: Sequence[float] = (),
    ) -> "Partition":
        """The same for some of the workers of `devices`. There are fewer micro-batches if rows are too few.

        With a plan's `shares`, each group gets rows in proportion to the share of its first worker, and at least one.
        """
        groups = min(max(1, rows), len(workers) // degree)
        used, count = tuple(workers[: groups * degree]), max(1, min(microbatches, rows // groups))
        own = shares_of(shares, used[::degree])
        sizes = tuple(
            size for part in even_sizes(rows, count) for size in shared_sizes(part, own) for _ in range(degree)
        )
        return Partition(tuple(devices[worker] for worker in used) * count, sizes, used * count, count, degree)

    def lane(self, place: int) -> "Partition":
        """The shards at one place in the groups, which have each row once."""
        if self.degree == 1:
            return self
        own = slice(place, None, self.degree)
        return Partition(self.devices[own], self.sizes[own], self.workers[own], self.microbatches)

    def group_of(self, worker: int) -> tuple[int, ...]:
        first = self.workers.index(worker) // self.degree * self.degree
        return self.workers[first : first + self.degree]

    @property
    def rows(self) -> int:
        return sum(self.sizes) // self.degree

    @property
    def width(self) -> int:
        """The number of shards in a micro-batch."""
        return len(self.sizes) // self.microbatches


@dataclass(frozen=True, slots=True)
class TensorSpec(Leaf):
    """A tensor. `shape` is that of the whole batch.

    With a `partition`, each worker has a piece along `axis`, or a copy if `axis` is None.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...] | None = None  # Dimensions from slowest to fastest in memory, unless contiguous.
    requires_grad: bool = False
    partition: Partition | None = None
    axis: Axis | None = None

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def shape_at(self, rows: int) -> tuple[int, ...]:
        if self.axis is None:
            return self.shape
        return (*self.shape[: self.axis.dim], self.axis.size(rows), *self.shape[self.axis.dim + 1 :])


@dataclass(frozen=True, slots=True)
class Count(Leaf):
    """A Python value that follows the number of rows, such as `x.size(0)`."""

    partition: Partition
    values: tuple[tuple[int, Any], ...]  # For the whole batch, then for each size of shard.

    def at(self, rows: int) -> Any:
        return dict(self.values)[rows]


class Ordinary:
    """The base of a tensor subclass that computes as a plain tensor does."""

    __slots__ = ()


class Distributed(Ordinary):
    """The base of a tensor that computes as a plain one does, though no rank can read it alone."""

    FIELDS: tuple[str, ...] = ()  # The attributes that are its own machinery.


def has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, Distributed)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a meta tensor of the same shape can stand in for it."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) or isinstance(tensor, Ordinary)
    return ordinary and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    if tensor.is_contiguous() or 0 in (strides := tensor.stride()):
        return None
    order = tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))
    return None if order == tuple(range(tensor.dim())) else order


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.dtype, tensor.device, memory_order(tensor), tensor.requires_grad)


def _key(leaf: Any) -> Any:
    if isinstance(leaf, Leaf | torch.dtype):
        return leaf
    return (type(leaf), literal_key(leaf)) if isinstance(leaf, LITERALS) else type(leaf)


def signature(specs: Any) -> Hashable:
    """A key for a table of specs. Of an object that is no literal only the type counts."""
    return outline(specs, _key)
