"""A method that cannot be followed, and that calls no sub-module, is one node. The rest of its `forward` is opened."""

import inspect
import traceback
from typing import Any

import torch
from torch import nn

from graphmod import internals


def to_blame(module: nn.Module, refusal: BaseException) -> str | None:
    """The outermost of the module's own methods in which the trouble arose."""
    for frame, _ in traceback.walk_tb((refusal.__cause__ or refusal).__traceback__):
        code = frame.f_code
        method = inspect.unwrap(getattr(type(module), code.co_name, None) or to_blame)
        own = getattr(method, "__code__", None) is code and not hasattr(nn.Module, code.co_name)
        if own and code.co_argcount and frame.f_locals.get(code.co_varnames[0]) is module:
            return code.co_name
    return None


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    tables = (vars(module), *internals.tensor_tables(module))
    return {name: value for table in tables for name, value in table.items() if isinstance(value, torch.Tensor)}


def call_method(
    module: nn.Module, name: str, training: bool, tensors: dict[str, torch.Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    """The method gets a copy of its module that has the node's operands for its tensors, and no children."""
    shell = object.__new__(type(module))
    state = vars(module) | {"training": training, internals.CHILDREN: {}} | tensors
    vars(shell).update(state)
    result = getattr(shell, name)(*args, **kwargs)
    if vars(shell).keys() != state.keys() or any(vars(shell)[key] is not value for key, value in state.items()):
        raise RuntimeError(f"{name} has changed an attribute of its module, which an imported graph cannot keep")
    return result
