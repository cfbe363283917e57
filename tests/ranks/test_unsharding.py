"""Sharded weights are gathered ahead, and their gradients summed behind. `no_sync` puts the sums off."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from graphmod.distributed import world
from graphmod.distributed.shard_buckets import ShardBucket
from graphmod.distributed.sharded_tensor import ShardedTensor
from tests.ranks import traffic
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, mlp, place
from tests.support import Function, assert_close, latest_placements
from tests.sweeps import LONG

pytestmark = pytest.mark.usefixtures("float64")

ALL = (0, 1, 2, 3)
SHARDED = {"workers": ALL, "sharding": "gathered"}
HYBRID = SHARDED | {"shards": 2}


@contextlib.contextmanager
def events():
    """A letter for each all-Gather, reduce-Scatter and all-Reduce that is started, and for each Linear that is run."""
    log, held = [], []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.linear and not args[1].is_meta:
                log.append("L")
                held.append(args[1].untyped_storage())
                assert len({each.data_ptr() for each in held if each.nbytes()}) <= 2
            return func(*args, **kwargs or {})

    def noting(letter, function):
        return lambda *args, **kwargs: log.append(letter) or function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardBucket, "start_all_gather", noting("G", ShardBucket.start_all_gather))
        patch.setattr(ShardBucket, "start_reduce_scatter", noting("S", ShardBucket.start_reduce_scatter))
        patch.setattr(dist, "all_reduce", noting("R", dist.all_reduce))
        yield log, Noting(), held


@pytest.mark.parametrize("recomputed", [False, True])
def test_each_gather_starts_a_layer_ahead_and_two_layers_are_held_at_most(recomputed):
    def check():
        seats = [SHARDED | {"span": layer if recomputed else None} for layer in range(4) for _ in range(2)]
        model, twin = place("auto", mlp(6, 4), seats, loss=nn.MSELoss())
        x = torch.randn(8, 6)
        for _ in range(2):
            with events() as (log, noting, held), noting:
                model.step(x, target=x)
            F.mse_loss(twin(x), x).backward()
            assert "".join(log).startswith("GGLGLGLL") and "".join(log).replace("L", "") == "GGGGSGSGSS"
            assert not any(each.nbytes() for each in held)
        assert_same_state(model, twin)
        assert ("Runs again" in model.code) == recomputed

    on_ranks(4, check)


def test_small_weights_share_their_collectives():
    def check():
        net = mlp(6, 16)
        net[6].requires_grad_(False), net[10].bias.requires_grad_(False)
        model, twin = place("auto", net, [SHARDED], loss=nn.MSELoss())
        assert_same_step(model, twin, x := torch.randn(7, 6), target=x)
        assert model.code.count("with_unshard(") == 8

    on_ranks(4, check)


@pytest.mark.parametrize("few", [0, world.FEW])
def test_large_and_uneven_weights_by_both_kinds_of_collective(few):
    """With no peers counted as few, gloo gets the all-gathers and reduce-scatters that an accelerator would."""

    def check():
        net = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 257), nn.Linear(257, 7))
        model, twin = place("auto", net, [HYBRID], 2, loss=nn.MSELoss())
        with pytest.MonkeyPatch.context() as patch, traffic.recorded() as seen:
            patch.setattr(world, "FEW", few)
            for _ in range(2):
                assert_same_step(model, twin, torch.randn(9, 256), target=torch.randn(9, 7))
        seen.assert_cannot_deadlock()
        assert any(name.startswith("reduce_scatter") for name in seen.calls) == (few == 0)

    on_ranks(4, check)


@pytest.mark.parametrize("span", [None, 0] if LONG else [0])
def test_tied_weights_buffers_and_a_graphs_own_weights_are_no_obstacle(span):
    def check():
        table, norm, ids = nn.Embedding(9, 6), nn.BatchNorm1d(6), gm.Input(dtype=torch.int64)
        hidden = (ids >> table >> norm) * nn.Parameter(torch.randn(6)) @ nn.Parameter(torch.randn(6, 6)) >> nn.Tanh()
        graph = gm.Graph(ids, hidden >> (head := nn.Linear(6, 9)))
        head.weight = table.weight
        model, twin = place("auto", graph, [HYBRID | {"span": span}], loss=nn.CrossEntropyLoss())
        assert all(isinstance(each, ShardedTensor) for each in model.parameters())
        x, y = torch.randint(9, (2, 9))
        for _ in range(2):
            assert_same_step(model, twin, x, target=y)
            assert_same_call(model, twin, x)
        assert set(latest_placements(model).values()) == {4}
        model.run(x).backward(torch.ones(9, 9)), twin(x).sum().backward()
        assert_same_state(model, twin)

    on_ranks(4, check)


def test_a_penalty_on_a_gradient_and_a_second_backward():
    def check():
        model, twin = place("auto", mlp(6, 3), [HYBRID, HYBRID, HYBRID | {"span": 0}])
        x = torch.randn(8, 6, requires_grad=True)
        for each in (model, twin):
            total = each(x).square().sum()
            torch.autograd.grad(total, x, create_graph=True)[0].norm().backward(retain_graph=True)
            total.backward()
        assert_same_state(model, twin)

    on_ranks(4, check)


def test_a_weight_that_changed_before_backward_is_refused_as_on_one_device():
    def check():
        model, twin = place("auto", net := mlp(6, 3), [SHARDED])
        x = torch.randn(8, 6)
        for each, layer in [(model, net[2]), (twin, twin[2])]:
            total = each(x).sum()
            with torch.no_grad():
                layer.weight.mul_(2)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                total.backward()
            each.zero_grad()
        assert_same_call(model, twin, x)

    on_ranks(4, check)


def language_model(sparse=False):
    return nn.Sequential(
        nn.Embedding(7, 6, sparse=sparse),
        *mlp(6, 2),
        Function(lambda self, x: x, unused=nn.Linear(4, 4)),
        nn.Linear(6, 7),
    )


def accumulate(model, twin, rows=8, *, step=True, weight=0.5):
    """Each batch has another number of targets that count."""
    x, y = torch.randint(7, (rows,)), torch.randint(7, (rows,))
    y[1 : int(torch.randint(rows, ()))] = -100
    (expected := F.cross_entropy(twin(x), y)).mul(weight).backward()
    if step:
        assert_close(model.step(x, target=y, weight=weight), expected.detach())
    else:
        F.cross_entropy(model(x), y).mul(weight).backward()


SEATS = {
    "replicated": [ALL],
    "paired": [(0, 1), SHARDED | {"workers": (0, 1)}],
    "sharded": [SHARDED],
    "hybrid": [HYBRID],
    "stages": [(0, 1)] * 3 + [HYBRID] + [(3,)] * 4,
}


@pytest.mark.parametrize(
    ("seats", "microbatches", "step"),
    [
        ("replicated", 1, True),
        ("replicated", 1, False),
        ("sharded", 1, False),
        ("hybrid", 1, True),
        ("stages", 2, True),
    ],
)
def test_no_sync_sums_once_at_the_end(seats, microbatches, step):
    def check():
        model, twin = place("auto", language_model(), SEATS[seats], microbatches, loss=nn.CrossEntropyLoss())
        for _ in range(2 if LONG else 1):
            with events() as (log, _, _), model.no_sync():
                for rows in (8, 9):
                    accumulate(model, twin, rows, step=step)
            assert not {"R", "S"}.intersection(log)
            with events() as (log, _, _):
                accumulate(model, twin, step=step)
            assert {"R", "S"}.intersection(log) and (seats != "replicated" or log == ["R"])
            assert {type(each.grad) for each in model.parameters()} <= {torch.Tensor, ShardedTensor, type(None)}
            assert_same_state(model, twin)

    on_ranks(4, check)


def test_no_sync_can_leave_the_reduce_scatters_as_they_are():
    def check():
        model, twin = place("auto", language_model(), [HYBRID], loss=nn.CrossEntropyLoss())
        for _ in range(2):
            with events() as (log, _, _):
                with model.no_sync(sharded=False):
                    accumulate(model, twin)
                assert "S" in log and "R" not in log
                accumulate(model, twin)
            assert log.count("R") == 1
            assert_same_state(model, twin)

    on_ranks(4, check)


def weights_of(module):
    return [each for name, each in module.named_parameters() if "unused" not in name]


def edit_data(module):
    for each in weights_of(module):
        each.grad.data = each.grad.data * 2


# What a loop may do while sums are pending. Each returns something to compare.
MEANWHILE = [
    lambda module: module.zero_grad(),
    lambda module: module.zero_grad(set_to_none=False),
    lambda module: nn.utils.clip_grad_norm_(module.parameters(), 0.1),
    lambda module: torch.optim.AdamW(module.parameters(), fused=True).step(),
    lambda module: torch.optim.SGD(module.parameters(), 0.1, foreach=True).step(),
    lambda module: setattr(weights_of(module)[1], "grad", None),
    lambda module: sum(each.square().sum() for each in weights_of(module)).backward(),
    lambda module: torch.autograd.grad(module(torch.arange(7)).sum(), weights_of(module))[1].tolist(),
    lambda module: [weights_of(module)[1].grad, module.zero_grad()][0].tolist(),
    lambda module: copy.deepcopy(weights_of(module)[1].grad).sum(),
    lambda module: module(torch.arange(1)).sum().backward(),
    edit_data,
]


@pytest.mark.parametrize(
    ("seats", "sharded"), [("replicated", True), ("hybrid", True), ("hybrid", False)] if LONG else [("paired", True)]
)
def test_whatever_comes_before_the_sums_sees_one_devices_gradients(seats, sharded):
    def check():
        model, twin = place("auto", language_model(), SEATS[seats], loss=nn.CrossEntropyLoss())
        for action in MEANWHILE:
            with model.no_sync(sharded=sharded):
                accumulate(model, twin)
                assert repr(weights_of(model)[1].grad) == "UnsummedGradient(float64[6, 6])"
                assert_close(action(model), action(twin))
            accumulate(model, twin)
            assert_same_state(model, twin)

    on_ranks(2 if seats == "paired" else 4, check)


def test_a_write_to_a_gradient_that_was_taken_before_no_sync_is_refused():
    def check():
        model, twin = place("auto", language_model(), SEATS["paired"], loss=nn.CrossEntropyLoss())
        for place_of_weight in (0, 1):  # A replicated one, and a sharded one.
            accumulate(model, twin)
            taken = weights_of(model)[place_of_weight].grad
            with model.no_sync():
                accumulate(model, twin)
                for each in (model, twin):
                    sum(weight.sum() for weight in weights_of(each)).backward()
                accumulate(model, twin)
            accumulate(model, twin)
            assert_same_state(model, twin)
            assert weights_of(model)[place_of_weight].grad is taken
            with model.no_sync():
                accumulate(model, twin)
            torch._foreach_zero_([taken])
            with pytest.raises(gm.GraphError, match="changed while sums were pending"):
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            model.zero_grad(), twin.zero_grad()

    on_ranks(2, check)


def conjugating():
    weight = nn.Parameter(torch.randn(4, 4, dtype=torch.complex128))
    return Function(lambda self, x: (torch.complex(x, x.cos()) @ self.weight.mH).abs(), weight=weight)


@pytest.mark.parametrize(("microbatches", "skip"), [(1, False), (2, True)])
def test_a_gradient_that_autograd_leaves_as_a_lazy_conjugate(microbatches, skip):
    def check():
        net, seats = nn.Sequential(*[conjugating() for _ in range(4)]), [(0,), *SEATS["paired"], (1,)]
        model, twin = place("auto", net, seats, microbatches, loss=nn.CrossEntropyLoss())
        x, y = torch.randn(6, 4), torch.randint(4, (6,))
        for each in (model, twin):
            each(x).sum().backward()
            torch.optim.SGD(each.parameters(), 0.01).step(), each.zero_grad()
        for block in (model.no_sync if skip else contextlib.nullcontext, contextlib.nullcontext):
            with block():
                model.step(x, target=y)
            F.cross_entropy(twin(x), y).backward()
        assert_same_state(model, twin)

    on_ranks(2, check)


def test_no_sync_with_sparse_gradients_hooks_and_ranks_that_disagree():
    def check():
        model, twin = place("auto", net := language_model(sparse=True), [ALL], loss=nn.CrossEntropyLoss())
        with model.no_sync():
            accumulate(model, twin)
            for each in (net, twin):
                each[1].weight.register_hook(lambda grad: grad / grad.norm())
            accumulate(model, twin)
        accumulate(model, twin)
        assert net[0].weight.grad.is_sparse
        for ours, theirs in zip(weights_of(net), weights_of(twin), strict=True):
            assert_close(ours.grad.to_dense(), theirs.grad.to_dense())
        with (
            pytest.raises(gm.PlanError, match=r"out of step.*under no_sync"),
            model.no_sync() if dist.get_rank() else contextlib.nullcontext(),
        ):
            model.step(torch.arange(7), target=torch.arange(7))

    on_ranks(4, check)


def test_in_one_process_no_sync_does_nothing(devices):
    model, twin = place(devices, language_model(), [(0, 1)], loss=nn.CrossEntropyLoss())
    with model.no_sync():
        accumulate(model, twin)
    assert_same_state(model, twin)
