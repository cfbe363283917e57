"""Where bytes go: spread owners, the loss on the shards, recomputation, leaks and running out."""

import copy
import gc
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from tests.support import Function, assert_close, assert_same_call, assert_wholly_split, forward_backward, gradients
from tests.sweeps import LONG


def peaks_of(sim, action):
    gc.collect()
    sim.reset()
    before = sim.live()
    action()
    return [peak - held for peak, held in zip(sim.peaks(), before, strict=True)]


def assert_comes_to_hold(sim, expected):
    """Backward returns a moment before the devices' threads let go of their last tensors."""
    for _ in range(1000):
        if sim.live() == expected:
            break
        time.sleep(0.01)
    assert sim.live() == expected


def test_logits_never_meet_on_one_device(sim):
    model = gm.parallelize(nn.Linear(4, 1000), devices=sim.DEVICES, loss=nn.CrossEntropyLoss())
    x, target = torch.randn(256, 4), torch.randint(1000, (256,))
    peaks = peaks_of(sim, lambda: model.step(x, target=target))
    logits = 256 * 1000 * 4
    assert logits // 4 < min(peaks) and max(peaks) < logits and max(sim.moved().values()) < logits // 16


def test_weights_and_optimizer_state_are_spread_and_copies_are_freed(sim):
    model = gm.parallelize(
        nn.Sequential(*[nn.Linear(64, 64) for _ in range(8)]), devices=sim.DEVICES, loss=nn.MSELoss()
    )
    optimizer, before = torch.optim.Adam(model.parameters()), sim.live()
    model.step(torch.randn(8, 64), target=torch.randn(8, 64))
    optimizer.step()
    two_layers = 2 * 65 * 64 * 4
    assert_comes_to_hold(sim, [held + 3 * two_layers for held in before])


def test_gradients_that_nobody_asks_for_are_not_sent(sim):
    model = gm.parallelize(nn.Linear(512, 1), devices=sim.DEVICES, loss=nn.MSELoss())
    sim.reset()
    model.step(torch.randn(64, 512), target=torch.randn(64, 1))
    assert not any(route.endswith("->cpu") for route in sim.moved())


def block():
    layers = [nn.Linear(4, 256), nn.BatchNorm1d(256), nn.Tanh(), nn.Dropout(0.0), nn.Linear(256, 256), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(256, 4))


def called_twice(module, recompute):
    x = gm.Input(4)
    return gm.Graph(x, ((x >> module).recompute(recompute) >> module).recompute(recompute))


def tally(self, x):
    self.calls += 1
    return self.inner(x) * self.calls


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("strategy", [None, "single", "data"])
@pytest.mark.parametrize("kind", ["sequential", "nested graph", "stateful"])
def test_a_block_called_twice_is_recomputed_exactly_and_counts_each_batch_once(kind, strategy, devices):
    module = Function(tally, inner=block(), calls=0) if kind == "stateful" else block()
    reference = Function(lambda self, x: self.block(self.block(x)), block=copy.deepcopy(module))
    graph = called_twice(gm.Graph(x := gm.Input(4), x >> module) if kind == "nested graph" else module, True)
    model = gm.parallelize(graph, devices=devices, strategy=strategy) if strategy else graph
    for rows in (9, 6):
        x = (torch.randn(rows, 4),)
        assert_close(forward_backward(model, x, {}), forward_backward(reference, x, {}))
        assert_close(list(gradients(model).values()), list(gradients(reference).values()))
        assert_close(list(model.buffers()), list(reference.buffers()))
    if strategy == "data" and kind != "stateful":
        assert_wholly_split(model, len(devices))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("strategy", ["single", "data"])
def test_recomputation_draws_the_same_masks(strategy, devices):
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 4))
    x = gm.Input(4)
    model = gm.parallelize(gm.Graph(x, (x >> module).recompute()), devices=devices, strategy=strategy)

    def seeded(x):
        torch.manual_seed(0)
        return model(x)

    assert torch.autograd.gradcheck(seeded, torch.randn(4, 4, requires_grad=True))


@pytest.mark.parametrize("strategy", ["single", "data"])
def test_recomputation_keeps_no_activations(strategy, sim):
    def held_after_forward(recompute):
        model = gm.parallelize(called_twice(block(), recompute), devices=sim.DEVICES, strategy=strategy)
        before = sum(sim.live())
        output = model(torch.randn(4096, 4))
        held = sum(sim.live()) - before
        output.sum().backward()
        return held

    assert held_after_forward(True) < held_after_forward(False) / 10


def test_nothing_grows_over_many_steps(sim):
    x = gm.Input(4)
    hidden = (x >> nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).recompute() >> Function(lambda x: x.flip(0))
    model = gm.parallelize(gm.Graph(x, hidden >> nn.Dropout()), devices=sim.DEVICES[:2], loss=nn.MSELoss())
    optimizer = torch.optim.Adam(model.parameters())

    def train(steps):
        for step in range(steps):
            model.step(torch.randn(4 + step % 2, 4), target=torch.zeros(4 + step % 2, 4))
            optimizer.step()
            optimizer.zero_grad()

    held = sim.live()
    for weight in model.parameters():
        held[weight.device.index] += 2 * weight.nbytes  # Adam's state.
    train(10)
    gc.collect()
    objects = len(gc.get_objects())
    gc.disable()  # Memory must not wait for the collector.
    try:
        train(steps := 1000 if LONG else 200)
        assert_comes_to_hold(sim, held)
    finally:
        gc.enable()
    gc.collect()
    assert len(gc.get_objects()) < objects + steps // 2


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("rows", "where"), [(2048, "in node 'wide'"), (400, "in the backward pass of node 'loss'")])
def test_after_running_out_of_memory_a_smaller_batch_works(rows, where, sim):
    x = gm.Input(4)
    graph = gm.Graph(x, (x >> nn.Linear(4, 1000)).annotate("wide"))
    reference = copy.deepcopy(graph)
    model = gm.parallelize(graph, devices=sim.DEVICES, loss=nn.CrossEntropyLoss())
    before = sim.live()
    gc.disable()
    try:
        with sim.capacity(2_000_000, ["sim:2"]):
            try:
                model.step(torch.randn(rows, 4), target=torch.zeros(rows, dtype=torch.long))
            except torch.OutOfMemoryError as error:
                notes = "\n".join(error.__notes__)
            model.zero_grad()
            assert where in notes and "sim:2" in notes
            assert_comes_to_hold(sim, before)
            x, target = torch.randn(64, 4), torch.randint(1000, (64,))
            assert_close(model.step(x, target=target), F.cross_entropy(reference(x), target).detach())
    finally:
        gc.enable()
    model.zero_grad()
    assert_same_call(model, reference, x)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("strategy", ["single", "data"])
def test_recomputation_uses_the_settings_of_its_forward_pass(strategy, devices):
    reference = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.5), nn.Linear(4, 4))
    module, x, batch = copy.deepcopy(reference), gm.Input(4), torch.randn(8, 4)
    model = gm.parallelize(gm.Graph(x, (x >> module).recompute()), devices=devices, strategy=strategy)
    for runner, layers in ((model, module), (reference, reference)):
        first = runner(batch)
        layers[2].negative_slope = 0.1
        (first + runner.eval()(batch)).square().sum().backward()
    assert_close(list(gradients(model).values()), list(gradients(reference).values()))


def test_running_out_of_memory_in_a_transfer_names_the_node_too(sim):
    x = gm.Input(100)
    model = gm.parallelize(gm.Graph(x, (x >> nn.Linear(100, 1000)).annotate("wide")), devices=sim.DEVICES)
    for limit, note in ((100_000, "copying the weights of node 'wide'"), (2_000_000, "output of node 'wide' on sim:0")):
        with sim.capacity(limit, ["sim:0"]), pytest.raises(torch.OutOfMemoryError) as caught:
            model(torch.ones(400, 100))
        assert note in caught.value.__notes__[0]
