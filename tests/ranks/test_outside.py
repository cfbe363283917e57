"""Across ranks, what nodes and losses close over, keep and change is what it is in one process."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import graphmod as gm
from graphmod.distributed.sharded_tensor import whole_of
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.support import Function, assert_close, seated
from tests.sweeps import pairs, some

pytestmark = pytest.mark.usefixtures("float64")

ALL = (0, 1, 2)
PLANS = {
    "data": [ALL],
    "stages": [(0,), (0,), (1, 2), (2,), (1,), (1,)],
    "slices": [{"workers": ALL, "sharding": "rows"}, ALL, {"workers": ALL, "sharding": "gathered"}, ALL, ALL, ALL],
}


def mlp(middle=None):
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), middle or nn.Tanh(), nn.Linear(6, 5))


def compare(scenario, meshes):
    """`scenario(spread)` builds a model, spreads it, and returns it with what it has found."""

    def plain(net, loss=None):
        def step(x, target):
            (value := loss(net(x), target)).backward()
            return value.detach()

        return net, step

    def spread(net, loss=None):
        model = seated(net, "auto", meshes, loss=loss)
        return model, model.step

    def check():
        outcomes = []
        for each in (spread, plain):
            torch.manual_seed(0), random.seed(0), np.random.seed(0)
            outcomes.append(scenario(each))
        (model, ours), (twin, theirs) = outcomes
        assert_close(whole_of(ours), theirs)
        assert_same_share(model, twin)

    on_ranks(3, check)


def descend(weights, backward):
    optimizer, found = torch.optim.SGD(weights, 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        found.append(backward(torch.randn(7, 5)))
        optimizer.step()
    return found


class Heated(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, output, target):
        self.seen += output.detach().sum()
        return functional.mse_loss(output / self.heat, target)


def a_loss_that_closes_over_weights(spread):
    heat, head, derived = nn.Parameter(torch.tensor(1.5)), nn.Linear(5, 5), {}
    shift = torch.ones(5, requires_grad=True)

    def loss(output, target):
        heat.data = heat.data.clamp(max=1.4)
        return functional.mse_loss(head(output) / heat + derived["shift"], target)

    def backward(x):
        derived["shift"] = shift.exp()
        return step(x, target=x)

    model, step = spread(mlp(), loss)
    weights = [heat, shift, *head.parameters()]
    return model, (descend([*model.parameters(), *weights], backward), weights)


def a_loss_that_holds_them(spread):
    model, step = spread(mlp(), loss := Heated())
    return model, (descend([*model.parameters(), loss.heat], lambda x: step(x, target=x)), loss.state_dict())


def a_penalty_in_the_loss(spread):
    net = mlp()

    def loss(output, target):
        return functional.mse_loss(output, target) + 0.1 * sum(each.square().sum() for each in net.parameters())

    model, step = spread(net, loss)
    return model, descend(net.parameters(), lambda x: step(x, target=x))


def a_penalty_behind_a_branch(spread):
    net = mlp()

    def loss(output, target):
        return (output - target).square().mean() + net[0 if output.sum() > 0 else 2].weight.norm()

    model, step = spread(net, loss)
    return model, descend(net.parameters(), lambda x: step(x, target=x))


def terms_that_hooks_keep(spread):
    net, terms, by_layer = mlp(), [], {}
    for layer in (net[0], net[2], net[4]):
        layer.register_forward_hook(lambda layer, _, output: terms.append(output.abs().mean()))
    net[1].register_forward_hook(lambda layer, _, output: by_layer.update({layer: output}))
    model, _ = spread(net)

    def backward(x):
        terms.clear()
        output = model(x.requires_grad_())
        penalty = sum(place * term for place, term in enumerate(terms, 1)) + by_layer[net[1]].square().sum()
        (output.square().mean() + penalty).backward()
        return [*terms], x.grad

    return model, descend(net.parameters(), backward)


class Variational(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.total, self.history, self.rng = torch.zeros(6), np.zeros(2), np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        self.posterior = torch.distributions.Normal(x, x.exp())
        self.total += x.detach().sum(0)
        self.history[self.calls % 2] = self.rng.random()
        self.aux += x.square().mean()
        return x * self.calls


def attributes_that_a_module_sets(spread):
    model, _ = spread(mlp(middle := Variational()))

    def backward(x):
        middle.aux = torch.zeros(())
        (model(x).sum() + middle.posterior.entropy().sum() + middle.aux).backward()
        return middle.calls, middle.total.clone(), middle.history.tolist(), middle.rng.random()

    return model, descend(model.parameters(), backward)


def carry(self, x):
    self.state = x if self.state is None else (x + self.state).tanh()
    return self.state


def a_state_that_is_carried_from_call_to_call(spread):
    model, _ = spread(mlp(middle := Function(carry, state=None)))

    def backward(x):
        middle.state = None
        model(x), model(x * 2)
        model(x * 3).sum().backward()

    return model, descend(model.parameters(), backward)


def numbers_from_python_and_numpy(spread):
    model, _ = spread(mlp(Function(lambda x: x * random.random() + np.random.rand())))
    return model, descend(
        model.parameters(), lambda x: (model(x).sum() * random.random() * np.random.rand()).backward()
    )


def weights_that_are_computed(spread):
    model, _ = spread(net := mlp())
    source = torch.randn(5, 6, requires_grad=True)
    del net[4].weight

    def backward(x):
        net[4].weight = source.tanh()
        scaled = {name: each * 0.9 for name, each in net[:3].named_parameters()}
        (model(x).square().mean() + torch.func.functional_call(model, scaled, x).sum()).backward()

    return model, (descend([*net.parameters(), source], backward), source)


def a_step_of_meta_learning(spread):
    model, _ = spread(net := mlp())

    def backward(x):
        weights = dict(net.named_parameters())
        grads = torch.autograd.grad(model(x).square().mean(), list(weights.values()), create_graph=True)
        adapted = {name: each - 0.3 * grad for (name, each), grad in zip(weights.items(), grads, strict=True)}
        torch.func.functional_call(model, adapted, x * 2).square().mean().backward()

    return model, descend(net.parameters(), backward)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))
        self.register_buffer("queue", torch.full((12_000, 6), torch.nan))
        self.bank = torch.zeros(12_000, 6)

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        self.queue[:7] = self.bank.data[5:12] = x.detach()
        return x - self.centre


def buffers_and_banks(spread):
    model, _ = spread(mlp(middle := Remembering()))
    return model, (descend(model.parameters(), lambda x: model(x).sum().backward()), middle.bank)


def weights_that_share_memory(spread):
    net = mlp()
    net[4] = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 5))
    net[4][1].weight = nn.Parameter(net[0].weight.T)
    model, _ = spread(net)
    assert len({each.data_ptr() for each in net.parameters()}) == 7
    return model, descend(net.parameters(), lambda x: model(x).square().mean().backward())


def cached_parametrizations(spread):
    net = mlp()
    nn.utils.parametrizations.weight_norm(net[2])
    model, _ = spread(net)

    def backward(x):
        with nn.utils.parametrize.cached():
            (model(x).sum() + model(x * 2).square().sum() + net[2].weight.abs().sum()).backward()

    return model, descend(net.parameters(), backward)


SCENARIOS = [
    *(weights_that_are_computed, a_step_of_meta_learning, buffers_and_banks, weights_that_share_memory),
    cached_parametrizations,
    *(a_loss_that_closes_over_weights, a_loss_that_holds_them, a_penalty_in_the_loss, a_penalty_behind_a_branch),
    *(terms_that_hooks_keep, attributes_that_a_module_sets, a_state_that_is_carried_from_call_to_call),
    numbers_from_python_and_numpy,
]


@pytest.mark.parametrize(("scenario", "plan"), pairs(SCENARIOS, PLANS))
def test_it_gives_one_devices_result(scenario, plan):
    compare(scenario, PLANS[plan])


def refuses_a_part_of_a_gradient(devices):
    x = gm.Input(5)
    features = x >> nn.Linear(5, 4)
    twin = copy.deepcopy(graph := gm.Graph(x, [features, features >> nn.Linear(4, 2)]))
    model, given = gm.parallelize(graph, devices=devices, strategy="data", costs="estimate"), torch.randn(6, 5)
    for ask in (torch.Tensor.retain_grad, lambda each: each.register_hook(torch.neg)):
        features, logits = model(given)
        ask(features)
        with pytest.raises(gm.GraphError, match=r"model\.run"):
            logits.sum().backward()
    features, logits = model(given)
    with pytest.raises(gm.GraphError, match=r"model\.run"):
        torch.autograd.grad(logits.sum() + features.sum(), features)
    found = []
    for each in (model, twin):
        features, logits = each(given)
        grads = [torch.autograd.grad(part.square().sum(), part) for part in (features, logits)]
        (logits.sum() + features.square().sum()).backward()
        found.append(grads)
    assert_close(*found)
    assert_same_share(model, twin)


def test_the_gradient_of_a_result_that_later_nodes_read_is_never_given_in_part():
    refuses_a_part_of_a_gradient(["cpu", "cpu"])
    on_ranks(3, refuses_a_part_of_a_gradient, "auto")


def test_an_activation_that_a_hook_retains_has_its_gradient_where_it_was_made():
    def check():
        twin, kept, x = copy.deepcopy(net := mlp()), [], torch.randn(4, 5)
        for each in (net, twin):
            each[1].register_forward_hook(lambda layer, _, output: kept.append(output) or output.retain_grad())
        for each in (seated(net, "auto", [ALL]), twin):
            each(x).square().sum().backward()
        assert_close(*kept)
        return dist.get_rank() or assert_close(kept[0].grad, kept[1].grad)

    on_ranks(3, check)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by):
        ctx.save_for_backward(x, by)
        return x * by

    @staticmethod
    def backward(ctx, grad):
        x, by = ctx.saved_tensors
        return grad * by, (grad * x).sum()


def test_a_gradient_that_other_ranks_cannot_follow_is_refused():
    def check():
        heat = nn.Parameter(torch.tensor(2.0))
        hidden = torch.optim.SGD([heat], 0.1)
        for function in (lambda x: Scale.apply(x, heat), lambda x: x * hidden.param_groups[0]["params"][0]):
            model = seated(mlp(Function(function)), "auto", [ALL])
            with pytest.raises(gm.GraphError, match="other ranks cannot follow"):
                model(torch.ones(4, 5))

    on_ranks(3, check)


@pytest.mark.parametrize("held", [True, False])
def test_a_checkpoint_keeps_the_weights_of_the_loss(held, tmp_path):
    def train(steps):
        torch.manual_seed(0)
        module = Heated()
        heat = module.heat
        loss = module if held else lambda output, target: functional.mse_loss(output / heat, target)
        meshes = PLANS["stages"] if dist.is_initialized() else [(0,)]
        model = seated(mlp(), "auto" if dist.is_initialized() else ["cpu"], meshes, loss=loss)
        optimizer, x = torch.optim.Adam([*model.parameters(), heat], 0.1), torch.randn(7, 5)
        if (path := tmp_path / str(steps)).exists():
            gm.load_checkpoint(path, model, optimizer)
        for _ in range(steps):
            optimizer.zero_grad()
            model.step(x, target=x)
            optimizer.step()
        gm.save_checkpoint(path, model, optimizer)
        return gm.gather_state_dict(model), module.state_dict()

    on_ranks(3, train, 2)
    assert_close(train(2), train(4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_quantization_aware_training(tmp_path):
    def check():
        torch.set_default_dtype(torch.float32)
        for meshes in some(PLANS.values()):
            net = nn.Sequential(quantization.QuantStub(), *mlp(nn.ReLU()), quantization.DeQuantStub())
            net.qconfig = quantization.get_default_qat_qconfig("x86")
            twin = copy.deepcopy(quantization.prepare_qat(net, inplace=True))
            model = seated(net, "auto", meshes)
            for each in (model, twin):
                torch.manual_seed(1)
                descend(each.parameters(), lambda x, each=each: each(x).square().mean().backward())
            assert_close(gm.gather_state_dict(model), twin.state_dict(), 1e-5)
            gm.save_checkpoint(tmp_path / "run", model)
            gm.load_checkpoint(tmp_path / "run", model)
            assert_close(gm.gather_state_dict(model), twin.state_dict(), 1e-5)

    on_ranks(3, check)
