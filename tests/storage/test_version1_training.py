"""A version 1 plan must run, and a version 1 checkpoint resume, for good.

The plan is a pipeline for two workers. Two ranks wrote the checkpoint after the first two steps of `train`, with the
first layer's weights sliced by columns.
"""

from pathlib import Path

import torch
from torch import nn

import graphmod as gm
from tests.support import assert_close, assert_same_state

FOLDER = Path(__file__).parent


def declare():
    x = gm.Input(3, name="x")
    graph = gm.Graph(x, x >> nn.Linear(3, 5) >> nn.BatchNorm1d(5) >> nn.Tanh() >> nn.Linear(5, 2)).double()
    for weight in graph.parameters():
        weight.data.copy_(torch.arange(1, weight.numel() + 1, dtype=torch.float64).sin().view_as(weight))
    return graph


def batch(step):
    values = torch.arange(30, dtype=torch.float64).add(step).square().cos()
    return values[:18].view(6, 3), values[18:].view(6, 2)


def tools(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train(model, optimizer, scheduler, steps):
    for x, target in map(batch, steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
        scheduler.step()


def test_the_kept_plan_runs():
    plan = gm.Plan.from_json((FOLDER / "version1-plan.json").read_text())
    assert plan.microbatches == 3 and {node.workers for node in plan.nodes} == {(0,), (1,)} and plan.timeline
    model, plain, (x, target) = gm.parallelize(declare(), plan=plan, loss=nn.MSELoss()), declare(), batch(0)
    (expected := nn.functional.mse_loss(plain(x), target)).backward()
    assert_close(model.step(x, target=target), expected.detach())
    assert_same_state(model, plain)


def test_the_kept_checkpoint_resumes():
    resumed, unbroken = declare(), declare()
    optimizer, scheduler = tools(resumed)
    assert gm.load_checkpoint(FOLDER / "version1-checkpoint", resumed, optimizer, scheduler=scheduler) == {"step": 2}
    train(resumed, optimizer, scheduler, range(2, 4))
    train(unbroken, *tools(unbroken), range(4))
    assert_same_state(resumed, unbroken)
