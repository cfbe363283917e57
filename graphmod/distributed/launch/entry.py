"""`launch`."""

import datetime
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from graphmod.devices import Devices, find_devices
from graphmod.distributed.launch import joining, local
from graphmod.distributed.launch.seats import find_seat
from graphmod.errors import PlanError, describe

Result = TypeVar("Result")
_LONGEST = 24 * 86400.0  # Some of PyTorch's waits count milliseconds in 32 bits.


def _duration(timeout: Any) -> datetime.timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) >= 0.001:
        raise PlanError(f"launch's `timeout` is a positive number of seconds or a timedelta, not {timeout!r}.")
    return datetime.timedelta(seconds=min(float(seconds), _LONGEST))


def launch(
    function: Callable[..., Result],
    /,
    *args: Any,
    devices: Devices = "auto",
    timeout: float | datetime.timedelta | None = None,
) -> Result:
    """Run `function(*args)` in one process for each device, and return rank 0's result.

    Inside, `parallelize` plans over the ranks. The function may be defined in a script or in a notebook cell. Each rank
    gets its own copy of it and of `args`, and starts from the caller's random state. The first error on any rank stops
    all of them, and is raised here with a note of the rank.

    `timeout` is how long a rank may wait for others, in seconds or as a `timedelta`: by default 30 minutes. After that
    the job ends, with an error that names the rank that stalled and says where it is.

    Under `torchrun` or `srun`, or where a process group exists already, no process is started: the function runs in
    this one, and `devices` lists those that it can see.
    """
    if not callable(function):
        raise TypeError(
            f"launch takes a function and then its arguments, not {describe(function)}.\n"
            "  Write launch(train, x), and not launch(train(x))."
        )
    if not dist.is_available():
        raise PlanError("launch needs torch.distributed, which this build of PyTorch lacks.")
    found = find_devices(devices, "launch")
    limit = None if timeout is None else _duration(timeout)
    if dist.is_initialized():
        return joining.run_in_group(function, args, found, limit)
    if seat := find_seat():
        return joining.run(function, args, found, limit or dist.default_pg_timeout, seat)
    return local.run(function, args, found, limit or dist.default_pg_timeout)
