"""How far two results may lie apart by rounding alone, as a share of their size."""

import torch

# Rounding differs with the order of a sum, and grows with depth.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
# A gradient that should cancel to zero is all rounding. It is measured against this share of the largest of its kind.
FLOOR = 1e-2


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
