"""Groups in a family of sizes. Their code has sizes in it, so it is written anew, from few traces."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.groups import Groups, members_of
from graphmod.passes.layout import Layout
from graphmod.sharding.dataflow import Member
from graphmod.sharding.symbolic import SYMBOLS, NotGeneral, SymbolicRun
from graphmod.tables import leaves, refill
from graphmod.tracing.specs import TensorSpec

Form = Callable[[Sequence[int]], Any]  # From the values of the symbols to a spec or a number.


class GroupFamily:
    """Steps that made the same calls in the `sample`, and gave them the same symbols, do so at all sizes."""

    def __init__(self, sample: Groups, layout: Layout, context: Context) -> None:
        members, self._layout, self._context = members_of(layout, context), layout, context
        self._members = {step: members(step, layout.partitions[step.ref].sizes[0]) for step, _ in layout.split}
        self._calls: dict[Step, Hashable] = {
            step: tuple(local.body for local in sample.steps[step.ref].values()) for step in self._members
        }
        self._classes: dict[Step, int] = {}
        self._forms: dict[Ref, list[Form]] = {}

    def note_calls(self, step: Step, run: SymbolicRun, result: Any) -> None:
        self._calls[step] = (self._calls[step], *run.names, *run.arguments, run.spelled(result))
        self._classes.clear()

    def note_values(self, values: dict[Ref, Any], run: SymbolicRun) -> None:
        known: dict[Hashable, Form] = {}

        def form(spec: Any, leaf: Any) -> Form:
            if not isinstance(leaf, torch.Tensor):
                return _number(leaf, run)
            spec = dataclasses.replace(spec, partition=None, axis=None)
            if (key := (spec, run.spelled(leaf.shape))) not in known:
                known[key] = functools.lru_cache(4)(
                    functools.partial(_tensor, spec, list(map(run.formula, leaf.shape)))
                )
            return known[key]

        for ref in {ref for step in self._members for ref in (step.ref, *step.operands)}:
            self._forms[ref] = list(map(form, leaves(self._layout.specs[ref]), leaves(values[ref])))

    def at(self, layout: Layout, values: Sequence[int], *, by_rows: bool) -> Groups:
        """If it is `by_rows`, the first symbol is the number of rows."""

        @functools.cache
        def specs(ref: Ref, rows: int) -> Any:
            own = (rows, *values[1:]) if by_rows else tuple(values)
            return refill(self._layout.specs[ref], [form(own) for form in self._forms[ref]])

        def member(step: Step, rows: int) -> Member:
            operands = {ref: specs(ref, rows) for ref in step.operands}
            return self._members[step]._replace(operands=operands, outputs=specs(step.ref, rows))

        if not self._classes:
            numbers: dict[Hashable, int] = {}
            self._classes = {step: numbers.setdefault(calls, len(numbers)) for step, calls in self._calls.items()}
        return Groups(layout, self._context, member, self._classes.__getitem__)


def _tensor(spec: TensorSpec, dims: list[Form], values: Sequence[int]) -> TensorSpec:
    return dataclasses.replace(spec, shape=tuple(dim(values) for dim in dims))


def _number(leaf: Any, run: SymbolicRun) -> Form:
    if isinstance(leaf, torch.Size):
        dims = list(map(run.formula, leaf))
        return lambda values: torch.Size([dim(values) for dim in dims])
    if isinstance(leaf, torch.SymInt):
        return run.formula(leaf)
    if isinstance(leaf, SYMBOLS):
        raise NotGeneral("a number that is computed from sizes goes from one step to another")
    return lambda values: leaf
