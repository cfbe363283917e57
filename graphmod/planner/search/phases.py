"""The order in which the methods run, what each may spend, and the best placement so far."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isqrt
from random import Random

from graphmod.planner.search.annealing import cycle
from graphmod.planner.search.budget import Budget
from graphmod.planner.search.lattice import Lattice, list_prefixes
from graphmod.planner.search.merging import absorb, condense
from graphmod.planner.search.orders import cut_evenly, cut_order, orders
from graphmod.planner.search.packing import pack_memory, pack_time
from graphmod.planner.search.problem import Arc, Placement, Problem

ORDER_STEPS = 2.5e6
EXACT_STEPS = 4e6
CONTIGUOUS_STEPS = 2e6
FREE_STEPS = 6e6
STEPS_A_UNIT = 1 / 50
"""The share of an annealing budget that each unit earns, so that small graphs are quick."""
DETOUR = 1.02
"""Annealing may go on from a placement this much slower than the best, to get out of a dead end."""


class Best:
    """The best placement so far, by node, so that problems with different units can share it."""

    def __init__(self, problem: Problem, placement: Placement) -> None:
        self.devices, self.score = problem.to_nodes(placement), problem.score(placement)
        self.proved = False
        """No placement that fits is faster; or, if this one does not fit, none does."""

    def offer(self, problem: Problem, placement: Placement) -> None:
        if (score := problem.score(placement)) < self.score:
            self.devices, self.score = problem.to_nodes(placement), score

    def reaches(self, peak: int) -> bool:
        return not self.score.overflow and self.score.peak <= peak


def search_contiguous(grouped: Problem, hints: list[Arc]) -> Best:
    guided = problem = absorb(condense(grouped))
    best = Best(problem, pack_memory(problem))
    best.offer(problem, pack_time(problem))
    ordering, exact = Budget(ORDER_STEPS), Budget(EXACT_STEPS)
    if hints:
        # Units that no arc holds double the prefixes each, and have no natural place in an order. Hints give them one.
        arcs = [(grouped.unit_of[a], grouped.unit_of[b]) for a, b in hints]
        guided = absorb(condense(replace(grouped, arcs=grouped.arcs + arcs)))
    _cut_orders(guided, best, ordering)
    if hints:
        _solve(guided, best, exact)
        _cut_orders(problem, best, ordering)
    best.proved = _solve(problem, best, exact)
    if not best.proved:
        _anneal(problem, best, CONTIGUOUS_STEPS)
    return best


def search_free(grouped: Problem, start: list[int]) -> Best:
    """Go on from `start`, a device for each node, with no regard to arcs."""
    problem = absorb(replace(grouped, arcs=[]))
    best = Best(problem, problem.from_nodes(start))
    best.offer(problem, pack_memory(problem))
    best.offer(problem, pack_time(problem))
    best.proved = _solve(problem, best, Budget(EXACT_STEPS / 2))
    if not best.proved:
        _anneal(problem, best, FREE_STEPS)
    return best


def _cut_orders(problem: Problem, best: Best, budget: Budget) -> None:
    distinct = [list(order) for order in dict.fromkeys(map(tuple, orders(problem)))]
    for order in distinct:
        best.offer(problem, cut_evenly(problem, order))
    for order in distinct:
        _tighten(problem, partial(cut_order, problem, order, budget), best, budget)


def _solve(problem: Problem, best: Best, budget: Budget) -> bool:
    """Whether the exact search finished."""
    if best.reaches(problem.floor):
        return True
    prefixes = list_prefixes(problem, budget)
    return prefixes is not None and _tighten(problem, Lattice(problem, prefixes, budget).cut_under, best, budget)


def _tighten(problem: Problem, cut_under: Callable[[int], Placement | None], best: Best, budget: Budget) -> bool:
    """Find the lowest limit that `cut_under` can meet, and say whether the budget lasted.

    Tries just under the best so far, where one failure ends the search, alternate with tries that halve the range.
    """
    low, halve = problem.floor, False
    high = problem.ceiling if best.score.overflow else best.score.peak - 1
    while low <= high and not budget.spent:
        limit = max(low, isqrt((low + 1) * high)) if halve else high
        if (placement := cut_under(limit)) is not None:
            best.offer(problem, placement)
            high = max(problem.loads(placement)) - 1
            budget.spend(problem.size)
        elif not budget.spent:
            low = limit + 1
        halve = not halve
    return low > high


def _anneal(problem: Problem, best: Best, steps: float) -> None:
    budget, random = Budget(steps * min(1, STEPS_A_UNIT * len(problem))), Random(0)
    current = problem.from_nodes(best.devices)
    while not budget.spent and not best.reaches(problem.floor):
        found = cycle(problem, current, random, budget)
        best.offer(problem, found)
        score = problem.score(found)
        if score.overflow <= best.score.overflow and score.peak <= best.score.peak * DETOUR:
            current = found
