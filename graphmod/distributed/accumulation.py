"""Gradients that `no_sync` leaves unsummed. Each waits in its weight's `grad`, and is summed when anything reads it.

So `zero_grad` drops it, and an optimizer or clipping that comes early still sees what one device would have.
"""

import enum
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from graphmod import internals
from graphmod.distributed import sharded_tensor, votes
from graphmod.distributed.shard_buckets import ShardBucket
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of, wrap
from graphmod.distributed.world import World
from graphmod.errors import GraphError, describe
from graphmod.planner.buckets import reduce_buckets
from graphmod.sharding.buckets import Bucket
from graphmod.sharding.holdings import Sharding
from graphmod.sharding.transfers import move
from graphmod.tables import map_type
from graphmod.tracing import calls
from graphmod.tracing.specs import Distributed


class Skip(enum.IntEnum):
    """Which sums a backward leaves out."""

    NONE = 0
    REPLICAS = 1  # The all-reduces.
    ALL = 2  # The reduce-scatters too.


@dataclass(eq=False)
class Terms:
    """A gradient is its `total`, plus the sum of all replicas' `piece` and of all holders' `lane`."""

    key: int  # The id of its weight.
    serial: int  # The same on all ranks.
    like: torch.Tensor  # The weight, detached.
    sharding: Sharding
    world: World
    total: torch.Tensor | None
    piece: torch.Tensor | None = None
    lane: torch.Tensor | None = None
    has_lanes: bool = False  # On any rank.
    is_summed: bool = False
    version: int | None = None  # Of a dense `total` that was the weight's `grad`, and so may be in other hands.

    def check(self) -> None:
        if self.total is not None and self.version not in (None, internals.version(piece_of(self.total))):
            raise GraphError(
                "a tensor that was taken from a weight's .grad before no_sync was changed while sums were pending,\n"
                "  so the change has missed their terms. Read .grad again before you change it, or leave out no_sync.\n"
                "  zero_grad() drops the pending sums."
            )

    def add(self, gradient: torch.Tensor) -> None:
        """One that needs no sum."""
        if self.total is None or (self.total.layout is not torch.strided and gradient.layout is torch.strided):
            self.total = gradient if self.total is None else gradient + self.total
        elif self.version is None:
            self.total.add_(gradient)
        else:
            with internals.keeping_version(piece_of(self.total)):
                self.total.add_(gradient)


class UnsummedGradient(torch.Tensor, Distributed):
    terms: Terms
    accumulation: "weakref.ref[Accumulation]"
    FIELDS = ("terms", "accumulation")

    def summed(self) -> Any:
        if not self.terms.is_summed:
            (self.accumulation() or Accumulation(self.terms.world)).sum(self.terms)
        return self.terms.total

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if calls.is_metadata(calls.name_of(function)):
            with internals.no_subclass_functions():
                return function(*args, **kwargs or {})
        name, is_method = getattr(function, "__name__", ""), bool(args) and isinstance(args[0], cls)
        args, kwargs = map_type(cls, cls.summed, (tuple(args), kwargs or {}))
        return (getattr(type(args[0]), name) if is_method and name in vars(ShardedTensor) else function)(
            *args, **kwargs
        )

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Autograd comes here, to add a gradient from outside the model."""
        if operator is torch.ops.aten.add_.Tensor and not kwargs and type(args[0]) is cls and type(args[1]) is not cls:
            args[0].terms.add(args[1].clone())
            return args[0]
        plain, options = map_type(cls, cls.summed, (tuple(args), kwargs or {}))
        result = operator(*plain, **options)
        return args[0] if args and result is plain[0] else result

    @property
    def data(self) -> torch.Tensor:
        return self.summed().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.summed().data = value

    def full_tensor(self) -> torch.Tensor:
        return sharded_tensor.whole_of(self.summed())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """With no sum, so that one rank can print it alone."""
        return repr(self.terms.total) if self.terms.is_summed else f"UnsummedGradient({describe(self)})"


@dataclass(frozen=True)
class Sums:
    """What one backward does about them."""

    skip: Skip = Skip.NONE
    ends: bool = False  # What it skips is summed right after it, with all that is pending.
    carried: dict[int, Terms] = field(default_factory=dict)  # Pending pieces that join its own all-reduces.


class Accumulation:
    """Of one model."""

    def __init__(self, world: World) -> None:
        self._world, self._serials = world, itertools.count()
        self._weights: dict[int, torch.Tensor] = {}  # In the same order on all ranks.
        self.skip = Skip.NONE

    def pending(self) -> dict[int, Terms]:
        found = {key: terms for key, weight in self._weights.items() if (terms := _terms_of(weight))}
        self._weights = {key: self._weights[key] for key in found}
        for terms in found.values():
            terms.check()
        return found

    def agree(self, skip: Skip, weights: Iterable[torch.Tensor], may: Callable[[], bool], *, carries: bool) -> Sums:
        """Before a backward, which `may` write to these weights' `grad` by itself. A hook must see each gradient."""
        pending = self.pending() if self._weights else {}
        if not skip and not pending:
            return Sums()
        hooked = any(getattr(weight, name) for weight in weights for name in internals.GRADIENT_HOOKS)
        occasion = f"starting a backward {'under' if skip else 'after'} no_sync, {_account(pending.values())}"
        skips, mays = zip(
            *[each[:2] for each in votes.Vote(self._world, occasion, [skip, not hooked and may()]).result()],
            strict=True,
        )
        if not all(mays):
            return Sums()
        if skip:
            return Sums(Skip(int(min(skips))))
        if any(each.has_lanes for each in pending.values()):
            return Sums(Skip.ALL, ends=True)
        return Sums(carried=pending) if carries else Sums(Skip.REPLICAS, ends=True)

    def add(
        self,
        weight: torch.Tensor,
        sharding: Sharding,
        piece: torch.Tensor | None,
        lane: torch.Tensor | None,
        *,
        has_lanes: bool,
    ) -> None:
        """All ranks call it for a weight, each with the terms that it has."""
        if (terms := _terms_of(weight)) is None:
            terms = Terms(id(weight), next(self._serials), weight.detach(), sharding, self._world, summed(weight.grad))
            if terms.total is not None and terms.total.layout is torch.strided:
                terms.version = internals.version(piece_of(terms.total))
            grad = internals.wrapper_tensor(UnsummedGradient, weight, weight.dtype, weight.device)
            grad.terms, grad.accumulation = terms, weakref.ref(self)
            weight.grad = grad
        self._weights[id(weight)] = weight
        terms.piece, terms.lane = _added(terms.piece, piece), _added(terms.lane, lane)
        terms.has_lanes |= has_lanes

    def conclude(self, terms: Terms, gradient: torch.Tensor) -> None:
        """Given the sum of its pieces and lanes."""
        terms.add(gradient)
        terms.piece, terms.lane, terms.is_summed = None, None, True
        weight = self._weights.get(terms.key)
        if weight is not None and getattr(weight.grad, "terms", None) is terms:
            self._weights.pop(terms.key).grad = terms.total

    def sum(self, wanted: Terms | None = None) -> None:
        """All that is pending, and what is `wanted`, which may have been taken out of its weight."""
        world, pending = self._world, list(dict.fromkeys([*self.pending().values(), *filter(None, [wanted])]))
        if world.apart:
            raise GraphError(
                "a node reads a gradient that no_sync has left unsummed, which takes all ranks.\n"
                "  Read it outside the model, or leave out no_sync."
            )
        occasion = f"reading a gradient after no_sync, {_account(pending)}"
        votes.Vote(world, occasion).result(patience=sharded_tensor.PATIENCE)
        with torch.inference_mode(False), torch.no_grad():
            for bucket in _buckets([each for each in pending if each.has_lanes]):
                if world.rank in bucket[0].sharding.ranks:
                    self._reduce_scatter(bucket)
            started = [(bucket, self._start_all_reduce(bucket)) for bucket in _buckets(pending)]
            for bucket, wait in started:
                for terms, piece in zip(bucket, wait(), strict=True):
                    like, piece = terms.like, move(piece, terms.like.device)
                    is_sharded = isinstance(like, ShardedTensor)
                    self.conclude(terms, wrap(piece, like, terms.sharding, world) if is_sharded else piece)

    def _reduce_scatter(self, bucket: Sequence[Terms]) -> None:
        layout = ShardBucket([(each.sharding, each.like.shape) for each in bucket], self._world.rank)
        matrix = layout.pack([each.lane for each in bucket], piece_of(bucket[0].like))
        pieces = layout.start_reduce_scatter(matrix, self._world.group(layout.peers, "data"))()
        for terms, piece in zip(bucket, pieces, strict=True):
            terms.piece, terms.lane = _added(terms.piece, piece), None

    def _start_all_reduce(self, bucket: Sequence[Terms]) -> Callable[[], Sequence[torch.Tensor]]:
        world, sharding, likes = self._world, bucket[0].sharding, [piece_of(each.like) for each in bucket]
        pieces = [
            torch.zeros_like(like, device=world.device) if each.piece is None else each.piece
            for each, like in zip(bucket, likes, strict=True)
        ]
        layout = Bucket(likes)
        flat, work = layout.pack(pieces), None
        for each in bucket:
            each.piece = None
        if world.rank in sharding.ranks and len(sharding.copies) > 1:
            work = dist.all_reduce(flat, group=world.group(sharding.replicas(world.rank), "data"), async_op=True)

        def wait() -> Sequence[torch.Tensor]:
            if work:
                work.wait()
            return layout.unpack(flat)

        return wait


def summed(grad: torch.Tensor | None) -> torch.Tensor | None:
    return grad.summed() if isinstance(grad, UnsummedGradient) else grad


def _terms_of(weight: torch.Tensor) -> Terms | None:
    grad = weight.grad
    is_pending = isinstance(grad, UnsummedGradient) and not grad.terms.is_summed and grad.terms.key == id(weight)
    return grad.terms if is_pending else None  # type: ignore[union-attr]


def _added(total: torch.Tensor | None, term: torch.Tensor | None) -> torch.Tensor | None:
    if total is None or term is None:
        return term if total is None else total
    return total.add_(term)


def _account(pending: Iterable[Terms]) -> str:
    serials = [each.serial for each in pending]
    return f"with {len(serials)} unsummed (set {votes.digest(serials):x})"


def _buckets(pending: Sequence[Terms]) -> list[list[Terms]]:
    kinds = [(each.like.dtype, each.sharding.ranks, each.sharding.shards, each.sharding.degree) for each in pending]
    sizes = [each.like.nbytes // each.sharding.degree for each in pending]
    return [[pending[place] for place in places] for places in reduce_buckets(kinds, sizes)]
