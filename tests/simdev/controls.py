"""What a test can measure on the simulated devices, and the faults it can give them."""

from contextlib import contextmanager

import torch

from .backend import DEVICES, device_index, native


def peaks():
    """The most bytes each device has held since the last `reset()`."""
    return [torch.accelerator.max_memory_allocated(index) for index in range(len(DEVICES))]


def live():
    """The bytes each device holds now."""
    return [torch.accelerator.memory_allocated(index) for index in range(len(DEVICES))]


def moved():
    """The bytes copied since the last `reset()`, such as {"cpu->sim:0": 64}. Unused links are left out."""
    endpoints = list(enumerate([*DEVICES, "cpu"]))
    return {
        f"{source_name}->{target_name}": nbytes
        for source, source_name in endpoints
        for target, target_name in endpoints
        if (nbytes := native().sim_moved(source, target))
    }


def reset():
    """Forget the bytes moved, and bring each peak down to what is live."""
    native().sim_reset_moved()
    for index in range(len(DEVICES)):
        torch.accelerator.reset_peak_memory_stats(index)


def write_off():
    """Start every count from zero. Tensors that exist now stay usable, and are never counted again."""
    native().sim_write_off()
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
