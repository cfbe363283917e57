"""Improving a placement by simulated annealing, moving clusters first and single units last."""

import math
from collections import Counter
from random import Random

from graphmod.planner.search.budget import Budget
from graphmod.planner.search.merging import coarsen
from graphmod.planner.search.problem import Placement, Problem, Score

SWEEPS = 60
"""Moves tried for each unit, at each level of a cycle."""
POWERS = (4, 8, 16)
HEAT = (0.002, 0.1)
CLUSTER = (0.05, 0.6)
COOL = 0.1
PEN = 2.0


def cycle(problem: Problem, placement: Placement, random: Random, budget: Budget) -> Placement:
    """Cluster the units of each device, then anneal at each level of clusters, cooler as they get finer.

    The clusters, the heat and the shape of the energy are drawn afresh, as no one choice suits all graphs.
    """
    scale = max(1, *problem.loads(placement))
    heaviest = _between(random, *CLUSTER) * scale
    levels, devices = [problem], problem.to_nodes(placement)
    while not budget.spent:
        finer = levels[-1]
        coarser = coarsen(finer, finer.from_nodes(devices), heaviest, random)
        budget.spend(4 * finer.size)
        if len(coarser) > 0.95 * len(finer):
            break
        levels.append(coarser)
    chosen = [problem]
    for level in levels:
        if len(level) <= 0.6 * len(chosen[-1]):
            chosen.append(level)

    power = POWERS[int(random.random() * len(POWERS))]
    heat = _between(random, *HEAT) * min(1, 8 * problem.devices / len(chosen[-1]))
    cooling = COOL ** (1 / len(chosen)) / 2
    sweeps = min(SWEEPS, budget.left / sum(_price(level) * len(level) for level in chosen))
    for level in reversed(chosen):
        moves = max(0, math.ceil(sweeps * len(level)))
        devices = level.to_nodes(anneal(level, level.from_nodes(devices), moves, scale, heat, power, random))
        budget.spend(moves * _price(level) + 2 * level.size + 100)
        heat *= cooling
    return problem.from_nodes(devices)


def _between(random: Random, low: float, high: float) -> float:
    return low * math.pow(high / low, random.random())


def _price(problem: Problem) -> float:
    """The work of trying one move."""
    return 2 + 0.15 * problem.size / len(problem)


def anneal(
    problem: Problem, start: Placement, moves: int, scale: int, heat: float, power: int, random: Random
) -> Placement:
    """The best placement met in `moves` tries to move one unit.

    The peak ignores every device but one, so the walk follows a smooth energy instead: the sum over devices of
    `(load / scale) ** power / power`, and a penalty for memory beyond the capacity.
    """
    place, loads, usage = list(start), problem.loads(start), problem.usage(start)
    time, memory, capacity, devices = problem.time, problem.memory, problem.capacity, problem.devices
    before, after = problem.predecessors, problem.successors
    pairs, shared = _links(problem, start)
    penalty = PEN / capacity if capacity else 0.0
    best, record = start, problem.score(start)
    overflow = record.overflow
    draw, size, cooling = random.random, len(problem), COOL ** (1 / max(moves, 1))

    for _ in range(moves):
        heat *= cooling
        unit = int(draw() * size)
        old, mine = place[unit], pairs[unit]
        if before[unit] or after[unit]:
            low = max([place[other] for other in before[unit]], default=0)
            high = min([place[other] for other in after[unit]], default=devices - 1)
        else:
            low, high = 0, devices - 1
        if low == high:
            continue
        new = place[mine[int(draw() * len(mine))][0]] if mine else old
        if new == old or not low <= new <= high:
            new = low + int(draw() * (high - low))
            new += new >= old

        left, joined = loads[old] - time[unit], loads[new] + time[unit]
        for other, cost in mine:
            there = place[other]
            left += cost if there == old else -cost
            joined += -cost if there == new else cost
        for cost, others, held in shared[unit]:
            staying, waiting = held[old] - 1, held.get(new, 0)
            left += cost * ((staying > 0) - (staying < others))
            joined += cost * ((waiting < others) - (waiting > 0))
        rise = (left / scale) ** power + (joined / scale) ** power
        rise = (rise - (loads[old] / scale) ** power - (loads[new] / scale) ** power) / power
        spill = 0.0
        if need := memory[unit]:
            if (excess := usage[new] + need - capacity) > 0:
                spill = min(need, excess)
            if (excess := usage[old] - capacity) > 0:
                spill -= min(need, excess)
            rise += penalty * spill
        if rise > 0 and (rise > 20 * heat or draw() > math.exp(-rise / heat)):
            continue

        place[unit], loads[old], loads[new] = new, left, joined
        usage[old] -= need
        usage[new] += need
        for _, _, held in shared[unit]:
            held[old] -= 1
            held[new] = held.get(new, 0) + 1
        if spill:
            overflow = overflow + spill if max(usage) > capacity else 0.0
        if overflow < record.overflow or (overflow == record.overflow and joined < record.peak > max(loads)):
            best, record = list(place), Score(overflow, max(loads))
    return best


def _links(
    problem: Problem, placement: Placement
) -> tuple[list[list[tuple[int, int]]], list[list[tuple[int, int, dict[int, int]]]]]:
    """For each unit, its nets of two ends as (other end, cost), and the rest as (cost, other ends, ends by device)."""
    pairs: list[list[tuple[int, int]]] = [[] for _ in placement]
    shared: list[list[tuple[int, int, dict[int, int]]]] = [[] for _ in placement]
    for cost, units in problem.nets:
        if len(units) == 2:
            pairs[units[0]].append((units[1], cost))
            pairs[units[1]].append((units[0], cost))
        else:
            link = (cost, len(units) - 1, dict(Counter(placement[unit] for unit in units)))
            for unit in units:
                shared[unit].append(link)
    return pairs, shared
