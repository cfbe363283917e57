"""A training step on several ranks: each strategy against DDP, FSDP2 and `torch.distributed.pipelining`.

python -m benchmarks.ranks
python -m benchmarks.ranks dense_head --devices cuda:0 cuda:1 --batch 256
torchrun --nproc-per-node 8 -m benchmarks.ranks

It uses every GPU if there are several, and otherwise two CPU ranks of one thread each.
"""

import argparse
import copy
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

import graphmod as gm
from benchmarks import workloads
from benchmarks.timing import hardware, parser_for_ranks

STRATEGIES = ("single", "data", "model", "pipeline", "auto")


@dataclass
class Task:
    module: nn.Module
    graph: gm.Graph
    inputs: tuple[torch.Tensor, ...]
    target: torch.Tensor
    halves: list[nn.Module]  # Two pipeline stages, of about equal time.
    blocks: list[nn.Module]  # What FSDP2 gathers at once.


def cross_entropy(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(output.flatten(0, -2), target.flatten())


def chain_task(module: nn.Sequential, x: torch.Tensor, target: torch.Tensor, middle: int) -> Task:
    blocks = [layer for layer in module if list(layer.parameters())]
    return Task(
        module, workloads.as_graph(module, x.shape[1:]), (x,), target, [module[:middle], module[middle:]], blocks
    )


def conv_net(batch: int = 32) -> Task:
    return chain_task(workloads.conv_net(), torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,)), 4)


def dense_head(batch: int = 32) -> Task:
    return chain_task(workloads.dense_head(), torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,)), 11)


def transformer(batch: int = 32) -> Task:
    return chain_task(workloads.transformer(), *torch.randint(1000, (2, batch, 64)), 3)


class Tower(nn.Module):
    """A stage of the two towers: the first passes the other's input on."""

    def __init__(self, tower: nn.Module, head: nn.Module | None) -> None:
        super().__init__()
        self.tower, self.head = tower, head

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> Any:
        return (self.tower(a), b) if self.head is None else self.head(a * self.tower(b))


def two_towers(batch: int = 256) -> Task:
    module, inputs = workloads.TwoTowers(), tuple(torch.randn(2, batch, 1024))
    halves = [Tower(module.left, None), Tower(module.right, module.head)]
    blocks = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return Task(module, workloads.two_towers_graph(module), inputs, torch.randint(10, (batch,)), halves, blocks)


TASKS = {task.__name__: task for task in (conv_net, dense_head, two_towers, transformer)}


@dataclass
class Rival:
    """`backward` accumulates gradients and returns this rank's part of the loss: the parts add up to the whole."""

    module: nn.Module
    backward: Callable[[], Any]
    plan: gm.Plan | None = None

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=0.01)

    def step(self) -> Any:
        self.optimizer.zero_grad()
        loss = self.backward()
        self.optimizer.step()
        return loss


def on_own_rows(module: nn.Module, task: Task) -> Rival:
    *inputs, target = (each.chunk(dist.get_world_size())[dist.get_rank()] for each in (*task.inputs, task.target))

    def backward() -> torch.Tensor:
        (loss := cross_entropy(module(*inputs), target)).backward()
        return loss.detach() / dist.get_world_size()

    return Rival(module, backward)


def ddp(task: Task) -> Rival:
    module = task.module.to(task.target.device)
    return on_own_rows(nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True), task)


def fsdp2(task: Task) -> Rival:
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # Nothing here writes to one.
    mesh = init_device_mesh(task.target.device.type, (dist.get_world_size(),))
    for module in (*task.blocks, task.module):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return on_own_rows(task.module, task)


def pipelining(task: Task, microbatches: int) -> Rival:
    rank, device = dist.get_rank(), task.target.device
    module = task.halves[rank].to(device)
    schedule = Schedule1F1B(PipelineStage(module, rank, 2, device), microbatches, loss_fn=cross_entropy)

    def backward() -> Any:
        losses: list[torch.Tensor] = []
        schedule.step(target=task.target, losses=losses, return_outputs=False) if rank else schedule.step(*task.inputs)
        return sum(loss.detach() for loss in losses) / microbatches

    return Rival(module, backward)


def graphmod(task: Task, strategy: str, **options: Any) -> Rival:
    options |= {"loss": cross_entropy, "example_target": task.target, "optimizer": torch.optim.SGD}
    model = gm.parallelize(task.graph, task.inputs, strategy=strategy, **options)
    return Rival(model, lambda: model.step(*task.inputs, target=task.target) / dist.get_world_size(), model.plan)


def seconds(rival: Rival, repeats: int, device: torch.device) -> float:
    """The time of a step on the slowest rank."""
    dist.all_reduce(torch.zeros(1))
    start = time.perf_counter()
    for _ in range(repeats):
        rival.step()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    dist.all_reduce(taken := torch.tensor((time.perf_counter() - start) / repeats), dist.ReduceOp.MAX)
    return taken.item()


def check_losses(rivals: dict[str, Rival]) -> None:
    """All must train the same model. This also warms them up."""
    losses = torch.tensor([[float(rival.step()) for _ in range(3)] for rival in rivals.values()])
    dist.all_reduce(losses)
    for name, own in zip(rivals, losses, strict=True):
        torch.testing.assert_close(own, losses[0], rtol=1e-3, atol=0, msg=f"{name}'s losses are not DDP's")


def report(rivals: dict[str, Rival], times: dict[str, list[float]]) -> None:
    def speeds(name: str, other: str) -> list[float]:
        return [theirs / ours for ours, theirs in zip(times[name], times[other], strict=True)]

    median = {name: statistics.median(taken) for name, taken in times.items()}
    print(f"  {'':16}{'step':>10}   speed against DDP      predicted")
    for name, rival in rivals.items():
        low, middle, high = statistics.quantiles(speeds(name, "DDP"))
        line = f"  {name:16}{median[name] * 1e3:7.1f} ms   {middle:.2f} ({low:.2f} to {high:.2f})"
        if rival.plan and rival.plan.step_time:
            line += f"  {rival.plan.step_time * 1e3:7.1f} ms ({rival.plan.step_time / median[name] - 1:+.0%})"
        print(line)
    theirs = [name for name, rival in rivals.items() if rival.plan is None]
    named = [name for name in rivals if name in STRATEGIES and name != "auto"]
    for title, names in (("PyTorch's fastest", theirs), ("the best named strategy", named)):
        if "auto" in rivals and names:
            best = min(names, key=median.__getitem__)
            print(f"  auto's speed against {title}, {best}: {statistics.median(speeds('auto', best)):.2f}")


def run(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    on_host = dist.get_backend() == "gloo"
    device = torch.device("cpu" if on_host else torch.accelerator.current_device_index())
    makers: dict[str, Callable[[Task], Rival]] = {"DDP": ddp, "FSDP2": fsdp2}
    for count in (2, 4, 8) if dist.get_world_size() == 2 else ():
        makers[f"pipelining, {count}"] = lambda task, count=count: pipelining(task, count)
    makers |= {name: lambda task, name=name: graphmod(task, name) for name in STRATEGIES}
    if options.only:
        makers = {name: make for name, make in makers.items() if name.split(",")[0] in ("DDP", *options.only)}
    if options.compile:
        makers["auto, compiled"] = lambda task: graphmod(task, "auto", compile=True)
    if dist.get_rank() == 0:
        print(f"{hardware([str(device)])}; {dist.get_world_size()} ranks of one thread; {options.rounds} rounds")
    for name in options.tasks or TASKS:
        torch.manual_seed(0)
        task = TASKS[name](*[options.batch] * bool(options.batch))
        task.inputs, task.target = tuple(each.to(device) for each in task.inputs), task.target.to(device)
        rivals = {each: make(copy.deepcopy(task)) for each, make in makers.items()}
        check_losses(rivals)
        repeats = max(1, round(0.2 / seconds(rivals["DDP"], 2, device)))
        times: dict[str, list[float]] = {each: [] for each in rivals}
        for turn in range(options.rounds):
            for each in itertools.islice(itertools.cycle(rivals), turn, turn + len(rivals)):
                times[each].append(seconds(rivals[each], repeats, device))
        if dist.get_rank() == 0:
            print(f"\n{name}, batch {len(task.target)}")
            report(rivals, times)
            if options.plans and "auto" in rivals:
                print(rivals["auto"].plan)


def main() -> None:
    parser = parser_for_ranks(__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--only", nargs="+", choices=["FSDP2", "pipelining", *STRATEGIES], help="to time beside DDP")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="also time the automatic plan with compile=True")
    parser.add_argument("--plans", action="store_true", help="print the automatic plans")
    options = parser.parse_args()
    if unknown := set(options.tasks) - TASKS.keys():
        parser.error(f"unknown task {unknown.pop()!r}")
    gm.launch(run, options, devices=options.devices)


if __name__ == "__main__":
    main()
