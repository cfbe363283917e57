"""Values that are spread over workers, and the scatter and gather that make and unmake them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from graphmod.analysis.forms import Axis, Count, Cut, Form, form_of, is_dense, memory_order
from graphmod.runtime.transfers import broadcast, move
from graphmod.tables import Leaf, leaves, map_leaves, refill


class Shards(Leaf):
    """One tensor, as a piece on each worker or a copy on each; or a size, as each worker sees it."""

    __slots__ = ("_whole", "form", "pieces")

    def __init__(self, pieces: Sequence[Any], form: Form | Count) -> None:
        self.pieces = pieces
        here = next((piece for piece in pieces if piece is not None), None)  # Another rank's piece is None.
        if isinstance(form, Form) and here is not None and form.dtype != here.dtype:  # Analysis does not see autocast.
            form = dataclasses.replace(form, dtype=here.dtype)
        self.form = form
        self._whole: dict[torch.device, torch.Tensor] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.form, "shape")  # noqa: B009 - A size has none.

    def whole(self, device: torch.device | None = None) -> Any:
        """Put together on `device`, or where the batch came from. Asking twice copies once."""
        if isinstance(self.form, Count):
            return self.form.at(self.form.cut.rows)
        device = device or self.form.device
        if device not in self._whole:
            if self.form.axis:
                self._whole[device] = join(self.pieces, self.form, device)
            else:
                near = next((piece for piece in self.pieces if piece.device == device), self.pieces[0])
                self._whole[device] = move(near, device)
        return self._whole[device]

    def __repr__(self) -> str:
        return f"{self.form!r} in {len(self.pieces)} shards"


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


def join(pieces: Sequence[torch.Tensor], form: Form, device: torch.device) -> torch.Tensor:
    """The inverse of `cut_up`."""
    assert form.axis
    dim, outer, pieces = form.axis.dim, form.axis.outer, [move(piece, device) for piece in pieces]
    if outer == 1:
        return _in_order(torch.cat(pieces, dim), form.order)
    whole = torch.cat([piece.unflatten(dim, (outer, -1)) for piece in pieces], dim + 1)
    return _in_order(whole.flatten(dim, dim + 1), form.order)


def forms_of(value: Any) -> Any:
    """What analysis may know of a value. What it cannot describe is left as it is."""

    def form(leaf: Any) -> Any:
        if isinstance(leaf, Shards):
            return leaf.form
        return form_of(leaf) if isinstance(leaf, torch.Tensor) and is_dense(leaf) else leaf

    return map_leaves(form, value, keep=PackedSequence)


def _pieces(leaf: Any, cut: Cut, axis: Axis | None) -> Sequence[Any]:
    if isinstance(leaf, Shards):
        form = leaf.form
        if isinstance(form, Count) or (form.cut == cut and form.axis == axis):
            return leaf.pieces
        if form.cut == cut and form.axis is None and axis:
            return [cut_up(copy, axis, cut.sizes)[worker] for worker, copy in enumerate(leaf.pieces)]
        leaf = leaf.whole(cut.devices[0])
    if axis is None:
        return broadcast(leaf, cut.devices)
    return [move(piece, device) for piece, device in zip(cut_up(leaf, axis, cut.sizes), cut.devices, strict=True)]


def scatter(value: Any, cut: Cut, axes: Sequence[Axis | None]) -> list[Any]:
    """The value as each worker is to see it. Each tensor is cut along its axis, or sent whole if that is None."""
    supply, kinds = iter(axes), (torch.Tensor, Shards)
    columns = [
        _pieces(leaf, cut, None if isinstance(getattr(leaf, "form", None), Count) else next(supply))
        for leaf in leaves(value, kinds)
    ]
    return [refill(value, [column[worker] for column in columns], kinds) for worker in range(len(cut.sizes))]


def collect(results: Sequence[Any], forms: Any) -> Any:
    """Turn the workers' tables into one table of `Shards`."""
    columns = zip(leaves(forms), zip(*map(leaves, results), strict=True), strict=True)
    return refill(
        results[0], [Shards(row, form) if isinstance(form, Form | Count) else row[0] for form, row in columns]
    )
