"""Whole training runs across ranks: their data, their checkpoints and their errors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import graphmod as gm
from graphmod.distributed.sharded_tensor import ShardedTensor, whole_of
from tests.ranks.support import on_ranks
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float64")
OPTIONS = {"loss": nn.CrossEntropyLoss(), "costs": "estimate"}


def declare():
    x = gm.Input((), dtype=torch.long)
    table, head = nn.Embedding(11, 7), nn.Linear(7, 11)
    head.weight = table.weight
    return gm.Graph(x, x >> table >> nn.Linear(7, 9) >> nn.BatchNorm1d(9) >> nn.Tanh() >> nn.Linear(9, 7) >> head)


def samples():
    return TensorDataset(torch.arange(10), torch.arange(10).flip(0))


@pytest.mark.parametrize("strategy", ["data", "pipeline"])
def test_ten_samples_in_batches_of_four_are_each_used_once_by_four_ranks(strategy):
    def epoch():
        graph = nn.Sequential(nn.Embedding(10, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 10))
        if not dist.is_initialized():
            functional.cross_entropy(graph(samples()[:][0]), samples()[:][1], reduction="sum").backward()
            return {name: each.grad for name, each in graph.named_parameters()}
        model = gm.parallelize(graph, (torch.arange(4),), strategy=strategy, **OPTIONS)
        for x, y in model.loader(samples(), batch_size=4, shuffle=True):
            model.step(x, target=y, weight=len(x))
        assert isinstance(graph[0].weight, ShardedTensor) == (strategy == "pipeline")
        return whole_of({name: each.grad for name, each in model.named_parameters()})

    results, expected = on_ranks(4, epoch), epoch()
    for grads in results:
        assert_close(grads, expected)


def train(path, strategy, stop):
    """Up to `stop` steps of three epochs, from the checkpoint if there is one. With no strategy, in plain PyTorch."""
    graph = declare()
    devices = "auto" if dist.is_initialized() else "cpu"
    model = gm.parallelize(graph, (torch.arange(4),), devices=devices, strategy=strategy or "single", **OPTIONS)
    optimizer, loader = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3), model.loader(samples(), 4, shuffle=True)
    extras = {"loader": loader, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}
    step = gm.load_checkpoint(path, model, optimizer, **extras)["step"] if path.exists() else 0
    while True:
        for x, y in loader:
            optimizer.zero_grad()
            model.step(x, target=y) if strategy else functional.cross_entropy(graph(x), y).backward()
            optimizer.step()
            extras["scheduler"].step()
            if (step := step + 1) == stop:
                gm.save_checkpoint(path, model, optimizer, step=step, **extras)
                return gm.gather_state_dict(model)


def test_one_run_goes_on_under_other_plans_and_numbers_of_ranks(tmp_path):
    path = tmp_path / "run"
    on_ranks(4, train, path, "data", 2)
    torch.manual_seed(1)
    on_ranks(3, train, path, "model", 3)
    train(path, "single", 5)
    on_ranks(2, train, path, "single", 6)
    states = on_ranks(2, train, path, "pipeline", 8)
    torch.manual_seed(0)
    expected = train(tmp_path / "unbroken", None, 8)
    gm.load_checkpoint(path, plain := declare())
    for state in (*states, plain.state_dict()):
        assert_close(dict(state), dict(expected))
        declare().load_state_dict(state, strict=True)


def test_a_checkpoint_from_four_devices_loads_on_one_cpu_and_on_ranks(workers, tmp_path):
    model = gm.parallelize(declare(), (torch.arange(4),), devices=workers(4), strategy="model", **OPTIONS)
    optimizer = torch.optim.Adam(model.parameters())
    model.step(*samples()[:][:1], target=samples()[:][1])
    optimizer.step()
    gm.save_checkpoint(tmp_path, model, optimizer)
    expected = gm.gather_state_dict(model)
    assert len({each.device for each in model.parameters()}) > 1 or len(set(workers(4))) == 1
    assert expected.keys() == declare().state_dict().keys() and all(each.is_cpu for each in expected.values())
    gm.load_checkpoint(tmp_path, plain := declare(), again := torch.optim.Adam(plain.parameters()))
    assert_close(dict(plain.state_dict()), dict(expected), 0)
    assert_close(again.state_dict()["state"], optimizer.state_dict()["state"], 0)

    def load():
        gm.load_checkpoint(tmp_path, model := gm.parallelize(declare(), (torch.arange(4),), strategy="data", **OPTIONS))
        return gm.gather_state_dict(model)

    assert_close(dict(on_ranks(2, load)[1]), dict(expected), 0)


def test_an_error_in_one_replica_names_its_node_and_rank_and_the_next_job_works():
    def step(tokens):
        x = gm.Input((), dtype=torch.long)
        graph = gm.Graph(x, (x >> nn.Embedding(5, 3)).annotate(name="words") >> nn.Linear(3, 5))
        model = gm.parallelize(graph, (torch.arange(4),), strategy="data", **OPTIONS)
        return model.step(torch.tensor(tokens), target=torch.arange(4))

    with pytest.raises(IndexError, match=r"(?s)'words'.*on rank 1 of 2"):
        gm.launch(step, [0, 1, 2, 99], devices=["cpu", "cpu"])
    assert on_ranks(2, step, [0, 1, 2, 3])[0].isfinite()


@pytest.mark.parametrize("action", [gm.gather_state_dict, gm.save_checkpoint, gm.load_checkpoint])
def test_what_only_one_rank_does_is_an_error_and_not_a_hang(action, tmp_path):
    def check():
        model = gm.parallelize(declare(), (torch.arange(4),), strategy="data", **OPTIONS)
        arguments = (model,) if action is gm.gather_state_dict else (tmp_path, model)
        for other in (lambda: model(torch.arange(4)), lambda: list(model.loader(samples(), 4))):
            with pytest.raises(gm.PlanError, match=f"out of step: rank 0 is in {action.__name__}"):
                other() if dist.get_rank() else action(*arguments)

    on_ranks(2, check)
