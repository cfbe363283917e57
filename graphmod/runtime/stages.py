"""Generating the fx code of a stage: its scatters, its region, and its gathers and whole steps."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import fx

from graphmod.analysis.forms import Axis, Count, Form
from graphmod.analysis.splitting import Decision
from graphmod.errors import count
from graphmod.ir.codegen import Builder, Code
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.runtime.call import Team, gather, send
from graphmod.runtime.placement import Layout, Placer
from graphmod.runtime.protection import Protection
from graphmod.runtime.region import Region, ShardCall, own_rows, with_reduce
from graphmod.runtime.replicas import broadcast_and_reduce
from graphmod.runtime.shards import scatter
from graphmod.runtime.whole import WholeCall, leave_table, on_loan, tap
from graphmod.tables import Leaf, leaves
from graphmod.text import printable

Axes = tuple[Axis | None, ...]


@dataclass(eq=False)
class Stage(Leaf):
    """`code(call, *inputs)` returns `outputs`."""

    layout: Layout
    code: Code
    region: Region | None
    inputs: list[Ref]
    outputs: list[Ref]

    def region_holds(self) -> bool:
        return all(decision.verdict.holds() for _, decision in self.layout.region if decision)

    def __str__(self) -> str:
        parts = []
        if self.region:
            cut = self.region.cut
            shards = ", ".join(
                f"{device} ({count(rows, 'row')})" for device, rows in zip(cut.devices, cut.sizes, strict=True)
            )
            parts.append(f"# On each of {shards}\n" + self.region.code.source.replace("def forward", "def region", 1))
        source = self.code.source.replace("def forward", "def stage", 1)
        if refused := self.layout.refused:
            source = (
                printable(f"# {refused.verdict.step.title} runs whole, because it {refused.verdict.reason}")
                + f"\n{source}"
            )
        return "\n\n".join([source, *parts])


class StageWriter:
    """Writes the stages of one lowered graph. `borrowed` are the steps of the loss."""

    def __init__(self, placer: Placer, team: Team, borrowed: Collection[Ref]) -> None:
        lowered = placer.lowered
        self._placer, self._team, self._borrowed, self._names = placer, team, borrowed, lowered.names
        self._protection = Protection(lowered)
        self._whole: dict[Ref, WholeCall] = {}
        self.last_read = lowered.last_reads()

    def write(self, layout: Layout) -> Stage:
        steps = [*layout.before, *[step for step, _ in layout.region], *layout.after]
        made = dict.fromkeys([*layout.batches, *[step.ref for step in steps]])
        wanted = [ref for step in steps for ref in (step.reads if step.kind is Kind.LEAVE else step.operands)]
        inputs = [ref for ref in dict.fromkeys(wanted) if ref not in made]
        outputs = [ref for ref in made if self.last_read.get(ref, -1) >= layout.stop]

        builder = Builder(self._names)
        call = builder.placeholder("call")
        for ref in inputs:
            builder.input(ref)
        for ref, batch in layout.batches.items():
            if ref in outputs or ref in wanted:
                builder.values[ref] = builder.attribute(batch, "batch")
        split = {ref for ref, forms in layout.forms.items() if any(each.cut for each in leaves(forms, (Form, Count)))}
        for step in layout.before:
            self._write_whole(builder, call, step, split)
        region = None
        if layout.region:
            later = {*outputs, *(ref for step in layout.after for ref in step.operands)}
            region = self._write_region(
                builder, call, layout, [step.ref for step, _ in layout.region if step.ref in later]
            )
        for step in layout.after:
            self._write_whole(builder, call, step, split)
        return Stage(layout, builder.finish(outputs), region, inputs, outputs)

    def _write_whole(self, builder: Builder, call: fx.Node, step: Step, split: set[Ref]) -> None:
        name, operands = step.origin.name, [builder.values[ref] for ref in step.operands]
        if step.kind is Kind.CHECK:
            node = builder.call(step.target, f"check_{name}", *builder.argument(step.args))
        elif step.kind is Kind.TAP:
            node = builder.function(tap, *operands, name=name)
        elif step.kind is Kind.LEAVE:
            assert step.table
            node = builder.function(leave_table, call, *operands, builder.values[step.table.batch], name=name)
        else:
            whole = self._whole_call(step)
            device = builder.call(whole, name, *operands, path=".device", result=f"{name}_device")
            extra = [True] if whole.keeps_lengths else []
            lent = [place for place, ref in enumerate(step.operands) if ref in self._protection.lent]
            fetched = list(operands)
            for place, (ref, value) in enumerate(zip(step.operands, operands, strict=True)):
                if place not in lent:
                    move = gather if ref in split else send
                    fetched[place] = builder.function(move, call, value, device, *extra, name=f"{value.name}_here")
                    builder.attribute_to(step, fetched[place], [value])
            if lent:
                node = builder.function(
                    on_loan, builder.attribute(whole, name), call, device, lent, *fetched, name=name
                )
            else:
                node = builder.call(whole, name, call, device, *fetched)
            builder.attribute_to(step, node, fetched)
        if step.kind is not Kind.CALL and split.intersection(step.operands):
            split.add(step.ref)
        builder.values[step.ref] = node

    def _whole_call(self, step: Step) -> WholeCall:
        if step.ref not in self._whole:
            placer = self._placer
            self._whole[step.ref] = WholeCall(
                step,
                self._protection.function(step),
                placer.pins.get(step.pin or ""),
                placer.tables[step.table] if step.table else placer.devices,
                [place for place, ref in enumerate(step.operands) if ref in self._protection.stored],
                step.ref in self._borrowed,
            )
        return self._whole[step.ref]

    def _write_region(self, builder: Builder, call: fx.Node, layout: Layout, outputs: list[Ref]) -> Region:
        cut, inner = layout.cut, Builder(self._names)
        assert cut
        worker, cut_node = inner.placeholder("worker"), builder.attribute(cut, "cut")
        inside = {step.ref for step, _ in layout.region}
        received: dict[tuple[Ref, Axes], fx.Node] = {}
        scattered = []
        for step, decision in layout.region:
            for ref in step.operands if decision else ():
                if ref not in inside and (ref, axes := _axes(decision, ref)) not in received:
                    received[ref, axes] = inner.placeholder(self._names[ref])
                    spelled = builder.attribute(
                        axes, "_".join(f"axis_{axis.dim}" if axis else "whole" for axis in axes)
                    )
                    node = builder.function(
                        scatter, builder.values[ref], cut_node, spelled, name=f"{self._names[ref]}_shards"
                    )
                    scattered.append(builder.attribute_to(step, node, [builder.values[ref]]))

        calls = []
        for step, decision in layout.region:
            if decision is None:
                source = inner.values[step.operands[0]]
                inner.values[step.ref] = (
                    inner.function(tap, source, name=step.origin.name) if step.kind is Kind.TAP else source
                )
                continue
            operands = []
            for ref in step.operands:
                axes = _axes(decision, ref)
                node = inner.values[ref] if ref in inside else received[ref, axes]
                held = [form.axis for form in leaves(layout.forms[ref], Form)]
                if ref in inside and list(axes) != held:
                    missing = tuple(None if old else new for old, new in zip(held, axes, strict=True))
                    node = inner.function(own_rows, worker, node, inner.attribute(missing, "axes"))
                operands.append(node)
            # What came from outside must stay as it is, in case the region has to run again.
            safe = set() if step.recompute else self._protection.private & inside
            copied = [place for place, ref in enumerate(step.operands) if ref in decision.verdict.overwrites - safe]
            calls.append(shard_call := ShardCall(decision.verdict, cut, self._team.replicas(cut), copied))
            name = step.origin.name
            if decision.verdict.meets:
                node = inner.function(with_reduce, inner.attribute(shard_call, name), worker, *operands, name=name)
            else:
                node = inner.call(shard_call, name, worker, *operands)
            inner.values[step.ref] = inner.attribute_to(step, node, operands)

        region = Region(inner.finish(outputs), cut, calls, [layout.forms[ref] for ref in outputs])
        states = builder.attribute(region.states, "weights")
        weights = builder.function(broadcast_and_reduce, states, cut_node, name="weights")
        results = builder.call(region, "region", call, weights, *scattered)
        builder.unpack(results, outputs)
        return region


def _axes(decision: Decision | Any, ref: Ref) -> Axes:
    return tuple(form.axis for form in leaves(decision.operands[ref], Form))
