"""What a test can measure on the simulated devices, and the faults it can give them."""

from contextlib import contextmanager

import torch

from .backend import DEVICES, device_index
from .library import native
from .replay import recorded


def peaks():
    """The most bytes each device has held since the last `reset()`."""
    return [torch.accelerator.max_memory_allocated(index) for index in range(len(DEVICES))]


def live():
    """The bytes each device holds now."""
    return [torch.accelerator.memory_allocated(index) for index in range(len(DEVICES))]


def moved():
    """The bytes copied since the last `reset()`, such as {"cpu->sim:0": 64}. Unused links are left out."""
    return _by_link(native().sim_moved)


def copies(side_streams=False):
    """The number of copies since the last `reset()`, keyed like `moved()`.

    With `side_streams`, only those made while the source's current stream was not its default one. For a copy from the
    CPU it is the target's stream that counts, as on CUDA.
    """
    return _by_link(native().sim_side_stream_copies if side_streams else native().sim_copies)


def _by_link(read):
    endpoints = list(enumerate([*DEVICES, "cpu"]))
    return {
        f"{source_name}->{target_name}": count
        for source, source_name in endpoints
        for target, target_name in endpoints
        if (count := read(source, target))
    }


def host_waits():
    """How many times since the last `reset()` a CUDA host would have waited for a device, on any thread."""
    return sum(host_wait_causes().values())


def host_wait_causes():
    """`host_waits()` by cause, such as {"aten::nonzero": 1, "copy to host": 2, "synchronize stream": 1}."""
    lines = (line.partition(" ") for line in native().sim_host_waits().decode().splitlines())
    return {cause: int(count) for count, _, cause in lines}


def launches():
    """The kernels and copies that the host has issued since the last `reset()`, to run or to be recorded.

    A replay issues none, and nor do views or `empty`.
    """
    return native().sim_launches()


def replays():
    """How many times a graph has been replayed since the last `reset()`."""
    return native().sim_replays()


def captures():
    """How many captures have ended well since the last `reset()`."""
    return native().sim_captures()


def graphs():
    """The graphs that have been captured since the last `write_off()` and are neither reset nor gone, oldest first."""
    return list(recorded.values())


def reset():
    """Forget the copies, launches, captures, replays and waits, and bring each peak down to what is live."""
    native().sim_reset_counts()
    for index in range(len(DEVICES)):
        torch.accelerator.reset_peak_memory_stats(index)


def write_off():
    """Start every count from zero. Tensors that exist now stay usable, and are never counted again."""
    native().sim_write_off()
    recorded.clear()
    reset()


@contextmanager
def capacity(nbytes, devices=None):
    """Limit each of `devices` (all by default) to `nbytes`, counting what it already holds."""
    indices = {device_index(device) for device in (DEVICES if devices is None else devices)}
    previous = {index: native().sim_exchange_capacity(index, int(nbytes)) for index in indices}
    try:
        yield
    finally:
        for index, limit in previous.items():
            native().sim_exchange_capacity(index, limit)


@contextmanager
def broken_link(source, target):
    """Make direct copies from `source` to `target` silently yield zeros, as faulty peer access does on some hosts.

    The opposite direction, and the route through the CPU, still work.
    """
    link = device_index(source), device_index(target)
    previous = native().sim_exchange_broken(*link, True)
    try:
        yield
    finally:
        native().sim_exchange_broken(*link, previous)
