"""Many ranks, under PyTorch's fake process group. It sends nothing, so these tests check shapes only."""

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.ranks.support import fake_ranks

OPTIONS = {"loss": nn.CrossEntropyLoss(), "costs": "estimate"}


def layers(width, depth):
    return nn.Sequential(*[each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())])


def train_a_step(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss, output = model.step(x, target=y, return_output=True)
    optimizer.step()
    assert loss.shape == () and output.shape == x.shape
    assert all(each.grad is None or each.grad.shape == each.shape for each in model.parameters())


@pytest.mark.parametrize("size, rank", [(64, 0), (64, 63), (1024, 517)])
def test_a_batch_is_split_over_all_ranks(size, rank):
    x, y, seen = torch.randn(2 * size + 3, 8), torch.randint(8, (2 * size + 3,)), []
    with fake_ranks(size, rank):
        model = gm.parallelize(layers(8, 2), (x,), strategy="data", **OPTIONS)
        assert len(model.plan.devices) == size
        assert all(node.rows == (3, 3, 3) + (2,) * (size - 3) for node in model.plan.nodes if node.layer == "Linear")
        train_a_step(model, x, y)
        assert all(each.grad is not None for each in model.parameters())
        for batch, target in model.loader(torch.utils.data.TensorDataset(x, y), len(x)):
            seen += [len(piece) for piece in batch.pieces if piece is not None]
            train_a_step(model, batch, target)
    assert seen == [3 if rank < 3 else 2]


@pytest.mark.parametrize("rank", [0, 40, 63])
def test_each_of_64_stages_holds_only_its_own_layers(rank):
    x, y = torch.randn(16, 64), torch.randint(64, (16,))
    with fake_ranks(64, rank):
        model = gm.parallelize(layers(64, 64), (x,), strategy="pipeline", microbatches=4, **OPTIONS)
        assert {worker for node in model.plan.nodes for worker in node.workers} == set(range(64))
        assert len(list(model.parameters())) <= 4
        train_a_step(model, x, y)


@pytest.mark.parametrize("size, rank", [(64, 5), (1024, 1023)])
def test_a_graph_larger_than_any_rank_is_sharded(size, rank):
    with torch.device("meta"):
        graph = layers(4096, 4)  # 1 GiB, with gradients and Adam's state.
    x, y, memory = torch.randn(size, 4096), torch.randint(4096, (size,)), 256 << 20
    with fake_ranks(size, rank):
        model = gm.parallelize(graph, (x,), memory=memory, **OPTIONS)
        assert 0 < 4 * sum(each.nbytes for each in model.parameters()) < memory
        assert max(forecast.peak_bytes for forecast in model.plan.forecasts) <= memory
        train_a_step(model, x, y)
