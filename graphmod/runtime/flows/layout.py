"""Cutting a scheduled graph into flows, from the forms of its values alone.

The steps of a flow are all split, into the same micro-batches, or all whole. What a whole step returns may depend on
its data, so the flow after it is laid out for the values that really came.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.analysis.forms import Count, Cut, Form
from graphmod.analysis.splitting import Batch, Decision, Splitter
from graphmod.analysis.verdict import Conditions, Verdict, held_tensors
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.runtime.flows.seating import Seating
from graphmod.runtime.placement import GRAPH_BATCH, needs_other_rows
from graphmod.tables import Leaf, leaves, map_leaves, map_type


class Unknown(Leaf):
    """The form of what only another rank can look at."""


@dataclass
class FlowLayout:
    """`before` are taps on values that are there already. There is either a `region` of split steps, or `after`."""

    before: list[Step] = field(default_factory=list)
    region: list[tuple[Step, Decision | None]] = field(default_factory=list)
    refused: Decision | None = None  # Why the first step of `after` runs whole.
    after: list[Step] = field(default_factory=list)
    forms: dict[Ref, Any] = field(default_factory=dict)
    cuts: dict[Ref, Cut] = field(default_factory=dict)  # Of each step of the region.
    loss: Step | None = None  # Its shards are addends, not copies.
    stop: int = 0

    @property
    def microbatches(self) -> int:
        return next(iter(self.cuts.values())).microbatches

    @property
    def rows(self) -> int:
        return next(iter(self.cuts.values())).rows

    def holds(self) -> bool:
        return all(decision.verdict.holds() for _, decision in self.region if decision)


@dataclass(frozen=True)
class Limits:
    """What workers that share no memory cannot do. `objection` says why a step may not be split after all."""

    apart: bool = False
    objection: Callable[[Verdict, Cut], str | None] = lambda verdict, cut: None


def _scaled(count: Count, cut: Cut) -> Count:
    """A size as the shards of another cut would see it. Whatever reads it is then proved with those numbers."""
    known, rows = dict(count.values), count.cut.rows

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
        sizes = dict.fromkeys([rows, *cut.sizes])
        return Count(cut, tuple((size, known[size] if size in known else at(size, *known.values())) for size in sizes))
    except (ValueError, TypeError):
        return count


def _seen_from(forms: Any, cut: Cut) -> Any:
    """Rows keep their axis when they go to other workers."""

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Form | Count) or leaf.cut in (None, cut) or (leaf.cut and leaf.cut.rows != cut.rows):
            return leaf
        return _scaled(leaf, cut) if isinstance(leaf, Count) else dataclasses.replace(leaf, cut=cut)

    return map_leaves(moved, forms)


class FlowPlacer:
    """`loss` is the value that is differentiated at once, if there is one."""

    def __init__(
        self,
        lowered: Lowered,
        seating: Seating,
        devices: tuple[torch.device, ...],
        microbatches: int,
        loss: Any,
        limits: Limits,
    ) -> None:
        self.splitter = Splitter(lowered)
        self._steps, self._seats, self._devices = lowered.steps, seating.seats, devices
        self._tables, self._stored = lowered.table_dims, {each.ref for each in lowered.stored}
        self._microbatches, self._limits = microbatches, limits
        self._widest = max((len(seat.workers) for seat in self._seats.values()), default=1)
        self._loss = None if any(loss in step.operands for step in lowered.steps) else loss

    def may_split(self, step: Step) -> bool:
        return step.kind is Kind.CALL and (self._microbatches > 1 or len(self._seats[step.ref].workers) > 1)

    def lay_out(self, start: int, forms: dict[Ref, Any], conditions: Conditions, *, split: bool = True) -> FlowLayout:
        layout, position = FlowLayout(forms=dict(forms)), start
        buffers: dict[int, tuple[set[tuple[int, ...]], bool]] = {}
        while position < len(self._steps) and self._add(self._steps[position], layout, conditions, buffers, split):
            position += 1
        if layout.region:
            layout.refused = None
        else:
            users: dict[int, int] = {}
            for step in self._steps[position:]:
                if (layout.after and self.may_split(step)) or self._awaits_writes(step, users):
                    break
                layout.after.append(step)
        layout.stop = position + len(layout.after)
        return layout

    def _awaits_writes(self, step: Step, users: dict[int, int]) -> bool:
        """What one rank writes to a buffer or weight reaches the others only when the flow ends."""
        worker = self._seats[step.ref].workers[0]
        if self._limits.apart and any(users.get(id(each), worker) != worker for each in held_tensors(step.modules)):
            return True
        users.update(dict.fromkeys(map(id, step.writable()), worker))
        return False

    def _add(self, step: Step, layout: FlowLayout, conditions: Conditions, buffers: Any, split: bool) -> bool:
        """Take a step into the region or the part before it, if it can go there."""
        forms = layout.forms
        if step.kind is Kind.CHECK:
            if leaves([forms.get(ref, Unknown()) for ref in step.operands], Unknown):
                return False
            step.target(*map_type(Ref, forms.__getitem__, step.args))
        elif step.kind is Kind.TAP:
            forms[step.ref] = forms.get(operand := step.args[0], Unknown())
            if operand in layout.cuts:
                layout.cuts[step.ref] = layout.cuts[operand]
                layout.region.append((step, None))
            else:
                layout.before.append(step)
        else:
            if not split or not self.may_split(step) or (decision := self._decide(step, forms, conditions)) is None:
                return False
            verdict, cut = decision.verdict, decision.cut
            if verdict.reason:
                layout.refused = decision
                return False
            inside = [ref for ref in step.operands if ref in layout.cuts]
            if layout.region and (
                (cut.rows, cut.microbatches) != (layout.rows, layout.microbatches)
                or any(needs_other_rows(forms[ref], decision.operands[ref]) for ref in inside)
            ):
                return False
            if self._clashes(verdict, cut, buffers):
                return False
            layout.cuts[step.ref], forms[step.ref] = cut, verdict.outputs
            layout.region.append((step, decision))
            if self._adds_up(verdict):
                layout.loss = step
        return True

    @staticmethod
    def _clashes(verdict: Verdict, cut: Cut, buffers: dict[int, tuple[set[tuple[int, ...]], bool]]) -> bool:
        """Each shard updates a copy of a buffer, which other workers would not see until the flow ends."""
        updated, clash = {id(held[name]) for held, name in verdict.buffers}, False
        for key in map(id, held_tensors(verdict.step.modules)):
            users, written = buffers.get(key, (set(), False))
            users, written = buffers[key] = (users | {cut.workers}, written or key in updated)
            clash |= written and len(users) > 1
        return clash

    def _adds_up(self, verdict: Verdict) -> bool:
        return verdict.additive and verdict.step.ref == self._loss

    def _decide(self, step: Step, forms: dict[Ref, Any], conditions: Conditions) -> Decision | None:
        """None if the batch is too small to split."""
        own = self._table_batch(step, forms)
        decision = self._decide_for(own, 1, step, forms, conditions) if own else None
        if decision and not decision.verdict.reason:
            return decision
        return self._decide_for(forms[GRAPH_BATCH], self._microbatches, step, forms, conditions) or decision

    def _table_batch(self, step: Step, forms: dict[Ref, Any]) -> Batch | None:
        """What the step's data-parallel table splits, if that is not the graph's batch."""
        batch: Batch = forms[GRAPH_BATCH]
        tensors = [(ref, form) for ref in step.operands if ref not in self._stored for form in leaves(forms[ref], Form)]
        if (table := self._tables.get(step.ref)) is None or not tensors:
            return None
        inside = [(ref, form) for ref, form in tensors if form.axis and self._tables.get(ref) == table]
        ref, form = (inside or tensors)[0]
        if inside and form.axis and form.cut:
            dim, rows = form.axis.dim, form.cut.rows
        elif -len(form.shape) <= table[1] < len(form.shape):
            dim, rows = table[1] % len(form.shape), form.shape[table[1]]
        else:
            return None
        own = Batch(Cut.of(rows, self._devices), batch.home, dim, ((ref, dim),))
        return None if rows == batch.cut.rows else own

    def _decide_for(
        self, batch: Batch, most: int, step: Step, forms: dict[Ref, Any], conditions: Conditions
    ) -> Decision | None:
        workers, rows = self._seats[step.ref].workers, batch.cut.rows

        def decide(microbatches: int) -> Decision | None:
            cut = Cut.over(rows, workers, self._devices, microbatches)
            if len(cut.sizes) == 1:
                return None
            operands = {ref: _seen_from(forms[ref], cut) for ref in step.operands}
            if leaves(operands, Unknown):
                return Decision(Verdict(step, [], reason="takes an object that another rank holds"), cut, operands)
            return self.splitter.decide(step, operands, dataclasses.replace(batch, cut=cut), conditions)

        def refusing(decision: Decision, reason: str) -> Decision:
            return dataclasses.replace(decision, verdict=dataclasses.replace(decision.verdict, reason=reason))

        decision = decide(min(most, max(1, rows // self._widest)))
        if decision is None or decision.verdict.reason:
            return decision
        if decision.verdict.meets and decision.cut.microbatches > 1 and not self._adds_up(decision.verdict):
            decision = decide(1) or refusing(decision, "needs the whole batch")
        objection = None if decision.verdict.reason else self._limits.objection(decision.verdict, decision.cut)
        return refusing(decision, objection) if objection else decision
