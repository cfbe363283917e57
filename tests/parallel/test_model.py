"""`plan`, `parallelize` and `step`."""

import copy
import dataclasses
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from tests.support import (
    Function,
    assert_close,
    assert_same_call,
    assert_same_state,
    assert_wholly_split,
    gradients,
    parallel_pair,
    three_inputs,
)

pytestmark = pytest.mark.usefixtures("float64")


def mlp():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def data(rows=9):
    return torch.randn(rows, 3), torch.randint(2, (rows,))


@pytest.mark.parametrize("strategy", ["single", "data"])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3, foreach=True),
        lambda weights: torch.optim.RMSprop(weights, eps=1e-3),
    ],
    ids=["SGD", "AdamW", "RMSprop"],
)
def test_training_follows_one_device(optimizer, strategy, devices):
    reference = mlp()
    model = gm.parallelize(copy.deepcopy(reference), devices=devices, strategy=strategy, loss=nn.CrossEntropyLoss())
    optimizers = [optimizer(each.parameters()) for each in (model, reference)]
    for rows in (9, 9, 5):
        x, target = data(rows)
        loss = model.step(x, target=target, weight=0.5)
        ((expected := F.cross_entropy(reference(x), target)) * 0.5).backward()
        assert_close(loss, expected.detach())
        assert_close(model.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        assert_same_state(model, reference)
        for each in optimizers:
            each.step()
            each.zero_grad()
    owners = {str(weight.device) for weight in model.parameters()}
    assert not loss.requires_grad and (
        owners == {devices[0]} if strategy == "single" else len(owners) >= len(set(devices)) - 1
    )


def test_a_graphs_scalar_output_is_the_loss_and_inputs_may_be_keywords(devices):
    x, labels = gm.Input(3, name="x"), gm.Input((), dtype=torch.int64, name="labels")
    model, reference = parallel_pair(gm.Graph([x, labels], F.cross_entropy(x >> mlp(), labels) * 2), devices)
    batch, target = data()
    loss = model.step(labels=target, x=batch)
    (expected := F.cross_entropy(reference.sequential(batch), target) * 2).backward()
    assert_close(loss, expected.detach())
    assert_same_state(model, reference)
    assert_wholly_split(model, len(devices))


def test_step_under_no_grad_only_evaluates(devices):
    model, reference = parallel_pair(mlp().eval(), devices, loss=nn.CrossEntropyLoss())
    x, target = data()
    with torch.no_grad():
        assert_close(model.step(x, target=target), F.cross_entropy(reference(x), target))
    assert set(gradients(model).values()) == {None}


def test_a_step_that_cannot_give_a_loss_says_why(devices):
    model = gm.parallelize(mlp(), devices=devices)
    with pytest.raises(gm.GraphError, match="no loss"):
        model.step(*data()[:1], target=data()[1])
    with pytest.raises(gm.GraphError, match=r"one number .* float64\[9, 2\]"):
        model.step(data()[0])
    model = gm.parallelize(mlp(), devices=devices, loss=nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match="batch_size") as caught:
        model.step(data()[0], target=data(8)[1])
    assert "node 'loss'" in caught.value.__notes__[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_the_grad_scaler_work_as_on_one_device(dtype, devices):
    kind = torch.device(devices[0]).type
    if any(torch.device(device).type != kind for device in devices):
        devices = [devices[0]] * 2  # Autocast is for one kind of device.
    model, reference = parallel_pair(mlp().float(), devices, loss=nn.CrossEntropyLoss())
    reference.to(devices[0])
    scalers = [torch.amp.GradScaler(kind, init_scale=256) for _ in range(2)]
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for overflow in (False, True, False):
        x, target = (each.to(devices[0]) for each in data(16))
        with torch.autocast(kind, dtype):
            weight = float("inf") if overflow else 1.0
            loss, output = model.step(x.float(), target=target, scaler=scalers[0], weight=weight, return_output=True)
            expected = F.cross_entropy(expected_output := reference(x.float()), target)
        scalers[1].scale(expected * weight).backward()
        for scaler, optimizer in zip(scalers, optimizers, strict=True):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert_close((loss, output), (expected, expected_output), 8 * torch.finfo(dtype).eps)
        assert_same_state(model, reference, torch.finfo(dtype).eps)
        assert_wholly_split(model, len(devices))
    assert output.dtype == dtype and scalers[0].get_scale() == scalers[1].get_scale() == 128


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_clipping_uses_the_one_device_norm(norm_type, devices):
    model, reference = parallel_pair(mlp(), devices)
    assert model.clip_grad_norm_(1.0) == 0
    assert_same_call(model, reference, data()[0])
    assert_close(
        model.clip_grad_norm_(0.5, norm_type), nn.utils.clip_grad_norm_(reference.parameters(), 0.5, norm_type)
    )
    assert_same_state(model, reference)


def test_a_model_has_its_graphs_parameters_and_keys(devices):
    graph, _ = three_inputs(None)
    weights, keys = list(graph.parameters()), list(graph.state_dict())
    model = gm.parallelize(graph, devices=devices)
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert list(model.state_dict()) == keys
    fresh, _ = three_inputs(None)
    fresh.load_state_dict(model.state_dict(), strict=True)
    nn.Sequential(model).load_state_dict(nn.Sequential(fresh).state_dict(), strict=True)
    inputs = [torch.randn(5, width) for width in (20, 10, 10)]
    assert_close(model(*inputs), fresh(*inputs))
    assert_close(graph(*inputs), fresh(*inputs))


def test_the_generated_code_shows_scatter_gather_and_reduce(devices):
    model = gm.parallelize(mlp(), data()[:1], devices=devices, strategy="data", loss=nn.CrossEntropyLoss())
    assert "scatter(input" in model.code and "broadcast_and_reduce(" in model.code
    x = gm.Input(3)
    model = gm.parallelize(gm.Graph(x, (x >> mlp()).flip(0)), devices=devices)
    model(data(len(devices))[0])
    assert (
        "gather(" in model.code
        and "with_reduce(" in model.code
        and f"{devices[-1]} (worker {len(devices) - 1}, 1 row)" in model.code
    )
    compile(model.code, "code", "exec")


def mixed_graph():
    x = gm.Input(3)
    hidden = ((x >> mlp()).annotate("trunk") >> Function(lambda x: x / len(x))).annotate("scale")
    return gm.Graph(x, (hidden >> nn.Dropout() >> nn.Linear(2, 2)).annotate("head"))


def test_planning_changes_nothing_and_says_what_runs_whole_and_why(devices):
    graph, x = mixed_graph(), data()[0]
    before, state = copy.deepcopy(graph.state_dict()), torch.get_rng_state()
    options = {"devices": devices, "strategy": "data", "loss": nn.CrossEntropyLoss()}
    plan = gm.plan(graph, (x,), **options, example_target=data()[1][:9])
    torch.set_rng_state(state)
    assert plan == gm.plan(graph, (x,), **options, example_target=torch.zeros(9, dtype=torch.long))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(graph.state_dict(), before)
    assert {node.name: node.reason for node in plan.nodes if node.placement != "split"} == {
        "scale": "computes with the batch size"
    }
    assert plan.nodes[-1].name == "loss" and sum(plan.nodes[0].rows) == 9
    assert "computes with the batch size" in str(plan) and plan.strategy == "data"
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.strategy = "single"


def test_auto_keeps_one_device_when_nothing_can_be_split(devices):
    plan = gm.plan(Function(lambda x: x.flip(0)), data()[:1], devices=devices)
    assert plan.strategy == "single" and "no node can be split" in str(plan)


def test_a_plan_survives_json_and_fits_only_its_graph(devices):
    plan = gm.plan(graph := mixed_graph().eval(), devices=devices)
    reference = copy.deepcopy(graph)
    loaded = gm.Plan.from_json(plan.to_json())
    assert loaded == plan
    model = gm.parallelize(graph, plan=loaded, loss=nn.MSELoss())
    assert_close(model.step(x := data()[0], target=torch.zeros(9, 2)), reference(x).square().mean().detach())
    assert {path: str(graph.get_submodule(path).weight.device) for path, _ in plan.owners} == dict(plan.owners)
    with pytest.raises(gm.PlanError, match="made for another graph"):
        gm.parallelize(mlp(), plan=plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "not valid JSON"),
        (lambda text: "[]", "not a graphmod plan"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3"),
        (lambda text: json.dumps(json.loads(text) | {"devices": ["cuda:7"]}), "damaged"),
        (lambda text: text.replace('"owners"', '"other"'), "lacks 'owners'"),
    ],
)
def test_a_damaged_plan_is_refused(change, message):
    with pytest.raises(gm.PlanError, match=message):
        gm.Plan.from_json(change(gm.plan(mixed_graph(), devices=["cpu", "cpu"]).to_json()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ["cuda:99"]}, "'cuda:99', which does not exist"),
        ({"devices": []}, "empty list"),
        ({"strategy": "fastest"}, "unknown"),
        ({"microbatches": 0}, "whole number"),
        ({"loss": nn.MSELoss}, "loss\\(output, target\\)"),
        ({"memory": 100}, r"would own .* and has 100 B"),
    ],
)
def test_bad_options_are_refused_before_anything_moves(options, message, devices):
    module = mlp()
    with pytest.raises(gm.PlanError, match=message):
        gm.parallelize(module, **{"devices": devices} | options)
    assert {weight.device.type for weight in module.parameters()} == {"cpu"}


def test_a_plan_honours_pins_and_tables_and_refuses_those_outside_it(sim):
    x = gm.Input(3)
    table = (x >> gm.DataParallelTable(nn.Linear(3, 3), sim.DEVICES[1:3])).annotate("table")
    graph = gm.Graph(x, ((table >> nn.Linear(3, 3)).annotate("pinned").on("sim:3") >> nn.Linear(3, 2)).annotate("head"))
    for devices, node in ((sim.DEVICES[:3], "pinned"), (sim.DEVICES[2:], "table")):
        with pytest.raises(gm.PlanError, match=f"node '{node}' .* not among the plan's devices"):
            gm.plan(graph, devices=devices)
    reference = copy.deepcopy(nn.Sequential(graph.table.module, graph.pinned, graph.head))
    for strategy, head in (("single", sim.DEVICES[:1]), ("data", sim.DEVICES)):
        run = gm.parallelize(graph, devices=sim.DEVICES, strategy=strategy).run(batch := data()[0])
        run.backward(torch.ones(9, 2))
        assert_close(run.output, reference(batch))
        where = [[str(piece.device) for piece in run.grad_shards(name)] for name in ("table", "pinned", "head")]
        assert where == [sim.DEVICES[1:3], ["sim:3"], head]


def test_a_compiled_caller_still_spreads_the_model(devices):
    model, reference = parallel_pair(mlp(), devices)
    x = data()[0]
    assert_close(torch.compile(lambda x: model(x * 2).sin(), backend="eager")(x), reference(x * 2).sin())
    assert_wholly_split(model, len(devices))
