"""The planner: predicted against counted memory on the test suite's simulated devices, and its time on large graphs.

python -m benchmarks.planner
"""

import gc
import itertools
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import graphmod as gm
from tests import simdev
from tests.planner import models

MIB = 1 << 20
STRATEGIES = ("single", "data", "model", "pipeline")
NODES, WIDTH, ROWS = 5000, 1024, 4096


def peak_error(make: Callable[[], Any], **options: Any) -> tuple[int, int]:
    """The busiest device's peak in two steps with Adam, and the plan's prediction of it."""
    module, inputs, target, loss = make()
    gc.collect()
    simdev.reset()
    model = gm.parallelize(module, inputs, devices=simdev.DEVICES, loss=loss, **options)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model.step(*inputs, target=target)
        optimizer.step()
    return max(simdev.peaks()), max(forecast.peak_bytes for forecast in model.plan.forecasts)


def chain(widths: list[int]) -> nn.Module:
    pairs = itertools.pairwise([WIDTH, *widths])
    return nn.Sequential(*[layer for pair in pairs for layer in (nn.Linear(*pair, device="meta"), nn.ReLU())])


def tangle() -> nn.Module:
    """Each node reads one or two of the thirty before it."""
    draw, nodes, read = random.Random(0), [gm.Input(WIDTH)], set[int]()
    for place in range(NODES - 1):
        sources = [draw.choice(nodes[-30:]) for _ in range(1 + (place % 3 == 2))]
        read.update(map(id, sources))
        nodes.append(sources[0] + sources[1] if sources[1:] else sources[0] >> nn.Linear(WIDTH, WIDTH, device="meta"))
    return gm.Graph(nodes[0], [node for node in nodes if id(node) not in read] >> gm.CAddTable())


def main() -> None:
    simdev.register()
    print("Peak MiB on the busiest of four devices, and the error of the prediction")
    print(f"{'':16}" + "".join(f"{name:>16}" for name in STRATEGIES))
    for make in models.ALL:
        pairs = [peak_error(make, strategy=strategy) for strategy in STRATEGIES]
        print(f"{make.__name__:16}" + "".join(f"{real / MIB:9.1f} {told / real - 1:+6.0%}" for real, told in pairs))

    print(f"\nCPU seconds to plan {NODES} nodes for 64 devices of 4 GB, on one machine and on eight")
    graphs = {
        "chain": lambda: chain([WIDTH] * (NODES // 2)),
        "tangle": tangle,
        "all widths differ": lambda: chain(random.Random(0).sample(range(256, 3000), NODES // 2)),
    }
    for name, build in graphs.items():
        graph, example, seconds = build(), (torch.empty(ROWS, WIDTH, device="meta"),), []
        for machines in (1, 8):
            start = time.process_time()
            gm.plan(graph, example, hardware=gm.Hardware(devices=64, memory=4e9, machines=machines), loss=nn.MSELoss())
            seconds.append(time.process_time() - start)
        print(f"{name:20}" + "".join(f"{each:8.1f}" for each in seconds))


if __name__ == "__main__":
    main()
