"""Choosing, step by step, the axis along which each operand is cut.

Every choice is proved before it is used, so a poor guess at the batch axis can cost speed but never a result.
"""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod.analysis.forms import Axis, Count, Cut, Form, signature
from graphmod.analysis.mirror import fingerprint
from graphmod.analysis.trace import Lessons
from graphmod.analysis.verdict import Conditions, Verdict, judge
from graphmod.caches import Variants
from graphmod.ir.steps import Lowered, Step
from graphmod.ir.structure import Composite, Ref
from graphmod.tables import Leaf, leaves, refill

_MAX_TRIES = 48
_MAX_PATIENCE = 1024
_MAX_SURPRISES = 8  # In one call. After that the step's code is taken to be beyond following.
_FAILS = "does not run on a part of the batch"
_SIZES_CLASH = re.compile(rf"{_FAILS} \((Runtime|Index)Error: .*\b(size|shape|broadcast|dim)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Batch(Leaf):
    """The batch of one call: of a data-parallel table, or of the whole graph under the "data" strategy."""

    cut: Cut
    home: torch.device  # Where results go.
    dim: int  # The axis to try first.
    known: tuple[tuple[Ref, int], ...]  # The values that are known to hold the batch, each with its axis.
    never: frozenset[Ref] = frozenset()


@dataclass(frozen=True)
class Decision(Leaf):
    verdict: Verdict
    cut: Cut
    operands: dict[Ref, Any]  # Their forms, with the axes that the verdict assumes.

    @property
    def splits(self) -> bool:
        """Whether shards get different work, as opposed to a copy each of the same."""
        return self.verdict.reason is None and any(form.axis for form in leaves(self.operands, Form))


@dataclass(frozen=True, slots=True)
class Lineage(Leaf):
    """What a value's place in the graph says about whether it holds rows."""

    follows: bool  # It descends from a value that is known to hold the batch.
    free: bool  # It descends from an input that may hold the batch.
    carries: bool  # It descends from the numbers of either kind, and not just from their sizes, dtypes or devices.


class Patience:
    """Running whole is always right, so a step that changes at every call is looked at ever more rarely."""

    def __init__(self) -> None:
        self._calls: Counter[Ref] = Counter()

    def bears(self, refusal: Verdict) -> bool:
        """Whether to go by a refusal that no longer holds, once more."""
        ref = refusal.step.ref
        refusal.misses += 1
        if refusal.misses <= self._calls[ref]:
            return True
        self._calls[ref] = min(_MAX_PATIENCE, 2 * self._calls[ref] + 1)
        return False


class Splitter:
    """Makes and remembers the decisions for one lowered graph."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._stored = frozenset(stored.ref for stored in lowered.stored)
        self._decisions: Variants[Decision] = Variants(64 * len(lowered.steps) + 256)
        self._lent = frozenset(lowered.lent_inputs())
        self._lessons: dict[tuple[Ref, Conditions], Lessons] = {}
        self._beyond_following: dict[tuple[Ref, Conditions], list[Any]] = {}
        self._descendants = functools.cache(self._find_descendants)

    def decide(
        self, step: Step, forms: dict[Ref, Any], batch: Batch, conditions: Conditions, lessons: Lessons | None = None
    ) -> Decision:
        """`lessons` take the place of those that real runs have given."""
        operands = {ref: forms[ref] for ref in step.operands}
        if self._beyond_following.get((step.ref, conditions)) == (settings := fingerprint(step.modules)):
            return Decision(
                Verdict(step, settings, reason="does not do the same from call to call"), batch.cut, operands
            )
        key: Hashable = (step.ref, signature(list(operands.values())), batch, conditions)
        decision = self._decisions.find(key, lambda decision: decision.verdict.holds())
        return decision or self._decisions.add(key, self._search(step, operands, batch, conditions, lessons))

    def lineage(self, ref: Ref, batch: Batch) -> Lineage:
        known = tuple(each for each, _ in batch.known)
        inputs = tuple(each for each in self._lowered.inputs if each not in batch.never)
        return Lineage(
            ref in self._descendants(known),
            ref in self._descendants(inputs),
            ref in self._descendants(known + inputs, by_numbers=True),
        )

    def surprise(self, step: Step, conditions: Conditions, lessons: Lessons, times: int) -> None:
        """A shard did something other than what was proved, and this is what it had seen until then."""
        self._decisions.discard(lambda decision: decision.verdict.step is step)
        lessons.dtypes = self._lessons.get((step.ref, conditions), lessons).dtypes | lessons.dtypes
        self._lessons[step.ref, conditions] = lessons
        if times >= _MAX_SURPRISES:
            self._beyond_following[step.ref, conditions] = fingerprint(step.modules)

    def _search(
        self, step: Step, operands: dict[Ref, Any], batch: Batch, conditions: Conditions, lessons: Lessons | None
    ) -> Decision:
        if refusal := self._refusal(operands, batch):
            return Decision(Verdict(step, fingerprint(step.modules), reason=refusal), batch.cut, operands)
        rejected: list[Decision] = []
        lessons = lessons or self._lessons.get((step.ref, conditions)) or Lessons()
        for axes in itertools.islice(self._choices(step, operands, batch), _MAX_TRIES):
            forms = [
                dataclasses.replace(form, axis=axis) for form, axis in zip(leaves(operands, Form), axes, strict=True)
            ]
            cut = refill(operands, forms, Form)
            verdict = judge(step, cut, batch.cut, batch.home, conditions, self._stored, self._lent, lessons)
            if verdict.reason is None or verdict.final:
                return Decision(verdict, batch.cut, cut)
            rejected.append(Decision(verdict, batch.cut, cut))
        if rejected:
            telling = next((each for each in rejected if _FAILS not in str(each.verdict.reason)), rejected[0])
            if _SIZES_CLASH.match(str(telling.verdict.reason)):
                telling.verdict.reason = "has sizes that fit only the whole batch"
            return telling
        return Decision(
            Verdict(step, fingerprint(step.modules), reason="has no batch axis in its input"), batch.cut, operands
        )

    @staticmethod
    def _refusal(operands: dict[Ref, Any], batch: Batch) -> str | None:
        if leaves(operands, (torch.Tensor, nn.utils.rnn.PackedSequence)):
            return "takes a packed sequence, or a tensor that is not dense"
        if any(count.cut != batch.cut for count in leaves(operands, Count)):
            return "takes a size from another data-parallel region"
        return None

    def _choices(self, step: Step, operands: dict[Ref, Any], batch: Batch) -> Iterator[tuple[Axis | None, ...]]:
        """Axes for the operands' tensors: the likeliest first, then with one or two changed."""
        tensors = [(ref, form) for ref, value in operands.items() for form in leaves(value, Form)]
        if len(batch.cut.sizes) == 1:
            yield (None,) * len(tensors)
            return
        lineages = {ref: self.lineage(ref, batch) for ref in operands}
        follows = {ref for ref, lineage in lineages.items() if lineage.follows}
        weighted = any(True for module in step.modules for _ in module.parameters())
        eager = weighted and not any(ref in follows for ref in operands)
        layouts = [form.axis for _, form in tensors if form.axis and form.cut == batch.cut]
        # Beside `[time, batch, width]`, a tensor of another rank, such as a padding mask, likely has the batch first.
        ranks = {len(form.shape) for ref, form in tensors if ref in follows}
        options = [
            self._options(
                ref,
                form,
                batch,
                lineages[ref],
                eager,
                layouts,
                batch.dim if len(form.shape) in ranks or not ranks else 0,
            )
            for ref, form in tensors
        ]
        best = tuple(each[0] for each in options)
        # With nothing to cut, each worker may compute its own copy, if that needs no gather, as with a position table.
        at_hand = [
            form.cut == batch.cut or ref in self._stored or not (weighted or ref in follows) for ref, form in tensors
        ]
        copies = all(at_hand) and bool(tensors or not weighted)
        if any(best) or copies or leaves(operands, Count):
            yield best
        # Where sizes coincide, what is unclear starts whole. The other start is with all of it cut.
        starts = dict.fromkeys([tuple(next(filter(None, each), None) for each in options), best])
        changes = [(place, axis) for place, each in enumerate(options) for axis in each]
        seen = {best}
        # A copy is cut only to meet the rows of something else. That its size fits says nothing.
        leading = [not self._is_copy(ref, form, batch, lineages[ref]) for ref, form in tensors]
        counted = bool(leaves(operands, Count))
        none: list[tuple[Any, ...]] = [()]
        for changed in itertools.chain(none, zip(changes), itertools.combinations(changes, 2)):
            for start in starts:
                axes = tuple(dict(changed).get(place, axis) for place, axis in enumerate(start))
                if any(axes if counted else itertools.compress(axes, leading)) and axes not in seen:
                    seen.add(axes)
                    yield axes

    @staticmethod
    def _is_copy(ref: Ref, form: Form, batch: Batch, lineage: Lineage) -> bool:
        """Whether every shard has made the same of it, other than from an input whose batch axis is still unclear."""
        unclear = lineage.free and not lineage.follows
        return form.cut == batch.cut and form.axis is None and not unclear and ref not in dict(batch.known)

    def _options(
        self, ref: Ref, form: Form, batch: Batch, lineage: Lineage, eager: bool, layouts: list[Axis], likeliest: int
    ) -> list[Axis | None]:
        if form.axis and form.cut == batch.cut:
            return [form.axis] if lineage.follows and lineage.carries else [form.axis, None]
        if self._lowered.parts.get(ref, {ref}) <= batch.never or ref in self._stored:
            return [None]
        rows = batch.cut.rows
        if (known := dict(batch.known).get(ref)) is not None and form.shape[known : known + 1] == (rows,):
            return [Axis(known)]
        dims = sorted(range(len(form.shape)), key=lambda dim: dim != likeliest)
        exact = [Axis(dim) for dim in dims if form.shape[dim] == rows]
        merged = [Axis(d, a.outer, a.inner) for a in layouts for d in dims if form.shape[d] == a.size(rows) != rows]
        multiple = form.shape and form.shape[0] > rows and form.shape[0] % rows == 0
        unlikely = [Axis(0, 1, form.shape[0] // rows)] if multiple else []
        axes = exact + merged
        if self._is_copy(ref, form, batch, lineage):
            return list(dict.fromkeys([None, *axes, *unlikely]))
        if lineage.follows:
            return list(dict.fromkeys([*axes, *unlikely, None] if lineage.carries else [*axes, None, *unlikely]))
        clear = lineage.free and exact and (len(exact) == 1 or eager)
        return list(dict.fromkeys([*axes, None, *unlikely] if clear else [None, *axes, *unlikely]))

    def _find_descendants(self, sources: tuple[Ref, ...], *, by_numbers: bool = False) -> frozenset[Ref]:
        found = set(sources) | {table for table, parts in self._lowered.parts.items() if not parts.isdisjoint(sources)}
        for step in self._lowered.steps:
            measured = step.target.measured if by_numbers and isinstance(step.target, Composite) else ()
            read = [arg for place, arg in enumerate(step.args) if place not in measured]
            if not found.isdisjoint(leaves(read, Ref) if measured else step.operands):
                found.add(step.ref)
        return frozenset(found)
