"""Mirrors: real modules of the same class and settings, whose tensors can be swapped without touching the original."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.tables import LITERALS
from graphmod.tracing.declarations import PER_SHARD, call_declared, is_experts, is_rowwise

# A mirror with its original, by the original's id. Holding the original keeps that id from being used again.
Mirrors = dict[int, tuple[nn.Module, nn.Module]]
Attributes = list[tuple[dict[str, Any], dict[str, Any]]]  # Each module's `__dict__`, with a copy of it.
EXECUTOR = "_executor"  # The attribute in which a module of graphmod's caches its generated code.
_NOT_SETTINGS = internals.BOOKKEEPING | {EXECUTOR}


def _already_flat() -> None:
    """A mirror's `flatten_parameters`. Whoever gives it weights flattens them, before autograd has seen them."""


def mirror(module: nn.Module, mirrors: Mirrors) -> nn.Module:
    """Make the mirror of a module and its children, or bring the ones in `mirrors` up to date."""
    if id(module) not in mirrors:
        mirrors[id(module)] = (module, object.__new__(type(module)))
    copy = mirrors[id(module)][1]
    object.__setattr__(copy, "__class__", type(module))
    state = vars(copy)
    state.clear()
    state.update(vars(module))
    state[internals.PARAMETERS] = dict(internals.parameters_of(module))
    state[internals.BUFFERS] = dict(internals.buffers_of(module))
    state[internals.CHILDREN] = {
        name: None if child is None else mirror(child, mirrors) for name, child in internals.children_of(module).items()
    }
    return adapt(copy)


def adapt(module: nn.Module) -> nn.Module:
    """Make a module fit to be followed call by call. This changes it."""
    state = vars(module)
    internals.drop_compiled_call(module)
    if isinstance(module, nn.RNNBase):
        state["flatten_parameters"] = _already_flat
        internals.forget_rnn_weights(module)
    if is_rowwise(module) or state.get(PER_SHARD):
        state["forward"] = functools.partial(call_declared, module.forward, bool(state.get(PER_SHARD)))
    elif is_experts(module):
        state["forward"] = functools.partial(call_declared, module.forward, True)
    return module


def attributes_of(modules: Iterable[nn.Module]) -> Attributes:
    return [(vars(module), dict(vars(module))) for module in modules]


def put_back(attributes: Attributes) -> None:
    """Give modules the very attributes that they had, caches included."""
    for state, saved in attributes:
        state.update(saved)
        for name in state.keys() - saved.keys():
            del state[name]


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that a module's own code has set."""
    return {name: value for name, value in vars(module).items() if name not in _NOT_SETTINGS}


def _setting_key(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return (
            id(value) if nn.parameter.is_lazy(value) else (value.shape, value.dtype, value.requires_grad, value.is_leaf)
        )
    return value if isinstance(value, LITERALS) else id(value)


def fingerprint(modules: Iterable[nn.Module]) -> list[Any]:
    """Equal as long as the modules keep their classes, children, hooks, settings and the shapes of their tensors."""
    marks: list[Any] = [list(hooks) for hooks in internals.GLOBAL_HOOKS]
    pending = list(modules)
    while pending:
        module = pending.pop()
        held = settings_of(module)
        held.update([*internals.parameters_of(module).items(), *internals.buffers_of(module).items()])
        marks.append((id(module), type(module), *held, *map(_setting_key, held.values())))
        marks += [list(hooks.items()) for hooks in internals.hooks_of(module) if hooks]
        pending += [child for child in internals.children_of(module).values() if child is not None]
    return marks
