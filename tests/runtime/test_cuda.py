"""What only a real CUDA device can show."""

import copy
import warnings

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.support import Function, assert_close, assert_same_call, assert_wholly_split, parallel_pair

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("float64")]


def flatten_then_run(self, x):
    self.lstm.flatten_parameters()
    return self.lstm(x)[0]


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("owner", ["a GPU", "the CPU"])
def test_cudnn_finds_each_replicas_weights_contiguous(flatten, owner, devices):
    lstm = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)
    module = Function(flatten_then_run, lstm=lstm) if flatten else lstm
    reference = gm.DataParallelTable(copy.deepcopy(module), "cpu")
    table = gm.DataParallelTable(module.to(devices[0] if owner == "a GPU" else "cpu"), devices)
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(action="error"):
            for _ in range(2):
                assert_same_call(table, reference, x := torch.randn(6, 5, 8))
                with torch.no_grad():
                    assert_close(table(x), reference(x))
    finally:
        torch.set_warn_always(False)
    assert_wholly_split(table, len(devices))


def test_copies_are_ordered_after_slow_work_on_the_callers_stream(devices):
    model, reference = parallel_pair(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 8)), devices)
    source = torch.randn(256, 64)
    ready, x = source.cuda(), torch.zeros(256, 64, device="cuda", requires_grad=True)
    model(x).sum().backward()  # Analysis takes longer than the delay below.
    reference(torch.zeros(256, 64)).sum().backward()
    x.grad = None
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        with torch.no_grad():
            x.copy_(ready)
        output = model(x)
        output.square().sum().backward()
        results = output.detach().clone(), x.grad.clone()
    stream.synchronize()
    (expected := reference(source.requires_grad_())).square().sum().backward()
    assert_close(results, (expected.detach(), source.grad))


def test_a_step_leaves_the_current_device_and_its_generator_alone(devices):
    model, _ = parallel_pair(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), devices)
    device, state = torch.cuda.current_device(), torch.cuda.get_rng_state()
    model(torch.randn(8, 4)).sum().backward()
    assert torch.cuda.current_device() == device and torch.equal(torch.cuda.get_rng_state(), state)
