"""Four simulated accelerators, sim:0 to sim:3, for testing placement on a machine with no GPU.

On a CPU a missing transfer goes unnoticed, because cpu:1 is just cpu. These devices hold real values and compute with
the CPU's kernels, but mixing two of them raises as CUDA does, and each counts the bytes it holds and sends.

    from tests import simdev

    simdev.register()  # Compiles on first use, into $XDG_CACHE_HOME/graphmod or ~/.cache/graphmod.
    torch.ones(4, device="sim:0").to("sim:1")
    simdev.moved()  # {"sim:0->sim:1": 16}
    simdev.copies()  # {"sim:0->sim:1": 1}, and with side_streams=True only those made off the default stream
    simdev.host_waits()  # 0

`host_waits()` counts what would make a CUDA host wait, and `host_wait_causes()` says what it was:
- an operator whose Python result or whose shape depends on data: item, equal, nonzero, masked_select, unique and so on;
- indexing by a mask, or by indices that are on the CPU;
- a copy to or from the CPU without non_blocking, which includes tolist() and torch.tensor(..., device=...);
- synchronising a device, a stream or a recorded event.

torch.Stream, torch.Event, Tensor.record_stream and pinned memory all work, though every kernel finishes at once.
As on CUDA, new streams come in turn from 32 for each device and priority.

`torch.sim.SIMGraph` records and replays as `torch.cuda.CUDAGraph` does, below autograd and any dispatch mode:

    graph = torch.sim.SIMGraph()
    with torch.Stream("sim:0"):
        graph.capture_begin()
        y = x.exp() + 1  # NaN until the first replay
        graph.capture_end()
    graph.replay()
    graph.kernels, graph.depth  # 2, 2
    simdev.launches(), simdev.captures(), simdev.replays(), simdev.graphs()  # 2, 1, 1, [graph]

- Capture runs nothing. It spreads to streams that wait for it, and they must be joined again. It cannot spread to the
  default stream or another device, nor wait for an event from outside.
- A graph holds addresses, shapes and scalars. Replay raises if memory that it uses has been freed.
- New tensors lie in the graph's pool, which counts as live. A freed block is reused on its stream at once, unless
  record_stream has named another.
- Host waits, queries, and copies between devices or with pageable memory raise and invalidate the capture. Waiting for
  another stream, or dropping another graph, invalidates it too: on any thread if capture_error_mode is "global", and on
  the capturing one if it is "thread_local". Only capture_end ends a capture, and it then raises.
- Replay keeps only to stream order and events. Where two kernels race for memory, it runs the later one first.
  Random kernels draw what they would have drawn in the recorded order.

Once they are registered, torch.accelerator reports "sim", even beside a real GPU.

Limits:
- Backward runs a thread for each device, so sums across devices vary in the last bits.
  torch.autograd.set_multithreading_enabled(False) makes them repeat.
- All devices draw from the CPU's random generator: there is no torch.Generator("sim").
- Sparse tensors and Event.elapsed_time are not supported, and Gloo rejects these devices.
- A non_blocking copy never counts as a wait, though CUDA's may wait if the host's memory is not pinned. Nor do the
  reads inside some CUDA kernels, such as linalg's. `x[mask] = 0` does count, though CUDA makes a masked_fill of it.
- They cannot show speed, stream races outside one graph, a non_blocking copy read too soon, NCCL, cuDNN, workspaces or
  fragmentation.
- A launch is an operator, for which CUDA may launch several kernels. A _foreach operator is one for each tensor, but
  for _foreach_copy_.
- Capture needs no warm-up. It allows other threads to allocate, which in CUDA's "global" mode fails if they miss the
  cache. It allows `x[indices] = 0`, for which CUDA copies the number from the host.
- Random kernels outside a capture always run. On CUDA, torch 2.11 refuses them while their device captures, and after a
  capture that failed.
"""

from .backend import DEVICES, register
from .build import Unavailable
from .controls import (
    broken_link,
    capacity,
    captures,
    copies,
    graphs,
    host_wait_causes,
    host_waits,
    launches,
    live,
    moved,
    peaks,
    replays,
    reset,
    write_off,
)
from .data_parallel import shim_data_parallel

__all__ = [
    "DEVICES",
    "Unavailable",
    "broken_link",
    "capacity",
    "captures",
    "copies",
    "graphs",
    "host_wait_causes",
    "host_waits",
    "launches",
    "live",
    "moved",
    "peaks",
    "register",
    "replays",
    "reset",
    "shim_data_parallel",
    "write_off",
]
