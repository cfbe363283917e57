"""From a survey to a `Job`: the numbers that the planner works on."""

import math
from collections.abc import Hashable
from typing import Any

import networkx
import torch
from torch import nn

from graphmod.calls.protection import Protection
from graphmod.costs.constraints import demanded_seat
from graphmod.costs.optimizers import Appetite
from graphmod.costs.parcels import Parcels
from graphmod.costs.prices import CALL_SECONDS, Estimates
from graphmod.costs.survey import Finding, Survey
from graphmod.ir import standard
from graphmod.ir.labels import label_of
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Cost, Curve, Job, Task, Weight
from graphmod.tables import leaves, map_type
from graphmod.tracing.entanglement import entangled
from graphmod.tracing.experts import expert_lists, number_of_experts, operands_of
from graphmod.tracing.specs import TensorSpec


def _features(step: Step) -> tuple[int, int] | None:
    layer = step.target
    if not isinstance(layer, nn.Module) or not standard.is_standard_layer(layer) or len(step.args) != 1 or step.kwargs:
        return None
    if type(layer) is nn.Linear:
        return layer.in_features, layer.out_features
    if type(layer) is nn.Embedding and layer.max_norm is None and not layer.sparse and not layer.scale_grad_by_freq:
        return layer.num_embeddings, layer.embedding_dim
    return None


def _gatherable(tensor: torch.Tensor) -> int:
    return len(tensor) if isinstance(tensor, nn.Parameter) and tensor.dim() else 0


class _Assembly:
    def __init__(self, survey: Survey, parcels: Parcels, cluster: Cluster, prices: Estimates, training: bool) -> None:
        self.survey, self.parcels, self.cluster, self.prices, self.training = survey, parcels, cluster, prices, training
        self.steps = [step for step in survey.lowered.steps if step.kind is Kind.CALL]
        self.stored = {each.ref: each.read() for each in survey.lowered.stored}
        self.protection = Protection(survey.lowered)
        self.places = {ref: place for place, ref in enumerate([*survey.lowered.inputs, *[s.ref for s in self.steps]])}
        for step in survey.lowered.steps:
            if step.kind is Kind.LEAVE and step.operands[0] in self.places:
                self.places[step.ref] = self.places[step.operands[0]]
            elif step.kind is Kind.LEAVE:
                self.stored[step.ref] = self.stored[step.operands[0]]
        self._curves: dict[Hashable, Curve] = {}
        self._seats: dict[Hashable, Any] = {}
        self._groups = networkx.utils.UnionFind()
        self._entangled: set[str] = set()
        for group in entangled(self.steps):
            self._groups.union(*(names := [step.origin.name for step in group]))
            self._entangled.update(names)
        self.casts: dict[int, float] = {}  # For each weight, the size of autocast's copy as a share of its own.
        self._firsts: dict[str, int] = {}
        self._first_readers = {ref: step for step in reversed(self.steps) for ref in step.operands}
        self.tasks = [self._input(ref) for ref in survey.lowered.inputs]
        for step in self.steps:
            self.tasks.append(self._node(step, survey.findings[step.ref]))

    def _forms(self, ref: Ref) -> str:
        specs = leaves(self.survey.specs.get(ref), TensorSpec)
        return ", ".join([*map(repr, specs[:4]), *["..."] * (len(specs) > 4)])

    def _exposed(self, step: Step) -> float:
        safe = (self.protection.private, self.protection.lent, self.stored)
        refs = [ref for ref in step.operands if not any(ref in each for each in safe)]
        return sum(self.tasks[self.places[ref]].whole.output for ref in refs)

    def _routed(self, step: Step) -> tuple[float, float]:
        """Each token goes to every expert that was chosen for it."""
        tokens, indices, _ = map_type(Ref, self.survey.specs.get, operands_of(step.target, step.args, step.kwargs))
        sent, returned = (math.prod(each.shape) * each.dtype.itemsize for each in (tokens, self.survey.specs[step.ref]))
        return sent * indices.shape[-1], returned * indices.shape[-1]

    def _input(self, ref: Ref) -> Task:
        specs, partition = leaves(self.survey.specs.get(ref), TensorSpec), False
        rows = max(1, self.survey.batch.partition.rows) if self.survey.batch else 1
        if reader := self._first_readers.get(ref):
            finding = self.survey.findings[reader.ref]
            seen = finding.operands[reader.operands.index(ref)] if finding.operands else None
            partition, rows = any(spec.axis for spec in leaves(seen, TensorSpec)) or not finding.operands, finding.rows
        size = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
        curve = Curve((0, rows), (Cost(output=0 if partition else size), Cost(output=size)))
        devices = self.cluster.devices
        home = next((devices.index(str(spec.device)) for spec in specs if str(spec.device) in devices), None)
        needs_grad = self.training and any(spec.requires_grad for spec in specs)
        name, group = self.survey.lowered.names[ref], self.places[ref]
        return Task(
            name,
            "Input",
            curve,
            rows,
            specs=self._forms(ref),
            given=True,
            home=home,
            copied=not partition,
            needs_grad=needs_grad,
            group=group,
        )

    def _node(self, step: Step, finding: Finding) -> Task:
        index, name, places = self.places[step.ref], step.origin.name, [self.places.get(ref) for ref in step.operands]
        reads = tuple(dict.fromkeys(place for place in places if place is not None))
        weights = self.parcels.used_by(step, [self.stored[ref] for ref in step.operands if ref in self.stored])
        tensors = [self.parcels.tensors[weight][0] for weight in weights]
        if trace := finding.traces.get(finding.rows):
            trained = {at: each.nbytes for at, each in zip(weights, tensors, strict=True) if each.requires_grad}
            for weight in trained if trace.cached else ():
                self.casts[weight] = max(self.casts.get(weight, 0), trace.cached / sum(trained.values()))
            copies = trace.alias is not None and step.is_standard() and self.protection.needs_copy(step)
            if (key := (finding, step.recompute, copies)) not in self._curves:
                self._curves[key] = self.prices.curve(finding.traces, recomputed=step.recompute, copies=copies)
            curve, needs_grad = self._curves[key], trace.needs_grad
            saves = {[*places, index][place] for place in trace.saves if not (copies and place == trace.alias)}
            saves = {*reads} if step.recompute else saves
            alias = None if trace.alias is None or copies else places[trace.alias]
        else:
            operands = max((self.tasks[source].whole.output for source in reads), default=0)
            curve = self.prices.guess(finding.rows, sum(each.nbytes for each in tensors), operands, grad=self.training)
            needs_grad, saves, alias = self.training, {*reads} if self.training else set(), None
        if (constraint := (step.pin, step.table)) not in self._seats:
            self._seats[constraint] = demanded_seat(step, self.cluster.devices)
        experts = number_of_experts(step) if trace else 0
        return Task(
            name,
            label_of(step.target),
            curve,
            finding.rows,
            reads,
            weights,
            self._forms(step.ref),
            known=trace is not None,
            reason=finding.reason,
            copied=finding.copied,
            meets=finding.meets,
            needs_grad=needs_grad,
            saves=frozenset(place for place in saves if place is not None),
            alias=alias,
            overwrites=alias is not None and bool(trace and trace.forward.operations),
            mesh=self._seats[constraint],
            pinned=bool(step.pin),
            group=self._firsts.setdefault(self._groups[name], index),
            entangled=name in self._entangled,
            borrowed=0 if step.is_standard() else self._exposed(step),
            recomputed=step.recompute,
            is_loss=step.ref in self.survey.borrowed or step.ref == self.survey.lowered.outputs[1],
            features=_features(step) if trace else None,
            gatherable=max(map(_gatherable, tensors), default=0) if trace and not expert_lists(step.modules) else 0,
            experts=experts,
            routed=self._routed(step) if experts else (0.0, 0.0),
            strays=finding.strays,
        )


def make_job(survey: Survey, parcels: Parcels, cluster: Cluster, prices: Estimates, appetite: Appetite | None) -> Job:
    """With no `appetite` of an optimizer, the job is inference."""
    traces = [trace for finding in dict.fromkeys(survey.findings.values()) for trace in finding.traces.values()]
    operations = [each for trace in traces for usage in (trace.forward, trace.backward) for each in usage.operations]
    trained = [tensor for tensor, _ in parcels.tensors if appetite and tensor.requires_grad]
    prices.prepare(dict.fromkeys(operations), trained)
    assembly = _Assembly(survey, parcels, cluster, prices, appetite is not None)

    def weight(index: int, tensor: torch.Tensor, parcel: int) -> Weight:
        size, cast = tensor.nbytes, tensor.nbytes * assembly.casts.get(index, 0)
        if not appetite or not tensor.requires_grad:
            return Weight(size, parcel, cast=cast, gatherable=_gatherable(tensor))
        update, calling = prices.update(tensor, appetite), appetite.calls * CALL_SECONDS
        return Weight(
            size, parcel, True, size * appetite.state, update, cast, calling=calling, gatherable=_gatherable(tensor)
        )

    outputs = [assembly.places[ref] for ref in leaves(survey.lowered.outputs, Ref) if ref in assembly.places]
    last = survey.findings[assembly.steps[-1].ref] if assembly.steps else Finding()
    return Job(
        assembly.tasks,
        [weight(index, *pair) for index, pair in enumerate(parcels.tensors)],
        parcels.count,
        tuple(dict.fromkeys(outputs)),
        training=appetite is not None,
        streams=appetite is not None and last.additive and outputs == [len(assembly.tasks) - 1],
        scratch=appetite.scratch if appetite else (0.0, 0.0),
    )
