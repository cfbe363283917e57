"""Many ranks, as the first of them sees the job under PyTorch's fake process group, which sends nothing.

So these tests check shapes, and that the whole program, with the instructions of every rank, cannot deadlock.
"""

import itertools

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.distributed.sharded_tensor import piece_of
from graphmod.planner.schedule import Collective
from tests.ranks.support import fake_ranks
from tests.support import assert_cannot_deadlock, seated

OPTIONS = {"loss": nn.CrossEntropyLoss(), "costs": "estimate"}


def layers(width, depth):
    return nn.Sequential(*[each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())])


def train_a_step(model, x, y):
    """Returns what each rank communicates."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss, output = model.step(x, target=y, return_output=True)
    optimizer.step()
    assert loss.shape == () and output.shape == x.shape
    assert all(each.grad is None or each.grad.shape == each.shape for each in model.parameters())
    operations = assert_cannot_deadlock(model)
    assert len(operations) == len(model.plan.devices)
    return operations


@pytest.mark.parametrize("size", [64, 1024])
def test_a_batch_is_split_over_all_ranks(size):
    x, y, seen = torch.randn(2 * size + 3, 8), torch.randint(8, (2 * size + 3,)), []
    with fake_ranks(size):
        model = gm.parallelize(layers(8, 2), (x,), strategy="data", **OPTIONS)
        assert len(model.plan.devices) == size
        assert all(node.rows == (3, 3, 3) + (2,) * (size - 3) for node in model.plan.nodes if node.layer == "Linear")
        operations = train_a_step(model, x, y)
        assert all(isinstance(each, Collective) for each in operations[size - 1]) and len(operations[size - 1]) < 8
        assert all(each.grad is not None for each in model.parameters())
        for batch, target in model.loader(torch.utils.data.TensorDataset(x[:-3], y[:-3]), len(x)):
            seen += [len(piece) for piece in batch.pieces if piece is not None]
            train_a_step(model, batch, target)
    assert seen == [2]


def test_each_of_64_stages_holds_only_its_own_layers():
    x, y = torch.randn(16, 64), torch.randint(64, (16,))
    with fake_ranks(64):
        model = gm.parallelize(layers(64, 64), (x,), strategy="pipeline", microbatches=4, **OPTIONS)
        assert {worker for node in model.plan.nodes for worker in node.workers} == set(range(64))
        assert sum(each.piece.numel() > 0 for each in model.parameters()) <= 4
        assert len(train_a_step(model, x, y)[40]) > 8


@pytest.mark.parametrize("size", [64, 1024])
def test_a_pipeline_of_wide_stages_with_a_tied_weight_and_a_skip_cannot_deadlock(size):
    first, last = nn.Linear(8, 8), nn.Linear(8, 8)
    last.weight = first.weight
    x = gm.Input(8)
    skip = x >> first
    graph = gm.Graph(x, (skip >> nn.Linear(8, 8) >> nn.Linear(8, 8)) + skip >> last)
    ends = [0, size // 8, size // 2, 3 * size // 4, size]  # Stages differ in width, so rows are dealt out anew.
    meshes = [tuple(range(start, stop)) for start, stop in itertools.pairwise(ends)]
    with fake_ranks(size):
        model = seated(graph, "auto", [*meshes, meshes[-1], meshes[-1]], 3, loss=OPTIONS["loss"])
        train_a_step(model, batch := torch.randn(3 * size, 8), torch.randint(8, (3 * size,)))
        model(batch).sum().backward()
        assert_cannot_deadlock(model)


@pytest.mark.parametrize("size", [64, 1024])
def test_a_graph_larger_than_any_rank_is_sharded(size):
    with torch.device("meta"):
        graph = layers(4096, 4)  # 1 GiB, with gradients and Adam's state.
    x, y, memory = torch.randn(size, 4096), torch.randint(4096, (size,)), 256 << 20
    with fake_ranks(size):
        model = gm.parallelize(graph, (x,), memory=memory, **OPTIONS)
        assert 0 < 4 * sum(piece_of(each).nbytes for each in model.parameters()) < memory
        assert max(forecast.peak_bytes for forecast in model.plan.forecasts) <= memory
        train_a_step(model, x, y)
