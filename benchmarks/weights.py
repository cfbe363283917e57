"""Each rank's peak host memory in loading and in saving a model that was built on the meta device. Needs Linux.

python -m benchmarks.weights
"""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import graphmod as gm

MIB = 1 << 20
WIDTH, DEPTH, RANKS = 2048, 48, 4
PLANS = {"pipeline": {"strategy": "pipeline"}, "sharded": {"strategy": "data", "memory": 400 * MIB}}


def declare(width: int, depth: int) -> nn.Module:
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def resident(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(action: Callable[[], Any]) -> tuple[float, Any]:
    Path("/proc/self/clear_refs").write_text("5")
    result = action()
    return resident("VmHWM"), result


def measure(folder: str, options: dict[str, Any]) -> list[list[float]]:
    """For each rank: its share, and its peaks above what it took before loading."""
    net, x = declare(WIDTH, DEPTH), torch.randn(8, WIDTH)
    plan = gm.plan(net, (x,), optimizer=None, costs="estimate", **options)
    gm.parallelize(declare(8, 2), (x[:, :8],), costs="estimate")  # So that its imports are not counted.
    start = resident("VmRSS")
    loading, model = peak(lambda: gm.parallelize(net, (x,), plan=plan, weights=f"{folder}/in"))
    saving, _ = peak(lambda: gm.save_weights(f"{folder}/out", model))
    share = sum(getattr(each, "piece", each).nbytes for each in net.parameters()) / MIB
    rows = [[share, loading - start, saving - start]] * RANKS
    dist.all_gather_object(rows, rows[0])
    return rows


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"The model has {DEPTH * (WIDTH + 1) * WIDTH * 4 / MIB:.0f} MiB, and a tensor {WIDTH**2 * 4 / MIB:.0f}.")
    with tempfile.TemporaryDirectory() as folder:
        whole = gm.parallelize(declare(WIDTH, DEPTH), devices=["cpu"], strategy="single")
        gm.save_weights(f"{folder}/in", whole)
        del whole
        for name, options in PLANS.items():
            for rank, row in enumerate(gm.launch(measure, folder, options, devices=["cpu"] * RANKS)):
                print("{}, rank {}: share {:.0f} MiB, loading {:.0f}, saving {:.0f}".format(name, rank, *row))


if __name__ == "__main__":
    main()
