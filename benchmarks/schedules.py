"""A pipeline's step on several ranks: graphmod's schedules against those of `torch.distributed.pipelining`.

python -m benchmarks.schedules
python -m benchmarks.schedules transformer --microbatches 8 --devices cuda:0 cuda:1 cuda:2 cuda:3

It uses every GPU if there are several, and otherwise two CPU ranks of one thread each.
"""

import argparse
import copy
import statistics
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import graphmod as gm
from benchmarks import workloads
from benchmarks.ranks import Rival, cross_entropy, seconds
from benchmarks.timing import hardware, in_turn, parser_for_ranks, ratio
from graphmod.planner.schedule import SCHEDULES

THEIRS = ("1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
Task = tuple[list[nn.Module], torch.Tensor, torch.Tensor]  # Equal chunks, two for each rank; an input; and a target.


def mlp(chunks: int) -> Task:
    return [workloads.stack(768, 2) for _ in range(chunks)], torch.randn(512, 768), torch.randint(768, (512,))


def transformer(chunks: int) -> Task:
    blocks: list[nn.Module] = [workloads.DecoderBlock(256, 4, 0.0) for _ in range(chunks)]
    return blocks, torch.randn(16, 64, 256), torch.randint(256, (16, 64))


TASKS = {task.__name__: task for task in (mlp, transformer)}


def theirs(name: str, task: Task, microbatches: int) -> Rival:
    (chunks, x, target), rank, size = task, dist.get_rank(), dist.get_world_size()
    if name == "1F1B":
        chunks, own = [nn.Sequential(*chunks[at : at + 2]) for at in range(0, len(chunks), 2)], [rank]
    else:
        own = [rank, 2 * size - 1 - rank if name == "ZBVZeroBubble" else size + rank]
    stages = [pipelining.PipelineStage(chunks[at].to(x.device), at, len(chunks), x.device) for at in own]
    kind = getattr(pipelining, f"Schedule{name}")
    schedule = kind(stages if len(stages) > 1 else stages[0], microbatches, loss_fn=cross_entropy)

    def backward() -> Any:
        losses: list[torch.Tensor] = []
        last = {"target": target, "losses": losses} if len(chunks) - 1 in own else {}
        schedule.step(*[x][: 0 in own], **last, return_outputs=False)
        return sum(loss.detach() for loss in losses) / microbatches

    return Rival(nn.ModuleList(chunks[at] for at in own), backward)


def ours(schedule: str | None, task: Task, microbatches: int) -> Rival:
    chunks, x, target = task
    options = {"loss": cross_entropy, "example_target": target, "optimizer": torch.optim.SGD, "costs": "estimate"}
    model = gm.parallelize(
        nn.Sequential(*chunks), (x,), strategy="pipeline", schedule=schedule, microbatches=microbatches, **options
    )
    return Rival(model, lambda: model.step(x, target=target) / dist.get_world_size(), model.plan)


def check_losses(rivals: dict[str, Rival]) -> None:
    """All must train the same model. This also warms them up."""
    losses = torch.tensor([[float(rival.step()) for _ in range(3)] for rival in rivals.values()])
    dist.all_reduce(losses)
    torch.testing.assert_close(losses, losses[:1].expand_as(losses), rtol=1e-5, atol=0)


def compare(name: str, microbatches: int, rounds: int, device: torch.device) -> None:
    torch.manual_seed(0)
    chunks, x, target = TASKS[name](2 * dist.get_world_size())
    makers = {each: partial(theirs, each) for each in THEIRS} | {f'"{each}"': partial(ours, each) for each in SCHEDULES}
    rivals = {
        each: make((copy.deepcopy(chunks), x.to(device), target.to(device)), microbatches)
        for each, make in makers.items()
    }
    check_losses(rivals)
    times = in_turn({each: partial(seconds, rival, 1, device) for each, rival in rivals.items()}, rounds)
    best = min(THEIRS, key=lambda each: statistics.median(times[each]))
    if dist.get_rank() == 0:
        print(f"\n{name}, {microbatches} micro-batches: the step, and the speed against {best}")
        for each, taken in times.items():
            print(f"  {each:24}{statistics.median(taken) * 1e3:7.1f} ms   {ratio(times[best], taken)}", flush=True)


def run(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    device = torch.device("cpu" if dist.get_backend() == "gloo" else torch.accelerator.current_device_index())
    if dist.get_rank() == 0:
        print(f"{hardware([str(device)])}; {dist.get_world_size()} ranks of one thread; {options.rounds} rounds")
    for name in options.tasks or TASKS:
        for microbatches in options.microbatches:
            compare(name, microbatches, options.rounds, device)


def main() -> None:
    parser = parser_for_ranks(__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--microbatches", nargs="+", type=int, default=[4, 8])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.tasks) - TASKS.keys():
        parser.error(f"unknown task {unknown.pop()!r}")
    gm.launch(run, options, devices=options.devices)


if __name__ == "__main__":
    main()
