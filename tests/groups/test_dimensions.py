"""Operators that users have labelled, and groups in one process."""

import copy

import numpy
import pytest
import torch
from torch import nn

import graphmod as gm
from tests.groups.models import GPT, Block, token_loss, tokens
from tests.scheduled import assert_same_step
from tests.support import Function, assert_close, assert_same_call, latest_placements, latest_regions, seated

SEEN = []


class Product(torch.autograd.Function):
    """A kernel that no analysis can follow."""

    @staticmethod
    def forward(ctx, x, weight):
        result = torch.from_numpy(numpy.matmul(x.detach().cpu().numpy(), weight.detach().cpu().numpy().T)).to(x.device)
        if x.count_nonzero():
            SEEN.append((tuple(x.shape), tuple(weight.shape)))
        ctx.save_for_backward(x, weight)
        return result

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


class Kernel(nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight)


def kernel(inputs, outputs):
    return gm.dimensions(Kernel(inputs, outputs, bias=False), "... k+, weight: n k+ -> ... n")


def grouped(module, kind, x, devices=("cpu", "cpu")):
    twin = copy.deepcopy(module.double())
    changes = {"parallelism": kind, "degree": len(devices)}
    return seated(module, list(devices), [tuple(range(len(devices)))], example=(x,), changes=changes), twin


@pytest.mark.parametrize(
    ("kind", "pieces"),
    [("tensor", {((1, 8, 4), (3, 4)), ((1, 8, 3), (4, 3))}), ("sequence", {((1, 4, 4), (6, 4)), ((1, 4, 6), (4, 6))})],
)
def test_a_labelled_module_gets_pieces_of_its_input_and_weight(kind, pieces):
    x = torch.randn(1, 8, 4, dtype=torch.float64)
    model, twin = grouped(nn.Sequential(kernel(4, 6), nn.Tanh(), kernel(6, 4)), kind, x)
    assert_same_call(model, twin, x)
    SEEN.clear()
    model(x)
    assert set(SEEN) == pieces and len(SEEN) == 4
    assert gm.verify(model, x).ok


def running_sum(q, k):
    SEEN.append(tuple(q.shape))
    return (q * k).cumsum(-2)


class Mixer(nn.Module):
    def __init__(self, labels):
        super().__init__()
        self.mix, self.qk, self.out = gm.dimensions(running_sum, labels), nn.Linear(4, 12), nn.Linear(6, 4)

    def forward(self, x):
        q, k = self.qk(x).unflatten(-1, (2, 3, 2)).permute(2, 0, 3, 1, 4)
        return self.out(self.mix(q, k).transpose(1, 2).flatten(2))


def test_a_labelled_function_inside_an_imported_model_gets_its_heads():
    x, net = torch.randn(1, 8, 4, dtype=torch.float64), Mixer("b h t^ d^, b h t^ d^ -> b h t^ d^").double()
    twin = copy.deepcopy(net)
    model = seated(
        gm.from_module(net, (x,)), ["cpu"] * 2, [(0, 1)], example=(x,), changes={"parallelism": "sequence", "degree": 2}
    )
    assert_same_call(model, twin, x)
    SEEN.clear()
    model(x)
    assert sorted(SEEN) == [(1, 1, 8, 2), (1, 2, 8, 2)]


def test_verify_names_the_node_whose_labels_are_wrong():
    x = torch.randn(1, 8, 4, dtype=torch.float64)
    lie = gm.dimensions(Function(lambda z: z.softmax(-1)), "... n -> ... n")
    model, _ = grouped(nn.Sequential(nn.Linear(4, 6), lie, nn.Linear(6, 4)), "tensor", x)
    assert gm.verify(model, x).node == "1"


def test_a_result_that_does_not_shrink_with_its_label_is_an_error():
    x = torch.randn(1, 8, 4, dtype=torch.float64)
    lie = gm.dimensions(Function(lambda z: z[..., :1].expand(-1, -1, 6)), "... n -> ... n")
    model, _ = grouped(nn.Sequential(nn.Linear(4, 6), lie, nn.Linear(6, 4)), "tensor", x)
    with pytest.raises(gm.GraphError, match=r"(?s)does not do what its dimension labels say.*\[1, 8, 3\]"):
        model(x)


@pytest.mark.parametrize(
    ("labels", "outcome"),
    [("b n^ -> b n^", 2), ("b^ n -> b^ n", "keep the rows together"), ("b n m -> b n m", "do not fit")],
)
def test_labels_say_whether_the_batch_is_split(labels, outcome):
    graph = gm.Graph(x := gm.Input(4), (x >> gm.dimensions(torch.tanh, labels)).annotate("own"))
    model = gm.parallelize(graph, devices=["cpu"] * 2, strategy="data")
    assert_same_call(model, torch.nn.Tanh(), torch.randn(6, 4), tolerance=1e-6)
    assert str(outcome) in str(latest_placements(model)["own"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("a b", "one '->'"),
        ("a b* -> a", "'b\\*' .* is no label"),
        ("a a -> a", "a label twice"),
        ("a+ -> a", "is summed"),
        ("a, scale: a -> a", "no parameter of Linear"),
        ("a, weight: a -> a", "do not fit 'weight'"),
        ("k, weight: n k -> n", "must then have 'bias' too"),
        (None, "a line of labels"),
    ],
)
def test_bad_labels_are_refused_at_once(labels, message):
    with pytest.raises(gm.GraphError, match=message):
        gm.dimensions(nn.Linear(2, 2), labels)


def test_labels_are_saved_with_a_graph(tmp_path):
    x = gm.Input(4)
    y = x >> gm.dimensions(nn.Softmax(0), "b^ n -> b^ n") >> gm.dimensions(torch.tanh, "b^ n -> b^ n")
    gm.save(gm.Graph(x, y), tmp_path / "graph.safetensors")
    model = gm.parallelize(gm.load(tmp_path / "graph.safetensors"), devices=["cpu"] * 2, strategy="data")
    assert_same_call(model, Function(lambda z: z.softmax(0).tanh()), torch.randn(6, 4), tolerance=1e-6)
    assert list(latest_placements(model).values()) == ["has dimension labels that keep the rows together"] * 2


@pytest.mark.parametrize("kind", ["tensor", "sequence"])
def test_the_devices_of_one_process_can_be_a_group(kind, devices):
    x, net = tokens(), GPT(heads=4, layers=1).double()
    twin, model = copy.deepcopy(net), gm.parallelize(net, (x,), devices=devices, strategy=kind, loss=token_loss)
    assert_same_step(model, twin, x, target=x)
    assert set(latest_placements(model).values()) == {len(devices)}
    assert ("all_reduce(" if kind == "tensor" else "all_to_all(") in model.code
    assert "Shard(" in gm.draw(model.plan).source


def test_a_setting_that_changes_is_not_left_behind_in_the_groups_code():
    x = torch.randn(1, 8, 4, dtype=torch.float64)
    model, twin = grouped(nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(0.1), nn.Linear(6, 4)), "tensor", x)
    for slope in (0.1, 0.1, 0.7):
        model.module[1].negative_slope = twin[1].negative_slope = slope
        assert_same_call(model, twin, x)


def scaled_by_length(x):
    return x / x.shape[1] + x.new_ones(x.shape[1] + 1).cumsum(0)[1:, None]


def scaled_by_twelve(x):
    return x / 12 + x.new_ones(x.shape[1] + 1).cumsum(0)[1:, None]


@pytest.mark.parametrize(("rows", "workers"), [(1, 2), (5, 4)])
def test_new_lengths_reuse_the_proofs(rows, workers):
    """At the last length that is analysed, the two functions make the same calls."""
    layers = [nn.Linear(4, 4), Function(scaled_by_length), Function(scaled_by_twelve), Block(4, 2, 0.0)]
    twin, inputs = (
        copy.deepcopy(net := nn.Sequential(*layers).double()),
        [torch.randn(rows, n, 4).double() for n in (10, 11, 12, 17, 5)],
    )
    changes = {"parallelism": "sequence", "degree": 2}
    model = seated(net, ["cpu"] * workers, [tuple(range(workers))], example=(inputs[0],), changes=changes)
    for x in inputs:
        assert_same_call(model, twin, x)
    (region,) = latest_regions(model)
    assert region.resized and len(region.groups.divided) == 4
    assert_same_call(model, twin, torch.randn(rows, 1, 4).double())


def test_a_bias_that_lacks_a_summed_label_is_not_added_twice():
    x = torch.randn(1, 8, 4, dtype=torch.float64)
    biased = gm.dimensions(nn.Linear(6, 4), "... k+, weight: n^ k+, bias: n^ -> ... n^")
    assert_same_call(*grouped(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), biased), "tensor", x), x)


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("call", [lambda f, a, b: f(b=b, a=a), lambda f, a, b: f(a, None)])
def test_a_call_that_its_labels_do_not_describe_is_not_split(call, rows):
    pairs = gm.dimensions(lambda a, b: a if b is None else a @ b.mT, "z i d^, z j^ d^ -> z i j^")
    x, given = torch.randn(rows, 6, 6, dtype=torch.float64), gm.Input((6, 6), dtype=torch.float64)
    a = given >> nn.Linear(6, 6).double()
    graph = gm.Graph(given, call(lambda *args, **kwargs: gm.apply(pairs, *args, **kwargs), a, a.sin()))
    assert_same_call(*grouped(graph, "sequence", x), x)


def test_a_second_derivative_through_a_replicated_backward_of_the_users_is_refused():
    x = torch.randn(1, 8, 4, dtype=torch.float64, requires_grad=True)
    model, _ = grouped(nn.Sequential(nn.Linear(4, 6), gm.rowwise(nn.Tanh())), "tensor", x)
    with pytest.raises(gm.GraphError, match="create_graph=True cannot go through"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


def centred_in_low_precision(x):
    return x - x.mean(0) if x.dtype is torch.bfloat16 else x * 2


def test_a_branch_on_a_dtype_that_only_autocast_gives_is_proved_anew():
    x, net = torch.randn(4, 6, 4), nn.Sequential(nn.Linear(4, 8), Function(centred_in_low_precision), nn.Linear(8, 4))
    twin = copy.deepcopy(net)
    model = seated(net, ["cpu"] * 4, [(0, 1, 2, 3)], example=(x,), changes={"parallelism": "tensor", "degree": 2})
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x), twin(x), 2e-2)
