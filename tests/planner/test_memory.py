"""Predicted memory against the simulated devices, which count every byte."""

import copy
import re

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.planner import models
from tests.support import Function, assert_close, assert_same_state
from tests.sweeps import pairs, some

MIB = 1 << 20


def train(model, inputs, target, optimizer=torch.optim.Adam):
    """Two steps, so that the second has the optimizer's state beside it."""
    optimizer = optimizer(model.parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        model.step(*inputs, target=target)
        optimizer.step()


def trained_peaks(sim, make, optimizer=torch.optim.Adam, **options):
    module, inputs, target, loss = make()
    sim.write_off()
    model = gm.parallelize(module, inputs, devices=sim.DEVICES, loss=loss, optimizer=optimizer, **options)
    train(model, inputs, target, optimizer)
    return model.plan, sim.peaks()


def predicted(plan):
    return max(forecast.peak_bytes for forecast in plan.forecasts)


@pytest.mark.parametrize(("make", "strategy"), pairs(models.ALL, ["model", "pipeline", "single", "data"]))
def test_the_predicted_peak_is_within_15_percent(make, strategy, sim):
    # Replicas' gradients arrive in an order that varies from run to run, and the forecast is for the worst.
    runs = [trained_peaks(sim, make, strategy=strategy) for _ in range(4 if strategy == "data" else 1)]
    plan, peaks = max(runs, key=lambda run: max(run[1]))
    assert predicted(plan) == pytest.approx(max(peaks), rel=0.15)
    assert sum(peak > 1024 for peak in peaks) == (1 if strategy == "single" else 4)  # Links are tried with less.


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adadelta])
def test_each_optimizer_is_counted_as_it_is(optimizer, sim):
    plan, peaks = trained_peaks(sim, models.deep_mlp, optimizer, strategy="single")
    assert predicted(plan) == pytest.approx(max(peaks), rel=0.02)


@pytest.mark.parametrize("strategy", ["single", "model"])
def test_inference_keeps_no_activations(strategy, sim):
    module, inputs, _, _ = models.tall_mlp()
    model = gm.parallelize(module, inputs, devices=sim.DEVICES, strategy=strategy, optimizer=None)
    with torch.no_grad():
        model(*inputs)
    assert max(sim.peaks()) <= 1.1 * predicted(model.plan) < 5 * inputs[0].nbytes


@pytest.mark.parametrize("make", some([models.wide_output, models.normed_conv_net, models.two_towers, models.residual]))
def test_ever_tighter_plans_fit_until_one_is_refused(make, sim):
    module, inputs, _, loss = make()
    memory, fitted = predicted(gm.plan(module, inputs, devices=sim.DEVICES, strategy="single", loss=loss)), 0
    with pytest.raises(gm.PlanError, match=r"needs .* at its peak with a margin of \d+%, and has"):
        for _ in range(12):
            with sim.capacity(memory):
                plan, _ = trained_peaks(sim, make)
            memory, fitted = int(0.9 * predicted(plan)), fitted + 1
    assert fitted


def test_a_model_of_40_mib_trains_on_four_devices_of_14(sim):
    module, inputs, target, loss = models.deep_mlp()
    reference = copy.deepcopy(module)
    assert predicted(gm.plan(module, inputs, devices=sim.DEVICES, strategy="single", loss=loss)) > 40 * MIB
    with sim.capacity(14 * MIB):
        model = gm.parallelize(module, inputs, devices=sim.DEVICES, loss=loss)
        train(model, inputs, target)
    optimizer = torch.optim.Adam(reference.parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        loss(reference(*inputs), target).backward()
        optimizer.step()
    assert_same_state(model, reference, 1e-5)
    assert {str(weight.device) for weight in model.parameters()} == set(sim.DEVICES)


def one_huge_activation(middle):
    module = nn.Sequential(nn.Linear(4, 4096), middle, nn.Linear(4096, 4))
    return module, (torch.randn(256, 4),), torch.randn(256, 4), nn.MSELoss()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("count", [1, 4])
def test_a_huge_activation_is_cut_until_it_fits(count, sim):
    module, inputs, target, loss = one_huge_activation(nn.Tanh())  # 8 MiB, of which backward holds three.
    reference = copy.deepcopy(module)
    with sim.capacity(4 * MIB):
        model = gm.parallelize(module, inputs, devices=sim.DEVICES[:count], loss=loss)
        found = model.step(*inputs, target=target)
    (expected := loss(reference(*inputs), target)).backward()
    assert_close(found, expected.detach())
    assert_same_state(model, reference)


def test_a_huge_activation_that_cannot_be_cut_is_refused_with_the_numbers(sim):
    def make():
        return one_huge_activation(Function(lambda x: x.softmax(0)))

    with pytest.raises(gm.PlanError) as caught:
        trained_peaks(sim, make, memory=4 * MIB)
    message = str(caught.value)
    assert "has 4.0 MiB" in message and "4.0 MiB for 256 rows" in message and "a smaller batch" in message
    assert "node '1'" in message and "needs the whole batch" in message
    with sim.capacity(enough := int(re.search(r"memory=(\d+)", message)[1])):
        trained_peaks(sim, make, memory=enough)


@pytest.mark.usefixtures("float64")
def test_activations_are_recomputed_only_where_that_makes_it_fit(sim):
    layers = [each for _ in range(12) for each in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh())]
    module, x, target = nn.Sequential(*layers), torch.randn(1024, 16), torch.randn(1024, 16)
    reference, options = copy.deepcopy(module), {"devices": sim.DEVICES[:1], "loss": nn.MSELoss()}
    roomy = gm.plan(module, (x,), **options)
    assert all(node.span is None for node in roomy.nodes)
    with sim.capacity(predicted(roomy) * 2 // 3):
        with pytest.raises(gm.PlanError, match=r"strategy='auto', which fits in .* recomputed"):
            gm.plan(module, (x,), strategy="single", **options)
        model = gm.parallelize(module, (x,), **options)
        model.step(x, target=target)
    assert "recomputed" in str(model.plan)
    nn.functional.mse_loss(reference(x), target).backward()
    assert_same_state(model, reference)


def test_a_smaller_device_gets_less(sim):
    with sim.capacity(7 * MIB, ["sim:1"]), sim.capacity(18 * MIB, ["sim:0", "sim:2", "sim:3"]):
        plan, peaks = trained_peaks(sim, models.deep_mlp)
    assert [forecast.capacity // MIB for forecast in plan.forecasts] == [18, 7, 18, 18] and peaks[1] < max(peaks)
