"""In one process, the code around a step gives one device's result though the weights have several owners."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.sharding.transfers import check_links
from tests.ranks.test_habits import HABITS, declare, loss_of, sgd, train
from tests.support import assert_close, assert_same_state
from tests.sweeps import pairs

pytestmark = pytest.mark.usefixtures("float64")
STRATEGIES = ("data", "model", "pipeline")
_plans = {}


def on_host(model):
    """The habits make their targets on the host."""
    model.register_forward_hook(lambda module, inputs, output: output.cpu())
    return model


def spread(devices, strategy="pipeline", **options):
    """The model, its module, and a twin on the host."""
    twin = copy.deepcopy(net := declare())
    if (key := (strategy, *devices)) not in _plans:
        _plans[key] = gm.plan(net, (torch.ones(9, 5),), devices=devices, strategy=strategy, costs="estimate")
    model = on_host(gm.parallelize(net, plan=_plans[key], **options))
    assert len({each.device for each in net.parameters()}) > 1 or len(set(devices)) == 1
    return model, net, twin


def assert_same_habit(habit, model, net, twin, tolerance=1e-9):
    results = []
    for pair in ((model, net), (twin, twin)):
        torch.manual_seed(1)
        results.append(habit(*pair))
    assert_close(*results, tolerance)
    assert_same_state(model, twin, tolerance)


def stacked_norms(model, net):
    loss_of(model).backward()
    grads = [each.grad for each in net.parameters()]
    total = torch.stack([each.norm() for each in grads]).norm()
    torch._foreach_div_(grads, total)
    return total, torch.cat([each.flatten().to(torch.float64) for each in net.buffers()]), f"{total:.3f}" == "0"


def sub_modules(model, net):
    x = torch.randn(9, 5)
    features = net[2](net[0](x).tanh())
    (features.square().mean() + net[3:](features).sum() + net(x).sum() + model(x).sum()).backward()
    return features.detach()


def gradient_penalty(model, net):
    grads = torch.autograd.grad(loss_of(model), list(net.parameters()), create_graph=True)
    sum(each.square().sum() for each in grads).backward()


def assigned_gradients(model, net):
    optimizer = sgd(net)
    for each in net.parameters():
        each.grad = torch.randn(each.shape)
    optimizer.step()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()) / 2, net.parameters())
    train(model, optimizer)


def closures(model, net):
    def closure():
        (loss := loss_of(model) + sum(each.norm() for each in net.parameters())).backward()
        return loss.detach()

    optimizer = sgd(net)
    return optimizer.step(closure), optimizer.step(closure=closure), closure()


def gathering_hooks(model, net):
    norms = []
    for each in net.parameters():
        each.register_hook(lambda grad: norms.append(grad.norm()))
    loss_of(model).backward()
    return torch.stack(norms).sum()


MORE = (stacked_norms, sub_modules, gradient_penalty, assigned_gradients, closures, gathering_hooks)
ALL = HABITS | {each.__name__: each for each in MORE}


@pytest.mark.parametrize(("name", "strategy"), pairs(ALL, STRATEGIES))
def test_a_habit_gives_one_devices_result(name, strategy, workers):
    model, net, twin = spread(workers(3), strategy)
    owners = [each.device for each in net[3:].parameters()]
    assert_same_habit(ALL[name], model, net, twin, 1e-5 if name == "scaling" else 1e-9)
    assert [each.device for each in net[3:].parameters()] == owners


class Balanced(nn.Linear):
    def forward(self, x):
        self.penalty = (y := super().forward(x)).square().mean()
        return y


def test_what_a_module_keeps_can_be_added_to_the_loss(workers):
    twin = copy.deepcopy(net := nn.Sequential(Balanced(5, 5), Balanced(5, 2)))
    model = gm.parallelize(net, (torch.ones(9, 5),), devices=workers(2), strategy="model", costs="estimate")
    on_host(model)
    assert [node.workers for node in model.plan.nodes] == [(0,), (1,)]

    def habit(model, net):
        for _ in range(2):
            (loss_of(model) + net[0].penalty + net[1].penalty).backward()

    assert_same_habit(habit, model, net, twin)


def test_what_leaves_the_model_is_plain(workers):
    model, net, twin = spread(workers(3))
    train(model, optimizer := torch.optim.AdamW(net.parameters()))
    weight = net[5].weight
    results = [
        model.forward(weight[:, :5]),
        model.clip_grad_norm_(1),
        weight.to("meta"),
        *optimizer.state[weight].values(),
    ]
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    results += (state := torch.load(file, weights_only=True)).values()
    assert {type(each) for each in results} == {torch.Tensor}
    assert_close(state, model.state_dict(), 0)
    assert type(copied := pickle.loads(pickle.dumps(weight))) is nn.Parameter and not vars(copied)
    assert isinstance(weight, nn.Parameter) and repr(weight).startswith("Parameter containing:\ntensor(")
    assert {(type(each), each.device.type) for each in net.cpu().parameters()} == {(nn.Parameter, "cpu")}
    twin.load_state_dict(state)
    assert_close(model.eval()(x := torch.randn(3, 5)), twin.eval()(x))


def test_stock_clipping_avoids_a_faulty_link(sim):
    with sim.broken_link(sim.DEVICES[1], sim.DEVICES[0]), pytest.warns(RuntimeWarning, match="does not arrive intact"):
        assert_same_habit(HABITS["clipping"], *spread(sim.DEVICES[:2]))
    check_links(map(torch.device, sim.DEVICES))


def test_weights_on_one_device_stay_plain(workers):
    model, net, twin = spread(workers(3))
    for devices, strategy in ((workers(3), "single"), (workers(1) * 2, "pipeline")):
        model = gm.parallelize(model, (torch.ones(9, 5),), devices=devices, strategy=strategy, costs="estimate")
        assert_same_habit(HABITS["AdamW"], on_host(model), net, twin)
        assert {type(each) for each in net.parameters()} == {nn.Parameter}


def test_a_failed_step_of_an_optimizer_leaves_the_model_usable(workers):
    model, net, twin = spread(workers(3))
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match="dense gradients"):
        torch.optim.SparseAdam(net.parameters()).step()
    net.zero_grad(), net.load_state_dict(twin.state_dict())
    loss_of(model.eval())
    model.train()
    assert_same_habit(HABITS["penalties"], model, net, twin)


def test_a_spread_graph_is_saved_edited_and_checkpointed(workers, tmp_path):
    x = gm.Input(5)
    twin = copy.deepcopy(graph := gm.Graph(x, x >> nn.Linear(5, 5) >> nn.Tanh() >> nn.Linear(5, 2)))
    model = gm.parallelize(graph, devices=workers(2), strategy="data", costs="estimate")
    assert_same_habit(HABITS["AdamW"], on_host(gm.parallelize(graph, plan=model.plan)), graph, twin)
    gm.save(model, tmp_path / "spread"), gm.save(twin, tmp_path / "plain")
    gm.save_checkpoint(tmp_path / "run", model, sgd(graph))
    graph.linear.weight.data.zero_()
    gm.load_checkpoint(tmp_path / "run", model, sgd(graph))
    tied = gm.Graph(x, nn.functional.linear(x, graph.linear.weight, graph.linear.bias).tanh() >> graph.linear_1)
    batch = torch.randn(4, 5)
    for each in (graph, model, tied, gm.load(tmp_path / "spread"), graph.replace("tanh", torch.tanh)):
        assert_close(each(batch), twin(batch))
        assert type(each(batch)) is torch.Tensor


def test_compiling_goes_on_working(workers):
    model, net, twin = spread(workers(3), compile={"backend": "eager"})
    assert_same_habit(HABITS["penalties"], model, net, twin)
    penalty = torch.compile(lambda net: net[0].weight.norm() + net[5].weight.norm(), backend="eager")
    assert_close(penalty(net), twin[0].weight.norm() + twin[5].weight.norm())
    assert_same_habit(
        lambda each, net: train(torch.compile(each, backend="eager") if each is model else each, sgd(net)),
        model,
        net,
        twin,
    )


@pytest.mark.parametrize("compile", [False, {"backend": "aot_eager"}], ids=["eager", "compiled"])
def test_backward_recomputes_with_spread_weights(workers, compile):
    x = gm.Input(5)
    first, second = nn.Sequential(nn.Linear(5, 5), nn.Tanh()), nn.Sequential(nn.Linear(5, 2), nn.Tanh())
    second[0].bias.requires_grad_(False)
    twin = copy.deepcopy(graph := gm.Graph(x, ((x >> first).recompute() >> second).recompute()))
    for strategy in ("data", "model"):
        model = gm.parallelize(graph, devices=workers(2), strategy=strategy, costs="estimate", compile=compile)
        assert_same_habit(HABITS["AdamW"], on_host(model), graph, twin)
