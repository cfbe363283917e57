"""Holding an imported graph against its model: in both modes, with gradients, and at other sizes."""

import functools
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod.importing.glue import Unforeseen
from graphmod.importing.imported import ImportedGraph
from graphmod.importing.resizing import Arguments, other_sizes
from graphmod.importing.source import Source, without_cache
from graphmod.importing.symbols import spelled_out
from graphmod.tables import LITERALS, leaves, map_type, outline

_MAX_RESIZED = 12
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True)
class Trial:
    arguments: Arguments
    training: bool
    grad: bool

    def __str__(self) -> str:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in leaves(self.arguments, torch.Tensor))
        return f"in {'train' if self.training else 'eval'}() on {shapes}"


def _differ(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float, floor: Callable[[], float]) -> bool:
    if (ours.shape, ours.dtype, ours.layout) != (theirs.shape, theirs.dtype, theirs.layout):
        return True
    ours, theirs = ours.to_dense(), theirs.to_dense()
    if (equal := torch.equal(ours, theirs)) or not (ours.is_floating_point() or ours.is_complex()):
        return not equal
    return not torch.allclose(ours, theirs, 0, tolerance * max(floor(), _magnitude(theirs)), equal_nan=True)


def _magnitude(tensor: torch.Tensor) -> float:
    return tensor.to_dense().abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0.0


class Trials:
    """The calls on which a graph must agree with the model. None of them leaves a trace on it."""

    def __init__(self, source: Source, example: Arguments) -> None:
        self._source = source
        example = map_type(torch.Tensor, torch.Tensor.detach, example)
        resized = itertools.islice(other_sizes(example, self._runs), _MAX_RESIZED)
        self.trials = [Trial(example, mode, grad) for grad in (True, False) for mode in (True, False)]
        self.trials += [Trial(each, mode, False) for each in resized for mode in (True, False)]

    def _runs(self, arguments: Arguments) -> bool:
        """A wrong index would cripple an accelerator, so other sizes are tried only on the CPU."""
        if any(tensor.device.type != "cpu" for tensor in self._source.tensors):
            return False
        outcome = self._outcome(self._source.root, Trial(arguments, False, False), original=True)
        return not isinstance(outcome, Exception)

    def _outcome(self, model: nn.Module, trial: Trial, *, original: bool, after: Any = lambda: None) -> Any:
        """The output, the buffers and the gradients, or an error."""

        def fresh(tensor: torch.Tensor) -> torch.Tensor:
            if trial.grad and (tensor.is_floating_point() or tensor.is_complex()):
                wanted.append(tensor := tensor.clone().requires_grad_())
            return tensor.clone()

        wanted: list[torch.Tensor] = [weight for weight in self._source.root.parameters() if weight.requires_grad]
        with self._source.preserved(), torch.set_grad_enabled(trial.grad), warnings.catch_warnings(action="ignore"):
            args, kwargs = map_type(torch.Tensor, fresh, trial.arguments)
            torch.manual_seed(0)
            try:
                model.train(trial.training)
                output = model(*args, **(without_cache(model, args, kwargs) if original else kwargs))
                after()
                roots = [each for each in leaves(output, torch.Tensor) if each.requires_grad]
                torch.manual_seed(1)
                seeds = [torch.randn(root.shape, dtype=root.dtype).to(root.device) for root in roots]
                grads = torch.autograd.grad(roots, wanted, seeds, allow_unused=True) if roots and wanted else ()
            except Exception as error:
                return error
            buffers = list(self._source.root.buffers())
            return map_type(torch.Tensor, lambda each: each.detach().clone(), (output, buffers)), grads

    def fault(self, graph: ImportedGraph, trial: Trial) -> str | None:
        """How the graph differs from the model in one trial, if it does. Where the model fails, anything goes."""
        changes: list[str | None] = []
        theirs = self._outcome(
            self._source.root, trial, original=True, after=lambda: changes.append(graph._assumptions.change())
        )
        if isinstance(theirs, Exception):
            return None
        if changes[0]:
            return f"reads what the model itself changes: after a call, {changes[0]}"
        if isinstance(ours := self._outcome(graph, trial, original=False), Unforeseen):
            return ours.args[0]
        if isinstance(ours, Exception):
            cause = f"{type(ours).__name__}: {str(ours).strip()[:120]}".splitlines()[0]
            return f"fails as a graph {trial} ({cause})"
        tensors = [each for each in leaves((theirs, self._source.tensors), torch.Tensor) if each.is_floating_point()]
        tolerance = max([_TOLERANCES.get(each.dtype, 0.1) for each in tensors], default=1e-3)
        # A gradient that should be zero is all rounding, so gradients are measured against the largest.
        floor = functools.cache(lambda: 1e-2 * max(map(_magnitude, leaves(theirs[1], torch.Tensor))))
        floors: list[Callable[[], float]] = [lambda: 0.0, floor]
        for what, a, b, least in zip(("results", "gradients"), ours, theirs, floors, strict=True):
            pairs = zip(leaves(a, torch.Tensor), leaves(b, torch.Tensor), strict=True)
            if _nesting(a) != _nesting(b) or any(_differ(*pair, tolerance, least) for pair in pairs):
                return f"gives other {what} as a graph {trial}"
        return None


def _nesting(value: Any) -> Any:
    return outline(
        spelled_out(value), lambda leaf: repr(leaf) if isinstance(leaf, LITERALS) else isinstance(leaf, torch.Tensor)
    )
