"""Generating the fx code of a split flow's segments, and the routes between them."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any

from graphmod.analysis.forms import Axis, Count, Cut, Form
from graphmod.analysis.splitting import Decision
from graphmod.analysis.verdict import held_tensors
from graphmod.ir.codegen import Builder
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.planner.schedule import Seat, Segment, form_segments
from graphmod.runtime.flows.compiling import CompiledShards, Stretch, stretches
from graphmod.runtime.flows.context import Context
from graphmod.runtime.flows.layout import FlowLayout
from graphmod.runtime.flows.routes import ANYWHERE, Route
from graphmod.runtime.flows.segments import Operand, SplitSegment
from graphmod.runtime.region import ShardCall, own_rows, with_reduce
from graphmod.runtime.whole import tap
from graphmod.tables import leaves, map_type


class Wiring:
    """The segments of one layout. `entries` take values from before the flow to where they are read."""

    def __init__(self, layout: FlowLayout, context: Context, home: Callable[[Ref], int]) -> None:
        self._layout, self._context, self._home = layout, context, home
        self.entries: list[tuple[Ref, Route]] = []
        self.segments: list[SplitSegment] = []
        steps = [step for step, _ in layout.region]
        self.inputs = list(dict.fromkeys(ref for step in steps for ref in step.operands if ref not in layout.cuts))
        self.outputs = [step.ref for step in steps if context.last_read.get(step.ref, -1) >= layout.stop]
        self._made: dict[Ref, list[Route]] = {}
        self._received: dict[Hashable, Operand] = {}
        self._routes = 0
        outlines = form_segments(self._seats(), self._needs(), eager=False)
        homes = {steps[place].ref: index for index, outline in enumerate(outlines) for place in outline.steps}
        shared = {ref for step in steps for ref in step.operands if homes.get(ref) != homes[step.ref]}
        for outline in outlines:
            self.segments.append(self._write(outline, {*self.outputs, *shared}))

    def _seats(self) -> list[Seat]:
        """A tap goes with the step that it follows."""
        seats: dict[Ref, Seat] = {}
        for step, each in self._layout.region:
            span = self._context.seats[step.ref].span
            seats[step.ref] = Seat(each.cut.workers[: each.cut.width], span) if each else seats[step.operands[0]]
        return list(seats.values())

    def _needs(self) -> list[set[int]]:
        """A step also waits for one that has received the same value, or has used a buffer that gets updated."""
        region = self._layout.region
        places = {step.ref: place for place, (step, _) in enumerate(region)}
        updated = {id(held[name]) for _, each in region if each for held, name in each.verdict.buffers}
        latest: dict[Hashable, int] = {}
        needs = []
        for place, (step, decision) in enumerate(region):
            needs.append(own := {places[ref] for ref in step.operands if ref in places})
            for ref in step.operands:
                if decision and self._travels(ref, decision.cut):
                    own.add(latest.setdefault(_delivery(ref, decision), place))
            for key in updated.intersection(map(id, held_tensors(step.modules))) if updated else ():
                own.add(latest.get(key, place))
                latest[key] = place
            own.discard(place)
        return needs

    def _travels(self, ref: Ref, cut: Cut) -> bool:
        return ref not in self._context.stored and self._layout.cuts.get(ref) != cut

    def _route(self, held: Any, home: int, wanted: Any, cut: Cut) -> Route:
        self._routes += 1
        return Route((self._layout.stop, self._routes), held, home, wanted, cut)

    def _operand(self, ref: Ref, wanted: Any, cut: Cut) -> Operand:
        layout, key = self._layout, (ref, cut, _axes(wanted))
        outside = ref not in layout.cuts
        if ref in self._context.stored:
            return Operand(ref, None, outside)
        if first := self._received.get(key):  # It has come to these workers already.
            held = map_type((Form, Count), lambda form: dataclasses.replace(form, cut=cut), wanted)
            first.onward.append(route := self._route(held, ANYWHERE, wanted, cut))
            return Operand(ref, route, outside)
        operand = Operand(ref, route := self._route(layout.forms[ref], self._home(ref), wanted, cut), outside)
        if outside:
            self.entries.append((ref, route))
        else:
            self._made[ref].append(route)
        if self._travels(ref, cut):
            self._received[key] = operand
        return operand

    def _write(self, outline: Segment, exported: Collection[Ref]) -> SplitSegment:
        layout, context = self._layout, self._context
        region = [layout.region[place] for place in outline.steps]
        cut, inside = layout.cuts[region[0][0].ref], {step.ref for step, _ in region}
        builder = Builder(context.names)
        worker = builder.placeholder("worker")
        operands, nodes = [], dict[tuple[Ref, Hashable], Any]()
        for step, decision in region:
            for ref in step.operands:
                wanted = decision.operands[ref] if decision else layout.forms[ref]
                if ref not in inside and (ref, _axes(wanted)) not in nodes:
                    nodes[ref, _axes(wanted)] = builder.placeholder(context.names[ref])
                    operands.append(self._operand(ref, wanted, cut))

        decisions = dict(region)
        calls = {step: self._shard_call(decision, inside) for step, decision in region if decision}
        callees = {step: context.specialise(call) for step, call in calls.items()}
        variants = Counter(ref for ref, _ in nodes)

        def node_of(ref: Ref, decision: Decision | None) -> Any:
            held = _axes(layout.forms[ref])
            axes = _axes(decision.operands[ref]) if decision else held
            if ref not in inside:
                return nodes[ref, axes]
            missing = tuple(None if old else new for old, new in zip(held, axes, strict=True))
            node = builder.values[ref]
            return (
                node if axes == held else builder.function(own_rows, worker, node, builder.attribute(missing, "axes"))
            )

        def compilable(step: Step) -> bool:
            if context.compile is None or (decision := decisions[step]) is None or callees[step] is not calls[step]:
                return False
            verdict, wanted = decision.verdict, decision.operands
            as_held = all(
                _axes(wanted[ref]) == _axes(layout.forms[ref]) if ref in inside else variants[ref] == 1
                for ref in wanted
            )
            return as_held and not (verdict.meets or verdict.asks or verdict.buffers or step.recompute)

        for item in stretches(list(decisions), compilable, exported):
            if isinstance(item, Stretch):
                readers = {ref: decisions[step] for step in item.steps for ref in step.operands}
                compiled = CompiledShards(
                    item, [calls[step] for step in item.steps], context.names, context.compile or {}
                )
                node = builder.call(
                    compiled, f"compiled {item.name}", worker, *[node_of(ref, readers[ref]) for ref in item.operands]
                )
                builder.unpack(node, item.results)
                continue
            name, given = item.origin.name, [node_of(ref, decisions[item]) for ref in item.operands]
            if item not in calls:
                builder.values[item.ref] = builder.function(tap, *given, name=name)
                continue
            if (calls[item].verdict.meets and item is not layout.loss) or callees[item] is not calls[item]:
                node = builder.function(with_reduce, builder.attribute(callees[item], name), worker, *given, name=name)
            else:
                node = builder.call(calls[item], name, worker, *given)
            builder.values[item.ref] = builder.attribute_to(item, node, given)
        results = {step.ref: self._made.setdefault(step.ref, []) for step, _ in region if step.ref in exported}
        return SplitSegment(
            outline, cut, builder.finish(list(results)), [*calls.values()], operands, results, context.names
        )

    def _shard_call(self, decision: Decision, inside: set[Ref]) -> ShardCall:
        """What came from outside the segment must stay as it is: others may read it, or the segment may run again."""
        step, context = decision.verdict.step, self._context
        safe = set() if step.recompute else context.protection.private & inside
        copied = [place for place, ref in enumerate(step.operands) if ref in decision.verdict.overwrites - safe]
        return ShardCall(decision.verdict, decision.cut, context.replicas(decision.cut), copied)


def _axes(forms: Any) -> tuple[Axis | None, ...]:
    return tuple(form.axis for form in leaves(forms, Form))


def _delivery(ref: Ref, decision: Decision) -> Hashable:
    return ref, decision.cut, _axes(decision.operands[ref])
