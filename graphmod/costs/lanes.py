"""What one worker of a group does for each step: the division of a surveyed graph, and the traces of its steps."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import nn

from graphmod.calls.grouped import Lane, write_local
from graphmod.costs.likeness import likeness
from graphmod.costs.survey import Survey
from graphmod.costs.tracing import Trace, count_at, trace_step
from graphmod.ir.steps import Invocation, Kind, Step
from graphmod.ir.structure import Composite, Ref
from graphmod.sharding.collectives import Group
from graphmod.sharding.dataflow import Body, Dataflow, Member, at_rows
from graphmod.sharding.decision import held_tensors, holder, tensor_places
from graphmod.sharding.division import Division, LocalStep, divide
from graphmod.sharding.strategies import local_shape
from graphmod.tables import leaves, refill
from graphmod.tracing.mirror import Mirrors, mirror
from graphmod.tracing.operators import Modes
from graphmod.tracing.specs import TensorSpec


class Lanes:
    """For groups that have so many `rows`. Steps that need the whole batch, or whose shapes are unknown, are left out.

    So are those that run `whole` for another reason. Lanes of one survey can share their `bodies`.
    """

    def __init__(
        self, survey: Survey, rows: int, modes: Modes, bodies: dict[Hashable, Body], whole: Collection[Ref] = ()
    ) -> None:
        self.members: dict[Ref, Member] = {}
        self._device, (self._grad, self._autocast), lowered = survey.device, modes, survey.lowered
        self._exported = set(leaves(lowered.outputs, Ref))
        for step in lowered.steps:
            finding = survey.findings.get(step.ref)
            if finding and finding.traces and not finding.reason and step.ref not in whole:
                operands = at_rows(dict(zip(step.operands, finding.operands, strict=True)), rows, count_at)
                self.members[step.ref] = Member(
                    step, operands, at_rows(finding.outputs, rows, count_at), False, finding.declared
                )
            elif step.kind is not Kind.CHECK:
                self._exported.update(step.operands)
        self._flow = Dataflow(list(self.members.values()), lowered.stored, survey.device, modes, likeness, bodies)

    def divide(self, parallelism: str, degree: int) -> Division:
        return divide(self._flow, parallelism, degree, self._exported)

    def trace(self, ref: Ref, local: LocalStep, degree: int, place: int = 0) -> Trace | None:
        """With the copies that its collectives make, but not their time. The first place has the largest pieces."""
        member, body = self.members[ref], local.body
        pairs = list(zip([*body.inputs, *body.weights], local.given, strict=True))
        shapes = [local_shape(slot, placement, place) for slot, placement in pairs]
        specs = [
            dataclasses.replace(spec, shape=shape, dtype=slot.dtype)
            for spec, slot, shape in zip(leaves(member.operands, TensorSpec), body.inputs, shapes, strict=False)
        ]
        held = held_tensors(member.step.modules)
        weights = [
            nn.Parameter(torch.empty(shape, dtype=held[at].dtype, device="meta"), held[at].requires_grad)
            for at, shape in zip(body.weights.values(), shapes[len(specs) :], strict=True)
        ]
        target = _OnOneLane(member.step, local, _Alone(degree, place), weights, self._device)
        step = dataclasses.replace(member.step, target=target, args=member.step.operands, kwargs={})
        operands = refill(member.operands, specs, TensorSpec)
        return trace_step(step, operands, None, self._device, grad=self._grad, autocast=self._autocast)


class _Alone(Group):
    """Its collectives give results of the right shapes."""

    shares_autograd = False

    def __init__(self, size: int, place: int) -> None:
        self.size, self.place = size, place

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty((self.size, *tensor.shape))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def all_to_all(self, flat: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        return flat.new_empty(sum(received))

    def barrier(self) -> None:
        pass

    def subgroup(self, workers: tuple[int, ...], *, apart: bool = False) -> Group:
        return self


class _OnOneLane(Composite, Lane):
    standard = True

    def __init__(
        self, step: Step, local: LocalStep, group: Group, weights: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._step, self._operands, self.device = step, (), device
        self.standard = step.is_standard() or not local.body.is_call
        self.function = functools.partial(self._run, write_local(local, group.place).plain, group, weights)

    def _run(self, code: Any, group: Group, weights: Sequence[torch.Tensor], *operands: Any) -> Any:
        try:
            self._operands = operands
            return code(self, group, *leaves(operands, torch.Tensor), *weights)
        finally:
            self._operands = ()

    def call(self, local: LocalStep, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        step, count, mirrors = self._step, len(local.body.inputs), Mirrors()
        function, held = Invocation(step, lambda module: mirror(module, mirrors)), held_tensors(step.modules)
        own = {id(held[at]): each for at, each in zip(local.body.weights.values(), tensors[count:], strict=True)}
        for (module, table, name), tensor in zip(tensor_places(step.modules), held, strict=True):
            holder(mirrors[id(module)][1], table)[name] = own[id(tensor)]
        return leaves(function(*refill(self._operands, tensors[:count], torch.Tensor)), torch.Tensor)
