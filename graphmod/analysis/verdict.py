"""Deciding whether one step may run on shards, and what the shards must then be seen to do."""

import dataclasses
import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.analysis import calls, losses
from graphmod.analysis.forms import Count, Cut, Form, form_of
from graphmod.analysis.kernels import ReadsData, empty
from graphmod.analysis.mirror import fingerprint, settings_of
from graphmod.analysis.proof import Proof, first_hazard
from graphmod.analysis.rules import NotRowWise, needs_all_shards
from graphmod.analysis.sandbox import NeedsInput, Outcome, try_call
from graphmod.analysis.standins import StandIns
from graphmod.analysis.trace import UNIT, Op, Recorder, Slot, Trace
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.tables import LITERALS, Leaf, leaves, map_leaves, map_type, outline, refill


@dataclass(frozen=True, slots=True)
class Conditions(Leaf):
    """What in the calling thread bears on a verdict."""

    grad: bool = True
    autocast: bool = False
    serial: bool = False  # Shards must run one after another, and so cannot meet.


@dataclass(frozen=True, slots=True)
class Line(Leaf):
    """One call that a shard is to make."""

    key: Hashable
    random: bool
    meets: bool


@dataclass(eq=False)
class Verdict(Leaf):
    """A step may be split if there is no `reason` against it."""

    step: Step
    settings: list[Any]
    surroundings_hold: Callable[[], bool] = lambda: True
    reason: str | None = None
    final: bool = False  # The reason stands however the operands are cut.
    outputs: Any = None
    # For each size of shard. Empty where nothing needs following: the step is standard, and shards keep to themselves.
    scripts: dict[int, list[Line]] = field(default_factory=dict)
    meets: bool = False
    buffers: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # Those that it updates.
    overwrites: frozenset[Ref] = frozenset()

    def __post_init__(self) -> None:
        self.training = [inner.training for module in self.step.modules for inner in module.modules()]

    def holds(self) -> bool:
        """Whether the code behind the step is still as it was analysed."""
        return fingerprint(self.step.modules) == self.settings and self.surroundings_hold()


class _Unsplittable(NotRowWise):
    """No other cut of the operands would help."""


def tensor_places(modules: Sequence[nn.Module]) -> list[tuple[nn.Module, str | None, str]]:
    """Where modules keep tensors: the module, the table in it (None for a plain attribute) and the name."""
    places: list[tuple[nn.Module, str | None, str]] = []
    for module in dict.fromkeys(inner for outer in modules for inner in outer.modules()):
        for table in (internals.PARAMETERS, internals.BUFFERS, None):
            held = settings_of(module) if table is None else vars(module)[table]
            places += [(module, table, name) for name, value in held.items() if isinstance(value, torch.Tensor)]
    return places


def holder(module: nn.Module, table: str | None) -> dict[str, Any]:
    return vars(module) if table is None else vars(module)[table]


def pads_with_zeros(modules: Sequence[nn.Module], grad: bool) -> bool:
    """Whether a `TransformerEncoder` would take its fast path, which zeroes padded positions or not by all masks."""
    return any(
        isinstance(inner, nn.TransformerEncoder)
        and getattr(inner, "use_nested_tensor", False)
        and not inner.layers[0].training
        and not (grad and any(weight.requires_grad for weight in inner.layers[0].parameters()))
        for module in modules
        for inner in module.modules()
    )


def _stand_in(form: Form, rows: int, conditions: Conditions) -> torch.Tensor:
    """Autocast does not act on the meta device, so what it has made half precision is shown as float32."""
    halved = conditions.autocast and form.dtype in (torch.float16, torch.bfloat16)
    tensor = empty(form.shape_at(rows), torch.float32 if halved else form.dtype, form.order)
    if conditions.grad and form.requires_grad:
        tensor = tensor.requires_grad_().clone()  # Not a leaf, which could not be changed in place.
        internals.forbid_data_access(tensor)
    return tensor


def _try(step: Step, operands: dict[Ref, Any], make: Callable[[Any], Any], mode: StandIns, grad: bool) -> Outcome:
    def arguments() -> Any:
        values = {ref: map_leaves(make, value) for ref, value in operands.items()}
        return map_type(Ref, values.__getitem__, (step.args, step.kwargs))

    return try_call(step.target, arguments, mode, grad=grad, standard=_is_standard(step, operands))


def _is_standard(step: Step, operands: dict[Ref, Any]) -> bool:
    return step.is_standard() and all(isinstance(leaf, (Leaf, *LITERALS)) for leaf in leaves(operands))


def predict(step: Step, operands: dict[Ref, Any], device: torch.device, conditions: Conditions) -> Any:
    """The likely forms of a whole step's result, or `NotImplemented`. Branches on data go one way at a guess."""

    def make(leaf: Any) -> Any:
        if isinstance(leaf, Form):
            return _stand_in(dataclasses.replace(leaf, axis=None), 0, conditions)
        return leaf.at(leaf.cut.rows) if isinstance(leaf, Count) else leaf

    outcome = _try(step, operands, make, StandIns(device, guess=True), conditions.grad)
    if outcome.error:
        return NotImplemented
    return map_type(torch.Tensor, lambda tensor: dataclasses.replace(form_of(tensor), device=device), outcome.result)


class _Trial:
    def __init__(
        self, step: Step, operands: dict[Ref, Any], cut: Cut, conditions: Conditions, answers: Sequence[Any]
    ) -> None:
        self.step, self.operands, self.cut, self.conditions, self.answers = step, operands, cut, conditions, answers
        self.alone = len(cut.sizes) == 1
        self.verdict = Verdict(step, fingerprint(step.modules))

    def run(self, home: torch.device, stored: frozenset[Ref]) -> None:
        verdict, forms = self.verdict, leaves(self.operands, Form)
        if not self.alone and any(
            internals.has_backward_hook(inner) for m in self.step.modules for inner in m.modules()
        ):
            raise _Unsplittable("has a backward hook")
        whole = self._trace(self.cut.rows)
        if hazard := first_hazard(whole, alone=self.alone) or self._fast_path(whole):
            raise _Unsplittable(hazard)
        traces = {self.cut.rows: whole}
        if any(form.axis for form in forms) or leaves(self.operands, Count):
            traces |= {rows: self._trace(rows) for rows in set(self.cut.sizes) - {self.cut.rows}}
        for slot, form in zip(whole.inputs, forms, strict=True):
            slot.axis = form.axis
        proof = Proof(traces, alone=self.alone)
        proof.check()
        self._note_writes(whole, stored)
        verdict.outputs = self._outputs(traces, home)
        inner_meets = not self.alone and any(op.name == "batch_norm" and needs_all_shards(op) for op in whole.inner_ops)
        verdict.meets = bool(proof.meetings) or (inner_meets and any(op.function is False for op in whole.ops))
        if verdict.meets and self.conditions.serial:
            raise _Unsplittable("needs all shards at once, and saved-tensor hooks or a dispatch mode keep them in turn")
        delicate = any(op.random or op.name == UNIT or op.name in calls.READS for op in whole.ops)
        if verdict.meets or delicate or not _is_standard(self.step, self.operands):
            for rows in self.cut.sizes:
                ops = enumerate(traces.get(rows, whole).ops)
                verdict.scripts[rows] = [Line(op.key, op.random, place in proof.meetings) for place, op in ops]

    def _trace(self, rows: int) -> Trace:
        trace, made = self._record(rows)
        if not _is_standard(self.step, self.operands) and _outlives(made):
            raise _Unsplittable("keeps a tensor for later")
        return trace

    def _record(self, rows: int) -> tuple[Trace, list[weakref.ref[torch.Tensor]]]:
        recorder = Recorder(self.cut.devices[0], self.answers)

        def make(leaf: Any) -> Any:
            if isinstance(leaf, Form):
                return recorder.input(_stand_in(leaf, rows, self.conditions), from_rows=self.alone or bool(leaf.axis))
            return leaf.at(rows) if isinstance(leaf, Count) else leaf

        outcome = _try(self.step, self.operands, make, recorder, self.conditions.grad)
        self.verdict.surroundings_hold = outcome.surroundings_hold
        if outcome.wrote:
            raise _Unsplittable(f"changes {outcome.wrote}")
        if isinstance(outcome.error, NeedsInput):
            raise _Unsplittable("is lazy, and has no weights yet")
        if isinstance(outcome.error, ReadsData):
            raise NotRowWise("branches on the data, or reads it")
        if outcome.error:
            cause = f"{type(outcome.error).__name__}: {str(outcome.error).strip()[:120]}".splitlines()[0]
            if rows == self.cut.rows:
                raise _Unsplittable(f"cannot be analysed ({cause})")
            raise NotRowWise(f"does not run on a part of the batch ({cause})")
        trace = recorder.finish(outcome.result)
        made = [weakref.ref(tensor) for tensor in recorder.tensors]
        recorder.release()
        return trace, made

    def _fast_path(self, trace: Trace) -> str | None:
        attention = [op for op in trace.ops if op.name == "multi_head_attention_forward"]
        padded = any(losses.bind(op.function, op.args, op.kwargs)["key_padding_mask"] for op in attention)
        if padded and pads_with_zeros(self.step.modules, self.conditions.grad):
            return "takes TransformerEncoder's inference path, which looks at the padding of all rows"
        return None

    def _note_writes(self, trace: Trace, stored: frozenset[Ref]) -> None:
        """A buffer may be updated where every shard computes the same update. Nothing else that is shared may be."""
        owners = [ref for ref, value in self.operands.items() for _ in leaves(value, Form)]
        inputs = {slot.storage: ref for slot, ref in zip(trace.inputs, owners, strict=True)}
        ops = [op for op in trace.ops if op.name != UNIT] + trace.inner_ops
        real = {s.storage: s.real for op in ops for s in leaves((op.args, op.kwargs), Slot) if s.real is not None}
        places = [(holder(module, table), table, name) for module, table, name in tensor_places(self.step.modules)]
        overwritten = set()
        for op in ops:
            for storage in op.written | _running_statistics(op):
                if storage in inputs:
                    if inputs[storage] in stored or storage not in op.written:
                        raise _Unsplittable("updates a tensor that it takes as an operand")
                    overwritten.add(inputs[storage])
                elif storage in real:
                    found = [(held, table, name) for held, table, name in places if held[name] is real[storage]]
                    if not found or found[0][1] == internals.PARAMETERS:
                        raise _Unsplittable("changes a parameter, or a tensor that is not its own")
                    from_rows = any(slot.axis or slot.from_rows for slot in op.operands)
                    if from_rows and op.name != "batch_norm" and op in trace.inner_ops:
                        raise _Unsplittable(f"updates {found[0][2]!r} from the batch")
                    self.verdict.buffers.append((found[0][0], found[0][2]))
        self.verdict.overwrites = frozenset(overwritten)

    def _outputs(self, traces: dict[int, Trace], home: torch.device) -> Any:
        results = [trace.outputs for trace in traces.values()]
        if (
            len(
                {
                    outline(result, lambda leaf: getattr(leaf, "index", None) if isinstance(leaf, Slot) else None)
                    for result in results
                }
            )
            > 1
        ):
            raise NotRowWise("computes with the batch size")
        merged: list[Any] = []
        for versions in zip(*map(leaves, results), strict=True):
            first = versions[0]
            if isinstance(first, Slot):
                merged.append(
                    Form(first.shape, first.dtype, home, first.order, first.requires_grad, self.cut, first.axis)
                )
            elif not isinstance(first, LITERALS):
                raise _Unsplittable(f"returns a {type(first).__name__}, which cannot be put together from shards")
            elif len(set(map(calls.literal_key, versions))) > 1:
                merged.append(Count(self.cut, tuple(zip(traces, versions, strict=True))))
            else:
                merged.append(first)
        return refill(results[0], merged)


def _running_statistics(op: Op) -> set[int]:
    """The storages that a normalisation updates, though its operator's schema does not say so."""
    if op.name not in ("batch_norm", "instance_norm", "native_batch_norm"):
        return set()
    if op.function is not getattr(nn.functional, op.name, None):
        return {slot.storage for slot in op.operands[1:] if slot.real is not None}
    given = losses.bind(op.function, op.args, op.kwargs)
    updates = given.get("training") or given.get("use_input_stats")
    return {slot.storage for slot in leaves([given["running_mean"], given["running_var"]], Slot) if updates}


def _outlives(tensors: list[weakref.ref[torch.Tensor]]) -> bool:
    """Whether the call put a stand-in somewhere that the snapshot does not reach."""
    if any(tensor() is not None for tensor in tensors):
        gc.collect()
    return any(tensor() is not None for tensor in tensors)


def judge(
    step: Step,
    operands: dict[Ref, Any],
    cut: Cut,
    home: torch.device,
    conditions: Conditions,
    stored: frozenset[Ref],
    answers: Sequence[Any] = (),
) -> Verdict:
    """Try a step with its operands cut along the axes in their forms. `stored` are a graph's own tensors."""
    trial = _Trial(step, operands, cut, conditions, answers)
    try:
        trial.run(home, stored)
    except NotRowWise as reason:
        trial.verdict.reason, trial.verdict.final = str(reason), isinstance(reason, _Unsplittable)
    return trial.verdict
