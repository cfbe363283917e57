"""Copying tensors between devices, differentiably."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from graphmod import internals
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
    return tensor.to(device, non_blocking=tensor.is_cpu)  # The host never waits to send, pinned or not.


@functools.cache
def _copy_stream(device: torch.device, source: torch.device, target: torch.device) -> torch.Stream:
    """A copy holds up a stream at each end. With two for each link, it waits for no copy on another link."""
    return torch.Stream(device)


@contextlib.contextmanager
def on_streams(streams: Sequence[torch.Stream]) -> Iterator[None]:
    """Make each the current one of its device. A stream's own `with` keeps state in it, which threads cannot share."""
    if not streams:
        yield
        return
    earlier = [torch.accelerator.current_stream(stream.device) for stream in streams]
    with torch.accelerator.device_index(streams[-1].device_index):
        try:
            for stream in streams:
                torch.accelerator.set_stream(stream)
            yield
        finally:
            for stream in earlier:
                torch.accelerator.set_stream(stream)


def ready_event(tensor: torch.Tensor) -> torch.Event | None:
    """Marks the end of the work that has been queued for a tensor, if it is on an accelerator."""
    return None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device).record_event()


class _CopyOnStreams(torch.autograd.Function):
    """Between two accelerators, PyTorch would make each one's current stream wait for all that the other has queued."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, device: torch.device, ready: torch.Event | None) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.source = tensor.device
        sending, receiving = _copy_stream(ctx.source, ctx.source, device), _copy_stream(device, ctx.source, device)
        reader = torch.accelerator.current_stream(device)
        sending.wait_event(ready or torch.accelerator.current_stream(tensor.device).record_event())
        with on_streams([receiving, sending]):
            result = tensor.to(device, non_blocking=True)
        reader.wait_stream(receiving)
        tensor.record_stream(sending)
        result.record_stream(reader)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        return None if grad is None else transfer(grad, ctx.source), None, None


def transfer(tensor: torch.Tensor, device: torch.device, ready: torch.Event | None = None) -> torch.Tensor:
    """As `move`, on copy streams in both passes, so that neither device's kernels wait for the other's.

    The copy starts at the event `ready`, or else after all that the source has queued.
    """
    source = tensor.device
    if source == device:
        return tensor
    plain = tensor.layout is torch.strided and not tensor.is_nested and not internals.in_transform()
    lazy = internals.is_lazy_view(tensor)  # On such a view, PyTorch's `record_stream` corrupts the heap.
    if source.type == device.type and plain and not lazy and _works_both_ways(source, device):
        return _CopyOnStreams.apply(tensor, device, ready)
    return move(tensor, device)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one, for code that names no index."""
    return contextlib.nullcontext() if device.index is None else torch.accelerator.device_index(device.index)
