"""A module lowered for one form of call, with the stages that have been generated for it."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from graphmod.analysis.forms import signature
from graphmod.analysis.splitting import Patience
from graphmod.analysis.verdict import Conditions
from graphmod.caches import Variants
from graphmod.ir.steps import Kind
from graphmod.ir.structure import Ref
from graphmod.runtime.binding import Execution, Request, Runnable
from graphmod.runtime.call import Call, Team
from graphmod.runtime.guard import Surprise
from graphmod.runtime.owners import move_weights
from graphmod.runtime.placement import GRAPH_BATCH, Layout
from graphmod.runtime.shards import forms_of
from graphmod.runtime.stages import Stage, StageWriter
from graphmod.runtime.transfers import check_links


class Program(Runnable):
    """Runs stage by stage. With `data` any step may be split over `devices`, and otherwise only those in tables."""

    def __init__(self, request: Request, devices: tuple[torch.device, ...], data: bool, team: Team) -> None:
        spread = request.mode.spread
        super().__init__(request, devices, data=data and spread, constraints=spread)
        check_links(device for table in self.placer.tables.values() for device in table)
        self._writer = StageWriter(self.placer, team, self.borrowed)
        self._pinned = [(step, self.placer.pins[step.pin]) for step in self.lowered.steps if step.pin]
        self._stages: Variants[Stage] = Variants(256 * (1 + len(self.lowered.steps) // 16))
        self._patience = Patience()

    def survey(self, values: Sequence[Any], conditions: Conditions) -> list[Layout]:
        """The stages that a call would likely run. Runs nothing."""
        forms = {ref: forms_of(value) for ref, value in self.inputs(values).items()}
        if self.placer.data:
            forms[GRAPH_BATCH] = self.find_batch(forms, conditions)
        return self.placer.survey(forms, conditions)

    def foreseen(self, arguments: Sequence[Any], conditions: Conditions) -> str:
        return "\n\n".join(str(self._writer.write(layout)) for layout in self.survey(arguments, conditions))

    def execute(self, call: Call, arguments: Sequence[Any]) -> Execution:
        move_weights(
            (inner, pin) for step, pin in self._pinned for module in step.modules for inner in module.modules()
        )
        values = self.inputs(arguments)
        if self.placer.data:
            values[GRAPH_BATCH] = self.find_batch(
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
            live = [ref for ref in values if ref == GRAPH_BATCH or self.needed_until.get(ref, -1) >= start]
            forms = {ref: forms_of(values[ref]) for ref in live}
        key = (start, conditions, signature(forms))

        def holds(stage: Stage) -> bool:
            return stage.region_holds() and (not stage.layout.refused or stage.layout.refused.verdict.holds())

        stage = self._stages.find(key, holds) or self._stages.find(key, self._tolerable)
        return stage or self._stages.add(key, self._writer.write(self.placer.lay_out(start, forms, conditions)))

    def _tolerable(self, stage: Stage) -> bool:
        refused = stage.layout.refused
        if not refused or not stage.region_holds() or not refused.verdict.same_mode():
            return False
        if self._patience.bears(refused.verdict):
            return True
        self._stages.discard(lambda other: other is stage)
        return False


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
