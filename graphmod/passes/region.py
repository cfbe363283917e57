"""A region that is ready to run: its layout, the code of its stages, and its communication."""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, TypeGuard

from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.groups import Groups, members_of
from graphmod.passes.layout import Layout
from graphmod.passes.split_stage import Wanted
from graphmod.passes.stages import SplitStages
from graphmod.passes.whole_stages import WholeStages
from graphmod.passes.wiring import Home, Wiring, wire_split, wire_whole
from graphmod.planner.schedule import Message
from graphmod.sharding.redistribute import Rows
from graphmod.tables import LITERALS, Leaf, leaves
from graphmod.tracing.specs import TensorSpec


@dataclass(eq=False)
class Region(Leaf):
    layout: Layout
    body: SplitStages | WholeStages
    wiring: Wiring
    may_stream: bool  # If its loss is differentiated at once, it runs backward itself, under the plan's schedule.
    structure: int  # Equal for regions that differ only in their sizes.
    groups: Groups | None = None
    resized: bool = False  # Its stages were proved and run under the guard for other sizes.

    @functools.cached_property
    def digest(self) -> int:
        """Equal on ranks that have laid it out alike."""
        shapes = [(each.sender, each.shape) for each in self.wiring.messages if _crosses(each)]
        sizes = [port.partition and port.partition.sizes for port in self.wiring.ports]
        specs = leaves(
            [self.layout.specs[ref] for ref in self.body.outputs if ref in self.layout.partitions], TensorSpec
        )
        outline = (self.structure, sizes, shapes, [(each.shape, each.axis) for each in specs])
        return zlib.crc32(repr(outline).encode(), self.groups.digest if self.groups else 0)

    def holds(self) -> bool:
        """Its entry check."""
        return self.body.holds() and (self.body.steady or not self.resized)


def _crosses(message: Message) -> TypeGuard[Rows]:
    return isinstance(message, Rows) and message.sender != message.receiver


class Emitter:
    """Turns the layouts of one lowered module into regions."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._whole: dict[tuple[int, int, frozenset[Ref]], WholeStages] = {}

    def emit(self, layout: Layout, home: Home) -> Region:
        context = self._context
        tapped = {step.ref: step.operands[0] for step in layout.before}

        def home_of(ref: Ref) -> int:
            while ref in tapped:
                ref = tapped[ref]
            return home(ref)

        if not layout.split:
            whole = self._whole_stages(layout)
            return Region(
                layout, whole, wire_whole(whole, layout.specs, context, home_of), False, _structure(layout, False)
            )
        groups = Groups(layout, context, members_of(layout, context)) if layout.partition.degree > 1 else None
        body, placements = SplitStages(layout, context, groups.divided if groups else ()), dict(layout.split)

        def wanted(operand: Wanted) -> Any:
            placement = placements[operand.reader]
            return placement.operands[operand.ref] if placement else layout.specs[operand.ref]

        streams = self._may_stream(layout, body)
        return Region(
            layout,
            body,
            wire_split(body, layout, wanted, context, home_of, groups),
            streams,
            _structure(layout, streams),
            groups,
        )

    def _whole_stages(self, layout: Layout) -> WholeStages:
        inputs = {ref: layout.specs.get(ref) for ref in self._context.lowered.inputs}
        changeable = frozenset(ref for ref, specs in inputs.items() if not isinstance(specs, (TensorSpec, *LITERALS)))
        key = (layout.stop - len(layout.whole), layout.stop, changeable)
        if key not in self._whole:
            self._whole[key] = WholeStages(layout.whole, layout.stop, self._context, changeable)
        self._whole[key].holds()
        return self._whole[key]

    def _may_stream(self, layout: Layout, body: SplitStages) -> bool:
        """Ranks gain even with one micro-batch: they need not wait for each other between the two passes."""
        context = self._context
        if layout.loss is None or layout.stop < len(context.lowered.steps):
            return False
        if layout.partition.microbatches == 1 and context.rank is None:
            return False
        decisions = [call.decision for call in body.calls]
        if any(each.counts_targets for each in decisions) and any(each.declared for each in decisions):
            return False  # Backward would start from a guess of the mean's divisor, and be scaled afterwards.
        given = {*context.lowered.inputs, *context.stored}
        earlier = leaves([layout.specs[ref] for ref in body.inputs if ref not in given], TensorSpec)
        return not any(spec.requires_grad for spec in earlier) and not any(each.strays for each in decisions)


def _structure(layout: Layout, streams: bool) -> int:
    steps = []
    for step, placement in layout.split:
        if placement:
            decision = placement.decision
            specs = leaves([placement.operands, decision.outputs], TensorSpec)
            axes = [(spec.order, spec.axis and spec.axis.dim) for spec in specs]
            steps.append((step.ref.index, placement.partition.workers, decision.meets, len(decision.buffers), axes))
    reason = layout.refused and layout.refused.decision.step.ref
    outline = (len(layout.before), layout.stop, steps, bool(layout.loss), streams, reason)
    return zlib.crc32(repr(outline).encode())
