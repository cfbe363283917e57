"""Recognising steps that do the same work, so that a long graph's repeated layers are looked at once.

Only costs rest on this. The executors prove for themselves what they split.
"""

import functools
import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.ir.steps import Step
from graphmod.ir.structure import Composite, Method, Ref
from graphmod.tables import LITERALS, outline
from graphmod.tracing.mirror import settings_of

_DEPTH = 3


def _key(value: Any, depth: int = 0) -> Any:
    if isinstance(value, LITERALS):
        return type(value), value
    if isinstance(value, torch.Tensor):
        return id(value) if nn.parameter.is_lazy(value) else (value.shape, value.dtype, value.requires_grad)
    if isinstance(value, Method):
        return Method, value.name
    inner = functools.partial(_key, depth=depth + 1)
    if depth > _DEPTH:
        return id(value)
    if isinstance(value, nn.Module):
        own = [
            (path, type(each), outline([settings_of(each), *internals.tensor_tables(each)], inner), _hooks(each))
            for path, each in value.named_modules(remove_duplicate=False)
        ]
        return tuple(own)
    if isinstance(value, Composite):  # Its code reaches all else through globals of its own.
        constants = [each for name, each in value.function.__globals__.items() if name != "__builtins__"]
        return value.function.__code__, outline(constants, inner)
    if isinstance(value, functools.partial):
        return outline((value.func, value.args, value.keywords), inner)
    if isinstance(value, types.FunctionType):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # A variable that is not bound yet.
            return id(value)
        return value.__code__, outline((cells, value.__defaults__, value.__kwdefaults__), inner)
    return id(value)


def _hooks(module: nn.Module) -> Hashable:
    return tuple(id(hook) for table in internals.hooks_of(module) for hook in table.values())


def likeness(step: Step) -> Hashable:
    """Equal for steps with the same code, settings and shapes of weights, that take their operands in the same way."""
    places = {ref: place for place, ref in enumerate(step.operands)}
    return outline(
        (step.target, step.args, step.kwargs), lambda leaf: places[leaf] if isinstance(leaf, Ref) else _key(leaf)
    )
