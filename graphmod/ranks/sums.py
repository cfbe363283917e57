"""Summing the gradients of weights that several ranks hold, in buckets, while backward goes on."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.ranks.world import World
from graphmod.runtime.transfers import move

_FIRST_BUCKET, _LARGEST_BUCKET = 1 << 18, 25 << 20  # A small first one starts the traffic early.


@dataclass(frozen=True)
class Trained:
    """A weight that needs a gradient, by its `number` on all ranks. The gradients of `ranks` are summed."""

    number: int
    own: torch.Tensor
    ranks: tuple[int, ...]


@dataclass
class _Bucket:
    weights: list[Trained] = field(default_factory=list)
    size: int = 0
    work: Any = None
    views: list[torch.Tensor] = field(default_factory=list)


def _buckets(weights: Sequence[Trained]) -> list[_Bucket]:
    """Ranks that share a bucket form it alike, and all put any two in the same order: that of their last weights."""
    done: list[_Bucket] = []
    filling: dict[Any, _Bucket] = {}
    limits: dict[Any, int] = {}
    for weight in weights:
        if len(weight.ranks) > 1:
            key, size = (weight.ranks, weight.own.dtype), weight.own.nbytes
            if key not in filling or filling[key].size >= limits[key] or filling[key].size + size > _LARGEST_BUCKET:
                limits[key] = min(_LARGEST_BUCKET, 4 * limits[key]) if key in limits else _FIRST_BUCKET
                filling[key] = _Bucket()
                done.append(filling[key])
            filling[key].weights.append(weight)
            filling[key].size += size
    places = {weight.number: place for place, weight in enumerate(weights)}
    return sorted(done, key=lambda bucket: places[bucket.weights[-1].number])


class Sums:
    """The gradients of one call on this rank. `weights` are in the order in which backward will likely reach them."""

    def __init__(self, world: World, weights: Sequence[Trained]) -> None:
        self._world, self.weights, self._buckets = world, weights, _buckets(weights)
        self.launched = 0
        self.scale = 1.0
        self.accounts: list[Any] | None = None  # What `flush` has returned on each rank, if that is known already.
        self.sealed = False  # No weight will be lent again.
        self.lent = collections.Counter[int]()
        self.leaves: dict[int, torch.Tensor] = {}  # Those into which micro-batches add their gradients.
        self._returned = collections.Counter[int]()
        self._grads: dict[int, torch.Tensor] = {}
        self._sparse: dict[int, torch.Tensor] = {}
        self._used = 0

    def returned(self, number: int, grad: torch.Tensor | None = None) -> None:
        """Backward is done with one loan of a weight."""
        if grad is not None:
            self._grads[number] = grad
        self._returned[number] += 1
        while self.sealed and self.launched < len(self._buckets):
            if any(
                self._returned[each.number] < self.lent[each.number] for each in self._buckets[self.launched].weights
            ):
                break
            self._launch()

    def flush(self) -> tuple[int, dict[int, torch.Tensor]]:
        """Start all sums. Returns what other ranks must learn: which weights had a gradient, and the sparse ones."""
        while self.launched < len(self._buckets):
            self._launch()
        return self._used, self._sparse

    def results(self, accounts: Sequence[tuple[int, dict[int, torch.Tensor]]]) -> list[torch.Tensor | None]:
        """A gradient for each weight, given what `flush` returned on each rank."""
        found: dict[int, Any] = {each.number: self._take(each) for each in self.weights if len(each.ranks) == 1}
        for bucket in self._buckets:
            bucket.work.wait()
            ranks, used = bucket.weights[0].ranks, 0
            for rank in ranks:
                used |= accounts[rank][0]
            for weight, view in zip(bucket.weights, bucket.views, strict=True):
                parts = [view] if used >> weight.number & 1 else []
                parts += [
                    move(accounts[r][1][weight.number], view.device) for r in ranks if weight.number in accounts[r][1]
                ]
                found[weight.number] = move(sum(parts[1:], parts[0]), weight.own.device) if parts else None
        grads = [found.pop(weight.number) for weight in self.weights]
        scale = self.scale
        self._forget()
        return [grad if grad is None or scale == 1 else grad.mul_(scale) for grad in grads]

    def abandon(self, summing: bool) -> None:
        """If any rank is `summing`, all must join in, or the next call's sums would pair up with these."""
        if summing:
            self.flush()
            for bucket in self._buckets:
                bucket.work.wait()
        self._forget()

    def _forget(self) -> None:
        for bucket in self._buckets:
            bucket.work, bucket.views = None, []
        self.launched, self.sealed, self._used = 0, False, 0
        self.leaves, self._grads, self._sparse = {}, {}, {}
        self._returned.clear()

    def _take(self, weight: Trained) -> torch.Tensor | None:
        if (leaf := self.leaves.pop(weight.number, None)) is None:
            return self._grads.pop(weight.number, None)
        grad, leaf.grad = leaf.grad, None
        return grad

    def _launch(self) -> None:
        bucket, first = self._buckets[self.launched], self._buckets[self.launched].weights[0]
        self.launched += 1
        leaf = self.leaves.get(first.number)
        grad = leaf.grad if leaf is not None and len(bucket.weights) == 1 and first.own.is_contiguous() else None
        if grad is not None and grad.layout is torch.strided and grad.is_contiguous() and not grad.is_conj():
            bucket.views, flat = [grad], grad  # Nothing else has a leaf's gradient, so it can be summed in place.
            self._used |= 1 << first.number
            self._take(first)
        else:
            flat = self._filled(bucket)
        bucket.work = dist.all_reduce(flat.view(-1), group=self._world.group(first.ranks, "sums"), async_op=True)

    def _filled(self, bucket: _Bucket) -> torch.Tensor:
        sizes = [weight.own.numel() for weight in bucket.weights]
        flat = torch.empty(sum(sizes), dtype=bucket.weights[0].own.dtype, device=self._world.device)
        for weight, part in zip(bucket.weights, flat.split(sizes), strict=True):
            like = torch.empty_like(weight.own, device="meta")  # Autograd keeps a gradient that is laid out like this.
            bucket.views.append(view := part.as_strided(like.shape, like.stride()))
            grad = self._take(weight)
            if grad is not None and grad.layout is torch.strided:
                view.copy_(grad)
                self._used |= 1 << weight.number
            else:
                view.zero_()
                self._sparse |= {} if grad is None else {weight.number: grad.to(CPU)}
        return flat
