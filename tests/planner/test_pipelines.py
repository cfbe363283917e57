"""What the schedules gain and cost: in their order of instructions, in the simulator, and in the devices' bytes."""

import collections

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.planner.schedule import Pass
from tests.planner import models
from tests.planner.test_memory import predicted, trained_peaks
from tests.scheduled import mlp
from tests.support import latest_regions
from tests.sweeps import LONG

FAST_LINKS = gm.Hardware(devices=4, flops=1e11, link_bandwidth=1e12, memory_bandwidth=1e13)


def planned(**options):
    with torch.device("meta"):
        net, x = mlp(2048, 8), torch.empty(1024, 2048, requires_grad=True)
    options = {"hardware": FAST_LINKS, "strategy": "pipeline", "microbatches": 8, "loss": nn.MSELoss()} | options
    return gm.plan(net, (x,), **options)


def idle(plan):
    return 1 - sum(each.busy for each in plan.forecasts) / len(plan.forecasts) / plan.step_time


def idle_in_order(stages, instructions):
    """Of instructions as they ran, if each layer takes a tick for forward and one for either half of backward."""
    free, ends, busy = collections.Counter(), collections.Counter(), 0
    for each in [each for each in instructions if isinstance(each, Pass)]:
        stage = stages[each.stage]
        (worker,), layers = stage.outline.mesh.workers, sum(isinstance(step.target, nn.Linear) for step in stage.steps)
        ticks = layers * (2 if each.backward and not each.half else 1)
        source = (each.backward, each.stage + (1 if each.backward else -1), each.microbatch)
        free[worker] = max(free[worker], 0 if each.half == "weights" else ends[source]) + ticks
        ends.setdefault(each[:3], free[worker])
        busy += ticks
    return 1 - busy / len(free) / max(free.values())


@pytest.mark.parametrize(("schedule", "share"), [("1f1b", 3 / 11), ("interleaved", 3 / 19), ("zero-bubble", 3 / 51)])
def test_four_stages_and_eight_micro_batches_idle_as_little_as_their_schedule_allows(schedule, share):
    plan = planned(schedule=schedule)
    assert plan.schedule == schedule and idle(plan) == pytest.approx(share, abs=0.01)
    options = {"strategy": "pipeline", "schedule": schedule, "microbatches": 8, "loss": nn.MSELoss()}
    model = gm.parallelize(mlp(4, 8), (x := torch.randn(8, 4),), devices=["cpu"] * 4, **options)
    model.step(x, target=x)
    (region,) = latest_regions(model)
    assert idle_in_order(region.body.stages, region.wiring.program(True).forward) == pytest.approx(share)


def test_the_planner_takes_the_v_where_it_pays_and_says_so():
    plan = planned()
    assert [node.workers[0] for node in plan.nodes if "Linear" in node.layer] == [0, 1, 2, 3, 3, 2, 1, 0]
    assert 'with the schedule "zero-bubble"' in str(plan) and "4 stages, 8 micro-batches, zero-bubble" in str(plan)
    assert gm.Plan.from_json(plan.to_json()) == plan
    first = collections.Counter((each.kind, each.chunk) for each in plan.timeline if each.worker == 0)
    assert all(first[kind, chunk] == 8 for kind in ("forward", "backward", "weights") for chunk in (0, 1))
    source = gm.draw(plan, view="timeline").source
    assert "backward for weights of micro-batch 7 in chunk 2" in source and "W7" in source
    assert planned(microbatches=512).schedule == planned(loss=None).schedule == "1f1b"


def test_a_schedule_that_cannot_be_followed_is_refused_or_noted():
    with pytest.raises(gm.PlanError, match=r"'gpipe' is unknown\. Use one of '1f1b', 'interleaved', 'zero-bubble'"):
        planned(schedule="gpipe")
    with pytest.raises(gm.PlanError, match="is for a pipeline, and the strategy is 'data'"):
        planned(schedule="interleaved", strategy="data")
    plan = planned(schedule="zero-bubble", loss=None)
    assert 'The schedule "zero-bubble" is not followed' in str(plan)
    with pytest.raises(gm.PlanError, match="damaged: it has the schedule 'zero'"):
        gm.Plan.from_json(plan.to_json().replace('"schedule": "zero-bubble"', '"schedule": "zero"'))


def eight_blocks():
    blocks = [nn.TransformerEncoderLayer(16, 2, 64, 0.0, "gelu", batch_first=True) for _ in range(8)]
    return nn.Sequential(*blocks), (torch.randn(32, 32, 16),), torch.randn(32, 32, 16), nn.MSELoss()


def sixteen_layers():
    return mlp(32, 16), (torch.randn(1024, 32),), torch.randn(1024, 32), nn.MSELoss()


@pytest.mark.parametrize(("make", "most"), [(sixteen_layers, 1.1), *[(eight_blocks, 1.05)] * LONG])
def test_zero_bubble_takes_the_memory_of_one_forward_one_backward(make, most, sim):
    """Bare layers are the worst case: one chunk at a time keeps twice as much for its weight half as after forward."""
    options = {"optimizer": torch.optim.SGD, "strategy": "pipeline", "microbatches": 8}
    (_, plain), (plan, peaks) = (trained_peaks(sim, make, schedule=each, **options) for each in ("1f1b", "zero-bubble"))
    assert max(peaks) <= most * max(plain)
    assert predicted(plan) == pytest.approx(max(peaks), rel=0.15)


@pytest.mark.parametrize("schedule", ["zero-bubble", "interleaved"])
@pytest.mark.parametrize("make", models.ALL if LONG else [models.wide_output])
def test_the_peak_of_each_schedule_is_foreseen(make, schedule, sim):
    plan, peaks = trained_peaks(sim, make, strategy="pipeline", schedule=schedule, microbatches=8)
    assert predicted(plan) == pytest.approx(max(peaks), rel=0.15)
