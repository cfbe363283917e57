"""`launch`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from graphmod.devices import Devices, find_devices
from graphmod.distributed.launch import joining, local
from graphmod.errors import PlanError, describe

Result = TypeVar("Result")


def launch(function: Callable[..., Result], /, *args: Any, devices: Devices = "auto") -> Result:
    """Run `function(*args)` in one process for each device, and return rank 0's result.

    Inside, `parallelize` plans over the ranks. The function may be defined in a script or in a notebook cell. Each rank
    gets its own copy of it and of `args`, and starts from the caller's random state. The first error on any rank stops
    all of them, and is raised here with a note of the rank.

    Under `torchrun`, or where a process group exists already, no process is started: the function runs in this one,
    and `devices` lists those of this machine.
    """
    if not callable(function):
        raise TypeError(
            f"launch takes a function and then its arguments, not {describe(function)}.\n"
            "  Write launch(train, x), and not launch(train(x))."
        )
    if not dist.is_available():
        raise PlanError("launch needs torch.distributed, which this build of PyTorch lacks.")
    found = find_devices(devices, "launch")
    if dist.is_initialized():
        return joining.run_in_group(function, args)
    if joining.was_started_as_a_rank():
        return joining.run(function, args, found)
    return local.run(function, args, found)
