"""`partition`: from a graph of costs to a device for each node."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import networkx as nx

from graphmod.planner.search.phases import Best, search_contiguous, search_free
from graphmod.planner.search.problem import Problem
from graphmod.planner.search.reading import check_arguments, read_groups, read_hints, read_nodes
from graphmod.planner.search.refusals import check_room, no_fit

ROUNDING = 1e-13
"""The slack in the search's memory limit, since a sum of fractions depends on the order of its terms."""


def partition(
    costs: nx.DiGraph, devices: int, *, memory: float | None = None, contiguous: bool = True
) -> dict[Hashable, int]:
    """Give each node a device, so that the busiest device has as little to do as possible.

    A device's load is the `time` of its nodes, plus `send` once for each output that leaves it and once for each that
    arrives. The search is exact where its budget allows, and otherwise returns the best that it found. The budget
    counts work, not seconds, so the same graph always gives the same result.

    Args:
        costs: A directed acyclic graph, which is left unchanged. A node may have the numbers `time`, `send` and
            `memory` (0 by default), a `group` whose nodes all share a device, and the flag `backward`.
        devices: How many equal devices there are. Some stay unused if that is faster.
        memory: The most that the `memory` of one device's nodes may add up to. None for no limit.
        contiguous: Whether the devices must form a pipeline, in which no edge into a node that is not `backward`
            leads to a lower device. Without this the result is never slower, but takes longer to find.

    Returns:
        The device of each node. The devices in use are numbered from 0, with no gaps.

    Raises:
        PlanError: The input is not valid, or no placement that fits was found.
    """
    check_arguments(costs, devices, memory)
    if not costs:
        return {}
    devices, limit = int(devices), math.inf if memory is None else float(memory)
    nodes = read_nodes(costs, devices, limit)
    grouped = replace(nodes.merge(read_groups(costs)), capacity=limit * (1 + ROUNDING))
    check_room(grouped, list(costs), devices, limit, contiguous)

    best = _run(partial(search_contiguous, hints=read_hints(costs, grouped)), grouped, nodes)
    if not contiguous:
        free = _run(partial(search_free, start=best.devices), grouped, nodes)
        old, new = nodes.score(best.devices), nodes.score(free.devices)
        # Each cost was rounded to a tick, so a gain of fewer ticks than there are costs may be no gain.
        if old.overflow or (not new.overflow and new.peak < old.peak - 2 * len(nodes)):
            best = free
    if max(usage := nodes.usage(best.devices)) > limit:
        raise no_fit(usage, devices, limit, proved=best.proved, contiguous=contiguous)
    numbers = {device: number for number, device in enumerate(sorted(set(best.devices)))}
    return {node: numbers[device] for node, device in zip(costs, best.devices, strict=True)}


def _run(search: Callable[[Problem], Best], grouped: Problem, nodes: Problem) -> Best:
    """Search; and if the result fits only thanks to the slack, search again, keeping clear of the limit."""
    best = search(grouped)
    if not best.score.overflow and nodes.score(best.devices).overflow:
        best = search(replace(grouped, capacity=max(nodes.capacity * (1 - ROUNDING), *grouped.memory)))
        best.proved = False
    return best
