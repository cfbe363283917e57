"""Which calls are PyTorch's or graphmod's own, and so do what they are known to do."""

import enum
import operator
import types
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.ir.structure import Composite, Method, Ref
from graphmod.tables import LITERALS, leaves

_PACKAGES = ("torch.nn.modules.", "graphmod.layers.")
_FUNCTION_HOMES = {
    "torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._fft", "torch._C._linalg",
    "torch._C._special", "_operator", "graphmod.tables", "graphmod.layers.containers", "graphmod.layers.experts",
}  # fmt: skip
# These allocate their result and do not save it for backward.
_FRESH_MODULES = (nn.Linear, nn.LayerNorm, nn.GroupNorm, internals.BatchNorm, internals.Convolution)
_FRESH_FUNCTIONS = (operator.add, operator.sub, operator.mul, operator.matmul, torch.cat, torch.stack, torch.add)
_PLAIN_VALUES = (Ref, *LITERALS, enum.Enum, torch.memory_format, torch.layout)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return any(internals.hooks_of(module)) or any(internals.GLOBAL_HOOKS) or "forward" in vars(module)


def is_standard_layer(module: nn.Module) -> bool:
    """Whether the module itself, leaving its children aside, is standard: of an exact type, and with no hook."""
    kind = type(module)
    return kind.__module__.startswith(_PACKAGES) and not is_intercepted(module) and not internals.is_lazy(module)


def is_standard_function(function: Any) -> bool:
    if isinstance(function, Method):
        return hasattr(torch.Tensor, function.name)
    routine = isinstance(function, types.FunctionType | types.BuiltinFunctionType)
    return function is getattr or (routine and function.__module__ in _FUNCTION_HOMES)


def is_standard_module(module: nn.Module) -> bool:
    """A replica may hold its own `forward` as an attribute, to skip the search for hooks."""
    return all(
        is_standard_layer(inner)
        and all(
            is_standard_function(value) or value == inner.forward for value in vars(inner).values() if callable(value)
        )
        for inner in module.modules()
    )


def is_plain(value: Any) -> bool:
    """Whether a table holds only `Ref`s and constants that are neither tensors nor the user's objects."""
    return all(isinstance(leaf, _PLAIN_VALUES) for leaf in leaves(value))


def is_standard_target(target: Any) -> bool:
    if isinstance(target, Composite):
        return target.standard
    return is_standard_module(target) if isinstance(target, nn.Module) else is_standard_function(target)


def is_standard_call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether no code of the user's runs in this call."""
    return is_standard_target(target) and is_plain((args, kwargs))


def makes_fresh_value(target: Any) -> bool:
    if isinstance(target, nn.Module):
        return isinstance(target, _FRESH_MODULES) and is_standard_layer(target)
    return any(target is function for function in _FRESH_FUNCTIONS)


def has_in_place_name(target: Any) -> bool:
    name = target.name if isinstance(target, Method) else getattr(target, "__name__", "")
    if getattr(target, "__module__", None) == "_operator":
        return name in ("setitem", "iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior", "ixor", "imod")
    return name.endswith("_") and not name.endswith("__")


def writes_first_operand(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a standard call may work in place."""
    if isinstance(target, Composite):  # Whatever its name is.
        return not target.standard
    if isinstance(target, nn.Module):
        return any(vars(inner).get("inplace") for inner in target.modules())
    if getattr(target, "__module__", None) == "torch.nn.functional" and any(arg is True for arg in args):
        return True
    return bool(kwargs.get("inplace")) or has_in_place_name(target)
