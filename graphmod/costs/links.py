"""Measuring the links between devices, and between ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from graphmod.costs.stopwatch import time_transfer
from graphmod.distributed.world import World
from graphmod.planner.hardware import Cluster
from graphmod.sharding.transfers import move

Probes = dict[str, Callable[[], float]]  # What gives the seconds, by the name to keep them under.
_SMALL, _LARGE = 64, 16 << 20


def _copy(source: torch.device, target: torch.device, size: int) -> float:
    tensor = torch.zeros(size, dtype=torch.uint8, device=source)
    return time_transfer(lambda: move(tensor, target), 9, source, target)


def _sum(world: World, ranks: tuple[int, ...], size: int) -> float:
    """Half of an all-reduce, which is a sum and a gather."""
    group: Any = world.group(ranks, "data")
    if world.rank not in ranks:
        return 1.0
    tensor = torch.zeros(size // 4, dtype=torch.float32, device=world.device)
    return time_transfer(lambda: dist.all_reduce(tensor, group=group), 21 if size == _SMALL else 5, world.device) / 2


class Links:
    """The probes for a cluster's links, and the figures that follow from their results."""

    def __init__(self, cluster: Cluster, world: World | None, most_bytes: int) -> None:
        self._large = min(_LARGE, max(1024, most_bytes) // 4 * 4)
        self._timers: dict[str, tuple[str, Callable[[int], float], int]] = {}
        hardware = cluster.hardware
        if world:
            size = hardware.devices // hardware.machines
            for kind, ranks in (("link", world.ranks[:size]), ("network", world.ranks[::size])):
                if len(ranks) > 1:
                    self._timers[kind] = (f"{kind} of {len(ranks)}", functools.partial(_sum, world, ranks), len(ranks))
        elif len(names := list(dict.fromkeys(cluster.devices))) > 1:
            ends = torch.device(names[0]), torch.device(names[-1])
            self._timers["link"] = (f"link {ends[0]} to {ends[1]}", functools.partial(_copy, *ends), 0)

    def probes(self) -> Probes:
        timers, sizes = self._timers.values(), (_SMALL, self._large)
        return {f"{name}, {size} B": functools.partial(timer, size) for name, timer, _ in timers for size in sizes}

    def figures(self, seconds: dict[str, float]) -> dict[str, float]:
        """Fields of `Hardware`. This inverts `Cluster.collective`."""
        figures = {}
        for kind, (name, _, ranks) in self._timers.items():
            small, large = seconds[f"{name}, {_SMALL} B"], seconds[f"{name}, {self._large} B"]
            sent = self._large * (1 - 1 / ranks if ranks else 1)
            figures[f"{kind}_latency"] = small / max(1, (ranks - 1).bit_length())
            figures[f"{kind}_bandwidth"] = sent / max(large - small, large / 10)
        return figures
