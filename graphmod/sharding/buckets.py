"""Buckets: many small tensors as one flat tensor, so that they take one copy or collective."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphmod import internals
from graphmod.sharding.transfers import on_streams, ready_event, transfer
from graphmod.tracing.specs import is_dense


def _like(tensor: torch.Tensor) -> torch.Tensor:
    if not is_dense(tensor):
        return torch.empty(0 if tensor.is_nested else tensor.shape, device="meta")
    with internals.no_function_modes():
        return torch.empty_like(tensor, device="meta")


class Packed(NamedTuple):
    flat: torch.Tensor
    ready: torch.Event | None


class Bucket:
    """The layout of some tensors of one dtype in a flat one. Each keeps the order of its dimensions in memory."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._likes = [_like(tensor) for tensor in tensors]
        self._contiguous = all(like.is_contiguous() for like in self._likes)
        self._sizes = [like.numel() for like in self._likes]

    def pack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A new flat tensor. It is not differentiable."""
        if self._contiguous and len(tensors) > 1:
            return internals.flatten_tensors(tensors)
        flat = torch.empty(sum(self._sizes), dtype=tensors[0].dtype, device=tensors[0].device)
        internals.copy_tensors(self.views(flat), tensors)
        return flat

    def views(self, flat: torch.Tensor) -> Sequence[torch.Tensor]:
        if self._contiguous:
            return internals.unflatten_tensors(flat, self._likes)
        parts = zip(flat.split(self._sizes), self._likes, strict=True)
        return [part.as_strided(like.shape, like.stride()) for part, like in parts]

    def unpack(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Like `views`, but each counts its own writes."""
        return [view.data for view in self.views(flat)]

    def prepare(self, tensors: Sequence[torch.Tensor]) -> Packed:
        """Get tensors ready to be copied. Those copies then wait for nothing that their device is given later."""
        with torch.no_grad():
            flat = tensors[0].detach() if len(tensors) == 1 else self.pack(tensors)
        return Packed(flat, ready_event(flat))

    def send(self, packed: Packed, device: torch.device) -> list[torch.Tensor]:
        """The tensors on a device, through one transfer."""
        flat = transfer(packed.flat, device, packed.ready)
        return [flat] if len(self._likes) == 1 else self.unpack(flat)

    def copy(self, tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        """New tensors with the same values."""
        if len(tensors) == 1 and tensors[0].device == device:
            return [tensors[0].detach().clone()]
        return self.send(self.prepare(tensors), device)

    def sum(self, terms: Sequence[Sequence[torch.Tensor | None]], device: torch.device) -> list[torch.Tensor | None]:
        """Add up several workers' gradients on `device`, in their order, so that the sum repeats to the last bit."""
        dense = all(grad is not None and grad.layout is torch.strided for grads in terms for grad in grads)
        in_place = len(terms) == 1 and dense and terms[0][0].device == device  # type: ignore[union-attr]
        if len(self._likes) == 1 or in_place or not dense or torch.is_grad_enabled():
            return [_sum(column, device) for column in zip(*terms, strict=True)]
        total: Any = None
        for grads in terms:
            flat = transfer(self.pack(grads), device)  # type: ignore[arg-type]
            total = flat if total is None else total.add_(flat)
        return list(self.unpack(total))


def _sum(grads: Sequence[torch.Tensor | None], device: torch.device) -> torch.Tensor | None:
    """One from another device comes first, since its copy can take the others in place."""
    present = [grad for grad in grads if grad is not None]
    if not present:
        return None
    first, *others = sorted(present, key=lambda grad: (grad.is_sparse, grad.device == device))
    total, private = transfer(first, device), first.device != device
    for grad in others:
        if private and total.layout is torch.strided and not torch.is_grad_enabled():
            total.add_(transfer(grad, device))
        else:
            total, private = total + transfer(grad, device), True
    return total


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bucket: Bucket, packed: Any, devices: Sequence[torch.device], *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.bucket, ctx.owner, ctx.count = bucket, tensors[0].device, len(tensors)
        ctx.streams = [torch.accelerator.current_stream(each) for each in {*devices, ctx.owner} if each.type != "cpu"]
        copies = [tensors[0].new_empty(0)]  # Autograd gives a node the stream of its first result.
        for device in devices:
            copies += [each.detach() for each in tensors] if device == ctx.owner else bucket.send(packed, device)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: torch.Tensor | None) -> Any:
        terms = [grads[start : start + ctx.count] for start in range(0, len(grads), ctx.count)]
        with on_streams(ctx.streams):  # Each gradient was made on the stream that forward used.
            return None, None, None, *ctx.bucket.sum(terms, ctx.owner)


def broadcast(
    bucket: Bucket, tensors: Sequence[torch.Tensor], packed: Packed | None, devices: Sequence[torch.device]
) -> list[Sequence[torch.Tensor]]:
    """The tensors on each device. Backward is a reduce: the copies' gradients are summed where the tensors are.

    They need to be `packed` only if some device is not theirs.
    """
    if tensors[0].requires_grad and torch.is_grad_enabled() and list(devices) != [tensors[0].device]:
        copies = _Broadcast.apply(bucket, packed, devices, *tensors)[1:]
        return [copies[start : start + len(tensors)] for start in range(0, len(copies), len(tensors))]
    return [tensors if device == tensors[0].device or not packed else bucket.send(packed, device) for device in devices]


def fan_out(tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    """One alias for each of several readers. Autograd would add their gradients as they arrive, in any order."""
    if count < 3 or not tensor.requires_grad:
        return [tensor] * count
    return [copies[0] for copies in broadcast(Bucket([tensor]), [tensor], None, [tensor.device] * count)]
