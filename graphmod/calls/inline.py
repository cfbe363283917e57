"""Writing a standard step straight into generated code, which is faster than the same model written by hand.

A standard layer with no hook is called past `Module.__call__`, and the commonest are replaced by their operator.
Weights are still read from their modules at every call.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from graphmod import internals
from graphmod.ir.codegen import Builder, identifier
from graphmod.ir.steps import Step
from graphmod.ir.structure import Composite, Method, Ref
from graphmod.tables import leaves
from graphmod.tracing.calls import words

_OPERATORS: dict[type, Callable[..., Any]] = {nn.ReLU: torch.relu, nn.Tanh: torch.tanh, nn.Sigmoid: torch.sigmoid}
_CHOOSING_A_DEVICE = words("""
    to cpu cuda xpu type pin_memory tensor as_tensor asarray scalar_tensor from_numpy zeros ones empty empty_strided
    empty_permuted full eye arange range linspace logspace rand randn randint randperm normal tril_indices triu_indices
    fftfreq rfftfreq fft_fftfreq fft_rfftfreq
""")


def stays_with_operands(step: Step) -> bool:
    """Whether a standard step's results are sure to be on the device of its weights and operands."""
    target = step.target
    if isinstance(target, nn.Module | Composite):
        return True
    name = target.name if isinstance(target, Method) else getattr(target, "__name__", "")
    chooses = name in _CHOOSING_A_DEVICE or name.endswith(("_window", "_tensor")) or "device" in step.kwargs
    return bool(step.operands) and not chooses and not leaves((step.args, step.kwargs), torch.device)


def inline(builder: Builder, step: Step, values: dict[Ref, fx.Node] | None = None) -> fx.Node:
    """Write a standard step's call. `values` overrides what some of its operands are."""
    target, name = step.target, step.origin.name
    args, kwargs = builder.argument(step.args, values), builder.argument(step.kwargs, values)
    if isinstance(target, Method) and target.name.isidentifier() and not kwargs and isinstance(args[0], fx.Node):
        return builder.graph.create_node("call_method", target.name, args, name=identifier(name))
    if not isinstance(target, nn.Module):
        return builder.call(target.function if isinstance(target, Composite) else target, name, *args, kwargs=kwargs)
    if len(args) == 1 and not kwargs:
        if type(target) in _OPERATORS and not getattr(target, "inplace", False):
            return builder.function(_OPERATORS[type(target)], *args, name=name)
        if type(target) is nn.Dropout and not target.inplace:
            chance, training = (builder.attribute(target, name, f".{key}") for key in ("p", "training"))
            return builder.function(torch.dropout, *args, chance, training, name=name)
        if type(target) in (nn.Linear, nn.LayerNorm) and internals.parameters_of(target).keys() == {"weight", "bias"}:
            own = builder.attribute(target, name, f".{internals.PARAMETERS}")
            weight, bias = (builder.function(operator.getitem, own, key, name=key) for key in ("weight", "bias"))
            if type(target) is nn.Linear:
                return builder.function(functional.linear, *args, weight, bias, name=name)
            shape, eps = (builder.attribute(target, name, f".{key}") for key in ("normalized_shape", "eps"))
            return builder.function(torch.layer_norm, *args, shape, weight, bias, eps, name=name)
    return builder.call(target, name, *args, kwargs=kwargs, path=".forward")
