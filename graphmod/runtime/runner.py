"""A module lowered for one form of call, with the regions that have been generated for it."""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod import internals
from graphmod.caches import Variants
from graphmod.calls.call import Call
from graphmod.calls.guard import GuardFailure
from graphmod.calls.owners import move_weights
from graphmod.calls.whole import Turn, leave_table
from graphmod.errors import PlanError
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.families import Families
from graphmod.passes.layout import GRAPH_BATCH, Layout, Placer, TablePlacer
from graphmod.passes.listing import listing
from graphmod.passes.region import Emitter, Region
from graphmod.passes.scheduled import Objection, PlanPlacer
from graphmod.passes.stages import SplitStages
from graphmod.planner.plan import Plan
from graphmod.planner.schedule import Collective, Instruction
from graphmod.runtime.binding import Binding, Request
from graphmod.runtime.communicator import Communicator, Replan
from graphmod.runtime.threaded import ThreadCommunicator, ThreadState
from graphmod.sharding.batches import graph_batches
from graphmod.sharding.decision import Conditions
from graphmod.sharding.propagation import Batch, Patience
from graphmod.sharding.redistribute import ANYWHERE
from graphmod.sharding.shards import Shards, specs_of
from graphmod.sharding.transfers import check_links
from graphmod.tables import leaves
from graphmod.tracing.specs import signature

Part = tuple[Region | None, Sequence[Instruction]]  # Instructions, with the region whose stages they name.


@dataclass
class Course:
    """The regions that one call has run, or would. It holds no values."""

    program: "Runner"
    differentiated: bool
    regions: list[Region] = field(default_factory=list)
    streamed: bool = False

    def parts(self) -> list[Part]:
        """The instructions of all workers, in their one order, from the inputs to the gradients."""
        return self.program.parts(self)

    @property
    def code(self) -> str:
        return listing(self.regions, self.parts())


@dataclass
class Execution:
    """A finished call. Its values may still be in shards."""

    course: Course
    call: Call
    values: dict[Ref, Any]
    homes: dict[Ref, int] = field(default_factory=dict)  # Across ranks, which one has each value that ran whole.
    results: list[Any] = field(default_factory=list)  # Across ranks, the output and the loss.


def _has_weights(step: Step) -> bool:
    return any(True for module in step.modules for _ in module.parameters())


class Runner(Binding):
    """Under a `plan` that gives each node its workers, pins and data-parallel tables have nothing to add.

    Otherwise those say where steps run, and with `data` any step may be split over `devices`.
    """

    def __init__(
        self,
        request: Request,
        devices: tuple[torch.device, ...],
        team: ThreadState,
        plan: Plan | None,
        *,
        data: bool = False,
    ) -> None:
        mode = request.mode
        super().__init__(request, constraints=mode.spread and plan is None)
        lowered, self.mode, self._team = self.lowered, mode, team
        loss = (lowered.outputs[1] or lowered.outputs[0]) if mode.step else None
        self.placer: Placer
        if plan is None:
            self.placer = self._surveyor = TablePlacer(lowered, devices, loss, data=data and mode.spread)
            self._has_batch = data and mode.spread
            check_links(device for table in self.placer.tables.values() for device in table)
        else:
            self.placer = PlanPlacer(lowered, plan, devices, loss, self._objection())
            self._surveyor = TablePlacer(lowered, (devices[0],) * 2, data=True)
            self._has_batch = any(map(self.placer.may_split, lowered.steps))
        self.context = self._context()
        self._emitter, self._families = Emitter(self.context), Families(self.context)
        self._pinned = [(step, self.placer.pins[step.pin]) for step in lowered.steps if step.pin]
        self._needed_until = {ref: place for place, step in enumerate(lowered.steps) for ref in step.reads}
        self._regions: Variants[Region] = Variants(256 * (1 + len(lowered.steps) // 16))
        self._batches: Variants[Batch] = Variants(256)
        self._likeliest: dict[Hashable, int] = {}
        self._patience = Patience()

    def execute(self, call: Call, arguments: Sequence[Any]) -> Execution:
        if self._pinned:
            pairs = [(module, pin) for step, pin in self._pinned for module in step.modules]
            move_weights((inner, pin) for module, pin in pairs for inner in module.modules())
        with self._team.lock:
            execution = self.run(ThreadCommunicator(call, self._team), self.inputs(arguments))
        if self.placer.tables:
            _warn_of_idle_tables([region.layout for region in execution.course.regions], self._team.warned)
        return execution

    def run(self, communicator: Communicator, values: dict[Ref, Any]) -> Execution:
        call, steps, last_read = communicator.call, self.lowered.steps, self.context.last_read
        if self._has_batch:
            values[GRAPH_BATCH] = self._batch({ref: specs_of(value) for ref, value in values.items()}, call.conditions)
        if self.context.replays:
            shapes = [
                each.shape for each in leaves(values, (torch.Tensor, Shards)) if not getattr(each, "is_nested", False)
            ]
            self.context.replays.begin((id(self), call.conditions, *shapes))
        course, start, split = Course(self, call.conditions.grad), 0, True
        failures: Counter[Ref] | None = None
        while start < len(steps):
            region = self._region(start, values, communicator, split)
            values.update(region.layout.batches)
            for step in region.layout.before:
                value = values[step.operands[0]]
                if step.table:
                    values[step.ref] = leave_table(Turn(call), value, values[step.table.batch])
                else:
                    values[step.ref] = communicator.tapped(step, value)
            try:
                values.update(communicator.run(region, values))
            except Replan:
                if not split:
                    raise PlanError(
                        f"{steps[start].title}, or a node after it, is not the same on all ranks.\n"
                        "  Register hooks and set attributes on every rank, and print or log on one."
                    ) from None
                split = False
                continue
            except GuardFailure as failure:
                if not any(step is failure.step for step, _ in region.layout.split):
                    raise
                failures = failures or Counter()
                failures[failure.step.ref] += 1
                self._learn(failure, region, call.conditions, failures[failure.step.ref])
                continue
            region.body.settle()
            course.regions.append(region)
            start, split = region.layout.stop, True
            for ref in [ref for ref in values if ref is not GRAPH_BATCH and last_read.get(ref, -1) < start]:
                del values[ref]
        course.streamed = communicator.streamed
        return Execution(course, call, values)

    def foreseen(self, arguments: Sequence[Any], conditions: Conditions) -> Course:
        """What a call would likely run, as far as whole steps' results can be foreseen. Runs nothing."""
        specs = {ref: specs_of(value) for ref, value in self.inputs(arguments).items()}
        if self._has_batch:
            specs[GRAPH_BATCH] = self._batch(specs, conditions)
        layouts = self.placer.survey(specs, conditions)
        return Course(self, conditions.grad, [self._emitter.emit(layout, lambda ref: ANYWHERE) for layout in layouts])

    def parts(self, course: Course) -> list[Part]:
        forward: list[Part] = []
        backward: list[Part] = []
        gathered = set(leaves(self.lowered.outputs, Ref))
        gathered.update(ref for region in course.regions if not region.layout.split for ref in region.body.inputs)
        for region in course.regions:
            workers = tuple(region.wiring.workers)
            program = region.wiring.program(course.streamed and region is course.regions[-1])
            if isinstance(region.body, SplitStages):
                forward.append((None, [Collective("broadcast_and_reduce weights", workers)]))
            forward.append((region, program.forward))
            backward.insert(0, (region, program.backward))
            for ref in region.body.outputs:
                if ref in region.layout.partitions and ref in gathered:
                    kind = "reduce" if region.layout.loss and ref == region.layout.loss.ref else "gather"
                    forward.append((None, [Collective(f"{kind} {self.lowered.names[ref]}", workers)]))
        if not course.differentiated:
            return forward
        return forward + (backward[:1] if course.streamed else backward)

    def _objection(self) -> Objection | None:
        return None

    def _context(self) -> Context:
        if self.placer is self._surveyor:
            return Context(self.placer, self.borrowed, None, None)
        return Context(self.placer, {step.ref for step in self.lowered.steps}, self._team.compile, self._team.replays)

    def _batch(self, specs: dict[Ref, Any], conditions: Conditions) -> Batch:
        key = signature(list(specs.values()))
        return self._batches.find(key, lambda _: True) or self._batches.add(key, self._find_batch(specs, conditions))

    def _find_batch(self, specs: dict[Ref, Any], conditions: Conditions) -> Batch:
        """Where no input declares the batch, take the first axis that lets the most layers be split."""
        batches = graph_batches(self.arguments, self._declared, specs, self._surveyor.devices)  # type: ignore[arg-type]
        if len(batches) == 1:
            return batches[0]
        key = tuple((batch.known[0], batch.partition.rows > 1) for batch in batches)
        if key not in self._likeliest:
            scores: list[float] = []
            for batch in batches:
                layouts = self._surveyor.survey(specs | {GRAPH_BATCH: batch}, conditions)
                placements = [each for layout in layouts for _, each in layout.split if each and each.splits]
                scores.append(sum(_has_weights(each.decision.step) for each in placements))
                if not any(layout.refused and _has_weights(layout.refused.decision.step) for layout in layouts):
                    break
            self._likeliest[key] = scores.index(max(scores))
        return batches[self._likeliest[key]]

    def _region(self, start: int, values: dict[Ref, Any], communicator: Communicator, split: bool) -> Region:
        """The region that starts here, for these values: from the cache if its entry check holds, or else a new one."""
        first, conditions = self.lowered.steps[start], communicator.call.conditions
        specs: dict[Ref, Any] = {}
        if self.placer is not self._surveyor or first.kind is not Kind.CALL or self.placer.may_split(first):
            live = [ref for ref in values if ref is GRAPH_BATCH or self._needed_until.get(ref, -1) >= start]
            specs = {ref: communicator.specs(ref, values[ref]) for ref in live}
        homes = tuple(map(communicator.home, specs))
        call, kind = communicator.call, (start, conditions, homes, split)
        key = (kind, signature(list(specs.values())), call.guarded)
        if region := self._regions.find(key, _holds) or self._regions.find(key, self._tolerable):
            return region
        general = not call.guarded and not conditions.serial and not internals.function_modes()
        layout, family = (general and self._families.find(kind, specs)) or (None, None)
        region = family.resized(layout, specs, communicator.home) if layout and family else None
        if layout and not family:
            region = self._emitter.emit(layout, communicator.home)
        elif region is None:
            region = self._emitter.emit(self._lay_out(start, specs, conditions, split), communicator.home)
            if general:
                self._families.note(kind, specs, region)
        return self._regions.add(key, region)

    def _lay_out(self, start: int, specs: dict[Ref, Any], conditions: Conditions, split: bool) -> Layout:
        return self.placer.lay_out(start, specs, conditions, split=split)

    def _tolerable(self, region: Region) -> bool:
        if not (refused := region.layout.refused) or not refused.decision.same_mode() or not region.holds():
            return False
        if self._patience.bears(refused.decision):
            return True
        self._regions.discard(lambda other: other is region)
        return False

    def _learn(self, failure: GuardFailure, region: Region, conditions: Conditions, times: int) -> None:
        self.placer.propagation.note_guard_failure(failure.step, conditions, failure.lessons, times)
        self._regions.discard(lambda other: other is region)


def _holds(region: Region) -> bool:
    refused = region.layout.refused
    return region.holds() and (refused is None or refused.decision.holds())


def _warn_of_idle_tables(layouts: list[Layout], warned: set[str]) -> None:
    for decision in [layout.refused.decision for layout in layouts if layout.refused]:
        if (table := decision.step.table) is None or table.title in warned:
            continue
        batch = next(layout.batches[table.batch] for layout in layouts if table.batch in layout.batches)
        busy = any(step.table == table and each and each.splits for layout in layouts for step, each in layout.split)
        if len(batch.partition.sizes) > 1 and not busy:
            warned.add(table.title)
            warnings.warn(
                f"{table.title} has nothing to split, and runs on one device: {decision.step.title} {decision.reason}.",
                stacklevel=2,
            )
