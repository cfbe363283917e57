"""Stages end at the borders of blocks, where that costs next to nothing."""

import itertools

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.planner import decision


def blocks(count, head):
    """Blocks of three equal layers, and a head that has `head` times the work of a layer."""
    with torch.device("meta"):
        layers = [[each for _ in range(3) for each in (nn.Linear(1024, 1024), nn.Tanh())] for _ in range(count)]
        return nn.Sequential(*[nn.Sequential(*each) for each in layers], nn.Linear(1024, round(1024 * head)))


def both_ways(monkeypatch, net, devices, **options):
    options |= {"loss": nn.MSELoss(), "microbatches": 8, "schedule": "1f1b"}
    options = {"hardware": gm.Hardware(devices=devices), "strategy": "pipeline"} | options
    plan = gm.plan(net, (example := torch.empty(16384, 1024, device="meta"),), **options)
    monkeypatch.setattr(decision, "at_borders", lambda outcome: outcome)
    return gm.plan(net, (example,), **options), plan


def starts(plan):
    return [node.name for before, node in itertools.pairwise(plan.nodes) if before.workers != node.workers]


def test_blocks_stay_whole_where_that_costs_next_to_nothing(monkeypatch):
    before, after = both_ways(monkeypatch, blocks(5, 2), 3)
    assert (starts(before), starts(after)) == (["1.5", "3.4"], ["2.0", "4.0"])
    assert after.step_time <= 1.01 * before.step_time
    assert [each.reader for each in after.transfers if each.sources] == starts(after)
    assert [each.description for each in after.alternatives] == [each.description for each in before.alternatives]


@pytest.mark.parametrize(("head", "devices"), [(0.1, 2), (8, 3)], ids=["by its load", "by the simulator"])
def test_a_block_is_cut_where_its_border_would_cost_time(monkeypatch, head, devices):
    before, after = both_ways(monkeypatch, blocks(3, head), devices)
    assert after == before and not starts(after)[0].endswith(".0")


@pytest.mark.parametrize(("mebibytes", "start"), [(415, "3.1"), (430, "3.0")])
def test_a_block_is_cut_where_it_would_not_fit_whole(monkeypatch, mebibytes, start):
    _, plan = both_ways(monkeypatch, blocks(4, 7), 2, hardware=gm.Hardware(devices=2, memory=mebibytes * 2**20))
    assert starts(plan) == [start] and max(each.peak_bytes for each in plan.forecasts) * 1.15 <= mebibytes * 2**20
