"""Families of sizes, which spare a new batch size or sequence length its own analysis.

Once a region has been laid out alike for a few sizes, the dimensions that differed become symbols. Further sizes that
meet the family's conditions share the latest region's code, and get only messages of their own.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod.calls.protection import copy_operands
from graphmod.calls.replicas import Replica
from graphmod.calls.split import Trust
from graphmod.ir.steps import Kind
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.group_families import GroupFamily
from graphmod.passes.layout import GRAPH_BATCH, Layout
from graphmod.passes.region import Region
from graphmod.passes.split_stage import Wanted, axes_of
from graphmod.passes.stages import SplitStages
from graphmod.passes.wiring import Home, wire_split
from graphmod.sharding.batches import table_batch
from graphmod.sharding.propagation import Batch
from graphmod.sharding.symbolic import NotGeneral, SymbolicRun, symbols_in
from graphmod.tables import leaves, map_type, outline, refill
from graphmod.tracing.audit import tells_symbols_from_numbers
from graphmod.tracing.snapshot import Snapshot
from graphmod.tracing.specs import Axis, Count, Partition, TensorSpec, signature

_SAMPLES = 3  # Sizes that are analysed one by one, before a family is looked for.
_MOST_FAMILIES = 8
Sizes = tuple[int, ...]  # Every dimension of every tensor that is there when a region starts.
Formula = Callable[[Sequence[int]], int]


def _sizes(specs: dict[Ref, Any]) -> Sizes:
    return tuple(size for spec in leaves(list(specs.values()), TensorSpec) for size in spec.shape)


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, Batch):
        return leaf.dim, leaf.known, leaf.never
    if isinstance(leaf, TensorSpec):
        return len(leaf.shape), leaf.dtype, leaf.device, leaf.order, leaf.requires_grad, leaf.axis and leaf.axis.dim
    return signature(leaf)


def _resized_partition(partition: Partition, rows: int, shares: Sequence[float]) -> Partition:
    devices = dict(zip(partition.workers, partition.devices, strict=True))
    return Partition.over(
        rows, partition.workers[: partition.width], devices, partition.microbatches, partition.degree, shares
    )


class _Sample(NamedTuple):
    specs: dict[Ref, Any]
    sizes: Sizes
    region: Region


class Family:
    """Raises `NotGeneral` unless the samples' proof extends to other sizes."""

    def __init__(self, samples: Sequence[_Sample], context: Context) -> None:
        latest, self._context = samples[-1], context
        self.region, self._base, self._layout = latest.region, latest.sizes, latest.region.layout
        assert isinstance(latest.region.body, SplitStages)
        self.body, self._serial = latest.region.body, latest.region.body.serial
        if any(tells_symbols_from_numbers(call.step) for call in self.body.calls if call.trust is not Trust.KNOWN):
            raise NotGeneral("its code may test the type or identity of a size, or make text of it")
        self._outside = self._outside_operands()
        self._places = self._find_places(latest.specs)
        self._row_places = self._find_rows()
        columns = [tuple(sample.sizes[place] for sample in samples) for place in range(len(self._base))]
        varying = [place for place, column in enumerate(columns) if len(set(column)) > 1]
        self._fixed = [place for place in range(len(columns)) if place not in varying and place not in self._row_places]
        # Dimensions that were equal in every sample are one symbol.
        alike: dict[Hashable, list[int]] = {}
        for place in varying:
            if place not in self._row_places:
                alike.setdefault(columns[place], []).append(place)
        self._groups = [self._row_places, *alike.values()] if self._row_places else list(alike.values())
        self._partitions = list(dict.fromkeys(self._layout.partitions.values()))
        ends = [ref for stage in self.body.stages for ref in (stage.steps[0].ref, *stage.results)]
        self._groups_of = GroupFamily(latest.region.groups, self._layout, context) if latest.region.groups else None
        ends += self._layout.partitions if self._groups_of else ()
        self._partition_numbers = {ref: self._partitions.index(self._layout.partitions[ref]) for ref in ends}
        hints = [max(sample.sizes[group[0]] for sample in samples) for group in self._groups]
        if min(hints, default=0) < 2:
            raise NotGeneral("its sizes are too small")
        self._shapes: dict[Ref, list[list[Formula]]] = {}
        self._table_shapes: dict[Ref, list[list[Formula]]] = {}  # Of values that enter a table inside the region.
        self._holds = self._trace([latest.sizes[group[0]] for group in self._groups], one_row=False)
        self._holds_for_one_row: Callable[[Sequence[int]], bool] = lambda _: False
        if self._row_places and all(1 in each.region.layout.partition.sizes for each in samples):
            self._holds_for_one_row = self._trace([latest.sizes[group[0]] for group in self._groups], one_row=True)
        if not all(self._values(sample.sizes) for sample in samples):
            raise NotGeneral("its conditions leave out a size that was proved")

    def is_current(self) -> bool:
        return self.body.holds() and self.body.steady and self.body.serial == self._serial

    def layout(self, specs: dict[Ref, Any], sizes: Sizes) -> Layout | None:
        """For sizes of the family. It has specs and partitions only for the values between stages."""
        if (found := self._values(sizes)) is None:
            return None
        (values, partitions), old = found, self._layout
        enough = self._context.placer.enough_rows
        if self._groups_of and min(specs[GRAPH_BATCH].partition.rows, enough) != min(old.partition.rows, enough):
            return None  # It would have other groups.
        layout = dataclasses.replace(old, specs=dict(specs), batches={})
        layout.partitions = {ref: partitions[number] for ref, number in self._partition_numbers.items()}
        entering = dict(specs)
        for ref, formulas in self._table_shapes.items():
            pairs = zip(leaves(old.specs[ref], TensorSpec), formulas, strict=True)
            resized = [dataclasses.replace(spec, shape=tuple(each(values) for each in dims)) for spec, dims in pairs]
            entering[ref] = refill(old.specs[ref], resized, TensorSpec)
        for ref in old.batches:
            step = self._context.steps[ref]
            assert step.table
            args, kwargs = step.args[0]
            devices = self._context.placer.tables[step.table]
            layout.batches[ref] = table_batch(step.table, [*args, *kwargs.values()], entering, devices)
        for ref, formulas in self._shapes.items():
            partition, resized = layout.partitions[ref], []
            for spec, dims in zip(leaves(old.specs[ref], TensorSpec), formulas, strict=True):
                shape = tuple(formula(values) for formula in dims)
                axis = spec.axis and Axis(spec.axis.dim, 1, shape[spec.axis.dim] // partition.rows)
                resized.append(
                    TensorSpec(shape, spec.dtype, spec.device, spec.order, spec.requires_grad, partition, axis)
                )
            layout.specs[ref] = refill(old.specs[ref], resized, TensorSpec)
        return layout

    def resized(self, layout: Layout, specs: dict[Ref, Any], home: Home) -> Region | None:
        """The region for one of its layouts. None if groups would divide a step that its code does not."""
        groups, found = None, self._values(_sizes(specs))
        if self._groups_of and found:
            groups = self._groups_of.at(layout, found[0], by_rows=bool(self._row_places))
            if not groups.divided.issubset(self.body.divided):
                return None
        wiring = wire_split(self.body, layout, functools.partial(self._wanted, layout), self._context, home, groups)
        return dataclasses.replace(self.region, layout=layout, wiring=wiring, groups=groups, resized=True)

    def _wanted(self, layout: Layout, operand: Wanted) -> Any:
        held = layout.specs[operand.ref]
        if operand.ref in layout.partitions:
            return held
        pairs = zip(leaves(held, TensorSpec), operand.axes, strict=True)
        return refill(held, [dataclasses.replace(spec, axis=axis) for spec, axis in pairs], TensorSpec)

    def _values(self, sizes: Sizes) -> tuple[list[int], list[Partition]] | None:
        """The value of each symbol, and the partitions."""
        values = [sizes[group[0]] for group in self._groups]
        if any(sizes[place] != self._base[place] for place in self._fixed):
            return None
        if any(sizes[place] != value for group, value in zip(self._groups, values, strict=True) for place in group):
            return None
        if not self._row_places:
            return (values, self._partitions) if self._holds(values) else None
        rows, enough = values[0], self._context.placer.enough_rows
        if min(rows, enough) != min(
            self._layout.partition.rows, enough
        ):  # It would have other workers or micro-batches.
            return None
        partitions = [
            _resized_partition(partition, rows, self._context.placer.shares) for partition in self._partitions
        ]
        for size in {rows, *(size for partition in partitions for size in partition.sizes)}:
            if not (self._holds_for_one_row(values[1:]) if size == 1 else self._holds([size, *values[1:]])):
                return None
        return values, partitions

    def _outside_operands(self) -> dict[Ref, tuple[Axis | None, ...]]:
        layout, found = self._layout, dict[Ref, tuple[Axis | None, ...]]()
        for step, placement in layout.split:
            for ref in step.operands:
                axes = axes_of(placement.operands[ref] if placement else layout.specs[ref])
                if axes != (axes_of(layout.specs[ref]) if ref in layout.partitions else found.setdefault(ref, axes)):
                    raise NotGeneral("it cuts one value in two ways")
        if any(axis and axis.size(1) != 1 for axes in found.values() for axis in axes):
            raise NotGeneral("an input has its rows merged with another dimension")
        return found

    def _find_places(self, specs: dict[Ref, Any]) -> dict[Ref, list[range]]:
        """For each tensor of each value, where its dimensions are among the sizes."""
        places, start = {}, 0
        for ref, value in specs.items():
            places[ref] = own = list[range]()
            for spec in leaves(value, TensorSpec):
                own.append(range(start, start := start + len(spec.shape)))
        return places

    def _find_rows(self) -> list[int]:
        pairs = [zip(self._places[ref], axes, strict=True) for ref, axes in self._outside.items()]
        places = [dims[axis.dim] for tensors in pairs for dims, axis in tensors if axis]
        if not places and len(self._layout.partition.lane(0).sizes) > 1:
            raise NotGeneral("it splits nothing")
        return places

    def _trace(self, hints: list[int], *, one_row: bool) -> Callable[[Sequence[int]], bool]:
        run = SymbolicRun(hints[1:] if one_row else hints, with_rows=bool(self._row_places) and not one_row)
        symbols = [1, *run.symbols] if one_row else run.symbols
        sizes: list[Any] = list(self._base)
        for group, symbol in zip(self._groups, symbols, strict=True):
            for place in group:
                sizes[place] = symbol
        steps = [step for step, _ in self._layout.split]
        snapshot = Snapshot(leaves([(step.target, step.args, step.kwargs) for step in steps if not step.is_standard()]))
        replica = Replica(dict.fromkeys(module for step in steps for module in step.modules))
        try:
            with run.faking():
                values = self._run(run, replica, sizes)
        finally:
            snapshot.restore()
        for ref in [] if one_row else [ref for stage in self.body.stages for ref in stage.results]:
            specs = self._layout.specs[ref]
            if symbols_in(values[ref]) or leaves(specs, Count) or any(a and a.outer != 1 for a in axes_of(specs)):
                raise NotGeneral("a size or a merged dimension goes from one stage to another")
            self._shapes[ref] = [list(map(run.formula, each.shape)) for each in leaves(values[ref], torch.Tensor)]
        for ref in [] if one_row else [ref for at in self._layout.batches for ref in self._context.steps[at].operands]:
            if ref not in self._places:
                tensors = leaves(values[ref], torch.Tensor)
                self._table_shapes[ref] = [list(map(run.formula, each.shape)) for each in tensors]
        if self._groups_of and not one_row:
            self._groups_of.note_values(values, run)
        return run.conditions()

    def _run(self, run: SymbolicRun, replica: Replica, sizes: list[Any]) -> dict[Ref, Any]:
        layout, device = self._layout, self._layout.partition.devices[0]
        values = {}
        for ref, places in self._places.items():
            pairs = zip(leaves(layout.specs[ref], TensorSpec), places, strict=True)
            fakes = [_fake([sizes[place] for place in dims], spec, device) for spec, dims in pairs]
            values[ref] = refill(layout.specs[ref], fakes, TensorSpec)
        for stage in self.body.stages:
            replica.bind(stage.state, list(_fake_weights(stage.state.tensors, device)))
        calls = {call.step: call for call in self.body.calls}
        for step in self._context.lowered.steps[layout.start : layout.stop]:
            if step.kind is Kind.CHECK:
                step.target(*map_type(Ref, values.__getitem__, step.args))
            elif step.kind is Kind.LEAVE:
                values[step.ref] = values[step.operands[0]]
            elif step.kind is Kind.CALL:
                call, run.names, run.arguments = calls[step], [], []
                operands = copy_operands([values[ref] for ref in step.operands], call.copied)
                with run:
                    values[step.ref] = replica.function(step)(*operands)
                if not step.is_standard() and run.names != call.names:
                    raise NotGeneral(f"{step.title} makes other calls when its sizes are symbols")
                if self._groups_of:
                    self._groups_of.note_calls(step, run, values[step.ref])
        return values


def _fake(shape: list[Any], spec: TensorSpec, device: torch.device) -> torch.Tensor:
    order = spec.order or tuple(range(len(shape)))
    tensor = torch.empty([shape[dim] for dim in order], dtype=spec.dtype, device=device)
    if spec.requires_grad and torch.is_grad_enabled():
        tensor = tensor.requires_grad_().clone()
    return tensor.permute([order.index(dim) for dim in range(len(order))])


def _fake_weights(tensors: Sequence[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    for each in tensors:
        fake = torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=device)
        yield nn.Parameter(fake, each.requires_grad) if isinstance(each, nn.Parameter) else fake


@dataclass
class _Kind:
    """What is known of the calls that differ only in their sizes."""

    samples: list[_Sample] = field(default_factory=list)
    families: list[Family] = field(default_factory=list)
    analysed: int = 0
    next_attempt: int = _SAMPLES
    skipped: int = 0  # New sizes that have been given a whole region with no analysis.


class Families:
    """Those of one lowered module."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kinds: dict[Hashable, _Kind] = {}

    def find(self, key: Hashable, specs: dict[Ref, Any]) -> tuple[Layout, Family | None] | None:
        """A layout for new sizes, with the family whose code it can use. `key` is the region's, less the specs."""
        if (kind := self._kinds.get(self._key(key, specs))) is None:
            return None
        sizes = _sizes(specs)
        kind.families = [family for family in kind.families if family.is_current()]
        for family in kind.families:
            if layout := family.layout(specs, sizes):
                return layout, family
        if len(kind.samples) < _SAMPLES or len({each.region.structure for each in kind.samples}) > 1:
            return None
        if not kind.samples[-1].region.layout.split:
            return self._whole(kind, specs)
        if kind.analysed < kind.next_attempt or len(kind.families) >= _MOST_FAMILIES:
            return None
        kind.next_attempt = 2 * kind.analysed
        if (found := self._generalise(kind.samples)) is None:
            return None
        kind.families.append(found)
        layout = found.layout(specs, sizes)
        return (layout, found) if layout else None

    def note(self, key: Hashable, specs: dict[Ref, Any], region: Region) -> None:
        """A region has been laid out for these specs."""
        if region.layout.before or not specs or leaves(list(specs.values()), Count):
            return
        kind, sample = self._kinds.setdefault(self._key(key, specs), _Kind()), _Sample(specs, _sizes(specs), region)
        others = [each for each in kind.samples if each.sizes != sample.sizes]
        kind.analysed += len(others) == len(kind.samples)
        kind.samples = [*others, sample][-_SAMPLES:]
        if len(self._kinds) > 256:
            del self._kinds[next(iter(self._kinds))]

    @staticmethod
    def _key(key: Hashable, specs: dict[Ref, Any]) -> Hashable:
        return key, *[
            _kind(value) if isinstance(value, TensorSpec | Batch) else outline(value, _kind) for value in specs.values()
        ]

    def _whole(self, kind: _Kind, specs: dict[Ref, Any]) -> tuple[Layout, None] | None:
        """Running whole is always right. In case other sizes could be split, they are analysed ever more rarely."""
        old = kind.samples[-1].region.layout
        batches = leaves(list(specs.values()), Batch)
        small = any(batch.partition.rows < self._context.placer.enough_rows for batch in leaves(old.specs, Batch))
        if (
            old.start + len(old.whole) != old.stop
            or (small and batches)
            or (old.refused and not old.refused.decision.holds())
        ):
            return None
        kind.skipped += 1
        if kind.skipped >= kind.next_attempt:
            kind.next_attempt *= 4
            return None
        return dataclasses.replace(old, specs=dict(specs)), None

    def _generalise(self, samples: Sequence[_Sample]) -> Family | None:
        for sample in samples:
            body, devices = (
                sample.region.body,
                {each.type for partition in sample.region.layout.partitions.values() for each in partition.devices},
            )
            if not body.holds() or not body.steady or len(devices) > 1:
                return None
        try:
            return Family(samples, self._context)
        except Exception:  # Whatever fake tensors cannot do, each size is analysed by itself.
            return None
