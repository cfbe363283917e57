"""Dividing the steps of a region within their groups, once for each number of rows that a group has."""

import zlib
from collections.abc import Callable, Collection, Hashable

import torch

from graphmod.calls.grouped import LocalPrograms
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.layout import Layout
from graphmod.sharding.dataflow import Dataflow, Member, at_rows
from graphmod.sharding.division import divide
from graphmod.sharding.placements import Shard
from graphmod.sharding.redistribute import PieceShapes
from graphmod.sharding.strategies import local_shape
from graphmod.tables import leaves
from graphmod.tracing.specs import Partition
from graphmod.tracing.trace import Slot

Members = Callable[[Step, int], Member]  # A step as a group of so many rows sees it.


def members_of(layout: Layout, context: Context) -> Members:
    placements = dict(layout.split)

    def member(step: Step, rows: int) -> Member:
        if (placement := placements[step]) is None:
            operands = {ref: layout.specs[ref] for ref in step.operands}
            return Member(step, at_rows(operands, rows), at_rows(layout.specs[step.ref], rows))
        # Threads share one autograd graph, in which no worker can wait for another to run a step again.
        closed = (step.recompute and context.rank is None) or context.placer.sharding(step) in ("columns", "rows")
        decision = placement.decision
        names = tuple(line.name for line in decision.scripts.get(rows, ())) if not step.is_standard() else None
        return Member(
            step, at_rows(placement.operands, rows), at_rows(decision.outputs, rows), closed, decision.declared, names
        )

    return member


class Groups(LocalPrograms):
    """A value stays sharded from stage to stage where both cut the rows alike.

    Of the steps for which `likeness` gives the same, only one is traced.
    """

    def __init__(
        self,
        layout: Layout,
        context: Context,
        members: Members,
        likeness: Callable[[Step], Hashable] = lambda step: step,
    ) -> None:
        super().__init__()
        self._layout, self._context = layout, context
        steps, alike = [step for step, _ in layout.split], dict[tuple[int, ...], list[Step]]()
        for step in steps:
            alike.setdefault(layout.partitions[step.ref].sizes, []).append(step)
        outputs = {step.ref for step in steps if context.last_read.get(step.ref, -1) >= layout.stop}
        for sizes, own in alike.items():
            inside = {step.ref for step in own}
            exported = outputs.union(ref for step in steps if step.ref not in inside for ref in step.operands)
            for rows in dict.fromkeys(sizes):
                self._divide([members(step, rows) for step in own], rows, exported, likeness)
        # The others are simply called by every worker.
        self.divided = {ref for ref, by_rows in self.steps.items() if not all(x.is_plain for x in by_rows.values())}

    def piece_shapes(self, ref: Ref, partition: Partition) -> list[PieceShapes]:
        """For each tensor of a value that is sharded within groups, its shape on each shard."""
        columns = []
        for index, rows in enumerate(partition.sizes):
            local = self.steps[ref][rows]
            pairs = zip(leaves(local.body.outputs, Slot), local.delivered, strict=True)
            place = index % partition.degree
            columns.append([(local_shape(slot, each, place), isinstance(each, Shard)) for slot, each in pairs])
        found = [zip(*column, strict=True) for column in zip(*columns, strict=True)]
        return [shapes if any(sharded) else None for shapes, sharded in found]

    @property
    def digest(self) -> int:
        """Equal on ranks that will make the same collectives."""
        every = [local for by_rows in self.steps.values() for local in by_rows.values()]
        numbers = {local: number for number, local in enumerate(dict.fromkeys(every))}
        kinds = [
            (x.collectives(), x.own_backward, [getattr(each, "runs", None) for each in x.delivered]) for x in numbers
        ]
        codes = [zlib.crc32(repr(kind).encode()) for kind in kinds]
        return zlib.crc32(repr([codes[numbers[local]] for local in every]).encode())

    def _divide(
        self, members: list[Member], rows: int, exported: Collection[Ref], likeness: Callable[[Step], Hashable]
    ) -> None:
        layout, context = self._layout, self._context
        partition, modes = layout.partitions[members[0].step.ref], (layout.conditions.grad, layout.conditions.autocast)
        flow = Dataflow(members, context.lowered.stored, partition.devices[0], modes, likeness)
        assert context.placer.parallelism
        division = divide(flow, context.placer.parallelism, partition.degree, exported, self._slices)
        for ref, local in division.steps.items():
            self.steps.setdefault(ref, {})[rows] = local

    def _slices(self, weight: torch.Tensor) -> Shard | None:
        holding = self._context.holding(weight)
        return holding.group_slice if holding else None
