"""Greedy first placements, which ignore transfers."""

from bisect import bisect_right, insort
from collections.abc import Sequence

from graphmod.planner.search.problem import Placement, Problem

HALVINGS = 12


def pack_memory(problem: Problem) -> Placement:
    """A placement that is likely to fit."""
    return _pack(problem, problem.memory, problem.capacity)


def pack_time(problem: Problem) -> Placement:
    """A placement with even times, which suits independent units of very different sizes."""
    low, high = problem.floor, 2 * problem.floor
    for _ in range(HALVINGS):
        limit = (low + high) // 2
        placement = _pack(problem, problem.time, limit)
        last = sum(time for time, device in zip(problem.time, placement, strict=True) if device == problem.devices - 1)
        low, high = (low, limit) if last <= limit else (limit, high)
    return _pack(problem, problem.time, high)


def _pack(problem: Problem, sizes: Sequence[float], capacity: float) -> Placement:
    """Fill one device after another with the largest ready unit that fits. The last takes the rest, fit or not."""
    waiting = [len(others) for others in problem.predecessors]
    ready = sorted((sizes[unit], unit) for unit, others in enumerate(waiting) if not others)
    placement = [problem.devices - 1] * len(problem)
    for device in range(problem.devices - 1):
        room = capacity
        while fitting := bisect_right(ready, (room, len(problem))):
            size, unit = ready.pop(fitting - 1)
            placement[unit] = device
            room -= size
            for other in problem.successors[unit]:
                waiting[other] -= 1
                if not waiting[other]:
                    insort(ready, (sizes[other], other))
    return placement
