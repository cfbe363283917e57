"""Estimated and measured costs."""

import copy
import json
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphmod as gm
from graphmod.costs import measuring
from tests.planner import models
from tests.ranks.support import on_ranks
from tests.support import Function

# On this, a step takes a second for each thousand floating-point operations, and nothing else counts.
SLOW = gm.Hardware(devices=1, kind="cpu", flops=1e3, memory_bandwidth=1e15)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMOD_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make", [models.conv_net, models.two_towers, models.residual])
def test_arithmetic_is_that_of_a_real_step(make, frozen):
    module, inputs, target, loss = make()
    for weight in list(module.parameters())[: 4 * frozen]:
        weight.requires_grad_(False)
    plan = gm.plan(module, inputs, hardware=SLOW, loss=loss)
    with FlopCounterMode(display=False) as counter:
        loss(module(*inputs), target).backward()
    assert plan.step_time * SLOW.flops == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_a_recurrent_layer_costs_each_of_its_time_steps():
    module = nn.LSTM(32, 64, 2)
    plan = gm.plan(module, (torch.randn(50, 8, 32),), hardware=SLOW)
    weights = sum(each.numel() for each in module.parameters() if each.dim() == 2)
    assert plan.step_time * SLOW.flops == pytest.approx(3 * 2 * weights * 50 * 8, rel=1e-3)


def test_fused_attention_keeps_no_table_of_scores():
    layer, x = nn.TransformerEncoderLayer(32, 4, 32, dropout=0.0, batch_first=True), torch.empty(2, 4096, 32)
    scores = 2 * 4 * 4096 * 4096 * 4
    fused, plain = (gm.plan(layer, (x,), hardware=gm.Hardware(devices=1, kind=kind)) for kind in ("cuda", "mps"))
    assert 10 * fused.forecasts[0].peak_bytes < scores < plain.forecasts[0].peak_bytes


def test_shapes_that_depend_on_data_leave_the_rest_undecided():
    module = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x.unique(dim=0)), nn.Linear(4, 2))
    plan = gm.plan(module, (torch.randn(8, 4),), devices=["cpu", "cpu"], strategy="data")
    assert [node.placement for node in plan.nodes] == ["split", "whole", "undecided"]
    assert "a guess for 2 nodes from '1' on" in str(plan)


def packed(self, x):
    sequence = nn.utils.rnn.pack_padded_sequence(x, [x.shape[1]] * len(x), batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(self.rnn(sequence)[0], batch_first=True)[0]


@pytest.mark.parametrize(
    "selecting", [lambda x: x[x[..., 0] > -9], lambda x: x[(x[:, 0, 0] > -9).nonzero()[:, 0]], packed]
)
def test_masks_and_packed_sequences_count_at_their_largest(selecting, sim):
    middle = Function(packed, rnn=nn.LSTM(8, 8)) if selecting is packed else Function(selecting)
    module, x = nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 512), nn.Tanh()), torch.randn(64, 16, 8)
    model = gm.parallelize(module, (x,), devices=sim.DEVICES[:1], loss=lambda output, _: output.square().mean())
    model.step(x, target=x)
    assert model.plan.forecasts[0].peak_bytes == pytest.approx(sim.peaks()[0], rel=0.15)


def counting(self, x):
    self.calls += 1
    self.seen.append(random.random())
    x.register_hook(self.seen.append)
    return x + torch.randn_like(x)


@pytest.mark.parametrize("costs", ["estimate", "measure"])
def test_planning_leaves_weights_buffers_and_random_state_alone(costs, devices):
    counter = Function(counting, calls=0, seen=[])
    module, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), counter), torch.randn(16, 8)
    before, given, states = copy.deepcopy(module.state_dict()), x.clone(), (torch.get_rng_state(), random.getstate())
    plan = gm.plan(module, (x,), devices=devices, costs=costs, loss=nn.MSELoss())
    assert plan.costs == f"{costs}d" and plan.step_time > 0
    torch.testing.assert_close((module.state_dict(), x), (before, given), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert (counter.calls, counter.seen) == (0, []) and all(each.grad is None for each in module.parameters())


def test_estimating_allocates_nothing_and_measuring_keeps_within_the_budget(sim):
    with torch.device("meta"):
        module = nn.Sequential(*[nn.Linear(256, 256) for _ in range(4)])
    options = {"devices": sim.DEVICES, "memory": 2 << 20}
    gm.plan(module, (torch.randn(8, 256),), **options)
    assert not any(sim.peaks())
    gm.plan(module, (torch.randn(8, 256),), costs="measure", **options)
    assert 0 < max(sim.peaks()) < 2 << 20 and sim.moved()["sim:0->sim:3"] and not any(sim.live())


def test_measurements_show_their_progress_and_are_made_once(cache, capsys, monkeypatch):
    def measured():
        return gm.plan(nn.Linear(16, 16), (torch.randn(4, 16),), devices=["cpu", "cpu"], costs="measure")

    monkeypatch.setattr(measuring, "_BAR_DELAY", 0)
    first = measured()
    assert "measuring nodes" in capsys.readouterr().err
    assert measured() == first and not capsys.readouterr().err

    (path,) = cache.iterdir()
    data = json.loads(path.read_text())
    path.write_text(json.dumps(data | {"seconds": dict.fromkeys(data["seconds"], 1.0)}))
    assert measured().step_time > 1
    for damage in ("{", "[]", json.dumps(data | {"version": 0}), json.dumps(data | {"seconds": {"a": "b"}})):
        path.write_text(damage)
        assert (
            measured().costs == "measured" and json.loads(path.read_text())["seconds"].keys() == data["seconds"].keys()
        )


@pytest.mark.long
def test_workers_whose_speed_drifts_wait_for_the_slowest(cache, sim):
    def step_time(strategy, spread):
        def plan():
            options = {"devices": sim.DEVICES[:2], "strategy": strategy, "costs": "measure"}
            return gm.plan(nn.Linear(16, 16), (torch.randn(4, 16),), optimizer=None, **options)

        plan()
        (path,) = cache.iterdir()
        data = json.loads(path.read_text())
        seconds = {key: {"spread": spread, "link": 1e-9}.get(key.split()[0], 1.0) for key in data["seconds"]}
        path.write_text(json.dumps(data | {"seconds": seconds}))
        return plan().step_time

    assert step_time("single", 0.2) == step_time("single", 1e-9)
    # The larger of two normal variables lies 0.56 deviations above their mean.
    assert step_time("data", 0.2) / step_time("data", 1e-9) == pytest.approx(1 + 0.56 * 0.2, rel=0.01)


def test_a_cache_that_cannot_be_written_is_done_without(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("GRAPHMOD_CACHE", str(cache / "file" / "below"))
    assert gm.plan(nn.Linear(2, 2), (torch.ones(2, 2),), devices=["cpu"], costs="measure").costs == "measured"


def test_ranks_measure_and_all_get_the_plan_or_the_error_of_rank_0(cache):
    def plans(folder):
        module, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(8 + dist.get_rank(), 16)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRAPHMOD_CACHE", folder)
            with pytest.raises(gm.PlanError, match="and has 100 B"):
                gm.plan(module, (x,), memory=100, costs="estimate")
            with pytest.raises(gm.PlanError, match="unknown"):
                gm.plan(module, (x,), strategy="fastest" if dist.get_rank() else "auto")
            return gm.plan(module, (x,), strategy="data").to_json()

    first, second = map(gm.Plan.from_json, on_ranks(2, plans, str(cache)))
    assert first == second and first.ranks and first.costs == "measured" and first.nodes[0].rows == (4, 4)
    assert len(list(cache.iterdir())) == 1
