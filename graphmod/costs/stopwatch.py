"""Timing short pieces of work on a device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from graphmod.devices import CPU

_PATIENCE = 0.02  # Seconds, after which two more runs than the first are enough.


def wait_for(*devices: torch.device) -> None:
    for device in devices:
        if device != CPU:
            torch.accelerator.synchronize(device)


def time_call(work: Callable[[], Any], *devices: torch.device, runs: int | None = None) -> float:
    """The median seconds, after one run to warm up. Work that ranks do together needs a fixed number of `runs`."""
    work()
    wait_for(*devices)
    times: list[float] = []
    while len(times) < (runs or 3) or (runs is None and len(times) < 9 and sum(times) < _PATIENCE):
        start = time.perf_counter()
        work()
        wait_for(*devices)
        times.append(time.perf_counter() - start)
    return max(1e-9, statistics.median(times))
