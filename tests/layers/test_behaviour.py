"""Edge cases, the differences from Lua, and how layers dissolve in a graph."""

import pytest
import torch
from torch import nn

import graphmod as gm

assert_close = torch.testing.assert_close


class DoubleInPlace(nn.Module):
    def forward(self, x):
        return x.mul_(2)


def graph_of(layer):
    node = gm.Input()
    return gm.Graph(node, (node >> layer).annotate("node"))


def steps(graph, *example):
    return [node.name for node in gm.plan(graph, example, devices=["cpu"], strategy="single").nodes]


@pytest.mark.parametrize(
    ("offset", "length", "expected"),
    [(1, -1, [1, 2, 3]), (1, -2, [1, 2]), (-2, 2, [2, 3]), (-3, -2, [1, 2]), (-1, 1, [3]), (2, 0, []), (4, -1, [])],
)
def test_negative_offsets_and_lengths_count_from_the_end(offset, length, expected):
    assert gm.NarrowTable(offset, length)((0, 1, 2, 3)) == expected
    assert gm.Narrow(0, offset, length)(torch.arange(4)).tolist() == expected


def test_select_table_prefers_a_key_to_a_position():
    assert gm.SelectTable("b")({"a": 1, "b": 2}) == 2
    assert gm.SelectTable(0)({1: "first", 0: "second"}) == "second"
    assert gm.SelectTable(0)({"a": 1, "b": 2}) == 1


def test_flatten_table_opens_every_kind_of_table():
    assert gm.FlattenTable()({"a": (1, [2]), "b": [], "c": {"d": 3}}) == [1, 2, 3]


@pytest.mark.parametrize("layer", [gm.CMaxTable(), gm.CMinTable()])
def test_a_tie_shares_its_gradient(layer):
    table = [torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)]
    assert_close(torch.autograd.grad(layer(table).sum(), table), [torch.full((2,), 0.5)] * 2)


def test_a_bias_or_a_scalar_broadcasts():
    x, bias, scalar = torch.randn(4, 3), torch.randn(3), torch.tensor(2.0)
    assert_close(gm.CAddTable()([bias, x, scalar]), bias + x + scalar)
    assert_close(gm.DotProduct()([x, bias]), x @ bias)


def test_mv_takes_a_strided_vector():
    matrix = torch.randn(3, 3)
    assert_close(gm.MV()([matrix, matrix[:, 1]]), matrix @ matrix[:, 1])


def test_pairwise_distance_of_equal_rows_is_zero_with_a_finite_gradient():
    x = torch.randn(2, 3, requires_grad=True)
    distance = gm.PairwiseDistance()([x, x.detach()])
    assert distance.tolist() == [0, 0]
    assert torch.autograd.grad(distance.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_cosine_of_zero_and_of_long_vectors_is_finite(dtype):
    x = torch.tensor([[0, 0], [300, 400]], dtype=dtype)
    assert_close(gm.CosineDistance()([x, x]), torch.tensor([0, 1], dtype=dtype))


def test_mixture_needs_no_batch():
    gate, experts = torch.randn(2), torch.randn(2, 3)
    assert_close(gm.MixtureTable()([gate, list(experts)]), gate @ experts)
    assert_close(gm.MixtureTable(0)([gate, experts]), gate @ experts)


def test_containers_number_their_children():
    shared = nn.Linear(2, 2, bias=False)
    table = gm.ParallelTable(shared, nn.Tanh(), shared)
    assert list(table.state_dict()) == ["0.weight", "2.weight"]
    assert (len(table), table[-1], list(table)) == (3, shared, [shared, table[1], shared])
    assert list(gm.MapTable(shared).state_dict()) == ["module.weight"]


def test_repr_shows_the_arguments():
    assert repr(gm.Narrow(1, -2)) == "Narrow(dim=1, offset=-2, length=1)"
    assert repr(gm.SelectTable("a")) == "SelectTable(index='a')"
    assert repr(gm.MM(trans_b=True)) == "MM(trans_a=False, trans_b=True)"
    assert gm.Parallel(1, 2, nn.Tanh()).extra_repr() == "in_dim=1, out_dim=2"


@pytest.mark.parametrize("how", ["alone", "graph", "hooked", "compiled"])
@pytest.mark.parametrize("writer", [DoubleInPlace(), nn.Sequential(nn.Flatten(), nn.ReLU(inplace=True))])
def test_a_child_that_works_in_place_changes_neither_the_input_nor_its_siblings(writer, how):
    layer, x = gm.ConcatTable(writer, nn.Identity()), torch.randn(4, 3)
    before = x.clone()
    if how == "hooked":
        layer.register_forward_hook(lambda *_: None)
    module = layer if how == "alone" else graph_of(layer)
    if how == "compiled":
        torch.compiler.reset()
        module = torch.compile(module, fullgraph=True, backend="eager")
    assert_close(module(x), [writer(before.clone()), before])
    assert_close(x, before)


def test_a_container_compiles_on_nested_tuples():
    x = torch.randn(2, 3)
    torch.compiler.reset()
    compiled = torch.compile(gm.ConcatTable(gm.FlattenTable()), fullgraph=True, backend="eager")
    assert_close(compiled((x, (x + 1, x + 2))), [[x, x + 1, x + 2]])


def test_each_child_is_a_step_and_routing_is_none():
    x = gm.Input(3)
    branches = gm.ConcatTable(nn.Identity(), nn.Tanh(), nn.Identity())(x).annotate("fan")
    mapped = (branches >> gm.NarrowTable(0, 2) >> gm.MapTable(nn.Sigmoid())).annotate("map")
    last = (mapped >> gm.ParallelTable(nn.Identity(), nn.ReLU())).annotate("each") >> gm.SelectTable(1)
    assert steps(gm.Graph(x, last), torch.randn(4, 3)) == ["fan.1", "map.0", "map.1", "each.1"]


@pytest.mark.parametrize(
    "layer", [gm.NarrowTable(1), gm.SelectTable(1), gm.MapTable(nn.Tanh()), gm.ParallelTable(nn.Tanh(), nn.ReLU())]
)
def test_a_table_that_only_a_run_will_show_is_routed_alike(layer, devices):
    node, x = gm.Input(), torch.randn(5, 2, 3)
    graph = gm.Graph(node, node >> gm.SplitTable(1) >> layer)
    expected = layer([x[:, 0], x[:, 1]])
    assert_close(graph(x), expected)
    assert_close(gm.parallelize(graph, (x,), devices=devices, strategy="data")(x), expected, check_device=False)


def test_a_container_with_a_hook_is_called_and_stays_split(devices):
    layer, x = gm.Concat(1, nn.Linear(3, 2), nn.ReLU(inplace=True)), torch.randn(5, 3)
    expected = torch.cat([layer[0](x), x.relu()], 1) + 1
    layer.register_forward_hook(lambda _, args, output: output + 1)
    model = gm.parallelize(graph_of(layer), (x,), devices=devices, strategy="data")
    assert_close(model(x), expected, check_device=False)
    assert [(node.name, node.placement, node.reason) for node in model.plan.nodes] == [("node", "split", None)]


def test_a_graph_follows_later_changes_to_a_layer():
    table = [torch.randn(2, 3) for _ in range(3)]
    narrow, select, concat = gm.NarrowTable(0, 2), gm.SelectTable(0), gm.Concat(0, nn.Identity(), nn.Identity())
    graph = graph_of(nn.Sequential(narrow, select, concat))
    assert_close(graph(table), table[0].repeat(2, 1))
    narrow.offset = 1
    assert_close(graph(table), table[1].repeat(2, 1))
    select.index = 1
    assert_close(graph(table), table[2].repeat(2, 1))
    concat.dim = 1
    assert_close(graph(table), table[2].repeat(1, 2))
    concat.add_module("1", nn.Tanh())
    assert_close(graph(table), torch.cat([table[2], table[2].tanh()], 1))


def test_a_subclass_keeps_its_own_forward():
    class Reversed(gm.ConcatTable):
        def forward(self, input):
            return super().forward(input)[::-1]

    x = torch.randn(2, 3)
    assert_close(graph_of(Reversed(nn.Tanh(), nn.Identity()))(x), [x, x.tanh()])
