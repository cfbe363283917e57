"""What the tracer must see, and no `TorchFunctionMode` shows: module calls, attribute reads and a few functions."""

import builtins
import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from graphmod.importing.symbols import Symbol

_MISSING = object()
_FUNCTIONS = [(torch, "finfo"), (torch, "iinfo"), *[(math, name) for name in ("sqrt", "log", "log2", "exp", "pow")]]
_one_at_a_time = threading.RLock()


class Listener(Protocol):
    def compute(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def call_module(self, module: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def read_attribute(self, module: nn.Module, name: str, value: Any) -> Any: ...


class _Current(threading.local):
    listener: Listener | None = None  # Set while a traced `forward`'s own code runs.


current = _Current()


def _module_call(plain: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if current.listener is None:
            return plain(module, *args, **kwargs)
        return current.listener.call_module(module, plain, args, kwargs)

    return __call__


def _attribute(module: nn.Module, name: str) -> Any:
    value = object.__getattribute__(module, name)
    if current.listener is None or name.startswith("__"):
        return value
    return current.listener.read_attribute(module, name, value)


def _function_apply(plain: Any) -> Any:
    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current.listener is None:
            return plain.__func__(kind, *args, **kwargs)
        return current.listener.call_function(plain.__get__(None, kind), args, kwargs)

    return classmethod(apply)


def _on_symbols(plain: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if current.listener is None or kwargs or not any(isinstance(arg, Symbol) for arg in args):
            return plain(*args, **kwargs)
        return current.listener.compute(plain, *args)

    return function


def _skipped(plain: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda module: None if current.listener else plain(module)


def _length(plain: Callable[[Any], int]) -> Callable[[Any], int]:
    return lambda value: value.size(0) if isinstance(value, torch.Tensor) and current.listener else plain(value)


@contextlib.contextmanager
def intercepting(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Patch Python and PyTorch for a while. In a thread with no listener, each patch does what it replaced."""
    kinds = {base for module in modules for base in type(module).__mro__ if "__call__" in vars(base)}
    with _one_at_a_time:
        patches: list[tuple[Any, str, Any]] = [
            *[(kind, "__call__", _module_call(vars(kind)["__call__"])) for kind in kinds],
            *[(home, name, _on_symbols(getattr(home, name))) for home, name in _FUNCTIONS],
            (nn.Module, "__getattribute__", _attribute),
            (torch.autograd.Function, "apply", _function_apply(vars(torch.autograd.Function)["apply"])),
            (nn.RNNBase, "flatten_parameters", _skipped(nn.RNNBase.flatten_parameters)),  # graphmod sees to that.
            (builtins, "len", _length(len)),
        ]
        saved = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in patches]
        try:
            for owner, name, patch in patches:
                setattr(owner, name, patch)
            yield
        finally:
            for owner, name, plain in saved:
                delattr(owner, name) if plain is _MISSING else setattr(owner, name, plain)
