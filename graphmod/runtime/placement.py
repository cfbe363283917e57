"""The placement pass: cutting a lowered graph into stages, from the forms of its values alone.

A stage is one data-parallel region, and then the steps that run whole up to the next one that might be split:

    scatter -> [ worker 0 | worker 1 | ... ] -> gather -> whole steps

What a whole step returns may depend on its data, so the next stage is placed for the values that really came.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.analysis.forms import Cut, Form
from graphmod.analysis.splitting import Batch, Decision, Splitter
from graphmod.analysis.verdict import Conditions, foresee
from graphmod.devices import find_device, find_devices
from graphmod.errors import PlanError
from graphmod.ir.steps import Kind, Lowered, Step, Table
from graphmod.ir.structure import Ref
from graphmod.runtime.batches import table_batch
from graphmod.tables import leaves, map_type

GRAPH_BATCH = Ref(-1)  # Under the "data" strategy, the batch of the steps that are in no table.


@dataclass
class Layout:
    """One stage. `before` are taps and checks on values that are there already."""

    before: list[Step] = field(default_factory=list)
    batches: dict[Ref, Batch] = field(default_factory=dict)  # The values of its ENTER steps.
    cut: Cut | None = None
    region: list[tuple[Step, Decision | None]] = field(default_factory=list)
    refused: Decision | None = None  # Why the first step of `after` runs whole.
    after: list[Step] = field(default_factory=list)
    forms: dict[Ref, Any] = field(default_factory=dict)
    stop: int = 0


class Placer:
    """`devices` are a plan's, or empty for a graph on its own. With `data`, any step may be split."""

    def __init__(self, lowered: Lowered, devices: tuple[torch.device, ...], *, data: bool) -> None:
        self.lowered, self.devices, self.data = lowered, devices, data
        self.splitter = Splitter(lowered)
        self.pins = {step.pin: self._pin(step) for step in lowered.steps if step.pin}
        self.tables = {step.table: self._table(step.table) for step in lowered.steps if step.table}

    def may_split(self, step: Step) -> bool:
        return step.kind is Kind.CALL and not step.pin and (self.data or step.table is not None)

    def lay_out(self, start: int, forms: dict[Ref, Any], conditions: Conditions) -> Layout:
        steps, layout = self.lowered.steps, Layout(forms=dict(forms))
        inside: set[Ref] = set()
        position = start
        while position < len(steps) and self._add(steps[position], layout, inside, conditions):
            position += 1
        if position < len(steps) and (layout.refused or not self.may_split(steps[position])):
            layout.after.append(steps[position])
            position += 1
            while (
                position < len(steps) and not self.may_split(steps[position]) and steps[position].kind is not Kind.ENTER
            ):
                layout.after.append(steps[position])
                position += 1
        layout.stop = position
        return layout

    def survey(self, forms: dict[Ref, Any], conditions: Conditions) -> list[Layout]:
        """The stages that a call would likely run. They end early if some whole step's result cannot be foreseen."""
        layouts, start = [], 0
        while start < len(self.lowered.steps):
            layouts.append(layout := self.lay_out(start, forms, conditions))
            forms, start = dict(layout.forms), layout.stop
            if not any(map(self.may_split, self.lowered.steps[start:])):
                layout.after, layout.stop = layout.after + self.lowered.steps[start:], len(self.lowered.steps)
                break
            if not foresee(layout.after, forms, conditions):
                break
        return layouts

    def _add(self, step: Step, layout: Layout, inside: set[Ref], conditions: Conditions) -> bool:
        """Take a step into the region or the part before it, if it can go there."""
        forms = layout.forms
        if step.kind is Kind.ENTER:
            assert step.table
            args, kwargs = step.args[0]
            batch = table_batch(step.table, [*args, *kwargs.values()], forms, self.tables[step.table])
            forms[step.ref] = layout.batches[step.ref] = batch
        elif step.kind is Kind.CHECK:
            step.target(*map_type(Ref, forms.__getitem__, step.args))
        elif step.kind is not Kind.CALL:
            forms[step.ref] = forms[operand := step.args[0]]
            if operand in inside:
                inside.add(step.ref)
                layout.region.append((step, None))
            else:
                layout.before.append(step)
                if step.table and not any(form.cut for form in leaves(forms[operand], Form)):
                    home = forms[step.table.batch].home
                    forms[step.ref] = map_type(
                        Form, lambda form: dataclasses.replace(form, device=home), forms[operand]
                    )
        else:
            if not self.may_split(step):
                return False
            batch = forms[step.table.batch if step.table else GRAPH_BATCH]
            if layout.cut not in (None, batch.cut):
                return False
            decision = self.splitter.decide(step, forms, batch, conditions)
            if decision.verdict.reason:
                layout.refused = decision
                return False
            if any(ref in inside and needs_other_rows(forms[ref], decision.operands[ref]) for ref in step.operands):
                return False
            layout.cut, forms[step.ref] = batch.cut, decision.verdict.outputs
            inside.add(step.ref)
            layout.region.append((step, decision))
        return True

    def _pin(self, step: Step) -> torch.device:
        assert step.pin
        return self._allowed(find_device(step.pin, step.title), step.title)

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


def needs_other_rows(held: Any, wanted: Any) -> bool:
    return any(a.axis and a.axis != b.axis for a, b in zip(leaves(held, Form), leaves(wanted, Form), strict=True))
