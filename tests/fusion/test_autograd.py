"""Autograd can tell no fused branch from one that runs alone."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphmod as gm
from tests.fusion.support import (
    LANES,
    Branches,
    assert_same,
    between,
    declared,
    mlp,
    products,
    state,
)
from tests.support import Function, assert_close, forward_backward

pytestmark = pytest.mark.usefixtures("float64", "any_cost")


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


@pytest.mark.parametrize("join", [None, gm.JoinTable(1)])
def test_frozen_branches_get_no_gradient(join):
    branches = [mlp() for _ in range(LANES)]
    branches[3].requires_grad_(False)
    branches[5][2].bias.requires_grad_(False)
    graph, twin = declared(branches, join)
    x = torch.randn(4, 6)
    assert products(graph, x) == 2
    for model in (graph, twin):
        outputs = model(x) if join is None else [model(x)]
        assert join or [each.requires_grad for each in outputs] == [lane != 3 for lane in range(LANES)]
        torch.cat(outputs).square().sum().backward()
    assert_close(state(graph), state(twin))


def test_unused_branches_get_no_gradient_and_keep_their_nans():
    branches = [between(nn.BatchNorm1d(6), nn.Dropout(0.2))() for _ in range(LANES)]
    branches[1][0].weight.data.fill_(float("nan"))
    graph, twin = declared(branches)
    x = torch.randn(4, 6, requires_grad=True)
    assert products(graph, x) == 2
    grads = []
    for model in (graph, twin):
        torch.manual_seed(1)
        outputs, x.grad = model(x), None
        model.eval()
        outputs[0].square().sum().backward()
        outputs[2].sum().backward()
        grads.append([x.grad, outputs])
    assert_close(*grads)
    assert_close(state(graph), state(twin))
    assert x.grad.isfinite().all() and branches[1][0].weight.grad is None


@pytest.mark.parametrize("join", [None, gm.JoinTable(1)])
def test_a_nan_stays_in_its_branch(join):
    branches = [mlp() for _ in range(LANES)]
    branches[1][0].weight.data[0, 0] = float("nan")
    graph, twin = declared(branches, join)
    x = torch.randn(4, 6)
    assert products(graph, x) == 2
    assert_same(graph, twin, x)
    assert branches[0][0].weight.grad.isfinite().all()


def test_backward_from_one_branch_leaves_what_made_the_others_inputs_alone():
    graph, twin = declared([mlp() for _ in range(LANES)], apart=True)
    sources, grads = [torch.randn(4, 6, requires_grad=True) for _ in range(LANES)], []
    for model in (graph, twin):
        outputs = model(*[Doubled.apply(each.exp()) for each in sources])
        for output in outputs[:2]:
            output.sum().backward()
        grads.append([each.grad for each in sources])
        for each in sources:
            each.grad = None
    assert_close(*grads)


@pytest.mark.parametrize("shared", [False, True])
def test_backward_from_one_branch_has_the_values_that_forward_had(shared):
    branches = [mlp()] * 3 if shared else [mlp() for _ in range(3)]
    (graph, twin), x = declared(branches, apart=shared), torch.randn(4, 6)
    twin(*[x] * (3 if shared else 1))[0].sum().backward()
    outputs = graph(*[x] * (3 if shared else 1))
    x += 1
    with torch.no_grad():
        branches[0][0].bias += 1
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inplace") if shared else contextlib.nullcontext():
        outputs[0].backward(torch.ones(4, 6))
    if not shared:
        assert_close(*[[each.grad for each in model.parameters()] for model in (graph, twin)])


def test_a_hook_on_a_results_node_is_obeyed():
    models, x = declared([mlp() for _ in range(3)]), torch.randn(4, 6)
    for model in models:
        outputs = model(x)
        outputs[1].grad_fn.register_prehook(lambda grads: (2 * grads[0],))
        torch.cat(outputs).sum().backward()
    assert_close(*map(state, models))


NO_GRADIENT = {
    "indices": lambda self, y: self.pool(y)[1].sum(),
    "numel": lambda self, y: torch.numel(y),
    "stride": lambda self, y: y.stride(1),
    "bits": lambda self, y: y.view(torch.int64).sum() * 0,
}


@pytest.mark.parametrize("use", NO_GRADIENT)
def test_a_branch_that_is_read_without_a_gradient_keeps_its_nan(use):
    def forward(self, x):
        first, *others = self.heads(x)
        return sum(others) + NO_GRADIENT[use](self, first)

    net = Function(forward, heads=Branches([mlp() for _ in range(4)]), pool=nn.MaxPool1d(2, return_indices=True))
    net.heads.branches[0][0].weight.data.fill_(float("nan"))
    twin, graph = copy.deepcopy(net), gm.from_module(net, (x := torch.randn(4, 6),))
    assert products(graph, x) == 2
    assert_close(*[[forward_backward(model, (x,), {}), state(own)] for model, own in ((graph, net), (twin, twin))])


def test_a_second_backward_needs_the_graph_retained():
    graph, twin = declared([mlp() for _ in range(LANES)])
    x = torch.randn(4, 6)
    for model in (graph, twin):
        loss = torch.cat(model(x)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
    assert_close(state(graph)[0][0], state(twin)[0][0])


@pytest.mark.parametrize("join", [None, gm.JoinTable(1)])
def test_gradients_of_gradients_and_transforms(join):
    graph, twin = declared([mlp(2) for _ in range(LANES)], join)
    x, found = torch.randn(3, 6, requires_grad=True), []
    for model in (graph, twin):

        def total(x, model=model):
            return torch.cat(model(x) if join is None else [model(x)]).square().sum(1)

        torch.autograd.grad(total(x).sum(), x, create_graph=True)[0].norm().backward()
        checkpoint(total, x, use_reentrant=False).sum().backward()
        jacobian = torch.autograd.functional.jacobian(total, x, vectorize=True)
        found.append([jacobian, torch.func.jacfwd(total)(x), state(model)])
    assert_close(*found)


def test_results_may_be_changed_in_place():
    graph, twin = declared([nn.Sequential(*mlp(), nn.Linear(6, 6)) for _ in range(LANES)])
    x = torch.randn(4, 6)
    for model in (graph, twin):
        sum(each.relu_().view(-1).square().sum() for each in model(x)).backward()
    assert_close(state(graph), state(twin))


def test_a_result_that_later_layers_read_has_its_whole_gradient():
    x = gm.Input()
    hidden = [x >> mlp() for _ in range(LANES)]
    heads = [nn.Linear(6, 2) for _ in hidden]
    graph = gm.Graph(x, [hidden, [each >> head for each, head in zip(hidden, heads, strict=True)]])
    features, outputs = graph(torch.randn(4, 6))
    grad = torch.autograd.grad(torch.cat(outputs).sum(), features[3])[0]
    assert_close(grad, heads[3].weight.sum(0).expand(4, 6))


@pytest.mark.parametrize("join", [None, gm.CAddTable()])
def test_no_two_gradients_share_memory(join):
    """Each of these gets its result's gradient as it is, and with one row so does a bias."""
    xs, ys = [[gm.Input() for _ in range(2 * LANES)] for _ in range(2)]
    layers = [(nn.Linear(6, 1), nn.Linear(1, 1)) for _ in xs]
    results = [
        (hidden := x >> first) + (hidden >> second) + y for x, y, (first, second) in zip(xs, ys, layers, strict=True)
    ]
    graph = gm.Graph([*xs, *ys], results >> join if join else results)
    inputs = [torch.randn(1, width, requires_grad=True) for width in (6, 1) for _ in xs]
    assert products(graph, *inputs) == 2
    sum(graph(*inputs)).sum().backward()
    addresses = [each.grad.data_ptr() for each in (*inputs, *graph.parameters())]
    assert len(set(addresses)) == len(addresses)


def adapted_heads():
    """Each head has a layer of its own width before those that are alike."""
    heads = [nn.Sequential(nn.Linear(6, width), nn.Linear(width, 6), *mlp()) for width in range(1, 5)]
    graph, twin = declared(heads)
    assert products(graph, torch.ones(4, 6)) == 7
    return graph, twin


def test_no_hook_fires_in_an_unused_branch():
    fired = []
    for model in adapted_heads():
        fired.append(seen := [])
        outputs = model(torch.ones(4, 6))
        for place, weight in enumerate(model.parameters()):
            weight.register_post_accumulate_grad_hook(lambda _, place=place, seen=seen: seen.append(place))
        for tensor in (*outputs, *model.parameters()):
            tensor.register_hook(lambda grad: grad.clamp(-1, 1))
        outputs[1].sum().backward()
    assert sorted(fired[0]) == sorted(fired[1]) == list(range(8, 16))


def test_each_task_has_a_backward_and_a_step_of_its_own():
    models = adapted_heads()
    for model in models:
        weights = list(model.parameters())
        for task, output in enumerate(model(torch.ones(4, 6))):
            output.square().sum().backward(retain_graph=task == 0)
            if task:  # The first layers ran as one.
                torch.optim.SGD(weights[8 * task : 8 * task + 8], 0.1).step()
    assert_close(*map(state, models))


def test_gradients_for_some_weights_leave_the_other_branches_alone():
    found = []
    for model in adapted_heads():
        outputs, weights = model(x := torch.ones(4, 6, requires_grad=True)), list(model.parameters())
        loss = sum(each.square().sum() for each in outputs)
        found.append(
            [torch.autograd.grad(loss, [x, weights[9]], retain_graph=True), torch.autograd.grad(loss, weights[:8])]
        )
        found[-1].append(torch.autograd.grad(outputs[1].sum(), weights[8:16]))
    assert_close(*found)


def test_statistics_may_be_updated_again_before_backward():
    models, x = declared([between(nn.BatchNorm1d(6))() for _ in range(3)]), torch.randn(4, 6)
    for model in models:
        first = model(x)[0]
        with gm.unfused():
            (first.square().sum() + model(2 * x)[0].square().sum()).backward()
    assert_close(*map(state, models))


def test_a_feature_that_leaves_under_another_name_has_its_whole_gradient():
    x, heads = gm.Input(), [nn.Linear(6, 2) for _ in range(3)]
    hidden = [x >> mlp() for _ in heads]
    features = [each >> nn.Flatten() >> nn.Dropout(0.0) for each in hidden]
    graph = gm.Graph(x, [features, [each >> head for each, head in zip(hidden, heads, strict=True)]])
    given = torch.randn(4, 6)
    assert products(graph, given) == 3
    features, outputs = graph(given)
    assert_close(torch.autograd.grad(torch.cat(outputs).sum(), features[1])[0], heads[1].weight.sum(0).expand(4, 6))


def test_results_are_views_only_where_they_would_be():
    joined, given = declared([mlp() for _ in range(3)], gm.JoinTable(1))[0], torch.randn(4, 6)
    assert not joined(given).detach_().requires_grad
    hidden = (x := gm.Input()) >> nn.Linear(6, 6)
    columns = gm.Graph(x, [hidden[:, at].unsqueeze(1) for at in range(6)])(given)
    assert columns[0].mul_(2).requires_grad


def test_what_is_kept_holds_no_other_branch():
    graph, x = declared([mlp() for _ in range(3)])[0], torch.randn(4, 6)
    batch, output = weakref.ref(x), graph(x)[0]
    output.sum().backward()
    del x
    assert batch() is None and output.untyped_storage().nbytes() == output.nbytes


def test_an_input_from_inference_mode_draws_its_masks_once():
    graph, twin = declared([nn.Sequential(nn.Dropout(0.5), *mlp()) for _ in range(3)])
    with torch.inference_mode():
        x = torch.randn(4, 6)
    found = []
    for model in (graph, twin):
        torch.manual_seed(1)
        found.append([model(x), torch.rand(())])
    assert_close(*found)
