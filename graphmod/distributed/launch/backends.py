"""Making the default process group for a rank's device."""

import datetime
from collections.abc import Sequence

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed.world import current_world
from graphmod.errors import PlanError


def choose_backend(devices: Sequence[torch.device]) -> str:
    """The backend for ranks on these devices of one machine: gloo for the CPU, NCCL or its like for accelerators."""
    if set(devices) == {CPU}:
        return "gloo"
    listed, kind = ", ".join(map(str, devices)), devices[0].type
    advice = "\n  For such workers in one process, pass the devices to parallelize, without launch."
    if CPU in devices:
        raise PlanError(f"launch needs devices of one kind, and was given {listed}.{advice}")
    if len(set(devices)) < len(devices):
        raise PlanError(f"launch needs an accelerator of its own for each rank, and was given {listed}.{advice}")
    backend = dist.Backend.default_device_backend_map.get(kind)
    if backend is None or not dist.is_backend_available(backend):
        raise PlanError(f"this build of PyTorch has no backend that connects processes on {listed}.{advice}")
    return f"cpu:gloo,{kind}:{backend}"


def enter_group(
    backend: str, store: dist.Store, rank: int, size: int, device: torch.device, timeout: datetime.timedelta
) -> None:
    if device != CPU:
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    world = current_world(timeout)
    assert world
    world.check_devices(device)
