"""Random graphs of costs, and a judge of placements that shares no code with the search."""

import itertools
import math
import random

import networkx as nx


def peak(graph, placement, memory=None, contiguous=True):
    """The busiest device's load, or infinity if the placement breaks a rule."""
    loads = []
    for device in set(placement.values()):
        here = [node for node in graph if placement[node] == device]
        if memory is not None and sum(graph.nodes[node].get("memory", 0) for node in here) > memory:
            return math.inf
        leaving = [node for node in here if any(placement[reader] != device for reader in graph.succ[node])]
        arriving = {maker for node in here for maker in graph.pred[node] if placement[maker] != device}
        loads.append(
            sum(graph.nodes[node].get("time", 0) for node in here)
            + sum(graph.nodes[node].get("send", 0) for node in [*leaving, *arriving])
        )
    homes = {(group, placement[node]) for node, group in graph.nodes(data="group") if group is not None}
    if len(homes) > len(dict(homes)):
        return math.inf
    # Any pipeline can be numbered in order, and `partition` promises to do so.
    if contiguous and any(placement[a] > placement[b] for a, b in graph.edges() if not graph.nodes[b].get("backward")):
        return math.inf
    return max(loads)


def brute_force(graph, devices, memory=None, contiguous=True):
    choices = itertools.product(range(devices), repeat=len(graph))
    return min(peak(graph, dict(zip(graph, choice, strict=True)), memory, contiguous) for choice in choices)


def random_graph(seed, size, density=0.35, training=False):
    """Many costs are 0, since the search treats those specially. Nodes are listed in no useful order."""
    rng = random.Random(seed)
    graph = nx.DiGraph()
    for node in rng.sample(range(size), size):
        graph.add_node(
            node,
            time=rng.choice([0, rng.randint(1, 9), rng.uniform(0, 20)]),
            send=rng.choice([0, rng.randint(1, 4), rng.uniform(0, 3)]),
            memory=rng.choice([0, rng.randint(1, 9), rng.randint(1, 9)]),
        )
        if training:
            graph.nodes[node]["backward"] = node >= size / 2 or rng.random() < 0.1
            if rng.random() < 0.5:
                graph.nodes[node]["group"] = rng.randrange(size // 2)
    graph.add_edges_from(edge for edge in itertools.combinations(range(size), 2) if rng.random() < density)
    return graph


def chain(**columns):
    rows = list(zip(*columns.values(), strict=True))
    graph = nx.path_graph(len(rows), nx.DiGraph)
    for node, row in enumerate(rows):
        graph.nodes[node].update(zip(columns, row, strict=True))
    return graph
