"""`replay=True` changes nothing that a training loop can see, and leaves the host next to nothing to launch."""

import copy
import gc
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from benchmarks import workloads
from graphmod.replay import state, streams, survey
from tests.replay.support import counting_replays
from tests.support import Function, assert_close, assert_same_call, assert_same_state, seated

pytestmark = pytest.mark.usefixtures("float64")
STEPS = 5  # The third is the first to be replayed.


@pytest.fixture
def devices(devices):
    """The CPU has no graphs."""
    return [devices[0] if each == "cpu" else each for each in devices]


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))


def replaying(net, devices, x, strategy="single", **options):
    """The model, and a copy that stays on the CPU."""
    twin = copy.deepcopy(net)
    return gm.parallelize(net, (x,), devices=devices, strategy=strategy, replay=True, costs="estimate", **options), twin


def train(model, twin, batch, steps=STEPS, loss=F.mse_loss, tolerance=1e-9):
    """With a new batch and a step of the optimizer each time. Returns the captures that the last step has replayed."""
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, 0.5) for each in (model, twin)]
    for number in range(steps):
        x, y = batch()
        for optimizer in optimizers if number % 3 else ():  # Every third step adds to the gradients that are there.
            optimizer.zero_grad(set_to_none=number % 3 == 1)
        (expected := loss(twin(x), y)).backward()
        with counting_replays() as seen:
            assert_close(model.step(x, target=y), expected.detach(), tolerance)
        assert_same_state(model, twin, tolerance)
        for optimizer in optimizers:
            optimizer.step()
    return seen


def rows(count=4):
    return lambda: (torch.randn(count, 6), torch.randn(count, 3))


def assert_all_replayed(model, seen, parts=1):
    assert len(seen) == parts and all(all(each.backwards.values()) and each.backwards for each in seen)
    assert not [note for note in model.plan.notes if "eplay" in note]


def rnn_head(self, x):
    return self.head(self.rnn(x)[0][:, -1])


def with_head(net, features):
    return nn.Sequential(net, nn.Flatten(), nn.Linear(features, 3))


MODELS = {
    "mlp": (mlp, lambda: torch.randn(4, 6)),
    "inception": (lambda: with_head(workloads.InceptionBlock(1), 16), lambda: torch.randn(4, 4, 2, 2)),
    "char_rnn": (lambda: with_head(workloads.CharRNN(2, 3), 192), lambda: torch.randint(64, (4, 3))),
    "lstm": (
        lambda: Function(rnn_head, rnn=nn.LSTM(2, 2, batch_first=True), head=nn.Linear(2, 3)),
        lambda: torch.randn(4, 3, 2),
    ),
    "gpt": (lambda: with_head(workloads.GPT(4, 1, 2, 3, 0.0), 6), lambda: torch.randint(3, (4, 2))),
    "fused": (
        lambda: nn.Sequential(gm.ConcatTable(*[mlp() for _ in range(8)]), gm.CAddTable()),
        lambda: torch.randn(4, 6),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_gives_what_plain_pytorch_gives(name, devices):
    make, batch = MODELS[name]
    model, twin = replaying(make(), devices[:1], batch(), loss=nn.MSELoss())
    assert_all_replayed(model, train(model, twin, lambda: (batch(), torch.randn(4, 3))))


def test_the_host_launches_two_graphs_and_never_waits(sim):
    net = nn.Sequential(*[workloads.InceptionBlock(1) for _ in range(2)], nn.Flatten())
    x, y = torch.randn(2, 4, 2, 2, device="sim:0"), torch.randn(2, 16, device="sim:0")
    model, _ = replaying(net, ["sim:0"], x, loss=nn.MSELoss())
    counts = []
    for _ in range(4):
        model.zero_grad()
        sim.reset()
        model.step(x, target=y)
        counts.append(sim.launches())
    assert (sim.replays(), sim.host_waits()) == (2, 0) and counts[-1] < 10 < counts[0] / 10
    assert all(graph.depth < 0.6 * graph.kernels for graph in sim.graphs()[-2:])  # Branches have streams of their own.


def test_streams_are_joined_before_they_hold_too_much(devices, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_HELD", 500)
    make, batch = MODELS["inception"]
    model, twin = replaying(make(), devices[:1], batch(), loss=nn.MSELoss())
    assert_all_replayed(model, train(model, twin, lambda: (batch(), torch.randn(4, 3))))


@pytest.mark.parametrize(("strategy", "parts"), [("data", 2), ("model", 2), ("pipeline", 6)])
def test_each_workers_passes_are_replayed(strategy, parts, workers):
    net, x = mlp(), torch.randn(6, 6)
    if strategy == "data":
        model, twin = replaying(net, workers(2), x, "data", loss=nn.MSELoss())
    else:
        twin, seats = copy.deepcopy(net), [(0,), (0,), (1,), (1,), (1,), (1,)]
        model = seated(net, workers(2), seats, parts // 2, (x,), loss=nn.MSELoss(), replay=True)
    assert_all_replayed(model, train(model, twin, rows(6)), parts)
    for _ in range(STEPS):
        with counting_replays() as seen:
            assert_same_call(model, twin, torch.randn(6, 6))
    assert len(seen) == parts


def test_buffers_on_replicas(workers):
    net = mlp(gm.per_shard_statistics(nn.BatchNorm1d(8)))
    options = {"devices": workers(2), "strategy": "data", "costs": "estimate"}
    models = [
        gm.parallelize(copy.deepcopy(net), (torch.randn(6, 6),), replay=flag, **options) for flag in (True, False)
    ]
    for _ in range(STEPS):
        with counting_replays() as seen:
            assert_same_call(*models, torch.randn(6, 6))
    assert len(seen) == 2


@pytest.mark.parametrize("strategy", ["single", "data"])
@pytest.mark.parametrize("compile", [False, {"backend": "aot_eager"}])
def test_dropout_draws_what_it_would_have(strategy, compile, workers):
    net, x = mlp(nn.Dropout(0.5)), torch.ones(6, 6)
    options = {"devices": workers(2), "strategy": strategy, "costs": "estimate"}
    models = [
        gm.parallelize(copy.deepcopy(net), (x,), replay=flag, compile=flag and compile, **options)
        for flag in (True, False)
    ]
    outputs = []
    for model in models:
        torch.manual_seed(1)
        with counting_replays() as seen:
            for _ in range(STEPS):
                outputs.append(model(x))
                outputs[-1].sum().backward()
        assert bool(seen) == (model is models[0])
    assert_close(outputs[:STEPS], outputs[STEPS:])
    assert_same_state(*models)
    assert not torch.equal(outputs[STEPS - 1], outputs[STEPS - 2])


def test_autocast_sees_each_steps_weights(devices):
    net, x = mlp().float(), torch.randn(4, 6).float().to(devices[0])
    model, twin = replaying(net, devices[:1], x)
    twin.to(devices[0])
    for _ in range(STEPS):
        with torch.autocast(x.device.type, torch.bfloat16), counting_replays() as seen:
            assert_same_call(model, twin, x, tolerance=1e-6)
        for weight in (*model.parameters(), *twin.parameters()):
            weight.data.mul_(0.5)
    assert seen
    assert_same_call(model, twin, x, tolerance=1e-6)


def test_what_a_call_returned_is_never_overwritten(devices):
    model, twin = replaying(mlp(), devices[:1], torch.randn(4, 6))
    kept = [[], []]
    for _ in range(STEPS + 1):
        x = torch.randn(4, 6, requires_grad=True)
        for module, own in zip((model, twin), kept, strict=True):
            output = module(x).mul_(2)
            own.append([output, torch.autograd.grad(output.square().sum(), [x, *module.parameters()])])
    assert_close(*kept)


def test_several_calls_before_their_backward(devices):
    model, twin = replaying(mlp(nn.BatchNorm1d(8)), devices[:1], torch.randn(4, 6))
    for _ in range(4):
        batches = torch.randn(6, 4, 6)
        with counting_replays() as seen:
            for module in (model, twin):
                sum(module(x).square().sum() * weight for weight, x in enumerate(batches, 1)).backward()
        assert_same_state(model, twin)
    assert len(set(seen)) == 4


def test_alternating_shapes_and_modes_in_bounded_memory(sim):
    model, twin = replaying(mlp(nn.BatchNorm1d(8)), ["sim:0"], torch.randn(4, 6))
    held = []
    for _ in range(STEPS):
        with counting_replays() as seen:
            for count, training in ((4, True), (5, True), (4, False)):
                assert_same_call(model.train(training), twin.train(training), torch.randn(count, 6))
            with torch.inference_mode():
                assert_close(model(x := torch.randn(9, 6)), twin(x))
        held.append(sim.live()[0])
    assert len(set(seen)) == 4 and held[-1] == held[-2]
    for count in range(10, 12 + state.MOST_KINDS):
        with torch.no_grad():
            for _ in range(3):
                assert_close(model(x := torch.randn(count, 6)), twin(x))
        held.append(sim.live()[0])
    assert held[-1] == held[-3] and "Pad batches" in str(model.plan)
    del model, seen
    gc.collect()
    assert sim.live()[0] == 0


def test_shapes_that_are_no_longer_used_give_way(devices, monkeypatch):
    monkeypatch.setattr(state, "MOST_KINDS", 1)
    monkeypatch.setattr(state, "_PATIENCE", 2)
    model, twin = replaying(mlp(), devices[:1], torch.randn(4, 6), loss=nn.MSELoss())
    assert train(model, twin, rows(4)) and not train(model, twin, rows(5), 2) and train(model, twin, rows(5))


def scaled(self, x):
    return self.net(x) * self.scale * SETTINGS["factor"] + self.mask


SETTINGS = {"factor": 1.0}
CHANGES = {
    "new memory": lambda net: setattr(net.net[0].weight, "data", net.net[0].weight.data * 2),
    "a new weight": lambda net: setattr(net.net[0], "bias", nn.Parameter(torch.ones_like(net.net[0].bias))),
    "frozen": lambda net: net.net[0].requires_grad_(False),
    "a setting": lambda net: setattr(net, "scale", 3),
    "a global": lambda net: SETTINGS.update(factor=2.0),
    "a tensor": lambda net: setattr(net, "mask", net.mask + 1),
    "a layer": lambda net: net.net.insert(1, nn.Sigmoid()),
    "a hook": lambda net: net.net[0].register_forward_hook(lambda module, args, output: output * 2),
    "a weight's hook": lambda net: net.net[0].weight.register_hook(lambda grad: grad * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_the_model_are_followed(change, devices):
    net, SETTINGS["factor"] = Function(scaled, net=mlp()), 1.0
    net.scale = 2
    net.register_buffer("mask", torch.ones(3))
    model, twin = replaying(net, devices[:1], torch.randn(4, 6), loss=nn.MSELoss())
    assert train(model, twin, rows(), 4)
    for each in (net, twin):
        CHANGES[change](each)
    (replayed,) = train(model, twin, rows(), 5)
    assert replayed.unwritten


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(None)
        return x * len(self.calls)


MIX = torch.ones(2)
OBSTACLES = {
    "wait for the values": lambda: Function(lambda x: x / x.abs().max().item()),
    "the host wait": lambda: Function(lambda x: x * x[x > 0].sum()),
    "on the host": lambda: Function(lambda x: x * torch.tensor([2.0], device=x.device)),
    "refers to os": lambda: Function(lambda x: x * len(os.environ.get("GRAPHMOD_NONE", "12"))),
    "because it": Counting,
    "in normal": lambda: Function(lambda x: x + 0 * torch.normal(x.detach(), x.detach().abs())),
    "reads tolist": lambda: Function(lambda x: x * MIX.tolist()[0]),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_captured_runs_as_usual_and_the_plan_says_why(reason, devices):
    model, twin = replaying(mlp(OBSTACLES[reason]()), devices[:1], torch.randn(4, 6), loss=nn.MSELoss())
    assert len(train(model, twin, rows(), 9)) == 2
    (note,) = [note for note in model.plan.notes if "eplay" in note]
    assert note.startswith("Node '2' (") and reason in note and "is not replayed" in str(model.plan)
    assert "# node '2'" in model.code


def test_a_capture_that_fails_leaves_out_its_node_alone(devices, monkeypatch):
    monkeypatch.setattr(survey, "_waits_for_host", lambda *_: False)
    net = mlp(OBSTACLES["the host wait"]())
    model, twin = replaying(net, devices[:1], torch.randn(4, 6), loss=nn.MSELoss())
    assert len(train(model, twin, rows(), 9)) == 2
    assert "Node '2' (Function) is not replayed, because it fails to be captured" in " ".join(model.plan.notes)
    assert F.dropout(torch.ones(99, device=devices[0])).count_nonzero() < 99


def test_a_plain_module_is_opened_around_what_cannot_be_captured(devices):
    net = Function(
        lambda self, x: self.last(self.first(x) * torch.tensor([2.0], device=x.device)),
        first=nn.Linear(6, 6),
        last=nn.Linear(6, 3),
    )
    assert len(train(*replaying(net, devices[:1], torch.randn(4, 6), loss=nn.MSELoss()), rows(), 7)) == 2


def keeping(self, x):
    self.kept.append(x.square().mean())
    return x + 1


def test_a_list_that_the_loop_empties_is_filled_in_every_step(devices):
    keeper = Function(keeping, unused=nn.Identity())
    keeper.kept = []
    model, twin = replaying(mlp(keeper), devices[:1], torch.randn(4, 6))
    for _ in range(7):
        x = torch.randn(4, 6)
        with counting_replays() as seen:
            for each, own in ((model, keeper), (twin, twin[2])):
                (each(x).sum() + own.kept.pop()).backward()
        assert_same_state(model, twin)
    assert len(seen) == 2 and "changes a list" in " ".join(model.plan.notes)


def test_a_setting_that_is_replaced_by_its_equal_needs_no_new_capture(devices):
    model, _ = replaying(net := mlp(nn.Dropout(0.1)), devices[:1], x := torch.randn(4, 6))
    with counting_replays() as seen:
        for _ in range(8):
            net[2].p = float("0.1")
            model(x).sum().backward()
    assert len(seen) == 6


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.layer = nn.Parameter(torch.randn(4, 6)), nn.Linear(6, 6)
        self.register_buffer("queue", torch.randn(6, 6))

    def forward(self, x, state):
        return self.layer(x + self.start) * state @ self.queue.clone()


def remembering(devices):
    net, inputs = Remembering(), [gm.Input(), gm.Input()]
    twin, example = copy.deepcopy(net), (torch.randn(4, 6),) * 2
    return (
        gm.parallelize(gm.Graph(inputs, gm.apply(net, *inputs)), example, devices=devices[:1], replay=True),
        net,
        twin,
    )


def test_a_weight_may_be_an_input_in_some_calls(devices):
    model, net, twin = remembering(devices)
    for _ in range(STEPS):
        x = torch.randn(4, 6)
        with counting_replays() as seen:
            for each, own in ((model, net), (twin, twin)):
                each(x, each(x, own.start)).sum().backward()
        assert_same_state(net, twin)
    assert len(seen) == 2


def test_a_buffer_that_backward_does_not_read_may_change_before_it(devices):
    model, net, twin = remembering(devices)
    for _ in range(STEPS):
        x, kept = torch.randn(4, 6), []
        with counting_replays() as seen:
            for each, own in ((model, net), (twin, twin)):
                loss = each(x, given := x.to(own.queue.device, copy=True).requires_grad_()).sum()
                own.queue[:4] = x
                loss.backward()
                kept.append(given.grad)
        assert_same_state(net, twin)
        assert_close(*kept)
    assert seen and kept[0].untyped_storage().nbytes() == kept[0].nbytes  # It holds no weight's gradient.


def test_results_share_the_memory_that_they_would(devices):
    hidden = (x := gm.Input()) >> mlp()
    graph = gm.Graph(x, [hidden, hidden[:, :2], x >> nn.Flatten()])
    model = gm.parallelize(graph, (given := torch.randn(4, 6, device=devices[0]),), devices=devices[:1], replay=True)
    for _ in range(7):
        with torch.no_grad(), counting_replays() as seen:
            whole, view, same = model(given)
        whole.zero_()
        assert not view.any() and same.data_ptr() == given.data_ptr()
    assert seen


def test_the_plan_names_what_it_can_before_any_call(workers):
    model, twin = replaying(mlp(nn.BatchNorm1d(8)), workers(2), torch.randn(6, 6), "data", loss=nn.MSELoss())
    assert "is not replayed, because it needs the rows of other workers" in " ".join(model.plan.notes)
    assert len(train(model, twin, rows(6))) == 4


def test_a_device_with_no_graphs():
    model, twin = replaying(mlp(), ["cpu"], torch.randn(4, 6), loss=nn.MSELoss())
    assert not train(model, twin, rows()) and "Nothing is replayed on cpu" in str(model.plan)


@pytest.mark.parametrize("options", [{"replay": 1}, {"replay": True, "compile": {"mode": "reduce-overhead"}}])
def test_bad_options(options):
    with pytest.raises(gm.PlanError, match="`replay`"):
        gm.parallelize(mlp(), (torch.randn(4, 6),), devices=["cpu"], **options)


@pytest.mark.parametrize("what", ["a result", "a gradient"])
def test_a_first_replay_that_differs_ends_replay(what, sim, monkeypatch):
    replay, replays = torch.sim.SIMGraph.replay, []

    def faulty(graph):
        replays.append(graph)
        if len(replays) != (1 if what == "a result" else 2):
            replay(graph)

    monkeypatch.setattr(torch.sim.SIMGraph, "replay", faulty)
    model, twin = replaying(mlp(nn.BatchNorm1d(8)), ["sim:0"], torch.randn(4, 6), loss=nn.MSELoss())
    with pytest.warns(RuntimeWarning, match=f"Replay has ended: in nodes '0' to 'loss', {what} differed"):
        assert not train(model, twin, rows())
    assert len(replays) <= 2 and "Replay has ended" in str(model.plan)


def test_no_room_for_a_capture(sim):
    model, twin = replaying(mlp(), ["sim:0"], torch.randn(256, 6), loss=nn.MSELoss())
    train(model, twin, rows(256), 1)
    with sim.capacity(sim.peaks()[0] + 10_000):
        train(model, twin, rows(256))
    assert "has no room for a capture" in " ".join(model.plan.notes)


def two_heads(self, x):
    features = self.trunk(x).tanh()
    return {"features": features, "first": self.first(features), "second": self.second(features), "rows": len(x)}


def test_results_that_get_no_gradient(devices):
    net = Function(two_heads, trunk=nn.Linear(6, 4), first=nn.Linear(4, 2), second=nn.Linear(4, 2))
    net.second.weight.data[0] = float("nan")
    model, twin = replaying(net, devices[:1], torch.randn(4, 6))
    for keys in [["first"]] * 4 + [["first", "features"], ["first"]] * 2:
        x = torch.randn(4, 6)
        with counting_replays() as seen:
            for module in (model, twin):
                outputs = module(x)
                sum(outputs[key].square().sum() for key in keys).backward()
        assert_same_state(model, twin)
    assert len(seen[0].backwards) == 2 and all(seen[0].backwards.values()) and outputs["rows"] == 4
    outputs = model(x)
    outputs["features"].retain_grad()
    with pytest.raises(gm.GraphError, match="Later nodes read that value too"):
        outputs["first"].sum().backward()


def test_gradient_penalties_and_retained_graphs(devices):
    model, twin = replaying(mlp(), devices[:1], torch.randn(4, 6))
    for _ in range(STEPS):
        x = torch.randn(4, 6, requires_grad=True)
        with counting_replays() as seen:
            for module in (model, twin):
                loss = module(x).square().sum()
                penalty = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
                loss.backward(retain_graph=True)
                (loss + penalty).backward()
        assert_same_state(model, twin)
    assert seen


def test_backward_after_its_memory_or_weights_have_changed_is_refused(devices):
    model, _ = replaying(mlp(), devices[:1], x := torch.randn(4, 6), loss=nn.MSELoss())
    for _ in range(STEPS):
        (earlier := model(x).sum()).backward()
    loss = model(x).sum()
    with pytest.raises(gm.GraphError, match="retain_graph"):
        earlier.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_runs_copies_and_verify_still_work(devices):
    model, twin = replaying(mlp(), devices[:1], x := torch.randn(4, 6), loss=nn.MSELoss())
    assert train(model, twin, rows())
    assert_close(model.run(x).value("1"), twin[:2](x))
    assert gm.verify(model, x).ok
    assert train(copy.deepcopy(model), copy.deepcopy(twin), rows())
