"""A GPT with sharded weights on two ranks, against FSDP2: the time and peak memory of a step with AdamW.

python -m benchmarks.sharding
python -m benchmarks.sharding --recompute
python -m benchmarks.sharding --accumulate 4
"""

import argparse
import contextlib
import copy
import ctypes
import dataclasses
import functools
import gc
import re
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import graphmod as gm
from benchmarks import workloads
from benchmarks.timing import hardware, in_turn, markdown, parser_for_ranks, ratio
from benchmarks.weights import MIB, peak, resident

WIDTH, LAYERS, HEADS, WORDS = 384, 8, 6, 4096
_MMAP_THRESHOLD = -3  # The number of glibc's setting.
Backward = Callable[[bool], torch.Tensor]  # It is told whether to sum. The ranks' results add up to the loss.


def fsdp2(net: Any, x: torch.Tensor, y: torch.Tensor, recompute: bool) -> tuple[nn.Module, Backward]:
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # Nothing here writes to one.
    size, mesh = dist.get_world_size(), init_device_mesh(x.device.type, (dist.get_world_size(),))
    if recompute:
        net.blocks = nn.Sequential(*map(checkpoint_wrapper, net.blocks))
    for module in [*net.blocks, net]:
        fully_shard(module, mesh=mesh)
    x, y = (each.chunk(size)[dist.get_rank()] for each in (x, y))

    def backward(sums: bool) -> torch.Tensor:
        net.set_requires_gradient_sync(sums)
        (loss := workloads.token_loss(net(x), y)).backward()
        return loss.detach() / size

    return net, backward


def graphmod(net: Any, x: torch.Tensor, y: torch.Tensor, recompute: bool) -> tuple[nn.Module, Backward]:
    graph, nodes = gm.from_module(net, (x,)), []
    plan = gm.plan(graph, (x,), strategy="data", loss=workloads.token_loss, example_target=y, costs="estimate")
    for node in plan.nodes:
        block = re.match(r"blocks\.(\d+)", node.name)
        span = int(block[1]) if block and recompute else None
        nodes.append(dataclasses.replace(node, sharding="gathered", span=span))
    assert any(node.span for node in nodes) == recompute
    model = gm.parallelize(graph, (x,), plan=dataclasses.replace(plan, strategy="mixed", nodes=tuple(nodes)))

    def backward(sums: bool) -> torch.Tensor:
        with contextlib.nullcontext() if sums else model.no_sync():
            return model.step(x, target=y) / dist.get_world_size()

    return model, backward


def train(optimizer: torch.optim.Optimizer, backward: Backward, batches: int) -> torch.Tensor:
    losses = [backward(batch == batches - 1) for batch in range(batches)]
    optimizer.step()
    optimizer.zero_grad()
    return losses[-1]


def largest(value: float) -> float:
    dist.all_reduce(found := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return found.item()


def seconds(step: Callable[[], Any]) -> float:
    largest(0)
    start = time.perf_counter()
    step()
    if dist.get_backend() != "gloo":
        torch.accelerator.synchronize()
    return largest(time.perf_counter() - start)


def growth(step: Callable[[], Any]) -> float:
    """The MiB that a step takes beyond the weights and the optimizer's state, of which both rivals hold the same."""
    if dist.get_backend() != "gloo":
        torch.accelerator.reset_peak_memory_stats()
        before, _ = torch.accelerator.memory_allocated(), step()
        return largest((torch.accelerator.max_memory_allocated() - before) / MIB)
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 1 << 14)  # From here on, a tensor's memory is returned when it is freed.
    step()
    gc.collect()
    libc.malloc_trim(0)
    before = resident("VmRSS")
    return largest(peak(step)[0] - before)


def run(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.device("cpu" if dist.get_backend() == "gloo" else torch.accelerator.current_device_index())
    net = workloads.GPT(WIDTH, LAYERS, HEADS, WORDS, dropout=0.0)
    x, y = torch.randint(WORDS, (2, options.batch, options.tokens)).to(device)
    steps = {}
    for name, make in {"FSDP2": fsdp2, "graphmod": graphmod}.items():
        model, backward = make(copy.deepcopy(net), x, y, options.recompute)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        steps[name] = functools.partial(train, optimizer, backward, options.accumulate)
    dist.all_reduce(losses := torch.stack([torch.stack([step() for _ in range(3)]) for step in steps.values()]))
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-3, atol=0)
    times = in_turn({name: functools.partial(seconds, step) for name, step in steps.items()}, options.rounds)
    rows = [
        [name, f"{statistics.median(own) * 1e3:.0f}", ratio(own, times["FSDP2"]), f"{growth(steps[name]):.0f}"]
        for name, own in times.items()
    ]
    table = markdown(["", "Step, ms", "Against FSDP2 (quartiles)", "Peak MiB above weights and state"], rows)
    if dist.get_rank() == 0:
        print(f"{hardware([str(device)])}\n{sum(each.nbytes for each in net.parameters()) / MIB:.0f} MiB of weights")
        print(table)


def main() -> None:
    parser = parser_for_ranks(__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--recompute", action="store_true", help="run each block again in backward")
    parser.add_argument("--accumulate", type=int, default=1, help="batches for each step, summed only after the last")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    gm.launch(run, options, devices=options.devices)


if __name__ == "__main__":
    main()
