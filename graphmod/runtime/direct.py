"""The code for a graph that sits on one device. It is faster than the same model written by hand.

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
from graphmod.ir import standard
from graphmod.ir.codegen import Builder, Code, identifier
from graphmod.ir.steps import Kind, Lowered, Step, count_readers, private_values
from graphmod.ir.structure import Method, Ref
from graphmod.runtime.recompute import recomputed
from graphmod.runtime.whole import local_call
from graphmod.tables import leaves

_OPERATORS: dict[type, Callable[..., Any]] = {nn.ReLU: torch.relu, nn.Tanh: torch.tanh, nn.Sigmoid: torch.sigmoid}


def _inline(builder: Builder, step: Step, name: str) -> fx.Node:
    target, args, kwargs = step.target, builder.argument(step.args), builder.argument(step.kwargs)
    if isinstance(target, Method) and target.name.isidentifier() and not kwargs and isinstance(args[0], fx.Node):
        return builder.graph.create_node("call_method", target.name, args, name=identifier(name))
    if not isinstance(target, nn.Module):
        return builder.call(target, name, *args, kwargs=kwargs)
    if len(args) == 1 and not kwargs:
        if type(target) in _OPERATORS and not getattr(target, "inplace", False):
            return builder.function(_OPERATORS[type(target)], *args, name=name)
        if type(target) is nn.Linear and internals.parameters_of(target).keys() == {"weight", "bias"}:
            own = builder.attribute(target, name, f".{internals.PARAMETERS}")
            weight, bias = (builder.function(operator.getitem, own, key, name=key) for key in ("weight", "bias"))
            return builder.function(functional.linear, *args, weight, bias, name=name)
    return builder.call(target, name, *args, kwargs=kwargs, path=".forward")


def generate(lowered: Lowered) -> Code:
    builder = Builder(lowered.names)
    for ref in lowered.inputs:
        builder.input(ref)
    for stored in lowered.stored:
        builder.values[stored.ref] = builder.call(stored, f"read_{stored.key}", path=".read")
    readers = count_readers(lowered.steps, leaves(lowered.outputs, Ref))
    safe, held = private_values(lowered.steps, readers), {stored.ref for stored in lowered.stored}
    for step in lowered.steps:
        name = step.origin.name
        if step.kind is Kind.CHECK:
            node = builder.call(step.target, f"check_{name}", *builder.argument(step.args))
        elif (
            step.is_standard()
            and not step.recompute
            and (
                not standard.writes_first_operand(step.target, step.args, step.kwargs)
                or safe.issuperset(step.operands[:1])
            )
        ):
            node = builder.attribute_to(step, _inline(builder, step, name))
        else:
            function = local_call(step, readers, safe, held)
            operands = [builder.values[ref] for ref in step.operands]
            node = builder.call(recomputed(step, function) if step.recompute else function, name, *operands)
            builder.attribute_to(step, node)
        builder.values[step.ref] = node
    return builder.finish(lowered.outputs)
