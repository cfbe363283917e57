"""Telling from measured times which workers' devices really differ in speed."""

import os
import platform
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from graphmod.costs.store import model_of
from graphmod.devices import CPU

# The factors by which times must differ to count: on devices of two models, and on two devices of one.
_NOISE, _SAME_MODEL_NOISE = 1.1, 1.7
_MOST_ROUNDS = 10


class Identity(NamedTuple):
    model: Hashable
    place: Hashable  # Equal for workers on the very same device.


def identity(device: torch.device) -> Identity:
    if device != CPU:
        return Identity(model_of(device), (platform.node(), str(device), os.environ.get("CUDA_VISIBLE_DEVICES")))
    cores = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
    return Identity((platform.machine(), torch.get_num_threads()), (platform.node(), cores))


def _levelled(times: dict[Identity, float]) -> dict[Identity, float]:
    """Each time gives way to a lesser one that is within noise of it."""
    leaders: list[Identity] = []
    levels: dict[Identity, float] = {}
    for key in sorted(times, key=times.__getitem__):
        twins = [each for each in leaders if each.model == key.model and times[key] <= times[each] * _SAME_MODEL_NOISE]
        if twins:
            levels[key] = levels[twins[0]]
        else:
            levels[key] = next((level for level in levels.values() if times[key] <= level * _NOISE), times[key])
            leaders.append(key)
    return levels


def best_times(identities: Sequence[Identity], time_all: Callable[[], Sequence[float]]) -> list[float]:
    """For each worker. `time_all` times the same work on each.

    Disturbances only ever add time, so a difference counts only if it remains between the best of many rounds.
    """
    best = dict.fromkeys(identities, float("inf"))
    for _ in range(_MOST_ROUNDS):
        for key, seconds in zip(identities, time_all(), strict=True):
            best[key] = min(best[key], seconds)
        if len(set((levels := _levelled(best)).values())) == 1:
            break
    return [levels[key] for key in identities]
