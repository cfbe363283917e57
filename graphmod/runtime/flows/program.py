"""A module lowered for one form of call under a scheduled plan, with the flows that have been generated for it."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphmod.analysis.forms import Form, signature
from graphmod.analysis.splitting import Patience
from graphmod.analysis.verdict import Conditions, foresee
from graphmod.caches import Variants
from graphmod.ir.structure import Ref
from graphmod.planner.plan import Plan
from graphmod.runtime.binding import Execution, Request, Runnable
from graphmod.runtime.call import Call, Team
from graphmod.runtime.flows.context import Context
from graphmod.runtime.flows.layout import FlowLayout, FlowPlacer, Limits
from graphmod.runtime.flows.local import LocalVenue
from graphmod.runtime.flows.routes import ANYWHERE
from graphmod.runtime.flows.seating import Seating
from graphmod.runtime.flows.split import SplitFlow
from graphmod.runtime.flows.venue import Venue
from graphmod.runtime.flows.whole import WholeFlow
from graphmod.runtime.flows.wiring import Wiring
from graphmod.runtime.guard import Surprise
from graphmod.runtime.placement import GRAPH_BATCH
from graphmod.runtime.shards import forms_of
from graphmod.tables import LITERALS, Leaf, leaves


@dataclass(eq=False)
class Flow(Leaf):
    layout: FlowLayout
    body: SplitFlow | WholeFlow
    digest: int  # Equal on ranks that have laid it out alike.

    def __str__(self) -> str:
        return str(self.body)


def _digest(layout: FlowLayout, streams: bool = False) -> int:
    cuts = [
        (step.ref.index, each.cut.workers, each.cut.sizes, each.verdict.meets, len(each.verdict.buffers))
        for step, each in layout.region
        if each
    ]
    forms = leaves([[each.operands, each.verdict.outputs] for _, each in layout.region if each], Form)
    shapes = [(form.shape, form.dtype, form.axis) for form in forms]
    return zlib.crc32(repr((len(layout.before), layout.stop, cuts, shapes, bool(layout.loss), streams)).encode())


class FlowProgram(Runnable):
    """The plan's seats say where steps run, so pins and data-parallel tables have nothing to add."""

    def __init__(self, request: Request, plan: Plan, devices: tuple[torch.device, ...], team: Team) -> None:
        super().__init__(request, (devices[0],) * 2, data=True, constraints=False)
        lowered, mode = self.lowered, request.mode
        self.devices, self.seating = devices, Seating(plan.nodes, lowered)
        self.context = self._context(team)
        loss = lowered.outputs[1 if mode.loss else 0] if mode.step else None
        self._flow_placer = FlowPlacer(lowered, self.seating, devices, plan.microbatches, loss, self._limits())
        self._last_split = max(
            (at for at, step in enumerate(lowered.steps) if self._flow_placer.may_split(step)), default=-1
        )
        self._flows: Variants[Flow] = Variants(256 * (1 + len(lowered.steps) // 16))
        self._patience = Patience()

    def _context(self, team: Team) -> Context:
        return Context(self.lowered, self.seating, team)

    def _limits(self) -> Limits:
        return Limits()

    def execute(self, call: Call, arguments: Sequence[Any]) -> Execution:
        with call.team.lock:
            return self.run(LocalVenue(call, self.devices), self.inputs(arguments))

    def run(self, venue: Venue, values: dict[Ref, Any]) -> Execution:
        conditions, steps = venue.call.conditions, self.lowered.steps
        if self._last_split >= 0:
            values[GRAPH_BATCH] = self.find_batch({ref: forms_of(value) for ref, value in values.items()}, conditions)
        execution, start, surprises = Execution(self, venue.call, values), 0, Counter[Ref]()
        while start < len(steps):
            live = [ref for ref in values if ref == GRAPH_BATCH or self.needed_until.get(ref, -1) >= start]
            forms = {ref: venue.forms(ref, values[ref]) for ref in live}
            flow = self._flow(start, forms, conditions, venue.home)
            if not venue.agrees(flow.digest):  # State that only one rank has can lead it to another verdict.
                flow = self._flow(start, forms, conditions, venue.home, split=False)
            for step in flow.layout.before:
                values[step.ref] = venue.tapped(step, values[step.operands[0]])
            try:
                values.update(flow.body.run(venue, values))
            except Surprise as surprise:
                if not any(step is surprise.step for step, _ in flow.layout.region):
                    raise
                surprises[surprise.step.ref] += 1
                self._flow_placer.splitter.surprise(
                    surprise.step, conditions, surprise.lessons, surprises[surprise.step.ref]
                )
                self._flows.discard(lambda other, failed=flow: other is failed)  # type: ignore[misc]
                continue
            execution.stages.append(flow)
            start = flow.layout.stop
            for ref in [ref for ref in values if ref != GRAPH_BATCH and self.context.last_read.get(ref, -1) < start]:
                del values[ref]
        return execution

    def foreseen(self, arguments: Sequence[Any], conditions: Conditions) -> str:
        forms = {ref: forms_of(value) for ref, value in self.inputs(arguments).items()}
        if self._last_split >= 0:
            forms[GRAPH_BATCH] = self.find_batch(forms, conditions)
        flows, start = [], 0
        while start < len(self.lowered.steps):
            layout = self._flow_placer.lay_out(start, forms, conditions)
            flows.append(self._write(layout, lambda ref: ANYWHERE))
            forms, start = dict(layout.forms), layout.stop
            if start <= self._last_split and not foresee(layout.after, forms, conditions):
                break
        return "\n\n".join(map(str, flows))

    def _flow(
        self, start: int, forms: dict[Ref, Any], conditions: Conditions, home: Callable[[Ref], int], split: bool = True
    ) -> Flow:
        key = (start, conditions, signature(forms), tuple(map(home, forms)), split)

        def holds(flow: Flow) -> bool:
            return flow.layout.holds() and (not flow.layout.refused or flow.layout.refused.verdict.holds())

        flow = self._flows.find(key, holds) or self._flows.find(key, self._tolerable)
        if flow is None:
            layout = self._flow_placer.lay_out(start, forms, conditions, split=split)
            flow = self._flows.add(key, self._write(layout, home))
        return flow

    def _tolerable(self, flow: Flow) -> bool:
        if not (refused := flow.layout.refused) or not refused.verdict.same_mode():
            return False
        if self._patience.bears(refused.verdict):
            return True
        self._flows.discard(lambda other: other is flow)
        return False

    def _write(self, layout: FlowLayout, home: Callable[[Ref], int]) -> Flow:
        tapped = {step.ref: step.operands[0] for step in layout.before}

        def source(ref: Ref) -> Ref:
            return source(tapped[ref]) if ref in tapped else ref

        if layout.region:
            wiring = Wiring(layout, self.context, lambda ref: home(source(ref)))
            given = {*self.lowered.inputs, *self.context.stored}
            # Ranks gain even with one micro-batch: they need not wait for each other between the two passes.
            streams = layout.stop == len(self.lowered.steps) and (layout.microbatches > 1 or self._limits().apart)
            body = SplitFlow(layout, wiring, given, streams)
            return Flow(layout, body, _digest(layout, body.may_stream))
        inputs = {ref: layout.forms.get(ref) for ref in self.lowered.inputs}
        changeable = {ref for ref, forms in inputs.items() if not isinstance(forms, (Form, *LITERALS))}
        return Flow(layout, WholeFlow(layout, self.context, self.devices, changeable), _digest(layout))
