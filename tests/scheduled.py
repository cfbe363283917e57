"""Helpers for tests of scheduled plans, which work in one process and on a rank."""

import copy

import torch.distributed as dist
from torch import nn

from tests import support
from tests.ranks.checks import assert_same_share
from tests.support import assert_close, forward_backward, seated


def place(devices, module, seats, microbatches=1, **options):
    twin = copy.deepcopy(module)
    return seated(module, devices, seats, microbatches, **options), twin


def assert_same_state(model, twin, tolerance=1e-9):
    (assert_same_share if dist.is_initialized() else support.assert_same_state)(model, twin, tolerance)


def assert_same_call(model, twin, *args, **kwargs):
    assert_close(forward_backward(model, args, kwargs), forward_backward(twin, args, kwargs))
    assert_same_state(model, twin)


def assert_same_step(model, twin, *inputs, target, weight=1.0):
    ours, theirs = ([each.clone().requires_grad_(each.is_floating_point()) for each in inputs] for _ in range(2))
    loss = model.plan.loss(output := twin(*theirs), target)
    (loss * weight).backward()
    assert_close(model.step(*ours, target=target, weight=weight, return_output=True), (loss.detach(), output))
    assert_close([each.grad for each in ours], [each.grad for each in theirs])
    assert_same_state(model, twin)


def everyones(log):
    if not dist.is_initialized():
        return log
    dist.all_gather_object(logs := [None] * dist.get_world_size(), log)
    return [entry for each in logs for entry in each]


def mlp(width=4, layers=3):
    return nn.Sequential(*[layer for _ in range(layers) for layer in (nn.Linear(width, width), nn.Tanh())])
