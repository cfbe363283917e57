"""Deciding whether one step may run on shards, and what the shards must then be seen to do."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.ir.lowering import Openable
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.sharding.proof import Proof, first_hazard, key_at_any_size, wiring
from graphmod.sharding.rules import NotRowWise, needs_all_shards
from graphmod.tables import LITERALS, Leaf, leaves, map_leaves, map_type, outline, refill
from graphmod.tracing import calls, losses
from graphmod.tracing.experts import ExpertList, number_of_experts, operands_of
from graphmod.tracing.kernels import ReadsData, empty
from graphmod.tracing.mirror import fingerprint, settings_of
from graphmod.tracing.sandbox import NeedsInput, try_call
from graphmod.tracing.specs import Axis, Count, Partition, TensorSpec, spec_of
from graphmod.tracing.standins import StandIns
from graphmod.tracing.trace import UNIT, Lessons, Op, Recorder, Slot, Trace

Reads = dict[Ref, list[torch.Tensor]]


@dataclass(frozen=True, slots=True)
class Conditions(Leaf):
    """What in the calling thread bears on a decision."""

    grad: bool = True
    autocast: torch.dtype | None = None
    serial: bool = False  # Shards must run one after another, and so cannot meet.
    defaults: tuple[Any, ...] = ()  # The other settings of the thread that code may ask for.


@dataclass(frozen=True, slots=True)
class Line(Leaf):
    """One call that a shard is to make."""

    name: str
    key: Hashable
    random: bool
    meets: bool
    experts: tuple[tuple["Line", ...], ...] = ()  # If it routes tokens, the script of each expert.


@dataclass(eq=False)
class ShardingDecision(Leaf):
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
    asks: bool = False  # It reads a tensor's numbers, or calls what was declared row-wise.
    additive: bool = False  # It returns a standard loss, and shards meet nowhere else: they can simply be added up.
    counts_targets: bool = False  # It is a loss that may be a mean over the targets which are not ignored.
    declared: bool = False  # Its backward need not be linear: it calls what was declared row-wise, or has its own.
    routes: bool = False  # It is a layer of experts, which may be given the tokens of any workers together.
    strays: bool = False  # It reads a tensor that needs a gradient, and that neither its modules nor its operands hold.
    outside: list[torch.Tensor] = field(default_factory=list)  # All such tensors, with a gradient or not.
    numbers: list[tuple[str, float]] = field(default_factory=list)  # Those that it gives to each function.
    buffers: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # Those that it updates.
    overwrites: frozenset[Ref] = frozenset()
    misses: int = 0  # Calls in which it was gone by, though it no longer held.

    def __post_init__(self) -> None:
        self.training = [inner.training for module in self.step.modules for inner in module.modules()]

    def same_mode(self) -> bool:
        return self.training == [inner.training for module in self.step.modules for inner in module.modules()]

    def holds(self) -> bool:
        """Whether the code behind the step is still as it was analysed."""
        return fingerprint(self.step.modules) == self.settings and self.surroundings_hold()


class _Unsplittable(NotRowWise):
    """No other partition of the operands would help."""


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


def held_tensors(modules: Sequence[nn.Module]) -> list[torch.Tensor]:
    return [holder(module, table)[name] for module, table, name in tensor_places(modules)]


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


def _stand_in(spec: TensorSpec, rows: int, conditions: Conditions) -> torch.Tensor:
    tensor = empty(spec.shape_at(rows), spec.dtype, spec.order)
    if conditions.grad and spec.requires_grad:
        tensor = tensor.requires_grad_().clone()  # Not a leaf, which could not be changed in place.
        internals.forbid_data_access(tensor)
    return tensor


def _arguments(step: Step, operands: dict[Ref, Any], make: Callable[[Any], Any]) -> Any:
    values = {ref: map_leaves(make, value) for ref, value in operands.items()}
    return map_type(Ref, values.__getitem__, (step.args, step.kwargs))


def _is_standard(step: Step, operands: dict[Ref, Any]) -> bool:
    return step.is_standard() and all(isinstance(leaf, (Leaf, *LITERALS)) for leaf in leaves(operands))


def predict(
    step: Step, operands: dict[Ref, Any], device: torch.device, conditions: Conditions, reads: Reads | None = None
) -> Any:
    """The likely specs of a whole step's result, or `NotImplemented`. Branches on data go one way at a guess.

    Unless it has had to guess, `reads` gains the real tensors that the step uses.
    """

    def make(leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            return _stand_in(dataclasses.replace(leaf, axis=None), 0, conditions)
        return leaf.at(leaf.partition.rows) if isinstance(leaf, Count) else leaf

    def digest(result: Any) -> Any:
        if not all(isinstance(leaf, (torch.Tensor, *LITERALS)) for leaf in leaves(result)):
            raise NotImplementedError
        return map_type(torch.Tensor, lambda tensor: dataclasses.replace(spec_of(tensor), device=device), result)

    arguments, standard = functools.partial(_arguments, step, operands, make), _is_standard(step, operands)
    mode = StandIns(device, guess=True)
    outcome = try_call(step.target, arguments, mode, digest, grad=conditions.grad, standard=standard)
    if reads is not None and not outcome.error and not mode.guesses:
        reads[step.ref] = list(mode.originals.values())
    return NotImplemented if outcome.error else outcome.result


def foresee(steps: Sequence[Step], specs: dict[Ref, Any], conditions: Conditions, reads: Reads | None = None) -> bool:
    """Add the likely specs of whole steps' results to `specs`. Returns False at one that cannot be foreseen."""
    for step in steps:
        operands = {ref: specs[ref] for ref in step.operands}
        device = next((spec.device for spec in leaves(operands, TensorSpec)), CPU)
        if step.kind is Kind.CALL:
            specs[step.ref] = predict(step, operands, device, conditions, reads)
        else:
            specs[step.ref] = None if step.kind is Kind.CHECK else operands[step.args[0]]
        if specs[step.ref] is NotImplemented:
            return False
    return True


class _Trial:
    def __init__(
        self, step: Step, operands: dict[Ref, Any], partition: Partition, conditions: Conditions, lessons: Lessons
    ) -> None:
        self.step, self.operands, self.partition, self.conditions, self.lessons = (
            step,
            operands,
            partition,
            conditions,
            lessons,
        )
        self.standard = _is_standard(step, operands)
        self.alone = len(partition.sizes) == 1
        self.decision = ShardingDecision(step, fingerprint(step.modules))

    def run(self, home: torch.device, stored: frozenset[Ref], lent: frozenset[Ref]) -> None:
        decision, specs = self.decision, leaves(self.operands, TensorSpec)
        inside = [inner for module in self.step.modules for inner in module.modules()]
        if not self.alone and any(map(internals.has_backward_hook, inside)):
            raise _Unsplittable("has a backward hook")
        if any(isinstance(inner, Openable) and inner._has_pins() for inner in inside):
            raise _Unsplittable("holds a pinned node")
        whole = self._trace(self.partition.rows)
        if hazard := first_hazard(whole, alone=self.alone) or self._fast_path(whole):
            raise _Unsplittable(hazard)
        traces = {self.partition.rows: whole}
        if any(spec.axis for spec in specs) or leaves(self.operands, Count):
            traces |= {rows: self._trace(rows) for rows in set(self.partition.sizes) - {self.partition.rows}}
        for slot, spec in zip(whole.inputs, specs, strict=True):
            slot.axis = spec.axis
        proof = Proof(traces, alone=self.alone)
        proof.check()
        _check_experts(whole, proof)
        if not self.standard and self.step.modules:
            on_originals = self._trace(self.partition.rows, mirrored=False)
            if list(map(wiring, on_originals.ops)) != list(map(wiring, whole.ops)):
                raise _Unsplittable("tells its modules apart by identity, which replicas do not share")
        self._note_writes(whole, stored)
        for ref in decision.overwrites & lent:
            if not all(spec.requires_grad for spec in leaves(self.operands[ref], TensorSpec)):
                raise _Unsplittable("changes its caller's tensor in place")
        decision.outputs = self._outputs(traces, home)
        proved = len(traces) > 1 and any(spec.axis for spec in specs)
        decision.routes = bool(number_of_experts(self.step)) and (
            proved or keeps_tokens_apart(self.step, self.operands)
        )
        inner_meets = not self.alone and any(op.name == "batch_norm" and needs_all_shards(op) for op in whole.inner_ops)
        decision.meets = bool(proof.meetings) or (inner_meets and any(op.function is False for op in whole.ops))
        if len(proof.meetings) == 1 and not inner_meets and isinstance(whole.outputs, Slot):
            last = whole.ops[-1]
            ends = len(whole.ops) - 1 in proof.meetings and last.name in losses.ALL
            decision.counts_targets = last.name in losses.PER_CLASS
            decision.additive = ends and whole.outputs is last.results[0]
        held = set(map(id, held_tensors(self.step.modules)))
        decision.outside = [slot.real for slot in whole.slots if slot.real is not None and id(slot.real) not in held]
        decision.strays = any(tensor.requires_grad for tensor in decision.outside)
        decision.numbers = [(op.name, each) for op in whole.ops for each in _floats(op)]
        if decision.meets and self.conditions.serial:
            raise _Unsplittable("needs all shards at once, and saved-tensor hooks or a dispatch mode keep them in turn")
        decision.declared = any(op.name == UNIT and op.function is False for op in whole.ops)
        decision.declared |= whole.custom_backward is not None
        decision.asks = any(op.name == UNIT or op.name in calls.READS for op in whole.ops)
        if decision.meets or decision.asks or any(op.random for op in whole.ops) or not self.standard:
            for rows in self.partition.sizes:
                ops = enumerate(traces.get(rows, whole).ops)
                decision.scripts[rows] = [_line(op, op.key, at in proof.meetings) for at, op in ops if not op.rehearsed]

    def _trace(self, rows: int, *, mirrored: bool = True) -> Trace:
        recorder = Recorder(self.partition.devices[0], self.lessons, autocast=bool(self.conditions.autocast))
        dtypes = iter(self.lessons.operands if self.conditions.autocast else ())

        def make(leaf: Any) -> Any:
            if isinstance(leaf, TensorSpec):
                spec = (
                    dataclasses.replace(leaf, dtype=next(dtypes, leaf.dtype)) if leaf.dtype.is_floating_point else leaf
                )
                return recorder.input(_stand_in(spec, rows, self.conditions), from_rows=self.alone or bool(leaf.axis))
            return leaf.at(rows) if isinstance(leaf, Count) else leaf

        arguments, grad = functools.partial(_arguments, self.step, self.operands, make), self.conditions.grad
        outcome = try_call(
            self.step.target, arguments, recorder, recorder.finish, grad=grad, standard=self.standard, mirrored=mirrored
        )
        if mirrored or outcome.wrote:
            self.decision.surroundings_hold = outcome.surroundings_hold
        if outcome.wrote:
            raise _Unsplittable(f"changes {outcome.wrote}")
        if isinstance(outcome.error, NeedsInput):
            raise _Unsplittable("is lazy, and has no weights yet")
        if isinstance(outcome.error, ReadsData):
            raise NotRowWise("branches on the data, or reads it")
        if outcome.error:
            cause = f"{type(outcome.error).__name__}: {str(outcome.error).strip()[:120]}".splitlines()[0]
            if rows == self.partition.rows:
                raise _Unsplittable(f"cannot be analysed ({cause})")
            raise NotRowWise(f"does not run on a part of the batch ({cause})")
        if outcome.seeds and any(op.random for op in outcome.result.ops):
            raise _Unsplittable("sets the seed of the numbers that it draws")
        return outcome.result

    def _fast_path(self, trace: Trace) -> str | None:
        attention = [op for op in trace.ops if op.name == "multi_head_attention_forward"]
        padded = any(losses.bind(op.function, op.args, op.kwargs)["key_padding_mask"] for op in attention)
        if padded and pads_with_zeros(self.step.modules, self.conditions.grad):
            return "takes TransformerEncoder's inference path, which looks at the padding of all rows"
        return None

    def _note_writes(self, trace: Trace, stored: frozenset[Ref]) -> None:
        """A buffer may be updated where every shard computes the same update. Nothing else that is shared may be."""
        owners = [ref for ref, value in self.operands.items() for _ in leaves(value, TensorSpec)]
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
                    if _may_resize(op, storage, real[storage]):
                        raise _Unsplittable(f"may change the size of {found[0][2]!r}")
                    from_rows = any(slot.axis or slot.from_rows for slot in op.operands)
                    if from_rows and op.name != "batch_norm" and op in trace.inner_ops:
                        raise _Unsplittable(f"updates {found[0][2]!r} from the batch")
                    self.decision.buffers.append((found[0][0], found[0][2]))
        self.decision.overwrites = frozenset(overwritten)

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
                    TensorSpec(
                        first.shape, first.dtype, home, first.order, first.requires_grad, self.partition, first.axis
                    )
                )
            elif isinstance(first, type):
                raise _Unsplittable(f"returns a {first.__name__}, which cannot be put together from shards")
            elif len(set(map(calls.literal_key, versions))) > 1:
                merged.append(Count(self.partition, tuple(zip(traces, versions, strict=True))))
            else:
                merged.append(first)
        return refill(results[0], merged)


def _line(op: Op, key: Hashable, meets: bool) -> Line:
    experts = tuple(
        tuple(_line(each, key_at_any_size(each.name, each.args, each.kwargs), False) for each in ops)
        for ops in op.experts
    )
    return Line(op.name, key, op.random or any(line.random for lines in experts for line in lines), meets, experts)


def _check_experts(trace: Trace, proof: Proof) -> None:
    """Shards call an expert at different times, or not at all. So they cannot meet in it, or update a buffer alike."""
    real = {slot.storage for slot in trace.slots if slot.real is not None}
    for place, op in enumerate(trace.ops):
        if op.rehearsed and (place in proof.meetings or real & (op.written | _running_statistics(op))):
            raise _Unsplittable("has an expert that needs all of its tokens at once, or updates a buffer")


def _floats(op: Op) -> list[float]:
    """An integer may be a size, and BatchNorm's momentum may be a running count's inverse."""
    return leaves((op.args, {key: each for key, each in op.kwargs.items() if key != "momentum"}), float)


def _may_resize(op: Op, storage: int, tensor: torch.Tensor) -> bool:
    """A kernel that writes an operand besides its first, as a quantization observer's does, may size it first."""
    if storage in _running_statistics(op):
        return False
    first = op.kwargs.get("out", op.args[0] if op.args else None)
    resizes = op.name in ("resize", "resize_as", "set") or ("out" in op.kwargs and op.results[0].shape != tensor.shape)
    return resizes or not any(slot.storage == storage for slot in leaves(first, Slot))


def _running_statistics(op: Op) -> set[int]:
    """The storages that a normalisation updates, though its operator's schema does not say so."""
    if op.name not in ("batch_norm", "instance_norm", "native_batch_norm"):
        return set()
    if op.function is not getattr(nn.functional, op.name, None):
        return {slot.storage for slot in op.operands[1:] if slot.real is not None}
    given = losses.bind(op.function, op.args, op.kwargs)
    updates = given.get("training") or given.get("use_input_stats")
    return {slot.storage for slot in leaves([given["running_mean"], given["running_var"]], Slot) if updates}


def judge(
    step: Step,
    operands: dict[Ref, Any],
    partition: Partition,
    home: torch.device,
    conditions: Conditions,
    stored: frozenset[Ref],
    lent: frozenset[Ref],
    lessons: Lessons,
) -> ShardingDecision:
    """Try a step with its operands cut along the axes in their specs.

    `stored` are a graph's own tensors, and `lent` the inputs in which the caller would see a change.
    """
    trial = _Trial(step, operands, partition, conditions, lessons)
    try:
        trial.run(home, stored, lent)
    except NotRowWise as reason:
        trial.decision.reason, trial.decision.final = str(reason), isinstance(reason, _Unsplittable)
    return trial.decision


def keeps_tokens_apart(step: Step, operands: dict[Ref, Any]) -> bool:
    """For a layer of experts, whose batch may have too few rows to show it. So it is tried on tokens of our own."""
    if not isinstance(step.target, ExpertList):
        return True
    refs = operands_of(step.target, step.args, step.kwargs)
    if not all(isinstance(ref, Ref) and isinstance(operands[ref], TensorSpec) for ref in refs):
        return False
    leading, device = len(operands[refs[1]].shape) - 1, operands[refs[0]].device
    partition = Partition((device, device), (4, 3), (0, 1))
    flat = {
        ref: TensorSpec((7, *spec.shape[leading:]), spec.dtype, device, None, spec.requires_grad, partition, Axis(0))
        for ref, spec in operands.items()
    }
    return judge(step, flat, partition, device, Conditions(), frozenset(), frozenset(), Lessons()).reason is None
