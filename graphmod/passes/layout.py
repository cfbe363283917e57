"""Cutting a lowered graph into regions, from the specs of its values alone.

The steps of a region are all split, into the same micro-batches, or all whole. What a whole step returns may depend on
its data, so the region after it is laid out for the values that really came.
"""

import abc
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.devices import find_device, find_devices
from graphmod.errors import PlanError
from graphmod.ir.steps import Kind, Lowered, Step, Table
from graphmod.ir.structure import Ref
from graphmod.planner.schedule import Mesh
from graphmod.sharding.batches import table_batch
from graphmod.sharding.decision import Conditions, ShardingDecision, foresee, held_tensors
from graphmod.sharding.propagation import Batch, NodePlacement, Propagation
from graphmod.tables import Leaf, leaves, map_type
from graphmod.tracing.specs import Partition, TensorSpec

GRAPH_BATCH = Ref(-1)  # The batch of the steps that are in no table.


class Unknown(Leaf):
    """The spec of what only another rank can look at."""


@dataclass
class Layout:
    """One region. It has either `split` steps or `whole` ones. `before` act on values that are there already."""

    start: int
    specs: dict[Ref, Any]
    conditions: Conditions
    stop: int = 0
    before: list[Step] = field(default_factory=list)
    batches: dict[Ref, Batch] = field(default_factory=dict)  # The values of its ENTER steps.
    split: list[tuple[Step, NodePlacement | None]] = field(
        default_factory=list
    )  # Each has been proved, for its partition.
    partitions: dict[Ref, Partition] = field(default_factory=dict)
    loss: Step | None = None  # Its result is a partial sum.
    whole: list[Step] = field(default_factory=list)
    refused: NodePlacement | None = None  # Why its first step sees the whole batch.
    alone: bool = False  # Each of the `split` steps has one shard, which is the whole batch.
    buffers: dict[int, tuple[set[tuple[int, ...]], bool]] = field(default_factory=dict)  # Users, and whether written.

    @property
    def partition(self) -> Partition:
        """The first. All have the same rows and micro-batches."""
        return next(iter(self.partitions.values()))

    def holds(self) -> bool:
        return all(placement.decision.holds() for _, placement in self.split if placement)


class Placer(abc.ABC):
    """Lays regions out. `loss` is the value that is differentiated at once, if there is one."""

    def __init__(self, lowered: Lowered, devices: tuple[torch.device, ...], loss: Any = None) -> None:
        self.lowered, self.devices, self.propagation = lowered, devices, Propagation(lowered)
        self.pins: dict[str, torch.device] = {}
        self.tables: dict[Table, tuple[torch.device, ...]] = {}
        self.enough_rows = 1  # With so many, every step has all its workers and micro-batches.
        self.parallelism: str | None = None  # Within groups.
        self.shares: tuple[float, ...] = ()  # As a plan's.
        self.schedule = "1f1b"  # Of a region that runs its own backward.
        self._steps = lowered.steps
        self._loss = None if any(loss in step.operands for step in lowered.steps) else loss

    @abc.abstractmethod
    def may_split(self, step: Step) -> bool: ...

    @abc.abstractmethod
    def mesh(self, step: Step) -> Mesh: ...

    def sharding(self, step: Step) -> str | None:
        return None

    @abc.abstractmethod
    def pin(self, step: Step) -> torch.device | None:
        """Where a step runs when it runs whole, if that is fixed."""

    @abc.abstractmethod
    def _decide(self, step: Step, layout: Layout, conditions: Conditions) -> NodePlacement | None:
        """None if the step is not to join the region, and there is nothing to say against splitting it."""

    def lay_out(self, start: int, specs: dict[Ref, Any], conditions: Conditions, *, split: bool = True) -> Layout:
        layout, position = Layout(start, dict(specs), conditions), start
        while position < len(self._steps) and self._add(self._steps[position], layout, conditions, split):
            position += 1
        if not layout.split:
            layout.whole = self._whole_steps(position)
        layout.stop = position + len(layout.whole)
        return layout

    def survey(self, specs: dict[Ref, Any], conditions: Conditions) -> list[Layout]:
        """The regions that a call would likely run. They end early if some whole step's result cannot be foreseen."""
        layouts, start = [], 0
        while start < len(self._steps):
            layouts.append(layout := self.lay_out(start, specs, conditions))
            specs, start = dict(layout.specs), layout.stop
            if start < len(self._steps) and not foresee(layout.whole, specs, conditions):
                break
            if layout.alone:
                specs |= {ref: as_whole(specs[ref]) for ref in layout.partitions}
        return layouts

    def _whole_steps(self, start: int) -> list[Step]:
        steps: list[Step] = []
        for step in self._steps[start:]:
            if steps and (self.may_split(step) or step.kind is Kind.ENTER):
                break
            steps.append(step)
        return steps

    def _add(self, step: Step, layout: Layout, conditions: Conditions, split: bool) -> bool:
        """Take a step into the split part of a region or the part before it, if it can go there."""
        specs = layout.specs
        if step.kind is Kind.CALL:
            return split and self._add_call(step, layout, conditions)
        if step.kind is Kind.ENTER:
            assert step.table
            args, kwargs = step.args[0]
            batch = table_batch(step.table, [*args, *kwargs.values()], specs, self.tables[step.table])
            specs[step.ref] = layout.batches[step.ref] = batch
        elif step.kind is Kind.CHECK:
            if leaves([specs.get(ref, Unknown()) for ref in step.operands], Unknown):
                return False
            step.target(*map_type(Ref, specs.__getitem__, step.args))
        else:
            held = specs[step.ref] = specs.get(operand := step.args[0], Unknown())
            if operand in layout.partitions:
                layout.partitions[step.ref] = layout.partitions[operand]
                layout.split.append((step, None))
                return True
            layout.before.append(step)
            if step.table and not any(spec.partition for spec in leaves(held, TensorSpec)):
                home = specs[step.table.batch].home
                specs[step.ref] = map_type(TensorSpec, lambda spec: dataclasses.replace(spec, device=home), held)
        return True

    def _add_call(self, step: Step, layout: Layout, conditions: Conditions) -> bool:
        if (placement := self._decide(step, layout, conditions)) is None:
            return False
        decision, partition, specs = placement.decision, placement.partition, layout.specs
        if decision.reason:
            if not layout.split:
                layout.refused = placement
            return False
        if layout.split and _manner(partition) != _manner(layout.partition):
            return False
        if any(
            ref in layout.partitions and _needs_other_rows(specs[ref], placement.operands[ref]) for ref in step.operands
        ):
            return False
        if self._clashes(decision, partition, layout.buffers):
            return False
        layout.partitions[step.ref], specs[step.ref] = partition, decision.outputs
        layout.split.append((step, placement))
        if self._is_partial(decision, layout):
            layout.loss = step
        return True

    def _is_partial(self, decision: ShardingDecision, layout: Layout) -> bool:
        result = decision.outputs
        scalar = isinstance(result, TensorSpec) and result.shape == () and result.dtype.is_floating_point
        partition = layout.partitions[decision.step.ref]
        has_all_rows = layout.alone or len(partition.sizes) == partition.degree > 1
        return decision.step.ref == self._loss and (decision.additive or (has_all_rows and scalar))

    @staticmethod
    def _clashes(
        decision: ShardingDecision, partition: Partition, buffers: dict[int, tuple[set[tuple[int, ...]], bool]]
    ) -> bool:
        """Each shard updates a copy of a buffer, which other workers would not see until the region ends."""
        updated, clash = {id(held[name]) for held, name in decision.buffers}, False
        for key in map(id, held_tensors(decision.step.modules)):
            users, written = buffers.get(key, (set(), False))
            users, written = buffers[key] = (users | {partition.workers}, written or key in updated)
            clash |= written and len(users) > 1
        return clash


class TablePlacer(Placer):
    """Where no plan fixes the workers: tables split what is in them, and with `data` any step may be split.

    `devices` are a plan's, or empty for a graph on its own. All the split steps of a region have one partition.
    """

    def __init__(self, lowered: Lowered, devices: tuple[torch.device, ...], loss: Any = None, *, data: bool) -> None:
        super().__init__(lowered, devices, loss)
        self._data = data
        for step in lowered.steps:
            if step.pin:
                self.pins[step.pin] = self._allowed(find_device(step.pin, step.title), step.title)
            if step.table and step.table not in self.tables:
                self.tables[step.table] = self._table(step.table)
        self.enough_rows = max(map(len, [devices, *self.tables.values()]))

    def may_split(self, step: Step) -> bool:
        return step.kind is Kind.CALL and not step.pin and (self._data or step.table is not None)

    def mesh(self, step: Step) -> Mesh:
        return Mesh((0,))

    def pin(self, step: Step) -> torch.device | None:
        return self.pins.get(step.pin or "")

    def _decide(self, step: Step, layout: Layout, conditions: Conditions) -> NodePlacement | None:
        if not self.may_split(step):
            return None
        batch = layout.specs[step.table.batch if step.table else GRAPH_BATCH]
        if layout.split and layout.partition != batch.partition:
            return None
        return self.propagation.decide(step, layout.specs, batch, conditions)

    def _table(self, table: Table) -> tuple[torch.device, ...]:
        if table.devices == "auto" and self.devices:
            return self.devices
        return tuple(self._allowed(device, table.title) for device in find_devices(table.devices, table.title))

    def _allowed(self, device: torch.device, title: str) -> torch.device:
        if self.devices and device not in self.devices:
            raise PlanError(
                f"{title} asks for {device}, which is not among the plan's devices"
                f" ({', '.join(map(str, self.devices))}). Add it to `devices`, or change the node."
            )
        return device


def _manner(partition: Partition) -> tuple[int, int, int]:
    """What all the steps of a region have in common."""
    return partition.rows, partition.microbatches, partition.degree


def as_whole(specs: Any) -> Any:
    """The specs of a value whose one shard is all of it."""
    return map_type(TensorSpec, lambda spec: dataclasses.replace(spec, partition=None), specs)


def _needs_other_rows(held: Any, wanted: Any) -> bool:
    return any(
        a.axis and a.axis != b.axis for a, b in zip(leaves(held, TensorSpec), leaves(wanted, TensorSpec), strict=True)
    )
