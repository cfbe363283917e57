"""Following an example through a lowered graph: which steps can be split, and what each does at each size of shard."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.costs.example import Example
from graphmod.costs.likeness import likeness
from graphmod.costs.tracing import Trace, trace_step
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.runtime.binding import Binding, Request
from graphmod.sharding.batches import graph_batches, table_batch
from graphmod.sharding.decision import Conditions
from graphmod.sharding.propagation import Batch, Propagation
from graphmod.sharding.shards import specs_of
from graphmod.tables import leaves, map_type, refill
from graphmod.tracing.specs import Count, Partition, TensorSpec, signature
from graphmod.tracing.trace import Lessons


@dataclass(eq=False)
class Finding:
    """What is known of a step, or of several that are alike. With no `traces`, its shapes could not be foreseen."""

    traces: dict[int, Trace] = field(default_factory=dict)  # By the number of rows, which ends with the whole batch.
    rows: int = 1
    reason: str | None = None  # Why it needs the whole batch.
    copied: bool = False
    meets: bool = False
    additive: bool = False
    strays: bool = False
    declared: bool = False
    outputs: Any = NotImplemented
    operands: list[Any] = field(default_factory=list)  # Their specs, with the axes along which they are cut.


class Survey(Binding):
    """A call that is looked at and never made. `sizes` gives the numbers of rows to trace, for a batch.

    Surveys of the same graph can share what they have found, in `alike`.
    """

    def __init__(
        self,
        request: Request,
        device: torch.device,
        workers: int,
        sizes: Callable[[int], Sequence[int]],
        alike: dict[Hashable, Finding],
        *,
        grad: bool,
        autocast: torch.dtype | None = None,
    ) -> None:
        super().__init__(request, constraints=True)
        self.device, self._workers, self._sizes = device, workers, sizes
        self._conditions = Conditions(grad=grad, autocast=autocast)
        self._splitter = Propagation(self.lowered)
        self._alike, self._example = alike, Example(self.lowered, {})
        self.specs: dict[Ref, Any] = {}
        self.findings: dict[Ref, Finding] = {}
        self.batch: Batch | None = None

    def follow(self, values: Sequence[Any] | None) -> None:
        """Fill `specs` and `findings`. Where no input declares the batch, it is the axis that splits most layers."""
        if values is None:
            self.findings = {step.ref: Finding() for step in self.lowered.steps if step.kind is Kind.CALL}
            return
        inputs = self.inputs(values)
        self._example = Example(self.lowered, inputs)
        given = {ref: specs_of(value) for ref, value in inputs.items()}
        best = -1
        for batch in graph_batches(self.arguments, self._declared, given, (self.device,)):  # type: ignore[arg-type]
            specs, findings = dict(given), {}
            for step in self.lowered.steps:
                if finding := self._follow(step, specs, self._probe(batch)):
                    findings[step.ref] = finding
            layers = [findings[step.ref] for step in self.lowered.steps if _has_weights(step)]
            score = sum(bool(each.traces) and not each.reason and not each.copied and each.rows > 1 for each in layers)
            if score > best:
                best, self.specs, self.findings, self.batch = score, specs, findings, batch
            if not any(each.reason for each in layers):
                break

    def _probe(self, batch: Batch) -> Batch:
        """Cut in two: halves, or a single row and the rest if some worker would get no more."""
        rows = batch.partition.rows
        small = rows // 2 if rows >= 2 * self._workers else 1
        sizes = (rows - small, small) if rows > 1 else (rows,)
        return dataclasses.replace(batch, partition=Partition((self.device,) * len(sizes), sizes, (0, 1)[: len(sizes)]))

    def _follow(self, step: Step, specs: dict[Ref, Any], batch: Batch) -> Finding | None:
        if step.kind is Kind.CHECK:
            specs[step.ref] = None
        elif any(specs[ref] is NotImplemented for ref in step.reads):
            specs[step.ref] = NotImplemented
            return Finding(rows=max(1, batch.partition.rows)) if step.kind is Kind.CALL else None
        elif step.kind is Kind.ENTER:
            assert step.table
            args, kwargs = step.args[0]
            specs[step.ref] = self._probe(table_batch(step.table, [*args, *kwargs.values()], specs, (self.device,)))
        elif step.kind is not Kind.CALL:
            specs[step.ref] = specs[step.args[0]]
        else:
            finding = self._find(step, specs, specs[step.table.batch] if step.table else batch)
            specs[step.ref] = finding.outputs
            return finding
        return None

    def _find(self, step: Step, specs: dict[Ref, Any], batch: Batch) -> Finding:
        operands = [specs[ref] for ref in step.operands]
        # Where an operand is not cut yet, the choice of its axis depends on where in the graph it is.
        settled = all(spec.partition for spec in leaves(operands, TensorSpec))
        lineages = tuple(self._splitter.lineage(ref, batch) for ref in step.operands)
        key = (likeness(step), signature(operands), batch.partition, lineages, settled or (step.origin.name, batch))
        if key in self._alike:
            return self._alike[key]
        # A step may branch on a tensor that is not cut, such as a mask. A call would learn which way it goes.
        lessons = Lessons(example=functools.partial(self._example.operand, step, specs))
        finding = self._examine(step, specs, batch, lessons)
        if not lessons.consulted:  # Otherwise it holds for these numbers only.
            self._alike[key] = finding
        return finding

    def _examine(self, step: Step, specs: dict[Ref, Any], batch: Batch, lessons: Lessons) -> Finding:
        placement = self._splitter.decide(step, specs, batch, self._conditions, lessons)
        decision, rows = placement.decision, max(1, batch.partition.rows)
        splits = not decision.reason and rows > 1 and (placement.splits or bool(leaves(placement.operands, Count)))
        traces = self._trace(step, placement.operands, self._sizes(rows) if splits else [], rows)
        finding = Finding(traces, rows, decision.reason, operands=list(placement.operands.values()))
        if decision.reason:
            finding.outputs = traces[rows].specs if traces else NotImplemented
        else:
            finding.copied, finding.meets = rows > 1 and not placement.splits, decision.meets
            finding.additive, finding.strays, finding.declared = decision.additive, decision.strays, decision.declared
            finding.outputs = decision.outputs
            if traces and not traces[rows].needs_grad:  # A decision allows for frozen weights being thawed.
                frozen = map_type(
                    TensorSpec, lambda spec: dataclasses.replace(spec, requires_grad=False), decision.outputs
                )
                finding.outputs = frozen
            if traces:
                finding.outputs = _with_dtypes(finding.outputs, traces[rows].specs)
        return finding

    def _trace(self, step: Step, operands: dict[Ref, Any], fewer: Sequence[int], rows: int) -> dict[int, Trace]:
        grad, autocast = self._conditions.grad, self._conditions.autocast
        traces = {
            size: trace_step(step, operands, size if size < rows else None, self.device, grad=grad, autocast=autocast)
            for size in sorted({*fewer, rows})
        }
        return {size: trace for size, trace in traces.items() if trace} if traces[rows] else {}


def _with_dtypes(outputs: Any, traced: Any) -> Any:
    """Only the traces have autocast's casts."""
    specs, others = leaves(outputs, TensorSpec), leaves(traced, TensorSpec)
    if len(specs) != len(others):
        return outputs
    cast = [dataclasses.replace(spec, dtype=other.dtype) for spec, other in zip(specs, others, strict=True)]
    return refill(outputs, cast, TensorSpec)


def _has_weights(step: Step) -> bool:
    return step.kind is Kind.CALL and any(True for module in step.modules for _ in module.parameters())
