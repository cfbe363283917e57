"""Seconds to draw graphs of 5,000 nodes: `python -m benchmarks.drawing`."""

import random
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import graphmod as gm

NODES = 5000


def unrolled() -> gm.Graph:
    steps, read, recur = NODES // 5, nn.Linear(4, 4), nn.Linear(4, 4)
    x, results = gm.Input((steps, 4)), [gm.Input(4)]
    for step in range(steps):
        results.append(((x[:, step] >> read) + (results[-1] >> recur)).tanh())
    return gm.Graph([x, results[0]], torch.stack(results[1:], 1))


def tangle(reach: int) -> gm.Graph:
    """Each node reads the last, and some read one of the `reach` before."""
    chance, made = random.Random(0), [gm.Input(4)]
    for _ in range(NODES):
        last, other, kind = made[-1], chance.choice(made[-reach:]), chance.randrange(4)
        made.append(last >> nn.Linear(4, 4) if kind == 3 else [last + other, last * other, last.tanh()][kind])
    return gm.Graph(made[0], made[-1])


def branches() -> gm.Graph:
    x = gm.Input(4)
    return gm.Graph(x, [x >> nn.Linear(4, 1 + index % 97) for index in range(NODES)])


def main() -> None:
    graphs = {"unrolled cell": unrolled(), "near edges": tangle(30), "far edges": tangle(NODES), "branches": branches()}
    with tempfile.TemporaryDirectory() as folder:
        for name, graph in graphs.items():
            for suffix in ("svg", "html"):
                start = time.process_time()
                gm.draw(graph, Path(folder) / f"graph.{suffix}", view="both")
                print(f"{name:14} {suffix:5} {time.process_time() - start:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
