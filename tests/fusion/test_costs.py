"""What is fused at the real prices."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from benchmarks import workloads
from tests.fusion.support import (
    LANES,
    assert_same,
    declared,
    mlp,
    operators,
    products,
    state,
)
from tests.support import assert_close, seated

pytestmark = pytest.mark.usefixtures("float64")


def test_an_unrolled_cell_takes_all_its_inputs_at_once():
    net, ids = workloads.CharRNN(4, 20), torch.randint(64, (3, 20))
    twin, graph = copy.deepcopy(net), gm.from_module(net, (ids,))
    calls = operators(graph, ids)
    assert (calls["addmm"], calls["select"]) == (2 * 20 + 3, 0)
    assert_same(graph, twin, ids)


def test_what_would_not_gain_is_left_alone():
    few, _ = declared([mlp(), mlp()])
    large, _ = declared([nn.Linear(256, 256) for _ in range(LANES)])
    small, _ = declared([mlp() for _ in range(LANES)], gm.JoinTable(1), apart=True)
    assert products(few, torch.randn(4, 6)) == 4
    assert products(large, torch.randn(4, 256)) == LANES
    assert products(small, *[torch.randn(20_000, 6)] * LANES) == 2 * LANES
    assert products(small, *[torch.randn(2, 6)] * LANES) == 2


def test_every_call_rounds_alike():
    graph, _ = declared([mlp().float() for _ in range(LANES)], gm.JoinTable(1))
    x = torch.randn(4, 6).float()
    assert torch.equal(graph(x), graph(x))


@pytest.mark.parametrize("strategy", ["single", "data", "model", "pipeline"])
def test_under_every_strategy(strategy, workers):
    towers = [gm.ConcatTable(*[mlp(1) for _ in range(LANES)]), gm.JoinTable(1), nn.Linear(LANES, 6)]
    net = nn.Sequential(*towers, *copy.deepcopy(towers))
    twin, x, y = copy.deepcopy(net), torch.randn(8, 6), torch.randn(8, 6)
    seats = [(0,)] * (3 * LANES + 2) + [(1,)] * (3 * LANES + 2) + [(1,)]
    if strategy in ("single", "data"):
        model = gm.parallelize(net, (x,), devices=workers(2), strategy=strategy, loss=nn.MSELoss(), costs="estimate")
    else:
        model = seated(net, workers(2), seats, 2 if strategy == "pipeline" else 1, (x,), loss=nn.MSELoss())
    for _ in range(2):
        (expected := F.mse_loss(twin(x), y)).backward()
        assert_close([model.step(x, target=y), state(model)], [expected, state(twin)])
    assert products(model, x) == 6 * (2 if strategy in ("data", "pipeline") else 1)
    assert "one wider layer" in model.code and "one batched operation" in model.code
