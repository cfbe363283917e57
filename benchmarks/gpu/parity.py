"""Training on real ranks under each strategy, with every number compared to plain PyTorch's on the CPU."""

import copy
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import graphmod as gm
from benchmarks.gpu.parts import Context, PartFailed

FEATURES, CLASSES = 6, 4
MAX_NORM = 0.25


def with_batch_norm() -> nn.Module:
    first = nn.Linear(FEATURES, 12), nn.BatchNorm1d(12), nn.Tanh()
    return nn.Sequential(*first, nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, CLASSES))


def with_tied_weights() -> nn.Module:
    """One layer is used first and last, so that it is in two stages, and a skip crosses the stages between."""
    x, tied = gm.Input(FEATURES), nn.Linear(FEATURES, FEATURES)
    early = x >> tied >> nn.Tanh()
    late = early >> nn.Linear(FEATURES, 12) >> nn.Tanh() >> nn.Linear(12, FEATURES)
    return gm.Graph(x, (early + late) >> tied >> nn.Linear(FEATURES, CLASSES))


def with_heavy_weights() -> nn.Module:
    hidden = [module for _ in range(3) for module in (nn.Linear(128, 128), nn.Tanh())]
    return nn.Sequential(nn.Linear(FEATURES, 128), *hidden, nn.Linear(128, CLASSES))


@dataclass(frozen=True)
class Case:
    title: str
    build: Callable[[], nn.Module]
    strategy: str
    sharded: bool = False


MODELS = {"BatchNorm": with_batch_norm, "tied weights": with_tied_weights}
STRATEGIES = ("single", "data", "model", "pipeline", "auto")
CASES = [
    *(Case(f"{name}, {strategy}", build, strategy) for name, build in MODELS.items() for strategy in STRATEGIES),
    *(Case(f"tied weights, {strategy}", with_tied_weights, strategy) for strategy in ("tensor", "sequence")),
    Case("sharded weights, data", with_heavy_weights, "data", sharded=True),
]


def assert_same(what: str, found: Any, expected: Any) -> None:
    tolerances = {"rtol": 1e-7, "atol": 1e-9}
    torch.testing.assert_close(found, expected, **tolerances, check_device=False, msg=lambda text: f"{what}: {text}")


def parallelize(case: Case, net: nn.Module, example: torch.Tensor) -> gm.ParallelModel:
    options: dict[str, Any] = {"strategy": case.strategy, "loss": nn.CrossEntropyLoss(), "costs": "estimate"}
    if case.sharded:  # Leave too little memory for whole weights.
        whole = max(forecast.peak_bytes for forecast in gm.plan(net, (example,), **options).forecasts)
        options["memory"] = whole - sum(parameter.nbytes for parameter in net.parameters())
    model = gm.parallelize(net, (example,), **options)
    if case.sharded and not any(node.sharding for node in model.plan.nodes):
        raise AssertionError(f"the plan shards no weight:\n{model.plan}")
    return model


def train(case: Case, context: Context) -> None:
    torch.manual_seed(0)
    net, usual = case.build(), 4 * dist.get_world_size()
    reference = copy.deepcopy(net)
    model = parallelize(case, net, torch.randn(usual, FEATURES, device=context.device))
    optimizer, reference_optimizer = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, reference))
    # Steps of one size reach the steady path. Then come uneven shards, and from three ranks up, an empty one.
    sizes = [usual, usual, usual, usual, usual - 1, 2, usual]
    data = torch.Generator().manual_seed(1)
    batches = [
        (torch.randn(rows, FEATURES, generator=data), torch.randint(CLASSES, (rows,), generator=data)) for rows in sizes
    ]

    def step(x: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, ...]:
        optimizer.zero_grad()
        x = x.clone().requires_grad_()
        loss = model.step(x, target=target)
        norm = model.clip_grad_norm_(MAX_NORM)
        optimizer.step()
        return loss, x.grad, norm

    # Nothing is copied or compared between steps. That would make the host wait, and so hide a race.
    *earlier, last = [(x.to(context.device), target.to(context.device)) for x, target in batches]
    results = [step(*batch) for batch in earlier]
    path = context.folder / f"checkpoint-{CASES.index(case)}"
    gm.save_checkpoint(path, model, optimizer)
    step(*last)  # Loading must undo this step, in the weights and in the momentum.
    gm.load_checkpoint(path, model, optimizer)
    results.append(step(*last))
    state = gm.gather_state_dict(model)

    # No collective follows, so a rank that finds a difference leaves no other waiting.
    for index, ((x, target), found) in enumerate(zip(batches, results, strict=True)):
        reference_optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(reference(x.requires_grad_()), target)).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
        reference_optimizer.step()
        assert_same(f"loss, input gradient and norm in step {index}, of {len(x)} rows", found, (loss, x.grad, norm))
    assert_same("weights and buffers", dict(state), dict(reference.state_dict()))


def run(context: Context) -> str:
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    cases, failed = CASES[::2] if context.dry_run else CASES, []  # Every other case still has each strategy and model.
    for case in cases:
        start, holds = time.perf_counter(), True
        context.say(f"{case.title} ...")  # Before it runs, so that a hang has a name.
        try:
            train(case, context)
        except Exception:
            holds = False
            print(f"On rank {context.rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        dist.all_reduce(decision := torch.tensor(int(holds)), dist.ReduceOp.MIN)
        context.say(f"    {'holds' if decision else 'FAILS'} ({time.perf_counter() - start:.1f} s)")
        if not decision:
            failed.append(case.title)
    if failed:
        raise PartFailed(f"{len(failed)} of {len(cases)} cases fail: {'; '.join(failed)}")
    return f"{len(cases)} cases equal plain PyTorch"
