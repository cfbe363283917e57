"""Timing rivals in turn, so that whatever else the machine does falls on all of them alike."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch


def seconds(action: Callable[[], object], repeats: int, devices: list[str]) -> float:
    """The mean time of `action` by the clock on the wall, with the work that it queues on `devices`."""
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    for device in set(devices) - {"cpu"}:
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / repeats


def in_turn(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each timer's result in every round. The order rotates, so that none always goes first."""
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(timers[name]())
    return times


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the ratios within each round, and their quartiles. It takes at least two rounds."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def compare(title: str, rivals: dict[str, Callable[[], object]], rounds: int, devices: list[str]) -> None:
    """Print each rival's median time, and the median and quartiles of its ratio to the first in the same round."""
    for action in rivals.values():
        seconds(action, 5, devices)
    first = next(iter(rivals))
    repeats = max(1, round(0.02 / seconds(rivals[first], 5, devices)))
    times = in_turn({name: partial(seconds, action, repeats, devices) for name, action in rivals.items()}, rounds)
    print(f"\n{title}")
    for name, taken in times.items():
        print(f"  {name:24}{statistics.median(taken) * 1e3:9.3f} ms   {ratio(taken, times[first])}")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def hardware(devices: list[str]) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    gpus = [torch.cuda.get_device_name(device) for device in dict.fromkeys(devices) if device.startswith("cuda")]
    return f"torch {torch.__version__}, Python {platform.python_version()}, " + ", ".join([cpu, *gpus])


def parser_for_ranks(description: str) -> argparse.ArgumentParser:
    """By default, every GPU if there are several, and otherwise two CPU ranks."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", nargs="+", default="auto" if torch.accelerator.device_count() > 1 else ["cpu"] * 2)
    return parser
