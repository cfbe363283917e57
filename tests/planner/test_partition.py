"""The search, against brute force where that is possible and against known answers where it is not."""

import copy
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from graphmod import PlanError
from graphmod.planner import partition
from graphmod.planner.search import lattice, phases
from tests.planner.reference import brute_force, chain, peak, random_graph
from tests.sweeps import LONG, some

both_kinds = pytest.mark.parametrize("contiguous", [True, False], ids=["contiguous", "free"])


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    monkeypatch.setattr(phases, "CONTIGUOUS_STEPS", 1e5)
    monkeypatch.setattr(phases, "FREE_STEPS", 2e5)


def small_cases(count, training):
    for seed in range(count):
        rng = random.Random(seed)
        devices, size = rng.choice([(2, 8), (3, 6), (4, 5), (5, 4)])
        graph = random_graph(seed, size, rng.choice([0.2, 0.4, 0.7]), training)
        total = sum(memory for _, memory in graph.nodes(data="memory"))
        yield graph, devices, rng.choice([None, math.ceil(total / devices * rng.uniform(1, 2))])


@both_kinds
@pytest.mark.parametrize("training", [False, True])
def test_small_graphs_reach_the_optimum_or_are_proved_not_to_fit(contiguous, training):
    for graph, devices, memory in small_cases(100 if LONG else 30, training):
        optimum = brute_force(graph, devices, memory, contiguous)
        if math.isinf(optimum):
            with pytest.raises(PlanError, match="proved"):
                partition(graph, devices, memory=memory, contiguous=contiguous)
        else:
            placement = partition(graph, devices, memory=memory, contiguous=contiguous)
            assert peak(graph, placement, memory, contiguous) == pytest.approx(optimum)
            assert set(placement.values()) == set(range(max(placement.values()) + 1)) <= set(range(devices))


@both_kinds
def test_the_exact_search_needs_no_good_start_and_no_particular_block_size(contiguous, monkeypatch):
    monkeypatch.setattr(phases, "_cut_orders", lambda *_: None)
    monkeypatch.setattr(lattice, "ROWS", 3)
    monkeypatch.setattr(lattice, "COLUMNS", 5)
    for graph, devices, _ in small_cases(30, training=False):
        placement = partition(graph, devices, contiguous=contiguous)
        assert peak(graph, placement, None, contiguous) == pytest.approx(brute_force(graph, devices, None, contiguous))


def test_cutting_an_order_is_exact_where_there_is_only_one(monkeypatch):
    monkeypatch.setattr(lattice, "MOST_PREFIXES", 0)
    monkeypatch.setattr(phases, "CONTIGUOUS_STEPS", 0)
    for graph, devices, _ in small_cases(30, training=False):
        nx.add_path(graph, sorted(graph))
        assert peak(graph, partition(graph, devices, memory=30), 30) == pytest.approx(brute_force(graph, devices, 30))


@both_kinds
def test_annealing_finds_what_the_exact_search_does(contiguous, monkeypatch):
    graphs = [random_graph(seed, 10, 0.2) for seed in range(5)]
    exact = [peak(graph, partition(graph, 3, memory=22, contiguous=contiguous), 22, contiguous) for graph in graphs]
    monkeypatch.setattr(lattice, "MOST_PREFIXES", 0)
    found = [peak(graph, partition(graph, 3, memory=22, contiguous=contiguous), 22, contiguous) for graph in graphs]
    assert found == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("devices", some([1, 3, 5, 16, 200]))
def test_a_free_placement_is_valid_and_never_worse(devices):
    graph = random_graph(devices, 80, 0.03, training=True)
    memory = max(80, 400 / devices)
    piped = peak(graph, partition(graph, devices, memory=memory), memory)
    free = peak(graph, partition(graph, devices, memory=memory, contiguous=False), memory, contiguous=False)
    assert free <= piped + 1e-9 < math.inf


def test_a_free_placement_may_return_to_a_device():
    graph = chain(time=[1, 2, 1])
    assert peak(graph, partition(graph, 2)) == 3
    assert peak(graph, partition(graph, 2, contiguous=False), contiguous=False) == 2


def test_edges_into_backward_nodes_may_lead_to_an_earlier_device():
    graph = chain(time=[1, 1, 1, 1], group="abba", backward=[False, False, True, True])
    assert partition(graph, 2) == {0: 0, 1: 1, 2: 1, 3: 0}
    nx.set_node_attributes(graph, False, "backward")
    assert set(partition(graph, 2).values()) == {0}


@both_kinds
def test_a_spent_budget_gives_the_best_so_far(contiguous, monkeypatch):
    for name in ("ORDER_STEPS", "EXACT_STEPS", "CONTIGUOUS_STEPS", "FREE_STEPS"):
        monkeypatch.setattr(phases, name, 1)
    graph = chain(time=[1] * 3000, send=[0.5] * 3000)
    assert peak(graph, partition(graph, 60, contiguous=contiguous), contiguous=contiguous) == 51


def test_a_graph_too_wide_for_the_exact_search_is_still_balanced():
    graph = nx.DiGraph(edge for branch in range(300) for edge in (("in", branch), (branch, "out")))
    nx.set_node_attributes(graph, {branch: 1 + branch % 7 for branch in range(300)}, "time")
    assert peak(graph, partition(graph, 16)) == math.ceil(1197 / 16)


def test_one_prohibitive_tensor_does_not_blur_the_other_costs():
    graph = chain(time=[1e-6, 1e-6, 1e-6, 3e-6], send=[1e30, 0, 0, 0])
    assert partition(graph, 2) == {0: 0, 1: 0, 2: 0, 3: 1}


def test_memory_may_be_filled_exactly_but_not_by_a_rounding_error_more():
    assert partition(chain(memory=[0.1] * 4), 2, memory=0.2) == {0: 0, 1: 0, 2: 1, 3: 1}
    assert partition(chain(memory=[0.1, 0.2], send=[1, 1]), 2, memory=0.3) == {0: 0, 1: 1}
    assert partition(chain(memory=[2**40, 1], send=[1, 1]), 2, memory=2**40) == {0: 0, 1: 1}


@both_kinds
def test_any_hashable_is_a_node_and_attributes_are_optional(contiguous):
    nodes = ["a", 0, (1, "b"), frozenset({2}), object()]
    graph = nx.path_graph(nodes, nx.DiGraph)
    assert partition(graph, 3, memory=0, contiguous=contiguous) == dict.fromkeys(nodes, 0)
    nx.set_node_attributes(graph, np.float32(1), "time")
    graph.nodes["a"]["group"] = 0  # A group's name is not a node's.
    assert sorted(partition(graph, np.int64(10**9), contiguous=contiguous).values()) == [0, 1, 2, 3, 4]
    assert partition(nx.DiGraph(), 2, contiguous=contiguous) == {}


def test_the_graph_and_the_global_random_state_are_left_alone():
    graph = random_graph(0, 40, 0.05, training=True)
    original, state = copy.deepcopy(graph), random.getstate()
    partition(graph, 4, contiguous=False)
    assert nx.utils.graphs_equal(graph, original)
    assert random.getstate() == state


SCRIPT = """
import networkx as nx
from graphmod.planner.search import partition, phases
from tests.planner.reference import random_graph

phases.CONTIGUOUS_STEPS = phases.FREE_STEPS = 1e5
graph = nx.relabel_nodes(random_graph(1, 70, 0.03, training=True), "node {}".format)
nx.set_node_attributes(graph, {n: str(g) for n, g in graph.nodes(data="group") if g is not None}, "group")
result = repr([partition(graph, 5, memory=70, contiguous=contiguous) for contiguous in (True, False)])
"""


@pytest.mark.long
def test_results_repeat_under_another_hash_seed():
    here = {}
    exec(SCRIPT, here)
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    there = subprocess.check_output(
        [sys.executable, "-c", SCRIPT + "print(result)"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": seed},
        text=True,
    )
    assert there.strip() == here["result"]
