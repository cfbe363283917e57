"""Checking a graph of costs, and reading it into a `Problem`."""

import math
from collections.abc import Hashable
from numbers import Integral, Real
from typing import Any

import networkx as nx

from graphmod.errors import PlanError
from graphmod.planner.search.problem import Arc, Net, Problem

# All costs together come to at most 2**48 ticks, which leaves float64 room to add several such sums exactly.
TICK_BITS = 48


def check_arguments(costs: Any, devices: Any, memory: Any) -> None:
    if not isinstance(costs, nx.DiGraph):
        raise PlanError(f"costs must be a networkx.DiGraph, but is a {type(costs).__name__}.")
    if isinstance(devices, bool) or not isinstance(devices, Integral) or devices < 1:
        raise PlanError(f"devices must be the number of devices, an int of at least 1, but is {devices!r}.")
    if memory is not None and not _number(memory) >= 0:
        raise PlanError(f"memory must be the bytes on one device, 0 or more, or None for no limit, but is {memory!r}.")
    if not nx.is_directed_acyclic_graph(costs):
        raise PlanError(f"costs must have no cycle, but has {_cycle(costs)}.")


def read_nodes(costs: nx.DiGraph, devices: int, capacity: float) -> Problem:
    """One unit a node, in the graph's own order."""
    time, send, memory = (_column(costs, name) for name in ("time", "send", "memory"))
    index = {node: number for number, node in enumerate(costs)}
    readers = [sorted(index[reader] for reader in costs.successors(node)) for node in costs]
    send = [cost if others else 0.0 for cost, others in zip(send, readers, strict=True)]
    if sum(memory) <= capacity:
        # One device could do it all, so a dearer tensor is never sent. Capping it keeps the ticks fine.
        memory, prohibitive = [0.0] * len(memory), 2 * sum(time) or 1.0
        send = [min(cost, prohibitive) for cost in send]
    if math.isinf(total := sum(time) + sum(send)) or math.isinf(sum(memory)):
        raise PlanError("the costs add up to more than a float can hold. Give them in larger units.")
    shift = TICK_BITS - math.frexp(total)[1]
    backward = _backward(costs)
    return Problem(
        devices=min(devices, len(index)),
        capacity=capacity,
        time=[round(math.ldexp(each, shift)) for each in time],
        memory=memory,
        nets=[Net(round(math.ldexp(send[node], shift)), (node, *others)) for node, others in enumerate(readers)],
        arcs=[(node, reader) for node, others in enumerate(readers) for reader in others if not backward[reader]],
        unit_of=list(index.values()),
        heads=list(index.values()),
    )


def read_groups(costs: nx.DiGraph) -> list[int]:
    """For each node, the first node of its group."""
    firsts: dict[Hashable, int] = {}
    heads = []
    for number, (node, group) in enumerate(costs.nodes(data="group")):
        try:
            heads.append(number if group is None else firsts.setdefault(group, number))
        except TypeError:
            raise PlanError(f"the group of node {node!r} must be hashable, but is {group!r}.") from None
    return heads


def read_hints(costs: nx.DiGraph, grouped: Problem) -> list[Arc]:
    """Arcs between nodes that put units with no forward node where the backward pass, mirrored, would have them."""
    index = {node: number for number, node in enumerate(costs)}
    backward, unit_of = _backward(costs), grouped.unit_of
    anchored = {unit for unit, back in zip(unit_of, backward, strict=True) if not back}
    edges = sorted((index[a], index[b]) for a, b in costs.edges())
    return [
        (b, a)
        for a, b in edges
        if backward[a] and backward[b] and unit_of[a] != unit_of[b] and not {unit_of[a], unit_of[b]} <= anchored
    ]


def _backward(costs: nx.DiGraph) -> list[bool]:
    return [bool(flag) for _, flag in costs.nodes(data="backward")]


def _number(value: Any) -> float:
    """NaN for anything that is not a number."""
    try:
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        return math.nan


def _column(costs: nx.DiGraph, name: str) -> list[float]:
    column = []
    for node, value in costs.nodes(data=name):
        column.append(0.0 if value is None else _number(value))
        if not 0 <= column[-1] < math.inf:
            raise PlanError(f"the {name} of node {node!r} must be a finite number, 0 or more, but is {value!r}.")
    return column


def _cycle(costs: nx.DiGraph) -> str:
    # `find_cycle` takes quadratic time on the acyclic part of a graph, so start it on a cycle.
    tangles = (nodes for nodes in nx.strongly_connected_components(costs) if len(nodes) > 1)
    tangle = next(tangles, None) or set(nx.nodes_with_selfloops(costs))
    start = next(node for node in costs if node in tangle)
    names = [repr(edge[0]) for edge in nx.find_cycle(costs.subgraph(tangle), start)]
    return " -> ".join([*names[:8], *["..."] * (len(names) > 8), names[0]])
