"""The partitioner on the workloads of Tarnawski et al. (NeurIPS 2020), and on large made-up graphs.

python -m benchmarks.partition FOLDER [--optima FILE] [--devices 2 4 6 8]
python -m benchmarks.partition --large

FOLDER holds JSON workloads in the format of github.com/msr-fiddle/dnn-partitioning. FILE holds the known contiguous
optima, as {workload: {device count: {"optimum": load}}}. Seconds are CPU time.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from random import Random
from statistics import geometric_mean

import networkx as nx

from graphmod import PlanError
from graphmod.planner import partition

TOLERANCE = 1e-6


def read_workload(path: Path) -> tuple[nx.DiGraph, float]:
    """The graph of costs, and the memory of one device."""
    workload = json.loads(path.read_text())
    graph = nx.DiGraph()
    for node in workload["nodes"]:
        graph.add_node(
            node["id"],
            time=node["fpgaLatency"],
            memory=node.get("size", 0),
            send=0,
            group=node.get("colorClass"),
            backward=bool(node["isBackwardNode"]),
        )
    for edge in workload["edges"]:
        graph.add_edge(edge["sourceId"], edge["destId"])
        graph.nodes[edge["sourceId"]]["send"] = edge["cost"]
    return graph, workload["maxSizePerFPGA"]


def peak(graph: nx.DiGraph, placement: dict[Hashable, int]) -> float:
    """The load of the busiest device."""
    loads: Counter[int] = Counter()
    for node, costs in graph.nodes(data=True):
        loads[placement[node]] += costs["time"]
        if len(holders := {placement[end] for end in (node, *graph[node])}) > 1:
            loads.update(dict.fromkeys(holders, costs["send"]))
    return max(loads.values())


def measure(graph: nx.DiGraph, devices: int, memory: float | None, contiguous: bool) -> tuple[float | None, float]:
    """The peak, or None where nothing fits, and the seconds taken."""
    start = time.process_time()
    try:
        placement = partition(graph, devices, memory=memory, contiguous=contiguous)
    except PlanError:
        return None, time.process_time() - start
    seconds = time.process_time() - start
    return peak(graph, placement), seconds


def show(*cells: str | float | None) -> None:
    texts = ("-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def heading(*names: str) -> None:
    show(*names)
    print("|---" * len(names) + "|")


def run_workloads(paths: list[Path], optima: dict[str, dict[str, dict[str, float]]], counts: list[int]) -> None:
    heading("Workload", "Nodes", "Devices", "Optimum", "Contiguous", "Seconds", "Free", "Free / optimum", "Seconds")
    reached, ratios = [], []
    for path in paths:
        graph, memory = read_workload(path)
        for devices in counts:
            optimum = optima.get(path.stem, {}).get(str(devices), {}).get("optimum")
            piped, piped_seconds = measure(graph, devices, memory, contiguous=True)
            free, free_seconds = measure(graph, devices, memory, contiguous=False)
            ratio = free / optimum if free and optimum else None
            if optimum:
                reached.append(piped is not None and piped <= optimum * (1 + TOLERANCE))
            if ratio:
                ratios.append(ratio)
            case = (path.stem, len(graph), devices, optimum)
            show(*case, piped, f"{piped_seconds:.1f}", free, ratio, f"{free_seconds:.1f}")
    if ratios:
        print(f"\nContiguous reaches the optimum in {sum(reached)} of {len(reached)} cases.")
        print(f"Free / optimum has a geometric mean of {geometric_mean(ratios):.3f} over {len(ratios)} cases.")


def large_graphs(size: int = 5000, width: int = 100) -> Iterator[tuple[str, nx.DiGraph]]:
    random = Random(0)
    inner, last = range(1, size - 1), size - 1
    shapes = {
        "chain": [(node - 1, node) for node in range(1, size)],
        "fan": [edge for node in inner for edge in ((0, node), (node, last))],
        "branches": [(max(node - width, 0), node) for node in inner] + [(node, last) for node in inner[-width:]],
        "random layers": [
            ((node // width - 1) * width + random.randrange(width), node) for node in range(width, size) for _ in "abc"
        ],
    }
    for name, edges in shapes.items():
        graph = nx.DiGraph()
        for node in range(size):
            graph.add_node(node, time=random.uniform(0.5, 1.5), send=random.uniform(0, 0.5))
        graph.add_edges_from(edges)
        yield name, graph


def run_large(devices: int = 64) -> None:
    heading("Graph", "Nodes", "Devices", "Time / devices", "Contiguous", "Seconds", "Free", "Seconds")
    for name, graph in large_graphs():
        share = sum(each for _, each in graph.nodes(data="time")) / devices
        piped, piped_seconds = measure(graph, devices, None, contiguous=True)
        free, free_seconds = measure(graph, devices, None, contiguous=False)
        show(name, len(graph), devices, share, piped, f"{piped_seconds:.1f}", free, f"{free_seconds:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="the folder of workloads")
    parser.add_argument("--optima", type=Path, help="the file of known optima")
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 4, 6, 8], help="the device counts to try")
    parser.add_argument("--large", action="store_true", help="place graphs of 5,000 nodes on 64 devices")
    options = parser.parse_args()
    if not options.folder and not options.large:
        parser.error("give a folder of workloads, or --large")
    if min(options.devices) < 1:
        parser.error("a device count must be at least 1")
    if options.folder:
        if not (paths := sorted(options.folder.glob("*.json"))):
            parser.error(f"there is no .json workload in {options.folder}")
        run_workloads(paths, json.loads(options.optima.read_text()) if options.optima else {}, options.devices)
    if options.large:
        run_large()


if __name__ == "__main__":
    main()
