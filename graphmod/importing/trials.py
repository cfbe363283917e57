"""Holding an imported graph against its model: in both modes, with and without gradients, and at other sizes."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod.fusion.switch import unfused
from graphmod.importing.frames import reraise_if_ours, summary
from graphmod.importing.glue import Unforeseen
from graphmod.importing.hugging_face import Caches, CacheUsed, without_cache
from graphmod.importing.imported import ImportedGraph
from graphmod.importing.repeats import Repeats
from graphmod.importing.resizing import Arguments, other_sizes
from graphmod.importing.source import Source
from graphmod.importing.symbols import spelled_out
from graphmod.importing.terms import Terms
from graphmod.tables import LITERALS, leaves, map_type, outline

_MAX_RESIZED = 12


@dataclass(frozen=True, eq=False)
class Trial:
    arguments: Arguments
    training: bool
    grad: bool
    input_grad: bool = True  # A reentrant checkpoint has no gradient if its inputs need none.

    def __str__(self) -> str:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in leaves(self.arguments, torch.Tensor))
        return f"in {'train' if self.training else 'eval'}() on {shapes}"


class Outcome(NamedTuple):
    """How a run computed its output and the model's tensors."""

    results: Hashable
    gradients: Hashable


_USES_CACHE = Outcome("It uses a key-value cache.", None)


class Trials:
    """The calls on which a graph must compute as the model does. None of them leaves a trace on it.

    The modules in `repeats` are taken as they are on both sides, and only the first of a kind is run.
    """

    def __init__(self, source: Source, example: Arguments, repeats: Repeats, tick: Callable[[], Any]) -> None:
        self._source, self._repeats, self._tick = source, repeats, tick
        self._numbers: dict[Hashable, int] = {}
        self._expected: dict[Trial, Outcome | Exception] = {}
        self._example, self._caches = example, Caches(source.root)
        inexact = any(each.is_floating_point() for each in leaves(example, torch.Tensor))
        self.trials = [Trial(example, True, True, input_grad=False)] if inexact else []
        self.trials += [Trial(example, mode, grad) for grad in (True, False) for mode in (True, False)]

    def resized(self) -> list[Trial]:
        """A wrong index would cripple an accelerator, so other sizes are tried only on the CPU."""
        if any(tensor.device.type != "cpu" for tensor in self._source.tensors):
            return []
        trials = []

        def runs(arguments: Arguments) -> bool:
            trial = Trial(arguments, False, False)
            self._expected[trial] = outcome = self._outcome(self._source.root, trial)
            trials.extend([] if isinstance(outcome, Exception) else [Trial(arguments, True, False), trial])
            return not isinstance(outcome, Exception)

        list(itertools.islice(other_sizes(self._example, runs), _MAX_RESIZED))
        return trials

    def runs_example(self) -> bool:
        return not isinstance(self._expected.get(self.trials[-1]), Exception)

    def _outcome(self, model: nn.Module, trial: Trial, after: Callable[[], Any] = lambda: None) -> Outcome | Exception:
        source, terms, places = self._source, Terms(self._source.hollowing, self._numbers), itertools.count()

        def fresh(tensor: torch.Tensor) -> torch.Tensor:
            copy = tensor.detach().clone()
            copy.requires_grad_(trial.grad and trial.input_grad and (tensor.is_floating_point() or tensor.is_complex()))
            terms.name(copy, ("input", next(places)))
            return copy.clone()

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return terms.of(leaf).value
            return repr(leaf) if isinstance(leaf, LITERALS) else type(leaf)

        self._tick()
        with source.preserved(), torch.set_grad_enabled(trial.grad), warnings.catch_warnings(action="ignore"):
            for tensor in source.tensors:
                terms.name(tensor, source.keys[id(tensor)])
            torch.manual_seed(0)
            try:
                with unfused(), terms, self._repeats.skipping(terms), self._caches.dropped(terms.paused):
                    args, kwargs = map_type(torch.Tensor, fresh, trial.arguments)
                    model.train(trial.training)
                    output = model(*args, **(without_cache(model, args, kwargs) if model is source.root else kwargs))
            except CacheUsed:
                return _USES_CACHE
            except Exception as error:
                reraise_if_ours(error)
                return error.with_traceback(None)
            after()
            kept = (spelled_out(output), list(source.root.parameters()), list(source.root.buffers()))
            gradients = [
                (terms.of(each).gradient, each.requires_grad and each.is_leaf) for each in leaves(output, torch.Tensor)
            ]
            return Outcome(outline(kept, describe), tuple(gradients))

    def fault(self, graph: ImportedGraph, trial: Trial) -> str | None:
        """How the graph differs from the model in one trial, if it does. Where the model fails, anything goes."""
        changes: list[str | None] = []
        if trial.arguments is self._example or trial not in self._expected:
            after = functools.partial(_note_change, graph, changes) if trial.grad else lambda: None
            self._expected[trial] = self._outcome(self._source.root, trial, after)
        if isinstance(theirs := self._expected[trial], Exception):
            return None
        if any(changes):
            return f"reads what the model itself changes: after a call, {changes[0]}"
        if isinstance(ours := self._outcome(graph, trial), Unforeseen):
            return ours.args[0]
        if isinstance(ours, Exception):
            return f"fails as a graph {trial} ({summary(ours)})"
        if ours != theirs:  # The first run may have filled a cache that the second has read.
            self._expected[trial] = theirs = self._outcome(self._source.root, trial)
        if isinstance(theirs, Exception):
            return None
        if theirs is _USES_CACHE and ours is not _USES_CACHE:
            return "uses the key-value cache of a model inside it"
        for what, one, other in zip(Outcome._fields, ours, theirs, strict=True):
            if one != other:
                return f"gives other {what} as a graph {trial}"
        return None


def _note_change(graph: ImportedGraph, changes: list[str | None]) -> None:
    changes.append(graph._assumptions.change())
