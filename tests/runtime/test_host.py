"""What a steady step asks of the host, counted on the simulated devices."""

import pytest
import torch
from torch import nn

import graphmod as gm
from benchmarks import workloads
from tests.ranks.support import fake_ranks
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, mlp, place
from tests.support import seated

PLANS = {
    "data": ([(0, 1)], 1),
    "model": ([(0,), (0,), (0,), (1,), (1,), (1,)], 1),
    "pipeline": ([(0,), (0,), (0,), (1,), (1,), (1,)], 2),
    "recomputed": ([{"workers": (0, 1), "span": 0}], 1),
    "sharded": ([{"workers": (0, 1), "sharding": "rows"}], 1),
    "gathered": ([{"workers": (0, 1), "sharding": "gathered"}], 1),
}


def network():
    block = workloads.DecoderBlock(8, 2, 0.1)
    return nn.Sequential(nn.Embedding(9, 8), block, nn.Flatten(), nn.BatchNorm1d(32), nn.Linear(32, 9))


def waits_of_a_steady_step(sim, model, inputs, scaled):
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("sim", enabled=scaled)
    x, target = inputs(torch.randint(9, (8, 4))), inputs(torch.randint(9, (8,)))
    for _ in range(4):
        sim.reset()
        optimizer.zero_grad()
        model.step(x, target=target, scaler=scaler)
        scaler.unscale_(optimizer)
        model.clip_grad_norm_(1.0)
        waits = sim.host_wait_causes()
        scaler.step(optimizer), scaler.update()  # The scaler reads whether to skip the step.
    assert scaled or sim.host_waits() == 0, sim.host_wait_causes()
    return waits


INPUTS = {"pinned": torch.Tensor.pin_memory, "on a device": lambda tensor: tensor.to("sim:0")}


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("plan", ["single", "unscheduled", "data", "model", "pipeline", "recomputed"])
def test_a_steady_step_in_one_process_never_waits_for_a_device(sim, plan, scaled, inputs):
    if plan in PLANS:
        model = seated(network(), sim.DEVICES[:2], *PLANS[plan], loss=nn.CrossEntropyLoss())
    else:
        strategy = "single" if plan == "single" else "data"
        model = gm.parallelize(network(), devices=sim.DEVICES[:2], strategy=strategy, loss=nn.CrossEntropyLoss())
    assert not waits_of_a_steady_step(sim, model, INPUTS[inputs], scaled)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("plan", ["data", "model", "pipeline", "recomputed", "sharded", "gathered"])
def test_a_steady_step_of_a_rank_never_waits_for_its_device(sim, plan, scaled, inputs):
    """The fake process group sends nothing, and gloo does not take these devices."""
    with fake_ranks(2, device="sim"):
        net = nn.Sequential(*[layer for layer in network() if plan != "pipeline" or type(layer) is not nn.BatchNorm1d])
        model = seated(net, "auto", *PLANS[plan], loss=nn.CrossEntropyLoss())
        assert {weight.device.type for weight in model.parameters()} == {"sim"}
        assert not waits_of_a_steady_step(sim, model, INPUTS[inputs], scaled)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("microbatches", [1, 2])
def test_weights_and_their_gradients_travel_in_a_few_copies_on_copy_streams(sim, microbatches):
    model, twin = place(sim.DEVICES[:2], mlp(8, 40), [(0, 1)], microbatches, loss=nn.MSELoss())
    x, target = torch.randn(8, 8), torch.randn(8, 8)
    assert_same_step(model, twin, x, target=target)
    sim.reset()
    model.step(x, target=target)
    between = {way: number for way, number in sim.copies().items() if "cpu" not in way}
    assert sim.copies(side_streams=True) == {"sim:0->sim:1": 1, "sim:1->sim:0": 1}  # For 80 tensors.
    assert sum(between.values()) <= 2 + 2 * microbatches  # The rest is the loss.


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("step", [False, True])
def test_small_values_for_one_stage_travel_as_one_copy(sim, step):
    x = gm.Input(4)
    parts = [(x >> nn.Linear(4, 4)).annotate(name=f"part_{number}") for number in range(5)]
    graph = gm.Graph(x, parts[0] + parts[1] * parts[2] + parts[3] + parts[4].detach())
    meshes = {f"part_{number}": (0,) for number in range(5)} | {...: (1,)}
    model, twin = place(sim.DEVICES[:2], graph, meshes, 2, loss=nn.MSELoss())
    batch = torch.randn(8, 4)
    sim.reset()
    if step:
        assert_same_step(model, twin, batch, target=batch)
    else:
        assert_same_call(model, twin, batch)
    assert sim.copies(side_streams=True) == {"sim:0->sim:1": 2, "sim:1->sim:0": 2}
    assert graph.part_4.weight.grad is None
    assert_same_state(model, twin)
