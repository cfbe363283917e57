"""Forward and backward of models whose GPU waits for the host: replayed, eager, and with PyTorch's CUDA graphs."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import graphmod as gm
from benchmarks import workloads
from benchmarks.gpu.parts import Context, PartFailed
from benchmarks.gpu.speed import Job, Step, conclude, contest


def inception(context: Context) -> Job:
    net, rows, side = workloads.inception(1 if context.dry_run else 32), 32, 32
    if context.dry_run:  # The stem, one block and the head.
        net, rows, side = nn.Sequential(*net[:2], *net[-3:]), 2, 4
    images = torch.randn(rows, 3, side, side).to(context.device, memory_format=torch.channels_last)
    labels = torch.randint(10, (rows,)).to(context.device)
    return Job(net.to(memory_format=torch.channels_last), nn.CrossEntropyLoss(), images, labels)


def char_rnn(context: Context) -> Job:
    net, rows = (workloads.CharRNN(2, 3), 2) if context.dry_run else (workloads.CharRNN(), 50)
    ids, following = (torch.randint(64, (rows, net.steps)).to(context.device) for _ in range(2))
    return Job(net, workloads.token_loss, ids, following)


JOBS = {"inception": inception, "CharRNN": char_rnn}


def pytorch(job: Job, wrap: Callable[[nn.Module], Callable[..., torch.Tensor]] = lambda net: net) -> Step:
    net = copy.deepcopy(job.net).to(job.x.device)
    model, clear = wrap(net), torch.optim.SGD(net.parameters()).zero_grad

    def step() -> None:
        clear()
        job.loss(model(job.x), job.target).backward()

    return step


def graphmod(job: Job, context: Context, *, replay: bool) -> Step:
    """It is first checked against eager PyTorch, on another batch than it was captured with."""
    net, twin = copy.deepcopy(job.net), copy.deepcopy(job.net).to(job.x.device)
    options = {"strategy": "single", "loss": job.loss, "example_target": job.target, "costs": "estimate"}
    model = gm.parallelize(net, (job.x,), devices=[context.device], replay=replay, **options)
    clear = torch.optim.SGD(model.parameters()).zero_grad

    def step(x: torch.Tensor = job.x) -> None:
        clear()
        model.step(x, target=job.target)

    for x in [job.x] * 4 + [job.x.flip(0)]:
        step(x)
    job.loss(twin(job.x.flip(0)), job.target).backward()
    expected, found = (torch.cat([each.grad.flatten() for each in module.parameters()]) for module in (twin, net))
    if not (error := float((found - expected).norm() / expected.norm())) < 0.03:  # Convolutions are in TF32.
        raise PartFailed(f"the gradients differ from eager PyTorch's by {error:.1e}")
    if not context.dry_run and (notes := [note for note in model.plan.notes if "eplay" in note]):
        raise PartFailed(" ".join(notes))
    return step


def against_eager(context: Context, name: str) -> str:
    torch.manual_seed(0)
    job = JOBS[name](context)
    makers = {"Eager PyTorch": partial(pytorch, job), '`"single"`': partial(graphmod, job, context, replay=False)}
    makers["`replay=True`"] = partial(graphmod, job, context, replay=True)
    return conclude(contest(context, name, makers, [context.device]))


def against_reduce_overhead(context: Context, name: str) -> str:
    """A part of its own, since compiling an unrolled model may take longer than it has."""
    torch.manual_seed(0)
    job, options = JOBS[name](context), {"backend": "eager"} if context.dry_run else {"mode": "reduce-overhead"}
    makers = {'`torch.compile(mode="reduce-overhead")`': partial(pytorch, job, partial(torch.compile, **options))}
    makers["`replay=True`"] = partial(graphmod, job, context, replay=True)
    return conclude(contest(context, f"{name}, against the compiler", makers, [context.device]))
