"""Whether a call would fuse a block, from meta tensors. It makes the tests that `calls.py` makes at a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphmod.fusion import costs, forms
from graphmod.fusion.batched import Batched
from graphmod.fusion.blocks import Block
from graphmod.ir.steps import Step


def would_fuse(block: Block, operands: Sequence[Any] | None, device: torch.device) -> bool:
    """For `operands` on the meta device, which stands for `device`. With None, whether it would for some."""
    if block.slices:
        return operands is None or isinstance(operands[0], Tensor)
    weights, places = _weights(block)
    if any(nn.parameter.is_lazy(each) for each in weights):
        return False
    prices, grad = costs.prices_on(device), any(getattr(each, "requires_grad", False) for each in weights)
    if operands is None:
        return costs.gain(block, prices, grad=grad) > 0
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if not all(each.numel() for each in tensors):
        return False
    grad = grad or any(each.requires_grad for each in tensors)
    blanks = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in weights]
    try:
        with torch.no_grad():
            batched = Batched(block, {step: step.target for step in block.steps}, places, [*operands, *blanks])
            batched.confirm()
    except Exception:  # As at a call: the lanes differ, or cannot take these values.
        return False
    return costs.gain(block, prices, batched.sizes.__getitem__, grad=grad) > 0


def _tensors(step: Step) -> list[Tensor]:
    if not isinstance(step.target, nn.Module):
        return []
    return [vars(step.target)[table][name] for table, name in forms.weight_places(step.target)]


def _weights(block: Block) -> tuple[list[Tensor], dict[Step, list[int]]]:
    """Each module's once, and their places for each step, after those of the operands."""
    weights, places = list[Tensor](), dict[int, list[int]]()
    for step in block.steps:
        if id(step.target) not in places:
            first = len(block.operands) + len(weights)
            weights += _tensors(step)
            places[id(step.target)] = list(range(first, len(block.operands) + len(weights)))
    return weights, {step: places[id(step.target)] for step in block.steps}
