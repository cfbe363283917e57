"""The operations in which shards meet, so that the result is that of the whole batch.

Each shard reduces its own rows to a few numbers, and all shards combine those alike. Backward is autograd's.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from graphmod.analysis import losses

# Gives this shard's tensor and count to all, and returns those of every shard, on this shard's device.
Share = Callable[[torch.Tensor, int], list[tuple[torch.Tensor, int]]]


class Counted(NamedTuple):
    """The weight of a shard's targets, and what its addend took the whole batch's to be."""

    found: torch.Tensor
    assumed: int


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _weighted_mean(parts: list[tuple[torch.Tensor, int]]) -> Any:
    total = sum(number for _, number in parts)
    return sum(value * (number / total) for value, number in parts)


def batch_norm(share: Share, given: dict[str, Any]) -> torch.Tensor:
    """`functional.batch_norm` in training."""
    x = given["input"].to(_wide(given["input"].dtype))
    dims, by_channel = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    # Centring first keeps a large mean from swamping the gradients. It is also the only tensor saved for backward.
    centre = x.detach().mean(dims)
    centred = x - centre.view(by_channel)
    own_variance, own_mean = torch.var_mean(centred, dims, correction=0)
    parts = share(torch.stack([centre + own_mean, own_variance]), x.numel() // x.shape[1])
    mean = _weighted_mean([(part[0], number) for part, number in parts])
    variance = _weighted_mean([(part[1] + (part[0] - mean).square(), number) for part, number in parts])

    total, momentum = sum(number for _, number in parts), given["momentum"]
    for name, value in (("running_mean", mean.detach()), ("running_var", variance.detach() * (total / (total - 1)))):
        if (running := given[name]) is not None:
            running.data.copy_(running.data * (1 - momentum) + value * momentum)

    scale = torch.rsqrt(variance + given["eps"])
    if given["weight"] is not None:
        scale = scale * given["weight"]
    shift = (centre - mean) * scale
    if given["bias"] is not None:
        shift = shift + given["bias"]
    return torch.addcmul(shift.view(by_channel), centred, scale.view(by_channel)).to(given["input"].dtype)


def loss(share: Share, function: Callable[..., torch.Tensor], given: dict[str, Any], rows: int) -> torch.Tensor:
    """A standard loss with a reduction."""
    if given["reduction"] == "sum":
        return torch.stack([part for part, _ in share(function(**given), rows)]).sum(0)
    if _is_mean_of_rows(function, given):
        own = function(**given)
        return _weighted_mean(share(own.to(_wide(own.dtype)), rows)).to(own.dtype)
    each, weights = _by_target(function, given)
    own = torch.stack([each.sum(dtype=_wide(each.dtype)), weights.sum(dtype=_wide(each.dtype))])
    total = torch.stack([part for part, _ in share(own, rows)]).sum(0)
    return (total[0] / total[1].detach()).to(each.dtype)


def loss_part(
    function: Callable[..., torch.Tensor], given: dict[str, Any], fraction: Fraction
) -> tuple[torch.Tensor, Counted | None]:
    """The addend of a shard that has a `fraction` of the rows, which lets its backward start before others have run."""
    if given["reduction"] == "sum":
        return function(**given), None
    if _is_mean_of_rows(function, given):
        return function(**given) * float(fraction), None
    each, weights = _by_target(function, given)
    assumed = max(1, int(weights.numel() / fraction))
    found = weights.sum(dtype=_wide(each.dtype) if weights.is_floating_point() else torch.int64)
    return (each.sum(dtype=_wide(each.dtype)) / assumed).to(each.dtype), Counted(found.detach(), assumed)


def _is_mean_of_rows(function: Callable[..., torch.Tensor], given: dict[str, Any]) -> bool:
    return function.__name__ not in losses.PER_CLASS or given["target"].is_floating_point()


def _by_target(function: Callable[..., torch.Tensor], given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss and weight of each target. The mean is over those that count, of which a shard may have none."""
    each, target = function(**given | {"reduction": "none"}), given["target"].long()
    weights = target != given["ignore_index"]
    if given["weight"] is not None:
        weights = given["weight"][target * weights] * weights
    return each, weights
