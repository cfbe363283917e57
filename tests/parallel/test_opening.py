"""`parallelize` opens a plain module by itself, and follows whatever changes afterwards."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import graphmod as gm
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_state
from tests.support import Function, assert_close, assert_ran_whole, assert_wholly_split, latest_regions

pytestmark = pytest.mark.usefixtures("float64")

TWO = {"devices": ["cpu", "cpu"], "costs": "estimate"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        self.scale, self.centred = 2.0, False

    def forward(self, x, labels=None, flip=False):
        hidden = self.norm(self.first(x)) * self.scale
        hidden = hidden - hidden.mean(0) if self.centred else hidden
        logits = self.second(hidden.flip(1) if flip else hidden)
        return {"logits": logits} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}


def follows_changes():
    net, x, labels = Net(), torch.randn(6, 4), torch.randint(4, (6,))
    twin = copy.deepcopy(net)
    model = gm.parallelize(net, {"x": x, "labels": labels}, strategy="pipeline", microbatches=2, **TWO)
    (expected := twin(x, labels)["loss"]).backward()
    assert_close(model.step(x, labels), expected.detach())
    assert_same_state(model, twin)
    assert model._own_executor().latest.streamed
    graphs = []
    for scale, keywords in [(2.0, {}), (2.0, {"flip": True}), (3.0, {}), (2.0, {}), (3.0, {})]:
        model.scale = twin.scale = scale
        assert_same_call(model, twin, x, **keywords)
        assert {stage.outline.mesh.workers for stage in latest_regions(model)[0].body.stages} == {(0,), (1,)}
        graphs.append(model._own_executor().module)
    assert net.scale == 3.0 and graphs[0] is graphs[3] and graphs[2] is graphs[4] and len(set(graphs)) == 3
    for each in (net, twin):
        each.register_forward_hook(lambda module, args, output: output["logits"] * 2)
    assert_same_call(model, twin, x)


def test_other_arguments_and_settings_get_graphs_of_their_own():
    follows_changes()


def test_across_ranks_too():
    on_ranks(2, follows_changes)


def test_a_setting_that_changes_at_every_call_ends_the_opening():
    net, x = Net(), torch.randn(6, 4)
    twin, model = copy.deepcopy(net), gm.parallelize(net, x, strategy="model", **TWO)
    with pytest.warns(UserWarning, match="now runs as one node.*'scale' has changed") as caught:
        for step in range(7):
            net.scale = twin.scale = float(step)
            assert_same_call(model, twin, x)
    assert len(caught) == 1


def test_under_data_it_is_opened_only_if_one_node_cannot_be_split():
    net, x = Net(), torch.randn(6, 4)
    assert [node.name for node in gm.plan(net, x, strategy="data", **TWO).nodes] == ["net"]
    net.centred, twin = True, Net()
    twin.load_state_dict(net.state_dict())
    twin.centred = True
    with warnings.catch_warnings(action="error"):
        model = gm.parallelize(net, x, strategy="data", **TWO)
    assert {node.placement for node in model.plan.nodes if node.name in ("first", "second")} == {"split"}
    assert_same_call(model, twin, x)
    assert gm.verify(model, x).ok and "second" in str(gm.summary(model))


def test_a_stored_plan_and_a_copy_of_the_model_open_it_again():
    net, x = Net(), torch.randn(6, 4)
    plan = gm.Plan.from_json(gm.plan(net, x, strategy="model", **TWO).to_json())
    twin, model = copy.deepcopy(net), gm.parallelize(net, plan=plan)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        twin.zero_grad()
        assert_same_call(each, twin, x)
        assert len(latest_regions(each)[0].body.stages) > 1


def test_heavy_work_that_cannot_be_spread_is_told_once():
    net = Function(lambda self, x: x @ self.weight - x.mean(0), weight=nn.Parameter(torch.eye(4)))
    with pytest.warns(UserWarning, match=r"cannot be split for 100% of the work.*mixes rows.*gm\.rowwise") as caught:
        model = gm.parallelize(net, torch.randn(6, 4), strategy="data", **TWO)
        model(torch.randn(6, 4))
    assert len(caught) == 1


def function_with(backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, result := x.tanh())
            return result

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom


BACKWARDS = {
    "exact": (lambda grad, x, y: grad * (1 - y * y), True),
    "clipped": (lambda grad, x, y: grad.clamp(-0.1, 0.1) * x, True),
    "centred": (lambda grad, x, y: grad - grad.mean(0), False),
    "normalised": (lambda grad, x, y: grad / grad.norm(), False),
    "by the batch size": (lambda grad, x, y: grad / len(grad), False),
    "by a branch": (lambda grad, x, y: grad if grad.sum() > 0 else -grad, False),
    "reversed": (lambda grad, x, y: grad.flip(0), False),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_custom_function_is_split_if_its_backward_keeps_rows_apart(name):
    backward, apart = BACKWARDS[name]
    net = nn.Sequential(nn.Linear(4, 4), Function(function_with(backward).apply))
    twin, model = copy.deepcopy(net), gm.parallelize(net, strategy="data", **TWO)
    for _ in range(2):
        assert_same_call(model, twin, torch.randn(5, 4))
    assert_wholly_split(model, 2) if apart else assert_ran_whole(model, "a backward of its own")
