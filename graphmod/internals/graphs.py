"""What capturing a CUDA graph takes beyond its public methods."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def own_workspaces(device: torch.device) -> Iterator[None]:
    """Make cuBLAS take its workspaces from the graph's pool. A shared one is freed when any other graph is dropped."""
    clear = torch._C._cuda_clearCublasWorkspaces if device.type == "cuda" else lambda: None
    clear()
    try:
        yield
    finally:
        clear()


def leave_pool(device: torch.device, pool: Any) -> None:
    """Stop allocating from the pool of a failed capture, unless PyTorch has seen to that."""
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
