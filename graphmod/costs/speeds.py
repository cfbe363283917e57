"""Measuring how much slower each worker's device is than the others."""

import os
import platform
from collections.abc import Callable, Hashable, Sequence

import torch

from graphmod.devices import CPU

_NOISE = 1.2  # Times that differ by less than this factor count as equal.
_MOST_ROUNDS = 10


def identity(device: torch.device) -> Hashable:
    """Equal for workers on the very same device. On the CPU, that is as many threads on the same cores."""
    if device != CPU:
        return platform.node(), str(device), os.environ.get("CUDA_VISIBLE_DEVICES")
    cores = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
    return platform.node(), torch.get_num_threads(), cores


def _levelled(times: dict[Hashable, float]) -> dict[Hashable, float]:
    """Each time gives way to the least that is within noise of it."""
    level, levels = 0.0, {}
    for key in sorted(times, key=times.__getitem__):
        levels[key] = level = times[key] if times[key] > level * _NOISE else level
    return levels


def best_times(identities: Sequence[Hashable], time_all: Callable[[], Sequence[float]]) -> list[float]:
    """For each worker. `time_all` times the same work once on each.

    Disturbances only ever add time, so a difference counts only if it remains between the best of many rounds.
    """
    best = dict.fromkeys(identities, float("inf"))
    for _ in range(_MOST_ROUNDS):
        for key, seconds in zip(identities, time_all(), strict=True):
            best[key] = min(best[key], seconds)
        if len(set((levels := _levelled(best)).values())) == 1:
            break
    return [levels[key] for key in identities]
