"""Timing rivals in turn, so that whatever else the machine does falls on all of them alike."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def _seconds(action: Callable[[], object], repeats: int, devices: list[str]) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    for device in set(devices) - {"cpu"}:
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / repeats


def compare(title: str, rivals: dict[str, Callable[[], object]], rounds: int, devices: list[str]) -> None:
    """Print each rival's median time, and the median and quartiles of its ratio to the first in the same round."""
    for action in rivals.values():
        _seconds(action, 5, devices)
    names = list(rivals)
    repeats = max(1, round(0.02 / _seconds(rivals[names[0]], 5, devices)))
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(_seconds(rivals[name], repeats, devices))
    print(f"\n{title}")
    for name in names:
        ratios = [ours / theirs for ours, theirs in zip(times[name], times[names[0]], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"  {name:24}{statistics.median(times[name]) * 1e3:9.3f} ms  {middle:5.2f}  ({low:.2f} to {high:.2f})")


def hardware(devices: list[str]) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    gpus = [torch.cuda.get_device_name(device) for device in dict.fromkeys(devices) if device.startswith("cuda")]
    return f"torch {torch.__version__}, Python {platform.python_version()}, " + ", ".join([cpu, *gpus])
