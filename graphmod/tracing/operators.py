"""A step as a list of PyTorch calls, which can be made again on pieces of its tensors."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.tables import LITERALS, leaves, map_leaves, map_type, refill
from graphmod.tracing import calls
from graphmod.tracing.autocast import cast_to, casting, result_dtypes
from graphmod.tracing.kernels import empty
from graphmod.tracing.sandbox import try_call
from graphmod.tracing.specs import TensorSpec
from graphmod.tracing.standins import StandIns
from graphmod.tracing.trace import UNIT, Lessons, Op, Recorder, Slot, Trace

# Code that asks one of these may get another answer from a stand-in than from a real tensor.
_UNFAITHFUL = calls.words("is_meta requires_grad grad_fn is_leaf is_inference stride storage_offset _version")
_UNFAITHFUL |= calls.words("is_contiguous dim_order is_conj is_neg")
_UNREPEATABLE = calls.READS | calls.words("batch_norm instance_norm as_strided cpu cuda xpu pin_memory") | {UNIT}
_PLAIN = (Slot, *LITERALS, torch.memory_format, torch.layout)
Modes = tuple[bool, torch.dtype | None]  # Whether gradients are on, and autocast's dtype.


@dataclass(eq=False)
class Operators:
    """`trace.ops` compute all that the step does if it is `repeatable`. `modes` are those that its code has changed."""

    trace: Trace
    repeatable: bool
    names: tuple[str, ...]  # Of its calls, as a script has them.
    modes: dict[Op, Modes] = field(default_factory=dict)


class _Recorder(Recorder):
    """It looks inside multi-head attention, and has the dtypes that autocast would give."""

    def __init__(self, device: torch.device, modes: Modes) -> None:
        super().__init__(device, Lessons(), autocast=False)
        self.outer, self.modes, self.asked = modes, dict[Op, Modes](), False
        self.names: list[str] = []
        self._casting = casting(device.type, modes[1])

    def __enter__(self) -> Any:
        self._casting.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._casting.__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.multi_head_attention_forward:
            names = [*self.names, calls.name_of(func)]
            TorchFunctionMode.__enter__(self)
            try:
                return internals.body_of(func)(*args, **kwargs or {})
            finally:
                TorchFunctionMode.__exit__(self, None, None, None)
                self.names = names
        self.asked |= calls.name_of(func) in _UNFAITHFUL
        count, modes = len(self.trace.ops), (torch.is_grad_enabled(), cast_to(self.device.type))
        result = super().__torch_function__(func, types, args, kwargs)
        self.names += [op.name for op in self.trace.ops[count:]]
        if modes != self.outer:
            self.modes.update(dict.fromkeys(self.trace.ops[count:], modes))
        return result

    def compute(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        in_place = calls.is_in_place(func) or kwargs.get("inplace")
        if cast_to(self.device.type) is None or in_place or name in calls.READS:
            return StandIns.call(self, func, name, args, kwargs)
        result = self.with_mixed_precisions(func, name, args, kwargs)
        if not (tensors := leaves(result, torch.Tensor)):
            return result
        if (dtypes := result_dtypes(func, args, kwargs, self.device)) is None or len(dtypes) != len(tensors):
            raise NotImplementedError(f"the dtype of {name} under autocast is not known")
        return refill(result, map(torch.Tensor.to, tensors, dtypes), torch.Tensor)

    def _trace_backward(self) -> None:
        """A step with a backward of its own is never made again from its calls."""


def _writes_a_copy(op: Op, later: list[Op], trace: Trace) -> bool:
    """Whether it would do the same to a copy of its first operand: nothing else in that memory is read again."""
    first, written = op.args[0] if op.args else None, [each for each in op.operands if each.storage in op.written]
    if not isinstance(first, Slot) or first.real is not None or any(each is not first for each in written):
        return False
    if first.storage not in op.written or len(op.results) != 1 or op.results[0].storage != first.storage:
        return False
    read = [*[slot for each in later for slot in each.operands], *leaves(trace.outputs, Slot)]
    return all(slot.storage != first.storage or slot.index >= op.results[0].index for slot in read)


def writes(op: Op) -> bool:
    return any(slot.storage in op.written for slot in leaves((op.args, op.kwargs), Slot))


def _is_repeatable(trace: Trace, recorder: _Recorder, held: set[int]) -> bool:
    if trace.untraced or trace.custom_backward or leaves(trace.outputs, type):
        return False
    if any(slot.real is not None and id(slot.real) not in held for slot in trace.slots):
        return False
    for place, op in enumerate(trace.ops):
        given = leaves((op.args, op.kwargs))
        if op.name in _UNREPEATABLE or "::" in op.name or not all(isinstance(each, _PLAIN) for each in given):
            return False
        if set(leaves(given, torch.device)) - {recorder.device} or isinstance(op.kwargs.get("device"), str | int):
            return False
        if op.name in ("to", "type") and leaves(given, str):
            return False
        if writes(op) and (op in recorder.modes or not _writes_a_copy(op, trace.ops[place + 1 :], trace)):
            return False
    return True


def trace_operators(
    step: Step, operands: dict[Ref, Any], held: set[int], device: torch.device, modes: Modes
) -> Operators | None:
    """For operands of these specs. `held` are the ids of its modules' tensors. None if it cannot run without data."""
    recorder = _Recorder(device, modes)

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, TensorSpec):
            return leaf
        tensor = empty(leaf.shape, leaf.dtype, leaf.order)
        if modes[0] and leaf.requires_grad:
            tensor = tensor.requires_grad_().clone()
        return recorder.input(tensor, from_rows=True)

    def arguments() -> Any:
        values = {ref: map_leaves(stand_in, specs) for ref, specs in operands.items()}
        return map_type(Ref, values.__getitem__, (step.args, step.kwargs))

    plain = all(isinstance(leaf, (TensorSpec, *LITERALS)) for leaf in leaves(operands))
    standard = step.is_standard() and plain
    outcome = try_call(step.target, arguments, recorder, recorder.finish, grad=modes[0], standard=standard)
    if outcome.error or outcome.wrote:
        return None
    trace: Trace = outcome.result
    trace = dataclasses.replace(trace, ops=list(filter(_has_tensors, trace.ops)))
    repeatable = plain and (standard or not recorder.asked) and _is_repeatable(trace, recorder, held)
    return Operators(trace, repeatable, tuple(recorder.names), recorder.modes)


def _has_tensors(op: Op) -> bool:
    return bool(op.results or op.operands)
