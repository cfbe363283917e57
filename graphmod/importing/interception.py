"""What the tracer must see, and no `TorchFunctionMode` shows: module calls, attribute reads and a few functions."""

import builtins
import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.utils import rnn

from graphmod import internals
from graphmod.importing.hugging_face import library_checks
from graphmod.importing.patching import patched, patched_calls
from graphmod.importing.symbols import Symbol

_ON_NUMBERS = (torch.finfo, torch.iinfo, math.sqrt, math.log, math.log2, math.exp, math.pow)
_ON_SEQUENCES = (rnn.pack_padded_sequence, rnn.pad_packed_sequence)  # Each is to be one operation.
_one_at_a_time = threading.RLock()


class Listener(Protocol):
    reader: Any

    def compute(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def call_module(self, module: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def call_checkpointed(self, function: Callable[[], Any], reentrant: bool) -> Any: ...
    def read_attribute(self, module: nn.Module, name: str) -> Any: ...
    def write_attribute(self, module: nn.Module, name: str) -> None: ...


class _Current(threading.local):
    listener: Listener | None = None  # Set while a traced `forward`'s own code runs.
    inside: Callable[..., Any] | None = None  # Set while a sub-module that it has called runs.


current = _Current()


def _module_call(module: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if current.listener is not None:
        return current.listener.call_module(module, plain, args, kwargs)
    return current.inside(module, plain, args, kwargs) if current.inside else plain(module, *args, **kwargs)


def _attribute(module: nn.Module, name: str) -> Any:
    if current.listener is None or name.startswith("__") or name in internals.BOOKKEEPING:
        return object.__getattribute__(module, name)
    return current.listener.read_attribute(module, name)


def _reported(plain: Callable[[nn.Module, str, Any], None]) -> Callable[[nn.Module, str, Any], None]:
    def assign(module: nn.Module, name: str, value: Any) -> None:
        if current.listener is not None:
            current.listener.write_attribute(module, name)
        plain(module, name, value)

    return assign


def _function_apply(plain: Any) -> Any:
    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _as_one(plain.__get__(None, kind))(*args, **kwargs)

    return classmethod(apply)


def _on_symbols(plain: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if current.listener is None or kwargs or not any(isinstance(arg, Symbol) for arg in args):
            return plain(*args, **kwargs)
        return current.listener.compute(plain, *args)

    return function


def _as_one(plain: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return current.listener.call_function(plain, args, kwargs) if current.listener else plain(*args, **kwargs)

    return function


def _as_branch(plain: Callable[..., None]) -> Callable[..., None]:
    """For PyTorch's checks and those of `transformers`, which accept no symbol."""

    def check(cond: Any, *args: Any, **kwargs: Any) -> None:
        if current.listener is None:
            return plain(cond, *args, **kwargs)
        holds = cond() if callable(cond) else cond
        if not (holds.all() if isinstance(holds, torch.Tensor) else holds):
            plain(False, *args, **kwargs)

    return check


def _skipped(plain: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda module: None if current.listener else plain(module)


def _length(plain: Callable[[Any], int]) -> Callable[[Any], int]:
    return lambda value: value.size(0) if isinstance(value, torch.Tensor) and current.listener else plain(value)


@contextlib.contextmanager
def intercepting(modules: list[nn.Module]) -> Iterator[None]:
    """Patch Python and PyTorch for a while. In a thread with no listener, each patch does what it replaced."""
    kinds = {base for module in modules for base in type(module).__mro__}
    homes = {torch, math, rnn, *filter(None, [sys.modules.get(kind.__module__) for kind in kinds])}
    functions = {id(each): _on_symbols(each) for each in _ON_NUMBERS} | {id(f): _as_one(f) for f in _ON_SEQUENCES}
    functions |= {id(each): _as_branch(each) for each in (*internals.CHECKS, *library_checks())}
    with _one_at_a_time:
        patches: list[tuple[Any, str, Any]] = [
            *[(home, name, functions[id(f)]) for home in homes for name, f in vars(home).items() if id(f) in functions],
            (nn.Module, "__getattribute__", _attribute),
            (nn.Module, "__setattr__", _reported(nn.Module.__setattr__)),
            (torch.autograd.Function, "apply", _function_apply(vars(torch.autograd.Function)["apply"])),
            (nn.RNNBase, "flatten_parameters", _skipped(nn.RNNBase.flatten_parameters)),  # graphmod sees to that.
            (builtins, "len", _length(len)),
        ]
        with patched(patches), patched_calls(modules, _module_call):
            yield
