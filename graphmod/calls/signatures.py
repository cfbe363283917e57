"""What a call depends on beside its tensors' numbers. Fusion and replay decide once for each such signature."""

import operator

import torch

from graphmod.devices import device_kinds

tensor_facts = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def call_modes() -> list[bool | torch.dtype]:
    """Whether gradients are on, and then for each kind of device autocast's dtype, or False."""
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in device_kinds()]
    return [torch.is_grad_enabled(), *autocast]
