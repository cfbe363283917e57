"""A device's graphs, and the surroundings in which one is captured."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from graphmod.calls.randomness import RandomStream, Seed
from graphmod.replay.streams import streams_of
from graphmod.sharding.transfers import on_streams

Result = TypeVar("Result")


def graph_class(device: torch.device) -> Any:
    """`torch.cuda.CUDAGraph` for a GPU, or None if the device has nothing like it."""
    return getattr(torch.get_device_module(device), f"{device.type.upper()}Graph", None)


def free_bytes(device: torch.device) -> int:
    """With what the allocator has in its cache."""
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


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
    graph, collects = graph_class(device)(), gc.isenabled()
    gc.disable()  # Freeing another graph would end the capture.
    try:
        graph.capture_begin(capture_error_mode="thread_local")  # Other workers go on meanwhile.
        try:
            result = function()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    finally:
        if collects:
            gc.enable()
    return graph, result
