"""A module lowered for one form of call, with the stages that have been generated for it."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from graphmod.analysis.forms import signature
from graphmod.analysis.splitting import Batch
from graphmod.analysis.verdict import Conditions
from graphmod.caches import Variants
from graphmod.ir.lowering import Lowering
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Declared, Entry, Ref
from graphmod.runtime.batches import graph_batches
from graphmod.runtime.call import Call, Team
from graphmod.runtime.guard import Surprise
from graphmod.runtime.owners import move_weights
from graphmod.runtime.placement import GRAPH_BATCH, Layout, Placer
from graphmod.runtime.shards import forms_of
from graphmod.runtime.stages import Stage, StageWriter
from graphmod.runtime.transfers import check_links
from graphmod.tables import children, leaves, rebuild

_MAX_PATIENCE = 1024


@dataclass(frozen=True)
class Mode:
    """What a call asks for, beyond the module's result."""

    tapped: bool = False
    loss: Callable[..., Any] | None = None  # Its target is the last argument.
    output: bool = True
    spread: bool = True  # Otherwise nothing is split or pinned.


@dataclass
class Execution:
    """A finished call. Its values may still be in shards."""

    program: "Program"
    call: Call
    values: dict[Ref, Any]
    stages: list[Stage] = field(default_factory=list)

    @property
    def code(self) -> str:
        return "\n\n".join(map(str, self.stages))


def dissolve(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each input of a program: a tensor, or whatever holds none and so stays as it is."""
    items = children(value)
    if items is None or isinstance(value, PackedSequence) or not leaves(value, torch.Tensor):
        return function(value)
    return rebuild(value, [dissolve(item, function) for item in items])


def _keep_tables_whole(lowered: Lowered, arguments: list[Any]) -> dict[int, Ref]:
    """Undo the dissolving of a mutable argument that only the user's code reads, and only as a whole.

    That code may add to it, as to a cache. Returns the new input for each such argument, by its place.
    """
    kept, lent = {}, lowered.lent_inputs()
    for place, table in enumerate(arguments):
        parts = set(leaves(table, Ref))
        if isinstance(table, Ref | tuple) or not parts <= lent:
            continue
        whole = Ref(len(lowered.names))

        def swap(value: Any, table: Any = table, whole: Ref = whole) -> Any:
            return whole if value is table or (type(value) is type(table) and value == table) else value

        steps = [
            dataclasses.replace(
                step, args=tuple(map(swap, step.args)), kwargs={k: swap(v) for k, v in step.kwargs.items()}
            )
            if step.kind is Kind.CALL and parts.intersection(step.operands)
            else step
            for step in lowered.steps
        ]
        if not any(step.kind is Kind.CALL and parts.intersection(step.operands) for step in steps):
            lowered.steps, lowered.names[whole], kept[place] = (
                steps,
                lowered.names[min(parts, key=lambda r: r.index)],
                whole,
            )
            lowered.inputs.append(whole)
            lowered.parts[whole] = frozenset(parts)
    return kept


def _has_weights(step: Step) -> bool:
    return any(True for module in step.modules for _ in module.parameters())


class Program:
    """`arguments` are `(name, value)` pairs: `positional` ones, then keywords, then the target of the loss, if any."""

    def __init__(
        self,
        module: nn.Module,
        arguments: Sequence[tuple[str, Any]],
        positional: int,
        declared: Sequence[Entry] | None,
        mode: Mode,
        devices: tuple[torch.device, ...],
        data: bool,
        called: bool,
        team: Team,
    ) -> None:
        lowering = Lowering(tapped=mode.tapped, constraints=mode.spread)
        self.arguments = [dissolve(value, lambda _, name=name: lowering.input(name)) for name, value in arguments]  # type: ignore[misc]
        given = self.arguments[:-1] if mode.loss else self.arguments
        keywords = {name: value for (name, _), value in zip(arguments[positional:], given[positional:], strict=False)}
        output = lowering.root(module, tuple(given[:positional]), keywords, called=called)
        first_borrowed = len(lowering.lowered.steps)
        loss = mode.loss and lowering.child(_unused_name(lowering), mode.loss, output, self.arguments[-1])
        self.lowered, self.watch = lowering.lowered, lowering.watch
        self.lowered.outputs = [output if mode.output else None, loss]
        self._kept_whole = _keep_tables_whole(self.lowered, self.arguments)
        self._declared = [entry.target for entry in declared or ()]
        self._declared += [Declared()] * (len(arguments) - len(self._declared))

        self.placer = Placer(self.lowered, devices, data=data and mode.spread)
        check_links(device for table in self.placer.tables.values() for device in table)
        self._writer = StageWriter(self.placer, team, {step.ref for step in self.lowered.steps[first_borrowed:]})
        self._pinned = [(step, self.placer.pins[step.pin]) for step in self.lowered.steps if step.pin]
        self._stages: Variants[Stage] = Variants(256 * (1 + len(self.lowered.steps) // 16))
        self._patience: Counter[Ref] = Counter()
        self._likeliest: dict[Hashable, int] = {}
        self._needed_until = {ref: place for place, step in enumerate(self.lowered.steps) for ref in step.reads}

    def inputs(self, values: Sequence[Any]) -> dict[Ref, Any]:
        flat: list[Any] = []
        for value in values:
            dissolve(value, flat.append)
        flat += [values[place] for place in self._kept_whole]
        return dict(zip(self.lowered.inputs, flat, strict=True)) | {
            each.ref: each.read() for each in self.lowered.stored
        }

    def survey(self, values: Sequence[Any], conditions: Conditions) -> list[Layout]:
        """The stages that a call would likely run. Runs nothing."""
        forms = {ref: forms_of(value) for ref, value in self.inputs(values).items()}
        if self.placer.data:
            forms[GRAPH_BATCH] = self._find_batch(forms, conditions)
        return self.placer.survey(forms, conditions)

    def source(self, layouts: Sequence[Layout]) -> str:
        return "\n\n".join(str(self._writer.write(layout)) for layout in layouts)

    def execute(self, call: Call, arguments: Sequence[Any]) -> Execution:
        move_weights(
            (inner, pin) for step, pin in self._pinned for module in step.modules for inner in module.modules()
        )
        values = self.inputs(arguments)
        if self.placer.data:
            values[GRAPH_BATCH] = self._find_batch(
                {ref: forms_of(value) for ref, value in values.items()}, call.conditions
            )
        execution, start, surprises = Execution(self, call, values), 0, Counter[Ref]()
        while start < len(self.lowered.steps):
            stage = self._stage(start, values, call.conditions)
            try:
                values.update(zip(stage.outputs, stage.code(call, *[values[ref] for ref in stage.inputs]), strict=True))
            except Surprise as surprise:
                if not any(step is surprise.step for step, _ in stage.layout.region):
                    raise
                surprises[surprise.step.ref] += 1
                self.placer.splitter.surprise(
                    surprise.step, call.conditions, surprise.lessons, surprises[surprise.step.ref]
                )
                self._stages.discard(lambda other, failed=stage: other is failed)  # type: ignore[misc]
                continue
            execution.stages.append(stage)
            start = stage.layout.stop
            for ref in [ref for ref in values if ref != GRAPH_BATCH and self._writer.last_read.get(ref, -1) < start]:
                del values[ref]
        if self.placer.tables:
            _warn_of_idle_tables([stage.layout for stage in execution.stages], call.team.warned)
        return execution

    def _stage(self, start: int, values: dict[Ref, Any], conditions: Conditions) -> Stage:
        first = self.lowered.steps[start]
        forms: dict[Ref, Any] = {}
        if first.kind is not Kind.CALL or self.placer.may_split(first):
            live = [ref for ref in values if ref == GRAPH_BATCH or self._needed_until.get(ref, -1) >= start]
            forms = {ref: forms_of(values[ref]) for ref in live}
        key = (start, conditions, signature(forms))

        def holds(stage: Stage) -> bool:
            return stage.region_holds() and (not stage.layout.refused or stage.layout.refused.verdict.holds())

        stage = self._stages.find(key, holds) or self._stages.find(key, self._tolerable)
        return stage or self._stages.add(key, self._writer.write(self.placer.lay_out(start, forms, conditions)))

    def _tolerable(self, stage: Stage) -> bool:
        """Running whole is always right, so a step that changes at every call is looked at ever more rarely."""
        if not stage.layout.refused or not stage.region_holds():
            return False
        verdict = stage.layout.refused.verdict
        if verdict.training != [inner.training for module in verdict.step.modules for inner in module.modules()]:
            return False
        stage.misses += 1
        if stage.misses <= self._patience[verdict.step.ref]:
            return True
        self._patience[verdict.step.ref] = min(_MAX_PATIENCE, 2 * self._patience[verdict.step.ref] + 1)
        self._stages.discard(lambda other: other is stage)
        return False

    def _find_batch(self, forms: dict[Ref, Any], conditions: Conditions) -> Batch:
        """Where no input declares the batch, take the first axis that lets the most layers be split."""
        batches = graph_batches(self.arguments, self._declared, forms, self.placer.devices)  # type: ignore[arg-type]
        if len(batches) == 1:
            return batches[0]
        key = tuple((batch.known[0], batch.cut.rows > 1) for batch in batches)
        if key not in self._likeliest:
            scores: list[float] = []
            for batch in batches:
                layouts = self.placer.survey(forms | {GRAPH_BATCH: batch}, conditions)
                decisions = [each for layout in layouts for _, each in layout.region if each and each.splits]
                scores.append(sum(_has_weights(each.verdict.step) for each in decisions))
                if not any(layout.refused and _has_weights(layout.refused.verdict.step) for layout in layouts):
                    break
            self._likeliest[key] = scores.index(max(scores))
        return batches[self._likeliest[key]]


def _warn_of_idle_tables(layouts: list[Layout], warned: set[str]) -> None:
    for verdict in [layout.refused.verdict for layout in layouts if layout.refused]:
        if (table := verdict.step.table) is None or table.title in warned:
            continue
        batch = next(layout.batches[table.batch] for layout in layouts if table.batch in layout.batches)
        busy = any(step.table == table and each and each.splits for layout in layouts for step, each in layout.region)
        if len(batch.cut.sizes) > 1 and not busy:
            warned.add(table.title)
            warnings.warn(
                f"{table.title} has nothing to split, and runs on one device: {verdict.step.title} {verdict.reason}.",
                stacklevel=2,
            )


def _unused_name(lowering: Lowering) -> str:
    name = "loss"
    while name in lowering.lowered.names.values():
        name += "_"
    return name
