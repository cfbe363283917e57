"""What fusing a block saves: the host's time for each call that is left out, less the copies that stacking makes.

The figures are fixed, and not measured at run time, so that a call rounds alike in every run and on every rank.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from graphmod.fusion import forms
from graphmod.fusion.blocks import Block, Group
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref

Sizes = Callable[[Ref], int]  # The bytes of a value.


class Call(NamedTuple):
    """In microseconds, for forward and backward together."""

    single: float  # One node's, on next to no data.
    batched: float  # What a group's takes beyond that, for the views around it and a more general kernel.


class Prices(NamedTuple):
    operation: Call
    linear: Call
    convolution: Call
    pointwise: Call  # Convolutions of size 1 on different values. A CPU loops over their groups.
    normalisation: Call
    weight: float  # Microseconds for a kilobyte that is stacked, with its gradient.
    value: float  # The same for an operand or result, and for a value that stacking makes too large for the cache.


# Fitted to the times of several hundred random blocks, fused and not, and rounded against fusing.
_ON_CPU = Prices(Call(10, 22), Call(27, 50), Call(50, 180), Call(22, 180), Call(55, 120), weight=0.36, value=0.15)
# These follow the usual cost of a launch, and have not been measured. Copies are priced high, as they take memory too.
_ON_ACCELERATOR = Prices(
    Call(18, 22), Call(60, 50), Call(110, 180), Call(110, 180), Call(70, 120), weight=0.04, value=0.04
)
_TENSOR = 4.0  # Stacking one, or taking it out of a stack.
_ENTRY = 80.0  # The check on entry.
_APART = 170.0, 30.0  # A block whose results have autograd functions of their own, and each of those.
_FORWARD_SHARE = 0.35  # Of a call's price.
_CACHE = 1 << 20
_MOST_WEIGHT = 512 << 10  # Bytes in a lane. Stacked weights are kept for backward, which no plan has budgeted for.
LEAST_SLICES = 4


def prices_on(device: torch.device) -> Prices:
    return _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR


def _call(group: Group, prices: Prices) -> Call:
    step = group.steps[0]
    if forms.is_entry(step) or type(step.target) is nn.Dropout:
        return Call(0, prices.operation.batched)
    if type(step.target) in (nn.Linear, nn.Embedding):
        return prices.linear
    if hasattr(step.target, "kernel_size") and hasattr(step.target, "weight"):
        is_wider = len(set(group.columns[0])) == 1
        return prices.pointwise if math.prod(step.target.kernel_size) == 1 and not is_wider else prices.convolution
    if isinstance(step.target, nn.Module) and forms.weight_places(step.target):
        has_kernel = hasattr(step.target, "running_mean") or group.shares_module  # `vmap` takes the others apart.
        return prices.normalisation if has_kernel else prices.normalisation._replace(single=2 * prices.operation.single)
    return Call(prices.operation.single * len(forms.operations_of(step.target)), prices.operation.batched)


def _weight_bytes(step: Step) -> list[int]:
    weights = [vars(each)[table][name] for each in step.modules for table, name in forms.weight_places(each)]
    return [weight.numel() * weight.element_size() for weight in weights]


def group_gain(group: Group, prices: Prices, *, grad: bool = True) -> float:
    """Where its operands and results stay stacked, and before the price of the batched call."""
    saved, single = len(group.steps) - 1, _call(group, prices).single
    if group.shares_module:  # Each further call would read the weights again, and add to their gradients.
        single += sum(_weight_bytes(group.steps[0])) / 1024 * prices.value
    gain = saved * single * (1 if grad else _FORWARD_SHARE)
    for step in () if group.shares_module else group.steps:
        for nbytes in _weight_bytes(step):
            if nbytes > _MOST_WEIGHT:
                return -math.inf
            gain -= (_TENSOR + nbytes / 1024 * prices.weight) * (1 if grad else 0.5)
    return gain


def gain(block: Block, prices: Prices, sizes: Sizes = lambda ref: 0, *, grad: bool = True) -> float:
    """In microseconds. With no `sizes`, it is an upper bound."""
    saved, spent = -_ENTRY, _APART[0] + _APART[1] * len(block.results) if grad and not block.together else 0
    inside, results = {group.refs for group in block.groups}, set(block.results)
    copied = {column for group in block.groups for column in group.columns if len(set(column)) > 1} - inside
    for group in block.groups:
        saved += group_gain(group, prices, grad=grad)
        spent += _call(group, prices).batched
        if (nbytes := sum(map(sizes, group.refs))) > _CACHE:
            spent += nbytes / 1024 * prices.value
        if not results.isdisjoint(group.refs):
            copied.add(group.refs)
    spent += sum(_TENSOR + sizes(ref) / 1024 * prices.value for column in copied for ref in column)
    for join in block.joins:
        spent += sizes(join.step.ref) / 1024 * prices.value - len(join.group.steps) * _TENSOR / 2
    return saved - spent * (1 if grad else 0.5)
