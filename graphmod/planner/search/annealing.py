"""Improving a placement by simulated annealing, moving clusters first and single units last."""

import math
from random import Random

from graphmod.planner.search.budget import Budget
from graphmod.planner.search.merging import coarsen
from graphmod.planner.search.problem import Placement, Problem
from graphmod.planner.search.walk import Walk

SWEEPS = 60
"""Moves tried for each unit, at each level of clusters."""
SWAPS = 0.2
"""The share of moves that exchange two units, which gets past devices too full or too busy to take one more."""
COOLING = 0.1
"""The heat at the end of a level, as a share of that at its start."""

# No one choice suits all graphs, so each cycle draws its own from these ranges.
CLUSTER = (0.05, 0.6)
"""The most time in a cluster, as a share of the peak."""
HEAT = (0.002, 0.1)
POWER = (4, 20)
"""At the coarsest level; the finest has the highest. With loads of up to 2**49 ticks, more could overflow."""
PENALTY = (1, 16)
"""The energy of overflowing by a whole device."""


def cycle(problem: Problem, placement: Placement, random: Random, budget: Budget) -> Placement:
    """Cluster the units of each device, then anneal at each level of clusters, cooler as they get finer."""
    scale, devices = max(1, *problem.loads(placement)), problem.to_nodes(placement)
    levels = _levels(problem, devices, _between(random, *CLUSTER) * scale, random, budget)
    power, penalty = _between(random, *POWER), _between(random, *PENALTY) / (problem.capacity or 1)
    # Where each device has many clusters, each changes the energy less.
    heat = _between(random, *HEAT) * min(1, 8 * problem.devices / len(levels[-1]))
    sweeps = min(SWEEPS, budget.left / sum(_steps_a_move(level) * len(level) for level in levels))
    bests = []
    for depth, level in reversed(list(enumerate(levels))):
        moves = max(0, math.ceil(sweeps * len(level)))
        walk = Walk(level, level.from_nodes(devices), scale, power if depth else POWER[1], penalty)
        _anneal(walk, moves, heat, random)
        bests.append((walk.score, level.to_nodes(walk.best)))
        # The end of a walk often sends less than its best, and a finer level can even out the loads.
        devices = level.to_nodes(walk.best if walk.overfull else walk.place)
        budget.spend(moves * _steps_a_move(level) + 2 * level.size + 100)
        heat *= COOLING ** (1 / len(levels)) / 2
    return problem.from_nodes(min(bests)[1])


def _levels(problem: Problem, devices: list[int], heaviest: float, random: Random, budget: Budget) -> list[Problem]:
    """`problem`, then ever coarser ones, each about half the size of the last."""
    levels, finer = [problem], problem
    while not budget.spent:
        coarser = coarsen(finer, finer.from_nodes(devices), heaviest, random)
        budget.spend(4 * finer.size)
        if len(coarser) > 0.95 * len(finer):
            break
        if len(coarser) <= 0.6 * len(levels[-1]):
            levels.append(coarser)
        finer = coarser
    return levels


def _between(random: Random, low: float, high: float) -> float:
    return low * math.pow(high / low, random.random())


def _steps_a_move(problem: Problem) -> float:
    return 2.5 + 0.2 * problem.size / len(problem)


def _anneal(walk: Walk, moves: int, heat: float, random: Random) -> None:
    problem, place, draw = walk.problem, walk.place, random.random
    size, cooling = len(problem), COOLING ** (1 / max(moves, 1))
    by_size = sorted(range(size), key=(problem.memory if walk.overfull else problem.time).__getitem__)
    for _ in range(moves):
        heat *= cooling
        rank = int(draw() * size)
        unit = by_size[rank]
        low, high = walk.span(unit)
        if low == high:
            continue
        old, allowance = place[unit], -heat * math.log(1 - draw())
        if draw() < SWAPS:
            partner = by_size[rank - int(size ** draw())]  # Most often one of much the same size.
            if low <= place[partner] <= high and place[partner] != old:
                _try_swap(walk, unit, partner, allowance)
            continue
        pairs = walk.pairs[unit]
        new = place[pairs[int(draw() * len(pairs))][0]] if pairs and draw() < 0.8 else old
        if new == old or not low <= new <= high:
            new = low + int(draw() * (high - low))
            new += new >= old
        rise, left, joined = walk.weigh(unit, new)
        if rise <= allowance:
            walk.move(unit, new, left, joined)
            walk.keep_if_best()


def _try_swap(walk: Walk, unit: int, partner: int, allowance: float) -> None:
    old, new = walk.place[unit], walk.place[partner]
    loads = walk.loads[new], walk.loads[old]
    first, left, joined = walk.weigh(unit, new)
    walk.move(unit, new, left, joined)
    low, high = walk.span(partner)
    if low <= old <= high:
        second, left, joined = walk.weigh(partner, old)
        if first + second <= allowance:
            walk.move(partner, old, left, joined)
            walk.keep_if_best()
            return
    walk.move(unit, old, *loads)
