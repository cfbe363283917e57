"""Doing something at a point of the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Action = Callable[[bool], None]  # It is told whether any gradient has come.


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, action: Action, before: torch.Tensor | None, *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.action = action
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.action(any(grad is not None for grad in grads))
        return None, None, *grads


def in_backward(
    action: Action, tensors: Sequence[torch.Tensor], before: torch.Tensor | None = None
) -> Sequence[torch.Tensor]:
    """The same values, whose backward calls `action`. It then also goes on to `before`, with no gradient."""
    return _InBackward.apply(action, before, *tensors) if tensors else ()
