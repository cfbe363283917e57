"""The state of the random generators, as plain values."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from graphmod.devices import CPU, find_devices
from graphmod.distributed.world import World
from graphmod.parallel.model import ParallelModel


def accelerators_of(model: nn.Module, world: World | None) -> list[torch.device]:
    if world:
        used: Sequence[torch.device] = [world.device]
    elif isinstance(model, ParallelModel):
        used = find_devices(model.plan.devices, "the plan")
    else:
        used = [parameter.device for parameter in model.parameters()]
    return [
        each for each in dict.fromkeys(used) if each != CPU and hasattr(torch.get_device_module(each), "get_rng_state")
    ]


def capture(devices: Sequence[torch.device]) -> dict[str, Any]:
    legacy: Any = np.random.get_state(legacy=False)
    inner = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in legacy["state"].items()}
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": legacy | {"state": inner},
        "devices": [(device.type, torch.get_device_module(device).get_rng_state(device)) for device in devices],
    }


def restore(saved: dict[str, Any], devices: Sequence[torch.device]) -> None:
    """Devices take the saved states in order, and any further ones the first."""
    for index, device in enumerate(devices if saved["devices"] else ()):
        kind, state = saved["devices"][index if index < len(saved["devices"]) else 0]
        if kind == device.type:
            torch.get_device_module(device).set_rng_state(state, device)
    torch.set_rng_state(saved["torch"])
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
