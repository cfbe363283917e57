"""Models with much to fuse, beside their twins in plain PyTorch."""

import collections
import contextlib
import copy
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import graphmod as gm
from graphmod.fusion import batched, costs
from tests.support import assert_close, forward_backward

LANES = 12
PRODUCTS = ("addmm", "mm", "bmm", "baddbmm", "convolution")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def operators(model, *inputs):
    """How often forward calls each. It leaves the model's buffers and the generator as they were."""
    buffers = [(each, each.clone()) for each in model.buffers()]
    with torch.random.fork_rng([]), Counting() as counting:
        model(*inputs)
    for buffer, saved in buffers:
        buffer.data.copy_(saved)
    return counting.calls


def products(model, *inputs):
    calls = operators(model, *inputs)
    return sum(calls[name] for name in PRODUCTS)


@contextlib.contextmanager
def fusing_at_any_cost():
    """The list gains the name of each block that then runs fused."""
    seen, commit = [], batched.Batched.commit
    with (
        mock.patch.multiple(costs, gain=lambda *_, **__: 1, group_gain=lambda *_, **__: 1),
        mock.patch.object(
            batched.Batched, "commit", lambda self, *args: seen.append(self.block.name) or commit(self, *args)
        ),
    ):
        yield seen


def mlp(width=6):
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, width))


class Branches(nn.Module):
    """Every branch reads the one input, or with `apart` each its own. `join` takes the list of their results."""

    def __init__(self, branches, join=None, apart=False):
        super().__init__()
        self.branches, self.join, self.apart = nn.ModuleList(branches), join, apart

    def forward(self, *inputs):
        given = inputs if self.apart else inputs * len(self.branches)
        results = [branch(each) for branch, each in zip(self.branches, given, strict=True)]
        return self.join(results) if self.join else results


def declared(branches, join=None, apart=False):
    """A graph of them, and its twin. Both have their weights in one order."""
    twin = copy.deepcopy(Branches(branches, join, apart))
    inputs = [gm.Input() for _ in branches] if apart else gm.Input()
    results = inputs >> (gm.ParallelTable if apart else gm.ConcatTable)(*branches)
    return gm.Graph(inputs, results >> join if join else results), twin


def between(*layers):
    return lambda: nn.Sequential(nn.Linear(6, 6), *copy.deepcopy(layers), nn.Linear(6, 3)).double()


def assert_same(model, twin, *inputs, tolerance=1e-9):
    results = []
    for each in (model, twin):
        torch.manual_seed(1)
        results.append(forward_backward(each, inputs, {}))
    assert_close(*results, tolerance)
    assert_close(state(model), state(twin), tolerance)


def state(module):
    return [[each.detach(), each.grad] for each in module.parameters()], list(module.buffers())


def char_rnn_graph(net):
    """The unrolled model of the benchmarks as nngraph users declare it: one cell graph, applied at every step."""
    cells = []
    for from_input, from_state in zip(net.from_input, net.from_state, strict=True):
        x, h, c = gm.Input(), gm.Input(), gm.Input()
        write, keep, read, new = torch.chunk((x >> from_input) + (h >> from_state), 4, 1).unpack(4)
        kept = keep.sigmoid() * c + write.sigmoid() * new.tanh()
        cells.append(gm.Graph([x, h, c], [read.sigmoid() * kept.tanh(), kept]))
    ids, start = gm.Input(dtype=torch.int64), gm.Input()
    embedded, states, outputs = ids >> net.embed, [(start, start)] * len(cells), []
    for step in range(net.steps):
        x = embedded[:, step]
        for layer, cell in enumerate(cells):
            x, _ = states[layer] = cell(x, *states[layer]).unpack(2)
        outputs.append(x >> net.head)
    return gm.Graph([ids, start], outputs)
