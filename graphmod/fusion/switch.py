"""When steps are not to be fused, whatever it would gain."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch

from graphmod import internals, observers

_off = contextvars.ContextVar("graphmod_unfused", default=False)


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Within the block, every node makes its own call, and so rounds exactly as in the hand-written model."""
    token = _off.set(True)
    try:
        yield
    finally:
        _off.reset(token)


def is_unfused() -> bool:
    return _off.get()


def is_watched() -> bool:
    """Whether something looks at each node's own operations or saved tensors, or could follow no others."""
    if observers.debuggers or torch.is_anomaly_enabled() or internals.in_transform():
        return True
    return internals.saved_tensor_hooks() is not None or internals.has_intercepting_mode()
