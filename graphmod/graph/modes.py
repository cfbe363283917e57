"""Making `F.dropout(node)` and its relatives follow the graph's `train()` and `eval()`."""

import functools
import sys
from typing import Any

import torch
from torch.nn import functional

from graphmod.graph.usage import was_passed
from graphmod.ir.structure import Formula

_TRAINING = Formula("mode", (True, False), True)
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
# The position of each one's `training`.
_POSITIONS: dict[Any, int] = {getattr(functional, name): 2 for name in _DROPOUTS}
_POSITIONS |= {functional.rrelu: 3, torch.rrelu: 3, torch.rrelu_: 3, functional.multi_head_attention_forward: 13}


def is_mode(value: Any) -> bool:
    return isinstance(value, Formula) and value.name == "mode" and value.value is True


def as_written(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that `__torch_function__` got, without a `training` that the function itself filled in."""
    if function not in _POSITIONS or "training" not in kwargs or not hasattr(function, "__code__"):
        return kwargs
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    defaults = function.__defaults__
    default = defaults[_POSITIONS[function] - function.__code__.co_argcount + len(defaults)]
    if (
        kwargs["training"] is not default
        or not frame.f_back
        or was_passed(frame.f_back, "training", _POSITIONS[function])
    ):
        return kwargs
    return {key: value for key, value in kwargs.items() if key != "training"}


def following_mode(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments, with a formula for whatever is to depend on the mode."""
    bound, keywords = (), {}
    if isinstance(target, functools.partial):
        target, bound, keywords = target.func, target.args, target.keywords
    if target is functional.scaled_dot_product_attention:
        if len(args) > 4:
            return (*args[:4], _while_training(args[4]), *args[5:]), kwargs
        chance = _while_training((keywords | kwargs).get("dropout_p"))
        return args, kwargs | {"dropout_p": chance} if isinstance(chance, Formula) else kwargs
    position = next((position for function, position in _POSITIONS.items() if function is target), -1)
    if len(bound) + len(args) <= position and "training" not in keywords | kwargs:
        return args, kwargs | {"training": _TRAINING}
    return args, kwargs


def _while_training(chance: Any) -> Any:
    return Formula("mode", (float(chance), 0.0), float(chance)) if isinstance(chance, float) and chance else chance
