"""What is following the calls of this thread, and who has made them."""

import contextlib
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd import profiler as _profiler
from torch.utils._device import DeviceContext

_functorch: Any = torch._C._functorch


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_transform() -> bool:
    """Whether `torch.func`, forward-mode differentiation or the JIT tracer is following this thread."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def are_batched(grads: Iterable[torch.Tensor | None]) -> bool:
    """Whether backward runs for `is_grads_batched`."""
    return any(each is not None and _functorch.is_legacy_batchedtensor(each) for each in grads)


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled


def all_keywords(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords of a call that `__torch_function__` has intercepted.

    `l1_loss` does not pass its `weight` on, and would silently lose it. It is still in that function's frame.
    """
    kwargs = kwargs or {}
    if function is nn.functional.l1_loss and "weight" not in kwargs:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code is not function.__code__:
            frame = frame.f_back
        if frame is not None and frame.f_locals.get("weight") is not None:
            return kwargs | {"weight": frame.f_locals["weight"]}
    return kwargs


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def has_intercepting_mode() -> bool:
    """Whether a function mode is active, other than that of `torch.set_default_device`."""
    return torch._C._len_torch_function_stack() > 0 and any(
        type(each) is not DeviceContext for each in function_modes()
    )


class Batching:
    """One level of `torch.vmap`, without its checks, which take thirty times as long as a small operation."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __enter__(self) -> Self:
        self._level = _functorch._vmap_increment_nesting(self._size, "error")
        return self

    def __exit__(self, *error: object) -> None:
        _functorch._vmap_decrement_nesting()

    def enter(self, tensor: torch.Tensor) -> torch.Tensor:
        return _functorch._add_batch_dim(tensor, 0, self._level)

    def leave(self, tensor: torch.Tensor) -> torch.Tensor:
        return _functorch._remove_batch_dim(tensor, self._level, self._size, 0)


@contextlib.contextmanager
def using_function_modes(modes: list[Any]) -> Iterator[None]:
    for mode in modes:
        torch.overrides._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch.overrides._pop_mode()


def no_function_modes() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


no_subclass_functions = torch._C.DisableTorchFunctionSubclass


def is_moving_module() -> bool:
    """Whether `Module.to`, or one of its kind, is among the nearest callers."""
    frame: Any = sys._getframe(3)
    for _ in range(4):
        if frame is None or frame.f_code is nn.Module._apply.__code__:
            return frame is not None
        frame = frame.f_back
    return False


def is_checking_devices() -> bool:
    """Whether the caller's caller is the check with which `parameters_to_vector` and its inverse refuse several."""
    return sys._getframe(2).f_code.co_name == "_check_param_device"


def no_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Sets aside those that are active. Unlike under `no_dispatch_modes`, new ones work."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_called_by(function: Callable[..., Any]) -> bool:
    """Whether one of the nearest callers is this function of PyTorch's."""
    code, callers = inspect.unwrap(function).__code__, itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    return any(frame.f_code is code for frame, _ in callers)


def body_of(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that shows a function mode the calls within it, and not itself.

    `torch.overrides.redispatch_function` does this, but torch 2.11 lacks it.
    """
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open, counting those that switch it off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
