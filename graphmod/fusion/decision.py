"""Whether a block is fused for given values: at a call, or ahead of one for a diagram."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphmod import internals
from graphmod.fusion import costs, forms
from graphmod.fusion.batched import Batched
from graphmod.fusion.blocks import Block
from graphmod.ir.steps import Step


def weight_slots(block: Block) -> tuple[list[tuple[Step, str, str]], dict[Step, list[int]]]:
    """Each weight as a step that has it, its table and its name; and each step's places among the block's inputs."""
    slots, places = list[tuple[Step, str, str]](), dict[int, list[int]]()
    for step in block.steps:
        if id(step.target) not in places:
            own = forms.weight_places(step.target) if isinstance(step.target, nn.Module) else []
            first = len(block.operands) + len(slots)
            places[id(step.target)] = list(range(first, first + len(own)))
            slots += [(step, table, name) for table, name in own]
    return slots, {step: places[id(step.target)] for step in block.steps}


def decide(
    block: Block, targets: dict[Step, Any], inputs: Sequence[Any], device: torch.device, *, grad: bool
) -> Batched | None:
    """The block made ready for these operands and weights, if it can take them and that gains on the device."""
    prices = costs.prices_on(device)
    sizes = {ref: getattr(value, "nbytes", 0) for ref, value in zip(block.operands, inputs, strict=False)}
    if any(isinstance(each, Tensor) and each.numel() == 0 for each in inputs):
        return None
    if costs.gain(block, prices, lambda ref: sizes.get(ref, 0), grad=grad) <= 0:
        return None
    try:
        with internals.outside_dispatch_modes(), torch.no_grad():
            batched = Batched(block, targets, weight_slots(block)[1], inputs)
            if costs.gain(block, prices, batched.sizes.__getitem__, grad=grad) <= 0:
                return None
            batched.confirm()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # If the steps themselves cannot take these values, they will say so.
        return None
    return batched


def would_fuse(block: Block, operands: Sequence[Any] | None, device: torch.device) -> bool:
    """For `operands` on the meta device, which stands for `device`. With None, whether it would for some."""
    if block.slices:
        return operands is None or isinstance(operands[0], Tensor)
    weights = [vars(step.target)[table][name] for step, table, name in weight_slots(block)[0]]
    if any(map(nn.parameter.is_lazy, weights)):
        return False
    grad = any(getattr(each, "requires_grad", False) for each in (*weights, *(operands or ())))
    if operands is None:
        return costs.gain(block, costs.prices_on(device), grad=grad) > 0
    blanks = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in weights]
    targets = {step: step.target for step in block.steps}
    return decide(block, targets, [*operands, *blanks], device, grad=grad) is not None
