"""Fused graphs give what plain PyTorch gives, in fewer operations, and still behave as the user's own nodes."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import graphmod as gm
from benchmarks import workloads
from graphmod.fusion import forms
from tests.fusion.support import (
    LANES,
    Branches,
    assert_same,
    between,
    char_rnn_graph,
    declared,
    mlp,
    operators,
    products,
    state,
)
from tests.support import Function, assert_close
from tests.sweeps import pairs

pytestmark = pytest.mark.usefixtures("float64", "any_cost")


def randomised(layer):
    for weight in layer.parameters():
        nn.init.uniform_(weight, 0.5, 1.5)
    return layer


def conv(*layers, **options):
    return lambda: nn.Sequential(
        nn.Conv2d(4, 4, 3, **options), *copy.deepcopy(layers), nn.Conv2d(4, 2, 1, bias=False)
    ).double()


IMAGES = (2, 4, 6, 6)
BRANCHES = {
    "mlp": (mlp, (4, 6)),
    "sequences": (mlp, (2, 3, 6)),
    "one vector": (mlp, (6,)),
    "no bias": (lambda: nn.Sequential(nn.Linear(6, 6, False), nn.ReLU(inplace=True), nn.Linear(6, 2, False)), (4, 6)),
    "layer norm": (between(nn.LayerNorm(6), nn.GELU()), (2, 3, 6)),
    "rms norm": (between(nn.RMSNorm(6), nn.PReLU(6)), (4, 6)),
    "softmax over rows": (between(nn.Softmax(0)), (4, 6)),
    "dropout": (between(nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.5, inplace=False)), (4, 6)),
    "batch norm": (between(nn.BatchNorm1d(6), nn.SiLU()), (5, 6)),
    "batch norm with no statistics": (between(nn.BatchNorm1d(6, affine=False, track_running_stats=False)), (5, 6)),
    "convolution": (conv(nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), padding=1), IMAGES),
    "grouped": (conv(nn.GroupNorm(2, 4), nn.AvgPool2d(2), groups=2, dilation=2, padding="same"), IMAGES),
    "reflected": (conv(nn.ELU(), padding=1, padding_mode="reflect", stride=2), IMAGES),
    "one image": (conv(nn.Sigmoid()), IMAGES[1:]),
    "flattened": (lambda: nn.Sequential(nn.Conv1d(4, 2, 2), nn.Flatten(), nn.Linear(10, 3)), (3, 4, 6)),
}
JOINS = {
    "list": (None, False),
    "cat": (gm.JoinTable(-1), False),
    "sum of inputs apart": (gm.CAddTable(), True),
    "list of inputs apart": (None, True),
    "cat after an odd one": (
        nn.Sequential(gm.ParallelTable(nn.Tanh(), *[nn.Identity()] * (LANES - 1)), gm.JoinTable(-1)),
        False,
    ),
    "cat of rows": (gm.JoinTable(0), True),
}


@pytest.mark.parametrize(("branch", "join"), pairs(BRANCHES, JOINS))
def test_alike_branches_run_as_one(branch, join):
    (make, shape), (join, apart) = BRANCHES[branch], JOINS[join]
    branches = [make() for _ in range(LANES)]
    for layer in [layer for each in branches for layer in each if "Norm" in type(layer).__name__]:
        randomised(layer)
    graph, twin = declared(branches, join, apart)
    inputs = [torch.randn(shape) for _ in range(LANES if apart else 1)]
    with warnings.catch_warnings(action="error"):
        assert products(graph, *inputs) == 2
    for training in (True, True, False):
        assert_same(graph.train(training), twin.train(training), *inputs)
    with torch.inference_mode():
        assert_close(graph(*inputs), twin(*inputs))


@pytest.mark.parametrize("name", sorted(forms._ACTIVATIONS))
def test_every_activation(name):
    layer = nn.Threshold(0.1, 2.0) if name == "Threshold" else getattr(nn, name)()
    graph, twin = declared([between(layer)() for _ in range(LANES)], gm.JoinTable(1))
    x = torch.randn(4, 6)
    assert products(graph, x) == 2
    assert_same(graph, twin, x)


def busy(self, x):
    a, b = self.first(x).chunk(2, 1)
    h = F.gelu(a) * b.sigmoid() + F.silu(b).clamp(max=0.5).exp() - torch.maximum(a, b).abs().sqrt() / 3
    h = F.normalize(torch.cat([h, h.softmax(1)], 1) + x, dim=1)
    scores = h.view(h.size(0), 2, 3).transpose(1, 2).matmul(h.reshape(-1, 2, 3)).flatten(1)[:, :6]
    return self.second(F.layer_norm(scores - scores.mean(0), (6,)) + scores.var(1).unsqueeze(1) * self.scale)


def busy_branch():
    branch = Function(busy, first=nn.Linear(6, 6), second=nn.Linear(6, 2))
    branch.scale = nn.Parameter(torch.randn(6))
    return branch


def test_imported_branches_with_code_between_their_layers():
    net = Branches([busy_branch() for _ in range(6)], lambda results: torch.stack(results, 1))
    twin, graph = copy.deepcopy(net), gm.from_module(net, (torch.randn(4, 6),))
    for rows in (4, 1, 7):
        with warnings.catch_warnings(action="error"):
            x = torch.randn(rows, 6)
            assert products(graph, x) == 3
        assert_same(graph, twin, x)


@pytest.mark.parametrize("convolutions", [False, True])
def test_layers_that_read_one_value_run_as_one_wider_layer(convolutions):
    layers = [nn.Conv2d(4, width, 3) if convolutions else nn.Linear(6, width) for width in range(1, 2 * LANES)]
    graph, twin = declared(layers)
    x = torch.randn(IMAGES)
    assert products(graph, x) == 1
    assert_same(graph, twin, x)
    assert all(each.is_contiguous() for each in graph(x))


@pytest.mark.parametrize("layer", [mlp(), nn.Embedding(5, 3, padding_idx=0), conv(nn.Tanh())()])
def test_a_layer_on_many_values_runs_once(layer):
    inputs = [gm.Input() for _ in range(2 * LANES)]
    graph = gm.Graph(inputs, inputs >> gm.MapTable(layer.double()))
    twin = Branches([copy.deepcopy(layer)] * len(inputs), apart=True)
    given = [torch.randint(5, (3,)) if isinstance(layer, nn.Embedding) else torch.randn(IMAGES) for _ in inputs]
    calls = operators(graph, *given)
    assert 0 < calls["addmm"] + calls["convolution"] + calls["embedding"] <= 2
    assert_same(graph, twin, *given)


def test_a_declared_unrolled_cell_with_an_output_for_each_step():
    net, ids = workloads.CharRNN(4, 2 * LANES), torch.randint(64, (3, 2 * LANES))
    twin, graph = copy.deepcopy(net), char_rnn_graph(net)
    start = torch.zeros(3, 4)
    assert products(graph, ids, start) == 4 * LANES + 2
    for steps in (slice(None), slice(2, 5)):
        outputs, expected = graph(ids, start)[steps], twin(ids)[:, steps]
        assert_close(torch.stack(outputs, 1), expected)
        sum(each.square().sum() for each in outputs).backward()
        expected.square().sum().backward()
        assert_close(state(net), state(twin))


@pytest.mark.parametrize("dtype", [torch.complex128, torch.float32])
def test_other_dtypes(dtype):
    with warnings.catch_warnings(action="ignore"):
        graph, twin = declared([mlp().to(dtype) for _ in range(LANES)])
    x = torch.randn(4, 6, dtype=dtype).conj()
    assert products(graph, x) == 2
    assert_same(graph, twin, x, tolerance=1e-9 if dtype.is_complex else 1e-4)


@pytest.mark.parametrize("used", [LANES, 2])
def test_autocast(used):
    graph, twin = declared([mlp().float() for _ in range(LANES)])
    x, outputs = torch.randn(4, 6).float(), []
    for model in (graph, twin):
        with torch.autocast("cpu", torch.bfloat16):
            assert products(model, x) == (2 if model is graph else 2 * LANES)
            outputs.append(model(x))
        torch.stack(outputs[-1][:used]).mean().backward()
    assert_close([outputs[0], state(graph)], [outputs[1], state(twin)], 2e-2)


def test_unfused_rounds_as_the_hand_written_model():
    graph, twin = declared([mlp().float() for _ in range(LANES)], gm.JoinTable(1))
    with gm.unfused():
        x = torch.randn(4, 6).float()
        assert products(graph, x) == 2 * LANES
        assert_same(graph, twin, x, tolerance=0)


def test_hooks_fire_and_the_rest_stays_fused():
    branches, seen = [mlp() for _ in range(3 * LANES)], []
    graph, twin = declared(branches)
    x = torch.randn(4, 6)
    assert products(graph, x) == 2
    for each in (branches, twin.branches):
        each[LANES][0].register_forward_hook(lambda module, args, output: seen.append("forward") or output + 1)
    assert products(graph, x) == 6 and seen == ["forward"]
    for each in (branches, twin.branches):
        each[0][0].weight.register_hook(lambda grad: seen.append("weight") or 2 * grad)
    assert_same(graph, twin, x)
    assert seen[1:] == ["forward", "weight"] * 2
    graph(x)[1].sum().backward()
    assert seen[5:] == ["forward"]


CHANGES = {
    "one lane in eval": lambda branch: branch.eval(),
    "another chance": lambda branch: setattr(branch[2], "p", 0.9),
    "another slope": lambda branch: setattr(branch[3], "negative_slope", 0.5),
    "a cumulative average": lambda branch: setattr(branch[1], "momentum", None),
    "a bias": lambda branch: setattr(branch[0], "bias", nn.Parameter(torch.ones(6))),
    "no bias": lambda branch: setattr(branch[4], "bias", None),
    "a new weight": lambda branch: setattr(branch[4], "weight", nn.Parameter(torch.ones(3, 6))),
    "an edit through data": lambda branch: branch[4].weight.data.mul_(2),
    "pruning": lambda branch: prune.remove(prune.l1_unstructured(branch[1], "weight", 0.4), "weight"),
    "a parametrization": lambda branch: nn.utils.parametrizations.weight_norm(branch[4]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_the_modules_are_followed(change):
    layers = [nn.BatchNorm1d(6), nn.Dropout(0.2), nn.LeakyReLU()]
    branches = [nn.Sequential(nn.Linear(6, 6, False), *between(*layers)()[1:]) for _ in range(LANES)]
    graph, twin = declared(branches, gm.JoinTable(1))
    x = torch.randn(4, 6)
    assert products(graph, x) == 2
    for lanes in ([4], [*range(4), *range(5, LANES)]):
        for lane in lanes:
            for each in (branches, twin.branches):
                CHANGES[change](each[lane])
        assert_same(graph, twin, x)
        assert_same(graph, twin, x[:3])


def test_statistics_that_are_tied_later():
    branches = [between(nn.BatchNorm1d(6))() for _ in range(3)]
    graph, twin = declared(branches, gm.JoinTable(1))
    assert_same(graph, twin, x := torch.randn(4, 6))
    for each in (branches, twin.branches):
        each[2][1].running_mean = each[0][1].running_mean
    assert_same(graph, twin, x)


@pytest.mark.parametrize("strategy", [None, "data"])
def test_a_map_over_a_table_whose_length_only_a_call_shows(strategy, workers):
    net = nn.Sequential(
        gm.SplitTable(1), gm.MapTable(between(nn.LayerNorm(6), nn.ReLU(inplace=True))()), gm.JoinTable(1)
    )
    twin = Function(lambda self, x: self.tower(x).flatten(1), tower=copy.deepcopy(net[1].module))
    model = gm.Graph(x := gm.Input(), x >> net)
    if strategy:
        model = gm.parallelize(model, devices=workers(2), strategy=strategy)
    for length, calls in [(3, 3), (16, 1), (25, 3), (16, 1)]:
        assert_same(model, twin, given := torch.randn(4, length, 6))
        assert products(model, given) == 2 * calls * (2 if strategy else 1)
        for each in (model, twin):
            torch.optim.SGD(each.parameters(), 0.01).step()


def test_inputs_of_different_shapes():
    graph, twin = declared([mlp() for _ in range(LANES)], apart=True)
    assert_same(graph, twin, *[torch.randn(lane, 6) for lane in range(LANES)])


def test_an_index_past_one_table_does_not_find_the_next():
    graph, _ = declared([nn.Sequential(nn.Embedding(4, 6), mlp()) for _ in range(LANES)], apart=True)
    with pytest.raises(IndexError) as caught:
        graph(torch.tensor([4]), *[torch.tensor([0])] * (LANES - 1))
    assert "'parallel_table.0.0'" in caught.value.__notes__[0]


def test_errors_runs_and_the_debugger_speak_of_the_users_nodes(tmp_path):
    branches = [mlp() for _ in range(LANES)]
    graph, twin = declared(branches, gm.JoinTable(1), apart=True)
    inputs = [torch.randn(4, 6) for _ in branches]
    assert products(graph, *inputs) == 2
    assert_close(graph.run(*inputs).value("parallel_table.7.1"), twin.branches[7][:2](inputs[7]))
    with pytest.raises(RuntimeError) as caught:
        graph(*inputs[:7], torch.randn(4, 9), *inputs[8:])
    notes = caught.value.__notes__
    assert len(notes) == 1 and "node 'parallel_table.7.0' (Linear 6 -> 5" in notes[0]
    branches[7][2].bias.data[0] = float("nan")
    with pytest.raises(FloatingPointError) as caught, gm.debug(graph, tmp_path / "fault.dot", check_finite=True):
        graph(*inputs)
    assert "node 'parallel_table.7.2'" in caught.value.__notes__[0]


def test_channels_last_is_kept():
    graph, twin = declared([conv(nn.ReLU())() for _ in range(LANES)])
    x = torch.randn(IMAGES).to(memory_format=torch.channels_last)
    assert products(graph, x) == 2
    assert [each.stride() for each in graph(x)] == [each.stride() for each in twin(x)]
    assert_same(graph, twin, x)


def test_slices_with_gaps_and_past_the_end():
    x = gm.Input()
    graph = gm.Graph(x, [x[..., at].exp() for at in (3, 2, 4, 5, 2)] + [x[at].exp() for at in (0, 2, 4, 6)])
    given = torch.randn(7, 8)
    assert operators(graph, given)["select"] == 5
    twin = Function(lambda x: [x[..., at].exp() for at in (3, 2, 4, 5, 2)] + [x[at].exp() for at in (0, 2, 4, 6)])
    assert_same(graph, twin, given)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        graph(given[:, :5])


def test_fused_dropout_on_shards_draws_what_it_would_have(workers):
    graph, _ = declared([between(nn.Dropout(0.5))() for _ in range(LANES)], gm.JoinTable(1))
    model = gm.parallelize(graph, (x := torch.ones(8, 6),), devices=workers(2), strategy="data", costs="estimate")
    assert products(model, x) == 4
    torch.manual_seed(1)
    fused = model(x)
    torch.manual_seed(1)
    with gm.unfused():
        assert_close(fused, model(x))
    assert not torch.equal(fused[:4], fused[4:])


@pytest.mark.parametrize("branch", ["shared", "layer norm", "rms norm", "reflected", "flattened"])
def test_replicas_use_each_steps_weights(branch, workers):
    make, shape = BRANCHES.get(branch, BRANCHES["mlp"])
    graph, twin = declared([make()] * 3 if branch == "shared" else [make() for _ in range(3)], apart=True)
    inputs = tuple(torch.randn(shape) for _ in range(3))
    model = gm.parallelize(graph, inputs, devices=workers(2), strategy="data", costs="estimate")
    for _ in range(3):
        assert_same(model, twin, *inputs)
        for each in (model, twin):
            each(*inputs)[1].square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.01).step()
    assert products(model, *inputs) == 4
