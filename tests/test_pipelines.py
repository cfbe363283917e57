"""The interleaved and zero-bubble schedules against plain PyTorch, on threads and on ranks."""

import collections
import functools
import gc
import weakref
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphmod as gm
from graphmod import internals
from graphmod.planner.plan import WeightSlices
from graphmod.runtime import halves
from graphmod.runtime.loop import Loop
from tests import scheduled
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, everyones, mlp
from tests.support import Function, assert_cannot_deadlock, assert_close
from tests.sweeps import pairs
from tests.test_schedules import cases, everywhere

pytestmark = pytest.mark.usefixtures("float64")
V = [(worker,) for worker in (0, 0, 1, 1, 2, 2, 2, 2, 1, 1, 0, 0, 0)]
RING = [(worker,) for worker in (0, 0, 1, 1, 2, 2, 0, 0, 1, 1, 2, 2, 2)]


def halved(place, net, seats, microbatches=3, schedule="zero-bubble", loss=None):
    return place(net, seats, microbatches, changes={"schedule": schedule}, loss=loss or nn.MSELoss())


def put_off(action):
    """How many products of each kind `action` leaves to weight halves, on all workers."""
    kinds, run = [], halves.WeightHalf.run

    def noting(self):
        kinds.extend(product.kind.removesuffix("Backward0") for product in self._products)
        run(self)

    with mock.patch.object(halves.WeightHalf, "run", noting):
        action()
    return collections.Counter(everyones(kinds))


def steps(model, twin, *shape, times=3):
    """The first is checked, and the last steady. Gradients accumulate."""
    for _ in range(times):
        x, y = torch.randn(2, *shape)
        found = put_off(functools.partial(assert_same_step, model, twin, x, target=y))
    assert_cannot_deadlock(model)
    return found


@everywhere()
@cases("zero-bubble", "interleaved")
def test_uneven_and_few_micro_batches(place, schedule):
    model, twin = halved(place, mlp(4, 6), V if schedule == "zero-bubble" else RING, 4, schedule=schedule)
    for rows in (9, 2, 1):
        expected = {"Addmm": 6 * min(rows, 4)} if schedule == "zero-bubble" and rows > 1 else {}
        assert steps(model, twin, rows, 3, 4, times=2) == expected
        assert ("backward_weights(stage_4, microbatch=1, workers=[0])" in model.code) == bool(expected)
    assert_same_call(model, twin, torch.randn(9, 4))


@everywhere()
def test_skips_branches_replicas_spans_and_frozen_or_unused_weights(place):
    x = gm.Input(4)
    first = x >> nn.Linear(4, 4)
    left, right = first >> nn.Linear(4, 4, bias=False), first >> nn.Linear(4, 4).requires_grad_(False)
    idle, again = right >> nn.Linear(4, 4), (left * right) >> nn.Linear(4, 4)
    last = (again + first) >> nn.Linear(4, 4)
    gm.name_nodes(locals())
    seats = {"first": (0,), "left": (1, 2), "right": (1,), "idle": (2,), "again": {"workers": (2,), "span": 0}}
    model, twin = halved(
        place, gm.Graph(x, [last, idle]), seats | {...: (0, 1)}, loss=lambda y, t: nn.functional.mse_loss(y[0], t)
    )
    assert steps(model, twin, 13, 4) == {"Addmm": 3 * (1 + 2), "Mm": 3 * 2}
    assert model.idle.weight.grad is None and model.right.weight.grad is None


@everywhere()
def test_tied_weights_reach_their_hooks_once_and_complete(place):
    sparse = dist.is_initialized()  # The simulated devices have no sparse tensors.
    net = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), *mlp(4, 3), nn.Linear(4, 9, bias=False))
    net[-1].weight, net[5].weight = net[0].weight, net[1].weight
    seats = [(0,), (1,), (1,), (2,), (2,), (0, 2), (0, 2), (0,), (0,)]
    model, twin = halved(place, net, seats, loss=nn.CrossEntropyLoss())
    seen = [], []
    for log, each in zip(seen, (model.module, twin), strict=True):
        each[1].weight.register_hook(lambda grad, log=log: log.append(float(grad.square().sum())))
    for _ in range(3):
        x, y = torch.randint(9, (2, 8))
        found = put_off(functools.partial(assert_same_step, model, twin, x, target=y.masked_fill(y == 1, -100)))
    assert found == {"Addmm": 3 * 4, "Mm": 3}
    assert_close(*seen)


def twice_and_otherwise(self, x):
    return self.twice(self.twice(x).tanh()) + self.otherwise(x) * self.otherwise.weight.sum()


@everywhere()
def test_convolutions_attention_and_weights_that_are_used_again(place):
    net = nn.Sequential(
        nn.Conv1d(4, 4, 3, padding=2, dilation=2, groups=2),
        nn.ConvTranspose1d(4, 4, 3, padding=1, bias=False),
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
        Function(twice_and_otherwise, twice=nn.Linear(4, 4), otherwise=nn.Linear(4, 4)),
        Function(lambda self, x: x @ self.matrix[1:], matrix=nn.Parameter(torch.randn(5, 4))),
    )
    found = steps(*halved(place, net, [(0,), (1,), (2,), (1,), (0,), (0,)]), 7, 4, 4)
    assert found["Convolution"] == 3 * 2 and found.total() == 3 * (2 + 4 + 2 + 1)


@everywhere(2)
def test_a_weight_that_takes_a_layers_gradient_as_its_own_does_not_spoil_it(place):
    """With one row, nothing is summed on the way to the positions."""
    shifted = Function(
        lambda self, x: self.linear(x) + self.positions[None],
        linear=nn.Linear(4, 4),
        positions=nn.Parameter(torch.randn(3, 4)),
    )
    model, twin = halved(place, nn.Sequential(nn.Linear(4, 4), shifted), [(0,), (1,), (1,)], 4)
    assert steps(model, twin, 4, 3, 4) == {"Addmm": 8}


class Doubling(torch.autograd.Function):
    """Its backward overwrites the gradient, which a layer that comes after it has been given too."""

    calls: ClassVar = collections.Counter()

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        Doubling.calls["function"] += 1
        return grad.mul_(2)


def meddling(self, x):
    doubled, weight = Doubling.apply(x), self.linear.weight.t()
    if weight.requires_grad:
        weight.register_hook(lambda grad: Doubling.calls.update(["hook"]) or 3 * grad)
    return doubled + (x.tanh() @ weight) @ weight


@everywhere(2)
def test_functions_and_hooks_of_the_users_run_once(place):
    net = nn.Sequential(nn.Linear(4, 4), gm.rowwise(Function(meddling, linear=nn.Linear(4, 4))), nn.Linear(4, 4))
    model, twin = halved(place, net, [(0,), (1,), (0,), (0,)])
    assert steps(model, twin, 6, 4) == {"Addmm": 6, "Mm": 6}
    Doubling.calls.clear()
    model.step(torch.randn(6, 4), target=torch.randn(6, 4))
    assert collections.Counter(everyones(list(Doubling.calls.elements()))) == {"function": 3, "hook": 3}


class Frugal(torch.autograd.Function):
    """A tanh whose backward works in the memory of its result, as a kernel would: with no trace in its version."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.square_().neg_().add_(1) * grad


@pytest.mark.parametrize("workers", [(0, 0, 0, 1, 1), (0, 0, 1, 1, 1)])
def test_a_backward_that_overwrites_the_next_layers_input(workers):
    net = nn.Sequential(nn.Linear(4, 4), Function(Frugal.apply), nn.Linear(4, 4), nn.Linear(4, 4))
    model, twin = halved(functools.partial(scheduled.place, ["cpu"] * 2), net, [(each,) for each in workers])
    assert steps(model, twin, 6, 4, times=2) == {"Addmm": 9}


def test_gathered_weights_in_the_last_input_half_get_their_gradients():
    def check():
        seats = [{"workers": crew, "sharding": "gathered"} for crew in [(0, 1), (2, 3), (0, 1)] for _ in range(2)]
        steps(*halved(functools.partial(scheduled.place, "auto"), mlp(), seats, 2), 8, 4)

    on_ranks(4, check)


@everywhere(2)
def test_a_checkpoint_and_hooks_on_saved_tensors_leave_backward_whole(place):
    inner = Function(lambda self, x: checkpoint(self.net, self.before(x), use_reentrant=True), net=mlp(4, 1))
    inner.before = nn.Linear(4, 4)
    model, twin = halved(place, nn.Sequential(nn.Linear(4, 4), gm.rowwise(inner)), [(0,), (1,), (1,)])
    assert steps(model, twin, 6, 4) == {"Addmm": 3}
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        assert not steps(*halved(place, mlp(), V[:4] + V[-3:]), 6, 4, times=1)


class Products(internals.TorchDispatchMode):
    """Counts matrix products. A convolution's backward is one for its input, and one for its weight and bias."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if isinstance(args[0] if args else None, torch.Tensor) and not args[0].is_meta:
            self.total += name in ("mm", "addmm", "addmm_", "convolution")
            self.total += args[-1][0] + any(args[-1][1:]) if name == "convolution_backward" else 0
        return func(*args, **kwargs or {})


def test_no_arithmetic_is_done_twice():
    def count():
        net, x = nn.Sequential(nn.Linear(4, 4), nn.Conv1d(4, 4, 1), nn.Linear(4, 4)), torch.ones(4, 4, 4)
        model, _ = halved(functools.partial(scheduled.place, "auto"), net, [(0,), (1,), (0,), (0,)], 2)
        with Products() as products:
            assert put_off(lambda: model.step(x.requires_grad_(), target=x.detach())).total() == 3 * 2
        return products.total

    assert on_ranks(2, count) == [2 * 3 * 2, 3 * 2]  # Three for each layer and micro-batch.


@pytest.mark.parametrize(("way", "products"), [("columns", 8), ("gathered", 4), ("tensor", 8)])
def test_no_collective_is_repeated_in_the_weight_half(way, products):
    def count(schedule):
        torch.manual_seed(0)
        outer, wide = (0, 1), {"workers": (2, 3), "sharding": None if way == "tensor" else way}
        changes = {"schedule": schedule}
        if way == "tensor":
            slices = [WeightSlices(name, dim, ((0, 2), (1, 2))) for name, dim in (("2.weight", 0), ("4.weight", 1))]
            changes |= {"degree": 2, "parallelism": way, "slices": tuple(slices)}
        seats = [outer, outer, wide, (2, 3), wide, (2, 3), outer, outer, outer]
        model, twin = scheduled.place("auto", mlp(4, 4), seats, 3, changes=changes, loss=nn.MSELoss())
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            found = steps(model, twin, 12, 4, times=2).total()
        return exchange.call_count, found

    plain, split = on_ranks(4, lambda: [count("1f1b"), count("zero-bubble")])[2]
    assert plain[0] == split[0] >= 2 * 3 and split[1] == 3 * products


@everywhere(2)
def test_verify_follows_the_schedule(place):
    model, twin = halved(place, mlp(), V[:4] + V[-3:])
    x, y = torch.randn(2, 6, 4)
    assert gm.verify(model, x, target=y).ok
    with mock.patch.object(halves.Product, "add_in_place", lambda self: True):
        assert {each.kind for each in gm.verify(model, x, target=y).differences} == {"parameter gradient"}
    assert_same_state(model, twin, 0)


@pytest.mark.parametrize("schedules", pairs(["zero-bubble"], ["interleaved", "1f1b"]))
def test_training_resumes_under_another_schedule(schedules, tmp_path):
    def train(schedule, first, last):
        torch.manual_seed(0)
        model, data, loss = mlp(4, 4).double(), torch.randn(4, 2, 8, 4, dtype=torch.float64), nn.MSELoss()
        if schedule:
            options = {"strategy": "pipeline", "microbatches": 4, "costs": "estimate"}
            model = gm.parallelize(model, (data[0, 0],), schedule=schedule, loss=loss, **options)
            assert model.plan.schedule == schedule
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        if first:
            gm.load_checkpoint(tmp_path / "run", model, optimizer)
        for x, y in data[first:last]:
            optimizer.zero_grad()
            if schedule:
                model.step(x, target=y)
            else:
                loss(model(x), y).backward()
            optimizer.step()
        if last < len(data):
            gm.save_checkpoint(tmp_path / "run", model, optimizer)
        return dict(gm.gather_state_dict(model))

    on_ranks(2, train, schedules[0], 0, 2)
    assert_close(on_ranks(2, train, schedules[1], 2, 4)[0], train(None, 0, 4))


@everywhere(2)
def test_autocast_gives_the_gradients_of_the_unsplit_backward(place):
    found = []
    for schedule in ("1f1b", "zero-bubble"):
        torch.manual_seed(0)
        model, _ = halved(place, mlp(4, 3).float(), V[:4] + V[-3:], schedule=schedule)
        x = torch.randn(6, 4).float()
        with torch.autocast(torch.device(model.plan.devices[0]).type, torch.bfloat16):
            assert put_off(functools.partial(model.step, x, target=x)).total() == (6 if found else 0)
        found.append([each.grad.cpu() + torch.zeros(each.shape) for each in model.parameters()])
    assert_close(*found, 1e-6)


@everywhere()
@cases("input", "weights")
def test_an_error_in_either_half_is_raised_everywhere_and_the_next_step_works(place, half):
    model, twin = halved(place, mlp(4, 6), V)
    run_pass = Loop._pass

    def failing(self, communicator, worker, during):
        if (worker, during.microbatch, during.half) == (1, 1, half):
            raise ValueError("no luck")
        run_pass(self, communicator, worker, during)

    with mock.patch.object(Loop, "_pass", failing), pytest.raises(Exception, match="no luck"):
        model.step(torch.randn(6, 4), target=torch.randn(6, 4))
    assert_same_state(model, twin)
    steps(model, twin, 6, 4, times=2)


@everywhere(2)
def test_what_waits_for_a_weight_half_is_freed_by_it(place):
    model, _ = halved(place, mlp(4, 3), V[:4] + V[-3:])
    kept, keep = [], halves.Product.keep

    def noting(self, node, grad, **options):
        keep(self, node, grad, **options)
        kept.extend(weakref.ref(each.untyped_storage()) for each in (self.input, self.grad))

    gc.disable()
    try:
        with mock.patch.object(halves.Product, "keep", noting):
            model.step(torch.randn(6, 4), target=torch.randn(6, 4))
        assert kept and not any(each() for each in kept)
    finally:
        gc.enable()
