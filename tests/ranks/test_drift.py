"""Ranks that do different things get an error, and those that only round differently do not."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import graphmod as gm
from graphmod.distributed.sharded_tensor import piece_of
from tests.ranks.support import on_ranks
from tests.support import assert_close, seated
from tests.sweeps import pairs

ALL = (0, 1, 2)
PLANS = {
    "data": [ALL],
    "stages": [(0,), (0,), (1, 2)],
    "slices": [{"workers": ALL, "sharding": "gathered"}, ALL, {"workers": ALL, "sharding": "rows"}],
}


def steady(meshes, width=6, loss=functional.mse_loss):
    net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4))
    model, x = seated(net, "auto", meshes, loss=loss), torch.randn(6, 4)
    for _ in range(3):
        model.step(x, target=x)
    return net, model, x


EDITS = {
    "loading": lambda net: net.load_state_dict({key: torch.ones(each.shape) for key, each in net.state_dict().items()}),
    "through data": lambda net: net[2].weight.data.mul_(2),
    "signs": lambda net: net[2].weight.data.neg_(),
    "new data": lambda net: setattr(net[2].bias, "data", torch.ones(4)),
    "an optimizer's step": lambda net: torch.optim.AdamW(net.parameters(), fused=True).step(),
}


@pytest.mark.parametrize(("edit", "plan"), pairs(EDITS, PLANS))
def test_an_edit_of_weights_on_one_rank_is_an_error_at_the_next_call(edit, plan):
    def check():
        net, model, x = steady(PLANS[plan])
        if dist.get_rank() == 1:
            EDITS[edit](net)
        with pytest.raises(gm.PlanError, match="weights on every rank"):
            model.step(x, target=x)

    on_ranks(3, check)


def test_so_is_one_of_a_single_element_of_a_large_weight():
    def check():
        for counted in (True, False):
            net, model, x = steady(PLANS["data"], 20_000)
            if dist.get_rank() == 2:
                (net[2].weight.detach() if counted else net[2].weight.data)[1, 1] += 1
            with pytest.raises(gm.PlanError, match=r"ranks 0 and 2 have drifted apart.*'2\.weight'"):
                for _ in range(1 if counted else 4):
                    model.step(x, target=x)

    on_ranks(3, check)


def test_rounding_is_put_right_and_an_edit_that_changes_nothing_passes():
    def check():
        net, model, x = steady(PLANS["data"])
        expected = net[0].weight.detach().clone()
        if dist.get_rank() == 1:
            net[0].weight.data.copy_(expected.nextafter(expected + 1))
            net.load_state_dict(net.state_dict())
        model.step(x, target=x)
        assert_close(piece_of(net[0].weight).detach(), expected, 0)

    on_ranks(3, check)


def test_a_loss_that_differs_is_an_error():
    def check():
        rank, settings = dist.get_rank(), {"delta": 1.0, "scale": torch.ones(4)}
        for meshes in PLANS.values():
            _, model, x = steady(meshes)
            for wrong in (lambda y: y.sum() * (1 + rank), lambda y: y[rank].sum()):
                with pytest.raises(gm.PlanError, match="different values for the gradient of an output"):
                    wrong(model(x)).backward()

        def loss(output, target):
            return functional.huber_loss(output * settings["scale"], target, delta=settings["delta"])

        _, model, x = steady(PLANS["data"], loss=loss)
        settings["scale"] += rank
        with pytest.raises(gm.PlanError, match="different values for a tensor that node 'loss'"):
            model.step(x, target=x)
        settings["scale"] -= rank
        settings["delta"] += rank == 2
        with pytest.raises(gm.PlanError, match=r"on rank 0 it gives 1\.0 to huber_loss, and on rank 2 it gives 2\.0"):
            model.step(x, target=x)

    on_ranks(3, check)


def test_a_learning_rate_or_a_hook_that_one_rank_alone_has_is_an_error():
    def check():
        net, model, x = steady([(0,), (0,), (1,)])
        for options in ({}, {"foreach": True}, {"fused": True}):
            torch.optim.AdamW(net.parameters(), 1e-4 if dist.get_rank() else 9e-5, **options).step()
            with pytest.raises(gm.PlanError, match="Step schedulers"):
                model.step(x, target=x)
        for meshes in PLANS.values():
            net, model, x = steady(meshes)
            if dist.get_rank() == 0:
                net[2].register_forward_hook(lambda layer, _, output: print(output.std().item()))
            with pytest.raises(gm.PlanError, match="Register hooks"):
                model.step(x, target=x)

    on_ranks(3, check)
