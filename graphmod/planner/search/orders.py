"""Topological orders of the units, and the best cuts of one order into stages."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import accumulate
from random import Random

import numpy as np

from graphmod.planner.search.budget import Budget
from graphmod.planner.search.problem import Placement, Problem

SHUFFLED_ORDERS = 4


def orders(problem: Problem) -> Iterator[list[int]]:
    """Orders that keep branches together, as the graph lists them and shuffled, and one that goes layer by layer."""
    before, after = problem.predecessors, problem.successors
    rank = list(range(len(problem)))
    yield _depth_first(before, after, rank)
    yield _depth_first(after, before, [-each for each in rank])[::-1]
    yield (listed := _by_rank(problem, rank))
    depth = [0] * len(problem)
    for unit in listed:
        depth[unit] = 1 + max((depth[other] for other in before[unit]), default=0)
    yield _by_rank(problem, depth)
    random = Random(0)
    for _ in range(SHUFFLED_ORDERS // 2):
        shuffled = [random.random() for _ in rank]
        yield _depth_first(before, after, shuffled)
        yield _depth_first(after, before, shuffled)[::-1]


def _depth_first(before: list[list[int]], after: list[list[int]], rank: Sequence[float]) -> list[int]:
    """Each last unit in turn, straight after whatever it still needs."""
    order, seen = [], set()
    lasts = [unit for unit, others in enumerate(after) if not others]
    stack = [(unit, False) for unit in sorted(lasts, key=rank.__getitem__, reverse=True)]
    while stack:
        unit, ready = stack.pop()
        if ready:
            order.append(unit)
        elif unit not in seen:
            seen.add(unit)
            stack.append((unit, True))
            stack.extend((other, False) for other in sorted(before[unit], key=rank.__getitem__, reverse=True))
    return order


def _by_rank(problem: Problem, rank: Sequence[float]) -> list[int]:
    """Always the ready unit of the lowest rank."""
    waiting = [len(others) for others in problem.predecessors]
    ready = [(rank[unit], unit) for unit, others in enumerate(waiting) if not others]
    heapify(ready)
    order = []
    while ready:
        order.append(heappop(ready)[1])
        for other in problem.successors[order[-1]]:
            waiting[other] -= 1
            if not waiting[other]:
                heappush(ready, (rank[other], other))
    return order


def cut_evenly(problem: Problem, order: list[int]) -> Placement:
    """Cut `order` into stages of equal time, whatever that costs in transfers and memory."""
    placement, done, total = [0] * len(order), 0, sum(problem.time) + 1
    for unit in order:
        placement[unit] = (done + problem.time[unit] // 2) * problem.devices // total
        done += problem.time[unit]
    return placement


def cut_order(problem: Problem, order: list[int], budget: Budget, limit: int) -> Placement | None:
    """Cut `order` into the fewest stages that fit and have loads of at most `limit`. None if they are too many."""
    time = [0, *accumulate(problem.time[unit] for unit in order)]
    memory = [0.0, *accumulate(problem.memory[unit] for unit in order)]
    # As `end` advances, `sent[start]` is what the stage `order[start:end]` pays for transfers.
    sent = np.zeros(len(order) + 1, np.int64)
    elapsed = np.array(time, np.int64)
    # For each prefix of the order: its fewest stages, their peak, and where the last of them starts.
    stages, peaks, starts = np.zeros_like(sent), np.zeros_like(sent), [0] * len(sent)
    positions: list[list[int]] = [[] for _ in problem.nets]
    too_many = problem.devices + 1
    for end, unit in enumerate(order, 1):
        first = max(bisect_left(time, time[end] - limit), bisect_left(memory, memory[end] - problem.capacity))
        if first >= end:
            return None
        for index in problem.nets_of[unit]:
            (cost, units), seen = problem.nets[index], positions[index]
            sent[max(first, seen[-1] + 1 if seen else 0) : end] += cost
            seen.append(end - 1)
            if len(seen) == len(units):
                sent[first : seen[0] + 1] -= cost
        budget.spend(12 + 2 * len(problem.nets_of[unit]) + (end - first) * (12 + len(problem.nets_of[unit])) / 2500)
        loads = sent[first:end] + (time[end] - elapsed[first:end])
        counts = np.where(loads <= limit, stages[first:end], too_many)
        fewest = counts[counts.argmin()]
        reached = np.where(counts == fewest, np.maximum(loads, peaks[first:end]), problem.ceiling + 1)
        best = int(reached.argmin())
        stages[end], peaks[end], starts[end] = fewest + 1, reached[best], first + best
    if stages[-1] >= too_many:
        return None
    placement, end = [0] * len(order), len(order)
    while end:
        for unit in order[starts[end] : end]:
            placement[unit] = int(stages[end]) - 1
        end = starts[end]
    return placement
