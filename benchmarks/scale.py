"""Seconds to build, run, copy, pickle and save long graphs, at the default recursion limit.

python -m benchmarks.scale
"""

import copy
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import graphmod as gm
from benchmarks.timing import hardware


def timed(action: Callable[..., Any], *args: Any) -> Any:
    start = time.perf_counter()
    result = action(*args)
    print(f"{time.perf_counter() - start:12.2f}", end="", flush=True)
    return result


def build(nodes: int, shape: int | None) -> gm.Graph:
    """This includes making the modules."""
    node = x = gm.Input(shape)
    for place in range(nodes):
        node = node >> (nn.Tanh() if place % 2 else nn.Linear(4, 4))
    return gm.Graph(x, node)


def main() -> None:
    print(hardware([]))
    heads = ("nodes", "build", "first call", "next call", "deepcopy", "pickle", "save", "load", "with shapes")
    print("".join(f"{head:>12}" for head in heads))
    for nodes in (2_500, 5_000, 10_000):
        print(f"{nodes:12}", end="")
        graph = timed(build, nodes, None)
        for _ in range(2):
            timed(lambda graph: graph(torch.ones(2, 4)).sum().backward(), graph)
        timed(copy.deepcopy, graph)
        timed(lambda graph: pickle.loads(pickle.dumps(graph)), graph)
        with tempfile.TemporaryDirectory() as folder:
            timed(gm.save, graph, path := Path(folder, "graph.safetensors"))
            timed(gm.load, path)
        timed(build, nodes, 4)
        print()


if __name__ == "__main__":
    main()
