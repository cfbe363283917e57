"""The workers to plan for: devices that are here, the ranks of a job, or `Hardware` that is only described."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch

from graphmod.devices import CPU, Devices, find_devices
from graphmod.distributed.world import World
from graphmod.errors import PlanError
from graphmod.planner.hardware import Cluster, Hardware, per_device

_GPUS = ("cuda", "xpu")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def typical_hardware(kind: str, devices: int, machines: int = 1) -> Hardware:
    """Round figures for a kind of device, for use until it is measured."""
    speeds: dict[str, Any] = {} if kind in _GPUS else {"flops": 1e12, "memory_bandwidth": 2e11}
    if kind == "cpu":
        threads = torch.get_num_threads()
        speeds = {"flops": 6e10 * threads, "memory_bandwidth": 1e10 * threads**0.5, "link_bandwidth": 1.5e9}
        speeds |= {"link_latency": 2e-4, "network_bandwidth": 1e9, "network_latency": 3e-4}
    return Hardware(devices=devices, machines=machines, kind=kind, **speeds)


def reported_memory(device: torch.device) -> int | None:
    """What this process can use of a device: all that other processes and the driver have left."""
    if device.type != "cpu":
        with contextlib.suppress(RuntimeError):  # Not every backend can tell.
            free, total = torch.accelerator.get_memory_info(device)
            return min(total, free + torch.accelerator.memory_reserved(device))
    return None


def _cluster(
    hardware: Hardware,
    names: Sequence[str],
    reported: Sequence[int | None],
    memory: float | None,
    *,
    ranks: bool,
    described: bool,
) -> Cluster:
    limit = memory or hardware.memory
    capacities = tuple(map(int, per_device(limit, len(names)))) if limit else tuple(reported)
    if described:  # Each worker is taken to have a device to itself.
        speeds = [per_device(each, len(names)) for each in (hardware.flops, hardware.memory_bandwidth)]
        flops, bandwidth = map(max, speeds)
        slowness = tuple((flops / first, bandwidth / second) for first, second in zip(*speeds, strict=True))
        return Cluster(
            hardware, tuple(names), capacities, ranks, len(names), slowness=slowness if len(set(slowness)) > 1 else ()
        )
    if hardware.kind != "cpu":
        return Cluster(hardware, tuple(names), capacities, ranks)
    # On the CPU, workers and the threads that send compete for the same cores.
    lanes = max(1, _cores() // torch.get_num_threads())
    overlap = float(lanes > hardware.devices // hardware.machines)
    return Cluster(hardware, tuple(names), capacities, ranks, lanes, overlap)


def described_cluster(hardware: Hardware, memory: float | None) -> Cluster:
    try:
        torch.device(hardware.kind)
    except RuntimeError:
        raise PlanError(f"Hardware's `kind` is {hardware.kind!r}, which is no type of device in PyTorch.") from None
    size = hardware.devices // hardware.machines
    names = ["cpu" if hardware.kind == "cpu" else f"{hardware.kind}:{at % size}" for at in range(hardware.devices)]
    ranks = hardware.ranks or hardware.machines > 1
    return _cluster(hardware, names, [None] * len(names), memory, ranks=ranks, described=True)


def local_cluster(devices: Devices, hardware: Hardware | None, memory: float | None) -> Cluster:
    workers = find_devices(devices, "the plan")
    if hardware and hardware.devices != len(workers):
        raise PlanError(f"`hardware` describes {hardware.devices} devices, and `devices` names {len(workers)}.")
    kind = next((device.type for device in workers if device != CPU), "cpu")
    names, reported = list(map(str, workers)), list(map(reported_memory, workers))
    speeds = hardware or typical_hardware(kind, len(workers))
    return _cluster(speeds, names, reported, memory, ranks=False, described=hardware is not None)


def ranked_cluster(world: World, hardware: Hardware | None, memory: float | None) -> Cluster:
    """Every rank must call this."""
    hosts, reported = zip(*world.all_gather_object((socket.gethostname(), reported_memory(world.device))), strict=True)
    machines = len(set(hosts)) if world.size % len(set(hosts)) == 0 else world.size
    speeds = hardware or typical_hardware(world.device.type, world.size, machines)
    return _cluster(speeds, world.devices, reported, memory, ranks=True, described=hardware is not None)
