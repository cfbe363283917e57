"""What users write in a `forward`. It is opened and exact, or it stays one node and they are told why."""

import collections
import copy
import dataclasses
import math
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import graphmod as gm
from tests.importing.support import assert_same_seeded_call, imported
from tests.support import assert_close
from tests.sweeps import pairs

pytestmark = pytest.mark.usefixtures("float64")
Pair = collections.namedtuple("Pair", "first second")
CONSTANT = torch.ones(4)


@dataclasses.dataclass
class Record:
    value: torch.Tensor
    rows: int
    note: str | None = None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


reverse = Reverse.apply


class Model(nn.Module):
    """Takes `[batch, time, 4]`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.scale, self.calls = function, 2.0, 0
        self.a, self.b, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.drop, self.relu, self.gru = nn.Dropout(0.4), nn.ReLU(inplace=True), nn.GRU(4, 4, batch_first=True)
        self.gain, self.table = nn.Parameter(torch.randn(4)), torch.randn(4)
        self.register_buffer("positions", torch.randn(64, 4), persistent=False)

    def forward(self, x):
        return self.function(self, x)


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.before, self.inner = nn.Linear(4, 4), inner

    def forward(self, x):
        return self.inner(self.before(x))


def residual(m, x):
    y = m.a(x)
    y += x
    m.relu(y)
    return m.b(y) + y


def filled(m, x):
    out = x.new_zeros(x.shape[0], x.shape[1] + 1, 4)
    out[:, 1:] = m.a(x)
    return out


def frozen(m, x):
    with torch.no_grad():
        y = m.a(x) * m.gain
    return m.b(x) * y


def noisy(m, x):
    y = m.a(x)
    if m.training:
        y = y + torch.randn_like(y)
    return m.drop(y) * y + torch.rand(1)


def noise_used_twice(m, x):
    if x.sum() > 900:
        noise = torch.randn_like(x)
        return m.a(x + noise) - noise
    return m.a(x)


def cropped(m, x):
    if x.size(1) > 8:
        x = x[:, :8]
    return m.a(x)


def checked(m, x):
    assert x.shape[1] < 20, f"too long: {x.shape[1]}"
    return m.a(x)


def dropped_in_place(m, x):
    y = m.drop(hidden := m.a(x))
    y += 1
    return y * hidden


def through_view(m, x):
    y = m.a(x)
    y[:, 0].zero_()
    return y


def through_data(m, x):
    y = m.a(x)
    y.data.mul_(2)
    return y


def counting(m, x):
    m.calls += 1
    return m.a(x) * m.calls


def moving(m, x):
    m.positions.mul_(0.5)
    return m.a(x) + m.positions[0]


def stepping(m, x):
    state = x[:, 0]
    for time in range(x.size(1)):
        state = m.a(state + x[:, time])
    return state


def packed(m, x):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1).cpu()
    hidden, last = m.gru(pack_padded_sequence(m.a(x), lengths, batch_first=True, enforce_sorted=False))
    return rnn.pad_packed_sequence(hidden, True)[0], m.b(last[-1])


def catching(m, x):
    try:
        return m.a(x[:, 6])
    except IndexError:
        return m.a(x[:, 0])


def mixed_precision(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.a(x)


OPEN = {
    "sizes": lambda m, x: m.a(x.view(len(x) * x.shape[1], -1)).view(*x.shape) / math.sqrt(x.size(1)) + x.numel(),
    "weights, buffers and attributes": lambda m, x: m.a(x) * m.gain * m.scale + m.positions[: x.size(1)] + m.table,
    "a weight of a sub-module": lambda m, x: F.linear(m.b(x), m.b.weight.T),
    "one module twice": lambda m, x: m.a(m.drop(m.a(x))),
    "a result that is not used": lambda m, x: [m.norm(x.flatten(0, 1).repeat(2, 1)), m.a(x)][1],
    "the mode": lambda m, x: F.dropout(m.a(x), 0.5, m.training) * (2 if m.training else 3),
    "noise in training": noisy,
    "writes in place": residual,
    "assignment": filled,
    "no_grad": frozen,
    "an autograd.Function": lambda m, x: m.b(Reverse.apply(m.a(x))),
    "a branch on a size": cropped,
    "a branch on the data": lambda m, x: m.a(x * 2 if x.sum() > 0 else x.sin()),
    "a branch on the dtype": lambda m, x: m.a(x).clamp(max=torch.finfo(x.dtype).max if x.dtype == torch.half else 1),
    "numpy on a size": lambda m, x: m.a(x) / numpy.sqrt(x.size(1)) + numpy.float64(0.5) * x.size(0),
    "item": lambda m, x: m.a(x) / x.abs().max().item(),
    "selection": lambda m, x: m.a(x[x[..., 0] > -9]),
    "packed sequences": packed,
    "a distribution": lambda m, x: torch.distributions.Normal(m.a(x), m.b(x).exp()).entropy() + m.a(x),
    "an assertion": checked,
    "a module that is made on the spot": lambda m, x: nn.MSELoss()(m.a(x), x),
    "a checkpoint": lambda m, x: checkpoint(lambda y: residual(m, m.drop(y)) * m.gain, m.b(x), use_reentrant=False),
    "all rows as a list": lambda m, x: (rows := list(m.a(x)), torch.cat(rows)),
    "a message": lambda m, x: (torch._check(x.size(0) < 9, lambda: "rows"), print(f"{x.size(0)} {x}"), m.a(x))[2],
    "tables": lambda m, x: {"pair": Pair(m.a(x), None), "all": [*m.gru(x), x, m.gain, x.shape[1]], "max": x.max(1)},
}
CLOSED = {
    "chooses by its data which sub-modules": lambda m, x: m.a(x) if x.sum() > 0 else m.b(x),
    "chooses by its mode which sub-modules": lambda m, x: m.a(x) + (m.b(x) if m.training else 0),
    "chooses by a size which sub-modules": lambda m, x: m.a(x) if x.size(1) < 9 else m.b(x),
    "needs a size as a plain Python number": stepping,
    "needs a number, dtype or device": lambda m, x: m.a(x) * int(x.abs().max() * 9),
    "fails as a graph": lambda m, x: torch.stack([m.a(row) for row in x]),
    "expected a table of 1 entries": lambda m, x: torch.cat([part.softmax(1) for part in m.a(x).split(8, 1)], 1),
    "reads a tensor with tolist": lambda m, x: m.a(x) * x[0, 0].tolist()[0],
    "uses a tensor after it was changed in place": through_view,
    "after it was changed in place through a view": through_data,
    "after it was changed in place|gives other": dropped_in_place,
    "changes 'calls'": counting,
    "changes the attribute 'calls'": lambda m, x: setattr(m, "calls", m.calls) or m.a(x),
    "changes a parameter or buffer in place": moving,
    "uses a tensor that is not its argument": lambda m, x: m.a(x) + CONSTANT,
    "generator of random numbers": lambda m, x: m.a(x) * (1 + (random.random() > 2)),
    "an alias of an autograd.Function": lambda m, x: m.b(reverse(m.a(x))),
    "checkpoint on a module with state": lambda m, x: checkpoint(
        m.norm, x.flatten(0, 1).repeat(2, 1), use_reentrant=False
    ),
    "gives other gradients": lambda m, x: (m.a(x) * (leaf := torch.ones(4).requires_grad_()), leaf),
    "draws random numbers in a branch": noise_used_twice,
    "catches an error": catching,
    "compares a dtype, device or flag with `is`": lambda m, x: m.a(x) * (2 if x.dtype is torch.float32 else 3),
    "uses autocast": mixed_precision,
    "gives other results": lambda m, x: m.a(x) * (2 if type(x.size(0)) is int else 3),
    "gives other results as a graph in": lambda m, x: m.a(x) * (2 if torch.is_grad_enabled() else 3),
}


def assert_same_everywhere(graph, reference):
    for mode, shift, rows, length in [(True, 1, 3, 5), (False, -1, 1, 1), (True, -1, 6, 12), (False, 1, 2, 10)]:
        graph.train(mode), reference.train(mode)
        assert_same_seeded_call(graph, reference, torch.randn(rows, length, 4) + shift)


@pytest.mark.parametrize(("name", "strategy"), pairs(OPEN, ["data", "pipeline"]))
def test_it_is_opened(name, strategy, workers):
    graph, reference = imported(Outer(Model(OPEN[name])), torch.randn(3, 5, 4))
    assert {"inner.a", "inner.b"} & set(graph.find_nodes(nn.Linear))
    assert_same_everywhere(graph, reference)
    if name != "noise in training":
        model = gm.parallelize(graph.eval(), torch.randn(4, 5, 4), devices=workers(2), strategy=strategy)
        assert_same_seeded_call(model.eval(), reference.eval(), torch.randn(5, 9, 4))


@pytest.mark.parametrize("because", CLOSED)
def test_it_stays_one_node_and_the_user_is_told(because):
    reference = copy.deepcopy(model := Outer(Model(CLOSED[because])))
    with pytest.warns(UserWarning, match=rf"'inner' \(Model\), because it .*({because})"):
        graph = gm.from_module(model, torch.randn(3, 5, 4))
    assert list(graph.opaque) == ["inner"] and graph.find_module("inner") is model.inner
    assert graph.find_module("before") is model.before
    assert_same_everywhere(graph, reference)


def test_a_model_that_cannot_be_opened_at_all_keeps_its_keys(workers):
    reference = copy.deepcopy(model := Model(lambda m, x: stepping(m, x) * m.gain + m.positions[0]))
    with pytest.warns(UserWarning, match="the model itself"):
        graph = gm.from_module(model, torch.randn(3, 5, 4))
    assert_same_everywhere(graph, reference)
    assert_same_everywhere(
        gm.parallelize(graph, (torch.randn(4, 5, 4),), devices=workers(2), strategy="data"), reference
    )


def test_a_dataclass_is_returned():
    graph, reference = imported(Model(lambda m, x: Record(m.a(x), x.size(0))), torch.randn(3, 5, 4))
    record = graph(x := torch.randn(2, 1, 4))
    assert (type(record), record.rows, record.note) == (Record, 2, None)
    assert_close(record.value, reference(x).value)


def test_constants_in_the_output_survive_an_edit():
    graph, reference = imported(Model(lambda m, x: (m.a(x), None, 3)), torch.randn(3, 5, 4))
    assert_close(graph.insert("a", nn.ReLU())(x := torch.randn(2, 1, 4)), (reference.a(x).relu(), None, 3))


def test_what_the_model_refuses_the_graph_refuses():
    graph, _ = imported(Model(checked), torch.randn(3, 5, 4))
    for each in (graph, graph.replace("a", nn.Identity()), graph.subgraph(outputs="a")):
        with pytest.raises(AssertionError, match=r"Model refuses such an input at test_forwards.py:\d+"):
            each(torch.randn(3, 20, 4))


def test_a_size_that_no_trial_could_vary_is_checked_at_each_call():
    graph, _ = imported(Model(lambda m, x: m.a(x.view(-1, 601, 4)) * float(x.size(1))), torch.randn(1, 601, 4))
    with pytest.raises(gm.GraphError, match="needs a size as a plain Python number"):
        graph(torch.randn(1, 1202, 4))


def test_a_result_that_turns_from_none_to_a_tensor_is_noticed():
    class Sometimes(nn.Module):
        def forward(self, x):
            return x if x.max() > 50 else None

    model = Model(lambda m, x: m.a(x if (y := m.b(x)) is None else y * 2))
    model.b = Sometimes()
    graph, _ = imported(model, torch.randn(3, 5, 4))
    with pytest.raises(gm.GraphError, match="the result of Sometimes"):
        graph(torch.full((3, 5, 4), 60.0))
