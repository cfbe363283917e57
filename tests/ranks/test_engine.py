"""What is particular to running a plan across ranks."""

import functools
import math
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from graphmod.distributed.sharded_tensor import piece_of
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, everyones, mlp
from tests.scheduled import place as place_on
from tests.support import Function, assert_close, latest_placements
from tests.sweeps import pairs, some

pytestmark = pytest.mark.usefixtures("float64")
place = functools.partial(place_on, "auto")
ALL = (0, 1, 2)


def on_three_ranks(body):
    """The test runs on each of three ranks."""

    @functools.wraps(body)
    def test(**parameters):
        on_ranks(3, body, **parameters)

    return test


@pytest.mark.parametrize(("sharding", "microbatches"), pairs(["columns", "rows", "gathered"], [2, 1]))
@on_three_ranks
def test_sliced_layers(sharding, microbatches):
    net = nn.Sequential(nn.Embedding(11, 7, padding_idx=5), nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 5, bias=False))
    model, twin = place(net, [{"workers": ALL, "sharding": sharding}], microbatches, loss=nn.MSELoss())
    held = sum(piece_of(each).numel() for each in model.parameters())
    assert held < 0.45 * sum(each.numel() for each in twin.parameters())
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in (model, twin)]
    for rows in (7, 2, 9):  # Two rows are too few to split.
        assert_same_step(model, twin, torch.randint(11, (rows, 3)), target=torch.randn(rows, 3, 5))
        assert_same_call(model, twin, torch.randint(11, (rows, 3)))
        assert_close(model.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(twin.parameters(), 0.5))
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert set(latest_placements(model).values()) == {3 * microbatches}
    assert_close(gm.gather_state_dict(model), twin.state_dict())
    with pytest.raises(IndexError):
        model(torch.full((6, 1), 11))


@on_three_ranks
def test_sums_are_bucketed_and_start_before_backward_ends():
    net = mlp(256, 6)
    model, twin = place(net, [ALL], loss=nn.MSELoss())
    x, target, events, all_reduce = torch.randn(6, 256), torch.randn(6, 256), [], dist.all_reduce

    def noting(tensor, **options):
        events.append(tensor.numel())
        return all_reduce(tensor, **options)

    model.step(x, target=target), model.zero_grad()
    with pytest.MonkeyPatch.context() as patch, torch.profiler.profile() as profile:
        patch.setattr(dist, "all_reduce", noting)
        model.step(x, target=target)
    F.mse_loss(twin(x), target).backward()
    assert_same_state(model, twin)
    # Three numbers are the loss, and none is for x.
    assert 1 < len(events) < 6 and sum(events) == sum(each.numel() for each in net.parameters()) + 3
    starts = {
        name: [each.time_range.start for each in profile.events() if name in each.name]
        for name in ("c10d::allreduce", "AddmmBackward")
    }
    assert min(starts["c10d::allreduce"]) < sorted(starts["AddmmBackward"])[4]


@pytest.mark.parametrize(
    ("odd", "complaint"),
    [
        ("rows", "different batches"),
        ("width", "cannot take|expected|different batches"),
        ("values", "different values for input"),
        ("eval", "train\\(\\) and eval"),
        ("no_grad", "out of step"),
        ("frozen", "frozen other weights"),
        ("model", "another graph"),
    ],
)
@on_three_ranks
def test_ranks_that_disagree_get_an_error_and_can_go_on(odd, complaint):
    x = gm.Input(4)
    model, twin = place(gm.Graph(x, x >> mlp()), [ALL])
    other, _ = place(mlp(layers=2), [ALL])
    mine = odd if dist.get_rank() == 1 else None
    batch = torch.randn(6, 4)
    given = {"rows": batch[:5], "width": batch[:, :3], "values": batch.flip(0)}.get(mine, batch)
    model.train(mine != "eval").requires_grad_(True)
    next(model.parameters()).requires_grad_(mine != "frozen")
    with (
        pytest.raises((gm.PlanError, gm.GraphError, ValueError), match=complaint),
        torch.set_grad_enabled(mine != "no_grad"),
    ):
        (other if mine == "model" else model)(given)
    assert_same_call(model.train().requires_grad_(True), twin, batch)


@on_three_ranks
def test_ranks_with_other_plans_are_refused():
    with pytest.raises(gm.PlanError, match="rank 1 has another plan"):
        place(mlp(), [(0,), (dist.get_rank() % 2,)])


@on_three_ranks
def test_a_rank_that_skips_backward_gets_an_error():
    model, twin = place(mlp(), [ALL])
    loss = model(x := torch.randn(6, 4)).sum()
    with pytest.raises(gm.PlanError, match="out of step"):
        model(x) if dist.get_rank() == 1 else loss.backward()
    assert_same_call(model, twin, x)


@on_three_ranks
def test_what_cannot_work_across_ranks_is_refused():
    notes = {}
    net = nn.Sequential(Function(lambda x: notes.update(seen=x) or x), Function(lambda x: x + notes["seen"]))
    with pytest.raises(gm.PlanError, match="share state outside the graph"):
        place(net, [(0,), (1,)])[0](torch.randn(3, 4))
    with pytest.raises(gm.GraphError, match="changes an input"):
        place(nn.Sequential(Function(lambda x: x.mul_(2))), [(1,)])[0](torch.randn(3, 4))
    model, _ = place(mlp(), [ALL])
    output = model(x := torch.randn(3, 4, requires_grad=True))
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    with pytest.raises(gm.GraphError, match="differentiated only once"):
        torch.autograd.grad(slope.sum(), x, create_graph=True)
    with pytest.raises(gm.GraphError, match="gather_state_dict"):
        pickle.dumps(model)


@pytest.mark.parametrize("microbatches", [1, 2])
@on_three_ranks
def test_all_ranks_skip_a_step_that_overflows_on_one(microbatches):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).float()
    model, twin = place(net, [(0,), (1,), (2,)], microbatches, loss=nn.MSELoss())
    assert (dist.get_rank() == 2) != any(each.piece.numel() for each in model.parameters())
    pairs = [(torch.optim.SGD(each.parameters(), 0.1), torch.amp.GradScaler("cpu", 1024.0)) for each in (model, twin)]
    for spoilt in (False, True, False):
        x, target = torch.randn(4, 4).float(), torch.randn(4, 4).float()
        if spoilt:  # Only the first weight's gradient overflows.
            for first in (net[0], twin[0]):
                first.weight.data[:, 0].zero_()
            x[:, 0] = 3e38
        model.step(x, target=target, scaler=pairs[0][1])
        pairs[1][1].scale(F.mse_loss(twin(x), target)).backward()
        for optimizer, scaler in pairs:
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert_same_state(model, twin, 1e-5)
    assert pairs[0][1].get_scale() == pairs[1][1].get_scale() == 512


@pytest.mark.parametrize("seats", [[ALL], [(0,), (1, 2)], [{"workers": ALL, "sharding": "columns"}]])
@on_three_ranks
def test_autocast(seats):
    net = nn.Sequential(nn.Linear(4, 6), Function(lambda x: x.float().tanh()), nn.Linear(6, 4)).float()
    model, twin = place(net, seats, 2, loss=nn.CrossEntropyLoss())
    x, target = torch.randn(12, 4).float(), torch.randint(4, (12,))
    with torch.autocast("cpu", torch.bfloat16):
        loss, output = model.step(x, target=target, return_output=True)
        expected = F.cross_entropy(wanted := twin(x), target)
    expected.backward()
    assert_close((loss, output), (expected, wanted), 2e-2)
    assert_same_state(model, twin, 2e-2)


@pytest.mark.parametrize("seats", some([[(0,), (1, 2)], [ALL], [(2,)]]))
@on_three_ranks
def test_the_loaders_shards_train_as_whole_batches_do(seats):
    model, twin = place(mlp(), seats, 2, loss=nn.MSELoss())
    x, target = torch.randn(15, 4), torch.randn(15, 4)
    for start, (rows, wanted) in zip(
        (0, 7, 14), model.loader(torch.utils.data.TensorDataset(x, target), 7), strict=True
    ):
        (expected := F.mse_loss(output := twin(x[start : start + 7]), target[start : start + 7])).backward()
        assert_close(model.step(rows, target=wanted), expected.detach())
        assert_close((model(rows), model.run(rows).output), (output, output))
        assert_same_state(model, twin)


@on_three_ranks
def test_a_cast_after_placing():
    model, twin = place(mlp(6).float(), [(0,), {"workers": ALL, "sharding": "rows"}])
    assert_same_call(model.double(), twin.double(), torch.randn(6, 6))


@on_three_ranks
def test_a_buffer_that_a_module_replaces_and_python_random_numbers():
    def count(self, x):
        self.seen = self.seen + len(x)
        return x * self.seen + 0 * random.random()

    counter = Function(count, unused=nn.Identity())
    counter.register_buffer("seen", torch.zeros(()))
    model, twin = place(nn.Sequential(counter, nn.Linear(4, 4)), [(1, 2), ALL])
    random.seed(0)
    for _ in range(3):
        assert_same_call(model, twin, torch.randn(6, 4))
    assert len(set(everyones([random.random()]))) == 1
    assert math.isclose(gm.gather_state_dict(model)["0.seen"], 18)


@on_three_ranks
def test_ranks_whose_layers_have_other_settings_are_refused():
    with pytest.raises(gm.PlanError, match=r"different graphs, at node '1'(.|\n)*negative_slope=2.5"):
        place(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(2.5 if dist.get_rank() == 2 else 0.5)), [ALL])


@on_three_ranks
def test_lazy_layers_take_their_shapes_from_the_example():
    x = torch.randn(6, 5)
    model = gm.parallelize(
        nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), (x,), strategy="data", costs="estimate"
    )
    twin = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
    twin.load_state_dict(gm.gather_state_dict(model))
    assert_same_call(model, twin, x)
    assert twin[1].num_batches_tracked == 1


def clamp(self, x):
    self.layer.weight.data.clamp_(-0.1, 0.1)
    return self.layer(x)


def rescale(self, x):
    self.layer.weight.data = self.layer.weight.data * 0.5
    return self.layer(x)


@pytest.mark.parametrize(("change", "sharding"), pairs([clamp, rescale], [None, "gathered"]))
@on_three_ranks
def test_a_forward_that_changes_a_weight_changes_it_on_every_rank(change, sharding):
    net = nn.Sequential(
        nn.Embedding(9, 300, max_norm=1), Function(change, layer=nn.Linear(300, 300)), nn.Linear(300, 4)
    )
    model, twin = place(net, [{"workers": ALL, "sharding": sharding}])
    for _ in range(2):
        assert_same_call(model, twin, torch.randint(9, (6,)))


@on_three_ranks
def test_weights_can_be_initialised_after_placing():
    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.orthogonal_(module.weight)

    net = mlp(6)
    model, twin = place(net, [{"workers": ALL, "sharding": "rows"}, ALL, (1,), (1,), ALL])
    for each in (model, twin):
        torch.manual_seed(1)
        each.apply(initialise)
    assert_same_call(model, twin, x := torch.randn(6, 6))
    for each in (net, twin):
        nn.init.ones_(each[0].weight)
    assert_same_call(model, twin, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_three_ranks
def test_without_gradients_stages_pass_on_what_still_asks_for_one(mode):
    positions = Function(lambda self, x: self.table[: len(x[0])], table=nn.Parameter(torch.randn(9, 4)))
    x = torch.randn(6, 3, 4, requires_grad=True)
    for net, meshes in ((nn.Sequential(positions, nn.Linear(4, 4)), [(0,), (1,)]), (mlp(), [ALL])):
        model, twin = place(net, meshes)
        with mode():
            assert_close(model(x), twin(x))
    model, twin = place(mlp(), [{"workers": ALL, "sharding": "columns"}])
    with mode():
        assert_close(model(x[:1]), twin(x[:1]))
