"""What users may declare about a module, where analysis cannot find it out."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError

ROWWISE, PER_SHARD = "_graphmod_rowwise", "_graphmod_per_shard_statistics"
Target = TypeVar("Target", bound=Callable[..., Any])
Module = TypeVar("Module", bound=nn.Module)


class _Following(threading.local):
    """What follows this thread's calls one by one: an analysis, a shard, or its guard."""

    mode: Any = None


following = _Following()


def is_experts(module: Any) -> bool:
    """Whether it is Hugging Face's layer of experts, which sends each token to those that a router has chosen."""
    return isinstance(module, nn.Module) and "is_transposed" in vars(module) and hasattr(type(module), "_apply_gate")


def is_rowwise(module: nn.Module) -> bool:
    return bool(vars(module).get(ROWWISE)) or is_experts(module)


def call_declared(function: Callable[..., Any], local: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that counts as one row-wise operation, whatever it does inside."""
    mode = None if torch.compiler.is_dynamo_compiling() else following.mode
    return function(*args, **kwargs) if mode is None else mode.unit(function, local, args, kwargs)


def rowwise(target: Target) -> Target:
    """Declare that each row of a module's or function's result depends on that row of its input alone.

    This is for code that graphmod cannot see through, such as a custom `autograd.Function`, NumPy or a C++ kernel,
    and covers its backward too. It holds wherever the module is called, also inside another. graphmod takes your
    word and splits it: check with `verify`. Returns the module itself, or a wrapped function.
    """
    if isinstance(target, nn.Module):
        setattr(target, ROWWISE, True)
        return target
    if not callable(target):
        raise GraphError(f"rowwise takes a module or a function, not {type(target).__name__}.")
    wrapped: Any = functools.update_wrapper(functools.partial(call_declared, target, False), target)
    return wrapped


def per_shard_statistics(module: Module) -> Module:
    """Let every BatchNorm in a module normalise each shard by that shard's own statistics, as DDP does.

    Shards then need not meet there, and results depend on the devices. Running statistics follow the first shard.
    Returns the module.
    """
    norms = [inner for inner in module.modules() if isinstance(inner, internals.BatchNorm)]
    if not norms:
        raise GraphError(f"per_shard_statistics found no BatchNorm in {type(module).__name__}.")
    for norm in norms:
        setattr(norm, PER_SHARD, True)
    return module
