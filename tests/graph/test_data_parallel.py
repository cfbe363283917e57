"""`DataParallelTable`: as a node, in containers and alone."""

import copy
import warnings

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.support import (
    Function,
    assert_close,
    assert_same_call,
    assert_wholly_split,
    forward_backward,
    gradients,
    three_inputs,
)

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_the_three_input_graph_gives_every_grad_input(count, moved, workers):
    graph, by_hand = three_inputs(workers(count))
    home = workers(2)[1] if moved else "cpu"
    inputs = [torch.randn(7, width, requires_grad=True) for width in (20, 10, 10)]
    run = graph.to(home).run(*[each.detach().to(home) for each in inputs])
    grad_inputs = run.backward(grad := torch.randn(7, 10))
    by_hand(*inputs).backward(grad)
    assert_close((run.output, grad_inputs), (by_hand(*inputs), tuple(each.grad for each in inputs)))
    assert_close(list(gradients(graph).values()), list(gradients(by_hand).values()))
    assert {str(each.device) for each in (run.output, *grad_inputs, *run.value("trunk"))} == {home}
    for name, expected in zip("abc", inputs, strict=True):
        pieces = run.grad_shards(name)
        assert [str(piece.device) for piece in pieces] == workers(count)
        assert_close(pieces, list(expected.grad.tensor_split(count)))
    assert [{str(each.device) for each in piece} for piece in run.grad_shards("trunk")] == [{d} for d in workers(count)]


def test_an_identity_branch_moves_no_bytes(sim):
    graph, _ = three_inputs(sim.DEVICES[:2])
    inputs = [torch.randn(8, width) for width in (20, 10, 10)]
    graph(*inputs)
    sim.reset()
    graph(*inputs)
    weights = sum(weight.nbytes for weight in graph.trunk.parameters())
    assert sim.moved()["cpu->sim:1"] == weights + inputs[0].nbytes // 2
    assert sim.moved()["sim:1->cpu"] == 4 * 10 * 8


@pytest.mark.parametrize(
    "wrap",
    [
        lambda table: table,
        lambda table: nn.Sequential(nn.Tanh(), table, nn.Tanh()),
        lambda table: Function(lambda self, x: self.table(x) - x.mean(), table=table),
    ],
    ids=["alone", "in a Sequential", "in a user's module"],
)
@pytest.mark.parametrize("as_node", [False, True])
def test_a_table_works_wherever_it_is(wrap, as_node, devices):
    inner, shards = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), []
    reference = wrap(copy.deepcopy(inner))
    inner[0].register_forward_hook(lambda _, inputs, output: shards.append(str(output.device)))
    module = wrap(gm.DataParallelTable(inner, devices))
    if as_node:
        module = gm.Graph(x := gm.Input(3), x >> module)
    x = (torch.randn(9, 3),)
    assert_close(forward_backward(module, x, {}), forward_backward(reference, x, {}))
    assert_close(list(gradients(module).values()), list(gradients(reference).values()))
    assert_close(list(module.buffers()), list(reference.buffers()))
    assert sorted(shards) == sorted(devices)


def test_a_table_takes_keywords_tables_and_another_axis(devices):
    def mix(self, pair, *, scale, extra):
        return {"sum": self.linear(pair[0]) * scale + pair[1], "extra": extra["x"].exp(), "note": "text"}

    reference = Function(mix, linear=nn.Linear(3, 3))
    table = gm.DataParallelTable(copy.deepcopy(reference), devices, dim=1)
    pair, extra = [torch.randn(2, 8, 3), torch.randn(2, 8, 3)], {"x": torch.randn(1, 8)}
    ours, theirs = table(pair, scale=2, extra=extra), reference(pair, scale=2, extra=extra)
    assert ours.pop("note") == theirs.pop("note")
    assert_close(ours, theirs)
    assert_wholly_split(table, len(devices))


def test_a_table_has_the_keys_of_data_parallel_and_takes_every_device_by_default(devices):
    table = gm.DataParallelTable(nn.Linear(2, 2))
    assert list(table.state_dict()) == ["module.weight", "module.bias"]
    run = gm.Graph(x := gm.Input(2, name="x"), x >> table).run(torch.ones(16, 2))
    run.backward(torch.ones(16, 2))
    assert len(run.grad_shards("x")) == torch.accelerator.device_count()


def test_a_table_with_nothing_to_split_warns_once(devices):
    reference = Function(lambda x: x - x.mean(0))
    table = gm.DataParallelTable(reference, devices)
    with pytest.warns(UserWarning, match="nothing to split.*mixes rows in mean"):
        assert_same_call(table, reference, torch.randn(8, 3))
    with warnings.catch_warnings(action="error"):
        assert_same_call(table, reference, torch.randn(6, 3))


def test_tables_on_different_devices_follow_each_other(workers):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    x = gm.Input(3)
    hidden = (x >> gm.DataParallelTable(first, workers(2))).annotate("first")
    graph = gm.Graph(x, (hidden >> gm.DataParallelTable(second, workers(4)[1:])).annotate("second"))
    run = graph.run(value := torch.randn(7, 3))
    assert_close(run.backward(torch.ones(7, 3))[0], torch.ones(7, 3) @ second.weight @ first.weight)
    assert_close(run.output, second(first(value)))
    assert [str(piece.device) for piece in run.grad_shards("second")] == workers(4)[1:]


def test_an_axis_that_the_input_lacks_is_refused():
    with pytest.raises(gm.GraphError, match="dim=2"):
        gm.DataParallelTable(nn.Tanh(), ["cpu", "cpu"], dim=2)(torch.ones(4, 4))
