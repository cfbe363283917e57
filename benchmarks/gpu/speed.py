"""The time, host waits and peak memory of a training step under bfloat16 autocast, beside PyTorch's own ways."""

import copy
import gc
import statistics
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import graphmod as gm
from benchmarks import workloads
from benchmarks.gpu.parts import Context, PartFailed
from benchmarks.timing import in_turn, ratio, seconds

Step = Callable[[], None]


@dataclass(frozen=True)
class Job:
    """A model on the CPU, its loss, and the whole of a batch on this process's device."""

    net: nn.Module
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    x: torch.Tensor
    target: torch.Tensor


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16)


def resnet50(context: Context, shards: int) -> Job:
    net, rows, side = workloads.resnet50(2 if context.dry_run else 64), 64, 224
    if context.dry_run:  # The stem, one block and a head.
        net, rows, side = nn.Sequential(*net[:5], *net[-3:-1], nn.Linear(8, 10)), 2, 8
    images = torch.randn(rows * shards, 3, side, side).to(context.device, memory_format=torch.channels_last)
    labels = torch.randint(10, (len(images),)).to(context.device)
    return Job(net.to(memory_format=torch.channels_last), nn.CrossEntropyLoss(), images, labels)


def gpt(context: Context, shards: int) -> Job:
    net, rows, length = (workloads.GPT(8, 1, 2, words=64), 2, 4) if context.dry_run else (workloads.GPT(), 8, 1024)
    ids, following = (torch.randint(net.head.out_features, (rows * shards, length)) for _ in range(2))
    return Job(net, workloads.token_loss, ids.to(context.device), following.to(context.device))


JOBS = {"ResNet-50": resnet50, "GPT": gpt}


def training_step(model: nn.Module, backward: Callable[[], object]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pytorch(job: Job, wrap: Callable[[nn.Module], nn.Module] = lambda net: net) -> Step:
    model, x, target = wrap(copy.deepcopy(job.net).to(job.x.device)), job.x, job.target
    if dist.is_initialized():
        x, target = (whole.chunk(dist.get_world_size())[dist.get_rank()] for whole in (x, target))

    def backward() -> None:
        with autocast(x.device):
            loss = job.loss(model(x), target)
        loss.backward()

    return training_step(model, backward)


def ddp(net: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)


def ddp_with_sync_batch_norm(net: nn.Module) -> nn.Module:
    return ddp(nn.SyncBatchNorm.convert_sync_batchnorm(net))


class KeepAutocast(nn.Module):
    """The threads of `nn.DataParallel` turn autocast on, but with float16 whatever the caller chose."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with autocast(x.device):
            return self.net(x)


def graphmod(job: Job, prepare: Callable[[nn.Module], nn.Module] = lambda net: net, **options: Any) -> Step:
    graph = prepare(copy.deepcopy(job.net))
    model = gm.parallelize(graph, (job.x,), loss=job.loss, example_target=job.target, costs="estimate", **options)

    def backward() -> None:
        with autocast(job.x.device):
            model.step(job.x, target=job.target)

    return training_step(model, backward)


def data_parallel_rivals(name: str, job: Job, **options: Any) -> dict[str, Callable[[], Step]]:
    split = partial(graphmod, job, strategy="data", **options)
    if name == "GPT":
        imported = partial(gm.from_module, example=(job.x[:2, :32].cpu(),))
        return {'`"data"`': split, '`"data"`, imported': partial(split, imported)}
    return {'`"data"`, per-shard statistics': partial(split, gm.per_shard_statistics), '`"data"`, exact': split}


def largest_over_ranks(value: float) -> float:
    if not dist.is_initialized():
        return value
    dist.all_reduce(largest := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return largest.item()


def host_waits(step: Step) -> int:
    """How often one step makes the host wait, as far as CUDA's debug mode sees."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(warning.message) for warning in caught)


def warmed_up(make: Callable[[], Step], devices: list[str], steps: int) -> tuple[Step, tuple[str, str]]:
    """A rival after `steps` steps, with the host waits of the next and its peak GiB on the fullest device."""
    gpus = [device for device in dict.fromkeys(devices) if device != "cpu"]
    gc.collect()
    others = [torch.cuda.memory_allocated(gpu) for gpu in gpus]  # The earlier rivals, and the batch.
    seconds(step := make(), steps, devices)
    if not gpus:
        return step, ("-", "-")
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    waits = host_waits(step)
    peak = max(torch.cuda.max_memory_allocated(gpu) - held for gpu, held in zip(gpus, others, strict=True))
    return step, (f"{largest_over_ranks(waits):.0f}", f"{largest_over_ranks(peak) / 2**30:.2f}")


def contest(context: Context, title: str, makers: dict[str, Callable[[], Step]], devices: list[str]) -> list[str]:
    """Report a row for each rival, with its time over the first's. Returns the labels of those that failed."""
    warm_up, rounds, repeats = (1, 2, 1) if context.dry_run else (4, 5, 3)
    steps, counts = {}, {}
    for label, make in makers.items():
        try:
            steps[label], counts[label] = warmed_up(make, devices, warm_up)
        except Exception:
            print(f"{title}, {label}: {traceback.format_exc()}", file=sys.stderr, flush=True)

    def slowest(step: Step) -> float:
        return largest_over_ranks(seconds(step, repeats, devices))

    times = in_turn({label: partial(slowest, step) for label, step in steps.items()}, rounds)
    baseline = times.get(next(iter(makers)))
    for label, taken in times.items():
        over_first = ratio(taken, baseline) if baseline else "-"
        context.report(title, label, f"{statistics.median(taken) * 1e3:.1f}", over_first, *counts[label])
    return [label for label in makers if label not in steps]


def conclude(failed: list[str]) -> str:
    if failed:
        raise PartFailed(f"could not run {'; '.join(failed)}")
    return "measured"


def on_ranks(context: Context, name: str) -> str:
    torch.manual_seed(0)
    job = JOBS[name](context, ranks := dist.get_world_size())
    makers = {"DDP": partial(pytorch, job, ddp)}
    if name == "ResNet-50" and not context.dry_run:  # SyncBatchNorm has no CPU kernels.
        makers["DDP, `SyncBatchNorm`"] = partial(pytorch, job, ddp_with_sync_batch_norm)
    makers |= data_parallel_rivals(name, job)
    return conclude(contest(context, f"{name}, {ranks} ranks", makers, [context.device]))


def in_one_process(context: Context, name: str) -> str:
    torch.manual_seed(0)
    job, one = JOBS[name](context, 1), [context.device]
    makers = {"Plain PyTorch": partial(pytorch, job)}
    makers['`"single"`'] = partial(graphmod, job, strategy="single", devices=one)
    failed = contest(context, f"{name}, one device", makers, one)

    devices = [f"cuda:{index}" for index in range(context.gpus)] if context.gpus > 1 else one * 2
    job = JOBS[name](context, len(devices))
    # With no GPU, nn.DataParallel ignores its devices and calls the module.
    makers = {"`nn.DataParallel`": partial(pytorch, job, lambda net: nn.DataParallel(KeepAutocast(net), devices))}
    makers |= data_parallel_rivals(name, job, devices=devices)
    return conclude(failed + contest(context, f"{name}, {len(devices)} workers", makers, devices))
