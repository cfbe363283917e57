"""Which values are cut: one that holds no rows stays a copy, whatever its sizes happen to be."""

import copy
import functools

import pytest
import torch
from torch import nn

import graphmod as gm
from benchmarks.workloads import GPT, token_loss
from tests.scheduled import assert_same_step
from tests.support import Function, assert_ran_whole, assert_same_call, latest_placements, latest_regions, parallel_pair
from tests.sweeps import pairs

pytestmark = pytest.mark.usefixtures("float64")


@functools.cache
def _gpt():
    model = GPT(8, 1, 2, words=16, dropout=0.0)
    return gm.from_module(model, torch.randint(16, (3, 5))), model


@pytest.mark.parametrize(
    ("shape", "way"),
    pairs([(8, 16), (8, 8), (4, 8), (2, 8)], [(2, "data"), (2, "pipeline"), (4, "data"), (4, "pipeline")]),
)
def test_positions_are_not_taken_for_rows(shape, way, workers):
    count, strategy = way
    graph, plain = map(copy.deepcopy, _gpt())
    ids, target = torch.randint(16, (2, *shape))
    options = {"loss": token_loss, "example_target": target, "microbatches": 2 if strategy == "pipeline" else None}
    model = gm.parallelize(graph, (ids,), devices=workers(count), strategy=strategy, **options)
    assert [node.name for node in model.plan.nodes if node.reason] == []
    assert_same_step(model, plain, ids, target=target)
    placements = latest_placements(model)
    shards = min(count, shape[0]) if strategy == "data" else 2
    assert "positions" not in placements and placements["add"] == shards and set(placements.values()) == {shards}
    assert len(latest_regions(model)) == 1  # A second would keep backward from starting early.


@pytest.mark.parametrize("shape", [(4, 4), (4, 8)])
def test_a_declared_table_of_positions_stays_a_copy_through_several_nodes(shape, workers):
    x = gm.Input((shape[1], 3))
    steps = x >> Function(lambda x: torch.arange(x.size(1), device=x.device))
    table = steps >> nn.Embedding(8, 3) >> nn.Linear(3, 3)
    total = x + table
    gm.name_nodes(locals())
    model, reference = parallel_pair(gm.Graph(x, total), workers(2), rows := torch.randn(*shape, 3))
    assert_same_call(model, reference, rows)
    assert latest_placements(model) == {"steps": 2, "total": 2}
    assert [node.placement for node in model.plan.nodes] == ["split", "copied", "copied", "split"]


@pytest.mark.parametrize("shape", [(4, 4), (4, 8)])
def test_noise_that_all_rows_share_is_drawn_whole_and_the_rest_is_split(shape, workers):
    def forward(self, x):
        return x + self.mix(self.drop(self.table(torch.arange(x.size(1), device=x.device))))

    plain = Function(forward, table=nn.Embedding(8, 3), drop=nn.Dropout(1e-12), mix=nn.Linear(3, 3))
    model, _ = parallel_pair(gm.from_module(copy.deepcopy(plain), rows := torch.randn(*shape, 3)), workers(2), rows)
    assert_same_call(model, plain, rows)
    placements = latest_placements(model)
    assert "all rows share" in placements["drop"] and placements["add"] == 2


def test_a_copy_is_cut_where_it_has_an_entry_for_each_row(workers):
    x = gm.Input(3)
    table = x >> Function(lambda x: torch.arange(12.0, device=x.device).view(4, 3))
    total = x + table
    gm.name_nodes(locals())
    model, reference = parallel_pair(gm.Graph(x, total), workers(2), rows := torch.randn(4, 3))
    assert_same_call(model, reference, rows)
    assert latest_placements(model)["total"] == 2


def test_a_batch_size_that_is_written_into_the_code_gets_a_plain_reason(workers):
    model, reference = parallel_pair(Function(lambda x: x.view(6, 2, 2)), workers(2), rows := torch.randn(6, 4))
    assert_same_call(model, reference, rows)
    assert [node.reason for node in model.plan.nodes] == ["has sizes that fit only the whole batch"]
    assert_ran_whole(model, "has sizes that fit only the whole batch")
