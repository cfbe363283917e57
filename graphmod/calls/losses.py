"""The standard losses on shards, with the result of the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphmod.sharding.collectives import Group, all_gather
from graphmod.tracing import losses

Loss = Callable[..., torch.Tensor]
LONGEST_TERM = 3


class Counted(NamedTuple):
    """The weight of a shard's targets, and how many it has, counting those that are ignored."""

    found: torch.Tensor
    assumed: int


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def replicated(function: Loss, given: dict[str, Any], rows: int, total: int, group: Group) -> torch.Tensor:
    """The loss on every shard, through an all-gather. This one has `rows` of the `total`."""
    if given["reduction"] == "sum":
        own = function(**given)
        return all_gather(own.to(wide(own.dtype)), group).sum(0).to(own.dtype)
    if _is_mean_of_rows(function, given):
        own = function(**given)
        return all_gather(own.to(wide(own.dtype)) * (rows / total), group).sum(0).to(own.dtype)
    each, weights = _by_target(function, given)
    own = torch.stack([each.sum(dtype=wide(each.dtype)), weights.sum(dtype=wide(each.dtype))])
    sums = all_gather(own, group).sum(0)
    return (sums[0] / sums[1].detach()).to(each.dtype)


def partial(function: Loss, given: dict[str, Any], rows: int, total: int) -> tuple[torch.Tensor, Counted | None]:
    """One shard's term of the loss, whose backward can start before other shards have run.

    A mean over targets assumes that all of them count. `total_of` puts that right.
    """
    if given["reduction"] == "sum":
        return function(**given), None
    if _is_mean_of_rows(function, given):
        return function(**given) * (rows / total), None
    each, weights = _by_target(function, given)
    assumed = max(1, weights.numel() * total // rows)
    found = weights.sum(dtype=wide(each.dtype)).detach()
    return (each.sum(dtype=wide(each.dtype)) / assumed).to(each.dtype), Counted(found, weights.numel())


def term_of(part: torch.Tensor, counted: Counted | None) -> torch.Tensor:
    """A shard's part and its counts as one vector, to be summed over the shards."""
    part = part.to(wide(part.dtype))
    if counted is None:
        return part.reshape(1)
    return torch.stack([part, counted.found, torch.full_like(counted.found, counted.assumed)])


def add(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    return terms[0] if len(terms) == 1 else torch.stack(list(terms)).sum(0)


def total_of(sums: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """From the sum of all terms: the loss, and by how much the gradients of its parts are too small, if they may be."""
    part, *counts = sums.unbind()
    if not counts:
        return part.to(dtype, copy=True), None
    ratio = (counts[1] / counts[0]).detach()
    return (part * ratio).to(dtype), ratio.nan_to_num(1.0, 1.0)


def _is_mean_of_rows(function: Loss, given: dict[str, Any]) -> bool:
    return function.__name__ not in losses.PER_CLASS or given["target"].is_floating_point()


def _by_target(function: Loss, given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss and weight of each target. The mean is over those that count, of which a shard may have none."""
    each, target = function(**given | {"reduction": "none"}), given["target"].long()
    weights = target != given["ignore_index"]
    if given["weight"] is not None:
        weights = given["weight"][target * weights] * weights
    return each, weights
