"""Copying tensors between devices, differentiably."""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from graphmod.devices import CPU

# For each pair of accelerators that has been tried, whether a direct copy arrives.
_link_works: dict[tuple[torch.device, torch.device], bool] = {}


def _check_link(source: torch.device, target: torch.device) -> bool:
    """On some hosts a copy between two GPUs yields zeros and no error, as when an IOMMU blocks peer access."""
    pattern = torch.arange(1, 65, dtype=torch.float32, device=CPU)
    works = torch.equal(pattern.to(source).to(target).cpu(), pattern)
    if not works:
        warnings.warn(
            f"a direct copy from {source} to {target} does not arrive intact, so graphmod sends it through the host."
            " That is slower. Look at the machine's IOMMU and PCI ACS settings.",
            RuntimeWarning,
            stacklevel=2,
        )
    _link_works[source, target] = works
    return works


def check_links(devices: Iterable[torch.device]) -> None:
    """Try every link between these devices anew."""
    for source, target in itertools.permutations([device for device in dict.fromkeys(devices) if device != CPU], 2):
        _check_link(source, target)


def _works_both_ways(source: torch.device, target: torch.device) -> bool:
    """The gradient of a copy travels the other way."""
    pairs = ((source, target), (target, source))
    return all(_link_works[pair] if pair in _link_works else _check_link(*pair) for pair in pairs)


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor itself if it is there already. The copy is ordered after the work on both devices' current streams."""
    source = tensor.device
    if source == device:
        return tensor
    if source.type == device.type and not _works_both_ways(source, device):
        tensor = tensor.cpu()
    return tensor.to(device)


class _BroadcastAndReduce(torch.autograd.Function):
    """Autograd would add the gradients as they arrive. A fixed order makes the sum repeat to the last bit."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, devices: Sequence[torch.device]) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.owner = tensor.device
        return tuple(move(tensor.detach(), device) for device in devices)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        total = None
        for grad in grads:
            if grad is not None:
                total = move(grad, ctx.owner) if total is None else total + move(grad, ctx.owner)
        return total, None


def broadcast(tensor: torch.Tensor, devices: Sequence[torch.device]) -> Sequence[torch.Tensor]:
    """The tensor on each device. In backward, the copies' gradients are summed where it is."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _BroadcastAndReduce.apply(tensor, devices)
    return [move(tensor, device) for device in devices]
