"""How far two results may lie apart by rounding alone, as a share of their size."""

import torch

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
# A gradient that should cancel to zero is all rounding. It is measured against this share of the largest of its kind.
FLOOR = 1e-2
