"""What a step gives and where its gradient goes, found on stand-ins: nothing real is computed, drawn or changed."""

import types
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.graph.checks import UNKNOWN
from graphmod.ir.labels import kind_of
from graphmod.ir.standard import is_standard_function
from graphmod.ir.steps import Step
from graphmod.ir.structure import Method, Ref
from graphmod.tables import LITERALS, children, leaves, map_type, outline
from graphmod.tracing.kernels import empty
from graphmod.tracing.mirror import settings_of
from graphmod.tracing.sandbox import try_call
from graphmod.tracing.shapes import Free, Mismatch, Spec, infer
from graphmod.tracing.standins import StandIns

_MOST_SLOW_TRIALS = 600
_DEEPEST = 16  # Levels of modules that are compared.

# For calls that cannot be tried, because a shape is unknown.
_NO_GRADIENT = {
    "detach", "detach_", "size", "dim", "numel", "zeros_like", "ones_like", "full_like", "empty_like", "rand_like",
    "randn_like", "new_zeros", "new_ones", "new_full", "new_empty",
}  # fmt: skip
_INTEGER = {
    "argmax", "argmin", "argsort", "long", "int", "bool", "lt", "le", "gt", "ge", "eq", "ne", "isnan", "isfinite",
    "any", "all", "nonzero", "one_hot",
}  # fmt: skip


@dataclass(frozen=True)
class Flow:
    """Where the gradient of one result goes: to these operands, by position, and perhaps to weights."""

    operands: tuple[int, ...]
    weighted: bool


def is_differentiable(known: Any) -> bool:
    return isinstance(known, Spec) and (known.dtype.is_floating_point or known.dtype.is_complex)


def gives_integers(step: Step) -> bool:
    return is_standard_function(step.target) and kind_of(step.target) in _INTEGER


class Inference:
    """Remembers its answers, so that a block that is repeated is tried once.

    A trial of the user's own code is slow. Once many unlike calls have had one, the rest stay unknown.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._flows: dict[Hashable, list[Flow] | None] = {}
        self._slow: set[Hashable] = set()

    def result(self, step: Step, operands: list[Any]) -> Any:
        """A table of specs and plain values, or `UNKNOWN`."""
        if (key := self._admit(step, operands)) is None:
            return UNKNOWN
        if key not in self._results:
            args, kwargs = _arguments(step, operands)
            try:
                found = infer(step.target, args, kwargs)
            except Mismatch:
                found = None
            self._results[key] = UNKNOWN if found is None else found
        return self._results[key]

    def _admit(self, step: Step, operands: list[Any]) -> Hashable | None:
        """The key of a call that may be tried."""
        if not _can_try(step, operands):
            return None
        if (key := _key(step, operands)) not in self._slow and not step.is_standard():
            if len(self._slow) == _MOST_SLOW_TRIALS:
                return None
            self._slow.add(key)
        return key

    def flows(self, step: Step, operands: list[Any], results: int) -> list[Flow]:
        """One for each leaf of the result. Where a trial cannot tell, a gradient is taken to reach everything."""
        # The stand-in for a recurrent layer has the right shape, but does not descend from the layer's input.
        recurrent = any(isinstance(inner, nn.RNNBase) for module in step.modules for inner in module.modules())
        if not recurrent and (key := self._admit(step, operands)) is not None:
            if key not in self._flows:
                self._flows[key] = _try_flows(step, operands)
            if (flows := self._flows[key]) is not None and len(flows) == results:
                return flows
        name = step.args[1] if step.target is getattr else kind_of(step.target)
        if is_standard_function(step.target) and name in (*_NO_GRADIENT, "data", "shape", "dtype", "device", "ndim"):
            return [Flow((), False)] * results
        return [Flow(tuple(range(len(operands))), any(each.requires_grad for each in _tensors(step)))] * results


def _tensors(step: Step) -> list[torch.Tensor]:
    weights = [weight for module in step.modules for weight in module.parameters()]
    return weights + leaves((step.args, step.kwargs), torch.Tensor)


def _can_try(step: Step, operands: list[Any]) -> bool:
    """Shape inference would give a lazy module its weights."""
    lazy = any(internals.is_lazy(inner) for module in step.modules for inner in module.modules())
    return not lazy and not leaves(operands, Ref)


def _arguments(step: Step, operands: list[Any]) -> Any:
    return map_type(Ref, dict(zip(step.operands, operands, strict=True)).__getitem__, (step.args, step.kwargs))


def _likeness(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Equal for things that stand-ins cannot tell apart: the same code, settings and shapes."""
    if isinstance(value, LITERALS):
        return repr(value)
    if isinstance(value, torch.Tensor):  # The values of a mask or an index may decide a shape.
        plain = value.is_floating_point() and not value.is_nested and not nn.parameter.is_lazy(value)
        return (value.shape, value.dtype, value.requires_grad) if plain else id(value)
    if id(value) in within or len(within) > _DEEPEST:
        return id(value)
    if isinstance(value, nn.Module) and not any(internals.hooks_of(value)) and not internals.is_compiled(value):
        buffers = {name: each for name, each in internals.buffers_of(value).items() if name != "num_batches_tracked"}
        held: Any = [settings_of(value), internals.parameters_of(value), buffers, internals.children_of(value)]
    elif isinstance(value, types.FunctionType) and not value.__closure__:  # Such as a lambda in a loop.
        held = [id(value.__code__), id(value.__globals__), value.__defaults__, value.__kwdefaults__]
    elif children(value) is not None:
        held = value
    else:
        return value if isinstance(value, Ref | Method) else id(value)
    return type(value), outline(held, lambda leaf: _likeness(leaf, (*within, id(value))))


def _key(step: Step, operands: list[Any]) -> Hashable:
    places = map_type(Ref, lambda ref: Ref(step.operands.index(ref)), (step.args, step.kwargs))
    forms = tuple(each if isinstance(each, Spec | Free) else repr(each) for each in operands)
    return _likeness(step.target), _likeness(places), forms


def _try_flows(step: Step, operands: list[Any]) -> list[Flow] | None:
    positions: dict[int, int] = {}
    made: list[torch.Tensor] = []

    def stand_in(position: int, known: Any) -> Any:
        if not isinstance(known, Spec):
            return known.values[0] if isinstance(known, Free) else known
        shape = tuple(size.values[0] if isinstance(size, Free) else size for size in known.sizes)
        made.append(leaf := empty(shape, known.dtype).requires_grad_(is_differentiable(known)))
        positions[id(leaf)] = position
        return leaf.clone()  # The call may work in place.

    def arguments() -> Any:
        return _arguments(step, [stand_in(*pair) for pair in enumerate(operands)])

    def flows(results: Any) -> list[Flow]:
        # The stand-in for a weight takes a gradient even if the weight is frozen.
        found, trained = [], any(tensor.requires_grad for tensor in _tensors(step))
        for result in leaves(results):
            reached = _autograd_leaves(result) if isinstance(result, torch.Tensor) else set()
            sources = sorted(positions[each] for each in reached if each in positions)
            found.append(Flow(tuple(sources), trained and len(sources) < len(reached)))
        return found

    outcome = try_call(step.target, arguments, StandIns(CPU), flows, grad=True, standard=step.is_standard())
    return None if outcome.error else outcome.result


def _autograd_leaves(tensor: torch.Tensor) -> set[int]:
    """The ids of the tensors that a gradient would accumulate in."""
    if tensor.grad_fn is None:
        return {id(tensor)} if tensor.requires_grad else set()
    pending: list[Any] = [tensor.grad_fn]
    seen = set(pending)
    while pending:
        new = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= new
        pending += new
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
