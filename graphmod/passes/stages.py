"""Cutting a split region into stages, and keeping the proofs on which their code rests."""

import itertools
from collections.abc import Collection, Hashable, Iterable

from torch import nn

from graphmod.calls.replicas import Replica
from graphmod.calls.split import ShardCall, Trust
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.layout import Layout
from graphmod.passes.split_stage import SplitStage, axes_of
from graphmod.planner.schedule import Mesh, form_stages
from graphmod.sharding.decision import held_tensors
from graphmod.tracing.audit import audit
from graphmod.tracing.entry_check import EntryCheck
from graphmod.tracing.specs import Distributed

_serials = itertools.count(1)


def _modules_of(calls: Iterable[ShardCall]) -> set[nn.Module]:
    return {inner for call in calls for module in call.step.modules for inner in module.modules()}


class SplitStages:
    """The stages of a split region, each worker's replica, and the entry check that says whether they may run."""

    def __init__(self, layout: Layout, context: Context, divided: Collection[Ref]) -> None:
        """`divided` are the steps whose work groups divide."""
        self._layout, self._context, self.divided = layout, context, divided
        steps = [step for step, _ in layout.split]
        self.inputs = list(
            dict.fromkeys(ref for step in steps for ref in step.operands if ref not in layout.partitions)
        )
        self.outputs = [step.ref for step in steps if context.last_read.get(step.ref, -1) >= layout.stop]
        outlines = form_stages(self._meshes(), self._needs(), eager=layout.alone)
        homes = {steps[place].ref: index for index, outline in enumerate(outlines) for place in outline.nodes}
        shared = {ref for step in steps for ref in step.operands if homes.get(ref) != homes[step.ref]}
        modules: dict[int, dict[nn.Module, None]] = {}
        for outline in outlines:
            for worker in filter(context.is_here, outline.mesh.workers):
                used = [module for place in outline.nodes for module in steps[place].modules]
                modules.setdefault(worker, {}).update(dict.fromkeys(used))
        self.replicas = {worker: Replica(own) for worker, own in modules.items()}
        exported = {*self.outputs, *shared}
        self.stages = [SplitStage(each, layout, context, exported, self.replicas, divided) for each in outlines]
        declared = False
        for stage in self.stages:
            stage.follows_declared = declared = declared or any(call.decision.declared for call in stage.calls.values())
        self.calls = [call for stage in self.stages for call in stage.calls.values()]
        self._own_calls = [call for stage in self.stages if stage.is_here for call in stage.calls.values()]
        self._stored = [each for each in context.lowered.stored if each.ref in self.inputs]
        self._seal()

    def holds(self) -> bool:
        """Whether the proofs still stand. If something was only replaced by its equal, the replicas take that over."""
        if self._check.holds() and all(each.read() is self.stored[each.ref] for each in self._stored):
            return not self.watched or all(call.decision.holds() for call in self.watched)
        if self.divided or not self._layout.holds():  # Their code has in it whatever the steps' code has read.
            return False
        for stage in self.stages:
            stage.read()
        for call in self.calls:
            call.review()
        self._seal()
        return True

    def settle(self) -> None:
        """Conclude from a run that has gone well."""
        if self._audited:
            for call in self._audited:
                call.settle()
            self._seal(self.serial)

    def _seal(self, serial: int | None = None) -> None:
        self.serial = serial or next(_serials)  # It changes whenever a tensor may have been replaced.
        self._check = EntryCheck()
        for call in self.calls:
            if call.trust in (Trust.AUDITED, Trust.SETTLED):
                audit(call.step, self._check)
            for module in call.step.modules:
                for inner in module.modules():
                    self._check.module(inner)
        self._check.seal()
        self.stored = {each.ref: each.read() for each in self._stored}
        self.constants = [  # What the user's code and the loss compute with, and the model does not hold.
            (f"a tensor that {call.step.title} refers to", tensor)
            for call in self.calls
            for tensor in (*call.decision.outside, *(call.state.tensors if call.step is self._layout.loss else ()))
            if not isinstance(tensor, Distributed)
        ]
        self.watched = [call for call in self.calls if call.trust is Trust.WATCHED]
        self._audited = [call for call in self._own_calls if call.trust is Trust.AUDITED]
        trusted = _modules_of(self.calls) - _modules_of(self.watched) if self._context.compile is None else ()
        for replica in self.replicas.values():
            replica.sync(trusted)
        self.steady = not self.watched and not self._audited  # No guard can fail.
        for stage in self.stages:
            stage.review()

    def _meshes(self) -> list[Mesh]:
        """A tap goes with the step that it follows."""
        meshes: dict[Ref, Mesh] = {}
        for step, placement in self._layout.split:
            if placement:
                workers = placement.partition.workers[: placement.partition.width]
                meshes[step.ref] = Mesh(workers, self._context.placer.mesh(step).span)
            else:
                meshes[step.ref] = meshes[step.operands[0]]
        return list(meshes.values())

    def _needs(self) -> list[set[int]]:
        """A step also waits for one that has received the same value, or has used a buffer that gets updated."""
        split, partitions = self._layout.split, self._layout.partitions
        places = {step.ref: place for place, (step, _) in enumerate(split)}
        updated = {id(held[name]) for _, each in split if each for held, name in each.decision.buffers}
        latest: dict[Hashable, int] = {}
        needs = []
        for place, (step, placement) in enumerate(split):
            needs.append(own := {places[ref] for ref in step.operands if ref in places})
            for ref in step.operands:
                if placement and ref not in self._context.stored and partitions.get(ref) != placement.partition:
                    own.add(latest.setdefault((ref, placement.partition, axes_of(placement.operands[ref])), place))
            for key in updated.intersection(map(id, held_tensors(step.modules))) if updated else ():
                own.add(latest.get(key, place))
                latest[key] = place
            own.discard(place)
        return needs
