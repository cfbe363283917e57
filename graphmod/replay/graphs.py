"""A device's graphs, and the surroundings in which one is captured."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from graphmod import internals
from graphmod.calls.randomness import RandomStream, Seed
from graphmod.replay.streams import streams_of
from graphmod.sharding.transfers import on_streams

Result = TypeVar("Result")
_failed: list[Any] = []  # The allocator of pinned memory still points to each of these graphs.


def graph_class(device: torch.device) -> Any:
    """`torch.cuda.CUDAGraph` for a GPU, or None if the device has nothing like it."""
    return getattr(torch.get_device_module(device), f"{device.type.upper()}Graph", None)


def free_bytes(device: torch.device) -> int:
    """It empties the allocator's cache first: a graph's own pool cannot draw on that. Call it `aside`."""
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device)[0]


@contextlib.contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """On the stream that graphs are captured from, in order with the current one.

    Random numbers come from a stream of their own. That locks the generators, so one thread at a time is in here.
    """
    current, own = torch.accelerator.current_stream(device), streams_of(device)[0]
    with RandomStream(Seed(lambda: 0), device), torch.autograd.set_multithreading_enabled(False):
        own.wait_stream(current)
        try:
            with on_streams([own]):
                yield
        finally:
            current.wait_stream(own)


def captured(device: torch.device, function: Callable[[], Result]) -> tuple[Any, Result]:
    """A graph of what `function` launches, and its result, which has numbers only after a replay. Call it `aside`."""
    graph, pool, collects = graph_class(device)(), torch.get_device_module(device).graph_pool_handle(), gc.isenabled()
    torch.accelerator.empty_cache()  # During a capture the allocator cannot do that when it runs short.
    gc.disable()  # Freeing another graph would end the capture.
    try:
        with internals.own_workspaces(device):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # Other workers go on meanwhile.
            try:
                return graph, function()
            finally:
                _end(graph, device, pool)
    finally:
        if collects:
            gc.enable()


def _end(graph: Any, device: torch.device, pool: Any) -> None:
    """If a capture was invalidated, PyTorch leaves its allocators and the generator as they are during one."""
    try:
        graph.capture_end()
    except RuntimeError:
        _failed.append(graph)
        internals.leave_pool(device, pool)
        other = graph_class(device)()
        other.capture_begin(capture_error_mode="thread_local")
        torch.ones(1, device=device)
        other.capture_end()
        raise
