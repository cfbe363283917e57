"""Operators on a worker's pieces, where the plain one would not give its part of the result."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from graphmod.sharding.collectives import Group
from graphmod.sharding.conversions import all_gather, all_reduce, stacked
from graphmod.sharding.placements import Shard

Tensor = torch.Tensor


def _located(indices: Tensor, own: list[range], total: int) -> tuple[Tensor, Tensor]:
    """Each index within the piece that has the ranges `own`, or else 0, and whether it is there.

    One that is not below `total`, or is negative, stays out of range, so that the kernel refuses it.
    """
    local, here, offset = torch.zeros_like(indices), torch.zeros_like(indices, dtype=torch.bool), 0
    for run in own:
        inside = (indices >= run.start) & (indices < run.stop)
        local, here = torch.where(inside, indices + (offset - run.start), local), here | inside
        offset += len(run)
    return local.masked_fill((indices < 0) | (indices >= total), offset), here


def embedding(indices: Tensor, weight: Tensor, padding: int | None, shard: Shard, place: int) -> Tensor:
    """The rows that this piece of the table has, and zeros for the others."""
    own, total = shard.ranges(place), sum(shard.sizes)
    local, here = _located(indices, own, total)
    if padding is not None:
        before = sum(len(range(run.start, min(run.stop, padding % total))) for run in own)
        padding = before if any(padding % total in run for run in own) else None
    return functional.embedding(local, weight, padding).masked_fill_(~here[..., None], 0)


def mean(tensor: Tensor, dims: tuple[int, ...], keepdim: bool, count: int, dtype: torch.dtype) -> Tensor:
    """This piece's term of a mean over `count` elements."""
    return (tensor.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32)) / count).to(dtype)


def _positions(shard: Shard, place: int, device: torch.device) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device=device) for run in shard.ranges(place)])


def causal_attention(query: Tensor, key: Tensor, value: Tensor, shard: Shard, place: int, **options: Any) -> Tensor:
    """For some of the queries, and all keys up to the last of them."""
    seen = min(key.shape[-2], shard.ranges(place)[-1].stop)
    mask = _positions(shard, place, query.device)[:, None] >= torch.arange(seen, device=query.device)
    return functional.scaled_dot_product_attention(query, key[..., :seen, :], value[..., :seen, :], mask, **options)


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, shard: Shard, place: int, **options: Any) -> Tensor:
    """For some of the query heads, of which several may share a key head with another worker's."""
    heads, total = _positions(shard, place, query.device), sum(shard.sizes)
    key, value = (each.index_select(-3, heads // (total // each.shape[-3])) for each in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, **options)


class _Normaliser(torch.autograd.Function):
    """The logsumexp over dimension 1, and the entries at `index`. Backward takes the memory of one gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        total = logits.logsumexp(1, keepdim=True)
        ctx.save_for_backward(logits, index, total)
        return total, logits.gather(1, index)

    @staticmethod
    def backward(ctx: Any, by_total: Tensor, by_picked: Tensor) -> tuple[Tensor, None]:
        logits, index, total = ctx.saved_tensors
        shares = (logits - total.masked_fill(total.isneginf(), 0)).exp_()  # A piece may have only impossible classes.
        grad = shares * by_total if torch.is_grad_enabled() else shares.mul_(by_total)
        return grad.scatter_add_(1, index, by_picked), None


def log_softmax(tensor: Tensor, dim: int, dtype: torch.dtype, group: Group) -> Tensor:
    wide = tensor.to(torch.promote_types(dtype, torch.float32)).unsqueeze(0).transpose(1, dim + 1)
    own, _ = _Normaliser.apply(wide, wide.new_empty((1, 0, *wide.shape[2:]), dtype=torch.int64))
    return (wide - stacked(own, group).logsumexp(0)).transpose(1, dim + 1).squeeze(0).to(dtype)


class ShardedLoss:
    """A standard loss, whose input is sharded. Every worker gets the result that the plain function would give.

    `each` is the placement of the losses of single elements or targets, or None if it is the `classes` that are
    sharded. Class indices and weights are whole.
    """

    def __init__(
        self, function: Callable[..., Tensor], each: Shard | None, classes: Shard | None, count: int, dtype: torch.dtype
    ) -> None:
        self.__name__, self._function, self._each, self._classes = function.__name__, function, each, classes
        self._count, self._dtype, self._wide = count, dtype, torch.promote_types(dtype, torch.float32)

    def __call__(self, group: Group, **given: Any) -> Tensor:
        target, reduction = given["target"], given["reduction"]
        by_index = "ignore_index" in given and not target.is_floating_point()
        if self._each is None:
            losses = self._over_classes(group, given)
        else:
            own = self._each.piece(target, group.place) if by_index else target
            losses = self._function(**given | {"target": own, "reduction": "none"})
        if reduction == "none":
            return all_gather(losses, self._each, group) if self._each else losses.to(self._dtype)
        total = losses.sum(dtype=self._wide)
        if self._each:
            total = all_reduce(total, group)
        if reduction != "sum":
            total = total / (self._weights(given).sum() if by_index else self._count)
        return total.to(self._dtype)

    def _weights(self, given: dict[str, Any]) -> Tensor:
        counts = given["target"] != given["ignore_index"]
        return counts if given["weight"] is None else given["weight"][given["target"].long() * counts] * counts

    def _over_classes(self, group: Group, given: dict[str, Any]) -> Tensor:
        """Only a few numbers for each target are exchanged."""
        assert self._classes
        logits, target = given["input"].to(self._wide), given["target"].long()
        counts, total = target != given["ignore_index"], sum(self._classes.sizes)
        local, here = _located(target * counts, self._classes.ranges(group.place), total)
        if self._function is functional.nll_loss:
            picked = logits.gather(1, local.unsqueeze(1)).squeeze(1).masked_fill(~(here & counts), 0)
            return -all_reduce(picked, group) * self._weights(given)
        own, picked = (each.squeeze(1) for each in _Normaliser.apply(logits, local.unsqueeze(1)))
        columns, smoothing, weight = [own, picked.masked_fill(~here, 0)], given["label_smoothing"], given["weight"]
        if smoothing and weight is None:
            columns.append(logits.sum(1))
        elif smoothing:
            own_weights = Shard(0, self._classes.runs).piece(weight, group.place)
            columns.append((logits.movedim(1, -1) * own_weights).sum(-1))
        every = stacked(torch.stack(columns), group)
        normaliser, sums = every[:, 0].logsumexp(0), every[:, 1:].sum(0)
        losses = (normaliser - sums[0]).masked_fill(~counts, 0) * self._weights(given)
        if not smoothing:
            return losses
        spread = (normaliser * (total if weight is None else weight.sum()) - sums[1]).masked_fill(~counts, 0)
        return losses * (1 - smoothing) + spread * (smoothing / total)
