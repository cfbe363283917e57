"""Four simulated accelerators, sim:0 to sim:3, for testing placement on a machine with no GPU.

On a CPU a missing transfer goes unnoticed, because cpu:1 is just cpu. These devices hold real values and compute with
the CPU's kernels, but mixing two of them raises as CUDA does, and each counts the bytes it holds and sends.

    from tests import simdev

    simdev.register()  # Compiles on first use, into $XDG_CACHE_HOME/graphmod or ~/.cache/graphmod.
    torch.ones(4, device="sim:0").to("sim:1")
    simdev.moved()  # {"sim:0->sim:1": 16}

Once they are registered, torch.accelerator reports "sim", even beside a real GPU.

Limits:
- Backward runs a thread for each device, so sums across devices vary in the last bits.
  torch.autograd.set_multithreading_enabled(False) makes them repeat.
- All devices draw from the CPU's random generator: there is no torch.Generator("sim").
- Sparse tensors and Event.elapsed_time are not supported, and Gloo rejects these devices.
- They cannot show speed, stream races, non_blocking mistakes, NCCL, cuDNN, kernel workspaces or fragmentation.
"""

from .backend import DEVICES, register
from .build import Unavailable
from .controls import broken_link, capacity, live, moved, peaks, reset, write_off
from .data_parallel import shim_data_parallel

__all__ = [
    "DEVICES",
    "Unavailable",
    "broken_link",
    "capacity",
    "live",
    "moved",
    "peaks",
    "register",
    "reset",
    "shim_data_parallel",
    "write_off",
]
