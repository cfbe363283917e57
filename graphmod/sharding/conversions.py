"""Redistribution within a group: the collective that takes a tensor from one placement to another.

The gradient of a replicated tensor is the sum of its copies' gradients. So the backward of each is its dual:

    from \\ to    Replicate     Shard
    Replicate                  nothing: a slice
    Shard        all-gather    all-to-all
    Partial      all-reduce    reduce-scatter
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphmod.sharding import collectives
from graphmod.sharding.collectives import Group
from graphmod.sharding.placements import PARTIAL, REPLICATE, Placement, Shard

Tensor = torch.Tensor


def _swap(parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: Group) -> list[Tensor]:
    """Give each worker its part, and return the part from each. A worker's own is not copied."""
    if group.shares_autograd:
        return group.swap(parts)
    place, own = group.place, parts[group.place]
    others = [*parts[:place], *parts[place + 1 :]]
    flat = others[0].reshape(-1) if len(others) == 1 else torch.cat([part.reshape(-1) for part in others])
    sent = [0 if at == place else part.numel() for at, part in enumerate(parts)]
    received = [0 if at == place else torch.Size(shape).numel() for at, shape in enumerate(shapes)]
    flat = collectives.exchange(flat, sent, received, group)
    found = [flat] * 2 if len(others) == 1 else flat.split(received)
    return [
        own if at == place else part.view(shape) for at, (part, shape) in enumerate(zip(found, shapes, strict=True))
    ]


def stacked(tensor: Tensor, group: Group) -> Tensor:
    """Every worker's tensor."""
    return torch.stack(_swap([tensor] * group.size, [tensor.shape] * group.size, group))


def all_gather(piece: Tensor, shard: Shard, group: Group) -> Tensor:
    shapes = [shard.shape(piece.shape, place) for place in range(group.size)]
    return shard.join(_swap([piece] * group.size, shapes, group))


def all_reduce(term: Tensor, group: Group) -> Tensor:
    """All workers get the same bits."""
    if group.shares_autograd or (term.is_cpu and group.size == 2):  # gloo's own takes several rounds.
        return functools.reduce(torch.add, _swap([term] * group.size, [term.shape] * group.size, group))
    return collectives.all_reduce(term, group)


def reduce_scatter(term: Tensor, shard: Shard, group: Group) -> Tensor:
    parts = shard.split(term)
    return functools.reduce(torch.add, _swap(parts, [parts[group.place].shape] * group.size, group))


def all_to_all(piece: Tensor, old: Shard, new: Shard, group: Group) -> Tensor:
    if old.dim == new.dim:
        return own_piece(all_gather(piece, old, group), new, group)
    parts = new.split(piece)
    return old.join(_swap(parts, [old.shape(parts[group.place].shape, at) for at in range(group.size)], group))


def own_piece(whole: Tensor, shard: Shard, group: Group) -> Tensor:
    return shard.piece(whole, group.place)


def own_term(whole: Tensor, group: Group) -> Tensor:
    return whole / group.size


class Conversion(NamedTuple):
    """`function(tensor, *shards, group)`."""

    function: Callable[..., Any]
    shards: tuple[Shard, ...] = ()

    @property
    def communicates(self) -> bool:
        return self.function not in (own_piece, own_term)


def conversions(old: Placement, new: Placement) -> list[Conversion]:
    if old == new:
        return []
    if new == PARTIAL:
        return [*conversions(old, REPLICATE), Conversion(own_term)]
    if isinstance(old, Shard):
        return [Conversion(all_to_all, (old, new)) if isinstance(new, Shard) else Conversion(all_gather, (old,))]
    if isinstance(new, Shard):
        return [Conversion(reduce_scatter if old == PARTIAL else own_piece, (new,))]
    return [Conversion(all_reduce)]
