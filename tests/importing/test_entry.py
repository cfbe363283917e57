"""`from_module`'s arguments, what it leaves alone, and the life of the graph afterwards."""

import builtins
import copy
import inspect
import pickle

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from tests.importing.support import assert_same_seeded_call, imported
from tests.support import assert_close, assert_same_state

pytestmark = pytest.mark.usefixtures("float64")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.rate = nn.Linear(4, 4), nn.BatchNorm1d(4), 0.3
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + F.dropout(self.norm(self.linear(x)), self.rate, self.training) * self.gain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head, self.spare = nn.ModuleList([Block(), Block()]), nn.Linear(4, 2), nn.Linear(1, 1)

    def forward(self, x, offset=None, *, scale=1.0, squash=False):
        x = x if offset is None else x + offset["shift"]
        for block in self.blocks:
            x = block(x)
        return (self.head(x).tanh() if squash else self.head(x)) * scale


def rows(number=5):
    return torch.randn(number, 4)


@pytest.mark.parametrize(
    ("depth", "modules"),
    [
        (0, ["net"]),
        (1, ["blocks.0", "blocks.1", "head"]),
        (None, ["blocks.0.linear", "blocks.0.norm", "blocks.1.linear", "blocks.1.norm", "head"]),
    ],
)
def test_depth_counts_levels_of_calls(depth, modules):
    graph, reference = imported(Net(), (rows(),), depth=depth)
    assert [name for name in graph.find_nodes(nn.Module) if not name.endswith("training")] == modules
    assert_same_seeded_call(graph, reference, rows(3))


def test_keywords_tables_and_numbers_are_inputs():
    options = {"offset": {"shift": rows()}, "scale": 2.0, "squash": True}
    graph, reference = imported(Net(), (rows(),), example_kwargs=options)
    assert_same_seeded_call(graph, reference, x=rows(3), offset={"shift": rows(3)}, scale=-1, squash=True)
    with pytest.raises(
        gm.GraphError, match=r"input 'squash' is not of the kind .*\n  expected: True\n  received: False"
    ):
        graph(rows(), **options | {"squash": False})
    with pytest.raises(gm.GraphError, match="input 'offset' is not of the kind"):
        graph(rows(), **options | {"offset": None})


def test_keywords_take_the_positions_that_they_have_in_the_model():
    class Difference(Net):
        def forward(self, x, y):
            return self.head(x - y)

    graph, reference = imported(Difference(), {"y": rows(), "x": rows()})
    assert_same_seeded_call(graph, reference, rows(), rows())
    assert_same_seeded_call(*imported(Difference(), [rows(), rows()]), rows(), y=rows())


@pytest.mark.parametrize("extra", [{}, {"scale": 2.0}])
def test_the_dict_that_it_was_imported_with_is_an_example_for_a_plan(extra):
    graph, reference = imported(Net().eval(), example := {"x": rows()} | extra)
    model = gm.parallelize(graph, example, devices=["cpu", "cpu"], strategy="data")
    assert next(node.rows for node in model.plan.nodes if node.name == "head") == (3, 2)
    assert_same_seeded_call(model, reference, **example)


def test_a_dict_is_one_argument_where_its_keys_are_no_keywords():
    class Batched(Net):
        def forward(self, batch):
            return self.head(batch["x"] - batch["y"])

    graph, reference = imported(Batched(), {"x": rows(), "y": rows()})
    assert_same_seeded_call(graph, reference, {"x": rows(2), "y": rows(2)})


def test_none_in_place_of_a_tensor_is_refused():
    class Optional(Net):
        def forward(self, x, mask):
            return self.head(x if mask is None else x * 2)

    graph, _ = imported(Optional(), (rows(), rows()))
    with pytest.raises(gm.GraphError, match="input 'mask' is not of the kind"):
        graph(rows(), None)


def test_an_object_among_the_inputs_is_not_baked_in():
    class Applies(Net):
        def forward(self, x, function):
            return function(self.head(x))

    with pytest.warns(UserWarning, match="is given a builtin_function_or_method"):
        graph = gm.from_module(model := Applies(), (rows(), torch.sin))
    assert_close(graph(x := rows(), torch.cos), model.head(x).cos())


def test_one_tensor_for_two_inputs_gives_two_inputs():
    class Two(Net):
        def forward(self, x, y):
            return self.head(x) * y[:, :2]

    graph, reference = imported(Two(), (x := rows(), x))
    assert_same_seeded_call(graph, reference, rows(), rows())


def test_importing_leaves_no_trace(devices):
    model, x = Net().to(devices[0]), rows().to(devices[0])
    model.blocks[1].eval()
    model(x).sum().backward()
    before, state, addresses = copy.deepcopy(model), torch.get_rng_state(), [w.data_ptr() for w in model.parameters()]
    for ours, theirs in zip(model.parameters(), before.parameters(), strict=True):
        theirs.grad = None if ours.grad is None else ours.grad.clone()
    patched = dict(vars(nn.Module)), builtins.len, torch.finfo, dict(vars(torch.autograd.Function))
    graph = gm.from_module(model, x)
    assert patched == (dict(vars(nn.Module)), builtins.len, torch.finfo, dict(vars(torch.autograd.Function)))
    assert torch.equal(state, torch.get_rng_state()) and addresses == [w.data_ptr() for w in model.parameters()]
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    assert_same_state(model, before, 0)
    assert not graph.opaque and not torch.compiler.is_compiling()
    assert_same_seeded_call(graph.eval(), before.eval(), x)


def test_modes_follow_the_graph_the_model_and_its_parts():
    class FrozenNorms(Net):
        def train(self, mode=True):
            super().train(mode)
            self.blocks[0].norm.eval()
            return self

    graph, reference = imported(model := FrozenNorms(), rows())
    for change in (lambda m: m.eval(), lambda m: m.train(), lambda m: m.blocks[1].eval()):
        for ours in (graph, model):
            change(ours), change(reference)
            assert_same_seeded_call(graph, reference, rows())


def test_a_layer_that_is_swapped_in_is_followed():
    graph, reference = imported(model := Net(), rows())
    graph(rows()), reference.load_state_dict(model.state_dict())
    model.head = nn.Linear(4, 7)
    reference.head = copy.deepcopy(model.head)
    assert_same_seeded_call(graph, reference, rows())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.blocks[0], "rate", 0.5), "'blocks.0.rate' has changed"),
        (lambda m: m.blocks.append(Block()), "'blocks' has gained or lost a module"),
        (lambda m: m.blocks.__setitem__(1, Block()), "'blocks.1' has changed"),
        (lambda m: m.blocks[1].register_forward_hook(print), "'blocks.1' has been given a hook"),
    ],
)
def test_a_change_that_the_nodes_cannot_follow_is_an_error(change, message):
    graph, _ = imported(model := Net(), rows())
    graph(rows())
    change(model)
    with pytest.raises(gm.GraphError, match=message):
        graph(rows())


class Tuned(nn.Module):
    frozen, sizes = True, (1, 2)

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.schedule, self.squash, self.nested, self.rate = numpy.ones(2), torch.tanh, [[1.0]], 1.0
        self.scale = torch.arange(4.0)

    def forward(self, x):
        x = self.trunk(x).detach() if self.frozen else self.trunk(x)
        x = x * float(self.schedule[0]) * self.nested[0][0] * self.sizes[1] * self.rate * self.scale
        x = x * getattr(self, "heat", 1.0) * getattr(self.head, "gain", 1.0)
        return self.squash(self.head(x)) + (1 if self.head.bias is None else 2)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m, "frozen", False), "frozen"),
        (lambda m: setattr(type(m), "sizes", (1, 3)), "sizes"),
        (lambda m: setattr(m, "heat", 2.0), "heat"),
        (lambda m: m.register_buffer("heat", torch.ones(4)), "heat"),
        (lambda m: setattr(m.head, "gain", 2.0), "head.gain"),
        (lambda m: setattr(m.head, "bias", nn.Parameter(torch.ones(4))), "head.bias"),
        (lambda m: m.schedule.fill(2), "schedule"),
        (lambda m: setattr(m, "squash", torch.relu), "squash"),
        (lambda m: m.nested[0].insert(0, 2.0), r"nested\[0\]\[0\]"),
        (lambda m: setattr(m, "rate", torch.ones(4)), "rate"),
        (lambda m: setattr(m, "rate", numpy.ones(4)), "rate"),
        (lambda m: setattr(m, "rate", nn.Parameter(torch.ones(()))), "rate"),
        (lambda m: setattr(m, "rate", float("nan")), "rate"),
        (lambda m: (delattr(m, "rate"), setattr(m, "other", 1.0)), "rate"),
    ],
)
def test_a_setting_is_watched_wherever_and_however_it_is_stored(change, name):
    graph, reference = imported(model := type("Own", (Tuned,), {})(), rows())
    model.rate, model.unread, model.schedule = 1.0, 2, numpy.ones(2)
    assert_same_seeded_call(graph, reference, rows())
    change(model)
    with pytest.raises(gm.GraphError, match=f"'{name}' has changed"):
        graph(rows())


def test_a_literal_setting_is_watched_without_a_python_call_even_if_it_is_nan():
    class Filling(Block):
        def forward(self, x):
            return self.linear(x).masked_fill(x > 0, self.filler)

    model = Filling()
    model.filler = float("nan")
    graph = gm.from_module(model, x := rows())
    for _ in range(2):
        assert_close(graph(x), model(x))
        watch = graph._own_executor().direct.watch
        assert watch.holds() and not watch._tests
        model.filler = float("nan")


def test_a_copy_has_the_settings_that_it_assumes():
    graph, x = gm.from_module(model := Tuned(), rows()), rows()
    for twin in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert_close(twin(x), model(x))


@pytest.mark.parametrize("strategy", ["data", "pipeline"])
def test_a_plain_tensor_of_the_model_itself_is_followed(strategy, devices):
    graph, x = gm.from_module(model := Tuned(), rows()), rows()
    reference, spread = copy.deepcopy(model), gm.parallelize(graph, (x,), devices=devices, strategy=strategy)
    assert not graph.opaque and {worker for node in spread.plan.nodes for worker in node.workers} > {0}
    for scale in (model.scale, torch.randn(4)):
        model.scale = reference.scale = scale
        assert_close(spread(x).cpu(), reference(x))


def test_a_node_of_several_operations_lists_them_in_a_diagram(tmp_path):
    class Attention(Block):
        def forward(self, x):
            return (self.linear(x) @ x.T).masked_fill(x[:, 0] > 9, 0).softmax(1)

    gm.draw(gm.from_module(Attention(), rows()), tmp_path / "graph.dot")
    assert "masked_fill" in (tmp_path / "graph.dot").read_text()


def test_edits_keep_the_paths_and_the_modes():
    graph, reference = imported(Net(), rows())
    head = nn.Linear(4, 3)
    edited, reference.head = graph.replace("head", head), copy.deepcopy(head)
    del reference.spare
    assert edited.blocks.get_parameter("0.gain") is graph.blocks[0].gain and graph(rows()).shape == (5, 2)
    reference.load_state_dict(edited.state_dict())
    for mode in (False, True):
        assert_same_seeded_call(edited.train(mode), reference.train(mode), rows())
    longer = edited.insert("blocks.0.norm", nn.PReLU(), name="blocks.0.act").remove("blocks.1.norm")
    assert {key for key in set(longer.state_dict()) ^ set(edited.state_dict()) if ".norm." not in key} == {
        "blocks.0.act.weight"
    }
    trunk = graph.subgraph(outputs="blocks.0.add").eval()
    assert set(trunk.state_dict()) == {f"blocks.0.{key}" for key in graph.blocks[0].state_dict()}
    assert_close(trunk(x := rows()), graph.blocks[0].eval()(x))


def test_it_is_a_node_of_other_graphs(workers):
    graph, reference = imported(Net().eval(), rows())
    outer = gm.Graph(x := gm.Input(4), graph(x).relu())
    model = gm.parallelize(outer, (rows(),), devices=workers(2), strategy="data")
    assert_close(model(x := rows()), reference(x).relu())
    assert gm.verify(model, x).ok


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_a_copy_is_on_its_own(duplicate):
    graph, reference = imported(Net(), rows())
    twin = duplicate(graph)
    nn.init.zeros_(graph.eval().blocks[0].gain)
    assert_same_seeded_call(twin, reference, rows())


def test_save_points_to_the_state_dict(tmp_path):
    with pytest.raises(gm.GraphError, match="Save its state_dict"):
        gm.save(imported(Net(), rows())[0], tmp_path / "net.gm")


def test_lazy_layers_get_their_weights():
    graph = gm.from_module(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), rows())
    assert graph(rows()).shape == (5, 3) and graph.training and graph.state_dict()["1.num_batches_tracked"] == 1


def test_mistakes_are_named():
    for arguments, options, message in [
        ((torch.relu, rows()), {}, "takes an nn.Module"),
        ((Net(),), {}, "needs an example"),
        ((Net(), rows()), {"depth": -1}, "depth is a number"),
    ]:
        with pytest.raises(gm.GraphError, match=message):
            gm.from_module(*arguments, **options)
    with pytest.raises(RuntimeError, match="in calling Net on the example"):
        gm.from_module(Net(), torch.randn(5, 3))


def test_what_pytorchs_own_forward_calls_is_declared_at_the_users_line():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = nn.Sequential(nn.Sequential(nn.Tanh()), nn.TransformerEncoderLayer(4, 1, 4, batch_first=True))

        def forward(self, x):
            return self.stack(x)

    def sites(graph):
        return {(entry.site.file, entry.site.line) for entry in graph._structure.entries[1:] if entry.site}

    model, x = Wrapper(), torch.randn(2, 3, 4)
    assert sites(gm.from_module(model, (x,))) == {(__file__, Wrapper.forward.__code__.co_firstlineno + 1)}
    assert sites(gm.from_module(model.stack, (x,))) == {(__file__, inspect.currentframe().f_lineno)}
