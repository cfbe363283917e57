"""Autocast does not act on the meta device. What it would do on a real one is found by asking it, with fake tensors."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from graphmod import internals
from graphmod.tables import leaves, map_leaves, outline

_known: dict[Hashable, list[torch.dtype] | None] = {}


@contextlib.contextmanager
def casting(kind: str, dtype: torch.dtype | None) -> Iterator[None]:
    """As `torch.autocast`, also for a kind of device that is not here. None switches it off."""
    enabled, earlier = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    torch.set_autocast_enabled(kind, dtype is not None)
    torch.set_autocast_dtype(kind, dtype or earlier)
    try:
        yield
    finally:
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, earlier)


def cast_to(kind: str) -> torch.dtype | None:
    """The dtype of this thread's autocast, if that is on."""
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _promotes_like(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.dim() > 0
    return leaf if isinstance(leaf, torch.dtype | str | bool) else type(leaf)


def result_dtypes(func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> list[torch.dtype] | None:
    """Those of a call on `device` under this thread's autocast, or None if fake tensors cannot tell."""

    def fake(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=device)
        return leaf

    with internals.no_function_modes(), internals.no_dispatch_modes():
        key = (func, device.type, cast_to(device.type), outline((args, kwargs), _promotes_like))
        if key not in _known:
            try:
                with internals.fake_tensors(), torch.no_grad():
                    fake_args, fake_kwargs = map_leaves(fake, (args, kwargs))
                    _known[key] = [each.dtype for each in leaves(func(*fake_args, **fake_kwargs), torch.Tensor)]
            except (RuntimeError, TypeError, ValueError, AssertionError):
                _known[key] = None
        return _known[key]
