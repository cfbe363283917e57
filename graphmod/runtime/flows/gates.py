"""The two ends of a chain of tokens, for gradients that are worked out beside autograd and then handed to it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod.runtime.flows.post import new_token
from graphmod.tables import leaves, map_type

Grads = Sequence[torch.Tensor | None]


class _Opening(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, finish: Any, passed: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.finish = finish
        return anchor.detach(), *[tensor.detach() for tensor in tensors[:passed]]

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *ctx.finish(grads)


class _Closing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, start: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.start = start
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.start()
        return None, None, *grads


def differentiated(value: Any) -> list[torch.Tensor]:
    return list({id(each): each for each in leaves(value, torch.Tensor) if each.requires_grad}.values())


def replaced(value: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Any:
    swaps = dict(zip(map(id, old), new, strict=True))
    return map_type(torch.Tensor, lambda tensor: swaps.get(id(tensor), tensor), value)


def opening(
    inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], finish: Callable[[Grads], Grads]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The first token, and stand-ins for `inputs`. Last in backward, `finish` turns their gradients into all of them.

    As every token comes from all of the tensors, asking autograd for the gradient of any one runs the whole chain.
    `finish` must not hold a token or a stand-in, or the graph would never be freed.
    """
    token, *passed = _Opening.apply(new_token(), finish, len(inputs), *inputs, *weights)
    return token, passed


def closing(token: torch.Tensor, tensors: Sequence[torch.Tensor], start: Callable[[], None]) -> Sequence[torch.Tensor]:
    """The same tensors. Backward from any of them calls `start`, and then follows the chain."""
    return _Closing.apply(token, start, *tensors) if tensors else ()
