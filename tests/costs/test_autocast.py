"""Plans for mixed precision, against real steps under autocast."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from tests.planner import models
from tests.support import Function
from tests.sweeps import LONG, pairs

MODELS = models.ALL if LONG else (models.transformer, models.wide_output, models.u_net, models.tall_mlp)


def peaks(sim, make, optimizer, **options):
    """The predicted one and the real one."""
    module, inputs, target, loss = make()
    sim.write_off()
    options |= {"devices": sim.DEVICES, "loss": loss, "optimizer": optimizer, "autocast": torch.bfloat16}
    model = gm.parallelize(module, inputs, **options)
    optimizer = optimizer(model.parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("sim", torch.bfloat16):
            model.step(*inputs, target=target)
        optimizer.step()
    return max(each.peak_bytes for each in model.plan.forecasts), max(sim.peaks())


@pytest.mark.parametrize(("make", "strategy"), pairs(MODELS, ["single", "pipeline", "model", "data"]))
def test_the_predicted_peak_is_within_15_percent(make, strategy, sim):
    # Replicas' gradients arrive in an order that varies from run to run, and the forecast is for the worst.
    runs = [
        peaks(sim, make, torch.optim.Adam, strategy=strategy) for _ in range(4 if strategy == "data" and LONG else 1)
    ]
    predicted, real = max(runs, key=lambda run: run[1])
    assert predicted == pytest.approx(real, rel=0.15)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_is_cast_once_if_it_is_trained_and_else_for_each_use(frozen, sim):
    def make():
        layer = nn.Linear(256, 256).requires_grad_(not frozen)
        module = nn.Sequential(nn.Linear(256, 256), *[layer] * 4, *[nn.Linear(256, 256) for _ in range(6)])
        return module, (torch.randn(4, 256),), torch.randn(4, 256), nn.MSELoss()

    predicted, real = peaks(sim, make, torch.optim.SGD, strategy="single")
    assert predicted == pytest.approx(real, rel=0.15)


def in_float32(x):
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ torch.ones(8, 8, device=x.device)


def test_values_of_a_gpu_that_is_not_here_have_the_dtypes_of_its_autocast(sim):
    layers = [nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), Function(in_float32), nn.Linear(8, 8), nn.GELU()]
    layers += [nn.Softmax(-1), nn.Linear(8, 8), Function(lambda x: F.normalize(x).cumsum(1)), nn.Linear(8, 8)]
    module, x = nn.Sequential(*layers), torch.randn(4, 8)
    plan = gm.plan(module, (x,), hardware=gm.Hardware(devices=2), strategy="model", autocast=torch.float16)
    expected, x = [], x.to("sim:0")
    with torch.autocast("sim", torch.float16):  # It has CUDA's lists of operators.
        for layer in module.to("sim:0"):
            x = layer(x)
            expected.append(f"{x.dtype}[4, 8]".removeprefix("torch."))
    assert [specs for _, specs, _ in plan.values[1:]] == expected and len(set(expected)) == 2


def test_the_active_autocast_is_the_default_and_halves_transfers():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)

    def sent(**options):
        plan = gm.plan(module, (x,), devices=["cpu", "cpu"], strategy="model", **options)
        return plan.transfers[0].bytes, "for autocast to bfloat16" in str(plan)

    assert sent() == (128, False) and sent(autocast=torch.bfloat16) == (64, True)
    with torch.autocast("cpu"):
        assert sent() == (64, True) and sent(autocast=torch.float32) == (128, False)
    with pytest.raises(gm.PlanError, match=r"`autocast` is torch\.bfloat16, .* not True"):
        sent(autocast=True)


def test_measuring_is_in_the_precision_that_is_planned_for(tmp_path, monkeypatch):
    def measured(**options):
        gm.plan(nn.Linear(4, 4), (torch.randn(2, 4),), devices=["cpu"], memory=1 << 16, costs="measure", **options)
        return set(json.loads(next(tmp_path.iterdir()).read_text())["seconds"])

    monkeypatch.setenv("GRAPHMOD_CACHE", str(tmp_path))
    plain = measured()
    new = measured(autocast=torch.bfloat16) - plain
    assert len(new) > 4 and any("product" in key and "bfloat16" in key for key in new)


def test_groups_of_gpus_that_are_not_here_divide_code_that_indexes():
    module = nn.Sequential(nn.Linear(64, 64), Function(lambda x: x[..., :32].contiguous().tanh()), nn.Linear(32, 64))
    options = {"hardware": gm.Hardware(devices=2), "strategy": "sequence", "autocast": torch.bfloat16}
    plan = gm.plan(module, (torch.empty(1, 512, 64),), **options)
    assert [node.layout for node in plan.nodes[:2]] == ["Shard(1)"] * 2
