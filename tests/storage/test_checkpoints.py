"""Checkpoints: what they hold, in any slicing, and what they refuse."""

import copy
import json
import os
import pickle
import random
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import graphmod as gm
from graphmod.distributed.placing import place_weights
from graphmod.distributed.world import current_world
from graphmod.sharding.holdings import Sharding
from graphmod.storage.checkpoints import folder, pieces
from tests.ranks.support import on_ranks
from tests.support import assert_close

SLICINGS = {
    3: {
        "0.weight": Sharding.of((0, 1, 2), 0),
        "1.weight": Sharding.of((2, 0), 1),
        "1.bias": Sharding.of((0, 1, 2), 0),
        "2.weight": Sharding((1,)),
    },
    2: {
        "0.weight": Sharding.of((0, 1), 1),
        "1.weight": Sharding((1,)),
        "1.bias": Sharding((1,)),
        "2.running_mean": Sharding((1,)),
    },
}


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def layers(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(7, 5), nn.Linear(5, 2, dtype=torch.complex64), nn.BatchNorm1d(3), nn.Linear(5, 7), Counter()
    )
    model[3].weight = model[0].weight
    model[2].running_mean.normal_()
    model[4].count = seed
    return model


class Training:
    """Weights sliced in ways that no planner would choose, and gradients that are the same for all slicings."""

    def __init__(self, seed=0, kind=torch.optim.AdamW):
        self.model, world = layers(seed), current_world()
        if world:
            place_weights(self.model, SLICINGS[world.size], world)
        self.named = list(self.model.named_parameters())
        groups = [[own for name, own in self.named if name.endswith(end)] for end in ("weight", "bias")]
        self.optimizer = kind([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.5}], lr=0.1 + seed)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def train(self, steps):
        for _ in range(steps):
            for name, own in self.named:
                grad = torch.randn(own.shape, dtype=own.dtype) * random.random() * np.random.rand()
                if name != "2.bias":  # One parameter is never used.
                    own.grad = torch.zeros_like(own).copy_(grad)
            self.optimizer.step()
            self.scheduler.step()
        return self

    def save(self, path, **extras):
        gm.save_checkpoint(path, self.model, self.optimizer, scheduler=self.scheduler, **extras)

    def load(self, path, **extras):
        return gm.load_checkpoint(path, self.model, self.optimizer, scheduler=self.scheduler, **extras)

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict(), self.scheduler.state_dict()))


def anywhere(size, function):
    return on_ranks(size, function) if size > 1 else [function()]


@pytest.mark.parametrize("first, second", [(1, 3), (3, 1), (3, 2), (2, 3), (1, 1)])
def test_training_goes_on_as_if_unbroken(first, second, tmp_path):
    def start():
        random.seed(0)
        np.random.seed(0)
        return Training().train(2)

    def resume():
        training = Training(seed=5)
        assert training.load(tmp_path / "run") == {"step": 2, "best": [0.5, "<b>"]}
        return gm.gather_state_dict(training.train(2).model)

    expected = start().train(2).model.state_dict()
    anywhere(first, lambda: start().save(tmp_path / "run", step=2, best=[np.float64(0.5), "<b>"]))
    assert len(list(tmp_path.glob("run/data-*/*.distcp"))) == first
    for state in anywhere(second, resume):
        assert list(state) == list(expected) and state["0.weight"].data_ptr() == state["3.weight"].data_ptr()
        assert_close(dict(state), dict(expected), 1e-6)
        layers(9).load_state_dict(state, strict=True)


def test_gathering_can_leave_the_other_ranks_empty_handed():
    first, second = on_ranks(2, lambda: gm.gather_state_dict(Training().model, rank0_only=True))
    assert_close(dict(first), dict(layers().state_dict()), 0)
    assert second == {}


def test_each_rank_gets_its_own_random_state_back(tmp_path):
    def draws():
        training = Training()
        torch.manual_seed(dist.get_rank())
        training.save(tmp_path)
        before = torch.rand(1).item()
        training.load(tmp_path)
        return before, torch.rand(1).item()

    (first, again), (second, too) = on_ranks(2, draws)
    assert first == again != second == too


def test_large_tensors_are_stored_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_BLOCK", 40)
    Training().save(tmp_path)
    assert len(pieces.Reader(next(tmp_path.glob("data-*"))).stored["model.0.weight"].chunks) == 4

    def load():
        (training := Training(seed=1)).load(tmp_path)
        return gm.gather_state_dict(training.model)

    assert_close(dict(on_ranks(3, load)[2]), dict(layers().state_dict()), 0)


def test_further_modules_optimizers_and_generators_are_kept(tmp_path):
    def make():
        model, critic = nn.Linear(2, 2), nn.Embedding(4, 2, sparse=True)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        extras = {"critic": critic, "second": torch.optim.SGD(critic.parameters(), 0.1, momentum=0.9)}
        return model, optimizer, extras | {"noise": torch.Generator(), "scaler": torch.amp.GradScaler("cpu")}

    def step(model, optimizer, extras):
        def closure():
            optimizer.zero_grad()
            extras["second"].zero_grad()
            loss = model(extras["critic"](torch.tensor([1, 3]))).sub(target).pow(4).sum()
            loss.backward()
            return loss

        target = torch.rand(2, generator=extras["noise"])
        optimizer.step(closure)
        extras["second"].step()
        return [model.weight, extras["critic"].weight]

    first, second = make(), make()
    step(*first)
    gm.save_checkpoint(tmp_path, *first[:2], **first[2])
    gm.load_checkpoint(tmp_path, *second[:2], **second[2])
    assert_close(step(*second), step(*first), 0)


@pytest.mark.parametrize("existing", [False, True])
def test_a_kill_at_any_point_leaves_a_whole_checkpoint_or_none(existing, tmp_path):
    """Copying the disk before each step that changes it shows what a kill there would leave."""
    path, snapshots, training = tmp_path / "disk" / "run", [], Training()
    if existing:
        training.save(path, step=0)
    old = training.state()[0]
    training.train(1)

    def watched(original):
        def call(*args, **kwargs):
            snapshots.append(shutil.copytree(path.parent, tmp_path / str(len(snapshots))) / "run")
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        training.save(path, step=1)
    steps = []
    for snapshot in [*snapshots, path]:
        if existing or snapshot.exists():
            steps.append(gm.load_checkpoint(snapshot, model := layers(3))["step"])
            assert_close(dict(model.state_dict()), dict(training.state()[0] if steps[-1] else old), 0)
        training.save(snapshot, step=2)
        assert os.listdir(snapshot.parent) == ["run"] and len(os.listdir(snapshot)) == 2
    assert len(snapshots) > 5 and steps == sorted(steps) and steps[-1] == 1 and (steps[0] == 0) == existing


@pytest.mark.parametrize("existing", [False, True])
def test_a_save_that_stalls_holds_up_only_its_own_checkpoint(existing, tmp_path, monkeypatch):
    model, stalled, resume, commit = layers(), threading.Event(), threading.Event(), folder.commit
    if existing:
        gm.save_checkpoint(tmp_path / "run", model, step=0)

    def stall_once(*args):
        if not stalled.is_set():
            stalled.set()
            resume.wait()
        commit(*args)

    monkeypatch.setattr(folder, "commit", stall_once)
    with ThreadPoolExecutor() as jobs:
        try:
            first = jobs.submit(gm.save_checkpoint, tmp_path / "run", model, step=1)
            assert stalled.wait(60)
            second = jobs.submit(gm.save_checkpoint, tmp_path / "run", model, step=2)
            jobs.submit(gm.save_checkpoint, tmp_path / "other", model, step=3).result(60)
            assert jobs.submit(gm.load_checkpoint, tmp_path / "other", layers()).result(60) == {"step": 3}
            assert not second.done()
        finally:
            resume.set()
    first.result(), second.result()
    assert gm.load_checkpoint(tmp_path / "run", model) == {"step": 2}
    assert sorted(os.listdir(tmp_path)) == ["other", "run"]


def test_a_rank_that_is_killed_while_saving_leaves_the_previous_checkpoint(tmp_path):
    def save_twice():
        (training := Training()).save(tmp_path, step=1)
        if dist.get_rank() == 1:
            os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        training.train(1).save(tmp_path, step=2)

    with pytest.raises(RuntimeError, match=r"rank 1 of 2 .* was killed"):
        gm.launch(save_twice, devices=["cpu", "cpu"])
    model = layers(3)
    assert gm.load_checkpoint(tmp_path, model) == {"step": 1}
    assert_close(dict(model.state_dict()), dict(layers().state_dict()), 0)


def test_a_full_disk_on_one_rank_is_an_error_on_all(tmp_path):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    def save_twice():
        (training := Training()).save(tmp_path, step=1)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
            if dist.get_rank() == 2:
                patch.setattr(os, "fsync", full)
            training.save(tmp_path, step=2)
        return training.load(tmp_path)

    assert on_ranks(3, save_twice) == [{"step": 1}] * 3 and len(os.listdir(tmp_path)) == 2


def assert_refused(training, path, reason, **extras):
    before, generator = training.state(), torch.get_rng_state()
    with pytest.raises(gm.GraphError, match=reason) as caught:
        training.load(path, **extras)
    assert str(path) in str(caught.value) and torch.equal(generator, torch.get_rng_state())
    assert repr(training.state()) == repr(before)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "values.pt"])
@pytest.mark.parametrize("harm", ["is missing", "has 10 bytes", "does not match its checksum"])
def test_a_damaged_file_is_named(name, harm, tmp_path):
    Training().train(1).save(tmp_path)
    content = bytearray((file := next(tmp_path.glob(f"data-*/{name}"))).read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:10] if "bytes" in harm else content)
    if "missing" in harm:
        file.unlink()
    assert_refused(Training(seed=1), tmp_path, f"{name} {harm}")


def test_damage_that_one_rank_finds_is_refused_on_all(tmp_path):
    Training().train(1).save(tmp_path)
    next(tmp_path.glob("data-*/*.distcp")).write_bytes(b"")
    on_ranks(3, lambda: assert_refused(Training(seed=1), tmp_path, "distcp has 0 bytes"))


def test_what_is_no_checkpoint_of_this_version_is_refused(tmp_path):
    training = Training()
    with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
        training.load(tmp_path / "absent")
    assert_refused(training, tmp_path, "it has no graphmod-checkpoint")
    torch.save({}, tmp_path / "weights.pt")
    assert_refused(training, tmp_path / "weights.pt", "it is a file")
    with pytest.raises(gm.GraphError, match="that is a file"):
        training.save(tmp_path / "weights.pt")
    training.save(tmp_path)
    good = json.loads((manifest := tmp_path / folder.MANIFEST).read_text())
    for change in ({"data": "../elsewhere"}, {"files": {}}, {"files": {"../x": [1, 2]}}, {"version": "1"}):
        manifest.write_text(json.dumps(good | change))
        assert_refused(training, tmp_path, "json is damaged")
    manifest.write_text(json.dumps(good | {"version": 2}))
    assert_refused(training, tmp_path, "format version 2")
    (index := tmp_path / good["data"] / ".metadata").write_bytes(pickle.dumps(print))
    good["files"][".metadata"] = folder.checksum(index)
    manifest.write_text(json.dumps(good))
    assert_refused(training, tmp_path, r"names builtins\.print")
    assert torch.load(tmp_path / "weights.pt") == {}


def test_a_checkpoint_of_something_else_is_refused(tmp_path):
    class Fussy(Counter):
        def set_extra_state(self, state):
            raise ValueError("not for me")

    class Wrapper:
        def __init__(self, module):
            self.state_dict, self.load_state_dict = module.state_dict, module.load_state_dict

    Training().train(1).save(tmp_path, counter=Wrapper(Counter()))
    assert_refused(Training(1, torch.optim.SGD), tmp_path, "its optimizer is AdamW, and the one given is SGD")
    assert_refused(Training(1), tmp_path, "no state for noise", noise=torch.Generator())
    assert_refused(Training(1), tmp_path, "counter does not take the state in it", counter=Wrapper(Fussy()))
    (training := Training(1)).model.append(nn.PReLU())
    assert_refused(training, tmp_path, r"'5\.weight' is in the given model, but not in it")
    (training := Training(1)).model[2].running_var = torch.ones(4)
    assert_refused(training, tmp_path, r"'2\.running_var' has the shape \[3\] in it, and \[4\]")
    (training := Training(1)).optimizer.param_groups[1]["params"].pop()
    assert_refused(training, tmp_path, r"it trains 'model\.3\.bias', and the one given does not")
    training.optimizer = torch.optim.AdamW(training.model.parameters())
    assert_refused(training, tmp_path, "other settings for")


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    training = Training()
    with pytest.raises(gm.GraphError, match="schedule holds something that only code could rebuild"):
        training.save(tmp_path / "run", schedule=lambda step: step)
    with pytest.raises(gm.GraphError, match="that is not the model's"):
        gm.save_checkpoint(tmp_path / "run", layers(), training.optimizer)
    with pytest.raises(TypeError, match="takes a path, then the model"):
        gm.save_checkpoint(training.model, tmp_path / "run")
    assert not os.listdir(tmp_path)


def test_an_optimizer_that_is_not_element_wise_goes_on_under_other_slices(tmp_path):
    def factored(seed=0):
        random.seed(0), np.random.seed(0)
        training = Training(seed, kind=torch.optim.Adafactor)
        training.named = training.named[:1]
        return training

    def resume():
        (training := factored(5)).load(tmp_path)
        return gm.gather_state_dict(training.train(2).model)

    expected = factored().train(4).model.state_dict()
    on_ranks(3, lambda: factored().train(2).save(tmp_path))
    assert_close(dict(on_ranks(2, resume)[1]), dict(expected), 1e-6)


def test_a_write_that_fails_inside_a_tensor_gives_the_systems_reason(tmp_path):
    limits, model = resource.getrlimit(resource.RLIMIT_FSIZE), nn.Linear(1000, 1000)
    gm.save_checkpoint(tmp_path, model, step=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            gm.save_checkpoint(tmp_path, model, step=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert gm.load_checkpoint(tmp_path, model) == {"step": 1}
