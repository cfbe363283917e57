"""Room on the host for a weight that is passing through."""

import math
import mmap
from collections.abc import Sequence

import torch

from graphmod.devices import CPU


def scratch(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory that the system gets back once it is dropped. `malloc` would keep it as holes between weights."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device=CPU)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)
