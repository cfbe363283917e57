"""A `Graph` as a PyTorch module."""

import copy
import inspect
import io
import pickle
import re

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.support import Function, assert_close, assert_same_call, forward_backward, three_inputs

pytestmark = pytest.mark.usefixtures("float64")


def batch(rows=4):
    return torch.randn(rows, 20), torch.randn(rows, 10), torch.randn(rows, 10)


def assert_same_outputs(graph, reference, *inputs):
    assert_close(forward_backward(graph, inputs, {}), forward_backward(reference, inputs, {}))


def test_state_dict_keys_follow_node_names_and_repeat():
    def build():
        x, shared = gm.Input(2), nn.Linear(2, 2)
        y = (
            (x >> shared >> nn.Linear(2, 2)).annotate("linear")
            >> shared
            >> nn.BatchNorm1d(2, track_running_stats=False)
        )
        return gm.Graph(x, ((y >> nn.PReLU()).annotate("forward") >> nn.PReLU()).annotate("a.b"))

    keys = [
        "linear_1.weight",
        "linear_1.bias",
        "linear.weight",
        "linear.bias",
        "batch_norm1d.weight",
        "batch_norm1d.bias",
    ]
    assert list(build().state_dict()) == list(build().state_dict()) == [*keys, "forward_.weight", "a_b.weight"]


@pytest.mark.parametrize("name", ["self", "lambda", "1st", "torch", "a b\n'\"", "名前", "getattr", "call", "training"])
def test_any_text_may_name_a_node(name, devices):
    x = gm.Input(2, name=f"{name} ")
    layer = nn.Linear(2, 2)
    graph = gm.Graph(x, {name: (x >> layer).annotate(name).relu()})
    expected = {name: layer(value := torch.randn(4, 2)).relu()}
    assert_close(graph(**{f"{name} ": value}), expected)
    assert_close(gm.parallelize(graph, devices=devices)(value), expected)


def test_nodes_may_serve_two_graphs_and_occur_twice():
    x = gm.Input()
    y = x.exp()
    first, second = gm.Graph(x, [y, y]), gm.Graph(x, y * y)
    value = torch.randn(3)
    assert_close((first(value), second(value)), ([value.exp()] * 2, (2 * value).exp()))
    assert y.name is None


def test_a_graph_is_a_node_of_another():
    inner, by_hand = three_inputs(None)
    a, b = gm.Input(20), gm.Input(10)
    outer = gm.Graph([a, b], inner(a, b, c=b * 2).annotate("inner") + inner(a, b, b))
    x, y, _ = batch()
    assert_same_outputs(outer, lambda x, y: by_hand(x, y, y * 2) + by_hand(x, y, y), x, y)
    assert_close(outer.run(x, y).value("inner.left"), by_hand(x, y, y * 2)[:, :5])


def test_a_nested_graph_still_checks_its_inputs():
    inner, x = gm.Graph(y := gm.Input(3, name="y"), y * 2), gm.Input()
    with pytest.raises(gm.GraphError, match="node 'y'"):
        gm.Graph(x, inner(x))(torch.ones(2, 4))


def test_a_subclass_may_build_itself_and_override_forward():
    class Doubled(gm.Graph):
        def __init__(self):
            super().__init__(x := gm.Input(2), x + 1)

        def forward(self, x):
            return super().forward(x) * 2

    x = gm.Input(2)
    assert_close(gm.Graph(x, x >> Doubled())(torch.zeros(1, 2)), torch.full((1, 2), 2.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph, a, b, c: graph(a, b), "takes 3 inputs .* node 'c'"),
        (lambda graph, a, b, c: graph(a, b, c, c), "was given 4"),
        (lambda graph, a, b, c: graph([a, b, c]), r"graph\(\*inputs\)"),
        (lambda graph, a, b, c: graph(a, b, d=c), "none is named 'd'"),
        (lambda graph, a, b, c: graph(a, b, c, a=a), "node 'a' .* given twice"),
        (lambda graph, a, b, c: graph(a, b[:3], c), "batch sizes disagree: node 'b' .* 3 rows, and node 'a' .* 4"),
        (lambda graph, a, b, c: graph.run(a, b, c[:1]), "batch sizes disagree: node 'c'"),
        (lambda graph, a, b, c: graph(b, b, c), r"(?s)node 'a' .*\[batch, 20\].*\[4, 10\]"),
        (lambda graph, a, b, c: graph(a, None, c), "node 'b'"),
    ],
)
@pytest.mark.parametrize("kind", ["plain", "table", "parallel"])
def test_a_bad_call_names_its_cause_and_leaves_the_model_usable(call, message, kind, devices):
    graph, by_hand = three_inputs(devices if kind == "table" else None)
    model = gm.parallelize(graph, devices=devices) if kind == "parallel" else graph
    model(*batch())
    with pytest.raises(gm.GraphError, match=message):
        call(model, *batch())
    assert_same_outputs(model, by_hand, *batch())


def test_a_device_that_does_not_exist_is_named_with_its_node():
    graph, by_hand = three_inputs(["cpu", "cuda:99"])
    with pytest.raises(gm.PlanError, match=r"node 'trunk' .* 'cuda:99', which does not exist"):
        graph(*batch())
    graph.trunk.devices = ["cpu", "cpu"]
    assert_same_outputs(graph, by_hand, *batch())
    with pytest.raises(gm.PlanError, match=r"node 'exp' .* 'gpu0'"):
        gm.Graph(x := gm.Input(), x.exp().on("gpu0"))(torch.ones(1))


@pytest.mark.parametrize("kind", ["plain", "table", "parallel"])
def test_an_error_in_forward_keeps_its_type_and_names_the_node(kind, devices):
    x, layer = gm.Input(), nn.Embedding(3, 2)
    node = (x >> (gm.DataParallelTable(layer, devices) if kind == "table" else layer)).annotate("words")
    line = inspect.currentframe().f_lineno - 1
    graph = gm.Graph(x, node)
    with pytest.raises(RuntimeError) as caught:
        (gm.parallelize(graph, devices=devices) if kind == "parallel" else graph)(torch.ones(4, 5))
    note = "\n".join(caught.value.__notes__)
    assert (
        "node 'words" in note
        and f"(Embedding 3 x 2, test_graph.py:{line})" in note
        and re.search(r"float64\[\d, 5]", note)
    )


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        raise FloatingPointError("no gradient today")


def overwrite_saved(x):
    return x.sigmoid().mul_(2)


@pytest.mark.parametrize(
    ("function", "error", "how"),
    [
        (Broken.apply, FloatingPointError, "autograd"),
        (Broken.apply, FloatingPointError, "run"),
        (Broken.apply, FloatingPointError, "step"),
        (overwrite_saved, RuntimeError, "run"),
        (lambda x: torch.igamma(x.exp(), x.detach().exp()), NotImplementedError, "run"),
        (overwrite_saved, RuntimeError, "step"),
    ],
)
def test_an_error_in_backward_names_the_node(function, error, how, devices):
    x = gm.Input(2)
    bad = (x >> nn.Linear(2, 2) >> Function(lambda x: function(x).cos())).annotate("bad")
    graph = gm.Graph(x, (bad >> nn.Linear(2, 1)).sum())
    passes = {
        "autograd": lambda x: graph(x).backward(),
        "run": lambda x: graph.run(x).backward(),
        "step": lambda x: gm.parallelize(graph, devices=devices).step(x),
    }
    for _ in range(2):
        with pytest.raises(error) as caught:
            passes[how](torch.ones(4, 2))
        assert "in the backward pass of node 'bad' (Function, test_graph.py:" in caught.value.__notes__[0]


def test_hooks_fire_also_when_added_later_and_stop_when_removed():
    graph, by_hand = three_inputs(None)
    inputs, fired = batch(), []
    graph(*inputs)
    sequential = next(graph.trunk.children())
    for module in (graph.left, sequential, sequential[1], graph.trunk, graph.join_table, graph.narrow_table, graph):
        for register in (module.register_forward_hook, module.register_forward_pre_hook):
            with register(lambda module, *_: fired.append(module)):
                assert_same_outputs(graph, by_hand, *inputs)
            graph(*inputs)
            assert fired == [module]
            fired.clear()
    with graph.left.register_full_backward_hook(lambda module, *_: fired.append(module)):
        forward_backward(graph, inputs, {})
    with nn.modules.module.register_module_forward_hook(lambda module, *_: fired.append(module)):
        graph(*inputs)
    assert fired[0] is graph.left and set(fired) == set(graph.modules())


def test_changes_to_modules_take_effect_at_the_next_call():
    x, layers = gm.Input(), nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    graph = gm.Graph(x, (x >> layers).annotate("layers"))
    changes = [
        lambda: layers.append(nn.Tanh()),
        lambda: layers.__delitem__(1),
        lambda: nn.utils.parametrizations.weight_norm(layers[0]),
        lambda: layers[0].parametrizations.weight.original0.data.mul_(2),
        lambda: nn.utils.parametrize.remove_parametrizations(layers[0], "weight"),
        lambda: setattr(layers[0], "bias", None),
        lambda: setattr(layers[1], "forward", torch.exp),
        lambda: setattr(graph, "layers", nn.Softplus()),
    ]
    for change in changes:
        graph(torch.ones(3, 2))
        change()
        assert_same_outputs(graph, graph.layers, torch.randn(3, 2))


def test_a_module_that_reads_training_obeys_eval_however_it_got_in():
    def switch():
        return Function(lambda self, x: x + self.training, unused=nn.Identity())

    x = gm.Input(1)
    with gm.declare():
        y = switch()(x >> switch() >> nn.Sequential(switch()) >> gm.DataParallelTable(switch(), ["cpu", "cpu"]))
    graph = gm.Graph(x, gm.apply(switch().forward, gm.Graph(z := gm.Input(), z >> switch())(y)))
    assert [graph.train(mode)(torch.zeros(2, 1))[0].item() for mode in (True, False, True)] == [6, 0, 6]


def through_torch_save(graph):
    torch.save(graph, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), through_torch_save]
)
@pytest.mark.parametrize("parallel", [False, True])
def test_a_copy_has_weights_of_its_own(duplicate, parallel):
    inner, by_hand = three_inputs(["cpu", "cpu"])
    inputs = [gm.Input() for _ in range(3)]
    graph = gm.Graph(inputs, torch.relu(inner(*inputs) * 2).add_(1)[:, :4])
    model = gm.parallelize(graph, devices=["cpu", "cpu"]) if parallel else graph
    model(*batch())
    twin = duplicate(model)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert_same_outputs(twin, lambda *x: (by_hand(*x) * 2).relu().add(1)[:, :4], *batch())
    assert all(weight.grad is not None for weight in twin.parameters())


def rich_graph():
    inner, _ = three_inputs(["cpu", "cpu"])
    a, b = gm.Input(20, name="a"), gm.Input(10, name="b")
    hidden = inner(a, b, b * nn.Parameter(torch.rand(10))) >> nn.LayerNorm(10)
    left, right = (hidden >> nn.ReLU(inplace=True)).chunk(2, 1).unpack(2)
    flat = (left * right).reshape(a.shape[0], -1) >> nn.Sequential(nn.Linear(5, 5), nn.Tanh())
    return gm.Graph([a, b], {"out": torch.cat([flat, hidden[:, :2]], 1)})


def test_torch_compile_takes_the_whole_graph():
    graph = rich_graph()
    reference = copy.deepcopy(graph)
    compiled = torch.compile(graph, fullgraph=True, backend="aot_eager")
    for rows in (4, 6):
        assert_same_call(
            Function(lambda self, *x: compiled(*x), graph=graph),
            Function(lambda self, *x: self.graph(*x), graph=reference),
            *batch(rows)[:2],
        )


class Widening(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2)).tanh().mean(1, keepdim=True)


@pytest.mark.parametrize("nested", [False, True])
def test_torch_compile_recomputes_what_leaves_no_trace(nested):
    x, block = gm.Input(4), Widening(4, 64)
    normed = (x >> nn.BatchNorm1d(4)).recompute()
    graph = gm.Graph(x, (normed >> (gm.Graph(x, x >> block) if nested else block)).recompute())
    reference, compiled, saved = copy.deepcopy(graph), torch.compile(graph, fullgraph=True, backend="aot_eager"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        assert_same_call(
            Function(lambda self, x: compiled(x), graph=graph),
            Function(lambda self, x: self.graph(x), graph=reference),
            torch.randn(6, 4),
        )
    assert saved and (6, 64) not in saved


def test_torch_compile_runs_a_graph_whose_pins_have_moved_its_weights(workers):
    x, layers, pins = gm.Input(4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), workers(2)
    expected = layers(rows := torch.randn(3, 4))
    graph = gm.Graph(x, ((x >> layers[0]).on(pins[0]) >> layers[1]).on(pins[1]))
    compiled = torch.compile(graph, backend="eager")
    assert_close([compiled(rows), graph(rows), compiled(rows)], [expected] * 3)


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_leaves_the_batch_free(strict):
    graph, rows = rich_graph(), torch.export.Dim("rows")
    exported = torch.export.export(graph, batch()[:2], dynamic_shapes=(({0: rows}, {0: rows}),), strict=strict)
    assert_close(exported.module()(*(inputs := batch(7)[:2])), graph(*inputs))


def test_torch_func_gives_per_sample_gradients():
    graph, by_hand = three_inputs(["cpu", "cpu"])
    plain, _ = three_inputs(None)
    weights = dict(graph.named_parameters())

    def per_sample(module, weights):
        def loss(weights, *row):
            return torch.func.functional_call(module, weights, tuple(each[None] for each in row)).square().sum()

        return list(torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0))(weights, *inputs).values())

    inputs = batch()
    expected = per_sample(by_hand, dict(by_hand.named_parameters()))
    assert_close(per_sample(graph, weights), expected)
    assert_close(per_sample(plain, dict(zip(dict(plain.named_parameters()), weights.values(), strict=True))), expected)


def test_nodes_run_where_their_weights_are(devices):
    graph, by_hand = three_inputs(None)
    graph.left.to(devices[0]), graph.right.to(devices[-1])
    assert_same_outputs(graph, by_hand, *batch())
    run = graph.run(*batch())
    assert [str(run.value(name).device) for name in ("left", "right")] == [devices[0], devices[-1]]


def test_a_value_goes_to_each_device_once(sim):
    x = gm.Input(256)
    graph = gm.Graph(x, (x.exp().on("sim:1") + x.sin().on("sim:1")).on("sim:1") + x)
    value = torch.ones(4, 256, device="sim:1").to("sim:0")
    graph(value)
    sim.reset()
    assert graph(value).device == torch.device("sim:1")
    assert sim.moved() == {"sim:0->sim:1": value.nbytes}


def test_ten_thousand_nodes_build_run_copy_and_pickle():
    node = x = gm.Input()
    for step in range(10_000):
        node = node >> nn.Softsign() if step % 10 == 0 else node + 1
    graph, expected = gm.Graph(x, node), torch.zeros(2)
    for step in range(10_000):
        expected = nn.functional.softsign(expected) if step % 10 == 0 else expected + 1
    assert_close(pickle.loads(pickle.dumps(copy.deepcopy(graph)))(torch.zeros(2)), expected)


@pytest.mark.parametrize("strategy", [None, "single", "data"])
@pytest.mark.parametrize("closed_by", ["recompute", "a user's module"])
def test_pins_hold_inside_a_node_that_is_not_opened(closed_by, strategy, devices):
    first, second, x = nn.Linear(2, 2), nn.Linear(2, 2), gm.Input(2)
    reference = copy.deepcopy(nn.Sequential(first, nn.Tanh(), second))
    inner = gm.Graph(x, ((x >> first).on(devices[-1]).tanh() >> second).on(devices[1]))
    node = (
        inner(x).recompute() if closed_by == "recompute" else x >> Function(lambda self, x: self.inner(x), inner=inner)
    )
    graph = gm.Graph(x, node * x)
    model = gm.parallelize(graph, devices=devices, strategy=strategy) if strategy else graph
    for _ in range(2):
        assert_same_outputs(model, lambda x: reference(x) * x, torch.randn(8, 2))
    assert [str(layer.weight.device) for layer in (first, second)] == [devices[-1], devices[1]]
