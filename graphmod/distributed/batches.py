"""A batch of which each rank has read some rows."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod.devices import CPU
from graphmod.distributed.votes import all_gather_values
from graphmod.distributed.world import World
from graphmod.errors import describe
from graphmod.sharding.shards import Shards
from graphmod.tables import Leaf, children, leaves, map_leaves, map_type, outline, rebuild, refill
from graphmod.tracing.specs import Axis, Partition, TensorSpec

READING = "reading a batch from model.loader"
_SMALL = 1 << 14  # A tensor of at most this many bytes in all, such as the labels, is sent to every rank at once.


class Batch(Shards):
    """One tensor of a batch from `model.loader`, with this rank's rows. The model takes it as it is.

    Anywhere else it acts as the whole tensor. Unless that is small, all ranks must then use it together.
    """

    __slots__ = ("_assigned", "_rows", "_world")
    spec: TensorSpec

    def __init__(self, pieces: Sequence[Any], spec: TensorSpec, world: World, rows: torch.Tensor | None) -> None:
        """`rows` are all of them, if this rank has them already."""
        super().__init__(pieces, spec)
        self._world, self._rows, self._assigned = world, rows, False

    def whole(self, device: torch.device | None = None) -> torch.Tensor:
        """All rows, on this rank. The pieces become views of it, so that the model sees any edit."""
        home, partition = self.spec.device, self.spec.partition
        assert partition
        if home not in self._whole:
            if self._rows is None:
                own = torch.cat([piece.to(CPU) for piece in self.pieces if piece is not None] or [torch.empty(0)])
                parts = all_gather_values(self._world, "gathering a batch from model.loader", own)
                self._rows = torch.cat(in_order(parts, partition))
            self._rows = self._whole[home] = self._rows.to(home)
            views = self._rows.detach().split(list(partition.sizes))
            self.pieces = [None if piece is None else view for piece, view in zip(self.pieces, views, strict=True)]
        return self._whole[home].to(device or home)

    def as_input(self) -> Any:
        """Itself, unless it has come to need a gradient, or has another shape or other memory."""
        rows = self._rows
        return (
            rows
            if rows is not None and (self._assigned or rows.requires_grad or rows.shape != self.spec.shape)
            else self
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.spec.shape) if self._rows is None else self._rows.shape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a batch that is spread over ranks has no {name}. Use batch.whole().{name}.")
        if name in ("dtype", "device"):
            return getattr(self.spec, name)
        if name == "requires_grad":
            return self._rows is not None and self._rows.requires_grad
        if name in ("ndim", "dim", "numel", "is_floating_point", "is_complex"):
            return getattr(torch.empty(self.shape, dtype=self.spec.dtype, device="meta"), name)
        if callable(getattr(torch.Tensor, name, None)):
            return lambda *args, **kwargs: _on_whole(getattr(torch.Tensor, name), self, *args, **kwargs)
        if name in ("T", "mT", "H", "mH", "real", "imag", "data", "grad"):
            return getattr(self.whole(), name)
        raise AttributeError(f"a batch that is spread over ranks has no {name}. Use batch.whole() for a tensor.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.whole().data = map_type(Batch, Batch.whole, value)
            self._assigned = True
        elif name in ("requires_grad", "grad"):
            setattr(self.whole(), name, value)
        else:
            super().__setattr__(name, value)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Convert the dtype. The plan decides on the device."""
        dtype = torch.empty(0, dtype=self.spec.dtype, device=CPU).to(*args, **kwargs).dtype
        if dtype == self.spec.dtype:
            return self
        if (given := self.as_input()) is not self:
            return given.to(dtype)
        pieces = [None if piece is None else piece.to(dtype) for piece in self.pieces]
        spec = TensorSpec(self.spec.shape, dtype, self.spec.device, partition=self.spec.partition, axis=self.spec.axis)
        return Batch(pieces, spec, self._world, None if self._rows is None else self._rows.to(dtype))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_whole(function, *args, **(kwargs or {}))


def _on_whole(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_type(Batch, Batch.whole, (args, kwargs))
    return function(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: _on_whole(getattr(torch.Tensor, name), *args)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "setitem", "iter", "array")
_IN_PLACE = [f"i{name}" for name in _ARITHMETIC if name != "matmul"]
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_IN_PLACE, *_OTHERS):
    setattr(Batch, f"__{_name}__", _operator(f"__{_name}__"))


class _Column(Leaf):
    """One rank's account of one entry of the samples: what each row is, and the rows themselves if they are small."""

    def __init__(self, value: Any, rows: int) -> None:
        self.tensor = isinstance(value, torch.Tensor)
        self.row = (tuple(value.shape[1:]), value.dtype) if self.tensor else None
        self.text = describe(value[0]) if self.tensor else "text"
        self.rows = value if not self.tensor or value[0].nbytes * rows <= _SMALL else None


class _Texts(Leaf):
    """PyTorch collates strings as a sequence, which would pass for a table."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items


def _mark_texts(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and all(isinstance(item, str | bytes) for item in value):
        return _Texts(value)
    return value if (items := children(value)) is None else rebuild(value, [_mark_texts(item) for item in items])


def in_order(parts: Sequence[Any], partition: Partition) -> list[Any]:
    """The shards of a partition, from the rows that each rank has."""
    taken, shards = [0] * len(parts), []
    for rank, size in zip(partition.workers, partition.sizes, strict=True):
        shards.append(parts[rank][taken[rank] : taken[rank] + size])
        taken[rank] += size
    return shards


def assemble(own: Any, partition: Partition, world: World) -> Any:
    """Turn the rows that this rank has collated, or None, into a table of `Batch`es. All ranks call it together."""
    own = _mark_texts(own)
    values: list[Any] = [each.items if isinstance(each, _Texts) else each for each in leaves(own)]
    account = None if own is None else refill(own, [_Column(value, partition.rows) for value in values])
    accounts = all_gather_values(world, READING, account)
    first = accounts[partition.workers[0]]
    for rank in dict.fromkeys(partition.workers):
        if outline(accounts[rank], operator.attrgetter("row")) != outline(first, operator.attrgetter("row")):
            one, other = (describe(map_leaves(lambda each: each.text, table)) for table in (first, accounts[rank]))
            raise ValueError(
                f"the samples of one batch differ: rank {partition.workers[0]} read {one}, and rank {rank} read"
                f" {other}.\n"
                "  Give the loader a collate_fn that makes one batch of them."
            )
    columns, entries = [leaves(each, _Column) for each in accounts], []
    for index, column in enumerate(leaves(first)):
        shards = None
        if column.rows is not None:
            shards = in_order([each[index].rows if each else None for each in columns], partition)
        if not column.tensor:
            entries.append(type(column.rows)(item for shard in shards or () for item in shard))
            continue
        sizes = [size for rank, size in zip(partition.workers, partition.sizes, strict=True) if rank == world.rank]
        mine = iter(values[index].to(world.device).split(sizes) if sizes else ())
        spec = TensorSpec(
            (partition.rows, *column.row[0]), column.row[1], world.device, partition=partition, axis=Axis(0)
        )
        pieces = [next(mine) if rank == world.rank else None for rank in partition.workers]
        entries.append(Batch(pieces, spec, world, torch.cat(shards) if shards else None))
    return refill(first, entries)
