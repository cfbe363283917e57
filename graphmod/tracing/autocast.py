"""Autocast does not act on the meta device. What it would do on a real one is found by asking it, with fake tensors."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from graphmod import internals
from graphmod.devices import CPU
from graphmod.tables import leaves, map_type, outline

_known: dict[Hashable, list[torch.dtype]] = {}


@contextlib.contextmanager
def casting(kind: str, dtype: torch.dtype | None) -> Iterator[None]:
    """As `torch.autocast`, also for a kind of device that is not here. None switches it off."""
    if not torch.amp.is_autocast_available(kind):
        yield
        return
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
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def _promotes_like(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.dim() > 0
    return leaf if isinstance(leaf, torch.dtype | str | bool) else type(leaf)


def call_key(func: Any, arguments: Any, device: torch.device) -> Hashable:
    """Equal for calls that this thread's autocast treats alike."""
    with internals.no_function_modes():
        return func, device.type, cast_to(device.type), outline(arguments, _promotes_like)


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """New tensors are fake. They need no gradient, for which PyTorch would want their device to exist."""
    with internals.no_function_modes(), internals.outside_dispatch_modes(), internals.fake_tensors(), torch.no_grad():
        yield


def fake_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def result_dtypes(func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> list[torch.dtype] | None:
    """Those of a call on `device` under this thread's autocast, or None if fake tensors cannot tell.

    Indexing and a few other calls fail even on fake tensors if PyTorch was built without the device. The CPU stands in.
    """
    key, dtype = call_key(func, (args, kwargs), device), cast_to(device.type)
    for each in dict.fromkeys([device, CPU]):
        if key not in _known:
            with contextlib.suppress(RuntimeError, TypeError, ValueError, AssertionError), faking():
                fakes = map_type(torch.Tensor, functools.partial(fake_like, device=each), (args, kwargs))
                with casting(each.type, dtype):
                    _known[key] = [result.dtype for result in leaves(func(*fakes[0], **fakes[1]), torch.Tensor)]
    return _known.get(key)
