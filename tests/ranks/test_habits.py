"""The code around a step gives one device's result, unchanged, wherever the ranks hold the weights."""

import copy
import datetime
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.optim import swa_utils

import graphmod as gm
from graphmod.distributed import sharded_tensor
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of, whole_of
from tests.ranks.checks import assert_same_share
from tests.ranks.support import on_ranks
from tests.scheduled import place
from tests.support import Function, assert_close
from tests.sweeps import pairs

pytestmark = pytest.mark.usefixtures("float64")
ALL = (0, 1, 2)
PLANS = {
    "stages": [(0,), (0,), (1, 2), (1, 2), (1,), (1,)],
    "slices": [{"workers": ALL, "sharding": "rows"}, ALL, {"workers": ALL, "sharding": "gathered"}, ALL, ALL, ALL],
}


def declare():
    heat = Function(lambda self, x: x * self.heat, heat=nn.Parameter(torch.tensor(0.7)))
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 8), nn.BatchNorm1d(8), heat, nn.Linear(8, 2))


def loss_of(model):
    return functional.mse_loss(model(torch.randn(9, 5)), torch.randn(9, 2))


def train(model, optimizer, between=lambda: None):
    found = []
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        found.append(between())
        optimizer.step()
    return found


def with_optimizer(kind, **options):
    return lambda model, net: train(model, kind(net.parameters(), **options))


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def groups_by_name(model, net):
    groups = [[each for name, each in model.named_parameters() if ("bias" in name) == bias] for bias in (True, False)]
    train(model, torch.optim.SGD([{"params": groups[0], "lr": 0.3}, {"params": groups[1], "weight_decay": 0.1}], 0.1))


def muon(model, net):
    train(model, torch.optim.Muon([each for each in net.parameters() if each.dim() == 2], lr=0.1))


def trust_ratios(model, net):
    for _ in range(2):
        net.zero_grad(set_to_none=False)
        loss_of(model).backward()
        for each in net.parameters():
            each.data -= 0.1 * each.data.norm() / (each.grad.norm() + 1) * each.grad


def lbfgs(model, net):
    optimizer, x = torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe"), torch.randn(9, 5)

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        return loss

    return optimizer.step(closure).detach()


def clipping(model, net):
    optimizer = sgd(net)

    def clip():
        some = optimizer.param_groups[0]["params"][1:]
        norms = [nn.utils.clip_grad_norm_(some, 0.3, order, foreach=on) for order in (2, "inf") for on in (True, False)]
        nn.utils.clip_grad_value_(net.parameters(), 0.05)
        return norms, [nn.utils.get_total_norm([each.grad for each in some], order) for order in (1, 3, "-inf")]

    return train(model, optimizer, clip)


def penalties(model, net):
    penalty = sum(each.norm() + each.abs().sum() + each.square().mean() for each in net.parameters())
    overlap = (net[0].weight.T @ net[0].weight - torch.eye(5)).square().sum()
    ((loss_of(model) + 0.1 * penalty + overlap) * net[4].heat.exp()).backward()
    return penalty.item(), float(f"{net[4].heat.detach():.3f}")


def edits(model, net):
    net.apply(lambda each: nn.init.orthogonal_(each.weight) if isinstance(each, nn.Linear) else None)
    net[0].weight.data.clamp_(-0.3, 0.3)
    net[0].weight.data[2:6, 1] = 0.5
    net[2].weight.data.view(-1)[::3].mul_(2)
    net[2].weight.data.T[0].copy_(net[2].weight.data.T[1])
    net[2].bias.data = torch.randn(8)
    with torch.no_grad():
        net[5].weight[net[5].weight.abs() < 0.2] = 0
        net[0].bias.normal_()
        net[3].running_var.fill_(2)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()) * 0.9, net.parameters())
    train(model, sgd(net))
    return net[0].weight.tolist(), torch.tensor(net[2].bias.detach().numpy())


def swapped_data(model, net):
    kept = [each.data for each in net.parameters()]
    for each in net.parameters():
        each.data = each.data * 2
    doubled = loss_of(model).detach()
    for each, data in zip(net.parameters(), kept, strict=True):
        each.data = data
    train(model, sgd(net))
    return doubled


def hooks(model, net):
    norms = []
    net[0].weight.register_hook(lambda grad: grad / grad.norm())
    net[5].bias.register_post_accumulate_grad_hook(lambda weight: norms.append(weight.grad.norm()))
    train(model, sgd(net))
    assert len(norms) == 3
    return norms


def freezing(model, net):
    optimizer = sgd(net)
    for frozen in (net[0], net[5]):
        frozen.requires_grad_(False)
        train(model, optimizer)
        assert frozen.weight.grad is None
        frozen.requires_grad_(True)
    train(model, optimizer)


def replacing(model, net):
    train(model, sgd(net))
    net[0].weight = nn.Parameter(torch.randn(7, 5))
    train(model, sgd(net))


def parametrizing(model, net):
    train(model, sgd(net))
    nn.utils.parametrizations.weight_norm(net[0])
    prune.l1_unstructured(net[2], "weight", 0.3)
    train(model, sgd(model))


def scaling(model, net):
    """Only one corner of the first layer overflows."""
    net.float()
    optimizer, scaler, scales = sgd(net), torch.amp.GradScaler("cpu", 4.0), []
    for overflow in (False, True, False):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(9, 5).float()).square().mean()).backward()
        if overflow:
            net[0].weight.grad[0, 0] = torch.inf
        scaler.step(optimizer), scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [4, 2, 2]


def averaging(model, net):
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    by_hand, start = copy.deepcopy(model.state_dict()), copy.deepcopy(net)

    def update():
        averaged.update_parameters(model)
        for key, value in model.state_dict().items():
            by_hand[key] = (by_hand[key] + value) / 2 if value.is_floating_point() else value

    train(model, sgd(net), update)
    model.load_state_dict(by_hand)
    return [loss_of(each).detach() for each in (averaged, model, start)], start.state_dict()


def gradients_by_hand(model, net):
    return torch.autograd.grad(loss_of(model), [net[5].weight, net[0].bias])


def gradient_penalty(model, net):
    def penalized():
        x = torch.randn(9, 5, requires_grad=True)
        (slope,) = torch.autograd.grad((output := model(x)).tanh().sum(), x, create_graph=True)
        (output.mean() + (slope.norm(dim=1) - 1).square().mean() + loss_of(model)).backward()
        return x.grad

    return train(model, sgd(net), penalized)


def hessian_products(model, net):
    weights = list(net.parameters())
    grads = torch.autograd.grad(loss_of(model), weights, create_graph=True)
    along = sum((each * torch.randn(each.shape)).sum() + each.square().sum() for each in grads)
    return [torch.autograd.grad(along, weights, retain_graph=True) for _ in range(2)]


def weight_as_input(model, net):
    model(net[0].weight.tanh()).square().sum().backward()


def inference(model, net):
    with torch.inference_mode():
        return [each.reshape(-1).to(torch.float64).abs().max().item() for each in net.parameters()], loss_of(model)


HABITS = {
    "AdamW": with_optimizer(torch.optim.AdamW, eps=1e-3),
    "foreach AdamW": with_optimizer(torch.optim.AdamW, eps=1e-3, foreach=True, amsgrad=True),
    "fused AdamW": with_optimizer(torch.optim.AdamW, eps=1e-3, fused=True),
    "fused SGD": with_optimizer(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "Adafactor": with_optimizer(torch.optim.Adafactor, eps=(1e-3, 1e-3)),
} | {
    each.__name__: each
    for each in (
        *(groups_by_name, muon, trust_ratios, lbfgs, clipping, penalties, edits, swapped_data, hooks, freezing),
        *(replacing, parametrizing, scaling, averaging, gradients_by_hand, weight_as_input, inference),
        *(gradient_penalty, hessian_products),
    )
}


@pytest.mark.parametrize(("name", "plan"), pairs(HABITS, ["slices", "stages"]))
def test_a_habit_gives_one_devices_result(name, plan):
    def check():
        model, twin = place("auto", net := declare(), PLANS[plan])
        assert sum(piece_of(each).numel() for each in net.parameters()) < sum(map(torch.numel, twin.parameters()))
        assert [*map(id, model.parameters())] == [*map(id, net.parameters())]
        results = []
        for pair in ((model, net), (twin, twin)):
            torch.manual_seed(1)
            results.append(whole_of(HABITS[name](*pair)))
        tolerance = 1e-5 if name == "scaling" else 1e-9
        assert_close(*results, tolerance)
        assert_same_share(model, twin, tolerance)

    on_ranks(3, check)


def negate(weight):
    weight.grad.neg_()


def test_an_optimizer_and_hooks_from_before_parallelize_go_on_working():
    def check():
        net = declare()
        twin, earlier = copy.deepcopy(net), net.eval()(torch.ones(2, 5))
        optimizers = [sgd(net.train()), sgd(twin)]
        for each in (net, twin):
            each[0].weight.register_hook(lambda grad: 2 * grad)
            each[5].weight.register_post_accumulate_grad_hook(negate)
        model = gm.parallelize(net, (torch.ones(9, 5),), strategy="model", costs="estimate")
        assert isinstance(net[0].weight, ShardedTensor) and isinstance(net[0].weight, nn.Parameter) and earlier.grad_fn
        for each, optimizer in zip((model, twin), optimizers, strict=True):
            torch.manual_seed(1)
            train(each, optimizer)
        assert_same_share(model, twin)

    on_ranks(3, check)


def test_a_sparse_gradient_of_a_stage_reaches_every_ranks_optimizer():
    def check():
        net = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2))
        model, twin = place("auto", net, [(1,), (2,)])
        for module, table in ((model, net[0]), (twin, twin[0])):
            optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)
            for start in range(3):
                optimizer.zero_grad()
                module(torch.arange(start, start + 4)).square().sum().backward()
                optimizer.step()
        assert_close(gm.gather_state_dict(net), twin.state_dict())

    on_ranks(3, check)


def test_a_state_dict_is_whole_and_is_never_saved_in_part():
    def check():
        for meshes in PLANS.values():
            model, twin = place("auto", net := declare(), meshes)
            assert_close(whole_of(model.state_dict()), twin.state_dict(), 0)
            for state in (model.state_dict(), net, {key: each.cpu() for key, each in net.state_dict().items()}):
                with pytest.raises(gm.GraphError, match=r"gm\.gather_state_dict\(model\)"):
                    torch.save(state, io.BytesIO())
            assert "ShardedTensor(float64[7, 5]" in repr(net[0].weight)
            with pytest.raises(gm.GraphError, match="already stands for the whole tensor"):
                dist.all_reduce(net[0].weight.detach())

    on_ranks(3, check)


def test_a_norm_on_one_rank_alone_is_an_error_on_all():
    def check():
        model, _ = place("auto", net := declare(), PLANS["slices"])
        with pytest.raises(gm.PlanError, match=r"rank 0 is computing .*norm.* of shape \[7, 5\], and rank 1 is start"):
            model(torch.ones(9, 5)) if dist.get_rank() else net[0].weight.norm()
        return loss_of(model).isfinite()

    assert all(on_ranks(3, check))


def test_nor_does_it_hang_while_the_others_wait_elsewhere():
    def job():
        sharded_tensor.PATIENCE = datetime.timedelta(seconds=1)
        place("auto", net := declare(), [(0,), (1,)] * 3)
        if dist.get_rank() == 0:
            net[0].weight.norm()
        dist.barrier()

    with pytest.raises(gm.PlanError, match="Compute it on every rank"):
        gm.launch(job, devices=["cpu", "cpu"])


class Tally(nn.Module):
    """Its buffer grows, and its extra state is a tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(0))
        self.rows = torch.tensor(0)

    def forward(self, x):
        self.means, self.rows = torch.cat([self.means, x.detach().mean()[None]]), self.rows + len(x)
        return x

    def get_extra_state(self):
        return self.rows

    def set_extra_state(self, rows):
        self.rows = rows


def test_extra_state_and_buffers_that_grow_come_from_the_rank_that_made_them(tmp_path):
    def check():
        model, twin = place("auto", nn.Sequential(nn.Linear(5, 2), Tally()), [(0,), (2,)])
        for x in torch.randn(2, 4, 5):
            model(x), twin(x)
        assert model.state_dict()["1.means"].shape == (2,)
        assert_close(gm.gather_state_dict(model), twin.state_dict())
        gm.save_checkpoint(tmp_path / "run", model, best=copy.deepcopy(model.module[0].state_dict()))
        return twin.state_dict()

    expected, plain = on_ranks(3, check)[0], nn.Sequential(nn.Linear(5, 2), Tally())
    plain[1].means = torch.zeros(2)
    assert_close(gm.load_checkpoint(tmp_path / "run", plain)["best"]["weight"], expected["0.weight"])
    assert_close(plain.state_dict(), expected)


def edit_rows(x, shift):
    for row in x:
        row[:2] = 0


def edit_in_place(x, shift):
    x[:, 1] = 3
    x.mul_(2).data[0].neg_()
    alias = x
    alias -= 1


BATCH_EDITS = [
    lambda x, shift: setattr(x, "requires_grad", True),
    lambda x, shift: setattr(x, "data", x.data * 2),
    edit_rows,
    edit_in_place,
    lambda x, shift: x.add_(shift),
    lambda x, shift: x.unsqueeze_(1),
]


@pytest.mark.parametrize("width", [4, 1000])
def test_edits_of_a_loaders_batch_reach_the_model(width):
    def check():
        model, twin = place("auto", nn.Sequential(nn.Linear(width, 2)), [ALL])
        for edit in BATCH_EDITS:
            rows, results = torch.randn(7, width), []
            ((batch,),) = model.loader(torch.utils.data.TensorDataset(rows), 7)
            for module, x in ((model, batch), (twin, rows.clone())):
                edit(x, shift := torch.ones(width, requires_grad=True))
                (output := module(x)).square().sum().backward()
                results.append((output, shift.grad))
            assert_close(*results)
            assert_same_share(model, twin)

    on_ranks(3, check)
