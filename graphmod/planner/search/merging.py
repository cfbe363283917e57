"""Smaller problems, made by joining units that must, may or probably should share a device."""

from random import Random

import networkx as nx

from graphmod.planner.search.problem import Placement, Problem

ABSORB_ROUNDS = 12
WIDE_NET = 16
"""A tensor with more ends says little about which two belong together, and its pairs are too many to list."""


def condense(problem: Problem) -> Problem:
    """Join the units on each cycle of arcs: no contiguous placement can part them."""
    into = list(range(len(problem)))
    for component in nx.strongly_connected_components(nx.DiGraph(problem.arcs)):
        head = min(component)
        for unit in component:
            into[unit] = head
    return problem.merge(into)


def absorb(problem: Problem) -> Problem:
    """Join each unit to a neighbour where that can slow no device, so that the optimum stays as it was."""
    for _ in range(ABSORB_ROUNDS):
        into = list(range(len(problem)))
        hosts = set()
        for unit in range(len(problem)):
            if unit not in hosts and (host := _host(problem, unit)) is not None and into[host] == host:
                into[unit] = host
                hosts.add(host)
        if not hosts:
            break
        problem = problem.merge(into)
    return problem


def _host(problem: Problem, unit: int) -> int | None:
    """A neighbour whose device `unit` can always move to, saving at least as much in transfers as it brings."""
    if problem.memory[unit]:
        return None
    before, after = problem.predecessors[unit], problem.successors[unit]
    nets = [problem.nets[index] for index in problem.nets_of[unit]]
    private = {sum(net.units) - unit: net.cost for net in nets if len(net.units) == 2}
    if before or after:
        hosts = [side[0] for side in (before, after) if len(side) == 1]
    else:
        hosts = sorted(private, key=private.__getitem__)[-1:]
    for host in hosts:
        if problem.time[unit] + sum(net.cost for net in nets if host not in net.units) <= private.get(host, 0):
            return host
    return None


def coarsen(problem: Problem, placement: Placement, heaviest: float, random: Random) -> Problem:
    """Pair units of one device, preferring light ones with dear tensors between them, up to a time of `heaviest`."""
    bonds: dict[tuple[int, int], float] = {}
    for cost, units in problem.nets:
        if len(units) <= WIDE_NET:
            for position, a in enumerate(units):
                for b in units[:position]:
                    if placement[a] == placement[b]:
                        bonds[a, b] = bonds.get((a, b), 0) + cost / (len(units) - 1)
    time, memory = problem.time, problem.memory
    strength = {
        (a, b): bond * (0.5 + random.random()) / (time[a] + time[b] + heaviest / 4)
        for (a, b), bond in bonds.items()
        if time[a] + time[b] <= heaviest and memory[a] + memory[b] <= problem.capacity / 2
    }
    into = list(range(len(problem)))
    paired: set[int] = set()
    ranked = sorted(strength, key=strength.__getitem__, reverse=True)
    # The weaker half waits for a later round, so that the cheap places to cut survive.
    for a, b in ranked[: len(ranked) // 2 + 1]:
        if a not in paired and b not in paired:
            into[a] = b
            paired.update((a, b))
    return problem.merge(into)
