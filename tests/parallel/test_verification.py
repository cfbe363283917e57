"""`verify`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from graphmod.calls import guard, losses
from tests.support import Function, assert_close, gradients, three_inputs


def graph_around(module):
    x = gm.Input(4)
    hidden = (x >> nn.Linear(4, 4) >> nn.BatchNorm1d(4) >> nn.Dropout()).annotate("before")
    return gm.Graph(x, ((hidden >> module).annotate("suspect") >> nn.Linear(4, 3)).annotate("after"))


def count_calls(self, x):
    self.calls += 1
    return x + torch.randn_like(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sound_model_passes_and_keeps_no_trace(dtype, devices):
    counter = Function(count_calls, calls=0)
    model = gm.parallelize(graph_around(counter).to(dtype), devices=devices, loss=nn.CrossEntropyLoss())
    x, target = torch.randn(9, 4, dtype=dtype, requires_grad=True), torch.randint(3, (9,))
    model.step(x.detach(), target=target)
    before = copy.deepcopy((model.state_dict(), gradients(model), torch.get_rng_state(), counter.calls))
    weights = list(model.parameters())
    for report in (gm.verify(model, x), gm.verify(model, x, target=target)):
        assert report.ok and report.node is None and report.compared > 20, str(report)
    assert_close((model.state_dict(), gradients(model), torch.get_rng_state(), counter.calls), before, 0)
    assert x.grad is None and all(a is b for a, b in zip(model.parameters(), weights, strict=True))


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


@pytest.mark.parametrize(
    ("lie", "kind"),
    [
        (lambda x: x - x.mean(0), "value"),
        (lambda x: x + 0.01 * x.cumsum(0), "value"),
        (CentredGradient.apply, "gradient"),
    ],
)
def test_a_false_declaration_is_found_at_its_node(lie, kind, devices):
    model = gm.parallelize(graph_around(gm.rowwise(Function(lie))), devices=devices)
    report = gm.verify(model, torch.randn(9, 4))
    assert not report.ok and (report.node, report.differences[0].kind) == ("suspect", kind)
    assert "'suspect'" in str(report)


def test_a_fault_planted_in_the_runtime_is_found(devices, monkeypatch):
    model = gm.parallelize(graph_around(nn.Tanh()), devices=devices, loss=nn.CrossEntropyLoss())
    x, target = torch.randn(9, 4), torch.randint(3, (9,))
    monkeypatch.setattr(losses, "replicated", lambda function, given, *_: function(**given))
    assert gm.verify(model, x).ok and gm.verify(model, x, target=target).node == "<loss>"
    monkeypatch.setattr(guard, "batch_norm", lambda given, group: F.batch_norm(**given))
    assert gm.verify(model, x).node == "batch_norm1d"


def test_graphs_tables_and_plain_modules_can_be_verified(devices):
    assert gm.verify(three_inputs(devices)[0], *[torch.randn(5, width) for width in (20, 10, 10)]).ok
    assert gm.verify(gm.parallelize(nn.LSTM(3, 3, 2, dropout=0.5), devices=devices), torch.randn(2, 8, 3)).ok
    norm = gm.per_shard_statistics(nn.BatchNorm1d(3))
    assert not gm.verify(gm.DataParallelTable(norm, devices), torch.randn(16, 3)).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_fault_is_found_whatever_the_precision_around_it(dtype, devices):
    x = gm.Input(4)
    suspect = (x >> nn.Linear(4, 4) >> gm.rowwise(Function(lambda x: x + 1e-6 * x.mean(0)))).annotate("suspect")
    model = gm.parallelize(gm.Graph(x, [suspect, (x > 0).bfloat16()]).to(dtype), devices=devices)
    assert gm.verify(model, torch.randn(9, 4, dtype=dtype)).node == "suspect"


def test_relus_that_rounding_flips_raise_no_alarm(devices):
    # The middle rows equal the batch's mean, so rounding alone decides on which side of zero they fall.
    rows = torch.randn(30, 8, dtype=torch.float64) + 3
    x = torch.cat([rows, rows.mean(0).expand(4, -1)]).float()
    norm = nn.BatchNorm1d(8)
    nn.init.constant_(norm.bias, 1e-12)
    assert gm.verify(gm.parallelize(nn.Sequential(norm, nn.ReLU()), devices=devices), x).ok
