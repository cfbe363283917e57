"""What `partition` says of bad input, and when nothing fits."""

import math

import networkx as nx
import pytest

from graphmod import PlanError
from graphmod.planner import partition
from graphmod.planner.search import phases
from tests.planner.reference import chain, peak


@pytest.mark.parametrize("devices", [0, -1, 2.0, True, "2", None, ["cpu"]])
def test_a_bad_device_count(devices):
    with pytest.raises(PlanError, match="devices must be the number of devices"):
        partition(chain(time=[1]), devices)


@pytest.mark.parametrize("memory", [-1, math.nan, "1 GiB", [1, 2], True])
def test_a_bad_memory_limit(memory):
    with pytest.raises(PlanError, match="memory must be the bytes on one device"):
        partition(chain(time=[1]), 2, memory=memory)


@pytest.mark.parametrize("name", ["time", "send", "memory"])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1", 1j, pytest.param(10**400, id="huge")])
def test_a_bad_cost_names_its_node(name, value):
    with pytest.raises(PlanError, match=f"the {name} of node 1 must be a finite number"):
        partition(chain(**{name: [1, value]}), 2)


def test_costs_whose_sum_overflows():
    with pytest.raises(PlanError, match="larger units"):
        partition(chain(time=[1e308, 1e308]), 2)


def test_an_unhashable_group():
    with pytest.raises(PlanError, match="the group of node 0 must be hashable"):
        partition(chain(group=[[]]), 2)


@pytest.mark.parametrize("costs", [nx.Graph(), {"a": ["b"]}, None])
def test_something_other_than_a_directed_graph(costs):
    with pytest.raises(PlanError, match=r"must be a networkx\.DiGraph"):
        partition(costs, 2)


@pytest.mark.parametrize(("edges", "cycle"), [(["xa", "ab", "ba"], "'a' -> 'b' -> 'a'"), (["xa", "aa"], "'a' -> 'a'")])
def test_a_cycle_is_shown(edges, cycle):
    with pytest.raises(PlanError, match=cycle):
        partition(nx.DiGraph(map(tuple, edges)), 2)


def test_a_node_larger_than_a_device():
    with pytest.raises(PlanError, match=r"(?s)proved.*Node 1 needs 2\.0 KiB \(2,049 B\).*More devices will not help"):
        partition(chain(memory=[1, 2049]), 8, memory=2048)


def test_a_group_larger_than_a_device():
    with pytest.raises(PlanError, match="Nodes 0, 2 share a group, and need 12 B"):
        partition(chain(memory=[6, 1, 6], group="aba"), 8, memory=10)


def test_too_little_memory_in_all():
    with pytest.raises(PlanError, match=r"(?s)proved.*need 30 B in all.*hold 20 B.*at least 3 such.*at least 15 B"):
        partition(chain(memory=[5] * 6), 2, memory=10)


@pytest.mark.parametrize("groups", ["abc", "aba"])
def test_what_fits_only_when_free_says_so(groups):
    graph = chain(memory=[5, 10, 5], group=groups)
    with pytest.raises(PlanError, match=r"(?s)proved.*contiguous=False"):
        partition(graph, 2, memory=10)
    assert peak(graph, partition(graph, 2, memory=10, contiguous=False), 10, contiguous=False) == 0


def test_a_search_that_gives_up_claims_no_proof_and_its_advice_works(monkeypatch):
    monkeypatch.setattr(phases, "CONTIGUOUS_STEPS", 1e4)
    graph = nx.create_empty_copy(chain(memory=[2] * 41))
    with pytest.raises(PlanError, match=r"(?s)one may still exist.*42 B on each device would be enough"):
        partition(graph, 2, memory=41)
    assert peak(graph, partition(graph, 2, memory=42), 42) == 0
