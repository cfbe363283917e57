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

from graphmod.caches import Variants
from graphmod.ir.steps import Lowered, Step
from graphmod.ir.structure import Composite, Ref
from graphmod.sharding.decision import Conditions, ShardingDecision, judge
from graphmod.tables import Leaf, leaves, refill
from graphmod.tracing.mirror import fingerprint
from graphmod.tracing.specs import Axis, Count, Partition, TensorSpec, signature
from graphmod.tracing.trace import Lessons

_MAX_TRIES = 48
_MAX_PATIENCE = 1024
_MAX_GUARD_FAILURES = 8  # In one call. After that the step's code is taken to be beyond following.
_FAILS = "does not run on a part of the batch"
_SIZES_CLASH = re.compile(rf"{_FAILS} \((Runtime|Index)Error: .*\b(size|shape|broadcast|dim)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Batch(Leaf):
    """The batch of one call: of a data-parallel table, or of the whole graph under the "data" strategy."""

    partition: Partition
    home: torch.device  # Where results go.
    dim: int  # The axis to try first.
    known: tuple[tuple[Ref, int], ...]  # The values that are known to hold the batch, each with its axis.
    never: frozenset[Ref] = frozenset()


@dataclass(frozen=True)
class NodePlacement(Leaf):
    decision: ShardingDecision
    partition: Partition
    operands: dict[Ref, Any]  # Their specs, with the axes that the decision assumes.

    @property
    def splits(self) -> bool:
        """Whether shards get different work, as opposed to a copy each of the same."""
        has_rows = any(spec.axis for spec in leaves(self.operands, TensorSpec))
        return self.decision.reason is None and (has_rows or self.partition.degree > 1)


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

    def bears(self, refusal: ShardingDecision) -> bool:
        """Whether to go by a refusal that no longer holds, once more."""
        ref = refusal.step.ref
        refusal.misses += 1
        if refusal.misses <= self._calls[ref]:
            return True
        self._calls[ref] = min(_MAX_PATIENCE, 2 * self._calls[ref] + 1)
        return False


class Propagation:
    """Makes and remembers the decisions for one lowered graph."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._stored = frozenset(stored.ref for stored in lowered.stored)
        self._placements: Variants[NodePlacement] = Variants(64 * len(lowered.steps) + 256)
        self._lent = frozenset(lowered.lent_inputs())
        self._lessons: dict[tuple[Ref, Conditions], Lessons] = {}
        self._beyond_following: dict[tuple[Ref, Conditions], list[Any]] = {}
        self._descendants = functools.cache(self._find_descendants)

    def decide(
        self, step: Step, specs: dict[Ref, Any], batch: Batch, conditions: Conditions, lessons: Lessons | None = None
    ) -> NodePlacement:
        """`lessons` take the place of those that real runs have given."""
        operands = {ref: specs[ref] for ref in step.operands}
        if self._beyond_following.get((step.ref, conditions)) == (settings := fingerprint(step.modules)):
            return NodePlacement(
                ShardingDecision(step, settings, reason="does not do the same from call to call"),
                batch.partition,
                operands,
            )
        key: Hashable = (step.ref, signature(list(operands.values())), batch, conditions)
        placement = self._placements.find(key, lambda placement: placement.decision.holds())
        return placement or self._placements.add(key, self._search(step, operands, batch, conditions, lessons))

    def lineage(self, ref: Ref, batch: Batch) -> Lineage:
        known = tuple(each for each, _ in batch.known)
        inputs = tuple(each for each in self._lowered.inputs if each not in batch.never)
        return Lineage(
            ref in self._descendants(known),
            ref in self._descendants(inputs),
            ref in self._descendants(known + inputs, by_numbers=True),
        )

    def note_guard_failure(self, step: Step, conditions: Conditions, lessons: Lessons, times: int) -> None:
        """A shard did something other than what was proved, and this is what it had seen until then."""
        self._placements.discard(lambda placement: placement.decision.step is step)
        lessons.dtypes = self._lessons.get((step.ref, conditions), lessons).dtypes | lessons.dtypes
        self._lessons[step.ref, conditions] = lessons
        if times >= _MAX_GUARD_FAILURES:
            self._beyond_following[step.ref, conditions] = fingerprint(step.modules)

    def _search(
        self, step: Step, operands: dict[Ref, Any], batch: Batch, conditions: Conditions, lessons: Lessons | None
    ) -> NodePlacement:
        if refusal := self._refusal(operands, batch):
            return NodePlacement(
                ShardingDecision(step, fingerprint(step.modules), reason=refusal), batch.partition, operands
            )
        rejected: list[NodePlacement] = []
        lessons = lessons or self._lessons.get((step.ref, conditions)) or Lessons()
        for axes in itertools.islice(self._choices(step, operands, batch), _MAX_TRIES):
            specs = [
                dataclasses.replace(spec, axis=axis)
                for spec, axis in zip(leaves(operands, TensorSpec), axes, strict=True)
            ]
            partition = refill(operands, specs, TensorSpec)
            decision = judge(
                step, partition, batch.partition, batch.home, conditions, self._stored, self._lent, lessons
            )
            if decision.reason is None or decision.final:
                return NodePlacement(decision, batch.partition, partition)
            rejected.append(NodePlacement(decision, batch.partition, partition))
        if rejected:
            telling = next((each for each in rejected if _FAILS not in str(each.decision.reason)), rejected[0])
            if _SIZES_CLASH.match(str(telling.decision.reason)):
                telling.decision.reason = "has sizes that fit only the whole batch"
            return telling
        return NodePlacement(
            ShardingDecision(step, fingerprint(step.modules), reason="has no batch axis in its input"),
            batch.partition,
            operands,
        )

    @staticmethod
    def _refusal(operands: dict[Ref, Any], batch: Batch) -> str | None:
        if leaves(operands, (torch.Tensor, nn.utils.rnn.PackedSequence)):
            return "takes a packed sequence, or a tensor that is not dense"
        if any(count.partition != batch.partition for count in leaves(operands, Count)):
            return "takes a size from another data-parallel region"
        return None

    def _choices(self, step: Step, operands: dict[Ref, Any], batch: Batch) -> Iterator[tuple[Axis | None, ...]]:
        """Axes for the operands' tensors: the likeliest first, then with one or two changed."""
        tensors = [(ref, spec) for ref, value in operands.items() for spec in leaves(value, TensorSpec)]
        if len(batch.partition.sizes) == 1:
            yield (None,) * len(tensors)
            return
        lineages = {ref: self.lineage(ref, batch) for ref in operands}
        follows = {ref for ref, lineage in lineages.items() if lineage.follows}
        weighted = any(True for module in step.modules for _ in module.parameters())
        eager = weighted and not any(ref in follows for ref in operands)
        layouts = [spec.axis for _, spec in tensors if spec.axis and spec.partition == batch.partition]
        # Beside `[time, batch, width]`, a tensor of another rank, such as a padding mask, likely has the batch first.
        ranks = {len(spec.shape) for ref, spec in tensors if ref in follows}
        options = [
            self._options(
                ref,
                spec,
                batch,
                lineages[ref],
                eager,
                layouts,
                batch.dim if len(spec.shape) in ranks or not ranks else 0,
            )
            for ref, spec in tensors
        ]
        best = tuple(each[0] for each in options)
        # With nothing to cut, each worker may compute its own copy, if that needs no gather, as with a position table.
        at_hand = [
            spec.partition == batch.partition or ref in self._stored or not (weighted or ref in follows)
            for ref, spec in tensors
        ]
        copies = all(at_hand) and bool(tensors or not weighted)
        if any(best) or copies or leaves(operands, Count):
            yield best
        # Where sizes coincide, what is unclear starts whole. The other start is with all of it cut.
        starts = dict.fromkeys([tuple(next(filter(None, each), None) for each in options), best])
        changes = [(place, axis) for place, each in enumerate(options) for axis in each]
        seen = {best}
        # A copy is cut only to meet the rows of something else. That its size fits says nothing.
        leading = [not self._is_copy(ref, spec, batch, lineages[ref]) for ref, spec in tensors]
        counted = bool(leaves(operands, Count))
        none: list[tuple[Any, ...]] = [()]
        for changed in itertools.chain(none, zip(changes), itertools.combinations(changes, 2)):
            for start in starts:
                axes = tuple(dict(changed).get(place, axis) for place, axis in enumerate(start))
                if any(axes if counted else itertools.compress(axes, leading)) and axes not in seen:
                    seen.add(axes)
                    yield axes

    @staticmethod
    def _is_copy(ref: Ref, spec: TensorSpec, batch: Batch, lineage: Lineage) -> bool:
        """Whether every shard has made the same of it, other than from an input whose batch axis is still unclear."""
        unclear = lineage.free and not lineage.follows
        return spec.partition == batch.partition and spec.axis is None and not unclear and ref not in dict(batch.known)

    def _options(
        self,
        ref: Ref,
        spec: TensorSpec,
        batch: Batch,
        lineage: Lineage,
        eager: bool,
        layouts: list[Axis],
        likeliest: int,
    ) -> list[Axis | None]:
        if spec.axis and spec.partition == batch.partition:
            return [spec.axis] if lineage.follows and lineage.carries else [spec.axis, None]
        if self._lowered.parts.get(ref, {ref}) <= batch.never or ref in self._stored:
            return [None]
        rows = batch.partition.rows
        if (known := dict(batch.known).get(ref)) is not None and spec.shape[known : known + 1] == (rows,):
            return [Axis(known)]
        dims = sorted(range(len(spec.shape)), key=lambda dim: dim != likeliest)
        exact = [Axis(dim) for dim in dims if spec.shape[dim] == rows]
        merged = [Axis(d, a.outer, a.inner) for a in layouts for d in dims if spec.shape[d] == a.size(rows) != rows]
        multiple = spec.shape and spec.shape[0] > rows and spec.shape[0] % rows == 0
        unlikely = [Axis(0, 1, spec.shape[0] // rows)] if multiple else []
        axes = exact + merged
        if self._is_copy(ref, spec, batch, lineage):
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
