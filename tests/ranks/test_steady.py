"""Steps that ranks have made before: what they cost, in counts, and what happens when something changes or fails."""

import collections
import copy
import os
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import graphmod as gm
from benchmarks import workloads
from tests.ranks import traffic
from tests.ranks.support import on_ranks
from tests.scheduled import assert_same_call, assert_same_state, assert_same_step, everyones, mlp, place
from tests.support import Function, assert_close, latest_placements
from tests.sweeps import some

pytestmark = pytest.mark.usefixtures("float64")


def gpt(imported=False):
    net, x = workloads.GPT(24, 4, words=64), torch.randint(64, (2 * dist.get_world_size(), 8))
    return gm.from_module(net, (x,)) if imported else net, x, x.roll(1, 1), workloads.token_loss


def resnet(per_shard):
    net = nn.Sequential(*workloads.resnet50(2, 10)[:6], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    rows = 2 * dist.get_world_size()
    net = gm.per_shard_statistics(net) if per_shard else net
    return net, torch.randn(rows, 3, 16, 16), torch.randint(10, (rows,)), nn.CrossEntropyLoss()


JOBS = {
    "gpt": gpt,
    "imported": lambda: gpt(imported=True),
    "per shard": lambda: resnet(True),
    "exact": lambda: resnet(False),
}


def steady(job, strategy="data", **options):
    net, x, target, loss = job
    model = gm.parallelize(net, (x,), strategy=strategy, loss=loss, costs="estimate", **options)
    for _ in range(2):
        model.step(x, target=target)
    return lambda: (model.zero_grad(), model.step(x, target=target))


def calls_of_a_step(step):
    def refuse(*args, **kwargs):
        raise AssertionError("a steady step has pickled something")

    with traffic.recorded() as seen, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pickle, "dumps", refuse)
        step()
    seen.assert_cannot_deadlock()
    return collections.Counter(seen.calls)


@pytest.mark.parametrize("size", some([4, 2]))
@pytest.mark.long
def test_the_calls_of_a_data_parallel_step_do_not_grow_with_the_ranks(size):
    def count():
        return {name: calls_of_a_step(steady(JOBS[name]())) for name in ("gpt", "per shard", "exact")}

    plain = {"all_to_all_single": 1, "all_reduce": 1}  # The vote, and the one bucket, with the loss in it.
    layers = 8
    assert on_ranks(size, count) == size * [
        {"gpt": plain, "per shard": plain | {"broadcast": 1}, "exact": plain | {"all_to_all_single": 1 + 2 * layers}}
    ]


def test_a_steady_pipeline_sends_nothing_but_batches_of_tensors():
    def count():
        job = mlp(8, 4), torch.randn(8, 8), torch.randn(8, 8), nn.MSELoss()
        return calls_of_a_step(steady(job, "pipeline", microbatches=4)), calls_of_a_step(steady(job, "model"))

    for pipeline, one_batch in on_ranks(2, count):
        assert pipeline == {"all_to_all_single": 2, "batch_isend_irecv": 5}  # Three of them both send and receive.
        assert one_batch == {"all_to_all_single": 2, "batch_isend_irecv": 2}


def python_calls(step):
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(event == "call"))
    try:
        step()
    finally:
        sys.setprofile(None)
    return sum(entered)


@pytest.mark.parametrize("name", some(["gpt", "imported", "per shard"]))
def test_a_step_enters_about_as_many_python_functions_as_under_ddp(name):
    def count():
        job = JOBS[name]()
        if name == "per shard":
            job = gm.per_shard_statistics(workloads.resnet50(2, 10)), torch.randn(4, 3, 32, 32), *job[2:]
        else:
            net = workloads.GPT(24, words=64)
            job = gm.from_module(net, (job[1],)) if name == "imported" else net, *job[1:]
        _, x, target, loss = job
        ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(job[0] if name == "per shard" else net))

        def theirs():
            loss(ddp(x[:2]), target[:2]).backward()

        theirs(), theirs()
        model = gm.parallelize(job[0], (x,), strategy="data", loss=loss, costs="estimate")
        for _ in range(2):
            model.step(x, target=target), model.zero_grad()
        return python_calls(lambda: model.step(x, target=target)), python_calls(theirs)

    for ours, theirs in on_ranks(2, count):
        assert ours < theirs + 250  # A step has some 500 of its own, and skips more the larger the model is.


def test_a_switch_that_flips_on_one_rank_after_many_steps_is_caught():
    def run():
        mixer = Function(lambda x: x.flip(0) if os.environ.get("MIX_ROWS") else x.flip(1))
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mixer, nn.BatchNorm1d(4))
        model, twin = place("auto", net, [(0, 1)], loss=nn.MSELoss())
        for _ in range(3):
            assert_same_step(model, twin, torch.randn(6, 4), target=torch.randn(6, 4))
        assert "'2' (Function) is watched" in model.code
        x, target = torch.randn(6, 4), torch.randn(6, 4)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MIX_ROWS", "1")
            (expected := F.mse_loss(twin(x), target)).backward()
            if dist.get_rank() == 1:  # It runs whole on rank 0.
                patch.delenv("MIX_ROWS")
            assert_close(model.step(x, target=target), expected.detach())
        assert_same_state(model, twin)

    on_ranks(2, run)


def test_a_setting_that_one_rank_replaces_by_its_equal_changes_nothing():
    def run():
        scaled = Function(lambda self, x: x * self.options["scale"], options={"scale": 2.0})
        model, twin = place(
            "auto", nn.Sequential(nn.Linear(4, 4), scaled, nn.BatchNorm1d(4)), [(0, 1)], loss=nn.MSELoss()
        )
        for step in range(7):
            if step in (2, 5) and dist.get_rank() == step % 2:
                scaled.options["scale"] = float("2.0")
                model.module[0].weight.data = model.module[0].weight.data.clone()
            assert_same_step(model, twin, torch.randn(6, 4), target=torch.randn(6, 4))
        assert set(latest_placements(model).values()) == {2}

    on_ranks(2, run)


@pytest.mark.parametrize("meshes", [[(0, 1)], [(0,), (1,)]])
def test_different_inputs_are_noticed_in_a_steady_step_before_anything_changes(meshes):
    def run():
        model, twin = place("auto", nn.Sequential(nn.BatchNorm1d(4), mlp()), meshes, loss=nn.MSELoss())
        x, target = torch.randn(6, 4), torch.randn(6, 4)
        for _ in range(3):
            assert_same_step(model, twin, x, target=target)
        with pytest.raises(gm.PlanError, match="different values for input 'target'"):
            model.step(x.clone().requires_grad_(), target=target + dist.get_rank(), return_output=True)
        assert_same_state(model, twin)
        assert_same_step(model, twin, x, target=target)

    on_ranks(2, run)


def test_ranks_go_on_after_an_error_that_all_meet_in_a_steady_step():
    def run():
        model, twin = place("auto", nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4)), [(0, 1)], loss=nn.MSELoss())
        x, target = torch.randint(5, (6,)), torch.randn(6, 4)
        for _ in range(3):
            assert_same_step(model, twin, x, target=target)
        with pytest.raises(IndexError):
            model.step(x + 9, target=target, return_output=True)
        assert_same_step(model, twin, x, target=target)

    on_ranks(2, run)


def test_an_error_on_one_rank_in_a_steady_step_ends_the_job_with_its_cause():
    def train():
        model = gm.parallelize(nn.Sequential(nn.Embedding(5, 4)), strategy="data", loss=nn.MSELoss(), costs="estimate")
        for last in (0, 0, 0, 9):
            model.step(torch.tensor([1, 2, 3, last]), target=torch.zeros(4, 4))

    with pytest.raises(IndexError) as caught:
        gm.launch(train, devices=["cpu", "cpu"])
    assert "node '0'" in (notes := "".join(caught.value.__notes__)) and "rank 1" in notes


def test_ranks_that_differentiate_different_outputs_get_an_error():
    def run():
        x = gm.Input(4)
        model, twin = place("auto", gm.Graph(x, [x >> nn.Linear(4, 2), x >> nn.Linear(4, 2)]), [(0, 1)])
        with pytest.raises(gm.PlanError, match="different outputs"):
            model(batch := torch.randn(6, 4))[dist.get_rank()].sum().backward()
        assert_same_call(model, twin, batch)

    on_ranks(2, run)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_gradient_that_comes_on_some_steady_steps_only(microbatches):
    def run():
        x = gm.Input(4)
        trunk = (x >> nn.Linear(4, 4)).annotate(name="trunk")
        heads = [(trunk >> nn.Linear(4, 2)).annotate(name=name) for name in ("left", "right")]
        model, twin = place("auto", gm.Graph(x, heads), {"trunk": (0,), "left": (1,), "right": (0, 1)}, microbatches)
        for head in (0, 1, 0, 0, 1, 1):
            batch = torch.randn(6, 4)
            for each in (model, twin):
                each.zero_grad()
                each(batch)[head].square().sum().backward()
            assert_same_state(model, twin)

    on_ranks(2, run)


def test_dropout_gives_the_same_masks_under_the_guard_and_without_it():
    def run():
        block = Function(lambda self, x: self.drop(x) + self.drop(x), drop=nn.Dropout())
        model, _ = place("auto", nn.Sequential(block, nn.Dropout()), [(0, 1)])
        outputs = []
        for _ in range(3):
            torch.manual_seed(0)
            outputs.append(model(torch.ones(4, 64)))
        assert torch.equal(outputs[0], outputs[2]) and len(outputs[0].unique(dim=0)) == 4
        assert len({float(each) for each in everyones([torch.rand(())])}) == 1

    on_ranks(2, run)
