"""Timing short pieces of work on a device, so that other programs on the machine count as little as can be."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from graphmod.devices import CPU

_PATIENCE = 0.007  # Seconds, after which there are runs enough.


def _run(work: Callable[[], Any], devices: tuple[torch.device, ...]) -> tuple[float, float]:
    """Seconds on the clock, and those that this process has computed for."""
    start, computed = time.perf_counter(), time.process_time()
    work()
    for device in devices:
        if device != CPU:
            torch.accelerator.synchronize(device)
    return time.perf_counter() - start, time.process_time() - computed


def time_work(work: Callable[[], Any], device: torch.device, *, best: bool = False) -> float:
    """The typical or the `best` seconds after a run to warm up. On the CPU, waiting for a core is left out."""
    _run(work, (device,))
    times: list[float] = []
    while len(times) < 7 and (best or sum(times) < _PATIENCE):
        clock, computed = _run(work, (device,))
        times.append(computed if device == CPU and 0 < computed < clock else clock)
    return max(1e-9, min(times)) if best else typical(times)


def typical(times: list[float]) -> float:
    """A step adds up slow runs too, so this is a mean, in which no outlier counts for more than twice the median."""
    limit = 2 * statistics.median_low(times)
    return max(1e-9, statistics.mean(min(each, limit) for each in times))


def time_once(work: Callable[[], Any]) -> float:
    """The seconds of work on the host that cannot be repeated."""
    return min(_run(work, ()))


def time_transfer(work: Callable[[], Any], runs: int, *devices: torch.device) -> float:
    """The lower quartile of a fixed number of runs, which ranks can make together."""
    times = sorted([_run(work, devices)[0] for _ in range(runs + 1)][1:])
    return max(1e-9, times[runs // 4])


def is_calm() -> bool:
    """Whether this process gets a core whenever it wants one."""
    clock, computed = _run(lambda: sum(range(2_000_000)), ())
    return clock < 1.25 * computed
