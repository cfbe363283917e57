"""One segment of a split flow: what a worker receives, computes and sends for one shard."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.analysis.forms import Cut
from graphmod.errors import count
from graphmod.ir.codegen import Code
from graphmod.ir.structure import Ref
from graphmod.planner.schedule import Segment
from graphmod.runtime.flows.post import Port
from graphmod.runtime.flows.routes import Route
from graphmod.runtime.guard import Worker
from graphmod.runtime.recompute import checkpointed
from graphmod.runtime.region import ShardCall
from graphmod.tables import leaves
from graphmod.text import printable


@dataclass
class Operand:
    """What a segment is given: by a route, or borrowed if it is a graph's own tensor."""

    ref: Ref
    route: Route | None
    outside: bool
    onward: list[Route] = field(default_factory=list)  # To later segments of the same workers.


@dataclass
class SplitSegment:
    outline: Segment
    cut: Cut
    code: Code
    calls: list[ShardCall]
    operands: list[Operand]
    results: dict[Ref, list[Route]]
    names: dict[Ref, str]

    @property
    def workers(self) -> tuple[int, ...]:
        return self.cut.workers[: self.cut.width]

    @property
    def stored(self) -> list[Ref]:
        return [operand.ref for operand in self.operands if operand.route is None]

    def run(self, worker: Worker, port: Port, outer: Callable[[Ref], Any]) -> dict[Ref, Any]:
        """Receive, compute and send one shard. `outer` gives a value from before the flow."""
        values = [self._receive(operand, worker, port, outer) for operand in self.operands]
        recompute = self.outline.seat.span is not None and self.calls and torch.is_grad_enabled()
        made = self._recomputed(worker, values) if recompute else self.code(worker, *values)
        results = dict(zip(self.results, made, strict=True))
        for ref, routes in self.results.items():
            for route in routes:
                route.send(port, worker.index, results[ref])
        return results

    def _receive(self, operand: Operand, worker: Worker, port: Port, outer: Callable[[Ref], Any]) -> Any:
        try:
            if operand.route is None:
                worker.borrow(leaves(own := outer(operand.ref), torch.Tensor))
                return worker.copies.get(id(own), own)
            template = outer(operand.ref) if operand.outside else operand.route.wanted
            value = operand.route.receive(port, worker.index, template)
        except torch.OutOfMemoryError as error:
            error.add_note(f"in receiving {self.names[operand.ref]!r}")
            raise
        for route in operand.onward:
            route.send(port, worker.index, value)
        return value

    def _recomputed(self, worker: Worker, values: list[Any]) -> Any:
        first, later, code = [worker], worker.alone(), self.code
        worker.replay = later.replay = {}
        # What backward holds must not lead back to the worker, whose token comes from this segment.
        return checkpointed(
            self.calls[-1].verdict.step,
            lambda *given: code(first.pop(), *given),
            lambda *given: code(later, *given),
            values,
        )

    def __str__(self) -> str:
        cut, lines = self.cut, []
        seats = zip(cut.devices[: cut.width], cut.workers, cut.sizes, strict=False)
        where = ", ".join(f"{device} (worker {worker}, {count(rows, 'row')})" for device, worker, rows in seats)
        lines.append(f"# On {where}" + f", for each of {cut.microbatches} micro-batches" * (cut.microbatches > 1))
        if self.outline.seat.span is not None:
            lines.append("# Runs again in backward")
        for ref, routes in self.results.items():
            for workers in dict.fromkeys(route.cut.workers[: route.cut.width] for route in routes):
                if workers != self.workers:
                    lines.append(printable(f"# Sends {self.names[ref]} to worker {', '.join(map(str, workers))}"))
        return "\n".join([*lines, self.code.source.replace("def forward", "def segment", 1)])
