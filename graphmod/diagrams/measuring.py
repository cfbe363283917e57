"""A `Run`'s shapes and gradients, and where its steps ran. No other file here knows how it keeps them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphmod.costs.groups import bytes_sent
from graphmod.diagrams.model import Measurement, Piece, Placement, Reading, workers_on
from graphmod.distributed.run import RankRun
from graphmod.graph.checks import UNKNOWN
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.observers import flaw_of, stored_values
from graphmod.passes.scheduled import PlanPlacer
from graphmod.planner.plan import Transfer
from graphmod.runtime.run import Run
from graphmod.sharding.shards import Shards
from graphmod.tables import LITERALS, leaves, map_leaves, map_type
from graphmod.tracing.shapes import Spec
from graphmod.tracing.specs import Count, Partition, TensorSpec, has_values


def _norm(tensor: torch.Tensor) -> float:
    values = stored_values(tensor)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    found = float(torch.linalg.vector_norm(values))
    if (
        (found == math.inf or found < 1e-15)
        and values.numel()
        and 0 < (largest := float(values.abs().max())) < math.inf
    ):
        return largest * float(torch.linalg.vector_norm(values / largest))  # The squares were out of range.
    return found


def reading(pieces: Sequence[torch.Tensor]) -> Reading | None:
    """Of the tensor that the pieces make up, if it is floating or complex."""
    if not pieces or not all(has_values(each) and (each.is_floating_point() or each.is_complex()) for each in pieces):
        return None
    if math.isfinite(norm := math.hypot(*map(_norm, pieces))):
        return Reading(norm)
    flaws = set(map(flaw_of, pieces))
    return Reading(norm, next((flaw for flaw in ("NaN", "infinity") if flaw in flaws), None))


def specs_of(held: Any) -> Any:
    """A value of a run, with a spec for each tensor, whole or in shards."""

    def spec(leaf: Any) -> Any:
        if isinstance(leaf, Shards):
            return leaf.whole() if isinstance(leaf.spec, Count) else Spec(leaf.spec.shape, leaf.spec.dtype)
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
            return Spec(tuple(leaf.shape), leaf.dtype)
        return leaf if isinstance(leaf, LITERALS) else UNKNOWN

    return map_leaves(spec, held)


def _summed(grads: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([grad.cpu() for grad in grads]).sum(0)


def _gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


class RunReader:
    """Across ranks, looking at a value is a collective call."""

    def __init__(self, run: Run) -> None:
        self._run, self._execution, self._lowered = run, run._execution, run._lowered
        self.module, self.differentiated, self.plan = run._module, run._differentiated, run._plan
        program: Any = self._execution.course.program
        self._program = program
        self._scheduled = isinstance(program.placer, PlanPlacer)
        self.ranks = isinstance(run, RankRun)
        self.devices = list(map(str, program.placer.devices))
        self._layouts = [region.layout for region in self._execution.course.regions]
        self._divided = {  # For each step that groups divide, what each does in each micro-batch.
            step: [region.groups.steps[step.ref][rows] for rows in partition.sizes[:: partition.degree]]
            for region in self._execution.course.regions
            for step, _ in region.layout.split
            if region.groups and (partition := region.layout.partitions[step.ref]).degree > 1
        }
        self._placements = [each for layout in self._layouts for _, each in layout.split if each]
        self.microbatches = max((each.partition.microbatches for each in self._placements), default=1)

    def inputs(self) -> list[tuple[str, Any]]:
        """The name and value of each argument."""
        refs = [leaves(argument, Ref) for argument in self._program.arguments]
        return [(self._lowered.names[each[0]], value) for each, value in zip(refs, self._run._inputs, strict=False)]

    def keeps(self, path: str | None) -> bool:
        """A run keeps no value from inside a node that is recomputed."""
        return path is None or path in self._lowered.taps

    def held(self, path: str | None) -> Any:
        """A node's value as the run keeps it, or for None the output."""
        refs = self._lowered.outputs[0] if path is None else self._lowered.taps[path]
        return map_type(Ref, self._run._value_of, refs)

    def measure(self, leaf: Any) -> Measurement:
        tensors = leaves(leaf.pieces if isinstance(leaf, Shards) else leaf, torch.Tensor)
        # Ranks see copies, which tell nothing of that.
        wanted = None if self.ranks else any(tensor.requires_grad for tensor in tensors)
        copies = len(tensors) > 1 and leaf.spec.axis is None  # Each worker has all of it, and a term of its gradient.
        degree = leaf.degree if isinstance(leaf, Shards) else 1
        value = reading(tensors[:1] if copies else tensors[::degree])
        seen = Measurement(wanted, tuple(str(each.device) for each in tensors), value)
        found = [_gradient(tensor) for tensor in tensors] if self.differentiated else []
        if not (grads := [grad for grad in found if grad is not None]):
            return seen
        if copies:
            return dataclasses.replace(seen, grad=reading([_summed(grads)]))
        if degree > 1:  # The workers of a group have the same rows.
            groups = [leaves(found[first : first + degree], torch.Tensor) for first in range(0, len(found), degree)]
            return dataclasses.replace(seen, grad=reading([_summed(own) for own in groups if own]))
        pieces = self._pieces(leaf.spec, found) if len(tensors) > 1 else ()
        return dataclasses.replace(seen, grad=reading(grads), pieces=pieces)

    def pieces(self, path: str) -> list[tuple[Piece, ...]]:
        """For each leaf of an input, or of what passed through a table: the gradient as the workers share it."""
        if self._scheduled or not self._placements or not self.differentiated:
            return []
        shards = [leaves(shard) for shard in self._run.grad_shards(path)]
        found = []
        for grads in (leaves(column, torch.Tensor) for column in zip(*shards, strict=True)):
            workers = workers_on(self.devices, [str(grad.device) for grad in grads]) if len(grads) > 1 else ()
            found.append(tuple(Piece(w, tuple(g.shape), reading([g])) for w, g in zip(workers, grads, strict=False)))
        return found

    def placements(self) -> Iterator[tuple[str, Placement]]:
        """Where each step really ran, by its name. Nothing, if neither a plan nor the graph says where to run."""
        if not self.devices and not self._lowered.constrained:
            return
        for layout in self._layouts:
            whole = [step for step, _ in layout.split] if layout.alone else layout.whole
            for step, placement in () if layout.alone else layout.split:
                if placement:
                    rows = self._rows(placement.partition)
                    kind = "whole" if len(rows) == 1 else "split" if placement.splits else "copied"
                    yield self._placement(step, kind, tuple(rows), tuple(rows.values()) if kind == "split" else ())
            for step in (step for step in whole if step.kind is Kind.CALL):
                reason = (
                    layout.refused.decision.reason if layout.refused and layout.refused.decision.step is step else None
                )
                yield self._placement(step, "whole", self._worker(step), (), reason)

    def _placement(
        self, step: Step, kind: str, workers: tuple[int, ...], rows: tuple[int, ...], reason: str | None = None
    ) -> tuple[str, Placement]:
        meshes = self._program.placer.meshes if self._scheduled else None
        sharding = meshes.shardings.get(step.ref) if meshes else None
        recomputed = meshes is not None and meshes.of[step.ref].span is not None
        layout = self._divided[step][0].layout if step in self._divided else None
        return step.origin.name, Placement(kind, workers, rows, reason, sharding, recomputed, layout or None)

    def collectives(self) -> Iterator[Transfer]:
        """Those within groups."""
        for step, shares in self._divided.items():
            for forward, backward in (bytes_sent(local, self.plan.degree) for local in shares if self.plan):
                for kind in forward | backward:
                    name = step.origin.name
                    yield Transfer(kind, name, name, (), (), forward[kind] + backward[kind], backward[kind])

    def _rows(self, partition: Partition) -> dict[int, int]:
        """Each worker's, in all micro-batches together."""
        workers = partition.workers if self._scheduled else workers_on(self.devices, map(str, partition.devices))
        return {
            worker: sum(partition.sizes[turn :: partition.width])
            for turn, worker in enumerate(workers[: partition.width])
        }

    def _pieces(self, spec: TensorSpec, grads: list[torch.Tensor | None]) -> tuple[Piece, ...]:
        assert spec.partition
        rows, width = self._rows(spec.partition), spec.partition.width
        return tuple(
            Piece(worker, tuple(spec.shape_at(size)), reading(leaves(grads[turn::width], torch.Tensor)) or Reading(0.0))
            for turn, (worker, size) in enumerate(rows.items() if width > 1 else ())
        )

    def _worker(self, step: Step) -> tuple[int, ...]:
        """Of a step that ran whole. One whose value was not kept ran where its weights are."""
        if self._scheduled:
            return self._program.placer.mesh(step).workers[:1]
        if step.pin:
            return workers_on(self.devices, [str(self._program.placer.pins[step.pin])])
        kept = self.held(step.origin.name) if self.keeps(step.origin.name) else self._execution.values.get(step.ref)
        weights = [weight for module in step.modules for weight in module.parameters()]
        return workers_on(self.devices, [str(tensor.device) for tensor in leaves([kept, weights], torch.Tensor)[:1]])
