"""Sharded weights that share an all-gather, and whose gradients share a reduce-scatter.

Both work on a matrix with a row for each peer. Three peers, and weights of 6 and 4 indices:

    a0 a1 b0 b1
    a2 a3 b2 .      A piece that is one index short is padded.
    a4 a5 b3 .

A single weight that divides evenly is that matrix already, and so is never copied.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from graphmod import internals
from graphmod.distributed import world
from graphmod.planner.buckets import SMALL
from graphmod.sharding.holdings import Ranks, Sharding

Tensors = Sequence[torch.Tensor]


class _Entry:
    """One weight, or its slice for a lane. In memory its sharded dimension comes first."""

    def __init__(self, sharding: Sharding, shape: Sequence[int], rank: int) -> None:
        self.dim, self.shape = sharding.dim or 0, sharding.lane(rank).shape(shape)
        sizes, rest = sharding.sizes(shape, rank), (*self.shape[: self.dim], *self.shape[self.dim + 1 :])
        self.whole, self.piece = (sum(sizes), *rest), (sizes[sharding.peers(rank).index(rank)], *rest)
        self.width, self.narrow = sizes[0] * math.prod(rest), sizes[-1] * math.prod(rest)
        self.peers, self.wide = len(sizes), sizes.count(sizes[0])  # So many have the full width.
        self.is_even = self.wide == self.peers

    def to_front(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(self.dim, 0) if self.dim else tensor

    def from_front(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(0, self.dim) if self.dim else tensor

    def rows(self, whole: torch.Tensor) -> list[torch.Tensor]:
        """The pieces of full width as a matrix, and any others as a second."""
        if self.is_even:
            return [self.to_front(whole).reshape(self.peers, self.width)]
        flat, cut = self.to_front(whole).reshape(-1), self.wide * self.width
        return [flat[:cut].view(self.wide, self.width), flat[cut:].view(self.peers - self.wide, self.narrow)]


class ShardBucket:
    """Weights of one dtype that have the same peers."""

    def __init__(self, weights: Sequence[tuple[Sharding, Sequence[int]]], rank: int) -> None:
        self.peers = weights[0][0].peers(rank)
        self._place, self._entries = self.peers.index(rank), [_Entry(*each, rank) for each in weights]
        self._widths = [each.width for each in self._entries]
        self._is_even = all(each.is_even for each in self._entries)
        self._pieces = [torch.empty(each.piece, device="meta") for each in self._entries]

    def wholes(self, like: torch.Tensor) -> list[torch.Tensor]:
        """Room for the weights."""
        return [each.from_front(like.new_empty(each.whole)) for each in self._entries]

    def rows(self, wholes: Tensors) -> list[torch.Tensor]:
        """The views of `wholes` that an all-gather fills."""
        return [rows for each, whole in zip(self._entries, wholes, strict=True) for rows in each.rows(whole)]

    def start_all_gather(self, pieces: Tensors, rows: Tensors, group: Any) -> Callable[[], None]:
        """Returns what waits for it."""
        pieces = [each.to_front(piece) for each, piece in zip(self._entries, pieces, strict=True)]
        if not self._is_even:
            pairs = zip(pieces, self._widths, strict=True)
            pieces = [functional.pad(piece.reshape(-1), (0, width - piece.numel())) for piece, width in pairs]
        own = internals.flatten_tensors(pieces).resolve_conj().resolve_neg()
        matrix = rows[0] if len(rows) == 1 else own.new_empty(len(self.peers), len(own))
        works = _start_all_gather(matrix, own, self.peers, self._place, group)
        return functools.partial(self._end_all_gather, works, matrix, rows)

    def _end_all_gather(self, works: list[Any], matrix: torch.Tensor, rows: Tensors) -> None:
        for work in works:
            work.wait()
        if len(rows) > 1:
            sources = []
            for each, columns in zip(self._entries, matrix.split(self._widths, 1), strict=True):
                sources += [columns] if each.is_even else [columns[: each.wide], columns[each.wide :, : each.narrow]]
            internals.copy_tensors(rows, sources)

    def pack(self, grads: Sequence[torch.Tensor | None], like: torch.Tensor) -> torch.Tensor:
        """The matrix of the whole weights' gradients. It is differentiable, as is `unpack`."""
        columns = []
        for each, grad in zip(self._entries, grads, strict=True):
            first, *short = each.rows(like.new_zeros(each.shape) if grad is None else grad.to_dense())
            if short:
                first = torch.cat([first, functional.pad(short[0], (0, each.width - each.narrow))])
            columns.append(first)
        matrix = columns[0] if len(columns) == 1 else torch.cat(columns, 1)
        return matrix.resolve_conj().resolve_neg().contiguous()

    def unpack(self, row: torch.Tensor) -> list[torch.Tensor]:
        """The gradients of this rank's pieces."""
        if self._is_even:
            pieces = internals.unflatten_tensors(row, self._pieces)
        else:
            pairs = zip(row.split(self._widths), self._pieces, strict=True)
            pieces = [padded[: like.numel()].view(like.shape) for padded, like in pairs]
        return [each.from_front(piece) for each, piece in zip(self._entries, pieces, strict=True)]

    def start_reduce_scatter(self, matrix: torch.Tensor, group: Any) -> Callable[[], list[torch.Tensor]]:
        """Returns what waits for it, and gives the gradients of this rank's pieces."""
        if _is_gloo(matrix, self.peers):
            result = torch.empty_like(matrix)
            work = dist.all_to_all_single(result, matrix, group=group, async_op=True)
        else:
            result = matrix.new_empty(matrix.shape[1])
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # Before torch 2.13.
            work = scatter(_real(result), _real(matrix), group=group, async_op=True)
        return functools.partial(self._end_reduce_scatter, work, result)

    def _end_reduce_scatter(self, work: Any, result: torch.Tensor) -> list[torch.Tensor]:
        work.wait()
        return self.unpack(result if result.dim() == 1 else result.sum(0))


def _is_gloo(tensor: torch.Tensor, peers: Ranks) -> bool:
    """Its all-gather and reduce-scatter copy everything once more, and cost two to three times what others do."""
    return tensor.is_cpu and len(peers) <= world.FEW


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends know only some dtypes."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _start_all_gather(matrix: torch.Tensor, own: torch.Tensor, peers: Ranks, place: int, group: Any) -> list[Any]:
    if not _is_gloo(own, peers):
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return [gather(_bytes(matrix), _bytes(own), group=group, async_op=True)]
    if own.nbytes < SMALL:
        return [dist.all_to_all_single(_bytes(matrix), _bytes(own).repeat(len(peers)), group=group, async_op=True)]
    matrix[place] = own
    return [dist.broadcast(_bytes(row), rank, group, async_op=True) for row, rank in zip(matrix, peers, strict=True)]
