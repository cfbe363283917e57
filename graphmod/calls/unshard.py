"""Weights that are put together for some steps, dropped after them, and put together again for their backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.calls.in_backward import in_backward
from graphmod.calls.replicas import State
from graphmod.calls.shard import ShardContext
from graphmod.sharding.collectives import Group, exchange
from graphmod.sharding.holdings import Holding
from graphmod.tables import leaves, map_type

FindHolding = Callable[[torch.Tensor], Holding | None]
Tensors = Sequence[torch.Tensor]


class _Bucket:
    """Sliced weights of one dtype. Flat and whole, each has its sliced dimension first."""

    def __init__(self, holdings: Sequence[Holding], rank: int) -> None:
        self.peers = holdings[0].sharding.peers(rank)
        self.keys = [id(each.tensor) for each in holdings]
        self._dims = [each.sharding.dim or 0 for each in holdings]
        self.shapes = [each.sharding.lane(rank).shape(each.tensor.shape) for each in holdings]
        self._wholes = self._sliced_first([torch.empty(shape, device="meta") for shape in self.shapes])
        pairs = zip(self._wholes, holdings, strict=True)
        self._pieces = list(
            zip(*[whole.split(each.sharding.sizes(each.tensor.shape, rank)) for whole, each in pairs], strict=True)
        )  # By rank.
        ranks, count = len(self._pieces), len(holdings)
        self._by_rank = [piece.numel() for own in self._pieces for piece in own]
        self._totals = [sum(piece.numel() for piece in own) for own in self._pieces]
        self._to_weights = [rank * count + place for place in range(count) for rank in range(ranks)]
        self._to_ranks = [place * ranks + rank for rank in range(ranks) for place in range(count)]
        self._by_weight = [self._by_rank[place] for place in self._to_weights]

    def all_gather(self, pieces: Tensors, group: Group, into: torch.Tensor | None = None) -> torch.Tensor:
        own, group = internals.flatten_tensors(self._sliced_first(pieces)), group.subgroup(self.peers)
        parts = exchange(own.repeat(group.size), [len(own)] * group.size, self._totals, group).split(self._by_rank)
        return torch.cat(list(map(parts.__getitem__, self._to_weights)), out=into)

    def wholes(self, flat: torch.Tensor) -> Tensors:
        return self._sliced_back(internals.unflatten_tensors(flat, self._wholes))

    def reduce_scatter(self, grads: Tensors, group: Group) -> Tensors:
        group = group.subgroup(self.peers)
        parts, own = (
            internals.flatten_tensors(self._sliced_first(grads)).split(self._by_weight),
            self._totals[group.place],
        )
        received = exchange(
            torch.cat(list(map(parts.__getitem__, self._to_ranks))), self._totals, [own] * group.size, group
        )
        total = received.view(group.size, own).sum(0)
        return self._sliced_back(internals.unflatten_tensors(total, self._pieces[group.place]))

    def _sliced_first(self, tensors: Tensors) -> Tensors:
        return [each.movedim(dim, 0) if dim else each for each, dim in zip(tensors, self._dims, strict=True)]

    def _sliced_back(self, tensors: Tensors) -> Tensors:
        return [each.movedim(0, dim) if dim else each for each, dim in zip(tensors, self._dims, strict=True)]


class _Memory:
    """Of the whole weights of one call. Autograd saves views of it, so it is emptied and filled in place."""

    def __init__(self, buckets: Sequence[_Bucket], pieces: Sequence[Tensors], group: Group) -> None:
        self.buckets, self.group, self._pieces = buckets, group, pieces
        with torch.no_grad():
            self.flats = [each.all_gather(own, group) for each, own in zip(buckets, pieces, strict=True)]
        self._full, self._kept = True, False

    def drop(self) -> None:
        if not self._kept:
            self._full = False
            for flat in self.flats:
                flat.untyped_storage().resize_(0)

    def refill(self, needed: bool) -> None:
        if not needed:
            return
        self._kept |= torch.is_grad_enabled()  # The graph that backward is making will read them at any point.
        with torch.no_grad():
            for bucket, flat, own in () if self._full else zip(self.buckets, self.flats, self._pieces, strict=True):
                flat.untyped_storage().resize_(flat.nbytes)
                bucket.all_gather(own, self.group, flat.data)
        self._full = True


class _Unshard(torch.autograd.Function):
    """From the pieces to the whole weights. The operands pass through, so that backward ends here for all."""

    @staticmethod
    def forward(ctx: Any, memory: _Memory, count: int, *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.memory = memory
        pairs = zip(memory.buckets, memory.flats, strict=True)
        wholes = [whole.data for bucket, flat in pairs for whole in bucket.wholes(flat)]  # Each counts its own writes.
        ctx.mark_non_differentiable(
            *[whole for whole, own in zip(wholes, tensors, strict=False) if not own.requires_grad]
        )
        return *wholes, *[each.detach() for each in tensors[count:]]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        memory, found = ctx.memory, list[torch.Tensor | None]()
        memory.drop()
        for bucket in memory.buckets:
            own = grads[len(found) : len(found) + len(bucket.keys)]
            if (some := next((grad for grad in own if grad is not None), None)) is None:
                found += own
                continue
            pairs = zip(own, bucket.shapes, strict=True)
            filled = [some.new_zeros(shape) if grad is None else grad.to_dense() for grad, shape in pairs]
            pieces = bucket.reduce_scatter(filled, memory.group)
            found += [None if grad is None else piece for grad, piece in zip(own, pieces, strict=True)]
        return None, None, *found, *grads[len(found) :]


def _differentiable(value: Any) -> list[torch.Tensor]:
    return list({id(each): each for each in leaves(value, torch.Tensor) if each.requires_grad}.values())


def _replaced(value: Any, old: Tensors, new: Tensors) -> Any:
    linked = dict(zip(map(id, old), new, strict=True))
    return map_type(torch.Tensor, lambda tensor: linked.get(id(tensor), tensor), value)


class Unsharded:
    """Calls `function(shard, *operands)` with all of the weights of a `state`.

    That takes one all-gather, and in backward another and a reduce-scatter.
    """

    def __init__(self, state: State, function: Callable[..., Any], find: FindHolding, rank: int) -> None:
        self._state, self._function, self._find, self._rank = state, function, find, rank
        self._made: tuple[list[int], list[_Bucket]] | None = None

    def __call__(self, shard: ShardContext, *operands: Any) -> Any:
        state, buckets = self._state, self._buckets()
        pieces = [list(map(shard.weights.__getitem__, bucket.keys)) for bucket in buckets]
        memory, given = _Memory(buckets, pieces, shard.group), _differentiable(operands)
        keys = [key for bucket in buckets for key in bucket.keys]
        made = _Unshard.apply(memory, len(keys), *[piece for own in pieces for piece in own], *given)
        weights = {**shard.weights, **dict(zip(keys, made, strict=False))}
        inner = shard.with_changes(weights=weights)
        result = inner.call(
            state, state.copies(weights), self._function, *_replaced(operands, given, made[len(keys) :])
        )
        shard.counted = inner.counted
        if not torch.is_grad_enabled():
            return result
        storages = set(map(internals.storage_id, memory.flats))
        result = map_type(torch.Tensor, functools.partial(_apart_from, storages), result)
        memory.drop()
        wanted = _differentiable(result)
        return _replaced(result, wanted, in_backward(memory.refill, wanted))

    def _buckets(self) -> list[_Bucket]:
        if self._made is None or self._made[0] is not self._state.keys:
            kinds: dict[Any, dict[int, Holding]] = {}
            for holding in map(self._find, self._state.tensors):
                if holding and holding.sharding.shards > 1:
                    kinds.setdefault(
                        (holding.tensor.dtype, holding.sharding.peers(self._rank), holding.sharding.degree), {}
                    )[id(holding)] = holding
            self._made = self._state.keys, [_Bucket(list(each.values()), self._rank) for each in kinds.values()]
        return self._made[1]


def _apart_from(storages: set[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.layout is torch.strided and internals.storage_id(tensor) in storages else tensor


def with_unshard(call: Unsharded, shard: ShardContext, *operands: Any) -> Any:
    """How generated code spells it."""
    return call(shard, *operands)
