"""Bundles: small values on their way from one pass to another device of the process, as one copy."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from graphmod.planner.buckets import coalesce
from graphmod.planner.schedule import Message
from graphmod.sharding.buckets import Bucket
from graphmod.sharding.redistribute import Rows


class Bundle:
    """The first of its `messages` carries all their tensors, flat."""

    def __init__(self, messages: Sequence[Message], tensors: Sequence[torch.Tensor]) -> None:
        self.messages, self.bucket = messages, Bucket(tensors)
        self.reached = [False] * len(messages)  # Which have a gradient in the present backward.

    def pack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return _Pack.apply(self, *tensors)

    def unpack(self, flat: torch.Tensor) -> dict[Message, torch.Tensor]:
        return dict(zip(self.messages, _Unpack.apply(self, flat), strict=True))


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bundle: Bundle, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.bundle = bundle
        return bundle.bucket.pack(tensors)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(ctx.bundle.messages))
        pairs = zip(ctx.bundle.bucket.views(grad), ctx.bundle.reached, strict=True)
        return None, *[part if reached else None for part, reached in pairs]


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bundle: Bundle, flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.bundle = bundle
        return tuple(view.data for view in bundle.bucket.views(flat))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, torch.Tensor | None]:
        ctx.bundle.reached = [grad is not None for grad in grads]
        if (some := next((grad for grad in grads if grad is not None), None)) is None:
            return None, None
        pairs = zip(grads, ctx.bundle.messages, strict=True)
        filled = [some.new_zeros(each.shape) if grad is None else grad.to_dense() for grad, each in pairs]
        return None, torch.cat([grad.reshape(-1) for grad in filled])


def bundles(outgoing: Sequence[tuple[Message, Any]]) -> list[list[int]]:
    """The places of the messages that travel together, or alone."""

    def kind(message: Message, value: Any) -> Hashable:
        if not isinstance(message, Rows) or value.is_cpu or value.device == message.device or not value.is_contiguous():
            return message
        return message.target, message.receiver, value.device, value.dtype, value.requires_grad

    sizes = [value.nbytes if isinstance(message, Rows) else 0 for message, value in outgoing]
    return coalesce([kind(*pair) for pair in outgoing], sizes)
