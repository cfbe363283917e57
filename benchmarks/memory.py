"""Peak memory in training with Adam, on the test suite's four simulated devices, which count every byte.

python -m benchmarks.memory
"""

import copy
import gc
from collections.abc import Callable

import torch
from torch import nn

import graphmod as gm
from benchmarks import workloads
from graphmod.planner.schedule import SCHEDULES
from tests import simdev

MIB = 1 << 20
CAPACITY = 256 * MIB
WAYS = ("one device", "nn.DataParallel", "graphmod")
Data = Callable[[int], tuple[torch.Tensor, torch.Tensor]]


def train(way: str, module: nn.Module, loss: nn.Module, x: torch.Tensor, target: torch.Tensor) -> None:
    """Two steps, so that the second has the optimizer's state beside it."""
    if way == "graphmod":
        model = gm.parallelize(module, (x,), devices=simdev.DEVICES, strategy="data", loss=loss)
    else:
        first = simdev.DEVICES[0]
        x, target, module = x.to(first), target.to(first), module.to(first)
        model = module if way == "one device" else nn.DataParallel(module, simdev.DEVICES)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model.step(x, target=target) if way == "graphmod" else loss(model(x), target).backward()
        optimizer.step()


def peaks(way: str, build: Callable[[], nn.Module], loss: nn.Module, data: Data, rows: int) -> list[int]:
    gc.collect()
    simdev.reset()
    train(way, build(), loss, *data(rows))
    return simdev.peaks()


def largest_batch(way: str, build: Callable[[], nn.Module], loss: nn.Module, data: Data) -> int:
    """To the nearest 64 rows."""
    fits, fails = 0, 1 << 15
    while fails - fits > 64:
        rows = (fits + fails) // 2
        try:
            with simdev.capacity(CAPACITY):
                peaks(way, build, loss, data, rows)
            fits = rows
        except (torch.OutOfMemoryError, gm.PlanError):
            fails = rows
    return fits


def schedules() -> None:
    """With SGD, so that nearly all is activations."""
    blocks = nn.Sequential(*[workloads.DecoderBlock(32, 4, 0.0) for _ in range(8)])
    print("\nFour stages and 8 micro-batches: peak MiB on each device")
    for title, module, shape in (("blocks", blocks, (64, 32, 32)), ("layers", workloads.stack(32, 16), (8192, 32))):
        x, options = torch.randn(shape), {"strategy": "pipeline", "microbatches": 8, "optimizer": torch.optim.SGD}
        for schedule in SCHEDULES:
            simdev.write_off()
            model = gm.parallelize(
                copy.deepcopy(module), (x,), devices=simdev.DEVICES, schedule=schedule, loss=nn.MSELoss(), **options
            )
            model.step(x, target=x)
            print(f"  {f'{title}, {schedule}':22}{''.join(f'{peak / MIB:8.2f}' for peak in simdev.peaks())}")


def main() -> None:
    simdev.register()
    simdev.shim_data_parallel()
    wide = workloads.wide_output, nn.CrossEntropyLoss(), lambda n: (torch.randn(n, 128), torch.randint(4000, (n,)))
    deep = workloads.deep_mlp, nn.MSELoss(), lambda n: (torch.randn(n, 512), torch.randn(n, 512))
    for title, job, rows in (("wide_output", wide, 4096), ("deep_mlp", deep, 32)):
        print(f"\n{title}, batch {rows}: peak MiB on each device, and the busiest as a share of one device")
        measured = {way: peaks(way, *job, rows) for way in WAYS}
        for way, each in measured.items():
            share = max(each) / max(measured[WAYS[0]])
            print(f"  {way:18}{''.join(f'{peak / MIB:8.1f}' for peak in each)}{share:8.2f}")
    print(f"\nwide_output: the largest batch in {CAPACITY // MIB} MiB a device, and its ratio to one device's")
    largest = {way: largest_batch(way, *wide) for way in WAYS}
    for way, rows in largest.items():
        print(f"  {way:18}{rows:8}{rows / largest[WAYS[0]]:8.2f}")
    schedules()


if __name__ == "__main__":
    main()
