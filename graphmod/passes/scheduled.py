"""Laying regions out under a plan that gives each node its workers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.passes.layout import GRAPH_BATCH, Layout, Placer, Unknown, as_whole
from graphmod.passes.meshes import Meshes
from graphmod.planner.plan import Plan
from graphmod.planner.schedule import Mesh
from graphmod.sharding.decision import Conditions, ShardingDecision, held_tensors
from graphmod.sharding.propagation import Batch, NodePlacement
from graphmod.tables import leaves, map_leaves, map_type
from graphmod.tracing.specs import Count, Partition, TensorSpec

Objection = Callable[
    [ShardingDecision, Partition], str | None
]  # Why ranks cannot run a step on replicas, though threads could.


def _scaled(count: Count, partition: Partition) -> Count:
    """A size as the shards of another partition would see it. Whatever reads it is then proved with those numbers."""
    known, rows = dict(count.values), count.partition.rows

    def at(size: int, *values: Any) -> Any:
        if isinstance(values[0], torch.Size) and len(set(map(len, values))) == 1:
            return torch.Size([at(size, *column) for column in zip(*values, strict=True)])
        if len(set(values)) == 1:
            return values[0]
        if type(values[0]) is not int or any(
            value * rows != values[0] * n for n, value in zip(known, values, strict=True)
        ):
            raise ValueError
        return values[0] * size // rows

    try:
        sizes = dict.fromkeys([rows, *partition.sizes])
        return Count(
            partition, tuple((size, known[size] if size in known else at(size, *known.values())) for size in sizes)
        )
    except (ValueError, TypeError):
        return count


def _seen_from(specs: Any, partition: Partition) -> Any:
    """Rows keep their axis when they go to other workers."""

    def moved(leaf: Any) -> Any:
        if (
            not isinstance(leaf, TensorSpec | Count)
            or leaf.partition in (None, partition)
            or (leaf.partition and leaf.partition.rows != partition.rows)
        ):
            return leaf
        return _scaled(leaf, partition) if isinstance(leaf, Count) else dataclasses.replace(leaf, partition=partition)

    return map_leaves(moved, specs)


def _on_all_lanes(placement: NodePlacement, partition: Partition) -> NodePlacement:
    """What has been proved for the rows of one lane holds for each."""

    def widened(leaf: TensorSpec | Count) -> TensorSpec | Count:
        return dataclasses.replace(leaf, partition=partition) if leaf.partition == placement.partition else leaf

    operands, outputs = map_type((TensorSpec, Count), widened, (placement.operands, placement.decision.outputs))
    return NodePlacement(dataclasses.replace(placement.decision, outputs=outputs), partition, operands)


def _refusing(placement: NodePlacement, reason: str) -> NodePlacement:
    return dataclasses.replace(placement, decision=dataclasses.replace(placement.decision, reason=reason))


class PlanPlacer(Placer):
    """With an `objection`, the workers are ranks.

    Ranks must know the shape of each message, so they also try to prove the steps that are not split. Those then form
    regions in which every step has one shard.
    """

    def __init__(
        self, lowered: Lowered, plan: Plan, devices: tuple[torch.device, ...], loss: Any, objection: Objection | None
    ) -> None:
        super().__init__(lowered, devices, loss)
        self.meshes, self.shares = Meshes(plan.nodes, lowered), plan.shares
        self._tables, self._stored = lowered.table_dims, {each.ref for each in lowered.stored}
        self._microbatches, self._objection = plan.microbatches, objection
        self.schedule = plan.schedule
        self._degree, self.parallelism = plan.degree, plan.parallelism
        self._widest = max((len(each) // self._degree_of(each) for each, _ in self.meshes.of.values()), default=1)
        self.enough_rows = self._widest * self._microbatches

    def may_split(self, step: Step) -> bool:
        return step.kind is Kind.CALL and (self._microbatches > 1 or len(self.mesh(step).workers) > 1)

    def mesh(self, step: Step) -> Mesh:
        return self.meshes.of[step.ref]

    def sharding(self, step: Step) -> str | None:
        return self.meshes.shardings.get(step.ref)

    def _degree_of(self, workers: tuple[int, ...]) -> int:
        return 1 if len(workers) % self._degree else self._degree

    def pin(self, step: Step) -> torch.device | None:
        return self.devices[self.mesh(step).workers[0]]

    def _whole_steps(self, start: int) -> list[Step]:
        """What one rank writes to a buffer or weight reaches the others only when the region ends."""
        steps, writers = super()._whole_steps(start), dict[int, int]()
        for place, step in enumerate(steps if self._objection else ()):
            worker = self.mesh(step).workers[0]
            if any(writers.get(id(each), worker) != worker for each in held_tensors(step.modules)):
                return steps[:place]
            writers.update(dict.fromkeys(map(id, step.writable()), worker))
        return steps

    def _decide(self, step: Step, layout: Layout, conditions: Conditions) -> NodePlacement | None:
        placement = self._decide_split(step, layout, conditions) if self.may_split(step) else None
        splits = placement is not None and not placement.decision.reason
        if splits and layout.alone:
            return None
        if splits or self._objection is None or (layout.split and (placement or not layout.alone)):
            return placement
        if (alone := self._decide_alone(step, layout, conditions)) is None:
            return placement
        if not layout.split:
            layout.alone, layout.refused = True, placement
        return alone

    def _decide_alone(self, step: Step, layout: Layout, conditions: Conditions) -> NodePlacement | None:
        assert self._objection
        operands = {ref: layout.specs[ref] for ref in step.operands}
        if leaves(operands, (Unknown, Count)):
            return None
        worker = self.mesh(step).workers[0]
        batch = Batch(Partition.over(1, (worker,), self.devices), self.devices[worker], 0, ())
        placement = self.propagation.decide(step, operands, batch, conditions)
        decision = placement.decision
        if decision.reason or decision.asks or (conditions.autocast and leaves(decision.outputs, torch.dtype)):
            return None
        return None if self._objection(decision, batch.partition) else placement

    def _decide_split(self, step: Step, layout: Layout, conditions: Conditions) -> NodePlacement | None:
        """None if the batch is too small to split."""
        own = self._table_batch(step, layout.specs)
        placement = self._decide_for(own, 1, step, layout, conditions) if own else None
        if placement and not placement.decision.reason:
            return placement
        return self._decide_for(layout.specs[GRAPH_BATCH], self._microbatches, step, layout, conditions) or placement

    def _table_batch(self, step: Step, specs: dict[Ref, Any]) -> Batch | None:
        """What the step's data-parallel table splits, if that is not the graph's batch."""
        batch: Batch = specs[GRAPH_BATCH]
        tensors = [
            (ref, spec) for ref in step.operands if ref not in self._stored for spec in leaves(specs[ref], TensorSpec)
        ]
        if (table := self._tables.get(step.ref)) is None or not tensors:
            return None
        inside = [(ref, spec) for ref, spec in tensors if spec.axis and self._tables.get(ref) == table]
        ref, spec = (inside or tensors)[0]
        if inside and spec.axis and spec.partition:
            dim, rows = spec.axis.dim, spec.partition.rows
        elif -len(spec.shape) <= table[1] < len(spec.shape):
            dim, rows = table[1] % len(spec.shape), spec.shape[table[1]]
        else:
            return None
        own = Batch(Partition.of(rows, self.devices), batch.home, dim, ((ref, dim),))
        return None if rows == batch.partition.rows else own

    def _decide_for(
        self, batch: Batch, most: int, step: Step, layout: Layout, conditions: Conditions
    ) -> NodePlacement | None:
        workers, rows = self.mesh(step).workers, batch.partition.rows
        held = {ref: layout.specs[ref] for ref in step.operands}
        if layout.alone:
            held |= {ref: as_whole(held[ref]) for ref in held if ref in layout.partitions}

        def decide(microbatches: int) -> NodePlacement | None:
            partition = Partition.over(rows, workers, self.devices, microbatches, self._degree_of(workers), self.shares)
            if len(partition.sizes) == 1:
                return None
            lane = partition.lane(0)
            operands, reason = {ref: _seen_from(specs, lane) for ref, specs in held.items()}, None
            if leaves(operands, Unknown):
                reason = "takes an object that another rank holds"
            elif partition.degree > 1 and conditions.serial:
                reason = "needs its whole group at once, and saved-tensor hooks or a dispatch mode keep workers in turn"
            if reason:
                return NodePlacement(ShardingDecision(step, [], reason=reason), partition, operands)
            placement = self.propagation.decide(step, operands, dataclasses.replace(batch, partition=lane), conditions)
            return placement if lane is partition else _on_all_lanes(placement, partition)

        placement = decide(min(most, max(1, rows // self._widest)))
        if placement is None or placement.decision.reason:
            return placement
        partial = placement.decision.additive and step.ref == self._loss
        if placement.decision.meets and placement.partition.microbatches > 1 and not partial:
            placement = decide(1) or _refusing(placement, "needs the whole batch")
        if placement.decision.reason or not self._objection:
            return placement
        objection = self._objection(placement.decision, placement.partition)
        return _refusing(placement, objection) if objection else placement
