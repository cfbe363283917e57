"""Dividing the steps of a region within their groups, once for each number of rows that a group has."""

import dataclasses
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import torch

from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.layout import Layout
from graphmod.sharding.dataflow import Dataflow, Member
from graphmod.sharding.division import LocalStep, divide
from graphmod.sharding.placements import Shard
from graphmod.sharding.propagation import NodePlacement
from graphmod.sharding.redistribute import PieceShapes
from graphmod.sharding.strategies import local_shape
from graphmod.tables import leaves, map_leaves
from graphmod.tracing.specs import Count, Partition, TensorSpec
from graphmod.tracing.trace import Slot

Split = Sequence[tuple[Step, NodePlacement | None]]


def _at(specs: Any, rows: int) -> Any:
    """As a shard of so many rows sees them."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            return dataclasses.replace(leaf, shape=leaf.shape_at(rows), partition=None, axis=None)
        return leaf.at(rows) if isinstance(leaf, Count) else leaf

    return map_leaves(own, specs)


class Groups:
    """A value stays sharded from stage to stage where both cut the rows alike. `outputs` leave the region."""

    def __init__(self, layout: Layout, context: Context, outputs: Collection[Ref]) -> None:
        self._layout, self._context = layout, context
        self.locals: dict[Ref, dict[int, LocalStep]] = {step.ref: {} for step, _ in layout.split}
        alike: dict[tuple[int, ...], list[tuple[Step, NodePlacement | None]]] = {}
        for step, placement in layout.split:
            alike.setdefault(layout.partitions[step.ref].sizes, []).append((step, placement))
        for sizes, split in alike.items():
            inside = {step.ref for step, _ in split}
            read = {ref for step, _ in layout.split if step.ref not in inside for ref in step.operands}
            for rows in dict.fromkeys(sizes):
                self._divide(split, rows, read.union(outputs))

    def piece_shapes(self, ref: Ref, partition: Partition) -> list[PieceShapes]:
        """For each tensor of a value that is sharded within groups, its shape on each shard."""
        columns = []
        for index, rows in enumerate(partition.sizes):
            local = self.locals[ref][rows]
            pairs = zip(leaves(local.body.outputs, Slot), local.delivered, strict=True)
            place = index % partition.degree
            columns.append([(local_shape(slot, each, place), isinstance(each, Shard)) for slot, each in pairs])
        found = [zip(*column, strict=True) for column in zip(*columns, strict=True)]
        return [shapes if any(sharded) else None for shapes, sharded in found]

    @property
    def digest(self) -> int:
        """Equal on ranks that will make the same collectives."""
        found = [
            (rows, local.collectives(), local.own_backward, [getattr(each, "runs", None) for each in local.delivered])
            for by_rows in self.locals.values()
            for rows, local in by_rows.items()
        ]
        return zlib.crc32(repr(found).encode())

    def _divide(self, split: Split, rows: int, exported: Collection[Ref]) -> None:
        layout, context = self._layout, self._context
        partition, modes = layout.partitions[split[0][0].ref], (layout.conditions.grad, layout.conditions.autocast)
        members = [self._member(step, placement, rows) for step, placement in split]
        flow = Dataflow(members, context.stored, partition.devices[0], modes)
        assert context.placer.parallelism
        for ref, local in divide(
            flow, context.placer.parallelism, partition.degree, exported, self._slices
        ).steps.items():
            self.locals[ref][rows] = local

    def _slices(self, weight: torch.Tensor) -> Shard | None:
        holding = self._context.holding(weight)
        return holding.group_slice if holding else None

    def _member(self, step: Step, placement: NodePlacement | None, rows: int) -> Member:
        layout, context = self._layout, self._context
        if placement is None:
            return Member(
                step, _at({ref: layout.specs[ref] for ref in step.operands}, rows), _at(layout.specs[step.ref], rows)
            )
        # Threads share one autograd graph, in which no worker can wait for another to run a step again.
        closed = (step.recompute and context.rank is None) or context.placer.sharding(step) in ("columns", "rows")
        decision = placement.decision
        return Member(step, _at(placement.operands, rows), _at(decision.outputs, rows), closed, decision.declared)
