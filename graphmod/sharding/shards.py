"""Values that are spread over workers, and cutting and joining their rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from graphmod.sharding.transfers import move
from graphmod.tables import Leaf, map_leaves
from graphmod.tracing.specs import Axis, Count, TensorSpec, is_dense, memory_order, spec_of


class Shards(Leaf):
    """One tensor, as a piece on each worker or a copy on each; or a size, as each worker sees it."""

    __slots__ = ("_whole", "pieces", "spec")

    def __init__(self, pieces: Sequence[Any], spec: TensorSpec | Count) -> None:
        self.pieces = pieces
        here = next((piece for piece in pieces if piece is not None), None)  # Another rank's piece is None.
        if (
            isinstance(spec, TensorSpec) and here is not None and spec.dtype != here.dtype
        ):  # Analysis does not see autocast.
            spec = dataclasses.replace(spec, dtype=here.dtype)
        self.spec = spec
        self._whole: dict[torch.device, torch.Tensor] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.spec, "shape")  # noqa: B009 - A size has none.

    @property
    def degree(self) -> int:
        """How many neighbouring pieces are copies of the same rows."""
        return self.spec.partition.degree if self.spec.partition else 1

    def whole(self, device: torch.device | None = None) -> Any:
        """Put together on `device`, or where the batch came from. Asking twice copies once."""
        if isinstance(self.spec, Count):
            return self.spec.at(self.spec.partition.rows)
        device = device or self.spec.device
        if device not in self._whole:
            if self.spec.axis:
                self._whole[device] = join(self.pieces[:: self.degree], self.spec, device)
            else:
                near = next((piece for piece in self.pieces if piece.device == device), self.pieces[0])
                self._whole[device] = move(near, device)
        return self._whole[device]

    def __repr__(self) -> str:
        return f"{self.spec!r} in {len(self.pieces)} shards"


def _in_order(tensor: torch.Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    """Dense, and laid out as on one device, so that a `view` that works there works here."""
    if order is None:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def cut_up(tensor: torch.Tensor, axis: Axis, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
    """Each worker's rows, still where the tensor is."""
    order, dim, spans = memory_order(tensor), axis.dim, [size * axis.inner for size in sizes]
    if axis.outer == 1:
        return [_in_order(piece, order) for piece in tensor.split(spans, dim)]
    pieces = tensor.unflatten(dim, (axis.outer, -1)).split(spans, dim + 1)
    return [_in_order(piece.flatten(dim, dim + 1), order) for piece in pieces]


def join(pieces: Sequence[torch.Tensor], spec: TensorSpec, device: torch.device) -> torch.Tensor:
    """The inverse of `cut_up`."""
    assert spec.axis
    dim, outer, pieces = spec.axis.dim, spec.axis.outer, [move(piece, device) for piece in pieces]
    if outer == 1:
        return _in_order(torch.cat(pieces, dim), spec.order)
    whole = torch.cat([piece.unflatten(dim, (outer, -1)) for piece in pieces], dim + 1)
    return _in_order(whole.flatten(dim, dim + 1), spec.order)


def specs_of(value: Any) -> Any:
    """What analysis may know of a value. What it cannot describe is left as it is."""

    def spec(leaf: Any) -> Any:
        if isinstance(leaf, Shards):
            return leaf.spec
        return spec_of(leaf) if isinstance(leaf, torch.Tensor) and is_dense(leaf) else leaf

    return map_leaves(spec, value, keep=PackedSequence)


def tap(value: Any) -> Any:
    """The same value as another tensor, so that its gradient is that of this node alone."""

    def alias(leaf: Any) -> Any:
        if isinstance(leaf, Shards):
            return Shards([alias(piece) for piece in leaf.pieces], leaf.spec)
        if not isinstance(leaf, torch.Tensor) or not leaf.requires_grad:
            return leaf
        return leaf.view_as(leaf) if leaf.layout is torch.strided and not leaf.is_nested else leaf.clone()

    return map_leaves(alias, value)
