"""What a step costs the host, on models so narrow that their arithmetic is nothing beside it.

python -m benchmarks.host
python -m benchmarks.host --rounds 45 gpt resnet

A step is forward and backward, with two rows and one thread for each rank or worker. Its cost is CPU time, summed over
threads and ranks, so waiting is free. Rivals take turns, and every measurement has processes of its own.
"""

import argparse
import copy
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import graphmod as gm
from benchmarks import workloads
from benchmarks.sync_batch_norm import synchronize_batch_norms
from benchmarks.timing import hardware, in_turn, markdown, ratio
from tests import simdev

RANKS = 2
ROWS = 2  # For each rank or worker.
TOKENS = 8
WORDS = 64
WARM_UP = 5  # Steps of one size, or new sizes, that are left out of the medians.
REPEATS = 3  # Steps in one rival's turn.
HEADER = ("Step", "Compared with", "CPU ms", "Theirs", "Ratio (quartiles)")

Row = tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """A model, its loss, and the whole of a batch."""

    net: nn.Module
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    x: torch.Tensor
    target: torch.Tensor

    def changed(self, change: Callable[[nn.Module], nn.Module]) -> "Job":
        return replace(self, net=change(copy.deepcopy(self.net)))


def gpt(rows: int, checking: bool = False) -> Job:
    net = workloads.GPT(24, words=WORDS, dropout=0.0 if checking else 0.1)
    return Job(net, workloads.token_loss, *tokens(rows, TOKENS))


def tokens(rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(WORDS, (rows, length)), torch.randint(WORDS, (rows, length))


def resnet(rows: int) -> Job:
    images, labels = torch.randn(rows, 3, 32, 32), torch.randint(10, (rows,))
    return Job(workloads.resnet50(2, 10), nn.CrossEntropyLoss(), images, labels)


class Rival:
    """One way to run a job. `backward` returns the loss, and `share` picks the rows that this rank passes to it."""

    def __init__(
        self,
        model: nn.Module,
        backward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        job: Job,
        share: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole,
    ) -> None:
        self.parameters, self.backward, self.share = list(model.parameters()), backward, share
        self.feed(job.x, job.target)

    def feed(self, x: torch.Tensor, target: torch.Tensor) -> None:
        """Use this batch from now on. Cutting out a rank's rows is the loader's work, and is not timed."""
        self.batch = self.share(x), self.share(target)

    def step(self) -> torch.Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        return self.backward(*self.batch)


def pytorch(model: nn.Module, job: Job, share: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole) -> Rival:
    def backward(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        (loss := job.loss(model(x), target)).backward()
        return loss

    return Rival(model, backward, job, share)


def ddp(job: Job) -> Rival:
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(job.net), gradient_as_bucket_view=True)
    return pytorch(model, job, lambda whole: whole.tensor_split(RANKS)[dist.get_rank()])


def graphmod(job: Job, strategy: str = "data", imported: bool = False, **options: Any) -> Rival:
    net = copy.deepcopy(job.net)
    graph = gm.from_module(net, (job.x.cpu(),)) if imported else net
    options |= {"strategy": strategy, "loss": job.loss, "example_target": job.target, "costs": "estimate"}
    model = gm.parallelize(graph, (job.x,), **options)
    return Rival(model, lambda x, target: model.step(x, target=target), job)


# Each contest maps a label to a rival, of which the first is the baseline. `checking` turns dropout off.


def gpt_on_ranks(checking: bool) -> dict[str, Rival]:
    job = gpt(ROWS * RANKS, checking)
    return {"DDP": ddp(job), "GPT, plain module": graphmod(job), "GPT, imported": graphmod(job, imported=True)}


def with_adamw(rival: Rival) -> Rival:
    optimizer, backward = torch.optim.AdamW(rival.parameters, foreach=True), rival.backward

    def step(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        loss = backward(x, target)
        optimizer.step()
        return loss

    rival.backward = step
    return rival


def sharded_gpt_on_ranks(checking: bool) -> dict[str, Rival]:
    """Both gather a block's weights for its forward, and again for its backward."""
    job = gpt(ROWS * RANKS, checking)
    net = copy.deepcopy(job.net)
    for module in [*net.blocks, net]:
        fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)))
    fsdp2 = pytorch(net, job, lambda whole: whole.tensor_split(RANKS)[dist.get_rank()])
    graph = gm.from_module(copy.deepcopy(job.net), (job.x,))
    plan = gm.plan(graph, (job.x,), strategy="data", loss=job.loss, example_target=job.target, costs="estimate")
    nodes = tuple(replace(node, sharding="gathered") for node in plan.nodes)
    model = gm.parallelize(graph, (job.x,), plan=replace(plan, strategy="mixed", nodes=nodes))
    ours = Rival(model, lambda x, target: model.step(x, target=target), job)
    return {"FSDP2": with_adamw(fsdp2), "GPT, imported, with sharded weights and AdamW": with_adamw(ours)}


def per_shard_resnet_on_ranks(checking: bool) -> dict[str, Rival]:
    job = resnet(ROWS * RANKS)
    return {"DDP": ddp(job), "ResNet-50, per-shard statistics": graphmod(job.changed(gm.per_shard_statistics))}


def exact_resnet_on_ranks(checking: bool) -> dict[str, Rival]:
    job = resnet(ROWS * RANKS)
    exact = {
        "ResNet-50, exact BatchNorm": graphmod(job),
        "ResNet-50, exact BatchNorm by hand under DDP": ddp(job.changed(synchronize_batch_norms)),
    }
    return exact if checking else {"DDP": ddp(job), **exact}  # Plain DDP normalises by other statistics.


def gpt_on_one_device(checking: bool) -> dict[str, Rival]:
    job = gpt(ROWS, checking)
    return {
        "The plain model": pytorch(job.net, job),
        "GPT, plain module": graphmod(job, "single", devices=["cpu"]),
        "GPT, imported": graphmod(job, "single", imported=True, devices=["cpu"]),
    }


def resnet_on_one_device(checking: bool) -> dict[str, Rival]:
    job = resnet(ROWS)
    return {"The plain model": pytorch(job.net, job), "ResNet-50": graphmod(job, "single", devices=["cpu"])}


def two_workers(job: Job) -> tuple[Job, Rival, list[str]]:
    """The job with its batch on the first simulated device, `nn.DataParallel` running it, and the devices."""
    devices = simdev.DEVICES[:2]
    job = replace(job, x=job.x.to(devices[0]), target=job.target.to(devices[0]))
    return job, pytorch(nn.DataParallel(copy.deepcopy(job.net).to(devices[0]), devices), job), devices


def gpt_on_workers(checking: bool) -> dict[str, Rival]:
    job, baseline, devices = two_workers(gpt(2 * ROWS, checking))
    return {
        "`nn.DataParallel`": baseline,
        "GPT, plain module": graphmod(job, devices=devices),
        "GPT, imported": graphmod(job, imported=True, devices=devices),
    }


def resnet_on_workers(checking: bool) -> dict[str, Rival]:
    job, baseline, devices = two_workers(resnet(2 * ROWS))
    per_shard = graphmod(job.changed(gm.per_shard_statistics), devices=devices)
    return {"`nn.DataParallel`": baseline, "ResNet-50, per-shard statistics": per_shard}


def summed_over_ranks(value: float) -> float:
    if not dist.is_initialized():
        return value
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64))
    return total.item()


def cpu_seconds(rival: Rival, repeats: int = 1) -> float:
    """The CPU time of a step. The closing all-reduce also starts the ranks' next turn together."""
    start = time.process_time()
    for _ in range(repeats):
        rival.step()
    return summed_over_ranks((time.process_time() - start) / repeats)


def check(contest: Callable[[bool], dict[str, Rival]]) -> None:
    """Rivals must agree on the loss and the gradients' norm. BatchNorm on two rows needs float64 for that."""
    torch.set_default_dtype(torch.float64)
    results = {}
    for label, rival in contest(True).items():
        loss = rival.step().item()
        grads = [each.grad.full_tensor() if hasattr(each, "full_tensor") else each.grad for each in rival.parameters]
        norm = sum(grad.square().sum().item() for grad in grads) ** 0.5
        results[label] = summed_over_ranks(loss), summed_over_ranks(norm)  # DDP's losses are of one rank's rows each.
    torch.set_default_dtype(torch.float32)
    first, expected = next(iter(results.items()))
    for label, found in results.items():
        message = f"the loss and the gradients' norm are {found} for {label!r}, and {expected} for {first!r}"
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, msg=message)


def row(label: str, baseline: str, ours: list[float], theirs: list[float]) -> Row:
    medians = (f"{statistics.median(times) * 1e3:.1f}" for times in (ours, theirs))
    return label, baseline, *medians, ratio(ours, theirs)


@dataclass(frozen=True)
class Findings:
    rows: list[Row]
    first_sizes: list[Row]


def steady(contest: Callable[[bool], dict[str, Rival]], setting: str, rounds: int) -> Findings:
    """Steps of one size, over the baseline's."""
    check(contest)
    rivals = contest(False)
    for rival in rivals.values():
        cpu_seconds(rival, WARM_UP)
    times = in_turn({label: partial(cpu_seconds, rival, REPEATS) for label, rival in rivals.items()}, rounds)
    baseline, *others = rivals
    return Findings([row(f"{setting}: {label}", baseline, times[label], times[baseline]) for label in others], [])


def new_sizes(axis: str, way: str, rounds: int) -> Findings:
    """A step of a size that the model has not seen, over a second step of that size.

    PyTorch's own kernels are slower on a new shape too, which DDP's row shows.
    """
    job = gpt(ROWS * RANKS)
    rival = ddp(job) if way == "under DDP" else graphmod(job, imported=way == "imported")
    cpu_seconds(rival, WARM_UP)
    new, repeated = [], []
    for extra in range(1, WARM_UP + rounds + 1):
        rows, length = job.x.shape
        rival.feed(*(tokens(rows, length + extra) if axis == "length" else tokens(rows + extra, length)))
        new.append(cpu_seconds(rival))
        repeated.append(cpu_seconds(rival))
    label = f"Two ranks, new {axis}: GPT, {way}"
    first_sizes = (label, *(f"{taken:.3f}" for taken in new[:WARM_UP]))
    return Findings([row(label, "The same size again", new[WARM_UP:], repeated[WARM_UP:])], [first_sizes])


def run_here(measure: Callable[[], Findings], simulated: bool = False) -> Findings:
    if simulated:
        simdev.register()
        simdev.shim_data_parallel()
        warnings.filterwarnings("ignore", "PyTorch is not compiled with NCCL")  # nn.DataParallel does without.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    return measure()


def on_ranks(measure: Callable[[], Findings]) -> Findings:
    return gm.launch(run_here, measure, devices=["cpu"] * RANKS)


def in_one_process(measure: Callable[[], Findings], simulated: bool = False) -> Findings:
    """A fresh process, since simulated devices must be registered before any backward pass, and for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run_here, measure, simulated).result()


def cases(rounds: int) -> dict[str, list[Callable[[], Findings]]]:
    def ranks(contest: Callable[[bool], dict[str, Rival]]) -> Callable[[], Findings]:
        return partial(on_ranks, partial(steady, contest, "Two ranks", rounds))

    def sizes(axis: str) -> list[Callable[[], Findings]]:
        ways = "plain module", "imported", "under DDP"
        return [partial(on_ranks, partial(new_sizes, axis, way, rounds)) for way in ways]

    return {
        "gpt": [ranks(gpt_on_ranks)],
        "resnet": [ranks(per_shard_resnet_on_ranks)],
        "exact": [ranks(exact_resnet_on_ranks)],
        "sharded": [ranks(sharded_gpt_on_ranks)],
        "length": sizes("length"),
        "batch": sizes("batch size"),
        "single": [
            partial(in_one_process, partial(steady, contest, '`"single"`', rounds))
            for contest in (gpt_on_one_device, resnet_on_one_device)
        ],
        "workers": [
            partial(in_one_process, partial(steady, contest, "Two workers", rounds), simulated=True)
            for contest in (gpt_on_workers, resnet_on_workers)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases(0))}")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    known = cases(options.rounds)
    if unknown := set(options.cases) - known.keys():
        parser.error(f"unknown case {unknown.pop()!r}: choose from {', '.join(known)}")
    if options.rounds < 2:
        parser.error("quartiles need --rounds of at least 2")
    print(f"{hardware([])}; medians of {options.rounds} rounds\n\n{markdown(HEADER, [])}", flush=True)
    first_sizes = []
    for name in options.cases or known:
        for measure in known[name]:
            findings = measure()
            first_sizes += findings.first_sizes
            for cells in findings.rows:
                print(f"| {' | '.join(cells)} |", flush=True)
    if first_sizes:
        print(f"\nThe first {WARM_UP} new sizes, which those rows leave out, in seconds of CPU time:\n")
        print(markdown(("Step", *(str(count + 1) for count in range(WARM_UP))), first_sizes))


if __name__ == "__main__":
    main()
