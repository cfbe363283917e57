"""Comparing what a replay has given with an ordinary step's results."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from graphmod.tolerances import FLOOR, TOLERANCES, is_inexact


def _size(tensor: Tensor) -> float:
    """The root mean square of its finite numbers."""
    values = tensor.detach().abs().double().nan_to_num(0, 0, 0)
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def first_difference(
    expected: Sequence[Tensor | None], found: Sequence[Tensor | None], precisions: Collection[torch.dtype]
) -> int | None:
    """Its place, if there is one. `precisions` are those in which the step computes."""
    if len(expected) != len(found):
        return 0
    floor = FLOOR * max((_size(each) for each in expected if each is not None and is_inexact(each)), default=0)
    loosest = max((TOLERANCES.get(dtype.to_real(), 0) for dtype in precisions), default=0)
    for place, (one, other) in enumerate(zip(expected, found, strict=True)):
        if one is None or other is None:
            same = one is other
        elif (one.shape, one.dtype) != (other.shape, other.dtype):
            same = False
        elif is_inexact(one):
            in_tf32 = one.is_cuda and one.dtype is torch.float32  # It has as many digits as float16.
            tolerance = max(loosest, TOLERANCES.get(torch.float16 if in_tf32 else one.dtype.to_real(), 0))
            close = _size(one.detach() - other) <= tolerance * max(_size(one), floor)
            same = close and torch.equal(one.isfinite(), other.isfinite())
        else:
            same = torch.equal(one, other)
        if not same:
            return place
    return None
