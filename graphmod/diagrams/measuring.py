"""A `Run`'s shapes and gradients, and where its steps ran. No other file here knows how it keeps them."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from graphmod.analysis.forms import Count
from graphmod.analysis.shapes import Spec
from graphmod.diagrams.model import Measurement, Piece, Placement
from graphmod.graph.checks import UNKNOWN
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.runtime.run import Run
from graphmod.runtime.shards import Shards
from graphmod.tables import LITERALS, leaves, map_leaves, map_type


def norm(tensor: torch.Tensor) -> float:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    wide = torch.promote_types(tensor.dtype, torch.float32)  # Squares overflow in half precision.
    return float(torch.linalg.vector_norm(tensor.to(wide)))


def specs_of(held: Any) -> Any:
    """A value of a run, with a spec for each tensor, whole or in shards."""

    def spec(leaf: Any) -> Any:
        if isinstance(leaf, Shards):
            return leaf.whole() if isinstance(leaf.form, Count) else Spec(leaf.form.shape, leaf.form.dtype)
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
            return Spec(tuple(leaf.shape), leaf.dtype)
        return leaf if isinstance(leaf, LITERALS) else UNKNOWN

    return map_leaves(spec, held)


def _gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _piece(grad: torch.Tensor) -> Piece:
    return Piece(str(grad.device), tuple(grad.shape), norm(grad))


class RunReader:
    def __init__(self, run: Run) -> None:
        self._run, self._execution, self._lowered = run, run._execution, run._lowered
        self.module, self.differentiated = run._module, run._differentiated
        self.workers = tuple(map(str, self._execution.program.placer.devices))
        self._spread = any(stage.layout.region for stage in self._execution.stages)

    def inputs(self) -> list[tuple[str, Any]]:
        """The name and value of each argument."""
        refs = [leaves(argument, Ref) for argument in self._execution.program.arguments]
        return [(self._lowered.names[each[0]], value) for each, value in zip(refs, self._run._inputs, strict=False)]

    def keeps(self, path: str | None) -> bool:
        """A run keeps the value of each declared node, but not those of the layers in a container."""
        return path is None or path in self._lowered.taps

    def held(self, path: str | None) -> Any:
        """A node's value as the run keeps it, or for None the output."""
        refs = self._lowered.outputs[0] if path is None else self._lowered.taps[path]
        return map_type(Ref, self._execution.values.__getitem__, refs)

    def measure(self, leaf: Any) -> Measurement:
        tensors = leaves(leaf.pieces if isinstance(leaf, Shards) else leaf, torch.Tensor)
        requires_grad = any(tensor.requires_grad for tensor in tensors)
        devices = tuple(str(tensor.device) for tensor in tensors)
        found = [_gradient(tensor) for tensor in tensors] if self.differentiated and requires_grad else []
        if not (grads := [grad for grad in found if grad is not None]):
            return Measurement(requires_grad, devices)
        if len(tensors) == 1:
            return Measurement(True, devices, norm(grads[0]))
        if leaf.form.axis is None:  # Each worker has a copy, and a term of its gradient.
            return Measurement(True, devices, norm(torch.stack([grad.detach().cpu() for grad in grads]).sum(0)))
        pairs = zip(tensors, found, strict=True)
        pieces = tuple(_piece(torch.zeros_like(tensor) if grad is None else grad) for tensor, grad in pairs)
        return Measurement(True, devices, math.hypot(*[piece.norm for piece in pieces]), pieces)

    def pieces(self, path: str) -> list[tuple[Piece, ...]]:
        """For each leaf of an input, or of what passed through a table: the gradient as the workers share it."""
        if not self._spread or not self.differentiated:
            return []
        shards = [leaves(shard) for shard in self._run.grad_shards(path)]
        columns = [leaves(column, torch.Tensor) for column in zip(*shards, strict=True)]
        return [tuple(map(_piece, column)) if len(column) > 1 else () for column in columns]

    def placements(self) -> Iterator[tuple[str, Placement]]:
        """Where each step really ran, by its name. Nothing, if neither a plan nor the graph says where to run."""
        if not self.workers and not self._lowered.constrained:
            return
        for stage in self._execution.stages:
            for step, decision in stage.layout.region:
                if decision:
                    devices, rows = tuple(map(str, decision.cut.devices)), decision.cut.sizes
                    kind = "whole" if len(devices) == 1 else "split" if decision.splits else "copied"
                    yield step.origin.name, Placement(kind, devices, rows if kind == "split" else ())
            refused = stage.layout.refused
            for step in stage.layout.after:
                if step.kind is Kind.CALL:
                    reason = refused.verdict.reason if refused and refused.verdict.step is step else None
                    yield step.origin.name, Placement("whole", self._device(step), reason=reason)

    def _device(self, step: Step) -> tuple[str, ...]:
        """Of a step that ran whole. One whose value was not kept ran where its weights are."""
        if step.pin:
            return (str(self._execution.program.placer.pins[step.pin]),)
        kept = self.held(step.origin.name) if self.keeps(step.origin.name) else self._execution.values.get(step.ref)
        weights = [weight for module in step.modules for weight in module.parameters()]
        return tuple(str(tensor.device) for tensor in leaves([kept, weights], torch.Tensor)[:1])
