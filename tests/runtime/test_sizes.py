"""New batch sizes and lengths: a proof is reused where it holds for them, and nowhere else."""

import copy
import functools

import pytest
import torch
from torch import nn

import graphmod as gm
from benchmarks import workloads
from graphmod.sharding import propagation
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_step, mlp, place
from tests.support import Function, latest_placements, latest_regions, parallel_pair
from tests.sweeps import some

pytestmark = pytest.mark.usefixtures("float64")
FIRST = [(4, 3), (6, 5), (7, 4), (8, 6)]  # Rows and lengths. The last is the first of a family.


def proofs(action):
    made, judge = [], propagation.judge
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(propagation, "judge", lambda *args: made.append(1) or judge(*args))
        action()
    return len(made)


def check_gpt(place, kind):
    net = workloads.GPT(12, 2, 2, words=11, dropout=0.0)
    twin = copy.deepcopy(net)
    graph = net if kind == "plain" else gm.from_module(net, (torch.randint(11, (4, 3)),))
    meshes = [(0, 1)] if kind in ("plain", "imported") else [(0,)] * 12 + [(1,)] * 50
    model, _ = place(graph, meshes, 2 if kind == "pipeline" else 1, loss=workloads.token_loss)

    def steps(sizes):
        for size in sizes:
            assert_same_step(model, twin, torch.randint(11, size), target=torch.randint(11, size))

    assert proofs(lambda: steps(FIRST)) > 0 or kind == "model"
    assert proofs(lambda: steps([(9, 2), (5, 17), (12, 12), (4, 3)])) == 0
    steps([(4, 1), (1, 4), (3, 9)])


@pytest.mark.parametrize("kind", some(["plain", "pipeline", "imported"]))
def test_after_a_few_sizes_a_new_one_needs_no_analysis(kind, workers):
    check_gpt(functools.partial(place, workers(2)), kind)


@pytest.mark.parametrize("kind", some(["pipeline", "plain", "model"], 3))
def test_nor_does_it_across_ranks(kind):
    on_ranks(2, lambda: check_gpt(functools.partial(place, "auto"), kind))


def test_nor_with_one_row_on_each_worker_nor_in_a_table(workers):
    net = nn.Sequential(nn.Conv1d(2, 3, 3, stride=2), nn.BatchNorm1d(3), Function(lambda x: x.softmax(-1)))
    twin = Function(lambda self, x: self.module(x), module=copy.deepcopy(net))
    table = gm.DataParallelTable(net, workers(2))

    def calls(lengths):
        for length in lengths:
            assert_same_call(table, twin, torch.randn(2, 2, length))

    calls([5, 8, 9, 12])
    assert proofs(lambda: calls([6, 21, 40])) == 0
    assert set(latest_placements(table).values()) == {2}


def test_nor_where_a_table_takes_what_an_earlier_node_made(workers):
    x = gm.Input((None, 3))
    table = gm.DataParallelTable(nn.Linear(3, 2), workers(2))
    graph = gm.Graph(x, x >> nn.Linear(3, 3) >> table >> nn.Tanh())
    twin = nn.Sequential(copy.deepcopy(graph.linear), copy.deepcopy(table.module), nn.Tanh())
    model = gm.parallelize(graph, devices=workers(2), strategy="data")

    def calls(sizes):
        for size in sizes:
            rows = torch.randn(*size, 3)
            torch.testing.assert_close(model(rows).cpu(), twin(rows))

    calls(FIRST)
    assert proofs(lambda: calls([(9, 2), (5, 17)])) == 0
    calls([(1, 4)])


TEN = 10
# Each keeps rows apart at the first sizes, and not at some of the later ones.
TRAPS = {
    "a branch on the rows": lambda x: x - x.mean(0) if len(x) > 10 else x,
    "a branch on a shard's rows": lambda x: x * 2 if len(x) < 12 else x * 3,
    "a branch on the length": lambda x: x.flip(0) if x.shape[1] % 7 == 0 else x,
    "a branch on equal sizes": lambda x: x.transpose(0, 1) if x.shape[0] == x.shape[1] * 5 else x,
    "a quotient of the rows": lambda x: x + len(x) // 12,
    "a quotient of their size": lambda x: x + x.size(0) // 12,
    "a size from a quotient": lambda x: x + x.new_ones(x.size(0) // 12 + 1).sum(),
    "the first rows": lambda x: x[:10],
    "chunks of rows": lambda x: torch.cat([part.softmax(-1) * (1 + at) for at, part in enumerate(x.split(10))]),
    "a squeeze": lambda x: x.squeeze().softmax(-2).view(x.shape) if x.shape[1] == 1 else x,
    "a loop over the length": lambda x: torch.stack([x[:, at] * at for at in range(x.shape[1])], 1),
    "a test for int": lambda x: x.flip(0) if isinstance(x.size(0), int) and x.size(1) > 9 else x,
    "a test of the type": lambda x: x.flip(0) if type(x.size(1)) is int and x.size(1) > 9 else x,
    "a test of identity": lambda x: x.flip(0) if x.size(1) is TEN else x,
    "a size as text": lambda x: x.flip(0) if f"{x.size(1)}" in ("10", "14") else x,
    "a scale from the length": lambda x: x * x.shape[1] ** -0.5 if x.shape[1] ** 0.5 < 3 else x.cumsum(0),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_size_at_which_the_proof_does_not_hold_is_analysed_anew(trap, workers):
    net = nn.Sequential(nn.Linear(3, 3), Function(TRAPS[trap]), nn.Linear(3, 2))
    model, twin = parallel_pair(net, workers(2))
    for rows, length in [*FIRST, (9, 2), (12, 5), (14, 7), (10, 2), (6, 1), (26, 10), (2, 14), (1, 3), (5, 5)]:
        assert_same_call(model, twin, torch.randn(rows, length, 3))


def test_a_change_of_the_model_reaches_sizes_that_were_never_analysed(workers):
    mixer = Function(lambda self, x: x.softmax(self.dim), dim=1)
    model, twin = parallel_pair(nn.Sequential(mlp(3), mixer), workers(2))
    for size in [*FIRST, (9, 9)]:
        assert_same_call(model, twin, torch.randn(*size, 3))
    assert latest_regions(model)[0].resized
    mixer.dim = twin[1].dim = 0
    for size in [(9, 9), (11, 2)]:
        assert_same_call(model, twin, torch.randn(*size, 3))
        assert isinstance(latest_placements(model)["1"], str)


def test_a_wrong_size_is_still_refused_by_a_nested_graph(workers):
    inner = gm.Graph(x := gm.Input((None, 3)), x.sin())
    model, twin = parallel_pair(nn.Sequential(nn.Tanh(), inner), workers(2))
    for size in FIRST:
        assert_same_call(model, twin, torch.randn(*size, 3))
    with pytest.raises(gm.GraphError, match="cannot take its value"):
        model(torch.randn(8, 9, 4))
