"""What scheduled plans do in one process, beyond giving the right numbers."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import graphmod as gm
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, mlp, place
from tests.support import Function, assert_close, latest_regions

pytestmark = pytest.mark.usefixtures("float64")


def test_branches_run_at_the_same_time(workers):
    both = threading.Barrier(2, timeout=30)
    x = gm.Input()
    branches = [x >> Function(lambda self, x: self.layer(x) + 0 * both.wait(), layer=nn.Linear(4, 4)) for _ in "ab"]
    model, _ = place(workers(2), gm.Graph(x, branches[0] + branches[1]), [(0,), (1,)])
    assert model(torch.randn(3, 4)).shape == (3, 4)


def test_branches_that_share_state_keep_their_order(workers):
    notes = {}

    def slow_writer(x):
        threading.Event().wait(0.05)
        notes["seen"] = x.cpu() * 2
        return x

    x = gm.Input()
    graph = gm.Graph(x, [x >> Function(slow_writer), x >> Function(lambda x: x.cpu() + notes["seen"])])
    model, _ = place(workers(2), graph, [(0,), (1,)])
    for _ in range(2):
        assert_close(model(batch := torch.randn(3, 4))[1], batch * 3)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_skip_goes_straight_to_its_readers_once(sim, microbatches):
    x = gm.Input(64)
    skip = (x >> nn.Linear(64, 64)).annotate(name="down")
    low = (skip >> nn.Linear(64, 1)).annotate(name="squeeze")
    early = skip.sin().annotate(name="early")
    middle = (low >> nn.Linear(1, 1)).annotate(name="middle")
    seats = {"down": (0,), "squeeze": (0,), "middle": (1,), ...: (2,)}
    model, twin = place(sim.DEVICES[:3], gm.Graph(x, early * middle + skip), seats, microbatches, loss=nn.MSELoss())
    batch, target = torch.randn(8, 64), torch.randn(8, 64)
    assert_same_step(model, twin, batch, target=target)
    sim.reset()
    model.step(batch, target=target)
    moved = sim.moved()
    assert moved["sim:0->sim:2"] // 64 == moved["sim:2->sim:0"] // 64 == batch.nbytes // 64  # The loss is the rest.
    assert moved["sim:0->sim:1"] == moved["sim:1->sim:2"] == 8 * 8


def test_streaming_and_spans_save_memory(sim):
    def peak(microbatches, span):
        seats = [{"workers": (0,), "span": span and span + place // 4} for place in range(16)] + [(1,)] * 3
        model, _ = place(sim.DEVICES[:2], mlp(32, 9), seats, microbatches, loss=nn.MSELoss())
        sim.reset()
        model.step(torch.randn(2048, 32), target=torch.randn(2048, 32))
        return sim.peaks()[0] - sim.live()[0]

    plain = peak(1, None)
    assert peak(8, None) < plain / 3 and peak(1, 1) < plain * 0.85


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_gradient_penalty_through_a_pipeline(workers, microbatches):
    model, twin = place(workers(3), mlp(), [(0,), (0, 1), (2,)], microbatches)
    x = torch.randn(6, 4, requires_grad=True)
    for each in (model, twin):
        (grad,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        grad.square().sum().backward()
    assert_same_state(model, twin)


def test_a_pipeline_inside_the_users_checkpoint(workers):
    model, twin = place(workers(3), mlp(), [(0,), (0, 1), (2,)], 2)
    x = torch.randn(6, 4, requires_grad=True)
    checkpoint(model, x, use_reentrant=False).sum().backward()
    twin(x).sum().backward()
    assert_same_state(model, twin)


def test_a_weights_hook_sees_the_whole_gradient_once(workers):
    net = mlp()
    model, twin = place(workers(2), net, [(0,), (0,), (1,)], 4, loss=nn.MSELoss())
    for each in (net, twin):
        each[0].weight.register_hook(torch.sign)
    assert_same_step(model, twin, torch.randn(8, 4), target=torch.randn(8, 4))


def test_a_tensor_from_a_closure_gets_its_gradient(workers):
    scale = torch.ones((), requires_grad=True)
    model, twin = place(workers(2), mlp(), [(0,), (1,)], 2, loss=lambda y, t: F.cross_entropy(y * scale, t))
    x, target = torch.randn(6, 4), torch.tensor([1, -100, 2, 3, -100, 0])
    (expected,) = torch.autograd.grad(F.cross_entropy(twin(x) * scale, target), scale)
    model.step(x, target=target)
    assert_close(scale.grad, expected)


def test_a_cache_that_the_caller_passes_grows_as_on_one_device(workers):
    def remember(self, x, cache):
        cache.append(self.layer(x))
        return sum(each.to(x.device) for each in cache)

    x, cache = gm.Input(4), gm.Input()
    y = x
    for _ in range(3):
        y = gm.apply(Function(remember, layer=nn.Linear(4, 4)), y, cache)
    model, twin = place(workers(2), gm.Graph([x, cache], y), [(0,), (1,)], 2)
    batch, ours, theirs = torch.randn(4, 4), [], []
    assert_close((model(batch, ours), ours), (twin(batch, theirs), theirs))


def test_a_size_goes_to_a_stage_with_other_shards(workers):
    x = gm.Input((2, 2))
    rows = x.size(0)
    model, twin = place(
        workers(3), gm.Graph(x, x.sin().view(rows, 4) >> nn.Linear(4, 4)), [(0,), (0,), (1, 2), (1, 2)], 2
    )
    assert_same_call(model, twin, torch.randn(9, 2, 2))
    assert len(latest_regions(model)) == 1


def test_a_compiled_backward_gives_the_same_and_a_wrong_option_is_refused():
    model, twin = place(["cpu", "cpu"], mlp(layers=1), [(0, 1)], loss=nn.MSELoss(), compile={"backend": "aot_eager"})
    assert_same_step(model, twin, torch.randn(6, 4), target=torch.randn(6, 4))
    assert "compiled" in model.code
    with pytest.raises(TypeError, match="speed"):
        gm.parallelize(mlp(), compile={"speed": 11})
    with pytest.raises(gm.PlanError, match="`compile` is True"):
        gm.parallelize(mlp(), compile="yes")


def test_compiled_backward_passes_run_side_by_side(workers):
    net = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(128, 128), nn.Tanh())])
    model, twin = place(workers(2), net, [(0, 1)], compile={"backend": "aot_eager"})
    for _ in range(20):
        assert_same_call(model, twin, torch.randn(256, 128))


def test_many_stretches_are_all_compiled():
    graphs = []
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph}
    model, twin = place(["cpu", "cpu"], mlp(layers=6), [(0,), (1,)], compile=options)
    assert_same_call(model, twin, torch.randn(6, 4))
    assert len(graphs) == 12
